"""What the parts of a query's translation share: its surroundings, and one SELECT's state."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import pyarrow as pa
from sqlglot import exp

from streamgpu.expr.api import Expr
from streamgpu.sql.calls import aggregate_name, is_aggregate, is_subquery
from streamgpu.sql.catalog import Catalog
from streamgpu.sql.conditions import Conjunct
from streamgpu.sql.divisors import guarded_divisor
from streamgpu.sql.errors import SqlError, error, unsupported
from streamgpu.sql.relation import ColumnNames, Relation
from streamgpu.sql.scope import Bindings, Field, Scope, lookup

_RANKINGS = "ROW_NUMBER", "RANK", "DENSE_RANK"
_OF_A_WINDOW = re.compile("(TUMBLE|HOP|SESSION)_(START|END|ROWTIME)")
Purpose = Literal["rows", "filter", "value"]
"""What a subquery is for: its rows; only to choose outer rows, as EXISTS in WHERE does; or one value."""


@dataclass(frozen=True)
class OuterQuery:
    """The query around a subquery."""

    relation: Relation
    scope: Scope
    purpose: Purpose


@dataclass(frozen=True)
class Subquery:
    """A translated query. Its relation's `links` tie it to the query around it, if it reads that."""

    relation: Relation
    residual: Sequence[Conjunct] = ()
    """For a "filter": further conditions on a row and an outer row."""
    is_single: bool = False
    """Whether no outer row can have two rows."""
    is_total: bool = False
    """Whether every outer row has a row."""
    is_sparse: bool = False
    """For a "value": whether it lacks the aggregates of no rows, and its field gives their value from nulls."""


@dataclass(frozen=True)
class QueryContext:
    """The surroundings of a query."""

    catalog: Catalog
    bindings: Bindings
    translate: Callable[[exp.Expr, QueryContext, OuterQuery | None], Subquery]
    """Translates a query within this one."""
    names: ColumnNames = field(default_factory=ColumnNames)
    views: Mapping[str, Callable[[], Relation]] = field(default_factory=dict)
    """Those of WITH."""
    beyond: Scope | None = None
    """The names of an outer query that cannot be read from here."""
    changing: list[exp.Expr] = field(default_factory=list)
    """The parts of the present SELECT's FROM so far whose rows may be retracted, or itself if the outer rows may."""

    def relation(self, query: exp.Expr) -> Relation:
        return self.translate(query, self, None).relation

    def view(self, name: str) -> Callable[[], Relation] | None:
        """A query in WITH hides a table of its name, but not one whose name differs in letter case."""
        return None if name not in self.views and self.catalog.has(name) else lookup(name, self.views)

    def within(self, outer: OuterQuery | None) -> QueryContext:
        """Return the context of a subquery's parts that cannot read the query around it."""
        return replace(self, beyond=replace(outer.scope, outer=outer.scope.outer or self.beyond)) if outer else self

    def scope(self, fields: Sequence[Field], schema: pa.Schema, outer: Scope | None = None) -> Scope:
        return Scope(fields, schema, self.bindings, outer, self._special)

    def _special(self, node: exp.Expr, scope: Scope) -> Expr | None:
        self.refuse_special(node, scope)
        return guarded_divisor(node, scope) if self.changing else None

    def refuse_special(self, node: exp.Expr, scope: Scope) -> None:
        if isinstance(node, exp.Window):
            raise error(node, "A function with OVER can only be in SELECT, QUALIFY or ORDER BY, outside aggregates.")
        if is_aggregate(node):
            raise error(node, "An aggregate can only be in SELECT, HAVING or ORDER BY, and not inside another.")
        if (name := aggregate_name(node) or "") in _RANKINGS:
            raise error(node, f"{name} needs OVER (ORDER BY ...).")
        if _OF_A_WINDOW.fullmatch(name):
            raise error(node, f"{name} needs a window in GROUP BY, such as TUMBLE(ts, INTERVAL '1' MINUTE).")
        if is_subquery(node):
            raise unsupported(
                node, "A subquery in this place", "It can be in SELECT, WHERE, HAVING, ORDER BY or an inner join's ON."
            )
        if isinstance(node, exp.Column) and self.beyond and not find(node, scope) and find(node, self.beyond):
            raise unsupported(
                node,
                "A column of an outer query in FROM, WITH or a set operation of a subquery",
                "Move the condition to the subquery's own WHERE.",
            )


@dataclass
class SelectBlock:
    """One SELECT, as far as it has been translated."""

    context: QueryContext
    relation: Relation
    is_subquery: bool = False
    outer_fields: Sequence[Field] = ()
    """The columns of an outer query that it reads. Each is the `inner` of one of the relation's links, in order."""
    known: dict[int, Expr] = field(default_factory=dict)
    """By the `id` of their nodes: the aggregates, subqueries and functions with OVER that have their steps."""
    grouped: Callable[[exp.Expr], Expr | None] | None = None
    """After GROUP BY: finds an expression among the keys."""

    def scope(self) -> Scope:
        links = self.relation.links if self.outer_fields else ()
        fields = [replace(each, expr=link.inner) for each, link in zip(self.outer_fields, links, strict=True)]
        outer = Scope(fields, pa.schema([])) if fields else None
        return Scope(self.relation.fields, self.relation.schema, self.context.bindings, outer, self._special)

    def _special(self, node: exp.Expr, scope: Scope) -> Expr | None:
        may_change = self.relation.is_updating or self.context.changing
        if may_change and (divisor := guarded_divisor(node, scope)) is not None:
            return divisor
        if id(node) in self.known:
            return self.known[id(node)]
        if self.grouped is None or isinstance(node, exp.Window) or is_aggregate(node) or is_subquery(node):
            self.context.refuse_special(node, scope)
        elif not any(id(each) in self.known for each in node.walk()):
            return self.grouped(node)
        return None


def find(node: exp.Column, scope: Scope) -> Field | None:
    """Return the column that a name starts with, if it has just one."""
    try:
        return scope.find(node)[0]
    except SqlError:
        return None


def own_nodes(roots: Sequence[exp.Expr], stop: Callable[[exp.Expr], bool] | None = None) -> Iterator[exp.Expr]:
    """Yield the nodes that belong to this SELECT, each after its operands. Those that `stop` are not entered."""

    def is_end(node: exp.Expr) -> bool:
        return isinstance(node, exp.Query | exp.Exists | exp.Any | exp.All) or bool(stop and stop(node))

    for root in roots:
        yield from reversed(list(root.dfs(prune=is_end)))
