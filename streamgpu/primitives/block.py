"""Kernel functions that combine a value from each thread of a GPU's warp or block. All its threads must call them."""

from streamgpu.kernels.lang import (
    ALL_LANES,
    BLOCK_THREADS,
    WARP_THREADS,
    barrier,
    block_thread,
    count_ones,
    inline,
    lane_index,
    longs_at,
    shared,
    shuffle,
    shuffle32,
)

WARPS = BLOCK_THREADS // WARP_THREADS
LAST_LANE = WARP_THREADS - 1
_WARP_SUMS_BYTES = 8 * WARPS


@inline
def warp_index() -> int:
    """The number of this thread's warp in its block."""
    return block_thread() // WARP_THREADS


@inline
def rank_among(lanes: int) -> int:
    """How many of these lanes come before this one."""
    return count_ones(lanes & (1 << lane_index()) - 1)


@inline
def warp_sum(value: int) -> int:
    distance = 1
    while distance < WARP_THREADS:
        value += shuffle(ALL_LANES, value, lane_index() ^ distance)
        distance <<= 1
    return value


@inline
def scan_warps(total: int) -> tuple[int, int]:
    """Given each warp's total in its last lane, return the sum of the earlier warps, and that of the block."""
    sums = longs_at(shared(_WARP_SUMS_BYTES))
    if lane_index() == LAST_LANE:
        sums[warp_index()] = total
    barrier()
    before, whole = 0, 0
    for warp in range(WARPS):
        before += sums[warp] if warp < warp_index() else 0
        whole += sums[warp]
    barrier()
    return before, whole


@inline
def scan_block(value: int, is_small: bool) -> tuple[int, int]:
    """Return the sum of the earlier threads' values, and that of the block. Small sums fit in 32 signed bits."""
    inclusive, distance = value, 1
    while distance < WARP_THREADS:
        lane = lane_index() - distance & LAST_LANE
        earlier = shuffle32(ALL_LANES, inclusive, lane) if is_small else shuffle(ALL_LANES, inclusive, lane)
        inclusive += earlier if lane_index() >= distance else 0
        distance <<= 1
    before, whole = scan_warps(inclusive)
    return before + inclusive - value, whole
