"""Session windows with `allowed_lateness`, in which a late row may extend a session, reopen it, or join two.

The sessions are those that a watermark behind by the lateness would give, and late rows are judged and state is freed
by that. But a session is emitted as soon as the true watermark passes its end. It is then a single record, so a record
whose latest row is a gap behind the watermark is exactly what a retraction must repeat.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from streamgpu.columns.batch import ARRIVAL, TIME, Batch
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import INT_MAX, INT_MIN, Longs, thread_count, thread_index
from streamgpu.operators.aggregate.base import AggregatorConfig, held_back
from streamgpu.operators.aggregate.changelog import net_changes
from streamgpu.operators.aggregate.layout import EARLIEST, GROUPS, LATEST, STORED_LATEST
from streamgpu.operators.aggregate.sessions import SessionAggregator
from streamgpu.operators.aggregate.stored_form import CLOSED, due_after, due_again
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.sorting import SortKey, segments_of
from streamgpu.state.words import Words, allocated, joined, picked, put, scaled, where, words_of

_STAYS, _ENDS, _ENDS_AGAIN, _MOVES_ENDED, _MOVES = range(5)
"""What becomes of a record or a late row: it is the last of a session that has ended, or it is merged onwards.

The two in the middle are for a record whose result has been emitted, and must be retracted.
"""


@kernel
def plan_sessions(
    keys: int,
    starts: Longs,
    order: Longs,
    records: int,
    firsts: Longs,
    lasts: Longs,
    gap: int,
    emitted_until: int,
    until: int,
    fates: Longs,
    targets: Longs,
) -> None:
    """Go back through each key's items, which are in the order of their `lasts`: `records`, and after those late rows.

    An item that is a gap behind `until` goes to the next of its session that is not, or else to the session's last.
    """
    for key in range(thread_index(), keys, thread_count()):
        first, target = INT_MAX, 0
        for back in range(starts[key + 1] - starts[key]):
            item = order[starts[key + 1] - 1 - back]
            end = lasts[item] + gap
            joins, was_emitted = first < end, item < records and end <= emitted_until
            if joins and target < records and lasts[target] + gap <= emitted_until:
                fates[target] = _ENDS_AGAIN
            if joins and end <= until:
                fates[item] = _MOVES_ENDED if was_emitted else _MOVES
            else:
                fates[item], target = _ENDS if end <= until and not was_emitted else _STAYS, item
            first, targets[item] = min(first, firsts[item]), lasts[target]


class CorrectedSessionAggregator(SessionAggregator):
    """The aggregator for sessions with `allowed_lateness`, which are kept for that long after their end."""

    def __init__(self, config: AggregatorConfig, gap_us: int, lateness_us: int, stream: DeviceStream) -> None:
        super().__init__(config, gap_us, True, stream)
        self._lateness_us, self._emitted_until_us = lateness_us, BEFORE_ALL_US
        self.tables[GROUPS] = replace(self.tables[GROUPS], due=due_again(due_after(STORED_LATEST, gap_us), lateness_us))
        self.tables[CLOSED] = config.forms[CLOSED].table(TIME, 2 * gap_us + lateness_us)

    def output_watermark(self, input_us: int) -> int:
        return held_back(super().output_watermark(input_us), self._lateness_us)

    def resume(self, facts: Sequence[Mapping[str, Any]]) -> None:
        super().resume(facts)
        self._emitted_until_us = self._watermark_us

    def current(self) -> Iterator[Batch]:
        self._watermark_us = AFTER_ALL_US
        deque(self._correct(), maxlen=0)
        return self._results(found.records) if (found := self._totals.groups.everything()) else iter(())

    def _advance(self) -> Iterator[Batch]:
        yield from self._correct()
        behind_us = held_back(self._watermark_us, self._lateness_us)
        self._free(self._due(behind_us), behind_us)

    def _correct(self) -> Iterator[Batch]:
        stream = self._stream
        for batch in self._late.release(self._watermark_us, self._totals.groups.count):
            arrivals = scaled(words_of(batch, ARRIVAL, stream), stream, plus=-self._lateness_us)
            put(arrivals, None, words_of(batch, TIME, stream), stream, larger=True)
            taken, left_out = self._judge(batch, arrivals)
            yield from left_out
            yield from self._settle(taken, self._emitted_until_us) if taken.rows else ()
        yield from self._settle(None, self._watermark_us)
        self._emitted_until_us = self._watermark_us

    def _settle(self, late: Batch | None, until_us: int) -> Iterable[Batch]:
        """Add late rows, make one record of each session that has ended by `until_us`, and give the changes."""
        stream, totals = self._stream, self._totals
        found = totals.groups.select(INT_MIN, totals.panes.pane_at(self._watermark_us) + 1)
        records = found.records if found else allocated(0, stream)
        if not records.count and late is None:
            return ()
        index = KeyIndex(self._config.layout.keys, stream)
        ids, firsts, lasts = self._items(index, records, late)
        by_key = segments_of(ids, stream, [SortKey(lasts.column)])
        fates, targets = allocated(ids.count, stream), allocated(ids.count, stream)
        items = by_key.count, by_key.starts.buffer, by_key.order.buffer, records.count, firsts.buffer, lasts.buffer
        times = self._gap_us, self._emitted_until_us, until_us
        stream.launch(plan_sessions, by_key.count, *items, *times, fates.buffer, targets.buffer)

        of_records = fates.slice(0, records.count)
        old = list(self._results(picked(records, where(of_records, stream, _ENDS_AGAIN, _MOVES_ENDED), stream)))
        if (moving := where(of_records, stream, _MOVES_ENDED, _MOVES)).count:
            totals.move(picked(records, moving, stream), picked(targets, moving, stream), recurring=late is not None)
        if late is not None:
            totals.add(late, targets.slice(records.count, late.rows).column)
        ended = []
        for piece in totals.pieces(where(fates, stream, _ENDS, _ENDS_AGAIN)):
            keys = index.keys.take(picked(ids, piece, stream))
            ended.append(totals.groups.find(keys.with_columns({TIME: picked(targets, piece, stream).column})))
        return net_changes(old, self._results(joined(ended, stream)), stream)

    def _items(self, index: KeyIndex, records: Words, late: Batch | None) -> tuple[Words, Words, Words]:
        """Return the key's id and the first and last times of each record, and then of each late row."""
        stream, totals = self._stream, self._totals
        ids = [index.add(totals.partials(piece)) for piece in totals.pieces(records)]
        firsts, lasts = ([picked(totals.measure(name), records, stream)] for name in (EARLIEST, LATEST))
        times = [] if late is None else [words_of(late, TIME, stream)]
        ids += [] if late is None else [index.add(late)]
        return joined(ids, stream), joined(firsts + times, stream), joined(lasts + times, stream)

    def _results(self, records: Words) -> Iterator[Batch]:
        return (self._results_with_bounds(piece, self._gap_us) for piece in self._totals.pieces(records))
