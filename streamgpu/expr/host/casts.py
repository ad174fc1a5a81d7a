"""Casts to and from text, and decimals."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.expr.host.spellings import parse
from streamgpu.expr.host.times import formatter, within_years
from streamgpu.expr.types import MAX_DECIMAL_DIGITS, Family, bounds, digits_of, family_of

_WIDEST_DIGITS = 2 * MAX_DECIMAL_DIGITS
_FRACTION = r"(\d+\.?\d*|\.\d+)"
_SPELLINGS = {
    Family.INTEGER: r"^[+-]?0*\d{1,20}$",
    Family.FLOAT: rf"(?i)^[+-]?({_FRACTION}(e[+-]?\d+)?|inf|infinity|nan)$",
    Family.DECIMAL: r"(?i)^[+-]?(\d{1,38}(\.\d{0,38})?|\.\d{1,38})(e[+-]?[0-2]?\d)?$",
}
_TAIL = r"[\x80-\xBF]"
_UTF8 = (
    rf"^([\x00-\x7F]|[\xC2-\xDF]{_TAIL}|(\xE0[\xA0-\xBF]|\xED[\x80-\x9F]|[\xE1-\xEC\xEE\xEF]{_TAIL}){_TAIL}"
    rf"|(\xF0[\x90-\xBF]|\xF4[\x80-\x8F]|[\xF1-\xF3]{_TAIL}){_TAIL}{_TAIL})*$"
)


def cast(array: pa.Array, target: pa.DataType) -> pa.Array:
    source, family = family_of(array.type), family_of(target)
    if source is Family.TEXT and family in (Family.BOOL, Family.TIMESTAMP, Family.TIME):
        return parse(array, target)
    if source is Family.TEXT and family is Family.DATE:
        dates = parse(array, target)
        if dates.null_count == array.null_count:
            return dates
        return pc.coalesce(dates, within_years(parse(array, pa.timestamp("s"))).cast(target))  # A time loses its clock.
    if source is Family.TEXT and family in _SPELLINGS:
        # Arrow fails a whole array for one bad value, so those that it would refuse are made null first.
        array = pc.if_else(pc.match_substring_regex(array, _SPELLINGS[family]), array, None)
        if family is Family.INTEGER:
            array = pc.replace_substring_regex(array, r"^([+-]?)0+(\d)", r"\1\2").cast(pa.decimal128(20))
            source = Family.DECIMAL
    if source is Family.BINARY and family is Family.TEXT:
        array = pc.if_else(pc.match_substring_regex(array, _UTF8), array, None)
    if source is Family.DECIMAL and family is Family.INTEGER:
        return _decimal_to_integer(array, target)
    if source is Family.DECIMAL and family is Family.FLOAT:
        array = array.cast(pa.large_string())  # Arrow's direct conversion can be one bit from the nearest float.
    if family is Family.DECIMAL:
        return _to_decimal(array, target)
    if family is Family.TEXT and source is Family.TIMESTAMP:
        return formatter("%F %T%.f%:z" if array.type.tz else "%F %T%.f", array.type)(array)
    if family is Family.TEXT and source is Family.DATE:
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
    source, (whole, scale) = family_of(array.type), digits_of(target)
    if source in (Family.TEXT, Family.INTEGER, Family.FLOAT, Family.DECIMAL):
        size = pc.abs(array.cast(pa.float64(), safe=False))
        # This leaves only values at the very limit for the slow search. A NaN is not less than anything.
        array = pc.if_else(pc.less_equal(size, 10.0**whole * (1 + 1e-12)), array, None)
    if source is Family.TEXT:
        # Cutting off the digits after the next one does not change which way it rounds.
        array = array.cast(pa.decimal256(_WIDEST_DIGITS, scale + 1), safe=False)
    elif source in (Family.INTEGER, Family.BOOL):
        array = (array.cast(pa.int8()) if source is Family.BOOL else array).cast(pa.decimal256(20))
    elif source is Family.FLOAT:
        array = array.cast(pa.float64())

    def convert(part: pa.Array) -> pa.Array:
        if pa.types.is_decimal(part.type) and part.type.scale > scale:
            part = pc.round(part.cast(pa.decimal256(_WIDEST_DIGITS, part.type.scale)), scale, "half_towards_infinity")
        return part.cast(target)

    return _or_null(convert, target, array)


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
