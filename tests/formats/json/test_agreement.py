"""The decoder agrees with Python's json, on valid and damaged records and on public files."""

import json
import random
import re
from decimal import Decimal

import pyarrow as pa
import pytest

from streamgpu.formats.json.infer import infer_schema
from streamgpu.formats.json.layout import TILE
from tests.formats.json.support import (
    BAD,
    EMPTY,
    decode_lines,
    decode_messages,
    decode_text,
    expected,
    outcomes,
)

LONG_NAME = "a name that is longer than one vector of bytes, by a good way"
INNER = pa.struct({"n": pa.int16(), "s": pa.string(), "deep": pa.struct({"n": pa.bool_()})})
SCHEMA = pa.schema(
    {
        "n": pa.int64(),
        "u": pa.uint64(),
        "f": pa.float64(),
        "s": pa.string(),
        'é"\\\n😀': pa.bool_(),
        "": pa.dictionary(pa.int32(), pa.string()),
        "nothing": pa.null(),
        "price": pa.decimal128(9, 2),
        "wide": pa.list_(pa.decimal128(38, 10)),
        "items": pa.list_(INNER),
        "tags": pa.map_(pa.string(), pa.map_(pa.string(), pa.list_(pa.int8()))),
        "o": INNER,
        "floats": pa.list_(pa.float64()),
        "table": pa.list_(pa.list_(INNER)),
        LONG_NAME: pa.int8(),
        LONG_NAME.replace("one", "two"): pa.string(),
    }
)
FLAT = pa.schema([SCHEMA.field(name) for name in ("n", "u", "s", "")])
OTHER_KEYS = ["x", "nn", "N", "n\0", "dee", LONG_NAME.replace("one", "ten"), "\ud800"]
OTHER_TYPES = [pa.int64(), pa.float64(), pa.string(), pa.bool_(), pa.null(), INNER, pa.list_(INNER)]
LETTERS = 'abc xyz/:,{}[]09"\\\n\t\0\x1f\x7fé߿€￿😀\U0010ffff'
DAMAGE = [
    *(bytes([byte]) for byte in b'{}[]":,\\ \t\r\0\x1f0019-+.eEutn\x80\xc0\xe0\xed\xf4\xff'),
    *[b"", b"null", b"NaN", b"Infinity", b"\\ud800", b"\\u12", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xe0\x9f\xbf"],
]


def write(type, shape, values):
    """Return JSON text. `shape` draws the keys and spaces and `values` the rest, so records can share a layout."""
    types = pa.types
    if types.is_struct(type):
        members = [(field.name, field.type) for field in type if shape.random() < 0.8]
        members += shape.sample(members, len(members) // 4) if shape.random() < 0.2 else []
        others = OTHER_TYPES if type.num_fields > INNER.num_fields else OTHER_TYPES[:-2]  # Else it would never end.
        members += [(shape.choice(OTHER_KEYS), shape.choice(others)) for _ in range(shape.randrange(3))]
        shape.shuffle(members)
        spaces = shape.choice([[""], [""], ["", " "], ["", " ", "\t\r ", " " * 40]])

        def pad(text):
            return shape.choice(spaces) + text + shape.choice(spaces[:1] + spaces[2:])

        def key(name):
            return json.dumps(name, ensure_ascii=name == "\ud800" or shape.random() < 0.5).replace(
                '"s"', shape.choice(['"s"', '"s"', '"\\u0073"'])
            )

        return "{" + ",".join(f"{pad(key(name))}:{pad(write(kind, shape, values))}" for name, kind in members) + "}"
    if values.random() < 0.005:
        return write(values.choice(OTHER_TYPES), values, values)
    if types.is_null(type) or values.random() < 0.05:
        return "null"
    if types.is_list(type):
        return "[" + ", ".join(write(type.value_type, values, values) for _ in range(values.randrange(3))) + "]"
    if types.is_map(type):
        keys = values.sample(["", "a", "b,", '"]', "é\\", "k" * 70], values.randrange(4))
        return "{" + ",".join(f"{json.dumps(key)} :{write(type.item_type, values, values)}" for key in keys) + "}"
    if types.is_decimal(type):
        digits = values.randrange(10 ** values.randint(1, type.precision))
        text = f"{Decimal(f'{values.choice([digits, -digits])}e{-values.choice([type.scale] * 9 + [0, 1])}'):f}"
        return values.choice([text, text, f'"{text}"', text + "e0"])
    if types.is_boolean(type):
        return values.choice(["true", "false"])
    if types.is_integer(type):
        number = values.getrandbits(values.randint(1, type.bit_width))
        number -= 0 if types.is_unsigned_integer(type) else 2 * number * (values.random() < 0.2)
        return str(number) + values.choice([""] * 20 + [".0", "e0", "00E-2"])
    if types.is_floating(type):
        return repr(values.choice([values.uniform(-9, 9), round(values.random(), 2), 10 ** values.uniform(-30, 30), 7]))
    letters = values.choice([LETTERS, LETTERS[:16], LETTERS[:16]])
    text = "".join(values.choices(letters, k=values.choice([0, 1, 5, 30, 31, 32, 62, 63, 64, 70])))
    return json.dumps(text, ensure_ascii=values.random() < 0.5)


def damage(record, rng):
    at = rng.randrange(len(record) + 1)
    if rng.random() < 0.15:
        return record[:at]
    # Punctuation is a small part of a record, and where most mistakes can be made.
    marks = [index for index, byte in enumerate(record) if byte in b'{}[]":,']
    at = max(rng.choice([at, rng.choice(marks) + rng.randint(-1, 1)]), 0)
    return record[:at] + rng.choice(DAMAGE) + record[at + rng.randrange(2) :]


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("layouts", [1, 3, 10**9])
@pytest.mark.parametrize("schema", [SCHEMA, FLAT], ids=["nested", "flat"])
def test_valid_and_damaged_records(stream, schema, layouts, seed):
    rng = random.Random(f"{seed} {layouts}")
    count = 150 if stream.device.is_gpu else 600
    shapes = (random.Random(f"{seed} {rng.randrange(layouts)}") for _ in range(count))
    records = [write(pa.struct(schema), shape, rng).encode() for shape in shapes]
    records = [damage(record, rng) if rng.random() < 0.4 else record for record in records]
    records = [record.rstrip(b"\r") for record in records if record.strip(b" \t\r")]
    # As a line, such a record would be several.
    records = [each for each in records if not re.search(rb"\0|\}\s*\{", each) or expected(each, schema) != BAD]
    wanted = [expected(record, schema) for record in records]
    assert 0.1 < wanted.count(BAD) / len(wanted) < 0.99
    reasons = []
    for decode in decode_lines, decode_messages:
        rows = decode(records, schema, stream)
        for record, found, outcome in zip(records, outcomes(rows, stream), wanted, strict=True):
            assert found == outcome, record
        assert rows.payloads(rows.bad_rows).to_pylist() == [records[row] for row in rows.bad_rows]
        reasons.append(rows.reasons.to_pylist())
    # Neither a record's neighbours nor the bytes after it change its reason.
    backwards = decode_messages(records[::-1], schema, stream).reasons.to_pylist()
    assert reasons[0] == reasons[1] == backwards[::-1]


@pytest.mark.parametrize("shuffled", [False, True])
def test_every_change_of_one_byte(stream, shuffled):
    """The good neighbours set up each of the CPU's short cuts, which must be as strict as the complete parser."""
    members = [
        b'"n":-10',
        b'"s":"a\\nb"',
        b'"f":0.5',
        b'"x":0',
        b'"y":"z"',
        b'"o":{"n":1}',
        b'"floats":[1]',
        b'"items":[{"s":"],\\""},{}]',
        b'"tags":{"a":{}}',
        b'"price":1.5',
        b'"z":true',
    ]
    good = b"{" + b",".join(members) + b"}"
    changes = DAMAGE[:: 5 if stream.device.is_gpu else 1]
    damaged = [good[:at] + new + good[at + gone :] for at in range(len(good) + 1) for new in changes for gone in (0, 1)]
    damaged += [good[:at] for at in range(1, len(good))]
    models = [b"{" + b",".join(members[turn:] + members[:turn]) + b"}" for turn in (1, 2)] if shuffled else [good]
    run = TILE - 2  # So that each tile starts with the models.
    records = [record for at in range(0, len(damaged), run) for record in (models * 2)[:2] + damaged[at : at + run]]
    found = outcomes(decode_messages(records, SCHEMA, stream), stream)
    for record, outcome in zip(records, found, strict=True):
        assert outcome == expected(record, SCHEMA), record


def test_conformance_files(stream, shared_data):
    files = sorted((shared_data / "json-conformance").glob("[yn]_*.json"))
    records = [b'{"v":' + file.read_bytes() + b"}" for file in files]
    found = outcomes(decode_messages(records, {"n": pa.int64()}, stream), stream)
    assert {file.name: outcome != BAD for file, outcome in zip(files, found, strict=True)} == {
        file.name: file.name.startswith("y_") for file in files
    }
    assert len(files) > 100


def test_conformance_files_as_they_are_and_as_typed_values(stream, shared_data):
    texts = [file.read_bytes() for file in sorted((shared_data / "json-conformance").glob("*.json"))]
    records = [*texts, *(b'{"v":' + text + b"}" for text in texts)]
    records = [record for record in records if record.count(b"[") < 500]  # Python would recurse too deep.
    for element in pa.string(), pa.float64(), pa.int64():
        schema = {"v": pa.list_(element), "a": pa.string()}
        found = outcomes(decode_messages(records, schema, stream), stream)
        assert found == [expected(record, schema) if record else EMPTY for record in records]


def test_earthquakes(stream, shared_data):
    raw = (shared_data / "earthquakes" / "earthquakes.jsonl").read_bytes()
    schema = infer_schema(raw.splitlines())
    assert schema.field("properties").type.field("mag").type == pa.float64()
    rows = decode_text(raw, schema, stream)
    assert rows.batch.to_arrow(stream).to_pylist() == [json.loads(line) for line in raw.splitlines()]
    assert rows.batch.rows == 1707
