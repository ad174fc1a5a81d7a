"""Finds the nodes and the columns that are read, so that nothing else is run, decoded, computed or sent."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import pyarrow as pa

from streamgpu.columns.batch import ARRIVAL, HIDDEN, ORDER, TIME, Path
from streamgpu.expr.api import col
from streamgpu.expr.resolve import Typed, resolve
from streamgpu.operators.explode import Explode
from streamgpu.operators.late import FOR_LATE
from streamgpu.operators.python.collector import MAIN
from streamgpu.operators.spec import Use
from streamgpu.operators.stateless import BatchFunction
from streamgpu.planner.graph import LATE, Graph, Node, Port, schema_of
from streamgpu.planner.logical import Operate, Process, Read, Select, Transform, Union, Where, Write

_ORDER_PATHS: frozenset[Path] = frozenset((name,) for name in ORDER)
_TIME_BEYOND_BOLT = HIDDEN + "time beyond a bolt"
"""A need that is not a column: event time is read after a user's bolt, which may pass times on or give its own."""


def prune_nodes(graph: Graph) -> Graph:
    """Mark as unused each built-in bolt that leads to no sink and to none of the user's code.

    Also mark each spout whose every column a sink would write, which later rules make impossible to tell.
    """
    used = graph.upstream(node for node in graph.nodes if isinstance(node.step, Read | Write | Process | BatchFunction))
    whole: set[Node] = set()
    for node in reversed(graph.nodes):
        passes_all = isinstance(node.step, Where | Union) or (isinstance(node.step, Select) and node.step.keeps_others)
        if (isinstance(node.step, Write) and not node.step.is_sample) or (passes_all and node in whole):
            whole.update(edge.source.node for edge in node.inputs if edge.source.name == MAIN)

    def marked(node: Node) -> Node:
        step = replace(node.step, written_whole=node in whole) if isinstance(node.step, Read) else node.step
        return replace(node, step=step, unused=node not in used)

    return graph.map_nodes(marked)


def prune_columns(graph: Graph) -> Graph:
    """Work back from the sinks, and record in each node's `needs` what is read of its outputs."""
    needs: dict[Node, dict[str, frozenset[Path]]] = defaultdict(lambda: defaultdict(frozenset))
    for node in reversed(graph.used_nodes):
        reader = replace(node, needs=needs[node])
        for input, edge in enumerate(node.inputs):
            needs[edge.source.node][edge.source.name] |= reads(reader, input)
    # Only a stream that can have late rows needs the columns that mark them.
    with_late_rows: set[Node] = set()
    for node in graph.used_nodes:
        if isinstance(node.step, Read):
            time = node.step.time
            has_any = time is not None and time.max_delay_us is not None and LATE not in needs[node]
        else:
            sources = (edge.source.node for edge in node.timed_inputs if not edge.source.is_set_aside)
            passes = not isinstance(node.step, Operate) or node.step.spec.passes_late_rows
            has_any = passes and not with_late_rows.isdisjoint(sources)
        has_any = has_any and not node.time.revised
        with_late_rows |= {node} if has_any else set()
        for name in () if has_any else node.schemas:
            needs[node][name] -= {(ARRIVAL,)}
    return graph.map_nodes(lambda node: replace(node, needs=dict(needs[node])))


def reads(node: Node, input: int) -> frozenset[Path]:
    """Return what a node reads of one input, given what is read of the node's outputs."""
    step, wanted = node.step, Port(node).needs
    hidden = frozenset(path for path in wanted if path[0].startswith(HIDDEN))
    everything: frozenset[Path] = frozenset((name,) for name in node.inputs[input].source.schema.names)
    match step:
        case Where():
            return wanted | step.predicate.paths
        case Union():  # An append-only input of an updating union has no `_op`.
            return hidden | {path for path in wanted if path[:1] in everything}
        case Select():
            return hidden | _through(step.columns, wanted - hidden)
        case Transform(Explode() as explode):
            return frozenset(explode.reads_for(wanted, node.inputs[input].source.schema))
        case Transform(spec):
            own = spec.reads(use_of(Port(node)))
            return hidden.union(everything if own is None else own)
        case Operate(spec):
            input_spec = spec.input_specs(use_of(Port(node)))[input]
            paths = _paths({**input_spec.columns, **for_late(node, input)})
            if spec.takes_time_from(input):
                paths |= {(TIME,), (ARRIVAL,)} if spec.needs_time else hidden - _ORDER_PATHS
            return paths.union(_ORDER_PATHS if input_spec.order else (), [(TIME,)] * input_spec.time)
        case Process():
            feeds_time = any(_time_matters(Port(node, name)) for name in node.schemas)
            return everything | {(ARRIVAL,)} | ({(_TIME_BEYOND_BOLT,)} if feeds_time else set())
    return everything | hidden if isinstance(step, BatchFunction) else everything


def use_of(port: Port) -> Use:
    names = {path[0] for path in port.needs}
    columns = tuple(name for name in port.row_schema.names if name in names)
    inputs = range(len(port.node.inputs) if port.name == MAIN else 0)
    kept = tuple(schema_of(for_late(port.node, input)) for input in inputs)
    return Use(port.node.name, columns, _time_matters(port), ORDER[0] in names, ARRIVAL in names, kept)


def for_late(node: Node, input: int) -> dict[str, Typed]:
    """Return the columns of one input that a built-in bolt must receive for the readers of its `.late` stream."""
    if node.late is None or not (isinstance(node.step, Operate) and node.step.spec.needs_time):
        return {}
    wanted, schema = {path[0] for path in Port(node, node.late.port).needs}, node.inputs[input].source.schema
    return {
        FOR_LATE + name: resolve(col(source), schema)
        for name, source in node.late.sources[input].items()
        if name in wanted
    }


def wanted_columns(node: Node, columns: Mapping[str, Typed]) -> dict[str, Typed]:
    names = use_of(Port(node)).columns
    return {name: typed for name, typed in columns.items() if name in names}


def decoded_schema(node: Node, step: Read) -> pa.Schema:
    """Return the columns and struct fields that a spout must decode."""
    paths = {*Port(node).needs, *Port(node, LATE).needs, *(step.time.source.paths if step.time else ())}
    return pa.schema(_pruned(Port(node).schema, paths))


def _time_matters(port: Port) -> bool:
    """Whether a later step may go by the event times of a stream's rows."""
    return not port.needs.isdisjoint({(TIME,), (_TIME_BEYOND_BOLT,)})


def _paths(columns: Mapping[str, Typed]) -> frozenset[Path]:
    return frozenset(path for typed in columns.values() for path in typed.paths)


def _through(columns: Mapping[str, Typed], wanted: Iterable[Path]) -> set[Path]:
    paths: set[Path] = set()
    for name, *below in wanted:
        typed = columns[name]
        # A struct that is only passed along needs only the fields that are read later.
        paths |= typed.paths if typed.path is None else {(*typed.path, *below)}
    return paths


def _pruned(fields: Iterable[pa.Field], paths: set[Path]) -> list[pa.Field]:
    kept = []
    for field in fields:
        below = {path[1:] for path in paths if path[0] == field.name}
        if below:
            kept.append(field if () in below else field.with_type(_pruned_type(field.type, below)))
    return kept


def _pruned_type(type: pa.DataType, paths: set[Path]) -> pa.DataType:
    """After `explode`, a path goes through a list to its elements' fields. A map or a vector is read whole."""
    if pa.types.is_struct(type):
        return pa.struct(_pruned(type, paths))
    if pa.types.is_list(type) or pa.types.is_large_list(type):
        return (pa.list_ if pa.types.is_list(type) else pa.large_list)(_pruned_type(type.value_type, paths))
    return type
