"""Builds the right side of an as-of join to a table that changes: an append-only stream of its rows' versions.

An updating stream says only how a table stands now, and has lost the versions that came and went within a batch. So the
join reads the rows from which the table is made, and repeats the filters and projections that follow the table.
"""

from dataclasses import replace

import pyarrow as pa

from streamgpu.columns.batch import OP
from streamgpu.core.location import mistake
from streamgpu.dsl.builder import BoltBuilder, automatic_name
from streamgpu.dsl.checks import CallScope
from streamgpu.expr.api import col, lit
from streamgpu.expr.program import Filter, Project
from streamgpu.expr.resolve import Typed, columns_of, resolve
from streamgpu.operators.changes.base import ACTION, INSERTS
from streamgpu.operators.join.condition import JoinCondition
from streamgpu.operators.join.versions import PRESENT, TableVersions
from streamgpu.planner.event_time import require_time
from streamgpu.planner.graph import Node, Port, schema_of
from streamgpu.planner.logical import ApplyChanges, AsOfJoin, Select, Step, TopN, Transform, Where


def join_to_versions(bolt: BoltBuilder, join: AsOfJoin, table: Port) -> tuple[AsOfJoin, Port]:
    """Add the stream of a table's versions. Return it, and the join as it must be to read it."""
    origin, steps = table.node, list[Filter | Project]()
    while isinstance(step := origin.step, Where | Select):
        if isinstance(step, Where):
            steps.insert(0, Filter(origin.name, step.predicate))
        else:
            steps.insert(0, Project(origin.name, {name: each for name, each in step.columns.items() if name != OP}))
        origin = origin.inputs[0].source.node
    key = _key_of(origin)
    if not key:
        raise mistake(
            f"{bolt.who} needs the times at which the rows of {table} changed, which {origin} does not give. Its right "
            'side may be as_changelog(key=...), an updating spout with a key, or unique(keep="last"), followed only '
            "by filters and projections. For the right rows as they stand now, use join()."
        )
    require_time(origin.inputs[0].source, "an as-of join")
    holders = {name: name for name in key}
    for project in (step for step in steps if isinstance(step, Project)):
        holders = {new: holders[old] for new, each in project.columns.items() if (old := _column(each)) in holders}
    searched = {holders[name]: at for at, each in enumerate(join.right_keys) if (name := _column(each)) in holders}
    if missing := [name for name in key if name not in searched]:
        raise mistake(
            f'{bolt.who} needs "{missing[0]}", unchanged, among the keys in by=. It is in the key of {origin}, so '
            "without it several rows could be in force at once."
        )
    changes, columns = _changes(bolt, origin)
    schema = table.row_schema.append(pa.field(PRESENT, pa.int64()))
    repeated = frozenset([origin.name, *(each.bolt for each in steps)])
    versions = _add(bolt, changes, Transform(TableVersions(columns, steps, holders, schema, repeated)), schema)
    places = sorted(searched.values())
    left_keys, right_keys = ([keys[at] for at in places] for keys in (join.left_keys, join.right_keys))
    condition = _condition(bolt.who, join, [at for at in range(len(join.left_keys)) if at not in places], schema)
    return replace(join, left_keys=left_keys, right_keys=right_keys, condition=condition), versions


def _key_of(origin: Node) -> tuple[str, ...]:
    """Return the key of a step in which each input row replaces or removes the last of its key, or else nothing."""
    rows = origin.inputs[0].source
    match origin.step:
        case ApplyChanges(key=key):
            return key
        case TopN(keys, k=1, by=[], window=None, ttl_us=None, keeps_first=False) if not rows.is_updating:
            return tuple(keys)
    return ()


def _changes(bolt: BoltBuilder, origin: Node) -> tuple[Port, dict[str, Typed]]:
    """Return a stream of whole rows that change the table, and how to get the table's columns and `ACTION` from it."""
    step, rows = origin.step, origin.inputs[0].source
    assert isinstance(step, ApplyChanges | TopN)
    if isinstance(step, TopN):
        return rows, {**step.columns, ACTION: resolve(lit(INSERTS).cast(pa.int64()), rows.schema)}
    if not (step.truncates or step.partial):
        return rows, {**step.columns, ACTION: step.action}
    schema = schema_of({**step.columns, ACTION: step.action})
    return _add(bolt, rows, replace(step, versions=True), schema), columns_of(schema)


def _add(bolt: BoltBuilder, source: Port, step: Step, schema: pa.Schema) -> Port:
    return BoltBuilder(bolt.graph, source, automatic_name(bolt.graph, "versions")).add(step, schema)


def _condition(who: str, join: AsOfJoin, others: list[int], versions: pa.Schema) -> JoinCondition:
    """The join searches by the table's key alone. The version in force must be a row, and equal in the `others`."""
    left = {f"left {at}": join.left_keys[at] for at in others}
    right = {f"right {at}": join.right_keys[at] for at in others} | {PRESENT: resolve(col(PRESENT), versions)}
    predicate = col(PRESENT) == 1
    for at in others:
        predicate &= col(f"left {at}") == col(f"right {at}")
    return JoinCondition(CallScope(who, "by=", schema_of(left | right)).expression(predicate), (left, right))


def _column(typed: Typed) -> str:
    return typed.path[0] if typed.path and len(typed.path) == 1 else ""
