"""Window assigners: tumbling, hopping, cumulating, session and count windows, and those of a calendar."""

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Literal

import numpy as np

from streamgpu.core.location import mistake
from streamgpu.core.time import (
    DAY_SECONDS,
    MAX_DURATION_US,
    MILLISECOND_US,
    SECOND_US,
    Duration,
    format_duration,
    parse_duration,
    parse_signed_duration,
)
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.host.zones import Seconds, find_zone, from_wall_seconds, periods_of
from streamgpu.expr.syntax import CALENDAR_PERIOD, MONTHS

START, END = "window_start", "window_end"
"""The columns that hold the bounds of a result's window."""
_MAX_ROWS = 1 << 62
_DAY_US = DAY_SECONDS * SECOND_US
_FIRST_MONDAY_US, _WEEK_US, _SHORTEST_MONTH_US, _LONGEST_MONTH_US = (days * _DAY_US for days in (4, 7, 28, 31))


@dataclass(frozen=True, repr=False)
class Window:
    """A description of how rows are assigned to windows, made by `tumbling`, `hopping`, `session` or the like."""

    _size_us: int
    """A session's gap, or the step of cumulating windows."""
    _every_us: int
    _kind: Literal["fixed", "cumulating", "session", "count"] = "fixed"
    _timezone: str | None = None
    """Set for windows that follow a calendar. Their `_size_us` is only nominal."""
    _rows: int = 0
    _offset_us: int = 0
    """How long after the multiples of `_every_us`, or after the start of a month, its windows start."""
    _months: int = 0
    _period_us: int = 0
    """The size that cumulating windows grow to. Their `_offset_us` is from its multiples."""

    def __repr__(self) -> str:
        """Checkpoints know a window by this text."""
        size, every, offset_us = format_duration(self._size_us), format_duration(self._every_us), self._offset_us
        if self._kind == "cumulating":
            offset = f', offset="{format_duration(offset_us)}"' if offset_us else ""
            return f'cumulating("{format_duration(self._period_us)}", every="{every}"{offset})'
        if self._kind != "fixed":
            return f'session("{size}")' if self._kind == "session" else f"count_window({self._rows})"
        if self._months:
            size = every = f"{self._months}mo"
        elif offset_us == _FIRST_MONDAY_US and self._every_us % _WEEK_US == 0:
            every, offset_us = f"{self._every_us // _WEEK_US}w", 0
            size = every if self._size_us == self._every_us else size
        options = {
            "every": every if size != every else None,
            "timezone": None if self._months and self._timezone == "UTC" else self._timezone,
            "offset": offset_us and "-" * (offset_us < 0) + format_duration(abs(offset_us)),
        }
        given = "".join(f', {name}="{value}"' for name, value in options.items() if value)
        return f'{"tumbling" if size == every else "hopping"}("{size}"{given})'

    @property
    def _is_regular(self) -> bool:
        """Whether its windows are all of `_size_us`, and start at the multiples of `_every_us`."""
        return self._kind == "fixed" and self._timezone is None and not self._offset_us


class CalendarWindows:
    """Tumbling windows of days or months on a time zone's clock, numbered from the one that starts at or near 1970."""

    def __init__(self, window: Window) -> None:
        assert window._timezone is not None
        self._zone, self._months = window._timezone, window._months
        self._size_seconds, self._offset_seconds = window._size_us // SECOND_US, window._offset_us // SECOND_US
        # Months are counted from the year 0, as by `dt.truncate`, so that ten years are a decade.
        self._first_month = -(12 * 1970 % self._months) if self._months else 0

    def starts_us(self, windows: Seconds) -> Seconds:
        if self._months:
            months = (windows * self._months + self._first_month).astype("datetime64[M]")
            walls = months.astype("datetime64[s]").astype(np.int64)
        else:
            walls = windows * self._size_seconds
        return from_wall_seconds(walls + self._offset_seconds, self._zone) * SECOND_US

    def windows_at(self, times_us: Seconds) -> Seconds:
        first, last = self._windows_at(np.array([times_us.min(), times_us.max()]))
        return np.full(len(times_us), first) if first == last else self._windows_at(times_us)

    def _windows_at(self, times_us: Seconds) -> Seconds:
        seconds = times_us // SECOND_US
        periods, period = periods_of(seconds, self._zone)
        walls = seconds + periods.offsets[period] - self._offset_seconds
        if self._months:
            months = walls.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64)
            windows = (months - self._first_month) // self._months
        else:
            windows = walls // self._size_seconds
        # Where clocks go back over a window's start, that time comes twice. The window that has begun goes on.
        later: Seconds = windows + (times_us >= self.starts_us(windows + 1))
        return later


def tumbling(size: Duration, *, timezone: str | None = None, offset: Duration | None = None) -> Window:
    """Windows of `size` that follow one another, so that each row is in exactly one.

    Weeks ("1w") start on Monday, and months ("1mo"), quarters ("1q") and years ("1y") on their first day. Any other
    size is aligned to the epoch. With `timezone` they are that zone's calendar days, weeks or months. `offset` moves
    every start by that much, and may be negative.

    >>> tumbling("60s")
    tumbling("1m")
    """
    if timezone is not None:
        try:
            find_zone(timezone if isinstance(timezone, str) else repr(timezone))
        except ExpressionError as error:
            raise mistake(f"timezone={error}.") from None
    if months := _months_in(size):
        offset_us = _offset_us(offset)
        if abs(offset_us) >= _SHORTEST_MONTH_US * months:
            raise mistake(f"offset={offset!r} must be shorter than size={size!r}.")
        size_us = months * _LONGEST_MONTH_US
        window = Window(size_us, size_us, _timezone=timezone or "UTC", _offset_us=offset_us, _months=months)
    else:
        window = replace(hopping(size, every=size, offset=offset), _timezone=timezone)
    if window._timezone is not None and window._size_us % _DAY_US:
        raise mistake(f'timezone= is for calendar days, so size={size!r} must be whole days, such as "1d".')
    if window._timezone is not None and window._offset_us % SECOND_US:
        raise mistake(f"offset={offset!r} must be whole seconds in a calendar window.")
    return window


def hopping(size: Duration, *, every: Duration, offset: Duration | None = None) -> Window:
    """Windows of `size`, one starting `offset` after each multiple of `every`, or for weeks after each Monday.

    They overlap when `every` is less than `size`. When it is more, the rows between them are in no window.

    >>> hopping("10s", every="2s")
    hopping("10s", every="2s")
    """
    if _months_in(size) or _months_in(every):
        raise mistake('hopping windows cannot be in months, which differ in length. Use days, as in "30d".')
    size_us, every_us = whole_milliseconds(size, "size"), whole_milliseconds(every, "every")
    in_weeks = isinstance(every, str) and every.strip().endswith("w") and every_us % _WEEK_US == 0
    return Window(size_us, every_us, _offset_us=(_FIRST_MONDAY_US * in_weeks + _offset_us(offset)) % every_us)


def cumulating(size: Duration, *, every: Duration, offset: Duration | None = None) -> Window:
    """Windows that start where those of `tumbling(size)` do, and end after each `every`: the day so far, each hour.

    >>> cumulating("1d", every="1h")
    cumulating("1d", every="1h")
    """
    if _months_in(size) or _months_in(every):
        raise mistake('cumulating windows cannot be in months, which differ in length. Use days, as in "30d".')
    periods, every_us = tumbling(size, offset=offset), whole_milliseconds(every, "every")
    if periods._size_us % every_us:
        raise mistake(f"size={size!r} must be a whole multiple of every={every!r} in cumulating windows.")
    if periods._size_us == every_us:
        return periods
    return Window(every_us, every_us, "cumulating", _offset_us=periods._offset_us, _period_us=periods._size_us)


def session(gap: Duration) -> Window:
    """A window for each run of a key's rows that are less than `gap` apart. It ends `gap` after the last.

    >>> session("30m")
    session("30m")
    """
    gap_us = whole_milliseconds(gap, "gap")
    return Window(gap_us, gap_us, "session")


def count_window(rows: int) -> Window:
    """A window for each `rows` rows of a key, in the order of their times.

    >>> count_window(100)
    count_window(100)
    """
    if isinstance(rows, bool) or not isinstance(rows, Integral) or not 1 <= rows <= _MAX_ROWS:
        raise mistake(f"count_window() needs a whole number of rows, from 1 up, not {rows!r}.")
    return Window(0, 0, "count", _rows=int(rows))


def whole_milliseconds(value: Duration, what: str) -> int:
    duration_us = parse_duration(value, what)
    if duration_us % MILLISECOND_US:
        raise mistake(f"{what}={value!r} must be a whole number of milliseconds, as a window's bounds are.")
    return duration_us


def _months_in(size: Duration) -> int:
    period = CALENDAR_PERIOD.fullmatch(size.strip()) if isinstance(size, str) else None
    months = int(period[1]) * MONTHS[period[2]] if period else 0
    if months * _LONGEST_MONTH_US > MAX_DURATION_US:
        raise mistake(f"size={size!r} must be under 36,000 years.")
    return months


def _offset_us(offset: Duration | None) -> int:
    offset_us = 0 if offset is None else parse_signed_duration(offset, "offset")
    if offset_us % MILLISECOND_US:
        raise mistake(f"offset={offset!r} must be a whole number of milliseconds, as a window's bounds are.")
    return offset_us
