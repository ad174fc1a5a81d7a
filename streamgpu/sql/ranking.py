"""Top-N and deduplication by ROW_NUMBER and RANK, and ORDER BY with LIMIT."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
from sqlglot import exp

from streamgpu.dsl.changes import last_to_arrive
from streamgpu.dsl.sequences import MAX_K
from streamgpu.dsl.stream import Stream
from streamgpu.expr.api import Expr, col, lit
from streamgpu.sql.conditions import Conjunct
from streamgpu.sql.errors import error, only, pointing_at, unsupported
from streamgpu.sql.expressions import translate
from streamgpu.sql.grouping import first_seen
from streamgpu.sql.relation import ColumnNames, Relation, SortBy
from streamgpu.sql.rewriting import column_of, columns_read, identity_of
from streamgpu.sql.scope import PROCTIME, Scope
from streamgpu.sql.types import sql_name

RANKINGS = "ROW_NUMBER", "RANK"


@dataclass(frozen=True, eq=False)
class PendingRank:
    """Each row's rank, which waits for a filter to say how many rows are wanted, and to see whether it is read."""

    node: exp.Expr
    column: str
    partition: Sequence[Expr]
    order: Sequence[SortBy]
    ties: bool
    names: ColumnNames
    most: int | None = None
    filters: Sequence[Conjunct] = ()
    """Those that come after the ranking."""

    @property
    def columns(self) -> Mapping[str, pa.DataType]:
        return {self.column: pa.int64()}

    def restrict(self, relation: Relation, conjuncts: Sequence[Conjunct]) -> Relation:
        most, filters = self.most, list(self.filters)
        for each in conjuncts:
            is_limit = each.limit is not None and column_of(each.limit[0]) == self.column
            if each.limit and is_limit:
                most = each.limit[1] if most is None else min(most, each.limit[1])
            filters += [] if is_limit and each.is_only_limit else [each]
        return replace(relation, pending=replace(self, most=most, filters=filters))

    def resolve(self, relation: Relation) -> Relation:
        port = relation.stream._port
        if self.most is None and not (port.time.bounded or port.is_updating):
            raise error(
                self.node,
                "To rank every row of a stream that has no end, each new row would renumber ever more. Keep only the "
                "best, with a filter such as WHERE place <= 10 in the query around this one.",
            )
        is_read = self.column in columns_read(*relation.expressions(), *(each.expr for each in self.filters))
        most = min(MAX_K if self.most is None else self.most, MAX_K)
        with pointing_at(self.node):
            relation = self._best(relation if most > 0 else relation.filter(lit(False)), max(most, 1), is_read)
        if is_read and self.column not in relation.schema.names:
            relation = replace(relation, stream=relation.stream.with_columns(lit(1, pa.int64()).alias(self.column)))
        return relation.restrict(self.filters)

    def _best(self, relation: Relation, most: int, is_read: bool) -> Relation:
        by_clock = [each for each in self.order if column_of(each.expr) == PROCTIME]
        partition = [*self.partition, *(link.inner for link in relation.links)]
        if not relation.is_updating:
            relation = relation.with_clock(
                [*relation.expressions(), *partition, *(each.expr for each in self.order if each not in by_clock)]
            )
        if windowing := relation.window_of(partition):
            relation, partition = relation.in_window(windowing), _without(partition, [windowing.start, windowing.end])
        relation, keys = self._with_keys(relation, partition)
        stream, first = relation.stream, self.order[0] if self.order else None
        picks_one = most == 1 and not self.ties and len(self.order) == 1 and not windowing and not relation.is_updating
        if first and picks_one and (by_clock or (first.is_time and stream._port.has_time)):
            return replace(
                relation, stream=self._deduplicated(stream, keys, first.descending, bool(by_clock)), windows=()
            )
        if by_clock:
            raise unsupported(
                self.node,
                "This order by processing time",
                "It can keep the first or the last row of an append-only stream.",
            )
        by = [key for each in self.order for key in each.with_nulls_last()] or [(lit(0), True)]
        keyed, rank = stream.key_by(*keys), self.column if is_read and most > 1 else None
        ranked = (keyed.window(windowing.grouping) if windowing else keyed).top_k(
            most,
            by=[expr for expr, _ in by],
            reverse=[not descending for _, descending in by],
            ties=self.ties,
            rank=rank,
        )
        if windowing:
            kept = replace(relation.without_time(), stream=ranked, windows=[replace(windowing, is_timed=True)])
            return kept.with_window_time(windowing.time, is_time=True)
        return replace(relation if ranked._port.time.stamped else relation.without_time(), stream=ranked, windows=())

    def _with_keys(self, relation: Relation, partition: Sequence[Expr]) -> tuple[Relation, list[str]]:
        """Make each key a column. A field that is a key then reads that column, so a sink can be keyed by it."""
        exprs = {identity_of(each): each for each in partition}
        computed = {key: self.names.fresh("key") for key, each in exprs.items() if column_of(each) is None}
        if computed:
            stream = relation.stream.with_columns(*(exprs[key].alias(name) for key, name in computed.items()))
            places = {key: col(name) for key, name in computed.items()}
            relation = relation.rewritten(stream, lambda expr: places.get(identity_of(expr), expr))
        return relation, [column_of(each) or computed[key] for key, each in exprs.items()]

    def _deduplicated(self, stream: Stream, keys: list[str], last: bool, by_clock: bool) -> Stream:
        if not keys:
            keys = [self.names.fresh("key")]
            stream = stream.with_columns(lit(0).alias(keys[0]))
        if not by_clock:
            return stream.unique(keys, keep="last" if last else "first", unbounded=True)
        return (
            stream._at(last_to_arrive(stream._bolt("unique"), keys))
            if last
            else first_seen(stream, list(map(col, keys)))
        )


def is_ranking(node: exp.Window) -> bool:
    return isinstance(node.this, exp.Anonymous) and node.this.name.upper() in RANKINGS


def ranked(node: exp.Window, relation: Relation, scope: Scope, names: ColumnNames) -> tuple[Relation, Expr]:
    """Return the relation with this call's rank pending, and the rank."""
    only(node, "this", "partition_by", "order", "over")
    only(node.this, "this")
    if (order := node.args.get("order")) is None:
        raise error(node.this, f"{node.this.name.upper()} needs an ORDER BY in its OVER.")
    only(order, "expressions")
    partition = [translate(each, scope) for each in node.args.get("partition_by") or ()]
    by = [sort_by(each, translate(each.this, scope), scope) for each in order.expressions]
    column = names.fresh(node.parent.alias if isinstance(node.parent, exp.Alias) else "rank")
    pending = PendingRank(node.this, column, partition, by, node.this.name.upper() == "RANK", names)
    return replace(relation, pending=pending), col(column)


def limited(node: exp.Expr, relation: Relation, limit: int | None, offset: int, names: ColumnNames) -> Relation:
    """Keep these places in the relation's order."""
    if limit is None and not (relation.stream._port.time.bounded or relation.is_updating):
        raise unsupported(node, "OFFSET with no LIMIT, on a stream that has no end,")
    column = names.fresh("place")
    most, skipped = None if limit is None else limit + offset, [Conjunct(col(column) > offset)] * bool(offset)
    return PendingRank(node, column, [], relation.order, False, names, most, skipped).resolve(relation.settled())


def sort_by(node: exp.Ordered, expr: Expr, scope: Scope) -> SortBy:
    """As in Flink, null is the least value unless NULLS FIRST or LAST says otherwise."""
    only(node, "this", "desc", "nulls_first")
    if pa.types.is_nested(type := scope.type_of(expr)):
        raise error(node, f"Values of type {sql_name(type)} have no order.")
    is_time = any(each.is_time and identity_of(each.expr) == identity_of(expr) for each in scope.fields)
    return SortBy(expr, bool(node.args.get("desc")), bool(node.args.get("nulls_first")), is_time)


def _without(exprs: Sequence[Expr], others: Sequence[Expr]) -> list[Expr]:
    return [each for each in exprs if identity_of(each) not in map(identity_of, others)]
