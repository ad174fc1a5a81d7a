"""One SELECT, clause by clause."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
from sqlglot import exp

from streamgpu.expr.api import Expr
from streamgpu.sql.block import OuterQuery, QueryContext, SelectBlock, Subquery, find, own_nodes
from streamgpu.sql.calls import is_aggregate
from streamgpu.sql.conditions import Conjunct, conjuncts_of, parts_of
from streamgpu.sql.errors import error, only, pointing_at, unsupported
from streamgpu.sql.expressions import condition, constant, translate
from streamgpu.sql.group_by import aggregate_calls, group_by, has_no_keys
from streamgpu.sql.grouping import distinct
from streamgpu.sql.joins import across
from streamgpu.sql.over import add_over
from streamgpu.sql.ranking import is_ranking, limited, ranked, sort_by
from streamgpu.sql.relation import Correlation, Relation
from streamgpu.sql.rewriting import identity_of
from streamgpu.sql.scope import Field, Scope, lookup, pick
from streamgpu.sql.subqueries import add_subqueries, filter_by_subquery, has_subquery
from streamgpu.sql.tables import IN_WHERE, FromClause, from_clause, in_order_of

_CLAUSES = "with_", "expressions", "distinct", "from_", "joins", "where", "group", "having", "windows", "qualify"
_MOST_ROWS = 1 << 30


def select(node: exp.Select, context: QueryContext, outer: OuterQuery | None) -> Subquery:
    only(node, *_CLAUSES, "order", "limit", "offset")
    if not node.expressions:
        raise error(node, "SELECT has nothing to select.")
    _inline_windows(node)
    context = replace(context, changing=[node] if outer and outer.relation.is_updating else [])
    conditions = [*(each for part in _clause(node, "where") for each in parts_of(part)), *_from_on(node, outer)]
    tables = from_clause(node, context.within(outer), is_subquery=outer is not None)
    readers = [*node.expressions, *_clause(node, "having"), *_clause(node, "qualify"), *_order_nodes(node)]
    calls, windows = aggregate_calls(readers), [each for each in own_nodes(readers) if isinstance(each, exp.Window)]
    is_grouped = bool(calls or node.args.get("group") or node.args.get("having"))
    is_whole = is_grouped and has_no_keys(node)
    has_more_steps = bool(windows) or any(map(node.args.get, ("distinct", "limit", "offset")))
    is_sparse = bool(outer and outer.purpose == "value" and is_whole)
    is_sparse &= not (has_more_steps or node.args.get("having") or has_subquery(*readers))
    # A column outside the aggregates is the outer query's, which a group that is missing could not supply.
    is_sparse &= not any(isinstance(each, exp.Column) for each in own_nodes(readers, is_aggregate))
    block, residual, domain = _rows(
        node, conditions, tables, context, outer, is_whole and not is_sparse, is_grouped or has_more_steps
    )
    is_sparse &= bool(block.relation.links)
    _filter(block, [each for each in conditions if has_subquery(each)])
    visible = block.relation.fields
    if is_grouped:
        add_subqueries(block, calls)
        group_by(block, node, readers, domain, sparse=is_sparse)
        _filter(block, [each for part in _clause(node, "having") for each in parts_of(part)])
    add_subqueries(block, readers)
    _add_windows(block, windows)
    fields: list[Field] = []
    for item in node.expressions:
        fields += _starred(item, visible, block) if _is_star(item) else [_field(item, len(fields), block)]
    for test in _clause(node, "qualify"):
        if not windows:
            raise error(test, "QUALIFY needs a function with OVER, in itself or in SELECT.")
        _qualify(block, test, fields)
    relation = ordered(node, block, fields)
    if (clause := node.args.get("distinct")) is not None:
        only(clause)
        for at, each in zip(_order_nodes(node), relation.order, strict=True):
            if identity_of(each.expr) not in {identity_of(field.expr) for field in fields}:
                raise error(at, "With DISTINCT, ORDER BY can only have what is selected.")
        with pointing_at(clause):
            relation = distinct(relation, context.names)
    relation, most = with_limit(node, relation, context)
    if residual:  # It may bound the join by a time that is not selected.
        times = (each for each in block.relation.fields if each.is_time or each.time_lag_us is not None)
        relation = replace(relation, fields=[*relation.fields, *(replace(each, hidden=True) for each in times)])
    is_total = is_whole and not (is_sparse or has_more_steps or node.args.get("having"))
    return Subquery(relation, residual, is_whole or (most is not None and most <= 1), is_total, is_sparse)


def _rows(
    node: exp.Select,
    conditions: Sequence[exp.Expr],
    tables: FromClause,
    context: QueryContext,
    outer: OuterQuery | None,
    needs_domain: bool,
    has_steps: bool,
) -> tuple[SelectBlock, list[Conjunct], Relation | None]:
    """Plan FROM, with the conditions that have no subquery. Also return a `Subquery.residual`, and any domain.

    Most subqueries read the query around them only in equalities, which become keys. Any other is joined to its domain:
    the distinct values of the outer columns that it reads. It then reads those as it would any table's.
    """
    plain = [each for each in conditions if not has_subquery(each)]
    scope = context.scope(tables.fields, tables.schema, outer.scope if outer else None)
    clauses = [value for name in node.args if name not in ("with_", "from_", "joins") for value in _parts(node, name)]
    reading = {
        id(each): found
        for clause in (*clauses, *conditions)
        for each in clause.find_all(exp.Column)
        if (found := find(each, scope)) and found not in tables.fields
    }
    if outer is None or not reading:
        return SelectBlock(context, _planned(node, tables, conjuncts_of(plain, scope)), outer is not None), [], None
    if not needs_domain and reading.keys() <= {id(each) for part in plain for each in part.find_all(exp.Column)}:
        conjuncts, ours, theirs = conjuncts_of(plain, scope), {*tables.schema.names}, {*outer.relation.schema.names}
        correlated = [each for each in conjuncts if each.reads & theirs]
        equalities = [across(each, theirs, ours) for each in correlated]
        residual = [each for each, equality in zip(correlated, equalities, strict=True) if equality is None]
        if not residual or (outer.purpose == "filter" and not has_steps):
            relation = _planned(node, tables, [each for each in conjuncts if each not in correlated])
            links = [Correlation(*equality.keys) for equality in equalities if equality]
            return SelectBlock(context, replace(relation, links=links), True), residual, None
    read = list({id(each): each for each in reading.values()}.values())
    with pointing_at(node):
        domain = distinct(Relation(outer.relation.stream, read).without_time(), context.names)
    links = [Correlation(old.expr, new.expr, nulls_match=True) for old, new in zip(read, domain.fields, strict=True)]
    tables = tables.beside(domain, node)
    scope = context.scope(tables.fields, tables.schema, Scope(domain.fields, domain.schema))
    relation = replace(_planned(node, tables, conjuncts_of(plain, scope)), links=links)
    return SelectBlock(context, relation, True, read), [], replace(domain, links=links)


def _from_on(node: exp.Select, outer: OuterQuery | None) -> list[exp.Expr]:
    """Take over the conditions with a subquery from those inner joins for which ON means what WHERE does.

    In a subquery only the last join is sure to, since a later table could hide a name of the outer query.
    """
    taken: list[exp.Expr] = []
    for join in reversed((node.args.get("joins") or [])[-1 if outer else 0 :]):
        if join.side in ("RIGHT", "FULL"):
            break
        taken += (each for each in parts_of(join.args.get("on")) if has_subquery(each) and not join.side)
    for each in taken:
        each.meta[IN_WHERE] = True
    return taken


def _planned(node: exp.Select, tables: FromClause, filters: Sequence[Conjunct]) -> Relation:
    with pointing_at(node.args.get("where") or node):
        return tables.plan(filters)


def _filter(block: SelectBlock, conditions: Sequence[exp.Expr]) -> None:
    plain = [each for each in conditions if not has_subquery(each)]
    block.relation = block.relation.restrict(conjuncts_of(plain, block.scope()))
    for test in (each for each in conditions if has_subquery(each)):
        if not filter_by_subquery(block, test):
            add_subqueries(block, [test])
            block.relation = block.relation.restrict([Conjunct(condition(test, block.scope()))])


def _add_windows(block: SelectBlock, calls: Sequence[exp.Window]) -> None:
    """Add the functions with OVER. The last rank is left pending, for a filter in the query around this one."""
    context = block.context
    if others := [each for each in calls if not is_ranking(each)]:
        if block.relation.links:
            raise unsupported(others[0], "OVER in a correlated subquery")
        block.relation = block.relation.settled()
        if block.grouped is None:
            block.relation = in_order_of(others[0].args.get("order"), block.relation, context)
        with pointing_at(others[0]):
            block.relation, results = add_over(others, block.relation, block.scope())
        block.known |= dict(zip(map(id, others), results, strict=True))
        context.names.avoid(block.relation.schema.names)
    for call in filter(is_ranking, calls):
        relation = block.relation = block.relation.settled()
        relation, rank = ranked(call, relation, block.scope(), context.names)
        block.relation = replace(relation, fields=[*relation.fields, Field("", rank, hidden=True)])
        block.known[id(call)] = rank


def _qualify(block: SelectBlock, test: exp.Expr, fields: Sequence[Field]) -> None:
    """Filter by the functions with OVER. A name that no column has may be an alias of SELECT."""
    for each in own_nodes([test], lambda part: id(part) in block.known):
        if isinstance(each, exp.Column) and not each.table and (found := _output(each, fields, block)) is not None:
            is_column = any(column.name == each.name for column in block.relation.fields)
            block.known |= {} if is_column else {id(each): found}
    block.relation = block.relation.restrict(conjuncts_of([test], block.scope()))


def _inline_windows(node: exp.Select) -> None:
    """Copy each definition in WINDOW to the calls that name it."""
    named: dict[str, exp.Expr] = {}
    definitions = node.args.get("windows") or []
    readers = [*node.expressions, *_clause(node, "qualify"), *_order_nodes(node)]
    calls = (each for each in own_nodes(readers) if isinstance(each, exp.Window))
    for window in (*definitions, *calls):
        if (name := window.args.get("alias")) is not None:
            for part, value in pick(name, "window", named).copy().args.items():
                if part in ("partition_by", "order", "spec") and value:
                    if window.args.get(part):
                        raise error(name, f'The window "{name.name}" has a {part.replace("_", " ").upper()} already.')
                    window.set(part, value)
            window.set("alias", None)
        if any(window is each for each in definitions):
            named[window.name] = window


def _is_star(item: exp.Expr) -> bool:
    return isinstance(item.this if isinstance(item, exp.Column) else item, exp.Star)


def _starred(item: exp.Expr, visible: Sequence[Field], block: SelectBlock) -> list[Field]:
    """`visible` are the fields of FROM, which after GROUP BY must all be keys."""
    only(item.this if isinstance(item, exp.Column) else item)
    fields = [each for each in visible if not each.hidden]
    if isinstance(item, exp.Column):
        only(item, "this", "table")
        table = pick(item.args["table"], "table", {each.table: each.table for each in visible if each.table})
        fields = [each for each in visible if each.table == table]
    if not fields:
        raise error(item, "* needs a table in FROM.")
    if block.grouped is None:
        return [block.relation.field(each.name, each.expr) for each in fields]
    keys = {(each.table, each.name): each for each in block.relation.fields}
    if missing := [each.name for each in fields if (each.table, each.name) not in keys]:
        raise error(item, f'* includes "{missing[0]}", which must be in GROUP BY, or inside an aggregate.')
    return [block.relation.field(each.name, keys[each.table, each.name].expr) for each in fields]


def _field(item: exp.Expr, place: int, block: SelectBlock) -> Field:
    if isinstance(item, exp.Alias):
        only(item, "this", "alias")
    name = item.alias_or_name if isinstance(item, exp.Alias | exp.Column | exp.Dot) else f"EXPR${place}"
    return block.relation.field(name, translate(item.unalias(), block.scope()))


def ordered(node: exp.Expr, block: SelectBlock, fields: Sequence[Field]) -> Relation:
    """Return the block's relation with these fields and its ORDER BY, where their names come before the input's."""
    order = []
    if (clause := node.args.get("order")) is not None:
        only(clause, "expressions")
    for item in clause.expressions if clause else ():
        for each in own_nodes([item.this], lambda part: id(part) in block.known):
            if isinstance(each, exp.Column) and not each.table and (found := _output(each, fields, block)) is not None:
                block.known[id(each)] = found
        if isinstance(item.this, exp.Literal) and item.this.is_int:
            if not 1 <= int(item.this.this) <= len(fields):
                raise error(item.this, f"There is no column number {item.this.this} to order by.")
            expr = fields[int(item.this.this) - 1].expr
        else:
            expr = translate(item.this, block.scope())
        order.append(sort_by(item, expr, block.scope()))
    return replace(block.relation, fields=fields, order=order or block.relation.order)


def _output(name: exp.Column, fields: Sequence[Field], block: SelectBlock) -> Expr | None:
    found = lookup(name.name, {each.name: each for each in fields})
    if found and found.name != name.name and any(each.name == name.name for each in block.relation.fields):
        return None
    if found and len({identity_of(each.expr) for each in fields if each.name == found.name}) > 1:
        raise error(name, f'"{name.name}" is ambiguous: SELECT has several columns of that name.')
    return found.expr if found else None


def with_limit(node: exp.Expr, relation: Relation, context: QueryContext) -> tuple[Relation, int | None]:
    """Apply LIMIT or FETCH, and OFFSET. Also return the most rows that there can be."""
    limit, offset, scope = node.args.get("limit"), node.args.get("offset"), context.scope([], pa.schema([]))
    most, skipped = None, 0
    if isinstance(limit, exp.Fetch):
        only(limit, "direction", "count", "limit_options")
        if (options := limit.args.get("limit_options")) is not None:
            only(options, "rows")
        most = _row_count(limit.args["count"], scope) if limit.args.get("count") else 1
    elif limit is not None:
        only(limit, "expression")
        most = _row_count(limit.expression, scope)
    if offset is not None:
        only(offset, "expression")
        skipped = _row_count(offset.expression, scope)
    if most is None and not skipped:
        return relation, None
    return limited(limit or offset or node, relation, most, skipped, context.names), most


def _row_count(node: exp.Expr, scope: Scope) -> int:
    if type(rows := constant(node, scope)) is not int or not 0 <= rows <= _MOST_ROWS // 2:
        raise error(node, f"This must be a whole number of rows, from 0 to {_MOST_ROWS // 2:,}.")
    return rows


def _clause(node: exp.Select, name: str) -> list[exp.Expr]:
    return [clause.this] if (clause := node.args.get(name)) else []


def _order_nodes(node: exp.Select) -> list[exp.Expr]:
    return [each.this for each in clause.expressions] if (clause := node.args.get("order")) else []


def _parts(node: exp.Select, name: str) -> list[exp.Expr]:
    value = node.args[name]
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, exp.Expr)]
