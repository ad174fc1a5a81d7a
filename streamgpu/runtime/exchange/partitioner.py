"""The sending side of an exchange: the groupings decide which rows of a batch go to which task."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.columns.batch import HIDDEN, Batch
from streamgpu.columns.column import ArrowColumn
from streamgpu.columns.conform import as_array
from streamgpu.columns.sizes import bounded
from streamgpu.core.blame import Blame
from streamgpu.core.errors import BoltError
from streamgpu.devices.base import DeviceStream
from streamgpu.devices.cpu import HOST
from streamgpu.devices.replay.replayer import Replayer
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Longs, thread_index
from streamgpu.operators.python.collector import RECEIVER
from streamgpu.operators.spec import OperatorContext
from streamgpu.planner.logical import Write
from streamgpu.planner.plan import Exchange
from streamgpu.runtime.assignment import SAME_NODE, SAME_WORKER, StageAssignment
from streamgpu.runtime.exchange.channel import Barrier, Data, OutputChannel, TaskRanges, Watermark
from streamgpu.runtime.exchange.outlet import Outlet
from streamgpu.runtime.metrics.counters import TaskCounters
from streamgpu.state.partition import KeyPartitioner

Parts = Iterable[tuple[pa.RecordBatch | Batch, TaskRanges]]
"""Batches, each with the ranges of it that tasks get."""
PendingOutput = list[tuple[Outlet, Data, TaskRanges]]
"""Batches for ordered exchanges that wait for their turn to be sent."""

_SAMPLE_EVERY = 8
_SAMPLE_ROWS = 1 << 12
_CALM_BATCHES = 16
"""After so many batches with nothing queued for the nearer tasks, a shuffle tries those tasks alone."""


@kernel
def choose_lighter(rows: int, first: Longs, second: Longs, loads: Longs, chosen: Longs) -> None:
    """Give each row to the less loaded of its two tasks. A choice depends on earlier choices, so this is serial."""
    if thread_index() == 0:
        for row in range(rows):
            task = second[row] if loads[second[row]] < loads[first[row]] else first[row]
            loads[task] += 1
            chosen[row] = task


@dataclass(frozen=True)
class Route:
    """The way from one task to the receivers of an exchange, for one epoch."""

    stage_assignment: StageAssignment
    outlet: Outlet
    sender: int
    """The task's number among the outlet's senders."""
    distances: Sequence[int]
    resident: Sequence[bool]
    """Whether each receiver can take columns where they lie: it is built in, and on the same worker and device."""

    @property
    def channels(self) -> Sequence[OutputChannel]:
        return self.outlet.channels


def carries(exchange: Exchange, signal: Watermark | Barrier) -> bool:
    """Return whether an exchange passes a signal on. A sink has no use for a watermark, so it is not woken for one."""
    return isinstance(signal, Barrier) or not (isinstance(exchange.to.head.step, Write) or exchange.is_timeless)


class Partitioner:
    """One task's output to an exchange: it splits each batch by the grouping, and sends the parts.

    On an ordered exchange it only adds the parts to `pending`. The spout's `ReorderBuffer` sends them, and the signals.
    """

    def __init__(
        self, exchange: Exchange, route: Route, context: OperatorContext, counters: TaskCounters, pending: PendingOutput
    ) -> None:
        self._exchange = exchange
        self.columns = None if exchange.columns is None else tuple(exchange.columns)
        self._grouping = exchange.grouping
        self._route = route
        self._tasks = route.stage_assignment.tasks
        self._stream = context.stream
        self._counters = counters
        self._sent = counters.sent[exchange.to.name]
        self._pending = pending
        self._sender = self._next = context.task
        self._reach = max(route.distances)
        """The distance within which a shuffle now sends."""
        self._calm = self._batches = 0
        self._loads = np.zeros(self._tasks, np.int64)
        owners = route.stage_assignment.owners
        self._keys = KeyPartitioner(self._grouping.key_types, len(owners), owners)
        self.sends_arrow = (
            exchange.to.takes_arrow
            or (self._grouping.kind not in ("fields", "global") and len(route.channels) > 1)
            or (context.stream.device.is_gpu and not any(route.resident))
        )
        self._stays = not self.sends_arrow and all(route.resident)
        self._leaves_node = max(route.distances) > SAME_NODE
        self._replayer: Replayer | None = None
        self._blame = Blame(f"the custom grouping into {exchange.to.head}")

    def push(self, batch: Batch) -> Iterator[None]:
        """Send a batch, and then yield, so that the task can pause if a channel is now full.

        A batch that becomes Arrow goes in bounded pieces, since each row then gets its own copy of its strings.
        """
        if self.columns is not None and tuple(batch.columns) != self.columns:
            batch = batch.select([name for name in self.columns if name in batch.columns])
        for piece in [batch] if self._stays else bounded(batch, self._stream):
            self._send(self.partition(piece))
            yield

    def _send(self, parts: Parts) -> None:
        route, sent = self._route, self._sent
        for batch, ranges in parts:
            data = Data.of(batch, self._counters.read_at)
            rows, row_bytes = sum([count for _, _, count in ranges]), data.nbytes / data.rows
            far = sum(n for task, _, n in ranges if route.distances[task] > SAME_NODE) if self._leaves_node else 0
            sent["rows"] += rows
            sent["bytes"] += round(rows * row_bytes)
            sent["bytes_between_nodes"] += round(far * row_bytes)
            if self._exchange.ordered:
                self._pending.append((route.outlet, data, ranges))
            else:
                route.outlet.put(route.sender, (data, ranges))

    def forget_recordings(self) -> None:
        self._replayer = None

    def signal(self, message: Watermark | Barrier) -> Iterator[None]:
        if not self._exchange.ordered and carries(self._exchange, message):
            if isinstance(message, Watermark) and not message.read_at:
                message = Watermark(message.time_us, message.latest_us, self._counters.read_at)
            self._route.outlet.put(self._route.sender, message)
        yield from ()

    def partition(self, batch: Batch) -> Parts:
        resident, stream = self._route.resident, self._stream
        if self.sends_arrow:
            host = batch.to_arrow(stream)
            return self._partition_arrow(host) if host.num_rows else ()
        parts: Parts
        if self._grouping.keys and len(resident) > 1:
            parts = self._by_key(batch, stream)
        else:
            parts = [(batch, [(0, 0, batch.rows)])] if batch.rows else []
        if not self._stays:
            parts = [each for part in parts for each in self._convert_for_others(*part)]
        stream.wait()  # Another stream is about to read these buffers.
        return parts

    def _convert_for_others(self, batch: Batch, ranges: TaskRanges) -> Parts:
        """Give each task that cannot take the columns where they lie its own Arrow batch."""
        resident = self._route.resident
        if staying := [each for each in ranges if resident[each[0]]]:
            yield batch, staying
        for task, first, rows in ranges:
            if not resident[task] and (host := batch.slice(first, rows).to_arrow(self._stream)).num_rows:
                yield _whole(host, task)

    def _partition_arrow(self, batch: pa.RecordBatch) -> Parts:
        kind = self._grouping.kind
        if kind == "direct":
            return [_whole(batch.drop_columns(RECEIVER), batch[RECEIVER][0].as_py())]
        if kind == "custom":
            return _by_task(batch, self._choose_custom(batch))
        if kind == "global" or len(self._route.channels) == 1:
            return [_whole(batch, 0)]
        if kind == "all":
            return [(batch, [(task, 0, batch.num_rows) for task in range(self._tasks)])]
        if kind == "fields":
            return [(rows.to_arrow(HOST), ranges) for rows, ranges in self._by_key(Batch.from_arrow(batch), HOST)]
        if kind == "partial_key":
            return _by_task(batch, self._lighter_of_two(batch))
        if self._route.stage_assignment.keeps_order:
            rank = self._counters.partition_rank if self._exchange.ordered else self._sender
            return [_whole(batch, rank % self._tasks)]
        local = self._within(SAME_WORKER) if kind == "local_or_shuffle" else []
        return self._evenly(batch, self._lightly_loaded(local or self._near_enough()))

    def _by_key(self, batch: Batch, stream: DeviceStream) -> list[tuple[Batch, TaskRanges]]:
        self._batches += 1
        if self._batches % _SAMPLE_EVERY == 1 and batch.rows:
            self._sample(batch, stream)
        if any(type(column) is ArrowColumn for column in batch.columns.values()):
            grouped, ends = self._group(stream, batch)
        else:
            self._replayer = self._replayer or Replayer(stream, self._counters.totals)
            grouped, ends = self._replayer.run(self._group, batch.rows, batch)
        return [(grouped, _ranges(ends))] if grouped.rows else []

    def _group(self, stream: DeviceStream, batch: Batch) -> tuple[Batch, list[int]]:
        return self._keys.group(batch, self._grouping.keys, len(self._route.channels), stream)

    def _sample(self, batch: Batch, stream: DeviceStream) -> None:
        """Count rows by key group, so that the autoscaler can tell a hot key group from the others."""
        rows, name = min(batch.rows, _SAMPLE_ROWS), self._exchange.to.name
        counts = self._keys.group_rows(batch, self._grouping.keys, rows, stream)
        self._counters.group_rows[name] = self._counters.group_rows.get(name, 0) + counts * (batch.rows / rows)

    def _within(self, distance: int) -> list[int]:
        return [task for task in range(self._tasks) if self._route.distances[task] <= distance]

    def _near_enough(self) -> list[int]:
        """Return the tasks that a shuffle now uses.

        It starts with all, since a slow bolt may get only a few batches, and narrows while the near tasks keep up.
        """
        distances, channels = self._route.distances, self._route.channels
        inner = max((each for each in distances if each < self._reach), default=None)
        outer = min((each for each in distances if each > self._reach), default=None)
        if outer is not None and any(channels[task].nbytes for task in self._within(self._reach)):
            self._reach, self._calm = outer, 0
        elif inner is not None:
            self._calm = 0 if any(channels[task].nbytes for task in self._within(inner)) else self._calm + 1
            if self._calm == _CALM_BATCHES:
                self._reach, self._calm = inner, 0
        return self._within(self._reach)

    def _lightly_loaded(self, tasks: list[int]) -> list[int]:
        """Leave out the tasks whose queues are much longer than the shortest."""
        loads = [self._route.channels[task].nbytes / self._route.channels[task].limit_bytes for task in tasks]
        most = min(loads) + 0.5
        return [task for task, load in zip(tasks, loads, strict=True) if load <= most]

    def _evenly(self, batch: pa.RecordBatch, tasks: Sequence[int]) -> Parts:
        """Cut ranges, which copy nothing. The odd rows go round, so no task gets more than one row ahead of another."""
        share, odd = divmod(batch.num_rows, len(tasks))
        ranges, start = [], 0
        for turn in range(len(tasks) if share else odd):
            rows = share + (turn < odd)
            ranges.append((tasks[(self._next + turn) % len(tasks)], start, rows))
            start += rows
        self._next += odd
        return [(batch, ranges)]

    def _lighter_of_two(self, batch: pa.RecordBatch) -> NDArray[np.int64]:
        choices = self._keys.choices(Batch.from_arrow(batch), self._grouping.keys, self._tasks, HOST)
        first, second = (np.ascontiguousarray(choice, np.int64) for choice in choices)
        chosen = np.empty(batch.num_rows, np.int64)
        HOST.launch(choose_lighter, 1, len(chosen), *map(pa.py_buffer, (first, second, self._loads, chosen)))
        return chosen

    def _choose_custom(self, batch: pa.RecordBatch) -> NDArray[np.int64]:
        assert self._grouping.choose is not None
        visible = batch.select([name for name in batch.schema.names if not name.startswith(HIDDEN)])
        with self._blame:
            chosen = as_array(self._grouping.choose(visible, self._tasks))
            if len(chosen) == batch.num_rows and pa.types.is_integer(chosen.type) and not chosen.null_count:
                tasks: NDArray[np.int64] = chosen.to_numpy().astype(np.int64)
                if tasks.min() >= 0 and tasks.max() < self._tasks:
                    return tasks
            raise BoltError(f"must return a task from 0 to {self._tasks - 1} for each of {batch.num_rows} rows.")


def _by_task(batch: pa.RecordBatch, tasks: NDArray[np.int64]) -> Parts:
    order, counts = np.argsort(tasks, kind="stable"), np.bincount(tasks)
    sorted_batch = Batch.from_arrow(batch).take(pa.py_buffer(order), len(order), HOST).to_arrow(HOST)
    return [(sorted_batch, _ranges(np.cumsum(counts).tolist()))]


def _ranges(ends: Sequence[int]) -> TaskRanges:
    return [(task, start, end - start) for task, (start, end) in enumerate(pairwise([0, *ends])) if end > start]


def _whole(batch: pa.RecordBatch, task: int) -> tuple[pa.RecordBatch, TaskRanges]:
    return batch, [(task, 0, batch.num_rows)]
