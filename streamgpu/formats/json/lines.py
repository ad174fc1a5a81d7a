"""Finds the lines of a chunk, on the device."""

from streamgpu.columns.column import WORD_BYTES
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.formats.json.staged_lines import LINE_TILE_BYTES, find_lines_staged
from streamgpu.formats.json.tokens import NEWLINE
from streamgpu.formats.json.vectors import block_between
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import BLOCK_THREADS, Bytes, Longs, count_ones, trailing_zeros
from streamgpu.primitives.lookback import new_progress

_BLOCK = 64
_SHORT_LINE = 32


@kernel
def find_lines(data: Bytes, size: int, count: Longs, starts: Longs, room: int) -> None:
    """On the CPU: count the newlines, and write 0 and then the place after each into `starts`.

    Writing stops when `room` words may not be enough.
    """
    starts[0], at, line = 0, 0, 1
    while at < size:
        bits = block_between(data, at, NEWLINE, NEWLINE)
        bits = bits if at + _BLOCK <= size else bits & (1 << size - at) - 1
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
        at += _BLOCK
    count[0] = line - 1


def line_starts(data: Buffer, size: int, stream: DeviceStream) -> tuple[Buffer, int]:
    """Return where each line starts, then where the last ends; and the count of lines. A line ends with a newline."""
    count, room = stream.allocate(WORD_BYTES), size // _SHORT_LINE + 2
    starts = _find(data, size, count, room, stream)
    (lines,) = stream.read(count)
    if lines + 2 > room:  # They are unusually short.
        starts = _find(data, size, count, lines + 2, stream)
    return starts, lines


def _find(data: Buffer, size: int, count: Buffer, room: int, stream: DeviceStream) -> Buffer:
    starts = stream.allocate(room * WORD_BYTES)
    if stream.device.is_gpu:
        tiles = -(-size // LINE_TILE_BYTES)
        progress = new_progress(tiles, stream)
        stream.launch(find_lines_staged, tiles * BLOCK_THREADS, data, size, progress, count, starts, room)
    else:
        stream.launch(find_lines, 1, data, size, count, starts, room)
    return starts
