"""What the rows share: inputs with their right answers, checked runs, and taking turns."""

import dataclasses
import json
import math
import statistics
import sys
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow.compute as pc

from benchmarks.suite import answers, processes
from benchmarks.suite.answers import Answer, check, read_answer
from benchmarks.suite.bids import Bids
from benchmarks.suite.engines import ORACLE, OURS, Engine
from benchmarks.suite.environments import JOBS
from benchmarks.suite.figures import Figure
from benchmarks.suite.processes import Cost
from benchmarks.suite.records import Records
from benchmarks.suite.task import Task
from streamgpu.devices.cpu import core_count

RATE = "M events per CPU-second"
_ANSWERS_VERSION = zlib.crc32(Path(answers.__file__).read_bytes() + (JOBS / "duckdb.py").read_bytes())
"""Answers are kept from one command to the next, until the oracle or the hash of rows changes."""


@contextmanager
def _in_files(task: Task) -> Iterator[tuple[Task, Callable[[], Answer]]]:
    yield task, lambda: read_answer(Path(task.out))


@dataclass(frozen=True)
class Case:
    """A task for an engine, and its right answer."""

    engine: Engine
    input: object
    """What `task` reads. Only `Bids` go to an engine that leaves windows open."""
    task: Task
    answer: Answer
    output: Callable[[Task], AbstractContextManager[tuple[Task, Callable[[], Answer]]]] = _in_files
    """Makes a place for one run's results. It gives the task that writes there, and a function that reads them."""

    def but(self, **changes: object) -> "Case":
        return dataclasses.replace(self, task=dataclasses.replace(self.task, **changes))

    def check(self, found: Answer) -> None:
        who = f"{self.engine.title}, on {self.input},"
        check(who, found, self.answer, self.input.end_ms if self.engine.leaves_windows_open else None)


@dataclass(frozen=True)
class Rates:
    """One for each round, in millions. They are marginal, between the small input and the large one."""

    engine: Engine
    per_cpu_second: list[float]
    per_second: list[float]
    large_runs: Sequence[Cost] = ()
    """What each run of the large input cost in all."""


@dataclass(frozen=True)
class Bench:
    inputs: Path
    """Where inputs and their answers are kept, from one command to the next."""
    work: Path
    peers: Collection[str]
    queries: Collection[int]
    scale: float = 1.0
    fixed_rounds: int | None = None
    device: str = "cuda"
    """For the row `gpu`."""

    def size(self, events: int) -> int:
        return max(1000, round(events * self.scale))

    def rounds(self, usual: int) -> int:
        return self.fixed_rounds or usual

    def wanted(self, *engines: Engine) -> list[Engine]:
        """Ours, and those of the peers that were asked for."""
        return [OURS, *(engine for engine in engines if engine.name in self.peers)]

    @contextmanager
    def placed(self, task: Task) -> Iterator[Task]:
        """Give it an empty folder, until the end of the block."""
        # A resident Flink may still be shutting its cluster down in there. What is left goes with `work`.
        with tempfile.TemporaryDirectory(dir=self.work, prefix="run", ignore_cleanup_errors=True) as out:
            yield dataclasses.replace(task, out=out)

    def file(self, records: Records) -> Path:
        first_lines = next(records.lines())[:100].to_pylist()  # So that a changed generator gets a new file.
        version = zlib.crc32(repr((records, first_lines)).encode())
        path = self.inputs / f"{type(records).__name__.lower()}-{records.events}-{version:08x}{records.suffix}"
        if not path.exists():
            note(f"Writing {path}")
            with path.with_suffix(".partial").open("wb") as file:
                for lines in records.lines():
                    file.write(lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()])
            path.with_suffix(".partial").rename(path)
        return path

    def case(self, engine: Engine, records: Records, job: str = "windows") -> Case:
        file, columns = self.file(records), records.columns if isinstance(records, Bids) else {}
        task = Task(job, str(file), records.events, columns | ({"bidder": "BIGINT"} if job == "relay" else {}))
        kept = file.with_suffix(f".{job}.{_ANSWERS_VERSION:08x}.json")
        if not kept.exists():
            with self.placed(dataclasses.replace(task, threads=core_count())) as placed:
                processes.run([*ORACLE.program(), *ORACLE.arguments(placed)])
                kept.write_text(json.dumps(read_answer(Path(placed.out))))
        answer = {int(key): tuple(sums) for key, sums in json.loads(kept.read_text()).items()}
        return Case(engine, records, task, answer)

    def pair(self, engine: Engine, records: Records, small: int, job: str = "windows") -> tuple[Case, Case]:
        """Its small case and its large one, both scaled."""
        low, high = (dataclasses.replace(records, events=self.size(events)) for events in (small, records.events))
        return self.case(engine, low, job), self.case(engine, high, job)

    def run(self, case: Case, resident: processes.Running | None = None) -> Cost:
        """In a process of its own, unless one is given."""
        if not case.task.servers:
            warm(Path(case.task.source))
        with self.placed(case.task) as task, case.output(task) as (task, answer):
            arguments = case.engine.arguments(task)
            cost = resident.ask(*arguments)[0] if resident else processes.run([*case.engine.program(), *arguments])
            case.check(answer())
        peak = f", {cost.peak_mb:.0f} MB" if cost.peak_mb else ""
        seconds = f"{cost.wall_seconds:.2f} s, {cost.cpu_seconds:.2f} s of CPU"
        note(f"  {case.engine.title}, {case.task.events:,} events: {seconds}{peak}")
        return cost

    def race(self, pairs: Sequence[tuple[Case, Case]], rounds: int) -> list[Rates]:
        """Engines take turns, so that a noisy minute falls on all alike."""
        costs: list[tuple[list[Cost], list[Cost]]] = [([], []) for _ in pairs]
        with ExitStack() as stack:
            residents = {}
            for small, large in pairs:
                if small.engine.resident:
                    residents[small.engine] = stack.enter_context(processes.started(small.engine.program()))
                    self.run(large, residents[small.engine])  # Until its JVM has compiled the hot code.
                elif small.engine is OURS:
                    self.run(small)  # Fills the kernel cache.
            for _ in range(self.rounds(rounds)):
                for size in (0, 1):
                    for pair, spent in zip(pairs, costs, strict=True):
                        spent[size].append(self.run(pair[size], residents.get(pair[size].engine)))
        return [
            rates(small.engine, large.task.events - small.task.events, *spent)
            for (small, large), spent in zip(pairs, costs, strict=True)
        ]


def rates(engine: Engine, further_events: int, small: Sequence[Cost], large: Sequence[Cost]) -> Rates:
    def marginal(seconds: Callable[[Cost], float]) -> list[float]:
        start_up = statistics.median(map(seconds, small))
        further = [seconds(cost) - start_up for cost in large]
        return [further_events / each / 1e6 if each > 0 else math.nan for each in further]  # Lost in the noise.

    per_cpu_second, per_second = marginal(lambda cost: cost.cpu_seconds), marginal(lambda cost: cost.wall_seconds)
    return Rates(engine, per_cpu_second, per_second, large)


def against(work: str, results: Sequence[Rates], targets: Mapping[str, float]) -> Iterator[Figure]:
    """Our rate, which is the first, beside each of the others."""
    ours, *peers = results
    if not peers:
        yield Figure(work, RATE, ours.per_cpu_second)
    for peer in peers:
        target = targets.get(peer.engine.name)
        yield Figure(work, RATE, ours.per_cpu_second, peer.engine.title, peer.per_cpu_second, target)


def warm(path: Path) -> None:
    """Bring a file, or a folder's files, into the page cache. Some machines drop them within a minute of their use."""
    buffer = bytearray(1 << 20)
    for each in path.iterdir() if path.is_dir() else [path]:
        with each.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
