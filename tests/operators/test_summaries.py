"""Every aggregate in every kind of window, through the shared suite, against DuckDB."""

import numpy as np
import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.testing import Harness
from tests.harness import Pushed, collect
from tests.operators import suite

k, x, s, d = map(sg.col, "kxsd")
ORDER = "ORDER BY ts, n"
# All kinds of window use these same aggregates, so that they share their kernels.
AGGREGATES = {
    "rows": (sg.count(), "count(*)"),
    "deviation": (x.std(), "stddev_samp(x)"),
    "first": (s.first(), f"first(s {ORDER}) FILTER (s IS NOT NULL)"),
    "top": (s.max_by("x"), "first(s ORDER BY x DESC, ts, n) FILTER (s IS NOT NULL AND x IS NOT NULL)"),
    "distinct": (x.filter(x > 3).n_unique(), "count(DISTINCT x) FILTER (x > 3)"),
    "distinct_too": (x.filter(x < 10).n_unique(), "count(DISTINCT x) FILTER (x < 10)"),
    "median": (x.approx_quantile(0.5), "quantile_disc(x, 0.5)::DOUBLE"),  # Small integers are exact.
}
EXPRS = {name: expr for name, (expr, _) in AGGREGATES.items()}
SQL = ", ".join(sql for _, sql in AGGREGATES.values())
HOUR_MS = 3_600_000


def events(rows=400, step_ms=25, start_ms=-3000):
    """Up to 40 steps out of order, with many ties, a hot key and nulls everywhere."""
    rng = np.random.default_rng(6)

    def with_nulls(values):
        return pa.array(values, mask=rng.random(rows) < 0.15)

    steps = (np.arange(rows) - rng.integers(0, 36, rows)) // 4 * 4
    return pa.table(
        {
            "k": with_nulls(rng.integers(0, 12, rows) * (rng.random(rows) < 0.6)),
            "x": with_nulls(rng.integers(-5, 20, rows)),
            "s": with_nulls(["é" * size + str(n) for n, size in enumerate(rng.integers(0, 9, rows))]),
            "ts": start_ms + steps * step_ms,
            "n": np.arange(rows),
        }
    )


EVENTS = events()
AUTUMN = events(step_ms=HOUR_MS // 4, start_ms=1_729_900_000_000)  # Over the night of 27 October 2024.
SESSIONS = f"""
    WITH marked AS (SELECT *, coalesce(ts - lag(ts) OVER (PARTITION BY k {ORDER}) >= 400, true) AS opens FROM t),
    numbered AS (SELECT *, sum(opens::INT) OVER (PARTITION BY k {ORDER}) AS number FROM marked)
    SELECT min(ts), max(ts) + 400, k, {SQL} FROM numbered GROUP BY k, number"""
COUNTED = f"""
    WITH numbered AS (SELECT *, (row_number() OVER (PARTITION BY k {ORDER}) - 1) // 7 AS number FROM t)
    SELECT min(ts), max(ts) + 1, k, {SQL} FROM numbered GROUP BY k, number"""
DAYS = f"""
    WITH dated AS (SELECT *, (make_timestamptz(ts * 1000) AT TIME ZONE 'Europe/Paris')::DATE::TIMESTAMP AS day FROM t)
    SELECT epoch_ms(day AT TIME ZONE 'Europe/Paris'), epoch_ms((day + INTERVAL 1 DAY) AT TIME ZONE 'Europe/Paris'),
        k, {SQL} FROM dated GROUP BY day, k"""


def hops(size, every):
    return f"""SELECT start, start + {size}, k, {SQL} FROM t, (SELECT range * {every} AS start FROM range(-50, 50))
        WHERE start <= ts AND ts < start + {size} GROUP BY start, k"""


KINDS = {
    "tumbling": (sg.tumbling("1s"), None, hops(1000, 1000)),
    "hopping": (sg.hopping("1100ms", every="300ms"), None, hops(1100, 300)),
    "gaps": (sg.hopping("300ms", every="1s"), None, hops(300, 1000)),
    "days": (sg.tumbling("1d", timezone="Europe/Paris"), None, DAYS),
    "session": (sg.session("400ms"), None, SESSIONS),
    "count": (sg.count_window(7), None, COUNTED),
    "early": (sg.hopping("2s", every="1s"), "1ms", hops(2000, 1000)),
    "running": (None, None, f"SELECT k, {SQL} FROM t GROUP BY k"),
}


@pytest.mark.parametrize("variant", suite.VARIANTS)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_each_kind_of_window(kind, variant, device_name, duck):
    window, emit, query = KINDS[kind]
    table = AUTUMN if kind == "days" else EVENTS
    duck.register("t", table)

    def build(stream, parallelism):
        keyed = stream.key_by("k", parallelism=parallelism)
        return (keyed if window is None else keyed.window(window, emit=emit)).aggregate(**EXPRS)

    max_delay, forgets = "10h" if kind == "days" else "1s", kind not in ("count", "running")
    case = suite.Case({"in": table}, build, lambda: duck.sql(query).fetchall(), max_delay, forgets=forgets)
    suite.check(case, variant, device_name)


@pytest.mark.slow
def test_all_the_columns_of_an_early_result_are_of_the_same_rows():
    """A spill emits changes, and may come between any two batches."""
    window, emit, _ = KINDS["early"]
    topology = sg.Topology("early")
    stream = topology.spout("in", Pushed(EVENTS.schema), event_time="ts", max_delay="1s")
    collect(stream.key_by("k", parallelism=2).window(window, emit=emit).aggregate(**EXPRS))
    with suite.spilling(EVENTS.nbytes):
        harness = Harness(topology, threads=2, device="cpu")
        harness.push("in", EVENTS[:100])
        harness.finish()

    with_values = [row for row in harness.output("out").to_pylist() if row["top"] is not None]
    assert with_values
    assert all(row["median"] is not None and row["distinct"] + row["distinct_too"] for row in with_values)
