"""A batch that is large enough for a GPU to combine its rows gives the sums of plain Python, and costs few atomics."""

import itertools
import statistics

import numpy as np
import pyarrow as pa
import pytest

from streamgpu.columns.batch import TIME, WEIGHT, Batch
from streamgpu.devices.emulated.costs import counted, total
from streamgpu.kernels.kernel import generate
from streamgpu.kernels.lang import signed
from streamgpu.state import gpu_insert
from streamgpu.state.accumulators import aggregate_of
from streamgpu.state.codegen import partial_kernel, result_kernel
from streamgpu.state.layout import RecordLayout
from streamgpu.state.panes import Panes
from streamgpu.state.slots import _MAX_SLOTS, CLAIMED, INDEX, TAG, Slots
from streamgpu.state.table import AccumulatorTable
from streamgpu.state.words import Words
from tests.devices.support import own_device

ROWS = 5000
MEASURES = [("n", None, "count"), ("sum", "i", "sum"), ("max", "i", "max"), ("mean", "f", "mean"), ("var", "f", "var")]
TYPES = {None: None, "i": pa.int64(), "f": pa.float64()}


def layout_of(key_type, measures, **options):
    formulas = [(name, column, aggregate_of(function, TYPES[column], 1)) for name, column, function in measures]
    return RecordLayout(pa.schema({"k": key_type}), formulas, **options)


def table_of(layout, stream):
    return AccumulatorTable(layout, Panes(1000, 1000), stream)


def results(table, stream):
    found, outputs = table.everything(), table.layout.results
    batch = table.read(result_kernel(table.layout), outputs, found.indices, found.count, 1, 1, stream.write([1 << 62]))
    return {row["k"]: row for row in batch.to_arrow(stream).to_pylist()}


def rows_of(keys, seed=0):
    """The integers' low words carry often, and the last key has only nulls."""
    random, count = np.random.default_rng(seed), len(keys)
    nulls = (random.random((2, count)) < 0.2) | (keys == keys.max())
    ints, floats = random.integers(-(1 << 45), 1 << 45, count), random.normal(1e6, 1, count)
    columns = {"k": keys, "i": pa.array(ints, mask=nulls[0]), "f": pa.array(floats, mask=nulls[1])}
    return pa.record_batch(columns | {TIME: np.zeros(count, np.int64)})


@pytest.mark.parametrize("groups", [2, 40, 3000])
def test_rows_and_partial_rows_are_added_whether_or_not_their_groups_fit_in_shared_memory(stream, groups):
    layout, random = layout_of(pa.int64(), MEASURES), np.random.default_rng(groups)
    batches = [rows_of(random.integers(0, groups, ROWS), seed) for seed in range(2)]
    table, merged = table_of(layout, stream), table_of(layout, stream)
    for batch in batches:
        table.add(Batch.from_arrow(batch))
    found = table.everything()
    copies = -(-ROWS // found.count)
    indices = stream.upload(np.tile(stream.download_array(found.indices)[: found.count], copies))
    merged.merge(table.read(partial_kernel(layout), layout.partial, indices, found.count * copies, 1000, 1000))

    members = {}
    for row in pa.Table.from_batches(batches).to_pylist():
        members.setdefault(row["k"], []).append(row)
    for answers, times in (results(table, stream), 1), (results(merged, stream), copies):
        assert answers.keys() == members.keys()
        for key, rows in members.items():
            ints, floats = ([row[name] for row in rows if row[name] is not None] for name in "if")
            got, count = answers[key], len(floats) * times
            wanted = len(rows) * times, sum(ints) * times if ints else None, max(ints, default=None)
            assert (got["n"], got["sum"], got["max"]) == wanted
            assert got["mean"] == (pytest.approx(statistics.fmean(floats), rel=1e-12) if floats else None)
            variance = np.var(floats) * count / (count - 1) if count > 1 else None
            assert got["var"] == (None if variance is None else pytest.approx(variance, rel=1e-6, abs=1e-9))


def test_rows_with_string_keys_are_combined(stream):
    table, keys = table_of(layout_of(pa.string(), MEASURES[:1]), stream), np.arange(ROWS) % 3
    table.add(Batch.from_arrow(pa.record_batch({"k": pa.array(keys).cast(pa.string()), TIME: keys * 0})))
    assert {key: row["n"] for key, row in results(table, stream).items()} == {"0": 1667, "1": 1667, "2": 1666}


def test_weighted_rows_are_combined_even_where_their_count_comes_to_nothing(stream):
    table = table_of(layout_of(pa.int64(), MEASURES[:2], weighted=True), stream)
    keys, values, weights = np.arange(ROWS) // 2 % 3, np.arange(ROWS) ** 2, np.resize([1, -1], ROWS)
    for last in weights, weights * 0 + 2:
        table.add(Batch.from_arrow(pa.record_batch({"k": keys, "i": values, WEIGHT: last, TIME: keys * 0})))
    wanted = {key: (2 * (keys == key).sum(), (values * (weights + 2))[keys == key].sum()) for key in range(3)}
    assert {key: (row["n"], row["sum"]) for key, row in results(table, stream).items()} == wanted


@pytest.mark.parametrize("measures", [0, 2])
def test_the_records_that_stay_are_found_after_the_others_are_freed(stream, measures):
    table, keys = table_of(layout_of(pa.int64(), MEASURES[:measures]), stream), np.arange(700)
    batch = Batch.from_arrow(pa.record_batch({"k": keys, "i": 3 * keys, TIME: keys * 0}))
    table.add(batch)
    stays = (keys % 7 == 3) & (keys < 400) | (keys > 620)
    gone = stream.download_array(table.find(batch).buffer)[~stays]
    table.remove(Words(stream.upload(gone), len(gone)), at_once=True)

    assert np.array_equal(stream.download_array(table.find(batch).buffer) >= 0, stays)
    found = {key: row.get("sum", 3 * key) for key, row in results(table, stream).items()}
    assert found == {key: 3 * key for key in keys[stays].tolist()}


@pytest.mark.slow
@pytest.mark.parametrize("groups", [1, 16, 100])
def test_few_groups_cost_a_tenth_of_a_global_atomic_a_row(groups):
    """With the reference job's aggregates, from the first batch on."""
    stream, random, rows = own_device().stream(), np.random.default_rng(groups), 4 * 4096
    table = table_of(layout_of(pa.int64(), MEASURES[:3]), stream)
    with counted() as costs:
        for _ in range(4):
            columns = {"k": random.integers(0, groups, rows), "i": random.integers(0, 10**6, rows)}
            table.add(Batch.from_arrow(pa.record_batch(columns | {TIME: np.zeros(rows, np.int64)})))
            assert table.count() == groups
    assert 0 < total(costs).atomics / (4 * rows) <= 0.1


@pytest.mark.parametrize("room", [768, 1500, 6000])
def test_every_slot_is_found_after_growing(stream, room):
    """They are three quarters full, so there are long runs, of which one wraps around."""
    tags = np.random.default_rng(0).integers(0, 1 << 32, 700) | 1
    tags[:40] |= 0xFFFF0000
    slots = {signed(int(tag) << 32 | index) for index, tag in enumerate(tags)}
    old, words = Slots(stream, 768, dense=True), [0] * 1024
    for slot in slots:
        words[next(at % 1024 for at in itertools.count(slot >> old.shift) if not words[at % 1024])] = slot
    old.buffer = stream.upload(np.array(words))

    grown = old.grown(room)

    words = stream.download_array(grown.buffer).tolist()
    assert sorted(filter(None, words)) == sorted(slots)
    for slot in slots:
        probed = (words[at % len(words)] for at in itertools.count(slot >> grown.shift))
        assert slot in itertools.takewhile(bool, probed)


@pytest.mark.parametrize("at", [0, _MAX_SLOTS - 2, _MAX_SLOTS - 1])
def test_the_row_that_made_a_record_fills_in_its_slot_even_at_the_end_of_the_largest_table(stream, at):
    """Only that one slot of the table exists."""
    source = f"""{gpu_insert._RECORD_OF}
def settle(at: int, places: Longs, slot: Longs, out: Longs) -> None:
    for row in range(thread_index(), 4, thread_count()):
        out[row] = record_of(row, places, longs_at(address_of(slot) - 8 * at))
"""
    settle = generate("settle", source, {"CLAIMED": CLAIMED, "INDEX": INDEX, "TAG": TAG})
    places = stream.upload(np.array([signed(at + 1 << 32 | 7), CLAIMED | 0, -1, 5]))
    slot, out = stream.write([3 << 32 | CLAIMED | 0]), stream.allocate(32)

    stream.launch(settle, 4, at, places, slot, out)

    assert stream.read(out) == [-1, 7, -1, 5] and stream.read(slot) == [3 << 32 | 7]
