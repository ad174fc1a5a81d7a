"""Arrow columns as the CSV that COPY takes, and the column types that hold them."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streamgpu.columns.types import decoded
from streamgpu.core.location import mistake
from streamgpu.formats.json.encoder import JsonEncoder

_types = pa.types
_PLAIN = {
    pa.null(): "text",
    pa.bool_(): "boolean",
    **dict.fromkeys([pa.int8(), pa.uint8(), pa.int16()], "smallint"),
    **dict.fromkeys([pa.uint16(), pa.int32()], "integer"),
    **dict.fromkeys([pa.uint32(), pa.int64()], "bigint"),
    pa.uint64(): "numeric(20)",
    **dict.fromkeys([pa.float16(), pa.float32()], "real"),
    pa.float64(): "double precision",
    **dict.fromkeys([pa.string(), pa.large_string(), pa.string_view()], "text"),
    **dict.fromkeys([pa.binary(), pa.large_binary(), pa.binary_view()], "bytea"),
    **dict.fromkeys([pa.date32(), pa.date64()], "date"),
    pa.uuid(): "uuid",
}
_INTERVAL_UNITS = {"s": " seconds", "ms": " milliseconds", "us": " microseconds", "ns": " microseconds"}


def column_type(field: pa.Field) -> str:
    type = decoded(field.type)
    if type.num_fields:
        JsonEncoder(pa.schema([field]))
        return "jsonb"
    if _types.is_timestamp(type):
        return "timestamptz" if type.tz else "timestamp"
    if _types.is_decimal(type) and type.scale >= 0:
        return f"numeric({type.precision}, {type.scale})"
    if _types.is_time(type):
        return "time"
    if _types.is_duration(type):
        return "interval"
    if _types.is_fixed_size_binary(type):
        return "bytea"
    for plain, name in _PLAIN.items():
        if type == plain:
            return name
    raise mistake(f'Postgres has no type for column "{field.name}", of type {field.type}. Cast it, or leave it out.')


def encode(columns: list[pa.Array], arrays: Collection[int] = ()) -> pa.Buffer:
    """Text is always quoted, so no value can be taken for a null, a separator or the end of the data.

    `arrays` has the places of the columns that are arrays in Postgres. Other lists are written as JSON.
    """
    out = pa.BufferOutputStream()
    texts = [
        _array(each) if at in arrays and _is_list(each.type) else _writable(each) for at, each in enumerate(columns)
    ]
    batch = pa.record_batch(texts, names=list(map(str, range(len(columns)))))
    pyarrow.csv.write_csv(batch, out, pyarrow.csv.WriteOptions(include_header=False))
    return out.getvalue()


def _writable(array: pa.Array) -> pa.Array:
    if _types.is_dictionary(array.type):
        array = array.dictionary_decode()
    type = array.type
    if type.num_fields:
        return _json(array)
    if type == pa.uuid():
        return _hex(array.storage)
    if _types.is_timestamp(type):
        naive = array.view(pa.timestamp(type.unit))
        return pc.binary_join_element_wise(naive.cast(pa.string()), "+00", "") if type.tz else naive
    if _types.is_duration(type):
        ticks = array.view(pa.int64())
        ticks = pc.divide(ticks, 1000) if type.unit == "ns" else ticks
        return pc.binary_join_element_wise(ticks.cast(pa.string()), _INTERVAL_UNITS[type.unit], "")
    if column_type(pa.field("", type)) == "bytea":
        return pc.binary_join_element_wise("\\x", _hex(array), "")
    if _types.is_float16(type):
        return array.cast(pa.float32())
    return array.cast(pa.string()) if _types.is_string_view(type) else array


def _is_list(type: pa.DataType) -> bool:
    return bool(_types.is_list(type) or _types.is_large_list(type) or _types.is_fixed_size_list(type))


def _array(lists: pa.Array) -> pa.Array:
    """Return text such as `{"a",NULL}`. A list of lists has two dimensions."""
    elements, bounds = lists.flatten(), np.append(0, np.cumsum(np.asarray(pc.list_value_length(lists).fill_null(0))))
    if _is_list(elements.type):
        texts = _array(elements)
    else:
        escaped = pc.replace_substring(_writable(elements).cast(pa.string()), "\\", "\\\\")
        texts = pc.binary_join_element_wise('"', pc.replace_substring(escaped, '"', '\\"'), '"', "")
    joined = pc.binary_join(pa.LargeListArray.from_arrays(bounds, texts.fill_null("NULL"), mask=lists.is_null()), ",")
    return pc.binary_join_element_wise("{", joined, "}", "")


def _json(array: pa.Array) -> pa.Array:
    batch = pa.record_batch([array], names=[""])
    values = pc.binary_slice(JsonEncoder(batch.schema).encode(batch, newline=False), len('{"":'), -len("}"))
    return pc.if_else(array.is_valid(), values.cast(pa.large_string()), None)


def _hex(array: pa.Array) -> pa.Array:
    array = array.cast(pa.binary())
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int32, array.offset + len(array) + 1)[array.offset :]
    digits = pa.py_buffer(data[bounds[0] : bounds[-1]].hex())
    text = pa.Array.from_buffers(pa.string(), len(array), [None, pa.py_buffer(2 * (bounds - bounds[0])), digits])
    return pc.if_else(array.is_valid(), text, None)
