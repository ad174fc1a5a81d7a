"""Finds the lines of a chunk on a GPU, in one launch that reads the text once."""

from streamgpu.formats.json.scan import HIGH_BITS, ONES
from streamgpu.formats.json.tokens import NEWLINE
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    BLOCK_THREADS,
    Bytes,
    Longs,
    barrier,
    block_thread,
    count_ones,
    inline,
    load16,
    longs_at,
    shared,
    shift_right,
    uint16s_at,
)
from streamgpu.primitives.block import scan_block
from streamgpu.primitives.lookback import sum_before, take_tile

_LOADS = 16
"""Of 16 bytes each, by each thread for a tile."""
_RUN_WORDS = _LOADS // 4
LINE_TILE_BYTES = 16 * _LOADS * BLOCK_THREADS
_MARK_BYTES = LINE_TILE_BYTES // 8
_GATHER = 0x0002040810204081
"""Multiplying by it brings the highest bit of each byte into the top byte."""


@inline
def _other_bytes(word: int) -> int:
    """A bit for each of a word's 8 bytes that is not a newline."""
    return shift_right((((word & ~HIGH_BITS ^ NEWLINE * ONES) + ~HIGH_BITS | word) & HIGH_BITS) * _GATHER, 56)


@kernel
def find_lines_staged(data: Bytes, size: int, progress: Longs, count: Longs, starts: Longs, room: int) -> None:
    """As `find_lines`. `data` is aligned to 16, and padded.

    Neighbouring threads load neighbouring text, and leave a bit for each byte in shared memory. Then each thread takes
    a run of those bits, and a scan over the block and a look-back over the tiles number its lines.
    """
    memory = shared(_MARK_BYTES)
    while True:
        tile = take_tile(progress)
        first = tile * LINE_TILE_BYTES
        if first >= size:
            break
        pieces, left = uint16s_at(memory), size - first
        for load in range(_LOADS):
            piece, others = load * BLOCK_THREADS + block_thread(), -1
            if 16 * piece < left:
                low, high = load16(data, first + 16 * piece)
                others = _other_bytes(low) | _other_bytes(high) << 8
            pieces[piece] = others
        if left < LINE_TILE_BYTES and left // 16 % BLOCK_THREADS == block_thread():
            pieces[left // 16] |= -1 << left % 16  # What follows the chunk's end is no newline.
        barrier()
        marks, word, lines = longs_at(memory), _RUN_WORDS * block_thread(), 0
        for each in range(_RUN_WORDS):
            lines += count_ones(~marks[word + each])
        line, whole = scan_block(lines, True)
        before = sum_before(progress, tile, whole)
        line, bits = line + before, ~marks[word]
        stop = line + lines if line + lines < room else 0
        while line < stop:
            while bits == 0:
                word += 1
                bits = ~marks[word]
            line += 1
            starts[line] = first + 64 * word + count_ones(bits ^ bits - 1)
            bits &= bits - 1
        if block_thread() == 0 and first + LINE_TILE_BYTES >= size:
            count[0], starts[0] = before + whole, 0
