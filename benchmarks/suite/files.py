"""The rows that read the reference job's input from a file."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.suite import processes
from benchmarks.suite.answers import read_answer, result_files
from benchmarks.suite.bench import RATE, Bench, Case, Rates, against, note, warm
from benchmarks.suite.bids import Bids
from benchmarks.suite.engines import BYTEWAX, CHDB, DUCKDB, FLINK, OURS, PATHWAY, SPARK, STORM, Engine
from benchmarks.suite.figures import Figure

REFERENCE = "Reference job, from a file"
SMALL, LARGE = 2_000_000, 20_000_000
_SIZES = {
    **dict.fromkeys(["flink", "spark", "storm"], (1_000_000, 10_000_000)),
    **dict.fromkeys(["bytewax", "pathway"], (200_000, 1_000_000)),
}
"""Slower engines get fewer events."""
_MANY_THREADS = 16
_START_EVENTS = 150_000  # The first full window closes at about this event.


def file(bench: Bench) -> Iterator[Figure]:
    results = _reference(bench, DUCKDB, CHDB, FLINK, BYTEWAX)
    yield from against(REFERENCE, results, {"duckdb": 4, "chdb": 4, "flink": 15, "bytewax": 50})


def memory(bench: Bench) -> Iterator[Figure]:
    cases = [bench.case(engine, Bids(bench.size(LARGE // 2))) for engine in bench.wanted(FLINK)]
    bench.run(cases[0])  # Fills the kernel cache.
    ours, *flink = map(
        list, zip(*([bench.run(case).peak_mb for case in cases] for _ in range(bench.rounds(3))), strict=True)
    )
    beside = (FLINK.title, flink[0], 0.25) if flink else ()
    yield Figure("Peak memory on the reference job", "MB", ours, *beside, at_most=True)


def others(bench: Bench) -> Iterator[Figure]:
    yield from against(REFERENCE, _reference(bench, SPARK, STORM, PATHWAY), {})


def shuffled(bench: Bench) -> Iterator[Figure]:
    yield from _variation(bench, "With shuffled key order and spaces", Bids(LARGE // 2, shuffled=True), 3)


def strings(bench: Bench) -> Iterator[Figure]:
    yield from _variation(bench, "With string keys and float values", Bids(LARGE // 2, textual=True), 3)


def keys(bench: Bench) -> Iterator[Figure]:
    """All its bids fall in one window, and those that are kept have 5 million of the 5.25 million keys."""
    yield from _variation(bench, "With 5 M live keys", Bids(LARGE, keys=5_250_000, per_ms=2500), 1.5)


def threads(bench: Bench) -> Iterator[Figure]:
    pairs = [
        tuple(case.but(threads=count) for case in bench.pair(engine, Bids(LARGE), SMALL))
        for engine in bench.wanted(DUCKDB)
        for count in (1, 2)
    ]
    results = bench.race(pairs, 3)
    ours, *duckdb = (
        [with_two / with_one for with_one, with_two in zip(one.per_second, two.per_second, strict=True)]
        for one, two in zip(results[::2], results[1::2], strict=True)
    )
    beside = (DUCKDB.title, duckdb[0], 1) if duckdb else ()
    yield Figure("Two threads against one, wall clock", "gain", ours, *beside)


def tasks(bench: Bench) -> Iterator[Figure]:
    """The plan of a large machine, on however few cores this one has.

    More tasks add Python to each batch. They also cost something once, in page faults and in their own recordings,
    which only the figures of the whole process show.
    """
    plain = bench.pair(OURS, Bids(LARGE), SMALL)
    results = bench.race([tuple(case.but(threads=_MANY_THREADS) for case in plain), plain], 5)
    many, one = ([1000 / rate for rate in each.per_cpu_second] for each in results)
    work, beside = f"Planned for {_MANY_THREADS} threads", "Itself with one thread"
    yield Figure(work, "ns of CPU an event", many, beside, one, 1.3, at_most=True)
    many, one = ([cost.cpu_seconds for cost in each.large_runs] for each in results)
    yield Figure(f"{work}, whole process", "s of CPU", many, beside, one, 1.3, at_most=True)
    many, one = ([cost.peak_mb for cost in each.large_runs] for each in results)
    yield Figure(f"{work}, peak memory", "MB", many, beside, one, at_most=True)


def checkpoints(bench: Bench) -> Iterator[Figure]:
    plain = bench.pair(OURS, Bids(LARGE), SMALL)
    saving, none = bench.race([tuple(case.but(checkpoints=True) for case in plain), plain], 5)
    work = "With a checkpoint every second"
    yield Figure(work, RATE, saving.per_cpu_second, "Itself with none", none.per_cpu_second, 0.91)


def start(bench: Bench) -> Iterator[Figure]:
    ours, *flink = (bench.case(engine, Bids(_START_EVENTS)) for engine in bench.wanted(FLINK))
    bench.run(ours)  # Writes Python's bytecode, so that only the kernels are cold.
    cold, again, theirs = [], [], []
    for _ in range(bench.rounds(3)):
        with tempfile.TemporaryDirectory(dir=bench.work) as cache:
            for seconds in (cold, again):
                seconds.append(_first_result(bench, ours, {"STREAMGPU_CACHE": cache}))
        theirs += [_first_result(bench, case, {}) for case in flink]
    for state, seconds, target in ("warm", again, 0.2), ("cold", cold, 1):
        beside = (FLINK.title, theirs, target) if flink else ()
        yield Figure(f"Start to first result, {state} kernel cache", "s", seconds, *beside, at_most=True)


def _first_result(bench: Bench, case: Case, environment: dict[str, str]) -> float:
    """Up to the moment that a file of results got its final name, so that shutting down is left out."""
    warm(Path(case.task.source))
    with bench.placed(case.task) as task:
        cost = processes.run([*case.engine.program(), *case.engine.arguments(task)], environment)
        seconds = min(file.stat().st_ctime for file in result_files(Path(task.out))) - cost.began
        case.check(read_answer(Path(task.out)))
    note(f"  {case.engine.title}: {seconds:.2f} s")
    return seconds


def _reference(bench: Bench, *peers: Engine) -> list[Rates]:
    sizes = {engine: _SIZES.get(engine.name, (SMALL, LARGE)) for engine in bench.wanted(*peers)}
    return bench.race([bench.pair(engine, Bids(large), small) for engine, (small, large) in sizes.items()], 3)


def _variation(bench: Bench, work: str, bids: Bids, target: float) -> Iterator[Figure]:
    pairs = [bench.pair(engine, bids, bids.events // 10) for engine in bench.wanted(DUCKDB, CHDB)]
    yield from against(work, bench.race(pairs, 3), {"duckdb": target, "chdb": target})
