"""The names that an expression can see."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import pyarrow as pa
from sqlglot import exp

from streamgpu.expr.api import Expr, col
from streamgpu.expr.resolve import resolve
from streamgpu.sql.errors import error, only, unknown

_Named = TypeVar("_Named")

PROCTIME = "PROCTIME()"
"""The column that stands for processing time. No stream has it: a window or a join that names it takes its meaning."""
PROCTIME_TYPE = pa.timestamp("ms", "UTC")


@dataclass(frozen=True, eq=False)
class Field:
    """A column as SQL names it, and the expression that computes it from a stream's columns."""

    name: str
    expr: Expr
    table: str | None = None
    """The name or alias that qualifies it."""
    is_time: bool = False
    """Whether it holds the stream's event time."""
    time_lag_us: int | None = None
    """Set if it can be made the event time: the most by which it is earlier than its row's present time."""
    hidden: bool = False
    """Whether only a qualified name finds it, as with the two columns that USING merges."""


@dataclass(frozen=True)
class Bindings:
    """What the caller gives a query, beside its tables."""

    parameters: Sequence[Any] | Mapping[str, Any] = ()
    """The values of `?`, or of `:name`."""
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Users' functions, by name."""
    time_zone: str = "UTC"
    """The zone of each TIMESTAMP_LTZ that an expression makes."""


@dataclass(frozen=True)
class Scope:
    """The columns that an expression may name, and then those of the queries around it."""

    fields: Sequence[Field]
    schema: pa.Schema
    """The columns that the fields' expressions read."""
    bindings: Bindings = Bindings()
    outer: Scope | None = None
    special: Callable[[exp.Expr, Scope], Expr | None] | None = None
    """Is asked first about every node. It translates what is not scalar: aggregates, subqueries, OVER and the like."""

    def type_of(self, expr: Expr) -> pa.DataType:
        return resolve(expr, self.whole_schema).type

    @cached_property
    def whole_schema(self) -> pa.Schema:
        """The columns that its expressions can read, with those of the queries around it."""
        columns = {each.name: each.type for scope in reversed(list(self._scopes())) for each in scope.schema}
        return pa.schema(columns | {PROCTIME: PROCTIME_TYPE})

    def column(self, node: exp.Column) -> Expr:
        """Translate a name, which may be qualified by a table and may go on to a ROW's fields."""
        found, rest = self.find(node)
        expr = found.expr
        for part in rest:
            expr = self.field_of(expr, part)
        return expr

    def field_of(self, row: Expr, name: exp.Expr) -> Expr:
        if not pa.types.is_struct(type := self.type_of(row)):
            raise error(name, f'"{name.name}" cannot be a field, since what comes before it is {type}, and not a ROW.')
        return row.struct.field(pick(name, "field", {each: each for each in type.names}))

    def find(self, node: exp.Column) -> tuple[Field, Sequence[exp.Expr]]:
        """Return the column that a name starts with, and the rest of the name.

        Flink minds letter case. So a name is sought as written in every scope, and only then in any case.
        """
        only(node, "this", "table", "db", "catalog")
        parts = node.parts
        if not all(isinstance(part, exp.Identifier) for part in parts):
            raise error(node, "* can only stand alone in SELECT, or in COUNT(*).")
        for fold in str, str.casefold:
            names = [fold(part.name) for part in parts]
            for scope in self._scopes():
                tables = [each for each in scope.fields if each.table and fold(each.table) == names[0]]
                qualified = [each for each in tables if [fold(each.name)] == names[1:2]]
                found = qualified or [each for each in scope.fields if not each.hidden and fold(each.name) == names[0]]
                if len(found) > 1:
                    choices = " or ".join(".".join(filter(None, (each.table, each.name))) for each in found)
                    raise error(node, f'"{found[0].name}" is ambiguous: it could be {choices}.')
                if found:
                    return found[0], parts[2 if qualified else 1 :]
        raise self._unknown(parts)

    def _unknown(self, parts: Sequence[exp.Expr]) -> Exception:
        fields, first = [each for scope in self._scopes() for each in scope.fields], parts[0].name
        if len(parts) == 1:
            return unknown(parts[0], "column", first, (each.name for each in fields))
        if own := [each.name for each in fields if (each.table or "").casefold() == first.casefold()]:
            return unknown(parts[1], "column", parts[1].name, own)
        return unknown(parts[0], "table", first, (each.table for each in fields if each.table))

    def _scopes(self) -> Iterator[Scope]:
        yield self
        yield from self.outer._scopes() if self.outer else ()


def fields_of(names: Iterable[str], table: str | None = None) -> list[Field]:
    return [Field(name, col(name), table) for name in names]


def lookup(name: str, known: Mapping[str, _Named]) -> _Named | None:
    """Find a name as it is written, or else the only one that differs from it in letter case."""
    alike = [each for each in known if each.casefold() == name.casefold()]
    return known[name] if name in known else known[alike[0]] if len(alike) == 1 else None


def pick(node: exp.Expr, kind: str, known: Mapping[str, _Named]) -> _Named:
    """`lookup` the name of a node, which is an error if there is no such `kind` of thing."""
    if (found := lookup(node.name, known)) is None:
        raise unknown(node, kind, node.name, known)
    return found
