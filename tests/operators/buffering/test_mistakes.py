import cloudpickle
import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSpout, MemorySpout
from streamgpu.testing import Harness
from tests.harness import Pushed, collect, rows
from tests.operators.buffering.support import SCHEMA, events, topology_of

X = sg.col("x")
TABLE = pa.table({"key": ["a"], "tags": [[1]]})


def streams():
    topology = sg.Topology("t")
    timed = [topology.spout(name, Pushed(SCHEMA), event_time="ts", max_delay="1s") for name in ("a", "b")]
    return topology, *timed


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda t, a, b: a.join(b, "key"), 'every row for ever, as spout "a" is unbounded.*within=.*unbounded=True'),
        (lambda t, a, b: a.join(b, "key", "left"), "never tell that a row has no match"),
        (
            lambda t, a, b: t.spout("c", Pushed(SCHEMA)).join(t.spout("d", MemorySpout(TABLE)), "key"),
            "pass its spout itself",
        ),
        (lambda t, a, b: a.join_asof(b, by="key"), "every key for ever.*tolerance="),
        (lambda t, a, b: a.join_asof(b, strategy="forward", unbounded=True), "wait for ever"),
        (lambda t, a, b: a.unique("key"), "every key for ever.*within=.*unbounded=True"),
        (lambda t, a, b: a.unique("key", keep="last"), "every key for ever.*unbounded=True"),
        (lambda t, a, b: a.key_by("key").in_order().with_columns(X.shift()), "every key for ever.*forget_after="),
        (lambda t, a, b: a.join(FileSpout(".", schema=SCHEMA, follow=True), "key"), "pile up for ever"),
        (
            lambda t, a, b: a.join(b, left_on="key", right_on="id", within="1s"),
            'key of spout "a", which is string, with id of spout "b", which is int64',
        ),
        (lambda t, a, b: a.join(TABLE, left_on="id", right_on="key"), "int64, with key of the table, which is string"),
        (lambda t, a, b: a.join(b, left_on=X, right_on=X.cast(pa.uint64()), within="1s"), "which is uint64"),
        (lambda t, a, b: a.join(b, left_on=["key", "x"], right_on="key", within="1s"), '2 keys for spout "a" and 1'),
        (lambda t, a, b: a.join(b, left_on=["x", "x"], right_on=["x", "id"], within="1s"), "same key twice"),
        (lambda t, a, b: a.join(TABLE, "id"), 'column "id", which the table does not have'),
        (lambda t, a, b: a.join(TABLE, left_on="key", right_on="tags"), "cannot match key"),
        (lambda t, a, b: a.join(TABLE), "needs the keys to match"),
        (lambda t, a, b: a.join(TABLE, "key", left_on="key"), "either on=, or both"),
        (lambda t, a, b: a.join(TABLE, "key", "full"), 'Use how="inner" or "left"'),
        (lambda t, a, b: a.join(TABLE, "key", "outer"), "must be one of 'inner', 'left', 'right', 'full'"),
        (lambda t, a, b: a.join(TABLE, "key", within="1s"), "a table has no time"),
        (lambda t, a, b: a.join({"key": ["a"]}, "key"), "a pyarrow table or a spout, not dict"),
        (lambda t, a, b: a.join(b, "key", within="1s", window=sg.tumbling("1s")), "within= and window=. Give one"),
        (lambda t, a, b: a.join(b, "key", window="1s"), "needs sg.tumbling"),
        (lambda t, a, b: a.join(b, "key", between=("1s", "-1s")), "ends before it starts"),
        (lambda t, a, b: a.join(b, "key", between="1s"), "must be two durations"),
        (lambda t, a, b: a.join(b, "key", within="1s", suffix=""), 'two columns named "id"'),
        (lambda t, a, b: a.join(t.spout("c", Pushed(SCHEMA)), "key", within="1s"), 'spout "c" has none'),
        (lambda t, a, b: a.join(b.top_k(1, by="x"), "key", within="1s"), "every row for ever.*join_asof"),
        (lambda t, a, b: a.join_asof(b, on="key", tolerance="1s"), 'Give on="ts", or leave it out. Keys .* by='),
        (lambda t, a, b: a.join_asof(TABLE), "needs a stream with event time, not Table"),
        (lambda t, a, b: a.unique("key", keep="last", within="1s"), "cannot have both"),
        (lambda t, a, b: t.spout("c", Pushed(SCHEMA)).unique("key", unbounded=True), "needs event time"),
        (lambda t, a, b: a.window(sg.session("1s")).top_k(1, by="x"), "needs sg.tumbling"),
        (lambda t, a, b: a.window(sg.tumbling("1s"), time="processing").top_k(1, by="x"), "window of event time"),
        (lambda t, a, b: a.key_by("key", emit="1s").top_k(1, by="x"), "is for aggregate"),
        (lambda t, a, b: a.top_k(0, by="x"), "k=0 must be a whole number"),
        (lambda t, a, b: a.top_k(1, by="x", rank="id"), 'two columns named "id"'),
        (lambda t, a, b: a.top_k(1, by=["x", "id"], reverse=[True]), "one for each of by="),
        (lambda t, a, b: a.join(TABLE, "key").top_k(1, by="tags"), "cannot rank by tags"),
        (lambda t, a, b: a.with_columns(X.rolling_mean(3)), r"belongs in key_by\(...\).in_order\(\)"),
        (lambda t, a, b: a.key_by().in_order().with_columns(y=X + 1), "looks back at nothing"),
        (lambda t, a, b: a.key_by().in_order().with_columns(sg.col("key").rolling_sum(2)), "needs integers"),
        (lambda t, a, b: X.shift(-1), "n=-1 must be a whole number from 1"),
        (lambda t, a, b: X.rolling_mean(3, min_samples=4), "from 1 to 3"),
        (lambda t, a, b: X.ewm_mean(), "exactly one of"),
        (lambda t, a, b: X.ewm_mean(alpha=1.5), "at most 1"),
    ],
)
def test_a_mistake_is_refused_at_its_line_with_the_way_out(build, message):
    with pytest.raises(sg.TopologyError, match=message) as caught:
        build(*streams())
    assert "test_mistakes.py:" in str(caught.value)


def test_on_may_name_the_event_time_under_a_new_name():
    _, a, b = streams()
    joined = a.select("key", at="ts").join_asof(b.filter(X > 0), left_on="at", right_on="ts", tolerance="1s")
    assert joined.schema.names == ["key", "at", "id", "key_right", "x", "ts"]


def test_bounded_streams_need_no_bound_and_no_time():
    topology = sg.Topology("t")
    left, right = (topology.spout(n, MemorySpout(pa.table({"k": k}))) for n, k in [("a", [1, 2]), ("b", [2, 3])])
    sink = collect(left.join(right, "k", "full"))
    topology.run()
    assert set(rows(sink)) == {(1, None), (2, 2), (None, 3)}


def test_explain_shows_lists_kept_on_the_device_and_the_graph_can_be_shipped():
    topology, a, b = streams()
    latest = a.join(TABLE, "key").join(b, "id", within="1s").unique("id", within="1s")
    collect(latest.key_by("key").in_order().with_columns(X.rolling_sum("1s")).top_k(1, by="x"))
    text = topology.explain()
    assert "(on the host" not in text
    assert "inner join of id to id, between -1s and 1s" in text
    assert cloudpickle.loads(cloudpickle.dumps(topology)).explain() == text


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (
            lambda a, b: a.join(b, "key", within="2s").select("id"),
            "bound changed from between -1s and 1s to between -2s",
        ),
        (lambda a, b: a.join(b, "x", within="1s").select("id"), "left keys changed from key to x"),
        (lambda a, b: a.with_columns(id=X / 2).join(b, "key", within="1s").select("id"), "from int64 to double"),
    ],
)
def test_a_change_that_kept_rows_cannot_follow_is_refused(changed, message):
    tables = {"a": events(3), "b": events(3)}
    job = Harness(topology_of(lambda a, b: a.join(b, "key", within="1s").select("id"), tables))
    job.push("a", tables["a"])
    with pytest.raises(sg.TopologyError, match=message):
        job.restore(topology_of(changed, tables))
