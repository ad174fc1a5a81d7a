"""Decides which of a spout's partitions is read next, when, and how much of it."""

import functools
import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable

import pyarrow as pa

from streamgpu.columns.conform import conform
from streamgpu.columns.sizes import word_row_bytes
from streamgpu.core.errors import BoltError
from streamgpu.core.spout import Partition
from streamgpu.core.time import AFTER_ALL_US, SECOND_US
from streamgpu.formats.base import Chunk, DecodingSpout
from streamgpu.planner.logical import Read
from streamgpu.runtime.source.partitions import OpenPartition, Partitions
from streamgpu.runtime.source.sizer import BatchSizer
from streamgpu.runtime.source.watermarks import PartitionEvent, Silence, WatermarkTracker

_MAX_OPEN_BOUNDED = 128  # Each may hold a file and a decompressor.
_OPEN_SHARE = 4
_FIRST_BACKOFF_SECONDS = 0.001
_FIRST_LIVE_BACKOFF_SECONDS = 0.004
"""For a live partition that is at its end. To wake for an empty poll costs a quarter of what a small batch does."""
_MAX_LINGER_SECONDS = 1.0
_SLEEP_SECONDS = 0.25
"""Between the polls of a partition that is at its end, and will say when it has rows."""
_DISCOVERY_SECONDS = 1.0
_PAUSE_SECONDS = 0.005

_Polled = tuple[Chunk | pa.RecordBatch, int]
"""A chunk, and its size in bytes."""


class PartitionPoller:
    """The scheduler of one spout's polls on one worker. It is used under the `SourceReader`'s lock.

    An open partition is due, or resting until a time, or paused because it is far ahead of the others in event time.
    A micro-batch closes when it is full, or else after a quarter of the latency target.
    """

    def __init__(
        self,
        read: Read,
        schema: pa.Schema,
        partitions: Partitions,
        watermarks: WatermarkTracker,
        sizer: BatchSizer,
        notify: Callable[[PartitionEvent | Silence], None],
        wake: Callable[[], None],
    ) -> None:
        """`notify(event)` puts an event in the sequence of chunks. `wake()` asks for a poll, from any thread."""
        self._bounded = read.spout.bounded
        self._decodes = isinstance(read.spout, DecodingSpout)
        self._schema, self._row_bytes = schema, word_row_bytes(schema)
        self._partitions = partitions
        self._watermarks = watermarks
        self._sizer = sizer
        self._most_open = _MAX_OPEN_BOUNDED
        self._notify = notify
        self._wake = wake
        self._idle_seconds = read.time.idle_timeout_us / SECOND_US if read.time and read.time.idle_timeout_us else None
        self._linger_seconds = min(sizer.budget_seconds, _MAX_LINGER_SECONDS)
        self.discovers = True
        """Whether it looks for new partitions. Only one worker does, or two might take the same partition."""
        self.backlog_bytes = 0
        """A batch's worth if more is known to wait, and otherwise 0."""
        self._turn = itertools.count()
        self._live: set[OpenPartition] = set()
        self._arrived: deque[OpenPartition] = deque()
        self._due: list[tuple[int, int, OpenPartition]] = []
        """The earliest in event time first, which moves the watermark soonest and so keeps state small."""
        self._resting: list[tuple[float, int, OpenPartition]] = []
        self._paused: list[tuple[int, int, OpenPartition]] = []
        self._silence_at = -math.inf
        self._discover_at = self._recheck_at = self._last_row_at = math.inf

    def fit_open_partitions(self, partition_bytes: int, limit_bytes: int) -> None:
        """Open no more of a bounded spout's partitions at once than fit in a share of the job's memory limit."""
        self._most_open = min(max(limit_bytes // (_OPEN_SHARE * max(partition_bytes, 1)), 1), _MAX_OPEN_BOUNDED)

    def start(self, now: float) -> None:
        """Open the first partitions. An unbounded spout's are all opened now, so that "latest" means this moment."""
        self._discover_at = math.inf if self._bounded else now + _DISCOVERY_SECONDS
        self._last_row_at = now
        self._sizer.start()
        self._open_more()
        self._resume_paused()

    @property
    def exhausted(self) -> bool:
        return self._bounded and not (self._partitions.unopened or self._live)

    @property
    def has_due(self) -> bool:
        """Whether another poll may find a chunk at once."""
        return bool(self._due or self._arrived or self._partitions.unopened)

    @property
    def is_resting(self) -> bool:
        """Whether a poll before `next_poll_at` would do nothing: no partition is due, paused, or pausing others."""
        is_aligning = self._paused or self._watermarks.behind_us < AFTER_ALL_US
        return not (self._bounded or self.has_due or is_aligning)

    @property
    def next_poll_at(self) -> float:
        return min(self._discover_at, self._recheck_at, self._resting[0][0] if self._resting else math.inf)

    def poll(self, clock: Callable[[], float], aligns: bool = True) -> tuple[str, Chunk | pa.RecordBatch, int] | None:
        """Return the name of the first due partition that has rows, its next chunk, and the chunk's size.

        Unless it `aligns`, no partition is paused for being ahead: the one behind may be waiting for it at a barrier.
        """
        now = clock()
        if now >= self._discover_at:
            self._discover(now)
        while self._arrived:
            self._end_rest(self._arrived.popleft())
        while self._resting and self._resting[0][0] <= now:
            self._make_due(heapq.heappop(self._resting)[2])
        limit_us = self._resume_paused() if aligns else self._resume_up_to(AFTER_ALL_US)
        while (self._partitions.unopened and self._open_more()) or self._due:
            reader = heapq.heappop(self._due)[2]
            # An idle partition holds nothing back, so it is never paused: time would move on past its new rows.
            if not reader.idle and (time_us := self._watermarks.time_us(reader.name)) > limit_us:
                heapq.heappush(self._paused, (time_us, next(self._turn), reader))
            elif (chunk := self._poll(reader, clock, now)) is not None:
                self._last_row_at = now
                return reader.name, *chunk
            elif not reader.has_backlog and limit_us < AFTER_ALL_US:
                limit_us = self._resume_paused()
        self.backlog_bytes = 0
        self._recheck_at = now + _PAUSE_SECONDS if self._paused else math.inf
        self._watch_silence(now)
        return None

    def hurry(self) -> None:
        """End the waits between polls and between looks for new partitions, for a driver whose clock stands still."""
        self._resting = sorted((-math.inf, turn, reader) for _, turn, reader in self._resting)
        self._discover_at = self._silence_at = -math.inf

    def forget_closed(self) -> None:
        """Stop polling the partitions that have gone to another worker."""
        self._live &= set(self._partitions.open.values())
        self._due = sorted(entry for entry in self._due if entry[2] in self._live)
        self._resting = sorted(entry for entry in self._resting if entry[2] in self._live)
        self._paused = sorted(entry for entry in self._paused if entry[2] in self._live)

    def end_silence(self, now: float) -> None:
        """Note that the spout has read a row on another worker."""
        self._last_row_at = now

    def _resume_paused(self) -> int:
        """Resume the partitions that are no longer too far ahead, and return the time at which that begins."""
        return self._resume_up_to(self._watermarks.align([each.name for each in self._live if each.has_backlog]))

    def _resume_up_to(self, limit_us: int) -> int:
        while self._paused and self._paused[0][0] <= limit_us:
            self._make_due(heapq.heappop(self._paused)[2])
        return limit_us

    def _poll(self, reader: OpenPartition, clock: Callable[[], float], now: float) -> _Polled | None:
        partition = reader.partition
        with self._partitions.blame:
            chunk = None if partition.finished() else self._gather(partition, clock)
            finished, reader.lag = partition.finished(), partition.lag()
            at_end = chunk is None and (finished or partition.caught_up())
        if chunk is None and finished:
            reader.has_backlog = False
            self._live.remove(reader)
            self._partitions.finish(reader)
            self._notify(PartitionEvent("finished", reader.name))
            return None
        self._watch_idleness(reader, at_end, now)
        if chunk is None:
            reader.has_backlog = not at_end
            self._rest(reader, now, at_end)
            return None
        reader.backoff_seconds = 0.0
        reader.has_backlog = bool(self._bounded or reader.lag or chunk[1] >= self._sizer.target_bytes // 2)
        self.backlog_bytes = self._sizer.target_bytes * reader.has_backlog
        if finished or reader.has_backlog:
            self._make_due(reader)
        else:
            heapq.heappush(self._resting, (now + self._linger_seconds, next(self._turn), reader))
        return chunk

    def _watch_idleness(self, reader: OpenPartition, at_end: bool, now: float) -> None:
        if self._idle_seconds is None:
            return
        reader.polled_at = now
        reader.quiet_since = None if not at_end else now if reader.quiet_since is None else reader.quiet_since
        idle = reader.quiet_since is not None and now - reader.quiet_since >= self._idle_seconds
        if idle != reader.idle:
            reader.idle = idle
            self._notify(PartitionEvent("idle" if idle else "joined", reader.name))

    def _watch_silence(self, now: float) -> None:
        """Time moves on only to the moment at which every partition was last found at its end."""
        if self._idle_seconds is None or self._bounded or now < self._silence_at:
            return
        if all(reader.idle for reader in self._live) and now - self._last_row_at >= self._idle_seconds:
            self._silence_at = now + self._linger_seconds
            confirmed_at = min((reader.polled_at for reader in self._live), default=now)
            self._notify(Silence(round((confirmed_at - self._last_row_at) * SECOND_US)))

    def _discover(self, now: float) -> None:
        self._discover_at = now + _DISCOVERY_SECONDS
        new, gone = self._partitions.discover() if self.discovers else ([], [])
        for name in new:
            self._notify(PartitionEvent("joined", name))
        for name in gone:
            self._notify(PartitionEvent("gone", name))

    def _open_more(self) -> bool:
        """Open the partitions that there is room for, and return whether there were any."""
        before = len(self._live)
        while self._partitions.unopened and not (self._bounded and len(self._live) >= self._most_open):
            reader = self._partitions.open_next()
            reader.reports_arrivals = reader.partition.notify_on_arrival(functools.partial(self._on_arrival, reader))
            self._live.add(reader)
            self._make_due(reader)
        return len(self._live) > before

    def _make_due(self, reader: OpenPartition) -> None:
        heapq.heappush(self._due, (self._watermarks.time_us(reader.name), next(self._turn), reader))

    def _rest(self, reader: OpenPartition, now: float, at_end: bool) -> None:
        """Back off from an empty partition. With an idle timeout, polls move time on, so they stay frequent."""
        if reader.reports_arrivals and at_end and self._idle_seconds is None:
            reader.backoff_seconds = max(self._linger_seconds, _SLEEP_SECONDS)
        else:
            first = _FIRST_LIVE_BACKOFF_SECONDS if at_end and not self._bounded else _FIRST_BACKOFF_SECONDS
            reader.backoff_seconds = min(self._linger_seconds, 2 * reader.backoff_seconds or first)
        heapq.heappush(self._resting, (now + reader.backoff_seconds, next(self._turn), reader))

    def _on_arrival(self, reader: OpenPartition) -> None:
        """A partition calls this, from any thread, when it has new rows."""
        self._arrived.append(reader)
        self._wake()

    def _end_rest(self, reader: OpenPartition) -> None:
        """Cut a partition's backoff short. If it has given a chunk since its rows arrived, it is left to linger."""
        if reader.backoff_seconds and any(entry[2] is reader for entry in self._resting):
            self._resting = sorted(entry for entry in self._resting if entry[2] is not reader)
            self._make_due(reader)

    def _gather(self, partition: Partition, clock: Callable[[], float]) -> _Polled | None:
        """Poll one chunk. An unbounded spout's small batches are merged. A bounded spout can fill its own."""
        batches: list[pa.RecordBatch] = []
        room = most_bytes = self._sizer.next_bytes()
        deadline = clock() + self._linger_seconds
        while (polled := partition.poll(room)) is not None:
            if isinstance(polled, Chunk):
                if not self._decodes:
                    raise BoltError("poll() may return EncodedRecords only if its spout is an EncodedSpout.")
                return polled, polled.nbytes
            batch = conform(polled, self._schema)
            if batch.num_rows == 0:
                break
            batches.append(batch)
            room -= self._row_bytes * batch.num_rows or batch.nbytes
            if self._decodes:  # Its next poll may give a chunk, which cannot be merged with a batch.
                break
            if self._bounded or room <= most_bytes // 2 or clock() >= deadline or partition.finished():
                break
        return (pa.concat_batches(batches) if len(batches) > 1 else batches[0], most_bytes - room) if batches else None
