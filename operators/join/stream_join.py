"""Joins two streams: within an interval, within a window, or whole.

Both sides are kept. A row is matched against the other side as it arrives, so each pair is made once, by whichever
of the two comes second. It is dropped when the watermark shows that no partner can still come, and in an outer join
it is then emitted alone if it never had one. An anti join emits only those rows. A semi join emits a left row as it
finds its first partner.

A window join takes a late row into its windows that are still open. An interval join leaves every late row out, since
the earliest of its partners may have been dropped.

Where windows overlap, a row is kept once, and a pair is emitted for each window that both its rows are in. A row may
then have a partner in some of its windows and none in others, so an outer join looks for one as each window closes.
That search goes by keys and times alone. So a semi or an anti join, and an outer join with a further condition, keep a
copy of a row for each of its windows.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import ARRIVAL, LATENESS, SERIAL, TIME, Batch
from streamgpu.columns.column import Column
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import INT_MAX, INT_MIN, Longs, atomic_max, longs_at, thread_count, thread_index
from streamgpu.operators import late
from streamgpu.operators.buffering import windowing
from streamgpu.operators.buffering.base import BufferingOperator, Settings, Tables
from streamgpu.operators.buffering.columns import BufferedColumns, Due, StandIns, due_after, stored_times, with_words
from streamgpu.operators.buffering.windowing import FIRST, LAST
from streamgpu.operators.join.base import SIDES, TwoStreamSpec, makes_pairs, without_nulls
from streamgpu.operators.join.condition import PairFilter, read_by
from streamgpu.operators.spec import OperatorContext, Use
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.runs import SortedRun, SortedRuns
from streamgpu.state.rows.spans import Spans
from streamgpu.state.rows.store import RowStore, micro_batches
from streamgpu.state.words import NO_ROW, Words, allocated, numbered, picked, put, scaled, where, words_of, zeros

_MATCHED = "has matched"
_NEXT = "next window last"
"""In an outer side whose windows overlap: the first window in which a row may yet have to be emitted alone."""
_TIMED = "use of event time"
_ROWS_INDEXED_AT_ONCE = 1 << 18
_UNMATCHED, _HAS_MATCHED, _EXPIRED = range(3)


@kernel
def mark_matched(count: int, rows: Longs, status: Longs, width: int, before: Longs) -> None:
    """However often a row is listed, just one of its places sees it `_UNMATCHED`."""
    for at in range(thread_index(), count, thread_count()):
        before[at] = atomic_max(status, rows[at] * width, _HAS_MATCHED)


@kernel
def keep_least(count: int, values: Longs, others: Longs) -> None:
    for at in range(thread_index(), count, thread_count()):
        values[at] = min(values[at], others[at])


@kernel
def judge_windows(
    probes: int,
    runs: int,
    starts: Longs,
    counts: Longs,
    their_firsts: Longs,
    their_lasts: Longs,
    width: int,
    every: int,
    first_open: int,
    lasts: Longs,
    nexts: Longs,
    alone: Longs,
    due: Longs,
) -> None:
    """Move each row's next window on: past those in which it has a partner, or the closed ones in which it has none.

    `alone` gets the count of the second kind. `due` gets the window whose closing the row next waits for, or `INT_MAX`
    if it is finished. The spans of a probe have every row that may share a window with it.
    """
    for at in range(thread_index(), probes, thread_count()):
        window, end = nexts[at], min(lasts[at] + every, first_open)
        matched_until = window
        for span in range(at * runs, at * runs + runs):
            for place in range(counts[span]):
                partner = longs_at(starts[span])[place] * width
                if their_firsts[partner] <= window:
                    matched_until = max(matched_until, their_lasts[partner] + every)
                else:
                    end = min(end, their_firsts[partner])
        alone[at] = max(end - window, 0) // every if matched_until == window else 0
        nexts[at] = matched_until + alone[at] * every
        due[at] = INT_MAX if nexts[at] > lasts[at] and lasts[at] < first_open else min(nexts[at], lasts[at])


@dataclass(frozen=True)
class Join(TwoStreamSpec):
    """The spec of an append-only join of two streams: an interval join, a window join, or one with no bound in time."""

    right_is_table: bool = False
    """Whether the right side has no time, and no watermark but its end. Any watermark then shows that it is whole."""

    kind = "join"

    def __post_init__(self) -> None:
        object.__setattr__(self, "needs_time", self.has_bound)
        object.__setattr__(self, "untimed_inputs", frozenset([1] if self.right_is_table else []))

    def buffered(self, use: Use) -> Sequence[BufferedColumns]:
        is_wanted = self.needs_time or use.time or use.lateness
        timed = self.left.timed and (self.right.timed or self.right_is_table) and is_wanted
        return [
            replace(side, timed=timed and side.timed).buffered(use, also=read_by(self.condition, input))
            for input, side in enumerate((self.left, self.right))
        ]

    def settings(self, use: Use) -> Settings:
        return {**super().settings(use), _TIMED: ["yes" if self.buffered(use)[0].timed else "no"]}

    def refusal(self, setting: str, before: Sequence[str], now: Sequence[str]) -> str | None:
        if setting == _TIMED:
            return "it kept its rows without their event time, which a later step now needs" if "yes" in now else None
        return super().refusal(setting, before, now)

    def tables(self, use: Use) -> Tables:
        tables = {}
        for input, side in enumerate(self.buffered(use)):
            is_marked = self.is_outer(input) and not self.judges_windows
            schema = with_words(self.kept_schema(use, input, side), [_MATCHED] * is_marked)
            tables[SIDES[input]] = side.table(schema, self._due(input), expires=not self.is_outer(input))
        return tables

    @property
    def spans_windows(self) -> bool:
        """Whether a row is kept once for several overlapping windows."""
        is_plain = self.how == "inner" or (makes_pairs(self.how) and self.condition is None)
        return is_plain and windowing.overlaps(self.window)

    @property
    def judges_windows(self) -> bool:
        """Whether it looks for a row's partners as windows close. Other outer joins mark the rows that match."""
        return self.how != "inner" and self.spans_windows

    def partners_us(self, input: int) -> tuple[int, int]:
        """Return the least and the most by which a partner, or its last window, may be later than a row's."""
        if self.window and self.spans_windows:
            reach_us = (windowing.most_per_row(self.window) - 1) * self.window._every_us
            return -reach_us, reach_us
        return super().partners_us(input)

    def kept_schema(self, use: Use, input: int, buffered: BufferedColumns) -> pa.Schema:
        """Return the columns kept of one side. A pair is as late as its rows, unless the watermark is held for them."""
        passes_late = use.lateness and self.between_us is None and (self.how == "inner" or self.right_is_table)
        lateness = (ARRIVAL, SERIAL) if passes_late and buffered.timed else ()
        progress = [_NEXT] if self.judges_windows and self.is_outer(input) else []
        own = pa.schema(field for field in buffered.schema if buffered.timed or field.name != TIME)
        windows = (FIRST, LAST) if self.spans_windows else windowing.ONE_WINDOW if self.window else ()
        return with_words(own, [*windows, *progress, *lateness])

    def bound(self) -> str:
        return "keeping the right side as a table" if self.right_is_table else super().bound()

    def own_kernels(self, use: Use) -> list[Kernel]:
        judging = [keep_least, judge_windows] * self.judges_windows
        return [*super().own_kernels(use), *judging, *[mark_matched] * (self.how == "semi")]

    def operator(self, use: Use, context: OperatorContext) -> BufferingOperator:
        return _StreamJoiner(self, use, context.stream)

    def _due(self, input: int) -> Due | None:
        if self.judges_windows and self.is_outer(input):
            return lambda rows, _: np.minimum(stored_times(rows, _NEXT), stored_times(rows, LAST)) + 1
        if self.needs_time:
            return due_after(LAST) if self.window else due_after(TIME, self.partners_us(input)[1])
        if self.right_is_table and input == 0:
            return lambda rows, _: np.full(rows.num_rows, BEFORE_ALL_US + 1)
        return None


class _JoinSide:
    """The buffered rows of one input of a join, indexed by key and, if the join has a bound, by when they are due."""

    def __init__(self, spec: Join, use: Use, input: int, stream: DeviceStream) -> None:
        self.buffered = spec.buffered(use)[input]
        self.partners_us = spec.partners_us(input)
        self.is_outer = spec.is_outer(input)
        self.store = RowStore(spec.kept_schema(use, input, self.buffered), stream, spare=int(self.is_outer))
        self.hidden = [n for n in (TIME, ARRIVAL, SERIAL) if self.buffered.timed and n in self.store.schema.names]
        self.by_key = SortedRuns(stream)
        self.by_time = SortedRuns(stream)
        """The rows that may still find a partner. `by_key` keeps the others too, out of reach, until a sweep."""

    @property
    def status(self) -> Words:
        """`_UNMATCHED`, `_HAS_MATCHED` or `_EXPIRED`, for each row of an outer side."""
        return self.store.spare(0)


class _StreamJoiner(BufferingOperator):
    """The operator of a join of two streams: a symmetric hash join."""

    def __init__(self, spec: Join, use: Use, stream: DeviceStream) -> None:
        super().__init__(spec, use, stream)
        self.independent_rows = not spec.judges_windows
        self._spec = spec
        self._sides = _JoinSide(spec, use, 0, stream), _JoinSide(spec, use, 1, stream)
        self._keys = KeyIndex(self._sides[0].buffered.key_schema(), stream)
        """A key with a null in it has an id too, so that `find` gives its rows. It is never searched for partners."""
        self._searched = LAST if spec.window else TIME if spec.between_us else None
        """The column by which a key's rows are indexed."""
        self._filter = PairFilter(spec.condition, use.bolt, stream) if spec.condition else None
        self._witnessed: KeyIndex | None = None
        """Where one right row of a key is as good as any other: the keys, or keys and windows, known to have one."""
        if not makes_pairs(spec.how) and spec.condition is None and spec.between_us is None:
            self._witnessed = KeyIndex(self._sides[1].buffered.key_schema(*[LAST] * bool(spec.window)), stream)

    @property
    def state_bytes(self) -> int:
        held = (each.held_bytes for side in self._sides for each in (side.store, side.by_key, side.by_time))
        return self._keys.held_bytes + sum(held) + (self._witnessed.held_bytes if self._witnessed else 0)

    def reads(self, input: int) -> Iterable[str]:
        return [SIDES[1 - input]] if self.independent_rows else SIDES

    def writes(self, input: int) -> Iterable[str]:
        return SIDES if self._sides[1 - input].is_outer or not self.independent_rows else [SIDES[input]]

    def process(self, batch: Batch) -> Iterable[Batch]:
        return self.receive(batch, 0)

    def receive(self, batch: Batch, input: int) -> Iterator[Batch]:
        stream, window, side = self._stream, self._spec.window, self._sides[input]
        if self._spec.needs_time:
            batch, left_out = late.admit(batch, window or late.ON_TIME, stream, input)
            yield from left_out
        batch = side.buffered.received(batch, stream)
        if not side.is_outer:
            batch = without_nulls(batch, side.buffered.keys, stream)
        for piece in self._in_windows(batch):
            if (piece := self._new_witnesses(piece) if input else piece).rows:
                yield from self._match(side, self._add(side, piece), self._sides[1 - input])
        if self._spec.right_is_table:
            yield from self._advance()

    def output_watermark(self, input_us: int) -> int:
        """A row that is emitted alone keeps its own time."""
        spec = self._spec
        if spec.how == "inner" or spec.right_is_table:
            return input_us
        return spec.held_watermark(input_us) if spec.has_bound else BEFORE_ALL_US

    def _in_windows(self, batch: Batch) -> Iterable[Batch]:
        if (window := self._spec.window) and batch.rows and self._spec.spans_windows:
            return [windowing.in_windows(batch, window, self._stream)]
        return windowing.once_per_window(batch, window, self._stream)

    def _new_witnesses(self, batch: Batch) -> Batch:
        """Drop the right rows that could tell a semi or an anti join nothing new, so that a hot key costs no more."""
        if (known := self._witnessed) is None:
            return batch
        stream, before = self._stream, known.count
        ids = known.add(self._sides[1].buffered.keys_of(batch, *[LAST] * bool(self._spec.window)))
        rows = zeros(known.count - before, stream)
        put(rows, scaled(ids, stream, plus=-before), numbered(0, batch.rows, stream), stream, larger=True)
        return batch.take(rows.buffer, rows.count, stream)

    def _add(self, side: _JoinSide, batch: Batch) -> SortedRun:
        """Keep the rows, and return them as probes of the other side."""
        stream = self._stream
        if FIRST in batch.columns:
            batch = batch.with_columns({_NEXT: batch.columns[FIRST]})
        rows = numbered(side.store.append(late.with_columns_of(side.store.schema, batch, stream)), batch.rows, stream)
        self._schedule(side, rows, batch)
        probes = self._index(side, batch, rows)
        keys = side.buffered.keys
        has_nulls = side.is_outer and without_nulls(batch.select(keys), keys, stream).rows < batch.rows
        return self._probes(side, batch, rows) if has_nulls else probes

    def _schedule(self, side: _JoinSide, rows: Words, batch: Batch | None = None) -> None:
        """Note when these rows are due. A row that waits only for its last window to close has `_NEXT` past that."""
        stream, store = self._stream, side.store
        if self._searched is None:
            return
        if self._spec.judges_windows and side.is_outer:
            times, nexts = (picked(store.column(name), rows, stream) for name in (LAST, _NEXT))
            stream.launch(keep_least, rows.count, rows.count, times.buffer, nexts.buffer)
        else:
            times = picked(store.column(self._searched), rows, stream) if batch is None else self._times(batch)
        side.by_time.add(SortedRun.sorted(None, times, rows, stream))

    def _index(self, side: _JoinSide, batch: Batch, rows: Words) -> SortedRun:
        run = SortedRun.sorted(self._keys.add(side.buffered.keys_of(batch)), self._times(batch), rows, self._stream)
        side.by_key.add(run)
        return run

    def _index_from(self, side: _JoinSide, first: int) -> None:
        names = [*side.buffered.keys, *filter(None, [self._searched])]
        for rows in numbered(first, side.store.count - first, self._stream).pieces(_ROWS_INDEXED_AT_ONCE):
            self._index(side, side.store.take(rows, names, borrow=True), rows)

    def _times(self, batch: Batch) -> Words:
        return words_of(batch, self._searched, self._stream) if self._searched else zeros(batch.rows, self._stream)

    def _probes(self, side: _JoinSide, batch: Batch, rows: Words) -> SortedRun:
        """Return these kept rows as probes, of which those with a null in their key find nothing."""
        stream, keys = self._stream, side.buffered.keys_of(batch)
        placed = keys.with_columns({"place": numbered(0, batch.rows, stream).column})
        whole, ids = without_nulls(placed, keys.columns, stream), numbered(NO_ROW, batch.rows, stream, step=0)
        put(ids, words_of(whole, "place", stream), self._keys.find(whole), stream)
        return SortedRun.sorted(ids, self._times(batch), rows, stream)

    def _match(self, side: _JoinSide, probes: SortedRun, other: _JoinSide) -> Iterator[Batch]:
        stream, window = self._stream, self._spec.window
        spans = Spans(*other.by_key.search(probes, *side.partners_us), stream, len(other.by_key))
        for places, partners in spans.pairs(self._most_pairs()):
            rows = picked(probes.rows, places, stream)
            is_left = side is self._sides[0]
            if self._filter:
                stored = [(side.store, rows), (other.store, partners)]
                passing = self._filter.passing_stored(stored if is_left else stored[::-1])
                rows, partners = picked(rows, passing, stream), picked(partners, passing, stream)
            pair = (side, rows), (other, partners)
            if window and self._spec.spans_windows:
                ranges = [picked(each.store.column(name), at, stream) for each, at in pair for name in (FIRST, LAST)]
                given = (each.buffer for each in ranges)
                stream.launch(windowing.share_windows, rows.count, rows.count, *given, window._every_us)
                for at, windows in windowing.each_window(ranges[0], ranges[1], window, self._most_pairs(), stream):
                    yield from self._output(side, picked(rows, at, stream), picked(partners, at, stream), windows)
            elif self._spec.how == "semi":
                yield from self._output(self._sides[0], self._newly_matched(rows if is_left else partners), None)
            else:
                for each, at in pair:
                    if each.is_outer:
                        put(each.status, at, _HAS_MATCHED, stream, larger=True)
                yield from self._output(side, rows, partners) if makes_pairs(self._spec.how) else ()

    def _newly_matched(self, rows: Words) -> Words:
        """Mark left rows as matched, and return those that were not."""
        stream, status, before = self._stream, self._sides[0].status, allocated(rows.count, self._stream)
        stream.launch(mark_matched, rows.count, rows.count, rows.buffer, status.buffer, status.stride, before.buffer)
        return picked(rows, where(before, stream, _UNMATCHED, _UNMATCHED), stream)

    def _most_pairs(self) -> int:
        return max(self._stream.batch_bytes // sum(side.store.mean_bytes for side in self._sides), 1)

    def _advance(self) -> Iterator[Batch]:
        stream, spec = self._stream, self._spec
        for side, other in self._sides, self._sides[::-1]:
            if spec.judges_windows and side.is_outer:
                yield from self._judge(side, other)
            elif (expired := self._expire(side)).count:
                if side.is_outer:
                    alone = where(picked(side.status, expired, stream), stream, _UNMATCHED, _UNMATCHED)
                    yield from self._output(side, picked(expired, alone, stream), None) if spec.how != "semi" else ()
                    put(side.status, expired, _EXPIRED, stream)
                if not spec.needs_time:
                    side.store.clear()
                    side.by_key.clear()
        live = sum(side.by_time.count if spec.needs_time else side.store.count for side in self._sides)
        held = max(sum(side.store.count for side in self._sides), self._keys.count)
        if held and 2 * live <= held:
            self._sweep()

    def _expire(self, side: _JoinSide) -> Words:
        """Return the rows that can no longer find a partner. Without a bound, a side's rows all expire at once."""
        spec, watermark_us = self._spec, self._watermark_us
        if spec.needs_time:
            return side.by_time.pop_before(self._live_from(side))
        has_seen_table = spec.right_is_table and side is self._sides[0] and watermark_us > BEFORE_ALL_US
        return numbered(0, side.store.count if has_seen_table or watermark_us == AFTER_ALL_US else 0, self._stream)

    def _live_from(self, side: _JoinSide) -> int:
        """Return the least time, or last window, of a row that can still find a partner."""
        if self._watermark_us == AFTER_ALL_US:
            return INT_MAX
        return self._watermark_us - (0 if self._spec.window else side.partners_us[1])

    def _judge(self, side: _JoinSide, other: _JoinSide) -> Iterator[Batch]:
        """Emit each row of an outer side alone, for each overlapping window that closes without a partner for it."""
        stream, store, window = self._stream, side.store, self._spec.window
        assert window is not None
        shape = window._every_us, windowing.first_open(window, self._watermark_us)
        while (closing := side.by_time.pop_before(self._watermark_us)).count:
            for piece in store.pieces(closing):
                probes = self._probes(side, store.take(piece, [*side.buffered.keys, LAST], borrow=True), piece)
                rows, count = probes.rows, probes.count
                starts, counts = other.by_key.search(probes, *side.partners_us)
                spans = len(other.by_key), starts.buffer, counts.buffer
                theirs = other.store.column(FIRST).buffer, other.store.column(LAST).buffer, other.store.width
                firsts, nexts = (picked(store.column(_NEXT), rows, stream) for _ in range(2))
                alone, due = allocated(count, stream), allocated(count, stream)
                ours = probes.times.buffer, nexts.buffer, alone.buffer, due.buffer
                stream.launch(judge_windows, count, count, *spans, *theirs, *shape, *ours)
                put(store.column(_NEXT), rows, nexts, stream)
                put(side.status, picked(rows, where(due, stream, INT_MAX), stream), _EXPIRED, stream)
                left = where(due, stream, INT_MIN, INT_MAX - 1)
                side.by_time.add(SortedRun.sorted(None, picked(due, left, stream), picked(rows, left, stream), stream))
                for at, windows in windowing.each_window(firsts, alone, window, self._most_pairs(), stream):
                    yield from self._output(side, picked(rows, at, stream), None, windows)

    def _sweep(self) -> None:
        self._keys.clear()
        if self._witnessed:
            self._witnessed.clear()
        for side in self._sides:
            if self._spec.needs_time:
                side.store.keep(side.by_time.rows())
                side.by_time.renumber()
            side.by_key.clear()
            self._index_from(side, 0)

    def _output(
        self, side: _JoinSide, rows: Words, partners: Words | None, windows: Batch | None = None
    ) -> Iterator[Batch]:
        """Yield rows beside their partners, or alone. Where windows overlap, `windows` has the bounds of each."""
        stream, other, alone = self._stream, self._sides[side is self._sides[0]], partners is None
        partners = partners or numbered(NO_ROW, rows.count, stream, step=0)
        bounds = windowing.BOUNDS.values() if self._spec.adds_bounds and windows is None else ()
        for first, count in micro_batches([(side.store, rows), (other.store, partners)], stream):
            ours = side.store.take(rows.slice(first, count), {*side.buffered.outputs.values(), *side.hidden, *bounds})
            names = {*other.buffered.outputs.values(), *(() if alone else other.hidden)}
            theirs = other.store.take(partners.slice(first, count), names, missing=alone)
            columns: dict[str, Column] = {}
            if self._spec.adds_bounds:
                columns = windowing.bounds_of(ours if windows is None else windows.slice(first, count), stream)
            columns |= side.buffered.renamed(ours) | other.buffered.renamed(theirs)
            for name in TIME, ARRIVAL, SERIAL:
                if given := [words_of(each, name, stream) for each in (ours, theirs) if name in each.columns]:
                    for second in given[1:]:
                        put(given[0], None, second, stream, larger=True)
                    columns[name] = given[0].column
            output = Batch(count, columns)
            if SERIAL in columns and where(words_of(output, SERIAL, stream), stream, 1).count:
                yield output.with_columns(late.with_columns_of(pa.schema(LATENESS), output, stream).columns)
            else:
                yield output.select(name for name in columns if name not in LATENESS)

    def _save(self, table: str, keys: Batch | None) -> Iterator[Batch]:
        stream, side = self._stream, self._sides[SIDES.index(table)]
        live = numbered(0, side.store.count, stream) if keys is None else side.by_key.rows_of(self._keys.find(keys))
        if side.is_outer:
            live = picked(live, where(picked(side.status, live, stream), stream, _UNMATCHED, _HAS_MATCHED), stream)
        elif self._searched:
            times = picked(side.store.column(self._searched), live, stream)
            live = picked(live, where(times, stream, self._live_from(side)), stream)
        for rows in side.store.pieces(live):
            batch = side.store.take(rows, borrow=True)
            yield batch.with_columns({_MATCHED: picked(side.status, rows, stream).column}) if side.is_outer else batch

    def _load(self, table: str, batches: Iterator[Batch], rows: int) -> None:
        stream, side = self._stream, self._sides[SIDES.index(table)]
        first = side.store.count
        side.store.reserve(rows)
        for batch in batches:
            at = side.store.append(batch)
            if _MATCHED in batch.columns:
                put(side.status.slice(at, batch.rows), None, words_of(batch, _MATCHED, stream), stream)
        self._schedule(side, numbered(first, side.store.count - first, stream))
        self._index_from(side, first)

    def _stand_ins(self, stored: StoredBolt) -> StandIns:
        """Format 1 has a copy of a row for each of its windows. Each copy becomes a row of that one window."""
        return {FIRST: LAST, _NEXT: LAST}
