"""Runs a command under NVIDIA's compute-sanitizer, or under its profiler, ncu."""

import csv
import os
import shutil
import subprocess
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

_TOOLKIT = "/usr/local/cuda/bin"
_METRICS = {
    "gpu__time_duration.sum": "nanoseconds",
    "smsp__inst_executed.sum": "warp instructions",
    "lts__t_sectors.sum": "L2 sectors",
    "dram__bytes.sum": "bytes of device memory",
}
_MOST_LAUNCHES = 100
_CLEAN_SUMMARIES = {
    "memcheck": "ERROR SUMMARY: 0 errors",
    "synccheck": "ERROR SUMMARY: 0 errors",
    "racecheck": "RACECHECK SUMMARY: 0 hazards",
}


def find(tool: str) -> str | None:
    return shutil.which(tool, path=os.pathsep.join([os.environ.get("PATH", ""), _TOOLKIT]))


def sanitize(tool: str, command: Sequence[str]) -> None:
    """Raise unless the command succeeds under each of the sanitizer's checks, and none finds anything."""
    for check, clean in _CLEAN_SUMMARIES.items():
        # The engine acts on some errors of the driver, such as a refused green context, so those are not faults.
        report = _under([tool, "--tool", check, "--report-api-errors", "no", "--error-exitcode", "1"], command)
        if clean not in report:
            raise RuntimeError(f"{check} gave no clean summary: {_gist(report)}")


def profile(tool: str, command: Sequence[str]) -> dict[str, dict[str, float]]:
    """Return each kernel's counters, added up over its launches among the command's first."""
    # By default ncu locks the GPU's clocks, which a rented machine may not allow.
    options = ["--clock-control", "none", "--launch-count", str(_MOST_LAUNCHES), "--metrics", ",".join(_METRICS)]
    report = _under([tool, *options, "--csv", "--print-units", "base"], command)
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for row in csv.DictReader(line for line in report.splitlines() if line.startswith('"')):
        if (counter := _METRICS.get(row["Metric Name"])) and row["Metric Value"] != "n/a":
            totals[row["Kernel Name"]][counter] += float(row["Metric Value"].replace(",", ""))
            totals[row["Kernel Name"]]["launches"] += counter == "nanoseconds"
    if not totals:
        raise RuntimeError(f"ncu measured no kernel: {_gist(report)}")
    return {kernel: dict(counters) for kernel, counters in totals.items()}


def _under(tool: Sequence[str], command: Sequence[str]) -> str:
    """Return the tool's report. It leaves the command's children alone, since they are only compilers."""
    with tempfile.TemporaryDirectory() as folder:
        (log := Path(folder, "report")).touch()
        options = ["--target-processes", "application-only", "--log-file", str(log)]
        # In other locales ncu writes a decimal comma.
        status = subprocess.run([*tool, *options, *command], env=os.environ | {"LC_ALL": "C.UTF-8"}).returncode
        print(report := log.read_text(errors="replace"))
    if status:
        raise RuntimeError(f"{Path(tool[0]).name} ended with status {status}: {_gist(report)}")
    return report


def _gist(report: str) -> str:
    return " ".join(report.replace("=========", "").split())[:300] or "its report is empty"
