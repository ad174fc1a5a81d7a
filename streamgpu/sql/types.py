"""Flink's types as Arrow's, and Flink's rules for the type of a result."""

import pyarrow as pa
from sqlglot import exp

from streamgpu.columns.types import decoded, element_type, is_list_like
from streamgpu.expr.types import (
    FLOAT64,
    INSTANTS,
    INT64,
    MAX_DECIMAL_DIGITS,
    NUMBERS,
    TEMPORAL,
    UINT64,
    Family,
    bounds,
    digits_of,
    family_of,
    tick_ns,
)
from streamgpu.sql.errors import error, unknown, unsupported

INT32, STRING = pa.int32(), pa.string()
_PLAIN = {
    "BOOLEAN": pa.bool_(),
    "TINYINT": pa.int8(),
    "SMALLINT": pa.int16(),
    "INT": INT32,
    "BIGINT": INT64,
    "FLOAT": pa.float32(),
    "DOUBLE": FLOAT64,
    "STRING": STRING,
    "BYTES": pa.binary(),
    "DATE": pa.date32(),
}
_SIZED = {"CHAR": STRING, "VARCHAR": STRING, "BINARY": pa.binary(), "VARBINARY": pa.binary()}
_SYNONYMS = {
    "INTEGER": "INT",
    "REAL": "FLOAT",
    "DOUBLE PRECISION": "DOUBLE",
    "DEC": "DECIMAL",
    "NUMERIC": "DECIMAL",
    "CHARACTER": "CHAR",
    "CHARACTER VARYING": "VARCHAR",
}
_DEFAULT_PLACES = {"TIME": 0, "TIMESTAMP": 6, "TIMESTAMP_LTZ": 6}
_UNITS = "s", "ms", "us", "ns"
_MOST_PLACES = 9
_LEAST_SCALE = 6
"""A result that has over 38 digits gives up decimal places, but keeps this many."""


def name_of(node: exp.Expr) -> str:
    return _SYNONYMS.get(node.name, node.name)


def arrow_type(node: exp.Expr, zone: str) -> pa.DataType:
    """Translate a `SqlType`. `zone` is that of a TIMESTAMP_LTZ."""
    name, sizes = name_of(node), node.args.get("sizes") or []
    parts = [arrow_type(part, zone) for part in node.expressions]
    if len(sizes) > (2 if name == "DECIMAL" else name in _SIZED or name in _DEFAULT_PLACES):
        raise error(node, f"{name} does not take {len(sizes)} number{'s' * (len(sizes) > 1)} after it.")
    if name in _PLAIN or name in _SIZED:
        return (_PLAIN | _SIZED)[name]
    if name in _DEFAULT_PLACES:
        if (places := places_of(node)) > _MOST_PLACES:
            raise error(node, f"{name} has from 0 to {_MOST_PLACES} decimal places.")
        return time_type(places) if name == "TIME" else pa.timestamp(unit_for(places), zone if "LTZ" in name else None)
    match name, parts:
        case "DECIMAL", _:
            precision, scale = sizes[0] if sizes else 10, sizes[1] if sizes[1:] else 0
            if not (1 <= precision <= MAX_DECIMAL_DIGITS and scale <= precision):
                raise error(node, f"DECIMAL has from 1 to {MAX_DECIMAL_DIGITS} digits, and no more places than that.")
            return pa.decimal128(precision, scale)
        case "ARRAY", [element]:
            return pa.list_(element)
        case "MAP", [key, value]:
            return pa.map_(key, value)
        case "ARRAY" | "MAP", _:
            raise error(node, "Write ARRAY<type>, or MAP<type of the key, type of the value>.")
        case "ROW", _:
            if len(set(node.args["names"])) < len(parts):
                raise error(node, "Two fields of this ROW have one name.")
            return pa.struct(zip(node.args["names"], parts, strict=True))
        case "MULTISET" | "RAW" | "INTERVAL" | "VARIANT" | "TIMESTAMP WITH TIME ZONE", _:
            raise unsupported(node, f"The type {name}", "Use TIMESTAMP_LTZ." * ("ZONE" in name))
    raise unknown(node, "type", name, [*_PLAIN, *_SIZED, *_DEFAULT_PLACES, "DECIMAL", "ARRAY", "MAP", "ROW"])


def places_of(node: exp.Expr) -> int:
    """The decimal places of a time's seconds."""
    return int((node.args.get("sizes") or [_DEFAULT_PLACES[node.name]])[0])


def unit_for(places: int) -> str:
    return _UNITS[-(-places // 3)]


def time_type(places: int) -> pa.DataType:
    return (pa.time32 if places <= 3 else pa.time64)(unit_for(places))


def sql_name(type: pa.DataType) -> str:
    """Name a type as SQL does. One that SQL lacks has Arrow's name."""
    type, family = decoded(type), family_of(type)
    places = 3 * _UNITS.index(type.unit) if hasattr(type, "unit") else 0
    if pa.types.is_struct(type):
        return f"ROW<{', '.join(f'{each.name} {sql_name(each.type)}' for each in type)}>"
    if pa.types.is_map(type):
        return f"MAP<{sql_name(type.key_type)}, {sql_name(type.item_type)}>"
    if is_list_like(type):
        return f"ARRAY<{sql_name(element_type(type))}>"
    match family:
        case Family.DECIMAL:
            return f"DECIMAL({type.precision}, {type.scale})"
        case Family.TIMESTAMP:
            return f"TIMESTAMP{'_LTZ' * bool(type.tz)}({places})"
        case Family.TIME:
            return f"TIME({places})"
    by_family = {Family.TEXT: "STRING", Family.BINARY: "BYTES", Family.DURATION: "INTERVAL", Family.NULL: "NULL"}
    return next((name for name, plain in _PLAIN.items() if plain == type), by_family.get(family, str(type)))


def is_array(type: pa.DataType) -> bool:
    return is_list_like(type) and not pa.types.is_map(type)


def common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """Return the narrowest type that holds the values of both, if there is one."""
    one, other = decoded(one), decoded(other)
    families = {family_of(one), family_of(other)}
    if one == other or Family.NULL in families:
        return other if pa.types.is_null(one) else one
    if families == {Family.INTEGER}:
        low, high = min(bounds(one)[0], bounds(other)[0]), max(bounds(one)[1], bounds(other)[1])
        holders = (each for each in (one, other, INT64, UINT64) if bounds(each)[0] <= low and high <= bounds(each)[1])
        return next(holders, pa.decimal128(digits_of(UINT64)[0]))
    if families <= NUMBERS and Family.FLOAT in families:
        return pa.float32() if Family.INTEGER in families and FLOAT64 not in (one, other) else FLOAT64
    if families <= NUMBERS:
        whole, scale = map(max, zip(digits_of(one), digits_of(other), strict=True))
        return decimal_of(whole, scale)
    if families in ({Family.TEXT}, {Family.BINARY}):
        return STRING if Family.TEXT in families else pa.binary()
    if families <= INSTANTS and Family.TIMESTAMP in families:
        stamps = [type for type in (one, other) if pa.types.is_timestamp(type)]
        return pa.timestamp(min(stamps, key=tick_ns).unit, stamps[0].tz or stamps[-1].tz)
    if len(families) == 1 and families <= TEMPORAL:
        return pa.date32() if Family.DATE in families else min(one, other, key=tick_ns)
    return _common_nested(one, other)


def _common_nested(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    if pa.types.is_struct(one) and pa.types.is_struct(other) and len(one) == len(other):
        parts = [common_type(a.type, b.type) for a, b in zip(one, other, strict=True)]
        return None if None in parts else pa.struct(zip(one.names, parts, strict=True))
    if pa.types.is_map(one) and pa.types.is_map(other):
        parts = [common_type(one.key_type, other.key_type), common_type(one.item_type, other.item_type)]
        return None if None in parts else pa.map_(*parts)
    element = common_type(element_type(one), element_type(other)) if is_array(one) and is_array(other) else None
    return None if element is None else pa.list_(element)


def decimal_of(whole: int, scale: int) -> pa.DataType:
    if whole + scale > MAX_DECIMAL_DIGITS:
        return pa.decimal128(MAX_DECIMAL_DIGITS, max(MAX_DECIMAL_DIGITS - whole, min(scale, _LEAST_SCALE)))
    return pa.decimal128(max(whole + scale, 1), scale)


def arithmetic_type(op: str, left: pa.DataType, right: pa.DataType) -> pa.DataType:
    """Of two numbers. Integers give BIGINT, where Flink keeps the wider type and wraps round."""
    families = {family_of(left), family_of(right)}
    if Family.FLOAT in families:
        return common_type(left, right)
    if families == {Family.INTEGER}:
        return INT64
    (whole, scale), (other_whole, other_scale) = digits_of(left), digits_of(right)
    match op:
        case "*":
            return decimal_of(whole + other_whole + 1, scale + other_scale)
        case "/":
            return decimal_of(whole + other_scale, max(_LEAST_SCALE, scale + other_whole + other_scale + 1))
        case "%":
            return decimal_of(min(whole, other_whole), max(scale, other_scale))
    return decimal_of(max(whole, other_whole) + 1, max(scale, other_scale))
