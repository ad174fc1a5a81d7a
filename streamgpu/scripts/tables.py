"""A table as CREATE TABLE declares it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

import pyarrow as pa
from sqlglot import exp

from streamgpu.columns.batch import HIDDEN, OP
from streamgpu.expr.api import Expr, col
from streamgpu.scripts.options import Options
from streamgpu.sql.errors import error, unsupported
from streamgpu.sql.expressions import constant, translate
from streamgpu.sql.scope import PROCTIME, Bindings, Field, Scope, pick
from streamgpu.sql.types import arrow_type, sql_name


@dataclass(frozen=True)
class TableColumn:
    """A column that is stored in a record, or comes from its metadata, or is computed."""

    node: exp.Expr
    type: pa.DataType | None
    """None if it is computed."""

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def metadata(self) -> str | None:
        return self.node.text("metadata") or None

    @property
    def is_physical(self) -> bool:
        return self.type is not None and self.metadata is None

    @property
    def is_written(self) -> bool:
        return self.type is not None and not self.node.args.get("virtual")


class TableDefinition:
    """A table's columns, key, watermark and options. With no physical column, those are inferred from the data."""

    def __init__(
        self, node: exp.Expr, bindings: Bindings, variables: Mapping[str, str], like: TableDefinition | None = None
    ) -> None:
        """`node` is a `CreateTable`. What it declares comes after, or in place of, what it takes from `like`."""
        self.node, self.name, self._bindings = node, node.name, bindings
        excluded = node.args.get("excluding") or ()

        def inherited(part: str) -> TableDefinition | None:
            return like if part not in excluded else None

        own = [_column(each, bindings.time_zone) for each in node.expressions]
        for place, column in enumerate(own):
            if column.name in (each.name for each in own[:place]):
                raise error(column.node.this, f'The table has two columns named "{column.name}".')
        taken = [
            each
            for each in (like.columns if like else ())
            if each.is_physical or inherited("METADATA" if each.metadata else "GENERATED")
        ]
        self.columns: list[TableColumn] = list({each.name: each for each in (*taken, *own)}.values())
        self.key: tuple[str, ...] = self._physical_names(node.args.get("key")) or (
            like.key if like and inherited("CONSTRAINTS") else ()
        )
        self.partitioned_by: tuple[str, ...] = self._physical_names(node.args.get("partitioned_by")) or (
            like.partitioned_by if like and inherited("PARTITIONS") else ()
        )
        self.watermark: exp.Expr | None = node.args.get("watermark") or (
            like.watermark if like and inherited("WATERMARKS") else None
        )
        earlier = like.options.given.values() if like and inherited("OPTIONS") else ()
        self.options: Options = Options(node.this, [*earlier, *node.args.get("options", ())], variables)
        if self.schema is not None:  # A mistake in a computed column or the watermark shows even if nothing reads it.
            self.declared_fields()

    def declared_fields(self) -> tuple[list[Field], pa.Schema]:
        """Return its columns as expressions over those that are not computed, and the schema of those."""
        stored = pa.schema((each.name, each.type) for each in self.columns if each.type is not None)
        return self.fields(stored, {name: col(name) for name in stored.names}), stored

    def _physical_names(self, names: Sequence[exp.Expr] | None) -> tuple[str, ...]:
        known = {each.name: each.name for each in self.columns if each.is_physical}
        return tuple(dict.fromkeys(pick(name, "column", known) if known else name.name for name in names or ()))

    @property
    def schema(self) -> pa.Schema | None:
        """The columns of a record, if they are declared."""
        physical = [(each.name, each.type) for each in self.columns if each.is_physical]
        return pa.schema(physical) if physical else None

    @property
    def required(self) -> list[str]:
        """The columns that cannot be null."""
        return [each.name for each in self.columns if each.name in self.key or each.node.args.get("not_null")]

    def fields(self, schema: pa.Schema, stored: Mapping[str, Expr]) -> list[Field]:
        """Return all its columns, given those that are not computed as expressions over `schema`."""
        fields = {name: Field(name, expr) for name, expr in stored.items()}
        for column in self.columns:
            if column.type is None:
                scope = Scope(list(fields.values()), schema, self._bindings)
                fields[column.name] = Field(column.name, translate(column.node.expression, scope))
        declared = [each.name for each in self.columns]
        ordered = [fields[name] for name in (*(each for each in fields if each not in declared), *declared)]
        if self.watermark is None:
            return ordered
        time = pick(self.watermark.this, "column", fields)
        type = Scope(ordered, schema, self._bindings).type_of(time.expr)
        if not pa.types.is_timestamp(type):
            hint = " For milliseconds, add `t AS TO_TIMESTAMP_LTZ(ms, 3)`." * pa.types.is_integer(type)
            raise error(self.watermark.this, f"A watermark needs a TIMESTAMP, and this is {sql_name(type)}.{hint}")
        if time.expr._node.options.get("name") == PROCTIME:
            raise error(self.watermark.this, "Processing time takes no watermark.")
        self.max_delay()
        return [Field(each.name, each.expr, is_time=each is time) for each in ordered]

    def max_delay(self) -> timedelta | None:
        if self.watermark is None:
            return None
        rule, delay = self.watermark.expression.unnest(), timedelta()
        if isinstance(rule, exp.Sub) and not rule.expression.find(exp.Column):
            rule, delay = rule.this.unnest(), constant(rule.expression, Scope([], pa.schema([]), self._bindings))
        is_time = isinstance(rule, exp.Column) and rule.name.casefold() == self.watermark.name.casefold()
        if not (is_time and isinstance(delay, timedelta) and delay >= timedelta()):
            instead = f"Write {self.watermark.name} - INTERVAL '5' SECOND, or the column alone."
            raise unsupported(self.watermark.expression, "This kind of watermark", instead)
        return delay


def _column(node: exp.Expr, zone: str) -> TableColumn:
    if node.name == OP or node.name.startswith(HIDDEN):
        raise error(node.this, f'"{node.name}" is a name that the engine keeps for itself.')
    return TableColumn(node, arrow_type(node.args["type"], zone) if node.args.get("type") else None)
