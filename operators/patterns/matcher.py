"""The keys and pending rows of one task that matches a pattern, and the launches of `kernels.match_rows`."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from streamgpu.columns.batch import ARRIVAL, OFFSET, SOURCE, TIME, Batch
from streamgpu.columns.column import WORD_BYTES
from streamgpu.core.errors import DataError
from streamgpu.core.time import format_time
from streamgpu.devices.base import Argument, Buffer, DeviceStream
from streamgpu.kernels.lang import INT_MAX, INT_MIN
from streamgpu.operators.buffering.base import SLACK_ROWS
from streamgpu.operators.patterns import kernels, syntax
from streamgpu.operators.patterns.conditions import CompiledPattern
from streamgpu.operators.patterns.references import RowPlace
from streamgpu.primitives.compact import kept_rows
from streamgpu.primitives.scan import prefix_sums
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.runs import SortedRun, SortedRuns
from streamgpu.state.rows.sorting import segments_of
from streamgpu.state.rows.spans import Spans
from streamgpu.state.rows.store import RowStore
from streamgpu.state.words import (
    Words,
    allocated,
    dense,
    joined,
    numbered,
    pick_words,
    picked,
    put,
    where,
    words_of,
    zeros,
)

PLACE, DEADLINE = "pending place", "key deadline"
"""Columns of pending rows as they are stored: a number that orders a key's rows, and when its attempt's time is up."""
_CLOCK_WORDS = {TIME: kernels.CLOCK, SOURCE: kernels.SOURCE, OFFSET: kernels.OFFSET}


@dataclass(frozen=True)
class Matches:
    """Some matches as the kernel gives them. They hold until their matcher is next called."""

    records: Buffer
    count: int
    variables: int
    arena: Buffer
    stream: DeviceStream

    def slice(self, first: int, count: int) -> "Matches":
        size = (kernels.MATCH_COUNTS + self.variables) * WORD_BYTES
        return Matches(self.records.slice(first * size, count * size), count, self.variables, self.arena, self.stream)

    def word(self, at: int) -> Words:
        records = self.records.slice(at * WORD_BYTES, self.records.size - at * WORD_BYTES)
        return dense(Words(records, self.count, kernels.MATCH_COUNTS + self.variables), self.stream)

    def rows_at(self, place: RowPlace) -> Words:
        """Return each match's row there, or `NO_ROW`."""
        rows, at = allocated(self.count, self.stream), (place.variable, int(place.from_first), place.offset)
        matches = self.count, self.records, self.variables, self.arena
        self.stream.launch(kernels.find_rows, self.count, *matches, *at, rows.buffer)
        return rows

    def lengths(self) -> Words:
        out = allocated(self.count, self.stream)
        self.stream.launch(kernels.measure_matches, self.count, self.count, self.records, self.variables, out.buffer)
        return out

    def classify(self, owners: Words, positions: Words) -> tuple[Words, Words]:
        """Return the row at each position of a match, and the variable that took it."""
        rows, takers = allocated(owners.count, self.stream), allocated(owners.count, self.stream)
        pairs, matches = (owners.count, owners.buffer, positions.buffer), (self.records, self.variables, self.arena)
        self.stream.launch(kernels.classify_rows, owners.count, *pairs, *matches, rows.buffer, takers.buffer)
        return rows, takers


class Matcher:
    """The partial matches of a task's keys. A key's state is its pending rows, and the time that it has got to."""

    def __init__(self, bolt: str, compiled: CompiledPattern, keys: pa.Schema, stream: DeviceStream) -> None:
        self.rows = RowStore(compiled.schema, stream)
        self.index = KeyIndex(keys, stream, state_words=compiled.key_words)
        self._bolt, self._compiled, self._stream = bolt, compiled, stream
        self._table, self._constants = stream.write(compiled.table), stream.write(compiled.constants or [0])
        self._timers = SortedRuns(stream)
        self._arena, self._used = allocated(0, stream), 0
        self._sweep_at_rows = SLACK_ROWS

    @property
    def held_bytes(self) -> int:
        return self.rows.held_bytes + self.index.held_bytes + self._timers.held_bytes + self._arena.buffer.size

    @property
    def is_cluttered(self) -> bool:
        """Whether enough rows have come since the last `sweep` to pay for another."""
        return self.rows.count > self._sweep_at_rows

    def add(self, keys: Batch, batch: Batch, left_out: Buffer | None = None) -> Iterator[Matches]:
        """Take the next rows, in order of arrival, and yield the matches that they decide.

        If any row is late, `left_out` gets a 1 for each that cannot be taken.
        """
        stream = self._stream
        ids, first = self.index.add(keys), self.rows.append(batch)
        by_key, arrivals = segments_of(ids, stream), words_of(batch, TIME if left_out is None else ARRIVAL, stream)
        nexts, stops = joined([by_key.starts], stream), by_key.starts.slice(1, by_key.count)
        self._reserve(batch.rows + 2 * by_key.count * (1 + self._compiled.way_words))
        rows = nexts.buffer, stops.buffer, by_key.order.buffer, first, arrivals.buffer, left_out
        yield from self._run(by_key.firsts(ids, stream), (*rows, INT_MIN, INT_MIN), batch.rows)

    def time_out(self, watermark_us: int) -> Iterator[Matches]:
        """End the attempts whose time is up."""
        if (ids := self._timers.pop_before(watermark_us + 1)).count:
            put(self._word(kernels.HAS_TIMER), ids, 0, self._stream)
            yield from self._pass_time(ids, watermark_us, INT_MIN)

    def finish(self, latest_us: int) -> Iterator[Matches]:
        """End every attempt, since no more rows will come."""
        yield from self._pass_time(self.index.known(None), kernels.NEVER, latest_us)
        self.sweep(INT_MAX)

    def sweep(self, least_clock_us: int) -> None:
        """Free the rows that are not pending, and the keys that have none and whose clock is earlier than this."""
        stream, ids = self._stream, self.index.known(None)
        starts, counts, lives = self._pending(ids, least_clock_us)
        self.rows.keep(Spans(starts, counts, stream).all_pairs()[1], refills=True)
        stream.launch(
            kernels.move_pending, ids.count, ids.count, *self._state(), prefix_sums(counts.buffer, ids.count, stream)
        )
        self._arena, self._used = numbered(0, self.rows.count, stream), self.rows.count
        if (live := Words(*kept_rows(lives, ids.count, stream))).count < ids.count:
            self.index.keep(live)
            self._timers.clear()
            put(self._word(kernels.HAS_TIMER), None, 0, stream)
            self._set_timers(self.index.known(None), dense(self._word(kernels.DEADLINE), stream))
        self._sweep_at_rows = SLACK_ROWS + 2 * self.rows.count + self.index.count

    def pending(self, keys: Batch | None) -> Iterator[tuple[Batch, Batch]]:
        """Yield the pending rows of these keys or of all, each with its key."""
        stream, ids = self._stream, self.index.known(keys)
        starts, counts, _ = self._pending(ids, INT_MIN)
        for owners, rows in Spans(starts, counts, stream).pairs(min(self.rows.piece_rows, self.index.keys.piece_rows)):
            own = picked(ids, owners, stream)
            extra = {PLACE: rows.column, DEADLINE: picked(self._word(kernels.DEADLINE), own, stream).column}
            yield self.index.keys.take(own, borrow=True), self.rows.take(rows, borrow=True).with_columns(extra)

    def clocks(self, keys: Batch | None, least_us: int) -> Iterator[tuple[Batch, Batch]]:
        """Yield the time and the order that each of these keys has got to, unless that is earlier than `least_us`."""
        stream, ids = self._stream, self.index.known(keys)
        recent = where(picked(self._word(kernels.CLOCK), ids, stream), stream, least_us)
        for piece in self.index.keys.pieces(picked(ids, recent, stream)):
            words = {name: picked(self._word(word), piece, stream).column for name, word in _CLOCK_WORDS.items()}
            yield self.index.keys.take(piece, borrow=True), Batch(piece.count, {**words})

    def set_clocks(self, keys: Batch, clocks: Batch) -> None:
        stream, ids = self._stream, self.index.add(keys)
        put(self._word(kernels.KNOWN), ids, 1, stream)
        put(self._word(kernels.DEADLINE), ids, kernels.NEVER, stream)
        for name, word in _CLOCK_WORDS.items():
            put(self._word(word), ids, words_of(clocks, name, stream), stream)

    def _word(self, word: int) -> Words:
        return self.index.keys.spare(word)

    def _state(self) -> tuple[Buffer, int]:
        return self._word(0).buffer, self.index.keys.width

    def _pending(self, ids: Words, least_clock_us: int) -> tuple[Words, Words, Buffer]:
        stream = self._stream
        starts, counts, lives = allocated(ids.count, stream), allocated(ids.count, stream), stream.allocate(ids.count)
        keys = ids.count, ids.buffer, *self._state(), self._arena.buffer, least_clock_us
        stream.launch(kernels.list_pending, ids.count, *keys, starts.buffer, counts.buffer, lives)
        return starts, counts, lives

    def _pass_time(self, ids: Words, horizon_us: int, latest_us: int) -> Iterator[Matches]:
        nothing = zeros(ids.count, self._stream).buffer
        self._reserve(2 * ids.count * self._compiled.way_words)
        return self._run(ids, (nothing, nothing, None, 0, None, None, horizon_us, latest_us), ids.count)

    def _run(self, ids: Words, arguments: tuple[Argument, ...], expected: int) -> Iterator[Matches]:
        """Launch until every key is done. `expected` is a first guess at the most matches that there are."""
        stream, variables = self._stream, len(self._compiled.pattern.variables)
        timers, unfinished = numbered(kernels.NEVER, ids.count, stream, step=0), ids.count
        match_words = kernels.MATCH_COUNTS + variables
        while unfinished:
            most = max(min(expected, stream.batch_bytes // (match_words * WORD_BYTES)), 1)
            control, records = (
                stream.write([self._used, self._arena.count, 0, most, 0, INT_MAX]),
                allocated(most * match_words, stream).buffer,
            )
            keys, pattern = (ids.count, ids.buffer, *self._state()), (self.rows.records, self._table, self._constants)
            out = self._arena.buffer, control, records, timers.buffer
            stream.launch(self._compiled.kernel, ids.count, *keys, *arguments, *pattern, *out)
            self._used, _, count, _, unfinished, error = stream.read(control)
            if error != INT_MAX:
                raise self._error(*divmod(error, 1 << kernels.ERROR_BITS))
            if count:
                yield Matches(records, min(count, most), variables, self._arena.buffer, stream)
            self._reserve(0)
            expected *= 4
        self._set_timers(ids, timers)

    def _reserve(self, words: int) -> None:
        if self._used + words > (old := self._arena).count:
            self._arena, kept = allocated(2 * self._used + words, self._stream), min(old.count, self._used)
            self._stream.launch(pick_words, kept, kept, None, old.buffer, 1, 1, self._arena.buffer)

    def _set_timers(self, ids: Words, deadlines: Words) -> None:
        stream = self._stream
        if self._compiled.pattern.lifetime_us and (due := where(deadlines, stream, INT_MIN, kernels.NEVER - 1)).count:
            ids = picked(ids, due, stream)
            put(self._word(kernels.HAS_TIMER), ids, 1, stream)
            self._timers.add(SortedRun.sorted(None, picked(deadlines, due, stream), ids, stream))

    def _error(self, row: int, code: int) -> DataError:
        pattern, stream = self._compiled.pattern, self._stream
        (time_us,) = stream.read(picked(self.rows.column(TIME), Words(stream.write([row]), 1), stream).buffer)
        at = f" at the row of {format_time(time_us)}" if time_us else ""
        narrow = "Give the pattern a shorter WITHIN, stricter conditions or a finer key."
        problems = {
            kernels.TOO_MANY_ROWS: f"has a partial match of over {syntax.MOST_ROWS:,} rows{at}. {narrow}",
            kernels.TOO_MANY_WAYS: f"can match the same rows in over {kernels.MOST_WAYS - 1:,} ways{at}. {narrow}",
            kernels.SKIPS_NOWHERE: f"cannot skip {pattern.skip}{at}, since that variable took no row of the match.",
            kernels.SKIPS_TO_START: f"cannot skip {pattern.skip}{at}, since that is the first row of the match.",
        }
        problem = problems.get(-code) or f"{self._compiled.fault(code + kernels.FAULT)}{at}."
        return DataError(f'bolt "{self._bolt}" {problem}')
