"""The one parser of times, dates, booleans and exact numbers, for kernels. JSON, CSV and casts all read with it.

docs/spellings.md lists what it takes. It may read `PADDING` bytes beyond `stop`, which never change a result.
Words, such as the names of months, are looked up in the table that `vocabulary` makes.
"""

import functools
from typing import Any

import numpy as np

from streamgpu.core.time import DAY_SECONDS
from streamgpu.expr.rows.calendar import EPOCH_DAY
from streamgpu.kernels.lang import INT_MAX, Bytes, Longs, below, inline, multiply_high, outline

PADDING = 16

TIMESTAMP, DATE, TIME_OF_DAY, BOOLEAN = range(4)
"""The forms of value. A unit is the ticks in a second, or for a DATE in a day."""

# Rules, which are bits.
DAY_FIRST, MONTH_FIRST, YEAR_FIRST = 1, 2, 4
"""The order of a date that does not show its own. With none, such a date is UNREADABLE."""
SHORT_YEARS = 8
EXACT = 16
"""For a type that was inferred: it takes nothing that it would alter, or that may be meant as something else."""
TICKS_ALLOWED = 32
"""Any number is a count of ticks. Without it, only a number that stands for a recent time is."""
LOCAL = 64
"""A time with no offset is a WALL_CLOCK, for the caller to place in its zone."""

# Outcomes. IN_SECONDS and the three after it are for a time since the epoch that is plainly in that unit, not its own.
READ, WALL_CLOCK, UNREADABLE, BEYOND_RANGE, INEXACT, DATE_IN_DIGITS, IN_SECONDS = range(7)
OUTCOMES = IN_SECONDS + 4

# The parts that a text has, which are bits.
HAS_DATE, HAS_CLOCK, HAS_OFFSET = 1, 2, 4
FINER = 8
"""It has digits below a nanosecond."""
DOUBTFUL = 16
"""It is a date that could as well be a version or an id: 2024.03.05 or 20240305."""

RECENT_FROM, RECENT_UNTIL = 631_152_000, 4_102_444_800
"""The years 1990 to 2099, in seconds."""
LAST_DAY = 2_932_896
"""9999-12-31."""
_FIRST_SERIAL, _END_SERIAL = 30_000, 60_000
"""The years 1982 to 2064 as a spreadsheet counts days. A fraction is the time of day."""

_TAB, _SPACE, _PLUS, _COMMA, _MINUS, _DOT, _SLASH, _ZERO, _COLON = b"\t +,-./0:"
_OPEN_ROUND, _CLOSE_ROUND, _OPEN_SQUARE, _CLOSE_SQUARE, _EQUALS = b"()[]="
_LOWER_A, _LOWER_E, _LOWER_M, _LOWER_T, _LOWER_Z = b"aemtz"
_LOWER_CASE = 0x20
_NANOSECONDS = 10**9
_NO_NUMBER = 1 << 40
_NO_DATE = 1 << 50
_LONG_MONTHS = sum(1 << month for month in (1, 3, 5, 7, 8, 10, 12))

# A word is 5 bits for each letter. Its meaning is its kind, with a value above the low 4 bits.
_UNKNOWN, _MONTH, _WEEKDAY, _ORDINAL, _HALF_DAY, _ZONE, _MAIL_ZONE, _TRUTH = range(8)
_LONGEST_WORD = 12
_SLOTS = 256


@functools.cache
def vocabulary() -> Any:
    """A hash table of words and their meanings, two int64s a slot."""
    months = "january february march april may june july august september october november december"
    weekdays = "monday tuesday wednesday thursday friday saturday sunday"
    zones = {"z": 0, "ut": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "jst": 9}
    zones |= {"est": -5, "edt": -4, "mst": -7, "mdt": -6, "pdt": -7}
    kinds = {
        _MONTH: {name[:size]: at for at, name in enumerate(months.split(), 1) for size in (3, 9)} | {"sept": 9},
        _WEEKDAY: {name[:size]: 0 for name in weekdays.split() for size in (3, 4, 5, 9)},
        _ORDINAL: dict.fromkeys(("st", "nd", "rd", "th"), 0),
        _HALF_DAY: {"am": 0, "pm": 12},
        _ZONE: zones,
        _MAIL_ZONE: {"cst": -6, "cdt": -5, "pst": -8},  # Outside RFC 2822 they also mean China, Cuba and Manila.
        _TRUTH: dict.fromkeys(("true", "t", "yes", "y", "on"), 1) | dict.fromkeys(("false", "f", "no", "n", "off"), 0),
    }
    table = np.zeros((_SLOTS, 2), np.int64)
    for kind, words in kinds.items():
        for word, value in words.items():
            packed = functools.reduce(lambda bits, letter: bits << 5 | letter & 31, word.encode(), 0)
            slot = _first_slot(packed)
            while table[slot % _SLOTS, 0]:
                slot += 1
            table[slot % _SLOTS] = packed, value << 4 | kind
    return table.ravel()


@inline
def _first_slot(packed: int) -> int:
    return (packed & 0xFFFFFFF) * 0x9E3779B1 >> 24


@outline
def _word(text: Bytes, at: int, stop: int, words: Longs) -> tuple[int, int, int]:
    """Return where the letters from `at` end, their kind, and their value."""
    first, packed = at, 0
    while at < stop and below((text[at] | _LOWER_CASE) - _LOWER_A, 26):
        packed = packed << 5 | text[at] & 31
        at += 1
    slot = _first_slot(packed) % _SLOTS
    while words[2 * slot] != 0 and words[2 * slot] != packed:
        slot = (slot + 1) % _SLOTS
    meaning = words[2 * slot + 1] * (at - first <= _LONGEST_WORD)
    return at, meaning & 15, meaning >> 4


@outline
def _number(text: Bytes, at: int, stop: int) -> tuple[int, int]:
    """Return where the digits from `at` end, and their value, which is _NO_NUMBER for none or for a huge one."""
    first, value = at, 0
    while at < stop and below(text[at] - _ZERO, 10):
        value = min(10 * value + text[at] - _ZERO, _NO_NUMBER)
        at += 1
    return at, value if at > first else _NO_NUMBER


@inline
def _byte(text: Bytes, at: int, stop: int) -> int:
    return text[at] if at < stop else 0


@outline
def _past_spaces(text: Bytes, at: int, stop: int) -> int:
    while at < stop and text[at] == _SPACE:
        at += 1
    return at


@inline
def trimmed(text: Bytes, at: int, stop: int) -> tuple[int, int]:
    while at < stop and (text[at] == _SPACE) | (text[at] == _TAB):
        at += 1
    while at < stop and (text[stop - 1] == _SPACE) | (text[stop - 1] == _TAB):
        stop -= 1
    return at, stop


@inline
def _days(year: int, month: int, day: int) -> int:
    """The days from the epoch, or _NO_DATE if there is no such day."""
    leap = (year & 3 == 0) & ((year % 100 != 0) | (year & 15 == 0))
    if not below(month - 1, 12) or not below(day - 1, 28 + leap if month == 2 else 30 + (_LONG_MONTHS >> month & 1)):
        return _NO_DATE
    year -= month < 3
    days = (153 * ((month + 9) % 12) + 2) // 5 + day - 1
    return 365 * year + year // 4 - year // 100 + year // 400 + days - EPOCH_DAY


@inline
def _fraction(text: Bytes, at: int, stop: int) -> tuple[int, int, int]:
    """Read a point or comma and digits, if they are next. Return their end, the nanoseconds, and FINER or 0."""
    nanoseconds, worth, finer = 0, _NANOSECONDS, 0
    if at + 1 < stop and (text[at] == _DOT) | (text[at] == _COMMA) and below(text[at + 1] - _ZERO, 10):
        at += 1
        while at < stop and below(text[at] - _ZERO, 10):
            worth = worth * 0xCCCCCCCD >> 35  # A tenth, sooner than a signed division gives it.
            nanoseconds += worth * (text[at] - _ZERO)
            finer |= FINER * ((worth == 0) & (text[at] != _ZERO))
            at += 1
    return at, nanoseconds, finer


@inline
def _pair(text: Bytes, at: int) -> int:
    tens, ones = text[at] - _ZERO, text[at + 1] - _ZERO
    return 10 * tens + ones if below(tens, 10) & below(ones, 10) else _NO_NUMBER


@inline
def _parse_usual(text: Bytes, at: int, stop: int) -> tuple[int, int, int]:
    """The short cut of `parse_moment`, for YYYY-MM-DD[THH:MM:SS[.f][Z|+HH:MM]]."""
    if (stop - at != 10) & (stop - at < 19) or (text[at + 4] != _MINUS) | (text[at + 7] != _MINUS):
        return 0, 0, 0
    year = 100 * _pair(text, at) + _pair(text, at + 2)
    days = _days(year, _pair(text, at + 5), _pair(text, at + 8)) if year <= 9999 else _NO_DATE
    if (days == _NO_DATE) | (stop - at == 10):
        return days * DAY_SECONDS, 0, HAS_DATE * (days != _NO_DATE)
    hour, minute, second = _pair(text, at + 11), _pair(text, at + 14), _pair(text, at + 17)
    good = (hour < 24) & (minute < 60) & (second < 60) & (text[at + 13] == _COLON) & (text[at + 16] == _COLON)
    good &= (text[at + 10] | _LOWER_CASE == _LOWER_T) | (text[at + 10] == _SPACE)
    at, nanoseconds, parts = _fraction(text, at + 19, stop)
    if stop - at == 6:
        east, hours, minutes = (text[at] == _PLUS) - (text[at] == _MINUS), _pair(text, at + 1), _pair(text, at + 4)
        good &= (east != 0) & (hours < 24) & (minutes < 60) & (text[at + 3] == _COLON)
        minute -= east * (60 * hours + minutes)
    else:
        good &= (at == stop) | (at + 1 == stop) & (text[at] | _LOWER_CASE == _LOWER_Z)
    parts |= HAS_DATE | HAS_CLOCK | HAS_OFFSET * (at < stop)
    return days * DAY_SECONDS + 3600 * hour + 60 * minute + second, nanoseconds, parts * good


@outline
def _date_part(text: Bytes, at: int, stop: int, words: Longs) -> tuple[int, int, int, int]:
    """Read a number or a month's name, and what separates it from the next part.

    Return where that ends; its value; its count of digits, or 0 for a name; and the separator, or 0 for none. A space
    stands for any way to write one. With no number or name there, the value is _NO_NUMBER.
    """
    end, value = _number(text, at, stop)
    digits = end - at
    after, kind, meaning = _word(text, end, stop, words)
    if (digits == 0) & (kind == _MONTH):
        end, value = after, meaning
    elif below(digits - 1, 2) & (kind == _ORDINAL):
        end = after
    mark = _byte(text, end, stop)
    spaced = end + ((mark == _DOT) | (mark == _COMMA))
    after = _past_spaces(text, spaced, stop)
    if after > spaced:
        return after, value, digits, _SPACE
    mark *= (mark == _MINUS) | (mark == _SLASH) | (mark == _DOT) | (mark == _COLON)
    return end + (mark != 0), value, digits, mark


@outline
def _parse_date(text: Bytes, at: int, stop: int, rules: int, words: Longs) -> tuple[int, int, int, int, int]:
    """Return where it ends, its year, month and day, and the count of digits in its second part.

    The year is _NO_DATE if it follows the clock, as in "Mar 5 21:34:02 2024". The month is 0 for what is no date.
    """
    sign = (text[at] == _PLUS) - (text[at] == _MINUS)
    at, first, first_digits, mark = _date_part(text, at + (sign != 0), stop, words)
    at, second, second_digits, other_mark = _date_part(text, at, stop, words)
    end, third = _number(text, at, stop)
    third_digits, named = end - at, (first_digits == 0) | (second_digits == 0)
    if (mark != other_mark) | (mark == 0) | (mark == _COLON) | (second_digits > 2) | (mark == _SPACE) & (not named):
        return end, 0, 0, 0, 0
    if first_digits >= 4:
        good = (third_digits <= 2) & (first_digits <= (4 if sign == 0 else 9))
        return end, -first if sign < 0 else first, second * good, third, second_digits
    if (sign != 0) | (first_digits > 2) | (first_digits + second_digits == 0):
        return end, 0, 0, 0, 0
    if (first_digits == 0) & (_byte(text, end, stop) == _COLON) & (third_digits <= 2):
        return at - 1, _NO_DATE, first, second, second_digits
    day_first = (second_digits == 0) | (not named) & (rules & DAY_FIRST != 0)
    good = (third_digits == 4) & (named | (rules & (DAY_FIRST | MONTH_FIRST) != 0))
    if (third_digits <= 2) & (rules & SHORT_YEARS != 0) & (first_digits > 0):
        # With other marks than slashes, numbers that are not padded look like a version: 1.2.10.
        good = (mark == _SLASH) | named | (first_digits + second_digits + third_digits == 6)
        if rules & YEAR_FIRST != 0:
            first, third, third_digits, day_first = third, first, first_digits, True
        good &= third_digits == 2
        third += 2000 if third < 69 else 1900  # As in POSIX.
    return end, third, (second if day_first else first) * good, first if day_first else second, second_digits


@outline
def _parse_sixtieths(text: Bytes, at: int, stop: int) -> tuple[int, int, int]:
    """Read H[:MM[:SS]], HHMM or HHMMSS. Return where it ends, its seconds, and how many digits it starts with.

    The seconds are negative if it is malformed, or a day or more.
    """
    end, hour = _number(text, at, stop)
    digits, minute, second = end - at, 0, 0
    if (digits == 4) | (digits == 6):
        hour *= 100 if digits == 4 else 1
        hour, minute, second = hour // 10_000, hour // 100 % 100, hour % 100
    elif digits > 2:
        hour = _NO_NUMBER
    elif end + 3 <= stop and text[end] == _COLON:
        minute, end = _pair(text, end + 1), end + 3
        if end + 3 <= stop and text[end] == _COLON:
            second, end = _pair(text, end + 1), end + 3
    return end, 3600 * hour + 60 * minute + second if (hour < 24) & (minute < 60) & (second < 60) else -1, digits


@outline
def _parse_clock(text: Bytes, at: int, stop: int, compact: bool, words: Longs) -> tuple[int, int, int, int]:
    """Return where it ends, its seconds (negative if it is malformed), its nanoseconds, and FINER or 0."""
    end, seconds, digits = _parse_sixtieths(text, at, stop)
    if (digits <= 2) if compact else (digits > 2) | (end == at + digits):
        return end, -1, 0, 0
    nanoseconds, finer = 0, 0
    if end - at >= 6:  # Only seconds have a fraction.
        end, nanoseconds, finer = _fraction(text, end, stop)
    at = _past_spaces(text, end, stop)
    if at + 3 < stop and (text[at] == 0xE2) & (text[at + 1] == 0x80) & (text[at + 2] == 0xAF):
        at += 3  # The narrow space that recent locales put before AM and PM.
    at, kind, hours = _word(text, at, stop, words)
    if kind == _HALF_DAY:
        end, seconds = at, seconds % 43_200 + 3600 * hours if below(seconds, 13 * 3600) else -1
    return end, seconds, nanoseconds, finer


@outline
def _parse_zone(text: Bytes, at: int, stop: int, mail: bool, words: Longs) -> tuple[int, int, int]:
    """Read a zone's name, an offset, or both, if they are next. Return their end, the seconds east, and HAS_OFFSET."""
    end, kind, hours = _word(text, _past_spaces(text, at, stop), stop, words)
    parts = 0
    if (kind == _ZONE) | (kind == _MAIL_ZONE) & mail:
        at, parts = end, HAS_OFFSET
        if hours != 0:
            return at, 3600 * hours, parts
    start = _past_spaces(text, at, stop)
    east = (_byte(text, start, stop) == _PLUS) - (_byte(text, start, stop) == _MINUS)
    end, seconds, digits = _parse_sixtieths(text, start + 1, stop)
    if (east == 0) | (seconds < 0) | (digits < 2):
        return at, 0, parts
    # Go follows the offset with the zone's name, which for some zones is the offset again.
    at = _word(text, end + 1, stop, words)[0]
    if _byte(text, end + 1, stop) == _byte(text, start, stop):
        at, again, digits = _parse_sixtieths(text, end + 2, stop)
        at *= again == seconds
    return at if _byte(text, end, stop) == _SPACE and 4 <= at - end <= 6 else end, east * seconds, HAS_OFFSET


@inline
def _is_remark(text: Bytes, at: int, stop: int) -> bool:
    """Whether the rest adds nothing to an offset: Java's [Europe/Paris], a (comment), or Go's m=+0.5."""
    at = _past_spaces(text, at, stop)
    if stop - at < 3:
        return False
    first, last = text[at], text[stop - 1]
    if (first == _LOWER_M) & (text[at + 1] == _EQUALS):
        return read_scaled(text, at + 3, stop, 0)[2] != UNREADABLE
    return (first == _OPEN_SQUARE) & (last == _CLOSE_SQUARE) | (first == _OPEN_ROUND) & (last == _CLOSE_ROUND)


@outline
def _parse_any(text: Bytes, at: int, stop: int, rules: int, words: Longs) -> tuple[int, int, int]:
    if stop - at > 2 and (text[at] == _OPEN_SQUARE) & (text[stop - 1] == _CLOSE_SQUARE):  # As web servers log it.
        at, stop = at + 1, stop - 1
    end, kind, _ = _word(text, at, stop, words)
    if kind == _WEEKDAY:
        at = _past_spaces(text, end + (_byte(text, end, stop) == _COMMA), stop)
    if at >= stop:
        return 0, 0, 0
    end, year = _number(text, at, stop)
    compact, dotted = end - at == 8, (end - at == 4) & (_byte(text, end, stop) == _DOT)
    parts, month_digits = HAS_DATE, 2
    if compact:
        year, month, day = year // 10_000, year // 100 % 100 * (year >= 10_000_000), year % 100
    else:
        end, year, month, day, month_digits = _parse_date(text, at, stop, rules, words)
    seconds, nanoseconds = 0, 0
    if end == stop:
        parts |= DOUBTFUL * (compact | dotted)
    else:
        mark = text[end]
        if (mark | _LOWER_CASE == _LOWER_T) | (mark == _COLON) & (month_digits == 0):
            at = end + 1
        else:
            at = _past_spaces(text, end + (mark == _COMMA), stop)
        if at == end:
            return 0, 0, 0
        compact &= _byte(text, at + 2, stop) != _COLON
        end, clock, nanoseconds, finer = _parse_clock(text, at, stop, compact, words)
        end, offset, zoned = _parse_zone(text, end, stop, month_digits == 0, words)
        if year == _NO_DATE:
            at = _past_spaces(text, end, stop)
            end, year = _number(text, at, stop)
            month *= end - at == 4
        if clock < 0 or (end < stop and (zoned == 0 or not _is_remark(text, end, stop))):
            return 0, 0, 0
        seconds, parts = clock - offset, parts | HAS_CLOCK | zoned | finer
    days = _days(year, month, day) if year < _NO_NUMBER else _NO_DATE
    return days * DAY_SECONDS + seconds, nanoseconds, parts * (days != _NO_DATE)


@inline
def parse_moment(text: Bytes, at: int, stop: int, rules: int, words: Longs) -> tuple[int, int, int]:
    """Return a date or time's seconds from the epoch, its nanoseconds, and its parts, which are 0 if it is neither."""
    seconds, nanoseconds, parts = _parse_usual(text, at, stop)
    if parts == 0:
        at, stop = trimmed(text, at, stop)
        return _parse_any(text, at, stop, rules, words)
    return seconds, nanoseconds, parts


@outline
def read_scaled(text: Bytes, at: int, stop: int, scale: int) -> tuple[int, int, int]:
    """Read a number with no sign, times 10**scale. Return the low and high words of its whole part, and the outcome.

    That is READ, INEXACT if a fraction is left, BEYOND_RANGE from about 2**127, or UNREADABLE.
    """
    point = last = _number(text, at, stop)[0]
    if point < stop and text[point] == _DOT:
        last = _number(text, point + 1, stop)[0]
    end, places = last, point - at + scale
    if last + 1 < stop and text[last] | _LOWER_CASE == _LOWER_E:
        sign = text[last + 1]
        end, exponent = _number(text, last + 1 + ((sign == _PLUS) | (sign == _MINUS)), stop)
        places += -exponent if sign == _MINUS else exponent
        end *= below(text[end - 1] - _ZERO, 10)
    if (end != stop) | (last - at <= (last > point)):
        return 0, 0, UNREADABLE
    low, high, outcome = 0, 0, READ
    while at < last or (places > 0 and low | high != 0):
        digit = text[at] - _ZERO if at < last else 0
        at += 1
        if digit >= 0 and places > 0:
            if high >= INT_MAX // 10:
                return 0, 0, BEYOND_RANGE
            high = 10 * high + multiply_high(low, 10) + below(10 * low + digit, digit)
            low = 10 * low + digit
            places -= 1
        elif digit > 0:
            outcome = INEXACT
    return low, high, outcome


@inline
def _digits_as_days(number: int) -> int:
    """The days of YYYYMMDD in a recent year, or _NO_DATE."""
    year = number // 10_000
    return _days(year, number // 100 % 100, number % 100) if 1990 <= year < 2100 else _NO_DATE


@outline
def plain_ticks(ticks: int, unit: int) -> tuple[int, int]:
    """Return the least and most of a range of counts that are taken as they are. It holds `ticks`, if that is one."""
    least, most, scale = 0, INT_MAX, 1
    for index in range(6):
        if index < 4:
            first, end, scale = RECENT_FROM * scale, RECENT_UNTIL * scale, 1000 * scale
        else:
            digits = 10**4 if index == 4 else 10**10
            first, end = 1990 * digits, 2100 * digits
        if ticks >= end:
            least = max(least, end)
        elif 0 <= ticks < first:
            most = min(most, first - 1)
        else:
            return RECENT_FROM * unit, RECENT_UNTIL * unit - 1
    return least, most


@outline
def _read_epoch(text: Bytes, at: int, stop: int, form: int, unit: int, rules: int) -> tuple[int, int]:
    """A count since the epoch. One that would be a recent time in another unit is far more likely to be that."""
    negative = text[at] == _MINUS
    at += negative | (text[at] == _PLUS)
    ticks, high, outcome = read_scaled(text, at, stop, 0)
    if outcome == UNREADABLE or (form == DATE) & ((outcome != READ) | (rules & TICKS_ALLOWED == 0)):
        return 0, UNREADABLE
    ticks += negative & (outcome == INEXACT)  # It is floored.
    if (outcome == BEYOND_RANGE) | (high != 0) | below(INT_MAX + negative, ticks):
        return 0, BEYOND_RANGE
    if form == DATE:
        return -ticks if negative else ticks, BEYOND_RANGE * (ticks > LAST_DAY)
    if not negative:
        scale, index = 1, 0
        while index < 4:
            if RECENT_FROM * scale <= ticks < RECENT_UNTIL * scale:
                if scale == unit:
                    return ticks, READ
                if index == 0 and _byte(text, _number(text, at, stop)[0], stop) == _DOT:  # As from time.time().
                    return read_scaled(text, at, stop, 9)[0] // (_NANOSECONDS // unit), READ
                return 0, IN_SECONDS + index
            scale, index = 1000 * scale, index + 1
        if _digits_as_days(ticks if ticks < 10**8 else ticks // 10**6) != _NO_DATE:
            return 0, DATE_IN_DIGITS
        if (outcome == INEXACT) & (_FIRST_SERIAL <= ticks < _END_SERIAL):
            return 0, DATE_IN_DIGITS
    return -ticks if negative else ticks, UNREADABLE * (rules & TICKS_ALLOWED == 0)


@outline
def _read_boolean(text: Bytes, at: int, stop: int, rules: int, words: Longs) -> tuple[int, int]:
    at, stop = trimmed(text, at, stop)
    end, kind, value = _word(text, at, stop, words)
    if rules & EXACT != 0:
        return value, UNREADABLE * ((kind != _TRUTH) | (end != stop) | (stop - at < 4))
    if stop - at == 1 and below(text[at] - _ZERO, 2):
        return text[at] - _ZERO, READ
    return value, UNREADABLE * ((kind != _TRUTH) | (end != stop))


@inline
def read_spelling(text: Bytes, at: int, stop: int, form: int, unit: int, rules: int, words: Longs) -> tuple[int, int]:
    """Return the ticks of a time, floored to its unit, or a boolean's 0 or 1; and the outcome."""
    if form == BOOLEAN:
        return _read_boolean(text, at, stop, rules, words)
    if form == TIME_OF_DAY:
        at, stop = trimmed(text, at, stop)
        end, seconds, nanoseconds, parts = _parse_clock(text, at, stop, False, words)
        if (seconds < 0) | (end != stop):
            return 0, UNREADABLE
        parts |= HAS_OFFSET
    else:
        seconds, nanoseconds, parts = parse_moment(text, at, stop, rules, words)
        at, stop = trimmed(text, at, stop)
        if rules & EXACT != 0:
            if (parts == 0) | (parts & DOUBTFUL != 0):
                return 0, UNREADABLE
        elif parts == 0 or (form == TIMESTAMP and parts & DOUBTFUL != 0 and stop - at == 8 and text[at + 4] != _DOT):
            return _read_epoch(text, at, stop, form, unit, rules) if at < stop else (0, UNREADABLE)
    if form == DATE:  # Spreadsheets and data frames write a date with a time of midnight.
        days = seconds // DAY_SECONDS
        if (days * DAY_SECONDS != seconds) | (nanoseconds != 0) | (rules & EXACT != 0) & (parts != HAS_DATE):
            return 0, UNREADABLE
        return days * unit, BEYOND_RANGE * (abs(days) >= 1 << 31)
    ticks = nanoseconds * unit // _NANOSECONDS
    if rules & EXACT != 0 and (parts & FINER != 0) | (ticks * _NANOSECONDS != nanoseconds * unit):
        return 0, INEXACT
    ticks += seconds * unit
    # Within a second of the limit, an overflow shows as a change of sign.
    if abs(seconds) >= INT_MAX // _NANOSECONDS and (abs(seconds) - 1 > INT_MAX // unit) | (ticks ^ seconds < 0):
        return 0, BEYOND_RANGE
    return ticks, WALL_CLOCK * ((rules & LOCAL != 0) & (parts & HAS_OFFSET == 0))
