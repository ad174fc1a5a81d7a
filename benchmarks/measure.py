"""Runs contenders as processes, in turn, and checks every run's output."""

import hashlib
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_ROOT = Path(__file__).parents[1]
_COLUMNS = ["window_start", "auction", "bids", "total", "top"]
# A child's peak memory starts at that of its parent, so contenders are started by a process that holds nothing.
_LAUNCHER = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Input:
    events: int
    source: str
    answer: str
    """The fingerprint of the right output."""
    servers: str | None = None


@dataclass(frozen=True)
class Run:
    wall_seconds: float
    cpu_seconds: float
    peak_mb: float


@dataclass(frozen=True)
class Result:
    """Medians. Rates are marginal, between the small input and the large one, so they leave start-up out."""

    per_cpu_second: float
    per_second: float
    small_peak_mb: float
    large_peak_mb: float


def run(name: str, source: str, threads: int, work: Path, *servers: str, cache: Path | None = None) -> tuple[Run, str]:
    """Return the cost, that of its child processes included, and the output's fingerprint."""
    out = work / "out"
    shutil.rmtree(out, ignore_errors=True)
    contender = [sys.executable, "-m", "benchmarks.contenders", name, source, str(out), str(threads), *servers]
    environment = os.environ | ({"STREAMGPU_CACHE": str(cache)} if cache else {})
    command = [sys.executable, "-S", "-c", _LAUNCHER, *contender]
    printed = subprocess.run(command, cwd=_ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return Run(*map(float, printed.split()[-3:])), _fingerprint(out / "auctions")


def checked_run(name: str, input: Input, threads: int, work: Path, cache: Path | None = None) -> Run:
    cost, answer = run(name, input.source, threads, work, *filter(None, [input.servers]), cache=cache)
    if answer != input.answer:
        raise SystemExit(f"{name} on {threads} threads gave a wrong answer for {input.events:,} events")
    return cost


def compare(
    entrants: Sequence[tuple[str, int]], small: Input, large: Input, rounds: int, work: Path
) -> Mapping[tuple[str, int], Result]:
    """An entrant is a contender and its threads. They take turns, so that a noisy minute falls on all alike."""
    runs: dict[tuple[str, int, Input], list[Run]] = {}
    for name, threads in entrants:
        checked_run(name, small, threads, work)  # Warms the kernel cache and the page cache.
    started = time.monotonic()
    for number in range(rounds):
        for input in (small, large):
            for name, threads in entrants:
                runs.setdefault((name, threads, input), []).append(checked_run(name, input, threads, work))
        print(f"  round {number + 1} of {rounds}, {time.monotonic() - started:.0f} s", file=sys.stderr)

    def result(name: str, threads: int) -> Result:
        low, high = (_median(runs[name, threads, input]) for input in (small, large))
        events = large.events - small.events
        cpu_seconds, wall_seconds = high.cpu_seconds - low.cpu_seconds, high.wall_seconds - low.wall_seconds
        return Result(events / cpu_seconds, events / wall_seconds, low.peak_mb, high.peak_mb)

    return {entrant: result(*entrant) for entrant in entrants}


def _median(runs: Sequence[Run]) -> Run:
    return Run(*(statistics.median(values) for values in zip(*(vars(each).values() for each in runs), strict=True)))


def _fingerprint(folder: Path) -> str:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pq.read_table(folder, columns=_COLUMNS).cast(pa.schema(dict.fromkeys(_COLUMNS, pa.int64())))
    table = table.sort_by([("window_start", "ascending"), ("auction", "ascending")])
    return hashlib.sha256(b"".join(column.to_numpy().tobytes() for column in table.columns)).hexdigest()
