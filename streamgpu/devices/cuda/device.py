"""A GPU as a device. All that decides order and lifetime is here, above the driver, so the emulated device tests it."""

import array
import contextlib
import functools
import struct
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import pyarrow as pa

from streamgpu.core.errors import DeviceError, EngineError
from streamgpu.devices.base import Argument, Buffer, Device, Lane, Lease, Room
from streamgpu.devices.cuda.driver import Driver, Event, Stream
from streamgpu.devices.cuda.pinned import PinnedPool
from streamgpu.devices.cuda.rooms import CudaRoom, Rooms
from streamgpu.kernels.kernel import Kernel

_BLOCK_THREADS = 128
_PINNED_LIMIT_BYTES = 1 << 30
_MAX_HELD = 32

_Loaded = tuple[Any, Callable[..., bytes]]


@dataclass(frozen=True)
class Transfers:
    """A device's traffic. Subtract an earlier reading for that of one job. Reads and writes are of control words."""

    uploads: int = 0
    upload_bytes: int = 0
    downloads: int = 0
    download_bytes: int = 0
    writes: int = 0
    write_bytes: int = 0
    reads: int = 0
    read_bytes: int = 0
    launches: int = 0

    def __sub__(self, earlier: "Transfers") -> "Transfers":
        return Transfers(**{name: count - getattr(earlier, name) for name, count in vars(self).items()})


class CudaDevice(Device):
    is_gpu = True

    def __init__(
        self, name: str, driver: Driver, batch_bytes: int, check: Callable[[Device, Lane], None] | None = None
    ) -> None:
        """`check` raises if a lane gives wrong answers. Each partition of the multiprocessors must pass it."""
        self.name = name
        self.driver = driver
        self.batch_bytes = batch_bytes
        self.pinned = PinnedPool(driver, _PINNED_LIMIT_BYTES)
        self._rooms = Rooms(self, driver, functools.partial(CudaLane, self), check)
        self._loaded: dict[str, _Loaded] = {}
        self._counts = {field.name: 0 for field in fields(Transfers)}
        self._lock = threading.Lock()

    def lane(self) -> Lane:
        return CudaLane(self)

    def room(self, lease: Lease) -> Room:
        return self._rooms.open(lease)

    def prepare(self, kernels: Iterable[Kernel]) -> None:
        missing = list({kernel.digest: kernel for kernel in kernels if kernel.digest not in self._loaded}.values())
        for kernel, function in zip(missing, self.driver.load(missing), strict=True):
            layout = struct.Struct("".join("d" if kind == "float" else "q" for kind in kernel.parameters))
            self._loaded.setdefault(kernel.digest, (function, layout.pack))

    def describe(self) -> str:
        return self.driver.description

    def loaded(self, kernel: Kernel) -> _Loaded:
        if kernel.digest not in self._loaded:
            self.prepare([kernel])
        return self._loaded[kernel.digest]

    def transfers(self) -> Transfers:
        """Return the traffic of all lanes since the process began."""
        with self._lock:
            return Transfers(**self._counts)

    def count(self, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._counts[name] += amount


class _Allocation:
    """Is freed in its lane's order, so after every use that the lane has queued."""

    __slots__ = ("_address", "_nbytes", "_room")
    # The collector finalises a cycle in any order, so a stream that only this object kept might be destroyed first.
    _streams: ClassVar[dict[int, Stream]] = {}

    def __init__(self, stream: Stream, address: int, nbytes: int, room: CudaRoom | None) -> None:
        self._address, self._nbytes, self._room = address, nbytes, room
        self._streams[id(self)] = stream

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self._streams.pop(id(self)).free(self._address)
            if self._room is not None:
                self._room.give_back(self._nbytes)


class DeviceBuffer:
    """Has no buffer protocol: its bytes reach the host through `download` alone."""

    __slots__ = ("_allocation", "address", "size")

    def __init__(self, allocation: _Allocation, address: int, size: int) -> None:
        self._allocation, self.address, self.size = allocation, address, size

    def slice(self, offset: int, length: int, /) -> "DeviceBuffer":
        if not 0 <= offset <= offset + length <= self.size:
            raise IndexError(f"{length} bytes at {offset} are not within a buffer of {self.size}")
        return DeviceBuffer(self._allocation, self.address + offset, length)


class CudaLane(Lane):
    """Uploads have a stream of their own, so that they overlap the kernels queued before them."""

    device: CudaDevice
    room: CudaRoom | None

    def __init__(self, device: CudaDevice, room: CudaRoom | None = None) -> None:
        self.device, self.room = device, room
        self._held: deque[tuple[Event, object]] = deque()
        self._unwaited: list[pa.Buffer] = []
        """The host's end of each copy on the compute stream. They are small, or soon waited for."""
        priority, groups, part = (room.priority, room.groups, room.part) if room else (0, (), 1.0)
        self._max_blocks = max(1, round(part * device.driver.resident_threads) // _BLOCK_THREADS)
        self._compute = device.driver.stream(priority, groups)
        self._copy = device.driver.stream()  # Copies heed neither priorities nor partitions.
        # Unlike `__del__`, this runs before what the lane holds is freed, even where they are in one cycle.
        weakref.finalize(self, _finish, self._compute).atexit = False

    def allocate(self, nbytes: int) -> DeviceBuffer:
        return self._allocate(nbytes, self._compute)

    def filled(self, nbytes: int, byte: int = 0) -> DeviceBuffer:
        buffer = self.allocate(nbytes)
        if nbytes:
            self._compute.fill(buffer.address, byte, nbytes)
        return buffer

    def staging(self, nbytes: int) -> pa.Buffer:
        return self.device.pinned.take(nbytes)

    def upload(self, data: Any) -> DeviceBuffer:
        host = data if isinstance(data, pa.Buffer) else pa.py_buffer(data)
        if not host.size:
            return self.allocate(0)
        # Memory taken on the compute stream might still be in use by its kernels, under an earlier owner.
        buffer = self._allocate(host.size, self._copy)
        self._copy.copy_to_device(buffer.address, host.address, host.size)
        copied = self._copy.record()
        self._compute.wait_for(copied)
        self._hold_until(copied, host)
        self.device.count(uploads=1, upload_bytes=host.size)
        return buffer

    def download(self, buffer: Buffer) -> pa.Buffer:
        # Not pinned: a result may live for as long as its reader likes.
        host = pa.allocate_buffer(buffer.size)
        self._fetch(host, buffer)
        self.device.count(downloads=1, download_bytes=host.size)
        return host

    def write(self, words: Iterable[int]) -> DeviceBuffer:
        packed = array.array("q", words).tobytes()
        buffer = self.allocate(len(packed))
        if packed:
            host = self.device.pinned.take(len(packed))
            memoryview(host).cast("B")[:] = packed
            self._unwaited.append(host)
            self._compute.copy_to_device(buffer.address, host.address, host.size)
            if len(self._unwaited) > _MAX_HELD:
                self.hold(self._unwaited)
                self._unwaited = []
        self.device.count(writes=1, write_bytes=len(packed))
        return buffer

    def read(self, buffer: Buffer) -> list[int]:
        host = self.device.pinned.take(buffer.size)
        self._fetch(host, buffer)
        self.device.count(reads=1, read_bytes=host.size)
        return array.array("q", host.to_pybytes()).tolist()

    def launch(self, kernel: Kernel, threads: int, *arguments: Argument) -> None:
        if threads <= 0:
            return
        function, pack = self.device.loaded(kernel)
        try:
            parameters = pack(*[a.address if type(a) is DeviceBuffer else 0 if a is None else a for a in arguments])
        except struct.error as error:
            given = ", ".join(type(argument).__name__ for argument in arguments)
            raise EngineError(
                f"kernel {kernel.name} takes ({', '.join(kernel.parameters)}) on {self.device.name}, not ({given})"
            ) from error
        self._compute.launch(function, min(-(-threads // _BLOCK_THREADS), self._max_blocks), _BLOCK_THREADS, parameters)
        self.device.count(launches=1)

    def wait(self) -> None:
        self._compute.synchronize()  # It waits for every upload.
        self._held.clear()
        self._unwaited.clear()

    def hold(self, owner: object) -> None:
        self._hold_until(self._compute.record(), owner)

    def _allocate(self, nbytes: int, stream: Stream) -> DeviceBuffer:
        # An empty buffer needs an address too: in a kernel, 0 means None.
        address = stream.allocate(nbytes or 1) if self.room is None else self.room.allocate(stream, nbytes)
        return DeviceBuffer(_Allocation(self._compute, address, nbytes, self.room), address, nbytes)

    def _fetch(self, host: pa.Buffer, buffer: Buffer) -> None:
        if not isinstance(buffer, DeviceBuffer):
            raise EngineError(f"a {type(buffer).__name__} is not memory of {self.device.name}")
        if host.size:
            self._unwaited.append(host)  # Ctrl-C may end this call with the copy still to come.
            self._compute.copy_to_host(host.address, buffer.address, host.size)
        self.wait()

    def _hold_until(self, event: Event, owner: object) -> None:
        self._held.append((event, owner))
        if len(self._held) > _MAX_HELD:
            self._held[0][0].synchronize()
        while self._held and self._held[0][0].done():
            self._held.popleft()


def _finish(stream: Stream) -> None:
    """A fault is for those who wait for a result, and a dropped lane has none."""
    with contextlib.suppress(DeviceError):
        stream.synchronize()
