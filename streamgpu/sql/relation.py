"""A table as a query sees it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Protocol

import pyarrow as pa

from streamgpu.columns.batch import OP
from streamgpu.core.location import mistake
from streamgpu.core.spout import Spout
from streamgpu.core.time import MILLISECOND_US
from streamgpu.dsl.stream import Stream
from streamgpu.expr.api import Expr, col, lit
from streamgpu.expr.resolve import Typed, columns_of, resolve
from streamgpu.operators.buffering.columns import OperatorInput
from streamgpu.operators.sequence.sort import Sort
from streamgpu.operators.time_columns import ClockColumn, Retime
from streamgpu.operators.windows import END, START, Window
from streamgpu.sql.conditions import Conjunct
from streamgpu.sql.operators import all_of
from streamgpu.sql.rewriting import column_of, columns_read, identity_of
from streamgpu.sql.scope import PROCTIME, Bindings, Field, Scope


class ColumnNames:
    """Gives out names for a stream's columns that are unlike any other so far, so that streams can be joined."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = {OP, START, END, PROCTIME, *taken}

    def avoid(self, names: Iterable[str]) -> None:
        self._taken.update(names)

    def fresh(self, wanted: str) -> str:
        numbered = (f"{wanted} {number}" for number in itertools.count(2))
        name = next(each for each in itertools.chain([wanted], numbered) if each not in self._taken)
        self._taken.add(name)
        return name


@dataclass(frozen=True, eq=False)
class Windowing:
    """Says that two columns are the bounds of each row's window, so that a step by them can end with the window."""

    window: Window
    start: Expr
    end: Expr
    time: Expr | None
    """The window's last millisecond, if a column has it."""
    grouping: Window
    """Tumbling windows, each of which has the rows of just one of those windows."""
    is_timed: bool = True
    """Whether that is so by the rows' present event time. If not, they must first be given `time`."""


@dataclass(frozen=True, eq=False)
class SortBy:
    """One item of an ORDER BY."""

    expr: Expr
    descending: bool
    nulls_first: bool
    is_time: bool = False
    """Whether it is the event time, which the fields may no longer say."""

    def with_nulls_last(self) -> list[tuple[Expr, bool]]:
        """Return the same order as keys that are each descending or not, for a step that always puts nulls last."""
        return [*[(self.expr.is_null(), True)] * (self.nulls_first and not self.is_time), (self.expr, self.descending)]


@dataclass(frozen=True, eq=False)
class Correlation:
    """Ties the rows of a correlated subquery to the outer rows for which they hold."""

    outer: Expr
    inner: Expr
    nulls_match: bool = False


@dataclass(frozen=True, eq=False)
class Extreme:
    """Says that a stream is just the MAX or MIN of each group. Each pair is of the result's column and the source's."""

    result: Stream
    source: Relation
    keys: Sequence[tuple[Expr, Expr]]
    value: tuple[Expr, Expr]
    is_max: bool


class PendingColumns(Protocol):
    """Columns that have no step yet, since what is done with them decides the step: a window's bounds, or a rank."""

    @property
    def columns(self) -> Mapping[str, pa.DataType]: ...

    def restrict(self, relation: Relation, conjuncts: Sequence[Conjunct]) -> Relation: ...

    def resolve(self, relation: Relation) -> Relation:
        """Add the steps that give the relation, which no longer has this pending, those columns."""


@dataclass(frozen=True)
class LookupSource:
    """A table that a join reads by itself. The fields are expressions over the spout's columns."""

    spout: Spout
    fields: Sequence[Field]


@dataclass(frozen=True)
class Relation:
    """A stream, and the fields that SQL sees of it.

    A field is an expression over the stream's columns, so a projection adds no step until its result is needed.
    """

    stream: Stream
    fields: Sequence[Field]
    windows: Sequence[Windowing] = ()
    pending: PendingColumns | None = None
    order: Sequence[SortBy] = ()
    links: Sequence[Correlation] = ()
    """Each step of a correlated subquery takes these as further keys."""
    extreme: Extreme | None = None

    @staticmethod
    def of(stream: Stream) -> Relation:
        port = stream._port
        names = port.row_schema.names
        return Relation(stream, [Field(name, col(name), is_time=(name,) in port.time.columns) for name in names])

    @property
    def schema(self) -> pa.Schema:
        """The columns that the fields read."""
        return pa.schema([*self.stream._port.row_schema, *(self.pending.columns.items() if self.pending else ())])

    @property
    def is_updating(self) -> bool:
        return self.stream._port.is_updating

    def scope(self, bindings: Bindings) -> Scope:
        return Scope(self.fields, self.schema, bindings)

    def typed(self, expr: Expr) -> Typed:
        return resolve(expr, self.schema)

    def expressions(self) -> list[Expr]:
        """Return all that later steps can still read."""
        shown = [each.expr for each in self.fields]
        return [*shown, *(each.expr for each in self.order), *(link.inner for link in self.links)]

    def field(self, name: str, expr: Expr) -> Field:
        """Make a field, which is a time if the expression is that of one of the present fields."""
        wanted = identity_of(expr)
        times = (each for each in self.fields if each.is_time or each.time_lag_us is not None)
        same = next((each for each in times if identity_of(each.expr) == wanted), Field(name, expr))
        return Field(name, expr, is_time=same.is_time, time_lag_us=same.time_lag_us)

    def is_time(self, expr: Expr) -> bool:
        return self.field("", expr).is_time

    def window_of(self, exprs: Iterable[Expr]) -> Windowing | None:
        """Return the window whose bounds are both among these, if it is one that closes."""
        given = set(map(identity_of, exprs))
        found = (each for each in self.windows if {identity_of(each.start), identity_of(each.end)} <= given)
        return next(found, None) if self.stream._port.has_time and not self.is_updating else None

    def aliased(self, table: str | None) -> Relation:
        """Return it as a table in FROM, whose rows have no order."""
        return replace(self, fields=[replace(each, table=table) for each in self.fields if not each.hidden], order=())

    def restrict(self, conjuncts: Sequence[Conjunct]) -> Relation:
        if not conjuncts:
            return self
        if self.pending:
            return self.pending.restrict(self, conjuncts)
        return self.filter(all_of(each.expr for each in conjuncts))

    def filter(self, predicate: Expr) -> Relation:
        """Filter the stream, beneath whatever is pending."""
        return replace(self, stream=self.with_clock([predicate]).stream.filter(predicate))

    def settled(self) -> Relation:
        return self.pending.resolve(replace(self, pending=None)) if self.pending else self

    def with_clock(self, exprs: Iterable[Expr]) -> Relation:
        """Give the stream a column of processing time, if one of these reads that."""
        if PROCTIME not in columns_read(*exprs) or PROCTIME in self.stream.schema.names:
            return self
        if self.is_updating:
            raise mistake(
                "PROCTIME() cannot be read in a table whose rows change, since a retraction would get another time "
                "than its row. Leave that column out."
            )
        return replace(self, stream=self.stream.apply(ClockColumn(PROCTIME)))

    def without_time(self) -> Relation:
        """Return it as it is after a step that gives rows another event time, or none."""
        fields = [replace(each, is_time=False, time_lag_us=None) for each in self.fields]
        return replace(self, fields=fields, windows=(), order=[replace(each, is_time=False) for each in self.order])

    def with_window_time(self, time: Expr | None, *, is_time: bool, lag_us: int = MILLISECOND_US - 1) -> Relation:
        """Mark the fields that are a window's last millisecond. The window's result has its last microsecond."""
        wanted = None if time is None else identity_of(time)
        marked = (replace(each, is_time=is_time, time_lag_us=lag_us) for each in self.fields)
        fields = [new if identity_of(old.expr) == wanted else old for old, new in zip(self.fields, marked, strict=True)]
        return replace(self, fields=fields)

    def timed_by(self, expr: Expr, *, exactly: bool = False) -> Relation | None:
        """Return it with this field as its event time, or None if that cannot be.

        A window's last millisecond counts as its result's time, unless that is needed `exactly`.
        """
        field = self.field("", expr)
        if field.is_time and not (exactly and field.time_lag_us):
            return self
        if field.time_lag_us is None or self.is_updating:
            return None
        relation, wanted = self.retimed(expr, field.time_lag_us), identity_of(expr)
        return replace(relation, fields=[replace(f, is_time=identity_of(f.expr) == wanted) for f in relation.fields])

    def in_window(self, windowing: Windowing) -> Relation:
        """Return it with event times by which `windowing.grouping` holds."""
        if windowing.is_timed:
            return self
        relation = self.retimed(last_millisecond(windowing.end), 0)
        return replace(relation, windows=[replace(windowing, is_timed=True)])

    def retimed(self, time: Expr, delay_us: int) -> Relation:
        spec = Retime(columns_of(self.stream.schema), self.typed(time.dt.epoch("us")), delay_us)
        return replace(self.without_time(), stream=self.stream.apply(spec))

    def rewritten(self, stream: Stream, new: Callable[[Expr], Expr | None]) -> Relation:
        """Move to a stream that has the same rows. `new` gives each expression's place there, if it has one."""

        def needed(expr: Expr) -> Expr:
            found = new(expr)
            assert found is not None, f"{expr} was left behind"
            return found

        windows = [
            replace(each, start=start, end=end, time=None if each.time is None else new(each.time))
            for each in self.windows
            if (start := new(each.start)) is not None and (end := new(each.end)) is not None
        ]
        return Relation(
            stream,
            [replace(each, expr=needed(each.expr)) for each in self.fields],
            windows,
            order=[replace(each, expr=needed(each.expr)) for each in self.order],
            links=[replace(each, inner=needed(each.inner)) for each in self.links],
        )

    def materialized(self, columns: Mapping[str, Expr]) -> Relation:
        """Return it over a stream of just these columns, which must include all its `expressions` but PROCTIME."""
        relation = self.settled().with_clock(columns.values())
        names = {identity_of(col(PROCTIME)): col(PROCTIME)}
        names |= {identity_of(expr): col(name) for name, expr in reversed(list(columns.items()))}
        stream = relation.stream.select(*(expr.alias(name) for name, expr in columns.items()))
        return relation.rewritten(stream, lambda expr: names.get(identity_of(expr)))

    def renamed(self, names: ColumnNames) -> Relation:
        """Return it over a stream whose columns are its expressions, under names that no other stream has."""
        labels = {identity_of(each.expr): each.name for each in reversed(self.fields)}
        exprs = {identity_of(each): each for each in self.expressions()}
        return self.materialized({names.fresh(labels.get(key, "key")): expr for key, expr in exprs.items()})

    def output_names(self) -> list[str]:
        """A name that is repeated gets a number, as in Flink: id, id0, id1."""
        names: list[str] = []
        for field in self.fields:
            numbered = (f"{field.name}{number}" for number in itertools.count())
            names.append(next(each for each in itertools.chain([field.name], numbered) if each not in names))
        return names

    def to_stream(self) -> Stream:
        """Return the stream whose columns are the fields. The changes of an updating one are in no order."""
        relation = self.settled()
        relation = relation.with_clock(relation.expressions())
        stream, names = relation._sorted(), self.output_names()
        if [column_of(each.expr) for each in relation.fields] == names == stream._port.row_schema.names:
            return stream
        if OP in names and relation.is_updating:
            raise mistake(f'The result is an updating stream, whose changes are marked in "{OP}". Rename that column.')
        return stream.select(*(each.expr.alias(name) for name, each in zip(names, relation.fields, strict=True)))

    def _sorted(self) -> Stream:
        if not self.order or self.is_updating:
            return self.stream
        first, port = self.order[0], self.stream._port
        if column_of(first.expr) == PROCTIME and not first.descending and len(self.order) == 1:
            return self.stream
        timed = None
        if port.has_time and not (port.time.bounded or first.descending):
            timed = self if first.is_time else self.timed_by(first.expr)
        if timed is None and not port.time.bounded:
            raise mistake(
                "ORDER BY would wait for ever, since its input has no end. Order by the event time, ascending, or add "
                "a LIMIT, which keeps the best rows so far."
            )
        keys = [key for each in self.order[timed is not None :] for key in each.with_nulls_last()]
        source = OperatorInput(columns_of(self.stream.schema), [], timed is not None)
        spec = Sort(source, [self.typed(expr) for expr, _ in keys], [descending for _, descending in keys])
        return (timed or self).stream.apply(spec)


def last_millisecond(end: Expr) -> Expr:
    """Return Flink's `window_time`."""
    return end - lit(pa.scalar(timedelta(milliseconds=1), pa.duration("ms")))
