"""Groups a relation's rows, by the step that suits its keys."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import pyarrow as pa

from streamgpu.core.time import MILLISECOND_US
from streamgpu.dsl.stream import Stream
from streamgpu.expr.api import Expr, col, count
from streamgpu.expr.resolve import columns_of
from streamgpu.operators.buffering.columns import OperatorInput
from streamgpu.operators.changes.default_row import DefaultRow
from streamgpu.operators.sequence.first_seen import FirstSeen
from streamgpu.operators.windows import END, START
from streamgpu.sql.operators import all_of
from streamgpu.sql.relation import ColumnNames, Relation
from streamgpu.sql.rewriting import column_of, columns_read, identity_of
from streamgpu.sql.scope import Field
from streamgpu.sql.windows import PendingWindow


def group(relation: Relation, keys: Sequence[Field], aggregates: Mapping[str, Expr], names: ColumnNames) -> Relation:
    """Group by the keys and the relation's links. The result's fields are the keys, and then the aggregates."""
    given = [*keys, *(Field("key", link.inner) for link in relation.links)]
    exprs = [each.expr for each in given]
    outputs = {names.fresh(name): expr for name, expr in aggregates.items()}
    pending = relation.pending if isinstance(relation.pending, PendingWindow) else None
    places: dict[str, Expr] = {}
    others = [each for each in exprs if not pending or column_of(each) not in pending.names]
    if pending and pending.suits(exprs, relation) and not columns_read(*others, *outputs.values()) & {*pending.names}:
        bounds = pending.bounds(col(START), col(END))
        places |= {identity_of(col(name)): bound for name, bound in zip(pending.names, bounds, strict=True)}
    else:
        relation, pending = relation.settled(), None
    relation, columns = relation.with_clock([*others, *outputs.values()]), []
    for key in given:
        if identity_of(key.expr) not in places:
            columns.append(key.expr.alias(name := names.fresh(key.name)))
            places[identity_of(key.expr)] = col(name)
    fields = [*keys, *(Field(name, col(own)) for name, own in zip(aggregates, outputs, strict=True))]
    counted = outputs or {names.fresh("rows"): count()}
    result = replace(relation, fields=keys, order=()).without_time()
    windowing = None if pending else relation.window_of(exprs)
    if pending:
        stream = _in_windows(relation.stream, pending, columns, counted, names)
        result = replace(result, windows=pending.windowing(*map(col, pending.names), is_timed=True))
    elif windowing:
        stream = relation.in_window(windowing).stream.key_by(*columns).window(windowing.grouping).aggregate(**counted)
        result = replace(result, windows=[replace(windowing, is_timed=True)])
    elif outputs or relation.is_updating or not columns:
        stream = relation.stream.key_by(*columns).aggregate(**counted)
    else:
        stream = relation.stream.select(*columns)
        stream = first_seen(stream, list(map(col, stream.schema.names)))
        result = replace(
            result, fields=[replace(relation.field(f.name, f.expr), table=f.table, hidden=f.hidden) for f in keys]
        )
    time = col(pending.names[2]) if pending else windowing.time if windowing else None
    if pending and pending.window._kind == "session":  # The result's time is up to a millisecond past `window_end`.
        result = result.with_window_time(time, is_time=False, lag_us=2 * MILLISECOND_US)
    else:
        result = result.with_window_time(time, is_time=True)
    result = result.rewritten(stream, lambda expr: places.get(identity_of(expr)))
    return replace(result, fields=[*result.fields, *fields[len(keys) :]])


def distinct(relation: Relation, names: ColumnNames) -> Relation:
    """Each item of the relation's order must be one of its fields."""
    result = group(relation, relation.fields, {}, names)
    places = {identity_of(old.expr): new.expr for old, new in zip(relation.fields, result.fields, strict=True)}
    return replace(result, order=[replace(each, expr=places[identity_of(each.expr)]) for each in relation.order])


def first_seen(stream: Stream, keys: Sequence[Expr]) -> Stream:
    typed = {each.identity: each for each in map(stream._bolt("first_seen").scope.expression, keys)}
    return stream.apply(FirstSeen(OperatorInput(columns_of(stream.schema), list(typed.values()), timed=False)))


def _in_windows(
    stream: Stream, pending: PendingWindow, keys: Sequence[Expr], outputs: Mapping[str, Expr], names: ColumnNames
) -> Stream:
    windows = stream.key_by(*keys).window(pending.window, time="processing" if pending.is_processing else "event")
    if not pending.filters:
        return windows.aggregate(**outputs)
    kept = names.fresh("rows that pass")
    passing = count().filter(all_of(each.expr for each in pending.filters))
    return windows.aggregate(**outputs, **{kept: passing}).filter(col(kept) > 0)


def with_default_row(result: Relation, counts: Collection[str]) -> Relation:
    """Give an aggregate with no keys its row for no input, in which these fields are 0 and the others null."""
    zeros = {column_of(each.expr) for each in result.fields if each.name in counts}
    row = [pa.array([0], each.type) if each.name in zeros else pa.nulls(1, each.type) for each in result.schema]
    spec = DefaultRow(pa.record_batch(row, schema=result.schema), result.stream._port.time.bounded)
    return replace(result, stream=result.stream.apply(spec))
