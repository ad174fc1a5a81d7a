"""The arithmetic operators, on numbers, times and strings."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa

from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.functions import decimals, times
from streamgpu.expr.functions.casts import adapt, cast, cast_beside, expect, unify, unify_operands
from streamgpu.expr.functions.integers import checked, constant, narrow, rescale
from streamgpu.expr.host import casts as host_casts
from streamgpu.expr.host import strings as host_strings
from streamgpu.expr.rows import numbers
from streamgpu.expr.terms import Literal, Term, call, compute, literal, null_if, on_host, require
from streamgpu.expr.types import (
    BOOL,
    DAY_NS,
    FLOAT64,
    INSTANTS,
    INT64,
    NUMBERS,
    OVERFLOWS,
    Family,
    tick_ns,
)

_NUMERIC = NUMBERS | {Family.BOOL}
_SCALES = (Family.INTEGER, Family.FLOAT)


def arithmetic(op: str, left: Term, right: Term) -> Term:
    left, right = _type_null(op, left, right), _type_null(op, right, left)
    families = {left.family, right.family}
    result = None
    if families <= _NUMERIC:
        result = _numbers(op, left, right)
    elif families == {Family.TEXT} and op == "+":
        left, right = unify([left, right])
        result = on_host(left.type, host_strings.concatenate, left, right)
    elif families <= INSTANTS and op == "-":
        result = _between(left, right)
    elif left.family in INSTANTS and right.family is Family.DURATION and op in ("+", "-"):
        result = _shift(op, left, right)
    elif left.family is Family.DURATION and right.family in INSTANTS and op == "+":
        result = _shift(op, right, left)
    elif left.family is Family.DATE and right.family is Family.TIME and op == "+":
        result = times.combine(left, right)
    elif families == {Family.DURATION}:
        result = _durations(op, *unify_operands(left, right))
    elif left.family is Family.DURATION and right.family in _SCALES:
        result = _scale(op, left, right)
    elif left.family in _SCALES and right.family is Family.DURATION and op == "*":
        result = _scale(op, right, left)
    if result is None:
        hint = ". A time is moved by a timedelta" if families & INSTANTS and op in ("+", "-") else ""
        raise ExpressionError(f"{op} is not defined for {left.type} and {right.type}{hint}")
    return result


def _type_null(op: str, term: Term, other: Term) -> Term:
    if term.family is not Family.NULL:
        return term
    if other.family in INSTANTS and op == "+":
        return literal(None, pa.duration("s"))
    return literal(None, other.type if other.family is not Family.NULL and op in ("+", "-") else INT64)


def _numbers(op: str, left: Term, right: Term) -> Term:
    families = {left.family, right.family}
    if Family.FLOAT in families or op == "/" or (op == "**" and Family.DECIMAL in families):
        return _floats(op, cast(left, FLOAT64), cast(right, FLOAT64))
    if Family.DECIMAL in families:
        return _decimals(op, left, right)
    left, right = cast_beside(left, INT64, right), cast_beside(right, INT64, left)
    if op != "**":
        return checked(op, left, right)
    value = call(INT64, numbers.power, left, right)
    value = require(value, compute(BOOL, "{1} < 0", left, right), "raises an integer to a negative power (use a float)")
    return require(value, call(BOOL, numbers.power_overflows, left, right), OVERFLOWS)


def _floats(op: str, left: Term, right: Term) -> Term:
    if op in ("//", "%"):
        function = numbers.floor_divide_float if op == "//" else numbers.modulo_float
        return null_if(call(FLOAT64, function, left, right, costly=True), compute(BOOL, "{0} == 0.0", right))
    if op != "**":
        return compute(FLOAT64, f"{{0}} {op} {{1}}", left, right)
    if right.op == Literal(2.0) or right.op == Literal(2.0, adapts=True):
        return compute(FLOAT64, "{0} * {0}", left)
    return compute(FLOAT64, "math.pow({0}, {1})", left, right, costly=True)


def _decimals(op: str, left: Term, right: Term) -> Term:
    if op not in ("+", "-", "*"):
        raise ExpressionError(f"{op} is not defined for decimals. Use .cast(float) or .cast(int) first")
    return decimals.arithmetic(
        op, *(cast(term, INT64) if term.family is Family.BOOL else term for term in (left, right))
    )


def _between(left: Term, right: Term) -> Term:
    if left.family is right.family is Family.DATE:
        days = checked("-", cast(left, pa.date32()), cast(right, pa.date32()))
        return rescale(days, DAY_NS, tick_ns(pa.duration("ms")), pa.duration("ms"))
    left, right = unify_operands(left, right)
    return checked("-", left, right, pa.duration(left.type.unit))


def _shift(op: str, instant: Term, duration: Term) -> Term:
    """The result is in the finer of the two units, but a timedelta makes it finer only if it must."""
    if instant.family is Family.DATE:
        if isinstance(duration.op, Literal) and duration.op.adapts:
            days, rest = divmod(duration.op.value * tick_ns(duration.type), DAY_NS)
            if not rest:
                return narrow(checked(op, cast(instant, pa.date32()), literal(days, INT64)), pa.date32())
        instant = cast_beside(instant, pa.timestamp(duration.type.unit), duration)
    duration = adapt(duration, pa.duration(instant.type.unit))
    unit = min(instant.type, duration.type, key=tick_ns).unit
    target = pa.timestamp(unit, instant.type.tz)
    return checked(
        op, cast_beside(instant, target, duration), cast_beside(duration, pa.duration(unit), instant), target
    )


def _durations(op: str, left: Term, right: Term) -> Term | None:
    if op == "/":
        return _floats(op, cast(left, FLOAT64), cast(right, FLOAT64))
    return None if op in ("*", "**") else checked(op, left, right, INT64 if op == "//" else left.type)


def _scale(op: str, duration: Term, number: Term) -> Term | None:
    """The result keeps the duration's unit."""
    if op not in ("*", "/", "//"):
        return None
    if number.family is Family.INTEGER:
        return checked("*" if op == "*" else "//", duration, cast_beside(number, INT64, duration), duration.type)
    ticks = _floats("*" if op == "*" else "//", cast(duration, FLOAT64), cast(number, FLOAT64))
    return cast(ticks, duration.type)


def negate(term: Term) -> Term:
    term = expect(term, (Family.INTEGER, Family.FLOAT, Family.DECIMAL, Family.DURATION), INT64)
    if term.family is Family.FLOAT:
        return compute(FLOAT64, "-{0}", term)
    if term.family is Family.DECIMAL:
        if decimals.is_usual(term.type):
            return decimals.negated(term)
        return on_host(term.type, partial(host_casts.decimal_function, name="negate"), term)
    if term.family is Family.INTEGER:
        term = cast(term, INT64)
    return checked("-", constant(0), term, term.type)


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "negate": negate,
    **{op: partial(arithmetic, op) for op in ("+", "-", "*", "/", "//", "%", "**")},
}
