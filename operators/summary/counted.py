"""Count windows. Rows wait for the watermark, so that each key's are counted off in order.

A key's open window is its record in pane 0. While a batch is added, the further windows that it fills have the panes
after that.
"""

from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

from streamgpu.checkpoints.model import Part, StoredBolt, TaskState
from streamgpu.columns.batch import ORDER, TIME, Batch
from streamgpu.core.time import AFTER_ALL_US, MILLISECOND_US
from streamgpu.devices.base import Lane
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import INT_MAX, Bytes, Longs, atomic_min, thread_count, thread_index
from streamgpu.operators.summary.base import Work
from streamgpu.operators.summary.deferring import Deferring
from streamgpu.operators.summary.tally import LATEST, MEMBERS_PER_ROW, Picked
from streamgpu.operators.summary.waiting import WAITING, WaitingForm
from streamgpu.state.panes import Panes
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.sorting import segments_of
from streamgpu.state.rows.waiting import WaitingRows
from streamgpu.state.rows.words import allocated, picked, where, zeros
from streamgpu.state.table import Selection


@kernel
def count_off(
    keys: int, starts: Longs, order: Longs, held: Longs, size: int, times: Longs, fills: Bytes, opens: Bytes
) -> None:
    """`held` is the rows in each row's open window, or less than 0. `times` gets a time in its window's pane.

    `fills` marks a row that fills a window, and `opens` a key's last row if that is in a new, open one.
    """
    for key in range(thread_index(), keys, thread_count()):
        count, window = max(held[order[starts[key]]], 0), 0
        for at in range(starts[key], starts[key + 1]):
            row = order[at]
            count += 1
            times[row], fills[row] = window * MILLISECOND_US, count == size
            opens[row] = (at + 1 == starts[key + 1]) & (window > 0) & (count < size)
            if count == size:
                count, window = 0, window + 1


@kernel
def find_least(count: int, values: Longs, least: Longs) -> None:
    found = INT_MAX
    for at in range(thread_index(), count, thread_count()):
        found = min(found, values[at])
    atomic_min(least, 0, found)


class Counted(Deferring):
    moves_in_place = False  # Its waiting rows cannot be taken out by key.

    def __init__(self, work: Work, size: int, form: WaitingForm, holds_back: bool, lane: Lane) -> None:
        """With `holds_back`, open windows hold the watermark, since the stream's end emits them at their own times."""
        super().__init__(work, Panes(MILLISECOND_US, MILLISECOND_US), lane)
        self._size, self._form, self._holds_back = size, form, holds_back
        self._waiting = WaitingRows(form.schema, [TIME, *ORDER], lane)
        self._held_us: int | None = None

    @property
    def state_bytes(self) -> int:
        return super().state_bytes + self._waiting.held_bytes

    def _add(self, batch: Batch) -> None:
        self._waiting.add(batch)

    def _advance(self) -> Iterator[Batch]:
        # Each batch costs a look at every member.
        for batch in self._waiting.release(self._watermark_us, lambda: self._totals.member_count() // MEMBERS_PER_ROW):
            self._held_us = None
            yield from self._count(batch)
        if self._watermark_us == AFTER_ALL_US and (rest := self._totals.groups.everything()):
            yield from self._close(self._totals.pick(rest))

    def output_watermark(self, input_us: int) -> int:
        input_us = super().output_watermark(input_us)
        if self._holds_back and self._held_us is None:
            lane, least = self._lane, self._lane.write([AFTER_ALL_US])
            if found := self._totals.groups.everything():
                latest = picked(self._totals.measure(LATEST), found.records, lane)
                lane.launch(find_least, found.count, found.count, latest.buffer, least)
            self._held_us = lane.read(least)[0]
        return input_us if self._held_us is None else min(input_us, self._held_us)

    def snapshot(self) -> TaskState:
        state = super().snapshot()
        waiting: Part = self._form.part(batch.to_arrow(self._lane) for batch in self._waiting.peek())
        return TaskState(state.facts, {**state.parts, WAITING: waiting})

    def restore(self, stored: StoredBolt, read: Callable[[str], Iterable[pa.RecordBatch]], tasks: int) -> None:
        super().restore(stored, read, tasks)
        for rows in read(WAITING):
            self._waiting.add(self._form.batch(rows))

    def _count(self, batch: Batch) -> Iterator[Batch]:
        lane, totals, rows = self._lane, self._totals, batch.rows
        open_ones = totals.groups.find(Batch(rows, batch.columns | {TIME: zeros(rows, lane).column}))
        held = picked(totals.measure(self._work.rows), open_ones, lane)
        keys = segments_of(KeyIndex(self._work.blueprint.keys, lane).add(batch), lane)
        times, fills, opens = allocated(rows, lane), lane.allocate(rows), lane.allocate(rows)
        by_key = keys.count, keys.starts.buffer, keys.order.buffer
        lane.launch(count_off, keys.count, *by_key, held.buffer, self._size, times.buffer, fills, opens)
        totals.add(batch, times.column)
        columns = batch.columns | {TIME: times.column}
        full = self._groups_of(Batch(rows, columns, fills))
        if full is not None:
            output = self._close(full)
            if (opened := self._groups_of(Batch(rows, columns, opens))) is not None:
                totals.move(opened, zeros(opened.groups.count, lane), recurring=True)
            yield from output

    def _groups_of(self, marked: Batch) -> Picked | None:
        found = self._totals.groups.find(marked)
        records = picked(found, where(found, self._lane, 0), self._lane)
        return self._totals.pick(Selection(records.buffer, records.count, 0, INT_MAX - 1)) if records.count else None

    def _close(self, chosen: Picked) -> Iterator[Batch]:
        batch = self._spanned(chosen, 1)
        self._totals.remove(chosen, recurring=True)
        return self._in_pieces(batch)
