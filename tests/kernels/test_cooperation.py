"""The intrinsics for blocks, warps and other widths mean what CUDA's manual says, on every device."""

import numpy as np
import pytest

from streamgpu.core.errors import EngineError
from streamgpu.kernels.kernel import generate, kernel
from streamgpu.kernels.lang import (
    ALL_LANES,
    BLOCK_THREADS,
    ON_GPU,
    WARP_THREADS,
    Float32s,
    Longs,
    UInt16s,
    ballot,
    barrier,
    barrier_count,
    block_count,
    block_index,
    block_size,
    block_thread,
    lane_index,
    load16,
    load_singles,
    longs_at,
    match,
    multiply_add,
    shared,
    shuffle,
    shuffle32,
    single,
    store16,
    thread_count,
    thread_index,
)

TILE_BYTES = 8 * BLOCK_THREADS
ODD_LANES = 0xAAAAAAAA


@kernel
def exchange(count: int, values: Longs, out: Longs) -> None:
    tile, size = longs_at(shared(TILE_BYTES)), block_size()
    for first in range(block_index() * size, count, block_count() * size):
        at = first + block_thread()
        value = tile[block_thread()] = values[at]
        out[at] = barrier_count(value > 0)
        out[count + at] = tile[size - 1 - block_thread()]
        barrier()
        out[2 * count + at] = ballot(ALL_LANES, value > 0)
        out[3 * count + at] = match(ALL_LANES, value)
        out[4 * count + at] = shuffle(ALL_LANES, value, value & 31 if ON_GPU else 0)
        if lane_index() & 1:
            out[5 * count + at] = shuffle32(ODD_LANES, value >> 32, lane_index() ^ 2)


def test_blocks_and_warps_exchange_values(stream):
    block, warp = (BLOCK_THREADS, WARP_THREADS) if stream.device.is_gpu else (1, 1)
    count, random = 11 * BLOCK_THREADS, np.random.default_rng(0)
    # Some differ only in their upper halves.
    values = random.choice(random.integers(-5, 5, 12) << 32 | random.integers(0, 4, 12) * 9, count)
    out = stream.filled(6 * 8 * count)
    stream.launch(exchange, count, count, stream.upload(values), out)

    blocks, warps, bits = values.reshape(-1, block), values.reshape(-1, warp), 1 << np.arange(warp)
    wanted = [
        np.repeat((blocks > 0).sum(1), block),
        blocks[:, ::-1],
        np.repeat((warps > 0) @ bits, warp),
        (warps[:, :, None] == warps[:, None, :]) @ bits,
        np.take_along_axis(warps, warps % warp, 1),
        (warps[:, (np.arange(warp) ^ 2) % warp] >> 32) * (np.arange(warp) & 1),
    ]
    assert stream.download_array(out).reshape(6, -1).tolist() == [each.ravel().tolist() for each in wanted]


@kernel
def widths(count: int, floats: Float32s, shorts: UInt16s, words: Longs, out: Float32s) -> None:
    for at in range(thread_index(), count, thread_count()):
        a, b, c, d = load_singles(floats, 4 * at)
        out[3 * at] = multiply_add(a, b, c)
        out[3 * at + 1] = a * b + single(floats[4 * at + 2])
        out[3 * at + 2] = floats[4 * at] * floats[4 * at + 1] / d
        low, high = load16(words, 16 * at)
        store16(words, 16 * at, high, low + shorts[at])
        shorts[at] = high


def test_narrow_and_wide_values(stream):
    count, random = 200, np.random.default_rng(0)
    # With 13 bits in each, a product needs rounding, and a float64 holds the fused result exactly.
    floats = random.integers(1 << 12, 1 << 13, (count, 4)).astype(np.float32)
    shorts, words = random.integers(0, 1 << 16, count, np.uint16), random.integers(-(1 << 60), 1 << 60, (count, 2))
    buffers = [*(stream.upload(each.copy()) for each in (floats, shorts, words)), stream.allocate(12 * count)]
    if not stream.device.is_gpu:
        assert all(buffer.address % 16 == 0 for buffer in buffers)
    stream.launch(widths, count, count, *buffers)

    a, b, c, d = floats.T
    wanted = np.column_stack([a.astype(float) * b + c, a * b + c, a.astype(float) * b / d]).astype(np.float32)
    assert (wanted[:, 0] != wanted[:, 1]).any()
    assert np.array_equal(stream.download_array(buffers[3], np.float32), wanted.ravel())
    assert np.array_equal(stream.download_array(buffers[2]).reshape(-1, 2).T, [words[:, 1], words[:, 0] + shorts])
    assert np.array_equal(stream.download_array(buffers[1], np.uint16), words[:, 1].astype(np.uint16))


@kernel
def walk(count: int, ranges: Longs, out: Longs) -> None:
    for at in range(thread_index(), count, thread_count()):
        total, last = 0, -99
        for last in range(ranges[3 * at], ranges[3 * at + 1], ranges[3 * at + 2]):
            total = 3 * total + last
        out[2 * at], out[2 * at + 1] = total, last


def test_ranges_step_as_pythons_do(stream):
    ranges = [(start, stop, step) for start in (-5, 0, 7) for stop in (-6, 0, 7, 8) for step in (-3, -1, 1, 4)]
    out = stream.allocate(16 * len(ranges))
    stream.launch(walk, len(ranges), len(ranges), stream.upload(np.array(ranges)), out)
    for given, found in zip(ranges, stream.download_array(out).reshape(-1, 2).tolist(), strict=True):
        steps = range(*given)
        assert found == [sum(value * 3**at for at, value in enumerate(reversed(steps))), [-99, *steps][-1]]


def test_shared_memory_needs_a_constant_size(stream):
    varying = generate("varying", "def varying(n: int, out: Longs) -> None:\n    out[0] = shared(n)\n")
    with pytest.raises(EngineError, match="did not compile"):
        stream.device.prepare([varying])
