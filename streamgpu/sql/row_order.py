"""Translates the PARTITION BY and ORDER BY that OVER and MATCH_RECOGNIZE share."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sqlglot import exp

from streamgpu.columns.types import decoded
from streamgpu.expr.api import Expr
from streamgpu.expr.resolve import Typed
from streamgpu.operators.buffering.columns import RowOrder
from streamgpu.sql.errors import error, only
from streamgpu.sql.expressions import translate
from streamgpu.sql.ranking import sort_by
from streamgpu.sql.relation import Relation
from streamgpu.sql.rewriting import column_of
from streamgpu.sql.scope import PROCTIME, Scope


@dataclass(frozen=True)
class Ordering:
    """An ORDER BY: its time, and what orders the rows of one time."""

    time: Expr | None
    """None where the input ends and has no time, so that `ties` order it all."""
    ties: Sequence[tuple[Expr, bool]]

    @property
    def is_processing(self) -> bool:
        return self.time is not None and column_of(self.time) == PROCTIME

    def row_order(self, source: Relation) -> RowOrder:
        return RowOrder([(source.typed(expr), descending) for expr, descending in self.ties], self.is_processing)


def ordering(owner: exp.Expr, what: str, source: Relation, scope: Scope) -> Ordering:
    """Translate the ORDER BY of a node, which `what` names."""
    port = source.stream._port
    if source.is_updating:
        raise error(owner, f"{what} needs rows that are only ever inserted, and those of its input may change.")
    if (order := owner.args.get("order")) is None:
        raise error(owner, f"{what} needs an ORDER BY that starts with a time attribute.")
    only(order, "expressions")
    first, *rest = (sort_by(each, translate(each.this, scope), scope) for each in order.expressions)
    if not first.descending and (column_of(first.expr) == PROCTIME or (port.has_time and source.is_time(first.expr))):
        return Ordering(first.expr, [key for each in rest for key in each.with_nulls_last()])
    if port.time.bounded and not port.has_time:
        return Ordering(None, [key for each in (first, *rest) for key in each.with_nulls_last()])
    times = [each.name for each in source.fields if each.is_time and each.name]
    known = f"It is {times[0]} here." if times else "Give the table a WATERMARK, or a column AS PROCTIME()."
    raise error(order.expressions[0], f"The ORDER BY of {what} must start with a time attribute, ascending. {known}")


def key_of(expr: Expr, source: Relation) -> Typed:
    typed = source.typed(expr)
    return replace(typed, type=decoded(typed.type))
