"""The columns that a bolt buffers of one input: in the exchange, in its row stores and in a checkpoint.

All three name a column by the identity of its expression, so a column that is both a key and an output is held once.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamgpu.columns.batch import ARRIVAL, LATENESS, OFFSET, ORDER, ORIGIN, SERIAL, SOURCE, TIME, Batch
from streamgpu.columns.column import Column, WordColumn
from streamgpu.core.time import AFTER_ALL_US
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.resolve import Typed
from streamgpu.operators.late import FOR_LATE, late_schema
from streamgpu.operators.spec import InputSpec, Use
from streamgpu.state.rows.keys import by_position
from streamgpu.state.rows.waiting import WaitingRows
from streamgpu.state.store.tables import TableSpec, Times
from streamgpu.state.words import zeros

# No expression's identity is words with a space between.
_STORED = {TIME: "event time", SOURCE: "order source", OFFSET: "order offset"}
_STORED |= {ARRIVAL: "late arrival", SERIAL: "late serial", ORIGIN: "late origin"}
_FROM_STORED = {stored: name for name, stored in _STORED.items()}
KEY_LAST = "key last"
"""A column of rows that expire with their key: the time of that key's latest row."""

Due = Callable[[pa.RecordBatch, int], Times]
StandIns = Mapping[str, str | int]
"""For a column that stored rows may lack and that cannot be null: the column to copy, or a number."""
_STAND_INS: StandIns = {ARRIVAL: TIME, SERIAL: 0, SOURCE: 0, OFFSET: 0}


def listed(expressions: Iterable[Typed]) -> str:
    return ", ".join(map(str, expressions)) or "nothing"


def stable_names(expressions: Iterable[Typed]) -> list[str]:
    return [typed.stable_name for typed in expressions]


@dataclass(frozen=True)
class RowOrder:
    """How the order in which an operator takes its rows differs from event order, as SQL's ORDER BY may."""

    then_by: Sequence[tuple[Typed, bool]] = ()
    """What orders rows of equal time, ahead of their offsets, and whether each descends."""
    processing: bool = False
    """Whether a row's time is that of the wall clock as it reaches the operator."""

    @property
    def stable_names(self) -> list[str]:
        ties = (name for typed, descends in self.then_by for name in (typed.stable_name, *["DESC"] * descends))
        return [*["processing time"] * self.processing, *ties]


EVENT_ORDER = RowOrder()


@dataclass(frozen=True)
class OperatorInput:
    """One input of a buffering operator: its keys, and the columns that it can give the output."""

    columns: Mapping[str, Typed]
    """The columns that it can give the bolt's output, by their names there."""
    keys: Sequence[Typed]
    timed: bool
    """Whether its rows have event time, and it has a watermark. If not, all are taken to be at time 0."""
    row_order: RowOrder = EVENT_ORDER

    def buffered(self, use: Use, *, order: bool = False, also: Iterable[Typed] = ()) -> "BufferedColumns":
        outputs = {name: typed for name, typed in self.columns.items() if name in use.columns}
        return BufferedColumns(outputs, self.keys, also, timed=self.timed, order=order, row_order=self.row_order)


class BufferedColumns:
    """The columns that an operator buffers of one input, once those that nothing reads are pruned."""

    def __init__(
        self,
        outputs: Mapping[str, Typed],
        keys: Sequence[Typed],
        also: Iterable[Typed],
        *,
        timed: bool,
        order: bool,
        row_order: RowOrder = EVENT_ORDER,
    ) -> None:
        ties = [typed for typed, _ in row_order.then_by]
        columns = {typed.identity: typed for typed in (*keys, *also, *ties, *outputs.values())}
        self.ties, self.processing = [typed.identity for typed in ties], row_order.processing
        self.descending = {name for name in self.ties if row_order.then_by[self.ties.index(name)][1]}
        self.outputs = {name: typed.identity for name, typed in outputs.items()}
        self.keys = tuple(typed.identity for typed in keys)
        self.timed = timed
        self.input_spec = InputSpec(columns, self.keys, order)
        self.order = (TIME, *(ORDER if order else ()))
        self.schema = pa.schema(
            [*((name, typed.type) for name, typed in columns.items()), *((name, pa.int64()) for name in self.order)]
        )

    @property
    def passed(self) -> list[str]:
        """The hidden columns that go on with a row."""
        return list(self.order if self.timed else self.order[1:])

    def waiting_rows(self, schema: pa.Schema, stream: DeviceStream) -> WaitingRows:
        """Return a buffer that releases rows in this input's order."""
        return WaitingRows(schema, [TIME, *self.ties, *self.order[1:]], stream, self.descending)

    def late_schema(self, use: Use, input: int = 0) -> pa.Schema:
        """Return the columns of the input's `LateRowBuffer`."""
        return late_schema(self.schema, use.for_late[input] if use.for_late else pa.schema([]))

    def table(self, schema: pa.Schema, due: Due | None = None, *, expires: bool = False) -> TableSpec:
        """Describe a table of rows that have this input's keys. `schema` names the columns as batches do."""
        return TableSpec(stored_schema(schema), self.keys, due, expires)

    def waiting_tables(self, use: Use) -> dict[str, TableSpec]:
        """Describe the tables of an `InOrderOperator`'s rows that wait for the watermark."""
        waiting = self.table(self.schema, due_after(TIME) if self.timed else None)
        return {"waiting": waiting, "late": self.table(self.late_schema(use), due_after(ARRIVAL))}

    def key_schema(self, *more: str) -> pa.Schema:
        """Return the keys named by position, so that two inputs can share an index. `more` are int64 columns."""
        types = [*(self.schema.field(name).type for name in self.keys), *(pa.int64() for _ in more)]
        return by_position(types)

    def keys_of(self, batch: Batch, *more: str) -> Batch:
        return Batch(batch.rows, {str(place): batch.columns[name] for place, name in enumerate((*self.keys, *more))})

    def received(self, batch: Batch, stream: DeviceStream) -> Batch:
        """Return the kept rows, with the columns of `schema` and any `LATENESS`."""
        if self.timed:
            return batch.select([*self.schema.names, *(LATENESS.keys() & batch.columns.keys())]).compact(stream)
        batch = batch.select(name for name in self.schema.names if name != TIME).compact(stream)
        return batch.with_columns({TIME: zeros(batch.rows, stream).column})

    def renamed(self, batch: Batch) -> dict[str, Column]:
        """Return a batch's share of the output's columns."""
        return {name: batch.columns[buffered] for name, buffered in self.outputs.items()}


def with_words(schema: pa.Schema, names: Iterable[str]) -> pa.Schema:
    return pa.schema([*schema, *((name, pa.int64()) for name in names)])


def stored_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema([(_STORED.get(field.name, field.name), stored_type(field.type)) for field in schema])


def stored_times(rows: pa.RecordBatch, name: str) -> Times:
    return np.asarray(rows[_STORED.get(name, name)])


def due_after(name: str, delay_us: int = 0) -> Due:
    """Return a `TableSpec.due` for rows that are due once the watermark is more than `delay_us` past a column."""
    return lambda rows, _: np.minimum(stored_times(rows, name), AFTER_ALL_US - max(delay_us + 1, 0)) + (delay_us + 1)


def to_stored(batch: Batch, stored: pa.Schema, stream: DeviceStream) -> pa.RecordBatch:
    """Return a batch's rows as a table stores them."""
    columns = {}
    for field in stored:
        column = batch.columns[_FROM_STORED.get(field.name, field.name)]
        if isinstance(column, WordColumn):  # So that no dictionary is built, only to be decoded.
            column = WordColumn(field.type, column.values, column.valid, column.owners)
        columns[field.name] = column
    rows = Batch(batch.rows, columns, batch.keep).to_arrow(stream)
    return rows if rows.schema == stored else rows.cast(stored)


def from_stored(rows: pa.RecordBatch) -> Batch:
    return Batch.from_arrow(rows.rename_columns([_FROM_STORED.get(name, name) for name in rows.schema.names]))


def upgraded(rows: pa.RecordBatch, stored: pa.Schema, stand_ins: StandIns) -> pa.RecordBatch:
    """Give rows that another version of the job stored the columns of `stored`. Those that they lack are null."""
    if rows.schema == stored:
        return rows
    have, columns = list(rows.schema), []
    for field in stored:
        stand_in = {**_STAND_INS, **stand_ins}.get(_FROM_STORED.get(field.name, field.name))
        if field in have:
            columns.append(rows[field.name])
        elif isinstance(stand_in, str):
            columns.append(rows[_STORED.get(stand_in, stand_in)])
        else:
            columns.append(pa.nulls(len(rows), field.type) if stand_in is None else pa.repeat(stand_in, len(rows)))
    return pa.RecordBatch.from_arrays(columns, schema=stored)


def changed_type(before: pa.Schema, now: pa.Schema) -> tuple[str, pa.DataType, pa.DataType] | None:
    """Return the first stored column whose type has changed, with both types. Those kept for `.late` do not count."""
    for field in now:
        is_stored = field.name in before.names and not field.name.startswith(FOR_LATE)
        if is_stored and (type := before.field(field.name).type) != field.type:
            return field.name, type, field.type
    return None


def stored_type(type: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(type):
        return stored_type(type.value_type)
    return {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}.get(type, type)
