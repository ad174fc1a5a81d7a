"""Packs a nested value or a wide decimal into one string, so that state can keep, compare and hash it as any other.

The stable hash of such a key is that of these bytes, so they must never change.

    cell       a byte that is 0 for null and 1 otherwise, then 8 little-endian bytes: 0 for null, a number's word, or a
               string's length, which its bytes follow. A value that is packed itself counts as a string
    struct     a cell for each field
    list, map  a cell with its length, then a cell for each element
    decimal    its unscaled integer, big-endian, with the sign bit flipped, so that the bytes sort as the numbers do
"""

from collections.abc import Sequence

import pyarrow as pa

from streamgpu.columns.column import (
    WORD_BYTES,
    Kind,
    ListColumn,
    StructColumn,
    WideColumn,
    WordColumn,
    is_packed,
    is_set,
    is_wide,
    word_kind,
)
from streamgpu.columns.lists import ranges_of
from streamgpu.columns.types import element_type, fields_of
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    INT_MAX,
    INT_MIN,
    Bytes,
    Longs,
    address_of,
    bytes_at,
    copy_bytes,
    inline,
    load8,
    longs_at,
    store8,
    thread_count,
    thread_index,
)
from streamgpu.primitives.scan import prefix_sums, read_total

NAN_BITS = 0x7FF8000000000000
_INFINITY_BITS = 0x7FF0000000000000

_WORD, _FLOAT_KEY, _STRING = range(3)
_FORM, _VALUES, _VALID, _ENTRY = range(4)
"""A table has these words for each field, or for a list's elements."""
_CELL_BYTES = 1 + WORD_BYTES
_WIDE_BYTES = 2 * WORD_BYTES


@inline
def one_nan(bits: int) -> int:
    return NAN_BITS if bits & INT_MAX > _INFINITY_BITS else bits


@inline
def float_key(bits: int) -> int:
    """The bits that stand for a float's group."""
    return 0 if bits == INT_MIN else one_nan(bits)


@kernel
def pack_cells(
    rows: int,
    valid: Bytes,
    offsets: Longs,
    entries: int,
    table: Longs,
    places: Longs,
    data: Bytes,
    views: Longs,
) -> None:
    """With no `views`, write each row's size in `places`. Lists have `offsets`, and structs have none."""
    writes = address_of(views) != 0
    for row in range(thread_index(), rows, thread_count()):
        start = places[row] if writes else 0
        at, first, end = start, row, row + 1
        if not is_set(valid, row):
            end = first
        elif address_of(offsets) != 0:
            first, end, at = offsets[row], offsets[row + 1], at + _CELL_BYTES
            if writes:
                data[start] = 1
                store8(data, start + 1, end - first)
        for item in range(first, end):
            for entry in range(0, entries * _ENTRY, _ENTRY):
                form, values = table[entry + _FORM], longs_at(table[entry + _VALUES])
                present, word = is_set(bytes_at(table[entry + _VALID]), item), 0
                if present:
                    word = values[2 * item + 1] if form == _STRING else values[item]
                if writes:
                    data[at] = present
                    store8(data, at + 1, float_key(word) if form == _FLOAT_KEY else word)
                    if form == _STRING and word > 0:
                        copy_bytes(data, at + _CELL_BYTES, bytes_at(values[2 * item]), 0, word)
                at += _CELL_BYTES + (word if form == _STRING else 0)
        if writes:
            views[2 * row], views[2 * row + 1] = address_of(data) + start, at - start
        else:
            places[row] = at


@kernel
def unpack_cells(rows: int, valid: Bytes, views: Longs, offsets: Longs, entries: int, table: Longs) -> None:
    """Lists have `offsets`. With none, each row gives one item, which is null where the row is."""
    for row in range(thread_index(), rows, thread_count()):
        cell, first, end, there = views[2 * row], row, row + 1, is_set(valid, row)
        if address_of(offsets) != 0:
            cell, first, end = cell + _CELL_BYTES, offsets[row], offsets[row + 1]
        for item in range(first, end):
            for entry in range(0, entries * _ENTRY, _ENTRY):
                values = longs_at(table[entry + _VALUES])
                word = load8(bytes_at(cell), 1) if there else 0
                bytes_at(table[entry + _VALID])[item] = bytes_at(cell)[0] if there else 0
                cell += _CELL_BYTES
                if table[entry + _FORM] == _STRING:
                    values[2 * item], values[2 * item + 1] = cell, word
                    cell += word
                else:
                    values[item] = word


@inline
def _swapped(word: int) -> int:
    swapped = 0
    for byte in range(WORD_BYTES):
        swapped = swapped << 8 | word >> 8 * byte & 0xFF
    return swapped


@inline
def unpacked_decimal(address: int) -> tuple[int, int]:
    """Return the low word and the high word of a packed decimal."""
    return _swapped(load8(bytes_at(address), WORD_BYTES)), _swapped(load8(bytes_at(address), 0)) ^ INT_MIN


@kernel
def turn_decimals(rows: int, packs: int, valid: Bytes, words: Longs, data: Bytes, views: Longs) -> None:
    """From a `WideColumn`'s words to strings in `data` if it `packs`, or else from strings to words."""
    for row in range(thread_index(), rows, thread_count()):
        if packs:
            store8(data, _WIDE_BYTES * row, _swapped(words[2 * row + 1] ^ INT_MIN))
            store8(data, _WIDE_BYTES * row + WORD_BYTES, _swapped(words[2 * row]))
            views[2 * row], views[2 * row + 1] = address_of(data) + _WIDE_BYTES * row, _WIDE_BYTES
        elif is_set(valid, row):
            words[2 * row], words[2 * row + 1] = unpacked_decimal(views[2 * row])


@kernel
def both_flags(rows: int, first: Bytes, second: Bytes, out: Bytes) -> None:
    for row in range(thread_index(), rows, thread_count()):
        out[row] = first[row] & second[row]


def both(first: Buffer | None, second: Buffer | None, rows: int, stream: DeviceStream) -> Buffer | None:
    """Return the flags that are set in both, where None has all set."""
    if first is None or second is None:
        return second if first is None else first
    out = stream.allocate(rows)
    stream.launch(both_flags, rows, rows, first, second, out)
    return out


def pack_decimals(column: WideColumn, rows: int, stream: DeviceStream) -> WordColumn:
    data, views = stream.allocate(rows * _WIDE_BYTES), stream.allocate(2 * rows * WORD_BYTES)
    stream.launch(turn_decimals, rows, rows, 1, None, column.values, data, views)
    return WordColumn(column.type, views, column.valid, (data,))


def pack(
    type: pa.DataType,
    parts: Sequence[WordColumn],
    offsets: Buffer | None,
    valid: Buffer | None,
    rows: int,
    stream: DeviceStream,
    exact: bool,
) -> WordColumn:
    """Pack a struct's fields, or a list's elements by their `offsets`. Waits for the stream."""
    table, sizes = _table(parts, exact, stream), stream.allocate(rows * WORD_BYTES)
    given = rows, valid, offsets, len(parts), table
    stream.launch(pack_cells, rows, *given, sizes, None, None)
    places = prefix_sums(sizes, rows, stream)
    data, views = stream.allocate(read_total(places, rows, stream)), stream.allocate(2 * rows * WORD_BYTES)
    stream.launch(pack_cells, rows, *given, places, data, views)
    return WordColumn(type, views, valid, (data,))


def unpack(
    column: WordColumn, rows: int, keep: Buffer | None, stream: DeviceStream
) -> WordColumn | StructColumn | ListColumn | WideColumn:
    """Return a column in the form that steps pass on. Its strings stay inside the packed ones. Waits for the stream."""
    type = column.type
    if not is_packed(type):
        return column
    valid = both(column.valid, keep, rows, stream)
    if is_wide(type):
        words = stream.allocate(rows * _WIDE_BYTES)
        stream.launch(turn_decimals, rows, rows, 0, valid, words, None, column.values)
        return WideColumn(type, words, valid)

    def read(types: Sequence[pa.DataType], offsets: Buffer | None, count: int) -> list[WordColumn]:
        parts = [
            WordColumn(each, stream.allocate(count * kind.words * WORD_BYTES), stream.allocate(count), owners)
            for each in types
            for kind in [word_kind(each)]
            for owners in [column.owners if kind is Kind.STRING else ()]
        ]
        stream.launch(unpack_cells, rows, rows, valid, column.values, offsets, len(parts), _table(parts, True, stream))
        return parts

    if (fields := fields_of(type)) is not None:
        parts = (unpack(part, rows, None, stream) for part in read(list(fields.values()), None, rows))
        return StructColumn(type, dict(zip(fields, parts, strict=True)), valid)
    offsets = prefix_sums(read([pa.int64()], None, rows)[0].values, rows, stream)
    count = read_total(offsets, rows, stream)
    (elements,) = read([element_type(type)], offsets, count)
    return ListColumn(type, ranges_of(offsets, rows, stream), unpack(elements, count, None, stream), valid)


def _table(parts: Sequence[WordColumn], exact: bool, stream: DeviceStream) -> Buffer:
    forms = {Kind.STRING: _STRING, Kind.FLOAT: _WORD if exact else _FLOAT_KEY, Kind.INT: _WORD}
    entries = [
        (forms[word_kind(part.type)], part.values.address, 0 if part.valid is None else part.valid.address)
        for part in parts
    ]
    return stream.write([word for entry in entries for word in entry] or [0])
