"""The hash table of accumulators by pane and key. `records.py` describes its memory.

One table holds every pane, so nothing in Python grows with their number. Removed records stay where they are until
they are half of the table, and then the others move to new memory.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from streamgpu.columns import convert
from streamgpu.columns.batch import TIME, WEIGHT, Batch
from streamgpu.columns.column import WORD_BYTES, WordColumn
from streamgpu.core.errors import EngineError
from streamgpu.devices.base import Argument, Buffer, DeviceStream, LaterRead
from streamgpu.kernels.kernel import Kernel
from streamgpu.kernels.lang import BLOCK_THREADS, INT_MAX, INT_MIN
from streamgpu.primitives.scan import scan_words
from streamgpu.primitives.sort import sort_items
from streamgpu.state import records, strings
from streamgpu.state.codegen import combine_kernel, find_kernel, insert_kernels
from streamgpu.state.gpu_insert import combining_span, copies
from streamgpu.state.layout import OutputColumn, RecordLayout
from streamgpu.state.panes import Panes
from streamgpu.state.records import BLOCK_ROWS, REMOVED, TABLE_SEED, ZONE_RECORDS, ZONE_WORDS
from streamgpu.state.slots import Slots, rehash_slots
from streamgpu.state.words import NO_ROW, Words, allocated, joined, numbered, pick_words, picked, put, put_words, where

_MIN_RECORDS = 1 << 10
_SMALL_RECORDS = 1 << 16
"""Up to here, memory matters less than time: a table grows faster, has more slots, and does not shrink."""
_SPARE_STRING_BYTES = 1 << 20
_SURVEYED_RECORDS = 1 << 16

_MAX_REPEATS = 32
"""How many removed records of one key a probe may have to pass."""

_FEW_PANES = 4
_RECORDS_PER_LAUNCH = 256
"""How many records can be read in the time that it takes to launch a kernel."""

_COMBINED_BATCH_ROWS = 1 << 12


@dataclass(frozen=True)
class RecordSelection:
    """A selection of a table's records, by their indices on the device. It is valid until the table next changes."""

    indices: Buffer
    count: int
    first_pane: int
    last_pane: int

    @property
    def records(self) -> Words:
        return Words(self.indices, self.count)

    def narrowed(self, records: Words) -> "RecordSelection":
        """Return other records that lie in the same range of panes."""
        return replace(self, indices=records.buffer, count=records.count)


@dataclass(slots=True)
class TableRoom:
    """All that an insertion needs to know of a table that has been given room for it."""

    control: Buffer
    slots: Buffer
    shift: int
    records: Buffer
    capacity: int
    sealed: int
    span: int
    """How many rows each block of a GPU combines before it adds them to the table, or 0."""


@dataclass(slots=True)
class Insertion:
    """An insertion whose kernels have been launched, and that the table has yet to account for."""

    rows: int
    merging: bool
    control: list[int] | None
    """The table's control words after it. A GPU is not waited for."""
    loans: Buffer | None
    batch: Batch | None
    """The rows, if the table has filled up before the last of them, or has borrowed their strings."""
    found: Buffer | None


class AccumulatorTable:
    """A hash table on a device, with a record of accumulators for each pane and key."""

    def __init__(self, layout: RecordLayout, panes: Panes, stream: DeviceStream, *, dense: bool = False) -> None:
        """A `dense` table has fewer slots, for records that are so narrow that slots would be much of its memory."""
        self.layout = layout
        self._dense = dense
        self.panes = panes
        self._inserts: dict[bool, list[Kernel]] = {}
        self._finder: Kernel | None = None
        self._stream = stream
        self._span = combining_span(layout, copies(layout)) if stream.device.is_gpu else 0
        """Until it has seen a batch, it takes its groups to be few: that costs little if they are not."""
        self.sealed = REMOVED
        """No row may be added to a pane below this."""
        self.moves = 0
        """How often records have changed their indices."""
        self._next_capacity = _MIN_RECORDS
        self._last_peak = 0
        """How many records it had when removed ones were last freed."""
        self._release()

    def _release(self) -> None:
        self.moves += 1
        self._capacity = self._count = self._removed = self._repeats = 0
        self._live_panes: NDArray[np.int64] = np.empty(0, np.int64)
        self._surveyed = 0
        """How many of the first records have their panes in `_live_panes`."""
        self._unread_rows = 0
        """How many rows a GPU has been given since `_count` was read."""
        self._later_control = LaterRead()
        self.records: Buffer = self._stream.allocate(0)
        self._zones = self._control = self.records
        self._slots = Slots(self._stream, dense=self._dense)
        self._arena = strings.StringArena(self._stream)
        self._string_limit_bytes = _SPARE_STRING_BYTES
        """Replaced extremes pile up in the arena, so it is renewed each time that it has doubled."""

    @staticmethod
    def kernels(layout: RecordLayout, merging: bool, on_gpu: bool) -> list[Kernel]:
        """Return what a table launches to `merge`, or else to `add`, and to keep its memory."""
        kernels = [*insert_kernels(layout, merging, on_gpu), records.move_records, records.find_records]
        kernels += [rehash_slots, pick_words, put_words]
        if layout.string_cells:
            kernels += [strings.copy_loans, strings.list_cells, scan_words]
            kernels += [convert.measure_strings, convert.pack_strings, convert.view_strings]
        return kernels

    @property
    def is_empty(self) -> bool:
        return self._capacity == 0

    @property
    def used_bytes(self) -> int:
        """The memory of the table's records and strings. On a GPU this may lag by a few batches."""
        return self._count * self.layout.width * WORD_BYTES + self._arena.used_bytes

    @property
    def held_bytes(self) -> int:
        """All the table's memory, spare capacity included."""
        return self.records.size + self._slots.buffer.size + self._zones.size + self._arena.held_bytes

    def mean_record_bytes(self) -> int:
        return self.layout.width * WORD_BYTES + self._arena.used_bytes // max(self._count, 1)

    def count(self) -> int:
        """Return the number of records that have not been removed. May wait for the stream."""
        self._settle()
        return self._count - self._removed

    def add(self, batch: Batch) -> None:
        """Accumulate the kept rows, leaving out those that are in no window."""
        if batch.rows:
            self.finish(self.insert(batch, self.make_room(batch.rows), self._stream))

    def add_and_find(self, batch: Batch) -> Words:
        """`add` the rows, and return what `find` then would. The CPU probes only once, unless its records move."""
        if self._stream.device.is_gpu or not batch.rows:
            self.add(batch)
            return self.find(batch)
        found, room = numbered(NO_ROW, batch.rows, self._stream, step=0), self.make_room(batch.rows)
        moves = self.moves
        self.finish(self.insert(batch, room, self._stream, found=found.buffer))
        return found if moves == self.moves else self.find(batch)

    def merge(self, batch: Batch) -> None:
        """Accumulate the kept rows of the partial form."""
        if batch.rows:
            self.finish(self.insert(batch, self.make_room(batch.rows), self._stream, merging=True))

    def make_room(self, rows: int) -> TableRoom:
        """Begin an `add` in three steps, of which `insert` can be recorded.

        The CPU's kernel stops when the table is full, so there the table is sized by its groups and not by the batch.
        On a GPU every row may be a new group, and the true count is waited for only if that bound would fill the table.
        """
        if not self._stream.device.is_gpu:
            if self._count + BLOCK_ROWS > self._capacity:
                self._rebuild(self._capacity * (4 if 4 * self._capacity <= _SMALL_RECORDS else 2))
        else:
            if self._later_control.words:
                self._settle()
            if self._count + self._unread_rows + rows > self._capacity:
                self._settle()
                if self._count + 2 * rows > self._capacity:
                    self._rebuild(self._count + 2 * rows + rows // 4)  # With room for these rows' own groups.
        slots, span = self._slots, self._span if rows >= _COMBINED_BATCH_ROWS else 0
        return TableRoom(self._control, slots.buffer, slots.shift, self.records, self._capacity, self.sealed, span)

    def insert(
        self,
        batch: Batch,
        room: TableRoom,
        stream: DeviceStream,
        merging: bool = False,
        first: int = 0,
        found: Buffer | None = None,
    ) -> Insertion:
        """Launch the kernels that add the rows from `first` on. The CPU notes their records in `found`."""
        layout, rows, on_gpu = self.layout, batch.rows, stream.device.is_gpu
        if merging not in self._inserts:
            self._inserts[merging] = insert_kernels(layout, merging, on_gpu)
        kernels, (batch, values) = self._inserts[merging], self._values_of(batch, merging, stream)
        keys = self._keys_of(batch := self.with_packed_keys(batch, stream), room.sealed, stream)
        loans = strings.empty_loans((rows - first) * len(layout.string_cells), stream) if layout.string_cells else None
        table = room.control, room.slots, room.shift, room.records, loans
        if on_gpu:
            places, control = stream.allocate(rows * WORD_BYTES), None
            stream.launch(kernels[0], rows, rows, places, *table, *keys, *values)
            adding = rows, places, room.slots, room.records, loans, *values
            if room.span:
                threads = -(-rows // room.span) * BLOCK_THREADS
                stream.launch(combine_kernel(layout, merging), threads, room.span, *adding)
            else:
                stream.launch(kernels[1], rows, *adding)
        else:
            stream.launch(kernels[0], 1, first, rows, room.capacity, found, *table, *keys, *values)
            control = stream.read(room.control)
        is_needed = loans is not None or (control is not None and control[records.NEXT_ROW] < rows)
        return Insertion(rows, merging, control, loans, batch if is_needed else None, found)

    def finish(self, insertion: Insertion) -> None:
        """Account for an insertion, and add the rows that there was no room for."""
        while True:
            if insertion.control is None:
                self._unread_rows, next_row = self._unread_rows + insertion.rows, insertion.rows
                self._later_control = self._stream.read_later(self._control)
            else:
                next_row = self._take_control(insertion.control)
            if insertion.loans is not None:
                self._arena.adopt(insertion.loans)
            if next_row >= insertion.rows:
                break
            assert insertion.batch is not None
            room = self.make_room(insertion.rows)
            insertion = self.insert(insertion.batch, room, self._stream, insertion.merging, next_row, insertion.found)
        if self._arena.used_bytes > self._string_limit_bytes:
            self._rebuild(self._capacity, renew_strings=True)

    def load(self, batches: Iterable[Batch], rows: int) -> None:
        """`merge` about this many rows, mostly of new groups, and grow once at most. Their panes may be sealed."""
        sealed, self.sealed = self.sealed, REMOVED
        for at, batch in enumerate(batches):
            room = rows + (2 * batch.rows if self._stream.device.is_gpu else BLOCK_ROWS)
            if at == 0 and self.count() + self._removed + room > self._capacity:
                self._rebuild(self.count() + room)
            self._string_limit_bytes = INT_MAX  # Few strings are replaced, so a new arena would be no smaller.
            self.merge(batch)
        self.sealed = sealed
        self._limit_strings()

    def with_packed_keys(self, batch: Batch, stream: DeviceStream | None = None) -> Batch:
        """Return the batch with its keys as words. A nested key's bytes last only as long as the result."""
        return _as_words(batch, self.layout.keys.names, stream or self._stream)

    def everything(self) -> RecordSelection | None:
        """Return every record. Waits for the stream."""
        return self.select(INT_MIN, INT_MAX)

    def select(self, first: int, before: int) -> RecordSelection | None:
        """Return the records of the panes from `first` up to `before`. Waits for the stream."""
        if self.is_empty:
            return None
        stream, indices = self._stream, self._stream.allocate(self.count() * WORD_BYTES)
        found, zones = stream.write(records.NOTHING_FOUND), -(-self._count // ZONE_RECORDS)
        table = self._count, self.layout.width, self.records
        stream.launch(records.find_records, zones, *table, max(first, REMOVED + 1), before, self._zones, found, indices)
        count, first, last = stream.read(found)
        return RecordSelection(indices, count, first, last) if count else None

    def find(self, batch: Batch, ahead_us: int = 0) -> Words:
        """Return the record of each row's key, in the pane `ahead_us` after its time, or `NO_ROW`."""
        if self.is_empty:
            return numbered(NO_ROW, batch.rows, self._stream, step=0)
        batch = self.with_packed_keys(batch)
        self._finder = self._finder or find_kernel(self.layout)
        found, table = (
            allocated(batch.rows, self._stream),
            (self._slots.buffer, self._slots.shift, self.records, self.layout.width),
        )
        keys = self._keys_of(batch, self.sealed, self._stream)
        self._stream.launch(self._finder, batch.rows, batch.rows, found.buffer, *table, ahead_us, *keys)
        return found

    def records_of(self, keys: Batch) -> Words | None:
        """Return the records that these distinct keys have in any pane. None if to read the table would cost less."""
        self.survey()
        stream, panes = self._stream, self._live_panes.tolist()
        if (len(panes) - _FEW_PANES) * (keys.rows + _RECORDS_PER_LAUNCH) > self._count:
            return None
        at_zero = self.with_packed_keys(keys).with_columns({TIME: numbered(0, keys.rows, stream, step=0).column})
        found = joined([self.find(at_zero, self.panes.end_us(pane) - 1) for pane in panes], stream)
        return picked(found, where(found, stream, 0), stream) if found.count else found

    def survey(self) -> None:
        """Note the panes of the records that have come since the last call, for `records_of`."""
        if self.count() + self._removed == self._surveyed:
            return
        stream, panes = self._stream, self.column(records.PANE)
        for piece in panes.slice(self._surveyed, self._count - self._surveyed).pieces(_SURVEYED_RECORDS):
            new = stream.download_array(joined([piece], stream).buffer)
            self._live_panes = np.union1d(self._live_panes, new[np.append(True, new[1:] != new[:-1])])
        self._live_panes, self._surveyed = self._live_panes[self._live_panes != REMOVED], self._count

    def column(self, word: int) -> Words:
        """Return one word of every record, in place. It holds until the table next changes."""
        self._settle()
        start = min(word * WORD_BYTES, self.records.size)
        return Words(self.records.slice(start, self.records.size - start), self._count, self.layout.width)

    def remove(self, indices: Words, *, recurring: bool = False, at_once: bool = False) -> None:
        """`recurring` is whether the same panes and keys may be added again.

        The memory of removed records is freed once they are enough to pay for moving the others, or `at_once`.
        """
        if (live := self.count() - indices.count) == 0:
            self.clear()
        elif indices.count:
            put(self.column(records.PANE), indices, REMOVED, self._stream)
            self._removed += indices.count
            self._repeats += recurring
            if at_once or self._removed >= live or self._repeats > _MAX_REPEATS:
                # A table that has twice filled up so far, as it does with each window, would only grow back.
                peak, self._last_peak = self._last_peak, self._count
                self._rebuild(min(self._count, max(2 * live, _SMALL_RECORDS, peak)) + BLOCK_ROWS)

    def with_zero(self, word: int) -> Words:
        """Return the records that have 0 in this word. It reads them all, and waits for the stream."""
        stream = self._stream
        found = where(self.column(word), stream, 0, 0)
        return picked(found, where(picked(self.column(records.PANE), found, stream), stream, REMOVED + 1), stream)

    def in_pane_order(self, selection: RecordSelection) -> RecordSelection:
        count, first, last = selection.count, selection.first_pane, selection.last_pane
        indices = sort_items(selection.indices, count, self.records, self.layout.width, first, last, self._stream)
        return RecordSelection(indices, count, first, last)

    def read(
        self, reader: Kernel, outputs: list[OutputColumn], indices: Buffer, rows: int, *arguments: Argument
    ) -> Batch:
        """Return the records at `indices` as columns. Their strings are the table's, until `own_strings`."""
        stream = self._stream
        batch = Batch(rows, {})
        buffers = []
        for output in outputs:
            values = stream.allocate(rows * (strings.VIEW_BYTES if output.is_string else WORD_BYTES))
            valid = stream.allocate(rows) if output.valid else None
            batch.columns[output.name] = WordColumn(output.type, values, valid)
            buffers += [values] if valid is None else [values, valid]
        stream.launch(reader, rows, rows, indices, self.records, *arguments, *buffers)
        return batch

    def own_strings(self, batch: Batch, outputs: list[OutputColumn]) -> Batch:
        """Give a batch from `read` its own copy of its strings, so that it can outlive the table's."""
        for output in outputs:
            if output.is_string:
                convert.copy_strings(batch.words((output.name,), self._stream), batch.rows, self._stream)
        return batch

    def clear(self) -> None:
        if not self.is_empty:
            self._next_capacity = min(self._count + BLOCK_ROWS, _SMALL_RECORDS)
            self._release()

    def _values_of(self, batch: Batch, merging: bool, stream: DeviceStream) -> tuple[Batch, list[Argument]]:
        """Return the batch with the accumulators' inputs as words, which keeps them alive, and their buffers."""
        layout = self.layout
        names = (
            [part.name for part in layout.parts] if merging else [name for name in layout.inputs if name is not None]
        )
        batch = _as_words(batch, names, stream)
        inputs = [batch.words((name,), stream) for name in names]
        if merging:
            return batch, [column.values for column in inputs]
        values: list[Argument] = [buffer for column in inputs for buffer in (column.values, column.valid)]
        if layout.weighted:
            values.insert(0, batch.words((WEIGHT,), stream).values if WEIGHT in batch.columns else None)
        return batch, values

    def _keys_of(self, batch: Batch, sealed: int, stream: DeviceStream) -> list[Argument]:
        keys = [batch.words((name,), stream) for name in self.layout.keys.names]
        rows: list[Argument] = [TABLE_SEED, *self.panes.arguments, int(self.panes.gaps), sealed, batch.keep]
        rows.append(batch.words((TIME,), stream).values)
        return rows + [buffer for column in keys for buffer in (column.values, column.valid)]

    def _settle(self) -> None:
        if self._unread_rows:
            self._take_control(self._later_control.words or self._stream.read(self._control))
            self._unread_rows, self._later_control = 0, LaterRead()
            self._span = combining_span(self.layout, max(self._count - self._removed, 1))

    def _take_control(self, words: list[int]) -> int:
        self._count, next_row, behind = words
        if behind:
            raise EngineError(f"{behind} rows reached a window after the watermark had closed their pane")
        return next_row

    def _rebuild(self, capacity: int, *, renew_strings: bool = False) -> None:
        """Move the records to new memory with room for `capacity`. Unless some are removed, they keep their indices."""
        stream, layout = self._stream, self.layout
        live, old, old_count = self.count(), self.records, self._count
        if self.is_empty:
            capacity = max(capacity, self._next_capacity)
        capacity = max(capacity, _MIN_RECORDS)
        sparsity, is_surveyed, compacts = 1 + (capacity <= _SMALL_RECORDS), self._surveyed > 0, self._removed > 0
        if compacts:
            del self._slots  # So that the old and the new are not both in memory.
            self._slots, self._control = (
                Slots(stream, sparsity * capacity, dense=self._dense),
                stream.filled(3 * WORD_BYTES),
            )
            self._live_panes, self._surveyed, self.moves = self._live_panes[:0], 0, self.moves + 1
        else:
            self._slots, self._control = self._slots.grown(sparsity * capacity), stream.write([live, 0, 0])
        self._capacity, self._count, self._removed, self._repeats = self._slots.room // sparsity, live, 0, 0
        zones = -(-self._capacity // ZONE_RECORDS)
        self._zones = stream.filled(zones * ZONE_WORDS * WORD_BYTES, records.UNKNOWN_ZONE_BYTE)
        self.records = stream.allocate(self._capacity * layout.width * WORD_BYTES)
        if compacts:
            new = self.records, self._slots.buffer, self._slots.shift, self._control
            stream.launch(records.move_records, old_count, old_count, layout.width, old, *new)
        else:
            stream.launch(pick_words, live * layout.width, live, None, old, layout.width, layout.width, self.records)
        if (renew_strings or compacts) and layout.string_cells:
            arena = strings.StringArena(stream)
            arena.adopt_all(self.records, live, layout.width, layout.string_cells)
            self._arena = arena
            self._limit_strings()
        if is_surveyed:  # Now, so that no checkpoint or lookup has to read the whole table.
            self.survey()

    def _limit_strings(self) -> None:
        self._string_limit_bytes = 2 * self._arena.used_bytes + self.records.size + _SPARE_STRING_BYTES


def _as_words(batch: Batch, names: Iterable[str], stream: DeviceStream) -> Batch:
    converted = {name: batch.words((name,), stream) for name in names if type(batch.columns[name]) is not WordColumn}
    return batch.with_columns(converted) if converted else batch
