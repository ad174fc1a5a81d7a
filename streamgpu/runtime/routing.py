"""The groupings at work: which rows of a batch go to which task."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.columns.batch import HIDDEN, Batch
from streamgpu.columns.conform import as_array
from streamgpu.core.blame import Blame
from streamgpu.core.errors import BoltError
from streamgpu.devices.base import Lane
from streamgpu.devices.cpu import HOST
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Longs, thread_index
from streamgpu.operators.collector import RECEIVER
from streamgpu.planner.plan import Exchange
from streamgpu.state.partition import KeyPartitioner

Dealt = Iterable[tuple[int, pa.RecordBatch | Batch]]


@kernel
def choose_lighter(rows: int, first: Longs, second: Longs, loads: Longs, chosen: Longs) -> None:
    """Each choice depends on those before it, so this is serial."""
    if thread_index() == 0:
        for row in range(rows):
            task = second[row] if loads[second[row]] < loads[first[row]] else first[row]
            loads[task] += 1
            chosen[row] = task


class Router:
    """One sending task's side of an exchange."""

    def __init__(self, exchange: Exchange, sender: int, key_groups: int, lane: Lane) -> None:
        self._exchange = exchange
        self._grouping = exchange.grouping
        self._tasks = exchange.to.tasks
        self._lane = lane
        self._next = sender % self._tasks
        self._loads = np.zeros(self._tasks, np.int64)
        self._partitioner = KeyPartitioner(self._grouping.key_types, key_groups)
        self._blame = Blame(f"the custom grouping into {exchange.to.head}")

    def deal(self, batch: Batch) -> Dealt:
        columns = self._exchange.columns
        if columns is not None:
            batch = batch.select(name for name in columns if name in batch.columns)
        if self._exchange.to_host:
            host = batch.to_arrow(self._lane)
            return self._deal_arrow(host) if host.num_rows else ()
        # Between built-in bolts the planner uses only the global grouping and the one by fields.
        parts = self._by_key(batch, self._lane) if self._grouping.keys and self._tasks > 1 else [(0, batch)]
        self._lane.wait()  # Another lane is about to read these buffers.
        return parts

    def _deal_arrow(self, batch: pa.RecordBatch) -> Dealt:
        kind = self._grouping.kind
        if kind == "direct":
            return [(batch[RECEIVER][0].as_py(), batch.drop_columns(RECEIVER))]
        if kind == "custom":
            return _by_task(batch, self._ask(batch))
        if kind == "global" or self._tasks == 1:
            return [(0, batch)]
        if kind == "all":
            return [(task, batch) for task in range(self._tasks)]
        if kind == "fields":
            return [(task, part.to_arrow(HOST)) for task, part in self._by_key(Batch.from_arrow(batch), HOST)]
        if kind == "partial_key":
            return _by_task(batch, self._lighter_of_two(batch))
        return self._evenly(batch)  # In one process every task is local, so local_or_shuffle is a shuffle.

    def _by_key(self, batch: Batch, lane: Lane) -> list[tuple[int, Batch]]:
        parts = self._partitioner.split(batch, self._grouping.keys, self._tasks, lane)
        return [(task, part) for task, part in enumerate(parts) if part is not None]

    def _evenly(self, batch: pa.RecordBatch) -> Dealt:
        """Slices, which copy nothing. The odd rows go round, so that tasks never differ by more than one."""
        share, odd = divmod(batch.num_rows, self._tasks)
        parts, start = [], 0
        for turn in range(self._tasks if share else odd):
            rows = share + (turn < odd)
            parts.append(((self._next + turn) % self._tasks, batch.slice(start, rows)))
            start += rows
        self._next = (self._next + odd) % self._tasks
        return parts

    def _lighter_of_two(self, batch: pa.RecordBatch) -> NDArray[np.int64]:
        choices = self._partitioner.choices(Batch.from_arrow(batch), self._grouping.keys, self._tasks, HOST)
        first, second = (np.ascontiguousarray(choice, np.int64) for choice in choices)
        chosen = np.empty(batch.num_rows, np.int64)
        HOST.launch(choose_lighter, 1, len(chosen), *map(pa.py_buffer, (first, second, self._loads, chosen)))
        return chosen

    def _ask(self, batch: pa.RecordBatch) -> NDArray[np.int64]:
        assert self._grouping.choose is not None
        visible = batch.select([name for name in batch.schema.names if not name.startswith(HIDDEN)])
        with self._blame:
            chosen = as_array(self._grouping.choose(visible, self._tasks))
            if len(chosen) == batch.num_rows and pa.types.is_integer(chosen.type) and not chosen.null_count:
                tasks: NDArray[np.int64] = chosen.to_numpy().astype(np.int64)
                if tasks.min() >= 0 and tasks.max() < self._tasks:
                    return tasks
            raise BoltError(f"must return a task from 0 to {self._tasks - 1} for each of {batch.num_rows} rows.")


def _by_task(batch: pa.RecordBatch, tasks: NDArray[np.int64]) -> Dealt:
    order, counts = np.argsort(tasks, kind="stable"), np.bincount(tasks)
    sorted_batch = Batch.from_arrow(batch).take(pa.py_buffer(order), len(order), HOST).to_arrow(HOST)
    starts = np.cumsum(counts) - counts
    return [(int(task), sorted_batch.slice(starts[task], counts[task])) for task in np.flatnonzero(counts)]
