"""The software driver. It picks the legal schedule that is worst for a careless caller.

Work runs as late as it may, when the host or another stream waits for it, so a missing wait reads what is not there
yet. Memory is freed as early as it may, so a missing `hold` is a use after free.
"""

import ctypes
import os
import random
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from streamgpu.core.errors import DeviceError
from streamgpu.devices.base import DeviceFaultError
from streamgpu.devices.cpu import core_count
from streamgpu.devices.cuda import code
from streamgpu.devices.cuda.driver import Driver, Event, Stream
from streamgpu.devices.emulated.machine import Machine, Program
from streamgpu.kernels.kernel import Kernel

POISON = 0xA5
"""What fresh memory holds. machine.h has it too."""

_MAX_QUEUED = 1024
_MEMORY_BYTES = 3 << 30  # An address has 32 bits for the offset.
_FUEL = 1 << 28
_GROUPS = 8


class EmulatedDriver(Driver):
    description = "the CUDA path on a software driver"
    resident_threads = 1024  # Few, so that a small test goes round a grid-stride loop more than once.

    def __init__(self, seed: int = 0, memory_bytes: int = _MEMORY_BYTES, fuel: int = _FUEL) -> None:
        """`seed` decides how threads interleave. `fuel` is how many turns of loops make a launch a runaway."""
        self.seed, self.fuel = seed, fuel
        self.machine = Machine()
        self.lock = threading.RLock()  # Re-entrant, since the collector may free a buffer on a thread that holds it.
        self.memory_bytes = memory_bytes
        self._sizes: dict[int, int] = {}
        self._in_use = 0
        self._pinned: dict[int, pa.Buffer] = {}

    def stream(self, priority: int = 0, groups: tuple[int, ...] = ()) -> Stream:
        """One launch runs at a time, so neither argument changes what happens."""
        return _Stream(self)

    def group_count(self) -> int:
        return _GROUPS

    def load(self, kernels: Sequence[Kernel]) -> list[Program]:
        texts = code.ptx(kernels)
        with ThreadPoolExecutor(min(4, core_count()), "streamgpu-cc") as pool:
            return list(pool.map(_load, (kernel.name for kernel in kernels), texts))

    def allocate_pinned(self, nbytes: int) -> int:
        memory = pa.allocate_buffer(nbytes)
        ctypes.memset(memory.address, POISON, nbytes)
        self._pinned[memory.address] = memory
        return int(memory.address)

    def free_pinned(self, host: int) -> None:
        memory = self._pinned.pop(host)
        ctypes.memset(host, POISON, memory.size)

    def memory_in_use(self) -> int:
        return self._in_use

    def promise(self, nbytes: int) -> int:
        """Return 0 if there is no room."""
        address = self.machine.promise(nbytes) if 0 < nbytes <= self.memory_bytes - self._in_use else 0
        if address:
            self._sizes[address] = nbytes
            self._in_use += nbytes
        return address

    def release(self, address: int) -> None:
        nbytes = self._sizes.pop(address)
        self._in_use -= nbytes
        self.machine.free(address)


def _load(name: str, ptx: str) -> Program:
    if os.environ.get("STREAMGPU_ASSEMBLE") == "1":
        for sm in code.CHECKED_SMS:
            code.assemble(ptx, sm, name)
    return Program.load(name, ptx)


class _Work(NamedTuple):
    run: Callable[[], str | None]
    """Returns the reason for a fault."""
    kind: str = "work"
    """A "free" runs at the first chance, and like a "wait" or an "allocate" even after a fault."""


class _Stream(Stream):
    """After a fault it skips its work and every wait raises. Unlike a GPU's, the fault spares unrelated streams."""

    def __init__(self, driver: EmulatedDriver) -> None:
        self.fault: str | None = None
        self.lock = driver.lock
        self.finished = 0
        self._queued = 0
        self._wanted = 0
        self._queue: deque[_Work] = deque()
        self._running = False
        self._driver = driver
        self._machine = driver.machine
        self._random = random.Random(driver.seed)

    def allocate(self, nbytes: int) -> int:
        with self.lock:
            address = self._driver.promise(nbytes)
            if not address:
                self.run_to(self._queued)  # As a GPU would, use what this stream is about to free.
                address = self._driver.promise(nbytes)
            if not address:
                in_use = self._driver.memory_in_use()
                raise DeviceError(f"emulated is out of memory: {nbytes:,} bytes were asked for, with {in_use:,} in use")
            self._put(partial(self._machine.operate, "commit", address), "allocate")
            return address

    def free(self, address: int) -> None:
        self._put(partial(self._driver.release, address), "free")

    def fill(self, address: int, byte: int, nbytes: int) -> None:
        self._put(partial(self._machine.operate, "fill", address, byte, nbytes))

    def copy_to_device(self, address: int, host: int, nbytes: int) -> None:
        self._put(partial(self._machine.operate, "copy_to_device", address, host, nbytes))

    def copy_to_host(self, host: int, address: int, nbytes: int) -> None:
        self._put(partial(self._machine.operate, "copy_to_host", host, address, nbytes))

    def launch(self, function: Program, blocks: int, block_threads: int, parameters: bytes) -> None:
        seed, fuel = self._random.getrandbits(64), self._driver.fuel
        self._put(partial(self._machine.launch, function, blocks, block_threads, parameters, seed, fuel))

    def record(self) -> Event:
        return _Event(self, self._queued)

    def wait_for(self, event: Event) -> None:
        assert isinstance(event, _Event)
        self._put(event.reach, "wait")

    def synchronize(self) -> None:
        self.record().synchronize()

    def run_to(self, position: int) -> None:
        with self.lock:
            self._wanted = max(self._wanted, position)
            if self._running:
                return  # The collector has called from within the loop below, which will see to it.
            self._running = True
            try:
                while self._queue and (self.finished < self._wanted or self._queue[0].kind == "free"):
                    work = self._queue.popleft()
                    self.finished += 1
                    if self.fault is None or work.kind != "work":
                        fault = work.run()
                        self.fault = self.fault or fault
            finally:
                self._running = False

    def _put(self, run: Callable[[], str | None], kind: str = "work") -> None:
        work = _Work(run, kind)
        with self.lock:
            self._queued += 1
            self._queue.append(work)
            self.run_to(self._queued - _MAX_QUEUED)


class _Event(Event):
    def __init__(self, stream: _Stream, position: int) -> None:
        self._stream, self._position = stream, position

    def done(self) -> bool:
        with self._stream.lock:
            return self._stream.finished >= self._position

    def reach(self) -> str | None:
        self._stream.run_to(self._position)
        return self._stream.fault

    def synchronize(self) -> None:
        if fault := self.reach():
            raise DeviceFaultError(f"emulated has failed: {fault}")
