"""Windows whose bounds do not depend on their rows: tumbling, hopping and calendar windows. Window `w` has pane `2w`.

Where windows overlap, a row is aggregated once, in its pane. Panes are the state, and a window is put together as it
closes. But windows that update, or that each task closes by its own clock, must be whole at every barrier. So there the
panes are spread over their windows by then.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import TIME, Batch
from streamgpu.columns.column import WordColumn
from streamgpu.core.errors import CheckpointError
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, MILLISECOND_US, closing_time
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.lang import INT_MAX, INT_MIN
from streamgpu.operators import late
from streamgpu.operators.aggregate.assigner import PaneAssigner
from streamgpu.operators.aggregate.base import Aggregator, AggregatorConfig, pane_table
from streamgpu.operators.aggregate.changelog import ChangelogEmitter
from streamgpu.operators.aggregate.layout import GROUPS, PANES, WINDOWS
from streamgpu.operators.aggregate.sliding import SlidingWindows
from streamgpu.operators.aggregate.stored_form import PANE_LAST, Due, due_after, due_at_window_end
from streamgpu.operators.base import RecordableStep
from streamgpu.operators.windows import END, START, CalendarWindows, Window
from streamgpu.state.layout import BOUND
from streamgpu.state.panes import Panes
from streamgpu.state.table import Insertion, TableRoom
from streamgpu.state.words import Words, between, scaled, words_of

EMITTED_UNTIL = "emitted_until_us"
"""A fact: the end of the latest window that has been emitted, or `BEFORE_ALL_US`."""
_SPREAD_RECORDS = 1 << 20
"""About the most that one step of a long jump in time spreads over windows, before those that have closed go out."""


class FixedWindowAggregator(Aggregator, RecordableStep):
    """The aggregator for tumbling, hopping and calendar windows, with any aggregate function and optional updates."""

    def __init__(self, config: AggregatorConfig, window: Window, updating: bool, stream: DeviceStream) -> None:
        size_us, every_us = window._size_us, window._every_us
        super().__init__(config, Panes(min(size_us, every_us), every_us), stream)
        self._window, self._assigner = window, PaneAssigner(window, stream)
        self._shape = shape = self._assigner.panes
        self._changes = ChangelogEmitter(config, self._totals, self._results, stream) if updating else None
        self._windows = self._changes.pending if self._changes else self._totals
        """Where the rows of one window are added."""
        self._sliding = SlidingWindows(config.layout, shape, stream) if shape.overlap else None
        self._input = self._sliding.by_pane if self._sliding else self._windows
        self._is_final = not updating and not config.facts["processing"]
        """Whether each window is emitted once, and by every task at the same watermark."""
        self._first_open = self._assigner.first_open_window(BEFORE_ALL_US)
        self._first_end_us = self._assigner.window_end_us(self._first_open)
        self._first_open_pane, self._may_be_due = INT_MIN, False
        self._emitted_until_us = BEFORE_ALL_US
        self.independent_rows = not updating
        self._declare(self._totals, window_ends(window), expires=updating)
        if self._sliding and self._is_final:
            self._declare(self._input, _moved(due_at_window_end(shape), window._offset_us), by_pane=True)
        elif self._sliding:  # No barrier finds rows there, but a read may.
            self._sources |= {pane_table(name): (self._input, name) for name in config.layout.forms}
        self._pending += [self._windows] if updating else []

    @property
    def state_bytes(self) -> int:
        held = self._totals.held_bytes + (self._sliding.held_bytes if self._sliding else 0)
        return held + (self._windows.held_bytes if self._changes else 0)

    @property
    def due_us(self) -> int:
        return self._first_end_us if self._is_final and not self._may_be_due else BEFORE_ALL_US

    def reads(self, input: int) -> Iterable[str]:
        return () if self.independent_rows else self.tables

    def process(self, batch: Batch) -> Iterable[Batch]:
        if table := self._config.layout.table_of(batch):
            self._input.merge(table, batch)
            return ()
        batch, left_out = late.admit(batch, self._window, self._stream)
        if self._sliding:
            panes = self._shape, self._assigner.offset_us, self._stream
            batch, behind = late.split_by_pane(batch, *panes)
            for copies, starts in late.in_open_windows(behind, *panes) if behind else ():
                self._windows.add(copies, starts)
        self._input.add(*self._assigner.assign(batch))
        return left_out

    def prepare(self, batch: Batch) -> TableRoom | None:
        """A usual batch has partial groups, or rows that are on time and whose event times pick their panes."""
        state = self._input
        if table := self._config.layout.table_of(batch):
            is_usual = table == GROUPS
        else:
            is_usual = self._assigner.goes_by_event_time(batch) and state.only_inserts(batch)
        return state.groups.make_room(batch.rows) if is_usual and not self._config.facts["processing"] else None

    def apply(self, batch: Batch, prepared: TableRoom, stream: DeviceStream) -> Insertion:
        if self._config.layout.table_of(batch):
            return self._input.groups.insert(batch, prepared, stream, merging=True)
        return self._input.insert(batch, prepared, stream)

    def finish(self, applied: Insertion) -> Iterable[Batch]:
        self._input.groups.finish(applied)
        return ()

    def advance(self, watermark_us: int) -> Iterator[Batch]:
        self._watermark_us = watermark_us = max(self._watermark_us, watermark_us)
        start, stop = self._first_open, self._assigner.first_open_window(watermark_us)
        if self._sliding and not self._is_final:
            yield from self._spread_in_steps(self._sliding, closing_time(watermark_us) - self._assigner.offset_us)
        if stop <= start and not self._may_be_due:
            return
        for end in self._sliding.close(self._totals, start, stop) if self._sliding and self._is_final else ():
            yield from self._close(end)
        yield from self._close(stop)
        self._open_from(stop)

    def flush(self) -> Iterable[Batch]:
        if self._sliding and not self._is_final:
            self._sliding.spread(self._windows, INT_MAX)
        return self._changes.publish() if self._changes else ()

    def current(self) -> Iterable[Batch]:
        if self._changes is None:
            return super().current()
        return self._changes.current(itertools.chain(self.flush(), self.advance(self._watermark_us)))

    def facts(self) -> dict[str, Any]:
        return super().facts() | ({EMITTED_UNTIL: self._emitted_until_us} if self._is_final else {})

    def resume(self, facts: Sequence[Mapping[str, Any]]) -> None:
        super().resume(facts)
        # A barrier follows the same watermarks to every task. If it had not, no one watermark would suit all panes.
        if self._is_final and len({each["watermark_us"] for each in facts}) > 1:
            raise CheckpointError(f'the tasks of bolt "{self._config.layout.bolt}" were saved at different watermarks.')
        self._emitted_until_us = emitted_until(facts)
        self._open_from(self._assigner.first_open_window(self._watermark_us))

    def load(self, table: str, batches: Iterable[pa.RecordBatch], rows: int) -> None:
        super().load(table, batches, rows)
        self._may_be_due = True
        if self._sliding:
            self._sliding.forget_blocks()

    def remove(self, leaving: NDArray[np.bool_]) -> Mapping[str, Iterable[pa.RecordBatch]]:
        if self._sliding:
            self._sliding.forget_blocks()
        return super().remove(leaving)

    def upgrade(self, stored: StoredBolt, table: str, rows: pa.RecordBatch) -> Iterable[tuple[str, pa.RecordBatch]]:
        is_groups = table == WINDOWS or (table == PANES and not self._sliding)
        return super().upgrade(stored, GROUPS if is_groups else table, rows)

    def _open_from(self, window: int) -> None:
        self._first_open, self._may_be_due = window, False
        if self._is_final:
            self._first_end_us = self._assigner.window_end_us(window)
            self._totals.groups.sealed = 2 * window
            self._input.groups.sealed = 2 * (window - 1) + self._shape.span if self._sliding else 2 * window

    def _spread_in_steps(self, sliding: SlidingWindows, until_us: int) -> Iterator[Batch]:
        """Spread the panes that have closed, and emit windows on the way so that not too many are open at once."""
        shape = self._shape
        if (until := shape.pane_at(until_us)) <= self._first_open_pane:
            return
        self._first_open_pane = until
        while found := sliding.by_pane.groups.select(INT_MIN, until):
            steps = -(-found.count * shape.span // (2 * _SPREAD_RECORDS))
            pane = found.first_pane + -(-(found.last_pane + 1 - found.first_pane) // steps)
            sliding.spread(self._windows, pane)
            yield from self._close(shape.first_open_window(min(shape.end_us(pane - 1), until_us)))

    def _close(self, first_open: int) -> Iterator[Batch]:
        totals, found = self._totals, self._windows.groups.select(INT_MIN, 2 * first_open)
        if self._changes is not None:
            yield from self._changes.publish() if found else ()
            totals.remove_before(2 * first_open)
        elif found:
            end_us = found.last_pane // 2 * self._shape.every_us + self._shape.size_us + self._assigner.offset_us
            self._emitted_until_us = max(self._emitted_until_us, self._watermark_us if self._assigner.days else end_us)
            for piece in totals.pieces(totals.groups.in_pane_order(found).records):
                yield self._output(self._results(piece), piece)
            totals.remove(found.records)

    def _output(self, results: Batch, records: Words) -> Batch:
        if self._config.layout.weighted:  # All of a group's rows may have been retracted.
            results.keep = between(words_of(results, self._config.rows, self._stream), 1, INT_MAX, self._stream)
        return self._config.output(results, self._totals.marks(records), self._stream)

    def _results(self, records: Words) -> Batch:
        batch, stream, days = self._totals.results(records, self._shape.size_us), self._stream, self._assigner.days
        if days is None:
            return _later(batch, self._assigner.offset_us, stream) if self._assigner.offset_us else batch
        local_ms = stream.download_array(batch.words((START,), stream).values)[: batch.rows]
        windows = local_ms // (self._shape.size_us // MILLISECOND_US)
        starts_us, ends_us = days.starts_us(windows), days.starts_us(windows + 1)
        bounds = {
            START: WordColumn(BOUND, stream.upload(starts_us // MILLISECOND_US)),
            END: WordColumn(BOUND, stream.upload(ends_us // MILLISECOND_US)),
            TIME: Words(stream.upload(ends_us - 1), batch.rows).column,
        }
        return batch.with_columns(bounds)


def _later(results: Batch, offset_us: int, stream: DeviceStream) -> Batch:
    """Move results from the time of their panes to event time."""
    moves = {START: offset_us // MILLISECOND_US, END: offset_us // MILLISECOND_US, TIME: offset_us}
    moved = {name: scaled(words_of(results, name, stream), stream, plus=by).buffer for name, by in moves.items()}
    return results.with_columns({name: WordColumn(results.columns[name].type, each) for name, each in moved.items()})


def _moved(due: Due, offset_us: int) -> Due:
    """Turn a `TableSpec.due` in the time of the panes into one in event time."""
    return lambda rows, watermark_us: np.minimum(due(rows, watermark_us - offset_us) + offset_us, AFTER_ALL_US)


def emitted_until(facts: Sequence[Mapping[str, Any]]) -> int:
    """State that lacks the fact may have emitted any row before its watermark."""
    return int(max(each.get(EMITTED_UNTIL, each["watermark_us"]) for each in facts))


def window_ends(window: Window) -> Due:
    """Return the `TableSpec.due` of rows that each belong to one window."""
    size_us, every_us = window._size_us, window._every_us
    if window._timezone is None:
        return due_after(PANE_LAST, 1 + max(size_us - every_us, 0) + window._offset_us)
    days = CalendarWindows(window)
    return lambda rows, _: np.minimum(days.starts_us(rows[PANE_LAST].to_numpy() // size_us + 1), AFTER_ALL_US)
