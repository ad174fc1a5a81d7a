"""The functions of lists that reorder or join their elements."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamgpu.columns.column import ArrowColumn
from streamgpu.columns.convert import pack, to_arrow
from streamgpu.columns.types import decoded
from streamgpu.devices.cpu import HOST

Places = NDArray[np.int64]


def _opened(lists: pa.Array) -> tuple[pa.Array, Places]:
    """Return the elements, and the row of each."""
    lengths = np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)
    return lists.flatten(), np.repeat(np.arange(len(lists)), lengths)


def _closed(lists: pa.Array, elements: pa.Array, rows: Places, places: Places) -> pa.Array:
    """Return lists of the elements at these places, which are in the order of their rows."""
    offsets = np.searchsorted(rows[places], np.arange(len(lists) + 1))
    return pa.LargeListArray.from_arrays(offsets, elements.take(places), mask=lists.is_null())


def sort(lists: pa.Array, descending: bool, nulls_last: bool) -> pa.Array:
    elements, rows = _opened(lists)
    values, order = elements.cast(decoded(elements.type)), "descending" if descending else "ascending"
    if pa.types.is_decimal(values.type) and values.type.bit_width < 128:
        values = values.cast(pa.decimal128(values.type.precision, values.type.scale))
    keys = {"row": (rows, "ascending"), "null": (values.is_null(), "ascending" if nulls_last else "descending")}
    if pa.types.is_floating(values.type):  # NaN is the largest, where Arrow would put it last either way.
        values = values.cast(pa.float64())
        keys["nan"] = pc.is_nan(values), order
    keys["value"] = values, order
    table = pa.table({name: column for name, (column, _) in keys.items()})
    places = pc.sort_indices(table, [(name, way) for name, (_, way) in keys.items()])
    return _closed(lists, elements, rows, np.asarray(places, np.int64))


def unique(lists: pa.Array) -> pa.Array:
    """Keeps the first of each value. Values are equal as keys are."""
    elements, rows = _opened(lists)
    pairs = pa.StructArray.from_arrays([pa.array(rows), elements], ["row", "value"])
    packed = pack(ArrowColumn(pairs), len(pairs), None, HOST)
    packed.type = pa.large_binary()
    ids = to_arrow(packed, len(pairs), HOST).dictionary_encode().indices
    return _closed(lists, elements, rows, np.sort(np.unique(np.asarray(ids), return_index=True)[1]))


def reverse(lists: pa.Array) -> pa.Array:
    elements, rows = _opened(lists)
    first, end = np.searchsorted(rows, rows), np.searchsorted(rows, rows, "right")
    return _closed(lists, elements, rows, first + end - 1 - np.arange(len(rows)))


def drop_nulls(lists: pa.Array) -> pa.Array:
    elements, rows = _opened(lists)
    return _closed(lists, elements, rows, np.flatnonzero(np.asarray(elements.is_valid())))


def join(lists: pa.Array, separator: str, ignore_nulls: bool) -> pa.Array:
    elements, rows = _opened(lists)
    texts = elements.cast(pa.large_string())
    places = np.flatnonzero(np.asarray(texts.is_valid())) if ignore_nulls else np.arange(len(rows))
    return pc.binary_join(_closed(lists, texts, rows, places), pa.scalar(separator, pa.large_string()))
