"""Compiles C with the system's compiler, through the kernel cache, and loads it."""

import ctypes
import functools
import hashlib
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from streamgpu.core.errors import DeviceError, EngineError
from streamgpu.devices.emulated.translate import translate
from streamgpu.kernels import cache

_HERE = Path(__file__).parent
_FLAGS = ("-shared", "-fPIC", "-pipe", "-w", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-frounding-math")


def compiler() -> str:
    found = next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None)
    if found is None:
        raise DeviceError('device "emulated" needs a C compiler, and there is no cc, gcc or clang on the PATH')
    return found


def driver_library() -> bytes:
    """Return the stand-in for libcuda.so.1."""
    source = _read("machine.h", "machine.c", "sectors.c", "cooperation.c", "settings.h", "streams.c", "libcuda.c")
    # Its calls must reach its own functions, even in a process that has also loaded NVIDIA's of the same names.
    return _compile("libcuda", source, ("-O2", "-pthread", "-Wl,-Bsymbolic"), lambda: source)


def nvml_library() -> bytes:
    """Return the stand-in for libnvidia-ml.so.1."""
    source = _read("settings.h", "nvml.c")
    return _compile("nvml", source, ("-O0",), lambda: source)


def kernel_library(name: str, ptx: str) -> bytes:
    # NVVM has optimised it already, and doing so again would take longer than any test runs it for.
    return _compile(name, ptx, ("-O0",), lambda: _read("machine.h", "instructions.h") + translate(ptx))


def load(code: bytes) -> ctypes.CDLL:
    """Load a library that no other code in the process can find by name. It is never unloaded."""
    with tempfile.TemporaryDirectory(prefix="streamgpu-") as folder:
        # The loader knows a library by its path, and a folder's name may come round again.
        path = Path(folder, f"{hashlib.sha256(code).hexdigest()[:32]}.so")
        path.write_bytes(code)
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise DeviceError(f'device "emulated" cannot load code ({error}). Set TMPDIR to another folder.') from error


def _read(*names: str) -> str:
    return "".join((_HERE / name).read_text() for name in names)


@functools.cache
def _version() -> tuple[object, ...]:
    sources = _read("machine.h", "instructions.h", "ptx.py", "arithmetic.py", "flow.py", "translate.py")
    return hashlib.sha256(sources.encode()).hexdigest(), _FLAGS, platform.machine(), platform.libc_ver()


def _compile(name: str, identity: str, flags: tuple[str, ...], source: Callable[[], str]) -> bytes:
    """`identity` decides the source, which is made only if the cache lacks the library."""
    key = f"{name}-{hashlib.sha256(repr((identity, flags, _version())).encode()).hexdigest()[:32]}.emulated"
    return cache.get_or_compile(key, lambda: _run_compiler(name, source(), flags))


def _run_compiler(name: str, source: str, flags: tuple[str, ...]) -> bytes:
    with tempfile.TemporaryDirectory(prefix="streamgpu-") as folder:
        path = Path(folder, "library.so")
        command = [compiler(), *flags, *_FLAGS, "-x", "c", "-", "-o", str(path), "-lm"]
        # In a session of its own, since Ctrl-C must not end it: a job that drains may still need the kernel.
        done = subprocess.run(command, input=source, text=True, capture_output=True, start_new_session=True)
        if done.returncode:
            raise EngineError(f"{command[0]} failed on {name} for the emulated device:\n{done.stderr[-2000:]}")
        return path.read_bytes()
