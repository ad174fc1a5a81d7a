"""Which pane a row is aggregated in, and which panes and windows a watermark closes."""

import numpy as np

from streamgpu.columns.batch import ARRIVAL, TIME, Batch
from streamgpu.columns.column import Column
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, closing_time
from streamgpu.devices.base import DeviceStream
from streamgpu.operators.windows import CalendarWindows, Window
from streamgpu.state.panes import Panes
from streamgpu.state.words import Words, scaled, words_of


class PaneAssigner:
    """The panes of a fixed or session window. Window `n` has the pane `2n`, whatever its offset or its calendar."""

    def __init__(self, window: Window, stream: DeviceStream) -> None:
        self.panes = Panes(window._size_us, window._every_us)
        self.days = None if window._timezone is None else CalendarWindows(window)
        self.offset_us = 0 if self.days else window._offset_us
        """How far the time of its panes is behind event time."""
        self._stream = stream

    def goes_by_event_time(self, batch: Batch) -> bool:
        """Return whether event times alone pick the rows' panes: none is late, and `assign` would change nothing."""
        return not (ARRIVAL in batch.columns or self.offset_us or self.days)

    def assign(self, batch: Batch) -> tuple[Batch, Column | None]:
        """Return the rows, and the times that pick their panes if their event times do not."""
        stream = self._stream
        if self.offset_us:
            return batch, scaled(words_of(batch, TIME, stream), stream, plus=-self.offset_us).column
        if self.days is None or not (batch := batch.compact(stream)).rows:
            return batch, None
        days = self.days.windows_at(stream.download_array(words_of(batch, TIME, stream).buffer)[: batch.rows])
        return batch, Words(stream.upload(days * self.panes.every_us), batch.rows).column

    def first_open_window(self, watermark_us: int) -> int:
        if self.days is None or not BEFORE_ALL_US < watermark_us < AFTER_ALL_US:
            return self.panes.first_open_window(closing_time(watermark_us) - self.offset_us)
        return int(self.days.windows_at(np.array([watermark_us]))[0])

    def first_open_pane(self, watermark_us: int) -> int:
        if self.days is None:
            return self.panes.pane_at(closing_time(watermark_us) - self.offset_us)
        return 2 * self.first_open_window(watermark_us)

    def window_end_us(self, window: int) -> int:
        """Return the least watermark that closes a window."""
        if self.days is None:
            return min(window * self.panes.every_us + self.panes.size_us + self.offset_us, AFTER_ALL_US)
        if not self.first_open_window(BEFORE_ALL_US) < window < self.first_open_window(AFTER_ALL_US):
            return BEFORE_ALL_US  # It is in no calendar.
        return int(self.days.starts_us(np.array([window + 1]))[0])

    def pane_end_us(self, pane: int) -> int:
        """Return the least watermark that closes a pane."""
        if self.days is None:
            return min(self.panes.end_us(pane) + self.offset_us, AFTER_ALL_US)
        return self.window_end_us(pane // 2)
