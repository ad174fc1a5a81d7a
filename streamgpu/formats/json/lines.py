"""Finds the lines of a chunk on the CPU. A GPU finds them as it decodes them."""

import ctypes

import pyarrow as pa

from streamgpu.columns.column import WORD_BYTES
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.devices.cpu import HOST
from streamgpu.formats.json.tokens import NEWLINE, RETURN
from streamgpu.formats.json.vectors import BLOCK, block_between
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, count_ones, inline, shift_right, trailing_zeros

_SHORT_LINE = 32

_memchr = ctypes.CDLL(None).memchr
_memchr.argtypes, _memchr.restype = [ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t], ctypes.c_void_p


@inline
def _end_lines_in_block(data: Bytes, at: int, size: int) -> None:
    lone = block_between(data, at, RETURN, RETURN)
    if lone != 0:
        lone &= ~block_between(data, at + 1, NEWLINE, NEWLINE) & shift_right(-1, max(BLOCK - (size - at), 0))
    while lone != 0:
        data[at + trailing_zeros(lone)] = NEWLINE
        lone &= lone - 1


@kernel
def replace_lone_returns(data: Bytes, size: int) -> None:
    data[size] = 0
    for at in range(0, size, BLOCK):
        _end_lines_in_block(data, at, size)


def end_lines_at_returns(data: pa.Buffer, size: int) -> None:
    """On the host, put a newline in place of each return that none follows. `data` has two blocks to spare."""
    if _memchr(data.address, RETURN, size):
        HOST.launch(replace_lone_returns, 1, data, size)


@kernel
def find_lines(data: Bytes, size: int, count: Longs, starts: Longs, room: int, returns_end_lines: int) -> None:
    """Count the newlines, and write 0 and then the place after each into `starts`.

    Writing stops when `room` words may not be enough.
    """
    starts[0], at, line = 0, 0, 1
    while at < size:
        if returns_end_lines:
            _end_lines_in_block(data, at, size)
        bits = block_between(data, at, NEWLINE, NEWLINE)
        bits = bits if at + BLOCK <= size else bits & (1 << size - at) - 1
        index, line = line, line + count_ones(bits)
        if line < room:
            # Whether a block has a newline cannot be predicted, so write one anyway, for the next to replace.
            starts[index] = at + trailing_zeros(bits) + 1
            index += 1
            bits &= bits - 1
            while bits != 0:
                starts[index] = at + trailing_zeros(bits) + 1
                index += 1
                bits &= bits - 1
        at += BLOCK
    count[0] = line - 1


def line_starts(data: Buffer, size: int, stream: DeviceStream, returns_end_lines: bool = False) -> tuple[Buffer, int]:
    """Return where each line starts, then where the last ends; and the count of lines. A line ends with a newline.

    With `returns_end_lines`, the same pass over the text does what `end_lines_at_returns` does.
    """
    count, room = stream.allocate(WORD_BYTES), size // _SHORT_LINE + 2
    while True:
        starts = stream.allocate(room * WORD_BYTES)
        stream.launch(find_lines, 1, data, size, count, starts, room, int(returns_end_lines))
        (lines,) = stream.read(count)
        if lines + 2 <= room:
            return starts, lines
        room = lines + 2  # They are unusually short.
