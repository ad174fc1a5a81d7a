"""Rows that a real broker will never take go to the sink's `.rejected`, and cost no other row."""

import random
import re

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import KafkaSink
from streamgpu.connectors.kafka.client.errors import RetriableError
from streamgpu.core.errors import TransientError
from tests.connectors.kafka.clients import consume, has_open_transaction, numbered, numbers_in, offer_versions, write
from tests.harness import collect, source
from tests.kafka_broker import needs_broker

pytestmark = needs_broker
STRICT = {"max.message.bytes": "2000", "cleanup.policy": "compact", "message.timestamp.after.max.ms": "1000"}


@pytest.mark.parametrize("broker_tells", [True, False])
def test_each_kind_of_bad_row_is_set_aside_and_the_rest_keep_their_order(kafka, monkeypatch, broker_tells):
    if not broker_tells:  # Neither its limit, nor which records of a batch are invalid.
        offer_versions(monkeypatch, produce=(3, 7), describe_configs=None)
    topic, rows = kafka.create_topic(settings=STRICT), [{"n": n, "k": f"{n}", "ms": 1, "text": ""} for n in range(300)]
    faults = {
        "text": ("x" * 2_000, "too large"),
        "k": (None, "without key|INVALID_RECORD"),
        "ms": (1 << 50, "(?i)timestamp"),
    }
    bad = {0: "k", 1: "text", 2: "text", 77: "ms", 78: "k", 99: "k", 100: "ms", 200: "text", 299: "ms"}
    for n, column in bad.items():
        rows[n][column] = faults[column][0]
    sink = KafkaSink(topic, servers=kafka.servers, key="k", timestamp="ms")
    rejected = write(sink, *pa.Table.from_pylist(rows).to_batches(100))
    assert numbers_in(kafka, topic) == [n for n in range(300) if n not in bad]
    assert sorted((row for row, _ in rejected), key=lambda row: row["n"]) == [rows[n] for n in bad]
    assert all(re.search(faults[bad[row["n"]]][1], reason) for row, reason in rejected), rejected


def test_a_run_ends_until_the_rejected_rows_are_read_and_then_writes_each_other_row_once(kafka, tmp_path):
    topic, only_bad = (kafka.create_topic(settings=STRICT) for _ in range(2))

    def run(reads_rejected):
        topology, rows = source({"n": range(4), "text": ["a", "b" * 2_000, "c", "d"]}, 2)
        out = rows.sink("out", KafkaSink(topic, servers=kafka.servers, key="n"))
        if reads_rejected:
            nothing = rows.sink("nothing", KafkaSink(only_bad, servers=kafka.servers))
            bad = collect(out.rejected, "bad"), collect(nothing.rejected, "all")
        topology.run(device="cpu", checkpoint=tmp_path)
        return [sorted(each.table()["n"].to_pylist()) for each in bad]

    with pytest.raises(sg.DataError, match=r"(?s)too large .* max.message.bytes of 2,000.*\.rejected"):
        run(reads_rejected=False)
    assert not has_open_transaction(kafka, topic)
    assert run(reads_rejected=True) == [[1], [0, 1, 2, 3]]
    assert (numbers_in(kafka, topic), numbers_in(kafka, only_bad)) == ([0, 2, 3], [])


def test_a_refused_update_deletes_the_row_that_it_replaces(kafka):
    topic = kafka.create_topic(settings=STRICT)
    sink = KafkaSink(topic, servers=kafka.servers, mode="upsert", key="k", timestamp="ms", headers=["h"])
    rows = [("a", "", 1), ("a", "x" * 2_000, 1), ("b", "", 1 << 50), (None, "", 1), ("b", "", 1)]
    rejected = write(sink, pa.RecordBatch.from_pylist([{"k": k, "h": h, "ms": ms} for k, h, ms in rows]))
    assert sorted((tuple(row.values()) for row, _ in rejected), key=rows.index) == rows[1:4]
    found = [(message.key(), message.value() is None) for message in consume(kafka, topic)]
    assert found == [(b"a", False), (b"a", True), (b"b", True), (b"b", False)]


def test_a_row_that_its_format_cannot_hold_is_set_aside_too(kafka):
    topic, key = kafka.create_topic(), {"type": "record", "name": "Key", "fields": [{"name": "k", "type": "int"}]}
    options = {"format": "text", "key": "k", "key_format": "avro", "key_schema": key, "headers": "h"}
    good, bad = [{"key": "a", "value": "b"}], [{"key": None, "value": "b"}]
    rows = [(1, "a", good), (1 << 40, "b", good), (1, None, good), (2, "c", bad), (2, "d", good), (None, "e", good)]
    batch = pa.RecordBatch.from_pylist([{"k": k, "text": text, "h": h} for k, text, h in rows])
    rejected = write(KafkaSink(topic, servers=kafka.servers, mode="upsert", **options), batch)
    assert [tuple(row.values()) for row, _ in rejected] == [rows[n] for n in (1, 2, 3, 5)]
    assert [re.search(r'column "(\w+)"', reason)[1] for _, reason in rejected] == ["k", "text", "h", "k"]
    found = [(message.key(), message.value()) for message in consume(kafka, topic)]
    assert found == [(b"\2", b"a"), (b"\2", None), (b"\4", None), (b"\4", b"d")]


def test_an_arrow_message_that_is_too_large_gives_back_its_rows(kafka):
    topic, texts = kafka.create_topic(), ["a", "b", "c" * (2 << 20), "d"]
    rejected = write(KafkaSink(topic, servers=kafka.servers, format="arrow"), pa.record_batch({"text": texts}))
    written = pa.concat_tables(pa.ipc.open_stream(message.value()).read_all() for message in consume(kafka, topic))
    assert (written["text"].to_pylist(), [row["text"] for row, _ in rejected]) == (["a", "b", "d"], [texts[2]])


def test_a_batch_that_may_have_been_written_is_never_taken_apart(kafka, monkeypatch):
    from streamgpu.connectors.kafka.client.connection import BrokerConnection

    send, calls = BrokerConnection.produce, []

    async def lost_and_then_refused(*arguments):
        calls.append(await send(*arguments))
        if len(calls) == 1:
            raise RetriableError("the reply was lost")
        return {0: calls[-1][0]._replace(error=32)}

    monkeypatch.setattr(BrokerConnection, "produce", lost_and_then_refused)
    with pytest.raises(TransientError, match="not known whether the batch has been written"):
        write(KafkaSink(kafka.create_topic(), servers=kafka.servers), numbered([1]))


@pytest.mark.parametrize("codec", ["snappy", "gzip"])
def test_batches_leave_room_for_the_topics_own_compression(kafka, monkeypatch, codec):
    monkeypatch.delattr("streamgpu.connectors.kafka.producer.Producer._take_back")
    topic, rng = (
        kafka.create_topic(settings={"compression.type": codec, "max.message.bytes": "40000"}),
        random.Random(1),
    )
    values = [rng.randbytes(size) for size in [19_955] * 2 + [19_950] * 2]  # In pairs they just fit, until compressed.
    write(KafkaSink(topic, servers=kafka.servers, format="raw"), pa.record_batch({"value": values}))
    assert [message.value() for message in consume(kafka, topic)] == values
