"""Follows which streams are updating, and refuses a bolt that would count a retraction as one more row."""

from collections.abc import Sequence

import pyarrow as pa

from streamgpu.columns.batch import OP
from streamgpu.core.location import mistake
from streamgpu.operators.stateless import BatchFunction
from streamgpu.planner.graph import Edge, Keep, Operate, Port, Process, Select, Step, Transform, Write

Key = tuple[str, ...]


def update_key(name: str, step: Step, inputs: Sequence[Edge], schema: pa.Schema | None) -> Key | None:
    """Return the key of a new bolt's output, or None if that is append-only."""
    updating = [edge for edge in inputs if edge.source.update_key is not None]
    for edge in updating:
        _check(name, step, edge, schema)
    if isinstance(step, Operate):
        return step.spec.update_key
    if not updating or schema is None or OP not in schema.names:
        return None
    key = updating[0].source.update_key
    assert key is not None
    names = {column: column for column in schema.names}
    if isinstance(step, Select):
        names = {typed.path[0]: new for new, typed in step.columns.items() if typed.path and len(typed.path) == 1}
    if all(column in names for column in key):
        return tuple(names[column] for column in key)
    return tuple(column for column in schema.names if column != OP)  # With its key gone, a row stands for itself.


def _check(name: str, step: Step, edge: Edge, schema: pa.Schema | None) -> None:
    source = edge.source
    if isinstance(step, Keep):
        if (OP,) in step.predicate.paths:
            _refuse(name, source, f'filters on "{OP}", which would leave rows that are never retracted')
    elif isinstance(step, Select):
        if step.columns[OP].path != (OP,) or any((OP,) in t.paths for n, t in step.columns.items() if n != OP):
            _refuse(name, source, f'computes with "{OP}", so a retraction would no longer match its row')
    elif isinstance(step, BatchFunction):
        if schema is None or OP not in schema.names:
            _refuse(name, source, f'drops "{OP}". Add it to the schema')
    elif isinstance(step, Process):
        _check_bolt(name, step, edge)
    elif not isinstance(step, Write) and not (isinstance(step, Operate | Transform) and step.spec.accepts_updates):
        _refuse(name, source, "would take each retraction for one more row")


def _check_bolt(name: str, step: Process, edge: Edge) -> None:
    if not getattr(step.bolt, "accepts_updates", False):
        _refuse(name, edge.source, f'may miscount them. If it heeds "{OP}", give its class `accepts_updates = True`')
    if edge.grouping and (edge.grouping.kind not in ("fields", "global", "all") or (OP,) in edge.grouping.keys):
        problem = "could get a row and its retraction in different tasks. Use fields_grouping() or global_grouping()"
        _refuse(name, edge.source, problem)


def _refuse(name: str, source: Port, problem: str) -> None:
    raise mistake(
        f'{source} is an updating stream, whose "{OP}" column inserts and retracts rows, and bolt "{name}" {problem}.\n'
        "For final results alone, use a window with no emit=."
    )
