"""Real processes copy and aggregate from Kafka to Kafka, and are killed. confluent-kafka reads what they committed."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

import pytest

from tests.connectors.kafka.clients import (
    PATIENCE_SECONDS,
    consume,
    end_of,
    has_open_transaction,
    numbers_in,
    patiently,
    produce,
    producer,
    value,
)
from tests.kafka_broker import needs_broker

pytestmark = needs_broker
JOBS = Path(__file__).with_name("crashing_jobs.py")
KILLS, PARTITIONS, FIRST_MS = 20, 3, 1_700_000_000_000


@contextmanager
def process(kafka, topic, folder, **params):
    """It is killed on leaving, and must not have failed by itself."""
    params |= {"servers": kafka.servers, "topic": topic}
    command = [sys.executable, "-m", "streamgpu", "run", JOBS, "--device", "cpu", "--threads", "2"]
    command += ["--checkpoint", folder / "checkpoints", "--checkpoint-interval", "150ms"]
    command += [f"--param={name}={each}" for name, each in params.items()]
    # Where bytecode is not kept, compiling the sources would be most of each start.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder.parent / "bytecode")}
    with open(folder / "log", "wb") as log, subprocess.Popen(command, stdout=log, stderr=log, env=env) as child:
        try:
            yield child
        finally:
            child.kill()
            assert child.wait() in (0, -signal.SIGKILL), (folder / "log").read_text()


@pytest.mark.parametrize("step", ["before the checkpoint", "before the commit", "before the commit is recorded"])
def test_a_kill_at_each_step_of_a_commit_leaves_each_id_once(kafka, tmp_path, step):
    topic = kafka.create_topic()
    copy = kafka.create_topic(f"{topic}-copy")
    produce(kafka, topic, map(value, range(1, 51)), linger_ms=5_000)
    with process(kafka, topic, tmp_path, copy_only=True, die=step) as child:
        assert child.wait(PATIENCE_SECONDS) == -signal.SIGKILL
    assert numbers_in(kafka, copy, "read_uncommitted") == list(range(1, 51))
    assert step == "before the commit is recorded" or numbers_in(kafka, copy) == []
    produce(kafka, topic, map(value, range(51, 101)))
    with process(kafka, topic, tmp_path, copy_only=True, stop="latest") as child:
        child.wait(PATIENCE_SECONDS)
    assert numbers_in(kafka, copy) == list(range(1, 101))
    assert len(consume(kafka, copy, "read_uncommitted")) == (150 if step == "before the checkpoint" else 100)


class Events:
    """Fills the topic, with some rows late and some malformed, and keeps what the job should make of them."""

    def __init__(self, kafka, topic):
        self._client, self._topic, self._count = producer(kafka), topic, 0
        self.on_time, self.late, self.origins, self.rows, self.totals = [], [], [], Counter(), Counter()

    def add(self, count):
        for n in range(self._count, self._count + count):
            key, ts, partition = n % 7, FIRST_MS + 10 * n, n % PARTITIONS
            if n % 23 == 22:
                message = b"{%d" % n
                self.origins.append(f"topic {self._topic}, partition {partition}, offset {n // PARTITIONS}")
            elif n % 29 == 28:
                message = value(n, key=key, ts=ts - 5_000)
                self.late.append(n)
            else:
                message = value(n, key=key, ts=ts)
                self.on_time.append(n)
                self.rows[ts // 1000, key] += 1
                self.totals[ts // 1000, key] += n
            self._client.produce(self._topic, message, partition=partition)
        self._count += count

    def add_until(self, condition):
        for _ in patiently():
            if condition():
                break
            self.add(20)
            time.sleep(0.04)

    def add_for(self, seconds):
        deadline = time.monotonic() + seconds
        self.add_until(lambda: time.monotonic() >= deadline)

    def flush(self):
        assert self._client.flush(PATIENCE_SECONDS) == 0


def test_twenty_kills_and_a_broker_restart_lose_and_repeat_nothing(kafka, tmp_path):
    topic, rng = kafka.create_topic(partitions=PARTITIONS), random.Random(13)
    copy, loose, windows, late, rejected = (
        kafka.create_topic(f"{topic}-{name}", partitions=2) for name in ("copy", "loose", "windows", "late", "rejected")
    )
    gaps = kafka.create_topic(f"{topic}-gaps", partitions=2)
    events, caught_writing, start_seconds = Events(kafka, topic), 0, 0

    def feed_until_it_shows(child, topic):
        before = end_of(kafka, topic)
        events.add_until(lambda: end_of(kafka, topic) > before or child.poll() is not None)

    for kill in range(KILLS):
        began = time.monotonic()
        with process(kafka, topic, tmp_path, tasks=1 + kill % 3) as child:
            if kill % 5 == 4:  # At about the time that it recovers.
                events.add_for(rng.uniform(0.7, 1) * start_seconds)
                continue
            feed_until_it_shows(child, loose)
            start_seconds = time.monotonic() - began
            if kill % 2:  # So that the job gets on, however slow the machine.
                feed_until_it_shows(child, copy)
            events.add_for(rng.uniform(0, 0.3))
            if kill == KILLS // 2:
                kafka.stop()
                kafka.start()
                feed_until_it_shows(child, copy)
                assert "Restarting" not in (tmp_path / "log").read_text()
        caught_writing += has_open_transaction(kafka, copy)
    events.flush()
    with process(kafka, topic, tmp_path, stop="latest") as child:
        child.wait(PATIENCE_SECONDS)

    def read(topic):
        assert not has_open_transaction(kafka, topic)
        return [json.loads(message.value()) for message in consume(kafka, topic)]

    copied = [row["n"] for row in read(copy)]
    assert sorted(copied) == events.on_time
    for remainder in range(7 * PARTITIONS):  # One key's rows from one partition.
        numbers = [n for n in copied if n % (7 * PARTITIONS) == remainder]
        assert numbers == sorted(numbers)
    assert sorted(row["n"] for row in read(late)) == events.late
    assert sorted(row["origin"] for row in read(rejected)) == sorted(events.origins)
    found = [
        (datetime.fromisoformat(row["window_start"]).timestamp(), row["key"], row["rows"], row["total"])
        for row in read(windows)
    ]
    assert sorted(found) == sorted((*group, rows, events.totals[group]) for group, rows in events.rows.items())
    last = {int(message.key()): message.value() for message in consume(kafka, gaps)}
    counts = {nine: rows for nine, rows in Counter(n // 9 for n in events.on_time).items() if rows < 9}
    assert {nine: json.loads(row)["rows"] for nine, row in last.items() if row} == counts and None in last.values()
    # The kills did interrupt work, and the same check fails on the sink that has no transactions.
    assert caught_writing >= KILLS // 4
    repeated = sorted(row["n"] for row in read(loose))
    assert repeated != events.on_time and sorted(set(repeated)) == events.on_time
