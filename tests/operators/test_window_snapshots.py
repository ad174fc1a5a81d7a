"""What a snapshot holds, and what a restore makes of it. The layouts, and so the kernels, are the other files'."""

import math
import random

import numpy as np
import pyarrow as pa
import pytest

from streamgpu.columns.batch import TIME, Batch
from streamgpu.core.errors import CheckpointError, EngineError
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US
from streamgpu.state.partition import KeyPartitioner
from streamgpu.state.table import AccumulatorTable
from tests.operators.test_window_memory import collect, memory, small_batches, wide_batch  # noqa: F401
from tests.operators.test_window_shapes import batch, job, rows
from tests.operators.test_window_values import COUNTS, KEYS, MEASURES, SCHEMA, random_table
from tests.operators.window_oracle import Job, batches_of, restore, saved


@pytest.mark.parametrize(("size_ms", "every_ms"), [(10, 10), (12, 3), (10, 4), (3, 7)])
def test_restores_at_any_moment_change_no_window(stream, size_ms, every_ms):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        times = np.arange(-40, 40) * 1000 + rng.integers(0, 6000, 80)
        table = rows(times, rng.integers(0, 6, 80), rng.integers(-(2**58), 2**58, 80))
        job(size_ms, every_ms).check(table, stream, 4, seed=seed, restores=0.6)


@pytest.mark.parametrize(("keys", "measures"), [(list(KEYS), COUNTS), ([], MEASURES)], ids=["keys", "measures"])
@pytest.mark.slow
def test_every_kind_of_key_and_accumulator_is_restored(stream, keys, measures):
    for seed in range(3):
        Job(SCHEMA, keys, measures, 10, 4).check(
            random_table(random.Random(seed), 40), stream, 5, seed=seed, restores=1
        )


def test_the_stored_columns_hold_what_is_documented(stream):
    whole = Job(SCHEMA, [], MEASURES, 10).plan.operator("whole", stream)
    whole.process(wide_batch(n=[-7, 3], big=[2**64 - 1, 2**64 - 3], x=[1.5, -2.5], text=["b", "a"]))
    whole.process(wide_batch(**{TIME: [10_000]}))
    facts, tables = saved(whole)
    full, empty = tables["groups"].sort_by("pane_last_us").to_pylist()

    for column, mean in {"n": -2, "big": 2**64 - 2, "x": -0.5}.items():
        assert mean - full.pop(f"pivot({column})") == full.pop(f"mean_distance({column})")
    assert full == {
        "pane_last_us": 9999,
        "count()": 2,
        "count(list)": 0,
        "count(n)": 2,
        "sum_low(n)": 2**64 - 4,
        "sum_high(n)": -1,
        "min(n)": -7,
        "spread(n)": 50,
        "count(big)": 2,
        "sum_low(big)": 2**64 - 4,
        "sum_high(big)": 1,
        "spread(big)": 2,
        "min(big)": 2**64 - 3,
        "max(big)": 2**64 - 1,
        "count(x)": 2,
        "sum(x)": -1.0,
        "min(x)": -2.5,
        "max(x)": 1.5,
        "spread(x)": 8,
        "count(text)": 2,
        "min(text)": "a",
        "max(text)": "b",
    }
    assert {name: value for name, value in empty.items() if value} == {"pane_last_us": 19_999, "count()": 1}
    assert facts == {
        "kind": "aggregate",
        "window": 'tumbling("10ms")',
        "processing": False,
        "updating": False,
        "early": False,
        "revised": False,
        "ttl": False,
        "lateness_us": 0,
        "watermark_us": BEFORE_ALL_US,
        "emitted_until_us": BEFORE_ALL_US,
    }


def test_keys_are_stored_plainly(stream):
    whole = Job(SCHEMA, list(KEYS), COUNTS, 10).plan.operator("whole", stream)
    whole.process(wide_batch(level=[-0.0], name=["é"], tag=["a"]))
    keys, table = whole.tables["groups"].keys, saved(whole)[1]["groups"]

    assert keys == tuple(f"key({name})" for name in KEYS)
    assert [str(table.schema.field(key).type) for key in keys] == [
        *("uint64", "float", "large_string", "bool", "date32[day]", "large_string", "null")
    ]
    assert [table[key][0].as_py() for key in keys] == [None, 0, "é", None, None, "a", None]
    assert math.copysign(1, table["key(level)"][0].as_py()) == 1


def test_find_gives_the_rows_of_some_keys_in_every_pane(stream):
    whole = job(10).plan.operator("whole", stream)
    keys = np.arange(3000)
    whole.process(batch(keys % 3 * 10_000, keys // 2, keys))
    wanted = Batch.from_arrow(pa.record_batch({"0": [7, 5000, 900]}))

    found = pa.Table.from_batches(whole.find("groups", wanted))

    assert sorted(found["sum_low(n)"].to_pylist()) == [14, 15, 1800, 1801]


def test_a_restore_sizes_its_table_once(stream, monkeypatch):
    plan, count = Job(SCHEMA, list(KEYS), COUNTS, 10).plan, 5000
    whole, restored = plan.operator("whole", stream), plan.operator("final", stream)
    names = [f"{row:0600}" for row in range(count)]
    whole.process(wide_batch(name=names))
    monkeypatch.setattr(stream.device, "batch_bytes", 256 << 10)
    sizes, rebuild = [], AccumulatorTable._rebuild
    monkeypatch.setattr(
        AccumulatorTable, "_rebuild", lambda table, size, **how: sizes.append(size) or rebuild(table, size, **how)
    )

    restore([restored], [saved(whole)])

    assert len(sizes) == 1
    assert sorted(collect(restored.advance(AFTER_ALL_US), stream)["name"].to_pylist()) == names


def test_a_restored_task_still_refuses_a_row_for_a_closed_pane(stream):
    plan = job(12, 3).plan
    whole, restored = plan.operator("whole", stream), plan.operator("whole", stream)
    whole.process(batch([5000]))
    list(whole.advance(6000))
    restore([restored], [saved(whole)])

    with pytest.raises(EngineError, match="after the watermark had closed their pane"):
        restored.process(batch([5000]))
        list(restored.advance(AFTER_ALL_US))


def test_tasks_that_were_saved_at_different_watermarks_are_refused(stream):
    ahead, behind, restored = (job(10).plan.operator("final", stream) for _ in range(3))
    list(ahead.advance(50_000))
    with pytest.raises(CheckpointError, match='"totals" were saved at different watermarks'):
        restore([restored], [saved(ahead), saved(behind)])


@pytest.mark.parametrize("phase", ["whole", "partial"])
def test_state_bytes_is_the_memory_held(stream, memory, phase):  # noqa: F811
    operator = Job(SCHEMA, list(KEYS), COUNTS, 10).plan.operator(phase, stream)
    assert operator.state_bytes == 0
    for step in range(3):
        assert not list(operator.process(wide_batch(name=[f"{step} {row:0100}" for row in range(400)])))
        assert operator.state_bytes == pytest.approx(memory(), abs=1024)
    list(operator.advance(AFTER_ALL_US))
    assert operator.state_bytes == 0


@pytest.mark.parametrize(("size_ms", "every_ms"), [(10, 10), (12, 3)])
def test_key_groups_move_between_live_operators(stream, size_ms, every_ms):
    rng = np.random.default_rng(0)
    table = rows(np.arange(-150, 150) * 300 + rng.integers(0, 6000, 300), rng.integers(0, 40, 300), np.arange(300))
    work = job(size_ms, every_ms)
    operators = [work.plan.operator("final", stream) for _ in range(2)]
    partitioner, keys = KeyPartitioner(work.key_schema.types, 256), [(key,) for key in work.keys]
    owners, found, watermark, moved = np.zeros(256, int), {}, BEFORE_ALL_US, 0
    for given, promised in batches_of(table, 30, stream):
        for group, part in enumerate(partitioner.split(given, keys, 256, stream)):
            assert part is None or not operators[owners[group]].process(part)
        for operator in operators:
            work._collect(list(operator.advance(promised)), watermark, promised, found, stream)
        watermark, owners = promised, rng.integers(0, 2, 256)
        states = [operator.remove(owners != task) for task, operator in enumerate(operators)]
        for operator, state in zip(operators, reversed(states), strict=True):
            for name, batches in state.items():
                operator.load(name, batches, count := sum(map(len, batches)))
                moved += count
    assert moved > 50
    assert found == work.expected(table)
