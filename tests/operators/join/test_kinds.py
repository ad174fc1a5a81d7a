"""Right, semi and anti joins, and `where=`, on append-only streams."""

import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySpout
from streamgpu.operators.join import stream_join
from streamgpu.testing import Harness
from tests.harness import Pushed, collect, rows
from tests.operators import suite
from tests.operators.buffering.support import DELAY_MS, answer, check, events, topology_of

LEFT, RIGHT = events(120, 1), events(120, 2, keys=("a", "a2", "", "only right", None))
LESS = sg.col("x") < sg.col("x_right")
KINDS = [
    ("inner", LESS),
    ("left", LESS),
    ("full", LESS),
    *((how, where) for how in ("right", "semi", "anti") for where in (None, LESS)),
]
NAMES = [how + " where" * (where is not None) for how, where in KINDS]
kinds = pytest.mark.parametrize(("how", "where"), KINDS, ids=NAMES)


def ids(how):
    return ["id"] if how in ("semi", "anti") else ["id", "id_right"]


def query(how, where, near="true", left="l", right="r", more=""):
    columns = "l.id" if how in ("semi", "anti") else "l.id, r.id AS id_right"
    on = f"l.key = r.key AND {near}" + " AND l.x < r.x" * (where is not None)
    return f"SELECT {more}{columns} FROM {left} l {how} JOIN {right} r ON {on}"


def variant_for(how, where, offset):
    """Each kind gets one variant for each bound."""
    return ("threads", "crash", "spilling")[(NAMES.index(how + " where" * (where is not None)) + offset) % 3]


@kinds
def test_an_interval_join_equals_duckdbs(how, where, duck):
    def build(left, right, tasks):
        joined = left.join(right, "key", how, where=where, between=("-50ms", "100ms"), parallelism=tasks)
        return joined.named(suite.NAME).select(ids(how))

    expected = answer(duck, query(how, where, "r.ts - l.ts BETWEEN -50 AND 100"), l=LEFT, r=RIGHT)
    check(build, expected, variant_for(how, where, 0), "cpu", left=LEFT, right=RIGHT)


@pytest.mark.parametrize(
    ("how", "where"),
    [
        pytest.param(*kind, id=name, marks=() if name == "semi" else pytest.mark.not_emulated)
        for kind, name in zip(KINDS, NAMES, strict=True)
    ],
)
def test_a_join_in_hopping_windows_equals_duckdbs(how, where, device_name, duck):
    def build(left, right, tasks):
        joined = left.join(right, "key", how, where=where, window=sg.hopping("250ms", every="100ms"), parallelism=tasks)
        return joined.named(suite.NAME).select("window_start", *ids(how))

    each = "(SELECT w, t.* FROM {} t, range(-3000, 9000, 100) starts(w) WHERE ts >= w AND ts < w + 250)"
    start = "l.w" if how in ("semi", "anti") else "coalesce(l.w, r.w)"
    sql = query(how, where, "l.w = r.w", each.format("lefts"), each.format("rights"), f"{start} AS window_start, ")
    expected = answer(duck, sql, lefts=LEFT, rights=RIGHT)
    check(build, expected, variant_for(how, where, 1), device_name, left=LEFT, right=RIGHT)


@pytest.mark.parametrize(
    ("how", "where", "right_is"),
    [
        pytest.param(*kind, right_is, id=f"{name}-{right_is}")
        for kind, name in zip(KINDS, NAMES, strict=True)
        for right_is in ("a stream", "a stream with no time", "a table", "endless")
        if right_is != "a table" or kind[0] not in ("right", "full")
    ],
)
def test_a_join_with_no_bound_equals_duckdbs(how, where, right_is, duck):
    topology, some = sg.Topology("test"), LEFT[:40]
    left = topology.spout("left", MemorySpout(some, batch_rows=7), event_time="ts")
    other = right = RIGHT[:12]
    if right_is != "a table":
        spout = Pushed(right.schema) if right_is == "endless" else MemorySpout(right, batch_rows=5)
        other = topology.spout("right", spout, event_time="ts" if right_is == "a stream" else None)
    joined = left.join(other, "key", how, where=where, unbounded=right_is == "endless").select(ids(how))
    assert ("_op" in joined.schema.names) == (right_is == "endless" and how != "inner")
    sink = collect(joined)
    if right_is == "endless":
        harness = Harness(topology)
        harness.push("left", some)
        harness.push("right", right)
    else:
        topology.run(threads=2)
    found = harness.output("out") if right_is == "endless" else sink.table()
    suite.assert_same(suite.settled(found), rows(answer(duck, query(how, where), l=some, r=right)))


def test_a_semi_join_emits_a_row_at_its_first_match_and_keeps_one_right_row_of_a_key(monkeypatch):
    kept, add = [], stream_join._StreamJoiner._add
    monkeypatch.setattr(stream_join._StreamJoiner, "_add", lambda *given: (kept.append(given[2].rows), add(*given))[1])

    def build(left, right):
        return left.join(right, "key", "semi", window=sg.tumbling("1h")).select("id")

    job = Harness(topology_of(build, {"left": LEFT, "right": RIGHT}))
    job.push("left", [{"id": 1, "key": "a", "ts": 0}, {"id": 2, "key": "b", "ts": 0}])
    for _ in range(2):
        job.push("right", [{"key": "a", "ts": time} for time in range(DELAY_MS)])
        assert rows(job.output("out")) == [(1,)]
    assert kept == [2, 1]


@pytest.mark.parametrize(
    ("how", "keys"),
    [
        ("right", {"on": "key"}),
        ("right", {"left_on": "id", "right_on": "id"}),
        ("full", {"on": "key"}),
        ("anti", {"on": "key", "where": sg.col("key_right") != "a"}),
    ],
)
def test_the_columns_are_those_of_polars(how, keys):
    import polars as pl

    left, right = LEFT.select(["id", "key"]), RIGHT.select(["id", "key"])
    topology = sg.Topology("test")
    joined = topology.spout("l", MemorySpout(left)).join(topology.spout("r", MemorySpout(right)), how=how, **keys)
    plain = {name: value for name, value in keys.items() if name != "where"}
    assert joined.schema.names == pl.from_arrow(left).join(pl.from_arrow(right), how=how, **plain).columns
