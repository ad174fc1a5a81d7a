"""Finds and decodes the lines of a chunk on a GPU, in one launch that reads the text once.

A block takes a tile of the text, and the lines that end in it. Neighbouring threads copy neighbouring pieces to shared
memory, and leave a bit there for each byte. A scan over the block and a look-back over the tiles number the newlines.
Then each thread decodes a line.
"""

from streamgpu.formats.json.scan import HIGH_BITS, ONES
from streamgpu.formats.json.staged_records import SLACK_BYTES, decode_record, stage_layout
from streamgpu.formats.json.tokens import NEWLINE
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    BLOCK_THREADS,
    Bytes,
    Longs,
    UInt16s,
    address_after,
    barrier,
    block_thread,
    bytes_at,
    count_ones,
    inline,
    leading_zeros,
    load16,
    longs_at,
    shared,
    shift_right,
    store16,
    uint16s_at,
)
from streamgpu.primitives.block import scan_block
from streamgpu.primitives.lookback import sum_before, take_tile

_LOADS = 8
"""Of 16 bytes each, by each thread for a tile. So a thread's run of marks is two words."""
TILE_BYTES = 16 * _LOADS * BLOCK_THREADS
BACK_BYTES = 256
"""How much text before a tile is staged with it, for its first line."""
_STAGE_BYTES = BACK_BYTES + TILE_BYTES + SLACK_BYTES
_MARK_BYTES = TILE_BYTES // 8
_RING = 2 * BLOCK_THREADS
_RING_BYTES = 8 * _RING
_GATHER = 0x0002040810204081
"""Multiplying by it brings the highest bit of each byte into the top byte."""


@inline
def _other_bytes(word: int) -> int:
    """A bit for each of a word's 8 bytes that is not a newline."""
    return shift_right((((word & ~HIGH_BITS ^ NEWLINE * ONES) + ~HIGH_BITS | word) & HIGH_BITS) * _GATHER, 56)


@inline
def _stage_piece(data: Bytes, first: int, at: int, tile: Bytes) -> int:
    """Copy 16 bytes, and return a bit for each that is not a newline."""
    low, high = load16(data, first + at)
    store16(tile, at, low, high)
    return _other_bytes(low) | _other_bytes(high) << 8


@inline
def _stage_tile(data: Bytes, size: int, first: int, tile: Bytes, marks: UInt16s) -> None:
    """It also stages the margins, before and after. What follows the chunk's end is marked as no newline."""
    left, margin = size - first, 16 * block_thread() - BACK_BYTES
    if left >= TILE_BYTES:  # With no branch between them, a thread's loads are all under way at once.
        for load in range(_LOADS):
            piece = load * BLOCK_THREADS + block_thread()
            marks[piece] = _stage_piece(data, first, 16 * piece, tile)
    else:
        for at in range(16 * block_thread(), TILE_BYTES, 16 * BLOCK_THREADS):
            others = _stage_piece(data, first, at, tile) if at < left + SLACK_BYTES else 0
            marks[at >> 4] = others | -1 << min(max(left - at, 0), 16)
    if margin < SLACK_BYTES:
        margin += TILE_BYTES * (margin >= 0)
        if -first <= margin < left + SLACK_BYTES:
            _stage_piece(data, first, margin, tile)


@inline
def _last_newline(data: Bytes, before: int) -> int:
    """Its place, or -1. `before` is a multiple of 16."""
    while before > 0:
        before -= 16
        low, high = load16(data, before)
        newlines = (_other_bytes(low) | _other_bytes(high) << 8) ^ 0xFFFF
        if newlines != 0:
            return before + 63 - leading_zeros(newlines)
    return -1


@kernel
def decode_json_lines(
    data: Bytes,
    size: int,
    room: int,
    progress: Longs,
    count: Longs,
    max_bytes: int,
    table: Longs,
    work: Longs,
    learned: Bytes,
    stride: int,
    values: Longs,
    valid: Bytes,
    keep: Bytes,
    control: Longs,
    faults: Longs,
) -> None:
    """Count the lines, and decode the first `room` of them. `data` is aligned to 16, and has padding after `size`."""
    stage, marks, ends = bytes_at(shared(_STAGE_BYTES)), shared(_MARK_BYTES), longs_at(shared(_RING_BYTES))
    chunk, out = (data, max_bytes, table, stage_layout(learned), work), (stride, values, valid, keep, control, faults)
    while True:
        tile = take_tile(progress)
        first = tile * TILE_BYTES
        if first >= size:
            break
        _stage_tile(data, size, first, bytes_at(address_after(stage, BACK_BYTES)), uint16s_at(marks))
        barrier()

        low, high = load16(longs_at(marks), 16 * block_thread())
        bits, later_bits, run = ~low, ~high, first + 128 * block_thread()
        line, lines = scan_block(count_ones(bits) + count_ones(later_bits), True)
        if block_thread() == BLOCK_THREADS - 1 and lines > 0:
            ends[_RING - 1] = _last_newline(data, first)
        before = sum_before(progress, tile, lines)
        if block_thread() == 0 and first + TILE_BYTES >= size:
            count[0] = before + lines

        # In each round the threads put the next lines' ends in a ring, and then take a line each.
        for done in range(0, min(lines, room - before), BLOCK_THREADS):
            while bits | later_bits != 0 and line < done + BLOCK_THREADS:
                if bits == 0:
                    bits, later_bits, run = later_bits, 0, run + 64
                ends[line & _RING - 1] = run + count_ones(bits ^ bits - 1) - 1
                bits, line = bits & bits - 1, line + 1
            barrier()
            own = done + block_thread()
            if own < min(lines, room - before):
                start, end, origin = ends[own - 1 & _RING - 1] + 1, ends[own & _RING - 1], first - BACK_BYTES
                decode_record(before + own, start, end, True, start >= origin, stage, origin, chunk, out)
            barrier()
