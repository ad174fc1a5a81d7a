"""FROM, as a tree of joins whose steps are added only once its filters are known, so that each runs as early as it can.

Where there are several tables, each one's columns get names of their own, such as "b.price". So every condition can be
translated before any join is made, and the columns that it reads say where it belongs.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import pyarrow as pa
from sqlglot import exp

from streamgpu.columns.batch import OP
from streamgpu.columns.types import element_type, is_list_like
from streamgpu.expr.api import Expr, coalesce, col
from streamgpu.expr.resolve import resolve
from streamgpu.operators.explode import Explode
from streamgpu.operators.join.base import How
from streamgpu.sql.block import OuterQuery, QueryContext
from streamgpu.sql.conditions import Conjunct, conjuncts_of, equal, implied, parts_of
from streamgpu.sql.dialect import WindowTable
from streamgpu.sql.errors import error, only, pointing_at, unsupported
from streamgpu.sql.expressions import coerce, translate
from streamgpu.sql.extremes import best_rows
from streamgpu.sql.joins import across, join, join_as_of, join_links, join_lookup
from streamgpu.sql.match import match_recognize
from streamgpu.sql.ranking import PendingRank
from streamgpu.sql.relation import LookupSource, Relation
from streamgpu.sql.rewriting import column_of
from streamgpu.sql.scope import PROCTIME, Field, Scope, lookup
from streamgpu.sql.types import sql_name
from streamgpu.sql.values import one_row, shared_type, values
from streamgpu.sql.windows import window_table

IN_WHERE = "in where"
"""Marks a part of an ON that its SELECT applies with WHERE."""
_OUTER: dict[str, How] = {"LEFT": "left", "RIGHT": "right", "FULL": "full"}


class _Tree(Protocol):
    """A table, or a join of tables."""

    @property
    def schema(self) -> pa.Schema: ...

    def plan(self, filters: Sequence[Conjunct]) -> Relation:
        """Add its steps. The filters read only its columns."""


@dataclass(frozen=True)
class FromClause:
    """A FROM clause or a part of it, with the fields that its names find."""

    tree: _Tree
    fields: Sequence[Field]

    @property
    def schema(self) -> pa.Schema:
        return self.tree.schema

    def beside(self, relation: Relation, node: exp.Expr) -> FromClause:
        """Join one more table, whose columns have names of their own and are not among the fields."""
        return replace(
            self, tree=_InnerJoins(node, [*_items(self.tree), _Leaf(node, relation)], _conditions(self.tree))
        )

    def plan(self, filters: Sequence[Conjunct]) -> Relation:
        relation = self.tree.plan(filters)
        fields = [replace(relation.field(f.name, f.expr), table=f.table, hidden=f.hidden) for f in self.fields]
        return replace(relation, fields=fields)


@dataclass(frozen=True, eq=False)
class _Leaf:
    """One table. If it has `columns`, they are its fields under new names."""

    node: exp.Expr
    relation: Relation
    columns: Mapping[str, Expr] | None = None

    @property
    def schema(self) -> pa.Schema:
        if self.columns is None:
            return self.relation.schema
        scope = Scope((), self.relation.schema)
        return pa.schema({name: scope.type_of(expr) for name, expr in self.columns.items()})

    def plan(self, filters: Sequence[Conjunct]) -> Relation:
        with pointing_at(self.node):
            if self.columns is None:
                return self.relation.restrict(filters)
            relation = self.relation.restrict([each.over(self.columns) for each in filters])
            if relation.stream._port.changelog == "undeclared":
                raise error(
                    self.node, f'This has an "{OP}" column, but is not declared a changelog. Use as_changelog().'
                )
            result = relation.materialized(self.columns)
        # Two fields may have one expression, and each has a column.
        names = iter(self.columns)
        fields = [f if column_of(f.expr) == PROCTIME else replace(f, expr=col(next(names))) for f in result.fields]
        return replace(result, fields=fields)


@dataclass(frozen=True, eq=False)
class _InnerJoins:
    """Inner joins, which can be made in any order."""

    node: exp.Expr
    items: Sequence[_Tree]
    conjuncts: Sequence[Conjunct] = ()

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([each for item in self.items for each in item.schema])

    def plan(self, filters: Sequence[Conjunct]) -> Relation:
        """Tables are joined in the order written, but one with no equality to those so far waits for one that has."""
        (items, left_over), waiting = _with_best_rows(self.items, [*self.conjuncts, *filters]), []
        for item in items:
            own, left_over = _split(left_over, item.schema)
            waiting.append(item.plan([*own, *implied(left_over, item.schema.names)]).settled())
        result = waiting.pop(0)
        while waiting:
            names = {*result.schema.names}
            keyed = (
                at for at, each in enumerate(waiting) if any(across(c, names, {*each.schema.names}) for c in left_over)
            )
            other = waiting.pop(next(keyed, 0))
            own, left_over = _split(left_over, pa.schema([*result.schema, *other.schema]))
            with pointing_at(self.node):
                result = join(result, other, "inner", own)
        return result.restrict(left_over)


@dataclass(frozen=True, eq=False)
class _OuterJoin:
    """An outer join. A filter can pass it only on a side that is never padded, and its condition on the other."""

    node: exp.Expr
    left: _Tree
    right: _Tree
    how: How
    conjuncts: Sequence[Conjunct]

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*self.left.schema, *self.right.schema])

    def plan(self, filters: Sequence[Conjunct]) -> Relation:
        on, early = self.conjuncts, [list[Conjunct](), list[Conjunct]()]
        padded = (self.left if self.how == "right" else self.right).schema.names
        if self.how != "full" and any(each.rejects_nulls_in(padded) for each in filters):
            return _InnerJoins(self.node, [self.left, self.right], on).plan(filters)
        if self.how != "full":
            trees, whole = (self.left, self.right), int(self.how == "right")
            early[whole], filters = _split(filters, trees[whole].schema)
            early[1 - whole], on = _split(on, trees[1 - whole].schema)
        left, right = self.left.plan(early[0]), self.right.plan(early[1])
        with pointing_at(self.node):
            return join(left, right, self.how, on).restrict(filters)


@dataclass(frozen=True, eq=False)
class _TemporalJoin:
    """A join FOR SYSTEM_TIME AS OF. No filter passes to the right, where it would change which version is found."""

    node: exp.Expr
    left: _Tree
    right: _Leaf | _LookedUp
    how: How
    conjuncts: Sequence[Conjunct]
    time: Expr

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*self.left.schema, *self.right.schema])

    def plan(self, filters: Sequence[Conjunct]) -> Relation:
        early, filters = _split(filters, self.left.schema)
        left = self.left.plan(early).settled()
        with pointing_at(self.node):
            if isinstance(self.right, _LookedUp):
                return join_lookup(left, self.right.table, self.right.columns, self.how, self.conjuncts).restrict(
                    filters
                )
            right = self.right.plan([])
            if column_of(self.time) == PROCTIME:
                if right.is_updating or not right.stream._port.time.bounded:
                    raise unsupported(
                        self.node,
                        "FOR SYSTEM_TIME AS OF processing time, of a stream that changes,",
                        "Give the left table's event time, or leave it out to keep the result up to date.",
                    )
                return join(left, right, self.how, self.conjuncts).restrict(filters)
            if (timed := left.timed_by(self.time, exactly=True)) is None:
                raise error(self.node, "FOR SYSTEM_TIME AS OF needs the left table's event time or processing time.")
            return join_as_of(timed, right, self.how, self.conjuncts).restrict(filters)


@dataclass(frozen=True, eq=False)
class _LookedUp:
    """A table that its join reads by itself."""

    table: LookupSource
    columns: Mapping[str, Expr]

    @property
    def schema(self) -> pa.Schema:
        return pa.schema({name: resolve(expr, self.table.spout.schema).type for name, expr in self.columns.items()})

    def plan(self, filters: Sequence[Conjunct]) -> Relation:
        raise AssertionError("only its join reads it")


@dataclass(frozen=True, eq=False)
class _Unnest:
    """A row for each element of an array, or each entry of a map."""

    node: exp.Expr
    source: _Tree
    items: Expr
    column: pa.Field
    keeps_empty: bool
    place: str | None
    """The column for WITH ORDINALITY."""

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*self.source.schema, self.column, *([(self.place, pa.int64())] if self.place else [])])

    def plan(self, filters: Sequence[Conjunct]) -> Relation:
        early, filters = _split(filters, self.source.schema)
        relation, name = self.source.plan(early).settled(), self.column.name
        with pointing_at(self.node):
            stream = relation.stream.with_columns(self.items.alias(name))
            stream = stream.apply(Explode((name,), self.keeps_empty, self.keeps_empty, self.place))
            return replace(relation, stream=stream).restrict(filters)


def from_clause(select: exp.Select, context: QueryContext, *, is_subquery: bool) -> FromClause:
    if (clause := select.args.get("from_")) is None:
        return FromClause(_Leaf(select, one_row(context)), [])
    only(clause, "this")
    return _joined(clause.this, select.args.get("joins") or [], context, is_subquery)


def _joined(first: exp.Expr, joins: Sequence[exp.Join], context: QueryContext, renames: bool) -> FromClause:
    joins = [*(first.args.get("joins") or ()), *joins]
    if isinstance(first, exp.Unnest):
        tables = _unnest(first, FromClause(_Leaf(first, one_row(context)), []), context, keeps_empty=False)
    else:
        tables = _table(first, context, renames or bool(joins))
    has_comma = False
    for node in joins:
        only(node, "this", "on", "using", "side", "kind", "method")
        if node.kind not in ("", "INNER", "CROSS", "OUTER") or node.method not in ("", "NATURAL"):
            raise unsupported(
                node.this, f"{node.method or node.kind} JOIN", "For SEMI or ANTI, use EXISTS or NOT EXISTS."
            )
        if node.kind == "OUTER" and not node.side:
            raise error(node.this, "An OUTER JOIN must be LEFT, RIGHT or FULL.")
        if isinstance(node.this, exp.Lateral) and node.this.args.get("cross_apply") is not None:
            raise unsupported(node.this, "APPLY", "Use CROSS JOIN LATERAL, or LEFT JOIN LATERAL ... ON TRUE.")
        if has_comma and node.side in ("RIGHT", "FULL"):
            raise unsupported(node.this, f"{node.side} JOIN after a comma", "Write CROSS JOIN, or use parentheses.")
        has_comma |= not any(value for name, value in node.args.items() if name != "this")
        tables = _join(node, tables, context)
    return tables


def _join(node: exp.Join, left: FromClause, context: QueryContext) -> FromClause:
    item, how, on = node.this, _OUTER.get(node.side, "inner"), node.args.get("on")
    if isinstance(item, exp.Lateral) and isinstance(item.this, exp.Unnest):
        only(item, "this", "alias")
        item.this.set("alias", item.this.args.get("alias") or item.args.get("alias"))
        item = item.this
    if isinstance(item, exp.Unnest | exp.Lateral):
        is_always = on is None or on.unnest() == exp.true()
        if node.args.get("using") or node.method or how in ("right", "full") or not (is_always or how == "inner"):
            raise unsupported(
                item, "This join to UNNEST or LATERAL", "Use CROSS JOIN, JOIN ... ON, or LEFT JOIN ... ON TRUE."
            )
        if isinstance(item, exp.Unnest):
            tables = _unnest(item, left, context, keeps_empty=how == "left")
        else:
            tables = _lateral(item, left, context, how)
        conjuncts = conjuncts_of(_own_parts(on), context.scope(tables.fields, tables.schema))
        return replace(tables, tree=_InnerJoins(item, [tables.tree], conjuncts)) if conjuncts else tables
    if how != "inner" and not (on or node.args.get("using") or node.method):
        raise error(item, f"A {node.side} JOIN needs ON or USING.")
    version = item.args.get("version") if isinstance(item, exp.Table) else None
    time = None if version is None else _version_time(version, how, context.scope(left.fields, left.schema))
    right = _joined(item, [], context, renames=True) if time is None else _versioned(item, time, context)
    if twice := {each.table for each in left.fields if each.table} & {each.table for each in right.fields}:
        raise error(item, f'Two tables are named "{min(twice)}". Give one an alias.')
    scope = context.scope([*left.fields, *right.fields], pa.schema([*left.schema, *right.schema]))
    fields, conjuncts = _merged(node, left, right, how, scope)
    conjuncts += conjuncts_of(_own_parts(on), scope)
    if time is not None:
        assert isinstance(right.tree, _Leaf | _LookedUp)
        return FromClause(_TemporalJoin(item.args["version"], left.tree, right.tree, how, conjuncts, time), fields)
    if how != "inner":
        context.changing.append(node)
        return FromClause(_OuterJoin(item, left.tree, right.tree, how, conjuncts), fields)
    conjuncts = [*_conditions(left.tree), *_conditions(right.tree), *conjuncts]
    return FromClause(_InnerJoins(item, [*_items(left.tree), *_items(right.tree)], conjuncts), fields)


def _own_parts(on: exp.Expr | None) -> list[exp.Expr]:
    return [each for each in parts_of(on) if IN_WHERE not in each.meta]


def _merged(
    node: exp.Join, left: FromClause, right: FromClause, how: How, scope: Scope
) -> tuple[list[Field], list[Conjunct]]:
    """USING and NATURAL equate columns of one name, and show each pair as one, ahead of the other columns."""
    names = [(each, each.name) for each in node.args.get("using") or ()]
    shown = [[each for each in side.fields if not each.hidden] for side in (left, right)]
    if node.method:
        names = [(node.this, f.name) for f in shown[0] if any(each.name == f.name for each in shown[1])]
    merged, conjuncts, hidden = [], [], []
    for at, name in names:
        pair = []
        for side, fields in zip(("left", "right"), shown, strict=True):
            found = lookup(name, {each.name: each for each in fields})
            if found is None or sum(each.name == found.name for each in fields) > 1:
                raise error(at, f'The {side} side of this join must have just one column "{name}".')
            pair.append(found)
        with pointing_at(at):
            conjuncts.append(equal(pair[0].expr, pair[1].expr, scope))
        value = pair[how == "right"].expr
        if how == "full":
            type = shared_type([at, at], [scope.type_of(each.expr) for each in pair])
            value = coalesce([coerce(each.expr, type, scope) for each in pair])
        merged.append(Field(pair[0].name, value))
        hidden += pair
    return [*merged, *(replace(each, hidden=True) if each in hidden else each for each in scope.fields)], conjuncts


def _version_time(version: exp.Expr, how: How, scope: Scope) -> Expr:
    if (version.this, version.args["kind"]) != ("TIMESTAMP", "AS OF") or how not in ("inner", "left"):
        raise unsupported(version, "This temporal join", "Use JOIN or LEFT JOIN, with FOR SYSTEM_TIME AS OF.")
    return translate(version.expression, scope)


def _versioned(node: exp.Expr, time: Expr, context: QueryContext) -> FromClause:
    only(node, "this", "alias", "version")
    is_lookup = column_of(time) == PROCTIME and context.view(node.name) is None
    if not (table := context.catalog.find_lookup(node.this) if is_lookup else None):
        return _leaf(node, _named(node, context), context, renames=True)
    fields, columns = _renamed(_aliased(node, table.fields), context)
    return FromClause(_LookedUp(table, columns), fields)


def _table(node: exp.Expr, context: QueryContext, renames: bool) -> FromClause:
    if isinstance(node, exp.Subquery) and not node.alias and _is_table(node.this):
        only(node, "this", "joins")
        return _joined(node.this, [], context, renames)
    return _leaf(node, _source(node, context), context, renames)


def _is_table(node: exp.Expr) -> bool:
    """Whether what is in parentheses is a table or a join, and not a query."""
    is_aliased = isinstance(node, exp.Subquery | exp.Values) and bool(node.alias or node.args.get("joins"))
    return is_aliased or isinstance(node, exp.Table | WindowTable | exp.MatchRecognize | exp.Unnest)


def _source(node: exp.Expr, context: QueryContext) -> Relation:
    """Return a table as it is before its alias."""
    match node:
        case exp.Table():
            only(node, "this", "alias", "joins")
            return _named(node, context)
        case exp.Values():
            return values(node, context)
        case exp.Subquery() if _is_table(node.this):
            only(node, "this", "alias", "joins")
            return _joined(node.this, [], context, renames=False).plan([])
        case exp.Subquery():
            only(node, "this", "alias", "joins")
            return context.relation(node.this)
        case WindowTable():
            source = _table(node.this, context, renames=False).plan([]).settled()
            return window_table(node, source, context.scope(source.fields, source.schema), context.names)
        case exp.MatchRecognize():
            source = _table(node.this, context, renames=False).plan([]).settled()
            with pointing_at(node):
                return match_recognize(node, in_order_of(node.args.get("order"), source, context), context.bindings)
    raise unsupported(node)


def in_order_of(order: exp.Expr | None, source: Relation, context: QueryContext) -> Relation:
    """Make the first column of an ORDER BY the event time, if it can be."""
    first = order.expressions[0].this if order and order.expressions else None
    if not isinstance(first, exp.Column):
        return source
    return source.timed_by(translate(first, context.scope(source.fields, source.schema))) or source


def _named(node: exp.Expr, context: QueryContext) -> Relation:
    if not isinstance(node.this, exp.Identifier):
        raise unsupported(node.this, f"The table function {node.this.name.upper()}".rstrip())
    return view() if (view := context.view(node.name)) else context.catalog.find(node.this)


def _leaf(node: exp.Expr, relation: Relation, context: QueryContext, renames: bool) -> FromClause:
    relation = relation.aliased(None)
    relation = replace(relation, fields=_aliased(node, relation.fields))
    context.names.avoid(relation.schema.names)
    if relation.is_updating or isinstance(relation.pending, PendingRank):
        context.changing.append(node)
    if not renames:
        return FromClause(_Leaf(node, relation), relation.fields)
    fields, columns = _renamed(relation.fields, context)
    return FromClause(_Leaf(node, relation, columns), fields)


def _aliased(node: exp.Expr, fields: Sequence[Field]) -> list[Field]:
    table = node.alias or (node.name if isinstance(node, exp.Table) else None)
    return [replace(each, table=table) for each in with_column_names(node, fields)]


def with_column_names(node: exp.Expr, fields: Sequence[Field]) -> Sequence[Field]:
    """Apply the names in an alias such as `t(a, b)`."""
    alias = node.args.get("alias")
    if alias is None or not alias.columns:
        return fields
    only(alias, "this", "columns")
    if len(alias.columns) != len(fields) or not all(isinstance(each, exp.Identifier) for each in alias.columns):
        raise error(alias, f"This must be a list of {len(fields)} names, one for each of the table's columns.")
    return [replace(each, name=name.name) for each, name in zip(fields, alias.columns, strict=True)]


def _renamed(fields: Sequence[Field], context: QueryContext) -> tuple[list[Field], dict[str, Expr]]:
    """Give each field a column of its own. Processing time has none."""
    renamed, columns = [], {}
    for each in fields:
        if column_of(each.expr) != PROCTIME:
            columns[name := context.names.fresh(f"{each.table}.{each.name}" if each.table else each.name)] = each.expr
            each = replace(each, expr=col(name))
        renamed.append(each)
    return renamed, columns


def _unnest(node: exp.Unnest, left: FromClause, context: QueryContext, *, keeps_empty: bool) -> FromClause:
    only(node, "expressions", "alias", "joins", "offset")
    if len(node.expressions) != 1:
        raise unsupported(node, "UNNEST of several arrays")
    scope = context.scope(left.fields, left.schema)
    items = translate(node.expressions[0], scope)
    if not is_list_like(type := scope.type_of(items)):
        raise error(node.expressions[0], f"UNNEST needs an array or a map, and this is {sql_name(type)}.")
    column = pa.field(context.names.fresh(node.alias or "element"), element_type(type))
    element, alias = col(column.name), node.args.get("alias")
    if pa.types.is_struct(column.type) and not (alias and len(alias.columns) == 1 < column.type.num_fields):
        fields = [Field(name, element.struct.field(name)) for name in column.type.names]
    else:
        fields = [Field(node.alias or "EXPR$0", element)]
    fields, place = _aliased(node, fields), None
    if named := node.args.get("offset"):  # sqlglot moves the last of an alias's names here.
        place = context.names.fresh("ordinality")
        fields.append(Field("ORDINALITY" if named is True else named.name, col(place), node.alias or None))
    return FromClause(_Unnest(node, left.tree, items, column, keeps_empty, place), [*left.fields, *fields])


def _lateral(node: exp.Lateral, left: FromClause, context: QueryContext, how: How) -> FromClause:
    if not isinstance(node.this, exp.Subquery):
        raise unsupported(node.this, "A table function", "For the elements of an array, use UNNEST.")
    only(node, "this", "alias")
    outer = left.plan([]).settled()
    inner = context.translate(node.this, context, OuterQuery(outer, context.scope(outer.fields, outer.schema), "rows"))
    right = replace(inner.relation, order=()).renamed(context.names)
    with pointing_at(node):
        joined = join_links(outer, right, how)
    if joined.is_updating:
        context.changing.append(node)
    return FromClause(_Leaf(node, joined), [*joined.fields, *_aliased(node, right.without_time().fields)])


def _with_best_rows(items: Sequence[_Tree], conjuncts: list[Conjunct]) -> tuple[Sequence[_Tree], list[Conjunct]]:
    """Replace a table and its own MAX or MIN by one table, where that can be done."""
    leaves = [(each, (each.relation, each.columns)) for each in items if isinstance(each, _Leaf) and each.columns]
    for (leaf, rows), (other, summary) in itertools.permutations(leaves, 2):
        if found := best_rows(leaf.node, rows, summary, conjuncts):
            (relation, columns), rest = found
            return [
                _Leaf(leaf.node, relation, columns) if each is leaf else each for each in items if each is not other
            ], rest
    return items, conjuncts


def _split(conjuncts: Sequence[Conjunct], schema: pa.Schema) -> tuple[list[Conjunct], list[Conjunct]]:
    """Return the conjuncts that read only these columns, and the others."""
    names = {*schema.names}
    return [each for each in conjuncts if each.reads <= names], [each for each in conjuncts if not each.reads <= names]


def _items(tree: _Tree) -> Sequence[_Tree]:
    return tree.items if isinstance(tree, _InnerJoins) else [tree]


def _conditions(tree: _Tree) -> Sequence[Conjunct]:
    return tree.conjuncts if isinstance(tree, _InnerJoins) else []
