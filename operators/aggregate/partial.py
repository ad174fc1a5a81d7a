"""Pre-aggregation before the shuffle.

A partial aggregator passes on the partial form of each table, and the aggregator behind the shuffle takes that and the
input's rows in any mix. It has no state to checkpoint, since it can be flushed at any moment.
"""

import itertools
from collections.abc import Iterable, Iterator

from streamgpu.columns.batch import ARRIVAL, LATENESS, SERIAL, Batch
from streamgpu.core.time import AFTER_ALL_US
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.lang import INT_MAX, INT_MIN
from streamgpu.operators import late
from streamgpu.operators.aggregate.assigner import PaneAssigner
from streamgpu.operators.aggregate.group_state import GroupState, unpacked
from streamgpu.operators.aggregate.layout import GroupLayout
from streamgpu.operators.base import Operator, RecordableStep
from streamgpu.operators.spec import OperatorContext
from streamgpu.operators.windows import Window
from streamgpu.state.table import Insertion, RecordSelection, TableRoom
from streamgpu.state.words import between, words_of

_HELD_BATCHES = 8
"""It flushes when its tables are as large as this many of its device's micro-batches."""
_SAMPLE_ROWS = 1 << 14
_PASSED_PER_SAMPLED = 32
"""After a sample of rows that hardly shrank, this many times as many are passed on as they are."""
_MOST_GROUPS, _MOST_GROUPS_IF_CHEAP = 3 / 4, 1 / 8
"""For each row, beyond which merging does not pay. To make a group, read it out and merge it again costs about as much
as to shuffle eight rows between threads. The more tasks share a window's rows, the more groups each makes of them."""


class PartialAggregator(Operator, RecordableStep):
    """The pre-aggregator of fixed and session windows. It flushes when full, at a barrier, and as a pane closes."""

    def __init__(self, layout: GroupLayout, window: Window, eager: bool, context: OperatorContext) -> None:
        """If `eager`, it flushes after each batch, for an aggregator that acts on a pane before that closes."""
        stream, self._shuffle_is_cheap = context.stream, context.shuffle_is_cheap
        self._assigner, self._eager, self._stream = PaneAssigner(window, stream), eager, stream
        self._state = GroupState(layout, self._assigner.panes, stream)
        self._first_open = INT_MIN
        self._rows_in = self._rows_out = self._rows_to_pass = 0
        self._passes_while_cheap = False

    @property
    def state_bytes(self) -> int:
        return self._state.held_bytes

    @property
    def due_us(self) -> int:
        return AFTER_ALL_US if self._state.groups.is_empty else self._assigner.pane_end_us(self._first_open)

    def process(self, batch: Batch) -> Iterable[Batch]:
        """Late rows go on as they are, to be judged behind the shuffle."""
        stream, passed = self._stream, []
        if self._rows_to_pass > 0:
            stops = self._passes_while_cheap and not self._shuffle_is_cheap()
            self._rows_to_pass = 0 if stops else self._rows_to_pass - batch.rows
            return [batch]
        if ARRIVAL in batch.columns:
            batch, behind = late.split(batch, between(words_of(batch, SERIAL, stream), 1, INT_MAX, stream), stream)
            batch, passed = (
                batch.select(name for name in batch.columns if name not in LATENESS),
                [behind.compact(stream)],
            )
        self._state.add(*self._assigner.assign(batch))
        return itertools.chain(passed, self._after_adding(batch.rows))

    def prepare(self, batch: Batch) -> TableRoom | None:
        state = self._state
        is_usual = self._rows_to_pass <= 0 and self._assigner.goes_by_event_time(batch) and state.only_inserts(batch)
        return state.groups.make_room(batch.rows) if is_usual else None

    def apply(self, batch: Batch, prepared: TableRoom, stream: DeviceStream) -> Insertion:
        return self._state.insert(batch, prepared, stream)

    def finish(self, applied: Insertion) -> Iterable[Batch]:
        self._state.groups.finish(applied)
        return self._after_adding(applied.rows)

    def _after_adding(self, rows: int) -> Iterable[Batch]:
        self._rows_in += rows
        is_full = self._eager or self._state.used_bytes > _HELD_BATCHES * self._stream.batch_bytes
        return self.flush() if is_full else ()

    def advance(self, watermark_us: int) -> Iterator[Batch]:
        if self._eager or (pane := self._assigner.first_open_pane(watermark_us)) <= self._first_open:
            return
        self._first_open, groups = pane, self._state.groups
        if found := groups.select(INT_MIN, pane):
            self._judge_sample()
            yield from self._emit(groups.everything() if self._rows_to_pass > 0 else found)

    def flush(self) -> Iterator[Batch]:
        self._judge_sample()
        yield from self._emit(self._state.groups.everything())

    def _judge_sample(self) -> None:
        """Ahead of emitting groups, decide whether the rows that come next are worth merging."""
        if self._rows_in < _SAMPLE_ROWS:
            return
        held = self._state.record_count()
        groups_per_row = (self._rows_out + held) / self._rows_in
        self._passes_while_cheap = groups_per_row <= _MOST_GROUPS
        most = _MOST_GROUPS_IF_CHEAP if self._shuffle_is_cheap() else _MOST_GROUPS
        self._rows_to_pass = _PASSED_PER_SAMPLED * self._rows_in if groups_per_row > most else 0
        self._rows_in, self._rows_out = 0, -held

    def _emit(self, found: RecordSelection | None) -> Iterator[Batch]:
        if found is not None:
            for _, batch in self._state.contents(found.records, own=True):
                self._rows_out += batch.rows
                yield unpacked(batch, self._stream)
            self._state.remove(found.records)
