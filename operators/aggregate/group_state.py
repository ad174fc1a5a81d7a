"""The aggregation state of one task: a table of groups, and the tables of their members."""

import functools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamgpu.columns.batch import HIDDEN, TIME, WEIGHT, Batch
from streamgpu.columns.column import WORD_BYTES, ArrowColumn, Column, StructColumn, WordColumn, is_packed
from streamgpu.columns.convert import to_arrow, to_words
from streamgpu.columns.packing import unpack
from streamgpu.core.errors import DataError
from streamgpu.core.time import MILLISECOND_US, format_time
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import Kernel
from streamgpu.kernels.lang import INT_MAX, INT_MIN
from streamgpu.operators.aggregate.functions import MEMBER
from streamgpu.operators.aggregate.layout import GROUPS, ROW_TIME, UNKNOWN, GroupLayout, member_column, table_name
from streamgpu.operators.aggregate.members import FIRST_SERIAL, GroupMembers, MemberStore, give_serials
from streamgpu.operators.aggregate.sketches import any_of
from streamgpu.operators.aggregate.stored_form import MARKS
from streamgpu.operators.windows import START
from streamgpu.state.codegen import partial_kernel, result_kernel
from streamgpu.state.panes import Panes
from streamgpu.state.partition import leaving_rows
from streamgpu.state.table import AccumulatorTable, Insertion, TableRoom
from streamgpu.state.words import NO_ROW, Words, allocated, joined, picked, where

_PANE_TIME = HIDDEN + "pane time"

Flags = NDArray[np.bool_]


class GroupState:
    """One task's aggregates: a record for each pane and key, and with it the group's members and marks.

    Groups are named by their records, which hold until the state next changes.
    """

    def __init__(
        self,
        layout: GroupLayout,
        panes: Panes,
        stream: DeviceStream,
        *,
        rows: str | None = None,
    ) -> None:
        """`rows` is the measure that counts a group's rows, if the state has all of them and not just some changes.

        Then a group or member whose count is 0 is as good as absent, and is freed by `sweep`.
        """
        self._rows, self._emptied = rows if layout.weighted else None, 0
        self._layout, self.panes, self._stream = layout, panes, stream
        self.groups = AccumulatorTable(layout.layouts[GROUPS], panes, stream)
        self._unknown = AccumulatorTable(layout.layouts[UNKNOWN], panes, stream)
        self._members = {name: MemberStore(layout.layouts[name], stream) for name in layout.member_tables}
        self._tables = {GROUPS: self.groups, UNKNOWN: self._unknown} | {n: s.table for n, s in self._members.items()}
        self._may_overflow = any(output.overflow for output in self.groups.layout.results)
        self._has_packed = any(is_packed(output.type) for output in self.groups.layout.results)
        self._readers: dict[str, Kernel] = {}
        self._next_serial = FIRST_SERIAL
        self.added_bytes = 0
        """What the output's expressions add to each group's results."""

    @property
    def held_bytes(self) -> int:
        members = sum(store.held_bytes for store in self._members.values()) if self._members else 0
        return self.groups.held_bytes + self._unknown.held_bytes + members

    @property
    def used_bytes(self) -> int:
        return sum(table.used_bytes for table in self._tables.values())

    def record_count(self) -> int:
        """Return how many groups, members and marks it has."""
        return sum(table.count() for table in self._tables.values())

    def member_count(self) -> int:
        """Return how many members results are read from, less those that an index or a fixed bound makes cheap."""
        return sum(self._members[name].table.count() for name in self._layout.scanned_tables)

    def measure(self, name: str) -> Words:
        """Return the first word of a measure's accumulator in every group's record."""
        return self.groups.column(self.groups.layout.words[name])

    @property
    def piece_rows(self) -> int:
        """How many groups make a micro-batch, with their members, going by their mean size."""
        return self._rows_with(self._members)

    @property
    def result_rows(self) -> int:
        """Like `piece_rows`, for groups of which only the results are read."""
        return self._rows_with(self._layout.scanned_tables)

    def pieces(self, records: Words) -> Iterator[Words]:
        return records.pieces(self.piece_rows)

    # Taking rows.

    def add(self, batch: Batch, pane_times: Column | None = None) -> None:
        """Take the kept rows. `pane_times` pick the rows' panes, if their event times do not."""
        layout, stream = self._layout, self._stream
        if pane_times is not None:
            batch = batch.with_columns({_PANE_TIME: pane_times})
        if not (batch := batch.compact(stream) if layout.compacts else batch).rows:
            return
        batch = self.groups.with_packed_keys(batch)
        rows, serials = self._measured(batch, stream), None
        if self._members:
            serials = self._serials(self.groups.add_and_find(rows))
        else:
            self.groups.add(rows)
        columns = rows.columns
        if MARKS in columns:
            self._add_marks(rows.compact(stream))
        for name, sharers in layout.member_tables.items():
            assert serials is not None
            prepared = [function.prepare(batch, stream) for function in sharers.values()]
            member = any_of([to_words(each[MEMBER], stream) for each in prepared], batch.rows, stream)
            weights = {column: values for each in prepared for column, values in each.items()}
            weights |= {MEMBER: member, member_column(name): member, TIME: serials.column}
            weights |= {WEIGHT: columns[WEIGHT]} if WEIGHT in columns else {}
            self._members[name].add(Batch(batch.rows, weights, member.valid))

    def only_inserts(self, batch: Batch) -> bool:
        """Return whether `add` would only insert into `groups`, so that `insert` may stand for it."""
        return not (self._members or self._layout.compacts or MARKS in batch.columns)

    def insert(
        self, batch: Batch, room: TableRoom, stream: DeviceStream, pane_times: Column | None = None
    ) -> Insertion:
        """The part of `add` that can be recorded. See `AccumulatorTable.make_room`."""
        if pane_times is not None:
            batch = batch.with_columns({_PANE_TIME: pane_times})
        return self.groups.insert(self._measured(batch, stream), room, stream)

    def _measured(self, batch: Batch, stream: DeviceStream) -> Batch:
        """Return the rows with all that the table of groups reads."""
        time = batch.columns[TIME]
        columns = {ROW_TIME: time, **batch.columns, TIME: batch.columns.get(_PANE_TIME, time)}
        for function in self._layout.functions:
            columns.update(() if function.member_table else function.prepare(batch, stream))
        return Batch(batch.rows, columns, batch.keep)

    def merge(self, table: str, partials: Batch) -> None:
        """Take a table's partial form. Members may come before their groups do."""
        if table in self._members:
            self._members[table].merge(self._by_serial(partials))
        else:
            self._tables[table].merge(partials)

    def start(self, keys: Batch) -> Batch:
        """Make sure that there is a group for each row's keys and `TIME`, and return the rows."""
        nothing = self._stream.filled(2 * keys.rows * WORD_BYTES)
        self.groups.merge(
            keys.with_columns({part.name: WordColumn(part.type, nothing) for part in self.groups.layout.parts})
        )
        return keys

    def load(self, table: str, batches: Iterable[pa.RecordBatch], rows: int) -> None:
        most = max(self._stream.batch_bytes // (len(self._layout.forms[table].schema) * WORD_BYTES), 1)
        partials = self._layout.forms[table].partials(batches, most)
        sealed, self.groups.sealed = self.groups.sealed, INT_MIN
        if table in self._members:
            self._members[table].load(map(self._by_serial, partials), rows)
        else:
            self._tables[table].load(partials if table == GROUPS else map(self.start, partials), rows)
        self.groups.sealed = sealed
        self.groups.survey()

    # Reading.

    def partials(self, records: Words) -> Batch:
        """Return groups in the partial form, less their members. Its strings last until the state next changes."""
        return self._read(GROUPS, records)

    def contents(self, records: Words, times: Words | None = None, *, own: bool = False) -> Iterator[tuple[str, Batch]]:
        """Yield all that these groups hold, as pieces of each table's partial form.

        `times` has another time for each group. With `own`, the pieces have their own copies of their strings.
        """
        first = 0
        for piece in self.pieces(records):
            moved = None if times is None else times.slice(first, piece.count)
            for table, batch in self._contents(piece, moved, self._tables):
                yield table, self.groups.own_strings(batch, self._layout.forms[table].outputs) if own else batch
            first += piece.count

    def stored(self, table: str, records: Words) -> Iterator[pa.RecordBatch]:
        """Yield the rows that these groups have in one table, in its stored form."""
        form = self._layout.forms[table]
        if self._rows is not None and self._emptied:
            records = picked(records, self._counted(self.measure(self._rows), records), self._stream)
        for piece in () if self._tables[table].is_empty else self.pieces(records):
            for _, batch in self._contents(piece, None, [table]):
                yield form.stored(batch, self._stream)

    def scan(self, table: str) -> Iterable[pa.RecordBatch]:
        found = None if self._tables[table].is_empty else self.groups.everything()
        return self.stored(table, found.records) if found else ()

    def find(self, table: str, keys: Batch) -> Iterable[pa.RecordBatch] | None:
        """`keys` are distinct, and their columns are in the order of the layout's."""
        if self._tables[table].is_empty:
            return ()
        found = self.groups.records_of(
            Batch(keys.rows, dict(zip(self._layout.keys.names, keys.columns.values(), strict=True)))
        )
        return None if found is None else self.stored(table, found)

    def results(self, records: Words, size_us: int = 0) -> Batch:
        """Return a row for each group: its keys, each function's result, and the bounds of a window of this size."""
        stream, table, rows = self._stream, self.groups, records.count
        outputs = table.layout.results
        overflow = stream.write([INT_MAX]) if self._may_overflow else None
        durations_ms = self.panes.every_us // MILLISECOND_US, size_us // MILLISECOND_US
        batch = table.read(self._read_results, outputs, records.buffer, rows, *durations_ms, overflow)
        if overflow is not None and (first := stream.read(overflow)[0]) != INT_MAX:
            raise self._overflow_error(batch, *divmod(first, len(outputs)), size_us)
        batch = table.own_strings(batch, outputs)
        batch = unpacked(batch, stream) if self._has_packed else batch
        members = {
            name: GroupMembers(store, self._serials_of(records), stream) for name, store in self._members.items()
        }
        try:
            for function in self._layout.functions:
                kept = function.member_table
                given = None if kept is None else members[table_name(kept)]
                batch.columns[function.name] = function.finish(batch, given, stream)
        except DataError as error:
            raise DataError(f'bolt "{self._layout.bolt}": {error}') from None
        return batch

    def marks(self, records: Words) -> dict[str, Flags]:
        """Return the marks that any of these groups has, each with the groups that have it."""
        if self._unknown.is_empty:
            return {}
        stream, layout, found = self._stream, self._unknown.layout, self._unknown.find(self.partials(records))
        is_marked = stream.download_array(found.buffer)[: found.count] != NO_ROW
        words = {
            word: stream.download_array(picked(self._unknown.column(word), found, stream).buffer)[: found.count]
            * is_marked
            for word in range(layout.key_end, layout.width)
        }
        flags = {mark: words[word] >> bit & 1 == 1 for mark, (word, bit) in layout.flags.items()}
        return {mark: groups for mark, groups in flags.items() if groups.any()}

    # Removing and moving.

    def remove(self, records: Words, *, recurring: bool = False) -> None:
        """`recurring` is whether the same panes and keys may come again."""
        stream = self._stream
        if records.count == self.groups.count():
            self.clear()
        elif records.count:
            for store in self._members.values():
                store.remove(self._serials_of(records))
            if not self._unknown.is_empty:
                found = joined([self._unknown.find(self.partials(piece)) for piece in self.pieces(records)], stream)
                self._unknown.remove(picked(found, where(found, stream, 0), stream), recurring=recurring)
            self.groups.remove(records, recurring=recurring)

    def sweep(self, changed: Words) -> None:
        """Free the groups and members that have no rows left, once they may be enough to pay for finding them.

        To remove each at once would fill the index with the remains of keys that keep coming and going. But a group
        that may have marks must go at once, since its next row starts it afresh.
        """
        if self._rows is None:
            return
        stream, word = self._stream, self.groups.layout.words[self._rows]
        emptied = where(picked(self.groups.column(word), changed, stream), stream, 0, 0)
        self._emptied += emptied.count
        if 2 * self._emptied >= self.groups.count():
            self._emptied = 0
            self.remove(self.groups.with_zero(word), recurring=True)
        elif emptied.count and not self._unknown.is_empty:
            self.remove(picked(changed, emptied, stream), recurring=True)
        for store in self._members.values():
            store.sweep()

    def remove_before(self, pane: int) -> None:
        if found := self.groups.select(INT_MIN, pane):
            self.remove(found.records)

    def clear(self) -> None:
        self.groups.clear()
        self._unknown.clear()
        for store in self._members.values():
            store.clear()

    def move(self, records: Words, times: Words, *, recurring: bool = False) -> None:
        """Merge each group into the group of the same key in the pane of its entry in `times`."""
        moving = list(self.contents(records, times, own=True))
        self.remove(records, recurring=recurring)
        for table, batch in moving:
            self.merge(table, batch)

    def copy_into(self, other: "GroupState", records: Words, times: Words | None = None) -> None:
        for table, batch in self.contents(records, times):
            other.merge(table, batch)

    def export(self, leaving: Flags) -> dict[str, list[pa.RecordBatch]]:
        """Remove the groups of the key groups that are `leaving`, and return each table's rows of them."""
        stream, keys, found = self._stream, self._layout.keys.names, self.groups.everything()
        pieces = self.pieces(found.records) if found else ()
        going = [picked(each, leaving_rows(self.partials(each), keys, leaving, stream), stream) for each in pieces]
        records = joined(going, stream)
        exported = {table: list(self.stored(table, records)) for table in self._tables}
        self.remove(records, recurring=True)
        return exported

    @functools.cached_property
    def _read_results(self) -> Kernel:
        return result_kernel(self.groups.layout)

    def _read(self, name: str, records: Words) -> Batch:
        table = self._tables[name]
        if name not in self._readers:
            self._readers[name] = partial_kernel(table.layout)
        times = table.panes.every_us, table.panes.cut_us
        return table.read(self._readers[name], table.layout.partial, records.buffer, records.count, *times)

    def _contents(self, records: Words, times: Words | None, tables: Collection[str]) -> Iterator[tuple[str, Batch]]:
        stream, groups = self._stream, self.partials(records)
        moved = groups if times is None else groups.with_columns({TIME: times.column})
        if GROUPS in tables:
            yield GROUPS, moved
        keys = moved.select([*self._layout.keys.names, TIME])

        def with_keys(table: str, own: Words, owners: Words) -> Iterator[tuple[str, Batch]]:
            most = max(
                stream.batch_bytes // (self._tables[table].mean_record_bytes() + self.groups.mean_record_bytes()), 1
            )
            for piece, theirs in zip(own.pieces(most), owners.pieces(most), strict=True):
                yield (
                    table,
                    self._read(table, piece).with_columns(keys.take(theirs.buffer, theirs.count, stream).columns),
                )

        if UNKNOWN in tables and not self._unknown.is_empty:
            marked = where(found := self._unknown.find(groups), stream, 0)
            yield from with_keys(UNKNOWN, picked(found, marked, stream), marked)
        for name in filter(tables.__contains__, self._members):
            listed, table = self._members[name].of(self._serials_of(records)), self._tables[name]
            own, owners = listed.records, listed.groups
            if self._rows is not None:
                counted = self._counted(table.column(table.layout.key_end), own)
                own, owners = picked(own, counted, stream), picked(owners, counted, stream)
            yield from with_keys(name, own, owners)

    def _counted(self, counts: Words, records: Words) -> Words:
        return where(picked(counts, records, self._stream), self._stream, 1)

    def _rows_with(self, member_tables: Iterable[str]) -> int:
        groups, members = self.groups, sum(self._tables[name].used_bytes for name in member_tables)
        row_bytes = max(groups.mean_record_bytes(), len(groups.layout.results) * WORD_BYTES) + self.added_bytes
        return max(self._stream.batch_bytes // (row_bytes + (members and members // max(groups.count(), 1))), 1)

    def _add_marks(self, rows: Batch) -> None:
        listed = to_arrow(rows.columns[MARKS], rows.rows, self._stream)
        if listed.null_count < rows.rows:
            flags = {mark: pc.if_else(pc.match_substring(listed, mark), 1, None) for mark in self._layout.marks}
            columns = rows.columns | {mark: ArrowColumn(values) for mark, values in flags.items()}
            self._unknown.add(Batch(rows.rows, columns, to_words(ArrowColumn(listed), self._stream).valid))

    def _serials_of(self, records: Words) -> Words:
        return picked(self.groups.column(self.groups.layout.spare[0]), records, self._stream)

    def _serials(self, found: Words) -> Words:
        """Like `_serials_of`, for groups that are about to get members."""
        serials, out = self.groups.column(self.groups.layout.spare[0]), allocated(found.count, self._stream)
        given = serials.buffer, serials.stride, self._next_serial
        self._stream.launch(give_serials, found.count, found.count, found.buffer, *given, out.buffer)
        self._next_serial += 2 * found.count
        return out

    def _by_serial(self, members: Batch) -> Batch:
        members = self.groups.with_packed_keys(members.compact(self._stream))
        if where(found := self.groups.find(members), self._stream, NO_ROW, NO_ROW).count:
            self.start(members)
            found = self.groups.find(members)
        return members.with_columns({TIME: self._serials(found).column})

    def _overflow_error(self, results: Batch, row: int, output: int, size_us: int) -> DataError:
        label, starts = (
            self._layout.labels[self.groups.layout.results[output].name],
            results.words((START,), self._stream),
        )
        start_us = self._stream.read(starts.values.slice(row * WORD_BYTES, WORD_BYTES))[0] * MILLISECOND_US
        window = f" in the window that starts at {format_time(start_us)}" if size_us else ""
        return DataError(
            f'bolt "{self._layout.bolt}": the sum for "{label}" overflows int64{window}. Cast the column to float64 '
            "before summing it."
        )


def unpacked(batch: Batch, stream: DeviceStream) -> Batch:
    """Return a batch that was read from tables, with its nested values and wide decimals as steps pass them on."""
    words = {name: column for name, column in batch.columns.items() if isinstance(column, WordColumn)}
    return batch.with_columns({name: unpack(column, batch.rows, None, stream) for name, column in words.items()})


def nulled(column: Column, rows: Flags, stream: DeviceStream) -> Column:
    """Return the column with nulls in these rows."""
    if isinstance(column, ArrowColumn):
        return ArrowColumn(column.array.take(pa.array(np.arange(len(rows)), mask=rows)))
    valid = ~rows if column.valid is None else ~rows & stream.download_array(column.valid, np.bool_)[: len(rows)]
    flags = stream.upload(valid.view(np.uint8))
    if isinstance(column, StructColumn):
        return StructColumn(
            column.type, {name: nulled(each, rows, stream) for name, each in column.fields.items()}, flags
        )
    return replace(column, valid=flags)
