"""Encodes record batches as Avro on the host, a column at a time: the columns' bytes are joined row by row."""

import functools
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.column import Kind, kind_of
from streamgpu.columns.types import cast_exactly, decoded
from streamgpu.core.errors import DataError
from streamgpu.devices.cpu import HOST
from streamgpu.formats.avro.resolution import encode_default, varint
from streamgpu.formats.avro.schema import LOGICAL, MAX_PRECISION, NAME, NO_DEFAULT, PRIMITIVES, Type, row_type
from streamgpu.formats.fit import fits, is_list
from streamgpu.formats.messages import SchemaError, joined, spread
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, shift_right

_BINARY = pa.large_binary()
_MAX_VARINT_BYTES = 10
_DECIMAL_BYTES = 16
types = pa.types


def schema_for(schema: pa.Schema, name: str) -> dict[str, Any]:
    """Every field is nullable with a default of null, so that a registry lets columns come and go."""
    return _record_for(pa.struct(schema), re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII), "")


def _record_for(type: pa.DataType, name: str, path: str) -> dict[str, Any]:
    fields = []
    for number, field in enumerate(type):
        if not NAME.fullmatch(field.name):
            raise SchemaError(f'cannot name a field "{path}{field.name}": only letters, digits and "_" are allowed')
        within = _nullable_for(field.type, f"{name}_{number}", path + field.name)
        fields.append({"name": field.name, "type": within, "default": None})
    return {"type": "record", "name": name, "fields": fields}


def _nullable_for(type: pa.DataType, name: str, path: str) -> Any:
    return "null" if types.is_null(type) else ["null", _type_for(type, name, path)]


def _type_for(type: pa.DataType, name: str, path: str) -> Any:
    type = decoded(type)
    if types.is_struct(type):
        return _record_for(type, name, path + ".")
    if types.is_map(type) and kind_of(type.key_type) is Kind.STRING:
        return {"type": "map", "values": _nullable_for(type.item_type, name, path + "[]")}
    if is_list(type):
        return {"type": "array", "items": _nullable_for(type.value_type, name, path + "[]")}
    if types.is_decimal(type) and 0 <= type.scale <= type.precision <= MAX_PRECISION:
        return {"type": "bytes", "logicalType": "decimal", "precision": type.precision, "scale": type.scale}
    nearest = _nearest(type)
    for kind, arrow in PRIMITIVES.items():
        if arrow == nearest:
            return kind
    for (kind, logical), arrow in LOGICAL.items():
        if arrow == nearest:
            return {"type": kind, "logicalType": logical}
    raise SchemaError(f'has no type for column "{path}", which is {type}')


def _nearest(type: pa.DataType) -> pa.DataType:
    if types.is_integer(type):
        return pa.int32() if type.bit_width < 32 or type == pa.int32() else pa.int64()
    if types.is_timestamp(type):
        return pa.timestamp("ms" if type.unit == "s" else type.unit, type.tz and "UTC")
    if types.is_time(type):
        return pa.time32("ms") if types.is_time32(type) else pa.time64("us")
    if type in (pa.large_string(), pa.string_view()):
        return pa.string()
    if type in (pa.large_binary(), pa.binary_view()) or types.is_fixed_size_binary(type):
        return pa.binary()
    return (
        pa.int64()
        if types.is_duration(type)
        else {pa.float16(): pa.float32(), pa.date64(): pa.date32()}.get(type, type)
    )


class AvroEncoder:
    """The encoder of rows as Avro messages."""

    def __init__(self, writer: Type, schema: pa.Schema) -> None:
        """Raises SchemaError unless every column has a field of its name and type, and other fields have defaults."""
        self._writer, self._branch = row_type(writer, schema), b""
        if (union := self._writer).kind == "union":
            index = _branch_for(union, pa.struct(schema))
            self._writer, self._branch = union.within[index], varint(index)
        _check(self._writer, pa.struct(schema), "")

    def encode(self, batch: pa.RecordBatch) -> pa.Array:
        records = _encode(self._writer, batch.to_struct_array(), "")
        return joined(self._branch, records) if self._branch else records


def _branch_for(union: Type, columns: pa.DataType) -> int:
    """Return the index of the one record in a top-level union that can hold the rows."""
    suited, errors = [], []
    for record in union.choices.values():
        try:
            _check(record, columns, "")
            suited.append(record)
        except SchemaError as error:
            errors.append(error)
    if not suited:
        raise errors[0]
    if len(suited) > 1:
        names = " and ".join(record.short_name for record in suited)
        raise SchemaError(f'is a union in which {names} suit the columns. Write one struct, "value", that names one')
    return union.within.index(suited[0])


def _check(writer: Type, type: pa.DataType, path: str) -> None:
    prefix = path and path + "."
    members = writer.fields if writer.kind == "record" else writer.choices
    if types.is_null(type):
        return
    if writer.kind == "union" and len(members) == 1:
        _check(next(iter(members.values())), type, path)
    elif writer.kind in ("record", "union") and types.is_struct(type):
        for field in type:
            if field.name not in members:
                raise SchemaError(f'has no field for column "{prefix}{field.name}"')
            _check(members[field.name], field.type, prefix + field.name)
        for name in writer.fields.keys() - set(type.names):
            if _default(writer, name) is None:
                raise SchemaError(f'needs a column "{prefix}{name}", since that field has no default')
    elif writer.kind == "array" and is_list(type):
        _check(writer.within[0], type.value_type, path + "[]")
    elif writer.kind == "map" and types.is_map(type) and kind_of(type.key_type) is Kind.STRING:
        _check(writer.within[0], type.item_type, path + "[]")
    elif writer.arrow is None or not (fits(type, writer.arrow) or (types.is_duration(type) and writer.kind == "long")):
        raise SchemaError(f'has an Avro {writer.kind} where column "{path}" is {type}')


@functools.lru_cache(maxsize=1024)
def _default(record: Type, name: str) -> bytes | None:
    """Return the bytes of a field that has no column: its default, or else null if it takes that."""
    default = record.defaults.get(name, NO_DEFAULT)
    return encode_default(record.fields[name], None if default is NO_DEFAULT else default)


def _encode(writer: Type, array: pa.Array, path: str) -> pa.Array:
    array = array.dictionary_decode() if types.is_dictionary(array.type) else array
    if writer.kind == "null" or len(array) == 0:
        return _repeat(b"", len(array))
    if writer.kind == "union":
        return _encode_union(writer, array, path)
    if array.null_count:
        raise DataError(f'column "{path}" has a null, which its Avro {writer.kind} cannot hold.')
    if writer.kind == "record":
        columns, prefix = dict(zip(array.type.names, array.flatten(), strict=True)), path and path + "."
        parts = [
            _encode(member, columns[name], prefix + name) if name in columns else _default(writer, name)
            for name, member in writer.fields.items()
        ]
        return joined(_repeat(b"", len(array)), *parts)
    if writer.kind in ("array", "map"):
        return _encode_many(writer, array, path)
    try:
        return _encode_leaf(writer, array)
    except pa.ArrowInvalid as error:
        raise DataError(f'column "{path}" has a value that its Avro {writer.kind} cannot hold: {error}') from None


def _encode_union(writer: Type, array: pa.Array, path: str) -> pa.Array:
    names = {branch: name for name, branch in writer.choices.items()}
    result = pa.nulls(len(array), _BINARY)
    taken = np.zeros(len(array), np.int64)
    for index, branch in enumerate(writer.within):
        values = array
        if branch in names and len(names) > 1 and not types.is_null(array.type):
            if names[branch] not in array.type.names:
                continue
            values = pc.struct_field(array, [names[branch]])
        chosen = values.is_valid() if branch in names else values.is_null()
        if chosen.true_count:
            rows = np.flatnonzero(chosen.to_numpy(zero_copy_only=False))
            encoded = _encode(branch, values if len(rows) == len(array) else values.filter(chosen), path)
            result = pc.coalesce(spread(joined(varint(index), encoded), rows, len(array)), result)
            taken[rows] += 1
    if (taken != 1).any():
        raise DataError(f'column "{path}" has a value that suits no branch of its Avro union, or more than one.')
    return result


def _encode_many(writer: Type, array: pa.Array, path: str) -> pa.Array:
    if writer.kind == "map":
        array = pa.ListArray.from_arrays(array.offsets, array.values)  # A cast would cut a list of nulls short.
        keys, values = array.flatten().flatten()
        items = joined(_encode(Type("string", pa.string()), keys, path), _encode(writer.within[0], values, path + "[]"))
    else:
        items = _encode(writer.within[0], array.flatten(), path + "[]")
    counts = pc.list_value_length(array).cast(pa.int64())
    offsets = np.concatenate(([0], np.cumsum(counts.to_numpy())))
    blocks = pc.binary_join(pa.LargeListArray.from_arrays(offsets, items), pa.scalar(b"", _BINARY))
    return pc.if_else(pc.equal(counts, 0), pa.scalar(b"\0", _BINARY), joined(_varints(counts), blocks, b"\0"))


def _encode_leaf(writer: Type, array: pa.Array) -> pa.Array:
    if types.is_integer(array.type) and types.is_timestamp(writer.arrow):
        array = array.cast(pa.int64())
    array = cast_exactly(array, writer.arrow)
    if writer.kind in ("int", "long"):
        return _varints(array.view(PRIMITIVES[writer.kind]).cast(pa.int64()))
    if writer.kind == "enum":
        indices = pc.index_in(array, pa.array(writer.symbols, pa.string()))
        if indices.null_count:
            raise pa.ArrowInvalid(f"{array.filter(indices.is_null())[0].as_py()!r} is not among its symbols")
        return _varints(indices.cast(pa.int64()))
    if writer.kind in ("boolean", "float", "double"):
        array = array.cast(pa.uint8()) if writer.kind == "boolean" else array
        return array.view(pa.binary(array.type.byte_width)).cast(_BINARY)
    data = _big_endian(array, writer.size) if types.is_decimal(array.type) else array.cast(_BINARY)
    if writer.kind == "fixed":
        return data.cast(pa.binary(writer.size)).cast(_BINARY)
    return joined(_varints(pc.binary_length(data)), data)


def _big_endian(array: pa.Array, size: int) -> pa.Array:
    """With no `size`, each has as many bytes as the precision may need."""
    size = size if size >= 0 else (10**array.type.precision).bit_length() // 8 + 1
    digits = np.frombuffer(array.buffers()[1], np.uint8, _DECIMAL_BYTES * len(array), _DECIMAL_BYTES * array.offset)
    digits = digits.reshape(-1, _DECIMAL_BYTES)
    signs = np.repeat((digits[:, -1:] >> 7) * np.uint8(0xFF), size + 1, axis=1)
    wide = np.concatenate((digits, signs), axis=1)
    if size == 0 or (wide[:, size:] != signs[:, :1]).any() or (wide[:, size - 1] >> 7 != signs[:, 0] >> 7).any():
        raise pa.ArrowInvalid(f"it needs more than {size} bytes")
    data = pa.py_buffer(np.ascontiguousarray(wide[:, size - 1 :: -1]).reshape(-1))
    return pa.Array.from_buffers(pa.binary(size), len(array), [None, data]).cast(_BINARY)


@kernel
def write_varints(count: int, values: Longs, offsets: Longs, data: Bytes) -> None:
    at = offsets[0] = 0
    for row in range(count):
        bits = values[row] << 1 ^ values[row] >> 63
        while shift_right(bits, 7) != 0:
            data[at] = bits & 0x7F | 0x80
            at, bits = at + 1, shift_right(bits, 7)
        data[at] = bits
        at = offsets[row + 1] = at + 1


def _varints(values: pa.Array) -> pa.Array:
    count = len(values)
    offsets, data = HOST.allocate(8 * (count + 1)), HOST.allocate(_MAX_VARINT_BYTES * count)
    HOST.launch(write_varints, 1, count, HOST.upload(values.to_numpy()), offsets, data)
    return pa.Array.from_buffers(_BINARY, count, [None, offsets, data])


def _repeat(value: bytes, count: int) -> pa.Array:
    return pa.repeat(pa.scalar(value, _BINARY), count)
