"""Finds what is read of each stream, so that nothing else is decoded, computed or sent."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa

from streamgpu.columns.batch import TIME, Path
from streamgpu.expr.resolve import Typed
from streamgpu.operators.stateless import BatchFunction
from streamgpu.planner.graph import LATE, Aggregate, Edge, Keep, Node, Port, Read, Select, Union

Needs = Mapping[Port, set[Path]]
"""A path stands for all that lies beneath it. `(TIME,)` is there when a window depends on the stream's time."""


def find_needs(nodes: Sequence[Node]) -> Needs:
    needs: dict[Port, set[Path]] = defaultdict(set)
    for node in reversed(nodes):
        for edge in node.inputs:
            needs[edge.source] |= reads(node, edge, needs)
    return needs


def reads(node: Node, edge: Edge, needs: Needs) -> set[Path]:
    """Return what `node` reads of one input."""
    step, wanted = node.step, needs[Port(node)]
    time = wanted & {(TIME,)}
    if isinstance(step, Keep):
        return wanted | step.predicate.paths
    if isinstance(step, Union):
        return set(wanted)
    if isinstance(step, Select):
        return time | _through(step.columns, wanted)
    if isinstance(step, Aggregate):
        return {(TIME,)}.union(*(typed.paths for typed in (*step.keys.values(), *step.inputs.values())))
    everything: set[Path] = {(name,) for name in edge.source.schema.names}
    return everything | time if isinstance(step, BatchFunction) else everything


def wanted_columns(columns: Mapping[str, Typed], wanted: Iterable[Path]) -> dict[str, Typed]:
    names = {path[0] for path in wanted}
    return {name: typed for name, typed in columns.items() if name in names}


def decoded_schema(node: Node, needs: Needs) -> pa.Schema:
    """Return what a spout must decode."""
    assert isinstance(node.step, Read)
    paths = needs[Port(node)] | needs[Port(node, LATE)] | ({node.step.time.path} if node.step.time else set())
    return pa.schema(_pruned(Port(node).schema, paths))


def _through(columns: Mapping[str, Typed], wanted: set[Path]) -> set[Path]:
    paths: set[Path] = set()
    for name, *below in wanted - {(TIME,)}:
        typed = columns[name]
        # A struct that is only passed along needs only the fields that are read later.
        paths |= typed.paths if typed.path is None else {(*typed.path, *below)}
    return paths


def _pruned(fields: Iterable[pa.Field], paths: set[Path]) -> list[pa.Field]:
    kept = []
    for field in fields:
        below = {path[1:] for path in paths if path[0] == field.name}
        if below:
            kept.append(field if () in below else field.with_type(pa.struct(_pruned(field.type, below))))
    return kept
