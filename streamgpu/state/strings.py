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
    ON_GPU,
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
    multiply_high,
    outline,
    prefetch,
    shift_right,
    thread_count,
    thread_index,
)
from streamgpu.state.hashing import GOLDEN, NULL_WORD

VIEW_BYTES = 2 * WORD_BYTES

# A list of loans is these three words, then the cells' addresses.
_COUNT, _NEEDED_BYTES, _COPIED_BYTES, _CELLS = range(4)

_AHEAD = 16
"""How many loans early the CPU fetches their bytes. It fetches their views twice as early."""
_MIN_CHUNK_BYTES = 4 << 10
_MAX_CHUNK_BYTES = 4 << 20
_LEAST_SHARERS = 8
"""A chunk's end is wasted once a batch does not fit there. So a batch that would fill much of a chunk gets its own."""


@inline
def view_of(views: Longs, row: int) -> int:
    return address_of(views) + VIEW_BYTES * row


@inline
def fetch_string(cell: int) -> None:
    """Prefetch a view in an arena, and the start of the bytes that follow it."""
    prefetch(cell)
    prefetch(cell + 2 * VIEW_BYTES - 1)


@inline
def fetch_borrowed(cell: int) -> None:
    """Prefetch the bytes of a view that has been fetched, in case they are elsewhere: in the batch that it is of."""
    if cell != 0:
        prefetch(longs_at(cell)[0])


@inline
def _ends(cell: int) -> tuple[int, int]:
    """Two words that, with its length, settle a string of up to 16 bytes.

    Keys differ in length from row to row, so a branch on that would often be mispredicted. Instead a short string is
    read with its neighbours, from within the aligned words that hold it. Those never leave the pages of its bytes.
    """
    address, length = longs_at(cell)[0], longs_at(cell)[1]
    if length == 0:
        return 0, 0
    first = min(address, address + length - 1 & -8)
    head = shift_right(load8(bytes_at(first), 0), 8 * (address - first)) << 8 * max(8 - length, 0)
    return head, load8(bytes_at(max(address + length - 8, first)), 0) & 8 - length >> 63


@inline
def _folded_product(left: int, right: int) -> int:
    return left * right ^ multiply_high(left, right)


@inline
def hash_string(cell: int, seed: int) -> int:
    """The caller mixes it further. Both factors depend on the seed, so no string is known to make one of them 0."""
    if cell == 0:
        return 0
    length, (head, tail) = longs_at(cell)[1], _ends(cell)
    word, other = head ^ seed ^ GOLDEN, (seed | 1) * NULL_WORD
    at = 8
    while at < length - 8:
        word = _folded_product(word, load8(bytes_at(longs_at(cell)[0]), at) ^ other)
        at += 8
    return _folded_product(word, tail ^ other) + length


@outline
def _same_middle(ours: Bytes, theirs: Bytes, length: int) -> bool:
    at = 8
    while at < length - 8 and load8(ours, at) == load8(theirs, at):
        at += 8
    return at >= length - 8


@inline
def same_string(left: int, right: int) -> bool:
    if left == 0 or right == 0:
        return left == right
    length = longs_at(left)[1]
    (head, tail), (other_head, other_tail) = _ends(left), _ends(right)
    if length ^ longs_at(right)[1] | head ^ other_head | tail ^ other_tail != 0:
        return False
    return length <= 16 or _same_middle(bytes_at(longs_at(left)[0]), bytes_at(longs_at(right)[0]), length)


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
        if not ON_GPU and index + 2 * _AHEAD < loans[_COUNT]:
            prefetch(longs_at(loans[_CELLS + index + 2 * _AHEAD])[0])
            if address_of(room) != 0:
                fetch_borrowed(longs_at(loans[_CELLS + index + _AHEAD])[0])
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


def empty_loans(cells: int, stream: DeviceStream) -> Buffer:
    """Return an empty list of loans, with room for `cells`."""
    return stream.filled((_CELLS + cells) * WORD_BYTES)


class StringArena:
    """The memory of a table's strings, in chunks that never move.

    A replaced string stays until the table takes a new arena.
    """

    def __init__(self, stream: DeviceStream) -> None:
        self.used_bytes = self.held_bytes = 0
        self._stream = stream
        self._chunks: list[Buffer] = []
        self._free_bytes = 0

    def adopt(self, loans: Buffer) -> None:
        """Point the listed cells at copies in this arena. Waits for the stream."""
        stream = self._stream
        stream.launch(copy_loans, loans.size // WORD_BYTES, loans, None)
        count, needed = stream.read(loans.slice(0, _COPIED_BYTES * WORD_BYTES))
        if count == 0:
            return
        if needed > self._free_bytes:
            shared_bytes = min(max(self.used_bytes, _MIN_CHUNK_BYTES), _MAX_CHUNK_BYTES)
            self._free_bytes = shared_bytes if _LEAST_SHARERS * needed <= shared_bytes else needed
            self._chunks.append(stream.allocate(self._free_bytes))
            self.held_bytes += self._free_bytes
        chunk = self._chunks[-1]
        stream.launch(copy_loans, count, loans, chunk.slice(chunk.size - self._free_bytes, needed))
        self._free_bytes -= needed
        self.used_bytes += needed

    def adopt_all(self, records: Buffer, count: int, width: int, cells: Sequence[int]) -> None:
        """Adopt the strings in these words of every record."""
        loans = empty_loans(count * len(cells), self._stream)
        for at in cells:
            self._stream.launch(list_cells, count, count, width, records, at, loans)
        self.adopt(loans)
