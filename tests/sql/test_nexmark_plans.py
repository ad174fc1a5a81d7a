"""The text that Flink runs in the benchmark is planned as the DSL's own queries are."""

import pyarrow as pa
import pytest

import streamgpu as sg
from benchmarks.jobs.flink.nexmark import QUERIES
from streamgpu.connectors import MemorySink
from streamgpu.planner.lowering import make_plan
from streamgpu.topologies.nexmark import queries
from streamgpu.topologies.nexmark.events import Events


@sg.udf
def side_input(key: int) -> int | None:
    return key if key < 10_000 else None


def from_sql(number, events):
    topology = sg.Topology("nexmark")
    for name in "person", "auction", "bid":
        rows = topology.spout(f"{name}s", getattr(events, f"{name}s"), event_time="time", max_delay="4s")
        times = [each.name for each in rows.schema if pa.types.is_timestamp(each.type)]
        rows.with_columns(*(sg.col(each).dt.epoch("ms") for each in times), t=sg.col("time")).named(name)
    return topology.sql(QUERIES[number], functions={"side_input": side_input, "count_char": queries.count_char})


def stateful_steps(stream):
    stream.sink("out", MemorySink())
    plan = make_plan(stream._graph, threads=1, device="cpu")
    assert [node.name for node in plan.graph.unread_nodes if node.name not in ("person", "auction", "bid")] == []
    specs = [node.step.spec for node in plan.graph.used_nodes if node.is_stateful]
    return [(spec.kind, getattr(spec, "window", None)) for spec in specs]


@pytest.mark.parametrize("number", [number for number in QUERIES if number not in (4, 8, 9, 13)])
def test_a_query_keeps_state_in_the_steps_that_the_dsls_does(number):
    """The other four are written in another way there."""
    site = queries.AuctionSite(sg.Topology("nexmark"), Events(100))
    assert stateful_steps(from_sql(number, Events(100))) == stateful_steps(queries.QUERIES[number](site))
