"""Reads well-formed JSON numbers of any length, correctly rounded as floats.

A float is first estimated from its leading 19 digits times the leading 64 bits of a power of ten, which settles the
rounding unless the estimate is within its error of halfway between two floats. That happens for about one number in a
thousand, and then the number is compared, digit by digit, with the exact decimal expansion of the halfway point.
"""

import functools
from typing import Any

import numpy as np

from streamgpu.formats.json.records import SAFE_DIGITS, read_digits
from streamgpu.formats.json.scan import skip_digits
from streamgpu.formats.json.tokens import DOT, MINUS, ZERO
from streamgpu.kernels.lang import (
    Bytes,
    Longs,
    address_of,
    below,
    float_bits,
    float_from_bits,
    inline,
    leading_zeros,
    longs_at,
    multiply_high,
    outline,
    scratch,
    shift_right,
)

# Beyond these powers of ten, any 19 digits make a float64 that is zero, or too large.
_LEAST_POWER, _MOST_POWER = -342, 308
_HUGE_EXPONENT = 1 << 40
_LIMB_DIGITS = 9
_LIMB = 10**_LIMB_DIGITS


@functools.cache
def powers_of_ten() -> Any:
    """The leading 64 bits of each power of ten, rounded down."""
    scaled = [(10 ** max(power, 0) << 1280) // 10 ** max(-power, 0) for power in range(_LEAST_POWER, _MOST_POWER + 1)]
    return np.array([value >> value.bit_length() - 64 for value in scaled], np.uint64)


@inline
def _log2_of_ten_to(power: int) -> int:
    """Rounded down; exact over the table's range."""
    return power * 217_706 >> 16


@inline
def _shape(data: Bytes, at: int, stop: int) -> tuple[int, int, int]:
    """Of a number with no sign: where its whole part ends, where its digits end, and its exponent."""
    point = last = skip_digits(data, at, stop)
    if point < stop and data[point] == DOT:
        last = skip_digits(data, point + 1, stop)
    at, exponent = last + 1, 0
    while at < stop:
        if data[at] >= ZERO:
            exponent = min(10 * exponent + data[at] - ZERO, _HUGE_EXPONENT)
        at += 1
    return point, last, -exponent if data[last + 1] == MINUS else exponent


@inline
def _significant(data: Bytes, at: int, point: int, last: int) -> tuple[int, int]:
    """Where the first digit that is not 0 is (`last` if none), and how many places it stands before the point."""
    while at < last and data[at] <= ZERO:
        at += 1
    return at, point - at + (at > point)


@inline
def _next_digit(data: Bytes, at: int, last: int) -> tuple[int, int]:
    """The digit at `at` or after the point there, and the place after it. Zeros follow the last."""
    if at >= last:
        return 0, at
    at += data[at] == DOT
    return data[at] - ZERO, at + 1


@inline
def _any_more(data: Bytes, at: int, last: int) -> bool:
    return _significant(data, at, at, last)[0] < last


@outline
def would_round(data: Bytes, at: int, stop: int) -> bool:
    """Whether a float64 would lose some of the digits of a number with no sign, which was so never a float itself.

    One with an exponent is taken for a float. So is one of 16 or 17 digits with a long fraction, as printers of floats
    do not all choose the nearest last digit.
    """
    point, last, _ = _shape(data, at, stop)
    if last != stop or stop - at < 16:
        return False
    while last > point + 1 and data[last - 1] == ZERO:
        last -= 1
    first, places = _significant(data, at, point, last)
    decimals = max(last - point - 1, 0)
    if places + decimals > 17 or (places > 15 and read_digits(data, first, point) >= 1 << 53):
        return True
    if places + decimals <= 15 or not 0 < decimals <= 6:
        return False
    whole, fraction = float(read_digits(data, first, point)), float(read_digits(data, point + 1, last))
    scale = float(_power_of_ten(decimals))
    return abs((whole + fraction / scale - whole) * scale - fraction) > 0.5


@inline
def _power_of_ten(exponent: int) -> int:
    power = 1
    while exponent > 0:
        power, exponent = 10 * power, exponent - 1
    return power


@inline
def read_short(data: Bytes, at: int, stop: int, scale: int) -> int:
    """The short cut for money: a number with no sign times 10**scale, if that is whole and of 18 digits. Else -1."""
    point = skip_digits(data, at, stop)
    decimals = max(stop - point - 1, 0)
    if (point - at + scale > 18) | (decimals > scale) | (point == at):
        return -1
    value = read_digits(data, at, point) * _power_of_ten(scale)
    if point == stop:
        return value
    if data[point] != DOT or decimals == 0 or skip_digits(data, point + 1, stop) != stop:
        return -1
    return value + read_digits(data, point + 1, stop) * _power_of_ten(scale - decimals)


@outline
def _compare(data: Bytes, at: int, last: int, places: int, odd: int, twos: int) -> int:
    """The sign of 0.digits * 10**places - odd * 2**twos. The latter has at most 768 digits, and so 86 limbs."""
    limbs = longs_at(address_of(scratch()))
    limbs[0], limbs[1] = odd % _LIMB, odd // _LIMB
    count = 1 + (odd >= _LIMB)
    # Halving is multiplying by five and moving the point.
    base, times = (2, twos) if twos > 0 else (5, -twos)
    while times > 0:
        factor = 1
        while times > 0 and factor < _LIMB // 5:
            factor *= base
            times -= 1
        carry, index = 0, 0
        while index < count:
            product = limbs[index] * factor + carry
            carry = product // _LIMB
            limbs[index] = product - carry * _LIMB
            index += 1
        limbs[count] = carry
        count += carry != 0
    width, top = 0, limbs[count - 1]
    while top > 0:
        width += 1
        top //= 10
    difference = places - (width + _LIMB_DIGITS * (count - 1) + min(twos, 0))
    while difference == 0 and count > 0:
        count -= 1
        while width > 0:
            digit, at = _next_digit(data, at, last)
            difference = 10 * difference + digit
            width -= 1
        difference -= limbs[count]
        width = _LIMB_DIGITS
    return difference if difference != 0 else int(_any_more(data, at, last))


@inline
def read_float(data: Bytes, start: int, stop: int, precision: int, most: int, powers: Longs) -> int:
    """Round a number with no sign to `precision` bits. Return it as a float64's bits, or -1 if not below 2**most."""
    point, last, exponent = _shape(data, start, stop)
    decimals = max(last - point - 1, 0)
    if point - start + decimals <= SAFE_DIGITS:
        digits, power, error = read_digits(data, start, point), exponent - decimals, 2
        if decimals > 0:
            scale = shift_right(powers[decimals - _LEAST_POWER], 63 - _log2_of_ten_to(decimals))
            digits = digits * scale + read_digits(data, point + 1, last)
    else:
        at, places = _significant(data, start, point, last)
        # The digits that are left out are worth less than 8 more units of the estimate.
        digits, power, error = 0, exponent + places, 10
        while power > exponent + places - SAFE_DIGITS:
            digit, at = _next_digit(data, at, last)
            digits = 10 * digits + digit
            power -= 1
    if digits == 0 or power < _LEAST_POWER:
        return 0
    if power > _MOST_POWER:
        return -1

    # The number is at least `estimate` and below `estimate + error`, in units of 2**twos.
    zeros = leading_zeros(digits)
    estimate = shift_right(multiply_high(digits << zeros, powers[power - _LEAST_POWER]), 1)
    twos = _log2_of_ten_to(power) + 2 - zeros
    least = 3 - most - precision  # The exponent of the smallest subnormal.
    dropped = max(64 - leading_zeros(estimate) - precision, least - twos)
    if dropped > 63:
        return 0
    mantissa = estimate >> dropped
    twos += dropped
    excess = estimate - (mantissa << dropped) - (1 << dropped - 1)
    if below(-excess, error):
        at, places = _significant(data, start, point, last)
        excess = _compare(data, at, last, places + exponent, 2 * mantissa + 1, twos - 1)
    mantissa += (excess > 0) | (excess == 0) & mantissa
    if 64 - leading_zeros(mantissa) + twos > most:
        return -1
    # In two exact steps, as 2**twos itself may be subnormal.
    half = twos >> 1
    return float_bits(float(mantissa) * float_from_bits(half + 1023 << 52) * float_from_bits(twos - half + 1023 << 52))
