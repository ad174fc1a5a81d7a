"""Each mistake is caught as the topology is built, and points at the user's line."""

import threading

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySink, MemorySpout
from tests.harness import Endless, collect, source

TABLE = pa.table({"price": [1], "ts": [1], "name": ["a"], "tags": [["x"]], "at": [{"city": "Oslo"}]})
TEN = sg.tumbling("10s")


class Same(sg.Bolt):
    def process(self, batch, out):
        out.emit(batch)


class Yields(sg.Bolt):
    def process(self, batch, out):
        yield batch


class Awaits(sg.Sink):
    async def write(self, batch):
        pass


OTHER = "other", MemorySpout(TABLE)


MISTAKES = [
    (lambda t, s: s.filter(sg.col("pirce") >= 100), 'bolt "filter-1" reads column "pirce", which spout "in" does not'),
    (lambda t, s: s.select("pirce"), 'Did you mean "price"? Its columns are price, ts, name, tags, at.'),
    (lambda t, s: s.select("at.cty"), 'Did you mean "at.city"?'),
    (lambda t, s: s.select("ts").filter(sg.col("price") > 0), 'which bolt "select-1" does not have'),
    (lambda t, s: s.filter(sg.col("price")), "needs a condition"),
    (lambda t, s: s.filter(sg.col("name") > 3), "name > 3"),
    (lambda t, s: s.filter(lambda row: True), "use map_batches"),
    (lambda t, s: s.select("price", sg.col("price") + 1), 'two columns named "price"'),
    (lambda t, s: s.with_columns(x=sg.col("price").sum()), "belongs in aggregate()"),
    (lambda t, s: s.window("10s"), "sg.tumbling"),
    (lambda t, s: s.window(sg.tumbling("10 secs")), "is not a duration"),
    (lambda t, s: s.window(TEN, device="gpu"), 'Did you mean "cuda"?'),
    (lambda t, s: s.window(TEN).aggregate(), "nothing to compute"),
    (lambda t, s: s.window(TEN).aggregate(x=sg.col("name").sum()), "not string"),
    (lambda t, s: s.window(TEN).aggregate(x=sg.col("price")), "outside an aggregate"),
    (lambda t, s: s.key_by("name").window(TEN).aggregate(name=sg.count()), 'two columns named "name"'),
    (lambda t, s: t.spout(*OTHER).window(TEN), 'spout "other" has none'),
    (lambda t, s: s.union(t.spout(*OTHER)).window(TEN), 'spout "other" has none'),
    (lambda t, s: s.late.window(TEN), "late rows have none"),
    (lambda t, s: s.map_batches(print, one_to_one=False).window(TEN), "drops it"),
    (lambda t, s: t.spout("live", Endless(), event_time="n").window(TEN), "would never close"),
    (lambda t, s: s.union(s.select("ts")), "same columns"),
    (lambda t, s: s.union(source(TABLE)[1]), "another topology"),
    (lambda t, s: s.select("ts").late, "belongs to a spout"),
    (lambda t, s: s.sink("in", MemorySink()), 'the name "in" is taken'),
    (lambda t, s: s.select("ts").named("in"), 'the name "in" is taken'),
    (lambda t, s: s.sink("out", MemorySink), "Pass an instance"),
    (lambda t, s: t.spout(*OTHER, event_time="when"), 'reads column "when"'),
    (lambda t, s: t.spout(*OTHER, event_time=sg.col("name") == "a"), "must be a timestamp, a date"),
    (lambda t, s: t.spout(*OTHER, event_time="ts", max_delay="2"), "max_delay='2' is not a duration"),
    (lambda t, s: t.spout(*OTHER, event_time="ts", time_unit="sec"), "time_unit='sec'"),
    (lambda t, s: t.spout(*OTHER, max_delay="2s"), "no event_time"),
    (lambda t, s: t.bolt("b", Yields(), s), 'process() of bolt "b" has a yield'),
    (lambda t, s: s.sink("out", Awaits()), 'write() of sink "out" is async'),
    (lambda t, s: t.bolt("b", Same()), "one or more inputs"),
    (lambda t, s: t.bolt("b", Same(), s, parallelism=0), "parallelism=0"),
    (lambda t, s: t.bolt("b", Same(), s.fields_grouping("nmae")), 'Did you mean "name"?'),
    (lambda t, s: t.bolt("b", Same(), s.fields_grouping("name"), parallelism=257), "from 1 to 256"),
    (lambda t, s: t.bolt("b", Same(), s, s.select("ts")), "must declare"),
    (lambda t, s: t.bolt("b", Same(), s.direct_grouping()), "needs a Bolt that emits"),
    (lambda t, s: t.bolt("b", Same(), s).output("errors"), 'has no output "errors"'),
    (lambda t, s: (t.bolt("b", Same(), s, device="emulated"), t.explain()), "has no kernel"),
    (lambda t, s: sg.Topology("t", latency=100), "latency=100 is not a duration"),
    (lambda t, s: (collect(s), t.run(threads=0)), "threads=0"),
]


@pytest.mark.parametrize(("build", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_a_mistake_is_explained_at_the_users_line(build, message):
    with pytest.raises(sg.TopologyError) as caught:
        build(*source(TABLE, event_time="ts"))
    assert message in str(caught.value)
    assert f"test_mistakes.py:{build.__code__.co_firstlineno}  (lambda t, s:" in str(caught.value)


def test_a_refused_call_leaves_the_topology_usable():
    topology, stream = source(TABLE)
    with pytest.raises(sg.TopologyError):
        stream.filter(sg.col("pirce") > 0)
    out = collect(stream.select("price"))
    topology.run()
    assert out.table().to_pylist() == [{"price": 1}]


def test_a_topology_needs_a_sink():
    topology, stream = source(TABLE)
    stream.select("price")
    with pytest.raises(sg.TopologyError, match="has no sink"):
        topology.run()


def test_a_discarded_result_gets_a_warning(caplog):
    topology, stream = source(TABLE)
    stream.filter(sg.col("price") > 5)
    collect(stream)
    topology.run()
    assert 'bolt "filter-1" is left out' in caplog.text


def test_a_bolt_that_cannot_be_copied_is_refused():
    topology, stream = source(TABLE)
    bolt = Same()
    bolt.lock = threading.Lock()
    topology.bolt("b", bolt, stream)
    with pytest.raises(sg.TopologyError, match=r'bolt "b" cannot be copied.*open\(\)'):
        topology.run()
