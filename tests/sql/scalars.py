"""Evaluates SQL's scalar expressions on a table, with no job."""

import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.devices.cpu import HOST
from streamgpu.expr.program import Program, Project
from streamgpu.expr.resolve import resolve
from streamgpu.sql.dialect import parse
from streamgpu.sql.errors import SqlText
from streamgpu.sql.expressions import translate
from streamgpu.sql.scope import Bindings, Scope, fields_of

ONE_ROW = pa.table({"one": [1]})


def typed(text, schema=ONE_ROW.schema, **bindings):
    [select] = parse(SqlText(f"SELECT {text}"))
    [node] = select.expressions
    return resolve(translate(node, Scope(fields_of(schema.names), schema, Bindings(**bindings))), schema)


def evaluate(texts, table=ONE_ROW, stream=HOST, **bindings):
    """Return a column for each expression, under its text."""
    program = Program([Project("test", {text: typed(text, table.schema, **bindings) for text in texts})])
    return program.run(Batch.from_arrow(table.combine_chunks().to_batches()[0]), stream).to_arrow(stream)
