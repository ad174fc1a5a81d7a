"""`as_changelog`, updating spouts, and what sinks get of them."""

import random

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySink, MemorySpout
from streamgpu.testing import Harness
from tests.changes.tables import FEEDS, check
from tests.harness import Pushed, collect, rows, source


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.not_emulated) for seed in range(1, 6))])
@pytest.mark.parametrize("feed", FEEDS[:-1])
def test_each_feed_gives_its_table(feed, seed, device_name, duck):
    feeds, sql = {"orders": [feed]}, "SELECT * FROM orders"
    check(lambda t: t.orders, sql, seed=seed, device=device_name, duck=duck, feeds=feeds)


@pytest.mark.parametrize("seed", range(4))
def test_a_union_of_changes_and_plain_rows(seed, duck):
    def query(t):
        return t.orders.filter(sg.col("amount") > 2).select(text="note").union(t.customers.select(text="tier"))

    sql = "SELECT note FROM orders WHERE amount > 2 UNION ALL SELECT tier FROM customers"
    feeds = {"orders": FEEDS[:-1], "customers": FEEDS}
    check(query, sql, seed=seed, device="cpu", duck=duck, feeds=feeds)


def run(stream_of, columns, batch_rows=None, **options):
    topology, stream = source(columns, batch_rows, **options)
    sink = collect(stream_of(stream))
    topology.run(threads=2)
    return sink


@pytest.mark.parametrize("batch_rows", [1, 2, None])
def test_rows_replace_one_another_in_event_order_and_then_as_read(batch_rows):
    columns = {
        "id": [1, 1, 2, 2, 3, 3],
        "ts": [20, 10, 30, 20, 10, 10],
        "v": list("abcdef"),
        "gone": [False, False, True, False, None, None],
    }
    sink = run(lambda s: s.as_changelog("id", "gone").select("id", "v"), columns, batch_rows, event_time="ts")
    assert sorted(rows(sink.current())) == [(1, "a"), (3, "f")]


@pytest.mark.parametrize("seed", range(4))
def test_with_no_time_the_later_partition_wins_whichever_is_read_first(seed):
    topology = sg.Topology("test")
    collect(topology.spout("in", Pushed({"id": pa.int64(), "v": pa.string()})).as_changelog("id"))
    harness = Harness(topology, seed=seed)
    for partition in "ab":
        harness.push("in", [], partition=partition)
    for partition in random.Random(seed).sample("ab", 2):
        harness.push("in", [{"id": 1, "v": partition}], partition=partition)
    assert rows(harness.output("out"))[-1] == (1, "b", "insert")


def test_changes_that_cancel_are_not_emitted():
    columns = {"id": [1, 2, 2, 1, 3, 3], "v": list("abcazz"), "gone": [False] * 5 + [True]}
    sink = run(lambda s: s.as_changelog("id", "gone").select("id", "v"), columns)
    assert sorted(rows(sink)) == [(1, "a", "insert"), (2, "c", "insert")]
    assert len(rows(run(lambda s: s.as_changelog("id"), {"id": [1, 1], "v": ["a", "a"]}, 1))) == 1
    ops = {"n": [1, 1, 2, 2], "_op": ["insert", "retract", "insert", "insert"]}
    assert rows(run(lambda s: s.as_changelog(), ops)) == [(2, "insert")] * 2


def test_an_update_that_a_projection_hides_is_not_emitted():
    def query(stream):
        return stream.as_changelog("id").select("id", big=sg.col("n") > 5)

    assert rows(run(query, {"id": [1, 1], "n": [6, 7]}, 1)) == [(1, True, "insert")]


def test_a_key_and_an_op_column_need_only_the_key_to_retract():
    columns = {"id": [1, 2, 1], "v": ["a", "b", None], "_op": ["insert", "insert", "retract"]}
    assert rows(run(lambda s: s.as_changelog("id"), columns, 1).current()) == [(2, "b")]


def test_a_retraction_that_is_read_first_waits_for_its_row():
    assert rows(run(lambda s: s.as_changelog(), {"n": [1, 1], "_op": ["retract", "insert"]}, 1)) == []


@pytest.mark.parametrize(
    ("op", "message"),
    [("retract", "never inserted"), ("update", "neither"), ("truncate", "neither"), (None, "neither")],
)
def test_a_change_that_cannot_be_applied_is_an_error(op, message):
    with pytest.raises(sg.DataError, match=message):
        run(lambda s: s.as_changelog(), {"n": [1, 2], "_op": ["insert", op]})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.as_changelog(), "needs key="),
        (lambda s: s.as_changelog(deleted="gone"), "no key="),
        (lambda s: s.as_changelog("id", "id"), "needs a condition"),
        (lambda s: s.as_changelog("di"), 'column "di"'),
        (lambda s: s.as_changelog("id").as_changelog("id"), "updating already"),
        (lambda s: s.as_changelog("id").late, "no .late"),
        (lambda s: s.with_columns(_op=1).as_changelog("id"), "has already"),
        (lambda s: s.aggregate(n=sg.count()).window(sg.tumbling("1s")), "event time"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(sg.TopologyError, match=message):
        call(source({"id": [1], "gone": [False]})[1])


def test_a_sink_that_only_appends_refuses_changes():
    class Appending(MemorySink):
        changelog_mode = "append"

    with pytest.raises(sg.TopologyError, match="can only append"):
        source({"id": [1]})[1].as_changelog("id").sink("out", Appending())


def test_replaced_and_deleted_rows_are_freed():
    topology, schema = sg.Topology("test"), pa.schema({"id": pa.int64(), "gone": pa.bool_()})
    spout = Pushed(schema)
    spout.partitioned_by_key = True
    collect(topology.spout("in", spout).as_changelog("id", "gone").named("table"))
    harness = Harness(topology)
    for first in range(0, 50_000, 5000):
        ids = list(range(first, first + 5000))
        harness.push("in", {"id": ids + ids[1:], "gone": [False] * 5000 + [True] * 4999})
    harness.checkpoint()
    assert sum(part.rows for part in harness._store.latest().bolts["table"].parts.values()) == 10


def test_the_table_can_be_read_live_and_from_a_checkpoint(tmp_path):
    def build():
        topology = sg.Topology("test")
        table = pa.table({"v": list("abc"), "id": [1, 2, 1], "ts": [1, 2, 3]})
        collect(topology.spout("in", MemorySpout(table), event_time="ts").as_changelog("id").named("table"))
        return topology

    build().run(checkpoint=tmp_path)
    assert sorted(rows(sg.read_state(tmp_path, "table"))) == [(1, "c", 3), (2, "b", 2)]
    harness = Harness(build())
    harness.push("in", {"v": ["x", "y"], "id": [7, 7], "ts": [2, 1]})
    assert harness.lookup("table", [7, 8]).to_pylist() == [{"id": 7, "v": "x", "ts": 2}]


def test_a_column_that_was_not_kept_cannot_be_read_after_an_upgrade():
    def build(*columns):
        topology = sg.Topology("test")
        spout = Pushed({"id": pa.int64(), "v": pa.int64()})
        collect(topology.spout("in", spout).as_changelog("id").named("table").select(*columns))
        return topology

    harness = Harness(build("id"))
    harness.push("in", {"id": [1], "v": [2]})
    with pytest.raises(sg.TopologyError, match='without column "v"'):
        harness.restore(build("id", "v"))
