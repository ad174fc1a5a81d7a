"""Measures streamgpu beside its peers, and writes the figures into docs/benchmarks.md. It needs a quiet machine."""

import argparse
import dataclasses
import importlib
import math
import platform
import re
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

from benchmarks.suite import figures, report
from benchmarks.suite.bench import Bench, note
from benchmarks.suite.engines import PEERS
from benchmarks.suite.environments import CACHE, ROOT
from streamgpu.devices.cpu import core_count

_RESULTS, _PAGE = ROOT / "benchmarks" / "results.json", ROOT / "docs" / "benchmarks.md"
_ROWS = {
    **dict.fromkeys(["file", "others", "shuffled", "strings", "keys"], "files"),
    **dict.fromkeys(["kafka", "lz4", "relay"], "kafka"),
    "nexmark": "nexmark",
    "sql": "nexmark",
    "patterns": "patterns",
    **dict.fromkeys(["nested", "log"], "formats"),
    "nearest": "vectors",
    "changes": "changes",
    "cdc": "postgres",
    **dict.fromkeys(["threads", "tasks"], "files"),
    "latency": "latency",
    "small": "small_batches",
    "memory": "files",
    "distinct": "nexmark",
    "start": "files",
    "growth": "growth",
    "partitions": "growth",
    "checkpoints": "files",
    "restore": "long_runs",
    **dict.fromkeys(["increments", "stalls", "lookups"], "running_totals"),
    "spilling": "spilling",
    "soak": "long_runs",
    "gpu": "gpu",
    "host": "gpu_host",
}
"""Each is a function in that module of the suite, which is imported only then: a GPU host has few packages."""
_ON_REQUEST = {"soak", "gpu", "host"}
"""These run only when named, and their figures are only printed."""


def main() -> None:
    given = _arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped."))  # So that engines and the broker end too.
    saving = given.scale == 1 and not given.alone
    machine = _machine()
    measured, failed = [], []
    with tempfile.TemporaryDirectory(prefix="streamgpu-benchmark-") as work:
        # A GPU host may be borrowed, so nothing is left on it.
        inputs = CACHE / "inputs" if given.scale == 1 and "gpu" not in given.rows else Path(work)
        inputs.mkdir(parents=True, exist_ok=True)
        peers = [] if given.alone else given.peers
        bench = Bench(inputs, Path(work), peers, given.queries, given.scale, given.rounds, given.device)
        for row in given.rows:
            started = time.monotonic()
            try:
                for figure in getattr(importlib.import_module(f"benchmarks.suite.{_ROWS[row]}"), row)(bench):
                    measured.append(figure := dataclasses.replace(figure, row=row, machine=machine))
                    note(report.line(figure))
                    if saving and row not in _ON_REQUEST:
                        _save(given.results, figure)
            except Exception:  # One peer that cannot be installed or run must not cost the other rows.
                traceback.print_exc()
                failed.append(row)
            note(f"{row} took {time.monotonic() - started:.0f} s")
    if given.write:
        _write_page(given.results)
    if measured:
        print(f"\n{machine}\n\n{report.table(measured + [e for e in report.summary(measured) if e not in measured])}")
    if failed:
        sys.exit(f"These rows failed, for the reasons above: {' '.join(failed)}")


def _machine() -> str:
    details = Path("/proc/cpuinfo")
    text = details.read_text() if details.exists() else ""
    model = re.search(r"model name\s*: (.*)", text)
    vectors = ", AVX-512" if "avx512bw" in text else ", AVX2" if "avx2" in text else ""
    return f"{core_count()} cores ({model[1] if model else platform.machine()}{vectors})"


def _save(results: Path, figure: figures.Figure) -> None:
    # With --peers, a row may lack the peer that its target is about.
    if (figure.theirs or figure.target) and not math.isnan(figure.value):
        figures.save(results, figure)
        _write_page(results)


def _write_page(results: Path) -> None:
    if results == _RESULTS and (kept := figures.load(results)):
        report.write(_PAGE, sorted(kept, key=lambda figure: list(_ROWS).index(figure.row)))


def _arguments() -> argparse.Namespace:
    peers = [engine.name for engine in PEERS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", help=f"of {', '.join(_ROWS)}; by default all but the last three")
    add("--peers", type=lambda text: text.split(","), default=peers, help=f"only these, of {','.join(peers)}")
    add("--alone", action="store_true", help="only ours: nothing is installed or saved")
    add("--queries", type=lambda text: [*map(int, text.split(","))], default=range(23), help="of Nexmark, as 4,5,6")
    add("--rounds", type=int, help="in place of each row's own number")
    add("--scale", type=float, default=1, help="multiplies the events; nothing is saved unless it is 1")
    add("--device", choices=["cuda", "emulated"], default="cuda", help="for the row gpu; emulated needs a small scale")
    add("--results", type=Path, default=_RESULTS, help="save the figures here, and leave the docs alone")
    add("--write", action="store_true", help="write the docs from the saved figures, and run only the rows named")
    given = parser.parse_args()
    if unknown := (set(given.rows) - set(_ROWS)) | (set(given.peers) - set(peers)):
        parser.error(f"unknown row or peer: {', '.join(sorted(unknown))}")
    if not given.rows and not given.write:
        given.rows = [row for row in _ROWS if row not in _ON_REQUEST]
    return given


if __name__ == "__main__":
    main()
