"""KafkaSpout across runs and over time: positions, groups, new partitions, silence and stalls."""

import json
import threading
import time
import uuid
from contextlib import closing, contextmanager

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import KafkaSink
from streamgpu.connectors.kafka.client.errors import BrokerAbsentError
from streamgpu.core.errors import ConnectorError, TransientError
from streamgpu.core.retry import RetryPolicy
from tests.connectors.kafka.clients import (
    Read,
    at,
    bounded,
    confluent,
    eventually,
    numbers_in,
    opened,
    patiently,
    produce,
    producer,
    value,
)
from tests.harness import Endless, collect, rows, wait_until
from tests.kafka_broker import needs_broker

pytestmark = needs_broker
TIMED = pa.schema({"n": pa.int64(), "ts": pa.int64()})


def read_nightly(spout, folder, name="nightly"):
    topology = sg.Topology(name)
    out = collect(topology.spout("in", spout))
    topology.run(device="cpu", checkpoint=folder, at_end="suspend")
    return sorted(n for (n,) in rows(out))


@contextmanager
def started(topology, **arguments):
    job = topology.start(device="cpu", **arguments)
    try:
        yield job
    finally:
        job.stop()


def add_partitions(kafka, topic, total):
    from confluent_kafka.admin import NewPartitions

    kafka.admin.create_partitions([NewPartitions(topic, total)])[topic].result()
    eventually(lambda: len(kafka.admin.list_topics(topic).topics[topic].partitions) == total)


def delete(kafka, topic):
    kafka.admin.delete_topics([topic])[topic].result()
    eventually(lambda: topic not in kafka.admin.list_topics().topics)


def group_offsets(kafka, group):
    found = kafka.admin.list_consumer_group_offsets([confluent.ConsumerGroupTopicPartitions(group)])[group].result()
    return {(each.topic, each.partition): each.offset for each in found.topic_partitions}


def test_offsets_are_shown_in_a_group_that_is_never_joined_or_read(kafka, tmp_path):
    topic, name = kafka.create_topic(partitions=2), uuid.uuid4().hex
    produce(kafka, topic, [{"value": value(n), "partition": n % 2} for n in range(5)])
    for run, group in enumerate([None, None, f"chosen-{name}"]):
        assert read_nightly(bounded(kafka, topic, group=group), tmp_path / str(run), name) == list(range(5))
        group = group or f"streamgpu-{name}"
        eventually(lambda group=group: group_offsets(kafka, group) == {(topic, 0): 3, (topic, 1): 2})
        assert kafka.admin.describe_consumer_groups([group])[group].result().members == []
    produce(kafka, topic, [{"value": value(5), "partition": 1}])
    assert read_nightly(bounded(kafka, topic, group=False), tmp_path / "0", name) == [5]
    assert group_offsets(kafka, f"streamgpu-{name}")[topic, 1] == 2


def test_a_job_with_no_checkpoints_shows_its_offsets_as_it_runs_and_a_preview_does_not(kafka, monkeypatch):
    monkeypatch.setattr("streamgpu.connectors.kafka.group._FOLLOW_SECONDS", 0.02)
    topic, topology = kafka.create_topic(), sg.Topology("live")
    collect(stream := topology.spout("in", bounded(kafka, topic, stop=None, group=topic)))
    with started(topology):
        for n in 1, 2:
            produce(kafka, topic, [value(n)])
            eventually(lambda n=n: group_offsets(kafka, topic) == {(topic, 0): n})
    produce(kafka, topic, [value(3)])
    assert stream.head(3).num_rows == 3
    assert group_offsets(kafka, topic) == {(topic, 0): 2}


def test_a_group_that_is_in_use_is_left_alone_with_one_warning(kafka, tmp_path, caplog):
    topic = kafka.create_topic()
    produce(kafka, topic, [value(1)])
    settings = {"bootstrap.servers": kafka.servers, "group.id": topic, "enable.auto.commit": False}
    with closing(confluent.Consumer(settings)) as member:
        member.subscribe([topic])
        eventually(lambda: member.poll(0.01) or member.assignment())
        assert read_nightly(bounded(kafka, topic, group=topic), tmp_path) == [1]
    assert ["the group has members of its own" in message for message in caplog.messages] == [True]
    assert group_offsets(kafka, topic) == {}


def test_a_stalled_broker_holds_up_no_listing_and_no_checkpoint_and_confirms_no_end(kafka, monkeypatch, caplog):
    monkeypatch.setattr("streamgpu.connectors.kafka.group._WAIT_SECONDS", 0.2)
    topic = kafka.create_topic()
    spout = bounded(kafka, topic, stop=None, group=topic)
    with opened(spout) as [partition]:
        eventually(partition.caught_up)
        with kafka.stalled():
            for offset in range(3):
                spout.committed("t", {"0": at(topic, offset)})
            eventually(lambda: not partition.caught_up())
            assert (spout.partitions(), partition.poll(1), partition.lag()) == (["0"], None, 0)
        eventually(partition.caught_up)
    assert ["no answer came" in message for message in caplog.messages] == [True]
    eventually(lambda: group_offsets(kafka, topic) == {(topic, 0): 2})


def test_a_backlog_or_an_open_transaction_is_not_the_end(kafka):
    topic = kafka.create_topic()
    spout = bounded(kafka, topic, stop=None)
    spout.partitions()
    produce(kafka, topic, [value(1), value(2)])
    client = producer(kafka, transactional_id=topic)
    client.init_transactions()
    client.list_topics(topic)
    client.begin_transaction()
    client.produce(topic, value(3))
    client.flush()
    with closing(spout.open("0", None)) as partition:
        assert (partition.lag(), partition.caught_up()) == (2, False)
        read = Read().until(spout, [partition], 2)
        assert (partition.poll(1), partition.lag(), partition.caught_up()) == (None, 0, False)
        client.commit_transaction()
        eventually(lambda: read.poll(spout, partition) or partition.caught_up())
        assert read.numbers == [1, 2, 3]


def test_latest_means_the_first_run_and_later_partitions_are_read_whole(kafka, tmp_path):
    topic = kafka.create_topic()
    produce(kafka, topic, [value(0)])
    spout = bounded(kafka, topic, start="latest")
    assert read_nightly(spout, tmp_path) == []
    add_partitions(kafka, topic, 2)
    produce(kafka, topic, [{"value": value(n), "partition": n % 2} for n in (1, 2, 3)])
    assert read_nightly(spout, tmp_path) == [1, 2, 3]


def test_a_spout_that_joins_a_running_job_starts_where_it_was_told_to(kafka, tmp_path):
    first, second = kafka.create_topic(), kafka.create_topic()
    produce(kafka, first, [value(1, ts=5_000)])
    produce(kafka, second, [value(2, ts=6_000)])

    def rows_read(**starts):
        topology, timed = sg.Topology("growing"), {"event_time": "ts", "max_delay": "0s"}
        streams = [topology.spout(t, bounded(kafka, t, schema=TIMED, start=s), **timed) for t, s in starts.items()]
        both = streams[0].union(*streams[1:]) if len(streams) > 1 else streams[0]
        collect(both.window(sg.tumbling("1s")).aggregate(rows=sg.count()).named("counts"))
        return topology.run(device="cpu", checkpoint=tmp_path, at_end="suspend").rows_read

    assert rows_read(**{first: "earliest"}) == 1
    assert rows_read(**{first: "earliest", second: "latest"}) == 0


def test_a_partition_that_is_added_during_a_run_is_read_whole(kafka):
    topic = kafka.create_topic()
    produce(kafka, topic, [value(0)])
    topology = sg.Topology("growing")
    out = collect(topology.spout("in", bounded(kafka, topic, start="latest", stop=None)))
    with started(topology) as job:
        add_partitions(kafka, topic, 3)
        produce(kafka, topic, [{"value": value(n), "partition": n % 3} for n in (1, 2, 3, 4)])
        eventually(lambda: job.metrics()["rows_read"] >= 4)
    assert sorted(rows(out)) == [(1,), (2,), (3,), (4,)]


def test_offsets_are_never_applied_to_another_topic_or_to_one_that_was_made_again(kafka, tmp_path):
    topic, other = kafka.create_topic(), kafka.create_topic()
    for each in topic, other:
        produce(kafka, each, [value(1)])
    assert read_nightly(bounded(kafka, topic), tmp_path) == [1]
    with pytest.raises(ConnectorError, match=f'offsets in Kafka topic "{topic}", which mean nothing in "{other}"'):
        read_nightly(bounded(kafka, other), tmp_path)
    with pytest.raises(ConnectorError, match="is not a position in a Kafka topic"):
        bounded(kafka, topic).open("0", 1)

    live = bounded(kafka, topic, stop=None, start="latest")
    with opened(live) as partitions, pytest.raises(ConnectorError, match="made again") as caught:
        delete(kafka, topic)
        kafka.create_topic(topic)
        produce(kafka, topic, [value(2), value(3)])
        Read().until(live, partitions, 1)
    assert not isinstance(caught.value, TransientError)
    with pytest.raises(ConnectorError, match=r"at the checkpoint\. It was deleted and made again"):
        read_nightly(bounded(kafka, topic), tmp_path)


def test_a_topic_that_is_deleted_during_a_run_is_no_passing_fault(kafka):
    topic = kafka.create_topic()
    spout = bounded(kafka, topic, stop=None, retry_for="500ms")
    with opened(spout) as partitions, pytest.raises(ConnectorError, match="does not exist") as caught:
        delete(kafka, topic)
        Read().until(spout, partitions, 1)
    assert not isinstance(caught.value, TransientError)


def delete_before(kafka, topic, offset):
    [deleted] = kafka.admin.delete_records([confluent.TopicPartition(topic, 0, offset)]).values()
    deleted.result()


def test_a_checkpoint_older_than_retention_says_how_many_records_are_gone_and_may_go_on(kafka, tmp_path, caplog):
    topic = kafka.create_topic()

    def count(numbers, deleted_before, **arguments):
        produce(kafka, topic, map(value, numbers))
        delete_before(kafka, topic, deleted_before)
        topology = sg.Topology("counting")
        counts = topology.spout("in", bounded(kafka, topic, **arguments)).key_by(sg.lit(0).alias("all"))
        out = collect(counts.aggregate(rows=sg.count()))
        topology.run(device="cpu", checkpoint=tmp_path, at_end="suspend")
        return out.table()["rows"].to_pylist()[-1:]

    assert count(range(3), 0) == [3]
    for numbers in range(3, 20), []:
        with pytest.raises(ConnectorError, match=r'Offset 3 .* starts at 15: 12 records were deleted .*if_lost="skip"'):
            count(numbers, 15)
    assert count([], 15, if_lost="skip") == [8]
    assert count([20, 21], 22, if_lost="skip") == []
    assert count([22], 22) == [9]
    assert [message.split(": ")[1].split()[0] for message in caplog.messages] == ["12", "2"]


@pytest.mark.parametrize("stop", [None, "latest"])
def test_earliest_is_wherever_the_log_starts_at_the_first_fetch(kafka, stop, caplog):
    topic = kafka.create_topic()
    produce(kafka, topic, map(value, range(5)))
    spout = bounded(kafka, topic, stop=stop)
    spout.partitions()
    delete_before(kafka, topic, 3)
    with closing(spout.open("0", None)) as partition:
        wait_until(lambda: partition._buffer.nbytes)  # The broker's batch still holds the deleted records.
        assert (Read().until(spout, [partition], 2).numbers, caplog.messages) == ([3, 4], [])


def test_windows_close_though_a_partition_is_empty_and_then_all_are_silent(kafka):
    topic = kafka.create_topic(partitions=2)
    produce(kafka, topic, [{"value": value(0, ts=ts), "partition": 0} for ts in (100, 1_200)])
    topology = sg.Topology("quiet")
    spout = bounded(kafka, topic, schema=TIMED, stop=None)
    events = topology.spout("in", spout, event_time="ts", max_delay="0s", idle_timeout="200ms")
    out = collect(events.window(sg.tumbling("1s")).aggregate(rows=sg.count()))
    with started(topology) as job:
        eventually(lambda: job.metrics()["rows_written"] == 2)
    assert rows(out) == [(0, 1_000, 1), (1_000, 2_000, 1)]


def test_a_row_from_the_future_is_rejected_and_makes_none_late(kafka):
    topic, now = kafka.create_topic(), int(time.time() * 1000)
    produce(kafka, topic, [value(-1, ts=now + 86_400_000), *(value(n, ts=now) for n in range(10))])
    topology = sg.Topology("ahead")
    events = topology.spout("in", bounded(kafka, topic, schema=TIMED), event_time="ts", max_delay="1s", max_ahead="1h")
    out, bad = collect(events.window(sg.tumbling("10s")).aggregate(rows=sg.count())), collect(events.rejected, "bad")
    assert topology.run(device="cpu").rows_late == 0
    assert out.table()["rows"].to_pylist() == [10]
    assert [json.loads(payload)["n"] for payload in bad.table()["payload"].to_pylist()] == [-1]


class Wide(Endless):
    """Rows so large that a few thousand fill every buffer."""

    schema = pa.schema({"n": pa.int64(), "filler": pa.string()})

    def open(self, partition, position):
        return _WideRows()


class _WideRows(sg.Partition):
    next = 0

    def poll(self, max_bytes):
        self.next += 10
        return pa.record_batch({"n": range(self.next - 10, self.next), "filler": ["x" * 10_000] * 10})

    def position(self):
        return self.next


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_stalled_broker_slows_the_spout_and_a_stop_then_delivers_every_row(kafka, tmp_path, monkeypatch, checkpoints):
    monkeypatch.setattr("streamgpu.connectors.kafka.producer.BUFFER_BYTES", 1 << 20)
    topic, topology = kafka.create_topic(), sg.Topology("stall")
    topology.spout("in", Wide()).sink("out", KafkaSink(topic, servers=kafka.servers))
    with started(topology, checkpoint=tmp_path if checkpoints else None) as job:
        eventually(lambda: job.metrics()["rows_written"])
        with kafka.stalled():
            for _ in patiently():
                before = job.metrics()["rows_read"]
                time.sleep(0.3)
                if job.metrics()["rows_read"] == before:
                    break
            stopping = threading.Thread(target=job.stop)
            stopping.start()
            stopping.join(0.3)
            assert stopping.is_alive()
        stopping.join()
    assert numbers_in(kafka, topic) == list(range(job.wait().rows_read))


def test_an_outage_longer_than_retry_for_restarts_the_job_and_repeats_nothing(kafka, tmp_path, monkeypatch, caplog):
    from streamgpu.connectors.kafka.client.connection import BrokerConnection

    exchange, down = BrokerConnection._exchange, threading.Event()

    async def unless_down(*arguments):
        if down.is_set():
            raise BrokerAbsentError("the network is down")
        return await exchange(*arguments)

    monkeypatch.setattr(BrokerConnection, "_exchange", unless_down)
    monkeypatch.setattr("streamgpu.connectors.kafka.client.cluster._ABSENT_SECONDS", 0.1)
    monkeypatch.setattr("streamgpu.runtime.control.job._RESTARTS", RetryPolicy(0.05, 0.05, max_retries=100))
    source, target, topology = kafka.create_topic(), kafka.create_topic(), sg.Topology("outage")
    events = topology.spout("in", bounded(kafka, source, stop=None, retry_for="200ms", group=False))
    events.sink("out", KafkaSink(target, servers=kafka.servers, retry_for="200ms"))
    produce(kafka, source, map(value, range(50)))
    with started(topology, checkpoint=tmp_path, checkpoint_interval="1h") as job:
        eventually(lambda: 49 in numbers_in(kafka, target, "read_uncommitted"))
        down.set()
        eventually(lambda: "Cannot open Kafka topic" in caplog.text)  # A restart has failed too.
        down.clear()
        produce(kafka, source, map(value, range(50, 100)))
        eventually(lambda: 99 in numbers_in(kafka, target, "read_uncommitted"))
    assert job.wait().restarts >= 1
    assert numbers_in(kafka, target) == list(range(100))
