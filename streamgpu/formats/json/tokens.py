"""The names that the JSON kernels share: bytes, kinds of value, and causes for rejecting a record.

A token is one word that says where a value is: its start in the upper 32 bits, then its length, then its tag in the
lowest 3. The token of a missing field is 0.
"""

from streamgpu.kernels.lang import inline, shift_right

TAB, NEWLINE, RETURN, SPACE = b"\t\n\r "
QUOTE, BACKSLASH, COMMA, COLON = b'"\\,:'
OPEN_OBJECT, CLOSE_OBJECT, OPEN_ARRAY, CLOSE_ARRAY = b"{}[]"
PLUS, MINUS, DOT, ZERO, NINE = b"+-.09"
LOWER_A, LOWER_E, LOWER_T, LOWER_U = b"aetu"
LOWER_CASE = 0x20
"""The bit that turns a capital into a small letter."""
LAST_ASCII = 0x7F
NULL_TEXT, TRUE_TEXT, FALSE_TEXT = (int.from_bytes(text, "little") for text in (b"null", b"true", b"false"))
# JSON has no number for these floats, so they are the strings "NaN", "Infinity" and "-Infinity".
NAN_TEXT, INFINITY_TEXT = (int.from_bytes(text, "little") for text in (b"NaN", b"Infinity"))

# Tags. INTEGER is a number with no fraction or exponent, and ESCAPED a string with a backslash.
NULL, INTEGER, NUMBER, STRING, ESCAPED, BOOLEAN, ARRAY, OBJECT = range(8)
TAG_MASK = 7

# Causes. They go on from the tags, so that a scanner returns either in one word. As a cause, a tag means that a
# column cannot take a value of that kind.
OUT_OF_RANGE, ROUNDED_INTEGER, ROUNDED_FRACTION, LONE_SURROGATE, WRONG_SIZE, MISSING, SPELLING = range(8, 15)
"""SPELLING is added to an outcome of the parser of times and exact numbers."""
TOO_LARGE, NOT_OBJECT, TOO_DEEP, TRUNCATED, TRAILING = range(32, 37)
BAD_VALUE, BAD_NUMBER, BAD_ESCAPE, BAD_UTF8, CONTROL_CHARACTER, NO_KEY, NO_COLON, NO_COMMA = range(37, 45)
CAUSE_BITS = 8
CAUSE_MASK = (1 << CAUSE_BITS) - 1

MAX_START = (1 << 32) - 1
MAX_LENGTH = (1 << 29) - 1


@inline
def make_token(start: int, stop: int, tag: int) -> int:
    return start << 32 | (stop - start) << 3 | tag


@inline
def span(token: int) -> tuple[int, int]:
    """Where the value starts and stops. A string's quotes are part of it."""
    start = shift_right(token, 32)
    return start, start + (token >> 3 & MAX_LENGTH)
