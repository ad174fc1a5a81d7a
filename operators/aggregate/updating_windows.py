"""Fixed windows whose results may change after the watermark has passed their end."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from streamgpu.columns.batch import ARRIVAL, LATENESS, Batch
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.lang import INT_MAX, INT_MIN
from streamgpu.operators.aggregate.base import FEW_MEMBERS, MEMBERS_PER_ROW, AggregatorConfig, held_back
from streamgpu.operators.aggregate.changelog import ChangelogEmitter
from streamgpu.operators.aggregate.fixed_windows import FixedWindowAggregator, window_ends
from streamgpu.operators.aggregate.stored_form import due_again
from streamgpu.operators.windows import Window
from streamgpu.state.table import Insertion
from streamgpu.state.words import scaled, words_of


class RevisedWindowAggregator(FixedWindowAggregator):
    """The aggregator for windows of a table, any of whose rows may change. It is a running aggregate by the bounds."""

    outlasts_stream = True

    def __init__(self, config: AggregatorConfig, window: Window, eager: bool, stream: DeviceStream) -> None:
        """If `eager`, results follow each batch, and do not wait for a tick."""
        super().__init__(config, window, True, stream)
        self._declare(self._totals, None)
        self._eager, self._pending_rows = eager, 0

    def process(self, batch: Batch) -> Iterable[Batch]:
        """No row is too late for a window that never closes."""
        super().process(batch.select(name for name in batch.columns if name not in LATENESS))
        return self._after_adding(batch.rows)

    def finish(self, applied: Insertion) -> Iterable[Batch]:
        super().finish(applied)
        return self._after_adding(applied.rows)

    def _after_adding(self, rows: int) -> Iterable[Batch]:
        self._pending_rows += rows
        is_due = self._totals.member_count() <= FEW_MEMBERS + MEMBERS_PER_ROW * self._pending_rows
        return self.flush() if self._eager and is_due else ()

    def advance(self, watermark_us: int) -> Iterator[Batch]:
        self._watermark_us = max(self._watermark_us, watermark_us)
        if watermark_us == AFTER_ALL_US:
            yield from self.flush()

    def flush(self) -> Iterable[Batch]:
        self._pending_rows = 0
        return super().flush()


class CorrectedWindowAggregator(FixedWindowAggregator):
    """The aggregator for windows with `allowed_lateness`, which are kept for that long after their end.

    A group has been emitted if its window has ended by the watermark, or if results are early. Rows are merged into
    any other group in silence. So the totals, with the watermark, say all that a retraction must repeat.
    """

    _changes: ChangelogEmitter

    def __init__(
        self, config: AggregatorConfig, window: Window, lateness_us: int, early: bool, stream: DeviceStream
    ) -> None:
        """If `early`, the results of open windows are emitted too, at each tick."""
        super().__init__(config, window, True, stream)
        self._lateness_us, self._early, self._first_kept = lateness_us, early, self._first_open
        due = due_again(window_ends(window), lateness_us)
        self._declare(self._totals, (lambda rows, _: due(rows, AFTER_ALL_US)) if early else due, expires=early)

    def process(self, batch: Batch) -> Iterator[Batch]:
        """A late row is judged as if it had arrived earlier, by the allowed lateness."""
        if ARRIVAL not in batch.columns:
            yield from super().process(batch)
            return
        for left_out in super().process(self._arriving(batch, -self._lateness_us)):
            yield self._arriving(left_out, self._lateness_us)
        yield from () if self._early else self._settle(self._first_open)

    def advance(self, watermark_us: int) -> Iterator[Batch]:
        self._watermark_us = watermark_us = max(self._watermark_us, watermark_us)
        start, stop = self._first_open, self._assigner.first_open_window(watermark_us)
        kept = self._assigner.first_open_window(self.output_watermark(watermark_us))
        if stop <= start and kept <= self._first_kept and not self._may_be_due:
            return
        yield from self._settle(stop)
        if not self._early and (ended := self._totals.groups.select(2 * start, 2 * stop)):
            yield from self._changes.insert(self._totals.groups.in_pane_order(ended).records)
        self._totals.remove_before(2 * kept)
        self._open_from(stop)
        self._first_kept = kept

    def flush(self) -> Iterable[Batch]:
        return super().flush() if self._early else self._settle(None)

    def output_watermark(self, input_us: int) -> int:
        return held_back(input_us, self._lateness_us)

    def resume(self, facts: Sequence[Mapping[str, Any]]) -> None:
        super().resume(facts)
        self._first_kept = self._assigner.first_open_window(BEFORE_ALL_US)

    def _settle(self, before: int | None) -> Iterator[Batch]:
        """Merge into the totals what is pending for the windows `before` this one, or for all."""
        pending, totals = self._changes.pending, self._totals
        if self._sliding:
            self._sliding.spread(pending, INT_MAX if before is None else 2 * (before - 1) + self._shape.span)
        end = INT_MAX if before is None else 2 * before
        shown = end if self._early else min(end, 2 * self._first_open)
        if emitted := pending.groups.select(INT_MIN, shown):
            yield from self._changes.publish_some(emitted.records)
        if unemitted := pending.groups.select(shown, end):
            pending.copy_into(totals, unemitted.records)
        if merged := pending.groups.select(INT_MIN, end):
            pending.remove(merged.records, recurring=True)

    def _arriving(self, batch: Batch, later_us: int) -> Batch:
        arrivals = scaled(words_of(batch, ARRIVAL, self._stream), self._stream, plus=later_us)
        return replace(batch, columns=batch.columns | {ARRIVAL: arrivals.column})
