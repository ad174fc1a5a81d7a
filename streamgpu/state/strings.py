"""Strings in a table.

A string takes one word of a record, its cell, so that one atomic can replace it. A cell is 0 for null, or else the
address of a view: the two words (address, length) of a string column. While a batch is being added, a cell may
borrow one of the batch's views, and is then put on a list of loans. `StringArena.adopt` copies what those cells point
to, as a view followed by its bytes, padded to whole words.
"""

from collections.abc import Sequence

from streamgpu.columns.column import WORD_BYTES
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    Bytes,
    Longs,
    address_of,
    atomic_add,
    atomic_load,
    atomic_swap_if,
    below,
    bytes_at,
    copy_bytes,
    inline,
    load8,
    longs_at,
    shift_right,
    thread_count,
    thread_index,
)
from streamgpu.state.hashing import mix

VIEW_BYTES = 2 * WORD_BYTES

# A list of loans is these three words, then the cells' addresses.
_COUNT, _NEEDED_BYTES, _COPIED_BYTES, _CELLS = range(4)

_MIN_CHUNK_BYTES = 4 << 10
_MAX_CHUNK_BYTES = 4 << 20


@inline
def view_of(views: Longs, row: int) -> int:
    return address_of(views) + VIEW_BYTES * row


@inline
def _few_bytes(address: int, count: int) -> int:
    """1 to 8 bytes, from the aligned words that hold them. Such a word never leaves the page of a byte in it."""
    low, high, shift = longs_at(address & -8)[0], longs_at(address + count - 1 & -8)[0], 8 * (address & 7)
    return (shift_right(low, shift) | high << 1 << 63 - shift) << 64 - 8 * count


@inline
def _ends(cell: int) -> tuple[int, int]:
    """Two words that, with its length, settle a string of up to 16 bytes.

    Keys differ in length from row to row, so a branch on that would often be mispredicted.
    """
    address, length = longs_at(cell)[0], longs_at(cell)[1]
    if length == 0:
        return 0, 0
    count = min(length, 8)
    return _few_bytes(address, count), _few_bytes(address + length - count, count)


@inline
def hash_string(cell: int, seed: int) -> int:
    if cell == 0:
        return 0
    length, (head, tail) = longs_at(cell)[1], _ends(cell)
    word = mix(seed ^ head) + length
    for at in range(8, length - 8, 8):
        word = mix(word ^ load8(bytes_at(longs_at(cell)[0]), at))
    return mix(word ^ tail)


def same_string(left: int, right: int) -> bool:
    if left == 0 or right == 0:
        return left == right
    length = longs_at(left)[1]
    (head, tail), (other_head, other_tail) = _ends(left), _ends(right)
    if length ^ longs_at(right)[1] | head ^ other_head | tail ^ other_tail != 0:
        return False
    ours, theirs = bytes_at(longs_at(left)[0]), bytes_at(longs_at(right)[0])
    at = 8
    while at < length - 8 and load8(ours, at) == load8(theirs, at):
        at += 8
    return at >= length - 8


def compare_strings(left: Longs, right: Longs) -> int:
    """Negative, zero or positive, by unsigned bytes: for UTF-8, that is the order of code points."""
    ours, theirs = bytes_at(left[0]), bytes_at(right[0])
    for at in range(min(left[1], right[1])):
        if ours[at] != theirs[at]:
            return ours[at] - theirs[at]
    return left[1] - right[1]


@inline
def note_loan(loans: Longs, record: Longs, at: int) -> None:
    loans[_CELLS + atomic_add(loans, _COUNT, 1)] = address_of(record) + WORD_BYTES * at


def keep_string(record: Longs, at: int, sign: int, views: Longs, row: int, rows: int, loans: Longs) -> None:
    """Keep the larger string if `sign` is 1, the smaller if -1. A swap fails only because another has succeeded."""
    view = view_of(views, row)
    held = atomic_load(record, at)
    while held == 0 or sign * compare_strings(longs_at(view), longs_at(held)) > 0:
        seen = atomic_swap_if(record, at, held, view)
        if seen == held:
            if not below(held - address_of(views), VIEW_BYTES * rows):
                note_loan(loans, record, at)
            return
        held = seen


@inline
def put_string(views: Longs, row: int, cell: int) -> None:
    views[2 * row] = longs_at(cell)[0] if cell != 0 else 0
    views[2 * row + 1] = longs_at(cell)[1] if cell != 0 else 0


@kernel
def list_cells(count: int, width: int, records: Longs, at: int, loans: Longs) -> None:
    for index in range(thread_index(), count, thread_count()):
        if records[index * width + at] != 0:
            note_loan(loans, records, index * width + at)


@kernel
def copy_loans(loans: Longs, room: Bytes) -> None:
    """With no `room`, only add up the bytes that the copies need."""
    needed = 0
    for index in range(thread_index(), loans[_COUNT], thread_count()):
        cell = longs_at(loans[_CELLS + index])
        view = longs_at(cell[0])
        size = VIEW_BYTES + (view[1] + 7 & -8)
        needed += size
        if address_of(room) != 0:
            cell[0] = address_of(room) + atomic_add(loans, _COPIED_BYTES, size)
            copy = longs_at(cell[0])
            copy[0], copy[1] = cell[0] + VIEW_BYTES, view[1]
            copy_bytes(bytes_at(copy[0]), 0, bytes_at(view[0]), 0, view[1])
    if address_of(room) == 0 and needed != 0:
        atomic_add(loans, _NEEDED_BYTES, needed)


class StringArena:
    """The memory of a table's strings, in chunks that never move.

    A replaced string stays until the table takes a new arena.
    """

    def __init__(self, stream: DeviceStream) -> None:
        self.used_bytes = self.held_bytes = 0
        self._stream = stream
        self._chunks: list[Buffer] = []
        self._free_bytes = 0

    def loans(self, cells: int) -> Buffer:
        """Return an empty list of loans, with room for `cells`."""
        return self._stream.filled((_CELLS + cells) * WORD_BYTES)

    def adopt(self, loans: Buffer) -> None:
        """Point the listed cells at copies in this arena. Waits for the stream."""
        stream = self._stream
        stream.launch(copy_loans, loans.size // WORD_BYTES, loans, None)
        count, needed = stream.read(loans.slice(0, _COPIED_BYTES * WORD_BYTES))
        if count == 0:
            return
        if needed > self._free_bytes:
            self._free_bytes = max(needed, min(max(self.used_bytes, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES))
            self._chunks.append(stream.allocate(self._free_bytes))
            self.held_bytes += self._free_bytes
        chunk = self._chunks[-1]
        stream.launch(copy_loans, count, loans, chunk.slice(chunk.size - self._free_bytes, needed))
        self._free_bytes -= needed
        self.used_bytes += needed

    def adopt_all(self, records: Buffer, count: int, width: int, cells: Sequence[int]) -> None:
        """Adopt the strings in these words of every record."""
        loans = self.loans(count * len(cells))
        for at in cells:
            self._stream.launch(list_cells, count, count, width, records, at, loans)
        self.adopt(loans)
