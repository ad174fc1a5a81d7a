"""Finds where CSV records end, and which are malformed, so that Arrow is only given those that it cannot misread.

A quote opens a cell only at the cell's start; elsewhere it is text. The cell must close just before a delimiter or a
line end. If it does not, the quote was a stray one, and its record ends with the line that the quote is on.
A line ends with LF, CRLF or a lone CR.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamgpu.devices.cpu import HOST
from streamgpu.formats.base import Rows
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, count_ones, inline, load8, trailing_zeros

LINE_FEED, RETURN, QUOTE = b'\n\r"'

WELL_FORMED, STRAY_QUOTE, EXTRA_LINE = range(3)

# The words that describe a record. FAULT_CELL counts from 0; END and LINES from the start of the scan.
END, LINES, CELLS, FAULT, FAULT_CELL = range(5)
RECORD_WORDS = 5
# The scanner's state is those words, for the record that it is in, and then these.
_QUOTED, _RETREAT, _RETREAT_LINES, _AT, _COUNT, _NO_QUOTING = range(5, 11)
_STATE_WORDS = 11

_LOOK_AHEAD = len(b'"\r\n')
_UNFINISHED = -1
_EACH_BYTE = 0x0101010101010101
_LOW_BITS = 0x7F7F7F7F7F7F7F7F


@inline
def _matches(word: int, byte: int) -> int:
    """Set the top bit of each of the word's bytes that equals `byte`."""
    difference = word ^ (byte * _EACH_BYTE)
    return ~(((difference & _LOW_BITS) + _LOW_BITS) | difference | _LOW_BITS)


@inline
def _next_mark(data: Bytes, at: int, size: int, delimiter: int) -> tuple[int, int]:
    """Return the place of the next quote, return or line feed, or else `size`, and the delimiters before it."""
    delimiters = 0
    while at + 8 <= size:
        word = load8(data, at)
        marks = _matches(word, QUOTE) | _matches(word, LINE_FEED) | _matches(word, RETURN)
        if marks != 0:
            return at + (trailing_zeros(marks) >> 3), delimiters + count_ones(
                _matches(word, delimiter) & (marks - 1) & ~marks
            )
        delimiters += count_ones(_matches(word, delimiter))
        at += 8
    while at < size and data[at] != QUOTE and data[at] != LINE_FEED and data[at] != RETURN:
        delimiters += data[at] == delimiter
        at += 1
    return at, delimiters


@inline
def _ends_line(data: Bytes, at: int, size: int) -> bool:
    return at == size or data[at] == LINE_FEED or data[at] == RETURN


@inline
def _note_fault(state: Longs, fault: int) -> None:
    if state[FAULT] != STRAY_QUOTE:
        state[FAULT], state[FAULT_CELL] = fault, state[CELLS] - 1


@inline
def _scan_record(data: Bytes, at: int, size: int, base: int, last: int, delimiter: int, state: Longs) -> int:
    """Return the record's end, counted from `base`. If it needs more data, leave in `_AT` the place to go on from."""
    while True:
        at, delimiters = _next_mark(data, at, size, delimiter)
        if not state[_QUOTED]:
            state[CELLS] += delimiters
        if not last and at + _LOOK_AHEAD > size and (at == size or data[at] != LINE_FEED):
            state[_AT] = at
            return _UNFINISHED
        byte = data[at] if at < size else LINE_FEED
        if byte == RETURN and (at + 1 == size or data[at + 1] != LINE_FEED):
            byte = LINE_FEED
        if not state[_QUOTED]:
            if byte == LINE_FEED:
                state[LINES] += 1
                return base + min(at + 1, size)
            opens = byte == QUOTE and not state[_NO_QUOTING] and state[FAULT] != STRAY_QUOTE
            if opens and (base + at == state[END] or data[at - 1] == delimiter):
                state[_QUOTED], state[_RETREAT] = 1, 0
        elif byte == LINE_FEED and at < size:
            state[LINES] += 1
            if not state[_RETREAT]:
                state[_RETREAT], state[_RETREAT_LINES] = base + at + 1, state[LINES]
        elif byte == QUOTE and at + 1 < size and data[at + 1] == QUOTE:
            at += 1
        elif byte == QUOTE and at + 2 < size and data[at + 1] == delimiter and data[at + 2] == QUOTE:
            # One quoted cell after another: a short cut that halves the work where every cell is quoted.
            state[CELLS] += 1
            state[_RETREAT] = 0
            at += 2
        elif byte != RETURN:
            state[_QUOTED] = 0
            if at == size or not (_ends_line(data, at + 1, size) or data[at + 1] == delimiter):
                _note_fault(state, STRAY_QUOTE)
                if state[_RETREAT]:
                    state[LINES] = state[_RETREAT_LINES]
                    return state[_RETREAT]
        at = min(at + 1, size)


@kernel
def scan_records(
    data: Bytes, size: int, base: int, last: int, delimiter: int, state: Longs, capacity: int, records: Longs
) -> None:
    """Serial, for the host. `data` starts `base` bytes into the scan, and `last` says that nothing follows it.

    Word `w` of record `r` is `records[w * capacity + r]`.
    """
    at, count = state[_AT], 0
    while count < capacity and state[END] < base + size:
        end = _scan_record(data, at, size, base, last, delimiter, state)
        if end == _UNFINISHED:
            break
        state[END] = end
        for word in range(RECORD_WORDS):
            records[word * capacity + count] = state[word]
        state[CELLS], state[FAULT] = 1, WELL_FORMED
        at, count = end - base, count + 1
    state[_COUNT] = count


@kernel
def scan_messages(data: Bytes, bounds: Longs, count: int, delimiter: int, state: Longs, records: Longs) -> None:
    """Like `scan_records`, for records whose bounds are known. So a stray quote cannot reach into the next record."""
    for row in range(count):
        state[END], state[CELLS], state[FAULT] = bounds[row], 1, WELL_FORMED
        if _scan_record(data, bounds[row], bounds[row + 1], 0, 1, delimiter, state) < bounds[row + 1]:
            _note_fault(state, EXTRA_LINE)
        state[END], state[LINES] = bounds[row + 1], row + 1
        for word in range(RECORD_WORDS):
            records[word * count + row] = state[word]


@dataclass(slots=True)
class CsvRecords:
    """Whole records, blank lines included. Of one overlong record, `data` may be only the start."""

    data: pa.Buffer
    words: Rows
    """`words[END]`, `words[LINES]` and so on have a value for each record."""


class Scanner:
    """The finder of record boundaries in CSV text. The text starts with a record, and is given a piece at a time."""

    def __init__(self, delimiter: str, quoting: bool = True) -> None:
        self._delimiter = ord(delimiter)
        self._state = np.zeros(_STATE_WORDS, np.int64)
        self._state[CELLS], self._state[_NO_QUOTING] = 1, not quoting
        self._base = 0

    def scan(self, data: pa.Buffer, last: bool, capacity: int) -> Rows:
        """Return the words of up to `capacity` records. After the first piece, `capacity` must be 1."""
        records = HOST.allocate(RECORD_WORDS * capacity * 8)
        state = pa.py_buffer(self._state)
        HOST.launch(scan_records, 1, data, data.size, self._base, int(last), self._delimiter, state, capacity, records)
        return HOST.download_array(records).reshape(RECORD_WORDS, capacity)[:, : self._state[_COUNT]]

    def advance(self) -> int:
        """After a piece in which no record ended: return how far into it the next piece must start."""
        step = int(self._state[_AT]) - 1  # One byte is seen again, to tell whether a quote starts its cell.
        self._base += step
        self._state[_AT] = 1
        return step


def scan_each(lines: pa.LargeBinaryArray, delimiter: str) -> CsvRecords:
    """Scan an unsliced array in which each value is one record with its line end. Each counts as one line."""
    _, bounds, data = lines.buffers()
    records, state = HOST.allocate(RECORD_WORDS * len(lines) * 8), pa.py_buffer(np.zeros(_STATE_WORDS, np.int64))
    HOST.launch(scan_messages, 1, data, bounds, len(lines), ord(delimiter), state, records)
    return CsvRecords(data[: lines.total_values_length], HOST.download_array(records).reshape(RECORD_WORDS, len(lines)))
