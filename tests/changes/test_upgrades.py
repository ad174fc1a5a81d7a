"""After an edit to a job, a retraction still matches the row that was inserted before it, or the edit is refused."""

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.testing import Harness
from tests.harness import Pushed, collect, rows

ROWS = {"k": pa.int64(), "v": pa.int64()}


def joined(then, left=lambda side: side, right=lambda side: side):
    topology = sg.Topology("test")
    table, events = (topology.spout(name, Pushed(ROWS), event_time="v", max_delay="1s") for name in ("left", "right"))
    collect(then(left(table.as_changelog("k")).join(right(events), "k", unbounded=True)))
    return topology


def started(topology):
    harness = Harness(topology)
    harness.push("left", [{"k": 1, "v": 1}])
    harness.push("right", [{"k": 1, "v": 5000}])
    harness.checkpoint()
    return harness


def test_a_joins_column_may_not_come_from_the_other_side():
    harness = started(joined(lambda pairs: pairs))
    with pytest.raises(sg.TopologyError, match='"v" that was computed in another way'):
        harness.restore(joined(lambda pairs: pairs, left=lambda side: side.select("k")))


def test_a_join_may_not_take_its_time_from_another_side():
    def counted(pairs):
        return pairs.window(sg.tumbling("1s")).aggregate(n=sg.count())

    harness = started(joined(counted))
    with pytest.raises(sg.TopologyError, match="sides with event time"):
        harness.restore(joined(counted, right=lambda side: side.map_batches(lambda batch: batch, one_to_one=False)))


def test_a_row_is_retracted_from_its_window_though_event_time_has_changed():
    def build(time):
        topology = sg.Topology("test")
        log = topology.spout("log", Pushed(ROWS | {"_op": pa.string()}), event_time=time, max_delay="1s")
        collect(log.as_changelog().window(sg.tumbling("1s")).aggregate(n=sg.count()))
        return topology

    harness = Harness(build("k"))
    harness.push("log", [{"k": 1, "v": 5000, "_op": "insert"}])
    harness.checkpoint()
    harness.restore(build("v"))
    harness.push("log", [{"k": 1, "v": 5000, "_op": "retract"}])
    assert rows(harness.output("out")) == [(0, 1000, 1, "insert"), (0, 1000, 1, "retract")]
