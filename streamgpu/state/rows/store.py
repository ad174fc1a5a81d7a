"""Rows of any schema, kept on a device and known by their numbers.

A record is words side by side, so that to fetch a row misses the cache once: a null mark for each of its words, the
numbers, the strings' cells (see `state.strings`), then spare words for the store's owner. A null's word is 0.
A nested value or a wide decimal is kept as a string, by `columns.packing`.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import WORD_BYTES, Kind, WordColumn, is_set, word_kind
from streamgpu.columns.convert import copy_strings, to_words
from streamgpu.columns.packing import unpack
from streamgpu.columns.sizes import cuts
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    ON_GPU,
    SCRATCH_BYTES,
    Longs,
    address_of,
    atomic_max,
    bytes_at,
    longs_at,
    scratch,
    thread_count,
    thread_index,
)
from streamgpu.state.hashing import float_key
from streamgpu.state.strings import StringArena, put_string, view_of
from streamgpu.state.words import Words, numbered, pick_words

# A table has these words for each column.
_WORD, _FORM, _VALUES, _VALID, _ENTRY = range(5)
_PLAIN, _FLOAT_KEY, _STRING = range(3)

_BLOCK_ROWS = SCRATCH_BYTES // WORD_BYTES
_MIN_ROWS = 64
_WIDEST_BATCHES = 4
"""However large some rows are, a piece is at most as large as this many micro-batches."""


@kernel
def pack_rows(rows: int, columns: int, table: Longs, width: int, records: Longs, widest: Longs) -> None:
    """`widest` gets the most bytes that a row's strings have. The cells borrow the batch's views.

    A GPU's thread takes a row. The CPU takes a block of rows, column by column, and so looks at the table seldom.
    """
    most, step, sizes = 0, 1 if ON_GPU else _BLOCK_ROWS, longs_at(address_of(scratch()))
    for first in range(thread_index() * step, rows, thread_count() * step):
        count, block = min(step, rows - first), longs_at(address_of(records) + WORD_BYTES * width * first)
        for word in range(count * width):
            block[word] = 0
        for at in range(count):
            sizes[at] = 0
        for entry in range(0, columns * _ENTRY, _ENTRY):
            word, form, values = table[entry + _WORD], table[entry + _FORM], longs_at(table[entry + _VALUES])
            valid = bytes_at(table[entry + _VALID])
            for at in range(count):
                row = first + at
                if not is_set(valid, row):
                    block[at * width + (word >> 6)] |= 1 << (word & 63)
                elif form == _STRING:
                    block[at * width + word] = view_of(values, row)
                    sizes[at] += values[2 * row + 1]
                else:
                    block[at * width + word] = float_key(values[row]) if form == _FLOAT_KEY else values[row]
        for at in range(count):
            most = max(most, sizes[at])
    if most != 0:
        atomic_max(widest, 0, most)


@kernel
def unpack_rows(count: int, rows: Longs, columns: int, table: Longs, width: int, records: Longs) -> None:
    """The CPU takes blocks as `pack_rows` does. The cache misses of one column's rows then overlap."""
    step = 1 if ON_GPU else _BLOCK_ROWS
    for first in range(thread_index() * step, count, thread_count() * step):
        stop = min(first + step, count)
        for entry in range(0, columns * _ENTRY, _ENTRY):
            word, values = table[entry + _WORD], longs_at(table[entry + _VALUES])
            is_string, valid = table[entry + _FORM] == _STRING, bytes_at(table[entry + _VALID])
            for at in range(first, stop):
                value = records[rows[at] * width + word] if rows[at] >= 0 else 0
                if is_string:
                    put_string(values, at, value)
                else:
                    values[at] = value
            for at in range(first, stop if address_of(valid) != 0 else first):
                valid[at] = rows[at] >= 0 and records[rows[at] * width + (word >> 6)] >> (word & 63) & 1 == 0


@dataclass(slots=True)
class RowContents:
    """All that reading needs of a store beside its schema, in a form that recorded code can take as an input."""

    records: Buffer
    count: int
    widest_bytes: int
    nullable: frozenset[str]


class RowStore:
    """An append-only store of rows on a device. Rows are numbered as they come, until `keep` renumbers them."""

    def __init__(self, schema: pa.Schema, stream: DeviceStream, *, spare: int = 0, as_keys: bool = False) -> None:
        """Each record gets `spare` words that start as 0. `as_keys` makes all NaNs one, and -0.0 into 0.0."""
        self.schema = schema
        self._stream = stream
        self._types: dict[str, pa.DataType] = dict(zip(schema.names, schema.types, strict=True))
        self._exact = not as_keys
        kinds = {name: word_kind(type) for name, type in self._types.items()}
        numbers = [name for name, kind in kinds.items() if kind in (Kind.INT, Kind.FLOAT)]
        strings = [name for name, kind in kinds.items() if kind is Kind.STRING]
        self.mark_words = (len(numbers) + len(strings)) // 63 + 1
        self._words = {name: word for word, name in enumerate(numbers + strings, self.mark_words)}
        forms = {Kind.STRING: _STRING, Kind.FLOAT: _FLOAT_KEY if as_keys else _PLAIN}
        self._forms = {name: forms.get(kind, _PLAIN) for name, kind in kinds.items()}
        self.cells = range(self.mark_words + len(numbers), self.mark_words + len(self._words))
        self.width = self.cells.stop + spare
        self.clear()

    def clear(self) -> None:
        self.count = self._widest_bytes = 0
        self.records = self._stream.allocate(0)
        self._arena = StringArena(self._stream)
        self._nullable: set[str] = set()

    @property
    def held_bytes(self) -> int:
        return self.records.size + self._arena.held_bytes

    @property
    def mean_bytes(self) -> int:
        return self.width * WORD_BYTES + self._arena.used_bytes // max(self.count, 1)

    @property
    def widest_bytes(self) -> int:
        """No row is larger than this."""
        return self.width * WORD_BYTES + self._widest_bytes

    @property
    def piece_rows(self) -> int:
        """How many rows make a micro-batch, even if all are the largest. `pieces` gives more where rows are small."""
        budget = self._stream.batch_bytes
        return max(min(budget // self.mean_bytes, _WIDEST_BATCHES * budget // self.widest_bytes), 1)

    def contents(self) -> RowContents:
        """They hold until the store next changes. It keeps their strings alive."""
        return RowContents(self.records, self.count, self._widest_bytes, frozenset(self._nullable))

    def view(self, contents: RowContents, stream: DeviceStream) -> "RowStore":
        """Return a store of the same schema that has these contents, and is only to be read, on `stream`."""
        view = copy.copy(self)
        view.records, view.count, view._widest_bytes = contents.records, contents.count, contents.widest_bytes
        view._nullable, view._stream = set(contents.nullable), stream
        return view

    def word_of(self, name: str) -> int:
        """Where a column lies in a record. Its null mark is bit `word % 64` of word `word // 64`."""
        return self._words[name]

    def column(self, name: str) -> Words:
        """Return an integer column's words in place, which hold until the store next grows or is renumbered."""
        return self._strided(self._words[name])

    def spare(self, index: int) -> Words:
        return self._strided(self.cells.stop + index)

    def reserve(self, rows: int) -> None:
        """Make room for so many more rows at once."""
        self._room(rows)

    def append(self, batch: Batch) -> int:
        """Copy in a batch with no `keep`, and return its first row's number. Waits for the stream if it has strings."""
        first = self.count
        if batch.rows:
            words = self.words_of(batch)
            self._adopt(self.pack(words, self._room(batch.rows)), batch.rows)
        return first

    def words_of(self, batch: Batch) -> Batch:
        """Return the store's columns of a batch with no `keep`, as `pack` takes them."""
        assert batch.keep is None
        return Batch(batch.rows, {name: batch.words((name,), self._stream, exact=self._exact) for name in self._words})

    def pack(self, batch: Batch, records: Buffer) -> Buffer:
        """Write the records of a batch from `words_of` somewhere else. They are good while that batch lives."""
        stream, table = self._stream, []
        for name, word in self._words.items():
            column = to_words(batch.columns[name], stream)
            table += [word, self._forms[name], column.values.address, _address(column.valid)]
            if column.valid is not None:
                self._nullable.add(name)
        widest = stream.write([self._widest_bytes]) if self.cells else None
        stream.launch(
            pack_rows, batch.rows, batch.rows, len(self._words), stream.write(table), self.width, records, widest
        )
        if widest is not None:
            (self._widest_bytes,) = stream.read(widest)
        return records

    def append_packed(self, records: Buffer, rows: Words) -> None:
        """Copy in some of the records that `pack` wrote."""
        room, width = self._room(rows.count), self.width
        self._stream.launch(pick_words, rows.count, rows.count, rows.buffer, records, width, width, room)
        self._adopt(room, rows.count)

    def take(
        self, rows: Words, names: Iterable[str] | None = None, *, missing: bool = False, borrow: bool = False
    ) -> Batch:
        """Return a copy of these rows. If some may be `missing`, `NO_ROW` gives a row of nulls.

        With `borrow` its strings are not copied, and are good only until the store is next renumbered or cleared.
        """
        stream, count = self._stream, rows.count
        on_device = self._read(rows, self._types if names is None else names, missing)
        for name, column in on_device.items():
            if self._forms[name] == _STRING and count and not borrow:
                copy_strings(column, count, stream)
        return Batch(count, {name: unpack(column, count, None, stream) for name, column in on_device.items()})

    def _read(self, rows: Words, names: Iterable[str], missing: bool) -> dict[str, WordColumn]:
        stream, count, table = self._stream, rows.count, []
        on_device: dict[str, WordColumn] = {}
        for name in dict.fromkeys(names):
            values = stream.allocate(count * WORD_BYTES * (2 if self._forms[name] == _STRING else 1))
            valid = stream.allocate(count) if missing or name in self._nullable else None
            on_device[name] = WordColumn(self._types[name], values, valid)
            table += [self._words[name], self._forms[name], values.address, _address(valid)]
        if table:
            entries = len(on_device), stream.write(table)
            stream.launch(unpack_rows, count, count, rows.buffer, *entries, self.width, self.records)
        return on_device

    def pieces(self, rows: Words | None = None) -> Iterator[Words]:
        """Cut row numbers, by default all, into micro-batches."""
        rows = numbered(0, self.count, self._stream) if rows is None else rows
        return (rows.slice(*cut) for cut in micro_batches([(self, rows)], self._stream))

    def sizes(self, rows: Words) -> NDArray[np.int64]:
        """Return the bytes of each of these rows, on the host. Some may be `NO_ROW`. Waits for the stream."""
        stream, sizes = self._stream, np.full(rows.count, self.width * WORD_BYTES, np.int64)
        for texts in self._read(rows, (name for name, form in self._forms.items() if form == _STRING), False).values():
            sizes += stream.download_array(texts.values)[1 : 2 * rows.count : 2]
        return sizes

    def keep(self, rows: Words, *, refills: bool = False) -> None:
        """Move these rows to new memory, where they are numbered in this order, and free the rest.

        An owner that `refills` the store calls again once it has a little more than doubled. There is then room for
        that, or the store would be copied to twice the memory just before each call.
        """
        if rows.count == 0:
            self.clear()
            return
        old, old_arena = self.records, self._arena
        room_bytes = refills * (5 * rows.count // 2) * self.width * WORD_BYTES
        self.count, self.records, self._arena = 0, self._stream.allocate(room_bytes), StringArena(self._stream)
        self.append_packed(old, rows)
        del old_arena  # Only now have its strings been copied.

    def _strided(self, word: int) -> Words:
        start = min(word * WORD_BYTES, self.records.size)
        return Words(self.records.slice(start, self.records.size - start), self.count, self.width)

    def _room(self, rows: int) -> Buffer:
        stream, width, row_bytes = self._stream, self.width, self.width * WORD_BYTES
        if (self.count + rows) * row_bytes > self.records.size:
            old, self.records = self.records, stream.allocate(max(2 * (self.count + rows), _MIN_ROWS) * row_bytes)
            stream.launch(pick_words, self.count, self.count, None, old, width, width, self.records)
        return self.records.slice(self.count * row_bytes, rows * row_bytes)

    def _adopt(self, records: Buffer, rows: int) -> None:
        if self.cells and rows:
            self._arena.adopt_all(records, rows, self.width, self.cells)
        self.count += rows


def micro_batches(parts: Sequence[tuple[RowStore, Words]], stream: DeviceStream) -> Iterator[tuple[int, int]]:
    """Cut rows that are to be taken side by side, as many from each store. Yield each piece's first place and count.

    Pieces go by the rows' mean size, unless the largest rows could make one far too big. Then its rows are measured.
    """
    budget, total = stream.batch_bytes, parts[0][1].count
    most = max(budget // sum(store.mean_bytes for store, _ in parts), 1)
    widest = sum(store.widest_bytes for store, _ in parts)
    for first in range(0, total, most):
        count = min(most, total - first)
        if count * widest <= _WIDEST_BATCHES * budget:
            yield first, count
        else:
            sizes = np.sum([store.sizes(rows.slice(first, count)) for store, rows in parts], axis=0)
            yield from ((first + start, rows) for start, rows in cuts(sizes, count, 2 * budget))


def _address(buffer: Buffer | None) -> int:
    return 0 if buffer is None else buffer.address
