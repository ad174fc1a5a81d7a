"""An upsert sink gets each key's changes in order, however the steps before it share rows out."""

import random

import numpy as np
import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySink
from streamgpu.testing import Harness
from tests.harness import Pushed

group = sg.col("group")


class Upserts(MemorySink):
    changelog_mode = "upsert"

    def __init__(self, *own):
        super().__init__()
        self.own = own

    def check_update_key(self, key):
        self.key = tuple(self.own or key)
        return self.key


class Passing(sg.Bolt):
    accepts_updates = True

    def process(self, batch, out):
        out.emit(batch)


def halves(table):
    return table.filter(group < 2).union(table.filter(group >= 2).unique("id"))


def regrouped(topology, stream):
    return topology.bolt("own", Passing(), stream.fields_grouping("group"), parallelism=3)


QUERIES = {
    "no key": lambda t, log: log.as_changelog(parallelism=3),
    "union": lambda t, log: halves(log.as_changelog("id")),
    "ties": lambda t, log: log.as_changelog("id").key_by("group", parallelism=3).top_k(9, by="group", ties=True),
    "function": lambda t, log: halves(log.as_changelog("id")).map_batches(lambda batch: batch, one_to_one=False),
    "bolt": lambda t, log: regrouped(t, log.as_changelog("id")),
    "bolt after an aggregate": lambda t, log: regrouped(t, log.drop("_op").key_by("id").aggregate(group=group.last())),
    "another key": lambda t, log: log.as_changelog(["id", "group"], parallelism=3),
}


def log_in(topology):
    return topology.spout("in", Pushed({"id": pa.int64(), "group": pa.int64(), "_op": pa.string()}))


@pytest.mark.parametrize("name", QUERIES)
def test_a_row_that_moves_is_not_lost(name):
    topology, rng, groups = sg.Topology("test"), random.Random(0), {}
    QUERIES[name](topology, log_in(topology)).sink("out", Upserts("id"))
    harness = Harness(topology, threads=4)
    for _ in range(6):
        retractions = [{"id": id, "group": old, "_op": "retract"} for id, old in groups.items()]
        groups = {id: rng.randrange(4) for id in range(5)}
        harness.push("in", [*retractions, *({"id": id, "group": new, "_op": "insert"} for id, new in groups.items())])
        harness.checkpoint()
        written = {
            row["id"]: row["group"] if row["_op"] == "insert" else None for row in harness.output("out").to_pylist()
        }
        assert written == groups


def test_a_bolt_gains_tasks_only_if_each_key_stays_in_one():
    topology = sg.Topology("test")
    latest = log_in(topology).drop("_op").key_by("id").aggregate(group=group.last())
    for by in "id", "group":
        topology.bolt(by, Passing(), latest.fields_grouping(by)).sink(f"{by}-out", Upserts("id"))
    harness = Harness(topology)
    harness.rebalance({"id": 3})
    with pytest.raises(sg.TopologyError, match="out of order"):
        harness.rebalance({"group": 3})


def test_a_key_outlasts_a_change_of_device():
    topology, sink = sg.Topology("test"), Upserts()
    log_in(topology).as_changelog("id").nearest("group", np.zeros((1, 1)), device="cpu").sink("out", sink)
    assert sink.key == ("id",)
    assert "out-by-key" not in topology.explain()


def test_one_bound_tells_apart_only_windows_of_one_size():
    topology, one, two = sg.Topology("test"), Upserts(), Upserts()
    events = topology.spout("events", Pushed({"id": pa.int64(), "ts": pa.int64()}), event_time="ts", max_delay="1s")
    short, long = (
        events.key_by("id").window(sg.tumbling(size), emit="1s").aggregate(n=sg.count()) for size in ("1m", "1h")
    )
    both, table = short.union(long).unique(["window_start", "window_end", "id"]), log_in(topology).as_changelog("id")
    short.join(table, "id").sink("one", one)
    both.join(table, "id").sink("two", two)
    assert (one.key, two.key) == (("window_start", "id"), ("window_start", "window_end", "id"))
