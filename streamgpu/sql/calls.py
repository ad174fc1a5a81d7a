"""Tells the expressions that need a step of their own from those that are scalar, and translates aggregate calls."""

from collections.abc import Callable, Sequence

import pyarrow as pa
from sqlglot import exp

from streamgpu.columns.types import decoded
from streamgpu.expr.aggregate import split_aggregates
from streamgpu.expr.api import Expr, count, lit, struct, when
from streamgpu.expr.types import MAX_DECIMAL_DIGITS, NUMBERS, Family, family_of
from streamgpu.sql.conditions import COMPARISONS
from streamgpu.sql.errors import error, only, pointing_at, unsupported
from streamgpu.sql.expressions import condition, constant, translate
from streamgpu.sql.operands import operation
from streamgpu.sql.operators import all_of
from streamgpu.sql.scope import Scope
from streamgpu.sql.types import sql_name

COUNTS = "COUNT", "APPROX_COUNT_DISTINCT"
"""The aggregates whose value for no rows is 0. That of any other is null."""
_SPREADS = {"VAR_POP": 0, "VAR_SAMP": 1, "VARIANCE": 1, "STDDEV_POP": 0, "STDDEV_SAMP": 1, "STDDEV": 1}
_TRUTHS = {"EVERY": Expr.all, "BOOL_AND": Expr.all, "BOOL_OR": Expr.any}
_PLAIN: dict[str, Callable[[Expr], Expr]] = {
    "COUNT": Expr.count,
    "APPROX_COUNT_DISTINCT": Expr.approx_n_unique,
    "SUM": Expr.sum,
    "MIN": Expr.min,
    "MAX": Expr.max,
    "FIRST_VALUE": Expr.first,
    "LAST_VALUE": Expr.last,
}
AGGREGATE_NAMES = (*_PLAIN, "AVG", *_SPREADS, *_TRUTHS, "ARRAY_AGG", "LISTAGG")
_LEAST_MEAN_SCALE = 6


def is_subquery(node: exp.Expr) -> bool:
    """Whether it is a scalar subquery, or a test of a subquery's rows."""
    if isinstance(node, exp.Subquery):
        return node.arg_key != "query"
    if isinstance(node, exp.In):
        return node.args.get("query") is not None
    return isinstance(node, exp.Exists) or (
        type(node) in COMPARISONS and isinstance(node.expression, exp.Any | exp.All)
    )


def is_aggregate(node: exp.Expr) -> bool:
    """Whether it is a whole call of an aggregate, with its FILTER and with no OVER."""
    if isinstance(node.parent, exp.Window | exp.Filter | exp.IgnoreNulls) and node.arg_key == "this":
        return False
    return aggregate_name(node) in AGGREGATE_NAMES


def aggregate_name(node: exp.Expr) -> str | None:
    call = node.this if isinstance(node, exp.Filter) else node
    return call.name.upper() if isinstance(call, exp.Anonymous) else None


def aggregate_call(node: exp.Expr, scope: Scope, only_where: Sequence[Expr] = ()) -> Expr:
    """Translate a call of an aggregate, which is to take only the rows that meet its FILTER and these conditions."""
    name, conditions, call = aggregate_name(node), list(only_where), node
    assert name is not None
    if isinstance(node, exp.Filter):
        only(node, "this", "expression")
        call, conditions = node.this, [*conditions, condition(node.expression.this, scope)]
    only(call, "this", "expressions")
    arguments, distinct = list(call.expressions), False
    if arguments and isinstance(arguments[0], exp.Distinct):
        only(arguments[0], "expressions")
        arguments, distinct = [*arguments[0].expressions, *arguments[1:]], True
    with pointing_at(call):
        if name == "COUNT" and not distinct and len(arguments) == 1 and isinstance(arguments[0], exp.Star):
            only(arguments[0])
            return count().filter(all_of(conditions)) if conditions else count()
        separator = constant(arguments.pop(), scope) if name == "LISTAGG" and len(arguments) == 2 else ","
        values = [translate(each, scope) for each in arguments]
        if name == "COUNT" and len(values) > 1:
            conditions += (each.is_not_null() for each in values)
            values = [struct(**{str(place): each for place, each in enumerate(values)})]
        if len(values) != 1:
            raise error(call, f"{name} takes one value, and has {len(values)}.")
        value, type = values[0], decoded(scope.type_of(values[0]))
        if pa.types.is_null(type):
            value, type = value.cast(pa.int32()), pa.int32()
        if name in ("SUM", "AVG", *_SPREADS) and family_of(type) not in NUMBERS:
            raise error(call, f"{name} needs numbers, and this is {sql_name(type)}.")
        if name == "LISTAGG" and not (family_of(type) is Family.TEXT and isinstance(separator, str)):
            raise error(call, "LISTAGG takes text, and then a separator that is text.")
        result = _aggregate(name, value, type, conditions, distinct, separator)
        if result is None:
            raise unsupported(call, f"DISTINCT in {name}")
        split_aggregates({name: result}, scope.whole_schema)
        return result


def _aggregate(
    name: str, value: Expr, type: pa.DataType, conditions: Sequence[Expr], distinct: bool, separator: str
) -> Expr | None:
    def chosen(expr: Expr) -> Expr:
        return expr.filter(all_of(conditions)) if conditions else expr

    values, present = chosen(value), chosen(value).count()
    if name in _TRUTHS:
        return when(present > 0).then(_TRUTHS[name](values))
    if name in ("ARRAY_AGG", "LISTAGG"):
        listed = values.implode().list.unique() if distinct else values.implode()
        if name == "ARRAY_AGG":
            return when(chosen(lit(True)).count() > 0).then(listed)
        return when(present > 0).then(listed.list.join(separator))
    if distinct and name in ("SUM", "AVG"):
        total = when(present > 0).then(values.implode().list.unique().list.sum())
        return total if name == "SUM" else _mean(total, values.n_unique(), type)
    if distinct and name not in ("MIN", "MAX", "APPROX_COUNT_DISTINCT"):
        return values.n_unique() if name == "COUNT" else None
    if name in _SPREADS:
        numbers = chosen(value.cast(float)) if pa.types.is_decimal(type) else values
        return (Expr.var if name.startswith("VAR") else Expr.std)(numbers, _SPREADS[name])
    if name == "AVG":
        return values.mean() if family_of(type) is Family.FLOAT else _mean(values.sum(), present, type)
    return _PLAIN[name](values)


def _mean(total: Expr, values: Expr, type: pa.DataType) -> Expr:
    """As in Flink, the mean of integers is an integer, cut towards zero. With no values the total is null."""
    if family_of(type) is Family.FLOAT:
        return total / values
    if family_of(type) is Family.INTEGER:
        return operation("/", total, values, dtype=pa.int64()).cast(type)
    return operation("/", total, values, dtype=pa.decimal128(MAX_DECIMAL_DIGITS, max(type.scale, _LEAST_MEAN_SCALE)))
