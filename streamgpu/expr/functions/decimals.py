"""Decimals of up to 38 digits in the kernel, as their unscaled integers.

A result has all the digits that it can need, up to 38, so only one that would need more is checked for overflow.
"""

import pyarrow as pa

from streamgpu.columns.column import WIDE_DIGITS, WORD_DIGITS, is_wide
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.functions.integers import constant, narrow, unfit
from streamgpu.expr.rows import decimals as wide
from streamgpu.expr.terms import Term, call, compute, relabel, require
from streamgpu.expr.types import BOOL, FLOAT64, INT64, UINT64, Family, digits_of
from streamgpu.kernels.lang import signed

PAIR = pa.decimal128(WIDE_DIGITS)
"""The type of a term that is an integer of two words."""
_EXACT_IN_FLOAT_DIGITS = 15


def is_usual(*types: pa.DataType) -> bool:
    """Return whether kernels compute with all these integers and decimals. Others are left to Arrow."""
    return all(0 <= scale <= whole + scale <= WIDE_DIGITS for whole, scale in map(digits_of, types))


def _power(exponent: int) -> Term:
    high, low = divmod(10**exponent, 1 << 64)
    return compute(PAIR, f"({signed(low)}, {high})")


def _pair(term: Term) -> Term:
    if is_wide(term.type):
        return term
    return compute(PAIR, "({0}, 0)", term) if term.type == UINT64 else call(PAIR, wide.widen, term)


def _as(pair: Term, type: pa.DataType) -> Term:
    return relabel(pair, type) if is_wide(type) else compute(type, "{0}[0]", pair)


def _fitted(pair: Term, digits: int, target: pa.DataType, strict: bool = True) -> Term:
    """`digits` is the most that the value can have."""
    if digits > target.precision:
        pair = require(pair, call(BOOL, wide.reaches, pair, _power(target.precision)), unfit(target), strict)
    return _as(pair, target)


def _product(left: Term, right: Term, digits: int, target: pa.DataType, strict: bool = True) -> Term:
    product = call(PAIR, wide.wide_product, left, right)
    if digits <= WIDE_DIGITS:
        return product
    return require(product, call(BOOL, wide.wide_product_overflows, left, right), unfit(target), strict)


def _rescaled(term: Term, scale: int, target: pa.DataType, mode: int, strict: bool = True) -> Term:
    """Return the value as a count of units of this scale. `target` is for errors."""
    whole, own = digits_of(term.type)
    if scale < own:
        return call(PAIR, wide.rounded_quotient, _pair(term), _power(own - scale), constant(mode), costly=True)
    return _pair(term) if scale == own else _product(_pair(term), _power(scale - own), whole + scale, target, strict)


def arithmetic(op: str, left: Term, right: Term) -> Term:
    """`op` is +, - or *, and each side is a decimal or an integer."""
    (whole, scale), (other_whole, other_scale) = digits_of(left.type), digits_of(right.type)
    if op == "*":
        whole, scale = whole + other_whole, scale + other_scale
    else:
        whole, scale = max(whole, other_whole) + 1, max(scale, other_scale)
    if scale > WIDE_DIGITS or not is_usual(left.type, right.type):
        raise ExpressionError(f"decimal arithmetic is limited to {WIDE_DIGITS} digits, with a scale from 0 to that")
    digits = whole + scale
    target = pa.decimal128(min(digits, WIDE_DIGITS), scale)
    if op == "*":
        return _fitted(_product(_pair(left), _pair(right), digits, target), digits, target)
    a, b = (_rescaled(side, scale, target, wide.TOWARDS_ZERO) for side in (left, right))
    b = b if op == "+" else call(PAIR, wide.negated_if, compute(BOOL, "True"), b)
    total = call(PAIR, wide.wide_sum, a, b)
    if digits > WIDE_DIGITS:
        total = require(total, call(BOOL, wide.wide_sum_overflows, a, b), unfit(target))
    return _fitted(total, digits, target)


def product(left: Term, right: Term, target: pa.DataType) -> Term:
    """Rounded to the scale of `target`, which is no more than the two scales together."""
    excess = digits_of(left.type)[1] + digits_of(right.type)[1] - target.scale
    if not excess:
        return to_decimal(arithmetic("*", left, right), target, strict=True)
    return _scaled(_pair(left), _pair(right), _checked_power(excess), target)


def quotient(left: Term, right: Term, target: pa.DataType) -> Term:
    """Rounded to the scale of `target`. It means nothing where `right` is 0."""
    factor = _checked_power(target.scale - digits_of(left.type)[1] + digits_of(right.type)[1])
    return _scaled(_pair(left), factor, _pair(right), target)


def remainder(left: Term, right: Term, target: pa.DataType) -> Term:
    """`target` has the larger of the two scales. It means nothing where `right` is 0."""
    a, b = (_rescaled(side, target.scale, target, wide.TOWARDS_ZERO) for side in (left, right))
    return _as(call(PAIR, wide.wide_remainder, a, b, costly=True), target)


def _checked_power(exponent: int) -> Term:
    if not 0 <= exponent <= WIDE_DIGITS:
        raise ExpressionError("these decimals have too many places. Cast one to a smaller scale")
    return _power(exponent)


def _scaled(left: Term, right: Term, divisor: Term, target: pa.DataType) -> Term:
    return _fitted(call(PAIR, wide.scaled_quotient, left, right, divisor, costly=True), WIDE_DIGITS + 1, target)


def checked(term: Term) -> Term:
    """Return a decimal of 38 digits, with a fault where its two words hold more."""
    return _fitted(term, WIDE_DIGITS + 1, term.type)


def order(left: Term, right: Term) -> Term:
    """Return a number that is negative, 0 or positive as `left` is less than `right`, equal or greater."""
    finer = digits_of(right.type)[1] - digits_of(left.type)[1]
    if finer < 0:
        return compute(INT64, "-{0}", order(right, left))
    if finer == 0:
        return call(INT64, wide.compare_wide, _pair(left), _pair(right))
    return call(INT64, wide.compare_wide_scaled, _pair(left), _power(finer), _pair(right))


def negated(term: Term) -> Term:
    return _as(call(PAIR, wide.negated_if, compute(BOOL, "True"), _pair(term)), term.type)


def absolute(term: Term) -> Term:
    return _as(call(PAIR, wide.magnitude, _pair(term)), term.type)


def rounded(term: Term, places: int, mode: int, target: pa.DataType) -> Term:
    """`target` has the term's scale."""
    whole, scale = digits_of(term.type)
    if places >= scale:
        return _as(_pair(term), target)
    units = call(PAIR, wide.wide_product, _rescaled(term, places, target, mode), _power(scale - places))
    return _fitted(units, whole + 1 + scale, target)


def shortened(term: Term, places: int, mode: int, target: pa.DataType) -> Term:
    """Round to fewer places, which may be negative. `target` has that scale, or else 0."""
    whole, scale = digits_of(term.type)
    if scale - places > WIDE_DIGITS:
        return _as(compute(PAIR, "({0}[0] & 0, 0)", _pair(term)), target)
    units = _rescaled(term, places, target, mode)
    if places < 0:
        units = _product(units, _power(-places), whole + 1, target)
    return _fitted(units, whole + 1 + target.scale, target)


def to_decimal(term: Term, target: pa.DataType, strict: bool) -> Term:
    """From an integer or a decimal. Rounds half away from zero, as SQL does."""
    whole, scale = digits_of(term.type)
    units = _rescaled(term, target.scale, target, wide.HALF_AWAY_FROM_ZERO, strict)
    return _fitted(units, whole + target.scale + (target.scale < scale), target, strict)


def to_integer(term: Term, target: pa.DataType, strict: bool) -> Term:
    whole = _rescaled(term, 0, target, wide.TOWARDS_ZERO)
    if target == UINT64:
        return require(compute(UINT64, "{0}[0]", whole), compute(BOOL, "{0}[1] != 0", whole), unfit(target), strict)
    word = compute(INT64, "{0}[0]", whole)
    if digits_of(term.type)[0] > WORD_DIGITS:
        word = require(word, compute(BOOL, "{0}[1] != {0}[0] >> 63", whole), unfit(target), strict)
    return narrow(word, target, strict)


def to_float(term: Term) -> Term:
    if term.type.precision <= _EXACT_IN_FLOAT_DIGITS:
        return compute(FLOAT64, f"float({{0}}) / 1e{term.type.scale}", term)
    return call(FLOAT64, wide.nearest_float, _pair(term), _power(term.type.scale), costly=True)


def cast(term: Term, target: pa.DataType, strict: bool) -> Term | None:
    """Return None for a cast that is left to Arrow."""
    exact = term.family in (Family.INTEGER, Family.DECIMAL) and is_usual(term.type)
    if exact and pa.types.is_decimal(target) and is_usual(target):
        return to_decimal(term, target, strict)
    if exact and term.family is Family.DECIMAL and pa.types.is_integer(target):
        return to_integer(term, target, strict)
    return to_float(term) if exact and term.family is Family.DECIMAL and target == FLOAT64 else None
