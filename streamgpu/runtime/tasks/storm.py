"""Tells spouts and shell bolts about the topology around them, in Storm's terms."""

from collections.abc import Mapping
from typing import Any

from streamgpu.core.bolt import Bolt, Collector
from streamgpu.core.connector import TopologyContext, TopologyLink
from streamgpu.core.groupings import Grouping
from streamgpu.core.spout import Spout
from streamgpu.formats.multilang.wiring import DEFAULT_STREAM
from streamgpu.operators.storm.shell import ShellBolt
from streamgpu.planner.graph import Edge, Graph, Node
from streamgpu.planner.logical import Read

_IDS_PER_COMPONENT = 10_000  # More than any has tasks, so that no id changes with another's parallelism.
_TYPES = {"partial_key": "CUSTOM", "global": "FIELDS"}


def introduce(
    component: object, graph: Graph, node: Node, tasks: Mapping[str, int], checkpointed: bool, buffer_bytes: int
) -> None:
    """Call before a bolt or spout of any class is opened. `tasks` has the parallelism of each stage, by name."""
    if not isinstance(component, ShellBolt | Spout):
        return
    firsts = {each.name: number * _IDS_PER_COMPONENT + 1 for number, each in enumerate(graph.nodes)}
    readers = [(each, edge) for each in graph.nodes for edge in each.inputs if edge.source.node is node]
    context = TopologyContext(
        graph.name,
        node.name,
        {name: range(first, first + tasks.get(name, 1)) for name, first in firsts.items()},
        {
            name or DEFAULT_STREAM: schema.names
            for name, schema in node.schemas.items()
            if node.kind == "bolt" or not name
        },
        {edge.source.label: _link(edge.source.node, edge) for edge in node.inputs},
        [_link(reader, edge) for reader, edge in readers],
        checkpointed,
        buffer_bytes,
        isinstance(node.step, Read) and node.step.written_whole,
    )
    if isinstance(component, Spout):
        component.set_topology_context(context)
    else:
        component._wiring = context


def _link(neighbour: Node, edge: Edge) -> TopologyLink:
    source = edge.source
    return TopologyLink(neighbour.name, source.name or DEFAULT_STREAM, source.schema.names, _grouping(edge.grouping))


def _grouping(grouping: Grouping | None) -> dict[str, Any]:
    """To Storm, a global grouping is one by no fields."""
    if grouping is None:
        return {"type": "NONE"}
    type = _TYPES.get(grouping.kind, grouping.kind.upper())
    return {"type": type} | ({"fields": [".".join(path) for path in grouping.keys]} if type == "FIELDS" else {})


def before_barrier(bolt: Bolt, out: Collector) -> None:
    """Call before a barrier passes any user's bolt, and then deliver what it has emitted."""
    if isinstance(bolt, ShellBolt):
        bolt._before_barrier(out)
