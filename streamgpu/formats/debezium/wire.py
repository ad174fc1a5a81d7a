"""How Kafka Connect has written each value: by its JSON schema, by an Avro schema, or as far as a sample shows."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pyarrow as pa

from streamgpu.core.time import DAY_SECONDS
from streamgpu.formats.avro import schema as avro
from streamgpu.formats.fit import is_list
from streamgpu.formats.json.table import TICKS
from streamgpu.formats.messages import SchemaError

types = pa.types

NUMBER = r"-?\d+(\.\d+)?([eE][-+]?\d+)?"
BASE64 = r"([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"
LIKELY_SECONDS = (315_532_800, 7_258_118_400), (253_370_764_800, 253_402_300_800)
"""The years 1980 to 2199, and 9999. A count falls in these in one unit at most, which shows its unit."""
EPOCH_TYPES = pa.date32(), pa.timestamp("ms"), pa.timestamp("us"), pa.timestamp("ns")
CLOCK_TYPES = pa.time32("ms"), pa.time64("us"), pa.time64("ns")

_CONNECT, _DEBEZIUM = "org.apache.kafka.connect.data.", "io.debezium.time."
_MEANINGS = {
    f"{_CONNECT}Date": pa.date32(),
    f"{_CONNECT}Time": pa.time32("ms"),
    f"{_CONNECT}Timestamp": pa.timestamp("ms"),
    f"{_DEBEZIUM}Date": pa.date32(),
    f"{_DEBEZIUM}Time": pa.time32("ms"),
    f"{_DEBEZIUM}MicroTime": pa.time64("us"),
    f"{_DEBEZIUM}NanoTime": pa.time64("ns"),
    f"{_DEBEZIUM}Timestamp": pa.timestamp("ms"),
    f"{_DEBEZIUM}MicroTimestamp": pa.timestamp("us"),
    f"{_DEBEZIUM}NanoTimestamp": pa.timestamp("ns"),
    f"{_DEBEZIUM}ZonedTimestamp": pa.timestamp("us", "UTC"),
    f"{_DEBEZIUM}IsoDate": pa.date32(),
    f"{_DEBEZIUM}IsoTime": pa.time64("us"),
    f"{_DEBEZIUM}IsoTimestamp": pa.timestamp("us"),
    f"{_DEBEZIUM}MicroDuration": pa.duration("us"),
    f"{_DEBEZIUM}NanoDuration": pa.duration("ns"),
}
_PHYSICAL = {
    "int8": pa.int8(),
    "int16": pa.int16(),
    "int32": pa.int32(),
    "int64": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "float32": pa.float32(),
    "float64": pa.float64(),
    "boolean": pa.bool_(),
    "string": pa.string(),
    "bytes": pa.binary(),
}
_VARIABLE_SCALE = "io.debezium.data.VariableScaleDecimal"
_ANY_DECIMAL = pa.decimal128(38, 18)
"""The column of a decimal whose values each have their own scale."""
_ENOUGH_CLOCKS = 8

Form = Literal["plain", "struct", "list", "map", "text", "base64", "decimal", "scaled", "count", "untold"]
DecimalSpelling = Literal["base64", "digits"]


@dataclass(frozen=True)
class WireType:
    """How one value is written, and what it means."""

    form: Form
    """A "plain" value is read as it is. "decimal" is a JSON decimal in any spelling, and "scaled" is an Avro record of
    a scale and a value. "count" is a time as an integer, and "untold" is one whose unit nothing has shown."""
    meaning: pa.DataType
    """The column that holds it best."""
    members: dict[str, "WireType"] = field(default_factory=dict)
    """A struct's fields, or the one "item" of a list or a map."""


def _nested(form: Form, members: dict[str, WireType]) -> WireType:
    if form == "struct":
        return WireType(form, pa.struct({name: member.meaning for name, member in members.items()}), members)
    item = members["item"].meaning
    return WireType(form, pa.list_(item) if form == "list" else pa.map_(pa.string(), item), members)


def _leaf(physical: pa.DataType, name: str) -> WireType:
    meaning = _MEANINGS.get(name, physical)
    if physical == pa.string():
        return WireType("text", meaning)
    return (
        WireType("count", meaning) if name in _MEANINGS and types.is_integer(physical) else WireType("plain", physical)
    )


def from_connect(schema: Any) -> WireType:
    """Read the `schema` that Connect's JSON converter puts beside a payload. Raises SchemaError."""
    try:
        return _from_connect(schema)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        raise SchemaError(f"is not a Kafka Connect schema ({type(error).__name__}: {error})") from None


def _from_connect(schema: dict[str, Any]) -> WireType:
    kind, name = schema["type"], schema.get("name") or ""
    if name == _VARIABLE_SCALE:
        return WireType("decimal", _ANY_DECIMAL)
    if name == f"{_CONNECT}Decimal":
        scale = int(schema["parameters"]["scale"])
        precision = int(schema["parameters"].get("connect.decimal.precision", avro.MAX_PRECISION))
        return WireType("decimal", pa.decimal128(min(max(precision, scale), avro.MAX_PRECISION), scale))
    if kind == "struct":
        fields = schema.get("fields", ())
        return _nested("struct", {each["field"].encode().decode(): _from_connect(each) for each in fields})
    if kind == "array":
        return _nested("list", {"item": _from_connect(schema["items"])})
    if kind == "map":
        return _nested("map", {"item": _from_connect(schema["values"])})
    return WireType("base64", pa.binary()) if kind == "bytes" else _leaf(_PHYSICAL[kind], name)


def from_avro(root: avro.Type) -> WireType:
    """Raises SchemaError."""
    avro.columns_of(root)  # It refuses a schema that contains itself or is too large to follow.
    return _from_avro(avro.row_type(root))


def _from_avro(type: avro.Type) -> WireType:
    if type.kind == "union" and len(type.choices) == 1:
        return _from_avro(*type.choices.values())
    if type.kind == "record" and _VARIABLE_SCALE in (type.name, type.connect_name):
        return WireType("scaled", _ANY_DECIMAL)
    if type.kind == "record":
        return _nested("struct", {name: _from_avro(member) for name, member in type.fields.items()})
    if type.kind in ("array", "map"):
        return _nested("list" if type.kind == "array" else "map", {"item": _from_avro(type.within[0])})
    physical = avro.PRIMITIVES.get(type.kind) if type.connect_name in _MEANINGS else None
    return _leaf(avro.arrow_type(type) if physical is None else physical, type.connect_name)


def from_sample(column: pa.DataType, values: Sequence[Any]) -> WireType:
    """Return how JSON that has no schema writes a column, given some of its values as Python parses them."""
    if types.is_struct(column):
        rows = [each for each in values if isinstance(each, dict)]
        return _nested("struct", {f.name: from_sample(f.type, [row.get(f.name) for row in rows]) for f in column})
    if types.is_map(column):
        items = [item for each in values if isinstance(each, dict) for item in each.values()]
        return _nested("map", {"item": from_sample(column.item_type, items)})
    if is_list(column):
        items = [item for each in values if isinstance(each, list) for item in each]
        return _nested("list", {"item": from_sample(column.value_type, items)})
    if types.is_decimal(column) or (types.is_floating(column) and any(isinstance(each, dict) for each in values)):
        return WireType("decimal", column)
    counts = [abs(each) for each in values if type(each) is int]
    if types.is_timestamp(column) or types.is_date(column):
        votes = {unit: sum(is_likely(count, unit) for count in counts) for unit in EPOCH_TYPES}
        best = max(votes, key=votes.__getitem__)
        own = pa.date32() if types.is_date(column) else pa.timestamp("ms" if column.unit == "s" else column.unit)
        return WireType("count", best) if votes[best] else WireType("untold", own)
    if types.is_time(column):
        # A few small counts may be times just after midnight. Many are a coarser unit.
        least = 0 if len(set(counts)) >= _ENOUGH_CLOCKS else TICKS[column.unit]
        holding = (each for each in CLOCK_TYPES if max(counts, default=0) < DAY_SECONDS * TICKS[each.unit])
        return WireType("count", next((each for each in holding if TICKS[each.unit] >= least), CLOCK_TYPES[-1]))
    if types.is_duration(column):
        return WireType("count", pa.duration("us"))
    if types.is_binary(column) or types.is_large_binary(column) or types.is_fixed_size_binary(column):
        return WireType("base64", pa.binary())
    return WireType("plain", column)


def ticks_per_day(type: pa.DataType) -> int:
    return 1 if types.is_date(type) else DAY_SECONDS * TICKS[type.unit]


def is_likely(magnitude: Any, unit: pa.DataType) -> Any:
    """Return whether a count, or each of an array of them, is a time of `LIKELY_SECONDS` in that unit."""
    seconds = magnitude * (DAY_SECONDS / ticks_per_day(unit))
    (first, last), (far, end) = LIKELY_SECONDS
    return ((first <= seconds) & (seconds < last)) | ((far <= seconds) & (seconds <= end))


def decimal_spelling(wire: WireType, rows: Iterable[Any]) -> DecimalSpelling | None:
    """Return how the connector spells decimals, if a sampled one shows it. "1234" does not, for it is base64 too."""
    for value in itertools.chain.from_iterable(_decimals(wire, row) for row in rows):
        if not isinstance(value, str):
            return "base64" if isinstance(value, dict) else "digits"
        is_number, is_base64 = bool(re.fullmatch(NUMBER, value)), bool(re.fullmatch(BASE64, value))
        if is_number != is_base64:
            return "digits" if is_number else "base64"
    return None


def _decimals(wire: WireType, value: Any) -> Iterator[Any]:
    if wire.form == "decimal" and value is not None:
        yield value
    elif wire.form == "struct" and isinstance(value, dict):
        for name, member in wire.members.items():
            yield from _decimals(member, value.get(name))
    elif wire.form == "list" and isinstance(value, list):
        for item in value:
            yield from _decimals(wire.members["item"], item)
