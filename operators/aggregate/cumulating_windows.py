"""Windows that share a start and end a step apart, as SQL's CUMULATE has them.

The panes are the steps, so a row is aggregated once. As a pane closes its groups are emitted, and are then merged into
the next pane, unless that starts another period. So a result costs one merge, however many steps it spans.
"""

from collections.abc import Iterable, Iterator

from streamgpu.columns.batch import ARRIVAL, Batch
from streamgpu.columns.column import WordColumn
from streamgpu.core.time import MILLISECOND_US
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.lang import INT_MIN
from streamgpu.operators import late
from streamgpu.operators.aggregate.base import AggregatorConfig
from streamgpu.operators.aggregate.fixed_windows import FixedWindowAggregator
from streamgpu.operators.windows import START, Window
from streamgpu.state.layout import BOUND
from streamgpu.state.words import numbered, scaled, words_of


class CumulatingWindowAggregator(FixedWindowAggregator):
    """The aggregator for cumulating windows. Its state is that of tumbling windows of one step."""

    def __init__(self, config: AggregatorConfig, window: Window, stream: DeviceStream) -> None:
        super().__init__(config, window, False, stream)
        self._periods = Window(window._period_us, window._period_us, _offset_us=window._offset_us)
        self._steps = window._period_us // window._every_us

    def process(self, batch: Batch) -> Iterable[Batch]:
        """A late row goes in the pane of its arrival, which is that of the first window that can still have it."""
        if ARRIVAL not in batch.columns or self._config.layout.table_of(batch):
            return super().process(batch)
        stream = self._stream
        batch, left_out = late.admit(batch, self._periods, stream)
        self._totals.add(batch, scaled(words_of(batch, ARRIVAL, stream), stream, plus=-self._assigner.offset_us).column)
        return left_out

    def _close(self, first_open: int) -> Iterator[Batch]:
        totals, stream, step_us = self._totals, self._stream, self._shape.every_us
        while closed := totals.groups.select(INT_MIN, 2 * first_open):
            step = closed.first_pane // 2
            if closed.last_pane != closed.first_pane:
                closed = totals.groups.select(INT_MIN, closed.first_pane + 1)
                assert closed is not None
            start_ms = (step // self._steps * self._steps * step_us + self._assigner.offset_us) // MILLISECOND_US
            for piece in totals.pieces(closed.records):
                starts = WordColumn(BOUND, numbered(start_ms, piece.count, stream, step=0).buffer)
                yield self._output(self._results(piece).with_columns({START: starts}), piece)
            self._emitted_until_us = max(self._emitted_until_us, (step + 1) * step_us + self._assigner.offset_us)
            if (step + 1) % self._steps:
                totals.move(closed.records, numbered((step + 1) * step_us, closed.count, stream, step=0))
            else:
                totals.remove(closed.records)
