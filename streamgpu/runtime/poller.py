"""Decides which of a spout's partitions is read next, when, and how much of it."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from streamgpu.columns.conform import conform
from streamgpu.core.blame import Blame
from streamgpu.core.errors import BoltError
from streamgpu.core.spout import Partition, Spout
from streamgpu.core.time import BEFORE_ALL_US
from streamgpu.formats.base import Chunk

_MAX_OPEN_BOUNDED = 128  # Each may hold a file and a decompressor.
_MIN_BATCH_BYTES = 64 << 10
_FIRST_BACKOFF_SECONDS = 0.001
_MAX_LINGER_SECONDS = 1.0


@dataclass(eq=False)
class Reader:
    """An open partition."""

    name: str
    partition: Partition
    backoff_seconds: float = 0.0
    lag: int | None = None
    largest_us: int = BEFORE_ALL_US
    """With `span`, what the `Sequencer` carries from each chunk to the next."""
    span: int = 0


@dataclass(frozen=True, slots=True)
class Polled:
    reader: Reader
    chunk: Chunk | pa.RecordBatch | None
    """None says that the partition has finished."""


class Poller:
    """A micro-batch closes when it is full, or else after a quarter of the latency target. Not thread-safe."""

    def __init__(self, spout: Spout, schema: pa.Schema, blame: Blame, latency_seconds: float, batch_bytes: int) -> None:
        self._spout = spout
        self._schema = schema
        self._blame = blame
        self._budget_seconds = latency_seconds / 4
        self._linger_seconds = min(self._budget_seconds, _MAX_LINGER_SECONDS)
        self._most_bytes = self._max_bytes = batch_bytes
        self._unopened: deque[str] = deque()
        self._open: dict[str, Reader] = {}
        self._turn = itertools.count()
        self._due: list[tuple[int, int, Reader]] = []
        """The earliest in event time first, which moves the watermark soonest and so keeps state small."""
        self._resting: list[tuple[float, int, Reader]] = []

    def start(self) -> list[str]:
        """List the partitions. An unbounded spout's are all opened now, so that "latest" means this moment."""
        with self._blame:
            names = list(self._spout.partitions())
            if len(set(names)) < len(names):
                raise BoltError(f"has partitions with the same name: {names}.")
        self._unopened.extend(names)
        self._open_more()
        return names

    @property
    def exhausted(self) -> bool:
        return not (self._unopened or self._due or self._resting)

    @property
    def next_poll_at(self) -> float:
        return self._resting[0][0] if self._resting else float("inf")

    @property
    def lag(self) -> int | None:
        known = [reader.lag for reader in list(self._open.values()) if reader.lag is not None]
        return sum(known) if known else None

    def poll(self, clock: Callable[[], float]) -> Polled | None:
        now = clock()
        self._open_more()
        while self._resting and self._resting[0][0] <= now:
            self._make_due(heapq.heappop(self._resting)[2])
        while self._due:
            reader = heapq.heappop(self._due)[2]
            with self._blame:
                if reader.partition.finished():
                    return Polled(reader, None)
                chunk = self._gather(reader.partition, clock)
                finished, reader.lag = reader.partition.finished(), reader.partition.lag()
            self._schedule(reader, chunk, finished, now)
            if chunk is not None:
                return Polled(reader, chunk)
        return None

    def observe(self, seconds: float) -> None:
        """Size later batches by how long this one took."""
        if seconds > self._budget_seconds:
            self._max_bytes = max(_MIN_BATCH_BYTES, self._max_bytes // 2)
        elif seconds < self._budget_seconds / 4:
            self._max_bytes = min(self._most_bytes, self._max_bytes * 2)

    def close(self, reader: Reader) -> None:
        del self._open[reader.name]
        with self._blame:
            reader.partition.close()

    def close_all(self) -> None:
        """Close every partition, and then raise the first error."""
        errors = []
        for reader in list(self._open.values()):
            try:
                self.close(reader)
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _open_more(self) -> None:
        limit = _MAX_OPEN_BOUNDED if self._spout.bounded else float("inf")
        while self._unopened and len(self._due) + len(self._resting) < limit:
            name = self._unopened.popleft()
            with self._blame:
                self._open[name] = Reader(name, self._spout.open(name, None))
            self._make_due(self._open[name])

    def _make_due(self, reader: Reader) -> None:
        heapq.heappush(self._due, (reader.largest_us, next(self._turn), reader))

    def _schedule(self, reader: Reader, chunk: Chunk | pa.RecordBatch | None, finished: bool, now: float) -> None:
        if chunk is None:
            reader.backoff_seconds = min(self._linger_seconds, 2 * reader.backoff_seconds or _FIRST_BACKOFF_SECONDS)
            rest_seconds = reader.backoff_seconds
        else:
            reader.backoff_seconds = 0.0
            has_more = self._spout.bounded or reader.lag or chunk.nbytes >= self._max_bytes // 2
            rest_seconds = 0.0 if has_more else self._linger_seconds
        if finished or not rest_seconds:
            self._make_due(reader)
        else:
            heapq.heappush(self._resting, (now + rest_seconds, next(self._turn), reader))

    def _gather(self, partition: Partition, clock: Callable[[], float]) -> Chunk | pa.RecordBatch | None:
        """A live spout's small batches are merged. A bounded one has all that it needs to fill its own."""
        batches: list[pa.RecordBatch] = []
        room, deadline = self._max_bytes, clock() + self._linger_seconds
        while (polled := partition.poll(room)) is not None:
            if isinstance(polled, Chunk):
                return polled
            batch = conform(polled, self._schema)
            if batch.num_rows == 0:
                break
            batches.append(batch)
            room -= batch.nbytes
            if self._spout.bounded or room <= self._max_bytes // 2 or clock() >= deadline or partition.finished():
                break
        return pa.concat_batches(batches) if len(batches) > 1 else batches[0] if batches else None
