from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest

from streamgpu import BoltError
from streamgpu.columns.conform import conform

POINT = pa.struct({"a": pa.int64(), "b": pa.string()})


@pytest.mark.parametrize(
    ("values", "type"),
    [
        ([1.7], pa.uint8()),
        ([256], pa.uint8()),
        ([[1.7]], pa.list_(pa.int64())),
        ([{"a": 1.7, "b": ""}], POINT),
        ([{"a": 1, "c": 2}], POINT),
        ([1e300], pa.float32()),
        (pa.array([[1e300]]), pa.list_(pa.float32())),
    ],
)
def test_a_value_that_would_change_is_refused(values, type):
    with pytest.raises(BoltError, match='column "v"'):
        conform({"v": values}, pa.schema({"v": type}))


@pytest.mark.parametrize(
    ("values", "type"),
    [
        ([2**64 - 1, None], pa.uint64()),
        ([1, 2.5, float("inf")], pa.float32()),
        ([[], None, [1]], pa.list_(pa.int8())),
        ([{"b": "x", "a": 1}, None], POINT),
        ([None], POINT),
        ([[("k", 1)]], pa.map_(pa.string(), pa.int64())),
        ([Decimal("1.50")], pa.decimal128(4, 2)),
        ([date(2024, 2, 29)], pa.date32()),
        ([], pa.int32()),
    ],
)
def test_python_values_that_fit_are_kept(values, type):
    column = conform({"v": values}, pa.schema({"v": type}))["v"]
    assert (column.type, column.to_pylist()) == (type, values)
