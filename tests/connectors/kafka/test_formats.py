"""Each format and the registry's client, with no broker. confluent-kafka uses the same small registry."""

import base64
import json
import random
import shutil
import ssl

import cloudpickle
import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors.kafka import KafkaSink, KafkaSpout, SchemaRegistry
from streamgpu.connectors.kafka.formats import builtin, framing
from streamgpu.core.errors import TransientError
from streamgpu.formats import ipc
from tests.connectors.kafka import bids
from tests.connectors.kafka.bids import NOON, OLD, context, message_class
from tests.formats.values import SKIPPED, outcomes
from tests.harness import collect
from tests.schema_registry import SmallRegistry

N = pa.schema({"n": pa.int64()})
T = context("t")


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(framing, "LAG_SECONDS", 0)
    with SmallRegistry() as server:
        yield server


@pytest.fixture
def client(registry):
    from confluent_kafka.schema_registry import SchemaRegistryClient

    with SchemaRegistryClient({"url": registry.url}) as client:
        yield client


def spout(format, **arguments):
    return cloudpickle.loads(cloudpickle.dumps(KafkaSpout("t", servers="127.0.0.1:1", format=format, **arguments)))


def decoder(format, **arguments):
    made = spout(format, **arguments)
    return made._format.decoder(made.schema)


def encode(batch, format, **arguments):
    sink = cloudpickle.loads(cloudpickle.dumps(KafkaSink("t", servers="127.0.0.1:1", format=format, **arguments)))
    sink.check(batch.schema)
    values = batch.select(sink._layout.value_schema(batch.schema).names)
    return sink._layout.format.open_encoder(values.schema)(values).to_pylist()


def old_message(n, number=1):
    return framing.header(number) + bytes([2 * n, 0])


def test_versions_of_an_avro_schema_mix_with_bad_messages_and_keep_their_order(registry, client, stream):
    old, new = bids.avro_serializers(client)
    first, second = old({"n": 1, "at": NOON}, T), new({"n": 2, "at": NOON, "place": {"city": "Oslo"}}, T)
    rows = [{"place": None, "n": 1, "at": NOON}, {"place": {"city": "Oslo"}, "n": 2, "at": NOON}]
    other = registry.add("other", "{}", "JSON")
    broken = registry.add("broken", {"type": "nonsense"})
    bad = {
        b'{"n": 1}': "does not start with a zero",
        b"\0\0\0": "does not start with a zero",
        b"\0\xff\xff\xff\xff\0\0": "does not start with a zero",
        old_message(1, 99): "id 99 is not in the registry",
        old_message(1, other): "is JSON, not AVRO",
        old_message(1, broken): 'uses the type "nonsense"',
        first[:-1]: 'ends within field "at"',
    }
    decode = decoder("avro", registry=registry.url)
    for good in [first], [second, first, second]:
        found = outcomes(decode, [None, *good, *bad, b"", first], stream)
        assert found[: len(good) + 1] == [SKIPPED, *(rows[each == second] for each in good)]
        assert all(text in reason for text, reason in zip(bad.values(), found[len(good) + 1 : -2], strict=True))
        assert found[-2:] == [SKIPPED, rows[0]]
    assert outcomes(decode, [None], stream) == [SKIPPED] and outcomes(decode, [], stream) == []
    registry.requests.clear()
    assert outcomes(decode, [first, second], stream) == rows and registry.requests == []


def test_an_id_that_the_registry_learns_of_late_is_not_held_against_its_records(registry):
    decode = decoder("avro", registry=registry.url, schema=N)
    assert "not in the registry" in outcomes(decode, [old_message(1)])[0]
    registry.add("t-value", OLD)
    assert outcomes(decode, [old_message(1)]) == [{"n": 1}]
    registry.faults = [(404, {"error_code": 40403})]  # A replica that lags.
    assert outcomes(decoder("avro", registry=registry.url, schema=N), [old_message(1)]) == [{"n": 1}]


@pytest.mark.parametrize("fault", [None, (503, "busy"), (429, {}), (404, "a proxy's page"), (200, "a sign-in page")])
def test_a_registry_that_is_down_is_retried_and_rejects_nothing(registry, fault):
    registry.add("t-value", OLD)
    registry.faults = [fault] * 2
    assert outcomes(decoder("avro", registry=registry.url, schema=N), [old_message(1)]) == [{"n": 1}]
    registry.faults = [fault] * 1000
    with pytest.raises(TransientError, match="Gave up on the"):
        outcomes(decoder("avro", registry=registry.url, schema=N, retry_for="1ms"), [old_message(1)])
    with SmallRegistry() as spare:
        spare.add("t-value", OLD)
        both = SchemaRegistry([registry.url, spare.url])
        assert outcomes(decoder("avro", registry=both, schema=N, retry_for="1ms"), [old_message(1)]) == [{"n": 1}]


def test_a_missing_reference_stops_the_run(registry):
    registry.add("t-value", bids.NEW, references=[{"name": "geo.Place", "subject": "place", "version": 1}])
    with pytest.raises(sg.ConnectorError, match='version 1 of "place"'):
        outcomes(decoder("avro", registry=registry.url, schema=N), [old_message(1)])


@pytest.mark.parametrize(
    ("sign_in", "header"),
    [
        ({"username": "me", "password": "hunter2"}, "Basic " + base64.b64encode(b"me:hunter2").decode()),
        ({"token": "hunter2"}, "Bearer hunter2"),
    ],
)
def test_a_sign_in_is_sent_and_never_shown(registry, sign_in, header):
    registry.add("t-value", OLD)
    registry.authorization, access = header, SchemaRegistry(registry.url, **sign_in)
    assert spout("avro", registry=access).schema.names == ["n", "at"]
    registry.authorization = "Bearer other"
    with pytest.raises(sg.ConnectorError, match=r"refused access \(HTTP 401\)") as caught:
        outcomes(decoder("avro", registry=access, schema=N), [old_message(1)])
    assert header.split()[1] not in f"{caught.value} {access} {vars(spout('avro', registry=access, schema=N))}"


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl is not installed")
def test_a_registrys_certificate_is_checked(tmp_path):
    server = SmallRegistry()
    certificate = server.use_tls(tmp_path)
    server.add("t-value", OLD)
    with server:
        trusting = SchemaRegistry(server.url, ssl_context=lambda: ssl.create_default_context(cafile=certificate))
        assert outcomes(decoder("avro", registry=trusting), [old_message(1)])[0]["n"] == 1
        with pytest.raises(sg.ConnectorError, match="cannot be verified"):
            spout("avro", registry=server.url)


def test_a_sink_registers_only_a_schema_that_is_missing_and_reports_a_refusal(registry):
    batch = pa.record_batch({"n": [1]})
    first = encode(batch, "avro", registry=registry.url, subject="a/b")
    registry.requests.clear()
    assert encode(batch, "avro", registry=registry.url, subject="a/b") == first
    assert registry.requests == ["POST /subjects/a%2Fb"]
    registry.faults = [(404, {"error_code": 40401}), (409, {"error_code": 409, "message": "is incompatible"})]
    with pytest.raises(sg.ConnectorError, match=r"refused the schema.*is incompatible"):
        encode(batch, "avro", registry=registry.url)


def test_protobuf_agrees_with_confluents_serializers_in_both_directions(registry, client):
    from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer

    messages, rows = bids.protobuf_bids()
    bid, plain = message_class(1, 0), message_class(0)
    schema = spout("protobuf", message_schema=bid).schema
    framed = [ProtobufSerializer(bid, client)(each, T) for each in messages]
    other = ProtobufSerializer(plain, client)(plain(n=9), T)
    head = framed[0][:5]
    bad = [framed[0][:-1], head + b"\2\x0a", head + b"\1", head + b"\x7e\0"]
    found = outcomes(decoder("protobuf", registry=registry.url, schema=schema), [*framed, other, *bad])
    assert found[:4] == [*rows, dict.fromkeys(schema.names) | {"n": 9}]
    reasons = ["malformed Protobuf", "no message at the indexes [5]", "damaged Protobuf indexes", "damaged Protobuf"]
    assert all(text in reason for text, reason in zip(reasons, found[4:], strict=True))

    batch = pa.RecordBatch.from_pylist(rows, schema)
    ours = encode(batch, "protobuf", registry=registry.url, message_schema=bid, subject="ours")
    assert [ProtobufDeserializer(bid, schema_registry_client=client)(each, T) for each in ours] == messages
    bare = encode(batch, "protobuf", message_schema=bid)
    assert list(map(bid.FromString, bare)) == messages and bare[1] == b""
    assert outcomes(decoder("protobuf", message_schema=bid), [*bare, None]) == [*rows, SKIPPED]


def test_a_protobuf_schema_may_be_registered_as_text(registry):
    registry.add("place", bids.PLACE_PROTO, "PROTOBUF")
    references = [{"name": "place.proto", "subject": "place", "version": 1}]
    good = registry.add("t-value", bids.BID_PROTO, "PROTOBUF", references)
    broken = registry.add("broken", "message {", "PROTOBUF")
    body = bids.protobuf_bids()[0][0].SerializeToString()
    decode = decoder("protobuf", registry=registry.url, schema=pa.schema({"place": pa.struct({"city": pa.string()})}))
    row, reason = outcomes(decode, [framing.header(number, (1, 0)) + body for number in (good, broken)])
    assert row == {"place": {"city": "Łódź"}} and "does not compile" in reason


def test_protobuf_loses_no_value_without_a_word():
    bid = message_class(1, 0)
    times = [bid(at=at).SerializeToString() for at in ({"seconds": 1 << 62}, {"nanos": 1}, {"nanos": 1000})]
    found = outcomes(decoder("protobuf", message_schema=bid, schema=pa.schema({"at": pa.timestamp("us")})), times)
    assert all("does not fit" in reason for reason in found[:2]) and found[2]["at"].microsecond == 1
    for columns, message in [
        ({"card": [b"1"], "cash": [1.0]}, "in a oneof"),
        ({"state": ["GONE"]}, "not a value of"),
        ({"prices": [[1, None]]}, "has a null in it"),
        ({"prices": [[-1]]}, "cannot be written"),
    ]:
        with pytest.raises(sg.DataError, match=message):
            encode(pa.record_batch(columns), "protobuf", message_schema=bid)


def test_framed_json_agrees_with_confluents_serializers(registry, client):
    from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer

    theirs = JSONSerializer(json.dumps({"title": "N", "type": "object"}), client)({"n": 1}, T)
    found = outcomes(decoder("json", registry=registry.url, schema=N), [theirs, theirs[:5], theirs[:-1], None])
    assert found[0] == {"n": 1} and "nothing after" in found[1] and isinstance(found[2], str) and found[3] is SKIPPED
    rows = [{"n": 1, "tags": ["a", None], "place": {"x": 0.5}}, {"n": None, "tags": None, "place": None}]
    ours = encode(pa.RecordBatch.from_pylist(rows), "json", registry=registry.url)
    assert [JSONDeserializer(None, schema_registry_client=client)(each, T) for each in ours] == rows


def test_arrow_messages_have_many_rows_and_are_rejected_whole(monkeypatch):
    monkeypatch.setattr(ipc, "MESSAGE_BYTES", 400)
    batch = pa.record_batch({"n": range(100), "word": pa.array(map(str, range(100))).dictionary_encode()})
    messages = encode(batch, "arrow")
    tables = [pa.ipc.open_stream(each).read_all() for each in messages]
    assert len(tables) > 2 and pa.concat_tables(tables).to_pylist() == batch.to_pylist()
    (large,) = encode(pa.record_batch({"n": [1, 1000]}), "arrow")
    decode = decoder("arrow", schema=pa.schema({"n": pa.int8(), "absent": pa.string()}))
    found = outcomes(decode, [b"junk", messages[0][:-8], large, None, *messages])
    assert ["not an Arrow" in found[0], "end marker" in found[1], "not fit int8" in found[2]] == [True] * 3
    assert found[3:] == [SKIPPED, *({"n": n, "absent": None} for n in range(100))]

    (wild,) = encode(
        pa.record_batch({"d": pa.array([1]).cast(pa.decimal128(19)).view(pa.decimal128(19, 1 << 24))}), "arrow"
    )
    assert "the message has" in outcomes(decoder("arrow", schema=pa.schema({"d": pa.decimal128(9, 2)})), [wild])[0]
    rng, damaged = random.Random(1), [bytearray(messages[0]) for _ in range(500)]
    for message in damaged:
        message[rng.randrange(len(message))] = rng.randrange(256)
    found = outcomes(decoder("arrow", schema=batch.schema), list(map(bytes, damaged)))
    assert 100 < sum(isinstance(each, str) for each in found) < 500


def test_raw_bytes_and_text():
    messages = ["é".encode(), b"\xff", b"", None]
    assert outcomes(decoder("raw"), messages) == [{"value": "é".encode()}, {"value": b"\xff"}, SKIPPED, SKIPPED]
    found = outcomes(decoder("text", schema=pa.schema({"line": pa.string()})), messages)
    assert found == [{"line": "é"}, "the message is not UTF-8", SKIPPED, SKIPPED]
    assert encode(pa.record_batch({"k": [1], "line": ["é"]}), "text", key="k") == ["é".encode()]
    with pytest.raises(sg.DataError, match="has a null"):
        encode(pa.record_batch({"line": ["a", None]}), "raw")


def test_explain_says_what_decodes_avro_and_asks_no_registry(registry):
    schema = pa.schema({"n": pa.int64(), "tags": pa.list_(pa.string())})
    for names, expected in (["n"], "schemas in kernels: n"), (schema.names, "schemas in kernels: n, tags"):
        topology = sg.Topology("t")
        collect(topology.spout("in", spout("avro", registry=registry.url, schema=schema)).select(*names))
        assert expected in topology.explain(device="cpu")
    assert registry.requests == []


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: spout("avro"), "needs registry=, or the schema"),
        (lambda: spout("protobuf", schema=N), "needs registry=, or the messages' class"),
        (lambda: spout("protobuf", message_schema=OLD), "must be a message class"),
        (lambda: spout("avro", message_schema="{"), "is not an Avro schema"),
        (lambda: spout("avro", message_schema=OLD, schema=pa.schema({"m": pa.int8()})), 'no field for column "m"'),
        (lambda: spout("json", message_schema=OLD), "is only for"),
        (lambda: spout("text", registry="http://127.0.0.1:1"), "no use for registry="),
        (lambda: spout("text", schema=N), "one string column"),
        (lambda: spout("arrow", schema=N).as_keyed_table(), "one row in each message"),
        (lambda: spout("json", subject="s"), "needs registry="),
        (lambda: spout("avro", registry="http://me:hunter2@127.0.0.1:1"), "Give a sign-in as"),
        (lambda: SchemaRegistry("http://127.0.0.1:1", password="hunter2"), "both username= and password="),
        (lambda: SchemaRegistry("http://127.0.0.1:1", token="hunter2\n"), "printable ASCII"),
        (lambda: encode(pa.record_batch({"a b": [1]}), "avro", registry="http://127.0.0.1:1"), 'a field "a b"'),
        (lambda: encode(pa.record_batch({"n": [1]}), "avro"), "needs registry=, or the schema"),
        (lambda: encode(pa.record_batch({"n": [1]}), "protobuf", registry="http://127.0.0.1:1"), "message class"),
        (lambda: encode(pa.record_batch({"m": [1]}), "protobuf", message_schema=message_class(0)), 'column "m"'),
        (lambda: encode(pa.record_batch({"n": [1]}), "arrow", key="n"), "cannot have a key"),
        (lambda: encode(pa.record_batch({"n": [1]}), "raw"), "one string or binary column"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises(sg.TopologyError, match=message) as caught:
        make()
    assert "hunter2" not in str(caught.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(builtin, "_is_installed", lambda module: False)
    with pytest.raises(sg.TopologyError, match=r'pip install "\.\[protobuf\]"'):
        spout("protobuf", message_schema=message_class(0))
