"""KafkaSink against a real broker, read back by confluent-kafka."""

import json
import random
import time
from collections import defaultdict
from contextlib import closing
from datetime import date

import pyarrow as pa
import pytest

from streamgpu.connectors.kafka import KafkaSink
from streamgpu.connectors.kafka.client.errors import RetriableError
from streamgpu.core.bolt import Context
from streamgpu.core.errors import ConnectorError
from streamgpu.formats.kafka.records import HEADERS_TYPE
from tests.connectors.kafka.clients import (
    SCHEMA,
    consume,
    numbered,
    numbers_in,
    patiently,
    produce,
    write,
    writing,
)
from tests.kafka_broker import needs_broker

pytestmark = needs_broker


def test_keys_land_where_a_murmur2_partitioner_puts_them_and_stay_in_order(kafka):
    ours, theirs, rng = kafka.create_topic(partitions=7), kafka.create_topic(partitions=7), random.Random(2)
    keys = ["".join(rng.choices("aé0_", k=rng.randrange(12))) for _ in range(5_000)]
    table = pa.table({"k": keys, "n": range(5_000)})
    write(KafkaSink(ours, servers=kafka.servers, key="k"), *table.to_batches(300))
    messages = [{"key": row["k"], "value": json.dumps(row)} for row in table.to_pylist()]
    produce(kafka, theirs, messages, partitioner="murmur2")

    def by_partition(topic):
        found = defaultdict(list)
        for message in consume(kafka, topic):
            found[message.partition()].append((message.key(), json.loads(message.value())))
        return found

    assert by_partition(ours) == by_partition(theirs)


def test_keys_land_where_javas_console_producer_puts_them(kafka):
    ours, theirs, rng = kafka.create_topic(partitions=7), kafka.create_topic(partitions=7), random.Random(16)
    keys = ["", *map(str, range(100)), *("".join(rng.choices("aé0_語", k=rng.randrange(1, 20))) for _ in range(500))]
    write(KafkaSink(ours, servers=kafka.servers, key="k"), pa.record_batch({"k": keys}))
    lines = "".join(f"{key}\t{{}}\n" for key in keys)
    kafka.tool("ConsoleProducer", "--topic", theirs, "--reader-property", "parse.key=true", input=lines)

    found, expected = (sorted((m.key(), m.partition()) for m in consume(kafka, topic)) for topic in (ours, theirs))
    assert found == expected
    assert (len(found), {partition for _, partition in found}) == (len(keys), set(range(7)))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (pa.array([0, -42, None]), [b"0", b"-42", None]),
        (pa.array(["", None, "é"]).dictionary_encode(), [b"", None, "é".encode()]),
        (pa.array([True, False]), [b"true", b"false"]),
        (pa.array([1.5]), [b"1.5"]),
        (pa.array([date(2024, 3, 1)]), [b"2024-03-01"]),
        (pa.array([1_500], pa.timestamp("ms", "UTC")), [b"1970-01-01 00:00:01.500Z"]),
        (pa.nulls(1), [None]),
    ],
)
def test_a_key_is_its_text(kafka, keys, expected):
    topic = kafka.create_topic()
    write(KafkaSink(topic, servers=kafka.servers, key="k"), pa.record_batch({"k": keys}))
    assert [message.key() for message in consume(kafka, topic)] == expected


def test_rows_with_no_key_are_spread_over_the_partitions(kafka):
    topic = kafka.create_topic(partitions=3)
    write(KafkaSink(topic, servers=kafka.servers), *(numbered([n]) for n in range(6)))
    assert sorted(message.partition() for message in consume(kafka, topic)) == [0, 0, 1, 1, 2, 2]


def test_the_broker_may_create_the_topic(kafka):
    write(KafkaSink("made-by-the-sink", servers=kafka.servers), numbered([1]))
    assert numbers_in(kafka, "made-by-the-sink") == [1]


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_the_broker_stores_compressed_batches(kafka, codec):
    topic, rng = kafka.create_topic(), random.Random(3)
    values = [rng.randbytes(100_000), *(b"row %d" % (n % 7) * 20 for n in range(5_000))]
    write(KafkaSink(topic, servers=kafka.servers, format="raw", compression=codec), pa.record_batch({"value": values}))
    assert [message.value() for message in consume(kafka, topic)] == values
    stored = kafka.segment(topic).read_bytes()
    assert stored[22] & 7 == ["gzip", "snappy", "lz4", "zstd"].index(codec) + 1
    assert len(stored) < sum(map(len, values)) / 3


def test_columns_become_timestamps_and_headers(kafka):
    topic, began = kafka.create_topic(), time.time_ns() // 1_000_000
    at = pa.array([1_999_999, None, -5_000], pa.timestamp("us", "Europe/Paris"))
    batch = pa.record_batch({"n": [1, 2, 3], "at": at, "trace": ["é", None, ""], "try": [7, 8, 9]})
    write(KafkaSink(topic, servers=kafka.servers, timestamp="at", headers={"trace-id": "trace", "try": "try"}), batch)
    first, second, third = messages = consume(kafka, topic)
    assert [dict(message.headers()) for message in messages] == [
        {"trace-id": "é".encode(), "try": b"7"},
        {"trace-id": None, "try": b"8"},
        {"trace-id": b"", "try": b"9"},
    ]
    assert (first.timestamp()[1], third.timestamp()[1]) == (1_999, -1) and second.timestamp()[1] >= began
    assert list(json.loads(first.value())) == ["n", "at"]


@pytest.mark.parametrize("type", [HEADERS_TYPE, pa.map_(pa.string(), pa.binary())])
def test_a_message_is_copied_whole(kafka, type):
    topic, headers = kafka.create_topic(), [[("x", b"x")], [("a", b"1"), ("a", None)], [], None, [("b", b"")]]
    columns = {"value": [b"v"] * 5, "key": [b"k"] * 5, "ms": range(5), "all": pa.array(headers, type)}
    sink = KafkaSink(topic, servers=kafka.servers, format="raw", key="key", timestamp="ms", headers="all")
    write(sink, pa.record_batch(columns)[1:])
    found = [(m.key(), m.value(), m.timestamp()[1], m.headers() or []) for m in consume(kafka, topic)]
    assert found == [(b"k", b"v", n, headers[n] or []) for n in range(1, 5)]


def test_a_row_may_be_as_large_as_the_topic_allows(kafka):
    topic = kafka.create_topic(settings={"max.message.bytes": str(4 << 20)})
    texts = ["a", "b" * (3 << 20), "c"]
    write(KafkaSink(topic, servers=kafka.servers), pa.record_batch({"text": texts}))
    assert [json.loads(message.value())["text"] for message in consume(kafka, topic)] == texts


def test_a_refused_batch_is_raised_by_every_later_call(kafka, monkeypatch):
    from streamgpu.connectors.kafka.client.connection import BrokerConnection
    from streamgpu.connectors.kafka.client.requests import ProduceAnswer

    async def unauthorised(*_):
        return {0: ProduceAnswer(29, -1)}

    monkeypatch.setattr(BrokerConnection, "produce", unauthorised)
    topic = kafka.create_topic()
    with closing(KafkaSink(topic, servers=kafka.servers)) as sink:
        sink.open(Context("out", SCHEMA))
        sink.write(numbered([1]))
        refused = f'refused to write to partition 0 of topic "{topic}"'
        with pytest.raises(ConnectorError, match=refused):
            for _ in patiently():
                sink.on_tick()
        for call in lambda: sink.write(numbered([2])), lambda: sink.prepare(0):
            with pytest.raises(ConnectorError, match=refused):
                call()
        sink.abort()


def test_a_batch_whose_acknowledgement_is_lost_is_written_once(kafka, monkeypatch):
    from streamgpu.connectors.kafka.client.connection import BrokerConnection

    send, calls = BrokerConnection.produce, []

    async def lossy(*arguments):
        calls.append(await send(*arguments))
        if len(calls) % 2:
            raise RetriableError("the reply was lost")
        return calls[-1]

    monkeypatch.setattr(BrokerConnection, "produce", lossy)
    topic = kafka.create_topic(settings={"max.message.bytes": "2000"})
    write(KafkaSink(topic, servers=kafka.servers), numbered(range(300)), numbered(range(300, 500)))
    assert len(calls) >= 10
    assert numbers_in(kafka, topic) == list(range(500))


def test_sequence_numbers_wrap_as_the_broker_expects(kafka):
    topic = kafka.create_topic()
    with writing(KafkaSink(topic, servers=kafka.servers), SCHEMA) as sink:
        sink.write(numbered([0]))
        sink.prepare(0)
    with writing(KafkaSink(topic, servers=kafka.servers), SCHEMA) as sink:
        sink._producer.identity.sequences[0] = 2**31 - 3
        for first in 1, 3, 5:
            sink.write(numbered([first, first + 1]))
            sink.prepare(0)
    assert numbers_in(kafka, topic) == list(range(7))


def test_a_write_waits_while_too_much_is_unacknowledged(kafka, monkeypatch):
    monkeypatch.setattr("streamgpu.connectors.kafka.producer.BUFFER_BYTES", 1)
    topic = kafka.create_topic(settings={"max.message.bytes": "2000"})
    with writing(KafkaSink(topic, servers=kafka.servers), SCHEMA) as sink:
        sink.write(numbered(range(20_000)))
        sink.write(numbered([20_000]))
        assert sink._producer.identity.sequences[0] >= 20_000
    assert numbers_in(kafka, topic) == list(range(20_001))
