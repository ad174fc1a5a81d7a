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


@functools.cache
def machine_library() -> ctypes.CDLL:
    return _library("machine", "", "-O2", lambda: _read("machine.h") + _read("machine.c"))


def kernel_library(name: str, ptx: str) -> ctypes.CDLL:
    # NVVM has optimised it already, and doing so again would take longer than any test runs it for.
    return _library(name, ptx, "-O0", lambda: _read("machine.h") + _read("instructions.h") + translate(ptx))


def _read(name: str) -> str:
    return (_HERE / name).read_text()


@functools.cache
def _version() -> tuple[object, ...]:
    sources = "machine.h", "machine.c", "instructions.h", "ptx.py", "arithmetic.py", "translate.py"
    digest = hashlib.sha256("".join(map(_read, sources)).encode()).hexdigest()
    return digest, _FLAGS, platform.machine(), platform.libc_ver()


def _library(name: str, ptx: str, optimisation: str, source: Callable[[], str]) -> ctypes.CDLL:
    key = f"{name}-{hashlib.sha256(repr((ptx, optimisation, _version())).encode()).hexdigest()[:32]}.emulated"
    code = cache.get(key)
    with tempfile.TemporaryDirectory(prefix="streamgpu-") as folder:
        # The loader knows a library by its path, and a folder's name may come round again.
        path = Path(folder, f"{key}.so")
        if code is None:
            command = [compiler(), optimisation, *_FLAGS, "-x", "c", "-", "-o", str(path), "-lm"]
            # In a session of its own, since Ctrl-C must not end it: a job that drains may still need the kernel.
            done = subprocess.run(command, input=source(), text=True, capture_output=True, start_new_session=True)
            if done.returncode:
                raise EngineError(f"{command[0]} failed on {name} for the emulated device:\n{done.stderr[-2000:]}")
            cache.put(key, path.read_bytes())
        else:
            path.write_bytes(code)
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise DeviceError(f'device "emulated" cannot load code ({error}). Set TMPDIR to another folder.') from error
