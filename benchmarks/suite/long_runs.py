"""What a job that lives long needs: a quick restore of a large state, and memory that stays flat."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

import streamgpu as sg
from benchmarks.suite.bench import Bench
from benchmarks.suite.figures import Figure

_KEYS = 10_000_000
_SOAK_MINUTES = 10
_SINK_ROWS_PER_SECOND = 200_000
_ROWS_PER_MS = 10


class NewKeys(sg.Spout):
    """Every row has a key that no other has."""

    schema = pa.schema({"key": pa.int64(), "price": pa.int64(), "ts": pa.int64()})

    def __init__(self, rows: int | None = None) -> None:
        self.rows, self.bounded = rows, rows is not None

    def partitions(self) -> list[str]:
        return ["keys"]

    def open(self, partition: str, position: int | None) -> sg.Partition:
        return _Counting(position or 0, self.rows or 1 << 62)


class _Counting(sg.Partition):
    def __init__(self, next: int, end: int) -> None:
        self.next, self.end = next, end

    def poll(self, max_bytes: int) -> pa.RecordBatch:
        numbers = np.arange(self.next, min(self.end, self.next + max_bytes // 24 + 1))
        self.next += len(numbers)
        return pa.record_batch({"key": numbers, "price": numbers % 1000, "ts": numbers // _ROWS_PER_MS})

    def position(self) -> int:
        return self.next

    def finished(self) -> bool:
        return self.next >= self.end


class Totals(sg.Sink):
    def __init__(self, rows_per_second: float = float("inf")) -> None:
        self.rows_per_second, self.keys, self.bids = rows_per_second, 0, 0

    def write(self, batch: pa.RecordBatch) -> None:
        self.keys += int(batch["key"].to_numpy().sum())
        self.bids += int(batch["bids"].to_numpy().sum())
        time.sleep(batch.num_rows / self.rows_per_second)

    def verify(self) -> None:
        if not self.bids or self.keys != self.bids * (self.bids - 1) // 2:
            raise RuntimeError(f"the {self.bids:,} keys that came out are not the first {self.bids:,}, once each")


def _topology(spout: NewKeys, window: str, sink: Totals) -> sg.Topology:
    topology, price = sg.Topology("new-keys"), sg.col("price")
    keyed = topology.spout("keys", spout, event_time="ts", max_delay="2s").key_by("key").window(sg.tumbling(window))
    keyed.aggregate(bids=sg.count(), total=price.sum(), top=price.max()).sink("out", sink)
    return topology


def restore(bench: Bench) -> Iterator[Figure]:
    work, keys = bench.work, bench.size(_KEYS)
    store, sink, seconds = work / "large-state", Totals(), []
    _topology(NewKeys(keys), "1d", sink).run(device="cpu", checkpoint=store, at_end="suspend")
    for _ in range(bench.rounds(3)):
        copy = shutil.copytree(store, work / "restored-state")
        started = time.perf_counter()
        job = _topology(NewKeys(keys + 1), "1d", sink := Totals()).start(device="cpu", checkpoint=copy)
        while not job.metrics()["rows_read"] and time.perf_counter() - started < 600:
            time.sleep(0.005)  # No row is read until every task has its state.
        seconds.append(time.perf_counter() - started)
        job.wait()
        sink.verify()
        if sink.bids != keys + 1:
            raise RuntimeError(f"{sink.bids:,} keys came out of {keys + 1:,}")
        shutil.rmtree(copy)
    yield Figure(f"Restoring {keys:,} keys", "s", seconds, target=5, at_most=True)


def soak(bench: Bench) -> Iterator[Figure]:
    work, peaks = bench.work, []
    sink = Totals(_SINK_ROWS_PER_SECOND)
    job = _topology(NewKeys(), "10s", sink).start(device="cpu", checkpoint=work / "soak", checkpoint_interval="1s")
    print("\nEver-new keys into a slow sink, with checkpoints\n\n| Minute | M keys | Peak MB | Checkpoints |")
    print("| --- " * 4 + "|")
    for minute in range(1, _SOAK_MINUTES + 1):
        peak_mb = 0.0
        while job.metrics()["seconds"] < 60 * minute * bench.scale:
            peak_mb = max(peak_mb, _resident_mb())
            time.sleep(0.1)
        peaks.append(peak_mb)
        done = job.metrics()["checkpoints"]["completed"]
        print(f"| {minute} | {job.metrics()['rows_read'] / 1e6:.1f} | {peak_mb:.0f} | {done} |", flush=True)
    job.stop(drain=True)
    sink.verify()
    yield Figure("Peak memory in the last minute", "MB", peaks[-1:], "Itself in the second", peaks[1:2])


def _resident_mb() -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmRSS:"))
    return int(line.split()[1]) * 1024 / 1e6
