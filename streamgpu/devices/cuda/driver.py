"""One GPU's context, memory, modules, streams and events, on CUDA's driver API.

Addresses are plain ints, and every failure is a `DeviceError`. Each object frees its handle with its last reference.
"""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from streamgpu.core.errors import DeviceError, EngineError
from streamgpu.devices.cpu import core_count
from streamgpu.devices.cuda import code
from streamgpu.devices.cuda.api import Api, CallError, OutOfMemoryError
from streamgpu.devices.cuda.green import GreenContexts
from streamgpu.kernels.kernel import Kernel

_INVALID_IMAGE, _NO_BINARY_FOR_GPU, _INVALID_PTX = 200, 209, 218
_WORD_BYTES = 8
_HOST_MEMORY, _UNIFIED_MEMORY = 1, 4
"""Kinds of memory. The second is any address that kernels can use, so it covers mapped memory too."""
_MOST_LOADERS = 4
_KEPT_SHARE = 4
"""The pool keeps up to a quarter of the GPU's memory while it is idle, and gives the rest back."""


class Driver:
    """A GPU's primary context, which CuPy and PyTorch use too, and a memory pool in it. Any thread may call it."""

    def __init__(self, api: Api, granule_bytes: int = _WORD_BYTES) -> None:
        """Allocations are rounded up to `granule_bytes`, since `load8` reads the whole of a buffer's last word."""
        self.api, self.cu, self.granule_bytes = api, api.cu, granule_bytes
        self.card = api.fit_card()
        self.context = api.call(self.cu.cuDevicePrimaryCtxRetain, api.device)
        self.pool = self._make_pool()
        self.memory_bytes = 0
        """What the engine may hold, as `read_memory` last found."""
        self.read_memory()
        self._green = GreenContexts(api)
        self._in_green = threading.RLock()
        """CUDA lets only one thread at a time have a green context current. A finaliser may enter it again."""

    def call(self, function: Callable[..., Any], *arguments: Any, context: Any = None) -> Any:
        """Call in `context`, or else the primary one, and put back the context that the thread had."""
        cu, call, wanted = self.cu, self.api.call, self.context if context is None else context
        previous = call(cu.cuCtxGetCurrent)
        if int(previous) == int(wanted):
            return call(function, *arguments)
        call(cu.cuCtxSetCurrent, wanted)
        try:
            return call(function, *arguments)
        finally:
            # An engine thread that had none keeps the primary context, which spares its later calls the switch.
            if int(previous) or wanted is not self.context or not _is_engine_thread():
                cu.cuCtxSetCurrent(previous)

    def release(self, function: Callable[..., Any], *arguments: Any) -> None:
        """For finalisers. After a fault every call fails, and the next one that is not from a finaliser says so."""
        if not sys.is_finalizing():
            with contextlib.suppress(DeviceError):
                self.call(function, *arguments)

    def make_current(self) -> None:
        """Make this GPU the calling thread's current GPU, for other libraries."""
        self.api.call(self.cu.cuCtxSetCurrent, self.context)

    def synchronize(self) -> None:
        """Wait for all work in the context, which includes other tenants'."""
        self.call(self.cu.cuCtxSynchronize)

    def stream(self, priority: int = 0, groups: tuple[int, ...] = ()) -> "DriverStream":
        """A lower `priority` is more urgent. With `groups`, its kernels run only on those multiprocessors."""
        # Non-blocking, so that a user's work on the default stream neither waits for ours nor holds it up.
        cu, flags = self.cu, int(self.cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
        if not groups:
            return DriverStream(self, self.call(cu.cuStreamCreateWithPriority, flags, priority), self.context)
        green = self._green.context(groups)
        context = self.call(cu.cuCtxFromGreenCtx, green)
        with self._in_green:
            return DriverStream(self, self.call(cu.cuGreenCtxStreamCreate, green, flags, priority), context)

    def create_event(self, context: Any) -> Any:
        """Return the handle of an event for the streams of `context`."""
        # Without the first flag, a thread that waits spins on its core.
        flags = self.cu.CUevent_flags.CU_EVENT_BLOCKING_SYNC | self.cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        with contextlib.nullcontext() if context is self.context else self._in_green:
            return self.call(self.cu.cuEventCreate, flags, context=context)

    def record_on(self, stream: int) -> "Event":
        """Return the point after the work queued so far on another library's stream."""
        event = Event(self, self.context)
        self.call(self.cu.cuEventRecord, event.handle, stream)
        return event

    def group_count(self) -> int:
        """Return how many equal groups its multiprocessors form, or raise if they cannot be partitioned."""
        return self._green.group_count()

    def load(self, kernels: Sequence[Kernel], indirect: bool = False) -> list["Function"]:
        """Compile and load kernels, several at a time. See `code.indirect`."""
        names, texts = [kernel.name for kernel in kernels], code.ptx(kernels, self.card.sm)
        texts = list(map(code.indirect, texts)) if indirect else texts
        if len(kernels) <= 1:
            return list(map(self.load_ptx, names, texts))
        with ThreadPoolExecutor(min(_MOST_LOADERS, core_count()), "streamgpu-load") as pool:
            return list(pool.map(self.load_ptx, names, texts))

    def load_ptx(self, name: str, ptx: str) -> "Function":
        """Load a cubin if the installed assembler knows the card. If not, the driver compiles the PTX itself."""
        try:
            if code.can_assemble(self.card.sm):
                try:
                    return Function(self, code.Image(name, ptx, code.assemble(ptx, self.card.sm, name)))
                except CallError as error:
                    if error.status not in (_INVALID_IMAGE, _NO_BINARY_FOR_GPU):
                        raise
            return Function(self, code.Image(name, ptx, ptx.encode() + b"\0"))
        except CallError as error:
            if error.status == _INVALID_PTX:
                raise EngineError(f"kernel {name} did not load: {error}") from error
            raise

    def allocate_pinned(self, nbytes: int) -> int:
        """Return page-locked host memory, aligned to a page. Slow."""
        return int(self.call(self.cu.cuMemHostAlloc, nbytes, self.cu.CU_MEMHOSTALLOC_PORTABLE))

    def free_pinned(self, host: int) -> None:
        """Slow: it may wait for the whole GPU."""
        self.call(self.cu.cuMemFreeHost, host)

    def allocate_mapped(self, nbytes: int) -> int:
        """Return host memory that kernels reach over the bus, at the same address, when the GPU is full. Slow.

        Managed memory would be faster, but paging it for a full GPU can hang a virtual machine's.
        """
        flags = self.cu.CU_MEMHOSTALLOC_PORTABLE | self.cu.CU_MEMHOSTALLOC_DEVICEMAP
        return int(self.call(self.cu.cuMemHostAlloc, nbytes + -nbytes % self.granule_bytes, flags))

    def memory_in_use(self) -> int:
        """Return the bytes of the pool that have been allocated and not freed."""
        return self._pool_bytes(self.cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_USED_MEM_CURRENT)

    def read_memory(self) -> int:
        """Return all that other processes and libraries leave: the free memory, and what the pool has already."""
        reserved = self._pool_bytes(self.cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
        free, total = self.call(self.cu.cuMemGetInfo)
        self.memory_bytes = min(int(free) + reserved, int(total))
        return self.memory_bytes

    def _pool_bytes(self, attribute: Any) -> int:
        return int(self.call(self.cu.cuMemPoolGetAttribute, self.pool, attribute))

    def _make_pool(self) -> Any:
        cu, properties = self.cu, self.cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.api.ordinal
        pool = self.call(cu.cuMemPoolCreate, properties)
        # By default a pool gives all back at every wait, which would be once a batch.
        kept_bytes = cu.cuuint64_t(self.card.total_bytes // _KEPT_SHARE)
        self.call(cu.cuMemPoolSetAttribute, pool, cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, kept_bytes)
        return pool


class Function:
    """A loaded kernel. Its module is unloaded with its last reference, so keep it until its launches have run."""

    _module = None

    def __init__(self, driver: Driver, image: code.Image) -> None:
        self._driver = driver
        self._module = driver.call(driver.cu.cuModuleLoadData, image.data)
        self.handle = driver.call(driver.cu.cuModuleGetFunction, self._module, image.entry.encode())

    def __del__(self) -> None:
        if self._module is not None:
            self._driver.release(self._driver.cu.cuModuleUnload, self._module)


class Event:
    """A point in a stream. It must be of that stream's context."""

    handle = None

    def __init__(self, driver: Driver, context: Any) -> None:
        self._driver = driver
        self.handle = driver.create_event(context)

    def __del__(self) -> None:
        if self.handle is not None:
            self._driver.release(self._driver.cu.cuEventDestroy, self.handle)  # A wait that is queued still holds.

    def done(self) -> bool:
        """Whether the stream has passed it. Never blocks."""
        return bool(self._driver.call(self._driver.cu.cuEventQuery, self.handle))

    def synchronize(self) -> None:
        """Sleep until the stream has passed it."""
        self._driver.call(self._driver.cu.cuEventSynchronize, self.handle)


@dataclass(frozen=True)
class KernelNode:
    """A launch in a graph."""

    function: Function
    blocks: int
    block_threads: int
    parameters: Sequence[int]


@dataclass(frozen=True)
class CopyNode:
    """A copy in a graph, between the GPU's memory and pinned memory."""

    address: int
    host: int
    nbytes: int
    to_host: bool


GraphNode = KernelNode | CopyNode


class CudaGraph:
    """Work that one call queues, and that runs in order. Its functions and memory must outlast its launches.

    It is built node by node. While a stream was being captured, any thread's wait for the whole GPU would fail.
    """

    handle = None

    def __init__(self, driver: Driver, nodes: Sequence[GraphNode]) -> None:
        self._driver = driver
        graph, before = driver.call(driver.cu.cuGraphCreate, 0), list[Any]()
        try:
            for node in nodes:
                before = [self._add(graph, before, node)]
            self.handle = driver.call(driver.cu.cuGraphInstantiate, graph, 0)
        finally:
            driver.release(driver.cu.cuGraphDestroy, graph)

    def __del__(self) -> None:
        if self.handle is not None:
            self._driver.release(self._driver.cu.cuGraphExecDestroy, self.handle)  # A launch that is queued still runs.

    def _add(self, graph: Any, before: list[Any], node: GraphNode) -> Any:
        cu, call = self._driver.cu, self._driver.call
        if isinstance(node, KernelNode):
            values = (ctypes.c_int64 * len(node.parameters))(*node.parameters)
            pointers, launch = _pointers_into(values), cu.CUDA_KERNEL_NODE_PARAMS()
            launch.func, launch.kernelParams = node.function.handle, ctypes.addressof(pointers)
            launch.gridDimX, launch.blockDimX = node.blocks, node.block_threads
            launch.gridDimY = launch.gridDimZ = launch.blockDimY = launch.blockDimZ = 1
            return call(cu.cuGraphAddKernelNode, graph, before, len(before), launch)
        copy, on_host, on_device = cu.CUDA_MEMCPY3D(), *map(cu.CUmemorytype, (_HOST_MEMORY, _UNIFIED_MEMORY))
        if node.to_host:
            copy.srcMemoryType, copy.srcDevice = on_device, node.address
            copy.dstMemoryType, copy.dstHost = on_host, node.host
        else:
            copy.srcMemoryType, copy.srcHost = on_host, node.host
            copy.dstMemoryType, copy.dstDevice = on_device, node.address
        copy.WidthInBytes = copy.srcPitch = copy.dstPitch = node.nbytes
        copy.Height = copy.Depth = copy.srcHeight = copy.dstHeight = 1
        return call(cu.cuGraphAddMemcpyNode, graph, before, len(before), copy, self._driver.context)


class DriverStream:
    """A queue of work, which runs in order and at any time before a `synchronize`.

    Allocating and freeing are queued work too. Memory may be used between the two, by this stream or by one that events
    order between them. Host memory must stay as it is until its copy has run.
    """

    def __init__(self, driver: Driver, handle: Any, context: Any) -> None:
        self.handle = handle
        self._driver, self._cu, self._call, self._context = driver, driver.cu, driver.call, context
        self._end: Event | None = None

    def __del__(self) -> None:
        self._driver.release(self._cu.cuStreamDestroy, self.handle)  # Its queued work still runs.

    def allocate(self, nbytes: int) -> int:
        """Return an address that is a multiple of 64. `nbytes` is not 0."""
        rounded = nbytes + -nbytes % self._driver.granule_bytes
        try:
            return int(self._call(self._cu.cuMemAllocFromPoolAsync, rounded, self._driver.pool, self.handle))
        except OutOfMemoryError as error:
            left, used = self._driver.read_memory(), self._driver.memory_in_use()
            raise OutOfMemoryError(
                f"{self._driver.api.name} is out of memory: {nbytes:,} bytes were asked for, with {used:,} in use of "
                f"the {left:,} that other processes leave"
            ) from error

    def free(self, address: int) -> None:
        """May be called from any thread, and from a finaliser."""
        self._driver.release(self._cu.cuMemFreeAsync, address, self.handle)

    def free_mapped(self, address: int) -> None:
        """Like `free`. CUDA cannot queue the freeing of mapped memory, so this waits for the stream."""
        with contextlib.suppress(DeviceError):
            self.record().synchronize()
        self._driver.release(self._cu.cuMemFreeHost, address)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        self._call(self._cu.cuMemsetD8Async, address, byte, nbytes, self.handle)

    def copy_to_device(self, address: int, host: int, nbytes: int) -> None:
        self._call(self._cu.cuMemcpyHtoDAsync, address, host, nbytes, self.handle)

    def copy_to_host(self, host: int, address: int, nbytes: int) -> None:
        self._call(self._cu.cuMemcpyDtoHAsync, host, address, nbytes, self.handle)

    def launch(self, function: Function, blocks: int, block_threads: int, parameters: bytes) -> None:
        """`parameters` has 8 bytes for each of the function's."""
        values = ctypes.create_string_buffer(parameters, len(parameters))
        pointers = _pointers_into(values)
        shape, shared_bytes, extra = (blocks, 1, 1, block_threads, 1, 1), 0, 0
        launch = self._cu.cuLaunchKernel
        self._call(launch, function.handle, *shape, shared_bytes, self.handle, ctypes.addressof(pointers), extra)

    def launch_graph(self, graph: CudaGraph) -> None:
        """Its kernels take this stream's priority."""
        self._call(self._cu.cuGraphLaunch, graph.handle, self.handle)

    def record(self) -> Event:
        """Return the point after the work queued so far."""
        event = Event(self._driver, self._context)
        self._call(self._cu.cuEventRecord, event.handle, self.handle)
        return event

    def wait_for(self, event: Event) -> None:
        """Hold back later work until another stream has passed `event`. The host does not wait."""
        self._call(self._cu.cuStreamWaitEvent, self.handle, event.handle, 0)

    def synchronize(self) -> None:
        """Sleep until the work queued so far is done. `cuStreamSynchronize` would spin, so this waits for an event."""
        if self._end is None:
            self._end = Event(self._driver, self._context)
        self._call(self._cu.cuEventRecord, self._end.handle, self.handle)
        self._end.synchronize()


def _pointers_into(values: "ctypes.Array[Any]") -> "ctypes.Array[ctypes.c_uint64]":
    """The driver takes a pointer to each parameter, and copies the values before it returns."""
    addresses = range(ctypes.addressof(values), ctypes.addressof(values) + ctypes.sizeof(values), _WORD_BYTES)
    return (ctypes.c_uint64 * len(addresses))(*addresses)


def _is_engine_thread() -> bool:
    return threading.current_thread().name.startswith("streamgpu")
