"""A topic that is made again, and a log that loses its end, are never read as if nothing had happened."""

import os
from contextlib import ExitStack

import pytest

from streamgpu.core.errors import ConnectorError, TransientError
from tests.connectors.kafka.clients import (
    Read,
    at,
    bounded,
    end_of,
    eventually,
    opened,
    produce,
    producer,
    read_all,
    value,
)
from tests.connectors.kafka.test_long_runs import delete
from tests.kafka_broker import KafkaBroker, needs_broker

pytestmark = needs_broker


@pytest.fixture(params=["by id", "by name"])
def either_fetch(request, monkeypatch):
    if request.param == "by name":  # As from a broker before Kafka 3.1.
        monkeypatch.setattr("streamgpu.connectors.kafka.client.fetch.BY_ID", 1_000)


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr("streamgpu.connectors.kafka.fetcher.BUFFER_BYTES", 50_000)


def fill(broker, topic, numbers):
    produce(broker, topic, [value(n, filler="x" * 1_000) for n in numbers], batch_size=10_000)


def read_to_the_end(spout, position=None):
    with opened(spout, position) as [partition]:
        return Read().until(spout, [partition]).numbers, partition.position()


def test_a_topic_that_is_made_again_during_a_bounded_run_is_not_read(kafka, either_fetch, small_buffers):
    topic, read = kafka.create_topic(), Read()
    fill(kafka, topic, range(300))
    spout = bounded(kafka, topic)
    with opened(spout) as [partition]:
        eventually(lambda: partition._buffer.left_out)  # Its buffer is full, so no fetch sees the topic missing.
        delete(kafka, topic)
        kafka.create_topic(topic)
        fill(kafka, topic, range(1_000, 1_300))
        with pytest.raises(ConnectorError, match="deleted and made again during the run") as caught:
            read.until(spout, [partition])
    assert not isinstance(caught.value, TransientError)
    assert read.numbers and read.numbers == list(range(len(read.numbers)))


def test_both_versions_of_a_fetch_leave_aborted_transactions_out(kafka, either_fetch):
    topic = kafka.create_topic(partitions=2)
    client = producer(kafka, transactional_id=topic)
    client.init_transactions()
    for n in range(5):
        client.begin_transaction()
        client.produce(topic, value(n), partition=1)
        client.flush()
        (client.abort_transaction if n % 2 else client.commit_transaction)()
    eventually(lambda: end_of(kafka, topic) == 10)
    assert read_all(bounded(kafka, topic)).numbers == [0, 2, 4]


def test_a_broker_that_loses_the_end_of_its_logs_is_noticed_and_one_that_loses_nothing_is_read_on(small_buffers):
    """One test, since a broker is slow to restart."""
    with KafkaBroker(settings={"broker.session.timeout.ms": 10_000}) as broker, ExitStack() as stack:
        topics = longer, as_long, whole, idle, shorter = [broker.create_topic() for _ in range(5)]
        durable = {}
        for topic in topics:
            fill(broker, topic, range(200 if topic == shorter else 5))
            durable[topic] = broker.segment(topic).stat().st_size
            fill(broker, topic, range(5, 10))
        stored = {topic: read_to_the_end(bounded(broker, topic))[1] for topic in topics}
        _, pinned = read_to_the_end(bounded(broker, longer, start="latest"))
        live, slow = bounded(broker, longer, stop=None), bounded(broker, shorter, retry_for="1s")
        [live_partition], [slow_partition] = (stack.enter_context(opened(spout)) for spout in (live, slow))
        Read().until(live, [live_partition], 10)
        eventually(lambda: slow_partition._buffer.left_out)
        live_partition._buffer.parked = True  # Or it would see the log while that is still short.
        eventually(lambda: live_partition._buffer.left_out)

        broker.stop()
        for topic in longer, as_long, shorter:
            os.truncate(broker.segment(topic), durable[topic])
        (broker.segment(longer).parents[1] / ".kafka_cleanshutdown").unlink()  # As after a power cut.
        broker.start()
        assert [end_of(broker, topic) for topic in topics] == [5, 5, 10, 10, 200]
        for topic, count in (longer, 10), (as_long, 5), (whole, 2):
            fill(broker, topic, range(100, 100 + count))

        truncated = r"was truncated to offset 5 after it had been read up to offset 10"
        for topic, position in (longer, stored[longer]), (longer, pinned), (as_long, stored[as_long]):
            with pytest.raises(ConnectorError, match=truncated):
                read_to_the_end(bounded(broker, topic), position)
        with pytest.raises(ConnectorError, match=truncated):
            Read().until(live, [live_partition], 1)
        with pytest.raises(ConnectorError, match="truncated to offset 200, and ended at 205"):
            Read().until(slow, [slow_partition])

        for topic, count in (longer, 10), (as_long, 5), (whole, 2):
            numbers, _ = read_to_the_end(bounded(broker, topic, if_lost="skip"), stored[topic])
            assert numbers == list(range(100, 100 + count))
        assert read_to_the_end(bounded(broker, shorter, if_lost="skip"), stored[shorter])[1]["offset"] == 200

        assert read_to_the_end(bounded(broker, idle), stored[idle])[0] == []
        for position in stored[whole], at(whole, 10):  # The second has no epoch.
            numbers, after = read_to_the_end(bounded(broker, whole), position)
            assert numbers == [100, 101] and after["leader_epoch"] > stored[whole]["leader_epoch"]
        assert read_all(bounded(broker, longer)).numbers == [*range(5), *range(100, 110)]
