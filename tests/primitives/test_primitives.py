"""Each primitive against NumPy, at sizes around a GPU's single thread, its warps and its tiles."""

import numpy as np
import pytest

from streamgpu.devices.emulated.costs import counted, total
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import BLOCK_THREADS, INT_MAX, INT_MIN, Longs, block_thread
from streamgpu.primitives import lookback
from streamgpu.primitives.compact import kept_rows
from streamgpu.primitives.lookback import new_progress, sum_before, take_tile
from streamgpu.primitives.partition import group_rows
from streamgpu.primitives.scan import prefix_sums
from streamgpu.primitives.sort import sort_items
from tests.devices.support import own_device

SIZES = [0, 1, 64, 65, 256, 257, 1023, 1024, 2048, 2049, 30_001]


@pytest.mark.parametrize("count", SIZES)
def test_prefix_sums_wrap_as_numpys_do(stream, count):
    values = np.random.default_rng(count).integers(INT_MIN, INT_MAX, count)
    sums = stream.download_array(prefix_sums(stream.upload(values), count, stream))
    assert np.array_equal(sums, np.append(0, np.cumsum(values)))


@pytest.mark.parametrize("rows", SIZES)
def test_the_kept_rows_are_listed_in_order(stream, rows):
    for share in (0, 0.02, 0.7, 1):
        keep = np.random.default_rng(rows).random(rows) < share
        indices, count = kept_rows(stream.upload(keep.view(np.uint8)), rows, stream)
        assert count == keep.sum()
        assert np.array_equal(stream.download_array(indices), np.flatnonzero(keep))


@pytest.mark.parametrize("rows", SIZES)
@pytest.mark.parametrize("buckets", [1, 5, 256, 300])
def test_a_partition_is_stable(stream, rows, buckets):
    bucket_of = np.random.default_rng(rows).integers(0, buckets, rows)
    order, ends = group_rows(stream.upload(bucket_of), rows, buckets, stream)
    assert np.array_equal(stream.download_array(order), np.argsort(bucket_of, kind="stable"))
    assert ends == np.cumsum(np.bincount(bucket_of, minlength=buckets)).tolist()


@pytest.mark.parametrize("count", [1, 64, 65, 5000])
@pytest.mark.parametrize(("least", "most"), [(7, 7), (-3, 900), (-(1 << 61), 1 << 61)])
def test_a_sort_is_stable(stream, count, least, most):
    random = np.random.default_rng(count)
    records, items = random.choice(random.integers(least, most + 1, 700), (count, 3)), random.permutation(count)
    found = sort_items(stream.upload(items), count, stream.upload(records), 3, least, most, stream)
    assert np.array_equal(stream.download_array(found), items[np.argsort(records[items, 0], kind="stable")])


@kernel
def look_back(tiles: int, progress: Longs, out: Longs) -> None:
    while True:
        tile = take_tile(progress)
        if tile >= tiles:
            break
        before = sum_before(progress, tile, 5)
        if block_thread() == 0:
            out[tile] = before


@pytest.mark.slow
@pytest.mark.parametrize("behind", [31, 32, 33, 100])
def test_a_look_back_passes_more_tiles_than_a_warp_has_lanes(behind):
    """A GPU may have thousands of blocks at work, where the emulator has three. So their state is written here."""
    stream, first = own_device().stream(), 7
    words = [first + behind + 1, 0, *[0] * (2 * first)]
    for status, value in [(lookback._RUNNING_SUM, -(3 << 32) + 1000), *[(lookback._OWN_TOTAL, 2)] * behind]:
        words += [(value & 0xFFFFFFFF) << 32 | status, value >> 32 << 32 | status]
    words[2 : 2 + 2 * first] = [99 << 32 | lookback._OWN_TOTAL, lookback._OWN_TOTAL] * first  # They must not count.
    tiles = words[0] + 1
    out = stream.filled(8 * tiles)
    stream.launch(look_back, BLOCK_THREADS, tiles, stream.write([*words, 0, 0]), out)
    assert stream.read(out)[-1] == -(3 << 32) + 1000 + 2 * behind


@pytest.mark.slow
def test_a_look_back_ends_under_any_order_of_blocks():
    device, tiles = own_device(fuel=1_000_000), 40
    for seed in range(20):
        device.gpu.set(seed=seed)
        stream = device.stream()
        out = stream.allocate(8 * tiles)
        stream.launch(look_back, tiles * BLOCK_THREADS, tiles, new_progress(tiles, stream), out)
        assert stream.read(out) == list(range(0, 5 * tiles, 5))


@pytest.mark.slow
def test_a_gpu_reads_and_writes_whole_sectors():
    """A word is a quarter of a sector. A partition reads each bucket twice, and writes a few runs at a time."""
    stream, rows = own_device().stream(), 50_000
    random = np.random.default_rng(0)
    words, keep = stream.upload(random.integers(0, 4, rows)), stream.upload(random.integers(0, 2, rows, np.uint8))
    for run, most in [
        (lambda: prefix_sums(words, rows, stream), 0.55),
        (lambda: kept_rows(keep, rows, stream), 0.22),
        (lambda: group_rows(words, rows, 4, stream), 0.9),
    ]:
        with counted() as costs:
            run()
            stream.wait()
        assert 0 < total(costs).sectors / rows < most
