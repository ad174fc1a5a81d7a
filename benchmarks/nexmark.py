"""Every Nexmark query's rate and peak memory, at one size and at ten times that.

python -m benchmarks.nexmark [--events 500000] [--queries 5,7] [--threads 1] [--device cpu]

Each run is a process of its own, which first runs the query on a few events to load its kernels. The rate is of the
whole process's CPU time, less that of making the events, which come as Arrow. The results are taken to the host and
dropped. tests/topologies checks them against DuckDB.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

QUERIES = range(23)
GROWING = {
    3: "every seller and auction",
    6: "ten sales for every seller",
    15: "a day's distinct values",
    16: "a day's distinct values",
    17: "a day's auctions",
    18: "every bidder and auction",
    19: "ten bids for every auction",
}
"""What each query must keep, where that grows with the input."""
_WARM_UP_EVENTS = 200_000
"""Enough for windows to close and state to be swept, which load kernels of their own."""


def measure(query: int, events: int, threads: int, device: str) -> dict[str, float]:
    import streamgpu as sg
    from streamgpu.topologies.nexmark.events import Events
    from streamgpu.topologies.nexmark.job import connect

    class Dropping(sg.Sink):
        def write(self, batch: object) -> None:
            pass

    connect(query, Events(min(events, _WARM_UP_EVENTS)), Dropping()).run(threads=threads, device=device)
    made, making_seconds = Events(events), []
    for spout in made.persons, made.auctions, made.bids:
        spout.make = _timed(spout.make, making_seconds)
    topology, started = connect(query, made, Dropping()), time.process_time()
    topology.run(threads=threads, device=device)
    cpu_seconds = time.process_time() - started - sum(making_seconds)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {"per_cpu_second": events / cpu_seconds, "peak_mb": peak_bytes / 1e6}


def _timed(make: Callable[[Any], Any], seconds: list[float]) -> Callable[[Any], Any]:
    def timed(numbers: Any) -> Any:
        started = time.thread_time()
        batch = make(numbers)
        seconds.append(time.thread_time() - started)
        return batch

    return timed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--events", type=int, default=500_000, help="the smaller size")
    parser.add_argument("--queries", type=lambda text: [int(each) for each in text.split(",")], default=QUERIES)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--one", type=int, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one is not None:
        print(json.dumps(measure(given.one, given.events, given.threads, given.device)))
        return

    sizes = given.events, 10 * given.events
    print(f"{sizes[0]:,} and {sizes[1]:,} events, threads={given.threads}, device={given.device}\n")
    print("| Query | M events per CPU-second | at 10x | Peak MB | at 10x | State that grows |")
    print("| --- |" + " ---: |" * 4 + " --- |")
    for query in given.queries:
        small, large = (_in_a_process(query, events, given.threads, given.device) for events in sizes)
        rates = [f"{run['per_cpu_second'] / 1e6:.1f}" for run in (small, large)]
        peaks = [f"{run['peak_mb']:.0f}" for run in (small, large)]
        print(f"| q{query} | {' | '.join(rates + peaks)} | {GROWING.get(query, '')} |", flush=True)


def _in_a_process(query: int, events: int, threads: int, device: str) -> dict[str, float]:
    """This process imports nothing large, since a child's peak memory starts at that of its parent."""
    flags = f"--one={query}", f"--events={events}", f"--threads={threads}", f"--device={device}"
    command = [sys.executable, "-m", "benchmarks.nexmark", *flags]
    return json.loads(subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, check=True).stdout)


if __name__ == "__main__":
    main()
