"""Keeps the host's large buffers for reuse while jobs run.

Arrow's allocator gives large blocks back to the system soon after they are freed, and sooner with many threads. Each is
then faulted in and zeroed again, which can cost more than decoding it.
"""

import contextlib
import mmap
import threading
from collections import defaultdict, deque
from collections.abc import Hashable

import numpy as np
import pyarrow as pa

_LEAST_BYTES = 64 << 10
_MOST_BYTES = 32 << 20
_CLASS_BITS = 3
"""Sizes are rounded up to so many leading bits, so that a batch can use the blocks of a slightly different batch."""
_TRIM_SECONDS = 1.0
_CROWDED_BYTES, _LEAST_MAPPED_BYTES = 256 << 20, 256 << 10
"""Only many threads are allowed so much. Their larger blocks are mapped here, since Arrow's huge pages are zeroed
whether or not a task touches them. An untouched page is then free, so sizes are powers of two, and fit more batches."""


def _mapped(nbytes: int) -> pa.Buffer:
    try:
        return pa.py_buffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE))
    except OSError as error:
        raise MemoryError(f"cannot map {nbytes} bytes: {error.strerror}") from error


class _Loan(np.ndarray):
    """The first bytes of a block. Whatever refers to those keeps it alive, and its end returns the block."""

    recycler: "Recycler"
    block: pa.Buffer

    def __del__(self) -> None:
        self.recycler.give_back(self.block)


class Recycler:
    """A pool of idle blocks, by size. It holds what its users allow, and frees a block that is idle for a second.

    A block can come back on any thread at any moment, even within one of its methods, so lending takes no lock.
    """

    def __init__(self) -> None:
        self.idle_bytes = self._most_idle_bytes = 0
        self._idle: defaultdict[int, deque[pa.Buffer]] = defaultdict(deque)
        """The blocks of each size. The last was used most recently, so it may be in a cache, and goes first."""
        self._fewest: dict[int, int] = {}
        """For each size, the fewest that have been idle since the last trim."""
        self._allowed: dict[Hashable, int] = {}
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def allow(self, user: Hashable, nbytes: int) -> None:
        """Let it keep so many more idle bytes, until the same user says 0."""
        with self._lock:
            before, self._allowed[user] = self._most_idle_bytes, nbytes
            if not nbytes:
                del self._allowed[user]
            self._most_idle_bytes = sum(self._allowed.values())
            if self._most_idle_bytes < before:
                self._trim({size: len(blocks) for size, blocks in list(self._idle.items())})
            if self._most_idle_bytes and not before:
                self._stopped = stopped = threading.Event()
                threading.Thread(
                    target=self._trim_until, args=[stopped], name="streamgpu-recycler", daemon=True
                ).start()
            elif not self._most_idle_bytes:
                self._stopped.set()

    def allocate(self, nbytes: int) -> pa.Buffer:
        """Return uninitialised memory, aligned to 64 bytes."""
        if not _LEAST_BYTES <= nbytes <= min(_MOST_BYTES, self._most_idle_bytes):
            return pa.allocate_buffer(nbytes)
        is_mapped = nbytes >= _LEAST_MAPPED_BYTES and self._most_idle_bytes > _CROWDED_BYTES
        shift = nbytes.bit_length() - (1 if is_mapped else _CLASS_BITS)
        blocks = self._idle[size := -(-nbytes >> shift) << shift]
        try:
            block = blocks.pop()
            self.idle_bytes -= size
        except IndexError:
            block = _mapped(size) if is_mapped else pa.allocate_buffer(size)
        self._fewest[size] = min(self._fewest.get(size, 0), len(blocks))
        loan = _Loan(nbytes, np.uint8, block)
        loan.recycler, loan.block = self, block
        return pa.py_buffer(loan)

    def give_back(self, block: pa.Buffer) -> None:
        if self.idle_bytes + (size := block.size) <= self._most_idle_bytes:
            self.idle_bytes += size
            self._idle[size].append(block)

    def _trim_until(self, stopped: threading.Event) -> None:
        while not stopped.wait(_TRIM_SECONDS):
            self._trim(self._fewest)

    def _trim(self, counts: dict[int, int]) -> None:
        """Free so many of the longest idle blocks of each size."""
        for size, count in list(counts.items()):
            with contextlib.suppress(IndexError):  # They have been lent meanwhile.
                for _ in range(count):
                    self._idle[size].popleft()
        self._fewest = {size: len(blocks) for size, blocks in list(self._idle.items())}
        self.idle_bytes = sum(size * count for size, count in list(self._fewest.items()))


RECYCLER = Recycler()
