"""Reads ISO 8601 dates and times, in kernels."""

from streamgpu.core.time import DAY_SECONDS
from streamgpu.expr.rows.calendar import EPOCH_DAY
from streamgpu.formats.json.table import DATE, TIME_OF_DAY
from streamgpu.formats.json.tokens import (
    BAD_TIME,
    COLON,
    COMMA,
    DOT,
    LOWER_CASE,
    LOWER_T,
    LOWER_Z,
    MINUS,
    OUT_OF_RANGE,
    PLUS,
    SPACE,
    TOO_PRECISE,
    ZERO,
)
from streamgpu.kernels.lang import INT_MAX, Bytes, below, inline

_NO_DIGITS = 1 << 20
_NO_DATE = 1 << 40
_NANOSECONDS = 10**9
_LONG_MONTHS = sum(1 << month for month in (1, 3, 5, 7, 8, 10, 12))


@inline
def _pair(text: Bytes, at: int) -> int:
    """The value of two digits, or one too large for any field."""
    tens, ones = text[at] - ZERO, text[at + 1] - ZERO
    return 10 * tens + ones if below(tens, 10) & below(ones, 10) else _NO_DIGITS


@inline
def _read_date(text: Bytes, at: int) -> int:
    """The days from the epoch to YYYY-MM-DD, or _NO_DATE."""
    year, month, day = 100 * _pair(text, at) + _pair(text, at + 2), _pair(text, at + 5), _pair(text, at + 8)
    if (year > 9999) | (month < 1) | (month > 12) | (text[at + 4] != MINUS) | (text[at + 7] != MINUS):
        return _NO_DATE
    leap = (year & 3 == 0) & ((year % 100 != 0) | (year & 15 == 0))
    if not below(day - 1, 28 + leap if month == 2 else 30 + (_LONG_MONTHS >> month & 1)):
        return _NO_DATE
    year -= month < 3
    days = (153 * ((month + 9) % 12) + 2) // 5 + day - 1
    return 365 * year + year // 4 - year // 100 + year // 400 + days - EPOCH_DAY


@inline
def _read_clock(text: Bytes, at: int, stop: int) -> tuple[int, int, int]:
    """Read HH:MM[:SS[.f]]. Return where it ends (beyond `stop` if it is malformed), its seconds and its nanoseconds.

    The nanoseconds are -1 if it has finer digits.
    """
    hour, minute, second, nanoseconds = _pair(text, at), _pair(text, at + 3), 0, 0
    good = (hour < 24) & (minute < 60) & (text[at + 2] == COLON)
    at += 5
    if at < stop and text[at] == COLON:
        second = _pair(text, at + 1)
        at += 3
        if at < stop and (text[at] == DOT) | (text[at] == COMMA):
            at += 1
            worth = _NANOSECONDS
            while at < stop and below(text[at] - ZERO, 10):
                worth //= 10
                nanoseconds = -1 if worth == 0 and text[at] != ZERO else nanoseconds + worth * (text[at] - ZERO)
                at += 1
            good &= worth < _NANOSECONDS
    return at if good & (second < 60) else stop + 1, 3600 * hour + 60 * minute + second, nanoseconds


@inline
def _read_offset(text: Bytes, at: int, stop: int) -> tuple[int, bool]:
    """Read the rest of the text, as nothing, Z, +HH, +HHMM or +HH:MM. Return its seconds, and whether it is one."""
    sign, length = text[at], stop - at
    if length <= 1:
        return 0, (length == 0) | (length == 1) & (sign | LOWER_CASE == LOWER_Z)
    hours, minutes = _pair(text, at + 1), _pair(text, stop - 2) * (length > 3)
    good = (length == 3) | (length == 5) | (length == 6) & (text[at + 3] == COLON)
    direction = (sign == PLUS) - (sign == MINUS)
    return direction * (3600 * hours + 60 * minutes), good & (direction != 0) & (hours < 24) & (minutes < 60)


@inline
def read_time(text: Bytes, at: int, stop: int, form: int, unit: int) -> tuple[int, int]:
    """Return the ticks, and 0 or the cause of a fault. It may read 16 bytes beyond `stop`."""
    seconds, nanoseconds = 0, 0
    if form != TIME_OF_DAY:
        days = _read_date(text, at)
        at += 10
        if (days == _NO_DATE) | (at > stop):
            return 0, BAD_TIME
        if form == DATE:
            return days * unit, BAD_TIME * (at != stop)
        seconds = days * DAY_SECONDS
    if (at < stop) | (form == TIME_OF_DAY):
        if form != TIME_OF_DAY:
            if (text[at] | LOWER_CASE != LOWER_T) & (text[at] != SPACE):
                return 0, BAD_TIME
            at += 1
        at, clock, nanoseconds = _read_clock(text, at, stop)
        offset, good = _read_offset(text, at, stop)
        if not good or (form == TIME_OF_DAY) & (at != stop):
            return 0, BAD_TIME
        seconds += clock - offset
    ticks = nanoseconds * unit // _NANOSECONDS
    if (nanoseconds < 0) | (ticks * _NANOSECONDS != nanoseconds * unit):
        return 0, TOO_PRECISE
    # Only nanoseconds can overflow. Within a second of the limit, that shows as a change of sign.
    ticks += seconds * unit
    wrapped = (abs(seconds) > INT_MAX // _NANOSECONDS + 1) | (ticks ^ seconds < 0)
    return ticks, OUT_OF_RANGE * ((unit == _NANOSECONDS) & wrapped)
