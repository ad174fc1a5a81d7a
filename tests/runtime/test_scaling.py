"""More tasks must not mean more Python for each batch. These count calls, and not seconds."""

import contextlib
import itertools
import random
import sys
import threading

import numpy as np
import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.columns.batch import Batch
from streamgpu.columns.convert import to_words
from streamgpu.core.options import RunOptions
from streamgpu.devices.cpu import HOST
from streamgpu.runtime.exchange.channel import Data, Watermark
from streamgpu.runtime.source.spout_task import SpoutTask
from streamgpu.runtime.steppable import Clocks
from streamgpu.testing.stepper import SteppedRun
from tests.harness import Pushed
from tests.runtime.test_channel import exchange

ROWS, KEYS = 20_000, 4_000


@contextlib.contextmanager
def counting_calls():
    """Gives a list that gets the number of Python calls on this thread and on those that start meanwhile."""
    calls, result = itertools.count(), []

    def profile(frame, event, argument):
        if event == "call":
            next(calls)

    threading.setprofile(profile)
    sys.setprofile(profile)
    try:
        yield result
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
        result.append(next(calls))


def test_an_exchange_makes_no_call_for_each_pair_of_tasks():
    def calls(tasks):
        """To send a batch and a watermark, and for a receiver to merge a batch from every sender."""
        x, rows = exchange(senders=tasks, receivers=tasks), Batch.from_arrow(pa.record_batch({"n": range(tasks)}))
        rows = rows.with_columns({"n": to_words(rows.columns["n"], HOST)})
        for sender in range(tasks):
            batch = Data.of(rows), [(task, task, 1) for task in range(tasks)]
            with counting_calls() as sending:
                x.put(sender, batch)
                x.put(sender, Watermark(1))
        for gate in x.gates[:2]:
            with counting_calls() as receiving:
                merged, _ = gate.take()
        assert merged.batch.to_arrow(HOST)["n"].to_pylist() == [1] * tasks
        return sending, receiving

    assert calls(32) == calls(2)


class Events(sg.Spout):
    """Each batch has a second's events."""

    schema, bounded = pa.schema({"key": pa.int64(), "value": pa.int64(), "ts": pa.int64()}), True

    def __init__(self, batches):
        self.batches = batches

    def partitions(self):
        return ["0"]

    def open(self, partition, position):
        return Seconds(self.batches)


class Seconds(sg.Partition):
    def __init__(self, batches):
        self.batches, self.made = batches, 0

    def poll(self, max_bytes):
        self.made += 1
        numbers = np.arange(ROWS) + self.made * ROWS
        return pa.record_batch([numbers % KEYS, numbers, 1_700_000_000_000 + numbers * 1000 // ROWS], Events.schema)

    def position(self):
        return self.made

    def finished(self):
        return self.made == self.batches


class Discard(sg.Sink):
    def write(self, batch):
        pass


@pytest.mark.parametrize("partitions", ["a", "abc"])
def test_a_trickle_takes_its_spout_one_step_for_each_batch(partitions):
    spout, topology, now = Pushed({"ts": pa.int64()}, partitions), sg.Topology("trickle", latency="1s"), 0.0
    topology.spout("in", spout, event_time="ts", max_delay="0s").sink("out", Discard())
    settings, clocks = RunOptions(device="cpu", threads=1, autoscale=False), Clocks(lambda: now, lambda: now)
    run = SteppedRun(topology._graph, settings, None, clocks, random.Random(0), ())
    run.settle()
    for batch in range(1, 4):
        now, stepped = batch / 4, []
        for name in partitions:
            spout.push(name, ts=[1_700_000_000_000 + batch])
        while ready := run.ready():
            run.step(ready[0])
            stepped.append(ready[0])
        assert sum(isinstance(each, SpoutTask) for each in stepped) == len(partitions)
        assert stepped[-1].counters.totals["rows_written"] == batch * len(partitions)
    run.cancel()


JOBS = {
    "windows": lambda a, b: a.key_by("key").window(sg.tumbling("2s")).aggregate(n=sg.count()),
    "running totals": lambda a, b: a.key_by("key").aggregate(n=sg.count()),
    "top": lambda a, b: a.key_by("key").window(sg.tumbling("2s")).top_k(1, by="value"),
    "join": lambda a, b: a.join(b, "value", window=sg.tumbling("2s")),
}


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_sixteen_threads_make_about_as_many_calls_for_a_batch_as_one(job):
    def calls(threads, batches):
        topology = sg.Topology("scaling", latency="1h")
        a, b = (topology.spout(name, Events(batches), event_time="ts", max_delay="0s") for name in "ab")
        JOBS[job](a, b).sink("out", Discard())
        with counting_calls() as counted:
            assert topology.run(threads=threads, device="cpu", autoscale=False).rows_written >= KEYS
        return counted[0]

    calls(16, 4)  # Loads the kernels.
    most_calls = calls(16, 40) + 1.75 * (calls(1, 110) - calls(1, 40))
    # How the system schedules the threads decides how many ranges a step finds, so one of a few runs must do.
    assert any(calls(16, 110) < most_calls for _ in range(5))
