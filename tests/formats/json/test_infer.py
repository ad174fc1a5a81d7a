"""An inferred schema reads every sampled record."""

import json
from decimal import Decimal

import pyarrow as pa
import pytest

from streamgpu.core.errors import ConnectorError
from streamgpu.devices.cpu import HOST
from streamgpu.formats.json.infer import infer_schema
from tests.formats.json.support import decode_lines


def records_of(values):
    return [json.dumps({"v": value}).encode() for value in values]


@pytest.mark.parametrize(
    ("values", "type"),
    [
        ([1, None, -(2**63)], pa.int64()),
        ([1, 2**63], pa.uint64()),
        ([1, 2.5], pa.float64()),
        ([True, None], pa.bool_()),
        ([None], pa.string()),
        ([[None, 1], []], pa.list_(pa.int64())),
        ([[]], pa.list_(pa.string())),
        (
            [{"b": 1}, None, {"a": [{"c": 1}], "b": 0.5}],
            pa.struct({"b": pa.float64(), "a": pa.list_(pa.struct({"c": pa.int64()}))}),
        ),
        (["2024-01-01 00:00:00", None], pa.timestamp("us")),
        (["2024-01-01T00:00:00.5Z", "2024-01-01T00:00+05:30"], pa.timestamp("us", "UTC")),
        (["2024-01-01T00:00:00.123456789Z"], pa.timestamp("ns", "UTC")),
        (["2024-01-01T00:00:00.123456789Z", "0001-01-01T00:00:00Z"], pa.string()),
        (["2024-01-01T00:00:00.1234567891"], pa.string()),
        (["2024-01-01T00:00:00", "soon"], pa.string()),
        (["2024-02-30T00:00:00"], pa.string()),
        (["2024-01-01"], pa.string()),
        (["05/Mar/2024:21:34:02 +0000", "2024-03-05 21:34:02 UTC"], pa.timestamp("us", "UTC")),
        (["2024-03-05 21:34:02,123"], pa.timestamp("us")),
        (["01/02/2024 10:00"], pa.string()),
        (["t", "f"], pa.string()),
    ],
)
def test_types(values, type):
    schema = infer_schema(records_of(values))
    assert schema == pa.schema({"v": type})
    assert decode_lines(records_of(values), schema, HOST).batch.to_arrow(HOST).num_rows == len(values)


def test_bad_records_are_passed_over():
    too_deep = [b'{"d":' + b"[" * depth + b"]" * depth + b"}" for depth in (128, 100_000)]
    records = [b'{"b":1}', b'{"x":', b"[1]", b"", b'{"x":NaN}', b'{"x":"\xff"}', *too_deep, b'{"a":"z","\\ud800":1}']
    assert infer_schema(records) == pa.schema({"b": pa.int64(), "a": pa.string()})


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (records_of([{"a": [1]}, {"a": ["x"]}]), r'column "v.a\[\]" has both numbers and strings'),
        (records_of([1, True]), 'column "v" has both booleans and numbers'),
        (records_of([-1, 2**63]), 'column "v" has integers that no 64-bit type holds'),
        ([b"1", b"{"], "no JSON object"),
    ],
)
def test_what_cannot_be_inferred_asks_for_a_schema(records, message):
    with pytest.raises(ConnectorError, match=message + ".*Pass schema="):
        infer_schema(records)


def test_every_record_of_a_line_is_sampled():
    assert infer_schema([b'\0\0{"a":1}{"b":2} {"c":', b'{"x":1},"y":2}']).names == ["a", "b"]


def test_a_stray_value_does_not_decide_a_columns_type():
    assert infer_schema(records_of([*range(20), "oops"])) == pa.schema({"v": pa.int64()})


@pytest.mark.parametrize("values", [[0.5, 2**53 + 1], [{f"user-{n}": 1} for n in range(1001)]], ids=["rounds", "keys"])
def test_a_schema_that_would_do_harm_is_not_inferred(values):
    with pytest.raises(ConnectorError, match=r'column "v".*Pass schema='):
        infer_schema(records_of(values))


@pytest.mark.parametrize(
    ("text", "type"),
    [
        ("1234567890123456.78", pa.decimal128(38, 2)),
        ("-900719925474099.31", pa.decimal128(38, 2)),
        ("1.234567890123456789", pa.decimal128(38, 18)),
        ("0.10000000000000001", pa.float64()),
        ("1709674442123.4568", pa.float64()),
        ("1.000000000000000056e-01", pa.float64()),
        ("0.500000000000000000000000", pa.float64()),
    ],
)
def test_a_number_that_a_float_would_round_is_a_decimal_in_the_sample_and_rejected_after_it(text, type):
    records = [b'{"v":0.5}', b'{"v":%s}' % text.encode()]
    assert infer_schema(records) == pa.schema({"v": type})
    value = float(text) if type == pa.float64() else Decimal(text)
    assert decode_lines(records, {"v": type}, HOST, inferred=True).batch.to_arrow(HOST)["v"].to_pylist() == [0.5, value]
    later = decode_lines(records, {"v": pa.float64()}, HOST, inferred=True)
    assert later.bad_rows.tolist() == ([] if type == pa.float64() else [1])


def test_an_inferred_column_rejects_what_it_would_alter():
    schema = {"s": pa.string(), "b": pa.bool_(), "t": pa.timestamp("us")}
    records = [b'{"s":7}', b'{"b":"t"}', b'{"b":1}', b'{"t":5}', b'{"t":"2024-01-01 00:00:00.0000001"}']
    assert len(decode_lines(records, schema, HOST, inferred=True).bad_rows) == len(records)
    assert not len(decode_lines(records, schema, HOST).bad_rows)
