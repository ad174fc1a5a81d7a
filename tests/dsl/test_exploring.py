import time

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySink, MemorySpout

TABLE = pa.table({"n": range(100)})
BLOCK = pa.record_batch({"n": range(100_000)})


class Endless(sg.Spout, sg.Partition):
    schema, polls, closed = BLOCK.schema, 0, False

    def partitions(self):
        return ["0"]

    def open(self, partition, position):
        return self

    def poll(self, max_bytes):
        self.polls += 1
        return BLOCK

    def position(self):
        return self.polls

    def close(self):
        self.closed = True


def test_each_loop_runs_the_whole_topology_and_leaves_it_as_it_was():
    topology, sink = sg.Topology("loop"), MemorySink()
    rows = topology.spout("in", MemorySpout(TABLE, batch_rows=3))
    rows.sink("out", sink)
    before = repr(topology)
    for _ in range(2):
        assert pa.Table.from_batches(rows.batches(device="cpu")) == sink.table() == TABLE
    assert repr(topology) == before
    with pytest.raises(sg.StreamError, match="takes no checkpoint"):
        rows.batches(checkpoint="state")


def test_a_slow_loop_holds_the_spout_back_and_leaving_it_stops_the_job():
    spout = Endless()
    for _ in sg.Topology("loop").spout("in", spout).batches(device="cpu"):
        seen = None
        while seen != spout.polls:
            seen = spout.polls
            assert seen < 500
            time.sleep(0.2)
        assert not spout.closed
        break
    assert spout.closed


def test_the_job_s_error_is_raised_in_the_loop():
    rows = sg.Topology("loop").spout("in", MemorySpout(TABLE)).map_batches(lambda batch: 1 / 0)
    with pytest.raises(sg.StreamError, match="division by zero"):
        list(rows.batches(device="cpu"))


def test_head_and_collect_run_no_sink_and_no_other_branch():
    topology, sink = sg.Topology("look"), MemorySink()
    rows = topology.spout("in", MemorySpout(TABLE, batch_rows=3))
    rows.sink("out", sink)
    rows.map_batches(lambda batch: 1 / 0)
    topology.spout("other", Endless())
    before = repr(topology)
    assert (rows.head(), rows.head(0), rows.head(500)) == (TABLE[:5], TABLE[:0], TABLE)
    assert rows.filter(sg.col("n") > 97).collect() == TABLE[98:]
    assert sink.table().num_rows == 0 and repr(topology).startswith(before[:-1])


def test_an_updating_stream_that_ends_gives_the_rows_that_are_left():
    rows = sg.Topology("look").spout("in", MemorySpout(TABLE, batch_rows=3))
    total = rows.aggregate(total=sg.col("n").sum())
    assert total.collect().to_pylist() == total.head(1).to_pylist() == [{"total": 4950}]


def test_a_stream_with_no_end_has_a_head_but_cannot_be_collected():
    spout = Endless()
    rows = sg.Topology("look").spout("in", spout)
    assert rows.head(3) == TABLE[:3] and spout.closed
    assert rows.filter(sg.col("n") < 0).head(timeout="10ms").num_rows == 0
    with pytest.raises(sg.TopologyError, match="would never return"):
        rows.collect()


def test_rows_that_the_topology_sets_aside_are_set_aside_here_too():
    spout = MemorySpout(pa.table({"ts": [9000, None, 1000]}))
    rows = sg.Topology("look").spout("in", spout, event_time="ts", max_delay="1s")
    rows.late.sink("late", MemorySink())
    rows.rejected.sink("bad", MemorySink())
    assert rows.collect()["ts"].to_pylist() == [9000]
    assert rows.late.collect()["ts"].to_pylist() == [1000]


def test_drop_and_rename():
    table = pa.table({"a": [1, 1], "b": [2, 3], "c.d": [{"e": 4}] * 2})
    rows = sg.Topology("look").spout("in", MemorySpout(table))
    assert rows.drop("a", ["c.d"]).collect() == table.select(["b"])
    assert rows.rename({"a": "b", "b": "a"}).collect() == table.rename_columns(["b", "a", "c.d"])
    changes = rows.drop("c.d").as_changelog("a").rename(str.upper)
    assert (changes.schema.names, changes.collect().to_pylist()) == (["A", "B", "_op"], [{"A": 1, "B": 3}])
    for call, message in [
        (lambda: rows.drop("z"), 'column "z"'),
        (lambda: rows.drop("a", "b", "c.d"), "no column"),
        (lambda: rows.rename({"a": "b"}), 'two columns named "b"'),
        (lambda: rows.rename(["a"]), "needs a mapping"),
        (lambda: changes.drop("_op"), "cannot change"),
    ]:
        with pytest.raises(sg.TopologyError, match=message):
            call()


def test_a_verb_of_another_library_names_ours():
    rows = sg.Topology("look").spout("in", MemorySpout(TABLE))
    for owner, verb, ours in [
        (rows, "group_by", "key_by"),
        (rows, "drop_duplicates", "unique"),
        (rows, "fitler", 'Did you mean "filter"'),
        (rows.key_by("n"), "agg", "Use .aggregate"),
        (sg.col("n"), "isin", "is_in"),
        (sg.col("n").str, "strptime", "to_datetime"),
    ]:
        with pytest.raises(AttributeError, match=ours):
            getattr(owner, verb)
