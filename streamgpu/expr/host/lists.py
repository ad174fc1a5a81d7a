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


def of_values(*columns: pa.Array) -> pa.Array:
    """Return a list of each row's values."""
    rows, count = len(columns[0]), len(columns)
    elements = pa.concat_arrays(columns).take(np.arange(rows * count).reshape(count, rows).T.ravel())
    return pa.LargeListArray.from_arrays(np.arange(rows + 1) * count, elements)


def of_entries(*columns: pa.Array) -> pa.Array:
    """Return a map of each row's values, which are keys and items by turns. A null key makes the map null."""
    keys, items = of_values(*columns[::2]), of_values(*columns[1::2])
    whole = np.asarray(keys.values.is_valid()).reshape(len(keys), len(columns) // 2).all(axis=1)
    maps = pa.MapArray.from_arrays(
        np.arange(whole.sum() + 1, dtype=np.int32) * (len(columns) // 2),
        *(part.filter(whole).flatten() for part in (keys, items)),
    )
    return maps.take(pa.array(np.cumsum(whole) - 1, mask=~whole))


def as_map(lists: pa.Array) -> pa.Array:
    """From lists of structs, each of a key that is not null and an item."""
    entries, rows = _opened(lists)
    offsets = np.searchsorted(rows, np.arange(len(lists) + 1)).astype(np.int32)
    return pa.MapArray.from_arrays(offsets, *entries.flatten(), mask=lists.is_null())


def concatenate(*columns: pa.Array) -> pa.Array:
    """It is null where any of the lists is."""
    opened = [_opened(lists) for lists in columns]
    rows = np.concatenate([rows for _, rows in opened])
    elements = pa.concat_arrays([elements for elements, _ in opened])
    joined = _closed(columns[0], elements, rows, np.argsort(rows, kind="stable"))
    whole = np.all([np.asarray(lists.is_valid()) for lists in columns], axis=0)
    return joined.take(pa.array(np.arange(len(joined)), mask=~whole))


def position(lists: pa.Array, items: pa.Array) -> pa.Array:
    """Return where each list first has its item, from 1, or 0."""
    elements, rows = _opened(lists)
    places = np.flatnonzero(np.asarray(pc.equal(elements, items.take(rows)).fill_null(False)))
    having, first = np.unique(rows[places], return_index=True)
    positions = np.zeros(len(lists), np.int64)
    positions[having] = places[first] - np.searchsorted(rows, having) + 1
    return pa.array(positions, mask=np.asarray(pc.or_(lists.is_null(), items.is_null())))
