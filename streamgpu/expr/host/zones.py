"""A zone's offsets from UTC, for arrays of seconds since the epoch.

They come from `zoneinfo`, by way of a cached table. Arrow's own ignore the rule that a zone's file gives for times
after its last listed change, and so have no summer time after 2037.
"""

import bisect
import functools
import re
from datetime import datetime, timedelta, timezone, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np
from numpy.typing import NDArray

from streamgpu.core.time import DAY_SECONDS
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.rows.calendar import ERA_DAYS

Seconds = NDArray[np.int64]

_BLOCK_SECONDS = 366 * DAY_SECONDS
_FIRST_CHANGE = -5_364_662_400  # In 1800. No zone changed earlier.
_REGULAR_FROM = 4_102_444_800  # In 2100. From then on every zone follows a rule, and so repeats with the calendar.
_FIXED = re.compile(r"([+-])([01]\d|2[0-3]):?([0-5]\d)")


class Periods(NamedTuple):
    """Spans of time in which a zone's clock does not change."""

    starts: Seconds
    offsets: Seconds
    names: tuple[str, ...]


@functools.lru_cache(256)
def find_zone(name: str) -> tzinfo:
    if fixed := _FIXED.fullmatch(name):
        east = timedelta(hours=int(fixed[2]), minutes=int(fixed[3]))
        return timezone(-east if fixed[1] == "-" else east, name)
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise ExpressionError(
            f'"{name}" is not a time zone that this machine knows. Give one such as "Europe/Paris" or "+05:30"'
        ) from None


def periods_of(instants: Seconds, zone: str) -> tuple[Periods, Seconds]:
    """Return the zone's periods, and the index of each instant's."""
    periods, folded = _cover(instants, zone)
    return periods, np.searchsorted(periods.starts, folded, "right") - 1


def from_wall_seconds(walls: Seconds, zone: str) -> Seconds:
    """A time that a clock change repeats is the earlier, and one that it skips is the moment of the change."""
    (starts, offsets, _), folded = _cover(walls, zone)
    period = np.searchsorted(starts[1:] + offsets[:-1], folded, "right")
    instants: Seconds = walls - folded + np.maximum(folded - offsets[period], starts[period])
    return instants


def _cover(seconds: Seconds, zone: str) -> tuple[Periods, Seconds]:
    """Return periods that cover the times, and the times moved to their like in the years 1800 to 2500."""
    era = ERA_DAYS * DAY_SECONDS
    folded = np.maximum(seconds - np.maximum((seconds - _REGULAR_FROM) // era, 0) * era, _FIRST_CHANGE)
    low, high = (int(folded.min()), int(folded.max())) if len(folded) else (0, 0)
    margin = 2 * DAY_SECONDS
    return _periods(zone, (low - margin) // _BLOCK_SECONDS, (high + margin) // _BLOCK_SECONDS), folded


@functools.lru_cache(256)
def _periods(zone: str, first_block: int, last_block: int) -> Periods:
    start = first_block * _BLOCK_SECONDS
    changes = [change for block in range(first_block, last_block + 1) for change in _changes(zone, block)]
    offsets, names = zip(*(_clock(zone, second) for second in (start, *changes)), strict=True)
    return Periods(np.array([start, *changes]), np.array(offsets), names)


@functools.lru_cache(8192)
def _changes(zone: str, block: int) -> list[int]:
    """No zone has changed and changed back within a day, so a look each day finds them all."""
    days = range(block * _BLOCK_SECONDS, (block + 1) * _BLOCK_SECONDS + 1, DAY_SECONDS)
    clocks = [_clock(zone, day) for day in days]
    return [
        day + bisect.bisect_left(range(day, day + DAY_SECONDS), True, key=lambda second: _clock(zone, second) != before)
        for day, before, after in zip(days, clocks, clocks[1:], strict=False)
        if before != after
    ]


def _clock(zone: str, second: int) -> tuple[int, str]:
    moment = datetime.fromtimestamp(second, find_zone(zone))
    return int((moment.utcoffset() or timedelta()).total_seconds()), moment.tzname() or zone
