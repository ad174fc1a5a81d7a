"""Arithmetic and comparison. Each function is safe on any words. `compare_...` gives a negative, 0 or a positive."""

import math

from streamgpu.expr.rows.intrinsics import choose, choose_float, floor, fmod, rint
from streamgpu.kernels.lang import INT_MAX, INT_MIN, below, float_bits, inline, multiply_high, shift_right

TWO_TO_52 = float(1 << 52)
TWO_TO_63 = float(1 << 63)
NAN_KEY = INT_MAX


@inline
def add_overflows(left: int, right: int) -> bool:
    total = left + right
    return (left ^ total) & (right ^ total) < 0


@inline
def subtract_overflows(left: int, right: int) -> bool:
    return (left ^ right) & (left ^ (left - right)) < 0


@inline
def multiply_overflows(left: int, right: int) -> bool:
    """The signed upper word of the product must be all copies of the lower word's sign."""
    correction = ((left >> 63) & right) + ((right >> 63) & left)
    return multiply_high(left, right) - correction != (left * right) >> 63


@inline
def divide_overflows(left: int, right: int) -> bool:
    return (left == INT_MIN) & (right == -1)


@inline
def floor_divide(left: int, right: int) -> int:
    return left // choose((right == 0) | divide_overflows(left, right), 1, right)


@inline
def modulo(left: int, right: int) -> int:
    return left % choose((right == 0) | (right == -1), 1, right)


def power(base: int, exponent: int) -> int:
    result = 1
    while exponent > 0:
        result *= choose(exponent & 1 != 0, base, 1)
        base *= base
        exponent >>= 1
    return result


def power_overflows(base: int, exponent: int) -> bool:
    result, overflows = 1, False
    while exponent > 0:
        factor = choose(exponent & 1 != 0, base, 1)
        overflows |= multiply_overflows(result, factor) | ((exponent > 1) & multiply_overflows(base, base))
        result *= factor
        base *= base
        exponent >>= 1
    return overflows


def modulo_float(left: float, right: float) -> float:
    rest = fmod(left, right)
    if rest == 0.0:
        return math.copysign(0.0, right)
    return rest + right if (rest < 0.0) != (right < 0.0) else rest


def floor_divide_float(left: float, right: float) -> float:
    """As Python does it, so that it agrees with the remainder: 1 // 0.1 is 9."""
    rest = fmod(left, right)
    quotient = (left - rest) / right
    if (rest != 0.0) & ((rest < 0.0) != (right < 0.0)):
        quotient -= 1.0
    if quotient == 0.0:
        return math.copysign(0.0, left / right)
    whole = floor(quotient)
    return whole + 1.0 if quotient - whole > 0.5 else whole


@inline
def round_half_to_even(value: float, scale: float) -> float:
    scaled = value * scale
    return choose_float(abs(scaled) < TWO_TO_52, rint(scaled) / scale, value)


@inline
def round_half_away_from_zero(value: float, scale: float) -> float:
    scaled = abs(value * scale)
    whole = floor(scaled)
    whole += choose_float(scaled - whole >= 0.5, 1.0, 0.0)
    return choose_float(scaled < TWO_TO_52, math.copysign(whole / scale, value), value)


@inline
def sign_float(value: float) -> float:
    return choose_float(value > 0.0, 1.0, choose_float(value < 0.0, -1.0, value))


@inline
def unsigned_to_float(value: int) -> float:
    # The bit that halving loses is kept as a sticky one, so that the value is rounded once.
    return choose_float(value < 0, 2.0 * float(shift_right(value, 1) | (value & 1)), float(value))


@inline
def fits_int(value: float) -> bool:
    return (value >= -TWO_TO_63) & (value < TWO_TO_63)


@inline
def fits_unsigned(value: float) -> bool:
    return (value > -1.0) & (value < 2.0 * TWO_TO_63)


@inline
def float_to_int(value: float) -> int:
    return int(choose_float(fits_int(value), value, 0.0))


@inline
def float_to_unsigned(value: float) -> int:
    return choose(value < TWO_TO_63, float_to_int(value), float_to_int(value - TWO_TO_63) ^ INT_MIN)


@inline
def compare_ints(left: int, right: int) -> int:
    return choose(left < right, -1, left > right)


@inline
def compare_unsigned(left: int, right: int) -> int:
    return choose(below(left, right), -1, left != right)


@inline
def compare_unsigned_int(left: int, right: int) -> int:
    return choose((left < 0) | (right < 0), 1, compare_ints(left, right))


@inline
def compare_scaled(left: int, factor: int, right: int) -> int:
    """`left * factor` with `right`, though the product may not fit."""
    whole = right // factor
    return choose(left == whole, choose(right % factor == 0, 0, -1), compare_ints(left, whole))


@inline
def compare_floats(left: float, right: float) -> int:
    """NaN is the largest, and equals itself."""
    return choose(left < right, -1, left > right) + choose(left != left, 1, 0) - choose(right != right, 1, 0)


@inline
def compare_int_float(left: int, right: float) -> int:
    """Exact, where converting `left` would round it."""
    whole = float_to_int(right)
    order = choose(left == whole, compare_floats(float(whole), right), compare_ints(left, whole))
    return choose(fits_int(right), order, choose(right < 0.0, 1, -1))


@inline
def compare_unsigned_float(left: int, right: float) -> int:
    return compare_int_float(left & INT_MAX, choose_float(left < 0, right - TWO_TO_63, right))


@inline
def float_key(value: float) -> int:
    """An int that is the same for floats that are equal: both zeros, and all NaNs."""
    return choose(value != value, NAN_KEY, choose(value == 0.0, 0, float_bits(value)))


@inline
def quotient(left: int, right: int) -> int:
    """Rounded towards zero, as in SQL."""
    return floor_divide(left, right) + choose(((left ^ right) < 0) & (modulo(left, right) != 0), 1, 0)


@inline
def remainder(left: int, right: int) -> int:
    """With the sign of `left`, as in SQL."""
    rest = modulo(left, right)
    return rest - choose(((left ^ right) < 0) & (rest != 0), right, 0)


def round_as_written(value: float, up: float, down: float, half: float) -> float:
    """Round to a multiple of `down / up`, away from zero if `half` is 0.5 and towards it if that is 1.

    It goes by the float's shortest digits, so 2.675 is a tie, though the float is a little less.
    """
    size = abs(value)
    whole = floor(size * up / down)
    whole -= choose_float(whole * down / up > size, 1.0, 0.0)
    whole += choose_float((whole + half) * down / up <= size, 1.0, 0.0)
    return choose_float(whole < TWO_TO_52, math.copysign(whole * down / up, value) + 0.0, value)
