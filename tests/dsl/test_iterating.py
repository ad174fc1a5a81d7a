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
