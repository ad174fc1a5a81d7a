"""Avro's rules for reading what one schema wrote by another: which field and branch is which, and defaults."""

import struct
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamgpu.formats.avro.schema import Type, row_type
from streamgpu.formats.messages import NO_SHARED_FIELD, Authority, SchemaError

PROMOTIONS = {
    "int": ("long", "float", "double"),
    "long": ("float", "double"),
    "float": ("double",),
    "string": ("bytes",),
    "bytes": ("string",),
}
_NAMED = "record", "enum", "fixed"


@dataclass(frozen=True)
class Reader:
    """The schema by which messages are read, whichever schema wrote them."""

    type: Type
    authority: Authority


def same_name(written: Type, read: Type) -> bool:
    return written.short_name in (read.short_name, *(alias.rpartition(".")[2] for alias in read.aliases))


def counterpart(written: Type, read: Type | None) -> Type | None:
    """Return what reads `written`, which is no union: `read`, or its first branch that matches, or None."""
    if read is None:
        return None
    branches = read.within if read.kind == "union" else [read]
    kin = [branch for branch in branches if branch.kind == written.kind]
    if written.kind in _NAMED and len(read.choices) > 1:
        named = [each for each in kin if each.name == written.name]
        kin = named or [each for each in kin if same_name(written, each)]
    promoted = [branch for branch in branches if branch.kind in PROMOTIONS.get(written.kind, ())]
    return next(iter(kin + promoted), None)


def match_fields(written: Type, read: Type | None, names: Collection[str], binding: bool) -> dict[str, str]:
    """Return which of `names` each field of the record `written` goes to.

    Avro follows only the reader's aliases. The writer's are followed too, for a name that no `binding` reader has.
    """
    matched = {name: name for name in names if name in written.fields}
    for name in (name for name in names if name not in written.fields):
        others = [] if read is None else read.field_aliases.get(name, [])
        if not (binding and read is not None and name in read.fields):
            others = others + [other for other, aliases in written.field_aliases.items() if name in aliases]
        if other := next((each for each in others if each in written.fields and each not in matched), None):
            matched[other] = name
    return matched


def check_shares_field(writer: Type, schema: pa.Schema, reader: Reader | None = None) -> None:
    """Raise SchemaError if all that `writer` writes would be rows of nulls and defaults."""
    rows, read = row_type(writer, schema), None if reader is None else row_type(reader.type, schema)
    records = rows.choices.values() if rows.kind == "union" else [rows]
    if schema.names and not any(match_fields(each, counterpart(each, read), schema.names, False) for each in records):
        raise SchemaError(NO_SHARED_FIELD)


def encode_default(type: Type, value: Any) -> bytes | None:
    """Return the bytes of a default, as JSON gives it, or None if it does not suit its type."""
    try:
        return _constant(type, value)
    except (ValueError, KeyError, OverflowError, RecursionError):
        return None


def _constant(type: Type, value: Any) -> bytes:
    match type.kind, value:
        case "union", _:
            for index, branch in enumerate(type.within):
                if (encoded := encode_default(branch, value)) is not None:
                    return varint(index) + encoded
        case "null", None:
            return b""
        case "boolean", bool():
            return bytes([value])
        case "int" | "long", int() if -1 << 63 <= value < 1 << (31 if type.kind == "int" else 63):
            return varint(value)
        case "float" | "double", int() | float() | "NaN" | "Infinity" | "-Infinity":
            return struct.pack("<f" if type.kind == "float" else "<d", float(value))
        case "string", str():
            return _sized(value.encode())
        case "bytes", str():
            return _sized(value.encode("latin-1"))
        case "fixed", str() if len(value) == type.size:
            return value.encode("latin-1")
        case "enum", str():
            return varint(type.symbols.index(value))
        case "record", dict():
            return b"".join(_constant(each, (type.defaults | value)[name]) for name, each in type.fields.items())
        case "array", list():
            return _block([_constant(type.within[0], item) for item in value])
        case "map", dict():
            return _block([_sized(key.encode()) + _constant(type.within[0], item) for key, item in value.items()])
    raise ValueError(value)


def _sized(data: bytes) -> bytes:
    return varint(len(data)) + data


def _block(items: list[bytes]) -> bytes:
    return (varint(len(items)) if items else b"") + b"".join(items) + b"\0"


def varint(value: int) -> bytes:
    bits, out = value << 1 ^ value >> 63, bytearray()
    while bits > 0x7F:
        out.append(bits & 0x7F | 0x80)
        bits >>= 7
    return bytes([*out, bits])
