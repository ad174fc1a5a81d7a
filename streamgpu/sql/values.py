"""VALUES, and the one row of a SELECT with no FROM."""

from collections.abc import Sequence

import pyarrow as pa
from sqlglot import exp

from streamgpu.core.digests import digest
from streamgpu.dsl.builder import add_node, automatic_name
from streamgpu.dsl.stream import Stream
from streamgpu.expr.api import Expr, col, when
from streamgpu.formats.table import ConstantSpout
from streamgpu.operators.python.collector import MAIN
from streamgpu.planner.graph import LATE, REJECTED, REJECTED_SCHEMA
from streamgpu.planner.logical import Read
from streamgpu.sql.block import QueryContext
from streamgpu.sql.errors import SqlError, error, only
from streamgpu.sql.expressions import coerce, common_type, constant, translate
from streamgpu.sql.relation import Relation
from streamgpu.sql.rewriting import identity_of
from streamgpu.sql.scope import Field, Scope
from streamgpu.sql.types import sql_name


def one_row(context: QueryContext) -> Relation:
    return Relation(_spout(context, {context.names.fresh("row"): pa.array([0])}, ""), [])


def values(node: exp.Values, context: QueryContext) -> Relation:
    """A column of plain constants is in the spout's table. Any other is computed from the number of each row."""
    only(node, "expressions", "alias", "joins")
    rows, scope = list(map(_cells, node.expressions)), context.scope([], pa.schema([]))
    for at, row in zip(node.expressions, rows, strict=True):
        if len(row) != len(rows[0]) or not row:
            raise error(at, f"This row has {len(row)} values, and the first has {len(rows[0])}.")
    number = context.names.fresh("row")
    table, fields, identities = {number: pa.array(range(len(rows)))}, [], []
    for place, cells in enumerate(zip(*rows, strict=True)):
        exprs, name = [translate(each, scope) for each in cells], f"EXPR${place}"
        type = shared_type(cells, [scope.type_of(each) for each in exprs])
        identities.append(list(map(identity_of, exprs)))
        if (array := _constants(cells, type, scope)) is not None:
            table[own := context.names.fresh(name)] = array
            fields.append(Field(name, col(own)))
        else:
            fields.append(Field(name, _chosen([coerce(each, type, scope) for each in exprs], col(number))))
    return Relation(_spout(context, table, digest(identities)), fields)


def shared_type(nodes: Sequence[exp.Expr], types: Sequence[pa.DataType]) -> pa.DataType:
    shared = types[0]
    for node, type in zip(nodes, types, strict=True):
        if (wider := common_type(shared, type)) is None:
            raise error(node, f"This gives {sql_name(type)} in a column of {sql_name(shared)}. CAST one of them.")
        shared = wider
    return shared


def _cells(row: exp.Expr) -> list[exp.Expr]:
    cells = row.expressions
    is_wrapped = len(cells) == 1 and isinstance(cells[0], exp.Anonymous) and cells[0].name.upper() == "ROW"
    return list(cells[0].expressions if is_wrapped else cells)


def _constants(cells: Sequence[exp.Expr], type: pa.DataType, scope: Scope) -> pa.Array | None:
    try:
        return pa.array([constant(each, scope) for each in cells], type)
    except (SqlError, pa.ArrowException):
        return None


def _chosen(exprs: Sequence[Expr], number: Expr) -> Expr:
    chosen = when(number == 0).then(exprs[0])
    for place, expr in enumerate(exprs[1:], 1):
        chosen = chosen.when(number == place).then(expr)
    return chosen if len(exprs) > 1 else exprs[0]


def _spout(context: QueryContext, columns: dict[str, pa.Array], identity: str) -> Stream:
    topology, spout = context.catalog.topology, ConstantSpout(pa.table(columns), identity)
    schemas = {MAIN: spout.schema, LATE: spout.schema, REJECTED: REJECTED_SCHEMA}
    name = automatic_name(topology._graph, "values")
    return Stream(topology, add_node(topology._graph, name, Read(spout, None), (), schemas, parallelism=1))
