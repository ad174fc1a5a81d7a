"""What the encoder writes, Python's json reads back."""

import json
import random
import struct
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from streamgpu.core.errors import TopologyError
from streamgpu.devices.cpu import HOST
from streamgpu.formats.json.encoder import JsonEncoder
from streamgpu.formats.json.infer import infer_schema
from tests.formats.json.support import BAD, column, decode_text


def encode(batch, newline=False):
    encoded = JsonEncoder(batch.schema).encode(batch, newline=newline)
    encoded.validate(full=True)
    return encoded


def texts(values, type=None):
    """The JSON of each value, which must be the same when it comes from the middle of an array."""
    batch = pa.record_batch({"v": values if isinstance(values, pa.Array) else pa.array(values, type)})
    found = encode(batch).to_pylist()
    assert encode(batch.slice(1)).to_pylist() == found[1:]
    return [text.decode().removeprefix('{"v":').removesuffix("}") for text in found]


@pytest.mark.parametrize("name", ["int8", "uint16", "int32", "int64", "uint64"])
def test_integers(name):
    limits = np.iinfo(name)
    numbers = [sign * (10**digits - less) for digits in range(21) for less in (0, 1) for sign in (1, -1)]
    numbers += [random.Random(bits).getrandbits(bits) for bits in range(1, 65)]
    numbers = [None, limits.min, limits.max, *(number for number in numbers if limits.min <= number <= limits.max)]
    assert texts(numbers, pa.type_for_alias(name)) == [json.dumps(number) for number in numbers]


def test_floats_read_back_as_the_same_floats():
    floats = np.frombuffer(random.Random(1).randbytes(8 * 2000))
    floats = [*floats[np.isfinite(floats)].tolist(), 0.0, -0.0, 1.0, -20.0, 1e15, 1e21, 123456789.0, 5e-324]
    found = [json.loads(text) for text in texts(floats)]
    assert all(isinstance(value, float) for value in found)
    assert struct.pack(f"{len(found)}d", *found) == struct.pack(f"{len(found)}d", *floats)


def test_floats_are_short_and_what_json_lacks_is_a_string():
    assert texts([0.1, 3.0, None]) == ["0.1", "3.0", "null"]
    assert texts([np.nan, -np.nan, np.inf, -np.inf]) == ['"NaN"', '"NaN"', '"Infinity"', '"-Infinity"']
    assert texts([0.1, -3.0], pa.float32()) == ["0.1", "-3.0"]
    assert texts(pa.array(np.array([0.5, 2], np.float16))) == ["0.5", "2.0"]


@pytest.mark.parametrize("name", ["float16", "float32", "float64"])
def test_floats_that_are_not_finite_read_back(stream, name):
    floats = pa.array(np.array([np.nan, np.inf, -np.inf, 1.5], name), mask=np.zeros(4, bool))
    lists = pa.ListArray.from_arrays([0, 4, 4, 4, 4], floats)
    batch = pa.record_batch({"v": floats, "o": pa.StructArray.from_arrays([floats], ["f"]), "l": lists})
    raw = encode(batch, newline=True).buffers()[2].to_pybytes()
    assert json.loads(raw.splitlines()[0]) == {
        "v": "NaN",
        "o": {"f": "NaN"},
        "l": ["NaN", "Infinity", "-Infinity", 1.5],
    }
    assert repr(decode_text(raw, batch.schema, stream).batch.to_arrow(stream).to_pylist()) == repr(batch.to_pylist())
    assert infer_schema(raw.splitlines()).types == [
        pa.float64(),
        pa.struct({"f": pa.float64()}),
        pa.list_(pa.float64()),
    ]


def test_a_column_with_no_finite_float_is_inferred_as_floats():
    lines = [b'{"x":"NaN","word":"Infinity"}', b'{"x":"-Infinity","word":"Pool"}']
    assert infer_schema(lines).types == [pa.float64(), pa.string()]


def test_no_other_string_is_a_float(stream):
    others = ["", "-", "nan", "-NaN", "NaN ", "Na", "inf", "+Infinity", "Infinit", "Infinityy", "--Infinity", "1.5"]
    assert column(map(json.dumps, others), pa.float64(), stream) == [BAD] * len(others)
    assert column(['"NaN"'], pa.int64(), stream) == [BAD]


def test_decimals_are_exact_numbers():
    values = [Decimal("-12345678901234567890.0123456789"), Decimal(0), Decimal("1e-10"), None]
    assert [json.loads(text, parse_float=Decimal) for text in texts(values, pa.decimal128(38, 10))] == values


@pytest.mark.parametrize(
    "type", [pa.string(), pa.large_string(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())]
)
def test_strings_are_escaped_as_python_escapes_them(type):
    values = ["", None, "".join(map(chr, range(300))), "€😀", "x" * 31, "x" * 32 + '"', "x" * 99, "\0" * 9000]
    assert texts(values, type) == [json.dumps(value, ensure_ascii=False) for value in values]


def test_no_byte_of_a_binary_value_is_lost():
    rng = random.Random(2)
    pieces = [b"a", b"\\", b"\n", "é".encode(), "😀".encode(), b"\xff", b"\x80", b"\xe2\x82", b"\xed\xa0\x80", b"\xf0"]
    values = [b"".join(rng.choices(pieces, k=rng.randrange(6))) for _ in range(500)]
    private = {0xDC00 + byte: 0xEF00 + byte for byte in range(0x80, 0x100)}
    expected = [value.decode(errors="surrogateescape").translate(private) for value in values]
    assert [json.loads(text) for text in texts(values)] == expected
    batch = pa.record_batch({"v": values})
    raw = encode(batch, newline=True).buffers()[2].to_pybytes()
    assert decode_text(raw, batch.schema, HOST).batch.to_arrow(HOST) == batch
    assert pytest.importorskip("pyarrow.json").read_json(pa.BufferReader(raw))["v"].to_pylist() == expected


def test_timestamps_agree_with_datetime():
    rng = random.Random(3)
    moments = [
        datetime.min + timedelta(rng.randrange(3_652_059), 0, rng.randrange(86_400 * 10**6)) for _ in range(2000)
    ]
    moments += [datetime.min, datetime.max, datetime(2000, 2, 29), datetime(1970, 1, 1)]
    assert texts(moments, pa.timestamp("us")) == [f'"{m.isoformat(timespec="microseconds")}"' for m in moments]


@pytest.mark.parametrize(
    ("type", "value", "text"),
    [
        (pa.timestamp("s", "UTC"), -1, '"1969-12-31T23:59:59Z"'),
        (pa.timestamp("ms", "Asia/Tokyo"), 5, '"1970-01-01T00:00:00.005Z"'),
        (pa.timestamp("ns"), -(2**63), '"1677-09-21T00:12:43.145224192"'),
        (pa.timestamp("s"), 2**63 - 1, '"+292277026596-12-04T15:30:07"'),
        (pa.date32(), -719_529, '"-0001-12-31"'),
        (pa.date32(), date(2024, 2, 29), '"2024-02-29"'),
        (pa.date64(), date(1969, 12, 31), '"1969-12-31"'),
        (pa.time32("s"), time(1, 2, 3), '"01:02:03"'),
        (pa.time64("us"), time(23, 59, 59, 70), '"23:59:59.000070"'),
        (pa.duration("ms"), timedelta(seconds=-2), "-2000"),
        (pa.bool_(), True, "true"),
        (pa.bool_(), False, "false"),
        (pa.null(), None, "null"),
        (pa.binary(2), b"ab", '"ab"'),
        (pa.struct([]), {}, "{}"),
        (pa.list_(pa.int8(), 2), [1, None], "[1,null]"),
        (pa.large_list(pa.string()), [], "[]"),
        (pa.map_(pa.string(), pa.int8()), [("k", 1)], '[{"key":"k","value":1}]'),
    ],
    ids=str,
)
def test_each_type_s_form(type, value, text):
    assert texts([None, value, None, value], type) == ["null", text, "null", text]


def test_nested_values():
    values = [
        {"a": [[1, None], [], None], "o": {"l": [{"s": "x"}, None, {"s": None}], "f": 1.0}},
        None,
        {"a": None, "o": None},
        {"a": [[2]], "o": {"l": [], "f": None}},
    ] * 5
    assert texts(values) == [json.dumps(value, separators=(",", ":")) for value in values]


def test_rows_fill_the_data_buffer():
    batch = pa.record_batch({'a"\n': [1, 2], "é" * 40: ["x", None]})
    lines = "".join(json.dumps(row, separators=(",", ":"), ensure_ascii=False) + "\n" for row in batch.to_pylist())
    assert encode(batch, newline=True).buffers()[2].to_pybytes() == lines.encode()
    assert encode(batch.select([])).to_pylist() == [b"{}", b"{}"]
    assert encode(batch.slice(0, 0)).to_pylist() == []


def test_a_type_that_json_cannot_hold():
    with pytest.raises(TopologyError, match=r'column "o.l\[\]" has type run_end_encoded'):
        JsonEncoder(pa.schema({"o": pa.struct({"l": pa.list_(pa.run_end_encoded(pa.int32(), pa.int8()))})}))
