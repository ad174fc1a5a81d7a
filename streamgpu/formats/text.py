"""Lines of text as one string column. The column points into the chunk, so no line is copied."""

import ctypes
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamgpu.columns.column import WORD_BYTES, WordColumn
from streamgpu.devices.base import DeviceStream
from streamgpu.devices.cpu import HOST
from streamgpu.formats.base import Rows
from streamgpu.formats.json.text import utf8_length
from streamgpu.formats.json.vectors import WIDTH, bytes_between
from streamgpu.formats.messages import Messages
from streamgpu.formats.options import ENCODING_ADVICE
from streamgpu.formats.rejects import Rejects
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, outline, trailing_zeros

_LINE_FEED, _RETURN = b"\n\r"
_FIRST_HIGH_BYTE = 0x80
_USUAL_LINE_BYTES = 48
"""There is room at first for lines of this mean length. Shorter ones take a second pass."""
_ROWS, _LINES, _LONGEST, _INVALID = range(4)


@outline
def _is_utf8(data: Bytes, at: int, stop: int) -> bool:
    while at < stop:
        length = 1 if data[at] < _FIRST_HIGH_BYTE else utf8_length(data, at, stop)
        if length == 0:
            return False
        at += length
    return True


@kernel
def split_lines(data: Bytes, size: int, base: int, room: int, views: Longs, lines: Longs, totals: Longs) -> None:
    """Serial, for the host. Write each line that is not empty as its address, counted from `base`, and its length.

    `lines` gets its number from 0, or the complement of that if it is not UTF-8. Only `room` rows are written, but all
    are counted. `data` ends with a line feed, and has `WIDTH` bytes to spare. NULs that start a line are left out.
    """
    rows = line = longest = invalid = start = 0
    high_until = 0
    for at in range(0, size, WIDTH):
        ends = bytes_between(data, at, _LINE_FEED, _LINE_FEED) & (1 << min(size - at, WIDTH)) - 1
        if bytes_between(data, at, _FIRST_HIGH_BYTE, 0xFF) != 0:
            high_until = at + WIDTH
        while ends != 0:
            stop = end = at + trailing_zeros(ends)
            ends &= ends - 1
            if stop > start and data[stop - 1] == _RETURN:
                stop -= 1
            while start < stop and data[start] == 0:
                start += 1
            if start < stop:
                if rows < room:
                    good = high_until <= start or _is_utf8(data, start, stop)
                    views[2 * rows], views[2 * rows + 1], lines[rows] = (
                        base + start,
                        stop - start,
                        line if good else ~line,
                    )
                    invalid += not good
                rows, longest = rows + 1, max(longest, stop - start)
            start, line = end + 1, line + 1
    totals[_ROWS], totals[_LINES], totals[_LONGEST], totals[_INVALID] = rows, line, longest, invalid


@dataclass(slots=True)
class TextRows:
    """The result of decoding a chunk of text, with a row for each line that is not empty."""

    column: WordColumn
    rejects: Rejects
    lines: Rows
    """The line of each row, from 0."""
    span: int
    """How many lines there were."""
    messages: Messages
    """The rows' bytes, in host memory."""


def decode_text(data: pa.Buffer, size: int, type: pa.DataType, max_record_bytes: int, stream: DeviceStream) -> TextRows:
    """`data` is from `stream.staging`, with padding after `size`. Only a binary `type` takes what is not UTF-8."""
    given = size
    if data[size - 1] != _LINE_FEED:
        ctypes.memset(data.address + size, _LINE_FEED, 1)
        size += 1
    uploaded = stream.upload(data)
    room, rows = 0, size // _USUAL_LINE_BYTES + 1
    while rows > room:
        room = rows
        views, numbers, totals = (HOST.allocate(words * WORD_BYTES) for words in (2 * room, room, 4))
        HOST.launch(split_lines, 1, data, size, uploaded.address, room, views, numbers, totals)
        rows, span, longest, invalid = HOST.read(totals)
    pairs, lines = HOST.download_array(views)[: 2 * rows].reshape(rows, 2), HOST.download_array(numbers)[:rows]
    rejects = Rejects(rows)
    if longest > max_record_bytes:
        overlong = np.flatnonzero(pairs[:, 1] > max_record_bytes)
        rejects.add(overlong, f"the record is larger than the limit of {max_record_bytes} bytes")
    if invalid:
        if type in (pa.string(), pa.large_string()):
            rejects.add(np.flatnonzero(lines < 0), f"the line is not UTF-8; {ENCODING_ADVICE}")
        lines = np.maximum(lines, ~lines)
    column = WordColumn(type, stream.upload(views.slice(0, 2 * rows * WORD_BYTES)), None, (uploaded,))
    return TextRows(column, rejects, lines, span, Messages(data, given, pairs[:, 0] - uploaded.address, pairs[:, 1]))
