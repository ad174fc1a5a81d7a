"""The text that Flink runs in the benchmark, against DuckDB, and with the steps of the DSL's own queries."""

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
