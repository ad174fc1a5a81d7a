"""A sink's `.rejected` stream."""

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySink
from tests.harness import Pushed, collect, rows, source, wait_until


class Even(sg.Sink):
    """Takes only even numbers, and finds that out in the method `when`."""

    parallel = True

    def __init__(self, when):
        self.when, self.waiting = when, []

    def open(self, ctx):
        self.ctx = ctx

    def write(self, batch):
        self.waiting.append(batch)
        self._reject("write")

    def prepare(self, checkpoint):
        self._reject("prepare")
        return b"x"

    def commit(self, prepared):
        self._reject("commit")

    def _reject(self, now):
        while now == self.when and self.waiting:
            batch = self.waiting.pop(0)
            self.ctx.reject(batch.filter(pc.equal(pc.bit_wise_and(batch["n"], 1), 1)), "it is odd")


@pytest.mark.parametrize("when", ["write", "prepare"])
def test_rejected_rows_are_set_aside_with_their_reason(when):
    topology, stream = source({"n": range(6), "reason": list("abcdef")}, 2)
    bad = collect(stream.sink("out", Even(when), parallelism=2).rejected, "bad")
    report = topology.run()
    assert bad.table().schema.names == ["n", "reason", "_reason"]
    assert sorted(rows(bad)) == [(1, "b", "it is odd"), (3, "d", "it is odd"), (5, "f", "it is odd")]
    assert report.rows_rejected == 3


def test_rows_that_prepare_rejects_are_in_that_checkpoint_and_go_on_after_a_rescale(tmp_path):
    class Committed(MemorySink):
        committed = 0

        def prepare(self, checkpoint):
            return b"%d" % self.table().num_rows

        def commit(self, prepared):
            self.committed = int(prepared)

    topology, spout, bad = sg.Topology("test"), Pushed({"n": pa.int64()}), Committed()
    topology.spout("in", spout).sink("out", Even("prepare"), parallelism=1).rejected.sink("bad", bad)
    job = topology.start(checkpoint=tmp_path / "store", checkpoint_interval="1h", autoscale=False)
    try:
        for count, tasks in (1, 2), (2, 1):
            spout.push(n=[1, 2])
            wait_until(lambda count=count: job.metrics()["rows_read"] == 2 * count)
            job.savepoint(tmp_path / str(count))
            assert bad.committed == count
            job.rebalance({"out": tasks})
    finally:
        job.stop()


def test_with_no_reader_a_rejected_row_ends_the_run():
    topology, stream = source({"n": [2, 3]})
    stream.sink("out", Even("write"))
    with pytest.raises(sg.DataError, match=r'(?s)sink "out".*it is odd.*\.rejected'):
        topology.run()


def test_a_commit_is_too_late_to_reject():
    topology, stream = source({"n": [3]})
    collect(stream.sink("out", Even("commit")).rejected, "bad")
    with pytest.raises(sg.BoltError, match="is for write"):
        topology.run()
