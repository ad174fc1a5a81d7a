"""Writes a schema as Python to paste."""

import json
from typing import Any

import pyarrow as pa

_types = pa.types
_BY_OTHER_NAMES = {"bool": "bool_", "halffloat": "float16", "float": "float32", "double": "float64"}


def as_python(schema: pa.Schema) -> str:
    return f"import pyarrow as pa\n\nSCHEMA = pa.schema({_fields(list(schema), '')})"


def _fields(fields: list[pa.Field], indent: str) -> str:
    inner = indent + "    "
    lines = "".join(f"{inner}{_quoted(field.name)}: {_type(field.type, inner)},\n" for field in fields)
    return f"{{\n{lines}{indent}}}" if fields else "[]"


def _type(type: pa.DataType, indent: str) -> str:
    name = str(type).replace("[", "<").replace("(", "<").partition("<")[0]
    arguments: list[Any] = []
    if isinstance(type, pa.BaseExtensionType):
        return "pa.uuid()" if type == pa.uuid() else _type(type.storage_type, indent)
    if _types.is_struct(type):
        arguments = [_fields(list(type), indent)]
    elif _types.is_map(type):
        name, arguments = "map_", [_type(type.key_type, indent), _type(type.item_type, indent)]
    elif _types.is_fixed_size_list(type):
        name, arguments = "list_", [_type(type.value_type, indent), type.list_size]
    elif _types.is_dictionary(type):
        arguments = [_type(type.index_type, indent), _type(type.value_type, indent), *["True"] * type.ordered]
    elif hasattr(type, "value_type"):
        name, arguments = "list_" if name == "list" else name, [_type(type.value_type, indent)]
    elif _types.is_decimal(type):
        arguments = [type.precision, type.scale]
    elif _types.is_fixed_size_binary(type):
        name, arguments = "binary", [type.byte_width]
    elif _types.is_timestamp(type) or _types.is_time(type) or _types.is_duration(type):
        arguments = [_quoted(text) for text in (type.unit, getattr(type, "tz", None)) if text]
    return f"pa.{_BY_OTHER_NAMES.get(name, name)}({', '.join(map(str, arguments))})"


def _quoted(text: str) -> str:
    """A name comes from the data, so nothing in it may end the string or reach the terminal as a control."""
    return json.dumps(text, ensure_ascii=False) if text.isprintable() else repr(text)
