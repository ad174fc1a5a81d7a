"""A job that is restored part way gives the output of one that was never disturbed."""

import functools
import itertools
import math
import random

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.columns.batch import TIME
from tests.operators import test_window_values as values
from tests.operators.window_oracle import Job
from tests.restore.support import Goes, by_window, every_aggregate, expected, on_time, random_rows, totals

INT64_MAX = 2**63 - 1
SHAPES_MS = [(10, 10), (12, 3), (10, 4), (3, 7)]

pytestmark = pytest.mark.slow
every_way = pytest.mark.parametrize("batch_rows", [None, 1])


def check_random_goes(seed, folder, devices):
    rng = random.Random(seed)
    table, (size_ms, every_ms) = random_rows(rng, 150), SHAPES_MS[seed % len(SHAPES_MS)]
    window = sg.hopping(f"{size_ms}ms", every=f"{every_ms}ms")
    goes = Goes(table, folder, batch_rows=rng.choice([7, 40]), max_delay="5ms")
    cuts, reports = [*sorted(rng.sample(range(1, len(table)), len(devices) - 1)), None], []
    for upto, device in zip(cuts, devices, strict=True):
        # One thread and one task aggregate whole, and all else in two phases.
        threads, parallelism = rng.choice([(1, 1), (1, 1), (1, 3), (2, 1), (2, 2), (3, 5)])
        build = functools.partial(every_aggregate, window=window, parallelism=parallelism)
        go = goes.finish if upto is None else functools.partial(rng.choice([goes.stop, goes.suspend]), upto)
        reports.append(go(build, threads=threads, device=device, checkpoint_interval=rng.choice(["5ms", "1h"])))

    assert by_window(goes.written) == expected(table, size_ms, every_ms, 5)
    assert goes.read == len(table)
    assert sum(report.rows_late for report in reports) == on_time(table, 5).count(False) > 0
    assert [report.resumed_from for report in reports] == [None, *(report.checkpoint for report in reports[:-1])]
    assert [report.suspended for report in reports] == [True] * (len(devices) - 1) + [False]


@pytest.mark.parametrize("seed", range(12))
def test_threads_and_parallelism_may_change_at_each_restore(tmp_path, seed):
    check_random_goes(seed, tmp_path, ["cpu"] * 4)


@pytest.mark.parametrize("seed", [100, 101])
def test_a_checkpoint_of_one_device_restores_on_another(tmp_path, device_name, seed):
    check_random_goes(seed, tmp_path, [device_name, "cpu", device_name, device_name])


def test_every_type_of_key_is_restored_to_the_task_that_gets_its_rows(tmp_path):
    keys = list(values.KEYS)
    once = values.random_table(random.Random(0), 60).select(keys).append_column("ts", pa.array([0] * 60))
    table = pa.concat_tables([once] * 3)
    goes = Goes(table, tmp_path)
    goes.suspend(60, lambda stream: totals(stream, keys=keys, parallelism=2, rows=sg.count()))
    goes.suspend(120, lambda stream: totals(stream, keys=keys, parallelism=7, rows=sg.count()))
    goes.finish(lambda stream: totals(stream, keys=keys, parallelism=3, rows=sg.count()))

    table = table.rename_columns({"ts": TIME})
    assert by_window(goes.written, len(keys)) == Job(table.schema, keys, values.COUNTS, 10_000).expected(table)


def test_one_more_row_rewrites_little_of_the_state(tmp_path):
    goes = Goes({"key": [*range(20_000), 0], "n": [1] * 20_001, "ts": [0] * 20_001}, tmp_path)
    goes.suspend(20_000, totals, threads=1)
    before = {path: path.stat().st_size for path in tmp_path.glob("*.arrows")}

    goes.suspend(20_001, totals, threads=2)

    written = sum(path.stat().st_size for path in tmp_path.glob("*.arrows") if path not in before)
    assert 0 < written < sum(before.values()) / 100


def in_two_goes(columns, upto, window, folder, batch_rows, device, key_type=None):
    """Return {(window start, key): [rows, total, top]}."""
    zeros = [0] * len(columns["ts"])
    table = {"n": zeros} | columns | {"key": pa.array(columns.get("key", zeros), key_type)}
    goes = Goes(table, folder, batch_rows=batch_rows)
    goes.suspend(upto, lambda stream: totals(stream, window), threads=1, device=device)
    goes.finish(lambda stream: totals(stream, window, parallelism=2), threads=2, device=device)
    return by_window(goes.written, 1)


def test_a_window_index_above_31_bits(tmp_path, device_name):
    window = sg.hopping("1600ms", every="700ms")
    found = in_two_goes({"ts": [1709315512577]}, 1, window, tmp_path, None, device_name)
    assert found == {(1709315511400, 0): [1, 0, 0], (1709315512100, 0): [1, 0, 0]}


@every_way
@pytest.mark.parametrize("upto", [15, 31, 32])
def test_overlapping_windows_each_count_all_their_rows(tmp_path, device_name, batch_rows, upto):
    times = {"ts": list(range(0, 60_000, 1000))}
    found = in_two_goes(times, upto, sg.hopping("30s", every="3s"), tmp_path, batch_rows, device_name)
    assert found == {(s * 1000, 0): [min(s + 30, 60) - max(s, 0), 0, 0] for s in range(-27, 60, 3)}


@every_way
def test_zeros_and_nans_are_each_one_group(tmp_path, device_name, batch_rows):
    # Each kind meets its other spelling only after the restore.
    columns = {"key": [-0.0, -math.nan, None, 0.0, math.nan], "ts": [0] * 5}
    found = in_two_goes(columns, 3, None, tmp_path, batch_rows, device_name, pa.float64())
    assert {key: each[0] for (_, key), each in found.items()} == {0.0: 2, ("float", "nan"): 2, None: 1}


@every_way
def test_a_sum_may_be_saved_in_overflow(tmp_path, device_name, batch_rows):
    for order, terms in enumerate(itertools.permutations([INT64_MAX, 1, -1])):
        found = in_two_goes({"n": terms, "ts": [0] * 3}, 2, None, tmp_path / str(order), batch_rows, device_name)
        assert found == {(0, 0): [3, INT64_MAX, INT64_MAX]}


@every_way
@pytest.mark.parametrize("upto", [1, 2])
def test_a_sum_that_ends_in_overflow_is_an_error(tmp_path, device_name, batch_rows, upto):
    with pytest.raises(sg.DataError, match='"total" overflows int64'):
        in_two_goes({"n": [INT64_MAX, 1], "ts": [0, 0]}, upto, None, tmp_path, batch_rows, device_name)


def test_windows_of_windows_with_no_key(tmp_path):
    def build(stream):
        seconds = totals(stream, sg.tumbling("1s"))
        return totals(seconds.select(n="total"), sg.hopping("4s", every="2s"), keys=())

    table = {"key": [row % 3 for row in range(100)], "n": [1] * 100, "ts": list(range(0, 10_000, 100))}
    goes = Goes(table, tmp_path, batch_rows=9)
    goes.stop(35, build, threads=4)
    goes.suspend(61, build, threads=1)
    goes.finish(build, threads=2)

    seconds = {start: min(start + 4, 10) - max(start, 0) for start in range(-2, 10, 2)}
    assert by_window(goes.written, 0) == {(start * 1000,): [3 * n, 10 * n, 4] for start, n in seconds.items()}
