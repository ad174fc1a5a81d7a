"""The stand-in's half of `cuModuleLoadData`, which libcuda.c calls.

The emulator runs PTX, and cannot run a cubin. So it checks that the cubin fits the card, as a driver would, and then
runs the PTX from which this process assembled it.
"""

import ctypes
import functools
import os
import re
import struct

from streamgpu.core.errors import StreamError
from streamgpu.devices.cuda import code
from streamgpu.devices.emulated import costs, toolchain

_INVALID_IMAGE, _NO_BINARY_FOR_GPU, _INVALID_PTX, _UNSUPPORTED_PTX_VERSION = 200, 209, 218, 222
_ELF_MAGIC, _EM_CUDA = b"\x7fELF", 190
_ELF_HEADER = struct.Struct("<18xH28xI")
"""The machine, and the flags, whose second byte is the architecture."""


class _Refusal(Exception):
    """Raised when the stand-in refuses a module. Its arguments are a `CUresult` and the reason."""


def load(address: int, sm: int, driver_version: int) -> tuple[int, int, str, str, str]:
    """Return a `CUresult`, the address of a `Program`, the kernel's name, its entry's name, and the PTX or a reason."""
    try:
        image = _checked(address, sm, driver_version)
        if os.environ.get("STREAMGPU_ASSEMBLE") == "1":
            for other in code.CHECKED_SMS:
                code.assemble(image.ptx, other, image.name)
        program = _program(image.name, toolchain.kernel_library(image.name, image.ptx))
    except _Refusal as refusal:
        return refusal.args[0], 0, "", "", refusal.args[1]
    except (StreamError, OSError) as error:
        return _INVALID_PTX, 0, "", "", str(error)
    return 0, program, image.name, image.entry, image.ptx


def _checked(address: int, sm: int, driver_version: int) -> code.Image:
    image, too_old = code.Image.at(address), driver_version < code.OLDEST_DRIVER
    if image is None:
        raise _Refusal(_INVALID_IMAGE, "the stand-in runs only streamgpu's own kernels")
    if not image.data.startswith(_ELF_MAGIC):
        if too_old:
            raise _Refusal(_UNSUPPORTED_PTX_VERSION, "the PTX is newer than the driver")
        if int(re.findall(r"\.target sm_(\d+)", image.ptx)[0]) > sm:
            raise _Refusal(_INVALID_PTX, "the PTX is for a newer card")
        return image
    machine, flags = _ELF_HEADER.unpack_from(image.data)
    built_for = flags >> 8 & 0xFF
    if machine != _EM_CUDA or too_old:
        raise _Refusal(_INVALID_IMAGE, "the driver does not know this kind of cubin")
    if built_for // 10 != sm // 10 or built_for > sm:
        raise _Refusal(_NO_BINARY_FOR_GPU, f"a cubin for sm_{built_for} does not run on sm_{sm}")
    return image


@functools.cache
def _program(name: str, code: bytes) -> int:
    library = toolchain.load(code)
    costs.register(name, library)
    return ctypes.addressof(ctypes.c_char.in_dll(library, "program"))
