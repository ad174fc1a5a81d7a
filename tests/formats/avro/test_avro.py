"""Avro in both directions, against fastavro."""

import io
import itertools
import json
import random
import struct
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest

from streamgpu.core.errors import DataError
from streamgpu.formats.avro.decoder import AvroDecoder
from streamgpu.formats.avro.encoder import AvroEncoder, schema_for
from streamgpu.formats.avro.schema import arrow_type, parse
from streamgpu.formats.messages import SchemaError
from tests.formats.values import SKIPPED, outcomes


def peer():
    """It is imported by each test that needs it, so that the others run on a GPU host that lacks it."""
    return pytest.importorskip("fastavro")


def record(name="Row", /, **fields):
    return {"type": "record", "name": name, "fields": [{"name": key, "type": type} for key, type in fields.items()]}


def logical(type, name, /, **more):
    return {"type": type, "logicalType": name, **more}


def array(items):
    return {"type": "array", "items": items}


PLAIN = record(
    flag="boolean",
    small="int",
    large="long",
    single="float",
    double="double",
    text="string",
    maybe=["null", "string"],
    data=["bytes", "null"],
    nothing="null",
    colour={"type": "enum", "name": "Colour", "namespace": "paint", "symbols": ["RED", "ULTRAMARINE", "TEAL"]},
    hash={"type": "fixed", "name": "Hash", "size": 3},
    place=["null", record("Place", x="long", inner=record("Inner", y=["null", "int"], colour="paint.Colour"))],
    tags=array("string"),
    places=array("Place"),
    counts={"type": "map", "values": ["null", "long"]},
    last="long",
)
LOGICAL = record(
    day=logical("int", "date"),
    clock=logical("int", "time-millis"),
    fine=logical("long", "time-micros"),
    at=logical("long", "timestamp-millis"),
    local=["null", logical("long", "local-timestamp-micros")],
    price=logical("bytes", "decimal", precision=38, scale=2),
    fee=logical("fixed", "decimal", name="Fee", size=4, precision=9, scale=3),
    fees=array("Fee"),
    days=array(logical("int", "date")),
    odd=logical("long", "unheard-of"),
)


def plain_row(rng):
    def number(bits):
        return rng.choice([0, -1, (1 << bits - 1) - 1, -1 << bits - 1, rng.getrandbits(rng.randrange(1, bits))])

    def text():
        return "".join(rng.choices("abcdefghé€😀\0", k=rng.choice([0, 1, 7, 8, 9, 20])))

    def place():
        return {"x": number(64), "inner": {"y": rng.choice([None, number(32)]), "colour": "TEAL"}}

    return {
        "flag": rng.random() < 0.5,
        "small": number(32),
        "large": number(64),
        "single": struct.unpack("f", rng.choice([rng.randbytes(4), b"\1\0\0\x80", b"\0\0\x80\xff", bytes(4)]))[0],
        "double": struct.unpack("d", rng.randbytes(8))[0],
        "text": text(),
        "maybe": rng.choice([None, text()]),
        "data": rng.choice([rng.randbytes(rng.randrange(4)), None]),
        "nothing": None,
        "colour": rng.choice(["RED", "ULTRAMARINE", "TEAL"]),
        "hash": rng.randbytes(3),
        "place": rng.choice([None, place()]),
        "tags": [text() for _ in range(rng.randrange(3))],
        "places": [place() for _ in range(rng.randrange(3))],
        "counts": {text(): rng.choice([None, number(64)]) for _ in range(rng.randrange(3))},
        "last": number(64),
    }


def logical_row(rng):
    digits = rng.choice([0, -1, 10**38 - 1, 1 - 10**38, 1 << 64, -1 << 64, rng.getrandbits(rng.randrange(1, 120))])
    day = date(1970, 1, 1) + timedelta(rng.randrange(-99_999, 99_999))
    return {
        "day": day,
        "clock": time(23, 59, 59, rng.randrange(1000) * 1000),
        "fine": time(0, 0, 1, rng.randrange(10**6)),
        "at": datetime(1970, 1, 1, tzinfo=UTC) + timedelta(milliseconds=rng.randrange(-(10**13), 10**13)),
        "local": rng.choice([None, datetime(2024, 3, 1, 1, 2, 3, rng.randrange(10**6))]),
        "price": Decimal(f"{digits}e-2"),
        "fee": Decimal(f"{rng.randrange(1 - 10**9, 10**9)}e-3"),
        "fees": [Decimal("-0.128"), Decimal("0.128")],
        "days": [day],
        "odd": 7,
    }


def write(schema, row):
    peer().schemaless_writer(out := io.BytesIO(), schema, row)
    return out.getvalue()


def read(schema, payload):
    row = peer().schemaless_reader(source := io.BytesIO(payload), schema)
    if source.read():
        raise ValueError("left over")
    return row


def decoder(schema, wanted=None):
    writer = parse(json.dumps(schema))
    return AvroDecoder(writer, pa.schema(arrow_type(writer) if wanted is None else wanted))


def comparable(row):
    """As text, so that NaN equals NaN and -0.0 differs from 0.0."""
    return repr(row | {"counts": dict(row["counts"])} if "counts" in row else row)


def test_valid_messages_give_what_fastavro_reads(stream):
    rng = random.Random(1)
    payloads = [write(PLAIN, plain_row(rng)) for _ in range(200)]
    found = outcomes(decoder(PLAIN), [*payloads, None], stream)
    assert found.pop() is SKIPPED
    assert list(map(comparable, found)) == [comparable(read(PLAIN, payload)) for payload in payloads]
    rows = [logical_row(rng) for _ in range(100)]
    assert outcomes(decoder(LOGICAL), [write(LOGICAL, row) for row in rows], stream) == rows


def test_a_message_of_each_scalar_type_needs_no_fastavro(stream):
    schema = record(
        flag="boolean", n="long", x="double", text="string", maybe=["null", "int"], at=record("At", y="int")
    )
    payloads = [b"\1\x81\1" + struct.pack("<d", 0.5) + b"\4\xc3\xa9\2\6\1", b"\0\x80\1" + bytes(8) + b"\0\0\x0e"]
    assert outcomes(decoder(schema), payloads, stream) == [
        {"flag": True, "n": -65, "x": 0.5, "text": "é", "maybe": 3, "at": {"y": -1}},
        {"flag": False, "n": 64, "x": 0.0, "text": "", "maybe": None, "at": {"y": 7}},
    ]


def test_damaged_messages_are_read_as_fastavro_reads_them_or_rejected(stream):
    rng, schema, payloads = random.Random(2), peer().parse_schema(PLAIN), []
    for _ in range(3000):
        payload = bytearray(write(schema, plain_row(rng)))
        at = rng.randrange(len(payload))
        harm = rng.choice([rng.randbytes(1), bytes([rng.randrange(8)]), b"", b"\xff" * 11, b"\xfe" * 8 + b"\x7f"])
        payload[at : rng.choice([at, at + 1, at + 1, len(payload)])] = harm
        payloads.append(bytes(payload))
    found = outcomes(decoder(PLAIN), payloads, stream)
    for payload, outcome in zip(payloads, found, strict=True):
        if isinstance(outcome, dict):
            assert comparable(outcome) == comparable(read(schema, payload))
            continue
        # fastavro lets some damage by, such as a negative index. It would never write those bytes itself.
        try:
            row = read(schema, payload)
            assert write(schema, row) != payload or not peer().validate(row, schema, raise_errors=False), outcome
        except (ValueError, EOFError, IndexError, OverflowError, MemoryError):
            pass
    assert 500 < sum(isinstance(outcome, str) for outcome in found) < 2900
    narrow = outcomes(decoder(PLAIN, {"last": pa.int64()}), payloads, stream)
    assert [isinstance(outcome, str) for outcome in narrow] == [isinstance(outcome, str) for outcome in found]


CHAIN = record("Link", n="int", next=["null", "Link"])
ENDLESS = record("Loop", again="Loop")
DOUBLING = record("Level0")
for _level in range(1, 60):
    DOUBLING = record(f"Level{_level}", left=DOUBLING, right=f"Level{_level - 1}")


@pytest.mark.parametrize(
    ("type", "payload", "reason"),
    [
        (array("null"), b"\xfe" * 8 + b"\x7f\0", "too many values"),
        (array("long"), b"\xfe" * 8 + b"\x7f\0", "ends within"),
        (array("long"), b"\xff" * 9 + b"\1\0", "out of range"),
        (DOUBLING, b"", "too many values"),
        (ENDLESS, b"", "nested too deeply"),
        (CHAIN, b"\0\2" * 200 + b"\0\0", "nested too deeply"),
        ("string", b"\1", "wrong length"),
        ("string", b"\xfe" + b"\xff" * 8 + b"\1", "wrong length"),
        ("string", b"\x06\xed\xa0\x80", "not UTF-8"),
        ("long", b"\xff" * 9 + b"\2", "over 64 bits"),
        ("int", b"\x80\x80\x80\x80\x10", "out of range"),
        ("boolean", b"\2", "out of range"),
        (["null", "int"], b"\1\0", "out of range"),
        (logical("int", "time-millis"), b"\1", "out of range"),
        (logical("bytes", "decimal", precision=2), b"\2\x9c", "out of range"),
        (logical("bytes", "decimal", precision=38), b"\x22\1" + bytes(16), "out of range"),
        ("int", b"\0\0", "goes on after"),
    ],
)
def test_a_hostile_message_is_rejected_though_its_field_is_not_wanted(stream, type, payload, reason):
    (outcome,) = outcomes(decoder(record(n="int", x=type), {"n": pa.int32()}), [b"\2" + payload], stream)
    assert reason in outcome


def test_blocks_with_sizes_unions_of_several_types_and_types_that_contain_themselves(stream):
    assert outcomes(decoder(record(x=array("int"))), [b"\3\4\2\4\2\6\0"], stream) == [{"x": [1, 2, 3]}]
    union = ["null", "int", "long", record("geo.Point", x="int")]
    blank = {"int": None, "long": None, "Point": None}
    expected = [None, blank | {"int": 1}, blank | {"long": 1}, blank | {"Point": {"x": 1}}]
    payloads = [b"\0", b"\2\2", b"\4\2", b"\6\2"]
    assert outcomes(decoder(union), payloads, stream) == [{"value": each} for each in expected]
    assert outcomes(decoder(array(union)), [b"\x08" + b"".join(payloads) + b"\0"], stream) == [{"value": expected}]
    batch = pa.RecordBatch.from_pylist([{"value": each} for each in expected])
    assert AvroEncoder(parse(json.dumps(union)), batch.schema).encode(batch).to_pylist() == payloads

    with pytest.raises(SchemaError, match="contains itself"):
        decoder(CHAIN)
    two_deep = decoder(CHAIN, {"next": pa.struct({"n": pa.int32()})})
    assert outcomes(two_deep, [b"\2\2\4\2\6\0", b"\2\0"], stream) == [{"next": {"n": 2}}, {"next": None}]


@pytest.mark.parametrize(
    ("type", "column", "good", "expected", "bad"),
    [
        ("long", pa.int8(), -128, -128, 128),
        ("long", pa.uint64(), 5, 5, -1),
        ("long", pa.float64(), 3, 3.0, (1 << 53) + 1),
        ("int", pa.timestamp("s"), 60, datetime(1970, 1, 1, 0, 1), None),
        ("long", pa.decimal128(4, 2), 99, Decimal(99), 100),
        (array("null"), pa.list_(pa.int8()), [None] * 3, [None] * 3, None),
        ("float", pa.float64(), 0.5, 0.5, None),
        ("double", pa.float32(), 0.5, 0.5, 1e300),
        ("bytes", pa.string(), b"a", "a", b"\xff"),
        ("string", pa.dictionary(pa.int32(), pa.string()), "a", "a", None),
        (logical("long", "timestamp-micros"), pa.timestamp("ms"), 1000, datetime(1970, 1, 1, 0, 0, 0, 1000), 1001),
        (logical("long", "timestamp-millis"), pa.timestamp("us"), 1, datetime(1970, 1, 1, 0, 0, 0, 1000), 1 << 60),
        (["null", "string"], pa.int64(), None, None, "12"),
        (["null", array("int")], pa.int64(), None, None, [1]),
        (["null", "int"], pa.list_(pa.int64()), None, None, 1),
        (array("long"), pa.list_(pa.int8()), [1], [1], [1, 300]),
        (array(record("P", a="int")), pa.list_(pa.struct({"b": pa.int8()})), [{"a": 1}], [{"b": None}], None),
    ],
)
def test_a_value_takes_its_columns_type_only_if_nothing_is_lost(stream, type, column, good, expected, bad):
    schema = record(x=type)
    payloads = [write(schema, {"x": value}) for value in ([good] if bad is None else [bad, good])]
    *rejected, row = outcomes(decoder(schema, {"absent": pa.string(), "x": column}), payloads, stream)
    assert row == {"absent": None, "x": expected}
    assert all(isinstance(reason, str) and '"x' in reason for reason in rejected)


@pytest.mark.parametrize(("schema", "make"), [(PLAIN, plain_row), (LOGICAL, logical_row)])
def test_fastavro_reads_what_we_write_by_a_given_or_a_derived_schema(schema, make):
    rng, columns = random.Random(4), pa.schema(arrow_type(parse(json.dumps(schema))))
    rows = [make(rng) for _ in range(100)]
    batch = pa.RecordBatch.from_pylist(rows, columns).slice(3)
    for each in schema, schema_for(columns, "1-topic"):
        payloads = AvroEncoder(parse(json.dumps(each)), columns).encode(batch).to_pylist()
        assert [comparable(read(each, payload)) for payload in payloads] == list(map(comparable, rows[3:]))


def test_a_field_with_no_column_gets_its_default():
    defaults = {"a": ("string", "é"), "b": (["long", "null"], 7), "c": (array("double"), [1.5]), "d": ("boolean", True)}
    schema = record(n="long", unset=["int", "null"])
    schema["fields"] += [{"name": name, "type": type, "default": value} for name, (type, value) in defaults.items()]
    batch = pa.record_batch({"n": pa.array([1], pa.uint8())})
    (payload,) = AvroEncoder(parse(json.dumps(schema)), batch.schema).encode(batch).to_pylist()
    assert read(schema, payload) == {"n": 1, "unset": None} | {name: value for name, (_, value) in defaults.items()}


@pytest.mark.parametrize(
    ("type", "columns", "error", "message"),
    [
        ("long", {"x": [1, None]}, DataError, "has a null"),
        ("int", {"x": [1 << 31]}, DataError, "cannot hold"),
        ({"type": "enum", "name": "E", "symbols": ["A"]}, {"x": ["B"]}, DataError, "not among its symbols"),
        ({"type": "fixed", "name": "F", "size": 2}, {"x": [b"abc"]}, DataError, "cannot hold"),
        (logical("fixed", "decimal", name="F", size=1, precision=3), {"x": [Decimal(128)]}, DataError, "than 1 bytes"),
        (["int", "string"], {"x": [{"int": 1, "string": "a"}]}, DataError, "more than one"),
        ("long", {"x": ["1"]}, SchemaError, 'column "x" is string'),
        ("long", {"x": [1], "y": [1]}, SchemaError, 'no field for column "y"'),
        (record("P", a="int", b="int"), {"x": [{"a": 1}]}, SchemaError, 'needs a column "x.b"'),
    ],
)
def test_what_a_schema_cannot_hold_is_never_written(type, columns, error, message):
    batch = pa.record_batch(columns)
    with pytest.raises(error, match=message):
        AvroEncoder(parse(json.dumps(record(x=type))), batch.schema).encode(batch)


def random_type(rng, depth, names):
    """Return a type, and what makes a value of it."""
    kind = rng.choice(
        ["null", "long", "string", "boolean", *(["record", "array", "map", "union"] * 2 if depth else [])]
    )
    if kind == "record":
        fields = {f"f{number}": random_type(rng, depth - 1, names) for number in range(rng.randrange(4))}
        schema = record(f"R{next(names)}", **{name: type for name, (type, _) in fields.items()})
        return schema, lambda: {name: make() for name, (_, make) in fields.items()}
    leaves = {"null": [None], "long": [0, -1 << 63], "string": ["", "é" * 9], "boolean": [True, False]}
    if kind in leaves:
        return kind, lambda: rng.choice(leaves[kind])
    inner, make = random_type(rng, depth - 1, names)
    if kind == "array":
        return array(inner), lambda: [make() for _ in range(rng.randrange(3))]
    if kind == "map":
        return {"type": "map", "values": inner}, lambda: {str(key): make() for key in range(rng.randrange(3))}
    plain = inner == "null" or isinstance(inner, list)
    return inner if plain else rng.sample(["null", inner], 2), lambda: rng.choice([None, make()])


def test_random_schemas_are_read_and_written_as_fastavro_does():
    rng, names = random.Random(5), itertools.count()
    for _ in range(200):
        (a, make_a), (b, make_b) = (random_type(rng, 4, names) for _ in "ab")
        schema, rows = record(a=a, b=b), [{"a": make_a(), "b": make_b()} for _ in range(8)]
        writer, payloads = parse(json.dumps(schema)), [write(schema, row) for row in rows]
        batch = pa.RecordBatch.from_pylist(rows, pa.schema(arrow_type(writer)))
        assert outcomes(decoder(schema), [b"\xff" * 99, *payloads])[1:] == batch.to_pylist(), schema
        assert AvroEncoder(writer, batch.schema).encode(batch).to_pylist() == payloads, schema
