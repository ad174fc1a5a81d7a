"""MATCH_RECOGNIZE beside Flink, from the very scripts that Flink runs, on Nexmark's bids.

A query's first run has all its rows compared with Flink's. The later runs only count their rows, and the counts are
compared.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.jobs.flink.patterns import PATTERNS
from benchmarks.suite import processes
from benchmarks.suite.bench import Bench, against, note, rates, warm
from benchmarks.suite.engines import ROOMY_FLINK, Engine
from benchmarks.suite.figures import Figure
from benchmarks.suite.nexmark import FROM_SQL, nexmark_input
from benchmarks.suite.task import Task

_CHECKED, _SMALL, _LARGE = 100_000, 200_000, 1_000_000


def patterns(bench: Bench) -> Iterator[Figure]:
    inputs = [nexmark_input(bench, bench.size(events)) for events in (_CHECKED, _SMALL, _LARGE)]
    racers = [FROM_SQL, *bench.wanted(ROOMY_FLINK)[1:]]
    with ExitStack() as stack:
        engines = {each: stack.enter_context(processes.started(each.program())) for each in racers}

        def run(task: Task, keep_rows: bool = False) -> list[processes.Cost]:
            """Give the task to each engine in turn, and check that they agree."""
            costs, answers = [], []
            for engine, process in engines.items():
                with bench.placed(dataclasses.replace(task, keep_rows=keep_rows)) as placed:
                    warm(Path(task.source, "bid.jsonl"))
                    cost, count = process.ask(*engine.arguments(placed))
                    answers.append(_rows(engine, placed) if keep_rows else count)
                costs.append(cost)
                note(f"  {engine.title}, {task.events:,} events: {cost.cpu_seconds:.2f} s of CPU")
            if not answers[0] or answers[0] != answers[-1]:
                raise RuntimeError(f"The engines differ, or find nothing, on {task.events:,} events: {_tell(answers)}")
            return costs

        for query, title in enumerate(PATTERNS):
            note(f"Patterns: {title}")
            checked, small, large = (dataclasses.replace(each, job="patterns", query=query) for each in inputs)
            run(checked, keep_rows=True)
            run(small)  # Or the JVM's compiling would fall on the small run, and flatter its rate.
            rounds = [(run(small), run(large)) for _ in range(bench.rounds(1))]
            results = [
                rates(engine, large.events - small.events, *([each[size][at] for each in rounds] for size in (0, 1)))
                for at, engine in enumerate(engines)
            ]
            yield from against(f"Patterns: {title}", results, {"flink": 10})


def _rows(engine: Engine, task: Task) -> list[str]:
    """As Flink's sink writes them. Every column is an integer or a string."""
    if engine is ROOMY_FLINK:
        return sorted(Path(task.out, "rows.tsv").read_text().splitlines())
    rows = pq.read_table(Path(task.out, "rows.parquet")).to_pylist()
    return sorted("\t".join(map(str, [1, *row.values()])) for row in rows)


def _tell(answers: list[list[str]] | list[int]) -> str:
    ours, theirs = answers[0], answers[-1]
    if isinstance(ours, int):
        return f"{ours:,} rows here, and {theirs:,} in Flink."
    return f"only here {sorted(set(ours) - set(theirs))[:3]}, and only in Flink {sorted(set(theirs) - set(ours))[:3]}."
