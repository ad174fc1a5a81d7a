"""A SELECT's GROUP BY and its aggregates, and the names that are left after them."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
from sqlglot import exp

from streamgpu.columns.types import decoded
from streamgpu.expr.api import Expr, col, lit
from streamgpu.sql.block import SelectBlock, own_nodes
from streamgpu.sql.calls import COUNTS, aggregate_call, aggregate_name, is_aggregate
from streamgpu.sql.errors import error, only, pointing_at, unsupported
from streamgpu.sql.expressions import translate
from streamgpu.sql.grouping import group, with_default_row
from streamgpu.sql.joins import join_links
from streamgpu.sql.operands import choice, null
from streamgpu.sql.relation import ColumnNames, Extreme, Relation
from streamgpu.sql.rewriting import column_of, columns_read, identity_of
from streamgpu.sql.scope import Field, Scope
from streamgpu.sql.windows import GROUP_WINDOWS, PendingWindow, window_of, windowed

_WINDOW_PARTS = {"START": 0, "END": 1, "ROWTIME": 2}
_MOST_SETS = 64
_Sets = list[list[exp.Expr]]


@dataclass(frozen=True, eq=False)
class _AggregateColumn:
    """One column of aggregates, which may serve several calls."""

    name: str
    expr: Expr
    is_count: bool


def aggregate_calls(nodes: Sequence[exp.Expr]) -> list[exp.Expr]:
    return [each for each in own_nodes(nodes, is_aggregate) if is_aggregate(each)]


def has_no_keys(select: exp.Select) -> bool:
    return _sets_of(select.args.get("group")) == [[]]


def group_by(
    block: SelectBlock, select: exp.Select, readers: Sequence[exp.Expr], domain: Relation | None, *, sparse: bool
) -> None:
    """Aggregate a SELECT, for the expressions that come after its GROUP BY.

    With no keys there is always a row, or in a subquery one for each row of its `domain`, unless it is `sparse`.
    """
    if len(_sets_of(select.args.get("group"))) > 1:
        block.relation = _told_apart(block.relation, block.context.names)
    sets, window_call = _keys(block, select)
    keys = list({identity_of(key): key for keys in sets for key in keys}.values())
    source, before = block.relation, replace(block, known=dict(block.known)).scope()
    calls = aggregate_calls(readers)
    outputs = _outputs(block, select, calls, before)
    visible = [each for each in source.fields if identity_of(each.expr) in map(identity_of, keys)]
    fields = [*visible, *(Field(f"key {at + 1}", key, hidden=True) for at, key in enumerate(keys))]
    aggregates = {each.name: each.expr for each in outputs.values()}
    counts = {each.name for each in outputs.values() if each.is_count}
    # The columns of a subquery will be joined to others. Otherwise they can have the names that were asked for.
    names = block.context.names if block.is_subquery else ColumnNames()
    with pointing_at(select.args.get("group") or (calls[0] if calls else select)):
        if len(sets) > 1:
            result, set_number = _in_sets(source, fields, sets, aggregates, counts, names)
        else:
            result, set_number = group(source, fields, aggregates, names), lit(0)
        if sets == [[]] and not sparse:
            result = with_default_row(result, counts) if domain is None else _for_each_of(domain, result)
    block.context.names.avoid(result.schema.names)

    places = {identity_of(old.expr): new.expr for old, new in zip(fields, result.fields, strict=False)}
    places |= {identity_of(old.inner): new.inner for old, new in zip(source.links, result.links, strict=True)}
    values = {each.name: each.expr for each in result.fields[len(fields) :]}
    if sets == [[]] and (sparse or domain is not None):  # A left join gives nulls for a group of no rows.
        values |= {name: values[name].fill_null(0) for name in counts}
    block.known |= {id(call): values[outputs[id(call)].name] for call in calls}
    block.relation = replace(result, fields=result.fields[: len(fields)])
    block.grouped = lambda node: _among_keys(node, places, before, block)
    if len(sets) == 1 and keys and len(aggregates) == 1 and not source.links and calls:
        pairs, output = [(places[identity_of(key)], key) for key in keys], outputs[id(calls[0])]
        block.relation = _noting_extreme(block.relation, source, pairs, values[output.name], output.expr)
    if window_call is not None:
        _know_window_parts(block, readers, window_call, [places[identity_of(each)] for each in sets[0][-3:]], before)
    _know_groupings(block, readers, sets, set_number, before)


def _among_keys(node: exp.Expr, places: Mapping[str, Expr], before: Scope, block: SelectBlock) -> Expr | None:
    """Return what an expression is after GROUP BY, or None if it must be made of its parts."""
    if node.find(exp.Column) is None:
        return None
    expr = translate(node, before)
    if identity_of(expr) in places or not isinstance(node, exp.Column):
        return places.get(identity_of(expr))
    if not columns_read(expr):
        return expr
    found, rest = before.find(node)
    if identity_of(found.expr) not in places:
        raise error(node, f'"{found.name}" must be in GROUP BY, or inside an aggregate.')
    expr = places[identity_of(found.expr)]
    for part in rest:
        expr = block.scope().field_of(expr, part)
    return expr


# Aggregates


def _outputs(
    block: SelectBlock, select: exp.Select, calls: Sequence[exp.Expr], scope: Scope
) -> dict[int, _AggregateColumn]:
    """Return each call's column, by the `id` of its node."""
    pending, names = block.relation.pending, ColumnNames()
    only_where = [each.expr for each in pending.filters] if isinstance(pending, PendingWindow) else []
    of_outer = columns_read(*(link.inner for link in block.relation.links if block.outer_fields))
    aliases = {id(item.this): item.alias for item in select.expressions if isinstance(item, exp.Alias)}
    distinct: dict[str, _AggregateColumn] = {}
    outputs = {}
    for node in calls:
        expr, function = aggregate_call(node, scope, only_where), str(aggregate_name(node))
        if set() < columns_read(expr) <= of_outer:
            raise unsupported(node, "An aggregate of only an outer query's columns")
        if (key := identity_of(expr)) not in distinct:
            distinct[key] = _AggregateColumn(
                names.fresh(aliases.get(id(node), function.lower())), expr, function in COUNTS
            )
        outputs[id(node)] = distinct[key]
    return outputs


def _for_each_of(domain: Relation, groups: Relation) -> Relation:
    links = [replace(link, outer=own.inner) for link, own in zip(groups.links, domain.links, strict=True)]
    return replace(join_links(domain, replace(groups, links=links), "left"), fields=groups.fields)


def _noting_extreme(
    result: Relation, source: Relation, keys: Sequence[tuple[Expr, Expr]], value: Expr, call: Expr
) -> Relation:
    node = call._node
    if node.op not in ("min", "max") or node.args[0].op == "filter":
        return result
    return replace(result, extreme=Extreme(result.stream, source, keys, (value, Expr(node.args[0])), node.op == "max"))


# Keys


def _keys(block: SelectBlock, select: exp.Select) -> tuple[list[list[Expr]], exp.Expr | None]:
    """Return the keys of each grouping set, and any call such as TUMBLE(...), whose three columns then come last."""
    clause, scope = select.args.get("group"), block.scope()
    sets = _sets_of(clause)
    if clause and clause.args.get("all") is False:
        raise unsupported(clause, "GROUP BY DISTINCT")
    if len(sets) > 1 and block.relation.links:
        raise unsupported(select.args["group"], "ROLLUP, CUBE or GROUPING SETS in a correlated subquery")
    calls = {id(each): each for nodes in sets for each in nodes if _call_name(each) in GROUP_WINDOWS}
    keys = [
        [translate(_meant(each, select, scope), scope) for each in nodes if id(each) not in calls] for nodes in sets
    ]
    if not calls:
        return keys, None
    call, *more = calls.values()
    if more or len(sets) > 1:
        raise unsupported(call, "This window beside another, or among grouping sets,", "Use a table function.")
    if not call.expressions:
        raise error(call, f"{_call_name(call)} takes a time column, and then intervals.")
    (time, *intervals), partition = call.expressions, [*keys[0], *(link.inner for link in block.relation.links)]
    relation = windowed(call, _call_name(call), time, intervals, partition, block.relation, scope, block.context.names)
    assert isinstance(relation.pending, PendingWindow)
    block.relation = relation
    return [[*keys[0], *map(col, relation.pending.names)]], call


def _sets_of(node: exp.Expr | None) -> _Sets:
    """Expand a GROUP BY, or a part of it, to its grouping sets."""
    if node is None:
        return [[]]
    if isinstance(node, exp.Paren):
        return _sets_of(node.this)
    if not isinstance(node, exp.Group | exp.Tuple | exp.Rollup | exp.Cube | exp.GroupingSets):
        return [[node]]
    only(node, "expressions")
    parts = list(map(_sets_of, node.expressions))
    if isinstance(node, exp.GroupingSets):
        choices = [[each for part in parts for each in part]]
    elif isinstance(node, exp.Rollup):
        choices = [[each for length in range(len(parts), -1, -1) for each in _product(node, parts[:length])]]
    else:
        choices = [[*part, []] for part in parts] if isinstance(node, exp.Cube) else parts
    return _product(node, choices)


def _product(node: exp.Expr, choices: Sequence[_Sets]) -> _Sets:
    sets = [list(itertools.chain(*each)) for each in itertools.islice(itertools.product(*choices), _MOST_SETS + 1)]
    if len(sets) > _MOST_SETS:
        raise error(node, f"GROUP BY can have at most {_MOST_SETS} grouping sets, since each is a step of its own.")
    return sets


def _meant(key: exp.Expr, select: exp.Select, scope: Scope) -> exp.Expr:
    """A number is the place of an item of SELECT. A name is an item's alias, unless a column has that name."""
    items = select.expressions
    if isinstance(key, exp.Literal) and key.is_int:
        if not 1 <= int(key.this) <= len(items) or any(item.is_star for item in items):
            raise error(key, f"SELECT has no expression number {key.this} to group by.")
        item: exp.Expr = items[int(key.this) - 1]
        return item.unalias()
    if isinstance(key, exp.Column) and not key.table:
        aliases = {item.alias: item.this for item in reversed(items) if isinstance(item, exp.Alias)}
        for fold in str, str.casefold:
            if any(fold(each.name) == fold(key.name) for each in scope.fields):
                break
            if found := [node for alias, node in aliases.items() if fold(alias) == fold(key.name)]:
                return found[0] if len(found) == 1 else key
    return key


def _told_apart(relation: Relation, names: ColumnNames) -> Relation:
    """Give each field a column of its own. Keys are matched by expression, and a set may lack one of two alike."""
    columns = [None if each.hidden else column_of(each.expr) for each in relation.fields]
    copies = {
        at: names.fresh(each.name)
        for at, each in enumerate(relation.fields)
        if not each.hidden and columns[at] in (None, *columns[:at])
    }
    if not copies:
        return relation
    exprs = [relation.fields[at].expr.alias(name) for at, name in copies.items()]
    if relation.pending and columns_read(*exprs) & {*relation.pending.columns}:
        relation = relation.settled()
    fields = [replace(f, expr=col(copies[at])) if at in copies else f for at, f in enumerate(relation.fields)]
    return replace(relation, stream=relation.with_clock(exprs).stream.with_columns(*exprs), fields=fields)


def _in_sets(
    source: Relation,
    fields: Sequence[Field],
    sets: Sequence[Sequence[Expr]],
    aggregates: Mapping[str, Expr],
    counts: set[str],
    names: ColumnNames,
) -> tuple[Relation, Expr]:
    """Like `group`, as a union of an aggregate for each set. Also return the number of each row's set."""
    source = source if isinstance(source.pending, PendingWindow) else source.settled()
    keys = {identity_of(each.expr): each for each in reversed(fields)}
    columns = {key: names.fresh(each.name) for key, each in keys.items()}
    results, number, streams = {name: names.fresh(name) for name in aggregates}, names.fresh("grouping set"), []
    for place, exprs in enumerate(sets):
        own = {key: keys[key] for key in map(identity_of, exprs)}
        part = group(source, list(own.values()), aggregates, ColumnNames())
        part = part if own else with_default_row(part, counts)
        values = {key: null(decoded(source.typed(each.expr).type)) for key, each in keys.items()}
        values |= {key: each.expr for key, each in zip(own, part.fields, strict=False)}
        selected = [*values.values(), *(each.expr for each in part.fields[len(own) :]), lit(place)]
        streams.append(part.stream.select(*map(Expr.alias, selected, [*columns.values(), *results.values(), number])))
    shown = [Field(f.name, col(columns[identity_of(f.expr)]), f.table, hidden=f.hidden) for f in fields]
    shown += (Field(name, col(column)) for name, column in results.items())
    return Relation(streams[0].union(*streams[1:]), shown), col(number)


# Functions of the keys


def _know_groupings(
    block: SelectBlock, readers: Sequence[exp.Expr], sets: Sequence[Sequence[Expr]], number: Expr, scope: Scope
) -> None:
    """GROUPING has a bit for each of its arguments, which is 1 where the row's set lacks that key."""
    keys = [set(map(identity_of, each)) for each in sets]
    for node in own_nodes(readers, is_aggregate):
        if _call_name(node) in ("GROUPING", "GROUPING_ID"):
            asked = [identity_of(translate(each, scope)) for each in node.expressions]
            if not asked or len(asked) >= _MOST_SETS or not set(asked) <= set().union(*keys):
                raise error(node, f"{_call_name(node)} takes keys of GROUP BY.")
            masks = [sum((key not in each) << bit for bit, key in enumerate(reversed(asked))) for each in keys]
            tests = [number == place for place in range(len(sets))]
            block.known[id(node)] = choice(tests, [*(lit(mask) for mask in masks), null(pa.int64())])


def _know_window_parts(
    block: SelectBlock, readers: Sequence[exp.Expr], call: exp.Expr, parts: Sequence[Expr], scope: Scope
) -> None:
    """Find TUMBLE_START and the like."""
    kind = _call_name(call)

    def described(node: exp.Expr) -> tuple[str, str]:
        time, *intervals = node.expressions
        return identity_of(translate(time, scope)), repr(window_of(node, kind, intervals, scope))

    for node in own_nodes(readers, is_aggregate):
        own, _, part = _call_name(node).partition("_")
        if own in GROUP_WINDOWS and part in _WINDOW_PARTS:
            if own != kind or not node.expressions or described(node) != described(call):
                raise error(node, f"{own}_{part} must have just the arguments of the {kind} in GROUP BY.")
            block.known[id(node)] = parts[_WINDOW_PARTS[part]]


def _call_name(node: exp.Expr) -> str:
    return node.name.upper() if isinstance(node, exp.Anonymous) else ""
