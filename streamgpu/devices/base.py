"""The contract of a device: a machine that runs kernels, with its memory and its streams of work."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.core.errors import DeviceError
from streamgpu.devices.recording import Recording
from streamgpu.kernels.kernel import Kernel


class DeviceFaultError(DeviceError):
    """Raised when a device's context is broken for good, so that only a new process can use the device."""


class Buffer(Protocol):
    """Memory on a device, freed with its last reference. On the CPU it is a `pa.Buffer`."""

    @property
    def address(self) -> int: ...

    @property
    def size(self) -> int: ...

    def slice(self, offset: int, length: int, /) -> "Buffer":
        """Return a view, which keeps the whole alive."""


Argument = Buffer | int | float | None

Play = Callable[[Sequence[int], object], Sequence[int]]
"""Runs a recording, given the first words of its control block and the owner of the buffers that they point to.

It returns the whole block, which holds until the next call. It waits for the stream if the recording reads.
"""


class DeviceStream(ABC):
    """A queue of work on a device, used by one task and so by one thread at a time.

    Work takes effect in the order of the calls, but perhaps not before `download`, `read` or `wait` returns. A
    buffer that this stream made may be dropped as soon as its last use is queued. Before another stream uses it, this
    one must `wait`, and the other must `hold` it.
    """

    device: "Device"
    quota: "DeviceQuota | None" = None

    @property
    def batch_bytes(self) -> int:
        """The size of micro-batch that suits it now: the device's, or less while its tenant is short of memory."""
        return (self.quota or self.device).batch_bytes

    @property
    def origin(self) -> "DeviceStream":
        """The stream itself, unless it stands for another while code is recorded. It is the key for a weak cache."""
        return self

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer:
        """Return uninitialised memory, aligned to 64 bytes. `nbytes` may be 0."""

    @abstractmethod
    def filled(self, nbytes: int, byte: int = 0) -> Buffer:
        """Return memory in which every byte is `byte`."""

    @abstractmethod
    def staging(self, nbytes: int) -> pa.Buffer:
        """Return writable host memory that `upload` takes, whole or sliced, with no further copy on the host."""

    @abstractmethod
    def upload(self, data: Any) -> Buffer:
        """Return a contiguous host buffer's bytes on the device. Neither may change after: the CPU does not copy."""

    @abstractmethod
    def download(self, buffer: Buffer) -> pa.Buffer:
        """Wait, and return the bytes on the host. Neither may change after: the CPU does not copy."""

    @abstractmethod
    def write(self, words: Iterable[int]) -> Buffer:
        """Return a few 64-bit control words (counters, addresses) on the device, which kernels may change."""

    @abstractmethod
    def read(self, buffer: Buffer) -> list[int]:
        """Wait, and return a few 64-bit control words."""

    @abstractmethod
    def launch(self, kernel: Kernel, threads: int, *arguments: Argument) -> None:
        """Queue a kernel that has work for up to `threads` threads, compiling it if need be. 0 runs nothing."""

    @abstractmethod
    def wait(self) -> None:
        """Return when all queued work is done."""

    @abstractmethod
    def hold(self, owner: object) -> None:
        """Keep `owner`, which holds another stream's buffers, alive until the work queued so far is done."""

    def load(self, recording: Recording) -> Play | None:
        """Return what runs all of a recording in one call, or None if this stream cannot. See `devices/replay/`."""
        return None

    def ring(self) -> "BufferRing":
        return BufferRing(self)

    def read_later(self, buffer: Buffer) -> "LaterRead":
        """Like `read`, but the words come with the stream's next wait. Ask again after work that changes them."""
        return LaterRead(self.read(buffer))

    def download_all(self, buffers: Sequence[Buffer]) -> list[pa.Buffer]:
        """Like `download`, with as few waits as may be."""
        return list(map(self.download, buffers))

    def download_array(self, buffer: Buffer, dtype: Any = np.int64) -> NDArray[Any]:
        return np.frombuffer(self.download(buffer), dtype)


class BufferRing:
    """A source of the buffers that every batch needs, which come back to it with their last reference.

    On the CPU that is Arrow's pool.
    """

    def __init__(self, stream: DeviceStream) -> None:
        self.allocate: Callable[[int], Buffer] = stream.allocate
        self.upload: Callable[[pa.Buffer], Buffer] = stream.upload


@dataclass
class LaterRead:
    """Control words that a stream has been asked for."""

    words: list[int] | None = None
    """None until the stream has waited."""


@dataclass(frozen=True)
class Lease:
    """A tenant's request for a quota on a device."""

    tenant: str
    urgency: int = 0
    """0 for batch work, 1 for normal and 2 for real time."""
    share: float | None = None
    limit_bytes: int | None = None
    automatic: bool = False
    """Whether `auto` chose the device. If so, a shortage of its memory may slow the tenant, but must not fail it."""


class DeviceQuota:
    """A tenant's part of a device. On the CPU that is only a batch size."""

    def __init__(self, device: "Device", lease: Lease) -> None:
        self.device = device
        self.lease = lease
        self.batch_bytes = device.batch_bytes

    def stream(self) -> DeviceStream:
        stream = self.device.stream()
        stream.quota = self
        return stream

    @property
    def state_room_bytes(self) -> int:
        """How large the tenant's tables may be there, and still grow. The host's memory is judged elsewhere."""
        return sys.maxsize

    def close(self) -> None:
        """Give back what was set aside. Its streams and buffers stay usable."""


class Device(ABC):
    """A machine that runs kernels. There is one object for each in a process, shared by all its jobs."""

    name: str
    """As users write it: "cpu", "cuda:0" or "emulated"."""
    is_gpu: bool
    """Whether it runs the CUDA side of kernels, and has memory of its own."""
    batch_bytes: int
    """The size of micro-batch that suits it."""

    @abstractmethod
    def stream(self) -> DeviceStream:
        """Return a new stream, which belongs to no tenant."""

    def quota(self, lease: Lease) -> DeviceQuota:
        """Admit a tenant, or raise a `TopologyError` with the numbers."""
        return DeviceQuota(self, lease)

    @abstractmethod
    def prepare(self, kernels: Iterable[Kernel]) -> None:
        """Compile and load kernels ahead of their first launch, several at a time."""

    @abstractmethod
    def describe(self) -> str:
        """Name the hardware, for people."""
