"""The encoder's kernel, which runs on the host. For each row it follows a program of steps.

A step is `STEP_WORDS` words. It writes a fixed text (punctuation and a key), and then one value of an Arrow array.
"""

from streamgpu.core.time import DAY_SECONDS
from streamgpu.expr.rows.calendar import EPOCH_DAY, ERA_DAYS
from streamgpu.formats.json.scan import skip_plain
from streamgpu.formats.json.text import RAW_BYTE, SHORT_LETTERS, SHORT_VALUES, utf8_length
from streamgpu.formats.json.tokens import (
    BACKSLASH,
    CLOSE_ARRAY,
    COLON,
    DOT,
    FALSE_TEXT,
    INFINITY_TEXT,
    LAST_ASCII,
    LOWER_A,
    LOWER_CASE,
    LOWER_T,
    LOWER_U,
    MINUS,
    NAN_TEXT,
    NINE,
    NULL_TEXT,
    OPEN_ARRAY,
    PLUS,
    QUOTE,
    SPACE,
    TRUE_TEXT,
    ZERO,
)
from streamgpu.formats.json.vectors import WIDTH
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    Bytes,
    Longs,
    below,
    bytes_at,
    copy_bytes,
    inline,
    longs_at,
    multiply_high,
    outline,
    shift_right,
    signed,
    store8,
    trailing_zeros,
)

KIND, TEXT, TEXT_LENGTH, BITMAP, OFFSET, VALUES, DATA, SETTING, STEP_WORDS = range(9)
"""TEXT, BITMAP (0 if no row is null), VALUES and DATA are addresses. OFFSET is the array's own, in rows."""

# Kinds of step. For these, VALUES has an int64 for each row. For a time, SETTING is its ticks in a second, and DATA is
# the letter of its zone, or 0, and perhaps `SPACED`.
SIGNED, UNSIGNED, BOOLEAN, TIMESTAMP, DATE, TIME_OF_DAY = range(6)
# For these, VALUES has int64 offsets into DATA, which has `WIDTH` bytes to spare, as TEXT has. A LIST's DATA is its
# elements as JSON, each followed by a comma, and its SETTING is 0, or `BRACES` for an object.
STRING, FLOAT, DECIMAL, LIST = range(6, 10)
# These write no value. A STRUCT that is null passes over the next SETTING steps.
STRUCT, TEXT_ONLY = range(10, 12)
SPACED = 0x100
"""Asks for a space between the date and the time, in place of a T."""
BRACES = ord("{") - OPEN_ARRAY

_SLACK = 128
"""More than any value of fixed size takes, with the overhang of a whole-word store."""
_MOST_PER_BYTE = len("\\u0000")
_EIGHT_DIGITS = 10**8
_BY_EIGHT_DIGITS = signed(0xABCC77118461CEFD)
"""The upper half of a product with it, shifted by 26, is the unsigned quotient."""
_ZEROS = int.from_bytes(b"0" * 8, "little")
_LOWER_F = ord("f")
_POINT_ZERO = int.from_bytes(b".0", "little")


@inline
def _digit_bytes(value: int) -> int:
    """The eight digits of a value below 10**8, one in each byte, the first lowest."""
    high = value // 10_000
    word = high | value - high * 10_000 << 32
    high = word * 10_486 >> 20 & 0x0000007F0000007F
    word = high | word - high * 100 << 16
    high = word * 103 >> 10 & 0x000F000F000F000F
    return high | word - high * 10 << 8


@inline
def _put_digits(out: Bytes, at: int, value: int, least: int) -> int:
    """Write a value below 10**8 with at least `least` digits, from 1 to 8."""
    word = _digit_bytes(value)
    skipped = min(trailing_zeros(word) >> 3, 8 - least)
    store8(out, at, shift_right(word | _ZEROS, 8 * skipped))
    return at + 8 - skipped


@inline
def _put_unsigned(out: Bytes, at: int, value: int) -> int:
    if below(value, _EIGHT_DIGITS):
        return _put_digits(out, at, value, 1)
    high = shift_right(multiply_high(value, _BY_EIGHT_DIGITS), 26)
    if high < _EIGHT_DIGITS:
        at = _put_digits(out, at, high, 1)
    else:
        at = _put_digits(out, _put_digits(out, at, high // _EIGHT_DIGITS, 1), high % _EIGHT_DIGITS, 8)
    return _put_digits(out, at, value - high * _EIGHT_DIGITS, 8)


@inline
def _put_pair(out: Bytes, at: int, before: int, value: int) -> int:
    out[at], out[at + 1], out[at + 2] = before, ZERO + value // 10, ZERO + value % 10
    return at + 3


@inline
def _put_date(out: Bytes, at: int, days: int) -> int:
    """A year outside 0000 to 9999 gets a sign, as ISO 8601 has it."""
    era, day = (days + EPOCH_DAY) // ERA_DAYS, (days + EPOCH_DAY) % ERA_DAYS
    year = (day - day // 1460 + day // 36_524 - day // (ERA_DAYS - 1)) // 365
    day -= 365 * year + year // 4 - year // 100
    month = (5 * day + 2) // 153  # From March.
    year += 400 * era + (month >= 10)
    out[at] = MINUS if year < 0 else PLUS
    at += not below(year, 10_000)
    at = _put_digits(out, at, abs(year), 4) if abs(year) < 10_000 else _put_unsigned(out, at, abs(year))
    at = _put_pair(out, at, MINUS, (month + 2) % 12 + 1)
    return _put_pair(out, at, MINUS, day - (153 * month + 2) // 5 + 1)


@outline
def _put_time(out: Bytes, at: int, kind: int, ticks: int, unit: int, zone: int) -> int:
    """`zone` is as a step's DATA."""
    seconds, before = ticks // unit, QUOTE
    if kind != TIME_OF_DAY:
        out[at] = QUOTE
        at, before = _put_date(out, at + 1, seconds // DAY_SECONDS), SPACE if zone & SPACED else LOWER_T - LOWER_CASE
    if kind != DATE:
        clock = seconds % DAY_SECONDS
        at = _put_pair(out, _put_pair(out, at, before, clock // 3600), COLON, clock // 60 % 60)
        at = _put_pair(out, at, COLON, clock % 60)
        if unit > 1:
            # Adding the unit keeps the leading zeros, behind a 1 that the point replaces.
            point, at = at, _put_unsigned(out, at, ticks - seconds * unit + unit)
            out[point] = DOT
    out[at] = zone
    at += zone & ~SPACED != 0
    out[at] = QUOTE
    return at + 1


@inline
def _put_escape(out: Bytes, at: int, byte: int) -> int:
    out[at] = BACKSLASH
    shift = 0
    while shift < 64:
        if SHORT_VALUES >> shift & 0xFF == byte:
            out[at + 1] = SHORT_LETTERS >> shift
            return at + 2
        shift += 8
    out[at + 1] = LOWER_U
    unit, place = byte + RAW_BYTE * (byte > LAST_ASCII), at + 5
    while place > at + 1:
        out[place] = (unit & 15) + (ZERO if unit & 15 < 10 else LOWER_A - 10)
        unit >>= 4
        place -= 1
    return at + 6


@inline
def _put_string(out: Bytes, at: int, data: Bytes, start: int, stop: int) -> int:
    """A byte that is no part of well-formed UTF-8 becomes \\uef80 to \\uefff. Reads `WIDTH` bytes beyond `stop`."""
    out[at] = QUOTE
    at += 1
    while start < stop:
        byte = data[start]
        if byte > LAST_ASCII:
            length = utf8_length(data, start, stop)
        else:
            length = min(skip_plain(data, start, stop), stop) - start
        if length == 0:
            at = _put_escape(out, at, byte)
            start += 1
        else:
            at = _put_text(out, at, data, start, length)
            start += length
    out[at] = QUOTE
    return at + 1


@inline
def _put_text(out: Bytes, at: int, data: Bytes, start: int, length: int) -> int:
    """Reads and writes `WIDTH` bytes at least, which is quicker than counting them."""
    copy_bytes(out, at, data, start, WIDTH)
    if length > WIDTH:
        copy_bytes(out, at, data, start, length)
    return at + length


@inline
def _put_float(out: Bytes, at: int, data: Bytes, start: int, stop: int) -> int:
    """`data` has Arrow's spelling: 1 for a whole float, and nan, inf and -inf."""
    if data[stop - 1] > NINE:
        infinite = data[stop - 1] == _LOWER_F
        out[at], out[at + 1] = QUOTE, MINUS
        at += 1 + (infinite & (data[start] == MINUS))
        store8(out, at, INFINITY_TEXT if infinite else NAN_TEXT)
        at += 8 if infinite else 3
        out[at] = QUOTE
        return at + 1
    at = _put_text(out, at, data, start, stop - start)
    start += 1
    while start < stop and below(data[start] - ZERO, 10):
        start += 1
    store8(out, at, _POINT_ZERO)
    return at + 2 * (start == stop)


@kernel
def encode_json(rows: int, program: Longs, words: int, out: Bytes, size: int, offsets: Longs, progress: Longs) -> None:
    """Write from row `progress[0]` on, until the rows end or one may not fit in `size`, and leave that row there."""
    row = progress[0]
    at = offsets[row]
    while row < rows:
        step = 0
        while step < words:
            kind, index = program[step + KIND], row + program[step + OFFSET]
            values, data = longs_at(program[step + VALUES]), bytes_at(program[step + DATA])
            start = values[index] if kind < STRUCT else 0
            stop = values[index + 1] if STRING <= kind < STRUCT else start
            most = program[step + TEXT_LENGTH] + (stop - start) * (_MOST_PER_BYTE if kind == STRING else 1) + _SLACK
            if at + most > size:
                return
            at = _put_text(out, at, bytes_at(program[step + TEXT]), 0, program[step + TEXT_LENGTH])
            if program[step + BITMAP] != 0 and bytes_at(program[step + BITMAP])[index >> 3] >> (index & 7) & 1 == 0:
                store8(out, at, NULL_TEXT)
                at += 4
                step += STEP_WORDS * program[step + SETTING] * (kind == STRUCT)
            elif kind <= UNSIGNED:
                negative = (kind == SIGNED) & (start < 0)
                out[at] = MINUS
                at = _put_unsigned(out, at + negative, -start if negative else start)
            elif kind == BOOLEAN:
                store8(out, at, TRUE_TEXT if start != 0 else FALSE_TEXT)
                at += 5 - start
            elif kind <= TIME_OF_DAY:
                at = _put_time(out, at, kind, start, program[step + SETTING], program[step + DATA])
            elif kind == STRING:
                at = _put_string(out, at, data, start, stop)
            elif kind == FLOAT:
                at = _put_float(out, at, data, start, stop)
            elif kind == DECIMAL:
                at = _put_text(out, at, data, start, stop - start)
            elif kind == LIST:
                out[at] = OPEN_ARRAY + program[step + SETTING]
                at = _put_text(out, at + 1, data, start, max(stop - start - 1, 0)) + 1
                out[at - 1] = CLOSE_ARRAY + program[step + SETTING]
            step += STEP_WORDS
        row += 1
        offsets[row], progress[0] = at, row
