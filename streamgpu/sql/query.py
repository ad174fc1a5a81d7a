"""Translates a query."""

from dataclasses import replace

from sqlglot import exp

from streamgpu.dsl.stream import Stream, StreamOwner
from streamgpu.sql.catalog import Catalog
from streamgpu.sql.dialect import parse
from streamgpu.sql.errors import SqlText, only, pointing_at, unsupported
from streamgpu.sql.expressions import translate
from streamgpu.sql.relation import Relation
from streamgpu.sql.scope import Bindings, Field


def stream_of(topology: StreamOwner, query: str, name: str | None, bindings: Bindings) -> Stream:
    """What `Topology.sql` does."""
    text = SqlText(query)
    if len(statements := parse(text)) != 1:
        raise text.error(f"sql() takes one query, and this text has {len(statements)}.", 0)
    stream = build(statements[0], Catalog(topology), bindings, name).to_stream()
    return stream.named(name) if name else stream


def build(query: exp.Expr, catalog: Catalog, bindings: Bindings, name: str | None = None) -> Relation:
    """Add a query's steps to the catalog's topology. They are named after `name`, that of its view or sink."""
    if not isinstance(query, exp.Select) or not query.args.get("from_"):
        raise unsupported(query)
    only(query, "expressions", "from_", "where")
    table = query.args["from_"].this
    if not isinstance(table, exp.Table):
        raise unsupported(table)
    only(table, "this", "alias")
    relation = catalog.find(table.this).aliased(table.alias_or_name)
    scope = relation.scope(bindings)
    if where := query.args.get("where"):
        with pointing_at(where):
            relation = replace(relation, stream=relation.stream.filter(translate(where.this, scope)))
    fields: list[Field] = []
    for place, item in enumerate(query.expressions):
        if isinstance(item, exp.Star):
            only(item)
            fields += relation.fields
        else:
            is_named = isinstance(item, exp.Alias | exp.Column)
            fields.append(Field(item.alias_or_name if is_named else f"EXPR${place}", translate(item.unalias(), scope)))
    return replace(relation, fields=fields)
