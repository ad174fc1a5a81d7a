"""Conversions: those that users ask for, and those that bring several values to one type."""

from collections.abc import Sequence
from functools import partial

import pyarrow as pa

from streamgpu.columns.types import decoded
from streamgpu.expr.constants import exactly
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.functions import decimals
from streamgpu.expr.functions.integers import narrow, rescale, unfit
from streamgpu.expr.host import casts as host_casts
from streamgpu.expr.host import times as host_times
from streamgpu.expr.rows import numbers
from streamgpu.expr.rows.intrinsics import to_float32
from streamgpu.expr.terms import (
    Literal,
    Term,
    call,
    compute,
    literal,
    negation,
    null_if,
    on_host,
    present,
    relabel,
    require,
    require_result,
)
from streamgpu.expr.types import (
    BOOL,
    DAY_NS,
    FLOAT64,
    INSTANTS,
    INT64,
    MAX_DECIMAL_DIGITS,
    NUMBERS,
    STRINGS,
    TEMPORAL,
    UINT64,
    Family,
    are_comparable,
    digits_of,
    family_of,
    in_kernel,
    tick_ns,
    zone_of,
)

_PLAIN_NUMBERS = {Family.BOOL, Family.INTEGER, Family.FLOAT}
KNOWN_TIME = "an ISO 8601 time or another known spelling"
OUT_OF_YEARS = "has a time outside the years 1 to 9999"


def decode(term: Term) -> Term:
    type = decoded(term.type)
    if type == term.type or in_kernel(type):
        return relabel(term, type)
    return on_host(type, lambda array: array, term)


def expect(term: Term, families: Sequence[Family], default: pa.DataType) -> Term:
    """Return the term if it is of one of the families. A null that has no type yet gets `default`."""
    if term.family is Family.NULL:
        return literal(None, default)
    if term.family not in families:
        raise ExpressionError(f"expected {' or '.join(family.value for family in families)}, but found {term.type}")
    return term


def cast(term: Term, dtype: pa.DataType, strict: bool = True) -> Term:
    source, target = term.family, family_of(dtype)
    if term.type == dtype:
        return term
    if pa.types.is_dictionary(dtype) or target is Family.NULL:
        raise ExpressionError(f"nothing can be cast to {dtype}")
    if source is Family.NULL:
        return literal(None, dtype)
    if source in TEMPORAL and target in TEMPORAL:
        return _cast_temporal(term, dtype, strict)
    if source in TEMPORAL and target in (Family.INTEGER, Family.FLOAT):
        return cast(narrow(term, INT64), dtype, strict)
    if source in (Family.INTEGER, Family.FLOAT) and target in TEMPORAL:
        return narrow(cast(term, INT64, strict), dtype, strict)
    if source in _PLAIN_NUMBERS and target in _PLAIN_NUMBERS and dtype != pa.float16():
        return _cast_number(term, dtype, strict)
    if source in STRINGS and target in (source, Family.BINARY):
        return relabel(term, dtype)
    if (exact := decimals.cast(term, dtype, strict)) is not None:
        return exact
    result = on_host(dtype, partial(host_casts.cast, target=dtype), term)
    if source is Family.TEXT and target in INSTANTS:
        return require_result(result, f"has text that is not {KNOWN_TIME}", strict)
    return require_result(result, f"has a value that cannot be converted to {dtype}", strict)


def _cast_number(term: Term, target: pa.DataType, strict: bool) -> Term:
    if target == BOOL:
        return compute(BOOL, "{0} != 0.0" if term.family is Family.FLOAT else "{0} != 0", term)
    if term.family is Family.BOOL:
        return cast(compute(pa.int8() if pa.types.is_floating(target) else target, "choose({0}, 1, 0)", term), target)
    if pa.types.is_floating(target):
        if term.type == UINT64:
            term = call(FLOAT64, numbers.unsigned_to_float, term)
        elif isinstance(term.op, Literal) and term.op.value is not None:
            term = literal(float(term.op.value), FLOAT64)
        elif term.family is Family.INTEGER:
            term = compute(FLOAT64, "float({0})", term)
        return relabel(term, target) if target == FLOAT64 else call(target, to_float32, term)
    if term.family is Family.FLOAT:
        wide, convert, fits = INT64, numbers.float_to_int, numbers.fits_int
        if target == UINT64:
            wide, convert, fits = UINT64, numbers.float_to_unsigned, numbers.fits_unsigned
        term = require(call(wide, convert, term), negation(call(BOOL, fits, term)), unfit(target), strict)
    return narrow(term, target, strict)


def _cast_temporal(term: Term, target: pa.DataType, strict: bool) -> Term:
    families = term.family, family_of(target)
    if families == (Family.TIMESTAMP, Family.TIME):
        ticks = compute(INT64, f"{{0}} % {DAY_NS // tick_ns(term.type)}", wall_clock(term, strict))
        return rescale(ticks, tick_ns(term.type), tick_ns(target), target, strict)
    if not are_comparable(*families):
        raise ExpressionError(f"{term.type} cannot be cast to {target}")
    if families[1] is Family.DATE:
        return rescale(days_of(term, strict), DAY_NS, tick_ns(target), target, strict)
    return rescale(term, tick_ns(term.type), tick_ns(target), target, strict)


def wall_clock(term: Term, strict: bool = True) -> Term:
    """An instant as its zone's clock shows it."""
    if zone_of(term.type) is None:
        return term
    return require_result(on_host(pa.timestamp(term.type.unit), host_times.wall_clock, term), OUT_OF_YEARS, strict)


def days_of(term: Term, strict: bool = True) -> Term:
    """An instant's date in its own zone, in days since the epoch."""
    return rescale(wall_clock(term, strict), tick_ns(term.type), DAY_NS, INT64)


def adapt(term: Term, target: pa.DataType) -> Term:
    """Return a literal in the type `target` if that holds it exactly, and anything else as it is."""
    if not isinstance(term.op, Literal) or not term.op.adapts or not are_comparable(term.family, family_of(target)):
        return term
    value = None if term.op.value is None else exactly(term.op.value, term.type, target)
    return term if value is None else literal(value, target)


def cast_beside(term: Term, target: pa.DataType, other: Term) -> Term:
    """Convert an operand, with no fault where the other is null: the result is null there in any case."""
    may_fail = term.type != target and (UINT64 in (term.type, target) or term.family in TEMPORAL)
    if may_fail and not isinstance(term.op, Literal):
        term = null_if(term, negation(present(other)))
    return cast(term, target)


def unify(terms: Sequence[Term]) -> list[Term]:
    """Bring values to the one type that holds them all."""
    terms, type = _meet(terms)
    return [cast(term, type) for term in terms]


def unify_operands(left: Term, right: Term) -> tuple[Term, Term]:
    (left, right), type = _meet([left, right])
    return cast_beside(left, type, right), cast_beside(right, type, left)


def _meet(terms: Sequence[Term]) -> tuple[Sequence[Term], pa.DataType]:
    """Return the terms, with literals adapted, and their common type. A literal widens it only if it must."""
    typed = [term for term in terms if term.family is not Family.NULL]
    fixed = [term.type for term in typed if not (isinstance(term.op, Literal) and term.op.adapts)]
    if fixed:
        own = _common_type(fixed)
        terms = [adapt(term, own) if term.family in (family_of(own), Family.INTEGER) else term for term in terms]
    types = [term.type for term in terms if term.family is not Family.NULL]
    return terms, _common_type(types) if types else pa.null()


def _common_type(types: Sequence[pa.DataType]) -> pa.DataType:
    families = {family_of(type) for type in types}
    if all(type == types[0] for type in types):
        return types[0]
    if families == {Family.INTEGER}:
        return UINT64 if UINT64 in types and all(map(pa.types.is_unsigned_integer, types)) else INT64
    if families <= NUMBERS:
        return FLOAT64 if Family.FLOAT in families else _common_decimal(types)
    if families == {Family.TEXT}:
        return pa.large_string() if pa.large_string() in types else pa.string()
    if families == {Family.BINARY}:
        return pa.large_binary() if pa.large_binary() in types else pa.binary()
    if families <= INSTANTS and Family.TIMESTAMP in families:
        stamps = [type for type in types if pa.types.is_timestamp(type)]
        return pa.timestamp(min(stamps, key=tick_ns).unit, next((type.tz for type in stamps if type.tz), None))
    if len(families) == 1 and families <= TEMPORAL:
        return min(types, key=tick_ns)
    raise ExpressionError(f"{' and '.join(dict.fromkeys(map(str, types)))} have no type in common. Use .cast()")


def _common_decimal(types: Sequence[pa.DataType]) -> pa.DataType:
    whole, scale = map(max, zip(*map(digits_of, types), strict=True))
    if any(map(pa.types.is_decimal256, types)):
        return pa.decimal256(min(whole + scale, 2 * MAX_DECIMAL_DIGITS), scale)
    return pa.decimal128(min(whole + scale, MAX_DECIMAL_DIGITS), scale)
