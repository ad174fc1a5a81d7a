"""The contract of a user's bolt."""

import sqlite3
from datetime import UTC, datetime
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySpout
from streamgpu.testing import Harness
from streamgpu.topologies.word_count import Split
from tests.harness import Pushed, bag, collect, rows, source, wait_until

TEN = sg.tumbling("10s")
N = pa.schema({"n": pa.int64()})


class Calls(sg.Bolt):
    def __init__(self, process, schema=None):
        self.process, self.schema = process, schema

    def process(self, batch, out):
        raise NotImplementedError


def test_parents_carry_event_time_into_a_window(device_name):
    pytest.importorskip("cloudpickle")
    topology, lines = source({"line": ["a b a", "b", "a"], "ts": [0, 9_999, 10_000]}, event_time="ts", max_delay="0s")
    words = topology.bolt("split", Split(), lines.shuffle_grouping(), parallelism=2)
    out = collect(words.key_by("word").window(TEN).aggregate(n=sg.count()))
    topology.run(device=device_name)
    assert bag(out) == {(0, 10_000, "a", 2): 1, (0, 10_000, "b", 2): 1, (10_000, 20_000, "a", 1): 1}


@pytest.mark.parametrize(
    "process",
    [
        lambda batch, out: out.emit(batch),
        lambda batch, out: out.emit({"n": batch["n"]}, time=batch["n"]),
        lambda batch, out: out.emit(pa.table(batch), time=batch["n"].cast(pa.timestamp("ms"))),
        lambda batch, out: out.emit({"n": [7]}, time=datetime.fromtimestamp(batch["n"][0].as_py() / 1000, UTC)),
    ],
)
def test_the_other_ways_to_keep_time(process):
    topology, stream = source({"n": [15_000]}, event_time="n")
    out = collect(topology.bolt("b", Calls(process), stream).window(TEN).aggregate(rows=sg.count()))
    topology.run()
    assert rows(out) == [(10_000, 20_000, 1)]


@pytest.mark.parametrize(
    ("process", "message"),
    [
        (lambda batch, out: out.emit({"n": [1]}), "no event time.*parents= or time="),
        (lambda batch, out: out.emit({"m": [1]}, parents=[0]), "gave the columns m, but its schema has n"),
        (lambda batch, out: out.emit({"n": [1.5]}, parents=[0]), 'column "n" that are not int64'),
        (lambda batch, out: out.emit([1]), "gave a list"),
        (lambda batch, out: out.emit({"n": [1]}, parents=[0, 0]), "must be 1 integers"),
        (lambda batch, out: out.emit({"n": [1]}, parents=[-1]), "outside its input"),
        (lambda batch, out: out.emit(batch, stream="other"), "not among its `outputs`"),
        (lambda batch, out: out.emit(batch, task=0), "no bolt reads that stream by direct_grouping"),
        (lambda batch, out: out.emit(batch, time=2**62), "out of range"),
    ],
)
def test_a_broken_contract_names_the_bolt_and_the_line(process, message):
    topology, stream = source({"n": [1]}, event_time="n")
    collect(topology.bolt("b", Calls(process), stream).window(TEN).aggregate(rows=sg.count()))
    with pytest.raises(
        sg.BoltError, match=f'(?s)bolt "b": .*{message}.*test_bolts.py:{process.__code__.co_firstlineno}'
    ):
        topology.run()


class Buffers(sg.Bolt):
    """Emits its first row only when a row of 99 s arrives."""

    def __init__(self, holds):
        self.holds, self.first = holds, None

    def open(self, ctx):
        self.ctx = ctx

    def process(self, batch, out):
        if self.first is None:
            self.first = self.ctx.times[0]
            out.hold(self.first if self.holds else None)
        elif batch["n"][0].as_py() == 99_000:
            assert self.ctx.watermark == datetime.fromtimestamp(50, UTC)
            out.emit({"n": [0]}, time=self.first)
            out.hold(None)


@pytest.mark.parametrize("holds", [True, False])
def test_a_bolt_holds_the_watermark_for_what_it_buffers(holds):
    spout, topology = Pushed(N), sg.Topology("live")
    stream = topology.bolt("b", Buffers(holds), topology.spout("in", spout, event_time="n", max_delay="0s"))
    collect(stream.window(TEN).aggregate(rows=sg.count()))
    job = Harness(topology)
    job.push("in", {"n": [1_000, 50_000]})
    if holds:
        job.push("in", {"n": [99_000]})
        assert rows(job.output("out")) == [(0, 10_000, 1)]
    else:
        with pytest.raises(sg.BoltError, match=r"behind its watermark.*out\.hold"):
            job.push("in", {"n": [99_000]})


class Sorts(sg.Bolt):
    outputs: ClassVar = {"odd": pa.schema({"n": pa.int64(), "from": pa.string()})}

    def open(self, ctx):
        self.ctx = ctx

    def process(self, batch, out):
        odd = pc.equal(pc.bit_wise_and(batch["n"], 1), 1)
        out.emit(batch.filter(pc.invert(odd)))
        numbers = batch["n"].filter(odd)
        out.emit({"n": numbers, "from": [self.ctx.input] * len(numbers)}, stream="odd")


def test_named_outputs_and_the_name_of_the_input():
    topology, left = source({"n": [1, 2]})
    right = topology.spout("right", MemorySpout(pa.table({"n": [3, 4]})))
    even = topology.bolt("sort", Sorts(), left.shuffle_grouping(), right.all_grouping())
    evens, odds = collect(even, "evens"), collect(even.output("odd"), "odds")
    topology.run()
    assert sorted(rows(evens)) == [(2,), (4,)]
    assert sorted(rows(odds)) == [(1, "in"), (3, "right")]


class Tallies(sg.Bolt):
    tick_every = "1ms"
    total = 0

    def process(self, batch, out):
        self.total += len(batch)

    def on_tick(self, out):
        out.emit({"n": [self.total]})

    def finish(self, out):
        out.emit({"n": [-self.total]})


def test_ticks_come_with_no_input_and_finish_comes_last_on_each_tasks_own_copy():
    spout, topology, bolt = Pushed(N), sg.Topology("live"), Tallies()
    out = collect(topology.bolt("tally", bolt, topology.spout("in", spout).all_grouping(), parallelism=2))
    job = topology.start()
    wait_until(lambda: len(rows(out)) > 4)
    spout.push(n=[1, 2, 3])
    wait_until(lambda: (3,) in rows(out))
    job.stop()
    assert rows(out)[0] == (0,)
    assert rows(out)[-1] == (-3,)
    assert bag(out)[-3,] == 2
    assert bolt.total == 0


class Asks(sg.Bolt):
    def open(self, ctx):
        self.database, self.scratch = sqlite3.connect(":memory:"), np.zeros(1, np.int64)

    def process(self, batch, out):
        for n in batch["n"].to_pylist():
            self.scratch[0] = self.database.execute("SELECT ? * 2", (n,)).fetchone()[0]
            out.emit({"n": self.scratch})

    def close(self):
        self.database.close()


def test_a_bolt_stays_on_one_thread_and_may_reuse_its_arrays():
    topology, stream = source({"n": range(200)}, 3)
    out = collect(topology.bolt("ask", Asks(), stream))
    topology.run(threads=4)
    assert out.table()["n"].to_pylist() == list(range(0, 400, 2))


def test_running_does_not_freeze_what_a_local_class_refers_to():
    factor = [2]

    class Scales(sg.Bolt):
        def process(self, batch, out):
            out.emit({"n": pc.multiply(batch["n"], factor[0])})

    topology, stream = source({"n": [1]})
    out = collect(topology.bolt("scale", Scales(), stream))
    for factor[0] in (2, 3):
        topology.run()
        assert rows(out) == [(factor[0],)]


def test_rows_that_are_returned_and_not_emitted_are_an_error():
    topology, stream = source({"n": [1]})
    collect(topology.bolt("b", Calls(lambda batch, out: batch), stream))
    with pytest.raises(sg.BoltError, match=r"returned rows.*out\.emit"):
        topology.run()
