"""The CPU as a device. Work runs at once on the calling thread, without the GIL."""

import array
import ctypes
import os
import struct
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pyarrow as pa

from streamgpu.core.errors import EngineError
from streamgpu.devices.base import Argument, Buffer, Device, DeviceStream, Play
from streamgpu.devices.recording import FAULTY, FUNCTION, OPERATION_WORDS, Recording, run_operations
from streamgpu.devices.recycler import RECYCLER
from streamgpu.kernels import native
from streamgpu.kernels.build import build
from streamgpu.kernels.kernel import Kernel

_Loaded = tuple[Callable[[bytes], int], Callable[..., bytes]]


def core_count() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class CpuDevice(Device):
    """The CPU as a device. It loads each kernel's native code once."""

    name = "cpu"
    is_gpu = False
    batch_bytes = 2 << 20

    def __init__(self) -> None:
        self._loaded: dict[str, _Loaded] = {}
        self._lock = threading.Lock()

    def stream(self) -> DeviceStream:
        return CpuStream(self)

    def prepare(self, kernels: Iterable[Kernel]) -> None:
        missing = [kernel for kernel in kernels if kernel.digest not in self._loaded]
        for kernel, code in zip(missing, build(missing, native.host_target()), strict=True):
            layout = struct.Struct("".join("d" if kind == "float" else "q" for kind in kernel.parameters))
            with self._lock:
                if kernel.digest not in self._loaded:
                    self._loaded[kernel.digest] = native.load(code), layout.pack

    def describe(self) -> str:
        return f"{core_count()} cores, {native.host_cpu_name()}"

    def loaded(self, kernel: Kernel) -> _Loaded:
        if kernel.digest not in self._loaded:
            self.prepare([kernel])
        return self._loaded[kernel.digest]


class CpuStream(DeviceStream):
    """The CPU's stream, which runs each launch at once. It has no state, so unlike other streams it may be shared."""

    device: CpuDevice

    def __init__(self, device: CpuDevice) -> None:
        self.device = device

    def allocate(self, nbytes: int) -> pa.Buffer:
        return RECYCLER.allocate(nbytes)

    def filled(self, nbytes: int, byte: int = 0) -> pa.Buffer:
        buffer = RECYCLER.allocate(nbytes)
        ctypes.memset(buffer.address, byte, nbytes)
        return buffer

    def staging(self, nbytes: int) -> pa.Buffer:
        return RECYCLER.allocate(nbytes)

    def upload(self, data: Any) -> pa.Buffer:
        return data if isinstance(data, pa.Buffer) else pa.py_buffer(data)

    def download(self, buffer: Buffer) -> pa.Buffer:
        return buffer

    def write(self, words: Iterable[int]) -> pa.Buffer:
        return pa.py_buffer(array.array("q", words))

    def read(self, buffer: pa.Buffer) -> list[int]:
        return memoryview(buffer).cast("q").tolist() if buffer.size else []

    def launch(self, kernel: Kernel, threads: int, *arguments: Argument) -> None:
        if threads <= 0:
            return
        call, pack = self.device.loaded(kernel)
        if call(pack(*[0 if value is None else getattr(value, "address", value) for value in arguments])):
            raise EngineError(f"kernel {kernel.name} raised an exception")

    def load(self, recording: Recording) -> Play:
        """`run_operations` calls the kernels itself, so a whole recording is one call."""
        self.device.prepare([run_operations, *(launch.kernel for launch in recording.launches)])
        program, block = array.array("q", recording.program), array.array("q", recording.block)
        for launch in recording.launches:
            block[launch.at + FUNCTION] = native.entry_address(self.device.loaded(launch.kernel)[0])
        call, pack = self.device.loaded(run_operations)
        fill = struct.Struct(f"{recording.given_words}q").pack_into

        def play(words: Sequence[int], owner: object) -> Sequence[int]:
            fill(block, 0, *words)
            call(pack(program.buffer_info()[0], 0, len(program) // OPERATION_WORDS, block.buffer_info()[0]))
            if block[FAULTY]:
                kernel = next(launch.kernel for launch in recording.launches if launch.at == block[FAULTY])
                raise EngineError(f"kernel {kernel.name} raised an exception")
            return block

        return play

    def wait(self) -> None:
        pass

    def hold(self, owner: object) -> None:
        pass


CPU = CpuDevice()
HOST = CPU.stream()
"""The stream for kernels that run on the host whatever the job's device is."""
