"""`python -m benchmarks.rebalance [delay] [sizing]`: what a rebalance costs rows, and how soon sizing settles."""

import argparse
import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import streamgpu as sg
from benchmarks.nodes import isolate_this_command, two_nodes

_ROWS_PER_SECOND = 100_000
_FAR_AHEAD_MS = 3_600_000
_CALM_SECONDS = 2.0
_TARGET_MS = 250


class Paced(sg.Spout):
    """Row n is due n / rate seconds after the moment written in a file, and is stamped so however late it is read.

    Another partition gives `keys` keys at once, all in one window an hour ahead, which therefore stay in state.
    """

    schema = pa.schema({"key": pa.int64(), "ts": pa.int64()})

    def __init__(self, clock: Path, rate: float, keys: int, faster_after_seconds: float = float("inf")) -> None:
        self.clock, self.rate, self.keys, self.faster_after_seconds = clock, rate, keys, faster_after_seconds

    def partitions(self) -> list[str]:
        return ["paced", "keys"] if self.keys else ["paced"]

    def open(self, partition: str, position: int | None) -> sg.Partition:
        return (_Paced if partition == "paced" else _Keys)(self, position or 0)


class _Keys(sg.Partition):
    def __init__(self, spout: Paced, at: int) -> None:
        self.spout, self.at = spout, at
        self.ahead_ms = round(time.time() * 1000) + _FAR_AHEAD_MS

    def poll(self, max_bytes: int) -> pa.RecordBatch | None:
        keys = pa.arange(self.at, min(self.spout.keys, self.at + max_bytes // 16))
        self.at += len(keys)
        return pa.record_batch({"key": keys, "ts": pa.repeat(self.ahead_ms, len(keys))})

    def position(self) -> int:
        return self.at

    def finished(self) -> bool:
        return self.at >= self.spout.keys


class _Paced(_Keys):
    def poll(self, max_bytes: int) -> pa.RecordBatch | None:
        rows = np.arange(self.at, self.at + min(self.lag(), max_bytes // 16))
        if not len(rows):
            return None
        self.at += len(rows)
        times_ms = (1000 * (self._started() + rows / self.spout.rate)).astype(np.int64)
        return pa.record_batch({"key": rows * 7919 % max(self.spout.keys, 1000), "ts": times_ms})

    def lag(self) -> int:
        seconds = time.time() - self._started()
        return max(
            0, int(self.spout.rate * (seconds + 3 * max(0, seconds - self.spout.faster_after_seconds))) - self.at
        )

    def finished(self) -> bool:
        return False

    def _started(self) -> float:
        return float(self.spout.clock.read_text() or time.time() + 1) if self.spout.clock.exists() else time.time() + 1


class Count(sg.Bolt):
    """Counts each key's rows in keyed state, and passes them on."""

    movable = True

    def open(self, ctx: sg.Context) -> None:
        self.counts = ctx.state.keyed("counts", pa.schema({"rows": pa.int64()}))

    def process(self, batch: pa.RecordBatch, out: sg.Collector) -> None:
        self.counts.put(batch, {"rows": pc.add(self.counts.get(batch)["rows"].fill_null(0), 1)})
        out.emit(batch)


class Wait(sg.Bolt):
    """As if it asked a service about each row."""

    movable = True

    def process(self, batch: pa.RecordBatch, out: sg.Collector) -> None:
        time.sleep(batch.num_rows * 50e-6)
        out.emit(batch)


class Stopwatch(sg.Sink):
    """Notes when each batch came, and how long its oldest row had been due."""

    def __init__(self, log: Path, column: str) -> None:
        self.log, self.column = log, column

    def write(self, batch: pa.RecordBatch) -> None:
        now, due_ms = time.time(), pc.min(batch[self.column].cast(pa.int64())).as_py()
        with self.log.open("a") as file:
            print(now, now * 1000 - due_ms, file=file)


def _build(state: str, work: Path, keys: int, tasks: int) -> sg.Topology:
    topology = sg.Topology("rebalanced", latency="20ms")
    spout = Paced(work / "clock", _ROWS_PER_SECOND, keys)
    rows = topology.spout("rows", spout, event_time="ts", max_delay="0s", parallelism=1)
    if state == "a user's bolt":
        counted = topology.bolt("count", Count(), rows.fields_grouping("key"), parallelism=tasks)
        counted.sink("out", Stopwatch(work / "log", "ts"))
    else:
        windows = rows.key_by("key").window(sg.tumbling("10ms"), parallelism=tasks)
        windows.aggregate(rows=sg.count()).named("count").sink("out", Stopwatch(work / "log", "window_end"))
    return topology


@contextlib.contextmanager
def _folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="streamgpu-benchmark-") as work:
        yield Path(work)


def _places() -> Iterator[tuple[str, dict[str, object]]]:
    yield "one process", {}
    with two_nodes() as address:  # They outlive each job, so that a restore does not include starting Ray.
        yield "two Ray nodes", {"cluster": address}


def _worst_ms(work: Path, since: float) -> float:
    time.sleep(_CALM_SECONDS)
    log = np.loadtxt((work / "log").read_text().splitlines()[:-1])
    return float(log[log[:, 0] >= since, 1].max())


def _delays(state: str, keys: int, rounds: int, cluster: dict[str, object]) -> str:
    with _folder() as work:
        options = {"checkpoint": work / "state", "checkpoint_interval": "1h", "autoscale": False, **cluster}
        job = _build(state, work, keys, 2).start(**options)
        while job.metrics()["rows_read"] < keys:
            time.sleep(0.1)
        (work / "clock").write_text(str(time.time() + 0.1))
        for tasks in 4, 2:  # The first move compiles its kernels beforehand, on the same two cores.
            job.rebalance({"count": tasks})
        time.sleep(_CALM_SECONDS)
        calm, live, took = _worst_ms(work, time.time()), [], []
        for tasks in (4, 2) * rounds:
            started = time.time()
            job.rebalance({"count": tasks})
            took.append(time.time() - started)
            live.append(_worst_ms(work, started))
        started = time.time()
        job.stop()
        job = _build(state, work, keys, 4).start(**options)
        restart = _worst_ms(work, started)
        job.stop()
    verdict = "met" if max(live) <= _TARGET_MS else "MISSED"
    figures = (
        f"{calm:.0f} | {statistics.median(live):.0f} | {max(live):.0f} ({verdict}) | {statistics.median(took):.2f}"
    )
    return f"{figures} | {restart:.0f}"


def delay(keys: int, rounds: int) -> None:
    print(f"\nThe longest delay of any row in ms, with {keys:,} keys and {_ROWS_PER_SECOND:,} rows a second,")
    print(f"over {2 * rounds} changes between 2 and 4 tasks (target: {_TARGET_MS})\n")
    print("| State | Where | Undisturbed | Live, median | Live, worst | Seconds a change | Stop and restore |")
    print("| --- " * 7 + "|")
    for where, cluster in _places():
        for state in "a window aggregate", "a user's bolt":
            print(f"| {state} | {where} | {_delays(state, keys, rounds, cluster)} |", flush=True)


def sizing(seconds: float) -> None:
    step_seconds, rate = 10, 14_000  # One task is 70% busy before the step.
    print(f"\nA bolt that waits 50 us a row; {rate:,} rows a second, and four times that after {step_seconds} s\n")
    print("| Where | Decisions | Tasks after each | Backlog cleared after, s |\n" + "| --- " * 4 + "|")
    for where, cluster in _places():
        with _folder() as work:
            topology = sg.Topology("sized")
            rows = topology.spout("rows", Paced(work / "clock", rate, 0, step_seconds))
            topology.bolt("wait", Wait(), rows).sink("out", Stopwatch(work / "log", "ts"))
            job = topology.start(**cluster)
            (work / "clock").write_text(str(started := time.time()))
            behind_at = 0.0
            while (now := time.time() - started) < step_seconds + seconds:
                due = rate * (now + 3 * max(0, now - step_seconds))
                behind_at = now if due - job.metrics()["rows_written"] > 4 * rate else behind_at
                time.sleep(0.2)
            sizes = [move["tasks"]["wait"] for move in job.metrics()["rebalances"]]
            job.stop()
        cleared = f"{behind_at - step_seconds:.0f}" if now - behind_at > 1 else "never"
        verdict = "met" if 1 <= len(sizes) <= 3 and cleared != "never" else "MISSED"
        print(f"| {where} | {len(sizes)} ({verdict}) | {', '.join(map(str, sizes))} | {cleared} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rebalance", description=__doc__)
    parser.add_argument("parts", nargs="*", default=["delay", "sizing"])
    parser.add_argument("--keys", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=50, help="how long sizing is watched after the step")
    arguments = parser.parse_args()
    isolate_this_command()
    if "delay" in arguments.parts:
        delay(arguments.keys, arguments.rounds)
    if "sizing" in arguments.parts:
        sizing(arguments.seconds)


if __name__ == "__main__":
    main()
