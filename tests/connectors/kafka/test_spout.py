"""KafkaSpout against a real broker, on messages that confluent-kafka wrote."""

import random
import threading
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from streamgpu.core.errors import ConnectorError
from streamgpu.devices.cpu import HOST
from tests.connectors.kafka.clients import (
    Read,
    at,
    bounded,
    confluent,
    consume,
    eventually,
    opened,
    patiently,
    produce,
    producer,
    read_all,
    value,
)
from tests.kafka_broker import needs_broker

pytestmark = needs_broker
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
EVERYTHING = ["key", "timestamp", "partition", "offset", "headers"]


def as_row(message):
    return {
        "key": message.key(),
        "timestamp": EPOCH + timedelta(milliseconds=message.timestamp()[1]),
        "partition": message.partition(),
        "offset": message.offset(),
        "headers": [{"key": name, "value": data} for name, data in message.headers() or []],
    }


# With a codec of its own, the topic has Java compress the batches again: xerial snappy, and zstd with no size.
@pytest.mark.parametrize("by_java", [False, True])
@pytest.mark.parametrize("codec", ["none", "gzip", "snappy", "lz4", "zstd"])
def test_every_codec_and_column_reads_as_confluent_reads_it(kafka, codec, by_java):
    settings = {"compression.type": codec.replace("none", "uncompressed")} if by_java else {}
    topic, rng = kafka.create_topic(partitions=2, settings=settings), random.Random(3)
    messages = [
        {
            "value": value(n, filler="x" * rng.randrange(200)),
            "key": rng.choice([None, b"", b"%d" % n]),
            "timestamp": 1_700_000_000_000 + rng.randrange(-5_000, 5_000),
            "headers": rng.choice([[], [("a", b"1"), ("a", None), ("é", b"")]]),
            "partition": n % 2,
        }
        for n in range(3_000)
    ]
    produce(kafka, topic, messages, compression_type="none" if by_java else codec, batch_num_messages=500)
    expected = [{"n": 2 * m.offset() + m.partition(), **as_row(m)} for m in consume(kafka, topic)]
    rows = read_all(bounded(kafka, topic, metadata=EVERYTHING)).rows
    assert len(rows) == 3_000
    assert sorted(rows, key=lambda row: row["n"]) == sorted(expected, key=lambda row: row["n"])


def test_log_append_time_replaces_the_producers(kafka):
    topic = kafka.create_topic(settings={"message.timestamp.type": "LogAppendTime"})
    produce(kafka, topic, [{"value": value(n), "timestamp": 1_000 + n} for n in range(3)])
    times = [row["at"] for row in read_all(bounded(kafka, topic, metadata={"timestamp": "at"})).rows]
    assert times == [as_row(message)["timestamp"] for message in consume(kafka, topic)]
    assert times[0].year > 2020


def test_only_wanted_columns_are_built(kafka):
    topic = kafka.create_topic()
    produce(kafka, topic, [b'{"n": "not a number"}'])
    spout = bounded(kafka, topic, metadata=EVERYTHING)
    with opened(spout) as [partition]:
        chunk = next(chunk for _ in patiently() if (chunk := partition.poll(1)))
    batch = spout.make_decoder(pa.schema({"offset": pa.int64()})).decode(chunk, HOST).batch
    assert batch.to_arrow(HOST).to_pylist() == [{"offset": 0}]


@pytest.mark.parametrize("max_bytes", [1, 1 << 20])
def test_compaction_gaps_leave_position_and_lag_exact(kafka, max_bytes):
    settings = {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": "0", "max.compaction.lag.ms": "1"}
    topic = kafka.create_topic(settings=settings)
    messages = [{"key": key, "value": value(n)} for n, key in enumerate("abccccdddd")]
    produce(kafka, topic, messages, singly=max_bytes == 1)
    spout = bounded(kafka, topic, metadata=["offset"])
    spout.partitions()
    time.sleep(0.01)
    produce(kafka, topic, [{"key": "z", "value": value(10)}])  # Past the end. It closes the segment, for the cleaner.
    for _ in patiently():
        with closing(spout.open("0", None)) as partition:
            assert (partition.position()["offset"], partition.lag()) == (0, 10)
            read = Read().until(spout, [partition], max_bytes=max_bytes)
            assert (partition.position()["offset"], partition.lag()) == (10, 0)
        if len(read.rows) <= 4:
            break
    assert read.rows == [{"n": offset, "offset": offset} for offset in (0, 1, 5, 9)]
    assert read_all(spout, position=at(topic, 3)).numbers == [5, 9, 10]


@pytest.mark.parametrize("max_bytes", [1, 1 << 20])
def test_only_committed_rows_are_read_and_an_open_transaction_does_not_hold_up_the_end(kafka, max_bytes):
    topic = kafka.create_topic()
    client = producer(kafka, transactional_id=topic)
    client.init_transactions()
    client.list_topics(topic)

    def transaction(*numbers):
        client.begin_transaction()
        for n in numbers:
            client.produce(topic, value(n))
        client.flush()

    transaction(1, 2)
    client.commit_transaction()
    transaction(3)
    client.abort_transaction()
    spout = bounded(kafka, topic)
    for _ in patiently():  # The broker writes its markers a moment after it answers.
        with opened(spout) as [partition]:
            if partition.lag() == 5:
                break
    read = read_all(spout, max_bytes)
    assert (read.numbers, read.records) == ([1, 2], 2)

    transaction(4)
    produce(kafka, topic, [value(5)])
    assert read_all(spout, max_bytes).numbers == [1, 2]
    live = bounded(kafka, topic, stop=None)
    with opened(live, at(topic, 3)) as [partition]:
        assert partition.lag() == 2
        client.commit_transaction()
        assert Read().until(live, [partition], 2, max_bytes).numbers == [4, 5]


@pytest.mark.parametrize("singly", [False, True])
def test_every_position_resumes_exactly(kafka, singly):
    topic = kafka.create_topic()
    produce(kafka, topic, map(value, range(6)), singly=singly, linger_ms=5_000)
    spout = bounded(kafka, topic)
    for position in range(7):
        assert read_all(spout, position=at(topic, position)).numbers == list(range(position, 6))
    with opened(spout) as [partition]:
        read = Read().until(spout, [partition], 1, max_bytes=1)
        assert len(read.rows) == partition.position()["offset"] == 6 - partition.lag() == (1 if singly else 6)
        again = spout.open("0", partition.position())  # While the first is still open.
        assert Read().until(spout, [again]).numbers == Read().until(spout, [partition]).numbers
        again.close()


def test_the_end_is_fixed_when_partitions_are_listed(kafka):
    topic = kafka.create_topic(partitions=2)
    produce(kafka, topic, [{"value": value(1), "partition": 0}])
    spout = bounded(kafka, topic)
    names = spout.partitions()
    produce(kafka, topic, [{"value": value(2), "partition": number} for number in (0, 1)])
    partitions = [spout.open(name, None) for name in names]
    assert Read().until(spout, partitions).numbers == [1]
    for partition in partitions:
        partition.close()
    assert sorted(read_all(spout).numbers) == [1, 2, 2]


def test_starting_at_a_time_or_at_the_end(kafka):
    topic = kafka.create_topic()
    produce(kafka, topic, [{"value": value(n), "timestamp": 1_000 * n} for n in range(1, 6)], linger_ms=5_000)
    for start in 3_000, "1970-01-01T01:00:03+01:00", EPOCH + timedelta(seconds=2, microseconds=1):
        assert read_all(bounded(kafka, topic, start=start)).numbers == [3, 4, 5]
    assert read_all(bounded(kafka, topic, start=9_000)).numbers == []

    spout = bounded(kafka, topic, start="latest", stop=None)
    with opened(spout) as [partition]:
        assert (partition.position()["offset"], partition.lag(), partition.poll(1)) == (5, 0, None)
        produce(kafka, topic, [value(6)])
        assert Read().until(spout, [partition], 1).numbers == [6]
        assert not partition.finished()


@pytest.mark.parametrize("stop", [None, "latest"])
def test_an_offset_out_of_range_is_an_error_and_never_a_reset(kafka, stop):
    topic = kafka.create_topic()
    produce(kafka, topic, map(value, range(10)))
    [deleted] = kafka.admin.delete_records([confluent.TopicPartition(topic, 0, 7)]).values()
    deleted.result()
    spout = bounded(kafka, topic, stop=stop)
    with pytest.raises(ConnectorError, match="starts at 7: 5 records were deleted"):
        read_all(spout, position=at(topic, 2))
    with pytest.raises(ConnectorError, match=r"Offset 11 is out of range .* ends at 10"):
        read_all(spout, position=at(topic, 11))
    assert read_all(bounded(kafka, topic)).numbers == [7, 8, 9]


@pytest.mark.parametrize(("place", "reason"), [(68, "offset 1 fails its checksum"), (16, "offset 1 .* Kafka 0.10")])
def test_damage_on_the_brokers_disk_stops_the_read(kafka, place, reason):
    topic = kafka.create_topic()
    produce(kafka, topic, [value(0), value(1)], singly=True)
    spout, read = bounded(kafka, topic), Read()
    with kafka.segment(topic).open("r+b") as file:
        file.seek(len(file.read()) // 2 + place)
        file.write(b"\1")
    with opened(spout) as partitions, pytest.raises(ConnectorError, match=reason):
        read.until(spout, partitions, max_bytes=1)
    assert read.numbers == [0]


def test_messages_larger_than_a_fetch_arrive_and_one_over_the_limit_is_rejected(kafka):
    topic = kafka.create_topic(partitions=2, settings={"max.message.bytes": str(20 << 20)})
    sizes = [3 << 20, 10 << 20, 17 << 20, 2 << 20, 1]
    messages = [{"value": value(n, filler="x" * size), "partition": n % 2} for n, size in enumerate(sizes)]
    produce(kafka, topic, messages, message_max_bytes=20 << 20)
    read = read_all(bounded(kafka, topic), 1 << 16)
    assert sorted(read.numbers) == [0, 1, 3, 4]
    assert read.rejected == [(messages[2]["value"], f"topic {topic}, partition 0, offset 1")]


@pytest.mark.parametrize("batch_size", [4_000, 150_000])
def test_prefetch_is_bounded_and_partitions_that_nobody_reads_starve_none(kafka, monkeypatch, batch_size):
    monkeypatch.setattr("streamgpu.connectors.kafka.fetcher.BUFFER_BYTES", 400_000)
    monkeypatch.setattr("streamgpu.connectors.kafka.fetcher._REPLY_BYTES", 50_000)
    topic = kafka.create_topic(partitions=8)
    messages = [{"value": value(n, filler="x" * 1_000), "partition": n % 8} for n in range(4_000)]
    produce(kafka, topic, messages, batch_size=batch_size, linger_ms=5_000)
    spout = bounded(kafka, topic)
    with opened(spout) as partitions:
        for _ in patiently():
            if sum(partition._buffer.nbytes for partition in partitions) > 250_000:
                break
        time.sleep(0.2)
        assert sum(partition._buffer.nbytes for partition in partitions) < 400_000 + 160_000
        for number in reversed(range(8)):
            read = Read().until(spout, [partitions[number]], max_bytes=20_000)
            assert read.numbers == list(range(number, 4_000, 8))
            assert max(read.chunks) <= max(20_000, batch_size + 100)


@pytest.mark.parametrize("stop", [None, "latest"])
def test_paused_partitions_give_up_their_buffers_and_lose_nothing(kafka, monkeypatch, stop):
    monkeypatch.setattr("streamgpu.connectors.kafka.fetcher.BUFFER_BYTES", 300_000)
    monkeypatch.setattr("streamgpu.connectors.kafka.fetcher._PAUSED_SECONDS", 0)
    topic, counts = kafka.create_topic(partitions=5), [100, 100, 100, 400, 400]
    rows = [(number, n) for number, count in enumerate(counts) for n in range(count)]
    messages = [{"value": value(n, filler="x" * 1_000), "partition": number} for number, n in rows]
    produce(kafka, topic, messages, batch_size=110_000, linger_ms=5_000)
    spout = bounded(kafka, topic, stop=stop)
    with ExitStack() as stack:
        paused = [stack.enter_context(closing(spout.open(name, None))) for name in spout.partitions()[:4]]
        eventually(lambda: sum(partition._buffer.nbytes for partition in paused) >= 300_000)
        active = stack.enter_context(closing(spout.open("4", None)))
        read = Read().until(spout, [active], 1, max_bytes=1)
        eventually(lambda: active._buffer.nbytes)  # It is fetched ahead, and not only when it has run dry.
        assert read.until(spout, [active], 400).numbers == list(range(400))
        for partition, count in zip(paused, counts, strict=False):
            assert Read().until(spout, [partition], count).numbers == list(range(count))


def test_batches_larger_than_a_partitions_share_are_fetched_many_at_a_time(kafka, monkeypatch):
    from streamgpu.connectors.kafka.client.connection import BrokerConnection

    monkeypatch.setattr("streamgpu.connectors.kafka.fetcher.BUFFER_BYTES", 16 * 3 * 20_000)
    topic, fetch, served = kafka.create_topic(partitions=16), BrokerConnection.fetch, []

    async def counted(*arguments):
        reply = await fetch(*arguments)
        served.append(sum(each.size > 0 for each in reply))
        return reply

    monkeypatch.setattr(BrokerConnection, "fetch", counted)
    messages = [{"value": value(n, filler="x" * 25_000), "partition": n % 16} for n in range(48)]
    produce(kafka, topic, messages, batch_num_messages=1)
    assert sorted(read_all(bounded(kafka, topic)).numbers) == list(range(48))
    assert max(served) > 1


def test_what_has_arrived_is_merged_into_one_chunk(kafka):
    topic = kafka.create_topic()
    spout = bounded(kafka, topic, stop=None)
    with opened(spout) as [partition]:
        produce(kafka, topic, map(value, range(20)), singly=True)
        for _ in patiently():
            if partition._buffer.next_offset == 20 and partition._buffer._fetched[-1][0].next_offset == 20:
                break
        assert (partition.position()["offset"], partition.lag()) == (0, 20)
        read = Read().until(spout, [partition], 20)
    assert (read.numbers, len(read.chunks)) == (list(range(20)), 1)


def test_a_partition_that_was_found_empty_reports_its_next_message(kafka):
    topic, read, arrived = kafka.create_topic(), Read(), threading.Event()
    spout = bounded(kafka, topic, stop=None)
    with opened(spout) as [partition]:
        assert partition.notify_on_arrival(arrived.set)
        for n in range(3):
            read.poll(spout, partition)
            assert not arrived.is_set()
            produce(kafka, topic, [value(n)])
            eventually(arrived.is_set)
            arrived.clear()
            read.poll(spout, partition)
            assert read.numbers == list(range(n + 1))
