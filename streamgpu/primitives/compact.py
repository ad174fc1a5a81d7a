"""Stream compaction: the places of the flags that are set, in order."""

from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    ALL_LANES,
    BLOCK_THREADS,
    ON_GPU,
    WARP_THREADS,
    Bytes,
    Longs,
    ballot,
    block_thread,
    count_ones,
    lane_index,
    thread_index,
)
from streamgpu.primitives.block import rank_among, scan_warps, warp_index
from streamgpu.primitives.lookback import new_progress, sum_before, take_tile

_FEW = 256
_ROUNDS = 16
_TILE = _ROUNDS * BLOCK_THREADS


def _list_tiles(rows: int, keep: Bytes, progress: Longs, indices: Longs, count: Longs) -> None:
    """A warp takes 32 neighbouring rows in each round, and a ballot both counts the kept ones and ranks them."""
    while True:
        tile = take_tile(progress)
        if tile * _TILE >= rows:
            break
        first = tile * _TILE + warp_index() * _ROUNDS * WARP_THREADS + lane_index()
        own, total = 0, 0
        for turn in range(_ROUNDS):
            row = first + turn * WARP_THREADS
            kept = row < rows and keep[row] != 0
            own |= int(kept) << turn
            total += count_ones(ballot(ALL_LANES, kept))
        at, whole = scan_warps(total)
        before = sum_before(progress, tile, whole)
        for turn in range(_ROUNDS):
            lanes = ballot(ALL_LANES, own >> turn & 1 != 0)
            if own >> turn & 1:
                indices[before + at + rank_among(lanes)] = first + turn * WARP_THREADS
            at += count_ones(lanes)
        if block_thread() == 0 and (tile + 1) * _TILE >= rows:
            count[0] = before + whole


@kernel
def list_kept(rows: int, keep: Bytes, progress: Longs, indices: Longs, count: Longs) -> None:
    if ON_GPU:  # noqa: SIM102 (only a test of ON_GPU alone is settled at compile time)
        if rows > _FEW:
            _list_tiles(rows, keep, progress, indices, count)
            return
    if thread_index() == 0:
        at = 0
        # Every row is written and only a kept one moves on, since a branch on `keep` would be mispredicted.
        for row in range(rows):
            indices[at] = row
            at += keep[row]
        count[0] = at


def kept_rows(keep: Buffer, rows: int, stream: DeviceStream) -> tuple[Buffer, int]:
    """Return the int64 indices of the rows whose byte is 1, and their count. Waits for the stream, at the end."""
    if rows == 0:
        return stream.allocate(0), 0
    tiles, indices, count = -(-rows // _TILE), stream.allocate(8 * rows), stream.allocate(8)
    stream.launch(list_kept, tiles * BLOCK_THREADS, rows, keep, new_progress(tiles, stream), indices, count)
    (kept,) = stream.read(count)
    return indices.slice(0, 8 * kept), kept
