"""Building a topology loads nothing that launches one."""

import subprocess
import sys

import streamgpu as sg
from streamgpu.runtime.control.job import Job

BUILD = """
import sys
import pyarrow as pa
import streamgpu as sg
from streamgpu.connectors import MemorySink, MemorySpout

table = pa.table({"k": [1], "ts": [0]})
rows = sg.Topology("test").spout("in", MemorySpout(table), event_time="ts").join(table, on="k")
rows.key_by("k").window(sg.tumbling("1s")).aggregate(n=sg.count()).sink("out", MemorySink())
print(*sys.modules)
"""
LAUNCHERS = "streamgpu.runtime.control", "streamgpu.runtime.worker", "streamgpu.web", "streamgpu.cluster"


def test_building_a_topology_does_not_import_what_launches_it():
    modules = subprocess.run([sys.executable, "-c", BUILD], capture_output=True, text=True, check=True).stdout.split()
    assert "streamgpu.topology" in modules
    assert [name for name in modules if name.startswith(LAUNCHERS)] == []


def test_the_runtimes_public_names_are_found_on_demand():
    assert sg.Job is Job
    assert set(sg.__all__) <= set(dir(sg))
    assert not hasattr(sg, "LocalJob")
