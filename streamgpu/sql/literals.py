"""Numbers, times and intervals, as SQL spells them."""

import math
import re
from datetime import date, timedelta
from decimal import Decimal
from typing import Any

import pyarrow as pa

from streamgpu.core.time import DAY_SECONDS
from streamgpu.expr.api import Expr, lit
from streamgpu.expr.constants import Constant
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.syntax import SyntaxNode
from streamgpu.expr.types import INT64, MAX_DECIMAL_DIGITS, SECOND_NS, bounds, tick_ns
from streamgpu.sql.types import INT32, time_type, unit_for

_DATE = r"(?P<year>\d{4})-(?P<month>\d\d?)-(?P<day>\d\d?)"
_TIME = r"(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]?\d):(?P<second>[0-5]?\d)(?:\.(?P<fraction>\d{1,9}))?"
_TIMES = {
    "DATE": (_DATE, "2024-02-29"),
    "TIME": (_TIME, "12:34:56"),
    "TIMESTAMP": (f"{_DATE}(?: {_TIME})?", "2024-02-29 12:34:56.789"),
}
MONTHS = {"YEAR": 12, "QUARTER": 3, "MONTH": 1}
MICROSECONDS = {
    "WEEK": 7 * DAY_SECONDS * 10**6,
    "DAY": DAY_SECONDS * 10**6,
    "HOUR": 3600 * 10**6,
    "MINUTE": 60 * 10**6,
    "SECOND": 10**6,
    "MILLISECOND": 1000,
    "MICROSECOND": 1,
}
_FIELDS = ("YEAR", "MONTH"), ("DAY", "HOUR", "MINUTE", "SECOND")
_LATER_FIELDS = {"MONTH": r"-(1[01]|0?\d)", "HOUR": r" ([01]?\d|2[0-3])", "MINUTE": r":([0-5]?\d)"}
_LATER_FIELDS["SECOND"] = r":([0-5]?\d(?:\.\d{1,6})?)"


def typed(value: Any, type: pa.DataType, text: str) -> Expr:
    """A constant of just this type. `value` is as a `Constant` has it."""
    return Expr(SyntaxNode("lit", options={"constant": Constant(type, value, text, adapts=False)}))


def number(text: str) -> Expr:
    """An INT or a BIGINT; with a point a DECIMAL; with an exponent a DOUBLE."""
    if not re.fullmatch(r"-?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text):
        raise ExpressionError(f"{text} is not a number.")
    if "e" in text.lower():
        if not math.isfinite(float(text)):
            raise ExpressionError(f"{text} is too large for a DOUBLE.")
        return lit(float(text))
    whole, _, fraction = text.lstrip("-").partition(".")
    digits = len(str(Decimal(whole))) + len(fraction) if whole else len(fraction)
    if digits > MAX_DECIMAL_DIGITS and whole.strip("0"):
        raise ExpressionError(f"{text} has over {MAX_DECIMAL_DIGITS} digits. For a DOUBLE, put e0 after it.")
    if len(fraction) > MAX_DECIMAL_DIGITS:
        raise ExpressionError(f"{text} has over {MAX_DECIMAL_DIGITS} decimal places. For a DOUBLE, put e0 after it.")
    for type in () if "." in text else (INT32, INT64):
        if bounds(type)[0] <= (value := int(Decimal(text))) <= bounds(type)[1]:
            return typed(value, type, text)
    return typed(Decimal(text), pa.decimal128(min(digits, MAX_DECIMAL_DIGITS), len(fraction)), text)


def moment(kind: str, text: str) -> Expr | None:
    """A DATE, a TIME or a TIMESTAMP, with as many decimal places as it is written with. None if it is misspelt."""
    if not (found := re.fullmatch(_TIMES[kind][0], text.strip(), re.ASCII)):
        return None
    fraction = found.groupdict().get("fraction") or ""
    parts = {name: int(digits or 0) for name, digits in found.groupdict().items()}
    try:
        days = 0 if kind == "TIME" else (date(parts["year"], parts["month"], parts["day"]) - date(1970, 1, 1)).days
    except ValueError:
        return None
    if kind == "DATE":
        return typed(days, pa.date32(), f"DATE '{text}'")
    type = time_type(len(fraction)) if kind == "TIME" else pa.timestamp(unit_for(len(fraction)))
    seconds = days * DAY_SECONDS + parts["hour"] * 3600 + parts["minute"] * 60 + parts["second"]
    ticks = (seconds * SECOND_NS + int(fraction.ljust(9, "0"))) // tick_ns(type)
    return typed(ticks, type, f"{kind} '{text}'") if bounds(type)[0] <= ticks <= bounds(type)[1] else None


def time_literal(kind: str, text: str) -> Expr:
    if (value := moment(kind, text)) is None:
        raise ExpressionError(f"'{text}' is not a {kind}. Write one as {kind} '{_TIMES[kind][1]}'.")
    return value


def interval(text: str, unit: str) -> int | timedelta:
    """Return its months, or else its length. `unit` is one word, or two with TO between."""
    first, _, last = unit.partition(" TO ")
    fields = [first]
    if last:
        group = next((each for each in _FIELDS if first in each and last in each[each.index(first) + 1 :]), None)
        if group is None:
            raise ExpressionError(f"There is no interval of {unit}.")
        fields = list(group[group.index(first) : group.index(last) + 1])
    leading = r"(\d{1,12}(?:\.\d{1,6})?)" if first == "SECOND" else r"(\d{1,12})"
    found = re.fullmatch("([+-]?)" + leading + "".join(map(_LATER_FIELDS.__getitem__, fields[1:])), text.strip(), re.A)
    if not found:
        raise ExpressionError(f"'{text}' is not an interval of {unit}.")
    sign, *amounts = found.groups()
    total = int(sum(Decimal(sign + n) * (MONTHS | MICROSECONDS)[f] for f, n in zip(fields, amounts, strict=True)))
    if abs(total) > bounds(INT64)[1]:
        raise ExpressionError("This interval is too long.")
    return total if first in MONTHS else timedelta(microseconds=total)
