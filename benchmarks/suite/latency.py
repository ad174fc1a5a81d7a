"""From a bid's append to its result's append, both by the broker's clock, and the CPU of a job with nothing to do."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field

import duckdb
from confluent_kafka import Producer

from benchmarks.suite import processes
from benchmarks.suite.bench import Bench, note
from benchmarks.suite.bids import Bids
from benchmarks.suite.engines import FLINK, Engine
from benchmarks.suite.figures import Figure
from benchmarks.suite.task import Task
from benchmarks.suite.topics import PARTITIONS, Topics, broker

_PER_SECOND = 100_000
_WARM_UP_SECONDS, _ROUND_SECONDS, _IDLE_SECONDS = 15, 5, 10
_MOST_BEHIND_SECONDS = 0.5
"""In a timed round. The warm-up is free to fall behind, since JVMs that are compiling take the producer's core."""
_COLUMNS = dict.fromkeys(["auction", "bidder", "price", "ts"], "BIGINT")


@dataclass
class _Relay:
    engine: Engine
    task: Task
    process: processes.Running
    p50_ms: list[float] = field(default_factory=list)
    p99_ms: list[float] = field(default_factory=list)


def latency(bench: Bench) -> Iterator[Figure]:
    with broker() as topics, ExitStack() as stack:
        relays = [_start(bench, topics, stack, engine) for engine in bench.wanted(FLINK)]
        for relay in relays:
            for events in (1000, bench.size(_WARM_UP_SECONDS * _PER_SECOND)):  # The first waits for it to be up.
                _feed(topics, relay, events)
        for _ in range(bench.rounds(3)):
            for relay in relays:
                _measure(topics, relay, bench.size(_ROUND_SECONDS * _PER_SECOND))
        time.sleep(2)  # Until the last rows' checkpoint is done.
        before, started = [relay.process.cpu_seconds() for relay in relays], time.monotonic()
        time.sleep(max(1, _IDLE_SECONDS * bench.scale))
        spent = [relay.process.cpu_seconds() - cpu for relay, cpu in zip(relays, before, strict=True)]
        idle = [100 * seconds / (time.monotonic() - started) for seconds in spent]
    for relay, percent in zip(relays, idle, strict=True):
        note(f"  {relay.engine.title}, idle: {percent:.1f}% of a core")
    ours, *flink = relays
    work = "Kafka append to result, at 100,000 events/s"
    for name, target in ("p50", None), ("p99", 0.5):
        beside = (FLINK.title, getattr(flink[0], f"{name}_ms"), target) if flink else ()
        yield Figure(f"{work}: {name}", "ms", getattr(ours, f"{name}_ms"), *beside, at_most=True)
    yield Figure("The same job, idle", "% of a core", idle[:1], target=2, at_most=True)


def _start(bench: Bench, topics: Topics, stack: ExitStack, engine: Engine) -> _Relay:
    source, target = (topics.create(settings={"message.timestamp.type": "LogAppendTime"}) for _ in range(2))
    task = Task("relay", source, columns=_COLUMNS, checkpoints=True, servers=topics.servers, target=target, live=True)
    task = stack.enter_context(bench.placed(task))
    return _Relay(engine, task, stack.enter_context(processes.started([*engine.program(), *engine.arguments(task)])))


def _feed(topics: Topics, relay: _Relay, events: int) -> float:
    """Send bids at an even rate, and wait for their results. Return the seconds by which the sending fell behind."""
    lines = [line[:-1] for batch in Bids(events).lines() for line in batch.cast("binary").to_pylist()]
    prices = (line[(at := line.index(b'"price":') + 8) : line.index(b",", at)] for line in lines)
    expected = sum(topics.ends(relay.task.target)) + sum(int(price) >= 100 for price in prices)
    with topics.producer({"linger.ms": 1, "queue.buffering.max.messages": 0}) as producer:
        behind = _send_evenly(producer, relay.task.source, lines)
    time.sleep(0.2)  # So that asking the broker does not delay the last results.
    processes.wait_until(lambda: sum(topics.ends(relay.task.target)) >= expected, relay.process, relay.engine.title)
    return behind


def _send_evenly(producer: Producer, topic: str, lines: list[bytes]) -> float:
    producer.produce(topic, b'{"auction":0,"bidder":0,"price":0,"ts":0}')  # Connects, and gets a producer id.
    producer.flush()
    started, sent, turn = time.perf_counter(), 0, 0
    while sent < len(lines):
        time.sleep(0.001)
        due, turn = min(len(lines), round((time.perf_counter() - started) * _PER_SECOND)), turn + 1
        for line in lines[sent:due]:
            producer.produce(topic, line, partition=turn % PARTITIONS)
        producer.poll(0)
        sent = due
    producer.flush()
    return time.perf_counter() - started - len(lines) / _PER_SECOND


def _measure(topics: Topics, relay: _Relay, events: int) -> None:
    starts = {topic: topics.ends(topic) for topic in (relay.task.source, relay.task.target)}
    if (behind := _feed(topics, relay, events)) > _MOST_BEHIND_SECONDS:
        raise RuntimeError(f"The producer fell {behind:.1f} s behind {_PER_SECOND:,} a second: is the machine busy?")
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        for name, (topic, offsets) in zip(("bids", "results"), starts.items(), strict=True):
            connection.register(name, topics.read(topic, offsets, times=True))
        wrong, (p50, p99) = connection.sql(
            f"""SELECT count(*) FILTER (kept.appended IS NULL OR results.appended IS NULL),
                quantile_cont(results.appended - kept.appended, [0.5, 0.99])
            FROM (FROM bids WHERE price >= 100) kept FULL JOIN results USING ({", ".join(_COLUMNS)})"""
        ).fetchall()[0]
    if wrong:
        raise RuntimeError(f"{relay.engine.title} lost or changed {wrong:,} bids.")
    note(f"  {relay.engine.title}: p50 {p50:.0f} ms, p99 {p99:.0f} ms")
    relay.p50_ms.append(p50)
    relay.p99_ms.append(p99)
