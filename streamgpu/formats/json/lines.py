"""Finds the lines of a chunk, on the device."""

from streamgpu.columns.column import WORD_BYTES
from streamgpu.columns.scan import prefix_sums, read_total
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.formats.json.lists import equal_bytes
from streamgpu.formats.json.tokens import NEWLINE
from streamgpu.formats.json.vectors import WIDTH, bytes_between
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    ON_GPU,
    Bytes,
    Longs,
    address_of,
    count_ones,
    inline,
    longs_at,
    thread_count,
    thread_index,
    trailing_zeros,
)

_BLOCK = 64
_SHORT_LINE = 32
_GPU_TILE = 4 * _BLOCK
_GPU_TILES = 4096
"""So many counts take two launches to add up, and any more take three."""


@kernel
def mark_newlines(words: int, data: Longs, marks: Bytes) -> None:
    """Set a bit for each newline. Neighbouring threads read neighbouring words, which a GPU fetches as one."""
    for at in range(thread_index(), words, thread_count()):
        marks[at] = equal_bytes(data[at], NEWLINE)


@inline
def _newlines(data: Bytes, at: int, stop: int) -> int:
    """A bit for each newline in the block at `at` that is before `stop`."""
    if ON_GPU:
        bits = longs_at(address_of(data))[at >> 6]
    else:
        bits = bytes_between(data, at, NEWLINE, NEWLINE) | bytes_between(data, at + WIDTH, NEWLINE, NEWLINE) << WIDTH
    return bits if at + _BLOCK <= stop else bits & (1 << stop - at) - 1


@kernel
def find_lines(data: Bytes, size: int, tile: int, before: Longs, counts: Longs, starts: Longs, room: int) -> None:
    """Count each tile's newlines, and write the place after each into `starts`, from its second word on.

    `before` has the count ahead of each tile, or is None for zeros. Writing stops when `room` words may not be enough.
    On a GPU, `data` is the marks from `mark_newlines`.
    """
    first = thread_index() * tile
    if first == 0 and room > 0:
        starts[0] = 0
    while first < size:
        at, stop = first, min(first + tile, size)
        line = ahead = 1 + (before[first // tile] if address_of(before) != 0 else 0)
        while at < stop:
            bits = _newlines(data, at, stop)
            index, line = line, line + count_ones(bits)
            if line < room:
                if not ON_GPU:
                    # Whether a block has a newline cannot be predicted, so write one anyway, for the next to replace.
                    starts[index] = at + trailing_zeros(bits) + 1
                    index += 1
                    bits &= bits - 1
                while bits != 0:
                    starts[index] = at + trailing_zeros(bits) + 1
                    index += 1
                    bits &= bits - 1
            at += _BLOCK
        counts[first // tile] = line - ahead
        first += thread_count() * tile


def line_starts(data: Buffer, size: int, stream: DeviceStream) -> tuple[Buffer, int]:
    """Return where each line starts, then `size`; and the count of lines. `data[:size]` must end with a newline."""
    tile = size
    if stream.device.is_gpu:
        blocks = -(-size // _BLOCK)
        tile, words = max(_GPU_TILE, -(-blocks // _GPU_TILES) * _BLOCK), blocks * _BLOCK // WORD_BYTES
        marks = stream.allocate(words)
        stream.launch(mark_newlines, words, words, data, marks)
        data = marks
    tiles = -(-size // tile)
    counts, before = stream.allocate(tiles * WORD_BYTES), None
    # One tile need not be counted first, unless its lines are unusually short.
    room = size // _SHORT_LINE if tiles == 1 else 0
    starts = stream.allocate(room * WORD_BYTES)
    stream.launch(find_lines, tiles, data, size, tile, None, counts, starts, room)
    if tiles == 1:
        (lines,) = stream.read(counts)
    else:
        before = prefix_sums(counts, tiles, stream)
        lines = read_total(before, tiles, stream)
    if lines + 2 > room:
        starts = stream.allocate((lines + 2) * WORD_BYTES)
        stream.launch(find_lines, tiles, data, size, tile, before, counts, starts, lines + 2)
    return starts, lines
