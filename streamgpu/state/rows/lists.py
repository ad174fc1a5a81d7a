"""A list of rows for each key. Each list is always in one piece, so that `Spans` can expand it."""

import copy
from dataclasses import dataclass

import pyarrow as pa

from streamgpu.columns.column import WORD_BYTES
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Longs, address_of, atomic_add, thread_count, thread_index
from streamgpu.state.rows.keys import IndexContents, KeyIndex
from streamgpu.state.rows.sorting import segments_of
from streamgpu.state.rows.spans import Spans
from streamgpu.state.rows.store import RowStore
from streamgpu.state.words import NO_ROW, Words, allocated, numbered, picked, put, where

# The words of state that each key has. Only `ChangingLists` have the last.
_FIRST, _LENGTH, _ROOM = range(3)
_CLAIM, _RESERVE, _MOVE, _WRITE = range(4)


@kernel
def find_lists(
    count: int, ids: Longs, state: Longs, width: int, items: Longs, pad: int, starts: Longs, counts: Longs
) -> None:
    for at in range(thread_index(), count, thread_count()):
        length = state[ids[at] * width + _LENGTH] if ids[at] >= 0 else 0
        starts[at] = address_of(items) + WORD_BYTES * state[ids[at] * width + _FIRST] if length else 0
        counts[at] = max(length, pad)


@kernel
def set_lists(segments: int, starts: Longs, order: Longs, ids: Longs, first: int, state: Longs, width: int) -> None:
    for segment in range(thread_index(), segments, thread_count()):
        id = ids[order[starts[segment]]]
        state[id * width + _FIRST] = first + starts[segment]
        state[id * width + _LENGTH] = starts[segment + 1] - starts[segment]


@kernel
def add_to_lists(
    step: int,
    count: int,
    ids: Longs,
    rows: Longs,
    state: Longs,
    width: int,
    items: Longs,
    used: Longs,
    claims: Longs,
    moves: Longs,
    places: Longs,
    row_width: int,
) -> None:
    """Each row claims the next place in its list. The first row that does not fit reserves more room, and moves it."""
    for at in range(thread_index(), count, thread_count()):
        key = ids[at] * width
        if step == _CLAIM:
            claims[at] = atomic_add(state, key + _LENGTH, 1)
        elif step == _RESERVE:
            moves[at] = atomic_add(used, 0, 2 * state[key + _LENGTH]) if claims[at] == state[key + _ROOM] else NO_ROW
        elif step == _WRITE:
            items[state[key + _FIRST] + claims[at]], places[rows[at] * row_width] = rows[at], claims[at]
        elif moves[at] != NO_ROW:
            for place in range(claims[at]):
                items[moves[at] + place] = items[state[key + _FIRST] + place]
            state[key + _FIRST], state[key + _ROOM] = moves[at], 2 * state[key + _LENGTH]


@kernel
def remove_from_lists(
    runs: int,
    starts: Longs,
    order: Longs,
    ids: Longs,
    rows: Longs,
    state: Longs,
    width: int,
    items: Longs,
    places: Longs,
    row_width: int,
    lengths: Longs,
) -> None:
    """A list's last row takes the place of the row that goes. `lengths` gets what each removal leaves."""
    for run in range(thread_index(), runs, thread_count()):
        for each in range(starts[run], starts[run + 1]):
            at = order[each] if address_of(order) != 0 else each
            key, place = ids[at] * width, places[rows[at] * row_width]
            lengths[at] = state[key + _LENGTH] - 1
            last = items[state[key + _FIRST] + lengths[at]]
            items[state[key + _FIRST] + place], places[last * row_width] = last, place
            state[key + _LENGTH] = lengths[at]


def _spans(ids: Words, state: Words, items: Words, pad: bool, stream: DeviceStream) -> Spans:
    starts, counts = allocated(ids.count, stream), allocated(ids.count, stream)
    lists = state.buffer, state.stride, items.buffer
    stream.launch(find_lists, ids.count, ids.count, ids.buffer, *lists, int(pad), starts.buffer, counts.buffer)
    return Spans(starts, counts, stream)


def _with_room(items: Words, used: int, needed: int, stream: DeviceStream) -> Words:
    if needed <= items.count:
        return items
    larger = allocated(2 * needed, stream)
    put(larger.slice(0, used), None, items, stream)
    return larger


@dataclass(slots=True)
class ListContents:
    """The `RowContents` of some `KeyLists`."""

    index: IndexContents
    items: Words


class KeyLists:
    """A list of row numbers for each key, in order. A list that changes is written afresh at the end.

    Old lists are never freed. The owner builds a new `KeyLists` once `written` is large enough to amortise that.
    """

    def __init__(self, schema: pa.Schema, stream: DeviceStream, *, nulls_match: bool = True) -> None:
        self.index = KeyIndex(schema, stream, state_words=_ROOM, nulls_match=nulls_match)
        self.written = 0
        self._items = allocated(0, stream)
        self._stream = stream

    @property
    def held_bytes(self) -> int:
        return self.index.held_bytes + self._items.buffer.size

    def contents(self) -> ListContents:
        return ListContents(self.index.contents(), self._items)

    def view(self, contents: ListContents, stream: DeviceStream) -> "KeyLists":
        """See `RowStore.view`."""
        view = copy.copy(self)
        view.index, view._items, view._stream = self.index.view(contents.index, stream), contents.items, stream
        return view

    def spans(self, ids: Words, *, pad: bool = False) -> Spans:
        """With `pad`, an id that has no rows gets `NO_ROW`. They hold until the next `replace`."""
        return _spans(ids, self.index.keys.spare(0), self._items, pad, self._stream)

    def lengths(self, ids: Words) -> Words:
        """`NO_ROW` gives `NO_ROW`."""
        return picked(self.index.keys.spare(_LENGTH), ids, self._stream)

    def rows(self) -> Words:
        return self.spans(numbered(0, self.index.count, self._stream)).all_pairs()[1]

    def remove(self, ids: Words) -> tuple[Words, Words]:
        """Empty the lists of these ids, which may repeat, and return the id and the number of each row in them."""
        stream = self._stream
        ids = segments_of(ids, stream).firsts(ids, stream)
        owners, rows = self.spans(ids).all_pairs()
        put(self.index.keys.spare(_LENGTH), ids, 0, stream)
        return picked(ids, owners, stream), rows

    def replace(self, ids: Words, rows: Words) -> None:
        """Make these rows the lists of their ids, in this order. One whose id is `NO_ROW` is left out."""
        stream, keys = self._stream, self.index.keys
        known = where(ids, stream, 0)
        ids, rows = picked(ids, known, stream), picked(rows, known, stream)
        self._items = _with_room(self._items, self.written, self.written + rows.count, stream)
        groups = segments_of(ids, stream)
        put(self._items.slice(self.written, rows.count), None, picked(rows, groups.order, stream), stream)
        segments = groups.count, groups.starts.buffer, groups.order.buffer, ids.buffer
        stream.launch(set_lists, groups.count, *segments, self.written, keys.spare(0).buffer, keys.width)
        self.written += rows.count


class ChangingLists:
    """A list of row numbers for each key, in no order. Adding or removing a row takes constant time.

    It uses `KEY_WORDS` spare words of each key's record, and one of each row's, for the row's place in its list.
    """

    KEY_WORDS = _ROOM + 1

    def __init__(self, keys: RowStore, key_word: int, rows: RowStore, row_word: int, stream: DeviceStream) -> None:
        self._keys, self._key_word, self._rows, self._row_word, self._stream = keys, key_word, rows, row_word, stream
        self.clear()

    def clear(self) -> None:
        """Free the lists. The owner clears the keys."""
        self.count = self._used = 0
        self._items = allocated(0, self._stream)

    @property
    def held_bytes(self) -> int:
        return self._items.buffer.size

    def lengths(self, ids: Words) -> Words:
        """`NO_ROW` gives `NO_ROW`."""
        return picked(self._keys.spare(self._key_word + _LENGTH), ids, self._stream)

    def spans(self, ids: Words) -> Spans:
        """They hold until the lists next change."""
        return _spans(ids, self._keys.spare(self._key_word), self._items, False, self._stream)

    def add(self, ids: Words, rows: Words) -> Words:
        """List rows that are in no list. Return the ids whose lists were empty. Waits for the stream."""
        if not (count := ids.count):
            return ids
        stream, used = self._stream, self._stream.write([self._used])
        claims, moves = allocated(count, stream), allocated(count, stream)
        for step in _CLAIM, _RESERVE, _MOVE, _WRITE:
            if step == _MOVE:
                before, (self._used,) = self._used, stream.read(used)
                self._items = _with_room(self._items, before, self._used, stream)
            working = used, claims.buffer, moves.buffer
            stream.launch(
                add_to_lists, count, step, count, ids.buffer, rows.buffer, *self._lists, *working, *self._places
            )
        self.count += count
        return picked(ids, where(claims, stream, 0, 0), stream)

    def remove(self, ids: Words, rows: Words) -> Words:
        """Take listed rows off their lists. Return the ids whose lists are now empty. Waits for the stream."""
        if not (count := ids.count):
            return ids
        stream, lengths = self._stream, allocated(count, self._stream)
        # One CPU thread takes the rows as they came, which needs no sort.
        keys = segments_of(ids, stream) if stream.device.is_gpu else None
        runs = (keys.count, keys.starts.buffer, keys.order.buffer) if keys else (1, stream.write([0, count]), None)
        given = ids.buffer, rows.buffer, *self._lists, *self._places
        stream.launch(remove_from_lists, runs[0], *runs, *given, lengths.buffer)
        self.count -= count
        return picked(ids, where(lengths, stream, 0, 0), stream)

    @property
    def _lists(self) -> tuple[Buffer, int, Buffer]:
        return self._keys.spare(self._key_word).buffer, self._keys.width, self._items.buffer

    @property
    def _places(self) -> tuple[Buffer, int]:
        return self._rows.spare(self._row_word).buffer, self._rows.width
