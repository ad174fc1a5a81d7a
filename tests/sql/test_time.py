"""Windows and joins by time, on streams that have no end. DuckDB is given the same rows, with their windows listed."""

import itertools
import random
import re
from collections import Counter
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest

pytest.importorskip("sqlglot")
pytest.importorskip("duckdb")

import streamgpu as sg
from streamgpu.connectors import MemorySink, MemorySpout
from streamgpu.sql.catalog import Catalog
from streamgpu.sql.dialect import parse
from streamgpu.sql.errors import SqlText
from streamgpu.sql.query import build
from streamgpu.sql.relation import LookupSource
from streamgpu.sql.scope import Bindings, fields_of
from streamgpu.testing import Harness
from tests.changes import tables as changes
from tests.harness import Pushed, rows, source
from tests.sql.queries import assert_same, oracle, rows_left

SCHEMA = pa.schema({"id": pa.int64(), "k": pa.int64(), "v": pa.int64(), "t": pa.timestamp("ms")})


def seconds(count):
    return f"INTERVAL '{count}' SECOND"


def listed(table, first_ms, length_ms, where="TRUE"):
    """Each row beside each of its windows, where `n` counts the windows."""
    start, end = f"epoch_ms({first_ms})", f"epoch_ms({first_ms} + {length_ms})"
    return f"""(SELECT {table}.*, {start} AS window_start, {end} AS window_end,
        {end} - INTERVAL 1 MILLISECOND AS window_time
        FROM {table}, range(-60, 60) AS numbers(n) WHERE t >= {start} AND t < {end} AND {where})"""


def sessions(table):
    return f"""(SELECT id, k, v, t, MIN(t) OVER w AS window_start, MAX(t) OVER w + {seconds(2)} AS window_end,
        window_end - INTERVAL 1 MILLISECOND AS window_time FROM (
        SELECT *, SUM(is_new) OVER (PARTITION BY k ORDER BY t) AS number FROM (
            SELECT *, COALESCE(t > LAG(t) OVER (PARTITION BY k ORDER BY t) + {seconds(2)}, TRUE)::INT AS is_new
            FROM {table})) WINDOW w AS (PARTITION BY k, number))"""


WINDOWS = {
    "tumble": (f"TABLE(TUMBLE(TABLE {{}}, DESCRIPTOR(t), {seconds(5)}))", lambda t: listed(t, "n * 5000", 5000)),
    "offset": (
        f"TUMBLE(TABLE {{}}, DESCRIPTOR(t), {seconds(5)}, {seconds(-1)})",
        lambda t: listed(t, "n * 5000 - 1000", 5000),
    ),
    "hop": (f"HOP(TABLE {{}}, DESCRIPTOR(t), {seconds(2)}, {seconds(5)})", lambda t: listed(t, "n * 2000", 5000)),
    "cumulate": (
        f"CUMULATE(DATA => TABLE {{}}, TIMECOL => DESCRIPTOR(t), STEP => {seconds(2)}, SIZE => {seconds(6)})",
        lambda t: listed(t, "(n + 60) // 3 * 6000 - 120000", "((n + 60) % 3 + 1) * 2000"),
    ),
    "session": (f"SESSION(TABLE {{}} PARTITION BY k, DESCRIPTOR(t), {seconds(2)})", sessions),
}
BOUNDS = "window_start, window_end"
SAME_WINDOW = "x.window_start = y.window_start AND x.window_end = y.window_end"
COUNTS = f"SELECT {BOUNDS}, k, COUNT(*) AS n FROM {{a}} GROUP BY {BOUNDS}, k"
OF_WINDOWS = {
    "aggregate": f"SELECT {BOUNDS}, k, COUNT(*), SUM(v) FROM {{a}} WHERE v > -2 GROUP BY {BOUNDS}, k HAVING MAX(v) > 0",
    "rows": f"SELECT id, {BOUNDS} FROM {{a}} WHERE window_start > TIMESTAMP '1970-01-01 00:00:00'",
    "top": f"""SELECT * FROM (
        SELECT id, window_end, ROW_NUMBER() OVER (PARTITION BY {BOUNDS} ORDER BY v DESC, id) AS place FROM {{a}})
        WHERE place <= 2""",
    "top of counts": f"""SELECT k, window_end FROM (
        SELECT *, RANK() OVER (PARTITION BY {BOUNDS} ORDER BY n DESC) AS place FROM ({COUNTS})) WHERE place = 1""",
    "counts of counts": f"SELECT {BOUNDS}, n, COUNT(*) FROM ({COUNTS}) GROUP BY {BOUNDS}, n",
    "join": f"""SELECT x.id, y.id, x.window_end, y.window_end
        FROM {{a}} x FULL JOIN {{b}} y ON {SAME_WINDOW} AND x.k = y.k""",
    "join to counts": f"SELECT x.id, n, x.window_start FROM {{b}} x JOIN ({COUNTS}) y ON {SAME_WINDOW} AND x.k = y.k",
    "anti": f"""SELECT id, window_end FROM {{a}} x
        WHERE NOT EXISTS (SELECT 1 FROM {{b}} y WHERE {SAME_WINDOW} AND x.v = y.v)""",
    "best": f"""SELECT id, most, y.window_end FROM {{a}} x
        JOIN (SELECT {BOUNDS}, k, MAX(v) AS most FROM {{a}} GROUP BY {BOUNDS}, k) y ON {SAME_WINDOW} AND x.k = y.k
        AND v = most WHERE id > 3""",
    "windows of windows": f"""WITH w AS (
        SELECT window_time AS t, COUNT(*) AS v FROM {{a}} GROUP BY {BOUNDS}, window_time)
        SELECT window_end, SUM(v) FROM {{w}} GROUP BY {BOUNDS}""",
}
NEAR = f"a.k = b.k AND b.t BETWEEN a.t - {seconds(1)} AND a.t + {seconds(3)}"
TUMBLING = f"TUMBLE(t, {seconds(5)})"
BY_TIME = {
    "interval": f"SELECT a.id, b.id FROM a, b WHERE {NEAR} AND a.v <> b.v",
    "strict interval": f"SELECT a.id, b.id FROM a LEFT JOIN b ON a.t > b.t AND {seconds(2)} + b.t > a.t",
    "interval in EXISTS": f"SELECT id FROM a WHERE EXISTS (SELECT * FROM b WHERE {NEAR})",
    "interval in NOT EXISTS": f"SELECT id FROM a WHERE NOT EXISTS (SELECT 1 FROM b WHERE {NEAR})",
    "interval in IN": f"SELECT id FROM a WHERE v IN (SELECT v FROM b WHERE {NEAR})",
    "interval after an outer join": f"SELECT a.id, b.id FROM a LEFT JOIN b ON a.v <> b.v WHERE {NEAR}",
    "top by QUALIFY": f"""SELECT id FROM {{a}}
        QUALIFY ROW_NUMBER() OVER (PARTITION BY {BOUNDS} ORDER BY v DESC, id) <= 2""",
    "windows after an interval": f"""WITH w AS (SELECT a.t, b.v FROM a JOIN b ON {NEAR})
        SELECT window_end, SUM(v) FROM {{w}} GROUP BY {BOUNDS}""",
    "two intervals": f"""SELECT a.id, b.id, c.id FROM a JOIN b ON {NEAR}
        JOIN b c ON c.k = a.k AND c.t >= a.t AND c.t <= a.t + {seconds(1)}""",
    "a rollup of windows": f"SELECT window_end, k, GROUPING(k), SUM(v) FROM {{a}} GROUP BY {BOUNDS}, ROLLUP (k)",
    "windows in HAVING": f"""SELECT window_end, k FROM {{a}} x GROUP BY {BOUNDS}, k HAVING COUNT(*) >= (
        SELECT MAX(n) FROM ({COUNTS}) y WHERE {SAME_WINDOW})""",
    "windows in IN": f"""SELECT * FROM ({COUNTS}) x
        WHERE n IN (SELECT COUNT(*) FROM {{b}} y WHERE {SAME_WINDOW} GROUP BY {BOUNDS}, k)""",
    "the older windows": (
        f"SELECT k, TUMBLE_START(t, {seconds(5)}), TUMBLE_END(t, {seconds(5)}), MIN(v) FROM a GROUP BY k, {TUMBLING}",
        f"SELECT k, {BOUNDS}, MIN(v) FROM {{a}} GROUP BY ALL",
    ),
    "the older sessions": (
        f"SELECT k, SESSION_END(t, {seconds(2)}), MIN(v) FROM a WHERE v > 0 GROUP BY SESSION(t, {seconds(2)}), k",
        f"WITH c AS (FROM a WHERE v > 0) SELECT k, window_end, MIN(v) FROM {sessions('c')} GROUP BY ALL",
    ),
}
FIRST_AND_LAST = "SELECT k, id FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY k ORDER BY {}) AS n FROM a) WHERE n = 1"


def events(seed):
    """Times are distinct, on a grid that meets the windows' bounds, and out of order by less than two seconds."""
    rng = random.Random(seed)
    times = sorted(rng.sample(range(-8000, 22_000, 250), 45), key=lambda time: time + rng.randrange(2000))
    return [
        {"id": id, "k": rng.choice([1, 2, 3, None]), "v": rng.choice([*range(-3, 5), None]), "t": time}
        for id, time in enumerate(times)
    ]


def topology_of(query, **options):
    topology = sg.Topology("time")
    for name in "ab":
        topology.spout(name, Pushed(SCHEMA), event_time="t", max_delay="2s")
    topology.sql(query, **options).sink("out", MemorySink())
    return topology


def output_of(topology, device="cpu"):
    """The watermark alone must bring out every row: the input does not end."""
    harness = Harness(topology, threads=4, device=device)
    for start in range(0, 45, 9):
        for seed, name in enumerate("ab"):
            harness.push(name, events(seed)[start : start + 9])
        if start == 18:
            harness.restore()
    before_end = harness.output("out")
    harness.finish()
    assert len(before_end) > len(harness.output("out")) / 3
    return harness.output("out")


def check(query, same_in_duckdb, *, is_bounded_in_time=True, device="cpu"):
    topology, duck = topology_of(query), oracle()
    for seed, name in enumerate("ab"):
        duck.from_arrow(pa.Table.from_pylist(events(seed), SCHEMA)).create(name)
    output, expected = output_of(topology, device), rows(duck.sql(same_in_duckdb).to_arrow_table())
    assert expected
    assert_same(rows_left(output), expected, query)
    assert ("_op" not in output.column_names and "keeps for ever" not in topology.explain()) == is_bounded_in_time


def with_windows(query, kind):
    ours, theirs = WINDOWS[kind]
    tumbling = {"w": WINDOWS["tumble"][0].format("w")}, {"w": WINDOWS["tumble"][1]("w")}
    return [
        query.format(a=make("a"), b=make("b"), **more)
        for make, more in zip((ours.format, theirs), tumbling, strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "kind"),
    [
        *itertools.product(OF_WINDOWS, ["tumble", "hop"]),
        *itertools.product(["aggregate", "rows", "join to counts"], ["offset", "cumulate"]),
    ],
)
def test_a_query_of_windows_ends_with_them(case, kind):
    check(*with_windows(OF_WINDOWS[case], kind))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["aggregate", "rows", "counts of counts", "windows of windows"])
def test_sessions_are_found_before_any_filter(case):
    ours, theirs = (
        each.replace("window_time)", "window_time, k)") for each in with_windows(OF_WINDOWS[case], "session")
    )
    check(ours, theirs, is_bounded_in_time=case in ("aggregate", "windows of windows"))


@pytest.mark.slow
def test_rows_that_are_just_the_gap_apart_share_a_session():
    topology, _ = source({"t": pa.array([1000, 3000, 5001], pa.timestamp("ms"))}, event_time="t")
    found = topology.sql(f"SELECT {BOUNDS} FROM SESSION(TABLE `in`, DESCRIPTOR(t), {seconds(2)}) GROUP BY {BOUNDS}")
    assert sorted(rows(found.collect())) == [(1000, 5000), (5001, 7001)]


@pytest.mark.slow
def test_a_group_by_one_bound_updates_as_in_flink():
    check(*with_windows("SELECT window_end, COUNT(*) FROM {a} GROUP BY window_end", "hop"), is_bounded_in_time=False)


@pytest.mark.slow
@pytest.mark.parametrize("case", BY_TIME)
def test_a_condition_on_times_bounds_the_state(case):
    ours, theirs = BY_TIME[case] if isinstance(BY_TIME[case], tuple) else [BY_TIME[case]] * 2
    check(with_windows(ours, "tumble")[0], with_windows(theirs, "tumble")[1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tumble", "hop", "cumulate", "session"])
def test_windows_of_a_table_follow_its_changes(kind, duck):
    ours, theirs = with_windows(COUNTS, kind)
    renamed = "SELECT id, customer AS k, amount AS v, CAST(ts AS TIMESTAMP) AS t FROM orders"

    def query(tables):
        tables.orders.select("id", k="customer", v="amount", t="ts").named("a")
        return tables.orders._topology.sql(ours)

    feeds = {"orders": changes.TIMED_FEEDS}
    changes.check(query, f"WITH a AS ({renamed}) {theirs}", seed=1, device="cpu", duck=duck, feeds=feeds, rounds=3)


@pytest.mark.slow
def test_a_bound_on_one_side_keeps_every_row():
    query = "SELECT a.id, b.id FROM a JOIN b ON a.k = b.k AND a.t < b.t"
    check(query, query, is_bounded_in_time=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("order", "theirs"), [("t", "t"), ("t DESC", "t DESC"), ("PROCTIME()", "id"), ("PROCTIME() DESC", "id DESC")]
)
def test_deduplication_goes_by_event_time_or_by_arrival(order, theirs, device_name):
    check(FIRST_AND_LAST.format(order), FIRST_AND_LAST.format(theirs), is_bounded_in_time=False, device=device_name)
    assert ("_op" in topology_of(FIRST_AND_LAST.format(order)).explain()) == ("DESC" in order)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["JOIN", "LEFT JOIN"])
def test_a_temporal_join_finds_the_version_in_force(how):
    latest = "SELECT * FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY k ORDER BY t DESC) AS n FROM b) WHERE n = 1"
    select = "SELECT a.id, r.k, r.v FROM a"
    versions = "SELECT *, LEAD(t, 1, TIMESTAMP '2000-01-01') OVER (PARTITION BY k ORDER BY t) AS until FROM b"
    check(
        f"WITH r AS ({latest}) {select} {how} r FOR SYSTEM_TIME AS OF a.t ON a.k = r.k AND r.v > a.v",
        f"{select} {how} ({versions}) r ON a.k = r.k AND r.v > a.v AND a.t >= r.t AND a.t < until",
        is_bounded_in_time=False,
    )


@pytest.mark.slow
def test_a_join_as_of_processing_time_looks_rows_up():
    topology, names = sg.Topology("lookup"), MemorySpout(pa.table({"k": [1, 2, 2], "name": ["one", "two", "deux"]}))
    topology.spout("a", Pushed(SCHEMA))
    (catalog := Catalog(topology)).define("names", pytest.fail, lambda: LookupSource(names, fields_of(["k", "name"])))
    query = """SELECT id, n.k, name FROM (SELECT *, PROCTIME() AS now FROM a) a
        LEFT JOIN names FOR SYSTEM_TIME AS OF a.now AS n ON n.k = a.k AND name <> 'two'"""
    build(parse(SqlText(query))[0], catalog, Bindings()).to_stream().sink("out", MemorySink())
    (harness := Harness(topology)).push("a", [{"id": id, "k": id} for id in (1, 2, 3)])
    assert sorted(rows(harness.output("out"))) == [(1, 1, "one"), (2, 2, "deux"), (3, None, None)]


@pytest.mark.slow
def test_an_order_by_event_time_sorts_as_the_watermark_moves(device_name):
    output = output_of(
        topology_of("SELECT id FROM (SELECT * FROM a UNION ALL SELECT * FROM b) ORDER BY t, id DESC"), device_name
    )
    assert output["id"].to_pylist() == [
        row["id"] for row in sorted(events(0) + events(1), key=lambda row: (row["t"], -row["id"]))
    ]


@pytest.mark.slow
def test_processing_time_is_the_clock():
    query = f"""WITH c AS (SELECT k, PROCTIME() AS now FROM a)
        SELECT window_end, COUNT(*) FROM TUMBLE(TABLE c, DESCRIPTOR(now), {seconds(5)}) GROUP BY {BOUNDS}"""
    windows, stamps = (Harness(topology_of(each), now=7000) for each in (query, "SELECT k, PROCTIME() FROM a"))
    for harness in windows, stamps:
        harness.push("a", [{"k": 1, "t": 0}, {"k": 2, "t": 0}])
        harness.advance("4s")
    assert (rows(windows.output("out")), rows(stamps.output("out"))) == ([(10_000, 2)], [(1, 7000), (2, 7000)])


@pytest.mark.slow
def test_a_number_that_is_the_event_time_has_windows_and_a_named_query_keeps_them():
    topology = sg.Topology("numbers")
    topology.spout("a", MemorySpout(pa.table({"ts": [1, 4, 6]})), event_time="ts", time_unit="s")
    topology.sql(f"SELECT * FROM TUMBLE(TABLE a, DESCRIPTOR(ts), {seconds(5)})", name="windows")
    counts = topology.sql(f"SELECT window_end, SUM(ts) FROM windows GROUP BY {BOUNDS}")
    assert "_op" not in counts.schema.names
    assert sorted(rows(counts.collect())) == [(5000, 5), (10_000, 6)]


@pytest.mark.slow
@pytest.mark.parametrize(("zone", "hours"), [("Europe/Paris", 24), ("Asia/Kolkata", 6), ("Europe/Paris", 6)])
def test_windows_follow_the_clock_of_their_times_zone(zone, hours):
    times = [datetime(2024, 3, 29, tzinfo=UTC) + timedelta(minutes=50 * step) for step in range(120)]
    local = [time.astimezone(ZoneInfo(zone)) for time in times]
    starts = Counter(time.replace(hour=time.hour // hours * hours, minute=0).timestamp() * 1000 for time in local)
    topology = sg.Topology("zones")
    topology.spout("a", MemorySpout(pa.table({"t": pa.array(times, pa.timestamp("ms", zone))})), event_time="t")
    windows = f"TUMBLE(TABLE a, DESCRIPTOR(t), INTERVAL '{hours}' HOUR)"
    if (zone, hours) == ("Europe/Paris", 6):
        with pytest.raises(sg.TopologyError, match="when that clock changes is not supported"):
            topology.sql(f"SELECT * FROM {windows}")
        return
    assert (
        dict(rows(topology.sql(f"SELECT window_start, COUNT(*) FROM {windows} GROUP BY {BOUNDS}").collect())) == starts
    )
    assert Counter(start for (start,) in rows(topology.sql(f"SELECT window_start FROM {windows}").collect())) == starts


@pytest.mark.slow
def test_a_time_with_no_zone_is_joined_by_the_other_sides_clock():
    topology, noon = sg.Topology("zones"), datetime(2024, 1, 1, 12)
    for name, time in ("a", noon), ("b", noon.replace(tzinfo=ZoneInfo("Asia/Tokyo"))):
        topology.spout(name, MemorySpout(pa.table({"t": [time]})), event_time="t")
    assert len(topology.sql(f"SELECT 1 FROM a JOIN b ON a.t BETWEEN b.t AND b.t + {seconds(1)}").collect()) == 1


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELECT * FROM a ORDER BY v", "ORDER BY would wait for ever"),
        ("SELECT ROW_NUMBER() OVER (ORDER BY v) FROM a", "WHERE place <= 10"),
        (f"SELECT * FROM TUMBLE(TABLE a, DESCRIPTOR(v), {seconds(1)})", "TUMBLE needs the event time or a timestamp"),
        (f"SELECT * FROM HOP(TABLE a, DESCRIPTOR(t), {seconds(1)})", "the intervals of its slide and its size"),
        ("SELECT * FROM TUMBLE(TABLE a, DESCRIPTOR(t), 5)", "A window needs an interval"),
        (f"SELECT 1 FROM a JOIN b USING (k) GROUP BY TUMBLE(a.t, {seconds(1)})", "These windows would never close"),
        (f"SELECT TUMBLE_END(t, {seconds(6)}) FROM a GROUP BY {TUMBLING}", "just the arguments of the TUMBLE"),
        ("SELECT * FROM a JOIN b FOR SYSTEM_TIME AS OF a.v ON a.k = b.k", "needs the left table's event time"),
        ("SELECT * FROM a JOIN b FOR SYSTEM_TIME AS OF PROCTIME() ON a.k = b.k", "of a stream that changes"),
        ("SELECT * FROM b FOR SYSTEM_TIME AS OF TIMESTAMP '2020-01-01 00:00:00'", "VERSION in TABLE is not supported"),
        ("SELECT COUNT(*), PROCTIME() FROM a", "PROCTIME() cannot be read in a table whose rows change"),
    ],
)
def test_what_time_does_not_allow_is_refused(query, message):
    with pytest.raises(sg.TopologyError, match=re.escape(message)):
        topology_of(query)
