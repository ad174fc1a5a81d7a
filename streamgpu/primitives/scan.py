"""Prefix sums, which turn counts into positions."""

from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    BLOCK_THREADS,
    ON_GPU,
    Longs,
    barrier,
    block_thread,
    longs_at,
    shared,
    thread_index,
)
from streamgpu.primitives.block import scan_block
from streamgpu.primitives.lookback import new_progress, sum_before, take_tile

_FEW = 256
_RUN = 8
_TILE = _RUN * BLOCK_THREADS
_TILE_BYTES = 8 * (_TILE + BLOCK_THREADS)
"""A spare word follows each thread's run, so that the lanes of a warp use different banks."""


def _scan_tiles(count: int, values: Longs, progress: Longs, out: Longs) -> None:
    """Global memory is read and written by neighbouring threads together, and each thread sums a run in between."""
    staged, own = longs_at(shared(_TILE_BYTES)), block_thread() * (_RUN + 1)
    while True:
        tile = take_tile(progress)
        if tile * _TILE > count:
            break
        first = tile * _TILE
        for at in range(block_thread(), _TILE, BLOCK_THREADS):
            staged[at + at // _RUN] = values[first + at] if first + at < count else 0
        barrier()
        total = 0
        for at in range(_RUN):
            total += staged[own + at]
        running, whole = scan_block(total, False)
        running += sum_before(progress, tile, whole)
        for at in range(_RUN):
            staged[own + at], running = running, running + staged[own + at]
        barrier()
        for at in range(block_thread(), min(_TILE, count + 1 - first), BLOCK_THREADS):
            out[first + at] = staged[at + at // _RUN]


@kernel
def scan_words(count: int, values: Longs, progress: Longs, out: Longs) -> None:
    if ON_GPU:  # noqa: SIM102 (only a test of ON_GPU alone is settled at compile time)
        if count > _FEW:
            _scan_tiles(count, values, progress, out)
            return
    if thread_index() == 0:
        total = 0
        for at in range(count):
            out[at] = total
            total += values[at]
        out[count] = total


def prefix_sums(values: Buffer, count: int, stream: DeviceStream) -> Buffer:
    """Return `count + 1` int64s: the sum ahead of each of `count` int64 values, then the sum of all. No waiting."""
    tiles, out = count // _TILE + 1, stream.allocate(8 * (count + 1))
    stream.launch(scan_words, tiles * BLOCK_THREADS, count, values, new_progress(tiles, stream), out)
    return out


def read_total(sums: Buffer, count: int, stream: DeviceStream) -> int:
    """Wait for the last of `prefix_sums`."""
    return stream.read(sums.slice(8 * count, 8))[0]
