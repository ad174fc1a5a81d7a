"""Joins two relations, and finds in the condition what kind of join that is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from streamgpu.dsl.joins import add_as_of, add_lookup, add_stream_join
from streamgpu.expr.api import Expr, col, lit, when
from streamgpu.expr.resolve import Typed, columns_of, resolve
from streamgpu.operators.join.base import How, makes_pairs
from streamgpu.operators.join.condition import JoinCondition
from streamgpu.operators.windows import END, START
from streamgpu.planner.graph import schema_of
from streamgpu.planner.logical import AsOfJoin, EquiJoin, RegularJoin, UpdatingJoin
from streamgpu.sql.conditions import Conjunct, Equality, equal
from streamgpu.sql.operators import all_of
from streamgpu.sql.relation import LookupSource, Relation, Windowing
from streamgpu.sql.rewriting import columns_read, identity_of, substitute
from streamgpu.sql.scope import Field, Scope


@dataclass(frozen=True)
class _TimeBound:
    """A join's bound in time, its sides as they must be for it, and the conjuncts that it makes needless."""

    left: Relation
    right: Relation
    used: Sequence[Conjunct] = ()
    between_us: tuple[int, int] | None = None
    windowing: Windowing | None = None


def join(left: Relation, right: Relation, how: How, conjuncts: Sequence[Conjunct]) -> Relation:
    """The two streams must have no column's name in common. The result has them all, and the left's links.

    Its fields are the left's and then the right's, and are computed after the join, even beside no partner.
    """
    left, right = left.settled(), right.settled()
    bound = _by_window(left, right, conjuncts) or _by_interval(left, right, conjuncts) or _TimeBound(left, right)
    left, right, rest = bound.left, bound.right, [each for each in conjuncts if each not in bound.used]
    resolved = _resolve(how, columns_of(left.schema), columns_of(right.schema), rest)
    window = bound.windowing.grouping if bound.windowing else None
    bolt = left.stream._bolt("join")
    port = add_stream_join(bolt, right.stream._port, how, lambda _: resolved, bound.between_us, window, unbounded=True)
    sides = [_time_after(side, place, bound, how, port.node.step) for place, side in enumerate((left, right))]
    shown = sides if makes_pairs(how) else sides[:1]
    fields, windows = [f for side in shown for f in side.fields], [w for side in shown for w in side.windows]
    stream = left.stream._at(port)
    if window and (added := sorted({START, END} & {*stream.schema.names} - {*resolved.left_columns})):
        stream = stream.drop(added)
    return Relation(stream, fields, windows, links=left.links)


def join_links(outer: Relation, inner: Relation, how: How, more: Sequence[Conjunct] = ()) -> Relation:
    """Join a subquery to the query around it. The result has the fields of that query alone."""
    scope = Scope((), pa.schema([*outer.schema, *inner.schema]))
    links = [equal(each.outer, each.inner, scope, nulls_match=each.nulls_match) for each in inner.links]
    joined = join(outer, inner, how, [*links, *more])
    return replace(joined, fields=joined.fields[: len(outer.fields)])


def join_as_of(left: Relation, right: Relation, how: How, conjuncts: Sequence[Conjunct]) -> Relation:
    """Give each left row the version of its partner that was in force at its event time."""
    ours, theirs = columns_of(left.schema), columns_of((right := right.settled()).schema)
    keys, rest = _keys(ours, theirs, conjuncts)
    step = AsOfJoin(how, *keys, ours, theirs, None, forward=False, tolerance_us=None)
    stream = left.stream._at(add_as_of(left.stream._bolt("join_asof"), step, right.stream._port))
    if rest:  # A row has one partner at most, so the other conditions can follow the join.
        holds = all_of(each.expr for each in rest)
        padded = (when(holds).then(col(name)).alias(name) for name in theirs)
        stream = stream.filter(holds) if how == "inner" else stream.with_columns(*padded)
    return replace(left, stream=stream, fields=[*left.fields, *right.without_time().fields])


def join_lookup(
    left: Relation, table: LookupSource, columns: Mapping[str, Expr], how: How, conjuncts: Sequence[Conjunct]
) -> Relation:
    """Look each row up in a table. `columns` are those that it adds, as expressions over the spout's."""
    theirs = {name: resolve(expr, table.spout.schema) for name, expr in columns.items()}
    step = _resolve(how, columns_of(left.schema), theirs, conjuncts)
    keys = [resolve(substitute(Expr(each.node), columns), table.spout.schema) for each in step.right_keys]
    stream = left.stream._at(add_lookup(left.stream._bolt("join"), replace(step, right_keys=keys), table.spout))
    return replace(left, stream=stream, fields=[*left.fields, *(Field(name, col(name)) for name in columns)])


def _resolve(
    how: How, ours: Mapping[str, Typed], theirs: Mapping[str, Typed], conjuncts: Sequence[Conjunct]
) -> EquiJoin:
    (left_keys, right_keys), rest = _keys(ours, theirs, conjuncts)
    if not left_keys:  # Every row has the same key, so the join has all its work in one task.
        left_keys = right_keys = [resolve(lit(0), pa.schema([]))]
    condition = None
    if rest:
        predicate = resolve(all_of(each.expr for each in rest), schema_of({**ours, **theirs}))
        read = {path[0] for path in predicate.paths}
        sides = [{name: typed for name, typed in side.items() if name in read} for side in (ours, theirs)]
        condition = JoinCondition(predicate, (sides[0], sides[1]))
    return EquiJoin(how, left_keys, right_keys, ours, theirs if makes_pairs(how) else {}, condition)


def _keys(
    ours: Mapping[str, Typed], theirs: Mapping[str, Typed], conjuncts: Sequence[Conjunct]
) -> tuple[tuple[list[Typed], list[Typed]], list[Conjunct]]:
    """Return each side's keys, and the other conjuncts. An operator cannot have one key twice."""
    keys: tuple[list[Typed], list[Typed]] = [], []
    schemas, rest = (schema_of(ours), schema_of(theirs)), []
    for conjunct in conjuncts:
        equality = across(conjunct, {*ours}, {*theirs})
        pair = list(map(resolve, equality.keys, schemas)) if equality else []
        if pair and not any(new.identity == old.identity for new, side in zip(pair, keys, strict=True) for old in side):
            for new, side in zip(pair, keys, strict=True):
                side.append(new)
        else:
            rest.append(conjunct)
    return keys, rest


def across(conjunct: Conjunct, left: set[str], right: set[str]) -> Equality | None:
    """Return its equality, if that is of a value of the left's columns and one of the right's, in that order."""
    for equality in (conjunct.equality, conjunct.equality.mirrored()) if conjunct.equality else ():
        ours, theirs = map(columns_read, equality.keys)
        if ours and theirs and ours <= left and theirs <= right:
            return equality
    return None


def _by_window(left: Relation, right: Relation, conjuncts: Sequence[Conjunct]) -> _TimeBound | None:
    """A window join has the same windows on both sides, and equates their starts and their ends."""
    names = {*left.schema.names}, {*right.schema.names}
    pairs = {tuple(map(identity_of, found.sides)): each for each in conjuncts if (found := across(each, *names))}
    for ours in left.windows:
        for theirs in right.windows:
            wanted = [tuple(map(identity_of, each)) for each in ((ours.start, theirs.start), (ours.end, theirs.end))]
            closes = left.window_of([ours.start, ours.end]) and right.window_of([theirs.start, theirs.end])
            if closes and ours.window == theirs.window and all(each in pairs for each in wanted):
                sides = (
                    replace(left, windows=[ours]).in_window(ours),
                    replace(right, windows=[theirs]).in_window(theirs),
                )
                return _TimeBound(*sides, [pairs[each] for each in wanted], windowing=ours)
    return None


def _by_interval(left: Relation, right: Relation, conjuncts: Sequence[Conjunct]) -> _TimeBound | None:
    """An interval join bounds the gap between the two sides' event times, from below and from above."""
    if any(side.is_updating or not side.stream._port.has_time for side in (left, right)):
        return None
    gaps = [(each, gap) for each in conjuncts if each.gap for gap in (each.gap, each.gap.mirrored())]
    times = [[f.expr for f in side.fields if f.is_time or f.time_lag_us is not None] for side in (left, right)]
    for ours in times[0]:
        for theirs in times[1]:
            wanted = identity_of(ours), identity_of(theirs)
            found = [(each, gap) for each, gap in gaps if (identity_of(gap.earlier), identity_of(gap.later)) == wanted]
            lows = [gap.least_us for _, gap in found if gap.least_us is not None]
            highs = [gap.most_us for _, gap in found if gap.most_us is not None]
            if not (lows and highs):
                continue
            least_us, most_us, used = max(lows), min(highs), [each for each, _ in found]
            # Event time is in microseconds, so for finer times the bound only narrows the search.
            if least_us > most_us or "ns" in (left.typed(ours).type.unit, right.typed(theirs).type.unit):
                least_us, most_us, used = least_us - 1, max(least_us, most_us) + 1, []
            timed = left.timed_by(ours, exactly=True), right.timed_by(theirs, exactly=True)
            assert timed[0] and timed[1]
            return _TimeBound(timed[0], timed[1], used, (least_us, most_us))
    return None


def _time_after(side: Relation, place: int, bound: _TimeBound, how: How, step: object) -> Relation:
    """Return a side, with what is still known of its times and windows in the result."""
    keeps_left = not makes_pairs(how) or (isinstance(step, RegularJoin) and step.right_is_table)
    if (place == 0 and keeps_left) or (isinstance(step, UpdatingJoin) and step.time_from == (place,)):
        return side
    timeless = side.without_time()
    if how in ("full", ("right", "left")[place]):  # Its columns may be null.
        return timeless
    if bound.windowing:  # A pair has the later of its two times, which is in their window.
        return replace(timeless, windows=side.windows).with_window_time(side.windows[0].time, is_time=False)
    if bound.between_us is None:
        return timeless
    lag_us = max(0, -bound.between_us[0] if place else bound.between_us[1])
    fields = [
        replace(new, is_time=lag_us == 0, time_lag_us=lag_us or None) if old.is_time else new
        for old, new in zip(side.fields, timeless.fields, strict=True)
    ]
    return replace(timeless, fields=fields)
