"""A small topology for tests by the fake clock."""

import streamgpu as sg
from streamgpu.connectors import MemorySink, MemorySpout
from tests.harness import rows
from tests.simulation.scenarios import ROW


def counted(*spouts, idle_timeout=None, **options):
    """Rows by key in windows of ten seconds, with no delay. `idle_timeout` may be given for each spout."""
    topology, streams = sg.Topology("counted"), []
    for name in spouts or ["in"]:
        idle = idle_timeout.get(name) if isinstance(idle_timeout, dict) else idle_timeout
        spout = MemorySpout(ROW.empty_table())
        streams.append(topology.spout(name, spout, event_time="ts", max_delay="0s", idle_timeout=idle, **options))
    first, *others = streams
    keyed = (first.union(*others) if others else first).key_by("key")
    keyed.window(sg.tumbling("10s")).aggregate(rows=sg.count(), value=sg.col("value").sum()).sink("out", MemorySink())
    first.late.sink("late", MemorySink())
    first.rejected.sink("bad", MemorySink())
    return topology


def at(*seconds):
    return [{"key": 0, "ts": second * 1000} for second in seconds]


def windows(job):
    """The start in seconds, and the count, of each window that has closed."""
    return sorted((start // 1000, count) for start, _, _, count, _ in rows(job.output("out")))
