"""An Avro schema as a graph of types, and the Arrow types that they give.

It is parsed here since fastavro refuses a schema for faults that do not affect the bytes, such as a wrong default,
which registries accept.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from streamgpu.formats.base import MAX_NESTING
from streamgpu.formats.fit import is_list
from streamgpu.formats.messages import VALUE, SchemaError

MAX_PRECISION = 38
MAX_INFERRED_TYPES = 10_000
"""A few named types, each used twice by the next, would otherwise give more columns than there is memory for."""
PRIMITIVES = {
    "null": pa.null(),
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "long": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "bytes": pa.binary(),
    "string": pa.string(),
}
LOGICAL = {
    ("int", "date"): pa.date32(),
    ("int", "time-millis"): pa.time32("ms"),
    ("long", "time-micros"): pa.time64("us"),
    **{
        ("long", f"{prefix}timestamp-{word}"): pa.timestamp(unit, zone)
        for prefix, zone in (("", "UTC"), ("local-", None))
        for word, unit in (("millis", "ms"), ("micros", "us"), ("nanos", "ns"))
    },
}
NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
NO_DEFAULT: Any = ...


@dataclass(eq=False, repr=False)
class Type:
    """One node of an Avro schema's graph of types."""

    kind: str
    """A primitive's name, "record", "enum", "fixed", "array", "map" or "union"."""
    arrow: pa.DataType | None = None
    """Of one that has no types within it."""
    name: str = ""
    """What a union calls it."""
    fields: dict[str, "Type"] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    within: list["Type"] = field(default_factory=list)
    """A union's branches, or the one type of an array's or a map's values."""
    symbols: list[str] = field(default_factory=list)
    size: int = -1
    precision: int = 0
    """Of a decimal, as declared. Its `arrow` has 38 digits at most."""
    aliases: list[str] = field(default_factory=list)
    field_aliases: dict[str, list[str]] = field(default_factory=dict)
    fallback: str | None = None
    """An enum's symbol for those that it lacks."""
    connect_name: str = ""
    """What Kafka Connect says that the value means, such as "io.debezium.time.Date"."""
    is_wrapper: bool = False
    """Whether it is the record that `parse` puts around a schema of another type."""

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def choices(self) -> dict[str, "Type"]:
        """A union's branches that are not null. Two or more make a struct with a field for each, by these names."""
        branches = [branch for branch in self.within if branch.kind != "null"]
        short = [branch.short_name for branch in branches]
        names = short if len(set(short)) == len(short) else [branch.name.replace(".", "_") for branch in branches]
        return dict(zip(names, branches, strict=True))


def parse(text: str, references: Iterable[str] = ()) -> Type:
    """Return a record: any other type becomes its one field, which changes no byte. `references` define names."""
    named: dict[str, Type] = {}
    try:
        for each in references:
            _parse(json.loads(each), "", named)
        root = _parse(json.loads(text), "", named)
    except SchemaError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise SchemaError(f"is not an Avro schema ({type(error).__name__}: {error})") from None
    return root if root.kind == "record" else Type("record", fields={VALUE: root}, is_wrapper=True)


def row_type(root: Type, schema: pa.Schema | None = None) -> Type:
    """Return the type whose fields are the columns: `root`, or the union of records that it wraps.

    A `schema` may still ask for such a union as one column, `value`. With no `schema` it is that one column only if
    two of its records give one field different types.
    """
    union = root.fields[VALUE] if root.is_wrapper else root
    records = list(union.choices.values()) if union.kind == "union" else []
    if not records or any(each.kind != "record" for each in records):
        return root
    if schema is not None:
        return root if VALUE in schema.names and not any(VALUE in each.fields for each in records) else union
    fields = {(member.name, member.type) for each in records for member in arrow_type(each)}
    return union if len(fields) == len(dict(fields)) else root


def columns_of(root: Type, schema: pa.Schema | None = None) -> pa.StructType:
    """Return the columns that messages of `root` have. With a `schema`, return only those of its names."""
    rows, guide = row_type(root, schema), None if schema is None else pa.struct(schema)
    records = rows.choices.values() if rows.kind == "union" else [rows]
    return pa.struct({member.name: member.type for each in records for member in arrow_type(each, guide)})


def _parse(schema: Any, space: str, named: dict[str, Type]) -> Type:
    if isinstance(schema, list):
        union = Type("union", within=[_parse(branch, space, named) for branch in schema])
        names = [branch.name for branch in union.within]
        if "" in names or len(set(names)) < len(names):
            raise SchemaError("has a union within a union, or one with two branches of a type")
        return union
    if isinstance(schema, str):
        if schema in PRIMITIVES:
            return Type(schema, PRIMITIVES[schema], schema)
        if (found := named.get(f"{space}.{schema}") or named.get(schema)) is None:
            raise SchemaError(f'uses the type "{schema}", which it does not define')
        return found
    kind = schema["type"]
    if kind in ("array", "map"):
        return Type(kind, name=kind, within=[_parse(schema["items" if kind == "array" else "values"], space, named)])
    if kind in ("record", "error", "enum", "fixed"):
        return _parse_named(schema, space, named)
    type = _parse(kind, space, named)
    if type.kind in PRIMITIVES:
        _add_logical(type, schema, type.kind)
    return type


def _parse_named(schema: dict[str, Any], space: str, named: dict[str, Type]) -> Type:
    name, space = schema["name"], schema.get("namespace", space)
    name = f"{space}.{name}" if space and "." not in name else name
    type = named[name] = Type("record" if schema["type"] == "error" else schema["type"], name=name)
    type.aliases, type.connect_name = _aliases(schema), str(schema.get("connect.name", ""))
    if type.kind == "enum":
        type.arrow, type.symbols = pa.string(), [symbol.encode().decode() for symbol in schema["symbols"]]
        type.fallback = schema.get("default") if schema.get("default") in type.symbols else None
    elif type.kind == "fixed":
        type.arrow, type.size = pa.binary(), int(schema["size"])
        _add_logical(type, schema, "bytes")
        if not 0 <= type.size < 1 << 31:
            raise SchemaError(f'gives "{name}" a size that is out of range')
    for member in schema["fields"] if type.kind == "record" else ():
        if member["name"].encode().decode() in type.fields:
            raise SchemaError(f'gives "{name}" two fields named "{member["name"]}"')
        type.fields[member["name"]] = _parse(member["type"], name.rpartition(".")[0], named)
        type.defaults[member["name"]] = member.get("default", NO_DEFAULT)
        type.field_aliases[member["name"]] = _aliases(member)
    return type


def _aliases(schema: dict[str, Any]) -> list[str]:
    given = schema.get("aliases")
    return [each for each in given if isinstance(each, str)] if isinstance(given, list) else []


def _add_logical(target: Type, schema: dict[str, Any], kind: str) -> None:
    """As the specification asks, a logical type that is unknown or invalid leaves the type beneath it."""
    logical, precision, scale = schema.get("logicalType"), schema.get("precision"), schema.get("scale", 0)
    target.connect_name = str(schema.get("connect.name", ""))
    if (kind, logical) != ("bytes", "decimal") or type(precision) is not int or type(scale) is not int:
        target.arrow = LOGICAL.get((kind, str(logical)), target.arrow)
    elif precision and 0 <= scale <= min(precision, MAX_PRECISION):
        # Kafka Connect declares 64 digits for any decimal, and hardly a value has over 38.
        target.arrow, target.precision = pa.decimal128(min(precision, MAX_PRECISION), scale), precision


def arrow_type(type: Type, guide: pa.DataType | None = None) -> pa.DataType:
    """With a `guide`, structs have only those fields that it has, which also ends a type that contains itself."""
    return _arrow_type(type, guide, (), itertools.count())


def _arrow_type(type: Type, guide: pa.DataType | None, around: tuple[Type, ...], made: Iterator[int]) -> pa.DataType:
    if guide is None and next(made) > MAX_INFERRED_TYPES:
        raise SchemaError(f"has over {MAX_INFERRED_TYPES} fields in all, so schema= must say which to read")
    if guide is None and len(around) > MAX_NESTING:
        raise SchemaError(f"is nested over {MAX_NESTING} deep, so schema= must say how deep to read it")
    if type.arrow is not None:
        return type.arrow
    if type.kind == "array":
        items = guide.value_type if guide and is_list(guide) else None
        return pa.list_(_arrow_type(type.within[0], items, around, made))
    if type.kind == "map":
        items = guide.item_type if guide and pa.types.is_map(guide) else None
        return pa.map_(pa.string(), _arrow_type(type.within[0], items, around, made))
    members = type.fields if type.kind == "record" else type.choices
    if type.kind == "union" and len(members) < 2:
        return _arrow_type(next(iter(members.values())), guide, around, made) if members else pa.null()
    if guide is not None and pa.types.is_struct(guide):
        return pa.struct({f.name: _arrow_type(members[f.name], f.type, (), made) for f in guide if f.name in members})
    if type in around:
        raise SchemaError(f'has a type, "{type.name}", that contains itself, so schema= must say how deep to read it')
    return pa.struct({name: _arrow_type(member, None, (*around, type), made) for name, member in members.items()})


def as_text(given: Any) -> str:
    """Return a user's schema as JSON text."""
    try:
        return given if isinstance(given, str) else json.dumps(given)
    except (TypeError, ValueError):
        raise SchemaError("must be an Avro schema, as a dict or as JSON text") from None
