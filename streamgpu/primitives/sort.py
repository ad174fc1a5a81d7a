"""A stable radix sort, from the least significant digit. Each pass counts, scans the counts, and scatters."""

from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    ALL_LANES,
    BLOCK_THREADS,
    ON_GPU,
    WARP_THREADS,
    Longs,
    address_of,
    barrier,
    block_count,
    block_index,
    block_thread,
    count_ones,
    inline,
    int32s_at,
    lane_index,
    longs_at,
    match,
    shared,
    thread_index,
    warp_barrier,
)
from streamgpu.primitives.block import WARPS, rank_among, warp_index
from streamgpu.primitives.scan import prefix_sums, scan_words

_CPU_DIGIT_BITS, _GPU_DIGIT_BITS = 11, 8
_GPU_BUCKETS = 1 << _GPU_DIGIT_BITS
_FEW = 64
_WARP_ITEMS = 16 * WARP_THREADS
_TILE = WARPS * _WARP_ITEMS
_COUNTS_BYTES, _RANKS_BYTES = 8 * WARPS * _GPU_BUCKETS, 4 * _TILE

_Digit = tuple[Longs, int, int, int, int]
"""Where an item's value is, by an array and a stride; and how it gives a bucket: less a least, shifted, and masked."""


@inline
def _item(items: Longs, at: int) -> int:
    return items[at] if address_of(items) != 0 else at


@inline
def _bucket(item: int, digit: _Digit) -> int:
    values, stride, least, shift, mask = digit
    return (values[item * stride] - least) >> shift & mask


def _scatter_tiles(count: int, items: Longs, digit: _Digit, buckets: int, cursors: Longs, out: Longs) -> None:
    """A warp ranks 32 items at a time: `match` finds those of one bucket, and the first of them updates its count."""
    counts, ranks = longs_at(shared(_COUNTS_BYTES)), int32s_at(shared(_RANKS_BYTES))
    tiles, own, start = (count + _TILE - 1) // _TILE, warp_index() * _GPU_BUCKETS, warp_index() * _WARP_ITEMS
    for tile in range(block_index(), tiles, block_count()):
        first = tile * _TILE
        stop = min(start + _WARP_ITEMS, count - first)
        for bucket in range(lane_index(), buckets, WARP_THREADS):
            counts[own + bucket] = 0
        for turn in range(start, stop, WARP_THREADS):
            at = turn + lane_index()
            bucket = _bucket(_item(items, first + at), digit) if at < stop else -1
            peers = match(ALL_LANES, bucket)
            warp_barrier(ALL_LANES)
            rank = counts[own + bucket] + rank_among(peers) if at < stop else 0
            ranks[at] = rank << _GPU_DIGIT_BITS | bucket
            warp_barrier(ALL_LANES)
            if at < stop and rank_among(peers) == 0:
                counts[own + bucket] = rank + count_ones(peers)
        barrier()
        for bucket in range(block_thread(), buckets, BLOCK_THREADS):
            cursor = cursors[bucket * tiles + tile]
            for at in range(bucket, WARPS * _GPU_BUCKETS, _GPU_BUCKETS):
                counts[at], cursor = cursor, cursor + counts[at]
            cursors[bucket * tiles + tile] = cursor
        barrier()
        if address_of(out) != 0:
            for at in range(start + lane_index(), stop, WARP_THREADS):
                place = counts[own + (ranks[at] & _GPU_BUCKETS - 1)] + (ranks[at] >> _GPU_DIGIT_BITS)
                out[place] = _item(items, first + at)
        warp_barrier(ALL_LANES)


@kernel
def scatter_items(
    count: int,
    items: Longs,
    values: Longs,
    stride: int,
    least: int,
    shift: int,
    mask: int,
    buckets: int,
    cursors: Longs,
    out: Longs,
) -> None:
    """Move on the cursor of each item's bucket, and put the item there unless `out` is None.

    Each bucket has a cursor for each tile, side by side. `items` is None for 0, 1, 2 and so on.
    """
    digit = values, stride, least, shift, mask
    if ON_GPU:  # noqa: SIM102 (only a test of ON_GPU alone is settled at compile time)
        if count > _FEW:
            _scatter_tiles(count, items, digit, buckets, cursors, out)
            return
    if thread_index() == 0:
        for at in range(count):
            item = _item(items, at)
            bucket = _bucket(item, digit)
            if address_of(out) != 0:
                out[cursors[bucket]] = item
            cursors[bucket] += 1


SORT_KERNELS = scatter_items, scan_words


def sort_items(
    items: Buffer, count: int, values: Buffer, stride: int, least: int, most: int, stream: DeviceStream
) -> Buffer:
    """Return the items in the order of `values[item * stride]`, which lie from `least` to `most`. No waiting."""
    bits = digit_bits(stream)
    mask = (1 << bits) - 1
    for shift in range(0, (most - least).bit_length(), bits):
        buckets = min((most - least) >> shift, mask) + 1
        items, _ = sort_by_digit(items, count, (values, stride, least, shift, mask), buckets, stream)
    return items


def digit_bits(stream: DeviceStream) -> int:
    return _GPU_DIGIT_BITS if stream.device.is_gpu else _CPU_DIGIT_BITS


def sort_by_digit(
    items: Buffer | None, count: int, digit: tuple[Buffer, int, int, int, int], buckets: int, stream: DeviceStream
) -> tuple[Buffer, Buffer]:
    """One pass. Return the items by bucket, and the cursors as they end. A GPU takes no more than `digit_bits`."""
    tiles = -(-count // _TILE) if stream.device.is_gpu else 1
    counts, out = stream.filled(8 * buckets * tiles), stream.allocate(8 * count)
    stream.launch(scatter_items, tiles * BLOCK_THREADS, count, items, *digit, buckets, counts, None)
    cursors = prefix_sums(counts, buckets * tiles, stream)
    stream.launch(scatter_items, tiles * BLOCK_THREADS, count, items, *digit, buckets, cursors, out)
    return out, cursors
