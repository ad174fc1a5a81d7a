"""`python -m benchmarks [file] [kafka] [start] [options] [restore] [soak] [gpu]`. It needs a quiet machine."""

import argparse
import functools
import importlib.metadata
import importlib.util
import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path

from benchmarks import long_runs
from benchmarks.measure import Input, Result, checked_run, compare, run
from streamgpu.devices.cpu import core_count
from streamgpu.devices.registry import get_device
from streamgpu.topologies.bids import bid_lines, write_bids

_PARTS = ["file", "kafka", "start", "options", "restore", "soak", "gpu"]
_CLOSE_ROUNDS_FACTOR = 5  # Differences that are smaller than the machine's noise take more rounds to show.
_PARTITIONS = 4
_START_EVENTS = 150_000  # The first window closes at about this event.


class Suite:
    def __init__(self, events: int, rounds: int, work: Path) -> None:
        self._rounds = rounds
        self._work = work
        # A GPU host need not have DuckDB.
        self._oracle = "duckdb" if importlib.util.find_spec("duckdb") else "pyarrow"
        self._events = events

    @functools.cached_property
    def _small(self) -> Input:
        return self._input(self._events // 10)

    @functools.cached_property
    def _large(self) -> Input:
        return self._input(self._events)

    def file(self) -> None:
        ours, peer = ("streamgpu", 1), (self._oracle, 1)
        results = self._table("From a file", [ours, peer], self._small, self._large)
        ratio = results[ours].per_cpu_second / results[peer].per_cpu_second
        _ratio(f"Events per CPU-second, to {self._oracle}'s", ratio, 1.5)

    def options(self) -> None:
        one, two, saving = ("streamgpu", 1), ("streamgpu", 2), ("streamgpu-checkpoints", 1)
        title = "With two threads, and with a checkpoint every second"
        results = self._table(title, [one, two, saving], self._small, self._large, _CLOSE_ROUNDS_FACTOR)
        _ratio("Two threads to one, by the clock", results[two].per_second / results[one].per_second, 1.5)
        cost = results[one].per_cpu_second / results[saving].per_cpu_second - 1
        print(f"Checkpoints cost {cost:.1%} in CPU (target: under 10%, {'met' if cost < 0.1 else 'MISSED'})")

    def kafka(self) -> None:
        from tests.kafka_broker import KafkaBroker

        with KafkaBroker() as broker:
            small, large = (
                _produce(broker.servers, broker.create_topic(partitions=_PARTITIONS), input)
                for input in (self._small, self._large)
            )
            ours, peer = ("streamgpu", 1), ("confluent-kafka", 1)
            results = self._table("From Kafka, less the broker's own CPU", [ours, peer], small, large)
        ratio = results[ours].per_cpu_second / results[peer].per_cpu_second
        _ratio("Events per CPU-second, to confluent-kafka's with pyarrow", ratio, 5)

    def start(self) -> None:
        input, cold, warm = self._input(_START_EVENTS), [], []
        for number in range(self._rounds):
            for seconds in (cold, warm):
                cost = checked_run("streamgpu", input, core_count(), self._work, self._work / f"cache-{number}")
                seconds.append(cost.wall_seconds)
        print(f"\nFrom the start of the process to the results of {_START_EVENTS:,} events, written:")
        print(f"Cold kernel cache: {statistics.median(cold):.1f} s (target: at most 15)")
        print(f"Warm kernel cache: {statistics.median(warm):.2f} s (target: at most 2)")

    def restore(self) -> None:
        long_runs.restore(self._work, self._rounds)

    def soak(self) -> None:
        long_runs.soak(self._work)

    def gpu(self) -> None:
        gpu, cpu = ("streamgpu-cuda", core_count()), ("streamgpu", core_count())
        title = f"On {get_device('cuda').describe()}"
        results = self._table(title, [gpu, cpu, (self._oracle, core_count())], self._small, self._large)
        print(
            f"The GPU to all the host's cores, by the clock: {results[gpu].per_second / results[cpu].per_second:.2f}x"
        )

    def _input(self, events: int) -> Input:
        file = self._work / f"bids-{events}.jsonl"
        write_bids(file, events)
        return Input(events, str(file), run(self._oracle, str(file), core_count(), self._work)[1])

    def _table(
        self, title: str, entrants: list[tuple[str, int]], small: Input, large: Input, factor: int = 1
    ) -> Mapping[tuple[str, int], Result]:
        results = compare(entrants, small, large, factor * self._rounds, self._work)
        print(f"\n{title}\n")
        peaks = " | ".join(f"Peak MB at {input.events / 1e6:g} M" for input in (small, large))
        print(f"| Engine | Threads | M events per CPU-second | M events a second | {peaks} |\n" + "| --- " * 6 + "|")
        for (name, threads), result in results.items():
            rates = f"{result.per_cpu_second / 1e6:.2f} | {result.per_second / 1e6:.2f}"
            print(f"| {name} | {threads} | {rates} | {result.small_peak_mb:.0f} | {result.large_peak_mb:.0f} |")
        print()
        return results


def _produce(servers: str, topic: str, input: Input) -> Input:
    """By an independent client, with its default batching."""
    from confluent_kafka import Producer

    producer = Producer(
        {"bootstrap.servers": servers, "enable.idempotence": True, "log_level": 3, "enable.metrics.push": False}
    )
    for lines in bid_lines(input.events):
        for index, line in enumerate(lines.cast("binary").to_pylist()):
            producer.produce(topic, line[:-1], partition=index % _PARTITIONS)
        producer.flush()
    return Input(input.events, topic, input.answer, servers)


def _ratio(what: str, ratio: float, target: float) -> None:
    print(f"{what}: {ratio:.2f}x (target: {target:g}x, {'met' if ratio >= target else 'MISSED'})")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", default=_PARTS[:5], help=", ".join(_PARTS))
    parser.add_argument("--events", type=int, default=20_000_000, help="the large input; the small one is a tenth")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(_PARTS):
        parser.error(f"unknown part: {', '.join(unknown)}")
    packages = [name for name in ("pyarrow", "duckdb", "confluent_kafka") if importlib.util.find_spec(name)]
    print(
        ", ".join([get_device("cpu").describe(), *(f"{name} {importlib.metadata.version(name)}" for name in packages)])
    )
    with tempfile.TemporaryDirectory(prefix="streamgpu-benchmark-") as work:
        suite = Suite(arguments.events, arguments.rounds, Path(work))
        for part in arguments.parts:
            getattr(suite, part)()


if __name__ == "__main__":
    main()
