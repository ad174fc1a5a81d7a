"""Windows whose results late rows correct, against the rule applied a row at a time."""

import contextlib
import random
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
    "hopping": (sg.hopping("25h", every="10h"), 25, 10, 0),
    "gaps": (sg.hopping("4h", every="10h"), 4, 10, 0),
    "days": (sg.tumbling("1d", timezone="Etc/GMT-3"), 24, 24, 3),
}
"""Each with its size, its step and how far its zone is ahead, in hours."""


def job(window, lateness="17h", **options):
    topology = sg.Topology("test")
    columns = dict.fromkeys(["id", "key", "x", "ts"], pa.int64())
    keyed = topology.spout("in", Pushed(columns), event_time="ts", max_delay="2h").key_by("key")
    results = keyed.window(window, allowed_lateness=lateness, **options).aggregate(
        n=sg.count(), sum=x.sum(), median=x.median(), all=x.implode()
    )
    collect(results := results.named("windows"))
    collect(results.late.select("id"), "late")
    collect(results.window(sg.tumbling("50h")).aggregate(n=sg.col("n").sum()), "outer")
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


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.not_emulated) for seed in range(1, 4))])
@pytest.mark.parametrize(
    "kind", ["hopping", *(pytest.param(k, marks=pytest.mark.not_emulated) for k in WINDOWS if k != "hopping")]
)
def test_the_rows_that_are_left_follow_from_each_arrival(kind, seed, device_name):
    rng, (window, *hours) = random.Random(f"{kind} {seed}"), WINDOWS[kind]
    size, every, ahead = (each * HOUR_MS for each in hours)
    options = {"emit": "1s"} if seed == 3 else {}
    times = [(at - rng.choice([0, 0, 1, rng.randrange(70)])) * HOUR_MS for at in range(160)]
    given = [{"id": id, "key": rng.randrange(4), "x": rng.randrange(9), "ts": ts} for id, ts in enumerate(times)]
    judged = [
        row | {"ts": row["ts"] + ahead, "arrival": row["arrival"] + ahead - 17 * HOUR_MS}
        for row in late_oracle.with_arrivals(given, 2 * HOUR_MS)
    ]

    def expected(count, until):
        for (start, end, key), own in late_oracle.by_window(judged[:count], size, every).items():
            if end - ahead <= until:
                values = [row["x"] for row in late_oracle.in_event_order(own)]
                middle = (sorted(values)[len(own) // 2] + sorted(values)[(len(own) - 1) // 2]) / 2
                yield start - ahead, end - ahead, key, len(own), sum(values), middle, values

    with suite.spilling(piece_bytes=600) if seed % 2 else contextlib.nullcontext():
        harness, count = Harness(job(window, **options), seed=seed, threads=1 + seed, device=device_name), 0
        while count < len(given):
            harness.push("in", given[count : (count := count + rng.choice([1, 4, 25]))])
            if (event := rng.random()) < 0.2:
                harness.crash()
                harness.restore(threads=rng.choice([1, 4]))
            elif event < 0.4:
                harness.rebalance({"windows": rng.choice([1, 2, 3])})
            elif event < 0.8:
                harness.checkpoint()
                until = late_oracle.FOREVER if options else max(times[:count]) - 2 * HOUR_MS
                assert sorted(suite.settled(harness.output("out"))) == sorted(expected(count, until))
        harness.finish()
    results, outer = sorted(expected(count, late_oracle.FOREVER)), defaultdict(int)
    assert sorted(suite.settled(harness.output("out"))) == results
    missed = [(row["id"],) for row in late_oracle.missed_windows(judged, size, every)]
    assert sorted(rows(harness.output("late"))) == missed != []
    for _, end, _, n, *_ in results:
        outer[(end - 1) // (50 * HOUR_MS) * 50 * HOUR_MS] += n
    assert sorted((start, n) for start, _, n in rows(harness.output("outer"))) == sorted(outer.items())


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
        (sg.session("1s"), {}, "bounds a late row cannot move"),
        (sg.count_window(2), {}, "bounds a late row cannot move"),
        (sg.tumbling("1s"), {"time": "processing"}, "no row is ever late"),
    ],
)
def test_windows_that_cannot_be_corrected_are_refused(window, options, message):
    with pytest.raises(sg.TopologyError, match=message):
        source({"ts": [0]}, event_time="ts")[1].window(window, allowed_lateness="1m", **options)
