"""Gives each distinct key a small whole number, its id, and a few words of state."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import WORD_BYTES
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    ON_GPU,
    Longs,
    address_of,
    atomic_add,
    inline,
    longs_at,
    prefetch,
    thread_count,
    thread_index,
)
from streamgpu.state.hashing import GOLDEN, mix
from streamgpu.state.records import TABLE_SEED
from streamgpu.state.rows.store import RowContents, RowStore
from streamgpu.state.slots import (
    CLAIMED,
    INDEX,
    TAG,
    Slots,
    first_place,
    likely_index,
    next_place,
    probe,
    put_slot,
    tag_of,
)
from streamgpu.state.strings import fetch_string, hash_string, same_string
from streamgpu.state.words import NO_ROW, Words, allocated, numbered, picked, where

_FIND, _FIND_STATE, _ADD, _MOVE = range(4)
_SLOTS_AHEAD, _RECORDS_AHEAD, _STRINGS_AHEAD = 32, 16, 8
_CACHED_SHIFT = 64 - 14
"""A table with this shift or more is small enough to stay in the cache."""


@inline
def _record(records: Longs, width: int, index: int) -> Longs:
    return longs_at(address_of(records) + WORD_BYTES * width * index)


@inline
def _hash_key(key: Longs, first_cell: int, end: int, seed: int) -> int:
    hashed = seed + key[0]  # The first word is of null marks, which need no mixing of their own.
    for word in range(1, end):
        hashed = mix(hashed + GOLDEN + (key[word] if word < first_cell else hash_string(key[word], seed)))
    return hashed


@inline
def _same_key(ours: Longs, theirs: Longs, first_cell: int, end: int) -> bool:
    word = 0
    while word < end and (ours[word] == theirs[word] if word < first_cell else same_string(ours[word], theirs[word])):
        word += 1
    return word == end


@inline
def _warm(row: int, tags: Longs, slots: Longs, shift: int, records: Longs, width: int, cell: int) -> None:
    """Fetch a later row's slot, a nearer one's record, and the string in a still nearer one's `cell`, unless 0."""
    prefetch(address_of(slots) + WORD_BYTES * first_place(tags[row + _SLOTS_AHEAD], shift))
    record = address_of(_record(records, width, likely_index(slots, shift, tags[row + _RECORDS_AHEAD])))
    prefetch(record)
    prefetch(record + WORD_BYTES * (width - 1))
    if cell != 0:
        id = likely_index(slots, shift, tags[row + _STRINGS_AHEAD])
        if id != NO_ROW:
            fetch_string(_record(records, width, id)[cell])


@inline
def _probe_rows(
    action: int,
    rows: int,
    keys: Longs,
    barred: int,
    first_cell: int,
    end: int,
    width: int,
    seed: int,
    slots: Longs,
    shift: int,
    records: Longs,
    ids: Longs,
    added: Longs,
) -> None:
    for row in range(thread_index(), rows, thread_count()):
        ids[row] = tag_of(_hash_key(_record(keys, width, row), first_cell, end, seed))
    for row in range(thread_index(), rows, thread_count()):
        if not ON_GPU and shift < _CACHED_SHIFT and row + _SLOTS_AHEAD < rows:
            _warm(row, ids, slots, shift, records, width, first_cell if first_cell < end else 0)
        key, tag, nulls = _record(keys, width, row), ids[row], 0
        for word in range(barred):
            nulls |= key[word]
        at, found = first_place(tag, shift), NO_ROW
        if action == _MOVE:
            put_slot(slots, shift, tag | row)
        while action != _MOVE and nulls == 0 and found == NO_ROW:
            at, slot = probe(slots, shift, tag, at, tag | CLAIMED | row if action == _ADD else 0)
            if slot != 0:
                other = _record(keys if slot & CLAIMED else records, width, slot & INDEX)
                found = slot & ~TAG if _same_key(key, other, first_cell, end) else NO_ROW
            elif action == _ADD:
                place = atomic_add(added, 0, 1)
                added[1 + place] = row
                found = at + 1 << 32 | place
            else:
                break
            at = next_place(at, shift)
        ids[row] = _record(records, width, found)[end] if action == _FIND_STATE and found != NO_ROW else found


@kernel
def probe_slots(
    action: int,
    rows: int,
    keys: Longs,
    barred: int,
    first_cell: int,
    end: int,
    width: int,
    seed: int,
    slots: Longs,
    shift: int,
    records: Longs,
    ids: Longs,
    added: Longs,
) -> None:
    """A key with a mark in its first `barred` words gets `NO_ROW`. `added` is a count, then the new keys' rows.

    In place of its id, a new key gets its slot plus one above its place in `added`, or `CLAIMED` and a row to follow.
    """
    # Most keys are one number or one string. Constants let the compiler drop the loops over their words.
    if not ON_GPU and first_cell == 2 and end == 2:
        _probe_rows(action, rows, keys, barred, 2, 2, width, seed, slots, shift, records, ids, added)
    elif not ON_GPU and first_cell == 1 and end == 2:
        _probe_rows(action, rows, keys, barred, 1, 2, width, seed, slots, shift, records, ids, added)
    else:
        _probe_rows(action, rows, keys, barred, first_cell, end, width, seed, slots, shift, records, ids, added)


@kernel
def settle_slots(rows: int, claims: Longs, first_id: int, slots: Longs, ids: Longs) -> None:
    for row in range(thread_index(), rows, thread_count()):
        claim = claims[row]
        if claim != NO_ROW and claim & TAG:
            at, claim = (claim >> 32) - 1, first_id + (claim & INDEX)
            slots[at] = slots[at] & TAG | claim
        elif claim != NO_ROW and claim & CLAIMED:
            claim = first_id + (claims[claim & INDEX] & INDEX)
        ids[row] = claim


def by_position(types: Iterable[pa.DataType]) -> pa.Schema:
    """Return a schema of keys named "0", "1" and so on, so that sources with other names can share an index."""
    return pa.schema((str(place), type) for place, type in enumerate(types))


@dataclass(slots=True)
class IndexContents:
    """The `RowContents` of an index."""

    keys: RowContents
    slots: Buffer
    shift: int


class KeyIndex:
    """A hash index that gives each distinct key an id, counting from 0.

    Which new key gets which id depends on the device, so no result may depend on ids.
    """

    def __init__(
        self,
        schema: pa.Schema,
        stream: DeviceStream,
        *,
        state_words: int = 0,
        nulls_match: bool = True,
        exact: bool = False,
    ) -> None:
        """Keys are the columns of `schema`, if any. Unless `nulls_match`, a key with a null in it has no id.

        If `exact`, floats are compared by their bits, so that whole rows can be keys and come back unchanged.
        """
        self.keys = RowStore(schema, stream, spare=state_words, as_keys=not exact)
        """A key's id is its row here, and its state is the spare words."""
        self._stream = stream
        self._barred = 0 if nulls_match else self.keys.mark_words
        self.clear()

    def clear(self) -> None:
        self.keys.clear()
        self._slots = Slots(self._stream)

    @property
    def count(self) -> int:
        return self.keys.count

    @property
    def held_bytes(self) -> int:
        return self.keys.held_bytes + self._slots.buffer.size

    def contents(self) -> IndexContents:
        return IndexContents(self.keys.contents(), self._slots.buffer, self._slots.shift)

    def view(self, contents: IndexContents, stream: DeviceStream) -> "KeyIndex":
        """See `RowStore.view`."""
        view, slots = copy.copy(self), copy.copy(self._slots)
        slots.buffer, slots.shift = contents.slots, contents.shift
        view.keys, view._slots, view._stream = self.keys.view(contents.keys, stream), slots, stream
        return view

    def add(self, batch: Batch) -> Words:
        """Return the id of each row of a batch with no `keep`. New keys' state is 0. Waits for the stream."""
        stream, rows = self._stream, batch.rows
        if self.count + rows > self._slots.room:
            self._slots = self._slots.grown(self.count + rows)
        words = self.keys.words_of(batch)  # It owns the strings that the keys borrow.
        keys, added = self._packed(words), stream.filled((1 + rows) * WORD_BYTES)
        claims = self._probe(_ADD, keys, rows, added, stream)
        (new,) = stream.read(added.slice(0, WORD_BYTES))
        if new == 0:
            return claims
        ids = allocated(rows, stream)
        stream.launch(settle_slots, rows, rows, claims.buffer, self.count, self._slots.buffer, ids.buffer)
        self.keys.append_packed(keys, Words(added, 1 + rows).slice(1, new))
        return ids

    def find(self, batch: Batch, *, state: bool = False) -> Words:
        """Return the id of each row of a batch with no `keep`, or with `state` its first word of state, or `NO_ROW`."""
        if self.count == 0:
            return numbered(NO_ROW, batch.rows, self._stream, step=0)
        words = self.keys.words_of(batch)
        return self._probe(_FIND_STATE if state else _FIND, self._packed(words), batch.rows, None, self._stream)

    def known(self, batch: Batch | None) -> Words:
        """Return the ids of those of a batch's keys that it has, or with None every id. Waits for the stream."""
        if batch is None:
            return numbered(0, self.count, self._stream)
        ids = self.find(batch)
        return picked(ids, where(ids, self._stream, 0), self._stream)

    def contains(self, batch: Batch) -> NDArray[np.bool_]:
        """Return, on the host, whether it has the key of each row of a batch with no `keep`. Waits for the stream."""
        ids = self.find(batch)
        known: NDArray[np.bool_] = self._stream.download_array(ids.buffer)[: ids.count] != NO_ROW
        return known

    def keep(self, ids: Words, *, refills: bool = False) -> None:
        """Forget all other keys. These keep their state, and get new ids in this order. See `RowStore.keep`."""
        if ids.count == 0:
            self.clear()
        else:
            self.keys.keep(ids, refills=refills)
            self._slots = Slots(self._stream, ids.count + 1)
            self._probe(_MOVE, self.keys.records, self.count, None, self._stream)

    def _packed(self, batch: Batch) -> Buffer:
        return self.keys.pack(batch, self._stream.allocate(batch.rows * self.keys.width * WORD_BYTES))

    def _probe(self, action: int, keys: Buffer, rows: int, added: Buffer | None, stream: DeviceStream) -> Words:
        store, ids = self.keys, allocated(rows, stream)
        layout = self._barred, store.cells.start, store.cells.stop, store.width
        table = TABLE_SEED, self._slots.buffer, self._slots.shift, store.records
        stream.launch(probe_slots, rows, action, rows, keys, *layout, *table, ids.buffer, added)
        return ids
