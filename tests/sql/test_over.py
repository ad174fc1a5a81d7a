"""Aggregates with OVER equal DuckDB's."""

import pyarrow as pa
import pytest

pytest.importorskip("sqlglot")
pytest.importorskip("duckdb")

import streamgpu as sg
from streamgpu.connectors import MemorySink, MemorySpout
from streamgpu.devices.base import DeviceStream
from streamgpu.operators.sequence import rolling
from streamgpu.testing import Harness
from tests.harness import Pushed, collect, rows
from tests.operators import suite
from tests.operators.buffering.support import DELAY_MS, events
from tests.sql.queries import assert_same, oracle

EVENTS = events(200)
EVENTS = EVENTS.set_column(3, "ts", EVENTS["ts"].cast(pa.timestamp("ms")))
EVENTS = EVENTS.append_column("name", events(200, seed=1)["key"])
CALLS = [
    *("COUNT(*)", "COUNT(x)", "COUNT(DISTINCT name)", "SUM(x)", "SUM(x) FILTER (WHERE x > 0)", "MAX(x)", "MIN(name)"),
    *("MAX(name)", "AVG(CAST(x AS DOUBLE))", "VAR_SAMP(x)", "SUM(CAST(x AS DECIMAL(20, 2)))"),
]
PICKS = "FIRST_VALUE(name{})", "LAST_VALUE(x{})"


def duckdb_rows(text, table=EVENTS):
    duck = oracle()
    duck.register("e", table)
    return rows(duck.sql(text).to_arrow_table())


@pytest.mark.parametrize("variant", suite.variants(not_emulated=["threads", "small batches", "rebalance"]))
@pytest.mark.parametrize(
    "window",
    [
        "ORDER BY ts",
        "ORDER BY ts RANGE BETWEEN INTERVAL '0.15' SECOND PRECEDING AND CURRENT ROW",
        "ORDER BY ts, x DESC, id ROWS BETWEEN 3 PRECEDING AND CURRENT ROW",
        "ORDER BY ts, id ROWS UNBOUNDED PRECEDING",
    ],
)
def test_each_frame_equals_duckdbs(window, variant, device_name, monkeypatch):
    """As in Flink, FIRST_VALUE and LAST_VALUE skip nulls. Which of some peers is the first, SQL does not say."""
    monkeypatch.setattr(rolling, "SLACK_ROWS", 20)

    def text(nulls):
        calls = [*CALLS, *(each.format(nulls) for each in PICKS if "id" in window)]
        return (
            f"SELECT id, {', '.join(f'{call} OVER w' for call in calls)} FROM e WINDOW w AS (PARTITION BY key {window})"
        )

    def build(stream, parallelism):
        result = stream.named("rows")._topology.sql(text("").replace("FROM e", "FROM `rows`"))
        [step] = (node for node in result._graph.nodes if node.is_stateful)
        step.name, step.parallelism = suite.NAME, parallelism
        return result

    expected = duckdb_rows(text(" IGNORE NULLS").replace("'0.15' SECOND", "150 MILLISECOND"))
    case = suite.Case({"e": EVENTS}, build, lambda: expected, f"{DELAY_MS}ms", forgets="INTERVAL" in window)
    suite.check(case, variant, device_name)


def ours(text, table=EVENTS, **options):
    topology = sg.Topology("over")
    topology.spout("e", MemorySpout(table, batch_rows=30), **options)
    return rows(topology.sql(text).collect(threads=1))


def test_lag_dense_rank_frames_that_end_early_and_several_windows_equal_duckdbs():
    text = """
        SELECT id, LAG(name) OVER w, x - LAG(x, 2, 100) OVER w,
            SUM(x) OVER (w ROWS BETWEEN 4 PRECEDING AND 2 PRECEDING),
            COUNT(*) OVER (w ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING),
            DENSE_RANK() OVER (PARTITION BY key ORDER BY ts, x),
            SUM(x) OVER (PARTITION BY x IS NULL, name ORDER BY ts, x),
            COUNT(*) OVER (ORDER BY ts RANGE CURRENT ROW)
        FROM e WINDOW w AS (PARTITION BY key ORDER BY ts, id)"""
    assert_same(ours(text, event_time="ts", max_delay=f"{DELAY_MS}ms"), duckdb_rows(text), text)


def test_a_range_may_share_its_step_with_calls_that_take_two_rounds():
    text = """
        SELECT id, SUM(x) OVER w, DENSE_RANK() OVER w, COUNT(x) OVER v,
            SUM(x) OVER (v ROWS BETWEEN 3 PRECEDING AND 1 PRECEDING)
        FROM e WINDOW w AS (PARTITION BY key ORDER BY ts), v AS (PARTITION BY key ORDER BY ts, id)"""
    assert_same(ours(text, event_time="ts", max_delay=f"{DELAY_MS}ms"), duckdb_rows(text), text)


def test_a_table_with_no_time_may_be_in_any_order():
    text = "SELECT id, SUM(x) OVER (PARTITION BY key ORDER BY name DESC, x) FROM e"
    assert_same(ours(text), duckdb_rows(text), text)


def test_peers_may_span_many_batches(monkeypatch):
    monkeypatch.setattr(DeviceStream, "batch_bytes", 500)
    table = EVENTS.set_column(3, "ts", pa.array([id // 70 for id in range(200)], pa.timestamp("ms")))
    text = "SELECT id, SUM(x) OVER (PARTITION BY key ORDER BY ts) FROM e"
    assert_same(ours(text, table, event_time="ts"), duckdb_rows(text, table), text)


def test_a_late_row_that_would_be_the_peer_of_an_emitted_row_is_left_out():
    table = pa.table({"key": [*"abaa"], "ts": pa.array([10, 99, 10, 11], pa.timestamp("ms"))})
    topology = sg.Topology("late")
    topology.spout("e", MemorySpout(table), event_time="ts", max_delay="0s")
    sink = collect(topology.sql("SELECT key, ts, COUNT(*) OVER (PARTITION BY key ORDER BY ts) FROM e"))
    assert topology.run().rows_dropped == 1
    assert sorted(rows(sink)) == [("a", 10, 1), ("a", 11, 2), ("b", 99, 1)]


def test_a_cumulative_window_keeps_few_rows_and_processing_time_needs_no_watermark():
    topology = sg.Topology("clock")
    topology.spout("e", Pushed(EVENTS.schema))
    topology.sql(
        """SELECT id, SUM(x) OVER w, MIN(name) OVER w, COUNT(*) OVER (ORDER BY p RANGE INTERVAL '1' MINUTE PRECEDING)
           FROM (SELECT *, PROCTIME() AS p FROM e) WINDOW w AS (ORDER BY p)""",
        name="q",
    ).sink("out", MemorySink())
    job = Harness(topology, device="cpu")
    for first in 0, 100:
        job.push("e", EVENTS.slice(first, 100))
        job.advance("61s")
    text = "SELECT id, SUM(x) OVER w, MIN(name) OVER w, id % 100 + 1 FROM e WINDOW w AS (ORDER BY id)"
    assert_same(rows(job.output("out")), duckdb_rows(text), text)
    assert suite.stored_rows(job, "q-rolling-1") <= 101


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("SUM(x) OVER (PARTITION BY key)", "needs an ORDER BY"),
        ("SUM(x) OVER (ORDER BY ts DESC)", "must start with a time attribute, ascending"),
        ("SUM(x) OVER (ORDER BY ts ROWS BETWEEN CURRENT ROW AND 1 FOLLOWING)", "FOLLOWING is not supported"),
        ("SUM(x) OVER (ORDER BY ts ROWS BETWEEN 1 PRECEDING AND 2 PRECEDING)", "ends before it starts"),
        ("SUM(x) OVER (ORDER BY ts RANGE 5 PRECEDING)", "an interval of days or less"),
        ("SUM(x) OVER (ORDER BY ts ROWS 2 PRECEDING EXCLUDE CURRENT ROW)", "EXCLUDE .* is not supported"),
        ("LEAD(x) OVER (ORDER BY ts)", "LEAD is not supported"),
        ("LISTAGG(name) OVER (ORDER BY ts)", "LISTAGG with OVER is not supported"),
        ("SUMM(x) OVER (ORDER BY ts)", 'Did you mean "SUM"'),
    ],
)
def test_what_is_not_supported_is_refused_by_name(call, message):
    with pytest.raises(sg.TopologyError, match=message):
        ours(f"SELECT {call} FROM e", event_time="ts")
