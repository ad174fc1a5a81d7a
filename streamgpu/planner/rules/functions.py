"""Tells each step of users' code what later steps rely on, so that this is checked as the job runs."""

from collections import defaultdict
from dataclasses import replace

from streamgpu.columns.batch import OP
from streamgpu.operators.spec import Use
from streamgpu.operators.stateless import BatchFunction
from streamgpu.planner.changelog import in_order_by_one_task, trace_key
from streamgpu.planner.graph import Graph, Node, Port
from streamgpu.planner.logical import Operate, Process, Write


def protect_sink_keys(graph: Graph) -> Graph:
    """A function on the way to an upsert sink must not change `_op` or the key's columns.

    Nor may a bolt gain tasks that would share out one key's changes.
    """
    kept: dict[Node, set[str]] = defaultdict(lambda: {OP})
    single: set[Node] = set()
    for sink in graph.nodes:
        if isinstance(sink.step, Write) and sink.step.upserts:
            *_, on_the_way = trace_key(sink.inputs[0].source)
            for node, columns in on_the_way.items():
                kept[node] |= columns
            single.update(in_order_by_one_task(sink.inputs[0].source))

    def protect(node: Node) -> Node:
        if isinstance(node.step, BatchFunction) and node in kept:
            return replace(node, step=replace(node.step, keeps=tuple(sorted(kept[node]))))
        if isinstance(node.step, Process) and node in single:
            return replace(node, step=replace(node.step, needs_one_task=True))
        return node

    return graph.map_nodes(protect)


def protect_event_times(graph: Graph) -> Graph:
    """A function must keep its rows in order only if a later step goes by their event time or their order."""
    timed: set[Node] = set()
    for node in reversed(graph.nodes):
        if _goes_by_time(node):
            timed.update(edge.source.node for edge in node.inputs)
        elif node in timed and not (isinstance(node.step, BatchFunction) and not node.step.one_to_one):
            timed.update(edge.source.node for edge in node.timed_inputs)

    def protect(node: Node) -> Node:
        if isinstance(node.step, BatchFunction) and node.step.one_to_one and node in timed:
            return replace(node, step=replace(node.step, timed=True))
        return node

    return graph.map_nodes(protect)


def _goes_by_time(node: Node) -> bool:
    if not isinstance(node.step, Operate):
        return isinstance(node.step, Process)
    input_specs = node.step.spec.input_specs(Use(node.name, tuple(Port(node).schema.names)))
    return node.step.spec.needs_time or any(each.order or each.time for each in input_specs)
