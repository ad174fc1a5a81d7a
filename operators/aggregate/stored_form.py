"""How an aggregation's tables look as Arrow rows. Every later release must be able to read them.

docs/checkpoint-format.md describes the columns. They are found by name, and an expression in a name by its digest. So
the names of outputs play no part, and aggregates of the same values share what they can.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.checkpoints.model import StoredBolt, StoredPart
from streamgpu.columns.batch import ARRIVAL, HIDDEN, SERIAL, TIME, Batch
from streamgpu.columns.column import ArrowColumn
from streamgpu.columns.convert import to_arrow
from streamgpu.core.time import AFTER_ALL_US
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.identity import identity, readable
from streamgpu.expr.resolve import Typed
from streamgpu.expr.terms import host_type
from streamgpu.operators.base import conformed
from streamgpu.state.layout import RecordLayout
from streamgpu.state.panes import Panes
from streamgpu.state.rows.waiting import WaitingRows
from streamgpu.state.store.tables import TableSpec, Times

PANE_LAST = "pane_last_us"
WAITING, LATE, CLOSED = "waiting", "late", "closed"
MARKS, MARKS_TYPE = HIDDEN + "marks", pa.large_string()
"""The column of `LATE` that lists the marks which a row sets in its group. It is null unless an upgrade found it."""
Due = Callable[[pa.RecordBatch, int], Times]

_SUMS = {"sum": ("sum_low", "had integers, and now has floats"), "sum_low": ("sum", "had floats, and now has integers")}
"""For each kind of sum: the other kind, and what it means to find that stored."""


class StoredForm:
    """The mapping between a table's partial form and the columns of a checkpoint's part."""

    def __init__(
        self, layout: RecordLayout, key_names: Sequence[str], labels: Mapping[str, str], filed_by: int | None = None
    ) -> None:
        """`key_names` are the keys' stable names, and `labels` the user's names for the measures.

        Only the first `filed_by` keys decide a row's key group.
        """
        self._layout = layout
        self._labels = labels
        keys = tuple(f"key({name})" + "'" * key_names[:at].count(name) for at, name in enumerate(key_names))
        self.keys = keys[:filed_by]
        self.outputs = [replace(output, type=host_type(output.type)) for output in layout.partial]
        names = {part.name: part.name.removeprefix(HIDDEN) for part in layout.parts} | {TIME: PANE_LAST}
        self._names = names | dict(zip(layout.keys.names, keys, strict=True))
        self.schema = pa.schema([(self._names[output.name], output.type) for output in self.outputs])

    def stored(self, partials: Batch, stream: DeviceStream) -> pa.RecordBatch:
        """Return a batch of the partial form as stored rows."""
        columns = (replace(partials.words((output.name,), stream), type=output.type) for output in self.outputs)
        arrays = [to_arrow(column, partials.rows, stream) for column in columns]
        return pa.RecordBatch.from_arrays(arrays, schema=self.schema)

    def identities(self) -> dict[str, str]:
        """Return, for each column of the partial form, the name by which it is known in any version of the job."""
        return {ours: column_identity(name) for ours, name in self._names.items()}

    def partials(self, batches: Iterable[pa.RecordBatch], most: int) -> Iterator[Batch]:
        """Yield stored rows in the partial form, at most `most` rows at a time."""
        names = [output.name for output in self.outputs]
        for batch in batches:
            for first in range(0, batch.num_rows, most):
                piece = batch.slice(first, most)
                yield Batch(piece.num_rows, dict(zip(names, map(ArrowColumn, piece.columns), strict=True)))

    def upgraded(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Return the rows of another version of the job, with this form's columns. A new one has counted nothing."""
        if rows.schema == self.schema:
            return rows
        known = {column_identity(name): rows[name] for name in rows.schema.names}
        columns = [
            known[name] if (name := column_identity(field.name)) in known else _nothing(field.type, rows.num_rows)
            for field in self.schema
        ]
        return pa.RecordBatch.from_arrays(columns, schema=self.schema)

    def flagged(self, groups: pa.RecordBatch, flags: Collection[str]) -> pa.RecordBatch:
        """For a table of flags: return a row with these set, for each of some stored groups."""
        raised = {self._names[self._layout.parts_of[name][0]]: pa.repeat(1, groups.num_rows) for name in flags}
        return self.upgraded(pa.record_batch({name: groups[name] for name in (*self.keys, PANE_LAST)} | raised))

    def difference_in(self, part: StoredPart) -> str | None:
        """Return why the stored rows do not fit this form, or None if they do."""
        return self._other_keys(part) or self._retyped_input(part)

    def _other_keys(self, stored: StoredPart) -> str | None:
        keys = stored.keys or ()
        was, now = list(map(column_identity, keys)), list(map(column_identity, self.keys))
        if was != now:
            # The hash takes the keys in order, so each row would be filed under another task than its new rows go to.
            order = sorted(was) == sorted(now)
            hint = ". Their order decides where state is kept, so reorder the output with select()" if order else ""
            return f"it was keyed by {_listed(keys)}, and is now keyed by {_listed(self.keys)}{hint}"
        for theirs, ours in zip(keys, self.keys, strict=True):
            if change := self._other_type(stored, theirs, ours):
                return f"its key {_subject(ours)} {change}"
        return None

    def _retyped_input(self, stored: StoredPart) -> str | None:
        """A new accumulator is no obstacle, unless it is an old aggregate's whose values are of another type now."""
        known = {column_identity(name): name for name in stored.schema.names}
        for measure, parts in self._layout.parts_of.items():
            ours = self._names[parts[0]]
            (function, _, _), reads = _split(ours), f'"{self._labels[measure]}" reads {_subject(ours)}, which'
            if theirs := known.get(column_identity(ours)):
                if change := self._other_type(stored, theirs, ours):
                    return f"{reads} {change}"
            elif function in _SUMS and column_identity(ours.replace(function, _SUMS[function][0], 1)) in known:
                return f"{reads} {_SUMS[function][1]}"
        return None

    def _other_type(self, stored: StoredPart, theirs: str, ours: str) -> str | None:
        was, now = stored.schema.field(theirs).type, self.schema.field(ours).type
        return None if was == now else f"was stored as {was}, and is now {now}".replace("large_", "")


def due_after(column: str, after_us: int) -> Due:
    """Return a `TableSpec.due` for rows that are due a fixed while after the time in a column."""
    return lambda rows, _: np.minimum(rows[column].to_numpy() + after_us, AFTER_ALL_US)


def due_again(first: Due, after_us: int) -> Due:
    """Return a `TableSpec.due` for rows that are due at one time, and once that has passed a while after it."""

    def due(rows: pa.RecordBatch, watermark_us: int) -> Times:
        times = first(rows, watermark_us)
        return np.minimum(times + after_us * (times <= watermark_us), AFTER_ALL_US)

    return due


def due_at_window_end(panes: Panes) -> Due:
    """Return a `TableSpec.due` for rows of panes, which are next needed when their first open window ends."""

    def due(rows: pa.RecordBatch, watermark_us: int) -> Times:
        lasts = rows[PANE_LAST].to_numpy()
        after = np.maximum(lasts, watermark_us) if panes.overlap else lasts
        ends: Times = ((after - panes.size_us) // panes.every_us + 1) * panes.every_us + panes.size_us
        return np.minimum(ends, AFTER_ALL_US)

    return due


def _split(column: str) -> tuple[str, str, str]:
    """Return what comes before, between and after the outer parentheses."""
    function, _, rest = column.partition("(")
    subject, _, primes = rest.rpartition(")")
    return function, subject, primes


def column_identity(column: str) -> str:
    function, subject, primes = _split(column)
    return f"{function}({identity(subject)}){primes}"


def _nothing(type: pa.DataType, rows: int) -> pa.Array:
    if pa.types.is_null(type):
        return pa.nulls(rows)
    zeros = pa.py_buffer(np.zeros(rows + 1, np.int64))
    return pa.Array.from_buffers(type, rows, [None, *[zeros] * (type.num_buffers - 1)])


def _subject(column: str) -> str:
    return readable(_split(column)[1])


def _listed(keys: Sequence[str]) -> str:
    return ", ".join(map(_subject, keys)) or "nothing"


class StoredRowsForm:
    """The stored form of the rows that wait in an aggregator, as one table."""

    def __init__(self, name: str, keys: Mapping[str, Typed], inputs: Mapping[str, Typed], more: pa.Schema) -> None:
        """`more` are the engine's own columns."""
        columns, self.name = {**keys, **inputs}, name
        self.schema = pa.schema([*((name, typed.type) for name, typed in columns.items()), *more])
        self.keys = tuple(f"key {at} {typed.identity}" for at, typed in enumerate(keys.values()))
        names = [*self.keys, *(f"{host_type(typed.type)} {typed.identity}" for typed in inputs.values())]
        self._inputs = list(inputs.values())
        names += [name.removeprefix(HIDDEN) for name in more.names]
        self._stored = pa.schema(zip(names, map(host_type, self.schema.types), strict=True))

    def table(self, due: str, after_us: int) -> TableSpec:
        """Describe the table, whose rows are due `after_us` the time in one of the engine's own columns."""
        return TableSpec(self._stored, self.keys, due_after(due.removeprefix(HIDDEN), after_us))

    def stored(self, batches: Iterable[Batch], stream: DeviceStream) -> Iterator[pa.RecordBatch]:
        return (batch.to_arrow(stream).rename_columns(self._stored.names).cast(self._stored) for batch in batches)

    def load(self, batches: Iterable[pa.RecordBatch], into: WaitingRows) -> None:
        for rows in batches:
            into.add(Batch.from_arrow(rows.rename_columns(self.schema.names)))

    def upgraded(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """A column that the rows lack, or have in another type, is null. Only the `.late` stream can still need it."""
        retyped = [
            each.name for each in self._stored if each.name in rows.schema.names and rows[each.name].type != each.type
        ]
        return conformed(rows.drop_columns(retyped) if retyped else rows, self._stored)

    def marked(self, rows: pa.RecordBatch, marks: Sequence[str]) -> pa.RecordBatch:
        """For the table of late rows: return stored rows, late or not, with these added to their marks."""
        columns, nothing = dict(zip(rows.schema.names, rows.columns, strict=True)), pa.nulls(rows.num_rows, MARKS_TYPE)
        time, arrival, serial, listed = (name.removeprefix(HIDDEN) for name in (TIME, ARRIVAL, SERIAL, MARKS))
        on_time = {arrival: rows[time], serial: pa.repeat(0, rows.num_rows)}
        added = pa.scalar("".join(marks), MARKS_TYPE), pa.scalar("", MARKS_TYPE)
        columns[listed] = pc.binary_join_element_wise(columns.get(listed, nothing), *added, null_handling="replace")
        return self.upgraded(pa.record_batch(on_time | columns))

    def difference_in(self, stored: StoredBolt) -> str | None:
        part = stored.parts.get(self.name)
        if part is None or not part.rows:
            return None
        if part.keys != self.keys:
            return "its keys have changed"
        for key in self.keys:
            if (was := part.schema.field(key).type) != (now := self._stored.field(key).type):
                return f"a key was stored as {was}, and is now {now}".replace("large_", "")
        gone = set(part.schema.names) - set(self._stored.names)
        for typed in self._inputs:
            for field in part.schema if f"{host_type(typed.type)} {typed.identity}" not in part.schema.names else ():
                if field.name in gone and field.name == f"{field.type} {typed.identity}":
                    text = f"{readable(typed.stable_name)} was stored as {field.type}, and is now {typed.type}"
                    return text.replace("large_", "")
        return None
