"""The rows of one side of an updating join.

Each distinct row is kept once, with its number of copies, in a hash index of whole rows. So a retraction finds its row
in constant time, however many rows share its join key. Each join key has a list of its rows that are present.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import WORD_BYTES
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    INT_MIN,
    ON_GPU,
    Longs,
    address_of,
    atomic_add,
    atomic_load,
    atomic_swap_if,
    prefetch,
    thread_count,
    thread_index,
)
from streamgpu.operators.buffering.columns import BufferedColumns
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.lists import ChangingLists
from streamgpu.state.rows.weights import unknown_retraction
from streamgpu.state.words import AHEAD, Words, allocated, picked, where

# The words of state that each distinct row has. Only a side that counts its rows' matches has the last.
_COPIES, _PENDING, _PLACE, _MATCHES = range(4)


@kernel
def change_copies(
    settles: int,
    count: int,
    rows: Longs,
    keys: Longs,
    weights: Longs,
    state: Longs,
    width: int,
    net: Longs,
    presence: Longs,
    overdrawn: Longs,
) -> None:
    """The first launch sums each row's weights. The one that `settles` applies the sum at one of the row's places.

    `presence` gets 1 where a row has gained its first copy, and -1 where it has lost its last. A row that has no key is
    never present.
    """
    for at in range(thread_index(), count, thread_count()):
        record = rows[at] * width
        if not ON_GPU and at + AHEAD < count:
            prefetch(address_of(state) + WORD_BYTES * width * rows[at + AHEAD])
        if not settles:
            atomic_add(state, record + _PENDING, weights[at])
            continue
        change = atomic_load(state, record + _PENDING)
        if change != 0 and atomic_swap_if(state, record + _PENDING, change, 0) != change:
            change = 0
        net[at], presence[at] = change, 0
        if change != 0 and keys[at] >= 0:
            before = state[record + _COPIES]
            state[record + _COPIES] = before + change
            presence[at] = 1 if before == 0 else -1 if before + change == 0 else 0
            if before + change < 0:
                atomic_add(overdrawn, 0, 1)


@kernel
def count_matches(count: int, rows: Longs, changes: Longs, matches: Longs, width: int, flips: Longs) -> None:
    """All the changes have one sign, so just one of a row's places sees its count leave 0 or reach it."""
    for at in range(thread_index(), count, thread_count()):
        before = atomic_add(matches, rows[at] * width, changes[at])
        flips[at] = 1 if before == 0 or before + changes[at] == 0 else 0


@dataclass(frozen=True)
class RowChanges:
    """Changes to the rows of one side: each row's number, its join key's id or `NO_ROW`, and the weight."""

    rows: Words
    keys: Words
    weights: Words

    def at(self, places: Words, stream: DeviceStream) -> "RowChanges":
        return RowChanges(*(picked(each, places, stream) for each in (self.rows, self.keys, self.weights)))


@dataclass(frozen=True)
class AppliedChanges:
    """What a batch has done to one side: its net changes, and the join keys that it has filled and emptied."""

    retracted: RowChanges
    inserted: RowChanges
    filled: Words
    emptied: Words


class ChangingRows:
    """The rows of one side of an updating join. The two sides share `keys`, where each has the words of its lists."""

    def __init__(
        self,
        bolt: str,
        input: int,
        buffered: BufferedColumns,
        schema: pa.Schema,
        keys: KeyIndex,
        counts_matches: bool,
        stream: DeviceStream,
    ) -> None:
        self.input, self.buffered, self.counts_matches = input, buffered, counts_matches
        self._index = KeyIndex(schema, stream, state_words=_MATCHES + counts_matches, exact=True)
        self.store = self._index.keys
        self.lists = ChangingLists(keys.keys, input * ChangingLists.KEY_WORDS, self.store, _PLACE, stream)
        self._bolt, self._keys, self._stream = bolt, keys, stream

    @property
    def held_bytes(self) -> int:
        return self._index.held_bytes + self.lists.held_bytes

    @property
    def copies(self) -> Words:
        return self.store.spare(_COPIES)

    @property
    def matches(self) -> Words:
        """How many rows of the other side match each row, copies included."""
        return self.store.spare(_MATCHES)

    def number(self, batch: Batch, weights: Words) -> RowChanges:
        """Find a batch's rows and their keys. Those that are new are added, with no copies."""
        return RowChanges(self._index.add(batch), self._keys.add(self.buffered.keys_of(batch)), weights)

    def apply(self, changes: RowChanges) -> AppliedChanges:
        stream, count = self._stream, changes.rows.count
        net, presence, overdrawn = allocated(count, stream), allocated(count, stream), stream.filled(WORD_BYTES)
        given = changes.rows.buffer, changes.keys.buffer, changes.weights.buffer, self.copies.buffer, self.store.width
        for settles in 0, 1:
            stream.launch(change_copies, count, settles, count, *given, net.buffer, presence.buffer, overdrawn)
        if stream.read(overdrawn)[0]:
            raise unknown_retraction(self._bolt)
        changes = RowChanges(changes.rows, changes.keys, net)
        # Rows are listed before others are taken off, so that an update does not empty its key.
        filled = self.lists.add(*self._entries(changes, where(presence, stream, 1)))
        emptied = self.lists.remove(*self._entries(changes, where(presence, stream, -1, -1)))
        retracted, inserted = where(net, stream, INT_MIN, -1), where(net, stream, 1)
        return AppliedChanges(changes.at(retracted, stream), changes.at(inserted, stream), filled, emptied)

    def count_matches(self, rows: Words, changes: Words) -> Words:
        """Add changes of one sign to these rows' matches. Return the rows that had none before, or have none now."""
        stream, flips = self._stream, allocated(rows.count, self._stream)
        given = rows.buffer, changes.buffer, self.matches.buffer, self.store.width, flips.buffer
        stream.launch(count_matches, rows.count, rows.count, *given)
        return picked(rows, where(flips, stream, 1), stream)

    def present(self, keys: Words | None) -> Iterator[Words]:
        """Yield the rows of these keys' ids, or of all, a micro-batch at a time."""
        rows = where(self.copies, self._stream, 1) if keys is None else self.lists.spans(keys).all_pairs()[1]
        return self.store.pieces(rows)

    def keep(self, rows: Words) -> None:
        """Free all other rows, and list these afresh. The caller has cleared the index of join keys."""
        self._index.keep(rows, refills=True)
        self.lists.clear()
        for piece in self.store.pieces():
            keys = self.buffered.keys_of(self.store.take(piece, self.buffered.keys, borrow=True))
            self.lists.add(self._keys.add(keys), piece)

    def _entries(self, changes: RowChanges, places: Words) -> tuple[Words, Words]:
        return picked(changes.keys, places, self._stream), picked(changes.rows, places, self._stream)
