"""Page-locked host memory, which a GPU copies at full speed while the host goes on. Locking is slow, so we pool it."""

import logging
import threading
from collections import deque

import numpy as np
import pyarrow as pa

from streamgpu.devices.cuda.driver import Driver

_SMALLEST_BLOCK = 4096
_log = logging.getLogger("streamgpu")


class _Lease:
    """Gives a block back when the last buffer that views it is dropped."""

    __slots__ = ("_host", "_idle")

    def __init__(self, idle: deque[int], host: int) -> None:
        self._idle, self._host = idle, host

    def __del__(self) -> None:
        self._idle.append(self._host)  # No lock: the collector may call this on a thread that holds it.


class PinnedPool:
    """Locked pages cannot be swapped, so there is a limit. Past it, `take` gives ordinary memory, and warns once."""

    def __init__(self, driver: Driver, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.pinned_bytes = 0
        """In use or idle."""
        self.overflows = 0
        """How often `take` has had to give ordinary memory."""
        self._driver = driver
        self._idle: dict[int, deque[int]] = {}
        self._lock = threading.Lock()

    def take(self, nbytes: int) -> pa.Buffer:
        """Whoever copies from the buffer must keep it, or a slice of it, until the copy is done."""
        size = _block_size(nbytes)
        with self._lock:
            idle = self._idle.setdefault(size, deque())
            if idle:
                host = idle.pop()
            elif self._make_room(size):
                host = self._driver.allocate_pinned(size)
                self.pinned_bytes += size
            else:
                self._overflow()
                return pa.allocate_buffer(nbytes)
        return _writable(host, nbytes, _Lease(idle, host))

    def _make_room(self, wanted: int) -> bool:
        idle_bytes = sum(size * len(idle) for size, idle in self._idle.items())
        if self.pinned_bytes - idle_bytes + wanted > self.limit_bytes:
            return False
        for size, idle in sorted(self._idle.items(), reverse=True):
            while idle and self.pinned_bytes + wanted > self.limit_bytes:
                self._driver.free_pinned(idle.pop())
                self.pinned_bytes -= size
        return True

    def _overflow(self) -> None:
        if not self.overflows:
            _log.warning(
                "The %d MiB of pinned memory are not enough, so some copies to the GPU will be slower.",
                self.limit_bytes >> 20,
            )
        self.overflows += 1


def _block_size(nbytes: int) -> int:
    """Round up to a quarter of a power of two, since a batch is often just over a whole one."""
    step = max(_SMALLEST_BLOCK, 1 << nbytes.bit_length() >> 3)
    return max(1, -(-nbytes // step)) * step


class _Memory:
    def __init__(self, host: int, nbytes: int, lease: _Lease) -> None:
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (nbytes,), "data": (host, False)}
        self._lease = lease


def _writable(host: int, nbytes: int, lease: _Lease) -> pa.Buffer:
    """`pa.foreign_buffer` would be read-only."""
    return pa.py_buffer(np.asarray(_Memory(host, nbytes, lease)))
