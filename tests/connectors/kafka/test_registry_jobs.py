"""Whole jobs on a real broker and Apicurio's real registry, with confluent-kafka at the other end."""

import json
import os
from contextlib import ExitStack

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors.kafka import KafkaSink, KafkaSpout
from tests.connectors.kafka import bids
from tests.connectors.kafka.bids import NOON, context, message_class
from tests.connectors.kafka.clients import consume, produce, read_all, value, write
from tests.harness import collect, wait_until
from tests.kafka_broker import BrokerUnavailable, needs_broker
from tests.schema_registry import apicurio

pytestmark = needs_broker


@pytest.fixture(scope="module")
def url():
    with ExitStack() as stack:
        try:
            address = stack.enter_context(apicurio())
        except BrokerUnavailable as error:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"no schema registry: {error}")
        yield address


@pytest.fixture
def client(url):
    from confluent_kafka.schema_registry import SchemaRegistryClient

    with SchemaRegistryClient({"url": url}) as client:
        yield client


def bounded(kafka, topic, **arguments):
    return KafkaSpout(topic, servers=kafka.servers, stop="latest", **arguments)


def test_an_avro_schema_gains_a_field_while_the_job_runs(kafka, url, client):
    from confluent_kafka.schema_registry.avro import AvroDeserializer

    source, target = kafka.create_topic(), kafka.create_topic()
    old, new = bids.avro_serializers(client)
    produce(kafka, source, [old({"n": 0, "at": NOON}, context(source))])
    access = {"servers": kafka.servers, "format": "avro", "registry": url}
    topology = sg.Topology("avro")
    stream = topology.spout("in", KafkaSpout(source, **access, group=False))
    stream.sink("copy", KafkaSink(target, **access))
    rejected = collect(stream.rejected)
    job = topology.start(device="cpu")
    try:
        wait_until(lambda: len(consume(kafka, target)) == 1)
        grown = new({"n": 1, "at": NOON, "place": {"city": "Oslo"}}, context(source))
        unknown = b"\0\0\1\0\0" + grown[5:]
        produce(kafka, source, [grown, unknown, grown[:-1], old({"n": 2, "at": NOON}, context(source))])
        wait_until(lambda: len(consume(kafka, target)) == 3)
    finally:
        job.stop()
    copied = [AvroDeserializer(client)(message.value(), context(target)) for message in consume(kafka, target)]
    assert copied == [{"n": n, "at": NOON} for n in range(3)]
    bad = rejected.table().to_pydict()
    assert bad["payload"] == [unknown, grown[:-1]] and bad["origin"][0].endswith("offset 2")
    assert "65536 is not in the registry" in bad["reason"][0]
    places = [row["place"] for row in read_all(bounded(kafka, source, format="avro", registry=url)).rows]
    assert places == [None, {"city": "Oslo"}, None]
    assert bounded(kafka, source, format="avro", registry=url, subject="no-such").schema.names == ["place", "n", "at"]


def test_protobuf_is_read_with_no_class_and_written_for_confluents_deserializer(kafka, url, client):
    from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer

    source, target, bid = kafka.create_topic(), kafka.create_topic(), message_class(1, 0)
    messages, rows = bids.protobuf_bids()
    produce(kafka, source, [ProtobufSerializer(bid, client)(each, context(source)) for each in messages])
    spout = bounded(kafka, source, format="protobuf", registry=url)
    assert read_all(spout).rows == rows
    sink = KafkaSink(target, servers=kafka.servers, format="protobuf", registry=url, message_schema=bid)
    write(sink, pa.RecordBatch.from_pylist(rows, spout.schema))
    deserialize = ProtobufDeserializer(bid, schema_registry_client=client)
    assert [deserialize(message.value(), context(target)) for message in consume(kafka, target)] == messages


def test_framed_json_is_written_and_sampled(kafka, url, client):
    from confluent_kafka.schema_registry.json_schema import JSONDeserializer

    topic, rows = kafka.create_topic(), [{"n": 1, "word": "a"}]
    write(KafkaSink(topic, servers=kafka.servers, registry=url), pa.RecordBatch.from_pylist(rows))
    deserialize = JSONDeserializer(None, schema_registry_client=client)
    assert [deserialize(message.value(), context(topic)) for message in consume(kafka, topic)] == rows
    assert read_all(bounded(kafka, topic, registry=url)).rows == rows
    with pytest.raises(sg.ConnectorError, match="Give registry="):
        bounded(kafka, topic)


def test_framed_keys_are_read_by_confluents_deserializer_and_fill_in_tombstones(kafka, url, client):
    from confluent_kafka.schema_registry.avro import AvroDeserializer
    from confluent_kafka.serialization import MessageField, SerializationContext

    topic, how = kafka.create_topic(), {"format": "avro", "registry": url, "key": ["a", "b"], "key_format": "avro"}
    changes = pa.record_batch({"a": [1, 2], "b": ["x", None], "n": [5, 6], "_op": ["insert", "retract"]})
    write(KafkaSink(topic, servers=kafka.servers, mode="upsert", **how), changes)
    deserialize, of_key = AvroDeserializer(client), SerializationContext(topic, MessageField.KEY)
    found = [(deserialize(m.key(), of_key), deserialize(m.value(), context(topic))) for m in consume(kafka, topic)]
    assert found == [({"a": 1, "b": "x"}, {"a": 1, "b": "x", "n": 5}), ({"a": 2, "b": None}, None)]
    assert f"{topic}-key" in client.get_subjects()
    assert read_all(bounded(kafka, topic, metadata=["tombstone"], **how)).rows == [
        {"a": 1, "b": "x", "n": 5, "tombstone": False},
        {"a": 2, "b": None, "n": None, "tombstone": True},
    ]


def test_a_spout_with_no_schema_samples_every_partition(kafka):
    topic = kafka.create_topic(partitions=3)
    with pytest.raises(sg.ConnectorError, match="no message to infer columns from"):
        bounded(kafka, topic)
    last = json.dumps({"a": [None, 1]}).encode()
    produce(kafka, topic, [{"value": each, "partition": n // 2 * 2} for n, each in enumerate([value(1), None, last])])
    expected = pa.schema({"n": pa.int64(), "a": pa.list_(pa.int64())})
    assert bounded(kafka, topic, start="latest").schema == expected
    rows = sorted(read_all(bounded(kafka, topic)).rows, key=lambda row: row["n"] is None)
    assert rows == [{"n": 1, "a": None}, {"n": None, "a": [None, 1]}]


def test_each_row_of_an_arrow_message_has_its_messages_offset(kafka):
    topic = kafka.create_topic()
    produce(kafka, topic, [b"junk"])
    write(KafkaSink(topic, servers=kafka.servers, format="arrow"), *(pa.record_batch({"n": n}) for n in ([1, 2], [3])))
    topology = sg.Topology("arrow")
    stream = topology.spout("in", bounded(kafka, topic, format="arrow", metadata=["offset", "key"], group=False))
    good, bad = collect(stream.select("n", "offset", "key")), collect(stream.rejected, "bad")
    report = topology.run(device="cpu")
    assert good.table().to_pydict() == {"n": [1, 2, 3], "offset": [1, 1, 2], "key": [None] * 3}
    assert bad.table()["payload"].to_pylist() == [b"junk"] and (report.rows_read, report.rows_rejected) == (4, 1)
