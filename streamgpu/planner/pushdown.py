"""Finds what is read of each stream, so that nothing else is decoded, computed or sent."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa

from streamgpu.columns.batch import HIDDEN, ORDER, TIME, Path
from streamgpu.expr.resolve import Typed
from streamgpu.operators.spec import Use
from streamgpu.operators.stateless import BatchFunction
from streamgpu.planner.graph import LATE, Aggregate, Keep, Node, Operate, Port, Read, Select, Transform, Union

Needs = Mapping[Port, set[Path]]
"""A path stands for all that lies beneath it. A hidden column is there when a bolt depends on it."""

ORDER_PATHS: frozenset[Path] = frozenset((name,) for name in ORDER)


def find_needs(nodes: Sequence[Node]) -> Needs:
    needs: dict[Port, set[Path]] = defaultdict(set)
    for node in reversed(nodes):
        for input, edge in enumerate(node.inputs):
            needs[edge.source] |= reads(node, input, needs)
    return needs


def use_of(port: Port, needs: Needs) -> Use:
    names = {path[0] for path in needs[port]}
    columns = tuple(name for name in port.schema.names if name in names)
    return Use(port.node.name, columns, TIME in names, ORDER[0] in names)


def reads(node: Node, input: int, needs: Needs) -> set[Path]:
    """Return what `node` reads of one input."""
    step, wanted = node.step, needs[Port(node)]
    hidden = {path for path in wanted if path[0].startswith(HIDDEN)}
    if isinstance(step, Keep):
        return wanted | step.predicate.paths
    if isinstance(step, Union):
        return set(wanted)
    if isinstance(step, Select):
        return hidden | _through(step.columns, wanted - hidden)
    if isinstance(step, Aggregate):
        return {(TIME,)}.union(*(typed.paths for typed in (*step.keys.values(), *step.inputs.values())))
    if isinstance(step, Transform):
        return hidden | set(step.spec.reads(use_of(Port(node), needs)))
    if isinstance(step, Operate):
        spec, use = step.spec, use_of(Port(node), needs)
        intake = spec.intakes(use)[input]
        timed = (spec.needs_time or use.time) and spec.takes_time_from(input)
        paths = {path for typed in intake.columns.values() for path in typed.paths}
        return paths.union([(TIME,)] if timed else (), ORDER_PATHS if intake.order else ())
    everything: set[Path] = {(name,) for name in node.inputs[input].source.schema.names}
    return everything | hidden if isinstance(step, BatchFunction) else everything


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
            kept.append(field if () in below else field.with_type(pa.struct(_pruned(field.type, below))))
    return kept
