"""Infers a schema from sample records."""

import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal, localcontext
from typing import Any, NoReturn

import pyarrow as pa

from streamgpu.columns.column import WIDE_DIGITS
from streamgpu.core.errors import ConnectorError
from streamgpu.formats.base import MAX_NESTING
from streamgpu.formats.spellings import infer_time_type
from streamgpu.kernels.lang import INT_MAX, INT_MIN

_HALF_PAIR = re.compile("[\ud800-\udfff]")
"""A key with half a surrogate pair cannot be a column's name."""
_GAP = " \t\r\n\0"
_EXACT_FLOATS = 1 << 53
_NON_FINITE = {text: float(text) for text in ("NaN", "Infinity", "-Infinity")}
_CLEAR_MAJORITY = 0.9
_MAX_FIELDS = 1000
_KINDS = {
    bool: "booleans",
    int: "numbers",
    float: "numbers",
    Decimal: "numbers",
    str: "strings",
    list: "arrays",
    dict: "objects",
}
_Reading = Callable[[list[Any], str], list[Any]]
"""Gives a column's values, by its path, as the decoder will see them."""


def infer_schema(records: Sequence[bytes], as_meant: _Reading = lambda values, path: values) -> pa.Schema:
    """Columns come in the order in which they are first seen. Records that are not JSON objects are passed over."""
    objects = [value for record in records for value in _objects(record) if _is_shallow(value)]
    if not objects:
        raise ConnectorError("there is no JSON object among the first records to infer a schema from. Pass schema=.")
    return pa.schema(_fields(objects, "", as_meant))


def _objects(line: bytes) -> list[dict[str, Any]]:
    """Return a line's objects, up to any that is malformed. There are none if other text than NULs lies around them."""
    objects: list[dict[str, Any]] = []
    try:
        text, at = bytes(line).decode("utf-8-sig").strip(_GAP), 0
        parser = json.JSONDecoder(parse_constant=_refuse, parse_float=parse_number)
        while text.startswith("{", at):
            value, at = parser.raw_decode(text, at)
            objects.append(value)
            while at < len(text) and text[at] in _GAP:
                at += 1
    except (ValueError, RecursionError):
        return objects
    return objects if at == len(text) else []


def _is_shallow(value: Any) -> bool:
    level, depth = [value], 0
    while level := [item for item in level if isinstance(item, list | dict)]:
        level = [within for item in level for within in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth <= MAX_NESTING


def parse_number(text: str) -> int | float | Decimal:
    """Return a JSON number as a float, unless that would round it. The rule is the decoder's `would_round`."""
    if "e" in text.lower() or ("." in text and len(text) < 16):
        return float(text)
    whole, point, fraction = text.partition(".")
    fraction, value = fraction.rstrip("0"), float(text)
    if not point or (not fraction and abs(value) >= _EXACT_FLOATS):
        return int(whole)
    digits = len((whole + fraction).lstrip("-0"))
    with localcontext(prec=2 * WIDE_DIGITS):
        rounds = digits > 17 or (
            digits > 15 and len(fraction) <= 6 and abs(Decimal(value) - Decimal(text)).scaleb(len(fraction)) * 2 > 1
        )
    return Decimal(text) if rounds else value


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")


def _fields(objects: list[dict[str, Any]], prefix: str, as_meant: _Reading) -> list[pa.Field]:
    columns: dict[str, list[Any]] = {}
    for members in objects:
        for name, value in members.items():
            columns.setdefault(name, []).append(value)
    if len(columns) > _MAX_FIELDS:
        where = f'column "{prefix[:-1]}" has' if prefix else "the records have"
        raise ConnectorError(f"{where} {len(columns):,} different keys, too many to be columns. Pass schema=.")
    names = [name for name in columns if not _HALF_PAIR.search(name)]
    return [pa.field(name, _type(columns[name], prefix + name, as_meant)) for name in names]


def _type(values: list[Any], path: str, as_meant: _Reading) -> pa.DataType:
    values = as_meant([value for value in values if value is not None], path)
    has_numbers = any(type(value) in (int, float, Decimal) for value in values)
    if has_numbers or all(isinstance(value, str) and value in _NON_FINITE for value in values):
        values = [_NON_FINITE.get(value, value) if isinstance(value, str) else value for value in values]
    kinds = Counter(_KINDS[type(value)] for value in values).most_common()
    if len(kinds) > 1:
        if kinds[0][1] < _CLEAR_MAJORITY * len(values):
            first, second = sorted(kind for kind, _ in kinds[:2])
            raise ConnectorError(
                f'column "{path}" has both {first} and {second}, so its type cannot be inferred. Pass schema=.'
            )
        values = [value for value in values if _KINDS[type(value)] == kinds[0][0]]  # The others are bad records.
    if not values:
        return pa.string()
    if isinstance(values[0], dict):
        return pa.struct(_fields(values, path + ".", as_meant))
    if isinstance(values[0], list):
        return pa.list_(_type([element for value in values for element in value], path + "[]", as_meant))
    if isinstance(values[0], str):
        return _timestamp_type(values) or pa.string()
    return pa.bool_() if isinstance(values[0], bool) else _number_type(values, path)


def _number_type(values: list[Any], path: str) -> pa.DataType:
    if any(isinstance(value, Decimal) for value in values):
        return _decimal_type([Decimal(str(value)) for value in values], path)
    if floats := [value for value in values if isinstance(value, float)]:
        if not any(isinstance(value, int) and abs(value) >= _EXACT_FLOATS for value in values):
            return pa.float64()
        if not all(value.is_integer() for value in floats):
            raise ConnectorError(
                f'column "{path}" has both fractions and integers that a float would round. Pass schema=.'
            )
    if min(values) >= INT_MIN and max(values) <= INT_MAX:
        return pa.int64()
    if min(values) >= 0 and max(values) < 1 << 64:
        return pa.uint64()
    raise ConnectorError(
        f'column "{path}" has integers that no 64-bit type holds. Pass schema=, with float64 if they may be rounded.'
    )


def _decimal_type(values: list[Decimal], path: str) -> pa.DataType:
    if all(value.is_finite() for value in values):
        scale = max(0, *(-int(value.as_tuple().exponent) for value in values))
        if scale + max(0, *(value.adjusted() + 1 for value in values)) <= WIDE_DIGITS:
            return pa.decimal128(WIDE_DIGITS, scale)
    raise ConnectorError(
        f'column "{path}" has numbers that a float would round, and that no decimal of {WIDE_DIGITS} digits holds. '
        "Pass schema=, with float64 if they may be rounded."
    )


def _timestamp_type(values: list[str]) -> pa.DataType | None:
    """A date alone stays text."""
    if not all(":" in value and value.isascii() for value in values):
        return None
    return infer_time_type(pa.array(values))
