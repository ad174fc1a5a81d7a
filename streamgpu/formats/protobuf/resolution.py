"""Protobuf's rules for reading what one version of a message wrote by another, in which a field is its number."""

from typing import Any

import pyarrow as pa
from google.protobuf.descriptor import FieldDescriptor

from streamgpu.formats.fit import is_list
from streamgpu.formats.messages import NO_SHARED_FIELD, SchemaError, count_values
from streamgpu.formats.protobuf.types import is_map, is_repeated, is_timestamp, is_wrapper, struct_type

_ALIKE = {
    getattr(FieldDescriptor, f"TYPE_{name}"): names
    for names in (
        "INT32 INT64 UINT32 UINT64 BOOL ENUM",
        "SINT32 SINT64",
        "FIXED32 SFIXED32",
        "FIXED64 SFIXED64",
        "STRING BYTES",
    )
    for name in names.split()
}
"""The types that the language's guide lets a field change between."""


def choose_sources(writer: Any, reader: Any, schema: pa.Schema, *, binding: bool) -> dict[str, Any]:
    """Return the descriptor by which each column is parsed: the reader's, if it is a version of the writer's.

    A reader that is not `binding` serves only the columns of which it has more than the writer. Raises SchemaError if
    nothing that the writer writes would reach a column.
    """
    versions = [writer]
    if reader is not None and reader.name == writer.name:
        versions.insert(0 if binding else 1, reader)
    sources = {}
    for column in schema:
        if having := [each for each in versions if column.name in each.fields_by_name]:
            sources[column.name] = max(having, key=lambda each: count_values(struct_type(each, pa.struct([column]))))
    numbers = {source.fields_by_name[name].number for name, source in sources.items()}
    if schema.names and numbers.isdisjoint(writer.fields_by_number):
        raise SchemaError(NO_SHARED_FIELD)
    return sources


def check_alike(writer: Any, reader: Any, wanted: pa.DataType, path: str = "") -> None:
    """Raise SchemaError if a wanted number has changed its type, which the library would read as unset, or misread."""
    for column in wanted if pa.types.is_struct(wanted) else ():
        ours = reader.fields_by_name.get(column.name)
        theirs = ours and writer.fields_by_number.get(ours.number)
        if theirs is not None:
            _check_field(theirs, ours, column.type, f"{path}.{column.name}" if path else column.name)


def _check_field(theirs: Any, ours: Any, type: pa.DataType, path: str) -> None:
    alike = _ALIKE.get(theirs.type, theirs.type) == _ALIKE.get(ours.type, ours.type)
    if not alike or (is_repeated(theirs) and not is_repeated(ours)) or is_map(theirs) != is_map(ours):
        raise SchemaError(f'gives number {ours.number} to a field, "{theirs.name}", that cannot be read as "{path}"')
    if is_map(ours):
        for index, within in enumerate((type.key_type, type.item_type) if pa.types.is_map(type) else ()):
            _check_field(theirs.message_type.fields[index], ours.message_type.fields[index], within, path + "[]")
    elif ours.message_type is not None:
        message, type = ours.message_type, type.value_type if is_list(type) else type
        if is_timestamp(message) or is_wrapper(message):
            type = pa.struct({field.name: pa.null() for field in message.fields})
        check_alike(theirs.message_type, message, type, path)
