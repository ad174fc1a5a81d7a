"""Nested and exact types on a device: every form of a column gives back the Arrow array that it was made from."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from streamgpu.columns import convert
from streamgpu.columns.batch import Batch
from streamgpu.columns.sizes import row_sizes
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.sorting import SortKey, sort_rows
from streamgpu.state.rows.store import RowStore
from streamgpu.state.store.run import hashes_of
from streamgpu.state.words import Words

ITEM = pa.struct({"sku": pa.string(), "price": pa.decimal128(38, 2), "tags": pa.list_(pa.string())})
ITEMS = [{"sku": "é", "price": Decimal("-1.25"), "tags": ["", None, "b"]}, None, {"sku": None, "tags": []}]


def decimals(type):
    most = 10**type.precision - 1
    return pa.array([None if n is None else Decimal(f"{n}e-2") for n in (7, most, None, -most, -1, 0)], type)


ARRAYS = {
    "decimal32": decimals(pa.decimal32(9, 2)),
    "narrow": decimals(pa.decimal128(18, 2)),
    "wide": decimals(pa.decimal128(38, 2)),
    "wide256": decimals(pa.decimal256(19, 2)),
    "widest": decimals(pa.decimal256(76, 2)),
    "items": pa.array([ITEMS[:1], ITEMS, None, [], ITEMS[1:], [None]], pa.list_(ITEM)),
    "item": pa.array([{"sku": "x"}, *ITEMS, {}, {"tags": [None]}], ITEM),
    "empty": pa.array([{}, {}, None, {}, None, {}], pa.struct({})),
    "map": pa.array([{"a": 1}, {"a": 1, "b": None}, None, {}, {"": 2}, {"b": 1}], pa.map_(pa.string(), pa.int8())),
    "deep": pa.array([[[1]], [[1], []], None, [[], [1]], [None], []], pa.large_list(pa.list_(pa.time32("s")))),
    "vector": pa.array([[0, 1], [1.5, None], None, [2, 3], [3, 2], [None, None]], pa.list_(pa.float32(), 2)),
    "view": pa.array([[True], [False, True], None, [], [None], [False]], pa.list_view(pa.bool_())),
    "uuid": pa.array([bytes([n]) * 16 if n else None for n in (1, 2, 0, 3, 4, 5)], pa.uuid()),
    "interval": pa.array([(1, 2, 3), (0, 0, 0), None, (1, 2, 4), (-1, 0, 0), (0, 1, 0)], pa.month_day_nano_interval()),
    "coded": pa.array([["a"], ["b", "a"], None, [], [None], ["b"]], pa.list_(pa.dictionary(pa.int32(), pa.string()))),
    "union": pa.UnionArray.from_dense(
        pa.array([0, 1, 0, 1, 0, 0], pa.int8()),
        pa.array([0, 0, 1, 1, 2, 3], pa.int32()),
        [pa.array([1, None, 3, 4]), pa.array(["a", "1"])],
    ),
}
ROWS = pa.record_batch(ARRAYS).slice(1)


def words(numbers, stream):
    return Words(stream.upload(np.array(numbers, np.int64)), len(numbers))


def assert_rows(batch, expected, stream):
    actual = batch.to_arrow(stream)
    actual.validate(full=True)
    assert actual.schema == expected.schema
    assert actual.to_pydict() == expected.to_pydict()


def test_state_gives_back_any_type_and_its_columns_can_be_picked_and_sliced(stream):
    store = RowStore(ROWS.schema, stream)
    store.append(Batch.from_arrow(ROWS))
    store.keep(words([4, 3, 2, 1, 0], stream))
    taken = store.take(words([4, 3, 2, 1, 0], stream))
    store.clear()
    assert_rows(taken, ROWS, stream)
    assert_rows(taken.slice(1, 3), ROWS.slice(1, 3), stream)
    assert_rows(taken.take(words([3, 0, 0], stream).buffer, 3, stream), ROWS.take([3, 0, 0]), stream)
    assert_rows(taken.slice(2, 0), ROWS.slice(0, 0), stream)
    store.append(taken.slice(3, 2))
    assert_rows(store.take(words([1, -1], stream), missing=True), ROWS.take(pa.array([4, None])), stream)


def test_values_are_one_key_only_if_they_are_equal(stream):
    for name in ROWS.schema.names:
        twice = pa.concat_batches([ROWS.select([name])] * 2)
        index = KeyIndex(twice.schema, stream)
        ids = stream.download_array(index.add(Batch.from_arrow(twice)).buffer)[:10].tolist()
        values = twice[name].to_pylist()
        assert [ids.index(id) for id in ids] == [values.index(value) for value in values], name


@pytest.mark.parametrize(("exact", "count"), [(False, 2), (True, 4)])
def test_floats_inside_a_key_are_grouped_as_bare_ones_are(stream, exact, count):
    nans = np.array([0x7FF8000000000000, 0x7FF8000000000001]).view(np.float64)
    keys = pa.record_batch({"key": pa.ListArray.from_arrays(range(5), np.array([0.0, -0.0, *nans]))})
    index = KeyIndex(keys.schema, stream, exact=exact)
    index.add(Batch.from_arrow(keys))
    assert index.count == count


def test_the_stable_hash_is_that_of_the_documented_bytes():
    def hashed(array):
        return hashes_of(Batch.from_arrow(pa.record_batch({"key": array}))).tolist()

    def cell(word, data=b""):
        return b"\1" + word.to_bytes(8, "little") + data

    assert hashed(pa.array([Decimal("-1.25")], pa.decimal128(18, 2))) == hashed(pa.array([-125]))
    wide = ((1 << 127) - 125).to_bytes(16, "big")
    assert hashed(pa.array([Decimal("-1.25")], pa.decimal128(38, 2))) == hashed(pa.array([wide]))
    packed = cell(2) + cell(3, b"abc") + bytes(9)
    assert hashed(pa.array([{"n": 7, "tags": ["abc", None]}])) == hashed(pa.array([cell(7) + cell(30, packed)]))


@pytest.mark.parametrize("name", ["narrow", "wide", "widest"])
def test_decimals_sort_as_numbers(stream, name):
    order = sort_rows([SortKey(Batch.from_arrow(ROWS).words((name,), stream))], 5, stream)
    assert stream.download_array(order.buffer)[:5].tolist() == [2, 3, 4, 0, 1]


def test_a_list_that_rows_share_counts_for_each(stream):
    lists = Batch.from_arrow(pa.record_batch({"texts": [["x" * 1000, "y"], ["z"]]})).columns["texts"]
    batch = Batch(2, {"texts": convert.on_device(lists, 2, None, stream)})
    sizes = row_sizes(batch.take(words([0, 1, 0], stream).buffer, 3, stream), stream)
    assert sizes.tolist() == [1013, 9, 1013]
