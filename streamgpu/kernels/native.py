"""Loads compiled CPU kernels into this process. On Linux on x86-64, that needs no LLVM."""
# mypy: disable-error-code="empty-body"

import ctypes
import functools
import platform
import sys
import threading
from collections.abc import Callable
from typing import Any

from streamgpu.kernels import elf
from streamgpu.kernels.build import CompileTarget
from streamgpu.kernels.lang import intrinsic

ENTRY = "streamgpu_entry"

_WITHOUT_LLVM = sys.platform == "linux" and platform.machine() == "x86_64"
_IDENTITY = ("vendor_id", "cpu family", "model", "flags")
_Entry = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p)
_engines: list[Any] = []  # Each owns the memory of a kernel's code.
_lock = threading.Lock()


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


def host_cpu_name() -> str:
    return str(_llvm().get_host_cpu_name())


@functools.cache
def host_target() -> CompileTarget:
    """Code is tuned to this very CPU, so machines that share a cache folder must not share an entry."""
    if _WITHOUT_LLVM and (identity := _cpu_identity()):
        return CompileTarget("cpu", identity)
    llvm = _llvm()
    return CompileTarget(
        "cpu", f"{llvm.get_process_triple()} {host_cpu_name()} {llvm.get_host_cpu_features().flatten()}"
    )


def _cpu_identity() -> str | None:
    """Return the CPU's model and features, or None if /proc/cpuinfo is absent or lacks them."""
    facts = {}
    try:
        with open("/proc/cpuinfo") as lines:
            while line := lines.readline().strip():
                name, _, value = line.partition(":")
                facts[name.strip()] = value.strip()
    except OSError:
        return None
    return " ".join(facts[name] for name in _IDENTITY) if facts.keys() >= set(_IDENTITY) else None


def load(code: bytes) -> Callable[[bytes], int]:
    """Return the object file's entry, which takes the packed parameters and runs without the GIL."""
    return _Entry(elf.load(code, ENTRY) if _WITHOUT_LLVM else _load_by_llvm(code))


def entry_address(entry: Callable[[bytes], int]) -> int:
    """Return the address at which `call_native` reaches a loaded kernel, given the address of its parameters."""
    return int(ctypes.cast(entry, ctypes.c_void_p).value or 0)  # type: ignore[arg-type]


@intrinsic("streamgpu.kernels.compiler.native_call")
def call_native(function: int, first: int, second: int, third: int) -> int:
    """In a kernel: call a C function that takes up to three pointers or integers and returns an int. A GPU gives 0."""


def _load_by_llvm(code: bytes) -> int:
    llvm = _llvm()
    with _lock:
        machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        engine.finalize_object()
        _engines.append(engine)
        return int(engine.get_function_address(ENTRY))
