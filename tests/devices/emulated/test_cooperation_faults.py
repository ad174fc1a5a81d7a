"""Planted mistakes in the use of shared memory, barriers, warps and fences are caught under every seed."""

import pytest

from streamgpu.core.errors import DeviceError, EngineError
from streamgpu.devices.cuda import code
from streamgpu.devices.emulated.costs import counted
from streamgpu.devices.emulated.translate import translate
from streamgpu.kernels.kernel import generate, kernel
from streamgpu.kernels.lang import (
    ALL_LANES,
    BLOCK_THREADS,
    Longs,
    atomic_add,
    atomic_load,
    atomic_store,
    ballot,
    barrier,
    barrier_count,
    block_index,
    block_thread,
    fence,
    longs_at,
    match,
    shared,
    shuffle32,
    thread_count,
    thread_index,
    warp_barrier,
)
from tests.devices.support import own_device

pytestmark = pytest.mark.slow

TILE_BYTES = 8 * BLOCK_THREADS
NONE, BLOCK, WARP, HALF_WARPS, BALLOT = range(5)


@pytest.fixture(scope="module")
def device():
    return own_device(fuel=200_000)


def launches(device, kernel, blocks, *arguments):
    """Yield a function for each of several seeds, which runs the kernel and returns its last parameter's words."""
    for seed in range(6):
        device.gpu.set(seed=seed)
        stream = device.stream()
        out = stream.filled(8 * 8 * BLOCK_THREADS)
        stream.launch(kernel, blocks * BLOCK_THREADS, *arguments, out)
        yield lambda stream=stream, out=out: stream.read(out)


def assert_refused(device, message, *launch):
    for run in launches(device, *launch):
        with pytest.raises(DeviceError, match=message + r".* in kernel \w+, at line \d+ of its PTX"):
            run()


def wait(how: int) -> None:
    if how == BLOCK:
        barrier()
    elif how == WARP:
        warp_barrier(ALL_LANES)
    elif how == HALF_WARPS:
        warp_barrier(0xFFFF << (block_thread() & 16))
    elif how == BALLOT:
        ballot(ALL_LANES, block_thread() > 3)


@kernel
def swap(is_shared: int, distance: int, after_write: int, after_read: int, out: Longs) -> None:
    """Each thread writes a word, reads another's, and writes its own again."""
    tile = longs_at(shared(TILE_BYTES)) if is_shared else out
    tile[block_thread()] = block_thread()
    wait(after_write)
    seen = tile[block_thread() ^ distance]
    wait(after_read)
    tile[block_thread()] = 0
    out[BLOCK_THREADS + thread_index()] = seen


@pytest.mark.parametrize("is_shared", [1, 0])
@pytest.mark.parametrize(("distance", "how"), [(64, BLOCK), (16, WARP), (8, HALF_WARPS)])
def test_a_barrier_orders_the_threads_that_it_names(device, is_shared, distance, how):
    for run in launches(device, swap, 1, is_shared, distance, how, how):
        assert run()[BLOCK_THREADS : 2 * BLOCK_THREADS] == [at ^ distance for at in range(BLOCK_THREADS)]


@pytest.mark.parametrize("is_shared", [1, 0])
@pytest.mark.parametrize(
    "plan",
    [(64, NONE, BLOCK), (64, BLOCK, NONE), (64, WARP, BLOCK), (64, BLOCK, WARP), (1, NONE, WARP), (1, BALLOT, WARP),
     (16, HALF_WARPS, WARP)],
)  # fmt: skip
def test_a_missing_or_too_narrow_barrier_is_a_race(device, is_shared, plan):
    assert_refused(
        device, f"data race: .* of {'shared memory' if is_shared else 'a buffer'}", swap, 1, is_shared, *plan
    )


def test_each_block_has_its_own_shared_memory_and_its_barrier_does_not_order_the_others(device):
    for run in launches(device, swap, 7, 1, 64, BLOCK, BLOCK):
        assert run()[BLOCK_THREADS:] == [at ^ 64 for at in range(BLOCK_THREADS)] * 7
    assert_refused(device, "data race", swap, 7, 0, 64, BLOCK, BLOCK)


def test_shared_memory_is_bounded(device):
    assert_refused(device, "out of bounds: .* of 1024 bytes of shared memory", swap, 1, 1, 128, BLOCK, BLOCK)


def test_more_shared_memory_than_a_gpu_gives_is_refused_by_the_emulator_and_the_assembler():
    source = (
        "def huge(n: int, out: Longs) -> None:\n    s = longs_at(shared(49168))\n    s[n] = 1\n    out[0] = s[out[0]]"
    )
    [text] = code.ptx([generate("huge", source)])
    with pytest.raises(EngineError, match="shared memory"):
        translate(text)
    with pytest.raises(EngineError, match="too much shared"):
        code.assemble(text, 90, "huge")


ENDS_EARLY, TWO_BARRIERS, NOT_IN_MASK, ABSENT_LANES, TWO_MASKS, ABSENT_SOURCE, TWO_OPERATIONS = range(7)


@kernel
def diverge(mistake: int, out: Longs) -> None:
    tid, value = block_thread(), 0
    if mistake == ENDS_EARLY and tid != 77:
        barrier()
    elif mistake == TWO_BARRIERS:
        if tid < 64:
            barrier()
        else:
            value = barrier_count(tid > 70)
    elif mistake == NOT_IN_MASK:
        value = ballot(ALL_LANES - 1, tid > 3)
    elif mistake == ABSENT_LANES and tid != 77:
        value = match(ALL_LANES, tid)
    elif mistake == TWO_MASKS:
        value = ballot(ALL_LANES - (tid == 77), tid > 3)
    elif mistake == ABSENT_SOURCE and tid & 31 < 16:
        value = shuffle32(0xFFFF, tid, tid + 1)
    elif mistake == TWO_OPERATIONS:
        value = match(ALL_LANES, tid) if tid == 77 else ballot(ALL_LANES, tid > 3)
    out[tid] = value


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (ENDS_EARLY, "divergent barrier: 127 threads of a block wait here"),
        (TWO_BARRIERS, "divergent barrier: .* another of its block is at the barrier at line"),
        (NOT_IN_MASK, "wrong warp mask: .* is not in its own mask 0xfffffffe"),
        (ABSENT_LANES, "wrong warp mask: thread 64 waits for the lanes 0xffffffff"),
        (TWO_MASKS, "wrong warp mask: thread 64 waits"),
        (ABSENT_SOURCE, "wrong warp mask: .* reads lane 16"),
        (TWO_OPERATIONS, "wrong warp mask: thread 64 waits"),
    ],
)
def test_threads_that_do_not_meet_are_refused(device, mistake, message):
    assert_refused(device, message, diverge, 1, mistake)


TICKETS, FLAGS, VALUES = 0, 8, 16


@kernel
def relay(takes_tickets: int, releases: int, acquires: int, out: Longs) -> None:
    """Each block waits for the value of the one before it. One thread waits and signals, and another adds."""
    place = longs_at(shared(8))
    if block_thread() == 0:
        place[0] = atomic_add(out, TICKETS, 1) if takes_tickets else block_index()
        while place[0] > 0 and atomic_load(out, FLAGS + place[0] - 1) == 0:
            pass
        if acquires:
            fence()
    barrier()
    if block_thread() == 99:
        out[VALUES + place[0]] = out[VALUES + place[0] - 1] + 2 if place[0] > 0 else 1
    barrier()
    if block_thread() == 0:
        if releases:
            fence()
        atomic_store(out, FLAGS + place[0], 1)


def test_a_pair_of_fences_orders_two_blocks(device):
    for run in launches(device, relay, 8, 1, 1, 1):
        assert run()[VALUES : VALUES + 8] == list(range(1, 16, 2))


@pytest.mark.parametrize("fences", [(0, 1), (1, 0)])
def test_either_fence_alone_leaves_a_race(device, fences):
    assert_refused(device, "data race: thread .* reads", relay, 8, 1, *fences)


def test_waiting_for_a_block_that_may_not_have_started_is_a_runaway(device):
    assert_refused(device, "runaway kernel", relay, 8, 0, 1, 1)


@kernel
def touch(count: int, stride: int, every: int, words: Longs, out: Longs) -> None:
    for at in range(thread_index(), count, thread_count()):
        if words[at * stride] % every == 0:
            atomic_add(out, 0, 1)


@pytest.mark.parametrize(("stride", "every", "load_sectors"), [(0, 1, 1), (1, 1, 8), (1, 5, 8), (2, 1, 16), (5, 1, 32)])
def test_sectors_are_counted_by_warp_and_atomics_by_thread(device, stride, every, load_sectors):
    stream, warps = device.stream(), 100
    words, out = stream.write(range(5 * 32 * warps)), stream.filled(8)
    with counted() as costs:
        stream.launch(touch, 32 * warps, 32 * warps, stride, every, words, out)
        assert stream.read(out) == [32 * warps // every]
    assert (costs["touch"].sectors, costs["touch"].atomics) == ((load_sectors + 1) * warps, 32 * warps // every)


def test_instructions_are_counted_as_the_ptx_lists_them(device):
    straight = generate("straight", "def straight(out: Longs) -> None:\n    out[thread_index()] += 3\n")
    body = code.ptx([straight])[0].partition(".entry")[2].partition("{")[2]
    listed = sum(line.strip().endswith(";") and not line.strip().startswith(".") for line in body.splitlines())
    with counted() as costs:
        next(launches(device, straight, 2))()
    assert costs["straight"][:2] == (1, 2 * BLOCK_THREADS * listed)
