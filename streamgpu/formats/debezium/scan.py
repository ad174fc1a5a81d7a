"""Host kernels for what nearly every event needs, where Arrow or NumPy would make several passes."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.devices.cpu import HOST
from streamgpu.formats.json.tokens import DOT, MINUS, ZERO
from streamgpu.formats.messages import Messages
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, below, load8

_WORD_DIGITS = 18


@kernel
def match_starts(rows: int, data: Bytes, starts: Longs, lengths: Longs, start: Bytes, size: int, found: Bytes) -> None:
    """`size` is 8 at least."""
    for row in range(rows):
        different = 1
        if lengths[row] >= size:
            different = load8(data, starts[row] + size - 8) ^ load8(start, size - 8)
            for at in range(0, size - 8, 8):
                different |= load8(data, starts[row] + at) ^ load8(start, at)
        found[row] = different == 0


def starts_with(messages: Messages, start: bytes) -> NDArray[np.bool_]:
    assert len(start) >= 8
    found = np.empty(len(messages), np.bool_)
    places = (HOST.upload(np.ascontiguousarray(each, np.int64)) for each in (messages.starts, messages.lengths))
    HOST.launch(
        match_starts, 1, len(messages), messages.data, *places, HOST.upload(start), len(start), HOST.upload(found)
    )
    return found


@kernel
def read_plain_decimals(
    rows: int, offsets: Longs, data: Bytes, scale: int, limit: int, out: Longs, read: Bytes
) -> None:
    """Digits, perhaps with a minus and with a point among them, become two words if they are below `limit`."""
    for row in range(rows):
        at, stop = offsets[row], offsets[row + 1]
        negative = at < stop and data[at] == MINUS
        first, value, others, point = at + negative, 0, 0, stop - 1
        for at in range(first, stop):
            is_digit = below(data[at] - ZERO, 10)
            value = 10 * value + data[at] - ZERO if is_digit else value
            others, point = others + (not is_digit), point if is_digit else at
        zeros = scale - (stop - 1 - point)
        good = (first < stop) & (zeros >= 0) & (stop - first - others + zeros <= _WORD_DIGITS)
        good &= others == 0 or (others == 1 and data[point] == DOT and first < point < stop - 1)
        for _ in range(zeros * good):
            value *= 10
        read[row] = good & (value < limit)
        value = -value if negative else value
        out[2 * row], out[2 * row + 1] = value, value >> 63


def plain_decimals(text: pa.Array, column: pa.DataType) -> pa.Array | None:
    """Return the values, if all are short and plain, and the column is a decimal that holds them."""
    if not pa.types.is_decimal128(column):
        return None
    rows, large = len(text), text.cast(pa.large_binary())
    _, offsets, data = large.buffers()
    values, read = HOST.allocate(16 * rows), np.empty(rows, np.bool_)
    given = offsets.slice(8 * large.offset), data, column.scale, 10 ** min(column.precision, _WORD_DIGITS)
    HOST.launch(read_plain_decimals, 1, rows, *given, values, HOST.upload(read))
    decimals = pa.Array.from_buffers(column, rows, [pa.py_buffer(np.packbits(read, bitorder="little")), values])
    return decimals if decimals.is_valid().equals(text.is_valid()) else None
