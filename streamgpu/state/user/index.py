"""The host kernels that find a key's row in a log.

A slot is 0, or the upper half of its key's hash above the row's number plus one. Probing starts at the hash's top
bits, so slots can move to a table of any size without their keys being read. A slot whose row is no longer live stays
until the next move, and is taken again if its key comes back.

Keys are read where they lie in Arrow arrays. Each column is described by `COLUMN_WORDS` words, which `describe` writes.
Both kernels are serial, since each row depends on those before it.
"""

from collections.abc import Sequence

import pyarrow as pa

from streamgpu.devices.cpu import HOST
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    Bytes,
    Longs,
    address_of,
    bytes_at,
    inline,
    load8,
    longs_at,
    prefetch,
    shift_right,
    thread_index,
)
from streamgpu.state.hashing import GOLDEN, NULL_WORD, hash_bytes, last_chunk, mix

FIND, DELETE, REPLACE, ADD = range(4)
"""What `probe_keys` does. `ADD` leaves a key that has a live row as it is."""
ABSENT = -1
MAX_ROWS = (1 << 31) - 1

_WIDTH, _OFFSET, _VALID, _VALUES, _TEXT, COLUMN_WORDS = range(6)
# A width is a number of bytes, or one of these.
_BIT, _STRING, _NULL = -1, -2, -3

_ROW_BITS = (1 << 32) - 1
_SLOTS_AHEAD, _ROWS_AHEAD = 16, 8


def describe(columns: Sequence[pa.Array]) -> pa.Buffer:
    """The caller keeps the arrays alive. Floats must be canonical, since they are compared by their bits."""
    words = []
    for array in columns:
        type = array.type
        valid, values, text = [*(0 if each is None else each.address for each in array.buffers()), 0, 0][:3]
        if pa.types.is_large_string(type) or pa.types.is_large_binary(type):
            width = _STRING
        else:
            width = _NULL if pa.types.is_null(type) else _BIT if pa.types.is_boolean(type) else type.byte_width
        words += [width, array.offset, valid if array.null_count else 0, values, text]
    return HOST.write(words)


@inline
def _column(columns: Longs, index: int) -> Longs:
    return longs_at(address_of(columns) + 8 * COLUMN_WORDS * index)


@inline
def _bit(address: int, at: int) -> int:
    return bytes_at(address)[at >> 3] >> (at & 7) & 1


@inline
def _is_null(column: Longs, row: int) -> bool:
    return column[_WIDTH] == _NULL or (column[_VALID] != 0 and _bit(column[_VALID], column[_OFFSET] + row) == 0)


@inline
def _word(column: Longs, row: int) -> int:
    """A value of fixed width, or where a string starts."""
    at, width = column[_OFFSET] + row, column[_WIDTH]
    if width == 8 or width == _STRING:
        return load8(bytes_at(column[_VALUES]), 8 * at)
    if width == _BIT:
        return _bit(column[_VALUES], at)
    return last_chunk(bytes_at(column[_VALUES] + width * at), width)


@inline
def _hash_column(column: Longs, rows: int, hashes: Longs) -> None:
    for row in range(rows):
        word = NULL_WORD
        if not _is_null(column, row):
            word = _word(column, row)
            if column[_WIDTH] == _STRING:
                word = hash_bytes(bytes_at(column[_TEXT] + word), _word(column, row + 1) - word, hashes[row])
        hashes[row] = mix(hashes[row] + GOLDEN + word)


@inline
def _same_value(ours: Longs, row: int, theirs: Longs, other: int) -> bool:
    if _is_null(ours, row) or _is_null(theirs, other):
        return _is_null(ours, row) == _is_null(theirs, other)
    our_word, their_word = _word(ours, row), _word(theirs, other)
    if ours[_WIDTH] != _STRING:
        return our_word == their_word
    length = _word(ours, row + 1) - our_word
    if length != _word(theirs, other + 1) - their_word:
        return False
    left, right = bytes_at(ours[_TEXT] + our_word), bytes_at(theirs[_TEXT] + their_word)
    for at in range(0, length - 7, 8):
        if load8(left, at) != load8(right, at):
            return False
    return last_chunk(left, length) == last_chunk(right, length)


@inline
def _same_key(columns: int, keys: Longs, row: int, logged: Longs, other: int) -> bool:
    index = 0
    while index < columns and _same_value(_column(keys, index), row, _column(logged, index), other):
        index += 1
    return index == columns


@inline
def _row_of(slot: int) -> int:
    return (slot & _ROW_BITS) - 1


@inline
def _warm(rows: int, row: int, hashes: Longs, slots: Longs, shift: int, logged: Longs, live: Bytes) -> None:
    """Fetch a later row's slot, and for a nearer one, what its slot points to."""
    if row + _SLOTS_AHEAD < rows:
        prefetch(address_of(slots) + 8 * shift_right(hashes[row + _SLOTS_AHEAD], shift))
        other = _row_of(slots[shift_right(hashes[row + _ROWS_AHEAD], shift)])
        if other != ABSENT:
            prefetch(address_of(live) + other)
            prefetch(logged[_VALUES] + (logged[_WIDTH] if logged[_WIDTH] > 0 else 8) * other)


@kernel
def probe_keys(
    action: int,
    rows: int,
    columns: int,
    keys: Longs,
    logged: Longs,
    first: int,
    seed: int,
    slots: Longs,
    shift: int,
    live: Bytes,
    found: Longs,
    counts: Longs,
) -> None:
    """`found` gets the live row that each key had, or `ABSENT`. `counts` gets the slots taken and the rows that died.

    To `REPLACE` or `ADD`, the keys must already be in the log from row `first`, and be marked live.
    """
    if thread_index() != 0:
        return
    for row in range(rows):
        found[row] = seed
    for index in range(columns):
        _hash_column(_column(keys, index), rows, found)
    last = shift_right(-1, shift)
    taken = died = 0
    for row in range(rows):
        _warm(rows, row, found, slots, shift, logged, live)
        tag = found[row] & ~_ROW_BITS
        at = shift_right(tag, shift)
        while slots[at] != 0:
            if slots[at] & ~_ROW_BITS == tag and _same_key(columns, keys, row, logged, _row_of(slots[at])):
                break
            at = (at + 1) & last
        had = _row_of(slots[at])
        if had != ABSENT and live[had] == 0:
            had = ABSENT
        found[row] = had
        if action != FIND and had != ABSENT:
            live[first + row if action == ADD else had] = 0
            died += 1
        if action == REPLACE or (action == ADD and had == ABSENT):
            taken += 1 if slots[at] == 0 else 0
            slots[at] = tag | (first + row + 1)
    counts[0], counts[1] = taken, died


@kernel
def move_slots(count: int, old: Longs, live: Bytes, ranks: Longs, slots: Longs, shift: int) -> None:
    """Fill empty `slots` with those of live rows. `ranks`, unless None, has each row's new number plus one."""
    if thread_index() != 0:
        return
    last = shift_right(-1, shift)
    for index in range(count):
        slot = old[index]
        if slot != 0 and live[_row_of(slot)] != 0:
            at = shift_right(slot, shift)
            while slots[at] != 0:
                at = (at + 1) & last
            slots[at] = slot if address_of(ranks) == 0 else slot & ~_ROW_BITS | ranks[_row_of(slot)]
