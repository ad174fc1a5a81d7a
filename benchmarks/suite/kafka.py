"""The rows that read from a real Kafka broker, whose own CPU is not counted."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from benchmarks.suite.answers import Answer, answer_of
from benchmarks.suite.bench import Bench, Rates, against
from benchmarks.suite.bids import Bids
from benchmarks.suite.engines import BY_HAND, FLINK, QUIX, Engine
from benchmarks.suite.figures import Figure
from benchmarks.suite.task import Task
from benchmarks.suite.topics import broker

_SIZES = {"quix": (25_000, 200_000), "pyarrow": (200_000, 1_000_000)}
_SMALL, _LARGE = 1_000_000, 10_000_000


def kafka(bench: Bench) -> Iterator[Figure]:
    results = _reference(bench, "none", FLINK, QUIX, BY_HAND)
    yield from against("Reference job, from Kafka", results, {"flink": 8, "quix": 100, "pyarrow": 5})


def lz4(bench: Bench) -> Iterator[Figure]:
    yield from against("Reference job, from Kafka with lz4", _reference(bench, "lz4", FLINK), {"flink": 4})


def relay(bench: Bench) -> Iterator[Figure]:
    @contextmanager
    def in_a_topic(task: Task) -> Iterator[tuple[Task, Callable[[], Answer]]]:
        def answer() -> Answer:
            topics.settle(topic)
            return answer_of(topics.read(topic))

        topic = topics.create()
        yield dataclasses.replace(task, target=topic, checkpoints=True), answer
        topics.delete(topic)

    with broker() as topics:
        pairs = [
            tuple(
                dataclasses.replace(topics.serving(case), output=in_a_topic)
                for case in bench.pair(engine, Bids(4_000_000), 400_000, "relay")
            )
            for engine in bench.wanted(FLINK)
        ]
        results = bench.race(pairs, 3)
    yield from against("Kafka to Kafka, filter and project, exactly-once", results, {"flink": 5})


def _reference(bench: Bench, compression: str, *peers: Engine) -> list[Rates]:
    with broker() as topics:
        pairs = []
        for engine in bench.wanted(*peers):
            small, large = _SIZES.get(engine.name, (_SMALL, _LARGE))
            pairs.append(tuple(topics.serving(case, compression) for case in bench.pair(engine, Bids(large), small)))
        return bench.race(pairs, 3)
