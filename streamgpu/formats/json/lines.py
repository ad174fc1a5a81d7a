"""Finds the lines of a chunk on the CPU. A GPU finds them as it decodes them."""

from streamgpu.columns.column import WORD_BYTES
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.formats.json.tokens import NEWLINE
from streamgpu.formats.json.vectors import block_between
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, count_ones, trailing_zeros

_BLOCK = 64
_SHORT_LINE = 32


@kernel
def find_lines(data: Bytes, size: int, count: Longs, starts: Longs, room: int) -> None:
    """Count the newlines, and write 0 and then the place after each into `starts`.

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
    while True:
        starts = stream.allocate(room * WORD_BYTES)
        stream.launch(find_lines, 1, data, size, count, starts, room)
        (lines,) = stream.read(count)
        if lines + 2 <= room:
            return starts, lines
        room = lines + 2  # They are unusually short.
