"""Weeks, months and offsets, in every step that has windows."""

import random
from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest

import streamgpu as sg
from tests.harness import rows, source
from tests.operators import suite

DAY_MS = 86_400_000
_rng = random.Random(0)
_times = [1_698_000_000_000 + DAY_MS * n * 2 // 3 + _rng.randrange(3 * DAY_MS) for n in range(300)]
EVENTS = pa.table({"id": range(300), "key": [_rng.randrange(3) for _ in _times], "ts": _times})


def starts(first, step, zone="UTC"):
    """Return the starts of windows on a zone's clock, in epoch ms. `step` is a timedelta, or a number of months."""
    walls = [
        first + n * step
        if isinstance(step, timedelta)
        else first.replace(first.year + n * step // 12, 1 + n * step % 12)
        for n in range(400)
    ]
    return [round(wall.replace(tzinfo=ZoneInfo(zone)).timestamp() * 1000) for wall in walls]


WEEK = timedelta(weeks=1)
WINDOWS = [  # Each with its starts, and how many of those steps it lasts.
    (sg.tumbling("1w"), starts(datetime(2023, 1, 2), WEEK), 1),
    (sg.tumbling("7d"), starts(datetime(2023, 1, 5), WEEK), 1),
    (sg.tumbling("1w", timezone="America/New_York", offset="-1d"), starts(datetime(2023, 1, 1), WEEK, "EST5EDT"), 1),
    (sg.tumbling("1mo"), starts(datetime(2023, 1, 1), 1), 1),
    (sg.tumbling("1q", timezone="Europe/Paris", offset="6h"), starts(datetime(2023, 1, 1, 6), 3, "Europe/Paris"), 1),
    (sg.hopping("3w", every="1w", offset="90m"), starts(datetime(2023, 1, 2, 1, 30), WEEK), 3),
]
each_window = pytest.mark.parametrize(("window", "bounds", "steps"), WINDOWS, ids=[repr(each[0]) for each in WINDOWS])


def in_windows(bounds, steps):
    pairs = list(zip(bounds, bounds[steps:], strict=False))
    return [(start, end, row) for row in rows(EVENTS) for start, end in pairs if start <= row[2] < end]


@pytest.mark.parametrize("variant", ["threads", pytest.param("spilling", marks=pytest.mark.slow)])
@each_window
def test_aggregates(window, bounds, steps, variant):
    def build(stream, parallelism):
        return stream.key_by("key", parallelism=parallelism).window(window).aggregate(n=sg.count())

    counts = Counter((start, end, row[1]) for start, end, row in in_windows(bounds, steps))
    case = suite.Case({"events": EVENTS}, build, lambda: [(*group, n) for group, n in counts.items()], max_delay="3d")
    suite.check(case, variant, "cpu")


@each_window
def test_late_rows_top_n_and_joins(window, bounds, steps):
    """With no delay, a row misses the windows that had ended by the latest time before it."""
    arrivals = {id: max(_times[: id + 1]) for id in range(len(_times))}
    taken = [(start, row) for start, end, row in in_windows(bounds, steps) if end > arrivals[row[0]]]
    stream = source(EVENTS, 40, event_time="ts", max_delay="0s", late="drop")[1]
    counts = Counter(start for start, _ in taken)
    windowed = stream.window(window)
    assert dict(rows(windowed.aggregate(n=sg.count()).select("window_start", "n").collect())) == counts
    best = {start: row[0] for start, row in taken}
    assert dict(rows(windowed.top_k(1, by="id").select("window_start", "id").collect())) == best
    pairs = stream.join(stream, on="id", window=window).select("window_start", "id").collect()
    assert sorted(rows(pairs)) == sorted((start, row[0]) for start, row in taken)


@pytest.mark.parametrize("size", ["1w", "2w", "1mo", "5mo", "1y", "10y"])
def test_windows_start_where_truncate_puts_their_rows(size):
    times = pa.array([datetime(1969, 12, 29, tzinfo=UTC) + timedelta(days=97 * n) for n in range(-30, 200)])
    stream = source({"ts": times}, event_time="ts")[1]
    found = stream.window(sg.tumbling(size)).aggregate(first=sg.col("ts").min().dt.truncate(size))
    assert all(start == first for start, _, first in rows(found.collect()))


def test_a_window_is_known_by_where_it_starts_however_that_is_written():
    assert sg.tumbling("7d", offset="4d") == sg.tumbling("1w") != sg.tumbling("7d")
    assert repr(sg.tumbling("1h", offset="-15m")) == 'tumbling("1h", offset="45m")'
    assert len({repr(each[0]) for each in WINDOWS}) == len(WINDOWS)
    assert all(eval(repr(each[0]), vars(sg)) == each[0] for each in WINDOWS)
    with pytest.raises(sg.TopologyError, match="cannot be in months"):
        sg.hopping("1mo", every="1d")
    with pytest.raises(sg.TopologyError, match="must be shorter"):
        sg.tumbling("1mo", offset="30d")
