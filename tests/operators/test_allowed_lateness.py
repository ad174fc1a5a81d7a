"""Windows whose results late rows correct, against the rule applied a row at a time."""

import contextlib
import random
import statistics
from collections import defaultdict

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.testing import Harness
from tests import late_oracle
from tests.harness import Pushed, collect, rows, source
from tests.operators import suite

HOUR_MS = 3_600_000
x = sg.col("x")

WINDOWS = {
    "tumbling": (sg.tumbling("10h"), 10, 10, 0),
    "hopping": (sg.hopping("25h", every="10h", offset="-3h"), 25, 10, 3),
    "gaps": (sg.hopping("4h", every="10h"), 4, 10, 0),
    "days": (sg.tumbling("1d", timezone="Etc/GMT-3"), 24, 24, 3),
    "sessions": (sg.session("4h"), 4, 4, 0),
}
"""Each with its size, its step and how much earlier its zone or offset starts it, in hours."""


def job(window, lateness="17h", **options):
    topology = sg.Topology("test")
    columns = dict.fromkeys(["id", "key", "x", "ts"], pa.int64())
    keyed = topology.spout("in", Pushed(columns), event_time="ts", max_delay="2h").key_by("key")
    results = keyed.window(window, allowed_lateness=lateness, **options).aggregate(
        n=sg.count(), sum=x.sum(), median=x.median(), all=x.implode()
    )
    collect(results := results.named("windows"))
    collect(results.late.select("id"), "late")
    outer = results.window(sg.tumbling("50h"), allowed_lateness="1h" if options else None)
    collect(outer.aggregate(n=sg.col("n").sum()), "outer")
    return topology


def push(harness, *hours):
    harness.push("in", [{"id": hour, "key": 0, "x": hour, "ts": hour * HOUR_MS} for hour in hours])


def changes(harness):
    return [(start // HOUR_MS, values, op) for start, *_, values, op in rows(harness.output("out"))]


def test_a_result_comes_at_its_end_is_corrected_and_is_then_freed():
    harness = Harness(job(sg.tumbling("10h")))
    push(harness, 5, 11)
    harness.checkpoint()
    assert changes(harness) == []
    push(harness, 12)
    assert changes(harness) == [(0, [5], "insert")]
    push(harness, 3)
    assert changes(harness)[1:] == [(0, [5], "retract"), (0, [3, 5], "insert")]
    push(harness, 28, 4, 29, 1)
    assert rows(harness.output("late")) == [(1,)]
    assert sorted(suite.settled(harness.output("out")))[0][-1] == [3, 4, 5]
    assert harness.table("windows")["window_start"].cast(pa.int64()).to_pylist() == [10 * HOUR_MS, 20 * HOUR_MS]


def test_a_late_row_joins_two_sessions_or_opens_one_again():
    harness = Harness(job(sg.session("4h"), "30h"))
    push(harness, 0, 6, 20)
    assert changes(harness) == [(0, [0], "insert"), (6, [6], "insert")]
    push(harness, 3, 21)
    assert sorted(changes(harness)[2:4]) == [(0, [0], "retract"), (6, [6], "retract")]
    assert changes(harness)[4:] == [(0, [0, 3, 6], "insert")]
    push(harness, 9, 12, 15, 18, 22)
    assert suite.settled(harness.output("out")) == []
    assert harness.table("windows")["all"].to_pylist() == [[0, 3, 6, 9, 12, 15, 18, 20, 21, 22]]


def groups_of(kind, given):
    """Return the rows of each window and key, and the rows that are left out."""
    size, every, ahead = (hours * HOUR_MS for hours in WINDOWS[kind][1:])
    judged = [row | {"arrival": max(row["arrival"] - 17 * HOUR_MS, row["ts"])} for row in given]
    if kind == "sessions":
        taken, missed = late_oracle.judged(judged, late_oracle.session_takes(size))
        runs = (run for own in late_oracle.by_key(taken).values() for run in late_oracle.sessions(own, size))
        return {(run[0]["ts"], run[-1]["ts"] + size, run[0]["key"]): run for run in runs}, missed
    judged = [row | {"ts": row["ts"] + ahead, "arrival": row["arrival"] + ahead} for row in judged]
    groups = late_oracle.by_window(judged, size, every).items()
    missed = late_oracle.missed_windows(judged, size, every)
    return {(start - ahead, end - ahead, key): own for (start, end, key), own in groups}, missed


def results_of(groups, until=late_oracle.FOREVER):
    values = {group: [row["x"] for row in late_oracle.in_event_order(own)] for group, own in groups.items()}
    return sorted((*group, len(v), sum(v), statistics.median(v), v) for group, v in values.items() if group[1] <= until)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        pytest.param(kind, seed, marks=[] if (kind, seed) == ("sessions", 0) else pytest.mark.not_emulated)
        for kind, seeds in {
            "tumbling": [0],
            "hopping": [1, 3],
            "gaps": [2],
            "days": [1],
            "sessions": [0, 1],
        }.items()
        for seed in seeds
    ],
)
def test_the_rows_that_are_left_follow_from_each_arrival(kind, seed, device_name):
    """Odd seeds spill, and with seed 3 fixed windows give early results too."""
    rng, window = random.Random(f"{kind} {seed}"), WINDOWS[kind][0]
    options = {"emit": "1s"} if seed == 3 and kind != "sessions" else {}
    times = [(at - rng.choice([0, 1, rng.randrange(20), rng.randrange(70)])) * HOUR_MS for at in range(90)]
    pushed = [{"id": id, "key": rng.randrange(3), "x": rng.randrange(9), "ts": ts} for id, ts in enumerate(times)]
    given = late_oracle.with_arrivals(pushed, 2 * HOUR_MS)
    with suite.spilling(piece_bytes=1500) if seed % 2 else contextlib.nullcontext():
        harness, count = Harness(job(window, **options), seed=seed, threads=1 + seed % 4, device=device_name), 0
        while count < len(given):
            harness.push("in", pushed[count : (count := count + rng.choice([1, 4, 20]))])
            if (event := rng.random()) < 0.2:
                harness.crash()
                harness.restore(threads=rng.choice([1, 4]))
            elif event < 0.4:
                harness.rebalance({"windows": rng.choice([1, 2, 3])})
            elif event < 0.8:
                harness.checkpoint()
                watermark = max(times[:count]) - 2 * HOUR_MS
                waits = [kind == "sessions" and row["ts"] < row["arrival"] == watermark for row in given[:count]]
                groups, _ = groups_of(kind, [row for row, waiting in zip(given, waits, strict=False) if not waiting])
                expected = results_of(groups) if options else results_of(groups, watermark)
                assert sorted(suite.settled(harness.output("out"))) == expected
        harness.finish()
    (groups, missed), outer = groups_of(kind, given), defaultdict(int)
    assert sorted(suite.settled(harness.output("out"))) == results_of(groups)
    assert sorted(rows(harness.output("late"))) == sorted((row["id"],) for row in missed) != []
    for (_, end, _), own in groups.items():
        outer[(end - 1) // (50 * HOUR_MS) * 50 * HOUR_MS] += len(own)
    assert sorted((start, n) for start, _, n in suite.settled(harness.output("outer"))) == sorted(outer.items())


def test_an_upgrade_may_shorten_the_lateness_but_not_lengthen_it():
    harness = Harness(job(window := sg.tumbling("10h")))
    push(harness, 5, 20)
    harness.restore(job(window, "1h"))
    push(harness, 6, 21)
    assert (changes(harness), rows(harness.output("late"))) == ([(0, [5], "insert")], [(6,)])
    for edited, reason in (job(window), "its allowed_lateness was 1h"), (job(window, "1h", emit="1s"), "had no emit="):
        with pytest.raises(sg.TopologyError, match=reason):
            harness.restore(edited)


@pytest.mark.parametrize(
    ("window", "options", "message"),
    [
        (sg.count_window(2), {}, "would shift every later window"),
        (sg.tumbling("1s"), {"time": "processing"}, "no row is ever late"),
    ],
)
def test_windows_that_cannot_be_corrected_are_refused(window, options, message):
    with pytest.raises(sg.TopologyError, match=message):
        source({"ts": [0]}, event_time="ts")[1].window(window, allowed_lateness="1m", **options)
