"""Comparison, which is exact between any two types of number or of time, and what is built on it."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.expr import nested
from streamgpu.expr.constants import Constant, exactly
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.functions import decimals
from streamgpu.expr.functions.casts import adapt, cast, unify
from streamgpu.expr.functions.integers import constant
from streamgpu.expr.host.casts import compare_decimals
from streamgpu.expr.rows import numbers, sets, text
from streamgpu.expr.syntax import MIRRORED
from streamgpu.expr.terms import Term, call, choose, compute, holds, literal, negation, on_columns, on_host
from streamgpu.expr.types import (
    BOOL,
    FLOAT64,
    INSTANTS,
    INT64,
    STRINGS,
    TEMPORAL,
    UINT64,
    Family,
    are_comparable,
    family_of,
    tick_ns,
)
from streamgpu.kernels.lang import signed

_IN_ARROW = {"==": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal", ">": "greater", ">=": "greater_equal"}
_BY_DOMAINS: dict[tuple[pa.DataType, pa.DataType], Callable[..., int]] = {
    (FLOAT64, FLOAT64): numbers.compare_floats,
    (INT64, FLOAT64): numbers.compare_int_float,
    (UINT64, FLOAT64): numbers.compare_unsigned_float,
    (UINT64, UINT64): numbers.compare_unsigned,
    (UINT64, INT64): numbers.compare_unsigned_int,
}


def compare(op: str, left: Term, right: Term) -> Term:
    families = {left.family, right.family}
    if Family.NULL in families:
        return literal(None, BOOL)
    _check_comparable(left.type, right.type)
    left, right = _fit_literal(left, right), _fit_literal(right, left)
    families = {left.family, right.family}
    if Family.DECIMAL in families and Family.FLOAT in families:
        return compare(op, cast(left, FLOAT64), cast(right, FLOAT64))
    if Family.DECIMAL in families and decimals.is_usual(left.type, right.type):
        return compute(BOOL, f"{{0}} {op} 0", decimals.order(left, right))
    if pa.types.is_nested(left.type) and op in ("==", "!="):
        return compare(op, *(on_columns(pa.binary(), nested.packed, side) for side in (left, right)))
    if Family.DECIMAL in families:
        return on_host(BOOL, partial(compare_decimals, name=_IN_ARROW[op]), left, right)
    if Family.OTHER in families:
        try:
            return on_host(BOOL, getattr(pc, _IN_ARROW[op]), left, right)
        except ExpressionError:
            raise ExpressionError(f"{left.type} cannot be compared with {right.type}") from None
    if families <= STRINGS and op in ("==", "!="):
        same = call(BOOL, text.text_equals, left, right)
        return same if op == "==" else negation(same)
    if families <= STRINGS:
        order = call(INT64, text.compare_text, left, right)
    elif families <= TEMPORAL and tick_ns(left.type) != tick_ns(right.type):
        if tick_ns(left.type) < tick_ns(right.type):
            left, right, op = right, left, MIRRORED[op]
        order = call(INT64, numbers.compare_scaled, left, constant(tick_ns(left.type) // tick_ns(right.type)), right)
    elif families == {Family.BOOL}:
        return compare(op, cast(left, INT64), cast(right, INT64))
    elif _domain(left) == _domain(right) == INT64:
        return compute(BOOL, f"{{0}} {op} {{1}}", left, right)
    else:
        if (_domain(left), _domain(right)) not in _BY_DOMAINS:
            left, right, op = right, left, MIRRORED[op]
        order = call(INT64, _BY_DOMAINS[_domain(left), _domain(right)], left, right)
    return compute(BOOL, f"{{0}} {op} 0", order)


def _check_comparable(left: pa.DataType, right: pa.DataType) -> None:
    families = family_of(left), family_of(right)
    if not are_comparable(*families) or (Family.OTHER in families and left != right):
        hint = ". Give a datetime, or read the text with .str.to_datetime()"
        is_time_as_text = Family.TEXT in families and INSTANTS & set(families)
        raise ExpressionError(f"{left} cannot be compared with {right}{hint if is_time_as_text else ''}")


def _fit_literal(term: Term, other: Term) -> Term:
    """In the other side's domain a literal compares faster, and a float beside a decimal means what it looks like."""
    if other.family is Family.FLOAT:
        return adapt(term, FLOAT64)
    return adapt(term, other.type) if other.family in TEMPORAL or other.family is Family.DECIMAL else term


def _domain(term: Term) -> pa.DataType:
    return FLOAT64 if term.family is Family.FLOAT else UINT64 if term.type == UINT64 else INT64


def is_in(term: Term, values: Sequence[Constant]) -> Term:
    if term.family is Family.NULL:
        return literal(None, BOOL)
    values = [value for value in values if value.value is not None]
    for type in {value.type for value in values}:
        _check_comparable(term.type, type)
    if term.family in STRINGS:
        return call(BOOL, sets.is_in_texts, term, _text_table({value.value for value in values}), costly=True)
    domain = FLOAT64 if term.family is Family.FLOAT else term.type
    converted = (each.value if each.type == domain else exactly(each.value, each.type, domain) for each in values)
    members = [member for member in converted if member is not None]
    if term.family in (Family.DECIMAL, Family.OTHER):
        options = pc.SetLookupOptions(pa.array(members, term.type))
        return on_host(BOOL, lambda a: pc.if_else(a.is_valid(), pc.is_in(a, options=options), None), term)
    if term.family is Family.FLOAT:
        floats = np.array(members, np.float64)
        words = np.where(np.isnan(floats), numbers.NAN_KEY, np.where(floats == 0, 0, floats.view(np.int64)))
        term = call(INT64, numbers.float_key, term)
    else:
        words = np.array([signed(member) for member in members], np.int64)
        term = cast(term, INT64) if term.family is Family.BOOL else term
    return call(BOOL, sets.is_in_words, term, literal(np.unique(words).tobytes(), pa.binary()))


def _text_table(members: set[bytes]) -> Term:
    ordered = sorted(members, key=lambda member: (len(member), member))
    offsets = np.cumsum([8 * (len(ordered) + 2), *map(len, ordered)], dtype=np.int64)
    return literal(np.int64(len(ordered)).tobytes() + offsets.tobytes() + b"".join(ordered), pa.binary())


def clip(term: Term, low: Term, high: Term) -> Term:
    given = [(op, at) for at, (op, bound) in enumerate([("<", low), (">", high)], 1) if bound.family is not Family.NULL]
    unified = unify([term, low, high])
    value = unified[0]
    for op, at in given:
        value = choose(holds(compare(op, value, unified[at])), unified[at], value)
    return value


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "is_in": is_in,
    "clip": clip,
    **{op: partial(compare, op) for op in MIRRORED},
}
