"""Subqueries in expressions. Each becomes a join to the rows of the query around it.

A test that a row must pass, such as EXISTS in WHERE, is a semi or an anti join. Any other subquery is reduced to one
row at most for each outer row, and is added to that by a left join.
"""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
from sqlglot import exp

from streamgpu.columns.column import kind_of
from streamgpu.expr.api import Expr, col, count, lit, when
from streamgpu.expr.resolve import columns_of
from streamgpu.operators.changes.settle import Settle
from streamgpu.operators.join.base import How
from streamgpu.operators.windows import END, START
from streamgpu.sql.block import OuterQuery, Purpose, SelectBlock, Subquery, own_nodes
from streamgpu.sql.calls import is_subquery
from streamgpu.sql.conditions import COMPARISONS, Conjunct, equal
from streamgpu.sql.errors import error, only, pointing_at, unsupported
from streamgpu.sql.expressions import compare, translate
from streamgpu.sql.grouping import group
from streamgpu.sql.joins import join_links
from streamgpu.sql.operands import operation
from streamgpu.sql.relation import Correlation, Relation
from streamgpu.sql.rewriting import substitute
from streamgpu.sql.scope import Scope

_NEGATED = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}


def has_subquery(*nodes: exp.Expr) -> bool:
    return any(map(is_subquery, own_nodes(nodes)))


def add_subqueries(block: SelectBlock, nodes: Sequence[exp.Expr]) -> None:
    """Give the block the value of each subquery in these expressions."""
    for node in own_nodes(nodes):
        if is_subquery(node) and id(node) not in block.known:
            with pointing_at(node):
                block.known[id(node)] = _value(block, node)


def filter_by_subquery(block: SelectBlock, test: exp.Expr) -> bool:
    """Apply a condition as a semi or an anti join, if it is one."""
    node, is_negated = test, False
    while isinstance(node, exp.Not | exp.Paren):
        node, is_negated = node.this, is_negated ^ isinstance(node, exp.Not)
    is_in = isinstance(node, exp.In) and is_subquery(node) and (not is_negated or isinstance(node.this, exp.Tuple))
    if not (is_in or isinstance(node, exp.Exists)):
        return False
    only(node, "this", "query")
    operands = _operands(block, node.this) if is_in else []
    inner = _translate(block, node.args["query"] if is_in else node.this, "filter", len(operands))
    scope, values = _scope(block, inner.relation), [each.expr for each in inner.relation.fields]
    with pointing_at(node):
        matches = [equal(operand, value, scope) for operand, value in zip(operands, values, strict=False)]
        if is_in and is_negated:  # A row that may be equal, for all that its nulls say, is enough to fail the test.
            matches = [Conjunct(each.expr.fill_null(True)) for each in matches]
        _join(block, inner.relation, "anti" if is_negated else "semi", [*inner.residual, *matches])
    return True


def _value(block: SelectBlock, node: exp.Expr) -> Expr:
    if isinstance(node, exp.Subquery):
        return _scalar(block, node)
    if isinstance(node, exp.Exists):
        only(node, "this")
        rows = _translate(block, node.this, "rows").relation
        return _reduced(block, rows, {"exists": count() > 0})[0].is_not_null()
    if isinstance(node, exp.In):
        only(node, "this", "query")
        return _any(block, node, "==", node.args["query"])
    only(node, "this", "expression")
    op, query = COMPARISONS[type(node)], node.expression.this
    if not isinstance(query, exp.Query):
        raise unsupported(node.expression, "ANY or ALL of anything but a subquery")
    is_any = isinstance(node.expression, exp.Any)
    return _any(block, node, op, query) if is_any else ~_any(block, node, _NEGATED[op], query)


def _scalar(block: SelectBlock, node: exp.Subquery) -> Expr:
    inner = _translate(block, node, "value", 1)
    if inner.is_single:
        rows = inner.relation if inner.is_sparse else inner.relation.renamed(block.context.names)
        _join(block, rows, "inner" if inner.is_total else "left")
        return rows.fields[0].expr
    value = inner.relation.fields[0].expr
    is_ordered = kind_of(Scope((), inner.relation.schema).type_of(value)) is not None
    picked = value.max() if is_ordered else value.min_by(lit(0))
    reduced = group(inner.relation, [], {"value": picked, "several rows": count() > 1}, block.context.names)
    only_one, is_several = (each.expr for each in reduced.fields)
    if inner.relation.is_updating:  # A new row may overtake the retraction of the one that it replaces.
        settle = Settle(columns_of(reduced.schema), reduced.stream._port.time.bounded)
        lasting = reduced.stream.filter(is_several).apply(settle)
        reduced = replace(reduced, stream=reduced.stream.filter(~is_several).union(lasting))
    _join(block, reduced, "left")
    return operation("only_row", only_one, is_several)


def _any(block: SelectBlock, node: exp.Expr, op: str, query: exp.Expr) -> Expr:
    """Whether the comparison is true of any row. If not, it is null where it is null of some row, and else false."""
    if len(operands := _operands(block, node.this)) > 1:
        raise unsupported(
            node.this, "A row of values before ANY, ALL, or an IN that is part of an expression", "Use EXISTS."
        )
    rows = _translate(block, query, "rows", 1).relation
    (operand,), value, scope = operands, rows.fields[0].expr, _scope(block, rows)
    aggregates = {"has a null": value.is_null().any()}
    if op == "==":
        (has_null,) = _reduced(block, rows, aggregates)
        matched = equal(operand, value, scope).equality
        keys = (operand, value) if matched is None else matched.keys
        matching = replace(rows, links=[*rows.links, Correlation(*keys)])
        is_true = _reduced(block, matching, {"matches": count() > 0})[0].is_not_null()
    else:
        ends = {"least": value.min()} if op in (">", ">=", "!=") else {}
        ends |= {"most": value.max()} if op in ("<", "<=", "!=") else {}
        has_null, *extremes = _reduced(block, rows, aggregates | ends)
        first, last = (compare(op, operand, each, block.scope()) for each in (extremes[0], extremes[-1]))
        is_true = first | last
    is_false = has_null.is_null() | ~(has_null | operand.is_null())
    return when(is_true).then(True).when(is_false).then(False)


def _reduced(block: SelectBlock, rows: Relation, aggregates: dict[str, Expr]) -> list[Expr]:
    """Add aggregates of each outer row's rows. They are null where it has none.

    Each is as coarse as it can be, since whenever one changes the join gives all its outer rows again.
    """
    reduced = group(rows, [], aggregates, block.context.names)
    _join(block, reduced, "left")
    return [each.expr for each in reduced.fields]


def _join(block: SelectBlock, inner: Relation, how: How, more: Sequence[Conjunct] = ()) -> None:
    block.relation = join_links(block.relation, inner, how, more)


def _operands(block: SelectBlock, node: exp.Expr) -> list[Expr]:
    add_subqueries(block, [node])
    row = node.unnest() if isinstance(node, exp.Paren) else node
    return [translate(each, block.scope()) for each in (row.expressions if isinstance(row, exp.Tuple) else [node])]


def _translate(block: SelectBlock, query: exp.Expr, purpose: Purpose, columns: int = 0) -> Subquery:
    block.relation = block.relation.settled()
    block.context.names.avoid(block.relation.schema.names)
    inner = block.context.translate(query, block.context, OuterQuery(block.relation, block.scope(), purpose))
    if columns and (shown := sum(not each.hidden for each in inner.relation.fields)) != columns:
        raise error(query, f"This subquery has {shown} columns, where {columns} can be used.")
    relation = replace(inner.relation, order=()).settled()
    if taken := {START, END} & {*relation.schema.names}:  # The engine's own names, which the outer rows may have too.
        names = {name: block.context.names.fresh(name) for name in sorted(taken)}
        renamed = {old: col(new) for old, new in names.items()}
        relation = relation.rewritten(relation.stream.rename(names), lambda expr: substitute(expr, renamed))
    return replace(inner, relation=relation)


def _scope(block: SelectBlock, inner: Relation) -> Scope:
    return Scope((), pa.schema([*block.relation.schema, *inner.schema]))
