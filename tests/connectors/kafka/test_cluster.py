"""A job on three real brokers, whose leaders and coordinators stall, move and die."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import KafkaSink
from streamgpu.connectors.kafka.client.connection import BrokerConnection
from tests.connectors.kafka.clients import (
    PATIENCE_SECONDS,
    bounded,
    confluent,
    consume,
    eventually,
    numbered,
    numbers_in,
    patiently,
    producer,
    running,
    value,
)
from tests.connectors.kafka.test_long_runs import started
from tests.kafka_broker import KafkaBroker, needs_broker

pytestmark = needs_broker
PARTITIONS, KEYS = 2, 7
SETTINGS = {
    "broker.session.timeout.ms": 3_000,
    "broker.heartbeat.interval.ms": 300,
    "auto.leader.rebalance.enable": "false",
    "replica.fetch.backoff.ms": 100,
    "replica.selector.class": "org.apache.kafka.common.replica.RackAwareReplicaSelector",
    "offsets.topic.replication.factor": 3,
    "transaction.state.log.replication.factor": 3,
    "transaction.state.log.num.partitions": 3,
}


@contextmanager
def feeding(broker, topic):
    """Write numbers until it is left. It yields those that have been sent."""
    client, sent, errors, done = producer(broker), [], [], threading.Event()

    def feed():
        while not done.wait(0.02):
            sent.append(n := len(sent))
            client.produce(
                topic, value(n, k=n % KEYS), partition=n % PARTITIONS, on_delivery=lambda e, _: errors.append(e)
            )
            client.poll(0)

    (thread := threading.Thread(target=feed)).start()
    try:
        yield sent
    finally:
        done.set()
        thread.join()
    assert client.flush(PATIENCE_SECONDS) == 0 and not any(errors)


@contextmanager
def commits_with_no_leader(first, doomed):
    """Yield a function that commits to topics of `doomed` alone while it is down, which it must not be on leaving.

    Kafka 4.4 answers such a commit, and never marks it in the partition. One sink waits, and one leaves it to a replay.
    A third aborts, which is not marked either.
    """
    live, replayed, aborted = (doomed.create_topic() for _ in range(3))
    with (
        running(KafkaSink(live, servers=first.servers, retry_for="3m"), live) as patient,
        running(KafkaSink(replayed, servers=first.servers, retry_for="2s"), replayed) as impatient,
        running(KafkaSink(aborted, servers=first.servers), aborted) as failing,
        ThreadPoolExecutor() as pool,
    ):
        for sink in patient, impatient, failing:
            sink.write(numbered([1]))
        failing.prepare(1)
        awaited, owed, waiting = patient.prepare(1), impatient.prepare(1), []

        def commit():
            waiting.append(pool.submit(patient.commit, awaited))
            failing.abort()
            with pytest.raises(sg.TransientError):
                impatient.commit(owed)

        yield commit
        waiting[0].result()
    with running(KafkaSink(replayed, servers=first.servers), replayed, owed):
        eventually(lambda: numbers_in(first, live) == numbers_in(first, replayed) == [1])
    with running(KafkaSink(aborted, servers=first.servers), aborted) as sink:
        sink.write(numbered([2]))
        sink.commit(sink.prepare(1))
    eventually(lambda: numbers_in(first, aborted))
    assert numbers_in(first, aborted) == [2]


def test_each_row_is_written_once_while_leaders_stall_move_and_die(kafka, monkeypatch, tmp_path):
    """`kafka` only skips the test where there can be no broker."""
    fetch, served = BrokerConnection.fetch, set()

    async def noted(connection, request):
        reply = await fetch(connection, request)
        served.update((request.topic, str(connection.address)) for each in reply if each.size)
        return reply

    monkeypatch.setattr(BrokerConnection, "fetch", noted)
    with ExitStack() as stack:
        first = stack.enter_context(KafkaBroker(settings=SETTINGS | {"broker.rack": "a"}))
        second, third = (
            stack.enter_context(KafkaBroker(join=first, settings=SETTINGS | {"broker.rack": rack})) for rack in "bc"
        )
        source, copy, counts = topics = [
            first.create_topic(partitions=PARTITIONS, replicas=nodes) for nodes in ([2, 3, 1], [3, 2, 1], [2, 1, 3])
        ]

        def partitions():
            time.sleep(0.2)
            for _ in patiently():
                with suppress(confluent.KafkaException):  # An old client may keep asking the stalled broker.
                    found = producer(first).list_topics(timeout=2).topics
                    break
            return [each for topic in topics for each in found[topic].partitions.values()]

        def go_on():
            """Wait until a row that has not been sent yet has gone through both of the job's halves."""
            goal = len(sent) + 1
            eventually(lambda: sum(latest_counts().values()) >= goal)

        def latest_counts():
            return {message.key(): json.loads(message.value())["rows"] for message in consume(first, counts)}

        # The second broker leads what the first half reads, and is the follower that the second half reads from.
        topology, schema = sg.Topology("leaders"), pa.schema({"n": pa.int64(), "k": pa.int64()})
        rows = topology.spout("in", bounded(first, source, schema=schema, stop=None, client_rack="c"))
        rows.sink("copy", KafkaSink(copy, servers=first.servers, key="k", compression="lz4"))
        copied = topology.spout("copied", bounded(first, copy, schema=schema, stop=None, client_rack="b"))
        copied.key_by("k").aggregate(rows=sg.count()).sink(
            "out", KafkaSink(counts, servers=first.servers, mode="upsert")
        )

        with started(topology, checkpoint=tmp_path, checkpoint_interval="300ms"):
            with feeding(first, source) as sent:
                go_on()
                eventually(lambda: served >= {(source, third.servers), (copy, second.servers)})
                with second.stalled():
                    eventually(lambda: all(each.leader in (1, 3) for each in partitions()))
                go_on()
                eventually(lambda: all(2 in each.isrs for each in partitions()))
                first.admin.elect_leaders(confluent.ElectionType.PREFERRED).result()
                eventually(lambda: any(each.leader == 2 for each in partitions()))
                go_on()
                with commits_with_no_leader(first, second) as commit:
                    second.stop(kill=True)
                    eventually(lambda: all(each.leader in (1, 3) for each in partitions()))
                    go_on()
                    commit()
                    second.start()
            eventually(lambda: sum(latest_counts().values()) >= len(sent))

        numbers = [json.loads(message.value())["n"] for message in consume(first, copy)]
        assert sorted(numbers) == sent
        for part in range(KEYS * PARTITIONS):  # One key's rows from one partition.
            assert [n for n in numbers if n % (KEYS * PARTITIONS) == part] == sent[part :: KEYS * PARTITIONS]
        assert latest_counts() == {b"%d" % key: len(sent[key::KEYS]) for key in range(KEYS)}
