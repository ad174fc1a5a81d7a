"""Pre-aggregation before the shuffle.

A partial aggregator passes on the partial form of each table, and the aggregator behind the shuffle takes that and the
input's rows in any mix. It has no state to checkpoint, since it can be flushed at any moment.
"""

import itertools
from collections.abc import Iterable, Iterator

from streamgpu.columns.batch import ARRIVAL, LATENESS, SERIAL, Batch
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.lang import INT_MAX, INT_MIN
from streamgpu.operators import late
from streamgpu.operators.aggregate.assigner import PaneAssigner
from streamgpu.operators.aggregate.group_state import GroupState, unpacked
from streamgpu.operators.aggregate.layout import GroupLayout
from streamgpu.operators.base import Operator
from streamgpu.operators.windows import Window
from streamgpu.state.table import RecordSelection
from streamgpu.state.words import between, words_of

_HELD_BATCHES = 8
"""It flushes when its tables are as large as this many of its device's micro-batches."""
_SAMPLE_ROWS = 1 << 14
_PASSED_PER_SAMPLED = 32
"""After a sample of rows that hardly shrank, this many times as many are passed on as they are."""


class PartialAggregator(Operator):
    """The pre-aggregator of fixed and session windows. It flushes when full, at a barrier, and as a pane closes."""

    def __init__(self, layout: GroupLayout, window: Window, eager: bool, stream: DeviceStream) -> None:
        """If `eager`, it flushes after each batch, for an aggregator that acts on a pane before that closes."""
        self._assigner, self._eager, self._stream = PaneAssigner(window, stream), eager, stream
        self._state = GroupState(layout, self._assigner.panes, stream, replicate=True)
        self._first_open = INT_MIN
        self._rows_in = self._rows_out = self._rows_to_pass = 0

    @property
    def state_bytes(self) -> int:
        return self._state.held_bytes

    def process(self, batch: Batch) -> Iterable[Batch]:
        """Late rows go on as they are, to be judged behind the shuffle."""
        stream, passed = self._stream, []
        if self._rows_to_pass > 0:
            self._rows_to_pass -= batch.rows
            return [batch]
        if ARRIVAL in batch.columns:
            batch, behind = late.split(batch, between(words_of(batch, SERIAL, stream), 1, INT_MAX, stream), stream)
            batch, passed = (
                batch.select(name for name in batch.columns if name not in LATENESS),
                [behind.compact(stream)],
            )
        self._state.add(*self._assigner.assign(batch))
        self._rows_in += batch.rows
        is_full = self._eager or self._state.used_bytes > _HELD_BATCHES * stream.batch_bytes
        return itertools.chain(passed, self.flush() if is_full else ())

    def advance(self, watermark_us: int) -> Iterable[Batch]:
        if self._eager or (pane := self._assigner.first_open_pane(watermark_us)) <= self._first_open:
            return ()
        self._first_open = pane
        return self._emit(self._state.groups.select(INT_MIN, pane))

    def flush(self) -> Iterator[Batch]:
        yield from self._emit(self._state.groups.everything())
        if self._rows_in >= _SAMPLE_ROWS:
            self._rows_to_pass = _PASSED_PER_SAMPLED * self._rows_in if 4 * self._rows_out > 3 * self._rows_in else 0
            self._rows_in = self._rows_out = 0

    def _emit(self, found: RecordSelection | None) -> Iterator[Batch]:
        if found is not None:
            for _, batch in self._state.contents(found.records, own=True):
                self._rows_out += batch.rows
                yield unpacked(batch, self._stream)
            self._state.remove(found.records)
