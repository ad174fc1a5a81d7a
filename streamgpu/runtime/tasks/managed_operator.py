"""Runs a stateful operator over its task's state store, so that the operator itself only ever sees its own memory."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.checkpoints.model import Part, TaskState
from streamgpu.checkpoints.reader import Checkpoint
from streamgpu.columns.batch import Batch
from streamgpu.core.time import BEFORE_ALL_US
from streamgpu.devices.base import DeviceStream
from streamgpu.devices.replay.replayer import ReplayTotals
from streamgpu.operators.base import Operator, RecordableStep, StatefulOperator, ToAllKeys
from streamgpu.runtime.memory import StateAccount, StateBudget
from streamgpu.runtime.tasks.recorded_steps import RecordedSteps
from streamgpu.runtime.tasks.state_writer import PendingState
from streamgpu.runtime.tasks.stored_state import StoredState
from streamgpu.state.store.run import Tags, distinct, groups_of, hashes_of, keys_in, tags_of
from streamgpu.state.store.store import StateStore
from streamgpu.state.store.table import nbytes_of

_MEMORY_PER_STORED_BYTE = 3
"""About what rows take in an operator's tables, with their index and spare room."""
_MOST_MEMORY_PER_STORED_BYTE = 8


class ManagedOperator(Operator):
    """A `StatefulOperator` with its `StateStore`: the one place where built-in state is saved, spilled and moved.

    To spill, it writes the operator's rows back and makes a new operator. From then on a batch or a watermark first has
    the rows that it needs loaded. If those are too many, it is handled a range of keys at a time, which gives the same
    results for the same reason that more tasks would.
    """

    def __init__(
        self,
        bolt: str,
        operator: StatefulOperator,
        make: Callable[[], Operator],
        stream: DeviceStream,
        budget: StateBudget,
        key_groups: int,
        wake: Callable[[], None],
        totals: ReplayTotals,
    ) -> None:
        """`make` gives another operator like the first, with no state. `wake` has the task call `spill_if_over`."""
        self.bolt, self._make, self._stream, self._budget, self._totals = bolt, make, stream, budget, totals
        self._install(operator)
        self.store = StateStore(stream, budget.area, key_groups)
        for name, spec in operator.tables.items():
            self.store.declare(name, spec)
        specs = operator.tables.values()
        self._is_keyed = bool(operator.input_keys and specs) and all(spec.keys is not None for spec in specs)
        self.account = budget.open(self, StateAccount(bolt, wake if self._is_keyed else None))
        self._merged_rows_per_key = 1.0

    @property
    def state_bytes(self) -> int:
        return self.operator.state_bytes + self.store.held_bytes

    @property
    def due_us(self) -> int:
        return BEFORE_ALL_US if self.store.spilled_bytes else self.operator.due_us

    def process(self, batch: Batch) -> Iterator[Batch]:
        return self.receive(batch, 0)

    def receive(self, batch: Batch, input: int) -> Iterator[Batch]:
        for part in self.operator.parts(batch):
            if isinstance(part, ToAllKeys):
                yield from self._give_to_all_keys(part, input)
            elif self.store.spilled_bytes and list(self.operator.reads(input)):
                part = part.compact(self._stream)
                tags = tags_of(hashes_of(self._keys_of(part, input), self._stream))
                yield from self._load_and_take(part, input, tags)
            else:
                yield from self._take(part, input)
                yield from self.spill_if_over()

    def advance(self, watermark_us: int) -> Iterator[Batch]:
        store = self.store
        if not self._is_keyed:
            store.touch(store.tables)
        due = store.due(watermark_us, not self.operator.independent_rows) if store.spilled_bytes else {}
        if due is None:
            yield from self._advance_in_pieces(watermark_us)
        else:
            if due:
                store.load(self.operator, due)
            yield from self.operator.advance(watermark_us)
            if store.spilled_bytes:
                store.drop_expired_runs(self.operator.facts()["watermark_us"])
        yield from self.spill_if_over()

    def tick(self) -> Iterator[Batch]:
        if not self._is_keyed:
            self.store.touch(self.store.tables)
        return iter(self.operator.tick())

    def flush(self) -> Iterator[Batch]:
        return iter(self.operator.flush())

    def output_watermark(self, input_us: int) -> int:
        return min(self.operator.output_watermark(input_us), self.store.held_us)

    def close(self) -> None:
        self._budget.close(self)
        self._discard_operator()
        del self.store

    def spill_if_over(self) -> Iterator[Batch]:
        """Spill, if the job is over its limit and it is this operator's turn. That flushes, and so may emit rows."""
        self._budget.update(self.account, self.state_bytes, self.store.spilled_bytes)
        if self._is_keyed and self._budget.must_spill(self.account):
            yield from self._evict()
            # Rows that were written without being read back have yet to be merged with the earlier rows of their keys.
            if not list(self.operator.reads(0)) and self.store.rows_per_key() > 2 * self._merged_rows_per_key:
                for piece in self.store.pieces():
                    self.store.load(self.operator, piece)
                    self.store.touch(self.store.tables)
                    yield from self._evict(is_last=False)
                self._merged_rows_per_key = self.store.rows_per_key()
            self._budget.update(self.account, self.state_bytes, self.store.spilled_bytes)
            self.account.least_bytes = None

    def checkpoint(self) -> PendingState:
        facts = self.operator.facts()
        return PendingState(self.bolt, facts, self.store.checkpoint(self.operator, facts["watermark_us"]))

    def restore(self, checkpoint: Checkpoint, task: int, tasks: int) -> None:
        """Take over the checkpoint's runs. They are loaded only if they all fit."""
        operator, store, stored = self.operator, self.store, checkpoint.bolts[self.bolt]
        operator.resume(stored.facts)
        source = StoredState(checkpoint, self.bolt, task, tasks, operator.facts()["watermark_us"])
        for name in stored.parts:
            source.restore(name, store, operator, functools.partial(operator.upgrade, stored, name))
        nbytes, quota = _MEMORY_PER_STORED_BYTE * store.spilled_bytes, self._stream.quota
        fits_device = quota is None or nbytes <= quota.state_room_bytes
        if not self._is_keyed or (fits_device and self._budget.has_room(self.account, nbytes)):
            store.load_all(operator, store.tables)
        self._budget.update(self.account, self.state_bytes, store.spilled_bytes)

    def export(self, leaving: NDArray[np.bool_], retires: bool) -> TaskState:
        """At a barrier, remove and return the key groups that are `leaving`, and if the task `retires` all the rest."""
        facts, tables, rows = self.operator.facts(), self.operator.tables, self.store.export(leaving)
        if retires:
            removed = {name: self.operator.scan(name) for name in tables}
        else:
            removed = dict((leaving.any() and self.operator.remove(leaving)) or self._rebuild_without(leaving))
        batches = {name: [*removed.get(name, ()), *rows.get(name, ())] for name in tables}
        parts = {n: Part(pa.Table.from_batches(batches[n], spec.schema), spec.keys) for n, spec in tables.items()}
        return TaskState(facts, parts)

    def ingest(self, states: Sequence[TaskState], is_new: bool) -> None:
        """At a barrier, add what other tasks exported. A task that `is_new` has no facts of its own."""
        self.operator.resume([*([] if is_new else [self.operator.facts()]), *(state.facts for state in states)])
        for name in self.operator.tables:
            batches = [batch for state in states for batch in state.parts[name].rows.to_batches() if batch.num_rows]
            self.store.ingest(self.operator, name, batches)

    def _keys_of(self, batch: Batch, input: int) -> Batch:
        columns = {str(place): batch.columns[name] for place, name in enumerate(self.operator.input_keys[input])}
        return Batch(batch.rows, columns, batch.keep).compact(self._stream)

    def _take(self, batch: Batch, input: int) -> Iterator[Batch]:
        keys = functools.partial(self._keys_of, batch, input) if self._is_keyed else None
        self.store.touch(self.operator.writes(input), keys)
        count, applied = self._recorded.apply(batch) if self._recorded and batch.rows else (0, None)
        return iter(self._step.finish(applied) if count else self.operator.receive(batch, input))

    def _load_and_take(self, batch: Batch, input: int, tags: Tags) -> Iterator[Batch]:
        wanted = distinct(tags)
        found = self.store.find(self.operator.reads(input), wanted)
        if (is_piece := self.store.is_piece(found)) or len(wanted) <= 1 or not self.operator.splits_batches:
            stored_bytes, held_bytes = int(sum(map(nbytes_of, found.values()))), self.state_bytes
            self.store.load(self.operator, found)
            del found  # It would keep the files of runs that are merged.
            yield from self._take(batch, input)
            if not is_piece:  # One large key, which is likely to be in the next batch too.
                key_bytes = min(self.state_bytes - held_bytes, _MOST_MEMORY_PER_STORED_BYTE * stored_bytes)
                self.account.least_bytes = max(self.account.least_bytes or 0, key_bytes)
            yield from self.spill_if_over()
            return
        del found
        is_low = tags < wanted[len(wanted) // 2]
        for rows in np.flatnonzero(is_low), np.flatnonzero(~is_low):
            half = batch.take(self._stream.upload(rows), len(rows), self._stream)
            yield from self._load_and_take(half, input, tags[rows])

    def _give_to_all_keys(self, batch: Batch, input: int) -> Iterator[Batch]:
        store = self.store
        store.touch(store.tables)
        yield from self.operator.receive(batch, input)
        if store.spilled_bytes:
            for piece in store.pieces():
                store.load(self.operator, piece)
                store.touch(store.tables)
                yield from self.operator.receive(batch, input)
            yield from self._evict()
        yield from self.spill_if_over()

    def _advance_in_pieces(self, watermark_us: int) -> Iterator[Batch]:
        """Give the watermark to a new operator for each range of keys, and spill what that leaves."""
        yield from self._evict()
        store, before, after = self.store, self.operator.facts(), []
        for piece in store.pieces(watermark_us, not self.operator.independent_rows):
            self._renew([before])
            store.load(self.operator, piece)
            store.touch(store.tables)
            yield from self.operator.advance(watermark_us)
            yield from self._evict(is_last=False)
            after.append(self.operator.facts())
        self._renew(after or [before])
        yield from self.operator.advance(watermark_us)
        yield from self._evict()

    def _evict(self, is_last: bool = True) -> Iterator[Batch]:
        yield from self.operator.flush()
        facts = self.operator.facts()
        self.store.evict(self.operator, facts["watermark_us"], lambda: self._renew([facts]), is_last)

    def _install(self, operator: StatefulOperator) -> None:
        """A recording lies under the store, so a batch's keys are loaded and noted whether or not it is replayed."""
        self.operator = operator
        self._recorded: RecordedSteps | None = None
        if isinstance(operator, RecordableStep):
            self._step, self._recorded = operator, RecordedSteps([operator], self._stream, self._totals)

    def _discard_operator(self) -> None:
        self._recorded = None
        self.operator.close()
        vars(self.operator).clear()  # A cycle among its parts must not keep its tables until the collector comes.

    def _renew(self, facts: Sequence[dict[str, object]]) -> None:
        self._discard_operator()
        operator = self._make()
        assert isinstance(operator, StatefulOperator)
        self._install(operator)
        operator.resume(facts)

    def _rebuild_without(self, leaving: NDArray[np.bool_]) -> dict[str, list[pa.RecordBatch]]:
        """Return the rows of these key groups, and move the others to a new operator."""
        going: dict[str, list[pa.RecordBatch]] = {}
        staying: dict[str, list[pa.RecordBatch]] = {}
        for name, spec in self.operator.tables.items() if leaving.any() else ():
            for rows in self.operator.scan(name):
                goes = leaving[groups_of(hashes_of(keys_in(rows, spec.keys)), len(leaving))] & (spec.keys is not None)
                for side, chosen in (going, goes), (staying, ~goes):
                    if chosen.any():
                        side.setdefault(name, []).append(rows.filter(chosen))
        if going:
            self._renew([self.operator.facts()])
            for name, batches in staying.items():
                self.operator.load(name, batches, sum(map(len, batches)))
        return going
