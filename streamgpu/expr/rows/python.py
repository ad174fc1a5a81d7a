"""What users' functions need beyond expressions' own, with Python's meanings. Each is safe on any words."""

import math

from streamgpu.expr.rows.intrinsics import choose, choose_float
from streamgpu.expr.rows.text import View, count_chars, same_bytes, skip_chars
from streamgpu.kernels.lang import Longs, address_of, atomic_load, bytes_at, inline

_LAST_BIT = 63
_PAYLOAD_BITS, _PAYLOAD_MASK = 6, 0x3F


@inline
def none_failed_before(errors: Longs, word: int) -> bool:
    """Whether the launch has no error below `word`. If it has, later rows can be skipped, since the batch fails."""
    return address_of(errors) == 0 or atomic_load(errors, 0) >= word


@inline
def shift_count(bits: int) -> int:
    return choose(bits > _LAST_BIT, _LAST_BIT, bits & _LAST_BIT)


@inline
def shift_overflows(value: int, bits: int) -> bool:
    count = shift_count(bits)
    return ((value << count) >> count != value) | ((bits > _LAST_BIT) & (value != 0))


def hypotenuse(x: float, y: float) -> float:
    """With no overflow on the way."""
    x, y = abs(x), abs(y)
    large, small = choose_float(x < y, y, x), choose_float(x < y, x, y)
    if x == math.inf or y == math.inf:
        return math.inf
    if small == 0.0:
        return large
    ratio = small / large
    return large * math.sqrt(1.0 + ratio * ratio)


def code_point(text: View) -> int:
    """Of a string of one character."""
    if text[1] == 0:
        return 0
    data = bytes_at(text[0])
    point = data[0] & choose(text[1] == 1, 0x7F, 0x7F >> shift_count(text[1]))
    for at in range(1, text[1]):
        point = point << _PAYLOAD_BITS | data[at] & _PAYLOAD_MASK
    return point


def find_bytes(text: View, part: View, at: int) -> int:
    while at + part[1] <= text[1]:
        if same_bytes(text[0] + at, part[0], part[1]):
            return at
        at += 1
    return -1


def find_part(text: View, part: View) -> int:
    at = find_bytes(text, part, 0)
    return at if at < 0 else count_chars((text[0], at))


def count_parts(text: View, part: View) -> int:
    if part[1] == 0:
        return count_chars(text) + 1
    count, at = 0, find_bytes(text, part, 0)
    while at >= 0:
        count, at = count + 1, find_bytes(text, part, at + part[1])
    return count


def slice_between(text: View, start: int, stop: int) -> View:
    """`text[start:stop]`."""
    chars = count_chars(text) if (start < 0) | (stop < 0) else 0
    first = skip_chars(text, 0, choose(start < 0, start + chars, start))
    end = skip_chars(text, 0, choose(stop < 0, stop + chars, stop))
    return text[0] + first, choose(end > first, end - first, 0)


def char_at(text: View, index: int) -> View:
    """`text[index]`, or an empty string if there is none."""
    if index < 0:
        index += count_chars(text)
    first = skip_chars(text, 0, index)
    return text[0] + first, choose(index < 0, 0, skip_chars(text, first, 1) - first)
