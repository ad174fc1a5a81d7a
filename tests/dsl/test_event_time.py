"""Event time from a column of any type, or from an expression."""

from datetime import date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest

import streamgpu as sg
from tests.harness import collect, rows, source

MOMENT_MS = 1709674442125
ts = sg.col("ts")
DAY_AND_TIME = {"ts": [date(2024, 3, 5)], "time": [time(22, 34, 2, 125000)]}
CASES = {
    "float seconds": ({"ts": [1709674442.125]}, "ts", MOMENT_MS),
    "a float that is just short": ({"ts": [1709674442.001]}, "ts", 1709674442001),
    "decimal": ({"ts": [Decimal("1709674442.125")]}, "ts", MOMENT_MS),
    "date": ({"ts": [date(2024, 3, 5)]}, "ts", 1709596800000),
    "text": ({"ts": ["05/Mar/2024:21:34:02 +0000"]}, "ts", MOMENT_MS - 125),
    "a log line": ({"ts": ["x [05/Mar/2024:22:34:02 +0100] y"]}, ts.str.extract(r"\[(.*?)\]"), MOMENT_MS - 125),
    "integers": ({"ts": [1709674442], "ms": [125]}, ts * 1000 + sg.col("ms"), MOMENT_MS),
    "two columns": (DAY_AND_TIME, ts.dt.combine("time"), MOMENT_MS + 3_600_000),
    "two columns, added": (DAY_AND_TIME, ts + sg.col("time"), MOMENT_MS + 3_600_000),
    "two texts, combined": ({"ts": ["5 Mar 2024"], "time": ["21:34:02.125"]}, ts.dt.combine("time"), MOMENT_MS),
    "two texts": ({"ts": ["2024-03-05"], "time": ["21:34:02.125"]}, ts + " " + sg.col("time"), MOMENT_MS),
    "wall clock": ({"ts": [datetime(2024, 3, 5, 22, 34, 2, 125000)]}, ts.dt.replace_time_zone("CET"), MOMENT_MS),
}


def starts(stream):
    return stream.window(sg.tumbling("1ms")).aggregate(n=sg.count()).select("window_start")


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_time_is_windowed(name):
    columns, event_time, expected = CASES[name]
    assert rows(starts(source(columns, event_time=event_time)[1]).collect()) == [(expected,)]


@pytest.mark.parametrize(
    ("values", "event_time"),
    [
        ([1.5, float("nan"), 1e300], "ts"),
        (["1970-01-01 00:00:01.5", "soon", None], "ts"),
        (["00:00:01.5", "soon", "25:00"], sg.lit(date(1970, 1, 1)).dt.combine("ts")),
        (["1500", "x", ""], ts.cast(int)),
        (["01.01.1970 00:00:01.500", "31.02.1970 00:00:00.000", "x"], ts.str.to_datetime("%d.%m.%Y %H:%M:%S%.f")),
    ],
)
def test_a_time_that_cannot_be_read_costs_its_own_row(values, event_time, device_name):
    topology, stream = source({"ts": values}, event_time=event_time)
    good, bad = collect(starts(stream)), collect(stream.rejected, "bad")
    topology.run(device=device_name)
    assert rows(good) == [(1500,)]
    assert ["cannot be read as a time" in reason for reason in bad.table()["reason"].to_pylist()] == [True, True]


def test_floats_in_another_unit_are_refused_until_it_is_named():
    columns = {"ts": [float(MOMENT_MS)] * 2}
    with pytest.raises(sg.DataError, match='Did you mean time_unit="ms"'):
        starts(source(columns, event_time="ts")[1]).collect()
    assert rows(starts(source(columns, event_time="ts", time_unit="ms")[1]).collect()) == [(MOMENT_MS,)]


def test_text_may_be_a_number_in_the_unit_that_is_named():
    stream = source({"ts": ["1709674442"]}, event_time="ts", time_unit="s")[1]
    assert rows(starts(stream).collect()) == [(MOMENT_MS - 125,)]


@pytest.mark.parametrize(("number", "format"), [(20240305, "%Y%m%d"), (20240305000000, "%Y%m%d%H%M%S")])
def test_dates_in_digits_are_refused_with_advice_that_works(number, format):
    columns = {"ts": [number] * 2}
    with pytest.raises(sg.DataError, match=rf'to_datetime\("{format}"\)'):
        starts(source(columns, event_time="ts")[1]).collect()
    advised = source(columns, event_time=ts.cast(str).str.to_datetime(format))[1]
    assert rows(starts(advised).collect()) == [(1709596800000,)]


def test_what_is_no_time_is_refused():
    with pytest.raises(sg.TopologyError, match="combine"):
        source(DAY_AND_TIME, event_time="time")
    with pytest.raises(sg.TopologyError, match="its own unit"):
        source({"ts": pa.array([date(2024, 3, 5)])}, event_time="ts", time_unit="s")
