"""State never goes to a bolt or a sink that it was not kept for."""

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import ConsoleSink, MemorySink
from streamgpu.testing import Harness
from tests.harness import Pushed, rows, source

pytest.importorskip("cloudpickle")

COLUMNS = {"a": pa.int64(), "b": pa.int64(), "ts": pa.int64()}
N = pa.schema({"n": pa.int64()})
ROW = [{"a": 1, "b": 1, "ts": 0}]


def start(**options):
    topology = sg.Topology("job")
    return topology, topology.spout("in", Pushed(COLUMNS), event_time="ts", max_delay="0s", **options)


class Marks(sg.Bolt):
    def open(self, ctx):
        self.seen = ctx.state.keyed("seen", N)

    def process(self, batch, out):
        self.seen.put(batch, {"n": batch["ts"]})


def test_keyed_state_is_not_given_to_another_key():
    def build(key):
        topology, stream = start()
        topology.bolt("marks", Marks(), stream.fields_grouping(key))
        return topology

    harness = Harness(build("a"))
    harness.push("in", ROW)
    with pytest.raises(sg.TopologyError, match='bolt "marks" has state kept by a, and is now grouped by b'):
        harness.restore(topology=build("b"))


def test_an_aggregate_that_is_put_ahead_does_not_take_the_state_of_one_like_it():
    def build(*sinks, name=None):
        topology, stream = start()
        for sink in sinks:
            counts = stream.window(sg.tumbling("1h")).aggregate(n=sg.count())
            (counts.named(name) if name and sink == "new" else counts).sink(sink, MemorySink())
        return topology

    harness = Harness(build("old"))
    harness.push("in", ROW)
    with pytest.raises(sg.TopologyError, match=r'feeds sink "old".*\.named\(\)'):
        harness.restore(topology=build("new", "old"))
    harness.restore(topology=build("new", "old", name="added"))
    harness.finish()
    assert (rows(harness.output("old")), rows(harness.output("new"))) == ([(0, 3_600_000, 1)], [])


class Gathers(sg.Bolt):
    schema = N

    def open(self, ctx):
        self.kept = ctx.state.list("kept", N)

    def process(self, batch, out):
        self.kept.append({"n": batch["a"]})
        out.emit({"n": [self.kept.table().num_rows]})


def test_under_a_global_grouping_all_of_a_list_stays_with_the_task_that_gets_the_rows():
    def build(parallelism):
        topology, stream = start()
        topology.bolt("gather", Gathers(), stream.global_grouping(), parallelism=parallelism).sink("out", MemorySink())
        return topology

    harness = Harness(build(2))
    harness.push("in", ROW * 6)
    harness.restore(topology=build(3))
    harness.push("in", ROW)
    assert rows(harness.output("out"))[-1] == (7,)


class CannotCommit(sg.Sink):
    rows = 0

    def write(self, batch):
        self.rows += len(batch)

    def prepare(self, checkpoint):
        return b"rows" if self.rows else b""

    def commit(self, prepared):
        if prepared:
            raise OSError("no commit")


def test_an_owed_commit_is_not_left_to_a_sink_that_would_ignore_it(tmp_path):
    def run(sink):
        topology, stream = source({"n": [1]})
        stream.sink("out", sink)
        topology.run(checkpoint=tmp_path)

    with pytest.raises(sg.BoltError, match="no commit"):
        run(CannotCommit())
    with pytest.raises(sg.TopologyError, match=r'sink "out".*yet to commit'):
        run(ConsoleSink())


def test_a_restore_does_not_set_a_silence_back():
    topology, stream = start(idle_timeout="1s")
    stream.window(sg.tumbling("1m")).aggregate(n=sg.count()).sink("out", MemorySink())
    harness = Harness(topology)
    harness.push("in", ROW)
    harness.advance("50s")
    harness.restore()
    harness.advance("5s")
    assert rows(harness.output("out")) == []
    harness.advance("10s")
    assert rows(harness.output("out")) == [(0, 60_000, 1)]
