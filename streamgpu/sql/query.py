"""Translates a whole query: WITH, and then a SELECT, a set operation or VALUES."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from sqlglot import exp

from streamgpu.core.errors import suggest
from streamgpu.sql.block import OuterQuery, QueryContext, SelectBlock, Subquery
from streamgpu.sql.catalog import Catalog, named_steps
from streamgpu.sql.errors import error, location_of, only, place_of, pointing_at, unsupported
from streamgpu.sql.ranking import PendingRank
from streamgpu.sql.relation import Relation
from streamgpu.sql.scope import Bindings
from streamgpu.sql.select import ordered, select, with_limit
from streamgpu.sql.sets import set_operation
from streamgpu.sql.tables import with_column_names
from streamgpu.sql.values import values

__all__ = ["build", "named_steps"]


def build(query: exp.Expr, catalog: Catalog, bindings: Bindings, name: str | None = None) -> Relation:
    """Add a query's steps to the catalog's topology. They are named after `name`, that of its view or sink."""
    graph, where = catalog.topology._graph, location_of(query)
    first = len(graph.nodes)
    with named_steps(catalog.topology, name), pointing_at(query):
        _bind_parameters(query, bindings)
        try:
            relation = replace(_shared(QueryContext(catalog, bindings, _translate).relation(query)), extreme=None)
        except RecursionError:
            raise error(query, "This query is nested too deeply.") from None
    # A step that a better plan has replaced would be reported as left out. A view's may yet be read.
    needed = graph.upstream([relation.stream._port.node, *catalog.built_nodes()])
    graph.nodes[first:] = [node for node in graph.nodes[first:] if node in needed]
    for node in graph.nodes[first:]:
        node.where = node.where if node.where.file == where.file else where
    return relation


def _translate(node: exp.Expr, context: QueryContext, outer: OuterQuery | None) -> Subquery:
    if (views := node.args.get("with_")) is not None:
        context = _with_views(views, context, outer)
    if isinstance(node, exp.Select):
        return select(node, context, outer)
    has_modifiers = any(map(node.args.get, ("order", "limit", "offset")))
    if isinstance(node, exp.Subquery):
        only(node, "this", "with_", "order", "limit", "offset")
        if not has_modifiers:
            return _translate(node.this, context, outer)
    context = context.within(outer)
    if isinstance(node, exp.SetOperation):
        relation = set_operation(node, context)
    elif isinstance(node, exp.Values):
        relation = values(node, context)
    elif isinstance(node, exp.Subquery):
        relation = context.relation(node.this)
    else:
        raise unsupported(node, instead="A query starts with SELECT, WITH or VALUES.")
    relation, _ = with_limit(node, ordered(node, SelectBlock(context, relation), relation.fields), context)
    return Subquery(relation.renamed(context.names) if outer else relation)


def _with_views(clause: exp.With, context: QueryContext, outer: OuterQuery | None) -> QueryContext:
    """Each is built once, when it is first read, and sees only those before it."""

    def view(node: exp.CTE, around: QueryContext) -> Relation:
        relation = _shared(around.relation(node.this)).aliased(None)
        return replace(relation, fields=with_column_names(node, relation.fields))

    only(clause, "expressions")
    names = [node.alias for node in clause.expressions]
    for place, node in enumerate(clause.expressions):
        only(node, "this", "alias")
        if node.alias in names[:place]:
            raise error(node.args["alias"], f'WITH has two queries named "{node.alias}".')
        built = functools.cache(functools.partial(view, node, context.within(outer)))
        context = replace(context, views={**context.views, node.alias: built})
    return context


def _shared(relation: Relation) -> Relation:
    """Give a top-N its step now, or each reader would add its own."""
    is_limited = isinstance(relation.pending, PendingRank) and relation.pending.most is not None
    return relation.settled() if is_limited else relation


def _bind_parameters(query: exp.Expr, bindings: Bindings) -> None:
    """Tell each `?` and `:name` which value is its own."""
    nodes, given = sorted(query.find_all(exp.Placeholder), key=lambda node: place_of(node)[1]), bindings.parameters
    for place, node in enumerate(nodes):
        key = node.meta["parameter"] = node.this or place
        if isinstance(key, str) != isinstance(given, Mapping) and given:
            raise error(node, "Give a list of values for ?, or a dict for :name. A query cannot have both.")
        if key not in (given if isinstance(given, Mapping) else range(len(given))):
            near = suggest(key, given) if isinstance(key, str) else ""
            raise error(node, f"This parameter has no value. {near}".rstrip())
    if not isinstance(given, Mapping) and len(given) > len(nodes):
        raise error(query, f"The query has {len(nodes)} parameters, and was given {len(given)} values.")
