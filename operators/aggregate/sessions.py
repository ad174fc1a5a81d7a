"""Session windows.

Time is cut into panes as long as the gap, so all of a key's rows in one pane are in one session, and rows are added in
any order. Once the watermark is a gap past a record's latest row, nothing more can join it: it merges into the key's
record in the next pane if that starts within the gap, and is otherwise a finished session.

A late row is taken if the session that it falls in, or else the one that it would start, ends after its arrival. To
tell, the last row's time of each finished session is remembered for one more gap.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from streamgpu.columns.batch import ARRIVAL, TIME, Batch
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import INT_MAX, INT_MIN, Bytes, Longs, thread_count, thread_index
from streamgpu.operators import late
from streamgpu.operators.aggregate.base import MEMBERS_PER_ROW, AggregatorConfig, DeferringAggregator
from streamgpu.operators.aggregate.layout import EARLIEST, GROUPS, LATEST, STORED_LATEST
from streamgpu.operators.aggregate.stored_form import CLOSED, due_after
from streamgpu.state.panes import Panes
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.sorting import SortKey, segments_of
from streamgpu.state.rows.waiting import WaitingRows
from streamgpu.state.table import RecordSelection
from streamgpu.state.words import NO_ROW, Words, allocated, joined, numbered, picked, put, where, words_of


@kernel
def link_records(
    count: int, due: Longs, followers: Longs, earliest: Longs, latest: Longs, width: int, gap: int, links: Longs
) -> None:
    for at in range(thread_index(), count, thread_count()):
        record, follower = due[at], followers[at]
        if follower != NO_ROW and earliest[follower * width] < latest[record * width] + gap:
            links[record] = follower


@kernel
def shorten_links(count: int, due: Longs, links: Longs, further: Longs) -> None:
    """Find each link's own link, which halves the way to the end of its chain."""
    for at in range(thread_index(), count, thread_count()):
        link = links[due[at]]
        further[at] = links[link] if link != NO_ROW and links[link] != NO_ROW else link


@kernel
def place_late_rows(
    keys: int,
    starts: Longs,
    order: Longs,
    late_rows: int,
    positions: Longs,
    times: Longs,
    gap: int,
    remembers_from: int,
    lasts: Longs,
    flags: Bytes,
) -> None:
    """Follow each key's sessions through time, and flag the late rows that have missed theirs.

    The first `late_rows` items are late rows, with their arrivals as `positions`. Each other item is a run of rows from
    its position to its time. `lasts` gets the time of the last row so far in each late row's session.
    """
    for key in range(thread_index(), keys, thread_count()):
        first, end, closed_until = BEFORE_ALL_US, BEFORE_ALL_US, remembers_from
        for at in range(starts[key], starts[key + 1]):
            item = order[at]
            position, time = positions[item], times[item]
            is_open = position < end
            closed_until = closed_until if is_open else max(closed_until, end)
            if item >= late_rows:
                first, end = first if is_open else position, max(end, time + gap)
            elif (is_open and time >= first) or (time >= closed_until and time + gap > position):
                first, end = min(first, time) if is_open else time, max(end, time + gap)
                lasts[item], flags[item] = end - gap, 0
            else:
                lasts[item], flags[item] = time, 1


class SessionAggregator(DeferringAggregator):
    """The aggregator for session windows."""

    def __init__(self, config: AggregatorConfig, gap_us: int, remembers: bool, stream: DeviceStream) -> None:
        """With `remembers`, finished sessions are remembered for a while, so that late rows can be judged."""
        super().__init__(config, Panes(gap_us, gap_us), stream)
        self._gap_us, self._remembers = gap_us, remembers
        self._closed = self._buffers[CLOSED] = WaitingRows(config.forms[CLOSED].schema, [TIME], stream)
        self._remembers_from_us = BEFORE_ALL_US
        self.tables[GROUPS] = replace(self.tables[GROUPS], due=due_after(STORED_LATEST, gap_us))
        self.tables[CLOSED] = config.forms[CLOSED].table(TIME, 2 * gap_us)

    def process(self, batch: Batch) -> Iterable[Batch]:
        if (table := self._config.layout.table_of(batch)) is None:
            return super().process(batch)
        self._scan_credit += MEMBERS_PER_ROW * batch.rows
        self._totals.merge(table, batch)
        return ()

    def facts(self) -> dict[str, Any]:
        return super().facts() | {late.REMEMBERS_FROM: self._remembers_from_us}

    def resume(self, facts: Sequence[Mapping[str, Any]]) -> None:
        """State that lacks the fact knows nothing of the sessions before its watermark."""
        super().resume(facts)
        self._remembers_from_us = late.remembers_from(facts)

    def _add(self, batch: Batch) -> None:
        self._totals.add(batch)

    def _advance(self) -> Iterator[Batch]:
        for batch in self._late.release(self._watermark_us, self._totals.groups.count):
            taken, left_out = self._judge(batch, words_of(batch, ARRIVAL, self._stream))
            yield from left_out
            self._totals.add(taken, taken.columns[LATEST])  # The record of its session's last row is still there.
        due = self._due(self._watermark_us)
        if due is not None and self._merge_onwards(due):
            due = self._due(self._watermark_us)
        for piece in self._totals.pieces(due.records) if due else ():
            yield self._results_with_bounds(piece, self._gap_us)
        self._free(due, self._watermark_us)

    def _free(self, due: RecordSelection | None, watermark_us: int) -> None:
        """Remove the sessions that a watermark has closed for good, but for the times of their last rows."""
        ended = watermark_us == AFTER_ALL_US
        if due is not None:
            for piece in self._totals.pieces(due.records) if self._remembers and not ended else ():
                lasts = picked(self._totals.measure(LATEST), piece, self._stream).column
                self._closed.add(self._totals.partials(piece).with_columns({TIME: lasts}))
            self._totals.remove(due.records)
        self._closed.forget(INT_MAX if ended else watermark_us - 2 * self._gap_us + 1)

    def _judge(self, batch: Batch, arrivals: Words) -> tuple[Batch, list[late.LateBatch]]:
        """Return the late rows that are taken, each with its session's `LATEST` time so far, and the others.

        The batch is in order of arrival.
        """
        stream, index = self._stream, KeyIndex(self._config.layout.keys, self._stream)
        items = [(index.add(batch), arrivals, words_of(batch, TIME, stream))]
        for keys, firsts, lasts in self._runs_of_rows():
            ids = index.find(keys)
            ours = where(ids, stream, 0)
            items.append((picked(ids, ours, stream), picked(firsts, ours, stream), picked(lasts, ours, stream)))
        ids, positions, times = (joined(each, stream) for each in zip(*items, strict=True))
        by_key = segments_of(ids, stream, [SortKey(positions.column)])
        lasts, flags = allocated(batch.rows, stream), stream.allocate(batch.rows)
        order = by_key.count, by_key.starts.buffer, by_key.order.buffer, batch.rows, positions.buffer, times.buffer
        rule = self._gap_us, self._remembers_from_us
        stream.launch(place_late_rows, by_key.count, *order, *rule, lasts.buffer, flags)
        taken, left_out = late.leave_out(Batch(batch.rows, batch.columns | {LATEST: lasts.column}), flags, stream)
        return taken.compact(stream), left_out

    def _runs_of_rows(self) -> Iterator[tuple[Batch, Words, Words]]:
        """Yield the keys and the first and last times of the records up to the watermark, and of finished sessions."""
        stream, totals = self._stream, self._totals
        found = totals.groups.select(INT_MIN, self._totals.panes.pane_at(self._watermark_us) + 1)
        for records in totals.pieces(found.records) if found else ():
            firsts, lasts = (picked(totals.measure(name), records, stream) for name in (EARLIEST, LATEST))
            yield totals.partials(records), firsts, lasts
        for closed in self._closed.peek():
            yield closed, words_of(closed, TIME, stream), words_of(closed, TIME, stream)

    def _due(self, watermark_us: int) -> RecordSelection | None:
        stream, limit_us = self._stream, watermark_us - (self._gap_us if watermark_us < AFTER_ALL_US else 0)
        found = self._totals.groups.select(INT_MIN, self._totals.panes.pane_at(limit_us) + 1)
        if found is None:
            return None
        places = where(picked(self._totals.measure(LATEST), found.records, stream), stream, INT_MIN, limit_us)
        return found.narrowed(picked(found.records, places, stream)) if places.count else None

    def _merge_onwards(self, due: RecordSelection) -> bool:
        """Merge each due record whose session continues into that session's last record. Return whether any was."""
        stream, totals, count = self._stream, self._totals, due.count
        earliest, latest = totals.measure(EARLIEST), totals.measure(LATEST)
        followers = totals.groups.find(totals.partials(due.records), self._gap_us)
        links = numbered(NO_ROW, latest.count, stream, step=0)
        times = earliest.buffer, latest.buffer, latest.stride
        stream.launch(link_records, count, count, due.indices, followers.buffer, *times, self._gap_us, links.buffer)
        ends = picked(links, due.records, stream)
        for _ in range(min(count, (due.last_pane - due.first_pane) // 2).bit_length()):
            stream.launch(shorten_links, count, count, due.indices, links.buffer, ends.buffer)
            put(links, due.records, ends, stream)
        moving = where(ends, stream, 0)
        if moving.count:
            totals.move(picked(due.records, moving, stream), picked(latest, picked(ends, moving, stream), stream))
        return moving.count > 0
