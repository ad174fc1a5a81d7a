"""Tables grow without loss, give their memory back, and emit in bounded pieces. The layouts are the other files'."""

import gc
import weakref
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from streamgpu.columns.batch import TIME, Batch
from streamgpu.core.time import AFTER_ALL_US
from tests.operators.test_window_shapes import batch, job, rows
from tests.operators.test_window_values import COUNTS, KEYS, MEASURES, SCHEMA, table_of
from tests.operators.window_oracle import Job


@pytest.fixture
def memory(stream):
    """Returns the bytes that the device has taken since the test began."""

    def in_use():
        stream.wait()
        return stream.device.driver.memory_in_use() if stream.device.is_gpu else pa.total_allocated_bytes()

    gc.collect()
    before = in_use()
    return lambda: in_use() - before


@pytest.fixture
def small_batches(stream, monkeypatch):
    monkeypatch.setattr(stream.device, "batch_bytes", 16 << 10)


def wide_batch(**columns):
    return Batch.from_arrow(table_of(**columns).to_batches()[0])


def collect(batches, stream):
    return pa.Table.from_batches([it.to_arrow(stream) for it in batches])


@pytest.mark.parametrize("batch_rows", [1000, 10**6])
def test_a_table_grows_with_no_loss(stream, batch_rows):
    groups = 4000 if stream.device.is_gpu else 200_000
    keys = np.random.default_rng(0).permutation(2 * groups) // 2
    whole = job(10).plan.operator("whole", stream)
    for part in np.split(keys, range(batch_rows, len(keys), batch_rows)):
        whole.process(batch(np.zeros_like(part), part << 32, part))

    found = collect(whole.advance(AFTER_ALL_US), stream).sort_by("key")

    wanted = np.arange(groups)
    np.testing.assert_array_equal(
        [column.to_numpy() for column in found.columns[2:6]], [wanted << 32, np.full(groups, 2), 2 * wanted, wanted]
    )


@pytest.mark.parametrize("tasks", [None, 2])
@pytest.mark.parametrize("every_ms", [2, 1])
def test_strings_survive_growth_and_sweeps(stream, small_batches, tasks, every_ms):
    count = 2500
    names = [f"{row * 7 % 1500}" * (row % 3 + 1) for row in range(count)]
    table = table_of(name=names, **{TIME: [row * 2 + row % 2 * 1500 for row in range(count)]})
    Job(SCHEMA, list(KEYS), COUNTS, 2, every_ms).check(table, stream, 900, tasks)


@pytest.mark.parametrize("every_ms", [3, 1])
def test_many_tiny_windows_close_in_order_in_few_bounded_batches(stream, small_batches, every_ms):
    times = np.random.default_rng(1).permutation(3000) * 3000
    tiny = job(3, every_ms)
    found = tiny.check(rows(times), stream, 3000)
    whole = tiny.plan.operator("whole", stream)
    whole.process(batch(times))

    sizes = [it.nbytes for it in whole.advance(AFTER_ALL_US)]

    assert max(sizes) <= stream.device.batch_bytes
    assert len(sizes) < len(found) / 100


def test_one_large_window_comes_in_pieces_and_lazily(stream, small_batches, memory):
    table = rows(np.arange(6000) % 2 * 1000, np.arange(6000) // 2)
    job(2, 1).check(table, stream)
    whole = job(2).plan.operator("whole", stream)
    whole.process(Batch.from_arrow(table.to_batches()[0]))
    held = memory()

    pieces = iter(whole.advance(AFTER_ALL_US))
    first = next(pieces)

    assert memory() - held < 4 * stream.device.batch_bytes
    assert first.rows < 300 and first.rows + sum(piece.rows for piece in pieces) == 3000


def test_one_pane_of_many_closes_at_a_time(stream):
    times = np.arange(3000) * 20 + np.random.default_rng(2).integers(0, 3000, 3000)
    for every_ms in (1, 3):
        tiny = job(3, every_ms)
        whole, found = tiny.plan.operator("whole", stream), Counter()
        for step in range(30):
            whole.process(batch(times[100 * step : 100 * step + 100], np.arange(100)))
            for closed in whole.advance((step - 10) * 2000 if step < 29 else AFTER_ALL_US):
                arrow = closed.to_arrow(stream)
                starts = arrow["window_start"].cast(pa.int64()).to_pylist()
                found.update(zip(starts, arrow["key"].to_pylist(), arrow["m0"].to_pylist(), strict=True))
        wanted = tiny.expected(rows(times, np.arange(3000) % 100))
        assert found == Counter((*group, values[0]) for group, values in wanted.items())


@pytest.mark.slow
@pytest.mark.parametrize(("phase", "every_ms"), [("whole", 2), ("whole", 1), ("partial", 2)])
def test_closed_windows_free_their_memory(stream, memory, phase, every_ms):
    operator = Job(SCHEMA, list(KEYS), COUNTS, 2, every_ms).plan.operator(phase, stream)
    used = []
    for step in range(8):
        names = [f"{step} {row:0100}" for row in range(400)]
        list(operator.process(wide_batch(name=names, **{TIME: [step * 2000] * 400})))
        list(operator.advance(step * 2000))
        used.append(memory())
    list(operator.advance(AFTER_ALL_US))

    assert max(used[4:]) <= max(used[:4])
    assert memory() < 1024 < min(used)


@pytest.mark.slow
def test_replaced_extremes_do_not_pile_up(stream, memory):
    whole = Job(SCHEMA, [], MEASURES, 10).plan.operator("whole", stream)
    for step in range(100):
        whole.process(wide_batch(text=[f"{step:03}" + "x" * 50_000]))
    assert memory() < 3 << 20

    found = collect(whole.advance(AFTER_ALL_US), stream)
    assert [column[0].as_py() for column in found.columns[-3:-1]] == ["000" + "x" * 50_000, "099" + "x" * 50_000]


@pytest.mark.parametrize(("keys", "measures", "column"), [(list(KEYS), COUNTS, "name"), ([], MEASURES, "text")])
def test_a_table_owns_its_strings(stream, keys, measures, column):
    data = np.frombuffer(b"the only copy", np.uint8).copy()
    offsets = pa.py_buffer(np.array([0, len(data)]))
    given = wide_batch(n=[0])
    given.columns[column].array = pa.Array.from_buffers(pa.large_string(), 1, [None, offsets, pa.py_buffer(data)])
    whole = Job(SCHEMA, keys, measures, 10).plan.operator("whole", stream)
    whole.process(given)
    stream.wait()

    data[:] = 0
    still_there = weakref.ref(data)
    del data, given

    assert still_there() is None
    assert "the only copy" in collect(whole.advance(AFTER_ALL_US), stream).to_pylist()[0].values()


def test_a_partial_that_passes_its_bound_emits_early(stream, small_batches):
    partial = job(10).plan.operator("partial", stream)
    keys = np.arange(40_000).reshape(-1, 500) // 2
    early = [it for part in keys for it in partial.process(batch(part * 0, part))]
    rest = list(partial.flush())

    assert sum(it.rows for it in rest) < 10_000  # A GPU's count is read only now and then.
    assert sorted(collect(early + rest, stream)["key"].to_pylist()) == list(range(20_000))


def test_a_partial_that_merges_nothing_lets_rows_pass(stream, small_batches):
    partial = job(10).plan.operator("partial", stream)
    sent = [it for part in np.arange(40_000).reshape(-1, 500) for it in partial.process(batch(part * 0, part))]

    assert not list(partial.flush()) and sum(it.rows for it in sent) == 40_000
    assert sum(it.rows for it in sent if "n" in it.columns) > 10_000  # A GPU learns later that it is full.


@pytest.mark.parametrize("phase", ["whole", "partial"])
def test_a_watermark_that_closes_nothing_launches_nothing(stream, monkeypatch, phase):
    operator = job(10).plan.operator(phase, stream)
    list(operator.advance(0))
    list(operator.process(batch([5000])))
    monkeypatch.setattr(type(stream), "launch", None)
    monkeypatch.setattr(type(stream), "read", None)
    assert list(operator.advance(9999)) == []


@pytest.mark.parametrize("every_ms", [10, 4])
def test_the_kernels_that_are_launched_were_announced(stream, monkeypatch, every_ms):
    plan = Job(SCHEMA, list(KEYS), COUNTS, 10, every_ms).plan
    given = wide_batch(name=[str(row) for row in range(200)], **{TIME: list(range(0, 200_000, 1000))})
    given.columns = {name: given.words((name,), stream) for name in [*KEYS, TIME]}
    launched, launch = set(), type(stream).launch
    monkeypatch.setattr(type(stream), "launch", lambda *call: launched.add(call[1].digest) or launch(*call))

    def run(phase, source):
        launched.clear()
        operator = plan.operator(phase, stream)
        out = [*operator.process(source), *operator.advance(150_000), *operator.advance(AFTER_ALL_US)]
        assert launched <= {kernel.digest for kernel in plan.kernels(phase, stream.device.is_gpu)}
        return out[0]

    run("whole", given)
    run("final", run("partial", given))


@pytest.mark.slow
@pytest.mark.not_emulated
def test_a_table_keeps_its_size_between_large_windows_and_shrinks_after_a_small_one(stream):
    whole, held = job(10).plan.operator("whole", stream), []
    for window, groups in enumerate([200_000, 200_000, 10]):
        keys = np.arange(groups + 1)
        whole.process(batch((window + (keys == groups)) * 10_000, keys))  # One row is in the next window.
        list(whole.advance((window + 1) * 10_000))
        held.append(whole.state_bytes)

    assert 10 * held[2] < held[0] < held[1]
