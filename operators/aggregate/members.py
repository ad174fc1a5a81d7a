"""The members of groups, such as their distinct values, and the index that lists a group's members.

A member's record does not repeat its group's keys. In place of a pane it has the group's serial, an even number that
stays the same however the group's record moves.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from streamgpu.columns.batch import TIME, Batch
from streamgpu.columns.column import WORD_BYTES, WordColumn
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import (
    INT_MAX,
    ON_GPU,
    Longs,
    address_of,
    atomic_load,
    atomic_swap_if,
    thread_count,
    thread_index,
)
from streamgpu.operators.aggregate.ranks import RankIndex, Ranking
from streamgpu.primitives.scan import prefix_sums, read_total
from streamgpu.state.accumulators import aggregate_of
from streamgpu.state.codegen import find_kernel, partial_kernel
from streamgpu.state.layout import RecordLayout
from streamgpu.state.panes import Panes
from streamgpu.state.records import PANE
from streamgpu.state.table import AccumulatorTable
from streamgpu.state.words import NO_ROW, Words, allocated, between, dense, numbered, picked, put

FIRST_SERIAL = 2
"""A group whose serial is 0 has never had a member."""
_NO_GROUP = 1
_BY_SERIAL = Panes(1, 2)
"""Each even time is a pane of that number, and a row with an odd time is left out."""
_LISTS = RecordLayout(pa.schema([]), [("length", None, aggregate_of("count", None, 0))], spare=1)
"""For each serial: how many members it has, and one more than the record of the last to come."""
_LENGTH, _HEAD = _LISTS.words["length"], _LISTS.spare[0]
_LIST_WORDS = _LISTS.width
_LINKED_AT_ONCE = 1 << 16
_LISTS_AT_ONCE = 8
_FEW_RECORDS = 1 << 8


@kernel
def give_serials(rows: int, groups: Longs, serials: Longs, width: int, first: int, out: Longs) -> None:
    """Find the serial of each row's group. A group that has none takes one from `first` on."""
    for row in range(thread_index(), rows, thread_count()):
        serial = atomic_load(serials, groups[row] * width) if groups[row] != NO_ROW else _NO_GROUP
        if serial == 0:
            serial = atomic_swap_if(serials, groups[row] * width, 0, first + 2 * row)
        out[row] = serial if serial != 0 else first + 2 * row


@kernel
def link_members(count: int, first: int, found: Longs, lists: Longs, links: Longs) -> None:
    """Put the records from `first` on at the heads of their lists."""
    for at in range(thread_index(), count, thread_count()):
        if found[at] != NO_ROW:
            head, seen = NO_ROW, atomic_load(lists, found[at] * _LIST_WORDS + _HEAD)
            while seen != head:
                head = seen
                seen = atomic_swap_if(lists, found[at] * _LIST_WORDS + _HEAD, head, first + at + 1)
            links[first + at] = head


@kernel
def list_members(
    count: int, found: Longs, lists: Longs, links: Longs, starts: Longs, records: Longs, owners: Longs
) -> None:
    """Write each list's records from its start on. With no `records`, `starts` gets the lists' lengths.

    Each link is likely a cache miss that waits for the one before. So the CPU follows several lists in turn.
    """
    step = 1 if ON_GPU else _LISTS_AT_ONCE
    for first in range(thread_index() * step, count, thread_count() * step):
        stop, depth, more = min(first + step, count), 0, address_of(records) != 0
        for group in range(first, first if more else stop):
            starts[group] = lists[found[group] * _LIST_WORDS + _LENGTH] if found[group] != NO_ROW else 0
        while more:
            more = False
            for group in range(first, stop):
                at = starts[group] + depth
                if at < starts[group + 1]:
                    link = links[records[at - 1]] if depth else lists[found[group] * _LIST_WORDS + _HEAD]
                    records[at], owners[at], more = link - 1, group, True
            depth += 1


@dataclass(frozen=True)
class MemberList:
    """The members of some groups, one group after another."""

    records: Words
    groups: Words
    """Each member's group, as a place among those that were asked for."""
    starts: Words
    """Where each group's members start, and then where the last end."""


class MemberStore:
    """A table of members by serial and value, with a linked list of each serial's records.

    Records are linked only when a list is asked for, and ranked only once a rank has been. A group's members are all
    removed together, and its serial is not used again, so no list has to be mended. A member whose copies have all been
    retracted stays, with a count of 0, until `sweep` moves the others.
    """

    def __init__(self, layout: RecordLayout, stream: DeviceStream) -> None:
        self.table = AccumulatorTable(layout, _BY_SERIAL, stream, dense=True)
        self._lists = AccumulatorTable(_LISTS, _BY_SERIAL, stream)
        self._stream = stream
        self._links = allocated(0, stream)
        """For each record, one more than the next in its list."""
        self._linked, self._moves = 0, self.table.moves
        self._indexes: dict[Ranking, RankIndex] = {}
        self._unswept_rows = 0

    @staticmethod
    def kernels(on_gpu: bool) -> list[Kernel]:
        own = give_serials, link_members, list_members
        return [*own, *AccumulatorTable.kernels(_LISTS, False, on_gpu), find_kernel(_LISTS)]

    @property
    def held_bytes(self) -> int:
        indexes = sum(index.held_bytes for index in self._indexes.values())
        return self.table.held_bytes + self._lists.held_bytes + self._links.buffer.size + indexes

    def add(self, batch: Batch) -> None:
        """Take rows whose `TIME` is their group's serial."""
        self.table.add(batch)
        self._changed(batch)

    def merge(self, batch: Batch) -> None:
        self.table.merge(batch)
        self._changed(batch)

    def load(self, batches: Iterable[Batch], rows: int) -> None:
        def each_then_noted() -> Iterator[Batch]:
            for batch in batches:
                yield batch
                self._changed(batch)

        self.table.load(each_then_noted(), rows)
        self.link()

    def lists_of(self, serials: Words) -> Words:
        """Return the record of each serial's list, or `NO_ROW`."""
        self.link()
        return self._lists.find(Batch(serials.count, {TIME: serials.column}))

    def of(self, serials: Words) -> MemberList:
        """List these serials' members. Waits for the stream."""
        stream, count = self._stream, serials.count
        found, lengths = self.lists_of(serials), allocated(count, stream)
        lists = found.buffer, self._lists.records, self._links.buffer
        stream.launch(list_members, count, count, *lists, lengths.buffer, None, None)
        starts = prefix_sums(lengths.buffer, count, stream)
        total = read_total(starts, count, stream)
        records, owners = allocated(total, stream), allocated(total, stream)
        stream.launch(list_members, count if total else 0, count, *lists, starts, records.buffer, owners.buffer)
        return MemberList(records, owners, Words(starts, count + 1))

    def index(self, ranking: Ranking | None) -> RankIndex:
        """Return the index for a ranking, or with None any index. To make one reads every record."""
        self.link()
        ranking = ranking or next(iter(self._indexes), Ranking(0))
        if ranking not in self._indexes:
            index = self._indexes[ranking] = RankIndex(self.table, self._stream)
            for first, serials in self._serials_from(0):
                records = numbered(first, serials.rows, self._stream)
                index.note(records, self._lists.find(serials), self._linked, self._lists.count())
        return self._indexes[ranking]

    def read(self, records: Words) -> Batch:
        """Return records in the partial form, less their groups' keys. Its strings last until the table changes."""
        layout, times = self.table.layout, (_BY_SERIAL.every_us, _BY_SERIAL.cut_us)
        return self.table.read(partial_kernel(layout), layout.partial, records.buffer, records.count, *times)

    def remove(self, serials: Words) -> None:
        self.table.remove(self.of(serials).records)
        self.keep_linked()

    def sweep(self) -> None:
        """Free the members whose count is 0, once there have been enough changes to pay for finding them."""
        table = self.table
        if table.layout.weighted and 4 * self._unswept_rows >= table.count() >= _FEW_RECORDS:
            self._unswept_rows = 0
            if 3 * (gone := table.with_zero(table.layout.key_end)).count >= table.count():
                table.remove(gone, at_once=True)
                self.keep_linked()

    def clear(self) -> None:
        self.table.clear()
        self._unlink()

    def keep_linked(self) -> None:
        """Link the records again if they have moved, so that this does not fall to a checkpoint or a lookup."""
        if self._linked and self._moves != self.table.moves:
            self.link()

    def link(self) -> None:
        stream, panes = self._stream, self.table.column(PANE)
        if self._moves != self.table.moves:
            self._unlink()
        if panes.count > self._links.count:
            old, capacity = self._links, self.table.records.size // (panes.stride * WORD_BYTES)
            self._links = allocated(capacity, stream)
            put(self._links.slice(0, self._linked), None, old, stream)
        for first, serials in self._serials_from(self._linked):
            found = self._lists.add_and_find(serials)
            lists = self._lists.records, self._links.buffer
            stream.launch(link_members, serials.rows, serials.rows, first, found.buffer, *lists)
            self._linked += serials.rows

    def _serials_from(self, first: int) -> Iterator[tuple[int, Batch]]:
        """Yield runs of records: the first of each, and their serials as the `TIME` of those that are not removed."""
        panes = self.table.column(PANE)
        for piece in panes.slice(first, panes.count - first).pieces(_LINKED_AT_ONCE):
            serials = dense(piece, self._stream)
            yield first, Batch(piece.count, {TIME: serials.column}, between(serials, 0, INT_MAX, self._stream))
            first += piece.count

    def _changed(self, batch: Batch) -> None:
        self._unswept_rows += batch.rows
        self.keep_linked()
        if self._indexes:
            self.link()
            found = self.table.find(batch), self._lists.find(batch)
            for index in self._indexes.values():
                index.note(*found, self._linked, self._lists.count())

    def _unlink(self) -> None:
        self._lists.clear()
        self._indexes.clear()
        self._links, self._linked, self._moves = allocated(0, self._stream), 0, self.table.moves


class GroupMembers:
    """The members that some groups have in one table, from which functions compute the groups' results.

    They are listed only for a function that asks for that, since a list takes time in proportion to the groups' size.
    """

    def __init__(self, store: MemberStore, serials: Words, stream: DeviceStream) -> None:
        self.table, self.count = store.table, serials.count
        self._store, self._serials, self._stream = store, serials, stream

    @cached_property
    def listed(self) -> MemberList:
        return self._store.of(self._serials)

    def values(self) -> WordColumn:
        """Return the value of each member that is `listed`."""
        return self._store.read(self.listed.records).words((self.table.layout.keys.names[0],), self._stream)

    def weights(self, name: str) -> tuple[Words, int]:
        """Return the word that has one of the weights of each member that is `listed`, and its bit if it is a flag."""
        layout = self.table.layout
        word, bit = layout.flags[name] if name in layout.flags else (layout.words[name], 0)
        return picked(self.table.column(word), self.listed.records, self._stream), bit

    def ranked(self, ranking: Ranking) -> WordColumn:
        """For counted members: return each group's value at a rank, or null if it has none."""
        return self._store.index(ranking).pick(ranking, self._lists)

    def distinct(self) -> WordColumn:
        """For counted members: return how many each group has."""
        return self._store.index(None).distinct(self._lists).column

    @cached_property
    def _lists(self) -> Words:
        return self._store.lists_of(self._serials)
