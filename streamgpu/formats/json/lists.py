"""Finds the elements of a column of well-formed arrays, on the host. They are then decoded as records are."""

import numpy as np

from streamgpu.columns.column import WORD_BYTES
from streamgpu.devices.base import Buffer
from streamgpu.devices.cpu import HOST
from streamgpu.formats.base import Rows
from streamgpu.formats.json.scan import next_byte, skip_plain
from streamgpu.formats.json.tokens import (
    BACKSLASH,
    CLOSE_ARRAY,
    CLOSE_OBJECT,
    COMMA,
    OPEN_ARRAY,
    OPEN_OBJECT,
    QUOTE,
    span,
)
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, address_of, inline


@inline
def _element_end(data: Bytes, at: int, size: int) -> int:
    """The place of the comma or bracket that follows the element."""
    depth = 0
    while True:
        byte = data[at]
        if byte == QUOTE:
            at += 1
            while data[at] != QUOTE:
                at = skip_plain(data, at + 1 + (data[at] == BACKSLASH), size)
        elif (depth == 0) & ((byte == COMMA) | (byte == CLOSE_ARRAY)):
            return at
        depth += ((byte == OPEN_ARRAY) | (byte == OPEN_OBJECT)) - ((byte == CLOSE_ARRAY) | (byte == CLOSE_OBJECT))
        at += 1


@kernel
def split_json_arrays(
    data: Bytes, size: int, rows: int, tokens: Longs, valid: Bytes, offsets: Longs, starts: Longs, lengths: Longs
) -> None:
    """With `starts` None, it only counts the elements into `offsets`."""
    count = offsets[0] = 0
    for row in range(rows):
        if valid[row] != 0:
            at, byte = next_byte(data, span(tokens[row])[0] + 1, size)
            while byte != CLOSE_ARRAY:
                stop = _element_end(data, at, size)
                if address_of(starts) != 0:
                    starts[count], lengths[count] = at, stop - at
                count += 1
                at, byte = stop + 1, data[stop]
        offsets[row + 1] = count


def split_arrays(data: Buffer, rows: int, tokens: Buffer, valid: Buffer) -> tuple[Rows, Buffer, Buffer]:
    """Return the lists' offsets, and each element's start and length."""
    offsets = np.zeros(rows + 1, np.int64)
    given = data, data.size, rows, tokens, valid, HOST.upload(offsets)
    HOST.launch(split_json_arrays, rows, *given, None, None)
    count = int(offsets[-1])
    starts, lengths = HOST.allocate(count * WORD_BYTES), HOST.allocate(count * WORD_BYTES)
    HOST.launch(split_json_arrays, count, *given, starts, lengths)
    return offsets, starts, lengths
