"""Decides how large a spout's micro-batches are."""

import math
import statistics
from collections.abc import Callable

from streamgpu.columns.column import WORD_BYTES
from streamgpu.devices.cpu import CPU

_MIN_BATCH_BYTES = 64 << 10
_MIN_SPARSE_BYTES = 1 << 10
"""A batch goes below the usual least only if its records are short and its columns many, as with missing vectors."""
_SLICE_FILL = 0.9
_DECODED_GROWTH = 16
_SHORT_RECORD_BYTES = 16
_STRETCH, _STRETCHED_ROWS = 4, 1 << 16
"""A batch costs as much Python as some thousands of rows cost kernels. So long records, which decode to far less than
their size, may fill so many times the CPU's usual batch, up to so many rows."""
_BACKPRESSURE_SAMPLE_SECONDS = 0.25
_LEAST_DOWNSTREAM_SECONDS, _MOST_DOWNSTREAM_SECONDS = 0.1, 0.5
_HELPFUL_RATIO = 0.75
"""Half a batch must take less than this share of the time of a whole one, or most of that time is a fixed cost."""
_TRICKLE_SHARE, _TRICKLE_VALUES = 16, 1 << 13
"""A batch so far from full, and of so few values, says nothing of the size that a full one should have."""
_TIMED_BATCHES, _STALE_BATCHES = 5, 64


class _BatchTimes:
    """How long recent batches of each size took. A size is a power of two, in rows."""

    def __init__(self) -> None:
        self._batches = 0
        self._seconds: dict[int, tuple[int, tuple[float, ...]]] = {}
        """For each size: the number of its last batch, and its last few times. Tasks share it, so none is changed."""

    def add(self, size: int, seconds: float) -> None:
        self._batches += 1
        self._seconds[size] = self._batches, (*self._recent(size), seconds)[-_TIMED_BATCHES:]

    def halving_helps(self, size: int) -> bool | None:
        """Return whether half of `size` takes much less time, or None if one of them has not been tried lately."""
        whole, half = self._recent(size), self._recent(size - 1)
        return bool(statistics.median(half) < _HELPFUL_RATIO * statistics.median(whole)) if whole and half else None

    def _recent(self, size: int) -> tuple[float, ...]:
        last, seconds = self._seconds.get(size, (0, ()))
        return seconds if self._batches - last < _STALE_BATCHES else ()


class BatchSizer:
    """The size of a spout's micro-batches, which follows how long the last batches took.

    A batch should take at most a quarter of the latency target. Under backpressure, batches also shrink to what the
    slow task downstream gets through in that time. A spout with a backlog would otherwise give that task many seconds
    of work at once: barriers would wait behind it, and the autoscaler would measure nothing for most seconds.

    A batch also has a fixed cost, which grows with its columns and with the load on the machine. Where that is most of
    its time, smaller batches only waste the CPU, so batches stay large even though they miss the target.
    """

    def __init__(self, latency_seconds: float, columns: int, allowance: Callable[[], tuple[int, float]]) -> None:
        """`columns` is how many values each row decodes to, or 0 if the spout gives Arrow batches.

        `allowance()` is how many bytes a batch may now have, and how long it may take for other jobs' sake.
        """
        self.budget_seconds = latency_seconds / 4
        self.target_bytes = _MIN_BATCH_BYTES
        self._columns = columns
        self._allowance = allowance
        # Smaller batches only slow a task whose time goes on a round trip, so a job that can wait gets larger batches.
        self._downstream_seconds = min(max(self.budget_seconds, _LEAST_DOWNSTREAM_SECONDS), _MOST_DOWNSTREAM_SECONDS)
        self._downstream_bytes_per_second = math.inf
        """The bytes that were read for each second of backpressure. That overstates the rate downstream."""
        self._sampled_bytes, self._sampled_seconds = 0, 0.0
        self._times = _BatchTimes()

    def start(self) -> None:
        """Choose the first size. It is small within a time slice, and where records may decode to far more bytes."""
        most_bytes, most_seconds = self._allowance()
        self.target_bytes = most_bytes if most_seconds == math.inf else min(most_bytes, _MIN_BATCH_BYTES)
        if self._columns:
            fitting_bytes = self._most_rows(most_bytes) * _SHORT_RECORD_BYTES
            self.target_bytes = min(
                self.target_bytes, _MIN_SPARSE_BYTES if self._is_wide(most_bytes) else fitting_bytes
            )

    def next_bytes(self) -> int:
        return min(self.target_bytes, self._stretched(self._allowance()[0]))

    def observe(self, seconds: float, rows: int = 0, nbytes: int = 0, backpressure_seconds: float = 0.0) -> None:
        """Size later batches by how long this batch took, by its size, and by the backpressure since the last batch."""
        is_trickle = 0 < _TRICKLE_SHARE * nbytes < self.target_bytes and rows * self._columns < _TRICKLE_VALUES
        if is_trickle and seconds < self.budget_seconds and not backpressure_seconds:
            self._sampled_bytes += nbytes
            return
        most_bytes, most_seconds = self._allowance()
        size = before_bytes = self.target_bytes
        budget_seconds, most_rows = min(self.budget_seconds, most_seconds), self._most_rows(most_bytes)
        if most_seconds < self.budget_seconds and nbytes and seconds and rows <= most_rows // 2:
            # A time slice is short, so it must be filled. Halving and doubling would swing, with batches in flight.
            fitting_bytes = min(nbytes * _SLICE_FILL * most_seconds / seconds, 4 * size)
            size = max(min(2 * size, _MIN_BATCH_BYTES), round(math.sqrt(size * fitting_bytes)))
        else:
            shrinks, grows = self._judge(seconds, rows, budget_seconds)
            if rows > most_rows:
                size = max(min(size, _MIN_SPARSE_BYTES), size // 2)
            elif shrinks:
                size = max(min(size, _MIN_BATCH_BYTES), size // 2)
            elif grows and rows <= most_rows // 2:
                size *= 2
        if rows and nbytes and self._is_wide(most_bytes):
            # Rows this wide leave no room to overshoot while earlier batches are still in flight.
            size = min(size, max(nbytes * most_rows // rows, _MIN_SPARSE_BYTES))
        stretched_bytes = min(before_bytes * _STRETCHED_ROWS // max(rows, 1), self._stretched(most_bytes))
        downstream_bytes = self._downstream_seconds * self._downstream_rate(nbytes, backpressure_seconds)
        self.target_bytes = int(min(size, max(most_bytes, stretched_bytes), max(_MIN_BATCH_BYTES, downstream_bytes)))

    def _judge(self, seconds: float, rows: int, budget_seconds: float) -> tuple[bool, bool]:
        """Return whether a batch's time calls for smaller batches, and whether it allows larger ones."""
        is_slow, is_quick = seconds > budget_seconds, seconds < 0.4 * budget_seconds
        if not rows:
            return is_slow, is_quick
        self._times.add(size := round(math.log2(rows)), seconds)
        from_here, from_above = self._times.halving_helps(size), self._times.halving_helps(size + 1)
        is_flat = from_here is False or self.target_bytes <= _MIN_BATCH_BYTES
        grows = is_quick or from_above is False or (from_above is None and is_flat)
        return is_slow and not (grows or is_flat), grows

    def _downstream_rate(self, nbytes: int, backpressure_seconds: float) -> float:
        """Return bytes a second. The rate grows again as soon as more has been read than in the last sample."""
        self._sampled_bytes += nbytes
        self._sampled_seconds += backpressure_seconds
        if (seconds := self._sampled_seconds) >= _BACKPRESSURE_SAMPLE_SECONDS:  # Read once: another task may reset it.
            self._downstream_bytes_per_second = self._sampled_bytes / seconds
            self._sampled_bytes, self._sampled_seconds = 0, 0.0
        return max(self._downstream_bytes_per_second, self._sampled_bytes / _BACKPRESSURE_SAMPLE_SECONDS)

    def _stretched(self, most_bytes: int) -> int:
        return most_bytes * _STRETCH if self._columns and most_bytes == CPU.batch_bytes else most_bytes

    def _is_wide(self, most_bytes: int) -> bool:
        """Whether even the usual least batch, of short records, would decode to too much."""
        return bool(self._columns) and self._most_rows(most_bytes) * _SHORT_RECORD_BYTES < _MIN_BATCH_BYTES

    def _most_rows(self, most_bytes: int) -> int:
        return _DECODED_GROWTH * most_bytes // (WORD_BYTES * self._columns) if self._columns else most_bytes
