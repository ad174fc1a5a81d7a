"""UNION, INTERSECT and EXCEPT."""

from dataclasses import replace

from sqlglot import exp

from streamgpu.columns.types import decoded
from streamgpu.expr.api import Expr, col, count, lit, when
from streamgpu.operators.changes.copies import Copies
from streamgpu.sql.block import QueryContext
from streamgpu.sql.errors import error, only, pointing_at
from streamgpu.sql.expressions import coerce
from streamgpu.sql.grouping import distinct, group
from streamgpu.sql.relation import ColumnNames, Relation
from streamgpu.sql.scope import Field
from streamgpu.sql.values import shared_type

_MODIFIERS = "with_", "order", "limit", "offset"


def set_operation(node: exp.SetOperation, context: QueryContext) -> Relation:
    """All three start as a union. INTERSECT and EXCEPT then count each row's copies on either side."""
    operands, names = _operands(node), ColumnNames()
    relations = [context.relation(each).aliased(None) for each in operands]
    for operand, relation in zip(operands, relations, strict=True):
        if len(relation.fields) != len(relations[0].fields):
            raise error(
                operand, f"This has {len(relation.fields)} columns, and the first query has {len(relations[0].fields)}."
            )
    scopes = [each.scope(context.bindings) for each in relations]
    columns = list(zip(*(each.fields for each in relations), strict=True))
    types = [
        shared_type(operands, [decoded(scope.type_of(f.expr)) for scope, f in zip(scopes, column, strict=True)])
        for column in columns
    ]
    own, is_first = [names.fresh(each.name) for each in relations[0].fields], names.fresh("is first")
    streams = []
    with pointing_at(node):
        for place, (relation, scope) in enumerate(zip(relations, scopes, strict=True)):
            exprs = [coerce(each.expr, type, scope) for each, type in zip(relation.fields, types, strict=True)]
            marks = [] if isinstance(node, exp.Union) else [lit(place == 0).alias(is_first)]
            streams.append(relation.settled().with_clock(exprs).stream.select(*map(Expr.alias, exprs, own), *marks))
        fields = [
            Field(column[0].name, col(name), is_time=all(f.is_time for f in column), time_lag_us=_lag_us(column))
            for column, name in zip(columns, own, strict=True)
        ]
        union = Relation(streams[0].union(*streams[1:]), fields)
        if isinstance(node, exp.Union):
            return distinct(union, ColumnNames()) if node.args["distinct"] else union
        return _counted(node, union, col(is_first))


def _operands(node: exp.SetOperation) -> list[exp.Expr]:
    """A chain of unions of one kind is a single step."""
    operands: list[exp.Expr] = []
    while True:
        only(node, "this", "expression", "distinct", *_MODIFIERS)
        operands.insert(0, node.expression)
        left = node.this
        is_alike = (
            isinstance(node, exp.Union)
            and isinstance(left, exp.Union)
            and left.args["distinct"] == node.args["distinct"]
        )
        if not is_alike or any(map(left.args.get, _MODIFIERS)):
            return [left, *operands]
        node = left


def _lag_us(column: tuple[Field, ...]) -> int | None:
    if not all(each.is_time or each.time_lag_us is not None for each in column):
        return None
    return max(each.time_lag_us or 0 for each in column) or None


def _counted(node: exp.SetOperation, union: Relation, is_first: Expr) -> Relation:
    first, second = count().filter(is_first), count().filter(~is_first)
    if node.args["distinct"]:
        is_kept = (first > 0) & (second > 0 if isinstance(node, exp.Intersect) else second == 0)
        copies = when(is_kept).then(1).otherwise(0)
    else:
        copies = (
            when(first < second).then(first).otherwise(second) if isinstance(node, exp.Intersect) else first - second
        )
    counted = group(union, union.fields, {"copies": copies}, ColumnNames())
    *fields, last = counted.fields
    stream = counted.stream.filter(last.expr > 0)
    if not node.args["distinct"]:
        stream = stream.apply(Copies(counted.typed(last.expr).name))
    return replace(counted, stream=stream, fields=fields)
