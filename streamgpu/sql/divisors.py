"""Keeps a count that is 0 only for want of rows from stopping a job with a division by zero.

A count with no keys is 0 at the first checkpoint, and a subquery's count may reach a join after the outer row does.
Whether a row met that 0 would be left to chance. So where a divisor may come from such a count, 0 gives null.
"""

from collections.abc import Sequence

from sqlglot import exp

from streamgpu.dsl.stream import Stream
from streamgpu.expr.api import Expr, when
from streamgpu.expr.types import Family, family_of
from streamgpu.operators.changes.default_row import DefaultRow
from streamgpu.planner.logical import Operate
from streamgpu.sql.calls import COUNTS, aggregate_name
from streamgpu.sql.expressions import translate
from streamgpu.sql.scope import Scope


def _has_early_count(stream: Stream) -> bool:
    steps = (node.step for node in stream._graph.upstream([stream._port.node]))
    rows = (step.spec.row for step in steps if isinstance(step, Operate) and isinstance(step.spec, DefaultRow))
    return any(column.null_count == 0 for row in rows for column in row.columns)


def guarded_divisor(node: exp.Expr, scope: Scope, tables: Sequence[Stream]) -> Expr | None:
    """Translate the node if it is such a divisor. Its columns are those of `tables`."""
    call = node.parent
    is_second = isinstance(call, exp.Anonymous) and call.name.upper() == "MOD" and node.index == 1
    if (
        not (is_second or (isinstance(call, exp.Div | exp.Mod) and node.arg_key == "expression"))
        or "guarding" in node.meta
    ):
        return None
    has_count = any(aggregate_name(each) in COUNTS or isinstance(each, exp.Subquery) for each in node.walk())
    if not (has_count or (node.find(exp.Column) and any(map(_has_early_count, tables)))):
        return None
    node.meta["guarding"] = True
    try:
        divisor = translate(node, scope)
    finally:
        del node.meta["guarding"]
    is_exact = family_of(scope.type_of(divisor)) in (Family.INTEGER, Family.DECIMAL)
    return when(divisor != 0).then(divisor) if is_exact else divisor
