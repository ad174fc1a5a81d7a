"""A kernel's PTX, and its machine code for a given GPU. Neither needs a GPU, and both are cached."""

import hashlib
from collections.abc import Sequence

from streamgpu.core.errors import EngineError
from streamgpu.kernels import cache
from streamgpu.kernels.build import Target, build
from streamgpu.kernels.kernel import Kernel

OLDEST_SM = 75
"""CUDA 13 compiles for nothing older than Turing."""
CHECKED_SMS = (80, 90)
"""The architectures that the tests assemble every kernel for: A100 and H100."""


def ptx(kernels: Sequence[Kernel], sm: int = 80) -> list[str]:
    """Every GPU from sm_80 on gets the very PTX that the emulated device runs."""
    return [code.decode() for code in build(kernels, Target("cuda", f"compute_{min(sm, 80)}"))]


def cubins(kernels: Sequence[Kernel], sm: int) -> list[bytes]:
    """A driver refuses PTX that is newer than itself, but loads a cubin from any toolkit of its major version."""
    return [assemble(text, sm, kernel.name) for kernel, text in zip(kernels, ptx(kernels, sm), strict=True)]


def assemble(text: str, sm: int, name: str) -> bytes:
    from cuda.bindings import nvjitlink

    digest = hashlib.sha256(repr((text, nvjitlink.version())).encode()).hexdigest()[:32]
    key = f"{name}-{digest}.sm_{sm}"
    cubin = cache.get(key)
    if cubin is None:
        cubin = _link(text.encode() + b"\0", sm, name)
        cache.put(key, cubin)
    return cubin


def _link(source: bytes, sm: int, name: str) -> bytes:
    from cuda.bindings import nvjitlink

    try:
        linker = nvjitlink.create(2, [f"-arch=sm_{sm}", "-no-cache"])
    except nvjitlink.nvJitLinkError as error:
        raise EngineError(f"the installed nvJitLink cannot assemble for sm_{sm}: {error}") from error
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), name)
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        return bytes(cubin)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        reason = log.rstrip(b"\0").decode(errors="replace")
        raise EngineError(f"kernel {name} did not assemble for sm_{sm}:\n{reason}") from error
    finally:
        nvjitlink.destroy(linker)
