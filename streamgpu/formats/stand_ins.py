"""Gives the values that a format has no type for another type, which holds the same facts."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.column import WIDE_DIGITS
from streamgpu.columns.convert import union_fields
from streamgpu.columns.types import is_list_like

Rule = Callable[[pa.Array], pa.Array]
"""Changes an array's own type, or returns the array. The types inside the result then get the same rule."""

_INTERVAL = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_TEXTS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_UUID_HYPHENS = [8, 12, 16, 20]


class StandIns:
    """Converts batches of one schema by a rule. A column that the rule leaves alone is not touched."""

    def __init__(self, schema: pa.Schema, rule: Rule) -> None:
        self._rule = rule
        self.schema = pa.schema(each.with_type(_converted(pa.nulls(0, each.type), rule).type) for each in schema)
        self._changed = [place for place, each in enumerate(schema) if each.type != self.schema[place].type]

    def convert(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        for place in self._changed:
            batch = batch.set_column(place, self.schema[place], _converted(batch[place], self._rule))
        return batch


def for_parquet(array: pa.Array) -> pa.Array:
    type = array.type
    if pa.types.is_struct(type) and not type.num_fields:  # A group of Parquet must have a column.
        return pa.StructArray.from_arrays([pa.nulls(len(array))], ["_"], mask=array.is_null())
    if pa.types.is_dictionary(type) and type.value_type not in _TEXTS:  # Arrow reads no other kind back as one.
        return for_parquet(array.dictionary_decode())
    # Polars cannot open a file that names a list view, and Arrow cannot read back a null list of size 0.
    if isinstance(type, pa.ListViewType | pa.LargeListViewType) or getattr(type, "list_size", None) == 0:
        return _large_lists(array, array.flatten())
    if pa.types.is_decimal(type) and not 0 <= type.scale <= type.precision:
        scale = max(type.scale, 0)
        digits = max(type.precision - type.scale, 0) + scale
        return array.cast((pa.decimal128 if digits <= WIDE_DIGITS else pa.decimal256)(digits, scale))
    return _as_struct(array)


def for_json(array: pa.Array) -> pa.Array:
    if array.type == pa.uuid():
        return _uuid_texts(array.storage)
    if array.type == pa.bool8():
        return array.storage.cast(pa.bool_())
    if isinstance(array, pa.ExtensionArray):
        return for_json(array.storage)
    if isinstance(array, pa.ListViewArray | pa.LargeListViewArray):
        return _large_lists(array, array.flatten())
    return _as_struct(array)


def _converted(array: pa.Array, rule: Rule) -> pa.Array:
    array = rule(array)
    if isinstance(array, pa.StructArray):
        fields = [_converted(field, rule) for field in array.flatten()]
        is_same = [field.type for field in fields] == [field.type for field in array.type]
        return array if is_same else pa.StructArray.from_arrays(fields, array.type.names, mask=array.is_null())
    if isinstance(array, pa.DictionaryArray):
        values = _converted(array.dictionary, rule)
        return array if values.type == array.type.value_type else values.take(array.indices)
    if isinstance(array, pa.MapArray):
        if (entries := _converted(array.values, rule)).type == array.values.type:
            return array
        type = pa.map_(entries.type.field(0).type, entries.type.field(1).type)
        entries = pa.StructArray.from_arrays(entries.flatten(), fields=[type.key_field, type.item_field])
        return pa.Array.from_buffers(type, len(array), array.buffers()[:2], offset=array.offset, children=[entries])
    if is_list_like(array.type) and not isinstance(array, pa.ExtensionArray):
        elements = _converted(array.flatten(), rule)
        return array if elements.type == array.type.value_type else _large_lists(array, elements)
    return array


def _large_lists(lists: pa.Array, elements: pa.Array) -> pa.Array:
    ends = np.cumsum(np.asarray(pc.list_value_length(lists).fill_null(0)), dtype=np.int64)
    return pa.LargeListArray.from_arrays(np.append(0, ends), elements, mask=lists.is_null())


def _as_struct(array: pa.Array) -> pa.Array:
    """A union becomes a struct in which one member is set, and an interval a struct of its three counts."""
    if isinstance(array, pa.UnionArray):
        return pa.StructArray.from_arrays(union_fields(array)[1:], [field.name for field in array.type])
    if pa.types.is_interval(array.type):
        parts = np.frombuffer(array.buffers()[1] or b"", _INTERVAL, len(array), array.offset * _INTERVAL.itemsize)
        names = list(_INTERVAL.names or ())
        return pa.StructArray.from_arrays([parts[name].copy() for name in names], names, mask=array.is_null())
    return array


def _uuid_texts(storage: pa.Array) -> pa.Array:
    rows, size = len(storage), storage.type.byte_width
    data = np.frombuffer(storage.buffers()[1] or b"", np.uint8, rows * size, storage.offset * size).reshape(rows, size)
    digits = _HEX_DIGITS[np.stack([data >> 4, data & 15], axis=2).reshape(rows, 2 * size)]
    texts = np.ascontiguousarray(np.insert(digits, _UUID_HYPHENS, ord("-"), axis=1))
    fixed = pa.Array.from_buffers(pa.binary(texts.shape[1]), rows, [None, pa.py_buffer(texts.ravel())])
    return pc.if_else(storage.is_valid(), fixed.cast(pa.string()), None)
