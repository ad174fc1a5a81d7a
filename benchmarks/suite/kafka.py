"""The rows that read from a real Kafka broker, whose own CPU is not counted."""

import dataclasses
from collections.abc import Iterator

from benchmarks.suite import processes
from benchmarks.suite.answers import answer_of
from benchmarks.suite.bench import Bench, Case, Rates, against
from benchmarks.suite.bids import Bids
from benchmarks.suite.engines import BY_HAND, FLINK, QUIX, Engine
from benchmarks.suite.figures import Figure
from benchmarks.suite.processes import Cost
from benchmarks.suite.topics import broker

_SIZES = {"quix": (50_000, 250_000), "pyarrow": (250_000, 2_000_000)}
_SMALL, _LARGE = 2_000_000, 12_000_000


def kafka(bench: Bench) -> Iterator[Figure]:
    results = _reference(bench, "none", FLINK, QUIX, BY_HAND)
    yield from against("Reference job, from Kafka", results, {"flink": 8, "quix": 100, "pyarrow": 5})


def lz4(bench: Bench) -> Iterator[Figure]:
    yield from against("Reference job, from Kafka with lz4", _reference(bench, "lz4", FLINK), {"flink": 4})


def relay(bench: Bench) -> Iterator[Figure]:
    def run(case: Case) -> Cost:
        with bench.placed(dataclasses.replace(case.task, target=topics.create(), checkpoints=True)) as task:
            cost = processes.run([*case.engine.program(), *case.engine.arguments(task)])
        case.check(answer_of(topics.read(task.target)))
        topics.delete(task.target)
        return cost

    with broker() as topics:
        pairs = [bench.pair(engine, Bids(5_000_000), 1_000_000, "relay") for engine in bench.wanted(FLINK)]
        results = bench.race([tuple(map(topics.serving, pair)) for pair in pairs], 3, run)
    yield from against("Kafka to Kafka, filter and project, exactly-once", results, {"flink": 5})


def _reference(bench: Bench, compression: str, *peers: Engine) -> list[Rates]:
    with broker() as topics:
        pairs = []
        for engine in bench.wanted(*peers):
            small, large = _SIZES.get(engine.name, (_SMALL, _LARGE))
            pairs.append(tuple(topics.serving(case, compression) for case in bench.pair(engine, Bids(large), small)))
        return bench.race(pairs, 3)
