"""A table as a query sees it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from streamgpu.dsl.stream import Stream
from streamgpu.expr.api import col
from streamgpu.sql.scope import Bindings, Field, Scope


@dataclass(frozen=True)
class Relation:
    """A stream, and the fields that SQL sees of it.

    A field is an expression over the stream's columns, so a projection adds no step until its result is needed.
    """

    stream: Stream
    fields: Sequence[Field]

    @staticmethod
    def of(stream: Stream) -> Relation:
        port = stream._port
        names = port.row_schema.names
        return Relation(stream, [Field(name, col(name), is_time=(name,) in port.time.columns) for name in names])

    @property
    def schema(self) -> pa.Schema:
        """The columns that the fields read."""
        return self.stream._port.row_schema

    def scope(self, bindings: Bindings) -> Scope:
        return Scope(self.fields, self.schema, bindings)

    def aliased(self, table: str | None) -> Relation:
        return replace(self, fields=[replace(each, table=table) for each in self.fields if not each.hidden])

    def to_stream(self) -> Stream:
        """Return the stream whose columns are the fields."""
        return self.stream.select(*(each.expr.alias(each.name) for each in self.fields))
