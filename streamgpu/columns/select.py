"""Picks rows out of columns, in order."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from streamgpu.columns.column import (
    WORD_BYTES,
    ArrowColumn,
    Column,
    ListColumn,
    StructColumn,
    WideColumn,
    WordColumn,
    is_set,
    word_kind,
)
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, address_of, thread_count, thread_index

_VIEW_IDS = pa.string_view().id, pa.binary_view().id


@kernel
def gather(count: int, indices: Longs, words: int, values: Longs, valid: Bytes, out: Longs, out_valid: Bytes) -> None:
    """`words` is 1 or 2 for each row, or 0 to move `valid` alone."""
    if words == 1:
        for at in range(thread_index(), count, thread_count()):
            out[at] = values[indices[at]]
    elif words == 2:
        for at in range(thread_index(), count, thread_count()):
            out[2 * at] = values[2 * indices[at]]
            out[2 * at + 1] = values[2 * indices[at] + 1]
    if address_of(valid) != 0:
        for at in range(thread_index(), count, thread_count()):
            out_valid[at] = valid[indices[at]]


@kernel
def gather_or_null(
    count: int, indices: Longs, wanted: Bytes, words: int, values: Longs, valid: Bytes, out: Longs, out_valid: Bytes
) -> None:
    for at in range(thread_index(), count, thread_count()):
        there = is_set(wanted, at) and indices[at] >= 0 and is_set(valid, indices[at])
        out_valid[at] = there
        for word in range(words):
            out[words * at + word] = values[words * indices[at] + word] if there else 0


def take_columns(columns: Mapping[str, Column], indices: Buffer, count: int, stream: DeviceStream) -> dict[str, Column]:
    """Each column stays where it is: one on the host is taken there, and so needs the indices downloaded."""
    on_host: list[pa.Array] = []
    arrays = {
        name: each.array for name, each in columns.items() if type(each) is ArrowColumn and _is_takeable(each.type)
    }
    taken: dict[str, Column] = {}
    if len(arrays) > 1:  # A call of Arrow's costs as much as thousands of rows do.
        together = pa.RecordBatch.from_arrays(list(arrays.values()), names=[""] * len(arrays))
        together = together.take(_on_host(indices, count, on_host, stream))
        taken = {name: ArrowColumn(array) for name, array in zip(arrays, together.columns, strict=True)}
    return {name: taken.get(name) or _take(each, indices, count, on_host, stream) for name, each in columns.items()}


def _on_host(indices: Buffer, count: int, on_host: list[pa.Array], stream: DeviceStream) -> pa.Array:
    """`on_host` keeps the indices, once they have been downloaded."""
    if not on_host:
        host = stream.download(indices.slice(0, count * WORD_BYTES))
        on_host.append(pa.Array.from_buffers(pa.int64(), count, [None, host]))
    return on_host[0]


def _take(column: Column, indices: Buffer, count: int, on_host: list[pa.Array], stream: DeviceStream) -> Column:
    if isinstance(column, ArrowColumn):
        return ArrowColumn(take_array(column.array, _on_host(indices, count, on_host, stream)))
    valid = None if column.valid is None else stream.allocate(count)
    if isinstance(column, StructColumn):
        stream.launch(gather, 0 if valid is None else count, count, indices, 0, None, column.valid, None, valid)
        fields = {name: _take(field, indices, count, on_host, stream) for name, field in column.fields.items()}
        return StructColumn(column.type, fields, valid)
    source, words = _own_words(column)
    values = stream.allocate(count * words * WORD_BYTES)
    stream.launch(gather, count, count, indices, words, source, column.valid, values, valid)
    return _with_words(column, values, valid)


def take_or_null(column: Column, indices: Buffer, wanted: Buffer | None, count: int, stream: DeviceStream) -> Column:
    """Like `take_columns`, but a negative index gives null, and so does one whose byte in `wanted` is 0."""
    if isinstance(column, ArrowColumn):
        places = stream.download_array(indices)[:count]
        nulls = places < 0 if wanted is None else (places < 0) | (stream.download_array(wanted, np.uint8)[:count] == 0)
        return ArrowColumn(take_array(column.array, pa.array(places, mask=nulls)))
    valid = stream.allocate(count)
    if isinstance(column, StructColumn):
        stream.launch(gather_or_null, count, count, indices, wanted, 0, None, column.valid, None, valid)
        fields = {name: take_or_null(field, indices, valid, count, stream) for name, field in column.fields.items()}
        return StructColumn(column.type, fields, valid)
    source, words = _own_words(column)
    values = stream.allocate(count * words * WORD_BYTES)
    stream.launch(gather_or_null, count, count, indices, wanted, words, source, column.valid, values, valid)
    return _with_words(column, values, valid)


def slice_column(column: Column, first: int, rows: int) -> Column:
    """Return a view of some rows, which keeps the whole alive."""
    if isinstance(column, ArrowColumn):
        return ArrowColumn(column.array.slice(first, rows))
    valid = None if column.valid is None else column.valid.slice(first, rows)
    if isinstance(column, StructColumn):
        fields = {name: slice_column(each, first, rows) for name, each in column.fields.items()}
        return StructColumn(column.type, fields, valid)
    source, words = _own_words(column)
    return _with_words(column, source.slice(first * words * WORD_BYTES, rows * words * WORD_BYTES), valid)


def _own_words(column: WordColumn | ListColumn | WideColumn) -> tuple[Buffer, int]:
    """Return the column's words, and how many each row has."""
    if isinstance(column, WordColumn):
        return column.values, word_kind(column.type).words
    return column.ranges if isinstance(column, ListColumn) else column.values, 2


def _with_words(column: WordColumn | ListColumn | WideColumn, words: Buffer, valid: Buffer | None) -> Column:
    if isinstance(column, WordColumn):
        return WordColumn(column.type, words, valid, column.owners)
    if isinstance(column, ListColumn):
        return ListColumn(column.type, words, column.elements, valid)
    return WideColumn(column.type, words, valid)


def take_array(array: pa.Array, indices: pa.Array) -> pa.Array:
    if _is_takeable(array.type):
        return array.take(indices)
    return array.cast(pa.large_binary()).take(indices).cast(array.type)


def take_table(table: pa.Table, indices: pa.Array) -> pa.Table:
    """Like `Table.take`, for columns of views too."""
    taken = (
        column.take(indices) if _is_takeable(column.type) else take_array(column.combine_chunks(), indices)
        for column in table.columns
    )
    return pa.Table.from_arrays(list(taken), schema=table.schema)


def _is_takeable(type: pa.DataType) -> bool:
    """Arrow has no `take` for its view types."""
    return type.id not in _VIEW_IDS
