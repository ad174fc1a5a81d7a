"""Durations and event time. Inside the engine both are integers of microseconds."""

import re
from datetime import UTC, datetime, timedelta
from fractions import Fraction

from streamgpu.core.location import mistake

Duration = str | timedelta

MILLISECOND_US = 1_000
SECOND_US = 1_000_000
DAY_SECONDS = 86_400

# Event times lie strictly between these two, which leaves room to add or subtract any duration in 64 bits.
BEFORE_ALL_US = -(1 << 62)
"""The watermark of a stream that has promised nothing yet."""
AFTER_ALL_US = 1 << 62
"""The watermark of a stream that has ended. It closes every window."""
MAX_DURATION_US = 1 << 60

_UNITS_US = {
    "us": 1,
    "ms": MILLISECOND_US,
    "s": SECOND_US,
    "m": 60 * SECOND_US,
    "h": 3_600 * SECOND_US,
    "d": DAY_SECONDS * SECOND_US,
    "w": 7 * DAY_SECONDS * SECOND_US,
}
_PART = re.compile(r"(\d+(?:\.\d+)?)\s*(us|ms|s|m|h|d|w)\s*")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def parse_duration(value: Duration, what: str, *, allow_zero: bool = False) -> int:
    """Return `value` in microseconds. `what` names the argument in the error."""
    if isinstance(value, timedelta):
        total = Fraction(value // timedelta(microseconds=1))
    elif isinstance(value, str) and value.strip() and not _PART.sub("", value.strip()):
        total = sum((Fraction(number) * _UNITS_US[unit] for number, unit in _PART.findall(value)), Fraction())
    else:
        raise mistake(
            f'{what}={value!r} is not a duration. Give a timedelta, or a string such as "500ms", "10s", "5m", '
            '"1h30m" or "1d".'
        )
    if total < 0 or (total == 0 and not allow_zero):
        raise mistake(f"{what}={value!r} must be {'zero or more' if allow_zero else 'more than zero'}.")
    if total.denominator != 1 or total > MAX_DURATION_US:
        raise mistake(f"{what}={value!r} must be a whole number of microseconds, and under 36,000 years.")
    return int(total)


def parse_signed_duration(value: Duration, what: str) -> int:
    """Like `parse_duration`, for one that may be zero or negative."""
    if isinstance(value, str) and value.startswith("-"):
        return -parse_duration(value[1:], what, allow_zero=True)
    if isinstance(value, timedelta) and value < timedelta():
        return -parse_duration(-value, what)
    return parse_duration(value, what, allow_zero=True)


def format_duration(duration_us: int) -> str:
    """Return the shortest exact spelling in one unit, which `parse_duration` reads back."""
    for unit in ("d", "h", "m", "s", "ms"):
        if duration_us and duration_us % _UNITS_US[unit] == 0:
            return f"{duration_us // _UNITS_US[unit]}{unit}"
    return f"{duration_us}us" if duration_us else "0s"


def to_datetime(time_us: int) -> datetime | None:
    """Return the instant in UTC, or None if it is beyond the years that `datetime` holds."""
    try:
        return _EPOCH + timedelta(microseconds=time_us)
    except OverflowError:
        return None


def from_datetime(moment: datetime) -> int:
    """Return microseconds since the epoch. A time with no zone is UTC, as it is in Arrow."""
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def format_time(time_us: int) -> str:
    moment = to_datetime(time_us)
    if moment is None:
        return f"{time_us} us after the epoch"
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def closing_time(watermark_us: int) -> int:
    """Return the time up to which windows close. The last watermark also closes windows that end after it."""
    return watermark_us if watermark_us < AFTER_ALL_US else AFTER_ALL_US + 2 * MAX_DURATION_US
