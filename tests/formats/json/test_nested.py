"""Lists, maps, decimals and JSON text as values, and the keys that a schema lacks."""

import json
import random
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from streamgpu.columns.column import ListColumn, WordColumn
from streamgpu.devices.cpu import HOST
from streamgpu.formats.json import nested
from streamgpu.formats.json.decoder import JsonDecoder, decode_texts
from streamgpu.formats.json.encoder import JsonEncoder
from tests.formats.json.support import BAD, column, decode_lines, outcomes, staged


@pytest.mark.parametrize(
    ("type", "cases"),
    [
        (
            pa.decimal128(7, 3),
            {"1.005": "1.005", '"19.99"': "19.99", "-0": "0", "1.2500000": "1.25", "12e-3": "0.012", '"+.5"': "0.5"}
            | dict.fromkeys(["1.0005", "10000", "1e99999999999999", '""', '"1,5"', '"1e"', '"."', "true"], BAD),
        ),
        (
            pa.decimal128(38, 2),
            {text: text for text in ("9" * 36 + ".99", "-" + "9" * 36 + ".99", f"{2**64}e-2", f"-{2**64}e-2", "-1")}
            | dict.fromkeys(["1" + "0" * 36, "9" * 500, f"{2**128}e-2"], BAD),
        ),
        (pa.decimal256(50, 1), {"-1.5": "-1.5", "1e36": "1e36", "1e38": BAD}),
        (pa.decimal128(3, -2), {"1200": "1200", "1250": BAD}),
    ],
    ids=str,
)
def test_a_decimal_is_exact_or_rejected(stream, type, cases):
    assert column(cases, type, stream) == [value if value == BAD else Decimal(value) for value in cases.values()]


def test_a_string_column_takes_the_json_text_of_any_other_value(stream):
    texts = ["7", '"a7"', '{"x": 1}', '[1.50,"\\n"]', "true", "-1.0e3", "null"]
    for order in texts, texts[::-1], texts[2:] * 2:
        wanted = [{'"a7"': "a7", "null": None}.get(text, text) for text in order]
        assert column(order, pa.string(), stream) == wanted


def test_a_map_is_an_object_or_an_array_of_entries_and_its_last_equal_key_wins(stream):
    cases = {
        '{"a":1,"b":null}': [("a", 1), ("b", None)],
        "{ }": [],
        '{"a":1,"":2,"\\u0061":3,"":4,"b":5}': [("a", 3), ("", 4), ("b", 5)],
        '[{"key":"a","value":1},{"key":"b"}]': [("a", 1), ("b", None)],
        json.dumps({f"k{n}": n for n in range(100)}): [(f"k{n}", n) for n in range(100)],
    } | dict.fromkeys(['{"a":"x"}', '["a"]', "[null]", '[{"value":1}]', '["a":1]', "1"], BAD)
    assert column(cases, pa.map_(pa.string(), pa.int8()), stream) == list(cases.values())
    numbered = column(['{"1":true,"01":false,"-2":null}', '{"x":true}'], pa.map_(pa.int8(), pa.bool_()), stream)
    assert numbered == [[(1, False), (-2, None)], BAD]


def test_elements_end_at_every_place_in_a_block(stream):
    rng = random.Random(3)
    words = ["".join(rng.choices('\\\\\\"[]{},a', k=rng.randrange(70))) for _ in range(300)]
    lists = [[[word] * rng.randrange(3) for word in rng.sample(words, rng.randrange(4))] for _ in range(100)]
    rows = decode_lines([json.dumps({"v": v}).encode() for v in lists], {"v": pa.list_(pa.list_(pa.string()))}, stream)
    assert outcomes(rows, stream) == [{"v": v} for v in lists]
    found = rows.batch.columns["v"]
    assert isinstance(found, ListColumn) and isinstance(found.elements.elements, WordColumn)


@pytest.mark.parametrize("separators", [(",", ":"), (", ", ": "), (" ,", ":")], ids=repr)
@pytest.mark.parametrize("text", ["plain", "},{", "}, {", "]", "]}", '"}],"n":1}', "}", "[", "x" * 60 + "},{"])
def test_objects_in_a_list_are_not_cut_inside_a_string(text, separators):
    plain, odd = {"s": "a", "o": None}, {"s": text, "o": None}
    lists = [[plain], [plain, odd, plain], [odd], [], [plain, None, odd], [{"s": text, "o": {"n": 1}}, plain], [None]]
    schema = {"v": pa.list_(pa.struct({"s": pa.string(), "o": pa.struct({"n": pa.int8()})})), "n": pa.int8()}
    records = [json.dumps({"v": v, "n": 1}, separators=separators).encode() for v in lists]
    broken = [b'{"v":[{"s":"a"},{"s":"]"},"n":1}', b'{"v":[{"s":"a"},{],"n":1}', b'{"v":[{"s":"a"}{"s":"a"}],"n":1}']
    for more in [], *([each] for each in broken):
        rows = decode_lines(records + more, schema, HOST)
        assert outcomes(rows, HOST) == [{"v": v, "n": 1} for v in lists] + [BAD] * len(more)


def test_lists_nest_to_the_limit():
    type, value = pa.int8(), 1
    for _ in range(127):
        type, value = pa.list_(type), [value]
    rows = decode_lines([json.dumps({"v": v}).encode() for v in (value, [value])], {"v": type}, HOST)
    assert rows.bad_rows.tolist() == [1] and "nested more than 128 deep" in rows.reasons[0].as_py()


def test_a_list_that_would_take_too_much_memory_is_rejected(stream, monkeypatch):
    monkeypatch.setattr(nested, "MAX_LIST_BYTES", 800)
    rows = decode_lines([b'{"v":[%s1]}' % (b"1," * n) for n in (99, 100, 0)], {"v": pa.list_(pa.int8())}, stream)
    assert outcomes(rows, stream) == [{"v": [1] * 100}, BAD, {"v": [1]}]
    assert rows.reasons.to_pylist() == ['column "v" is limited to 100 elements, but the value has a length of 101']


def test_unknown_keys_and_absent_fields_are_counted(stream):
    item = pa.struct({"qty": pa.int8(), "sku": pa.string(), "gone": pa.int8()})
    known = pa.schema({"id": pa.int8(), "note": pa.string(), "never": pa.int8(), "items": pa.list_(item)})
    decoder = JsonDecoder(known.remove(1), known=known, notes_absent=True)
    records = [{"id": 1, "note": "x", "items": [{"qty": 1, "sku": None}]}] * 300
    records[280:] = [{"id": 2, 'n"ew': {"a": n % 2}, "nil": None, "also": [n]} for n in range(20)]
    records[7] = {"items": [{"colour": "red"}, {}, {"colour": "blue"}]}
    records[8] = {"id": "bad", "also": 1}
    raw = "\n".join(map(json.dumps, records)).encode()
    for _ in range(2):
        rows = decoder.decode_lines(staged(raw, stream), len(raw), stream)
        found = {path: found.tolist() for path, found in rows.unknown_keys.items()}
        assert found == {'n"ew': [*range(280, 300)], "also": [*range(280, 300)], "items[].colour": [7]}
        assert rows.absent == {"never", "items[].gone"} and rows.bad_rows.tolist() == [8]


def test_past_32_unknown_keys_the_rest_are_counted_together():
    schema = pa.schema({"n": pa.int8()})
    rows = decode_lines([b'{"n":1,"k%d":0}' % n for n in range(100)], schema, HOST, known=schema)
    assert {path: len(found) for path, found in rows.unknown_keys.items()} == {f"k{n}": 1 for n in range(32)} | {
        "*": 68
    }


def test_texts_decode_as_any_type():
    texts = pa.array(["skipped", " [1, 2]", None, "", "[1,", '["x"]', "null", "[]"]).slice(1)
    assert decode_texts(texts, pa.list_(pa.int8())).to_pylist() == [[1, 2], None, None, None, None, None, []]
    assert decode_texts(pa.array(['{"a":1.10}']), pa.struct({"a": pa.string()})).to_pylist() == [{"a": "1.10"}]


def test_what_is_written_is_read_back(stream):
    moment = datetime(2024, 10, 27, 1, 30, 0, 1000, tzinfo=UTC)
    columns = {
        pa.decimal128(38, 20): Decimal("-123456789012345678.00000000000000000001"),
        pa.decimal128(18, 12): Decimal("1e-12"),
        pa.decimal64(5, 2): Decimal("-0.05"),
        pa.decimal256(40, 2): Decimal("19.99"),
        pa.map_(pa.string(), pa.list_(pa.decimal128(5, 2))): [("a", [Decimal("1.50"), None]), ("", None)],
        pa.map_(pa.date32(), pa.struct({"b": pa.binary()})): [(date(1, 1, 1), {"b": b"\xff\x00\xee\xbe\x80"})],
        pa.binary(3): b"a\x80\n",
        pa.list_(pa.float32(), 2): [0.5, float("inf")],
        pa.timestamp("ms", "Europe/Paris"): moment,
        pa.timestamp("s"): 300_000_000_000,
        pa.date32(): -800_000,
        pa.date64(): date(2024, 2, 29),
        pa.time64("ns"): time(23, 59, 59, 1),
        pa.duration("us"): timedelta(-1, 0, 1),
    }
    arrays = [pa.array([None, value, None, value], type) for type, value in columns.items()]
    arrays.append(pa.array([None, uuid.UUID(int=2**127 + 255).bytes] * 2, pa.binary(16)).cast(pa.uuid()))
    batch = pa.record_batch(arrays, [f"c{index}" for index in range(len(arrays))]).slice(1)
    lines = JsonEncoder(batch.schema).encode(batch, newline=False).to_pylist()
    rows = decode_lines(lines, batch.schema, stream)
    assert rows.reasons is None and rows.batch.to_arrow(stream).equals(batch)
    assert list(json.loads(lines[0]).values())[-1] == str(uuid.UUID(int=2**127 + 255))


def test_views_and_intervals_are_written_as_lists_and_structs():
    columns = {
        "view": pa.ListViewArray.from_arrays([0, 1, 0], [1, 2, 1], pa.array([1, 2, None])),
        "span": pa.array([None, (1, 2, 3), None], pa.month_day_nano_interval()),
    }
    batch = pa.record_batch(columns).slice(1)
    assert [json.loads(line) for line in JsonEncoder(batch.schema).encode(batch, newline=False).to_pylist()] == [
        {"view": [2, None], "span": {"months": 1, "days": 2, "nanoseconds": 3}},
        {"view": [1], "span": None},
    ]
