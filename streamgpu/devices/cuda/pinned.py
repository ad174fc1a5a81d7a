"""Page-locked host memory, which a GPU copies at full speed while the host goes on. Locking is slow, so we pool it."""

import bisect
import logging
import threading
from collections import deque

import numpy as np
import pyarrow as pa

from streamgpu.devices.cuda.api import CallError
from streamgpu.devices.cuda.driver import Driver

_SMALLEST_BLOCK = 4096
_log = logging.getLogger("streamgpu")


class _Lease:
    """The use of one pinned block. It gives the block back when the last buffer that views it is dropped."""

    __slots__ = ("_host", "_idle")

    def __init__(self, idle: deque[int], host: int) -> None:
        self._idle, self._host = idle, host

    def __del__(self) -> None:
        self._idle.append(self._host)  # No lock: the collector may call this on a thread that holds it.


class PinnedPool:
    """A pool of page-locked host memory.

    Locked pages cannot be swapped, so there is a limit. Past it, `take` gives ordinary memory, and warns once.

    Locking and unlocking take milliseconds, and every control read needs a block. So neither is done under the lock.
    """

    def __init__(self, driver: Driver, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.pinned_bytes = 0
        """In use, idle, or being allocated."""
        self.overflows = 0
        """How often there has been no pinned memory to give."""
        self._driver = driver
        self._idle: dict[int, deque[int]] = {}
        self._blocks: list[tuple[int, int]] = []
        """The address and size of each, in order."""
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> pa.Buffer:
        """Whoever copies from the buffer must keep it, or a slice of it, until the copy is done."""
        pinned = self.take_pinned(nbytes)
        return pa.allocate_buffer(nbytes) if pinned is None else pinned

    def take_pinned(self, nbytes: int) -> pa.Buffer | None:
        """Like `take`, but return None in place of ordinary memory."""
        size = block_size(nbytes)
        with self._lock:
            idle = self._idle.setdefault(size, deque())
            host = idle.pop() if idle else None
        host = host or self._allocate(size)
        return None if host is None else _writable(host, nbytes, _Lease(idle, host))

    def has(self, address: int) -> bool:
        """Whether the address is in one of its blocks."""
        with self._lock:
            after = bisect.bisect_left(self._blocks, (address + 1, 0))
            return after > 0 and address < sum(self._blocks[after - 1])

    def _allocate(self, size: int) -> int | None:
        evicted = self._reserve(size)
        if evicted is None:
            self._overflow(f"The {self.limit_bytes >> 20} MiB of pinned memory are not enough")
            return None
        host = None
        try:
            for each in evicted:
                self._driver.free_pinned(each)
            host = self._driver.allocate_pinned(size)
        except CallError as error:  # A container or WSL may allow less than the limit.
            self._overflow(f"The host gives no more pinned memory ({error})")
        finally:
            with self._lock:
                if host is None:
                    self.pinned_bytes -= size
                else:
                    bisect.insort(self._blocks, (host, size))
        return host

    def _reserve(self, wanted: int) -> list[int] | None:
        """Count a new block, and return the idle ones to free for it. Return None if it cannot fit."""
        with self._lock:
            idle_bytes = sum(size * len(idle) for size, idle in self._idle.items())
            if self.pinned_bytes - idle_bytes + wanted > self.limit_bytes:
                return None
            self.pinned_bytes += wanted
            evicted = []
            for size, idle in sorted(self._idle.items(), reverse=True):
                while idle and self.pinned_bytes > self.limit_bytes:
                    evicted.append(idle.pop())
                    self._blocks.remove((evicted[-1], size))
                    self.pinned_bytes -= size
            return evicted

    def _overflow(self, cause: str) -> None:
        with self._lock:
            self.overflows += 1
            first = self.overflows == 1
        if first:
            _log.warning("%s, so some copies to and from the GPU will be slower.", cause)


def block_size(nbytes: int) -> int:
    """Round up to a quarter of a power of two, since a batch is often just over a whole one."""
    step = max(_SMALLEST_BLOCK, 1 << nbytes.bit_length() >> 3)
    return max(1, -(-nbytes // step)) * step


class _Memory:
    """A pinned block as NumPy sees it, which keeps the block's lease alive."""

    def __init__(self, host: int, nbytes: int, lease: _Lease) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": (host, False)}
        self._lease = lease


def _writable(host: int, nbytes: int, lease: _Lease) -> pa.Buffer:
    """`pa.foreign_buffer` would be read-only."""
    return pa.py_buffer(np.asarray(_Memory(host, nbytes, lease)))
