"""Joins, top-N, deduplication and rolling features, at two sizes: `python -m benchmarks.rows`.

Events are made in memory, so the figures leave decoding out. Each run is a process of its own, on one thread.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa

import streamgpu as sg

_KEYS = 10_000
_EVENTS_PER_MS = 10
_DELAY_MS = 2_000
_CHUNK_ROWS = 50_000
_PRICE = sg.col("price")

JOBS: dict[str, Callable[[sg.Stream, sg.Stream], sg.Stream]] = {
    "Making the events alone": lambda a, b: a,
    "Lookup in 10,000 rows": lambda a, b: a.join(pa.table({"key": range(_KEYS), "rate": range(_KEYS)}), "key"),
    "Interval join, within 500 ms": lambda a, b: a.join(b, "key", within="500ms"),
    "Window join, 1 s": lambda a, b: a.join(b, "key", window=sg.tumbling("1s")),
    "As-of join": lambda a, b: a.join_asof(b, by="key", tolerance="10s"),
    "Top 3 in 10 s windows": lambda a, b: a.key_by("key").window(sg.tumbling("10s")).top_k(3, by="price"),
    "Running top 10": lambda a, b: a.key_by("key").top_k(10, by="price"),
    "Deduplication within 5 s": lambda a, b: a.unique("key", within="5s"),
    "Rolling mean and deviation of 20 rows": lambda a, b: (
        a.key_by("key").in_order().with_columns(mean=_PRICE.rolling_mean(20), deviation=_PRICE.rolling_std(20))
    ),
}


class _Events(sg.Spout):
    schema = pa.schema({"key": pa.int64(), "price": pa.int64(), "ts": pa.int64()})
    bounded = True

    def __init__(self, count: int, seed: int) -> None:
        self.count, self.seed = count, seed

    def partitions(self) -> Sequence[str]:
        return ["0"]

    def open(self, partition: str, position: int | None) -> sg.Partition:
        return _Making(self, position or 0)


class _Making(sg.Partition):
    def __init__(self, spout: _Events, made: int) -> None:
        self._spout, self._made = spout, made

    def poll(self, max_bytes: int) -> pa.RecordBatch | None:
        rows = min(_CHUNK_ROWS, self._spout.count - self._made)
        random = np.random.default_rng([self._spout.seed, self._made])
        times = np.arange(self._made, self._made + rows) // _EVENTS_PER_MS - random.integers(_DELAY_MS, size=rows)
        self._made += rows
        columns = [random.integers(_KEYS, size=rows), random.integers(1_000_000, size=rows), times + 1_700_000_000_000]
        return pa.record_batch(columns, schema=self._spout.schema) if rows else None

    def position(self) -> int:
        return self._made

    def finished(self) -> bool:
        return self._made == self._spout.count


class _Discard(sg.Sink):
    def write(self, batch: pa.RecordBatch) -> None:
        pass


def _run(job: str, events: int, device: str) -> sg.Report:
    topology = sg.Topology("rows")
    reads_both = "join" in job
    counts = (events // 2, events // 2) if reads_both else (events, 0)
    streams = [
        topology.spout(name, _Events(count, seed), event_time="ts", max_delay=f"{_DELAY_MS}ms")
        for seed, (name, count) in enumerate(zip("ab", counts, strict=True))
    ]
    JOBS[job](*streams).sink("out", _Discard())
    return topology.run(threads=1, device=device)


def _measure(job: str, events: int, device: str) -> list[float]:
    _run(job, 1_000, device)  # Loads the kernels.
    started = time.process_time()
    report = _run(job, events, device)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return [report.rows_read / (time.process_time() - started) / 1e6, peak_bytes / 1e6, report.rows_written]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=20_000_000, help="the larger size; the smaller is a tenth")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--one", choices=JOBS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(_measure(options.one, options.events, options.device)))
        return
    sizes = options.events // 10, options.events
    print(f"| Job | M events per CPU-second, of {sizes[0]:,} | Of {sizes[1]:,} | Peak MB | Peak MB | Rows out |")
    print("| --- | --- | --- | --- | --- | --- |")
    for job in JOBS:
        command = [sys.executable, "-m", "benchmarks.rows", "--one", job, "--device", options.device, "--events"]
        small, large = (json.loads(subprocess.check_output([*command, str(size)])) for size in sizes)
        print(
            f"| {job} | {small[0]:.1f} | {large[0]:.1f} | {small[1]:.0f} | {large[1]:.0f} | {large[2]:,} |", flush=True
        )


if __name__ == "__main__":
    main()
