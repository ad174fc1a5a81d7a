"""Finds the records of a line that holds several, as in {"a":1}{"a":2}, or has NULs around them. For the host.

A writer that forgets the line end leaves the first. A log that was truncated under its writer has the second.
"""

import numpy as np
import pyarrow as pa

from streamgpu.devices.cpu import HOST
from streamgpu.formats.base import Rows
from streamgpu.formats.json.lists import bracket_end
from streamgpu.formats.json.tokens import OPEN_OBJECT, RETURN, SPACE, TAB
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, inline

_GAP = 1 | 1 << TAB | 1 << RETURN | 1 << SPACE
_HOLE = 4
"""So many NULs end a record that a crash cut short. Text in UTF-32 has runs of three."""


@inline
def _past_gap(data: Bytes, at: int, end: int) -> int:
    while at < end and data[at] <= SPACE and _GAP >> data[at] & 1:
        at += 1
    return at


@inline
def _hole(data: Bytes, at: int, end: int) -> int:
    run = 0
    while at < end and run < _HOLE:
        run = run + 1 if data[at] == 0 else 0
        at += 1
    return at - _HOLE if run == _HOLE else end


@kernel
def split_json_lines(data: Bytes, count: int, spans: Longs, room: int, pieces: Longs, total: Longs) -> None:
    """`spans` has each line's start and end. Each piece is its line, its start and its length. Blank lines have one."""
    for line in range(count):
        at, end = _past_gap(data, spans[2 * line], spans[2 * line + 1]), spans[2 * line + 1]
        hole = -1
        while True:
            hole = hole if hole > at else _hole(data, at, end)
            stop = bracket_end(data, at, hole) if at < hole and data[at] == OPEN_OBJECT else -1
            following = _past_gap(data, stop, hole) if stop >= 0 else at
            if stop < 0 or (following < hole and data[following] != OPEN_OBJECT):
                stop = hole  # What follows may be the rest of a damaged record, so it all stays one.
            if total[0] < room:
                pieces[3 * total[0]], pieces[3 * total[0] + 1], pieces[3 * total[0] + 2] = line, at, stop - at
            total[0] += 1
            at = _past_gap(data, stop, end)
            if at >= end:
                break


def split_lines(data: pa.Buffer, starts: Rows, ends: Rows) -> tuple[Rows, Rows, Rows]:
    """Return for each record which of the lines it is on, its start and its length."""
    spans, room = HOST.upload(np.column_stack((starts, ends))), 2 * len(starts)
    while True:
        pieces, total = np.empty((room, 3), np.int64), HOST.write([0])
        HOST.launch(split_json_lines, 1, data, len(starts), spans, room, pa.py_buffer(pieces), total)
        (count,) = HOST.read(total)
        if count <= room:
            return pieces[:count, 0], pieces[:count, 1], pieces[:count, 2]
        room = count
