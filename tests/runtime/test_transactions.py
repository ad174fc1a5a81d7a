"""Spouts of one transaction log are cut at one place, and a changelog's removals need no event time."""

import json
import random

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.checkpoints.store import open_store
from streamgpu.core.options import RunOptions
from streamgpu.runtime.control.checkpoint_coordinator import Checkpointing
from streamgpu.runtime.steppable import Clocks
from streamgpu.testing.stepper import SteppedRun
from tests.harness import Pushed, collect, rows


class Ledger(sg.Spout):
    """One table of an endless log. Transaction `n` commits at place `n`, and each poll gives one of its rows."""

    schema = pa.schema({"n": pa.int64(), "ts": pa.int64()})
    bounded = True  # So that the engine takes one poll at a time.
    transaction_log = "ledger"

    def __init__(self, size, step_ms):
        self.size, self.step_ms, self.cuts = size, step_ms, []

    def partitions(self):
        return ["log"]

    def open(self, partition, position):
        return Entries(self)


class Entries(sg.Partition):
    def __init__(self, spout):
        self.spout, self.next, self.given, self.begun, self.limit = spout, 0, 0, 0, None

    def poll(self, max_bytes):
        while self.limit is None or self.next < self.limit:
            n = self.next
            if size := self.spout.size(n):
                self.begun, self.given = n + 1, self.given + 1
            if self.given == size:
                self.next, self.given = n + 1, 0
            if size:
                return pa.record_batch({"n": [n], "ts": [1_700_000_000_000 + n * self.spout.step_ms]})
        return None

    def lag(self):
        return 1

    def position(self):
        self.spout.cuts.append((self.begun, self.next))
        return self.next

    def next_boundary(self):
        return self.begun

    def stop_at(self, boundary):
        self.limit = boundary
        return boundary is not None and self.begun <= boundary <= self.next


class Nowhere(sg.Sink):
    def write(self, batch):
        pass


@pytest.mark.parametrize("workers", [(), ("one", "two")])
@pytest.mark.parametrize("seed", range(2))
def test_every_checkpoint_cuts_both_spouts_between_the_same_transactions(tmp_path, workers, seed):
    """Event time runs far faster in one, which pauses it while the other waits for it."""
    spouts = Ledger(lambda n: 1 + n % 4, 1000), Ledger(lambda n: 7 * (n % 3 == 0), 60_000)
    topology, rng, now = sg.Topology("ledger"), random.Random(seed), [0.0]
    first, second = (topology.spout(f"s{n}", each, event_time="ts", max_delay="0s") for n, each in enumerate(spouts))
    first.union(second).window(sg.tumbling("1h")).aggregate(n=sg.count()).sink("out", Nowhere())
    store = open_store(tmp_path)
    settings, clocks = (
        RunOptions(device="cpu", threads=2, autoscale=False, scheduler="round-robin"),
        Clocks(lambda: now[0], lambda: now[0]),
    )
    run = SteppedRun(topology._graph, settings, Checkpointing(store, 0.01), clocks, rng, workers)
    for step in range(20_000):
        completed = run.job_master.coordinator.completed
        run.job_master.pause(completed % 4 == 3) if step % 50 == 0 else None
        if completed == 8:
            run.job_master.stop(drain=bool(seed % 2))
        if run.over:
            break
        now[0] += 0.0002
        if ready := run.ready():
            run.step(rng.choice(ready))
    assert run.over and run.error is None
    if workers:
        assert len({run.job_master.executors.assignment.stages[name].workers[0] for name in ("s0", "s1")}) == 2
    cuts = list(zip(*(spout.cuts for spout in spouts), strict=True))
    assert cuts[0] == ((0, 0), (0, 0)) and len(set(cuts)) > 3
    for (begun, whole), (other_begun, other_whole) in cuts:
        assert max(begun, other_begun) <= min(whole, other_whole)


def test_a_removal_with_no_event_time_is_applied_and_an_insertion_is_rejected(device_name):
    spout = Pushed({"id": pa.int64(), "ts": pa.int64(), "_op": pa.string()}, bounded=True)
    spout.changelog, spout.partitioned_by_key, at = sg.Changelog(("id",), truncates=True), True, 1_700_000_000_000
    spout.push(id=[None], ts=[None], _op=["truncate"])
    spout.push(id=[1, None, 2, 3], ts=[at, None, at + 9, at + 8], _op=["insert", "truncate", "insert", "insert"])
    spout.push(id=[2, 4], ts=[None, None], _op=["retract", "insert"])
    topology = sg.Topology("times")
    table = topology.spout("in", spout, event_time="ts", max_delay="0s")
    out, bad = collect(table), collect(table.rejected, "bad")
    topology.run(device=device_name)
    assert rows(out.current()) == [(3, at + 8)]
    assert [json.loads(each)["id"] for each in bad.table()["payload"].to_pylist()] == [4]
