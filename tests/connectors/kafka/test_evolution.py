"""Versions of a schema on one topic, through a registry, against fastavro and the protobuf library."""

import base64
import importlib.metadata
import io
from urllib.parse import parse_qs, unquote, urlsplit

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors.kafka.formats.framing import header
from streamgpu.formats.protobuf.files import MessageType, compile_files
from tests.connectors.kafka.test_formats import decoder
from tests.formats.avro.test_avro import peer, record, write
from tests.formats.values import outcomes
from tests.schema_registry import SmallRegistry

V1 = record("Bid", id="long", amount="long")
V2 = record("Bid", id="long")
V2["fields"] += [{"name": "price", "type": "long", "aliases": ["amount"]}, {"name": "fee", "type": "int", "default": 1}]
NEW = pa.schema({"id": pa.int64(), "price": pa.int64(), "fee": pa.int32()})
OLD = pa.schema({"id": pa.int64(), "amount": pa.int64()})


@pytest.fixture
def registry():
    with SmallRegistry() as server:
        yield server


def test_avro_is_read_by_the_given_the_inferred_or_the_best_registered_version(registry):
    one, two = registry.add("t-value", V1), registry.add("t-value", V2)
    other = registry.add("other", record("Ping", x="long"))
    bodies = [(one, V1, write(V1, {"id": 1, "amount": 500})), (two, V2, write(V2, {"id": 2, "price": 7, "fee": 3}))]
    messages = [*(header(number) + body for number, _, body in bodies), header(other) + b"\0"]
    expected = [peer().schemaless_reader(io.BytesIO(body), writer, V2) for _, writer, body in bodies]
    for how in {"message_schema": V2}, {}, {"schema": NEW}:
        *rows, reason = outcomes(decoder("avro", registry=registry.url, **how), messages)
        assert rows == expected and "has no field for any of the columns" in reason
    rows = outcomes(decoder("avro", registry=registry.url, schema=OLD), messages[:2])
    assert rows == [{"id": 1, "amount": 500}, {"id": 2, "amount": 7}]


def proto(body):
    return f'syntax = "proto3"; {body}'


def load(text, *path):
    return MessageType(compile_files((("registered.proto", text),)), path or (0,)).load()


def test_protobuf_fields_are_matched_by_number(registry):
    texts = [
        proto("message Bid { int64 id = 1; int64 amount = 2; } message Ping { int64 x = 1; }"),
        proto("message Bid { int64 id = 1; sint64 amount = 2; }"),
        proto("message Bid { int64 id = 1; int64 price = 2; int32 fee = 3; }"),
    ]
    one, zigzag, two = (
        registry.add(*each, "PROTOBUF") for each in zip(["t-value", "x", "t-value"], texts, strict=True)
    )
    old, new = load(texts[0]), load(texts[2])
    bodies = [(one, old(id=1, amount=500).SerializeToString()), (two, new(id=2, price=7, fee=3).SerializeToString())]
    messages = [header(number, (0,)) + body for number, body in bodies]
    bad = [header(one, (1,)) + b"\x08\1", header(zigzag, (0,)) + b"\x10\2"]
    for cls, how in (new, {"message_schema": new}), (new, {"schema": NEW}), (old, {"schema": OLD}):
        *rows, ping, changed = outcomes(decoder("protobuf", registry=registry.url, **how), [*messages, *bad])
        names = cls.DESCRIPTOR.fields_by_name
        assert rows == [{name: getattr(cls.FromString(body), name) for name in names} for _, body in bodies]
        assert "has no field for any of the columns" in ping
        assert 'cannot be read as "price"' in changed if cls is new else changed == {"id": 0, "amount": 1}


def test_message_indexes_are_counted_as_each_of_confluents_clients_counts_them(registry):
    text = proto(
        "message Outer { map<string, string> tags = 1; message A { int64 a = 1; } message B { int64 b = 1; } }"
    )
    as_text = registry.add("t-value", text, "PROTOBUF")
    descriptor = base64.b64encode(compile_files((("registered.proto", text),))[-1]).decode()
    as_descriptor = registry.add("other", descriptor, "PROTOBUF")
    decode = decoder("protobuf", registry=registry.url, schema=pa.schema({"a": pa.int64(), "b": pa.int64()}))
    messages = [header(number, (0, index)) + b"\x08\7" for number in (as_text, as_descriptor) for index in range(3)]
    a, b = {"a": 7, "b": None}, {"a": None, "b": 7}
    assert outcomes(decode, messages) == [a, b, b, a, a, b]


def test_a_schema_may_import_what_registries_have_built_in(registry, monkeypatch):
    from confluent_kafka.schema_registry.confluent.type.decimal_pb2 import Decimal
    from google.type.date_pb2 import Date

    text = proto(
        """import "google/type/date.proto"; import "confluent/type/decimal.proto"; import "confluent/meta.proto";
        // import "confluent/type/gone.proto";
        message Bid { google.type.Date day = 1;
            confluent.type.Decimal fee = 2 [(confluent.field_meta) = { params: [{ key: "scale", value: "2" }] }]; }"""
    )
    day, fee = Date(year=2024, month=3, day=5), Decimal(value=b"\1", precision=4, scale=2)
    parts = [bytes([tag, each.ByteSize()]) + each.SerializeToString() for tag, each in ((0x0A, day), (0x12, fee))]
    schema = pa.schema({"day": pa.struct({"month": pa.int32()}), "fee": pa.struct({"scale": pa.int32()})})
    decode = decoder("protobuf", registry=registry.url, schema=schema)
    message = header(registry.add("t-value", text, "PROTOBUF"), (0,)) + b"".join(parts)
    assert outcomes(decode, [message]) == [{"day": {"month": 3}, "fee": {"scale": 2}}]

    monkeypatch.setattr(importlib.metadata, "distribution", lambda name: importlib.import_module("no_such_package"))
    number = registry.add("t-value", proto('import "google/type/money.proto"; message Bid {}'), "PROTOBUF")
    with pytest.raises(sg.ConnectorError, match=r"money.proto.*\[protobuf\]"):
        outcomes(decode, [header(number, (0,))])


def test_ids_and_references_are_looked_up_in_the_subjects_context():
    class Contexts(SmallRegistry):
        def answer(self, path, body):
            in_context = ":.eu:" in parse_qs(urlsplit(path).query).get("subject", [unquote(path)])[0]
            return eu.answer(path.replace("%3A.eu%3A", ""), body) if in_context else super().answer(path, body)

    place = {"name": "P", "subject": "place", "version": 1}
    with Contexts() as default, SmallRegistry() as eu:
        for server, fields in (default, ["a", "b"]), (eu, ["b", "a"]):
            server.add("t-value", record(**{fields[0]: "long", fields[1]: "P"}), references=[place])
            server.add("place", record("P", **{fields[0]: "long"}))
        decode = decoder("avro", registry=default.url, subject=":.eu:t-value")
        assert outcomes(decode, [header(1) + b"\2\4"]) == [{"b": 1, "a": {"b": 2}}]
