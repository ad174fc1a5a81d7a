"""Rows, limits and reasons."""

import functools
import json

import numpy as np
import pyarrow as pa
import pytest

from streamgpu.core.errors import TopologyError
from streamgpu.formats.base import MAX_NESTING
from streamgpu.formats.json.decoder import PADDING, JsonDecoder, check_schema
from tests.formats.json.support import (
    BAD,
    EMPTY,
    decode_lines,
    decode_messages,
    decode_text,
    outcomes,
    staged,
)

N = {"n": pa.int64()}


def test_a_bad_line_costs_that_line_alone(stream):
    rows = decode_text(b'{"n":1}\n{"n":2zz}\r\n{"n":004}\n{"n":3}', N, stream)
    assert outcomes(rows, stream) == [{"n": 1}, BAD, BAD, {"n": 3}]
    assert rows.payloads(np.arange(4)).to_pylist() == [b'{"n":1}', b'{"n":2zz}', b'{"n":004}', b'{"n":3}']


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        (b'{"n":1}{"n":2,"s":"}{"} {"n":3}', [1, 2, 3]),
        (b'{"n":1}{"n":}{"n":3}{"n":', [1, BAD, 3, BAD]),
        (b'\0\0{"n":1}\0', [1]),
        (b"\0" * 300, []),
        (b'{"n":1,"s":"cu\0\0\0\0\0{"n":2}', [BAD, 2]),
        (b'{"n":1},"o":{"n":2}{"n":3}}', [BAD]),
        (b'{"o":\0{"n":2}}', [BAD]),
    ],
)
def test_a_line_may_hold_several_records_and_nuls(stream, line, wanted):
    rows = decode_text(b'{"n":0}\n\n' + line + b'\r\n{"n":9}', N, stream)
    assert [row if row == BAD else row["n"] for row in outcomes(rows, stream)] == [0, *wanted, 9]
    assert rows.lines.tolist() == [0, *[2] * len(wanted), 3] and rows.batch.rows + rows.left_out == 4


def test_no_message_takes_another_s_row(stream):
    rows = decode_messages([b'{"n":0}', b'{"n":1}{"n":2}', b"", None, b" ", b'\n{"n":\n3}\n'], N, stream)
    assert outcomes(rows, stream) == [{"n": 0}, BAD, EMPTY, EMPTY, BAD, {"n": 3}]
    assert rows.payloads(np.array([1, 2, 3])).to_pylist() == [b'{"n":1}{"n":2}', b"", b""]


def test_zero_and_the_empty_string_are_not_null(stream):
    rows = decode_lines([b'{"n":0,"s":""}', b'{"n":null}'], N | {"s": pa.string()}, stream)
    assert outcomes(rows, stream) == [{"n": 0, "s": ""}, {"n": None, "s": None}]


@pytest.mark.parametrize(
    ("raw", "wanted"),
    [
        (b"", []),
        (b"\n", [EMPTY]),
        (b'\xef\xbb\xbf{"n":1}\r\n\r\n \t\n{}\r', [{"n": 1}, EMPTY, EMPTY, {"n": None}]),
        (b"\n" * 500 + b"{}\n", [EMPTY] * 500 + [{"n": None}]),
        (b'{"n":1', [BAD]),
    ],
    ids=["nothing", "newline", "windows", "newlines", "cut"],
)
def test_each_line_is_a_row(stream, raw, wanted):
    rows = decode_text(raw, N | {"l": pa.list_(pa.string())}, stream)
    assert outcomes(rows, stream) == [row | {"l": None} if isinstance(row, dict) else row for row in wanted]


def test_newlines_alone_take_no_more_memory_with_more_columns(stream):
    schema = {f"c{index}": pa.struct({"s": pa.string()}) for index in range(100)}
    before = pa.total_allocated_bytes()
    rows = decode_text(b"\n\r\n" * 5000, schema, stream)
    assert pa.total_allocated_bytes() - before < 50 * rows.batch.rows
    assert outcomes(rows, stream) == [EMPTY] * 10_000


def test_lines_end_at_every_place_in_a_block(stream):
    texts = ["x" * (length % 300) for length in range(0, 3000, 7)]
    rows = decode_lines([json.dumps({"s": text}).encode() for text in texts], {"s": pa.string()}, stream)
    assert outcomes(rows, stream) == [{"s": text} for text in texts]


def test_a_slice_of_staging_memory_is_decoded_in_place(stream):
    raw = b'{"n":7}\n{"n":8}'
    data = staged(b"abc" + raw, stream).slice(3, len(raw) + PADDING)
    assert outcomes(JsonDecoder(pa.schema(N)).decode_lines(data, len(raw), stream), stream) == [{"n": 7}, {"n": 8}]


def test_clean_input_has_no_flags(stream):
    batch = decode_lines([b'{"n":1,"m":null}', b'{"n":2}'], N | {"m": pa.int64()}, stream).batch
    assert batch.keep is None and batch.columns["n"].valid is None and batch.columns["m"].valid is not None


def test_with_no_columns_records_are_still_checked(stream):
    rows = decode_lines([b'{"n":1}', b'{"n":}', b"[]", b'{"n":"x"}'], {}, stream)
    assert rows.bad_rows.tolist() == [1, 2] and rows.batch.to_arrow(stream).num_rows == 2


def test_the_last_of_equal_keys_wins(stream):
    schema = N | {"o": pa.struct({"a": pa.int64(), "b": pa.int64()})}
    records = [b'{"n":"x","o":{"a":1},"n":2,"o":{"b":3}}', b'{"o":{"a":1},"o":null,"n":1,"\\u006e":null}']
    wanted = [{"n": 2, "o": {"a": None, "b": 3}}, {"n": None, "o": None}]
    assert outcomes(decode_lines(records * 3, schema, stream), stream) == wanted * 3


def test_many_columns_with_like_names(stream):
    names = [f"a_common_prefix_{index:03}_and_a_suffix" for index in range(300)] + [f"c{index}" for index in range(99)]
    record = {name: index for index, name in enumerate(names)}
    records = [json.dumps(dict(items)).encode() for items in (record.items(), reversed(record.items()))]
    wanted = dict(list(record.items())[::2])
    assert outcomes(decode_lines(records * 2, dict.fromkeys(wanted, pa.int64()), stream), stream) == [wanted] * 4


def test_unescaping_leaves_the_payload_alone(stream):
    record = b'{"s":"a\\n\\u00e9\\ud83d\\ude00\\/","b":"\\uefff\\u00e9"}'
    rows = decode_lines([record], {"s": pa.large_string(), "b": pa.binary()}, stream)
    assert outcomes(rows, stream) == [{"s": "a\né😀/", "b": b"\xff\xc3\xa9"}]
    assert rows.payloads(np.array([0])).to_pylist() == [record]


def test_null_elements_are_kept(stream):
    rows = decode_lines([b'{"a":[null,1]}', b'{"a":[ ]}', b"{}"], {"a": pa.large_list(pa.int8())}, stream)
    assert outcomes(rows, stream) == [{"a": [None, 1]}, {"a": []}, {"a": None}]


def test_records_over_the_size_limit(stream):
    records = [b'{"n":1}', b'{"n":12}\r', b'{"n":123}', b'{"n":4}']
    rows = decode_lines(records, N, stream, max_record_bytes=8)
    assert outcomes(rows, stream) == [{"n": 1}, {"n": 12}, BAD, {"n": 4}]
    assert rows.reasons.to_pylist() == ["the record is larger than the limit of 8 bytes"]


@pytest.mark.parametrize(("opening", "closing"), [(b"[", b"]"), (b'{"x":', b"}"), (b'[{"x":', b"}]")])
def test_records_over_the_nesting_limit(stream, opening, closing):
    def nested(depth):
        """Each has the layout of the first, at least until its brackets begin."""
        pairs, odd = divmod(depth - 2, len(closing))
        return b'{"o":{"x":' + opening * pairs + b"[" * odd + b"1" + b"]" * odd + closing * pairs + b'},"n":1}'

    records = [nested(depth) for depth in (3, MAX_NESTING, MAX_NESTING + 1, 20_000, 70)]
    mismatched = nested(MAX_NESTING).replace(b'},"n"', b'],"n"')
    rows = decode_lines([*records, mismatched], N, stream)
    assert outcomes(rows, stream) == [{"n": 1}, {"n": 1}, BAD, BAD, {"n": 1}, BAD]
    assert rows.reasons[0].as_py().startswith("the record is nested more than 128 deep")


def test_reasons_name_the_column_and_the_cause(stream):
    inner = pa.struct({"u": pa.uint8(), "l": pa.list_(pa.struct({"s": pa.string(), "b": pa.bool_()}))})
    schema = N | {"d": pa.decimal128(4, 2), "o": inner, "t": pa.timestamp("ms"), "f": pa.float32()}
    cases = {
        b'{"n":"1"}': 'column "n" is int64, but the value is a string',
        b'{"n":1.5}': 'column "n" is int64, but the number is not whole',
        b'{"o":[]}': 'column "o" is a struct, but the value is an array',
        b'{"o":{"u":256}}': 'column "o.u" is uint8, but the value is out of range',
        b'{"o":{"l":{}}}': 'column "o.l" is a list, but the value is an object',
        b'{"o":{"l":[{},{"b":[]},{"b":2}]}}': 'column "o.l[].b" is bool, but the value is an array',
        b'{"o":{"l":[{"b":2}]}}': 'column "o.l[].b" is bool, but the value is neither true nor false',
        b'{"o":{"l":[{},{"b":}]}}': "malformed JSON: expected a value, at byte 20",
        b'{"d":1.005}': 'column "d" is decimal128(4, 2), but the number has more than 2 decimal places',
        b'{"d":100}': 'column "d" is decimal128(4, 2), but the value is out of range',
        b'{"d":"$1"}': 'column "d" is decimal128(4, 2), but the string is not a number',
        b'{"t":1709674442}': 'column "t" is timestamp[ms], but the number looks like seconds since the epoch, not '
        'milliseconds: give the type the unit "s"',
        b'{"o":{"l":[{"s":"\\ud800"}]}}': 'column "o.l[].s" is string, but the string has half of a surrogate pair',
        b'{"t":"today"}': 'column "t" is timestamp[ms], but the value is not one in ISO 8601 or another known spelling',
        b'{"f":1e39}': 'column "f" is float, but the value is out of range',
        b"[1]": "the record is not a JSON object",
        b'{"n":1': "malformed JSON: the record ends too soon, at byte 7",
        b'{"n":2zz}': "malformed JSON: expected a comma or a closing bracket, at byte 7",
        b'{"x":"\xff"}': "malformed JSON: invalid UTF-8, at byte 7",
        b'{"x":NaN}': "malformed JSON: expected a value, at byte 6",
        b"{} []": "malformed JSON: there is more after the record's end, at byte 4",
    }
    assert decode_lines(cases, schema, stream).reasons.to_pylist() == list(cases.values())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"o": pa.struct({"l": pa.list_(pa.month_day_nano_interval())})}, r'column "o.l\[\]" has type month_day'),
        ({"m": pa.map_(pa.list_(pa.int8()), pa.int8())}, "the key of a map in JSON cannot be nested"),
        ({"t": pa.timestamp("s", "Mars/Base")}, 'column "t": "Mars/Base" is not a time zone'),
        ({"l": functools.reduce(lambda type, _: pa.list_(type), range(128), pa.int8())}, "nested more than 128 deep"),
        ([("n", pa.int8()), ("n", pa.int8())], 'two columns named "n"'),
    ],
)
def test_a_schema_that_json_cannot_fill(fields, message):
    with pytest.raises(TopologyError, match=message):
        check_schema(pa.schema(fields))


@pytest.mark.parametrize("last", [b"", b"\r"])
def test_a_lone_return_may_end_a_line_anywhere_in_a_block(stream, last):
    ends = [b"\r", b"\r\n", b"\n", b"\r\r\n", b"\r\r"]
    raw = b"".join(b'{"n":%d}' % n + ends[n % 5] for n in range(700)) + b'{"n":0}' + last
    rows = decode_text(raw, {"n": pa.int64()}, stream, returns_end_lines=True)
    assert outcomes(rows, stream) == [json.loads(line) if line else EMPTY for line in raw.splitlines()]
