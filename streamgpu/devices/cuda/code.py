"""A kernel's PTX, and its machine code for a given GPU. Neither needs a GPU, and both are cached."""

import ctypes
import functools
import hashlib
import re
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from streamgpu.core.errors import EngineError
from streamgpu.devices.recording import PARAMETERS, THREADS
from streamgpu.kernels import cache
from streamgpu.kernels.build import CompileTarget, build
from streamgpu.kernels.kernel import Kernel
from streamgpu.kernels.native import ENTRY

OLDEST_SM = 75
"""CUDA 13 compiles for nothing older than Turing."""
OLDEST_DRIVER = 13000
"""As `cuDriverGetVersion` counts. An older driver loads nothing that CUDA 13 compiles."""
CHECKED_SMS = (80, 90)
"""The architectures that the tests assemble every kernel for: A100 and H100."""


@dataclass(frozen=True)
class Resources:
    """The registers and stack that each thread of a kernel uses, counting the functions that it calls."""

    registers: int
    stack_bytes: int
    spill_bytes: int
    """Bytes that the assembler moved from registers to memory, because it ran out of registers."""
    shared_bytes: int
    """For each block."""


class Image:
    """A kernel in the form that a driver loads: `data` is a cubin, or else the PTX with a closing NUL."""

    _alive: ClassVar["weakref.WeakValueDictionary[int | None, Image]"] = weakref.WeakValueDictionary()

    def __init__(self, name: str, ptx: str, data: bytes) -> None:
        self.name, self.ptx, self.data = name, ptx, data
        self.entry: str = re.findall(r"\.entry\s+([\w$]+)", ptx)[0]
        self._alive[ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value] = self

    @classmethod
    def at(cls, address: int) -> "Image | None":
        """Find an image by the address of its data, which is all that the stand-in driver is given."""
        return cls._alive.get(address)


def ptx(kernels: Sequence[Kernel], sm: int = 80) -> list[str]:
    """Every GPU from sm_80 on gets the very PTX that the emulated device runs."""
    built = build(kernels, CompileTarget("cuda", f"compute_{min(sm, 80)}"))
    # NVIDIA's profilers and sanitizer know a kernel only by the name of its entry.
    entries = ("streamgpu_" + re.sub(r"\W", "_", kernel.name, flags=re.ASCII) for kernel in kernels)
    return [code.decode().replace(ENTRY, entry) for code, entry in zip(built, entries, strict=True)]


def indirect(text: str) -> str:
    """Return a kernel's PTX with one parameter in place of its own: the address of a recorded launch's words.

    It does nothing unless those words give it threads. The rewrite spares compiling every kernel twice, and leaves
    ordinary launches their parameters in constant memory.
    """
    entry = re.search(r"(\.entry\s+([\w$]+)\s*)\([^)]*\)([^{]*)\{", text)
    assert entry is not None
    name, word = entry[2], 8
    start = f"""{entry[1]}(.param .u64 {name}_launch){entry[3]}{{
        .reg .b64 %launch, %threads;
        .reg .pred %skipped;
        ld.param.u64 %launch, [{name}_launch];
        cvta.to.global.u64 %launch, %launch;
        ld.global.nc.u64 %threads, [%launch+{THREADS * word}];
        setp.le.s64 %skipped, %threads, 0;
        @%skipped ret;"""
    body = re.sub(
        rf"ld\.param(\.\w+\s+[^;]+), \[{re.escape(name)}_param_(\d+)(?:\+(\d+))?\]",
        lambda load: f"ld.global.nc{load[1]}, [%launch+{(PARAMETERS + int(load[2])) * word + int(load[3] or 0)}]",
        text[entry.end() :],
    )
    if f"{name}_param_" in body:
        raise EngineError(f"the PTX of {name} uses a parameter in an unknown way")
    return text[: entry.start()] + start + body


def cubins(kernels: Sequence[Kernel], sm: int) -> list[bytes]:
    """A driver refuses PTX that is newer than itself, but loads a cubin from any toolkit of its major version."""
    return [assemble(text, sm, kernel.name) for kernel, text in zip(kernels, ptx(kernels, sm), strict=True)]


def resources(kernel: Kernel, sm: int, in_graph: bool = False) -> Resources:
    """Read the assembler's report."""
    [text] = ptx([kernel], sm)
    _, report = _link(indirect(text) if in_graph else text, sm, kernel.name)
    registers, stacks, spills = (
        [int(number) for number in re.findall(pattern, report)]
        for pattern in (r"Used (\d+) registers", r"(\d+) bytes stack frame", r"(\d+) bytes spill stores")
    )
    if not (registers and stacks and spills):
        raise EngineError(f"the assembler's report on kernel {kernel.name} is in an unknown form:\n{report}")
    shared_bytes = max(map(int, re.findall(r"(\d+) bytes smem", report)), default=0)
    return Resources(max(registers), sum(stacks), sum(spills), shared_bytes)


@functools.cache
def can_assemble(sm: int) -> bool:
    """Whether the installed assembler knows the architecture. It does not if the card is newer."""
    from cuda.bindings import nvjitlink

    try:
        nvjitlink.destroy(nvjitlink.create(2, [f"-arch=sm_{sm}", "-no-cache"]))  # Its cache would start CUDA.
    except nvjitlink.nvJitLinkError:
        return False
    return True


def assemble(text: str, sm: int, name: str) -> bytes:
    from cuda.bindings import nvjitlink

    digest = hashlib.sha256(repr((text, nvjitlink.version())).encode()).hexdigest()[:32]
    return cache.get_or_compile(f"{name}-{digest}.sm_{sm}", lambda: _link(text, sm, name)[0])


def _link(text: str, sm: int, name: str) -> tuple[bytes, str]:
    """Return the cubin and the assembler's report."""
    from cuda.bindings import nvjitlink

    source = text.encode() + b"\0"
    try:
        linker = nvjitlink.create(3, [f"-arch=sm_{sm}", "-no-cache", "-Xptxas=-v"])
    except nvjitlink.nvJitLinkError as error:
        raise EngineError(f"the installed nvJitLink cannot assemble for sm_{sm}: {error}") from error
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), name)
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        report = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, report)
        return bytes(cubin), report.decode(errors="replace")
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        reason = log.rstrip(b"\0").decode(errors="replace")
        raise EngineError(f"kernel {name} did not assemble for sm_{sm}:\n{reason}") from error
    finally:
        nvjitlink.destroy(linker)
