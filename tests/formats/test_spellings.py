"""JSON, CSV and casts read the same times and booleans, and agree with Python's datetime and zoneinfo."""

import email.utils
import json
import random
from datetime import UTC, date, datetime, time, timedelta, timezone
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySpout
from streamgpu.devices.cpu import HOST
from streamgpu.expr.host.spellings import parse
from streamgpu.formats.csv.convert import convert
from streamgpu.formats.spellings import iso_times, unit_advice
from tests.formats.json.support import BAD, EPOCH, column, decode_lines

MOMENT = datetime(2024, 3, 5, 21, 34, 2, tzinfo=UTC)
MS = pa.timestamp("ms", "UTC")
WHOLE = """
    2024-03-05 21:34:02+00 | 2024-03-05 21:34:02 | 2024-03-05 21:34:02 UTC | 2024-03-05 22:34:02 CET | 20240305T213402Z
    2024-03-05 22:27:30+00:53:28 | 2024-03-05 21:34:02 +0000 UTC | 2024-03-06 00:34:02 +0300 +03 | 2024.03.05 21:34:02
    2024-03-05T22:34:02+01:00[Europe/Paris] | 2024-03-05T21:34:02Z[UTC] | Tue, 05 Mar 2024 21:34:02 GMT
    Tue, 5 Mar 2024 13:34:02 PST | 5 Mar 2024 16:34:02 -0500 (EST) | 05/Mar/2024:21:34:02 +0000 | 2024/3/5 21:34:02
    [05/Mar/2024:23:34:02 +0200] | Tue Mar  5 21:34:02 2024 | Tue Mar 05 21:34:02 UTC 2024 | 05-MAR-2024 21:34:02
    Tue Mar 05 21:34:02 +0000 2024 | Tue Mar 05 2024 22:34:02 GMT+0100 (Central European Standard Time)
    March 5th, 2024, 9:34:02\u202fPM | Mar. 5, 2024 09:34:02pm | 5. March 2024 21:34:02 | 1709674442000
"""
FRACTIONS = """
    2024-03-05 21:34:02.123+00 | 2024-03-05 21:34:02,123 | 2024-03-05T21:34:02.123999 | 1709674442.123 | 1709674442123.9
    2024-03-05 22:34:02.123456789 +0100 CET m=+0.000012 | Tue Mar 05 21:34:02.123456 2024 | 05/Mar/2024:21:34:02.123
"""
NO_TIMES = """
    01/02/2024 | 13/02/2024 10:00 | 24-03-05 | 5-Mar-24 | Mar 5 21:34:02 | 2024-03-05 21:34:02 IST | 2024-03/05
    2024-03-05 21:34:02 CST | 2024-03-05T21:34:02[Europe/Paris] | 2024-03-05 21:34:02 UTC+1 | 0000-00-00 00:00:00
    0044-03-15 00:00:00+00 BC | 2024-03-05 13:00 PM | 2024-03-05 21 | 5 Marc 2024 | 2024 03 05 | 30 Feb 2024
    2024-03-05T
    2024-03-05 21:34:02 +0100 +02 | 1709674442 | 1709674442123456 | 20240305 | 20240305213402 | Tue | - | 1e400
"""


def spellings(text):
    return [each.strip(" ") for line in text.strip().split("\n") for each in line.split("|")]


def read_everywhere(texts, type, stream):
    """Return the values, with None for a text that is refused, once all three readers have agreed on them."""
    cast, (cells, bad) = parse(pa.array(texts), type), convert(pa.array(texts), type, exact=False)
    assert cast.to_pylist() == cells.to_pylist() and len(bad) == cast.null_count
    found = column(map(json.dumps, texts), type, stream)
    assert pa.array([None if value == BAD else value for value in found], type).to_pylist() == cast.to_pylist()
    return cast.to_pylist()


def test_what_databases_and_loggers_write(stream):
    cases = dict.fromkeys(spellings(WHOLE), MOMENT) | dict.fromkeys(spellings(NO_TIMES))
    cases |= dict.fromkeys(spellings(FRACTIONS), MOMENT + timedelta(milliseconds=123))
    assert dict(zip(cases, read_everywhere(list(cases), MS, stream), strict=True)) == cases


@pytest.mark.parametrize(
    ("type", "cases"),
    [
        (
            pa.bool_(),
            dict.fromkeys(["t", "TRUE", "Yes", "y", "on", "1"], True)
            | dict.fromkeys(["f", " False", "no", "N", "off", "0"], False)
            | dict.fromkeys(["tru", "2", "10", "t t", "may", "x" * 12 + "t"]),
        ),
        (
            pa.date32(),
            dict.fromkeys(["20240305", "2024/03/05", "Tuesday, March 5, 2024", "2024-03-05 00:00:00"], date(2024, 3, 5))
            | dict.fromkeys(["45335", "05032024", "2024-03-05 00:00:01", "2024-03-05T00:00+01"]),
        ),
        (pa.time32("ms"), {"9:05 pm": time(21, 5), "12:00:01,5009 AM": time(0, 0, 1, 500_000), "2105": None}),
    ],
    ids=str,
)
def test_booleans_dates_and_clocks(stream, type, cases):
    assert dict(zip(cases, read_everywhere(list(cases), type, stream), strict=True)) == cases


def test_random_moments_in_every_spelling(stream):
    rng = random.Random(7)
    formats = [
        "%Y/%m/%d %H:%M:%S %z",
        "%d/%b/%Y:%H:%M:%S %z",
        "%a %b %e %H:%M:%S %z %Y",
        "%A, %B %d, %Y %I:%M:%S %p %z",
    ]
    writers = [datetime.isoformat, email.utils.format_datetime, lambda moment: f"{moment:%Y%m%dT%H%M%S%z}"]
    writers += [lambda moment, format=format: moment.strftime(format) for format in formats]
    zones = [timezone(timedelta(minutes=rng.randint(-900, 900))) for _ in range(300)]
    moments = [(EPOCH + timedelta(0, rng.randint(-(10**10), 10**11))).astimezone(zone) for zone in zones]
    assert read_everywhere([rng.choice(writers)(moment) for moment in moments], MS, stream) == moments


def test_text_with_no_offset_is_the_wall_clock_of_its_column_s_zone(stream):
    cases = {
        "2024-07-01 23:30:00": "2024-07-01T21:30Z",
        "2024-07-01 23:30:00Z": "2024-07-01T23:30Z",
        "2024-01-01": "2023-12-31T23:00Z",
        "2024-03-31 02:30": "2024-03-31T01:00Z",  # Skipped, so the moment of the change.
        "2024-10-27 02:30": "2024-10-27T00:30Z",  # Repeated, so the earlier.
        "1709674442000": "2024-03-05T21:34:02Z",
    }
    found = read_everywhere(list(cases), pa.timestamp("ms", "Europe/Paris"), stream)
    assert [moment.astimezone(UTC) for moment in found] == list(map(datetime.fromisoformat, cases.values()))
    walls = [datetime(2023, 1, 1, 12, 0, 0, 5000) + timedelta(days) for days in range(0, 900, 17)]
    found = read_everywhere(list(map(str, walls)), pa.timestamp("ms", "Australia/Lord_Howe"), stream)
    assert found == [wall.replace(tzinfo=ZoneInfo("Australia/Lord_Howe")) for wall in walls]


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_a_number_in_another_unit_is_an_error_that_names_it(stream, unit):
    units = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
    cases = {1709674442 * 1000**power: each != unit and name for power, (each, name) in enumerate(units.items())}
    cases |= {20240305: "a date", 20240305213402: "a date"} | dict.fromkeys([0, 10**7, 20240300, -1709674442], False)
    for first in cases:  # The decoder's short cut goes by its first row.
        numbers = [first, *cases]
        rows = decode_lines([b'{"t":%d}' % number for number in numbers], {"t": pa.timestamp(unit)}, stream)
        assert rows.batch.to_arrow(stream)["t"].cast(pa.int64()).to_pylist() == [n for n in numbers if not cases[n]]
    advice = unit_advice(pa.array(map(str, cases)), pa.timestamp(unit)).to_pylist()
    for said in (rows.reasons.to_pylist(), list(filter(None, advice))):
        for reason, name in zip(said, filter(None, cases.values()), strict=True):
            assert f"looks like {name} " in reason and f"not {units[unit]}" in reason


@pytest.mark.parametrize(
    ("order", "wanted"),
    [
        (None, ["01/02/2024 1:05 PM", "01/02/03", "1.2.10"]),
        ("dmy", ["2024-02-01 13:05:00", "2003-02-01", "1.2.10"]),
        ("mdy", ["2024-01-02 13:05:00", "2003-01-02", "1.2.10"]),
        ("ymd", ["01/02/2024 1:05 PM", "2001-02-03", "1.2.10"]),
    ],
)
def test_the_order_of_day_and_month_is_never_guessed(order, wanted):
    cells = pa.array(["01/02/2024 1:05 PM", "01/02/03", "1.2.10", None])
    assert iso_times(cells, order, short_years=order is not None).to_pylist() == [*wanted, None]


def test_fuzz_a_text_s_value_does_not_depend_on_what_follows_it():
    rng = random.Random(11)
    seeds = spellings(WHOLE) + spellings(FRACTIONS)
    texts = []
    for _ in range(20_000):
        text, other = rng.choice(seeds), rng.choice(seeds)
        at, start = rng.randrange(len(text) + 1), rng.randrange(len(other))
        texts.append(text[:at] + other[start : start + rng.randrange(3)] + text[at + rng.choice([0, 1, 99]) :])
    for type in MS, pa.date32(), pa.time32("s"), pa.bool_():
        values = parse(pa.array(texts), type)
        assert parse(pa.array(texts[::-1]), type)[::-1].equals(values)
    found = column(map(json.dumps, texts), MS, HOST)
    assert parse(pa.array(texts), MS).cast(pa.int64()).to_pylist() == [None if each == BAD else each for each in found]
    agreed = 0
    for text, ticks in zip(texts, found, strict=True):
        try:
            moment = datetime.fromisoformat(text)
        except ValueError:
            continue
        if ticks != BAD and text[4] == "-":
            agreed += 1
            assert ticks == (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(milliseconds=1), text
    assert agreed > 500


def test_casts_from_text_use_the_parser():
    paris = pa.timestamp("us", "Europe/Paris")
    table = pa.table({"t": ["2024-07-01 23:30:00,5"], "d": ["20240305"], "b": ["t"], "c": ["9:05 PM"]})
    rows = sg.Topology("casts").spout("texts", MemorySpout(table))
    rows = rows.select(
        cast=sg.col("t").cast(paris),
        read=sg.col("t").str.to_datetime(time_zone="Europe/Paris"),
        inferred=sg.col("t").cast(pa.timestamp("us")).str.to_datetime("%F %T,%f", time_zone="Europe/Paris"),
        day=sg.col("t").cast(pa.date32()),
        d=sg.col("d").cast(pa.date32()),
        b=sg.col("b").cast(pa.bool_()),
        c=sg.col("c").cast(pa.time32("s")),
    )
    moment = datetime(2024, 7, 1, 21, 30, 0, 500_000, UTC)
    wanted = [moment, moment, moment, date(2024, 7, 1), date(2024, 3, 5), True, time(21, 5)]
    assert [list(row.values()) for batch in rows.batches() for row in batch.to_pylist()] == [wanted]
