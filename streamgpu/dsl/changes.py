"""Checks `as_changelog` and an updating spout, and builds the node that applies their changes to a table."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from streamgpu.columns.batch import INSERT, OP, RETRACT
from streamgpu.core.location import mistake
from streamgpu.core.spout import OLD_KEY, TRUNCATE, UNCHANGED, Changelog
from streamgpu.dsl import checks
from streamgpu.dsl.builder import BoltBuilder
from streamgpu.dsl.checks import Columns
from streamgpu.expr.api import Expr, as_expr, col, lit, when
from streamgpu.expr.resolve import Typed, columns_of
from streamgpu.expr.types import Family, family_of
from streamgpu.operators.changes.base import INSERTS, INVALID, RETRACTS, TRUNCATES
from streamgpu.operators.changes.upserts import PartialRows
from streamgpu.operators.stateless import BatchFunction
from streamgpu.planner.graph import Port, schema_of, with_op
from streamgpu.planner.logical import ApplyChanges, Process, Read, Union


def as_changelog(bolt: BoltBuilder, key: Columns | None, deleted: Any) -> Port:
    who, port = bolt.who, bolt.source
    if port.is_updating:
        raise mistake(
            f'{who} reads {port}, which is updating already. For one row of each key, use unique(keep="last").'
        )
    if key is None and deleted is not None:
        raise mistake(f"{who} has deleted=, but no key= to say which row is deleted.")
    if key is None and not _has_op(port.schema):
        raise mistake(
            f'{who} needs key=, the columns by which rows replace one another, or else a text column "{OP}" of '
            f'"{INSERT}" and "{RETRACT}".'
        )
    keys = {} if key is None else {typed.name: typed for typed in bolt.scope.keys("key", key)}
    if any((OP,) in typed.paths for typed in keys.values()):
        raise mistake(f'{who} is keyed by "{OP}", so a retraction would never meet its row.')
    if deleted is not None:
        if not pa.types.is_boolean((typed := bolt.scope.expression(deleted)).type):
            raise mistake(
                f"{who} needs a condition for deleted=, but {typed} is {typed.type}. Compare it with something."
            )
        action = when(as_expr(deleted)).then(RETRACTS).otherwise(INSERTS)
    elif _has_op(port.schema):
        action = _read_op()
    elif OP in port.schema.names:
        raise mistake(
            f'{who} writes a column "{OP}", which its input has already. Rename that, or read it in deleted=.'
        )
    else:
        action = lit(INSERTS)
    return _add(bolt, keys, action, by_time=port.time.stamped)


def last_to_arrive(bolt: BoltBuilder, key: Sequence[str], deleted: Expr | None = None) -> Port:
    """Add a table of each key's last row by the order of arrival, whatever their event times."""
    change = lit(INSERTS) if deleted is None else when(deleted).then(RETRACTS).otherwise(INSERTS)
    port, action = bolt.source, bolt.scope.expression(change.cast(pa.int64()))
    step = ApplyChanges(columns_of(port.schema), tuple(key), action, port.time.stamped, by_time=False, by_offset=False)
    return bolt.add(step, with_op(port.schema))


def spout_changes(bolt: BoltBuilder, changelog: Changelog) -> Port:
    """Add the step after an updating spout. A log of changes is in order, whatever times its rows hold."""
    schema, who = bolt.source.schema, str(bolt.source.node)
    checks.instance(changelog, Changelog, f"the changelog of {who}")
    if not _has_op(schema):
        raise mistake(f'{who} has a changelog, so its schema needs a text column "{OP}".')
    keys = {typed.name: typed for typed in bolt.scope.keys("key", changelog.key)} if changelog.key else {}
    partial = None
    if changelog.partial:
        if not keys or not {UNCHANGED, OLD_KEY} <= set(schema.names):
            raise mistake(f'{who} has partial rows, so it needs a key, and the columns "{UNCHANGED}" and "{OLD_KEY}".')
        old_key = [bolt.scope.expression(col(f"{OLD_KEY}.{name}")) for name in keys]
        unchanged, is_moved = map(bolt.scope.expression, (col(UNCHANGED), col(OLD_KEY).is_not_null().cast(pa.int64())))
        places = {name: place for place, name in enumerate(schema.names)}
        partial = PartialRows(unchanged, old_key, is_moved, places, changelog.repeats)
    is_log = isinstance(read := bolt.source.node.step, Read) and read.spout.partitioned_by_key
    return _add(
        bolt, keys, _read_op(changelog.truncates), truncates=changelog.truncates, partial=partial, is_log=is_log
    )


def spout_before(port: Port) -> Port | None:
    """Return the updating spout whose table this is, if it is one."""
    source = port.node.inputs[0].source if isinstance(port.node.step, ApplyChanges) else None
    return source if source and isinstance(source.node.step, Read) and source.node.step.spout.changelog else None


def _add(
    bolt: BoltBuilder,
    keys: Mapping[str, Typed],
    action: Expr,
    *,
    by_time: bool = False,
    truncates: bool = False,
    partial: PartialRows | None = None,
    is_log: bool = False,
) -> Port:
    port, markers = bolt.source, (OP, UNCHANGED, OLD_KEY) if partial else (OP,)
    columns = {name: typed for name, typed in columns_of(port.schema).items() if name not in markers}
    columns |= {name: typed for name, typed in keys.items() if typed.path != (name,)}
    if not columns:
        raise mistake(f'{bolt.who} has no column but "{OP}".')
    for typed in () if keys else columns.values():
        checks.key(typed, bolt.who)
    # With no key, only a time that is among a row's columns is sure to be the same in its retraction.
    timed = port.time.stamped and bool(keys or port.time.columns or isinstance(port.node.step, Read))
    by_offset = bool(keys) and not (truncates or partial) and _needs_offsets(port)
    typed_action = bolt.scope.expression(action.cast(pa.int64()))
    step = ApplyChanges(columns, tuple(keys), typed_action, timed, by_time, by_offset, truncates, partial, is_log)
    return bolt.add(step, with_op(schema_of(columns)))


def _has_op(schema: pa.Schema) -> bool:
    return OP in schema.names and family_of(schema.field(OP).type) is Family.TEXT


def _read_op(truncates: bool = False) -> Expr:
    action = when(col(OP) == INSERT).then(INSERTS).when(col(OP) == RETRACT).then(RETRACTS)
    return (action.when(col(OP) == TRUNCATE).then(TRUNCATES) if truncates else action).otherwise(INVALID)


def _needs_offsets(port: Port) -> bool:
    """Whether a key's rows may arrive in an order that is left to chance, so that they must go by their offsets.

    Rows that a user's code has made have no offsets, and are taken in the order emitted.
    """
    node, step = port.node, port.node.step
    if isinstance(step, Read):
        return not step.spout.partitioned_by_key
    if isinstance(step, Process) or (isinstance(step, BatchFunction) and not step.one_to_one):
        return False
    return node.is_stateful or isinstance(step, Union) or _needs_offsets(node.inputs[0].source)
