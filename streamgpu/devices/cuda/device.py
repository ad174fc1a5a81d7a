"""A GPU as a device: the order of a stream's work, and the lifetimes of its memory and kernels."""

import array
import contextlib
import ctypes
import functools
import logging
import struct
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import pyarrow as pa

from streamgpu.core.errors import DeviceError, EngineError
from streamgpu.devices.base import (
    Argument,
    Buffer,
    BufferRing,
    Device,
    DeviceQuota,
    DeviceStream,
    LaterRead,
    Lease,
    Play,
)
from streamgpu.devices.cuda.api import CallError
from streamgpu.devices.cuda.driver import CudaGraph, Driver, DriverStream, Event, Function
from streamgpu.devices.cuda.graphs import BlockRing, GraphPart
from streamgpu.devices.cuda.pinned import PinnedPool
from streamgpu.devices.cuda.quotas import CudaQuota, CudaQuotas, StreamCheck
from streamgpu.devices.recording import Recording, run_operations
from streamgpu.kernels.kernel import Kernel
from streamgpu.kernels.lang import BLOCK_THREADS

_WORD_BYTES = 8
_PINNED_LIMIT_BYTES = 1 << 30
_MAX_HELD = 32
_MOST_QUEUED_PLAYS = 4
_MOST_GRAPHS = 8
"""For each recording: one for each series of recordings that has come before it."""

_PIECE_BYTES = 16 << 20
"""Ordinary host memory goes through pinned memory in pieces of this size, so a large state does not fill the pool."""
_KEPT_KERNELS = 512
"""Each job generates kernels of its own. Past this many, a kernel is unloaded once no living stream has launched it."""

_Loaded = tuple[Function, Callable[..., bytes]]
_log = logging.getLogger("streamgpu")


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
    graphs: int = 0
    graph_bytes: int = 0
    """Of the control blocks that graphs copy, either way."""
    waits: int = 0
    allocations: int = 0

    def __sub__(self, earlier: "Transfers") -> "Transfers":
        return Transfers(**{name: count - getattr(earlier, name) for name, count in vars(self).items()})


class CudaDevice(Device):
    """A GPU as a device. It holds the loaded kernels, the pinned memory and the tenants' quotas."""

    is_gpu = True

    def __init__(self, name: str, driver: Driver, batch_bytes: int, check: StreamCheck | None = None) -> None:
        """`check` raises if a stream gives wrong answers. Each partition of the multiprocessors must pass it."""
        self.name = name
        self.driver = driver
        self.batch_bytes = batch_bytes
        self.pinned = PinnedPool(driver, _PINNED_LIMIT_BYTES)
        self.has_refused_graph = False
        self._quotas = CudaQuotas(self, driver, functools.partial(CudaStream, self), check)
        self._loaded: OrderedDict[str, _Loaded] = OrderedDict()
        """The most recently wanted is last."""
        self._counts = {field.name: 0 for field in fields(Transfers)}
        self._lock = threading.Lock()

    def stream(self) -> DeviceStream:
        return CudaStream(self)

    def quota(self, lease: Lease) -> DeviceQuota:
        return self._quotas.open(lease)

    def prepare(self, kernels: Iterable[Kernel]) -> None:
        self.load(kernels)

    def describe(self) -> str:
        return str(self.driver.card)

    def load(self, kernels: Iterable[Kernel], indirect: bool = False) -> dict[str, _Loaded]:
        """Return each kernel's function and the packer of its parameters, by `_key`. See `code.indirect`."""
        wanted = {_key(kernel, indirect): kernel for kernel in kernels}
        with self._lock:
            found = {digest: self._loaded[digest] for digest in wanted if digest in self._loaded}
        if missing := [kernel for digest, kernel in wanted.items() if digest not in found]:
            for kernel, function in zip(missing, self.driver.load(missing, indirect), strict=True):
                layout = struct.Struct("".join("d" if kind == "float" else "q" for kind in kernel.parameters))
                found[_key(kernel, indirect)] = function, layout.pack
        with self._lock:
            evicted = [self._loaded.pop(digest, None) for digest in found]
            self._loaded.update(found)
            evicted += [self._loaded.popitem(last=False)[1] for _ in range(len(self._loaded) - _KEPT_KERNELS)]
        del evicted  # Unloading may wait for the GPU, so it is not done under the lock.
        return found

    def transfers(self) -> Transfers:
        """Return the traffic of all streams since the process began."""
        with self._lock:
            return Transfers(**self._counts)

    def count(self, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._counts[name] += amount


class _Allocation:
    """A block of GPU memory. It is freed in its stream's order, so after every use that the stream has queued."""

    __slots__ = ("_address", "_mapped", "_nbytes", "_quota")
    # The collector finalises a cycle in any order, so a stream that only this object kept might be destroyed first.
    _streams: ClassVar[dict[int, DriverStream]] = {}

    def __init__(self, stream: DriverStream, address: int, nbytes: int, quota: CudaQuota | None, mapped: bool) -> None:
        self._address, self._nbytes, self._quota, self._mapped = address, nbytes, quota, mapped
        self._streams[id(self)] = stream

    def __del__(self) -> None:
        if not sys.is_finalizing():
            stream = self._streams.pop(id(self))
            (stream.free_mapped if self._mapped else stream.free)(self._address)
            if self._quota is not None:
                self._quota.give_back(self._nbytes, self._mapped)


class DeviceBuffer:
    """A view of GPU memory. It has no buffer protocol: its bytes reach the host only through `download`."""

    __slots__ = ("_allocation", "address", "size")

    def __init__(self, allocation: object, address: int, size: int) -> None:
        """`allocation` frees the memory with its last reference."""
        self._allocation, self.address, self.size = allocation, address, size

    def slice(self, offset: int, length: int, /) -> "DeviceBuffer":
        if not 0 <= offset <= offset + length <= self.size:
            raise IndexError(f"{length} bytes at {offset} are not within a buffer of {self.size}")
        return DeviceBuffer(self._allocation, self.address + offset, length)


class CudaStream(DeviceStream):
    """A `DeviceStream` made of two CUDA streams, so that uploads overlap the kernels queued before them.

    A recording that reads nothing is held back until the stream is next used. If that is for another recording, they go
    as one graph: one batch's aggregation, say, and the next batch's decoding.
    """

    device: CudaDevice
    quota: CudaQuota | None

    def __init__(self, device: CudaDevice, quota: CudaQuota | None = None) -> None:
        self.device, self.quota = device, quota
        self._held: deque[tuple[Event, object]] = deque()
        self._unwaited: list[object] = []
        """The host's end of each copy on the compute stream. They are small, or soon waited for."""
        self._held_back: list[tuple[GraphPart, object]] = []
        """Each with the owner of its buffers."""
        self._later_reads: list[tuple[weakref.ref[LaterRead], Buffer]] = []
        self._waits = 0
        priority, groups, part = (quota.priority, quota.groups, quota.part) if quota else (0, (), 1.0)
        self._max_blocks = max(1, round(part * device.driver.card.resident_threads) // BLOCK_THREADS)
        self._compute = device.driver.stream(priority, groups)
        self._copy = device.driver.stream()  # Copies heed neither priorities nor partitions.
        self._launched: dict[str, _Loaded] = {}
        # Unlike `__del__`, this runs before what the stream holds is freed, even where they are in one cycle.
        weakref.finalize(self, _finish, self._compute, self._launched).atexit = False

    @property
    def compute(self) -> DriverStream:
        """The CUDA stream of its kernels, for ordering them with another library's work."""
        self._launch_graph()
        return self._compute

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
        for offset, piece in self._pinned_pieces(host):
            self._copy.copy_to_device(buffer.address + offset, piece.address, piece.size)
            copied = self._copy.record()
            self._compute.wait_for(copied)
            self._hold_until(copied, piece)
        self.device.count(uploads=1, upload_bytes=host.size)
        return buffer

    def download(self, buffer: Buffer) -> pa.Buffer:
        # The result may live for as long as its reader likes, so it is copied out of the pinned memory.
        host = pa.allocate_buffer(buffer.size)
        for offset in range(0, buffer.size or 1, _PIECE_BYTES):
            piece = self._fetch(buffer.slice(offset, min(_PIECE_BYTES, buffer.size - offset)))
            ctypes.memmove(host.address + offset, piece.address, piece.size)
        self.device.count(downloads=1, download_bytes=host.size)
        return host

    def download_all(self, buffers: Sequence[Buffer]) -> list[pa.Buffer]:
        if not 0 < (nbytes := sum(buffer.size for buffer in buffers)) <= _PIECE_BYTES:
            return super().download_all(buffers)
        self._launch_graph()
        pieces, hosts = list(map(self._copy_out, buffers)), [pa.allocate_buffer(buffer.size) for buffer in buffers]
        self.wait()
        for host, piece in zip(hosts, pieces, strict=True):
            ctypes.memmove(host.address, piece.address, piece.size)
        self.device.count(downloads=len(buffers), download_bytes=nbytes)
        return hosts

    def write(self, words: Iterable[int]) -> DeviceBuffer:
        packed = array.array("q", words).tobytes()
        buffer = self.allocate(len(packed))
        if packed:
            host = self.device.pinned.take(len(packed))
            memoryview(host).cast("B")[:] = packed
            self._copy_in_order(buffer, host)
        self.device.count(writes=1, write_bytes=len(packed))
        return buffer

    def read(self, buffer: Buffer) -> list[int]:
        host = self._fetch(buffer)
        self.device.count(reads=1, read_bytes=host.size)
        return array.array("q", host.to_pybytes()).tolist()

    def launch(self, kernel: Kernel, threads: int, *arguments: Argument) -> None:
        if threads <= 0:
            return
        if kernel.digest not in self._launched:
            self._launched.update(self.device.load([kernel]))
        function, pack = self._launched[kernel.digest]
        try:
            parameters = pack(*[a.address if type(a) is DeviceBuffer else 0 if a is None else a for a in arguments])
        except struct.error as error:
            given = ", ".join(type(argument).__name__ for argument in arguments)
            raise EngineError(
                f"kernel {kernel.name} takes ({', '.join(kernel.parameters)}) on {self.device.name}, not ({given})"
            ) from error
        self._launch_graph()
        self._compute.launch(function, min(-(-threads // BLOCK_THREADS), self._max_blocks), BLOCK_THREADS, parameters)
        self.device.count(launches=1)

    def load(self, recording: Recording) -> Play | None:
        """A graph's kernels would leave a tenant's own multiprocessors, so such a tenant has none."""
        if self.quota is not None and self.quota.groups:
            return None
        try:
            return self._load(recording)
        except CallError as error:  # Such as for want of memory. Separate launches may still work.
            if not self.device.has_refused_graph:
                self.device.has_refused_graph = True
                _log.warning("Batches on %s take longer, as separate launches: %s", self.device.name, error)
            return None

    def ring(self) -> BufferRing:
        ring, blocks = BufferRing(self), BlockRing(self.allocate)

        def allocate(nbytes: int) -> DeviceBuffer:
            loan = blocks.take(nbytes)
            return DeviceBuffer(loan, loan.block.address, nbytes)

        def upload(host: pa.Buffer) -> DeviceBuffer:
            """The batch's kernels are about to be waited for, so it is other tasks' kernels that this overlaps."""
            buffer = allocate(host.size)
            for offset, piece in self._pinned_pieces(host) if host.size else ():
                self._copy_in_order(buffer.slice(offset, piece.size), piece)
            self.device.count(uploads=1, upload_bytes=host.size)
            return buffer

        ring.allocate, ring.upload = allocate, upload
        return ring

    def read_later(self, buffer: Buffer) -> LaterRead:
        self._later_reads = [each for each in self._later_reads if each[0]() is not None]
        self._later_reads.append((weakref.ref(later := LaterRead()), buffer))
        return later

    def wait(self) -> None:
        self._launch_graph()
        asked = [(later, self._copy_out(buffer)) for wanted, buffer in self._later_reads if (later := wanted())]
        self._compute.synchronize()  # It waits for every upload.
        for later, host in asked:
            later.words = array.array("q", host.to_pybytes()).tolist()
        self._later_reads.clear()
        self._held.clear()
        self._unwaited.clear()
        self._waits += 1
        self.device.count(waits=1, reads=len(asked), read_bytes=sum(host.size for _, host in asked))

    def hold(self, owner: object) -> None:
        self._launch_graph()
        self._hold_until(self._compute.record(), owner)

    def _load(self, recording: Recording) -> Play | None:
        kernels = [launch.kernel for launch in recording.launches]
        self._launched.update(self.device.load(kernels, indirect=True) | self.device.load([run_operations]))
        functions = {each: self._launched[_key(each, each in kernels)][0] for each in (*kernels, run_operations)}
        program, parts = self.write(recording.program), list[GraphPart]()

        def add_part() -> bool:
            if (pinned := self.device.pinned.take_pinned(2 * _WORD_BYTES * len(recording.block))) is not None:
                block = self.allocate(pinned.size // 2)
                parts.append(GraphPart(recording, functions, program, block, pinned, self._max_blocks))
            return pinned is not None

        def play(words: Sequence[int], owner: object) -> Sequence[int]:
            """A control block is in use until the stream next waits, so batches with no wait between need several."""
            for part in parts:
                if part.queued_at != self._waits:
                    return self._play(part, words, owner)
            if len(parts) == _MOST_QUEUED_PLAYS or not add_part():
                self.wait()
            return self._play(parts[-1], words, owner)

        if not add_part():
            return None
        parts[0].graphs[parts[0].key,] = CudaGraph(self.device.driver, parts[0].nodes)
        return play

    def _play(self, part: GraphPart, words: Sequence[int], owner: object) -> Sequence[int]:
        if not part.start(words):
            return part.sent
        part.queued_at = self._waits
        self._held_back.append((part, owner))
        if not part.reads:
            return part.sent
        self.wait()
        return part.received

    def _launch_graph(self) -> None:
        """Queue the recordings that were held back. Only work on new memory may go ahead of them."""
        if not self._held_back:
            return
        parts = [part for part, _ in self._held_back]
        key, graphs = tuple(part.key for part in parts), parts[-1].graphs
        if key not in graphs:
            if len(graphs) == _MOST_GRAPHS:
                graphs.clear()
            graphs[key] = CudaGraph(self.device.driver, [node for part in parts for node in part.nodes])
        self._unwaited += parts
        self._compute.launch_graph(graphs[key])
        self._held_back.clear()
        self.device.count(graphs=1, graph_bytes=sum(part.copied_bytes for part in parts))

    def _allocate(self, nbytes: int, stream: DriverStream) -> DeviceBuffer:
        # An empty buffer needs an address too: in a kernel, 0 means None.
        address, mapped = self.quota.allocate(stream, nbytes) if self.quota else (stream.allocate(nbytes or 1), False)
        self.device.count(allocations=1)
        return DeviceBuffer(_Allocation(self._compute, address, nbytes, self.quota, mapped), address, nbytes)

    def _copy_in_order(self, buffer: Buffer, host: pa.Buffer) -> None:
        self._unwaited.append(host)
        self._compute.copy_to_device(buffer.address, host.address, host.size)
        if len(self._unwaited) > _MAX_HELD:
            self.hold(self._unwaited)
            self._unwaited = []

    def _pinned_pieces(self, host: pa.Buffer) -> Iterator[tuple[int, pa.Buffer]]:
        """Yield the bytes in pinned memory, with their offsets. From any other, CUDA copies while the caller spins."""
        if self.device.pinned.has(host.address):
            yield 0, host
            return
        for offset in range(0, host.size, _PIECE_BYTES):
            piece = host.slice(offset, min(_PIECE_BYTES, host.size - offset))
            pinned = self.device.pinned.take_pinned(piece.size)
            if pinned is not None:
                ctypes.memmove(pinned.address, piece.address, piece.size)
            yield offset, piece if pinned is None else pinned

    def _fetch(self, buffer: Buffer) -> pa.Buffer:
        """Wait, and return the bytes in a block of the pinned pool."""
        self._launch_graph()
        host = self._copy_out(buffer)
        self.wait()
        return host

    def _copy_out(self, buffer: Buffer) -> pa.Buffer:
        if not isinstance(buffer, DeviceBuffer):
            raise EngineError(f"a {type(buffer).__name__} is not memory of {self.device.name}")
        host = self.device.pinned.take(buffer.size)
        if host.size:
            self._unwaited.append(host)  # Ctrl-C may end the wait with the copy still to come.
            self._compute.copy_to_host(host.address, buffer.address, host.size)
        return host

    def _hold_until(self, event: Event, owner: object) -> None:
        self._held.append((event, owner))
        if len(self._held) > _MAX_HELD:
            self._held[0][0].synchronize()
        while self._held and self._held[0][0].done():
            self._held.popleft()


def _key(kernel: Kernel, indirect: bool) -> str:
    return f"{kernel.digest} indirect" if indirect else kernel.digest


def _finish(stream: DriverStream, launched: dict[str, _Loaded]) -> None:
    """Wait for a dropped stream's work. A fault is ignored, since nobody waits for that stream's results."""
    with contextlib.suppress(DeviceError):
        stream.synchronize()
    launched.clear()
