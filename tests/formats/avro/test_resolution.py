"""What one Avro schema wrote, read by another, against fastavro. And the blocks of container files."""

import io
import itertools
import json
import random
from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSpout
from streamgpu.devices.cpu import HOST
from streamgpu.formats.avro.blocks import BlockSplitter
from streamgpu.formats.avro.decoder import AvroDecoder
from streamgpu.formats.avro.encoder import AvroEncoder
from streamgpu.formats.avro.resolution import Reader
from streamgpu.formats.avro.schema import columns_of, parse
from streamgpu.formats.encoded import EncodedRecords, EncodedSpout
from streamgpu.formats.messages import Authority, Messages, SchemaError
from tests.formats.avro.test_avro import DOUBLING, PLAIN, array, logical, peer, plain_row, random_type, record, write
from tests.formats.values import SKIPPED, outcomes
from tests.harness import collect


def resolving(writer, reader=None, schema=None, authority=Authority.GIVEN, wanted=None):
    writer, reader = parse(json.dumps(writer)), reader and parse(json.dumps(reader))
    schema = pa.schema(schema or columns_of(reader or writer))
    wanted = schema if wanted is None else pa.schema(wanted)
    return AvroDecoder(writer, wanted, declared=schema, reader=reader and Reader(reader, authority))


def with_fields(schema, *fields):
    return schema | {"fields": [*schema["fields"], *fields]}


def evolve(rng, schema, names):
    """Return a later version of a schema: fields are renamed, dropped, shuffled and added, and types widened."""
    if isinstance(schema, list):
        return [each if each == "null" else evolve_branch(rng, each, names) for each in reversed(schema)]
    changed = evolve_branch(rng, schema, names)
    return ["null", changed] if schema != "null" and rng.random() < 0.2 else changed


def evolve_branch(rng, schema, names):
    if isinstance(schema, str):
        return rng.choice([schema, {"long": "double", "string": "bytes"}.get(schema, schema)])
    if schema["type"] != "record":
        inner = "items" if schema["type"] == "array" else "values"
        return schema | {inner: evolve(rng, schema[inner], names)}
    fields = []
    for at, field in enumerate(schema["fields"]):
        if at == 0 or rng.random() < 0.8:
            renamed = {"name": f"n{next(names)}", "aliases": [field["name"]]} if rng.random() < 0.3 else {}
            fields.append(field | {"type": evolve(rng, field["type"], names)} | renamed)
    for _ in range(rng.randrange(3)):
        type, make = random_type(rng, 2, names)
        if '"null",' not in json.dumps(type) and ', "null"' not in json.dumps(type):  # Its default is its first branch.
            fields.append({"name": f"d{next(names)}", "type": type, "default": make()})
    return schema | {"fields": rng.sample(fields, len(fields))}


def test_random_versions_are_resolved_as_fastavro_resolves_them(stream):
    rng, names = random.Random(6), itertools.count()
    for _ in range(40 if stream.device.is_gpu else 200):
        (a, make_a), (b, make_b) = (random_type(rng, 3, names) for _ in "ab")
        old = record(a=a, b=b)
        new = evolve_branch(rng, old, names)
        payloads = [write(old, {"a": make_a(), "b": make_b()}) for _ in range(6)]
        rows = [peer().schemaless_reader(io.BytesIO(payload), old, new) for payload in payloads]
        expected = pa.RecordBatch.from_pylist(rows, pa.schema(columns_of(parse(json.dumps(new))))).to_pylist()
        damaged = [payload[: len(payload) // 2] + rng.randbytes(3) for payload in payloads]
        mixed = [each for pair in zip(damaged, payloads, strict=True) for each in pair]
        assert outcomes(resolving(old, new), mixed, stream)[1::2] == expected, (old, new)


def test_defaults_have_their_logical_types_and_a_field_with_none_rejects(stream):
    old = record(n="long")
    new = with_fields(
        old,
        {"name": "day", "type": logical("int", "date"), "default": -1},
        {"name": "fee", "type": logical("bytes", "decimal", precision=4, scale=2), "default": "\u00ff"},
        {"name": "either", "type": ["string", "long"], "default": "a"},
    )
    row = {"n": 1, "day": date(1969, 12, 31), "fee": Decimal("-0.01"), "either": {"string": "a", "long": None}}
    assert outcomes(resolving(old, new), [b"\2"], stream) == [row]
    lacking = with_fields(old, {"name": "m", "type": "long"})
    assert 'no field "m"' in outcomes(resolving(old, lacking), [b"\2"], stream)[0]
    assert outcomes(resolving(old, lacking, authority=Authority.HINT), [b"\2"], stream) == [{"n": 1, "m": None}]


def test_enums_and_nulls_that_the_reader_lacks(stream):
    def schema(*symbols, n="long", **more):
        return record(e={"type": "enum", "name": "E", "symbols": symbols, **more}, n=n)

    new, payloads = schema("A", "B", "C", n=["long", "null"]), [b"\2\0\0", b"\4\0\0", b"\0\2"]
    found = outcomes(resolving(new, schema("B", "A")), payloads, stream)
    assert found[0] == {"e": "B", "n": 0} and "is C, which" in found[1] and "an Avro null" in found[2]
    assert outcomes(resolving(new, schema("B", "A", default="A")), payloads, stream)[1] == {"e": "A", "n": 0}
    found = outcomes(resolving(new, schema("B", "A"), authority=Authority.INFERRED), payloads, stream)
    assert found[1:] == [{"e": "C", "n": 0}, {"e": "A", "n": None}]


def test_unions_widen_and_no_branch_becomes_a_null(stream):
    narrow, wide = record(n=["null", "int"]), record(n=["null", "long", "string", "double"])
    payloads = [b"\0", b"\2\4", b"\4\2a", write(wide, {"n": 0.5})]
    found = outcomes(resolving(wide, schema={"n": pa.float64()}), payloads, stream)
    assert found[:2] + found[3:] == [{"n": None}, {"n": 2.0}, {"n": 0.5}] and "an Avro string" in found[2]
    two = pa.struct({"long": pa.int64(), "string": pa.string()})
    for reader in None, wide:
        assert outcomes(resolving(narrow, reader, {"n": two}), [b"\2\4"], stream) == [
            {"n": {"long": 2, "string": None}}
        ]
    pruned = {"n": pa.struct({"long": pa.int64()})}
    found = outcomes(resolving(wide, schema={"n": two}, wanted=pruned), payloads, stream)
    assert found[2] == {"n": {"long": None}} and "an Avro double" in found[3]


def test_a_top_level_union_of_records_gives_their_fields(stream):
    order, refund, ping = record("Order", id="long", price="long"), record("Refund", id="long"), record("Ping", x="int")
    union, payloads = ["null", order, refund, ping], [b"\0", b"\2\2\4", b"\4\6", b"\6\0"]
    schema = {"id": pa.int64(), "price": pa.int64()}
    *rows, reason = outcomes(resolving(union, schema=schema), payloads, stream)
    assert rows == [SKIPPED, {"id": 1, "price": 2}, {"id": 3, "price": None}] and "is a Ping, which has no" in reason
    assert outcomes(resolving(union, schema=schema, wanted={"price": pa.int64()}), payloads)[2] == {"price": None}
    assert columns_of(parse(json.dumps(union))).names == ["id", "price", "x"]
    assert columns_of(parse(json.dumps([order, record("Other", id="string")]))).names == ["value"]
    batch = pa.record_batch({"id": [1], "price": [2]})
    assert AvroEncoder(parse(json.dumps(union)), batch.schema).encode(batch).to_pylist() == payloads[1:2]
    for writer in ping, ["null", ping]:
        with pytest.raises(SchemaError, match="no field for any of the columns"):
            resolving(writer, schema=schema)


@pytest.mark.parametrize("size", [{}, {"name": "Wide", "size": 40}])
@pytest.mark.parametrize(
    "column",
    [pa.decimal128(*each) for each in [(38, 4), (18, 4), (9, 2), (18, 7), (38, 20), (38, 30)]] + [pa.decimal256(64, 4)],
)
def test_a_decimal_of_64_digits_is_read_where_its_value_fits(stream, column, size):
    schema = record(x=array(logical("fixed" if size else "bytes", "decimal", precision=64, scale=4, **size)))
    powers = [10**digits + step for digits in (2, 9, 15, 18, 22, 38, 60) for step in (-100, -1, 0)]
    numbers = [sign * number for number in (*powers, 1 << 63, 1 << 64, 1 << 127) for sign in (1, -1)]
    width = size.get("size", 27)
    payloads = [b"\2" + bytes([2 * width] * (not size)) + n.to_bytes(width, signed=True) + b"\0" for n in numbers]
    assert peer().schemaless_reader(io.BytesIO(payloads[1]), schema) == {"x": [Decimal(0)]}
    found = outcomes(resolving(schema, schema={"x": pa.list_(column)}), payloads, stream)
    for number, outcome in zip(numbers, found, strict=True):
        unscaled, lost = divmod(number * 10**column.scale, 10**4)
        fits = not lost and abs(unscaled) < 10**column.precision
        assert outcome == {"x": [Decimal(f"{number}e-4")]} if fits else '"x[]"' in outcome, number


def test_a_decimal_goes_to_a_float_or_to_text():
    schema = record(x=logical("bytes", "decimal", precision=64, scale=2))
    payloads = [write(schema, {"x": Decimal("123.45")})]
    for type, value in (pa.float64(), 123.45), (pa.string(), "123.45"), (pa.decimal128(38, 2), Decimal("123.45")):
        assert outcomes(resolving(schema, schema={"x": type}), payloads) == [{"x": value}]


def test_vectors_have_their_length_and_lists_cannot_claim_much_memory(stream):
    decoder = resolving(record(x=array("int")), schema={"x": pa.list_(pa.int32(), 2)})
    short, row = outcomes(decoder, [b"\2\2\0", b"\2\2\2\4\0"], stream)
    assert "another length" in short and row == {"x": [1, 2]}
    values = resolving(record(x=array(record("Empty")))).decode(Messages.of([b"\xfe" * 8 + b"\x7f\0"] * 9), stream)
    assert len(values.bad_rows) == 9 and values.batch.nbytes < 10_000
    with pytest.raises(SchemaError, match="over 10000 fields"):
        columns_of(parse(json.dumps(DOUBLING)))


def test_blocks_are_cut_into_their_records_and_damage_stays_within_its_block():
    rng, splitter = random.Random(7), BlockSplitter(parse(json.dumps(PLAIN)))
    payloads = [write(PLAIN, plain_row(rng)) for _ in range(20)]
    payloads[3] = b"\7" + payloads[3][1:]  # A bad boolean does not hide where the record ends.
    whole = b"".join(payloads)
    noise = [rng.randbytes(rng.randrange(200)) for _ in range(300)]
    counts = [20, 0, 1 << 62, 19, *(rng.randrange(-2, 9) for _ in noise), 20]
    records, found = splitter.split(Messages.of([whole, b"", whole, whole, *noise, whole]), np.array(counts))
    cut = records.payloads(np.arange(len(records))).to_pylist()
    assert found[:4].tolist() == [20, 0, 21, 19] and found.sum() == len(cut)
    assert cut[:60] == [*payloads, *payloads, b"", *payloads[:18], b"".join(payloads[18:])]
    assert cut[-20:] == payloads and b"".join(cut[60:-20]) == b"".join(noise)


SPARSE = record(id="long", items=array(["null", record("Item", **{f"f{n}": "long" for n in range(100)})]))


def test_a_message_whose_lists_would_take_too_much_memory_costs_only_itself(stream, monkeypatch):
    monkeypatch.setattr("streamgpu.formats.avro.decoder.MAX_LIST_BYTES", 10_000)
    small, large = b"\2\2\0\0", b"\4\x28" + bytes(21)
    first, reason, last = outcomes(resolving(SPARSE), [small, large, small], stream)
    assert first == last == {"id": 1, "items": [None]} and "lists and maps would take over" in reason


def test_lists_that_are_far_larger_than_their_input_are_decoded_in_parts(monkeypatch):
    monkeypatch.setattr("streamgpu.formats.messages.ceiling_bytes", lambda stream: 10_000)
    payloads = [bytes([2 * id, 40]) + bytes(21) for id in range(20)]
    payloads[13] += b"left over"

    class Unopened(EncodedSpout):
        open = partitions = None

    spout = Unopened(pa.schema(columns_of(parse(json.dumps(SPARSE)))), format="avro", message_schema=SPARSE)
    parts = list(spout.make_decoder(spout.schema).decode(EncodedRecords(payloads, first=0), HOST).parts())
    assert max(part.batch.rows for part in parts) == 2 and sum(part.records for part in parts) == 20
    rows = [row for part in parts for row in part.batch.to_arrow(HOST).to_pylist()]
    assert rows == [{"id": id, "items": [None] * 20} for id in range(20) if id != 13]
    assert [each for part in parts for each in part.origins(part.bad_rows, 0).to_pylist()] == ["record 13"]


def test_a_file_of_such_lists_is_read_whole_and_its_records_keep_their_numbers(tmp_path, monkeypatch):
    monkeypatch.setattr("streamgpu.formats.messages.ceiling_bytes", lambda stream: 10_000)
    rows = [{"id": 1000 if id == 13 else id, "items": [None] * 20} for id in range(20)]
    with (tmp_path / "rows.avro").open("wb") as file:
        peer().writer(file, SPARSE, rows)
    schema = pa.schema(columns_of(parse(json.dumps(SPARSE)))).set(0, pa.field("id", pa.int8()))
    topology = sg.Topology("sparse")
    stream = topology.spout("in", FileSpout(tmp_path, schema=schema))
    good, bad = collect(stream), collect(stream.rejected, "bad")
    topology.run(device="cpu")
    assert good.table().sort_by("id").to_pylist() == rows[:13] + rows[14:]
    assert [origin.rpartition(" ")[2] for origin in bad.table()["origin"].to_pylist()] == ["14"]
