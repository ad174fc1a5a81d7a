"""KafkaSink's side of the two-phase commit, against a real broker and a read-committed reader.

A sink that is closed with a commit owed stands for a process that died. test_crashes.py kills real ones.
"""

import json
import time
import uuid
from contextlib import closing

import pytest

from streamgpu.connectors.kafka import KafkaSink
from streamgpu.connectors.kafka.client.errors import RetriableError
from streamgpu.core.bolt import Context
from streamgpu.core.errors import ConnectorError, TransientError
from tests.connectors.kafka.clients import (
    SCHEMA,
    access,
    end_of,
    eventually,
    has_open_transaction,
    numbered,
    numbers_in,
    produce,
    running,
    value,
)
from tests.kafka_broker import GUEST, PASSWORD, USER, needs_broker

pytestmark = needs_broker


class Output:
    """A topic, and the runs of one job that write it."""

    def __init__(self, kafka):
        self.kafka, self.topic, self.job_id = kafka, kafka.create_topic(), uuid.uuid4().hex

    def sink(self, **arguments):
        return KafkaSink(self.topic, **{"servers": self.kafka.servers} | arguments)

    def run(self, restored=b"", name="out", task=0, **arguments):
        return running(self.sink(**arguments), self.job_id, restored, name, task)

    def die_after_preparing(self, numbers, **arguments):
        with self.run(**arguments) as sink:
            sink.write(numbered(numbers))
            return sink.prepare(7)

    def committed(self):
        return numbers_in(self.kafka, self.topic)

    def written(self):
        return numbers_in(self.kafka, self.topic, "read_uncommitted")

    def is_open(self):
        return has_open_transaction(self.kafka, self.topic)


@pytest.fixture
def out(kafka):
    return Output(kafka)


def test_rows_appear_at_their_own_commit_and_a_clean_end_leaves_nothing_open(out, caplog):
    with out.run() as sink:
        sink.write(numbered([1, 2]))
        first = sink.prepare(1)
        sink.write(numbered([3]))
        eventually(lambda: out.written() == [1, 2, 3])
        assert out.committed() == []
        sink.commit(first)
        eventually(out.committed)
        assert out.committed() == [1, 2]
        sink.commit(sink.prepare(2))
    assert (out.committed(), out.is_open(), caplog.messages) == ([1, 2, 3], False, [])


def test_a_checkpoint_with_no_rows_has_no_transaction(out):
    with out.run() as sink:
        assert sink.prepare(1) == b""
        sink.write(numbered([1]))
        sink.commit(sink.prepare(2))
        assert sink.prepare(3) == b""
    assert end_of(out.kafka, out.topic, "read_uncommitted") == 2  # The row and one marker.


def test_ids_come_from_a_small_pool_and_a_repeated_commit_commits_nothing_later(out):
    prepared = []
    with out.run() as sink:
        for number in range(7):
            sink.write(numbered([number]))
            prepared.append(sink.prepare(number))
            sink.commit(prepared[-1])
        sink.write(numbered([7]))
        sink.prepare(7)
        sink.write(numbered([8]))
        for each in prepared:
            sink.commit(each)
    with out.run(prepared[-1]) as sink:
        sink.commit(prepared[-1])
    assert (out.committed(), out.is_open()) == (list(range(7)), False)
    names = {json.loads(each)["transactional_id"] for each in prepared}
    assert names == {f"streamgpu-{out.job_id}-out-{number}" for number in range(3)}


@pytest.mark.parametrize("guarantee", [None, "at_least_once"])
def test_the_next_run_commits_what_was_prepared_and_discards_what_followed(out, guarantee):
    with out.run() as dead:
        dead.write(numbered([1, 2]))
        prepared = dead.prepare(1)
        dead.write(numbered([3]))
        eventually(lambda: 3 in out.written())
        with closing(out.sink()) as also_dead:
            also_dead.open(Context("out", SCHEMA, job_id=out.job_id))
            also_dead.commit(prepared)
        with out.run(prepared, guarantee=guarantee) as sink:
            assert not out.is_open()
            sink.write(numbered([4]))
            sink.commit(sink.prepare(2))
    assert out.committed() == [1, 2, 4]


def test_a_transaction_that_no_checkpoint_holds_is_aborted_by_the_next_run(out, caplog):
    out.die_after_preparing([1])
    assert out.is_open()
    assert "Checkpoint 7 leaves a transaction open" in caplog.text
    with out.run():
        assert (out.is_open(), out.committed()) == (False, [])


@pytest.mark.parametrize("ending", ["abort", "close"])
def test_a_run_that_fails_holds_up_no_reader(out, ending):
    with out.run() as sink:
        sink.write(numbered([1]))
        eventually(out.written)
        getattr(sink, ending)()
        produce(out.kafka, out.topic, [value(2)])
        assert out.committed() == [2]


def test_tasks_sinks_and_jobs_do_not_fence_one_another(out):
    with (
        out.run() as first,
        out.run(name="late") as second,
        running(out.sink(), "another-job") as third,
        out.run(task=1) as fourth,
    ):
        for number, sink in enumerate([first, second, third, fourth]):
            sink.write(numbered([number]))
            sink.commit(sink.prepare(1))
    assert out.committed() == [0, 1, 2, 3]


@pytest.mark.parametrize("state", ["idle", "writing", "about to prepare"])
def test_a_zombie_is_fenced_and_cannot_harm_the_run_that_took_over(out, state):
    with out.run() as zombie:
        if state != "idle":
            zombie.write(numbered([-1]))
            eventually(out.written)
        with out.run() as sink:
            sink.write(numbered([1]))
            prepared = sink.prepare(1)
            with pytest.raises(ConnectorError, match="another run of this job has taken over") as caught:
                if state != "about to prepare":
                    zombie.write(numbered([-2]))
                zombie.prepare(1)
            assert not isinstance(caught.value, TransientError)  # Or it would restart, and take the ids back.
            zombie.abort()
            zombie.close()
            sink.commit(prepared)
    assert (out.committed(), out.is_open()) == ([1], False)
    assert -2 not in out.written()


def test_an_expired_transaction_is_a_loud_error_until_its_loss_is_accepted(out, caplog):
    produce(out.kafka, out.topic, [value(0)])
    prepared = out.die_after_preparing([1, 2, 3], transaction_timeout="6s")  # Time enough to prepare it.
    eventually(lambda: not out.is_open())
    facts = f'of checkpoint 7, so its 3 rows for topic "{out.topic}" are lost.* 6s after .* 1 to 3 of partition 0'
    for accepted in None, 6:
        with (
            pytest.raises(ConnectorError, match=f"{facts}.*accept_loss=7") as caught,
            out.run(prepared, accept_loss=accepted),
        ):
            pass
        assert not isinstance(caught.value, TransientError)
    with out.run(prepared, accept_loss=7) as sink:
        sink.write(numbered([4]))
        sink.commit(sink.prepare(8))
    assert "3 rows" in caplog.messages[-1]
    assert (out.committed(), out.written()) == ([0, 4], [0, 1, 2, 3, 4])


def test_a_commit_of_what_was_aborted_or_is_unknown_never_passes_in_silence(out):
    prepared = out.die_after_preparing([1])
    with out.run() as sink:
        with pytest.raises(ConnectorError, match=r"has aborted .* its 1 row for"):
            sink.commit(prepared)
        with pytest.raises(ConnectorError, match=r"does not know .* may be lost"):
            sink.commit(prepared.replace(out.job_id.encode(), b"forgotten"))
        sink.write(numbered([2]))
        prepared = sink.prepare(8)
        sink.abort()
        with pytest.raises(ConnectorError, match=r"has aborted .* checkpoint 8"):
            sink.commit(prepared)
    assert out.committed() == []


def test_a_transaction_that_is_about_to_expire_is_kept_out_of_the_checkpoint(out, caplog):
    with out.run() as sink:
        sink.write(numbered([1]))
        began = time.monotonic()
        for minutes in 8, 9:
            sink._transactions._open.began_at = began - 60 * minutes
            sink.on_tick()
        assert ["half of transaction_timeout='15m'" in message for message in caplog.messages] == [True]
        sink._transactions._open.began_at = began - 60 * 14
        with pytest.raises(ConnectorError, match=r"next run writes its rows again\. Raise that, or lower checkpoint_"):
            sink.prepare(1)
    assert (out.committed(), out.is_open()) == ([], False)


def test_a_timeout_above_the_brokers_limit_is_named(out):
    with pytest.raises(ConnectorError, match=r"transaction\.max\.timeout\.ms"), out.run(transaction_timeout="16m"):
        pass


def test_a_topic_that_is_deleted_is_no_passing_fault_and_is_not_made_again(out, monkeypatch):
    monkeypatch.setattr("streamgpu.connectors.kafka.transactions._TIDY_SECONDS", 0.1)
    with out.run(retry_for="300ms") as sink:
        out.kafka.admin.delete_topics([out.topic])[out.topic].result()
        eventually(lambda: out.topic not in out.kafka.admin.list_topics().topics)
        with pytest.raises(ConnectorError, match="UNKNOWN_TOPIC") as caught:
            sink.write(numbered([1]))
    assert not isinstance(caught.value, TransientError)
    assert out.topic not in out.kafka.admin.list_topics().topics


def test_every_reply_may_be_lost_once(out, monkeypatch):
    from streamgpu.connectors.kafka.client.connection import BrokerConnection

    def lose_every_other(name):
        request, calls = getattr(BrokerConnection, name), []

        async def lossy(*arguments):
            calls.append(await request(*arguments))
            if len(calls) % 2:
                raise RetriableError("the reply was lost")
            return calls[-1]

        monkeypatch.setattr(BrokerConnection, name, lossy)

    for name in "coordinator", "new_producer", "add_to_transaction", "produce", "end_transaction":
        lose_every_other(name)
    with out.run() as sink:
        for number in range(4):
            sink.write(numbered([number]))
            sink.commit(sink.prepare(number))
    assert out.committed() == out.written() == [0, 1, 2, 3]


def test_at_least_once_needs_no_commit(out):
    with out.run(guarantee="at_least_once") as sink:
        sink.write(numbered([1, 2]))
        assert sink.prepare(1) == b""
        assert out.committed() == [1, 2]


def test_transactions_work_over_sasl_with_tls_and_the_checkpoint_holds_no_secret(out):
    settings = access(out.kafka, "SASL_SSL", "SCRAM-SHA-256")
    prepared = out.die_after_preparing([1, 2], **settings)
    assert PASSWORD.encode() not in prepared and USER.encode() not in prepared
    with out.run(prepared, **settings) as sink:
        sink.write(numbered([3]))
        sink.commit(sink.prepare(8))
    assert out.committed() == [1, 2, 3]


def test_a_user_who_may_not_use_transactions_is_told_the_ways_out(out):
    from confluent_kafka import admin

    rule = admin.AclBinding("topic", out.topic, "literal", f"User:{GUEST}", "*", "write", "allow")
    out.kafka.admin.create_acls([rule])[rule].result()
    settings = access(out.kafka, "SASL_PLAINTEXT", "PLAIN", GUEST)

    def refusal():
        with pytest.raises(ConnectorError, match="not authorised") as caught, out.run(**settings):
            pass
        return str(caught.value)

    eventually(lambda: '"streamgpu-" by default, or set guarantee=' in refusal())
    with out.run(guarantee="at_least_once", **settings) as sink:
        sink.write(numbered([1]))
        sink.prepare(1)
    assert out.committed() == [1]

    rule = admin.AclBinding("transactional_id", f"{out.topic}.", "prefixed", f"User:{GUEST}", "*", "write", "allow")
    out.kafka.admin.create_acls([rule])[rule].result()
    asked = admin.AclBindingFilter("transactional_id", rule.name, "prefixed", None, None, "any", "any")
    eventually(lambda: out.kafka.admin.describe_acls(asked).result())
    with out.run(transactional_id_prefix=f"{out.topic}.", **settings) as sink:
        sink.write(numbered([2]))
        sink.commit(sink.prepare(2))
    assert out.committed() == [1, 2]
