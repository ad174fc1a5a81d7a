"""Turns a join of rows to their own group's MAX or MIN into a top-1 with ties.

    SELECT ... FROM bids b JOIN (SELECT k, MAX(price) AS most FROM bids GROUP BY k) m ON b.k = m.k AND price = most

The join would keep every row, where the top-1 keeps only the best.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sqlglot import exp

from streamgpu.expr.api import Expr, col
from streamgpu.sql.conditions import Conjunct
from streamgpu.sql.joins import across
from streamgpu.sql.ranking import PendingRank
from streamgpu.sql.relation import ColumnNames, Relation, SortBy
from streamgpu.sql.rewriting import identity_of, substitute
from streamgpu.sql.scope import Field
from streamgpu.sql.windows import PendingWindow

Table = tuple[Relation, Mapping[str, Expr]]
"""A relation, and its fields by the names that a join's conditions know them by."""


def best_rows(
    node: exp.Expr, rows: Table, summary: Table, conjuncts: Sequence[Conjunct]
) -> tuple[Table, list[Conjunct]] | None:
    """Return one table for the two, and the conjuncts that are left, if their join is of that kind."""
    (relation, columns), extreme = rows, summary[0].extreme
    if extreme is None or extreme.result is not summary[0].stream or summary[0].pending:
        return None
    if (bounds := _same_rows(relation, extreme.source)) is None:
        return None
    own = {identity_of(result): substitute(source, bounds) for result, source in (*extreme.keys, extreme.value)}
    if not all(identity_of(expr) in own for expr in summary[1].values()):
        return None
    added = {name: own[identity_of(expr)] for name, expr in summary[1].items()}
    equated: dict[str, list[Conjunct]] = {identity_of(expr): [] for expr in own.values()}
    for conjunct in conjuncts:
        if equality := across(conjunct, {*columns}, {*added}):
            left, right = (identity_of(substitute(side, {**columns, **added})) for side in equality.sides)
            if left == right and left in equated:
                equated[left].append(conjunct)
    if not all(equated.values()):
        return None
    names = ColumnNames([*relation.schema.names, *columns, *added])
    *keys, value = (substitute(source, bounds) for _, source in (*extreme.keys, extreme.value))
    order = [SortBy(value, extreme.is_max, nulls_first=False)]
    best = replace(relation, fields=[*relation.fields, *map(Field, added, added.values())]).settled()
    never_null = {identity_of(each) for window in best.windows for each in (window.start, window.end)}
    present = [Conjunct(each.is_not_null()) for each in (*keys, value) if identity_of(each) not in never_null]
    best = replace(best, pending=PendingRank(node, names.fresh("rank"), keys, order, True, names, 1, present))
    used = [each for found in equated.values() for each in found]
    return (best, {**columns, **added}), [each for each in conjuncts if each not in used]


def _same_rows(one: Relation, other: Relation) -> dict[str, Expr] | None:
    """If they have the same rows, return `one`'s columns for those that are pending in `other`."""
    ours, theirs = one.pending, other.pending
    if one.stream._port != other.stream._port:
        return None
    if not (isinstance(ours, PendingWindow) and isinstance(theirs, PendingWindow)):
        return {} if ours is None and theirs is None else None
    is_alike = ours.window == theirs.window and identity_of(ours.time) == identity_of(theirs.time)
    is_plain = ours.window._kind == "fixed" and not ours.is_processing
    return dict(zip(theirs.names, map(col, ours.names), strict=True)) if is_alike and is_plain else None
