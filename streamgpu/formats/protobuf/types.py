"""The Arrow types of Protobuf's fields."""

from typing import Any

import pyarrow as pa
from google.protobuf.descriptor import FieldDescriptor

from streamgpu.formats.fit import is_list
from streamgpu.formats.messages import SchemaError

_SCALARS = {
    FieldDescriptor.CPPTYPE_INT32: pa.int32(),
    FieldDescriptor.CPPTYPE_INT64: pa.int64(),
    FieldDescriptor.CPPTYPE_UINT32: pa.uint32(),
    FieldDescriptor.CPPTYPE_UINT64: pa.uint64(),
    FieldDescriptor.CPPTYPE_FLOAT: pa.float32(),
    FieldDescriptor.CPPTYPE_DOUBLE: pa.float64(),
    FieldDescriptor.CPPTYPE_BOOL: pa.bool_(),
    FieldDescriptor.CPPTYPE_ENUM: pa.string(),
    FieldDescriptor.CPPTYPE_STRING: pa.string(),
}
SECOND_NS = 10**9


def is_repeated(field: Any) -> bool:
    """`label` is gone from version 7 of the library, and `is_repeated` came in 6."""
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def is_map(field: Any) -> bool:
    return field.message_type is not None and bool(field.message_type.GetOptions().map_entry)


def is_timestamp(message: Any) -> bool:
    return bool(message.full_name == "google.protobuf.Timestamp")


def is_wrapper(message: Any) -> bool:
    return bool(message.file.name == "google/protobuf/wrappers.proto")


def struct_type(message: Any, guide: pa.DataType | None = None, around: tuple[Any, ...] = ()) -> pa.DataType:
    """With a `guide`, structs have only those fields that it has, which also ends a message that contains itself."""
    if guide is not None and pa.types.is_struct(guide):
        fields = message.fields_by_name
        return pa.struct({f.name: _field_type(fields[f.name], f.type, ()) for f in guide if f.name in fields})
    if message in around:
        raise SchemaError(f'has a message, "{message.name}", that contains itself, so schema= must say how deep to go')
    return pa.struct({field.name: _field_type(field, None, (*around, message)) for field in message.fields})


def _field_type(field: Any, guide: pa.DataType | None, around: tuple[Any, ...]) -> pa.DataType:
    if is_map(field):
        key, value = field.message_type.fields
        items = guide.item_type if guide and pa.types.is_map(guide) else None
        return pa.map_(_value_type(key, None, around), _value_type(value, items, around))
    if is_repeated(field):
        return pa.list_(_value_type(field, guide.value_type if guide and is_list(guide) else None, around))
    return _value_type(field, guide, around)


def _value_type(field: Any, guide: pa.DataType | None, around: tuple[Any, ...]) -> pa.DataType:
    message = field.message_type
    if message is None:
        return pa.binary() if field.type == FieldDescriptor.TYPE_BYTES else _SCALARS[field.cpp_type]
    if is_timestamp(message):
        return pa.timestamp(guide.unit if guide and pa.types.is_timestamp(guide) else "ns", "UTC")
    return _value_type(message.fields[0], None, ()) if is_wrapper(message) else struct_type(message, guide, around)
