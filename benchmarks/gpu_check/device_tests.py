"""Runs the device tests on "cuda", and reports each one's outcome as it ends."""

import importlib.util
import os
import re
from collections.abc import Sequence
from pathlib import Path

import pytest

from benchmarks.gpu_check import findings

MARKS = "device and not kafka"
_TEST_SECONDS = 120
"""So that one test that hangs does not cost the others of its process."""
_TAKES_A_DEVICE = re.compile(r"\bdevice_name\b|\bmark\.device\b|def \w+\([^)]*\bstream\b")

_EXPECTED_SKIPS = (
    # The package is what is compared with, or makes the input.
    ("tests/", "could not import 'fastavro"),
    ("tests/", "could not import 'confluent_kafka"),
    ("tests/sql/", "could not import 'duckdb'"),
    ("tests/", "could not import 'sqlglot'"),
    ("tests/", "the public data sets are not in"),
)
"""The start of a test's id, and a part of its reason."""
_EXPECTED_IF_EMULATED = ("tests/", "needs a real GPU")


def files() -> list[str]:
    """Return the files that may have a device test. The others need packages that a GPU host lacks."""
    return [str(path) for path in sorted(Path("tests").rglob("test_*.py")) if _TAKES_A_DEVICE.search(path.read_text())]


def run(arguments: Sequence[str], *, processes: int, emulated: bool, device: str = "cuda") -> None:
    """`arguments` are pytest's, and choose the tests."""
    # A host made for machine learning has many plugins of its own, some of which import a framework.
    os.environ |= {"STREAMGPU_TEST_DEVICES": device, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    options = [
        "-m",
        MARKS,
        "-p",
        "no:cacheprovider",
        "-q",
        "-rfEs",
        "--durations=20",
        "--continue-on-collection-errors",
    ]
    if importlib.util.find_spec("pytest_timeout"):
        options += ["-p", "pytest_timeout", f"--timeout={_TEST_SECONDS}"]
    if processes > 1 and importlib.util.find_spec("xdist"):
        options += ["-p", "xdist.plugin", f"--numprocesses={processes}", "--dist=loadgroup"]
    status = pytest.main([*options, *arguments], plugins=[_Reporter(emulated)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):  # A failed test has been reported.
        findings.failed("pytest", f"it ended with {getattr(status, 'name', status)}")


class _Reporter:
    """A pytest plugin."""

    def __init__(self, emulated: bool) -> None:
        self._expected = (*_EXPECTED_SKIPS, *([_EXPECTED_IF_EMULATED] if emulated else []))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._note_trouble(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._note_trouble(report)
        if report.passed and report.when == "call":
            findings.passed(report.nodeid)

    def _note_trouble(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            findings.failed(report.nodeid, crash.message if crash else report.longreprtext.strip().rpartition("\n")[2])
        elif report.skipped:
            reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "it is marked as expected to fail"
            expected = any(report.nodeid.startswith(start) and part in reason for start, part in self._expected)
            findings.skipped(report.nodeid, reason.removeprefix("Skipped: "), expected=expected)
