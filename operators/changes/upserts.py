"""Makes an updating stream of changes that have a key, in which each row replaces or removes its key's last row."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.batch import ORDER, TIME, WEIGHT, Batch
from streamgpu.columns.column import WORD_BYTES, ArrowColumn, is_set
from streamgpu.core.errors import DataError
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.resolve import Typed
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import (
    ON_GPU,
    Bytes,
    Longs,
    address_of,
    bytes_at,
    inline,
    longs_at,
    prefetch,
    thread_count,
    thread_index,
)
from streamgpu.operators import late
from streamgpu.operators.base import ToAllKeys
from streamgpu.operators.buffering.base import SLACK_ROWS, BufferingOperator, Settings, Tables
from streamgpu.operators.buffering.columns import BufferedColumns, listed, stable_names, with_words
from streamgpu.operators.changes.base import ACTION, INSERTS, RETRACTS, ChangeApplier, ChangelogSpec
from streamgpu.operators.spec import InputSpec, OperatorContext, Use
from streamgpu.primitives.compact import kept_rows
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.sorting import segments_of
from streamgpu.state.rows.store import RowStore
from streamgpu.state.strings import same_string
from streamgpu.state.words import (
    AHEAD,
    NO_ROW,
    Words,
    allocated,
    numbered,
    picked,
    put,
    scale_words,
    scaled,
    where,
    words_of,
)

_UNCHANGED, _MOVED = "row unchanged", "row moved"
_MOVES = -2
"""The action of a row that removes an old key, whose values the next row takes over."""
_log = logging.getLogger("streamgpu")


@inline
def _record(records: Longs, width: int, row: int) -> Longs:
    return longs_at(address_of(records) + WORD_BYTES * width * row)


@inline
def _inherit(record: Longs, old: Longs, unchanged: Bytes, length: int, columns: int, layout: Longs) -> None:
    """`layout` has each column's bit in `unchanged`, and its word in a record."""
    for column in range(columns):
        bit, word = layout[2 * column], layout[2 * column + 1]
        if bit >> 3 < length and unchanged[bit >> 3] >> (bit & 7) & 1 != 0:
            mark = 1 << (word & 63)
            record[word] = old[word]
            record[word >> 6] = record[word >> 6] & ~mark | old[word >> 6] & mark


@inline
def _looks_the_same(ours: Longs, theirs: Longs, count: int, shown: Longs, first_cell: int) -> bool:
    """Whether two records agree in the words that `shown` lists."""
    same, at = True, 0
    while same and at < count:
        word = shown[at]
        same = (ours[word >> 6] ^ theirs[word >> 6]) >> (word & 63) & 1 == 0 and (
            ours[word] == theirs[word] if word < first_cell else same_string(ours[word], theirs[word])
        )
        at += 1
    return same


@kernel
def apply_upserts(
    runs: int,
    starts: Longs,
    order: Longs,
    ids: Longs,
    first: int,
    records: Longs,
    width: int,
    ranked: int,
    ranking: Longs,
    heads: Longs,
    head_width: int,
) -> None:
    """Make each row its key's head, unless the words that `ranking` lists put the head later. A head counts from 1."""
    for run in range(thread_index(), runs, thread_count()):
        for at in range(starts[run], starts[run + 1]):
            row = order[at] if address_of(order) != 0 else at
            head, word = heads[ids[row] * head_width], 0
            ours, theirs = _record(records, width, first + row), _record(records, width, head - 1)
            while head != 0 and word < ranked and ours[ranking[word]] == theirs[ranking[word]]:
                word += 1
            if head == 0 or word == ranked or ours[ranking[word]] > theirs[ranking[word]]:
                heads[ids[row] * head_width] = first + row + 1


@kernel
def fill_unchanged(
    rows: int,
    ids: Longs,
    first: int,
    records: Longs,
    width: int,
    action: int,
    unchanged: Longs,
    has_unchanged: Bytes,
    columns: int,
    layout: Longs,
    heads: Longs,
    head_width: int,
    orphans: Longs,
) -> None:
    """`apply_upserts` in the order read, for rows that keep some values. A row needs the last, so this is serial."""
    if thread_index() == 0:
        moved = 0
        for row in range(rows):
            record, head = _record(records, width, first + row), heads[ids[row] * head_width]
            old = moved if row > 0 and _record(records, width, first + row - 1)[action] == _MOVES else head
            if record[action] == INSERTS and is_set(has_unchanged, row):
                if old != 0 and _record(records, width, old - 1)[action] == INSERTS:
                    flags = bytes_at(unchanged[2 * row])
                    _inherit(record, _record(records, width, old - 1), flags, unchanged[2 * row + 1], columns, layout)
                else:
                    record[action] = RETRACTS
                    orphans[0] += 1
            moved = head
            heads[ids[row] * head_width] = first + row + 1


@kernel
def list_replacements(
    rows: int,
    first: int,
    before: Longs,
    after: Longs,
    records: Longs,
    width: int,
    action: int,
    compared: int,
    shown: Longs,
    first_cell: int,
    out: Longs,
    weights: Longs,
) -> None:
    """For each row that is now its key's head: the row to retract, then the row to insert. Either may be `NO_ROW`."""
    for row in range(thread_index(), rows, thread_count()):
        if not ON_GPU and row + AHEAD < rows:
            later = address_of(_record(records, width, before[row + AHEAD] - 1))
            prefetch(later)
            prefetch(later + WORD_BYTES * (width - 1))
        old, new = _record(records, width, before[row] - 1), _record(records, width, first + row)
        is_head = after[row] == first + row + 1
        goes, comes = is_head and before[row] != 0 and old[action] == INSERTS, is_head and new[action] == INSERTS
        differs = not (goes and comes and _looks_the_same(old, new, compared, shown, first_cell))
        out[2 * row] = before[row] - 1 if goes and differs else NO_ROW
        out[2 * row + 1] = first + row if comes and differs else NO_ROW
        weights[2 * row], weights[2 * row + 1] = -1, 1


@dataclass(frozen=True)
class PartialRows:
    """The columns of a spout whose rows may leave values as they were. `Changelog.partial` describes them."""

    unchanged: Typed
    old_key: Sequence[Typed]
    is_moved: Typed
    places: Mapping[str, int]
    """Each column's bit in `unchanged`."""
    repeats: bool = False


@dataclass(frozen=True)
class Upserts(ChangelogSpec):
    """The spec of a changelog with a key."""

    by_time: bool
    by_offset: bool
    """What says which of a key's rows is the last: `TIME`, then `ORDER`, and otherwise the order in which they came."""
    partial_rows: PartialRows | None = None
    versions: bool = False
    """Whether it emits each change as a whole row with its `ACTION`, for an as-of join, and no updating stream."""

    kind = "upserts"

    def __post_init__(self) -> None:
        object.__setattr__(self, "passes_late_rows", self.versions)

    @property
    def ranking(self) -> list[str]:
        return [*[TIME] * self.by_time, *ORDER * self.by_offset]

    def buffered(self, use: Use) -> Sequence[BufferedColumns]:
        timed = self.source.timed and (self.by_time or use.time)
        return [replace(self.source, timed=timed).buffered(use, order=self.by_offset)]

    def input_specs(self, use: Use) -> Sequence[InputSpec]:
        [spec] = super().input_specs(use)
        if self.partial_rows:  # A row whose key has changed needs the values of its old key, so there is one task.
            old_key = {f"{_MOVED} {place}": typed for place, typed in enumerate(self.partial_rows.old_key)}
            more = {_UNCHANGED: self.partial_rows.unchanged, _MOVED: self.partial_rows.is_moved, **old_key}
            spec = replace(spec, columns={**spec.columns, **more}, keys=())
        return [replace(spec, order=spec.order or (self.versions and use.order), time=self.by_time)]

    def settings(self, use: Use) -> Settings:
        order = [*["event time"] * self.by_time, "offsets" if self.by_offset else "the order read"]
        return {"keys": stable_names(self.source.keys), "order of rows": order}

    def kept_schema(self, use: Use) -> pa.Schema:
        (buffered,) = self.buffered(use)
        return with_words(pa.schema(each for each in buffered.schema if buffered.timed or each.name != TIME), [ACTION])

    def tables(self, use: Use) -> Tables:
        return {"rows": replace(self.buffered(use)[0].table(self.kept_schema(use)), outlasts_stream=True)}

    def summary(self) -> str:
        does = "list the versions of" if self.versions else "apply changes to"
        return f"{does} the row of each {listed(self.source.keys)}"

    def own_kernels(self, use: Use) -> list[Kernel]:
        return [apply_upserts, *[fill_unchanged] * bool(self.partial_rows), list_replacements, scale_words]

    def ordered_by(self, use: Use) -> Sequence[str] | None:
        return None if self.versions else use.columns

    def operator(self, use: Use, context: OperatorContext) -> BufferingOperator:
        return _Upserter(self, use, context.stream)


class _Upserter(ChangeApplier):
    """The operator of `Upserts`. Rows are appended to a store, and each key points to its last: its head.

    Where rows may come out of order, a removal stays as its key's head, so that an earlier row cannot bring it back.
    """

    def __init__(self, spec: Upserts, use: Use, stream: DeviceStream) -> None:
        super().__init__(spec, use, stream)
        self._spec = spec
        self.splits_batches = spec.partial_rows is None
        self._store = RowStore(spec.kept_schema(use), stream)
        self._keys = KeyIndex(self._buffered.key_schema(), stream, state_words=1)
        self._hidden = [TIME] * (use.time and spec.source.timed)
        self._shown = list(dict.fromkeys([*self._buffered.outputs.values(), *self._hidden]))
        self._sweep_at_rows = SLACK_ROWS
        self._has_had_orphans = False

    @property
    def state_bytes(self) -> int:
        return self._store.held_bytes + self._keys.held_bytes

    def parts(self, batch: Batch) -> list[Batch]:
        parts = super().parts(batch)
        return [self._with_moves(part) for part in parts] if self._spec.partial_rows else parts

    def process(self, batch: Batch) -> Iterator[Batch]:
        stream, store = self._stream, self._store
        if isinstance(batch, ToAllKeys):
            yield from self._truncate(batch)
            return
        ids = self._keys.add(self._buffered.keys_of(batch))
        before, first = picked(self._heads, ids, stream), store.append(batch)
        self._apply(batch, ids, first)
        if self._spec.versions:
            yield from self._versions(batch, numbered(first, batch.rows, stream), numbered(0, batch.rows, stream))
        else:
            yield from self._changes(*self._replacements(first, before, picked(self._heads, ids, stream)))
        if store.count > self._sweep_at_rows:
            self._sweep()

    def current(self) -> Iterator[Batch]:
        rows = self._rows_of(self._ids(None, removed=False))
        return self._changes(rows, numbered(1, rows.count, self._stream, step=0))

    @property
    def _heads(self) -> Words:
        return self._keys.keys.spare(0)

    def _apply(self, batch: Batch, ids: Words, first: int) -> None:
        stream, store = self._stream, self._store
        records, heads = (first, store.records, store.width), (self._heads.buffer, self._heads.stride)
        if (partial := self._spec.partial_rows) and self._keeps_values(batch):
            unchanged, outputs = batch.words((_UNCHANGED,), stream), self._buffered.outputs
            layout = [each for name, kept in outputs.items() for each in (partial.places[name], store.word_of(kept))]
            given = store.word_of(ACTION), unchanged.values, unchanged.valid, len(outputs), stream.write(layout or [0])
            orphans = stream.filled(WORD_BYTES)
            stream.launch(fill_unchanged, 1, batch.rows, ids.buffer, *records, *given, *heads, orphans)
            if stream.read(orphans)[0] and not self._has_had_orphans:
                problem = f'bolt "{self._bolt}" got a change that keeps values of a row which it does not have.'
                if not partial.repeats:
                    raise DataError(problem)
                self._has_had_orphans = True
                _log.warning("%s The row was deleted later, or is older than the input. It stays absent.", problem)
            return
        # One CPU thread takes the rows as they came, which needs no sort.
        keys = segments_of(ids, stream) if stream.device.is_gpu else None
        runs = (keys.count, keys.starts.buffer, keys.order.buffer) if keys else (1, stream.write([0, ids.count]), None)
        ranking = [store.word_of(name) for name in self._spec.ranking]
        ranked = len(ranking), stream.write(ranking or [0])
        stream.launch(apply_upserts, runs[0], *runs, ids.buffer, *records, *ranked, *heads)

    def _keeps_values(self, batch: Batch) -> bool:
        valid = batch.words((_UNCHANGED,), self._stream).valid
        return valid is None or kept_rows(valid, batch.rows, self._stream)[1] > 0

    def _with_moves(self, batch: Batch) -> Batch:
        """Put a row that removes the old key ahead of each row whose key has changed."""
        stream, keys = self._stream, self._buffered.keys
        if isinstance(batch, ToAllKeys) or not where(words_of(batch, _MOVED, stream), stream, 1).count:
            return batch
        rows = batch.to_arrow(stream)
        places = np.repeat(np.arange(batch.rows), 1 + np.asarray(rows[_MOVED], np.int64))
        rows, is_old = rows.take(places), pa.array(np.append(places[:-1] == places[1:], False))
        old = {key: rows[f"{_MOVED} {place}"] for place, key in enumerate(keys)} | {ACTION: _MOVES}
        replaced = {name: ArrowColumn(pc.if_else(is_old, values, rows[name])) for name, values in old.items()}
        return Batch.from_arrow(rows).with_columns(replaced)

    def _replacements(self, first: int, before: Words, after: Words) -> tuple[Words, Words]:
        """Return the stored rows that a batch retracts and inserts, and their weights, given its keys' heads."""
        stream, store, count = self._stream, self._store, before.count
        shown = [store.word_of(name) for name in self._shown]
        compared = len(shown), stream.write(shown or [0]), store.cells.start
        rows, weights = allocated(2 * count, stream), allocated(2 * count, stream)
        given = first, before.buffer, after.buffer, store.records, store.width, store.word_of(ACTION), *compared
        stream.launch(list_replacements, count, count, *given, rows.buffer, weights.buffer)
        changed = where(rows, stream, 0)
        return picked(rows, changed, stream), picked(weights, changed, stream)

    def _changes(self, rows: Words, weights: Words) -> Iterator[Batch]:
        first = 0
        for piece in self._store.pieces(rows):
            batch = self._store.take(piece, self._shown)
            columns = self._buffered.renamed(batch) | {WEIGHT: weights.slice(first, piece.count).column}
            yield batch.select(self._hidden).with_columns(columns)
            first += piece.count

    def _truncate(self, truncation: Batch) -> Iterator[Batch]:
        stream, rows = self._stream, self._rows_of(self._ids(None, removed=False))
        if self._spec.versions:
            put(self._store.column(ACTION), rows, RETRACTS, stream)
            yield from self._versions(truncation, rows, numbered(0, rows.count, stream, step=0))
        else:
            yield from self._changes(rows, numbered(-1, rows.count, stream, step=0))
        self._store.clear()
        self._keys.clear()

    def _versions(self, batch: Batch, rows: Words, causes: Words) -> Iterator[Batch]:
        """Yield stored rows, each with the time and the order of the batch's row that is its cause."""
        hidden = batch.select(name for name in (TIME, *ORDER) if name in batch.columns)
        hidden, first = hidden.with_columns(late.lateness_of(batch)), 0
        for piece in self._store.pieces(rows):
            taken = self._store.take(piece, {*self._buffered.outputs.values(), ACTION})
            timed = hidden.take(causes.slice(first, piece.count).buffer, piece.count, self._stream)
            yield timed.with_columns(self._buffered.renamed(taken) | {ACTION: taken.columns[ACTION]})
            first += piece.count

    def _ids(self, keys: Batch | None, *, removed: bool) -> Words:
        """Return the ids of some keys, or of all, that have a row. If `removed`, so has a key whose head removes it."""
        stream, ids = self._stream, self._keys.known(keys)
        if removed:
            return ids
        actions = picked(self._store.column(ACTION), self._rows_of(ids), stream)
        return picked(ids, where(actions, stream, INSERTS), stream)

    def _rows_of(self, ids: Words) -> Words:
        return scaled(picked(self._heads, ids, self._stream), self._stream, plus=-1)

    def _sweep(self) -> None:
        ids = self._ids(None, removed=bool(self._spec.ranking))
        if 3 * ids.count < 2 * self._store.count:
            self._store.keep(self._rows_of(ids), refills=True)
            if ids.count < self._keys.count:
                self._keys.keep(ids)
            put(self._heads, None, numbered(1, ids.count, self._stream), self._stream)
        self._sweep_at_rows = max(2 * ids.count, self._store.count + ids.count // 2) + SLACK_ROWS

    def _save(self, table: str, keys: Batch | None) -> Iterator[Batch]:
        rows = self._rows_of(self._ids(keys, removed=bool(self._spec.ranking)))
        return (self._store.take(piece, borrow=True) for piece in self._store.pieces(rows))

    def _load(self, table: str, batches: Iterator[Batch], rows: int) -> None:
        self._store.reserve(rows)
        for batch in batches:
            ids, first = self._keys.add(self._buffered.keys_of(batch)), self._store.append(batch)
            put(self._heads, ids, numbered(first + 1, batch.rows, self._stream), self._stream)
