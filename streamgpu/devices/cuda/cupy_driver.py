"""A real GPU, through CuPy's bindings of the CUDA runtime and driver.

Device memory comes from a stream-ordered pool of CUDA's. CuPy's `MemoryPool` keeps a free list for each stream, so it
could neither take a buffer on the copy stream and free it on the compute stream, nor reuse a dropped lane's memory.
"""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

from streamgpu.core.errors import DeviceError
from streamgpu.devices.base import DeviceFaultError
from streamgpu.devices.cuda import code
from streamgpu.devices.cuda.driver import Driver, Event, Stream
from streamgpu.devices.cuda.green import GreenContexts
from streamgpu.kernels.kernel import Kernel
from streamgpu.kernels.native import ENTRY

_OUT_OF_MEMORY, _NOT_READY = 2, 600  # The runtime and the driver number them alike.
_WORD_BYTES = 8
_KEPT_SHARE = 4
"""The pool keeps up to a quarter of the GPU's memory while it is idle, and gives the rest back."""


class CupyDriver(Driver):
    def __init__(self, ordinal: int) -> None:
        self.name = f"cuda:{ordinal}"
        try:
            from cupy.cuda import driver, runtime
        except ImportError as error:
            raise DeviceError(f'device "{self.name}" needs CuPy, which did not load: {error}') from error
        self.runtime, self.driver = runtime, driver
        self._ordinal = ordinal
        facts = self.call(runtime.getDeviceProperties, ordinal)
        self._sm = 10 * facts["major"] + facts["minor"]
        self.description = f"{facts['name'].decode()}, {facts['totalGlobalMem'] / 2**30:.0f} GiB, sm_{self._sm}"
        self.resident_threads = facts["multiProcessorCount"] * facts["maxThreadsPerMultiProcessor"]
        if self._sm < code.OLDEST_SM:
            raise DeviceError(f"{self.name} ({self.description}) is too old: sm_{code.OLDEST_SM} or later is needed")
        if not self.call(runtime.deviceGetAttribute, runtime.cudaDevAttrMemoryPoolsSupported, ordinal):
            raise DeviceError(f"{self.name} ({self.description}) has no stream-ordered memory pools, which are needed")
        properties = runtime.MemPoolProps(
            runtime.cudaMemAllocationTypePinned,
            runtime.cudaMemHandleTypeNone,
            runtime.cudaMemLocationTypeDevice,
            ordinal,
        )
        self.pool = self.call(runtime.memPoolCreate, properties)
        # By default a pool gives all back at every wait, which would be once a batch.
        kept_bytes = facts["totalGlobalMem"] // _KEPT_SHARE
        self.call(runtime.memPoolSetAttribute, self.pool, runtime.cudaMemPoolAttrReleaseThreshold, kept_bytes)
        self.memory_bytes = self.call(runtime.memGetInfo)[0]
        self._green = GreenContexts(ordinal)

    def stream(self, priority: int = 0, groups: tuple[int, ...] = ()) -> Stream:
        if groups:
            return _Stream(self, self.call(self._green.stream, groups, priority))
        # Non-blocking, so that a user's work on the default stream neither waits for ours nor holds it up.
        return _Stream(self, self.call(self.runtime.streamCreateWithPriority, self.runtime.streamNonBlocking, priority))

    def group_count(self) -> int:
        return int(self.call(self._green.group_count))

    def load(self, kernels: Sequence[Kernel]) -> list[int]:
        modules = [self.call(self.driver.moduleLoadData, cubin) for cubin in code.cubins(kernels, self._sm)]
        return [self.call(self.driver.moduleGetFunction, module, ENTRY) for module in modules]

    def allocate_pinned(self, nbytes: int) -> int:
        return int(self.call(self.runtime.hostAlloc, nbytes, self.runtime.hostAllocPortable))

    def free_pinned(self, host: int) -> None:
        self.call(self.runtime.freeHost, host)

    def memory_in_use(self) -> int:
        return int(self.call(self.runtime.memPoolGetAttribute, self.pool, self.runtime.cudaMemPoolAttrUsedMemCurrent))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The current GPU belongs to the thread, and a user's code may have chosen another, which is put back."""
        try:
            # CuPy keeps the GIL for getDevice and setDevice, but not for the calls on contexts.
            previous = 0 if self.runtime.getDevice() == self._ordinal else self.driver.ctxGetCurrent()
            self.runtime.setDevice(self._ordinal)  # This also gives a new thread its context.
            try:
                return function(*arguments)
            finally:
                if previous:
                    self.driver.ctxSetCurrent(previous)
        except (self.runtime.CUDARuntimeError, self.driver.CUDADriverError) as error:
            if error.status == _OUT_OF_MEMORY:
                raise DeviceError(f"{self.name} is out of memory: {error}, in {function.__name__}") from error
            raise DeviceFaultError(f"{self.name} has failed: {error}, in {function.__name__}") from error

    def release(self, function: Callable[..., Any], *arguments: Any) -> None:
        """For finalisers. After a fault every call fails, and the next one that is not from a finaliser says so."""
        if not sys.is_finalizing():
            with contextlib.suppress(DeviceError):
                self.call(function, *arguments)


class _Stream(Stream):
    def __init__(self, driver: CupyDriver, handle: int) -> None:
        self._driver, self._runtime, self._call = driver, driver.runtime, driver.call
        self._handle = handle

    def __del__(self) -> None:
        self._driver.release(self._runtime.streamDestroy, self._handle)  # Its queued work still runs.

    def allocate(self, nbytes: int) -> int:
        return int(self._call(self._runtime.mallocFromPoolAsync, nbytes, self._driver.pool, self._handle))

    def free(self, address: int) -> None:
        self._driver.release(self._runtime.freeAsync, address, self._handle)

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        self._call(self._runtime.memsetAsync, address, byte, nbytes, self._handle)

    def copy_to_device(self, address: int, host: int, nbytes: int) -> None:
        self._call(self._runtime.memcpyAsync, address, host, nbytes, self._runtime.memcpyHostToDevice, self._handle)

    def copy_to_host(self, host: int, address: int, nbytes: int) -> None:
        self._call(self._runtime.memcpyAsync, host, address, nbytes, self._runtime.memcpyDeviceToHost, self._handle)

    def launch(self, function: int, blocks: int, block_threads: int, parameters: bytes) -> None:
        # The driver takes a pointer to each parameter, and copies the values before it returns.
        values = ctypes.create_string_buffer(parameters)
        first = ctypes.addressof(values)
        pointers = (ctypes.c_uint64 * (len(parameters) // _WORD_BYTES))(
            *range(first, first + len(parameters), _WORD_BYTES)
        )
        shape, shared_bytes, extra = (blocks, 1, 1, block_threads, 1, 1), 0, 0
        launch = self._driver.driver.launchKernel
        self._call(launch, function, *shape, shared_bytes, self._handle, ctypes.addressof(pointers), extra)

    def record(self) -> Event:
        event = _Event(self._driver)
        self._call(self._runtime.eventRecord, event.handle, self._handle)
        return event

    def wait_for(self, event: Event) -> None:
        assert isinstance(event, _Event)
        self._call(self._runtime.streamWaitEvent, self._handle, event.handle)

    def synchronize(self) -> None:
        self._call(self._runtime.streamSynchronize, self._handle)


class _Event(Event):
    handle = 0

    def __init__(self, driver: CupyDriver) -> None:
        self._driver, self._runtime = driver, driver.runtime
        self.handle = driver.call(self._runtime.eventCreateWithFlags, self._runtime.eventDisableTiming)

    def __del__(self) -> None:
        if self.handle:
            self._driver.release(self._runtime.eventDestroy, self.handle)  # A wait for it that is queued still holds.

    def done(self) -> bool:
        status = self._driver.call(self._runtime.eventQuery, self.handle)  # Alone of these calls, it does not raise.
        if status not in (0, _NOT_READY):
            raise DeviceFaultError(f"{self._driver.name} has failed: {self._runtime.CUDARuntimeError(status)}")
        return bool(status == 0)

    def synchronize(self) -> None:
        self._driver.call(self._runtime.eventSynchronize, self.handle)
