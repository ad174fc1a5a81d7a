"""Reads the numbers and times in CSV cells, in a kernel for the host, with the JSON decoder's own functions.

Arrow's casts would not do: they stop at the first bad value, take "0x10" and "007" for integers, and refuse a column
that has times with and without offsets.
"""

from streamgpu.formats.json.numbers import read_whole
from streamgpu.formats.json.table import TIMESTAMP
from streamgpu.formats.json.times import read_time
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Int32s, Longs, below, inline

PADDING = 16
"""How many bytes must follow the last cell."""

INTEGER, FRACTION = -1, -2
"""Forms of cell, beside JSON's forms of time. A FRACTION is only checked, and is left for Arrow to convert."""

NULL, VALUE, BAD = range(3)

_TAB, _SPACE, _PLUS, _MINUS, _DOT, _ZERO, _LOWER_E, _UPPER_E, _UPPER_N, _UPPER_A = b"\t +-.0eENA"
_SAFE_DIGITS = 18
_EXACT_IN_FLOAT = 1 << 53


@inline
def _digits(data: Bytes, at: int, stop: int) -> tuple[int, int]:
    """Return where they end, and their value, which wraps."""
    value = 0
    while at < stop and below(data[at] - _ZERO, 10):
        value = 10 * value + data[at] - _ZERO
        at += 1
    return at, value


@inline
def _is_number(data: Bytes, at: int, point: int, stop: int) -> bool:
    """Whether the digits from `at` to `point` are followed by nothing but a fraction and an exponent."""
    digits = point - at
    at = point
    if at < stop and data[at] == _DOT:
        at = _digits(data, at + 1, stop)[0]
        digits += at - point - 1
    if digits > 0 and at + 1 < stop and (data[at] == _LOWER_E or data[at] == _UPPER_E):
        first = at + 1 + (data[at + 1] == _PLUS or data[at + 1] == _MINUS)
        return first < stop and _digits(data, first, stop)[0] == stop
    return digits > 0 and at == stop


@inline
def _ends_whole(data: Bytes, at: int, stop: int) -> bool:
    """Whether a number's digits are followed by nothing, or by a point and zeros."""
    at += at < stop and data[at] == _DOT
    while at < stop and data[at] == _ZERO:
        at += 1
    return at == stop


@inline
def _read_number(data: Bytes, at: int, stop: int, form: int, most: int, least: int, exact: int) -> tuple[int, bool]:
    sign = data[at]
    at += sign == _MINUS or (sign == _PLUS and not exact)
    point, value = _digits(data, at, stop)
    if not _is_number(data, at, point, stop) or (exact and point - at > 1 and data[at] == _ZERO):
        return 0, False
    short = point - at <= _SAFE_DIGITS
    if form == FRACTION:
        return 0, not exact or (short and value <= _EXACT_IN_FLOAT) or not _ends_whole(data, point, stop)
    limit = -least if sign == _MINUS else most
    if point == stop and short:
        good = not below(limit, value)
    elif data[point] == _DOT and point + 1 < stop and not below(data[point + 1] - _ZERO, 10):
        good = False  # "1.e3", which JSON's reader does not expect.
    else:
        value, fault = read_whole(data, at, stop, limit)
        good = fault == 0
    return -value if sign == _MINUS else value, good


@kernel
def read_cells(
    rows: int,
    offsets: Int32s,
    data: Bytes,
    form: int,
    unit: int,
    most: int,
    least: int,
    exact: int,
    values: Longs,
    outcomes: Bytes,
) -> None:
    """`most` is unsigned. `exact` refuses what may not be meant as a number, or would not survive as one."""
    for row in range(rows):
        at, stop = offsets[row], offsets[row + 1]
        while at < stop and (data[at] == _SPACE or data[at] == _TAB):
            at += 1
        while at < stop and (data[stop - 1] == _SPACE or data[stop - 1] == _TAB):
            stop -= 1
        if at == stop or (stop - at == 2 and data[at] == _UPPER_N and data[at + 1] == _UPPER_A):
            values[row], outcomes[row] = 0, NULL
            continue
        value, good = 0, False
        if form >= 0:
            value, fault = read_time(data, at, stop, form, unit)
            good = fault == 0
        if form < 0 or (form == TIMESTAMP and not good and not exact):
            value, good = _read_number(data, at, stop, form, most, least, exact)
        values[row], outcomes[row] = value, VALUE if good else BAD
