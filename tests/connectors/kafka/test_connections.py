"""TLS, SASL, and brokers that refuse, move or go away."""

import base64
import json
import logging
import socket
import subprocess
import sys
import time
import traceback

import pytest
from aiokafka.abc import AbstractTokenProvider

from streamgpu.connectors.kafka import KafkaSink
from streamgpu.core.errors import ConnectorError, TransientError
from tests.connectors.kafka.clients import (
    SCHEMA,
    Read,
    access,
    at,
    bounded,
    confluent,
    eventually,
    numbered,
    numbers_in,
    offer_versions,
    opened,
    read_all,
    running,
    write,
    writing,
)
from tests.kafka_broker import GUEST, PASSWORD, SHORT_SESSION_MS, USER, KafkaBroker, free_ports, needs_broker

pytestmark = needs_broker


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("streamgpu.connectors.kafka.client.cluster._ABSENT_SECONDS", 0.3)


@pytest.mark.parametrize(
    ("protocol", "mechanism"), [("SSL", None), ("SASL_PLAINTEXT", "PLAIN"), ("SASL_SSL", "SCRAM-SHA-256")]
)
def test_rows_go_both_ways_over_tls_and_sasl_and_nothing_is_logged(kafka, protocol, mechanism, caplog):
    caplog.set_level(logging.DEBUG)
    topic, settings = kafka.create_topic(partitions=3), access(kafka, protocol, mechanism)
    write(KafkaSink(topic, key="n", **settings), numbered(range(60_000)))
    assert sorted(read_all(bounded(kafka, topic, **settings)).numbers) == list(range(60_000))
    assert caplog.records == []


def test_a_sasl_session_that_expires_is_renewed(kafka):
    topic, settings = kafka.create_topic(), access(kafka, "SASL_PLAINTEXT", "SCRAM-SHA-256")
    spout, read = bounded(kafka, topic, stop=None, **settings), Read()
    with writing(KafkaSink(topic, **settings), SCHEMA) as sink, opened(spout) as partitions:
        sink.write(numbered([1]))
        read.until(spout, partitions, 1)
        time.sleep(1.6 * SHORT_SESSION_MS / 1000)
        sink.write(numbered([2]))
        assert read.until(spout, partitions, 2).numbers == [1, 2]


REFUSALS = {
    "wrong password": (lambda k: access(k, "SASL_PLAINTEXT", "PLAIN", password=PASSWORD + "!"), "refused the cred"),
    "wrong for SCRAM": (lambda k: access(k, "SASL_SSL", "SCRAM-SHA-256", password=PASSWORD + "!"), "refused the cred"),
    "other mechanism": (lambda k: access(k, "SASL_SSL", "SCRAM-SHA-512"), "does not take SASL SCRAM-SHA-512"),
    "no SASL there": (lambda k: access(k, "SASL_PLAINTEXT", "PLAIN") | {"servers": k.servers}, "does not take SASL"),
    "no rights": (lambda k: access(k, "SASL_PLAINTEXT", "PLAIN", GUEST), "not authorised"),
    "unknown authority": (lambda k: access(k, "SSL") | {"ssl_context": None}, "certificate that cannot be verified"),
    "SASL needed": (lambda k: {"servers": k.listeners["SASL_PLAINTEXT"]}, 'security_protocol="PLAINTEXT" right'),
    "TLS needed": (lambda k: {"servers": k.listeners["SSL"]}, 'security_protocol="PLAINTEXT" right'),
    "no TLS there": (lambda k: access(k, "SSL") | {"servers": k.servers}, 'security_protocol="SSL" right'),
    "closed port": (lambda k: {"servers": f"127.0.0.1:{free_ports(1)[0]}"}, "cannot be reached: connection refused"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_is_one_clear_error_with_no_secret(kafka, name, caplog):
    caplog.set_level(logging.DEBUG)
    make, reason = REFUSALS[name]
    topic, settings = kafka.create_topic(), make(kafka)
    for attempt in (
        bounded(kafka, topic, **settings).partitions,
        lambda: write(KafkaSink(topic, **settings), numbered([1])),
    ):
        with pytest.raises(ConnectorError, match=reason) as caught:
            attempt()
        assert isinstance(caught.value, TransientError) == ("cannot be reached" in str(caught.value))
        assert PASSWORD not in "".join(traceback.format_exception(caught.value))
    assert caplog.records == []


def test_an_unknown_topic_is_an_error_and_is_not_created(kafka):
    with pytest.raises(ConnectorError, match=r'topic "no-such-topic" at .*: the topic does not exist') as caught:
        bounded(kafka, "no-such-topic").partitions()
    assert not isinstance(caught.value, TransientError)
    assert "no-such-topic" not in kafka.admin.list_topics().topics


def test_a_broker_that_gives_no_topic_ids_is_read_by_name(kafka, monkeypatch):
    monkeypatch.setattr("streamgpu.connectors.kafka.client.requests._METADATA_VERSION", 1_000)
    topic = kafka.create_topic()
    write(KafkaSink(topic, servers=kafka.servers), numbered([1, 2]))
    assert read_all(bounded(kafka, topic), position=at(topic, 1) | {"topic_id": "from-a-newer-broker"}).numbers == [2]


@pytest.mark.parametrize("fetch", [4, 6, 8, 10, 12])
def test_each_request_needs_only_its_own_version(kafka, monkeypatch, fetch):
    topic, old = kafka.create_topic(), {"metadata": (0, 5), "list_offsets": (0, 2), "produce": (3, 5)}
    with monkeypatch.context() as patch:
        offer_versions(patch, **old, fetch=None, describe_configs=None)
        write(KafkaSink(topic, servers=kafka.servers), numbered([1, 2]))
        with pytest.raises(ConnectorError, match="no version of the Fetch request"):
            read_all(bounded(kafka, topic))
    offer_versions(monkeypatch, **old, fetch=(4, fetch), epochs=None)
    assert read_all(bounded(kafka, topic), position=at(topic, 1) | {"leader_epoch": 7}).numbers == [2]


def test_an_unknown_server_error_is_retried(kafka, monkeypatch):
    from streamgpu.connectors.kafka.client.connection import BrokerConnection

    topic, failing = kafka.create_topic(), {"produce", "fetch"}
    produce, fetch = BrokerConnection.produce, BrokerConnection.fetch

    async def failed_produce(*arguments):
        [answer], fails = (await produce(*arguments)).values(), "produce" in failing
        failing.discard("produce")
        return {0: answer._replace(error=-1) if fails else answer}

    async def failed_fetch(*arguments):
        [found] = await fetch(*arguments)
        if "fetch" in failing:
            found.error, found.data, found.size = -1, None, 0
            failing.remove("fetch")
        return [found]

    monkeypatch.setattr(BrokerConnection, "produce", failed_produce)
    monkeypatch.setattr(BrokerConnection, "fetch", failed_fetch)
    write(KafkaSink(topic, servers=kafka.servers), numbered([1, 2]))
    assert (read_all(bounded(kafka, topic)).numbers, failing) == ([1, 2], set())


class Tokens(AbstractTokenProvider):
    """Gives unsigned tokens, but fails when it is first asked."""

    def __init__(self, seconds):
        self.seconds, self.calls = seconds, 0

    async def token(self):
        self.calls += 1
        if self.calls == 1:
            raise RuntimeError("the identity provider answered 503")
        now = int(time.time())
        parts = {"alg": "none"}, {"sub": USER, "iat": now - 100, "exp": now + self.seconds}
        return "".join(base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") + "." for part in parts)


def test_a_token_provider_may_fail_and_a_sign_in_serves_many_requests(kafka, monkeypatch):
    monkeypatch.setattr("streamgpu.connectors.kafka.client.pool._LINGER_SECONDS", 60)
    monkeypatch.setattr("streamgpu.connectors.kafka.reader._WATCH_SECONDS", 60)
    topic, tokens = kafka.create_topic(), Tokens(3_600)
    how = access(kafka, "SASL_PLAINTEXT") | {"sasl_mechanism": "OAUTHBEARER", "sasl_oauth_token_provider": tokens}
    spout = bounded(kafka, topic, stop=None, **how)
    with running(KafkaSink(topic, **how), topic) as sink, opened(spout) as partitions:
        for n in range(5):
            sink.write(numbered([n]))
            sink.commit(sink.prepare(n))
            assert Read().until(spout, partitions, 1).numbers == [n]
            spout.committed(topic, {"0": partitions[0].position()})
    assert tokens.calls == 1 + 4  # The spout and the sink each have one connection for records, and one for the rest.
    tokens.seconds = -50
    with pytest.raises(ConnectorError, match=r"refused the credentials for OAUTHBEARER\. Check the token"):
        bounded(kafka, topic, **how).partitions()


def test_a_server_that_never_answers_is_given_up_and_holds_up_no_other(kafka, monkeypatch):
    topic = kafka.create_topic()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert bounded(kafka, topic, servers=[address, kafka.servers]).partitions() == ["0"]
        monkeypatch.setattr("streamgpu.connectors.kafka.client.cluster.START_SECONDS", 0.3)
        with pytest.raises(ConnectorError, match=f"at {address}: no answer came"):
            bounded(kafka, topic, servers=address).partitions()


def test_one_dead_server_in_the_list_does_no_harm(kafka):
    servers = [f"127.0.0.1:{free_ports(1)[0]}", kafka.servers]
    assert bounded(kafka, kafka.create_topic(partitions=2), servers=servers).partitions() == ["0", "1"]


def test_a_process_ends_with_no_warnings(kafka):
    script = """
import gc, sys
from streamgpu.core.errors import ConnectorError
from streamgpu.connectors.kafka import KafkaSpout
from tests.connectors.kafka.clients import SCHEMA, opened

topic, servers, sasl = sys.argv[1:]
with opened(KafkaSpout(topic, servers=servers, schema=SCHEMA)) as [partition]:
    try:
        login = {"security_protocol": "SASL_PLAINTEXT", "sasl_plain_username": "a", "sasl_plain_password": "b"}
        KafkaSpout(topic, servers=[sasl, sasl], schema=SCHEMA, **login).partitions()
    except ConnectorError:
        print("refused", partition.poll(1))
gc.collect()
"""
    arguments = kafka.create_topic(), kafka.servers, kafka.listeners["SASL_PLAINTEXT"]
    command = [sys.executable, "-W", "default", "-c", script, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=__file__.rpartition("tests")[0], timeout=120)
    assert (done.stdout, done.stderr) == ("refused None\n", "")


def move_transaction_coordinator(kafka, node, folder):
    """The first broker keeps a replica in sync, and so takes over again when `node` stops."""
    log, plan = "__transaction_state", folder / "plan.json"
    plan.write_text(json.dumps({"partitions": [{"topic": log, "partition": 0, "replicas": [node, kafka.node]}]}))
    kafka.tool("reassign.ReassignPartitionsCommand", "--execute", "--reassignment-json-file", plan)

    def moved():
        kafka.admin.elect_leaders(confluent.ElectionType.PREFERRED, [confluent.TopicPartition(log, 0)]).result()
        partition = kafka.admin.list_topics(log).topics[log].partitions[0]
        return partition.leader == node and kafka.node in partition.isrs

    eventually(moved)


def test_a_change_of_leader_is_ridden_out_and_a_partition_with_none_is_given_up(kafka, monkeypatch, caplog, tmp_path):
    monkeypatch.setattr("streamgpu.core.retry._QUIET_SECONDS", 0)
    with KafkaBroker(join=kafka) as second:
        moving, exact = (second.create_topic(replicas=[second.node, kafka.node]) for _ in range(2))
        lost = second.create_topic()
        spout, stranded = bounded(kafka, moving, stop=None), bounded(kafka, lost, stop=None, retry_for="300ms")
        with (
            pytest.raises(TransientError, match=f'Gave up on partition 0 of Kafka topic "{lost}" after 300ms'),
            writing(KafkaSink(lost, servers=kafka.servers, retry_for="300ms"), SCHEMA) as stranded_sink,
            opened(stranded) as stranded_partitions,
        ):
            with (
                writing(KafkaSink(moving, servers=kafka.servers), SCHEMA) as plain,
                running(KafkaSink(exact, servers=kafka.servers), exact) as transactional,
                opened(spout) as partitions,
            ):

                def write_both(first):
                    for sink in plain, transactional:
                        sink.write(numbered(range(first, first + 100)))

                write_both(0)
                read = Read().until(spout, partitions, 100)
                move_transaction_coordinator(kafka, second.node, tmp_path)
                prepared = transactional.prepare(1)
                write_both(100)
                second.stop()
                write_both(200)
                transactional.commit(prepared)
                transactional.commit(transactional.prepare(2))
                assert read.until(spout, partitions, 300).numbers == list(range(300))
            assert numbers_in(kafka, moving) == numbers_in(kafka, exact) == list(range(300))
            with pytest.raises(TransientError, match="Gave up on partition 0"):
                Read().until(stranded, stranded_partitions)
            assert not stranded_partitions[0].caught_up()
            stranded_sink.write(numbered([1]))
    assert sum(lost in message for message in caplog.messages) <= 2  # Once each, for the spout and the sink.
    assert any(message.startswith("Retrying partition 0") for message in caplog.messages)
