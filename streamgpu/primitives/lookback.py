"""Gives each tile of a GPU's launch the sum of the tiles before it, in that same launch: a decoupled look-back.

A block publishes its tile's own total at once, and then adds up those of earlier tiles until it meets one that has
published its running sum. It cannot hang, in whatever order blocks start: tiles are handed out by a counter, so every
earlier tile belongs to a block that is running, and that block publishes before it waits for anything.

`progress` is the counter, and then two words for each tile. Each has half of the sum, above a copy of its status. A
reader takes them when the two agree, so no fence is needed.
"""

from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.lang import (
    ALL_LANES,
    WARP_THREADS,
    Longs,
    atomic_add,
    atomic_load,
    atomic_store,
    ballot,
    barrier,
    block_thread,
    inline,
    lane_index,
    longs_at,
    shared,
    shift_right,
    trailing_zeros,
    warp_barrier,
)
from streamgpu.primitives.block import warp_sum

_PENDING, _OWN_TOTAL, _RUNNING_SUM = range(3)
_STATUS = 3
_UPPER_HALF = -1 << 32


def new_progress(tiles: int, stream: DeviceStream) -> Buffer | None:
    """Return `progress` for one launch, or None on the CPU."""
    return stream.filled(16 * (tiles + 1)) if stream.device.is_gpu else None


@inline
def take_tile(progress: Longs) -> int:
    """Return the block's next tile, which may be past the last. It is a barrier too."""
    taken = longs_at(shared(8))
    barrier()
    if block_thread() == 0:
        taken[0] = atomic_add(progress, 0, 1)
    barrier()
    return taken[0]


@inline
def _publish(progress: Longs, tile: int, status: int, value: int) -> None:
    atomic_store(progress, 2 * tile + 2, value << 32 | status)
    atomic_store(progress, 2 * tile + 3, value & _UPPER_HALF | status)


@inline
def _await(progress: Longs, tile: int) -> tuple[int, int]:
    while True:
        low, high = atomic_load(progress, 2 * tile + 2), atomic_load(progress, 2 * tile + 3)
        if low & _STATUS != _PENDING and low & _STATUS == high & _STATUS:
            return low & _STATUS, high & _UPPER_HALF | shift_right(low, 32)


@inline
def sum_before(progress: Longs, tile: int, total: int) -> int:
    """Return the sum of the earlier tiles' totals. The whole block calls it, once for each tile that it takes."""
    found = longs_at(shared(8))
    if block_thread() < WARP_THREADS:
        if lane_index() == 0:
            _publish(progress, tile, _OWN_TOTAL, total)
        warp_barrier(ALL_LANES)
        before, nearest, finished = 0, tile - 1, 0
        while finished == 0:  # Each lane looks at one tile, and lane 0 at the nearest.
            status, value = _RUNNING_SUM, 0
            if nearest >= lane_index():
                status, value = _await(progress, nearest - lane_index())
            finished = ballot(ALL_LANES, status == _RUNNING_SUM)
            before += warp_sum(value if lane_index() <= trailing_zeros(finished) else 0)
            nearest -= WARP_THREADS
        if lane_index() == 0:
            _publish(progress, tile, _RUNNING_SUM, before + total)
            found[0] = before
    barrier()
    return found[0]
