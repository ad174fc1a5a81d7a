"""Runs a topology in the foreground."""

import sys

from streamgpu.cli.progress import watcher
from streamgpu.cli.tenants import check_alone
from streamgpu.connectors import ConsoleSink
from streamgpu.dsl.options import Options
from streamgpu.dsl.topology import Topology
from streamgpu.planner.graph import Write
from streamgpu.runtime.signals import run_to_end


def run_topology(topology: Topology, options: Options) -> None:
    check_alone(topology, options)
    job = topology._prepare(options)
    with watcher() as watch:
        report = run_to_end(job, watch)
    # Where rows go to standard output, nothing else does.
    sinks = [node.step.sink for node in topology._graph.nodes if isinstance(node.step, Write)]
    print(report, file=sys.stderr if any(isinstance(sink, ConsoleSink) for sink in sinks) else sys.stdout)
