"""GROUP BY, aggregates and DISTINCT."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa
from sqlglot import exp

from streamgpu.dsl.stream import Stream
from streamgpu.expr.api import Expr, col, count
from streamgpu.expr.resolve import columns_of
from streamgpu.operators.buffering.columns import OperatorInput
from streamgpu.operators.changes.default_row import DefaultRow
from streamgpu.operators.sequence.first_seen import FirstSeen
from streamgpu.operators.windows import END, START
from streamgpu.sql.block import SelectBlock, own_nodes
from streamgpu.sql.calls import COUNTS, aggregate_call, aggregate_name, is_aggregate
from streamgpu.sql.errors import error, only, pointing_at, unsupported
from streamgpu.sql.expressions import translate
from streamgpu.sql.joins import join_links
from streamgpu.sql.operators import all_of
from streamgpu.sql.relation import ColumnNames, Extreme, Relation
from streamgpu.sql.rewriting import column_of, columns_read, identity_of
from streamgpu.sql.scope import Field, Scope
from streamgpu.sql.windows import GROUP_WINDOWS, PendingWindow, window_of, windowed

_WINDOW_PARTS = {"START": 0, "END": 1, "ROWTIME": 2}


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
    result = result.with_window_time(time, is_time=True).rewritten(stream, lambda expr: places.get(identity_of(expr)))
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


def aggregate_calls(nodes: Sequence[exp.Expr]) -> list[exp.Expr]:
    return [each for each in own_nodes(nodes, is_aggregate) if is_aggregate(each)]


def group_block(
    block: SelectBlock, select: exp.Select, readers: Sequence[exp.Expr], domain: Relation | None, *, sparse: bool
) -> None:
    """Aggregate a SELECT, for the expressions that come after its GROUP BY.

    With no GROUP BY there is always a row, or in a subquery one for each row of its `domain`, unless it is `sparse`.
    """
    key_nodes, names = _key_nodes(select, block.scope()), block.context.names
    window_call = _take_window_call(key_nodes)
    keys = [translate(each, block.scope()) for each in key_nodes]
    if window_call is not None:
        keys += _window_keys(block, window_call, keys)
    before, relation = replace(block, known=dict(block.known)).scope(), block.relation
    aliases = {id(item.this): item.alias for item in select.expressions if isinstance(item, exp.Alias)}
    only_where = [each.expr for each in relation.pending.filters] if isinstance(relation.pending, PendingWindow) else []
    calls = {id(node): (node, aggregate_call(node, before, only_where)) for node in aggregate_calls(readers)}
    labels, own_names = {}, ColumnNames()
    for node, expr in calls.values():
        if block.outer_fields and set() < columns_read(expr) <= columns_read(*(each.inner for each in relation.links)):
            raise unsupported(node, "An aggregate of only an outer query's columns")
        if identity_of(expr) not in labels:
            labels[identity_of(expr)] = (
                own_names.fresh(aliases.get(id(node)) or str(aggregate_name(node)).lower()),
                expr,
            )
    key_fields = [
        *_visible_keys(relation, keys),
        *(Field(f"key {at + 1}", key, hidden=True) for at, key in enumerate(keys)),
    ]
    with pointing_at(select.args.get("group") or next((node for node, _ in calls.values()), select)):
        # The columns of a subquery will be joined to others. Otherwise they can have the names that were asked for.
        result = group(relation, key_fields, dict(labels.values()), names if block.is_subquery else ColumnNames())
    names.avoid(result.schema.names)
    values = dict(zip(labels, result.fields[len(key_fields) :], strict=True))
    counts = {values[identity_of(expr)].name for node, expr in calls.values() if aggregate_name(node) in COUNTS}
    is_padded = not keys and (sparse or domain is not None)
    if not keys and not sparse:
        result = _with_empty_groups(result, domain, counts)
    for key, (_, expr) in calls.items():
        value = values[identity_of(expr)]
        block.known[key] = value.expr.fill_null(0) if is_padded and value.name in counts else value.expr
    places = {identity_of(old.expr): new.expr for old, new in zip(key_fields, result.fields, strict=False)}
    places |= {identity_of(old.inner): new.inner for old, new in zip(relation.links, result.links, strict=True)}
    if (
        len(labels) == 1
        and keys
        and not relation.links
        and (is_max := _is_extreme(*next(iter(calls.values())))) is not None
    ):
        (_, call), (value,) = next(iter(calls.values())), values.values()
        pairs = [(places[identity_of(key)], key) for key in keys]
        extreme = Extreme(result.stream, relation, pairs, (value.expr, Expr(call._node.args[0])), is_max)
        result = replace(result, extreme=extreme)
    if window_call is not None:
        _know_window_parts(block, readers, window_call, [places[identity_of(each)] for each in keys[-3:]], before)

    def grouped(node: exp.Expr) -> Expr | None:
        expr = translate(node, before)
        if not columns_read(expr):
            return expr
        if identity_of(expr) in places or not isinstance(node, exp.Column):
            return places.get(identity_of(expr))
        found, rest = before.find(node)
        if identity_of(found.expr) not in places:
            raise error(node, f'"{found.name}" must be in GROUP BY, or inside an aggregate.')
        expr = places[identity_of(found.expr)]
        for part in rest:
            expr = block.scope().field_of(expr, part)
        return expr

    block.relation, block.grouped = replace(result, fields=result.fields[: len(key_fields)]), grouped


def _is_extreme(node: exp.Expr, call: Expr) -> bool | None:
    """Return True for a plain MAX, False for a plain MIN, and otherwise None."""
    is_plain = isinstance(node, exp.Anonymous) and call._node.op in ("min", "max") and call._node.args[0].op != "filter"
    return call._node.op == "max" if is_plain else None


def _visible_keys(relation: Relation, keys: Sequence[Expr]) -> list[Field]:
    wanted = set(map(identity_of, keys))
    return [each for each in relation.fields if identity_of(each.expr) in wanted]


def _with_empty_groups(result: Relation, domain: Relation | None, counts: set[str]) -> Relation:
    if domain is not None:
        joined = join_links(
            domain,
            replace(
                result,
                links=[replace(link, outer=own.inner) for link, own in zip(result.links, domain.links, strict=True)],
            ),
            "left",
        )
        return replace(joined, fields=result.fields)
    zeros = {column_of(each.expr) for each in result.fields if each.name in counts}
    row = [pa.array([0], each.type) if each.name in zeros else pa.nulls(1, each.type) for each in result.schema]
    return replace(result, stream=result.stream.apply(DefaultRow(pa.record_batch(row, schema=result.schema))))


def _key_nodes(select: exp.Select, scope: Scope) -> list[exp.Expr]:
    """A number is the place of an item of SELECT. So is an alias, unless a column has that name."""
    if (clause := select.args.get("group")) is None:
        return []
    only(clause, "expressions")
    nodes, items = [], select.expressions
    aliases = {item.alias: item.this for item in reversed(items) if isinstance(item, exp.Alias)}
    columns = {each.name.casefold() for each in scope.fields}
    for node in (
        each for part in clause.expressions for each in (part.expressions if isinstance(part, exp.Tuple) else [part])
    ):
        if isinstance(node, exp.Rollup | exp.Cube | exp.GroupingSets):
            raise unsupported(node, instead="Join the results of several GROUP BYs with UNION ALL.")
        if isinstance(node, exp.Literal) and node.is_int:
            if not 1 <= int(node.this) <= len(items) or any(item.is_star for item in items):
                raise error(node, f"SELECT has no expression number {node.this} to group by.")
            node = items[int(node.this) - 1].unalias()
        elif isinstance(node, exp.Column) and not node.table and node.name.casefold() not in columns:
            node = aliases.get(node.name, node)
        nodes.append(node)
    return nodes


def _take_window_call(key_nodes: list[exp.Expr]) -> exp.Expr | None:
    calls = [each for each in key_nodes if isinstance(each, exp.Anonymous) and each.name.upper() in GROUP_WINDOWS]
    if len(calls) > 1:
        raise error(calls[1], "GROUP BY can have only one window.")
    key_nodes[:] = [each for each in key_nodes if not calls or each is not calls[0]]
    return calls[0] if calls else None


def _window_keys(block: SelectBlock, call: exp.Expr, keys: Sequence[Expr]) -> list[Expr]:
    """Turn `GROUP BY TUMBLE(...)` into the table function, and return its three columns."""
    if not call.expressions:
        raise error(call, f"{call.name.upper()} takes a time column, and then intervals.")
    (time, *intervals), names = call.expressions, block.context.names
    partition = [*keys, *(link.inner for link in block.relation.links)]
    block.relation = windowed(call, call.name.upper(), time, intervals, partition, block.relation, block.scope(), names)
    assert isinstance(block.relation.pending, PendingWindow)
    return list(map(col, block.relation.pending.names))


def _know_window_parts(
    block: SelectBlock, readers: Sequence[exp.Expr], call: exp.Expr, parts: Sequence[Expr], scope: Scope
) -> None:
    """Find TUMBLE_START and the like."""
    kind = call.name.upper()

    def described(node: exp.Expr) -> tuple[str, str] | None:
        if not node.expressions:
            return None
        time, *intervals = node.expressions
        return identity_of(translate(time, scope)), repr(window_of(node, kind, intervals, scope))

    for node in own_nodes(readers, is_aggregate):
        own, _, part = node.name.upper().partition("_") if isinstance(node, exp.Anonymous) else ("", "", "")
        if own in GROUP_WINDOWS and part in _WINDOW_PARTS:
            if own != kind or described(node) != described(call):
                raise error(node, f"{own}_{part} must have just the arguments of the {kind} in GROUP BY.")
            block.known[id(node)] = parts[_WINDOW_PARTS[part]]
