"""The stream that `Topology.sql` returns."""

from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.select import take_table
from streamgpu.core.time import Duration
from streamgpu.dsl.builder import free_name
from streamgpu.dsl.stream import Stream
from streamgpu.expr.api import col
from streamgpu.operators.buffering.columns import stored_type
from streamgpu.sql.catalog import Catalog, named_steps
from streamgpu.sql.dialect import parse
from streamgpu.sql.errors import SqlText, pointing_at
from streamgpu.sql.query import build
from streamgpu.sql.relation import ColumnNames, Relation
from streamgpu.sql.rewriting import identity_of
from streamgpu.sql.scope import Bindings, Field


class SortedTable(Stream):
    """An updating result of ORDER BY. Its changes have no order, and the rows that they leave are sorted."""

    def __init__(self, stream: Stream, relation: Relation) -> None:
        super().__init__(stream._topology, stream._port)
        self._relation = relation

    def head(self, n: int = 5, *, timeout: Duration | None = None, **options: Any) -> pa.Table:
        if self._port.time.bounded and timeout is None and type(n) is int and n >= 0:
            return self.collect(**options).slice(0, n)
        return super().head(n, timeout=timeout, **options)

    def collect(self, **options: Any) -> pa.Table:
        """The order may be by what is not selected, so this runs a projection of its own."""
        relation, shown = self._relation, self._port.row_schema.names
        names, nodes = ColumnNames(shown), list(self._graph.nodes)
        keys = [Field(names.fresh("order"), each.expr) for each in relation.order]
        try:
            rows = replace(relation, fields=[*relation.fields, *keys]).to_stream().collect(**options)
        finally:
            self._graph.nodes[:] = nodes
        columns, ways = list[pa.ChunkedArray](), list[bool]()
        for key, each in zip(keys, relation.order, strict=True):
            values, way = rows[key.name].cast(stored_type(rows[key.name].type)), each.descending
            nans = [pc.is_nan(values)] if pa.types.is_floating(values.type) else []  # NaN is the largest.
            columns += values.is_null(), *nans, values
            ways += each.nulls_first, *[way] * len(nans), way
        order = [(str(place), "descending" if way else "ascending") for place, way in enumerate(ways)]
        return take_table(rows.select(shown), pc.sort_indices(pa.table(columns, [name for name, _ in order]), order))


def stream_of(catalog: Catalog, query: str, name: str | None, bindings: Bindings) -> Stream:
    """Add a query to the catalog's topology. One that is refused adds nothing."""
    text, graph = SqlText(query), catalog.topology._graph
    if len(statements := parse(text)) != 1:
        raise text.error(f"sql() takes one query, and this text has {len(statements)}.", 0)
    before = list(graph.nodes)
    try:
        with named_steps(catalog.topology, name and free_name(graph, name)), pointing_at(statements[0]):
            relation = build(statements[0], catalog, bindings).settled()
            stream = relation.to_stream()
            if stream._port.node in before:  # It needs a step of its own, to bear a name.
                stream = stream.with_columns()
    except BaseException:
        graph.nodes[:] = before
        raise
    stream = stream if name is None else stream.named(name)
    is_sorted = bool(relation.order)
    if not is_sorted:
        catalog.remember(_as_table(relation, stream))
    return SortedTable(stream, relation) if is_sorted and relation.is_updating else stream


def _as_table(relation: Relation, stream: Stream) -> Relation:
    names = relation.output_names()
    places = {identity_of(each.expr): col(name) for name, each in zip(names, relation.fields, strict=True)}
    table = relation.rewritten(stream, lambda expr: places.get(identity_of(expr)))
    fields = [replace(each, name=name, expr=col(name)) for name, each in zip(names, table.fields, strict=True)]
    return replace(table, fields=fields)
