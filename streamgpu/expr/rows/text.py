"""Strings as views: an address and a length in bytes. A null or dropped row has length 0, so any view is safe."""

from streamgpu.expr.rows.intrinsics import choose
from streamgpu.kernels.lang import Bytes, bytes_at, count_ones, inline, load8, trailing_zeros

View = tuple[int, int]

CONTINUATION_MASK = 0xC0
CONTINUATION = 0x80
_ONES = 0x0101010101010101
_LOW_BITS = 0x7F * _ONES


@inline
def same_bytes(left: int, right: int, count: int) -> bool:
    a, b, at = bytes_at(left), bytes_at(right), 0
    while at + 8 <= count and load8(a, at) == load8(b, at):
        at += 8
    while at < count and a[at] == b[at]:
        at += 1
    return at == count


def text_equals(left: View, right: View) -> bool:
    return left[1] == right[1] and same_bytes(left[0], right[0], left[1])


def compare_text(left: View, right: View) -> int:
    """By bytes, which for UTF-8 is by code points."""
    a, b = bytes_at(left[0]), bytes_at(right[0])
    shared, at = choose(left[1] < right[1], left[1], right[1]), 0
    while at < shared and a[at] == b[at]:
        at += 1
    return a[at] - b[at] if at < shared else left[1] - right[1]


def starts_with(text: View, prefix: View) -> bool:
    return text[1] >= prefix[1] and same_bytes(text[0], prefix[0], prefix[1])


def ends_with(text: View, suffix: View) -> bool:
    return text[1] >= suffix[1] and same_bytes(text[0] + text[1] - suffix[1], suffix[0], suffix[1])


@inline
def find_from(text: View, part: View, at: int) -> int:
    """Return the first byte from `at` on where `part`, which is not empty, starts, or the text's length."""
    data, wanted, last = bytes_at(text[0]), bytes_at(part[0]), part[1] - 1
    head, tail = wanted[0], wanted[last]
    while at + last + 8 <= text[1]:
        # The lowest mark is at the first place of 8 whose ends both match. Only marks above it can be false.
        unlike = load8(data, at) ^ head * _ONES | load8(data, at + last) ^ tail * _ONES
        place = trailing_zeros(unlike - _ONES & ~unlike & _ONES << 7) >> 3
        if place < 8 and (last < 2 or same_bytes(text[0] + at + place, part[0], last)):
            return at + place
        at += min(place + 1, 8)
    while at + last < text[1]:
        if (data[at] == head) & (data[at + last] == tail) and same_bytes(text[0] + at, part[0], last):
            return at
        at += 1
    return text[1]


def contains(text: View, part: View) -> bool:
    return part[1] == 0 or find_from(text, part, 0) < text[1]


def piece_start(text: View, separator: View, index: int) -> int:
    """Return where piece `index` of the split text starts, which is past its end if it has no such piece."""
    at = 0
    while separator[1] == 1 and index > 0 and at + 8 <= text[1]:  # The usual separator is counted a word at a time.
        unlike = load8(bytes_at(text[0]), at) ^ bytes_at(separator[0])[0] * _ONES
        marks = ~((unlike & _LOW_BITS) + _LOW_BITS | unlike | _LOW_BITS)
        if count_ones(marks) >= index:
            break
        at, index = at + 8, index - count_ones(marks)
    while index > 0 and at <= text[1]:
        at, index = find_from(text, separator, at) + separator[1], index - 1
    return at


def piece_at(text: View, separator: View, start: int) -> View:
    start = choose((start >= 0) & (start < text[1]), start, text[1])
    return text[0] + start, find_from(text, separator, start) - start


@inline
def starts_char(data: Bytes, at: int) -> bool:
    return data[at] & CONTINUATION_MASK != CONTINUATION


def count_chars(text: View) -> int:
    data, count = bytes_at(text[0]), 0
    for at in range(text[1]):
        count += choose(starts_char(data, at), 1, 0)
    return count


def skip_chars(text: View, at: int, count: int) -> int:
    """Return the byte that is `count` characters after byte `at`, or the end."""
    data = bytes_at(text[0])
    while count > 0 and at < text[1]:
        at += 1
        while at < text[1] and not starts_char(data, at):
            at += 1
        count -= 1
    return at


def chars_from(text: View, offset: int) -> View:
    start = skip_chars(text, 0, offset + count_chars(text) if offset < 0 else offset)
    return text[0] + start, text[1] - start


def slice_chars(text: View, offset: int, length: int) -> View:
    """The part of the slice that lies before the start of the text counts towards its length."""
    length = choose(length < 0, 0, length)
    if offset < 0:
        offset += count_chars(text)
        length += choose(offset < 0, offset, 0)
    start = skip_chars(text, 0, offset)
    end = text[1] if length >= text[1] else skip_chars(text, start, length)
    return text[0] + start, end - start
