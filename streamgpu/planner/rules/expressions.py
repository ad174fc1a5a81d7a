"""Decides where filters and projections run: how early a filter is applied, and which of them share a kernel."""

from collections import Counter, defaultdict
from dataclasses import replace

from streamgpu.expr.codegen import can_fail
from streamgpu.expr.program import Filter
from streamgpu.expr.resolve import Typed
from streamgpu.expr.syntax import walk
from streamgpu.expr.terms import Call, Compute
from streamgpu.formats.table import TableSpout
from streamgpu.operators.python.collector import MAIN
from streamgpu.planner.graph import Edge, Graph, Node, Port
from streamgpu.planner.logical import LookupJoin, Select, Union, Where


def push_filters(graph: Graph) -> Graph:
    """Move a filter above unions and lookup joins, so that it runs in the senders' tasks and fewer rows are joined.

    `a.union(b).filter(p)` runs as `a.filter(p).union(b.filter(p))`. The filter's node stays where the user put it, with
    nothing left to do, so names, the columns that are decoded, and what a checkpoint says of the topology all stay.

    A filter never passes a step that keeps rows, such as a window or a join of two streams. That would change which
    rows the step counts as late, and the step's stored rows would no longer be filtered after a restore.
    """
    readers = Counter(edge.source.node for node in graph.used_nodes for edge in node.inputs)

    def earliest_inputs(port: Port, predicate: Typed) -> list[tuple[Node, int]]:
        node = port.node
        if port.name != MAIN or readers[node] > 1 or not _commutes(node, predicate):
            return []
        found = []
        for input, edge in enumerate(node.inputs):
            # To pass only filters and projections would gain nothing, since they are fused.
            here = [(node, input)] if isinstance(node.step, Union | LookupJoin) else []
            found += earliest_inputs(edge.source, predicate) or here
        return found

    filters: dict[tuple[Node, int], list[Filter]] = defaultdict(list)
    pushed: dict[Node, Where] = {}
    for node in graph.used_nodes:
        if isinstance(node.step, Where) and _is_cheap_and_safe(node.step.predicate):
            for place in earliest_inputs(node.inputs[0].source, node.step.predicate):
                filters[place].append(Filter(node.name, node.step.predicate))
                pushed[node] = replace(node.step, pushed=True)

    def rewrite(node: Node) -> Node:
        inputs = (replace(edge, filters=tuple(filters[node, input])) for input, edge in enumerate(node.inputs))
        return replace(node, step=pushed.get(node, node.step), inputs=tuple(inputs))

    return graph.map_nodes(rewrite)


def _is_cheap_and_safe(predicate: Typed) -> bool:
    """A pushed filter meets rows that an inner join or another filter would have dropped first."""
    operations = [term.op for term in walk([predicate.term], lambda term: term.args)]
    is_costly = any(isinstance(op, Call) or (isinstance(op, Compute) and op.costly) for op in operations)
    return not is_costly and not can_fail(predicate.term)


def _commutes(node: Node, predicate: Typed) -> bool:
    """Whether the node passes on the predicate's columns as they are, and could raise no error for a dropped row."""
    read = {path[0] for path in predicate.paths}
    match node.step:
        case Union():
            return True
        case Where(earlier):
            return not can_fail(earlier.term)
        case Select(columns):
            is_passed_on = all(columns[name].path == (name,) for name in read)
            return is_passed_on and not any(can_fail(typed.term) for typed in columns.values())
        # A table is read when the first row arrives, and only a table in memory cannot fail then.
        case LookupJoin(table=TableSpout()) as join:
            computed = [*join.left_keys, *join.right_keys, *([join.condition.predicate] if join.condition else [])]
            return read.isdisjoint(join.right_columns) and not any(can_fail(typed.term) for typed in computed)
    return False


def fuse_expressions(graph: Graph) -> Graph:
    """Run neighbouring filters and projections as one kernel, up to a stream that has several readers.

    Those include the projections with which a stateful bolt starts.
    """
    readers = Counter(edge.source for node in graph.used_nodes for edge in node.inputs)

    def fuse(edge: Edge) -> Edge:
        ends_in_expressions = isinstance(edge.source.node.step, Where | Select)
        return replace(edge, fused=ends_in_expressions and readers[edge.source] == 1)

    return graph.map_nodes(lambda node: replace(node, inputs=tuple(map(fuse, node.inputs))))
