"""Runs an engine as a process, and finds what that cost."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.suite.environments import ROOT

_TASK_SECONDS = 600
"""An engine that takes longer over one task is taken to hang."""
_QUIET = {"AWS_EC2_METADATA_DISABLED": "true", "SPARK_LOCAL_IP": "127.0.0.1"}
# A child's peak memory starts at that of its parent, so an engine is started by a process that holds nothing.
_LAUNCHER = """
import os, sys, time
began, started = time.time(), time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
if not status:
    print("\\ntree", time.perf_counter() - started, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6, began)
"""


@dataclass(frozen=True)
class Cost:
    wall_seconds: float
    cpu_seconds: float
    peak_mb: float = 0.0
    """Of the largest process."""
    began: float = 0.0
    """In seconds since the epoch."""


class Running:
    """A process, with all that it starts."""

    def __init__(self, process: subprocess.Popen[str], log: Path) -> None:
        self._process, self._log = process, log

    def ask(self, line: str) -> tuple[Cost, int]:
        """Give a task to an engine that takes them from its input. Return the cost and the count of rows."""
        print(line, file=self._process.stdin, flush=True)
        wall_seconds, cpu_seconds, rows = self.reply("cost")
        return Cost(wall_seconds, cpu_seconds), int(rows)

    def reply(self, word: str) -> list[float]:
        watchdog = threading.Timer(_TASK_SECONDS, _kill, [self._process])
        watchdog.start()
        try:
            for line in self._process.stdout:
                if line.startswith(f"{word} "):
                    return [float(number) for number in line.split()[1:]]
        finally:
            watchdog.cancel()
        raise self._failure()

    def check_alive(self) -> None:
        if self._process.poll() is not None:
            raise self._failure()

    def cpu_seconds(self) -> float:
        """So far, of the processes in its group. Linux only."""
        self.check_alive()
        ticks = 0
        for file in Path("/proc").glob("[0-9]*/stat"):
            with suppress(FileNotFoundError, ProcessLookupError):
                fields = file.read_text().rpartition(")")[2].split()
                ticks += sum(map(int, fields[11:15])) if int(fields[2]) == self._process.pid else 0
        return ticks / os.sysconf("SC_CLK_TCK")

    def _failure(self) -> RuntimeError:
        log = self._log.read_text(errors="replace")[-8000:]
        return RuntimeError(f"An engine ended, or ran for {_TASK_SECONDS} s, without finishing its task:\n{log}")


def _kill(process: subprocess.Popen[str]) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for a group that has ended.
        os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def started(command: Sequence[str], environment: Mapping[str, str] | None = None) -> Iterator[Running]:
    settings = os.environ | _QUIET | dict(environment or {})
    settings.pop("PYTHONDONTWRITEBYTECODE", None)  # A checkout gets the bytecode that every installed package has.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, cwd=ROOT, env=settings, stderr=log, process_group=0, **pipes) as process,
    ):
        try:
            yield Running(process, Path(log.name))
        finally:
            _kill(process)


def run(command: Sequence[str], environment: Mapping[str, str] | None = None) -> Cost:
    with started([sys.executable, "-S", "-c", _LAUNCHER, *command], environment) as launcher:
        return Cost(*launcher.reply("tree"))


def wait_until(ready: Callable[[], bool], engine: Running, what: str) -> None:
    deadline = time.monotonic() + _TASK_SECONDS
    while not ready():
        engine.check_alive()
        if time.monotonic() > deadline:
            raise RuntimeError(f"Gave up waiting for {what}.")
        time.sleep(0.05)
