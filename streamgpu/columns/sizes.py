"""Measures rows by their plain size, and cuts batches that are too large.

A value's plain size is what it takes once each row has its own copy. A dictionary, a run or a view lets a million rows
share one long value, so a batch that takes a megabyte can take gigabytes as soon as it is encoded or stored.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamgpu.columns.batch import Batch, Path
from streamgpu.columns.column import (
    WORD_BYTES,
    WORD_TYPE_IDS,
    ArrowColumn,
    Column,
    Kind,
    ListColumn,
    StructColumn,
    WideColumn,
    kind_of,
    word_kind,
)
from streamgpu.columns.convert import measure_strings
from streamgpu.columns.select import slice_column
from streamgpu.devices.base import DeviceStream

Sizes = NDArray[np.int64] | int
"""The plain size of each row, or the one size that all rows have."""

_CEILING_BATCHES = 8
_OFFSET_BYTES = 4
_VIEW_BYTES = 16
_types = pa.types
_OFFSETS = {pa.string().id: np.int32, pa.binary().id: np.int32, pa.large_string().id: np.int64}
_OFFSETS[pa.large_binary().id] = np.int64
_VIEWS = {pa.string_view().id, pa.binary_view().id}
_SHARING = _VIEWS | {
    type.id
    for type in (
        pa.dictionary(pa.int32(), pa.null()),
        pa.run_end_encoded(pa.int32(), pa.null()),
        pa.list_view(pa.null()),
        pa.large_list_view(pa.null()),
    )
}


def ceiling_bytes(stream: DeviceStream) -> int:
    """Return the largest plain size of a batch with more than one row. Ordinary batches are well below it."""
    return _CEILING_BATCHES * stream.batch_bytes


def bounded(
    batch: Batch, stream: DeviceStream, weights: Mapping[Path, int] | None = None, added_bytes: int = 0
) -> Iterator[Batch]:
    """Yield a batch in slices that are within `ceiling_bytes`, or whole if it is. Waits for the stream.

    To bound what a step will make of the batch, give how many times each column counts, and what it adds to each row.
    """
    most_bytes, rows = ceiling_bytes(stream), batch.rows
    is_words = weights is None and WORD_TYPE_IDS.issuperset([each.type.id for each in batch.columns.values()])
    if is_words and rows * (added_bytes + WORD_BYTES * len(batch.columns)) <= most_bytes:
        yield batch
        return
    if weights is None:
        counted = [(column, 1) for column in batch.columns.values()]
    else:
        counted = [(batch.column(path), weight) for path, weight in weights.items()]
    if rows <= 1 or rows * added_bytes + sum(n * _total(each, batch, stream) for each, n in counted) <= most_bytes:
        yield batch
        return
    sizes = sum((weight * _column_sizes(column, batch, stream) for column, weight in counted), added_bytes)
    for first, count in cuts(sizes, rows, most_bytes):
        yield batch.slice(first, count)


def bounded_arrow(batch: pa.RecordBatch, most_bytes: int) -> Iterator[pa.RecordBatch]:
    """Yield a record batch in slices of at most this plain size, or of one row. No value is copied."""
    window_rows = max(most_bytes, 1)  # A run can have more rows than there is room to measure at once.
    for start in range(0, batch.num_rows, window_rows):
        window = batch.slice(start, window_rows)
        if plain_bytes(window) <= most_bytes:
            yield window
            continue
        for first, count in cuts(sum(map(array_sizes, window.columns)), window.num_rows, most_bytes):
            yield window.slice(first, count)


def cuts(sizes: Sizes, rows: int, most_bytes: int) -> Iterator[tuple[int, int]]:
    """Yield the first row and the count of each longest run of rows that fits. A run has one row at least."""
    ends, first = np.cumsum(np.broadcast_to(sizes, rows)), 0
    while first < rows:
        stop = max(int(np.searchsorted(ends, (ends[first - 1] if first else 0) + most_bytes, "right")), first + 1)
        yield first, stop - first
        first = stop


def plain_bytes(batch: pa.RecordBatch) -> int:
    """Return a record batch's plain size, which is about its `nbytes` unless rows share values."""
    if row_bytes := word_row_bytes(schema := batch.schema):
        return row_bytes * len(batch)
    return sum(map(_array_total, batch.columns)) if any(map(shares_values, schema.types)) else int(batch.nbytes)


def word_row_bytes(schema: pa.Schema) -> int:
    """Return a row's size if every value is a word, or else 0. It spares asking Arrow for `nbytes`, which is slow."""
    ids = [type.id for type in schema.types]
    return WORD_BYTES * len(ids) if WORD_TYPE_IDS.issuperset(ids) else 0


def row_sizes(batch: Batch, stream: DeviceStream) -> Sizes:
    """Return the plain size of each of a batch's rows. Waits for the stream."""
    return sum(_column_sizes(column, batch, stream) for column in batch.columns.values())


def shares_values(type: pa.DataType) -> bool:
    """Return whether many rows of this type can share one value."""
    if isinstance(type, pa.BaseExtensionType):
        return shares_values(type.storage_type)
    if type.id in _SHARING or not type.num_fields:
        return type.id in _SHARING
    return any(shares_values(type.field(index).type) for index in range(type.num_fields))


def varies_in_size(type: pa.DataType) -> bool:
    """Return whether a value of this type can be of any size, as text and lists can."""
    return kind_of(type) is Kind.STRING or bool(type.num_fields)


def least_values(type: pa.DataType) -> int:
    """Return how many values a row of this type has room for even when it is null, as a fixed-size list has."""
    inner = sum(least_values(type.field(index).type) for index in range(type.num_fields))
    return max(inner * getattr(type, "list_size", 1), 1)


def array_sizes(array: pa.Array) -> Sizes:
    """Return the plain size of each of an array's values. A null may count as whatever lies under it."""
    type = array.type
    if not len(array) or _types.is_null(type):
        return 1
    if isinstance(type, pa.BaseExtensionType):
        return array_sizes(array.storage)
    if type.id in _OFFSETS:
        return np.diff(_offsets(array)).astype(np.int64) + _OFFSET_BYTES
    if type.id in _VIEWS:
        views = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), array.offset * _VIEW_BYTES)
        return _where_valid(array, views[::4].astype(np.int64)) + _OFFSET_BYTES
    if _types.is_dictionary(type):
        return _dictionary_sizes(array)
    if _types.is_run_end_encoded(type):
        first, runs = array.find_physical_offset(), array.find_physical_length()
        ends = np.minimum(_integers(array.run_ends.slice(first, runs)) - array.offset, len(array))
        sizes = array_sizes(array.values.slice(first, runs))
        return sizes if isinstance(sizes, int) else np.repeat(sizes, np.diff(ends, prepend=0))
    if _types.is_struct(type):
        return sum((array_sizes(array.field(index)) for index in range(type.num_fields)), 0) if type.num_fields else 1
    if _types.is_union(type):
        return int(array.nbytes // len(array)) + 1
    return _list_sizes(array) if type.num_fields else max(int(type.bit_width) // 8, 1)


def _dictionary_sizes(array: pa.DictionaryArray) -> Sizes:
    values, indices = array.dictionary, _integers(array.indices)
    if not len(values):
        return 1
    if values.type.id in _OFFSETS:  # Only the values in use are looked at, since a dictionary may dwarf its batch.
        offsets = _offsets(values)
        return _where_valid(array.indices, (offsets[1:][indices] - offsets[indices]).astype(np.int64)) + _OFFSET_BYTES
    sizes = array_sizes(values)
    return sizes if isinstance(sizes, int) else _where_valid(array.indices, sizes[indices])


def _list_sizes(array: pa.Array) -> Sizes:
    type, rows = array.type, len(array)
    if _types.is_fixed_size_list(type):
        width = int(type.list_size)
        sizes = array_sizes(array.values.slice(array.offset * width, rows * width))
        return sizes * width if isinstance(sizes, int) else np.asarray(sizes.reshape(rows, width).sum(axis=1))
    offsets = _integers(array.offsets)
    is_view = _types.is_list_view(type) or _types.is_large_list_view(type)
    starts, stops = (offsets, offsets + _integers(array.sizes)) if is_view else (offsets[:-1], offsets[1:])
    first = int(starts.min())
    sizes = array_sizes(array.values.slice(first, int(stops.max()) - first))
    if isinstance(sizes, int):
        return (stops - starts) * sizes + _OFFSET_BYTES
    ends: NDArray[np.int64] = np.concatenate([[0], np.cumsum(sizes)])
    return ends[stops - first] - ends[starts - first] + _OFFSET_BYTES


def _offsets(array: pa.Array) -> NDArray[Any]:
    dtype = np.dtype(_OFFSETS[array.type.id])
    return np.frombuffer(array.buffers()[1], dtype, len(array) + 1, array.offset * dtype.itemsize)


def _integers(array: pa.Array) -> NDArray[np.int64]:
    return np.asarray(pc.fill_null(array, 0) if array.null_count else array, np.int64)


def _where_valid(array: pa.Array, sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    return sizes * np.asarray(array.is_valid()) if array.null_count else sizes


def _array_total(array: pa.Array) -> int:
    return _sum(array_sizes(array), len(array)) if shares_values(array.type) else int(array.nbytes)


def _total(column: Column, batch: Batch, stream: DeviceStream) -> int:
    if isinstance(column, ArrowColumn):
        return _array_total(column.array)
    return _sum(_column_sizes(column, batch, stream), batch.rows)


def _sum(sizes: Sizes, rows: int) -> int:
    return sizes * rows if isinstance(sizes, int) else int(sizes.sum())


def _device_list_sizes(column: ListColumn, batch: Batch, stream: DeviceStream) -> Sizes:
    ranges = stream.download_array(column.ranges)[: 2 * batch.rows].reshape(-1, 2)
    for flags in column.valid, batch.keep:
        if flags is not None:
            ranges = ranges * stream.download_array(flags.slice(0, batch.rows), np.uint8)[:, None]
    starts = ranges[:, 0] * (ranges[:, 1] > 0)
    stops = starts + ranges[:, 1]
    # Rows may share elements, so those are measured where they lie, and only if a row has them.
    count = int(stops.max())
    used = np.cumsum(np.bincount(starts, minlength=count + 1) - np.bincount(stops, minlength=count + 1))[:count] > 0
    elements = Batch(count, {"": slice_column(column.elements, 0, count)}, stream.upload(used.view(np.uint8)))
    ends: NDArray[np.int64] = np.concatenate([[0], np.cumsum(np.broadcast_to(row_sizes(elements, stream), count))])
    return np.asarray(ends[stops] - ends[starts] + _OFFSET_BYTES)


def _column_sizes(column: Column, batch: Batch, stream: DeviceStream) -> Sizes:
    if isinstance(column, ArrowColumn):
        return array_sizes(column.array)
    if isinstance(column, StructColumn):
        return sum(_column_sizes(field, batch, stream) for field in column.fields.values())
    if isinstance(column, WideColumn):
        return 2 * WORD_BYTES
    if word_kind(column.type) is not Kind.STRING or not batch.rows:
        return WORD_BYTES
    if isinstance(column, ListColumn):
        return _device_list_sizes(column, batch, stream)
    measured = stream.allocate(batch.rows * WORD_BYTES)
    stream.launch(measure_strings, batch.rows, batch.rows, column.values, column.valid, measured)
    lengths: NDArray[np.int64] = stream.download_array(measured)
    if batch.keep is not None:
        lengths = lengths * stream.download_array(batch.keep.slice(0, batch.rows), np.uint8)
    return lengths + _OFFSET_BYTES
