"""Casts to and from text, and decimals."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.expr.host.times import within_years
from streamgpu.expr.types import INSTANTS, MAX_DECIMAL_DIGITS, Family, bounds, digits_of, family_of

DECIMAL_OPERATORS = {"+": "add", "-": "subtract", "*": "multiply"}

_WIDEST_DIGITS = 2 * MAX_DECIMAL_DIGITS
_FRACTION = r"(\d+\.?\d*|\.\d+)"
_SPELLINGS = {
    Family.INTEGER: r"^[+-]?0*\d{1,20}$",
    Family.FLOAT: rf"(?i)^[+-]?({_FRACTION}(e[+-]?\d+)?|inf|infinity|nan)$",
    Family.DECIMAL: rf"(?i)^[+-]?{_FRACTION}(e[+-]?\d{{1,2}})?$",
    Family.BOOL: r"(?i)^(true|false|1|0)$",
    Family.TIME: r"^([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d{1,9})?)?$",
}


def cast(array: pa.Array, target: pa.DataType) -> pa.Array:
    source, family = family_of(array.type), family_of(target)
    if source is Family.TEXT and family in _SPELLINGS:
        # Arrow fails a whole array for one bad value, so those that it would refuse are made null first.
        array = pc.if_else(pc.match_substring_regex(array, _SPELLINGS[family]), array, None)
        if family is Family.INTEGER:
            array = pc.replace_substring_regex(array, r"^([+-]?)0+(\d)", r"\1\2").cast(pa.decimal128(20))
            source = Family.DECIMAL
    if source is Family.DECIMAL and family is Family.INTEGER:
        return _decimal_to_integer(array, target)
    if source is Family.DECIMAL and family is Family.FLOAT:
        array = array.cast(pa.large_string())  # Arrow's direct conversion can be one bit from the nearest float.
    if family is Family.DECIMAL:
        return _to_decimal(array, target)
    if family is Family.TEXT and source in INSTANTS:
        array = within_years(array)
    if family is Family.TEXT and source is Family.FLOAT:
        return pc.replace_substring_regex(array.cast(pa.large_string()), r"^(-?\d+)$", r"\1.0")
    return _or_null(lambda part: part.cast(target), target, array)


def _decimal_to_integer(array: pa.Array, target: pa.DataType) -> pa.Array:
    whole = array.cast(pa.decimal256(_WIDEST_DIGITS), safe=False)
    low, high = (pa.scalar(limit, whole.type) for limit in bounds(target))
    return pc.if_else(pc.and_(pc.greater_equal(whole, low), pc.less_equal(whole, high)), whole, None).cast(target)


def _to_decimal(array: pa.Array, target: pa.DataType) -> pa.Array:
    """Rounds half away from zero, as SQL does, where Arrow would refuse to lose a digit."""

    def convert(part: pa.Array) -> pa.Array:
        if family_of(part.type) is Family.TEXT:
            part = part.cast(pa.decimal256(_WIDEST_DIGITS - 1, max(target.scale, MAX_DECIMAL_DIGITS - 1)))
        elif pa.types.is_integer(part.type) or pa.types.is_boolean(part.type):
            part = (part.cast(pa.int8()) if pa.types.is_boolean(part.type) else part).cast(pa.decimal256(20))
        if pa.types.is_decimal(part.type) and part.type.scale > target.scale:
            wide = part.cast(pa.decimal256(_WIDEST_DIGITS, part.type.scale))
            part = pc.round(wide, target.scale, "half_towards_infinity")
        return part.cast(target)

    return _or_null(convert, target, array)


def decimal_arithmetic(left: pa.Array, right: pa.Array, op: str, target: pa.DataType) -> pa.Array:
    """Works on whole numbers of the last digit in 256 bits, which hold any sum or product of two of 38 digits."""
    scales = [getattr(side.type, "scale", 0) for side in (left, right)]
    if op != "*":
        scales = [target.scale] * 2
    # Arrow refuses a result whose type would have over 76 digits, and never checks a value against its type.
    a, b = (
        side.cast(pa.decimal256(_WIDEST_DIGITS, scale)).view(pa.decimal256(1))
        for side, scale in zip((left, right), scales, strict=True)
    )
    exact = pc.call_function(DECIMAL_OPERATORS[op], [a, b]).view(pa.decimal256(_WIDEST_DIGITS))
    limit = pa.scalar(10**target.precision, exact.type)
    fitting = pc.if_else(pc.less(pc.abs(exact), limit), exact, None)
    return fitting.cast(pa.decimal128(target.precision)).view(target)


def compare_decimals(left: pa.Array, right: pa.Array, name: str) -> pa.Array:
    """Arrow would look for a common type of 38 digits, and there may be none."""
    sides = (side.cast(pa.decimal256(sum(digits_of(side.type)), digits_of(side.type)[1])) for side in (left, right))
    return pc.call_function(name, list(sides))


def decimal_function(array: pa.Array, name: str, **options: Any) -> pa.Array:
    wide = array.cast(pa.decimal256(_WIDEST_DIGITS, array.type.scale))
    function = partial(getattr(pc, name), **options)
    return _or_null(lambda part: function(part).cast(array.type), array.type, wide)


def _or_null(convert: Callable[[pa.Array], pa.Array], target: pa.DataType, array: pa.Array) -> pa.Array:
    """Find by halving the values that Arrow refuses, and give null for them."""
    try:
        return convert(array)
    except pa.ArrowInvalid:
        if len(array) == array.null_count:
            raise  # No value is to blame, so the types are.
        if len(array) == 1:
            return pa.nulls(1, target)
    half = len(array) // 2
    return pa.concat_arrays([_or_null(convert, target, part) for part in (array[:half], array[half:])])
