"""Updating streams: what makes one, what may read one, and mistakes with windows and aggregates."""

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySink
from streamgpu.testing import Harness
from tests.harness import Pushed, collect, rows
from tests.operators import suite
from tests.operators.test_summaries import EVENTS

k, x, top = map(sg.col, ["k", "x", "top"])


def stream_of(**types):
    topology = sg.Topology("test")
    schema = {"k": pa.int64(), "x": pa.int64(), "ts": pa.int64(), **types}
    return topology, topology.spout("in", Pushed(schema), event_time="ts", max_delay="0s")


def tops(stream, **options):
    return stream.key_by("k", **options).aggregate(top=x.max())


def test_a_running_aggregate_emits_only_what_changes():
    topology, stream = stream_of()
    collect(tops(stream).select(best=top * 10))
    harness = Harness(topology, device="cpu")
    for value in (2, 1, 3):
        harness.push("in", {"k": [1], "x": [value], "ts": [0]})
    assert harness.output("out").to_pydict() == {"best": [20, 20, 30], "_op": ["insert", "retract", "insert"]}


def test_emit_holds_changes_back():
    topology, stream = stream_of()
    collect(tops(stream, emit="1s"))
    harness = Harness(topology, device="cpu")
    for value in (1, 2):
        harness.push("in", {"k": [1], "x": [value], "ts": [0]})
    assert rows(harness.output("out")) == []
    harness.advance("1s")
    assert rows(harness.output("out")) == [(1, 2, "insert")]


@pytest.mark.parametrize("variant", suite.VARIANTS)
def test_a_running_aggregate_takes_retractions_back(variant, device_name, duck):
    """Each key passes through several groups as its maximum grows, and the groups that it leaves empty must go."""
    duck.register("t", EVENTS)
    query = "SELECT top, count(*), count(k), avg(k) FROM (SELECT k, max(x) AS top FROM t GROUP BY k) GROUP BY top"

    def build(stream, parallelism):
        keyed = tops(stream, parallelism=parallelism).key_by("top", parallelism=parallelism)
        return keyed.aggregate(rows=sg.count(), keys=k.count(), mean=k.mean())

    suite.check(suite.Case({"in": EVENTS}, build, duck.sql(query).fetchall, forgets=False), variant, device_name)


def test_a_sink_can_learn_the_key_under_its_new_name():
    class Upserting(MemorySink):
        changelog_mode = "upsert"

        def check_update_key(self, key):
            self.key = key
            return key

    _, stream = stream_of()
    early = stream.key_by("k").window(sg.tumbling("1h"), emit="1s").aggregate(n=sg.count())
    for name, updates, key in [
        ("a", tops(stream).filter(top > 0).select("top", id=k), ("id",)),
        ("b", early, ("window_start", "window_end", "k")),
    ]:
        updates.sink(name, sink := Upserting())
        assert sink.key == key


class Plain(sg.Bolt):
    def process(self, batch, out):
        out.emit(batch)


class Heeding(Plain):
    accepts_updates = True


def total(stream, expr):
    return stream.window(sg.tumbling("1s")).aggregate(total=expr)


MISTAKES = {
    "have no time of their own": lambda t, s: total(tops(s), sg.count()),
    'filters on "_op"': lambda t, s: tops(s).filter(sg.col("_op") == "insert"),
    'computes with "_op"': lambda t, s: tops(s).with_columns(_op=sg.lit("insert")),
    'is keyed by "_op"': lambda t, s: tops(s).key_by(sg.col("_op").alias("op")).aggregate(n=sg.count()),
    'drops "_op"': lambda t, s: tops(s).map_batches(print, schema=pa.schema({"k": pa.int64()})),
    "accepts_updates = True": lambda t, s: t.bolt("b", Plain(), tops(s).global_grouping()),
    "in different tasks": lambda t, s: t.bolt("b", Heeding(), tops(s), parallelism=2),
    'two columns named "_op"': lambda t, s: s.aggregate(_op=sg.count()),
    "go on window.. or key_by..": lambda t, s: s.aggregate(n=sg.count(), emit="1s"),
    "emit= needs windows whose bounds": lambda t, s: s.window(sg.session("1s"), emit="1s"),
    'must be "event" or "processing"': lambda t, s: s.window(sg.session("1s"), time="ts"),
    "must be whole days": lambda t, s: sg.tumbling("1h", timezone="Europe/Paris"),
    '"Paris" is not a time zone': lambda t, s: sg.tumbling("1d", timezone="Paris"),
    "a whole number of rows": lambda t, s: sg.count_window("10s"),
    "a number from 0 to 1": lambda t, s: x.approx_quantile(99),
    "needs an aggregate straight after it": lambda t, s: total(s, x.sum().filter(k > 0)),
    "must come straight before": lambda t, s: total(s, x.filter(k > 0).fill_null(0).count()),
    "must go by a number or a time": lambda t, s: total(s, x.max_by(k.cast(str))),
    "cannot have emit=": lambda t, s: s.window(sg.tumbling("1s"), emit="1s").bolt("b", Plain()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_explained_at_the_users_line(message):
    with pytest.raises(sg.TopologyError, match=f"(?s){message}.*test_updates.py"):
        MISTAKES[message](*stream_of(tags=pa.list_(pa.string())))


def test_explain_says_what_runs_on_the_host():
    topology, stream = stream_of(price=pa.decimal128(9, 2))
    days = stream.key_by("k").window(sg.tumbling("1d", timezone="Asia/Tokyo"), emit="1m")
    collect(days.aggregate(total=sg.col("price").sum(), buyers=x.n_unique()))
    assert """
  bolt "aggregate-1": aggregate in tumbling("1d", timezone="Asia/Tokyo") by k, with changes every 1m: \
price.sum(), x.n_unique()
  (on the host: finding each row's day)
""" in topology.explain(threads=2, device="cpu")
