"""Joins two streams of which either may be updating, and keeps the result up to date.

A batch changes one side. Each of its net changes is paired with the other side's rows as they stand, and the pair's
weight is the change times the partner's copies. A row of an outer side is also shown alone while it has no partner, or
in a semi join while it has one.

Where keys alone decide a match, a row has a partner if the other side's list for its key is not empty. With a further
condition, or a bound in time, each row of an outer side counts its partners.

A batch's retractions are emitted before the insertions that replace them, and in the same batch if they fit.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import TIME, WEIGHT, Batch
from streamgpu.columns.sizes import ceiling_bytes
from streamgpu.core.time import AFTER_ALL_US
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.identity import readable
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import INT_MIN, Longs, thread_count, thread_index
from streamgpu.operators import late
from streamgpu.operators.buffering import windowing
from streamgpu.operators.buffering.base import SLACK_ROWS, BufferingOperator, Settings, Tables
from streamgpu.operators.buffering.columns import BufferedColumns, due_after, with_words
from streamgpu.operators.buffering.windowing import LAST
from streamgpu.operators.join.base import SIDES, TwoStreamSpec, makes_pairs, without_nulls
from streamgpu.operators.join.changing_rows import (
    AppliedChanges,
    ChangingRows,
    RowChanges,
    change_copies,
    count_matches,
)
from streamgpu.operators.join.condition import PairFilter, read_by
from streamgpu.operators.spec import InputSpec, OperatorContext, Use
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.lists import ChangingLists, add_to_lists, find_lists, remove_from_lists
from streamgpu.state.rows.store import micro_batches
from streamgpu.state.rows.weights import consolidate, weights_of
from streamgpu.state.words import (
    NO_ROW,
    Words,
    allocated,
    joined,
    numbered,
    picked,
    put,
    scaled,
    where,
    words_of,
)

_COPIES, _MATCHES = "row copies", "row matches"
_TIMED_BY = "sides with event time"


@kernel
def weigh_pairs(count: int, changes: Longs, partners: Longs, copies: Longs, width: int, weights: Longs) -> None:
    for at in range(thread_index(), count, thread_count()):
        weights[at] = changes[at] * copies[partners[at] * width]


@kernel
def time_gaps(count: int, times: Longs, their_times: Longs) -> None:
    for at in range(thread_index(), count, thread_count()):
        their_times[at] -= times[at]


@dataclass(frozen=True)
class ChangelogJoin(TwoStreamSpec):
    """The spec of a join whose output is updating. An input is `timed` if its rows have times that never change."""

    retracts: tuple[bool, bool] = True, True
    """Whether each input is updating."""
    time_from: tuple[int, ...] = 0, 1
    """The inputs whose times the output takes the latest of."""
    closes: bool = False
    """Whether it has a bound in time, and no input's rows change behind the watermark, so that rows can expire."""

    kind = "updating join"
    accepts_updates = True
    passes_late_rows = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "needs_time", self.closes)
        object.__setattr__(self, "untimed_inputs", frozenset(() if self.has_bound else {0, 1} - {*self.time_from}))

    @property
    def counts_matches(self) -> bool:
        """Whether rows with equal keys may fail to match."""
        return self.condition is not None or self.has_bound

    def gives_time(self, use: Use) -> bool:
        return use.time and all((self.left, self.right)[input].timed for input in self.time_from)

    def settings(self, use: Use) -> Settings:
        timed_by = [SIDES[input] for input in self.time_from] if self.gives_time(use) else []
        return {**super().settings(use), _TIMED_BY: timed_by}

    def refusal(self, setting: str, before: Sequence[str], now: Sequence[str]) -> str | None:
        """A retraction must repeat its row's time only if later steps went by that, and still do."""
        return None if setting == _TIMED_BY and not (before and now) else super().refusal(setting, before, now)

    def buffered(self, use: Use) -> Sequence[BufferedColumns]:
        sides = []
        for input, side in enumerate((self.left, self.right)):
            timed = self.has_bound or (self.gives_time(use) and input in self.time_from)
            sides.append(replace(side, timed=timed).buffered(use, also=read_by(self.condition, input)))
        return sides

    def input_specs(self, use: Use) -> Sequence[InputSpec]:
        return [replace(side.input_spec, time=side.timed) for side in self.buffered(use)]

    def kept_schema(self, side: BufferedColumns) -> pa.Schema:
        own = pa.schema(field for field in side.schema if side.timed or field.name != TIME)
        return with_words(own, windowing.ONE_WINDOW if self.window else ())

    def expiry(self, input: int) -> tuple[str, int]:
        """Return a column, and how far past it the watermark must be for a row to be final and to find no partner."""
        return (LAST, 0) if self.window else (TIME, max(self.partners_us(input)[1], 0))

    def tables(self, use: Use) -> Tables:
        tables = {}
        for input, side in enumerate(self.buffered(use)):
            counts = [_COPIES, *[_MATCHES] * (self.counts_matches and self.is_outer(input))]
            due = due_after(*self.expiry(input)) if self.closes else None
            tables[SIDES[input]] = side.table(with_words(self.kept_schema(side), counts), due, expires=True)
        return tables

    def difference_from(self, use: Use, stored: StoredBolt) -> str | None:
        """A retraction would not find a row that was kept without one of its columns."""
        if why := super().difference_from(use, stored):
            return why
        for input, (side, table) in enumerate(zip(self.buffered(use), self.tables(use).values(), strict=True)):
            part, read = stored.parts[SIDES[input]], side.input_spec.columns
            for name in table.schema.names if part.rows else ():
                if name not in part.schema.names and (self.retracts[input] or name not in read):
                    what = f'column "{readable(read[name].stable_name)}"' if name in read else f"their {name}"
                    return f"it kept its {SIDES[input]} rows without {what}, which is now read"
        return None

    def summary(self) -> str:
        return f"updating {super().summary()}"

    def own_kernels(self, use: Use) -> list[Kernel]:
        always = [change_copies, add_to_lists, remove_from_lists, find_lists, weigh_pairs]
        counting = [count_matches] * (self.counts_matches and self.how != "inner")
        return [*super().own_kernels(use), *always, *counting, *[time_gaps] * self.has_bound]

    def operator(self, use: Use, context: OperatorContext) -> BufferingOperator:
        return _ChangelogJoiner(self, use, context.stream)


class _JoinOutput:
    """Gathers a join's changes as row numbers, and makes batches of them that are bounded in bytes."""

    def __init__(self, spec: ChangelogJoin, use: Use, sides: Sequence[ChangingRows], stream: DeviceStream) -> None:
        self._spec, self._sides, self._stream = spec, sides, stream
        self._timed = spec.gives_time(use)
        self._pieces: list[tuple[Words, Words, Words]] = []
        self._count = 0
        self._may_cancel = False

    @property
    def most_rows(self) -> int:
        """Several micro-batches, so that the retractions and the insertions of one input batch tend to fit together."""
        return max(ceiling_bytes(self._stream) // 2 // sum(side.store.mean_bytes for side in self._sides), 1)

    def add(self, side: ChangingRows, rows: Words, partners: Words | None, weights: Words) -> Iterator[Batch]:
        """Add changes to pairs, or with no `partners` to rows that are shown alone."""
        if rows.count == 0:
            return
        if self._count + rows.count > self.most_rows:
            yield from self.flush()
        # A row alone looks just like the same row beside a partner whose columns are all null.
        self._may_cancel |= partners is None and makes_pairs(self._spec.how)
        partners = partners or numbered(NO_ROW, rows.count, self._stream, step=0)
        self._pieces.append((partners, rows, weights) if side.input else (rows, partners, weights))
        self._count += rows.count

    def flush(self) -> Iterator[Batch]:
        stream, pieces, count, may_cancel = self._stream, self._pieces, self._count, self._may_cancel
        if not pieces:
            return
        self._pieces, self._count, self._may_cancel = [], 0, False
        *rows, weights = pieces[0] if len(pieces) == 1 else (joined(each, stream) for each in zip(*pieces, strict=True))
        stored = [(side.store, each) for side, each in zip(self._sides, rows, strict=True)]
        fits = count * sum(store.widest_bytes for store, _ in stored) <= ceiling_bytes(stream)
        for cut in [(0, count)] if fits else micro_batches(stored, stream):
            batch = self._batch([each.slice(*cut) for each in rows], weights.slice(*cut))
            batch = consolidate(batch, stream) if may_cancel and len(pieces) > 1 else batch
            if batch.rows:
                yield batch

    def _batch(self, rows: Sequence[Words], weights: Words) -> Batch:
        spec, batch = self._spec, Batch(weights.count, {WEIGHT: weights.column})
        if spec.adds_bounds:
            bounds = {name: self._latest(name, rows, (0, 1)).column for name in windowing.BOUNDS.values()}
            batch = batch.with_columns(windowing.bounds_of(Batch(batch.rows, {**bounds}), self._stream))
        for side in self._sides:
            names, missing = set(side.buffered.outputs.values()), spec.is_outer(1 - side.input)
            batch = batch.with_columns(side.buffered.renamed(side.store.take(rows[side.input], names, missing=missing)))
        return batch.with_columns({TIME: self._latest(TIME, rows, spec.time_from).column}) if self._timed else batch

    def _latest(self, name: str, rows: Sequence[Words], inputs: Iterable[int]) -> Words:
        """Return the larger of two sides' values, or the value of the side that has a row."""
        stream, latest = self._stream, numbered(INT_MIN, rows[0].count, self._stream, step=0)
        for input in inputs:
            present = where(rows[input], stream, 0)
            values = picked(self._sides[input].store.column(name), picked(rows[input], present, stream), stream)
            put(latest, present, values, stream, larger=True)
        return latest


class _ChangelogJoiner(BufferingOperator):
    """The operator of a `ChangelogJoin`: a symmetric hash join of weighted rows."""

    independent_rows = True

    def __init__(self, spec: ChangelogJoin, use: Use, stream: DeviceStream) -> None:
        super().__init__(spec, use, stream)
        self._spec, buffered = spec, spec.buffered(use)
        key_words = len(SIDES) * ChangingLists.KEY_WORDS
        self._keys = KeyIndex(buffered[0].key_schema(), stream, state_words=key_words, nulls_match=False)
        self._sides: list[ChangingRows] = []
        for input, side in enumerate(buffered):
            counts = spec.counts_matches and spec.is_outer(input)
            self._sides.append(ChangingRows(use.bolt, input, side, spec.kept_schema(side), self._keys, counts, stream))
        self._filter = PairFilter(spec.condition, use.bolt, stream) if spec.condition else None
        self._output = _JoinOutput(spec, use, self._sides, stream)
        self._swept_rows = 0

    @property
    def state_bytes(self) -> int:
        return self._keys.held_bytes + sum(side.held_bytes for side in self._sides)

    def writes(self, input: int) -> Iterable[str]:
        return SIDES if self._sides[1 - input].counts_matches else [SIDES[input]]

    def output_watermark(self, input_us: int) -> int:
        return self._spec.held_watermark(input_us) if self._spec.closes else input_us

    def process(self, batch: Batch) -> Iterable[Batch]:
        return self.receive(batch, 0)

    def receive(self, batch: Batch, input: int) -> Iterator[Batch]:
        stream, spec, side = self._stream, self._spec, self._sides[input]
        if spec.closes:
            batch, left_out = late.admit(batch, spec.window or late.ON_TIME, stream, input)
            yield from left_out
        # Overlapping windows cut a batch into pieces, so no retraction may be left ahead of its own row.
        batch = consolidate(batch, stream) if windowing.overlaps(spec.window) else batch.compact(stream)
        if not spec.is_outer(input):
            batch = without_nulls(batch, side.buffered.keys, stream)
        for piece in windowing.once_per_window(batch, spec.window, stream):
            yield from self._emit(side, side.apply(side.number(piece, weights_of(piece, stream))))
        yield from self._output.flush()
        self._sweep_if_due()

    def _emit(self, side: ChangingRows, changes: AppliedChanges) -> Iterator[Batch]:
        stream, spec, other = self._stream, self._spec, self._sides[1 - side.input]
        yield from self._show_alone(side, changes.retracted)
        orphans = []
        for pairs, partners in self._pairs(side, changes.retracted, other.counts_matches):
            if other.counts_matches:
                orphans.append(other.count_matches(partners, pairs.weights))
            yield from self._show_pairs(side, pairs, partners)
        if other.counts_matches:  # An insertion may yet give an orphan a partner, so it is lent a match until then.
            orphaned = joined(orphans, stream)
            put(other.matches, orphaned, 1, stream)
        elif spec.is_outer(other.input):
            for keys, has_partner in (changes.filled, True), (changes.emptied, False):
                for _, rows in other.lists.spans(keys).pairs(self._output.most_rows):
                    yield from self._flip(other, rows, has_partner)
        if side.counts_matches:
            put(side.matches, changes.inserted.rows, 0, stream)
        for pairs, partners in self._pairs(side, changes.inserted, side.counts_matches or other.counts_matches):
            if side.counts_matches:
                side.count_matches(pairs.rows, picked(other.copies, partners, stream))
            if other.counts_matches:
                yield from self._flip(other, other.count_matches(partners, pairs.weights), True)
            yield from self._show_pairs(side, pairs, partners)
        if other.counts_matches:
            repaid = numbered(-1, orphaned.count, stream, step=0)
            yield from self._flip(other, other.count_matches(orphaned, repaid), False)
        yield from self._show_alone(side, changes.inserted)

    def _pairs(self, side: ChangingRows, changes: RowChanges, are_counted: bool) -> Iterator[tuple[RowChanges, Words]]:
        """Yield each change once for each row that it matches, beside that row, a bounded piece at a time."""
        if changes.rows.count == 0 or not (are_counted or makes_pairs(self._spec.how)):
            return
        stream, spec, other = self._stream, self._spec, self._sides[1 - side.input]
        for places, partners in other.lists.spans(changes.keys).pairs(self._output.most_rows):
            if spec.has_bound:
                near = self._near(side, picked(changes.rows, places, stream), partners)
                places, partners = picked(places, near, stream), picked(partners, near, stream)
            if self._filter:
                stored = [(side.store, picked(changes.rows, places, stream)), (other.store, partners)]
                passing = self._filter.passing_stored(stored[::-1] if side.input else stored)
                places, partners = picked(places, passing, stream), picked(partners, passing, stream)
            yield changes.at(places, stream), partners

    def _near(self, side: ChangingRows, rows: Words, partners: Words) -> Words:
        """Return the places of the pairs that are in the same window, or within the interval."""
        stream, name = self._stream, LAST if self._spec.window else TIME
        times = picked(side.store.column(name), rows, stream)
        gaps = picked(self._sides[1 - side.input].store.column(name), partners, stream)
        stream.launch(time_gaps, rows.count, rows.count, times.buffer, gaps.buffer)
        return where(gaps, stream, *self._spec.partners_us(side.input))

    def _show_pairs(self, side: ChangingRows, pairs: RowChanges, partners: Words) -> Iterator[Batch]:
        if makes_pairs(self._spec.how):
            stream, other, count = self._stream, self._sides[1 - side.input], partners.count
            weights = allocated(count, stream)
            given = pairs.weights.buffer, partners.buffer, other.copies.buffer, other.store.width
            stream.launch(weigh_pairs, count, count, *given, weights.buffer)
            yield from self._output.add(side, pairs.rows, partners, weights)

    def _show_alone(self, side: ChangingRows, changes: RowChanges) -> Iterator[Batch]:
        """Pass on the changes to rows that are shown alone."""
        if changes.rows.count and self._spec.is_outer(side.input):
            stream, other = self._stream, self._sides[1 - side.input]
            counted = side.counts_matches
            matches = picked(side.matches, changes.rows, stream) if counted else other.lists.lengths(changes.keys)
            places = where(matches, stream, 1) if self._spec.how == "semi" else where(matches, stream, INT_MIN, 0)
            for piece in places.pieces(self._output.most_rows):
                shown = changes.at(piece, stream)
                yield from self._output.add(side, shown.rows, None, shown.weights)

    def _flip(self, side: ChangingRows, rows: Words, has_partner: bool) -> Iterator[Batch]:
        """Show or hide rows that have found their first partner, or lost their last."""
        stream, sign = self._stream, 1 if has_partner == (self._spec.how == "semi") else -1
        for piece in rows.pieces(self._output.most_rows):
            weights = scaled(picked(side.copies, piece, stream), stream, times=sign)
            yield from self._output.add(side, piece, None, weights)

    def _advance(self) -> Iterable[Batch]:
        if self._watermark_us == AFTER_ALL_US:
            self._sweep()
        return ()

    def _sweep_if_due(self) -> None:
        """Half of the rows have been retracted, or are new since the last sweep, so sweeps cost little for each row."""
        live = sum(side.lists.count for side in self._sides)
        slack = min(SLACK_ROWS, *(side.store.piece_rows for side in self._sides))
        live = min(live, self._swept_rows) if self._spec.closes else live
        if sum(side.store.count for side in self._sides) > 2 * live + slack:
            self._sweep()

    def _sweep(self) -> None:
        self._keys.clear()
        for side in self._sides:
            side.keep(self._unexpired(side, where(side.copies, self._stream, 1)))
        self._swept_rows = sum(side.store.count for side in self._sides)

    def _unexpired(self, side: ChangingRows, rows: Words) -> Words:
        stream = self._stream
        if self._watermark_us == AFTER_ALL_US:
            return allocated(0, stream)
        if not self._spec.closes:
            return rows
        name, delay_us = self._spec.expiry(side.input)
        times = picked(side.store.column(name), rows, stream)
        return picked(rows, where(times, stream, self._watermark_us - delay_us), stream)

    def _save(self, table: str, keys: Batch | None) -> Iterator[Batch]:
        stream, side = self._stream, self._sides[SIDES.index(table)]
        for piece in side.present(None if keys is None else self._keys.known(keys)):
            if (rows := self._unexpired(side, piece)).count:
                counts = {_COPIES: side.copies} | ({_MATCHES: side.matches} if side.counts_matches else {})
                columns = {name: picked(words, rows, stream).column for name, words in counts.items()}
                yield side.store.take(rows, borrow=True).with_columns(columns)

    def _load(self, table: str, batches: Iterator[Batch], rows: int) -> None:
        """Rows that differ only in a column that an upgrade has dropped become copies of one row."""
        stream, side = self._stream, self._sides[SIDES.index(table)]
        for batch in batches:
            loaded = side.number(batch, words_of(batch, _COPIES, stream))
            side.apply(loaded)
            if side.counts_matches:
                put(side.matches, loaded.rows, words_of(batch, _MATCHES, stream), stream, larger=True)
