"""Splits a condition at its ANDs, and notes what each part can do for a join or a top-N."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property

import pyarrow as pa
from sqlglot import exp

from streamgpu.columns.types import decoded
from streamgpu.dsl.joins import comparable
from streamgpu.expr.api import Expr, struct
from streamgpu.expr.syntax import MIRRORED
from streamgpu.expr.types import zone_of
from streamgpu.sql.errors import SqlError, only, pointing_at
from streamgpu.sql.expressions import coerce, common_type, compare, condition, constant, translate
from streamgpu.sql.operators import all_of, any_of
from streamgpu.sql.rewriting import column_of, columns_read, identity_of, substitute
from streamgpu.sql.scope import Scope

COMPARISONS: dict[type[exp.Expr], str] = {
    exp.EQ: "==",
    exp.NEQ: "!=",
    exp.LT: "<",
    exp.LTE: "<=",
    exp.GT: ">",
    exp.GTE: ">=",
}
_MICROSECOND = timedelta(microseconds=1)


@dataclass(frozen=True, eq=False)
class Equality:
    """Two values that must be equal: as they were written, and as keys that can be hashed alike."""

    sides: tuple[Expr, Expr]
    keys: tuple[Expr, Expr]

    def mirrored(self) -> Equality:
        return Equality(self.sides[::-1], self.keys[::-1])


@dataclass(frozen=True, eq=False)
class TimeGap:
    """Says that `later` less `earlier`, which are timestamps, is in a range. Either end of it may be open."""

    earlier: Expr
    later: Expr
    least_us: int | None
    most_us: int | None

    def mirrored(self) -> TimeGap:
        least, most = (None if each is None else -each for each in (self.most_us, self.least_us))
        return TimeGap(self.later, self.earlier, least, most)


@dataclass(frozen=True, eq=False)
class Conjunct:
    """A condition that a row must meet. The other fields say the same as `expr` in a form that a step can use."""

    expr: Expr
    equality: Equality | None = None
    gap: TimeGap | None = None
    limit: tuple[Expr, int] | None = None
    """A value, and the most that it can be. The condition may say more than that."""
    is_only_limit: bool = False
    branches: Sequence[Sequence[Conjunct]] = ()
    """If it is an OR: the conjuncts of each alternative."""

    @cached_property
    def reads(self) -> frozenset[str]:
        return columns_read(self.expr)

    def rejects_nulls_in(self, columns: Collection[str]) -> bool:
        """Whether it is known to fail where these columns are all null, as they are in a row with no partner."""
        operands = (self.gap.earlier, self.gap.later) if self.gap else self.equality.sides if self.equality else ()
        return any(column_of(each) in columns for each in operands)

    def over(self, columns: Mapping[str, Expr]) -> Conjunct:
        """Return it as a filter of the one table whose expressions these columns are."""
        limit = self.limit and (substitute(self.limit[0], columns), self.limit[1])
        return Conjunct(substitute(self.expr, columns), limit=limit, is_only_limit=self.is_only_limit)


def parts_of(node: exp.Expr | None, connective: type[exp.Expr] = exp.And) -> Iterator[exp.Expr]:
    """Yield the operands of a chain of ANDs or ORs, without their parentheses."""
    pending = [] if node is None else [node]
    while pending:
        if isinstance(node := pending.pop(), exp.Paren):
            pending.append(node.this)
        elif isinstance(node, connective):
            pending += node.expression, node.this
        else:
            yield node


def conjuncts_of(nodes: Iterable[exp.Expr], scope: Scope) -> list[Conjunct]:
    return [each for node in nodes for part in parts_of(node) for each in _conjuncts(part, scope)]


def equal(left: Expr, right: Expr, scope: Scope, *, nulls_match: bool = False) -> Conjunct:
    """Compare two values. If `nulls_match`, they must be of one type, and the result is only for a join's keys."""
    if nulls_match:
        left, right = struct(value=left), struct(value=right)
        return Conjunct(left == right, Equality((left, right), (left, right)))
    return Conjunct(compare("==", left, right, scope), _equality(left, right, scope))


def implied(conjuncts: Iterable[Conjunct], columns: Collection[str]) -> list[Conjunct]:
    """Return what the ORs among these require of one table, whichever of their alternatives holds."""
    found = []
    for conjunct in conjuncts:
        own = [
            [each.expr for each in branch if each.reads and each.reads <= {*columns}] for branch in conjunct.branches
        ]
        if own and all(own):
            found.append(Conjunct(any_of(map(all_of, own))))
    return found


def _conjuncts(node: exp.Expr, scope: Scope) -> list[Conjunct]:
    whole = Conjunct(condition(node, scope))
    if isinstance(node, exp.Boolean) and node.this:
        return []
    if isinstance(node, exp.Or):
        return _factored([conjuncts_of([each], scope) for each in parts_of(node, exp.Or)], whole)
    operands = [each.unnest() for each in node.iter_expressions()]
    if any(isinstance(each, exp.Tuple | exp.Any | exp.All | exp.Interval) for each in operands):
        return [whole]
    if isinstance(node, exp.Between) and not node.args.get("symmetric"):
        only(node, "this", "low", "high")
        low, high = (_compared(op, node.this, node.args[end], scope) for op, end in ((">=", "low"), ("<=", "high")))
        return [low, high]
    if type(node) in COMPARISONS:
        return [replace(_compared(COMPARISONS[type(node)], node.this, node.expression, scope), expr=whole.expr)]
    if isinstance(node, exp.NullSafeEQ):
        left, right = translate(node.this, scope), translate(node.expression, scope)
        if (shared := _key_type(left, right, scope)) is not None:
            keys = struct(value=coerce(left, shared, scope)), struct(value=coerce(right, shared, scope))
            return [replace(whole, equality=Equality(keys, keys))]
    return [whole]


def _factored(branches: list[list[Conjunct]], whole: Conjunct) -> list[Conjunct]:
    """Take out of an OR what all its alternatives have, which may be the keys of a join."""
    named = [{identity_of(each.expr): each for each in branch} for branch in branches]
    shared = [name for name in named[0] if all(name in branch for branch in named)]
    if not shared:
        return [replace(whole, branches=branches)]
    rest = [[each for name, each in branch.items() if name not in shared] for branch in named]
    either = [Conjunct(any_of(all_of(c.expr for c in each) for each in rest), branches=rest)] if all(rest) else []
    return [*(named[0][name] for name in shared), *either]


def _compared(op: str, left_node: exp.Expr, right_node: exp.Expr, scope: Scope) -> Conjunct:
    left, right = translate(left_node, scope), translate(right_node, scope)
    with pointing_at(left_node):
        found = Conjunct(compare(op, left, right, scope), _equality(left, right, scope) if op == "==" else None)
    if op == "!=":
        return found
    if _are_instants(scope.type_of(left), scope.type_of(right)):
        (later, later_us), (earlier, earlier_us) = _shifted(left_node, scope), _shifted(right_node, scope)
        reach_us = earlier_us - later_us
        least, most = {">": reach_us + 1, ">=": reach_us}.get(op), {"<": reach_us - 1, "<=": reach_us}.get(op)
        return replace(found, gap=TimeGap(earlier, later, *((reach_us, reach_us) if op == "==" else (least, most))))
    for value, bound, way in (left, right_node, op), (right, left_node, MIRRORED[op]):
        if way in ("<", "<=", "==") and type(number := _constant(bound, scope)) is int:
            return replace(found, limit=(value, number - (way == "<")), is_only_limit=way != "==" or number == 1)
    return found


def _are_instants(*types: pa.DataType) -> bool:
    """Whether they compare as their event times do. Beside a zone, a time with none is read on that zone's clock."""
    return all(map(pa.types.is_timestamp, types)) and (all(each.tz for each in types) or not any(map(zone_of, types)))


def _shifted(node: exp.Expr, scope: Scope) -> tuple[Expr, int]:
    """Split a timestamp into another, and the microseconds that are added to that."""
    if isinstance(node := node.unnest(), exp.Add | exp.Sub):
        orders = [(node.this, node.expression), *[(node.expression, node.this)] * isinstance(node, exp.Add)]
        for time, interval in orders:
            if isinstance(shift := _constant(interval, scope), timedelta):
                base, shift_us = _shifted(time, scope)
                return base, shift_us + (shift if isinstance(node, exp.Add) else -shift) // _MICROSECOND
    return translate(node, scope), 0


def _constant(node: exp.Expr, scope: Scope) -> object:
    """Return None for what is no constant. The node has been translated, so it has no mistake to report."""
    try:
        return constant(node, scope)
    except SqlError:
        return None


def _equality(left: Expr, right: Expr, scope: Scope) -> Equality | None:
    if (type := _key_type(left, right, scope)) is None:
        return None
    if comparable(scope.type_of(left), scope.type_of(right)):
        return Equality((left, right), (left, right))
    return Equality((left, right), (coerce(left, type, scope), coerce(right, type, scope)))


def _key_type(left: Expr, right: Expr, scope: Scope) -> pa.DataType | None:
    """Nested values are left out, since as keys their nulls would be equal."""
    types = decoded(scope.type_of(left)), decoded(scope.type_of(right))
    if any(pa.types.is_null(each) or pa.types.is_nested(each) for each in types):
        return None
    type = common_type(*types)
    return pa.float64() if type == pa.float32() and types[0] != types[1] else type
