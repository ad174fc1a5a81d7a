"""Adds nodes to a topology's graph, with unique names and with their derived time and key."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from streamgpu.core.location import mistake, user_line
from streamgpu.devices.registry import check_device_name
from streamgpu.dsl import checks
from streamgpu.dsl.checks import CallScope
from streamgpu.operators.python.collector import MAIN
from streamgpu.planner.changelog import check_changelogs, derive_update_key
from streamgpu.planner.event_time import derive_time
from streamgpu.planner.graph import Edge, Graph, Node, Port
from streamgpu.planner.logical import LookupJoin, Read, Step, Write


@dataclass(frozen=True)
class BoltBuilder:
    """The bolt that one fluent call is about to add: its name, its first input, and the options that it was given."""

    graph: Graph
    source: Port
    name: str
    parallelism: int | None = None
    device: str | None = None

    @property
    def who(self) -> str:
        return f'bolt "{self.name}"'

    @property
    def scope(self) -> CallScope:
        return CallScope.of(self.who, self.source)

    def add(self, step: Step, schema: pa.Schema, *others: Port) -> Port:
        """Add the bolt, which reads `source` and then `others`, and return its output."""
        tasks = checks.optional_count(self.parallelism, "parallelism", checks.most_keyed_tasks(self.graph))
        edges = [Edge(port) for port in (self.source, *others)]
        return add_node(self.graph, self.name, step, edges, {MAIN: schema}, tasks, self.device)


def automatic_name(graph: Graph, kind: str) -> str:
    """Each kind is numbered apart, so that adding a filter does not rename an aggregate."""
    taken = {node.name for node in graph.nodes}
    names = (f"{graph.step_prefix}{kind}-{number}" for number in itertools.count(1))
    return next(name for name in names if name not in taken)


def free_name(graph: Graph, name: str) -> str:
    checks.name(name, "a name")
    for node in graph.nodes:
        if node.name == name:
            raise mistake(f'the name "{name}" is taken by the {node} at\n  {node.where}\nChoose another here:')
    return name


def add_node(
    graph: Graph,
    name: str,
    step: Step,
    inputs: Sequence[Edge],
    schemas: Mapping[str, pa.Schema],
    parallelism: int | None = None,
    device: str | None = None,
) -> Port:
    """Check a node against its inputs, add it, and return its main output."""
    if device is not None:
        check_device_name(device)
    for edge in inputs:
        if edge.source.node not in graph.nodes:
            raise mistake(f'"{name}" reads {edge.source}, which belongs to another topology.')
    node = Node(name, step, user_line(), tuple(inputs), schemas, parallelism, device)
    for other in graph.nodes:
        _check_no_feedback(node, other)
        _check_no_feedback(other, node)
    check_changelogs(node)
    node.update_key = derive_update_key(node)
    node.time = derive_time(node)
    graph.nodes.append(node)
    return Port(node)


def _check_no_feedback(reader: Node, writer: Node) -> None:
    match reader.step, writer.step:
        case (Read(spout) | LookupJoin(table=spout), Write(sink)) if spout.reads_output_of(sink):
            raise mistake(
                f'sink "{writer.name}" writes where "{reader.name}" reads, so the job would read its own output: '
                f"{sink!r} is within {spout!r}. Write to another folder, or to one whose name starts with _, or "
                "narrow the spout's path with a glob."
            )
