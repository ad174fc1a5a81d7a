"""Recording and replaying host code, on each device. The oracle is Python's arithmetic, or NumPy."""

import gc
import logging
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pytest

from streamgpu.core.errors import EngineError
from streamgpu.devices.replay import replayer
from streamgpu.devices.replay.replayer import PATIENCE, Replayer
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import INT_MAX, INT_MIN, Floats, Longs, atomic_add, thread_count, thread_index

RANDOM = np.random.default_rng(17)


@kernel
def count_above(rows: int, values: Longs, least: int, counts: Longs) -> None:
    for row in range(thread_index(), rows, thread_count()):
        if values[row] >= least:
            atomic_add(counts, 0, 1)


@kernel
def number_scaled(rows: int, scale: float, out: Floats) -> None:
    for row in range(thread_index(), rows, thread_count()):
        out[row] = row * scale


@dataclass(slots=True)
class Found:
    count: int
    numbers: object
    is_empty: bool
    passed: object


def numbered(stream, rows, values, total, passed=None):
    """Adds to a lasting total, reads a count, and sizes its result by that. It has a rare branch."""
    stream.launch(count_above, rows, rows, values, 0, total)
    stream.launch(count_above, rows, rows, values, 0, counts := stream.filled(8))
    (count,) = stream.read(counts)
    if count == 13:
        count = int(stream.download_array(values)[:rows].max())
    stream.launch(number_scaled, count, count, 0.5, numbers := stream.allocate(8 * count + 8))
    return Found(count, numbers.slice(0, 8 * count), count == 0, passed)


def values_with(count, rows):
    return RANDOM.permutation(np.where(np.arange(rows) < count, 7, -1))


class Runs:
    def __init__(self, stream, function):
        self.totals = Counter()
        self.stream, self.function, self.replayer = stream, function, Replayer(stream, self.totals)

    def __call__(self, size, *inputs):
        """Returns the result, and whether it was replayed."""
        before = self.totals["replays"]
        return self.replayer.run(self.function, size, *inputs), self.totals["replays"] > before


class Numbering(Runs):
    def __init__(self, stream):
        super().__init__(stream, numbered)
        self.total, self.expected, self.results = stream.filled(8), 0, []

    def take(self, count, rows, passed=None):
        found, replayed = self(rows, rows, self.stream.upload(values_with(count, rows)), self.total, passed)
        self.expected += count
        self.results.append((found, 7 if count == 13 else count))
        assert found.passed is passed
        return replayed

    def warm(self, count, rows, passed=None):
        assert [self.take(count, rows, passed) for _ in range(PATIENCE + 1)] == [False] * PATIENCE + [True]
        return self

    def check(self):
        """Every result has been kept until now, so none may have been written over."""
        assert self.stream.read(self.total) == [self.expected]
        for found, count in self.results:
            assert (found.count, found.is_empty) == (count, count == 0) and type(found.is_empty) is bool
            assert self.stream.download_array(found.numbers, np.float64).tolist() == [n / 2 for n in range(count)]


def test_a_recording_serves_batches_of_other_sizes_and_contents(stream):
    runs = Numbering(stream).warm(500, 500)
    assert all(runs.take(count, rows) for count, rows in [(1, 1), (3000, 3000), (77, 2000), (0, 40), (0, 0)])
    runs.check()


def test_a_batch_that_fails_a_check_is_finished_with_no_launch_repeated(stream):
    runs = Numbering(stream).warm(50, 100)
    assert [runs.take(count, 100) for count in (13, 50, 13, 13, 40)] == [False, True, False, False, True]
    runs.check()


def test_an_arena_that_is_too_small_grows(stream):
    runs = Numbering(stream).warm(1, 3000)
    assert [runs.take(3000, 3000) for _ in range(2)] == [False, True]
    runs.check()


def test_a_small_result_does_not_keep_a_large_batchs_arena_alive(stream):
    runs, sizes = Numbering(stream).warm(30_000, 30_000), []
    allocate = runs.replayer._allocate
    runs.replayer._allocate = lambda nbytes: sizes.append(nbytes) or allocate(nbytes)
    assert all(runs.take(300, 30_000) for _ in range(2))
    assert max(sizes[:2]) > 8 * 30_000 and max(sizes[2:]) < 4 * 8 * 300


def test_a_small_batchs_proportion_does_not_size_a_large_batchs_arena(stream):
    """Such as one row with a long list, and then a full batch of rows with short ones."""
    runs, sizes = Runs(stream, lambda stream, nbytes: stream.allocate(nbytes)), []
    assert [runs(1, 100_000)[1] for _ in range(PATIENCE + 1)][-1]
    allocate, usual = runs.replayer._allocate, stream.batch_bytes
    runs.replayer._allocate = lambda nbytes: sizes.append(nbytes) or allocate(min(nbytes, 4 * usual))
    assert [runs(100_000, nbytes)[1] for nbytes in (usual, 3 * usual, 3 * usual)] == [True, False, True]
    assert max(sizes) < 4 * usual


def test_an_array_is_passed_on_and_another_type_gets_its_own_recording(stream):
    runs = Numbering(stream).warm(5, 9, pa.array([1]))
    assert runs.take(5, 9, pa.array([2, 3]))
    replayed = [runs.take(5, 9, pa.array([2.5])) for _ in range(2 * PATIENCE + 1)]
    assert replayed == [False] * 2 * PATIENCE + [True]
    assert runs.take(6, 9, pa.array([4]))
    runs.check()


def test_a_buffer_that_is_given_twice_is_one_buffer_in_a_recording(stream):
    """The string columns of a chunk of JSON all have its text as their owner."""
    runs = Runs(stream, lambda stream, owners: list({id(each): each for each in owners}.values()))
    for at in range(PATIENCE + 1):
        text = stream.write([at])
        [owner], replayed = runs(1, (text, text))
        assert owner is text
    assert replayed
    owners, replayed = runs(1, (text, stream.write([7])))
    assert [stream.read(each) for each in owners] == [[PATIENCE], [7]] and not replayed


def test_a_branch_that_has_become_usual_is_recorded(stream):
    runs = Runs(stream, lambda stream, n: stream.read(stream.write([n, 1, 2, 3, -n] if n > 0 else [n - 1])))
    assert [runs(1, 5)[1] for _ in range(PATIENCE + 1)][-1]
    results = [runs(1, -n) for n in range(2 * PATIENCE + 2)]
    assert [words for words, _ in results] == [[-n - 1] for n in range(len(results))] and results[-1][1]
    assert runs(1, 8) == ([8, 1, 2, 3, -8], False)


def arithmetic(stream, a, b):
    a, b = stream.read(stream.write([a, b]))
    return a + b, a - b, 3 - a, a * b, a // b, a % b, -a, a & b, a | b, a >> 2, a << 1, a < b, a <= b, a != b, a >= 0


def test_arithmetic_is_pythons_even_past_64_bits(stream):
    runs, edges = Runs(stream, arithmetic), [INT_MIN, INT_MAX, -(1 << 32), 1 << 31, -7, 3]
    plain = [(int(a), int(b)) for a, b in zip(RANDOM.integers(-99, 99, 12), RANDOM.integers(1, 9, 12), strict=True)]
    for a, b in plain + [pair for x in edges for y in edges for pair in [(x, y), plain[0]]]:
        result, replayed = runs(1, a, b)
        assert result == arithmetic(stream, a, b), (a, b)
    assert replayed


def counted_by_range(stream, n, state):
    return sum(1 for _ in range(n))


def counted_in_text(stream, n, state):
    return int(f"{n}")


def counted_by_numpy(stream, n, state):
    return int(np.arange(20)[n])


def looked_up(stream, n, state):
    return {each: each for each in range(20)}[n]


def uploaded(stream, n, state):
    return stream.read(stream.upload(np.array([n])))[0]


def by_its_type(stream, n, state):
    return n if isinstance(n, int) else -1


def remembered(stream, n, state):
    state["last"] = n
    return n


@pytest.mark.parametrize(
    "function", [counted_by_range, counted_in_text, counted_by_numpy, looked_up, uploaded, by_its_type, remembered]
)
def test_code_that_needs_a_count_on_the_host_is_not_recorded(stream, function, caplog):
    runs, state = Runs(stream, function), {"last": 0}
    with caplog.at_level(logging.DEBUG, "streamgpu"):
        assert [runs(1, n, state) for n in range(2 * PATIENCE)] == [(n, False) for n in range(2 * PATIENCE)]
    assert f"{function.__name__} is not recorded" in caplog.text


def test_code_that_breaks_the_rules_is_caught_when_it_resumes(stream):
    hidden = [8]

    def impure(stream, n):
        return stream.read(stream.filled(hidden[0]))[0] + n > 0 and n

    runs = Runs(stream, impure)
    assert [runs(1, 1) for _ in range(PATIENCE + 1)][-1] == (1, True)
    hidden[0] = 16
    with pytest.raises(EngineError, match="depends on more than its inputs"):
        runs(1, 0)


def test_code_that_is_never_recordable_is_seldom_traced(stream, monkeypatch):
    tracers = []
    monkeypatch.setattr(replayer, "Tracer", lambda stream, make=replayer.Tracer: tracers.append(1) or make(stream))
    runs = Runs(stream, counted_by_range)
    assert [runs(1, 3, None)[0] for _ in range(1000)] == [3] * 1000
    assert 2 < len(tracers) < 10


def add_to(stream, rows, values, total):
    stream.launch(count_above, rows, rows, values, 0, total)


@pytest.mark.slow
def test_on_a_gpu_a_recording_that_reads_nothing_joins_the_next_graph():
    from streamgpu.devices.emulated.stand_in import EmulatedGpu
    from streamgpu.devices.registry import emulated_device

    device = emulated_device(gpu := EmulatedGpu())
    stream = device.stream()
    ring, total, other = stream.ring(), stream.filled(8), stream.filled(8)
    first, second = Runs(stream, numbered), Runs(stream, add_to)

    def batch():
        values = ring.upload(pa.py_buffer(values_with(30, 100)))
        assert first(100, 100, values, other)[0].count == 30
        second(100, 100, values, total)

    for _ in range(PATIENCE + 3):
        batch()
    before, graphs = device.transfers(), gpu.count("graph_launches")
    for _ in range(10):
        batch()
    moved = device.transfers() - before
    assert (moved.graphs, moved.waits, moved.launches, moved.allocations) == (10, 10, 0, 0)
    assert (gpu.count("graph_launches") - graphs, gpu.count("pageable_bytes")) == (10, 0)

    for _ in range(9):  # With no wait between, each must still be sent its own words.
        second(50, 50, ring.upload(pa.py_buffer(values_with(5, 50))), total)
    assert stream.read(total) == [30 * (PATIENCE + 13) + 45]

    gc.disable()
    try:
        ring = total = other = first = second = None
        stream.wait()
        assert (device.driver.memory_in_use(), gpu.count("live_graphs")) == (0, 0)
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_driver_that_refuses_graphs_is_named_once_and_batches_go_on(caplog):
    from streamgpu.devices.emulated.stand_in import EmulatedGpu
    from streamgpu.devices.registry import emulated_device

    runs = Numbering(emulated_device(EmulatedGpu(cuGraphInstantiateWithFlags=801)).stream())
    assert not any(runs.take(5, 9) for _ in range(4 * PATIENCE))
    runs.check()
    assert caplog.text.count("take longer, as separate launches") == 1
