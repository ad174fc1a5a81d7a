"""Packs a row into one string that sorts as the row should, so that "the first row" is only the least string.

Checkpoints hold these strings. Each rank is 8 bytes, big-endian, in the order of unsigned integers. Each value is a
byte that is 0 for null, then 8 little-endian bytes: its word, or a string's length followed by its bytes. A tail is
a string's bytes alone, at the very end, so that rows which tie on their ranks sort as that string does.
"""

from collections.abc import Sequence

import pyarrow as pa

from streamgpu.columns.column import WORD_BYTES, Kind, WordColumn, is_set, word_kind
from streamgpu.columns.convert import view_strings
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    INT_MIN,
    Bytes,
    Longs,
    address_of,
    bytes_at,
    copy_bytes,
    load8,
    store8,
    thread_count,
    thread_index,
)
from streamgpu.primitives.scan import prefix_sums, read_total
from streamgpu.state.arithmetic import float_rank
from streamgpu.state.hashing import float_key
from streamgpu.state.words import Words, joined, numbered, zeros

PACKED = pa.large_binary()
Rank = tuple[WordColumn, bool]
"""A column of numbers or times, and whether its largest sorts first."""

_RANK, _FLOAT_RANK, _WORD, _STRING, _TAIL = range(5)


@kernel
def pack_column(
    rows: int, form: int, flip: int, values: Longs, valid: Bytes, cursors: Longs, data: Bytes, whole: Bytes
) -> None:
    """Write at each row's cursor, unless `data` is None, and move it on. `whole`, unless None, is cleared by a null."""
    for row in range(thread_index(), rows, thread_count()):
        at, present, word = cursors[row], is_set(valid, row), 0
        if present:
            word = values[2 * row + 1] if form >= _STRING else values[row]
        elif address_of(whole) != 0:
            whole[row] = 0
        cursors[row] = at + (WORD_BYTES + (form >= _WORD)) * (form != _TAIL) + word * (form >= _STRING)
        if address_of(data) == 0:
            continue
        if form < _WORD:
            word = (float_rank(float_key(word)) if form == _FLOAT_RANK else word) ^ flip
            for byte in range(WORD_BYTES):
                data[at + byte] = word >> 56 - 8 * byte
        elif form == _TAIL:
            if word > 0:
                copy_bytes(data, at, bytes_at(values[2 * row]), 0, word)
        else:
            data[at] = present
            store8(data, at + 1, word)
            if form == _STRING and word > 0:
                copy_bytes(data, at + 1 + WORD_BYTES, bytes_at(values[2 * row]), 0, word)


@kernel
def unpack_column(
    rows: int, form: int, packed: Longs, packed_valid: Bytes, cursors: Longs, values: Longs, valid: Bytes
) -> None:
    for row in range(thread_index(), rows, thread_count()):
        start, present, word = 0, 0, 0
        if is_set(packed_valid, row):
            start = packed[2 * row] + cursors[row]
            if form == _RANK:
                for byte in range(WORD_BYTES):
                    word = word << 8 | bytes_at(start)[byte]
                present = 1
            elif form == _TAIL:
                present, word = 1, packed[2 * row + 1] - cursors[row]
            else:
                present, word, start = bytes_at(start)[0], load8(bytes_at(start), 1), start + 1 + WORD_BYTES
        valid[row] = present
        cursors[row] += (form != _RANK) + WORD_BYTES + word * (form >= _STRING)
        if form >= _STRING:
            values[2 * row], values[2 * row + 1] = start, word
        else:
            values[row] = word


def pack(
    ranks: Sequence[Rank],
    values: Sequence[WordColumn],
    rows: int,
    stream: DeviceStream,
    *,
    nulls: bool,
    tail: bool = False,
) -> WordColumn:
    """Unless `nulls` are to be kept, a row that has one gives null. With `tail`, a last string is that. Waits."""
    forms = [(*_rank_form(column.type, descending), column) for column, descending in ranks]
    forms += [(_value_form(column.type, tail), 0, column) for column in values]
    lengths, whole = zeros(rows, stream), None if nulls else stream.filled(rows, 1)
    for form, flip, column in forms:
        stream.launch(pack_column, rows, rows, form, flip, column.values, column.valid, lengths.buffer, None, whole)
    offsets = prefix_sums(lengths.buffer, rows, stream)
    data, cursors = stream.allocate(read_total(offsets, rows, stream)), joined([Words(offsets, rows)], stream)
    for form, flip, column in forms:
        stream.launch(pack_column, rows, rows, form, flip, column.values, column.valid, cursors.buffer, data, None)
    views = stream.allocate(2 * rows * WORD_BYTES)
    stream.launch(view_strings, rows, rows, offsets, data, views)
    return WordColumn(PACKED, views, whole, (data,))


def unpack(
    packed: WordColumn, ranks: int, types: Sequence[pa.DataType], rows: int, stream: DeviceStream, *, tail: bool = False
) -> list[WordColumn]:
    """Return the values, whose strings stay inside the packed ones."""
    cursors, columns = numbered(ranks * WORD_BYTES, rows, stream, step=0), []
    for type in types:
        string = word_kind(type) is Kind.STRING
        values, valid = stream.allocate(rows * WORD_BYTES * (1 + string)), stream.allocate(rows)
        stream.launch(
            unpack_column,
            rows,
            rows,
            _value_form(type, tail),
            packed.values,
            packed.valid,
            cursors.buffer,
            values,
            valid,
        )
        columns.append(WordColumn(type, values, valid, packed.owners if string else ()))
    return columns


def ranks_of(packed: WordColumn, ranks: int, rows: int, stream: DeviceStream) -> list[WordColumn]:
    """Return the first so many ranks, as unsigned integers."""
    cursors, valid = zeros(rows, stream), stream.allocate(rows)
    columns = [WordColumn(pa.uint64(), stream.allocate(rows * WORD_BYTES)) for _ in range(ranks)]
    for column in columns:
        stream.launch(
            unpack_column, rows, rows, _RANK, packed.values, packed.valid, cursors.buffer, column.values, valid
        )
    return columns


def _value_form(type: pa.DataType, tail: bool) -> int:
    return (_TAIL if tail else _STRING) if word_kind(type) is Kind.STRING else _WORD


def _rank_form(type: pa.DataType, descending: bool) -> tuple[int, int]:
    flip = 0 if pa.types.is_uint64(getattr(type, "value_type", type)) else INT_MIN
    return _FLOAT_RANK if word_kind(type) is Kind.FLOAT else _RANK, ~flip if descending else flip
