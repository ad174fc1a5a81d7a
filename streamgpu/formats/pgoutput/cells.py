"""Finds the text of each value in a table's changes and copied rows.

A cell is two words: where its text starts, and its length. A row has a cell for each column that is wanted, and `slots`
says which that is for each column that was sent, or -1.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.devices.cpu import HOST
from streamgpu.formats.kafka.layout import read_int
from streamgpu.formats.pgoutput.log import CHANGE_WORDS, DELETE, END, INSERT, START, TABLE_BYTES, TRUNCATE, UPDATE
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, address_of, copy_bytes, inline, longs_at

NULL, UNSENT = -1, -2
"""Lengths. A value is not sent if it is stored apart (TOAST) and is unchanged, or is no part of a deleted row's key."""
INSERTS, RETRACTS, TRUNCATES = range(3)

_NEW, _OLD_KEY, _OLD_ROW, _NULL_VALUE, _UNCHANGED_VALUE, _TEXT_VALUE = b"NKOnut"
_TAB, _NEWLINE, _BACKSLASH, _NULL_LETTER = b"\t\n\\N"
_CONTROL_LETTERS = int.from_bytes(b"btnvfr", "little")
"""The letters that stand for the bytes 8 to 13 after a backslash."""


@inline
def _row(cells: Longs, width: int, row: int) -> Longs:
    return longs_at(address_of(cells) + 16 * width * row)


def _read_tuple(data: Bytes, at: int, end: int, columns: int, slots: Longs, cells: Longs) -> int:
    """Lay the values that a tuple has over `cells`. Return where it ends, or -1 if it is damaged."""
    if end - at < 3 or read_int(data, at + 1, 2) != columns:
        return -1
    is_key, at = data[at] == _OLD_KEY, at + 3
    for column in range(columns):
        if at >= end:
            return -1
        kind, length, at = data[at], UNSENT, at + 1
        if kind == _TEXT_VALUE and end - at >= 4:
            length, at = read_int(data, at, 4), at + 4
            if not 0 <= length <= end - at:
                return -1
        elif kind == _NULL_VALUE:
            length = UNSENT if is_key else NULL
        elif kind != _UNCHANGED_VALUE:
            return -1
        if length != UNSENT and slots[column] >= 0:
            cells[2 * slots[column]], cells[2 * slots[column] + 1] = at, length
        at += max(length, 0)
    return at


def _is_same(data: Bytes, cells: Longs, one: int, other: int) -> bool:
    same, at = cells[2 * one + 1] == cells[2 * other + 1], 0
    while same and at < cells[2 * one + 1]:
        same = data[cells[2 * one] + at] == data[cells[2 * other] + at]
        at += 1
    return same


@kernel
def index_changes(
    data: Bytes,
    changes: Longs,
    count: int,
    columns: int,
    slots: Longs,
    keys: int,
    width: int,
    cells: Longs,
    actions: Bytes,
    causes: Longs,
    result: Longs,
) -> None:
    """A row's first `keys` cells are its key, and its last are the old key, if that differs.

    With no key, an update gives two rows. `causes` has each row's change. `result` is how many rows there are, or -1.
    """
    rows, old_key = 0, width - keys
    result[0] = -1
    for change in range(count):
        at, end = changes[CHANGE_WORDS * change + START], changes[CHANGE_WORDS * change + END]
        kind, at, row = data[at], at + TABLE_BYTES, _row(cells, width, rows)
        for cell in range(width):
            row[2 * cell], row[2 * cell + 1] = 0, UNSENT
        has_old = kind != INSERT and at < end and (data[at] == _OLD_ROW or (data[at] == _OLD_KEY and keys > 0))
        if kind == TRUNCATE:
            at, has_old = end, False
        elif has_old:
            at = _read_tuple(data, at, end, columns, slots, row)
        elif kind == DELETE or (kind == UPDATE and keys == 0):
            return
        if kind == UPDATE and keys == 0:
            actions[rows], causes[rows], rows = RETRACTS, change, rows + 1
            old, row = row, _row(cells, width, rows)
            for word in range(2 * width):
                row[word] = old[word]
        if kind != DELETE and kind != TRUNCATE:
            for word in range(2 * keys):
                row[2 * old_key + word] = row[word]
            if not 0 <= at < end or data[at] != _NEW:
                return
            at, has_moved = _read_tuple(data, at, end, columns, slots, row), False
            for key in range(keys):
                has_moved = has_moved or (has_old and not _is_same(data, row, key, old_key + key))
            for key in range(0 if has_moved else keys):
                row[2 * (old_key + key) + 1] = UNSENT
        if at != end:
            return
        actions[rows] = TRUNCATES if kind == TRUNCATE else RETRACTS if kind == DELETE else INSERTS
        causes[rows], rows = change, rows + 1
    result[0] = rows


def _unescaped(letter: int) -> int:
    for place in range(6):
        if letter == _CONTROL_LETTERS >> 8 * place & 0xFF:
            return 8 + place
    return letter


@kernel
def index_copied_rows(
    data: Bytes,
    bounds: Longs,
    count: int,
    columns: int,
    slots: Longs,
    width: int,
    cells: Longs,
    text: Bytes,
    result: Longs,
) -> None:
    """Read rows in COPY's text format. Cells point into `text`, which gets their values with no escapes."""
    to, result[0] = 0, -1
    for number in range(count):
        at, end, row = bounds[number], bounds[number + 1] - 1, _row(cells, width, number)
        if end < at or data[end] != _NEWLINE:
            return
        for column in range(columns):
            if at > end:
                return
            start, is_null = to, False
            while at < end and data[at] != _TAB:
                byte = data[at]
                if byte == _BACKSLASH:
                    at += 1
                    byte, is_null = _unescaped(data[at]), data[at] == _NULL_LETTER
                text[to] = byte
                at, to = at + 1, to + 1
            if slots[column] >= 0:
                row[2 * slots[column]], row[2 * slots[column] + 1] = start, NULL if is_null else to - start
            at += 1
        if at != end + 1:
            return
    result[0] = count


@kernel
def gather_cells(data: Bytes, count: int, starts: Longs, offsets: Longs, out: Bytes) -> None:
    for cell in range(count):
        copy_bytes(out, offsets[cell], data, starts[cell], offsets[cell + 1] - offsets[cell])


def text_of(data: pa.Buffer, cells: NDArray[np.int64]) -> pa.LargeBinaryArray:
    """Return one column's cells as an array. A value that was not sent is null."""
    starts, lengths, offsets = np.ascontiguousarray(cells[:, 0]), cells[:, 1], np.zeros(len(cells) + 1, np.int64)
    np.cumsum(np.maximum(lengths, 0), out=offsets[1:])
    out, valid = HOST.allocate(int(offsets[-1])), np.packbits(lengths >= 0, bitorder="little")
    HOST.launch(gather_cells, len(cells), data, len(cells), HOST.upload(starts), HOST.upload(offsets), out)
    return pa.Array.from_buffers(pa.large_binary(), len(cells), [HOST.upload(valid), HOST.upload(offsets), out])
