"""machine.c, as Python sees it."""

import ctypes
from dataclasses import dataclass
from typing import Any

from streamgpu.core.errors import DeviceError
from streamgpu.devices.emulated import toolchain

_WORD, _TEXT = ctypes.c_uint64, ctypes.c_char_p


@dataclass(frozen=True)
class Program:
    """A kernel's PTX, translated and loaded. Its library is never unloaded."""

    name: str
    ptx: str
    address: int

    @staticmethod
    def load(name: str, ptx: str) -> "Program":
        library = toolchain.kernel_library(name, ptx)
        return Program(name, ptx, ctypes.addressof(ctypes.c_char.in_dll(library, "program")))


class Machine:
    """Takes one call at a time. A call that can fault returns the reason, or None."""

    def __init__(self) -> None:
        library = toolchain.machine_library()
        self._state = ctypes.PYFUNCTYPE(_WORD)(("machine_new", library))()
        if not self._state:
            raise DeviceError("the host has no memory for the emulated device")

        def bind(name: str, result: Any, words: int) -> Any:
            # These keep the GIL: they are short, and taking it back can cost milliseconds.
            return ctypes.PYFUNCTYPE(result, _WORD, *[_WORD] * words)((f"machine_{name}", library))

        self._promise, self._free, self._line = bind("promise", _WORD, 1), bind("free", None, 1), bind("line", _WORD, 0)
        self._operations = {name: bind(name, _TEXT, 3) for name in ("fill", "copy_to_device", "copy_to_host")}
        self._operations["commit"] = bind("commit", _TEXT, 1)
        self._launch = ctypes.CFUNCTYPE(_TEXT, *[_WORD] * 4, _TEXT, _WORD, _WORD)(("machine_launch", library))

    def promise(self, nbytes: int) -> int:
        """Return an address that faults until it is committed, or 0 if there are too many."""
        return int(self._promise(self._state, nbytes))

    def free(self, address: int) -> None:
        self._free(self._state, address)

    def operate(self, operation: str, *words: int) -> str | None:
        reason = self._operations[operation](self._state, *words)
        return reason and f"{reason.decode()}, in {operation}"

    def launch(
        self, program: Program, blocks: int, threads: int, parameters: bytes, seed: int, fuel: int
    ) -> str | None:
        reason = self._launch(self._state, program.address, blocks, threads, parameters, seed, fuel)
        if reason is None:
            return None
        line = self._line(self._state)
        where = f", at line {line} of its PTX: {' '.join(program.ptx.splitlines()[line - 1].split())}" if line else ""
        return f"{reason.decode()}, in kernel {program.name}{where}"
