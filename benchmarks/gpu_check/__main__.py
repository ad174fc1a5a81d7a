"""Checks the CUDA path on this machine's GPU, and writes OUT/verdict.json. It installs nothing and needs no network."""

import argparse
import math
import os
import signal
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_check.verdict import Phase, run_phases

_ROOT = Path(__file__).resolve().parents[2]
_BUDGET_SECONDS = 540
_SECONDS = {"machine": 20, "compile": 60, "tests": 200, "speed": 110, "sanitizer": 60, "profile": 30, "sharing": 30}
"""The phases in their order, with the time that each is sure of. Each is a function of `phases`."""


def main() -> int:
    given = _arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    names = [name for name in _SECONDS if name in given.phases or not given.phases]
    command = [sys.executable, "-m", "benchmarks.gpu_check.phases"]
    phases = [Phase(name, _SECONDS[name], [*command, name, str(given.scale), given.tests]) for name in names]
    whole = len(names) == len(_SECONDS) and given.scale == 1 and not given.tests
    # A host may be borrowed, so nothing stays on it but the output, even from a phase that is killed.
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        out = given.out.resolve()
        environment = _environment(scratch, given.data)
        return 0 if run_phases(phases, out, given.budget, whole=whole, folder=_ROOT, environment=environment) else 1


def _environment(scratch: str, data: Path | None) -> dict[str, str]:
    # With CI set, the tests fail for want of the data sets. Without bytecode, each process compiles the package again.
    unwanted = "CI", "PYTHONDONTWRITEBYTECODE"
    environment = {name: value for name, value in os.environ.items() if name not in unwanted}
    environment.setdefault("STREAMGPU_CACHE", os.path.join(scratch, "kernels"))
    path = os.pathsep.join(filter(None, [str(_ROOT), environment.get("PYTHONPATH")]))
    environment |= {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "TMPDIR": scratch}
    return environment | ({"STREAMGPU_TEST_DATA": str(data.resolve())} if data else {})


def _positive(text: str) -> float:
    if not 0 < (number := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
    return number


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("phases", nargs="*", help=f"of {', '.join(_SECONDS)}; by default all")
    add("--out", type=Path, default=Path("gpu-check"), help="the folder for the verdict and logs (%(default)s)")
    add("--budget", type=_positive, default=_BUDGET_SECONDS, help="seconds for all phases together (%(default)s)")
    add("--tests", default="", metavar="EXPRESSION", help="only the device tests that match, as with pytest -k")
    add("--scale", type=_positive, default=1.0, help="multiplies the jobs' sizes; the emulator needs about 0.0001")
    add("--data", type=Path, help="the public data sets, if they are not in ../shared/data")
    given = parser.parse_args()
    if unknown := sorted(set(given.phases) - set(_SECONDS)):
        parser.error(f"there is no phase {', '.join(unknown)}. There are {', '.join(_SECONDS)}")
    if given.data is not None and not given.data.is_dir():
        parser.error(f"--data {given.data} is not a folder")
    return given


if __name__ == "__main__":
    sys.exit(main())
