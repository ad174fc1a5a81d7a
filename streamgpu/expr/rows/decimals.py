"""Integers of 128 bits, as the low word and the high word, for decimals. Each function is safe on any words."""

from streamgpu.expr.rows.intrinsics import choose
from streamgpu.expr.rows.numbers import compare_ints, compare_unsigned
from streamgpu.kernels.lang import (
    INT_MAX,
    below,
    float_from_bits,
    inline,
    leading_zeros,
    multiply_high,
    outline,
    shift_right,
)

Wide = tuple[int, int]

TOWARDS_ZERO, FLOOR, CEIL, HALF_TO_EVEN, HALF_AWAY_FROM_ZERO = range(5)
_EXACT_IN_FLOAT = 1 << 53
_EXPONENT_BIAS = 1023


@inline
def widen(value: int) -> Wide:
    return value, value >> 63


@inline
def wide_sum(left: Wide, right: Wide) -> Wide:
    low = left[0] + right[0]
    return low, left[1] + right[1] + choose(below(low, left[0]), 1, 0)


@inline
def wide_sum_overflows(left: Wide, right: Wide) -> bool:
    high = wide_sum(left, right)[1]
    return (left[1] ^ high) & (right[1] ^ high) < 0


@inline
def negated_if(condition: bool, value: Wide) -> Wide:
    flip = choose(condition, -1, 0)
    return wide_sum((value[0] ^ flip, value[1] ^ flip), (flip & 1, 0))


@inline
def magnitude(value: Wide) -> Wide:
    return negated_if(value[1] < 0, value)


@inline
def wide_product(left: Wide, right: Wide) -> Wide:
    return left[0] * right[0], multiply_high(left[0], right[0]) + left[0] * right[1] + left[1] * right[0]


@inline
def wide_product_overflows(left: Wide, right: Wide) -> bool:
    a, b = magnitude(left), magnitude(right)
    cross = a[0] * b[1] + a[1] * b[0]  # One of the two is 0, unless it overflows in any case.
    high = multiply_high(a[0], b[0]) + cross
    beyond = multiply_high(a[0], b[1]) | multiply_high(a[1], b[0])
    return ((a[1] != 0) & (b[1] != 0)) | (beyond != 0) | below(high, cross) | (high < 0)


@inline
def compare_wide(left: Wide, right: Wide) -> int:
    return choose(left[1] == right[1], compare_unsigned(left[0], right[0]), compare_ints(left[1], right[1]))


@inline
def compare_wide_scaled(left: Wide, factor: Wide, right: Wide) -> int:
    """`left * factor` with `right`, though the product may not fit."""
    order = compare_wide(wide_product(left, factor), right)
    return choose(wide_product_overflows(left, factor), choose(left[1] < 0, -1, 1), order)


@inline
def _is_below(left: Wide, right: Wide) -> bool:
    return below(left[1], right[1]) | ((left[1] == right[1]) & below(left[0], right[0]))


@inline
def reaches(value: Wide, limit: Wide) -> bool:
    return not _is_below(magnitude(value), limit)


@inline
def _doubled(value: Wide, bit: int) -> Wide:
    return value[0] << 1 | bit, value[1] << 1 | shift_right(value[0], 63)


@inline
def _bit_length(value: Wide) -> int:
    return choose(value[1] != 0, 128 - leading_zeros(value[1]), 64 - leading_zeros(value[0]))


@inline
def _long_division(rest: Wide, number: Wide, bits: int, divisor: Wide) -> tuple[int, int, int, int]:
    """Divide `rest` followed by the low `bits` of `number`. `rest` is below the divisor."""
    quotient = widen(0)
    for bit in range(bits - 1, -1, -1):
        rest = _doubled(rest, choose(bit < 64, number[0], number[1]) >> (bit & 63) & 1)
        goes = not _is_below(rest, divisor)
        if goes:
            rest = wide_sum(rest, negated_if(True, divisor))
        quotient = _doubled(quotient, choose(goes, 1, 0))
    return quotient[0], quotient[1], rest[0], rest[1]


def _divide(number: Wide, divisor: Wide) -> tuple[int, int, int, int]:
    """Return the quotient's words and the remainder's. Neither number is negative, and the divisor is not 0."""
    if (number[1] | divisor[1] == 0) & (number[0] | divisor[0] >= 0):
        return number[0] // divisor[0], 0, number[0] % divisor[0], 0
    return _long_division(widen(0), number, _bit_length(number), divisor)


def rounded_quotient(value: Wide, divisor: Wide, mode: int) -> Wide:
    low, high, rest_low, rest_high = _divide(magnitude(value), divisor)
    negative, twice = value[1] < 0, _doubled((rest_low, rest_high), 0)
    if mode >= HALF_TO_EVEN:
        tie_goes_up = (mode == HALF_AWAY_FROM_ZERO) | (low & 1 != 0)
        up = _is_below(divisor, twice) | (tie_goes_up & (not _is_below(twice, divisor)))
    else:
        up = (rest_low | rest_high != 0) & (mode == choose(negative, FLOOR, CEIL))
    return negated_if(negative, wide_sum((low, high), (choose(up, 1, 0), 0)))


@inline
def _full_product(left: int, right: int) -> Wide:
    return left * right, multiply_high(left, right)


@outline
def _divide_product(left: Wide, right: Wide, divisor: Wide) -> tuple[int, int, int, int]:
    """Like `_divide`, for a product of up to 256 bits. The quotient is negative if it does not fit."""
    if not wide_product_overflows(left, right):
        return _divide(wide_product(left, right), divisor)
    low = _full_product(left[0], right[0])
    cross = wide_sum(_full_product(left[0], right[1]), _full_product(left[1], right[0]))
    middle = wide_sum(cross, (low[1], 0))
    rest = wide_sum(_full_product(left[1], right[1]), (middle[1], 0))
    if not _is_below(rest, divisor):
        return -1, -1, 0, 0
    return _long_division(rest, (low[0], middle[0]), 128, divisor)


@inline
def _divisor(value: Wide) -> Wide:
    """Its magnitude, or 1 in place of one that no decimal has, or of 0."""
    size = magnitude(value)
    unfit = (size[0] | size[1] == 0) | (size[1] < 0)
    return choose(unfit, 1, size[0]), choose(unfit, 0, size[1])


@outline
def scaled_quotient(left: Wide, right: Wide, divisor: Wide) -> Wide:
    """`left * right / divisor`, rounded half away from zero. One that does not fit has over 38 digits."""
    size = _divisor(divisor)
    low, high, rest_low, rest_high = _divide_product(magnitude(left), magnitude(right), size)
    if high < 0:
        return 0, INT_MAX
    up = not _is_below(_doubled((rest_low, rest_high), 0), size)
    return negated_if((left[1] ^ right[1] ^ divisor[1]) < 0, wide_sum((low, high), (choose(up, 1, 0), 0)))


def wide_remainder(value: Wide, divisor: Wide) -> Wide:
    """With the sign of `value`."""
    _, _, low, high = _divide(magnitude(value), _divisor(divisor))
    return negated_if(value[1] < 0, (low, high))


def nearest_float(value: Wide, divisor: Wide) -> float:
    """The float that is nearest to the quotient."""
    number = magnitude(value)
    if (number[1] | divisor[1] == 0) & below(number[0] | divisor[0], _EXACT_IN_FLOAT):
        return float(value[0]) / float(divisor[0])
    exponent = _bit_length(number) - _bit_length(divisor)
    for _ in range(exponent):
        divisor = _doubled(divisor, 0)
    for _ in range(-exponent):
        number = _doubled(number, 0)
    bits = 0
    for _ in range(62):
        goes = not _is_below(number, divisor)
        if goes:
            number = wide_sum(number, negated_if(True, divisor))
        bits, number = bits << 1 | choose(goes, 1, 0), _doubled(number, 0)
    # What is left is kept as a sticky bit, so that the value is rounded once.
    size = float(bits | choose(number[0] | number[1] != 0, 1, 0)) * float_from_bits(
        _EXPONENT_BIAS + exponent - 61 << 52
    )
    return -size if value[1] < 0 else size
