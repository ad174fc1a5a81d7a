"""Finds the end of a string, number or literal, and checks its spelling.

`end` is the end of the record. What lies beyond it may be read, within the buffer's padding, but never changes a
result. Scanners return where they stopped and a tag, or else where the fault is and its cause, which is above OBJECT.
"""

from streamgpu.formats.json.text import escape_at, utf8_length
from streamgpu.formats.json.tokens import (
    BACKSLASH,
    BAD_ESCAPE,
    BAD_NUMBER,
    BAD_UTF8,
    BAD_VALUE,
    BOOLEAN,
    CONTROL_CHARACTER,
    DOT,
    ESCAPED,
    FALSE_TEXT,
    INTEGER,
    LAST_ASCII,
    LOWER_CASE,
    LOWER_E,
    MINUS,
    NEWLINE,
    NINE,
    NULL,
    NULL_TEXT,
    NUMBER,
    PLUS,
    QUOTE,
    RETURN,
    SPACE,
    STRING,
    TAB,
    TRUE_TEXT,
    TRUNCATED,
    ZERO,
)
from streamgpu.formats.json.vectors import BLOCK, WIDTH, block_not_plain, bytes_between
from streamgpu.kernels.lang import ON_GPU, Bytes, below, inline, load8, outline, signed, trailing_zeros

ONES = 0x0101010101010101
HIGH_BITS = signed(0x8080808080808080)
_SPACES = 1 << TAB | 1 << NEWLINE | 1 << RETURN | 1 << SPACE


@inline
def next_byte(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Pass over white space, and return the place and value of the next byte, which is 0 at the end."""
    while at < end:
        byte = data[at]
        if byte > SPACE or _SPACES >> byte & 1 == 0:
            return at, byte
        at += 1
    return at, 0


@inline
def not_digits(word: int) -> int:
    """The highest bit of the first byte that is not a digit, and perhaps of later bytes."""
    word ^= ZERO * ONES
    return (word | word + (LAST_ASCII - 9) * ONES) & HIGH_BITS


@inline
def not_plain(word: int) -> int:
    """Like `not_digits`, for a quote, a backslash, a control character or a byte beyond ASCII."""
    # Flipping one bit puts the quote next to the control characters. Any byte beyond ASCII sets one of the two.
    quotes_and_controls = (word ^ (QUOTE ^ SPACE) * ONES) - (SPACE + 1) * ONES
    return (quotes_and_controls | (word ^ BACKSLASH * ONES) - ONES) & HIGH_BITS


@inline
def skip_digits(data: Bytes, at: int, end: int) -> int:
    while at < end:
        if ON_GPU:
            others = not_digits(load8(data, at))
            if others != 0:
                return min(at + (trailing_zeros(others) >> 3), end)
            at += 8
        else:
            run = trailing_zeros(~bytes_between(data, at, ZERO, NINE))
            if run < WIDTH:
                return min(at + run, end)
            at += WIDTH
    return end


@inline
def skip_plain(data: Bytes, at: int, end: int) -> int:
    """Pass over ASCII that a string holds as it is. The result may be beyond `end`."""
    while at < end:
        if ON_GPU:
            others = not_plain(load8(data, at))
            if others != 0:
                return at + (trailing_zeros(others) >> 3)
            at += 8
        else:
            others = block_not_plain(data, at)
            if others != 0:
                return at + trailing_zeros(others)
            at += BLOCK
    return at


@outline
def _finish_string(data: Bytes, at: int, end: int) -> tuple[int, int]:
    tag = STRING
    while at < end:
        byte = data[at]
        if byte == QUOTE:
            return at + 1, tag
        if byte > LAST_ASCII:
            length = utf8_length(data, at, end)
            if length == 0:
                return at, BAD_UTF8
            at += length
        elif byte == BACKSLASH:
            length = escape_at(data, at, end)[0]
            if length == 0:
                return at, BAD_ESCAPE
            at += length
            tag = ESCAPED
        elif byte < SPACE:
            return at, CONTROL_CHARACTER
        else:
            at = skip_plain(data, at, end)
    return end, TRUNCATED


@inline
def scan_string(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """`at` is the opening quote."""
    at = skip_plain(data, at + 1, end)
    if at < end and data[at] == QUOTE:
        return at + 1, STRING
    return _finish_string(data, at, end)


@outline
def _finish_number(data: Bytes, at: int, end: int) -> tuple[int, int]:
    if data[at] == DOT:
        first = at + 1
        at = skip_digits(data, first, end)
        if at <= first:
            return at, BAD_NUMBER
    if at < end and data[at] | LOWER_CASE == LOWER_E:
        sign = data[at + 1]
        first = at + 1 + ((sign == PLUS) | (sign == MINUS))
        at = skip_digits(data, first, end)
        if at <= first:
            return at, BAD_NUMBER
    return at, NUMBER


@inline
def scan_scalar(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Scan anything but an array or an object. `at` must be before `end`."""
    byte = data[at]
    if byte == QUOTE:
        return scan_string(data, at, end)
    if below(byte - ZERO, 10) | (byte == MINUS):
        first = at + (byte == MINUS)
        stop = skip_digits(data, first, end)
        if stop <= first or (data[first] == ZERO and stop > first + 1):
            return first, BAD_NUMBER
        byte = data[stop]
        if (byte == DOT or byte | LOWER_CASE == LOWER_E) and stop < end:
            return _finish_number(data, stop, end)
        return stop, INTEGER
    word = load8(data, at)
    false = word & 0xFFFFFFFFFF == FALSE_TEXT
    boolean = false | (word & 0xFFFFFFFF == TRUE_TEXT)
    stop = at + 4 + false
    if (boolean | (word & 0xFFFFFFFF == NULL_TEXT)) & (stop <= end):
        return stop, BOOLEAN if boolean else NULL
    return at, BAD_VALUE
