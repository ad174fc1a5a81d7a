import datetime as dt

import numpy as np
import pyarrow as pa
import pytest

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import StructColumn

ARRAYS = [
    pa.array([1, None, -128, 127], pa.int8()),
    pa.array([1, None, 0, 2**32 - 1], pa.uint32()),
    pa.array([1, None, 0, 2**64 - 1], pa.uint64()),
    pa.array([1, 2, -(2**63), 2**63 - 1]),
    pa.array([0.1, None, -0.0, float("inf")], pa.float32()),
    pa.array([0.1, None, 5e-324, 1e308]),
    pa.array([True, None, False, True]),
    pa.array(["", None, "naïve", "x" * 100]),
    pa.array(["", None, "", ""]),
    pa.array(["a", None, "b", "a longer string than twelve"], pa.string_view()),
    pa.array([b"\xff", None, b"", b"\0"], pa.large_binary()),
    pa.array(["a", None, "b", "a"]).dictionary_encode(),
    pa.array([0, None, -1, 1_700_000_000_000], pa.timestamp("ms", "Europe/Paris")),
    pa.array([dt.date(1969, 12, 31), None, dt.date(2024, 2, 29), dt.date(1, 1, 1)]),
    pa.nulls(4),
]


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: str(array.type))
def test_kept_rows_of_a_sliced_column_survive_the_trip_through_words(array, stream):
    array = pa.concat_arrays([array] * 60).slice(11, 203)
    keep = np.random.default_rng(1).integers(0, 2, len(array), dtype=np.uint8)
    words = Batch.from_arrow(pa.record_batch({"x": array})).words(("x",), stream)

    back = Batch(len(array), {"x": words}, stream.upload(keep)).to_arrow(stream)["x"]

    back.validate(full=True)
    assert back.type == array.type
    assert back.to_pylist() == [value for value, kept in zip(array.to_pylist(), keep, strict=True) if kept]


def test_host_and_struct_columns_follow_the_same_rows(stream):
    source = Batch.from_arrow(pa.record_batch({"n": [1, None, 3], "list": [[1], [], None]}))
    point = StructColumn(pa.struct({"n": pa.int64()}), {"n": source.words(("n",), stream)}, stream.upload(b"\1\0\1"))

    batch = Batch(3, {"point": point, "list": source.columns["list"]}, stream.upload(b"\0\1\1"))

    assert batch.to_arrow(stream).to_pylist() == [{"point": None, "list": []}, {"point": {"n": 3}, "list": None}]


def test_a_batch_with_no_columns_keeps_its_row_count(stream):
    assert Batch(3, {}, stream.upload(b"\1\0\1")).to_arrow(stream).num_rows == 2


def test_a_columns_words_last_when_another_task_converts_it_too(stream):
    batch = Batch.from_arrow(pa.record_batch({"x": [1, None, 3]}))
    words = batch.words(("x",), stream)
    batch.words(("x",), stream.device.stream())
    assert batch.words(("x",), stream) is words
