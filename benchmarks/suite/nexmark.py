"""Nexmark beside Flink, on the same files of JSON lines.

Each engine is one process that runs every query. A query's first run has all its rows compared with DuckDB's.
The later runs only count their rows, and the counts are compared.
"""

import dataclasses
import statistics
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import duckdb
import pyarrow as pa

from benchmarks.jobs.flink.nexmark import QUERIES
from benchmarks.suite import processes
from benchmarks.suite.bench import RATE, Bench, Rates, against, note, rates, warm
from benchmarks.suite.engines import OURS, ROOMY_FLINK, Engine
from benchmarks.suite.figures import Figure, median
from benchmarks.suite.task import Task
from streamgpu.topologies.nexmark.events import Events
from tests.topologies.nexmark_sql import SQL

_CHECKED, _SMALL, _LARGE = 100_000, 200_000, 2_000_000
_PER_SECOND = 1000
"""Flink's event time is in milliseconds. At this rate no two events tie, so each query has one right answer."""
_OUR_REPEATS = 5
"""Our runs take a tenth of a second, which one page fault storm can double. Flink's take seconds."""
_SESSIONS, _BY_WALL_CLOCK = 11, 12
FROM_SQL = Engine("sql", "streamgpu from SQL", lambda: [sys.executable, "-m", "benchmarks.jobs.ours_sql"])
_DSL = "Itself, from the DSL"
_SIGN = "if(_op = 'insert', 1, -1), * EXCLUDE (_op)"


def nexmark(bench: Bench) -> Iterator[Figure]:
    for query, results in _race(bench, bench.wanted(ROOMY_FLINK), 1, _OUR_REPEATS):
        yield from against(f"q{query}", results, {"flink": 5})


def sql(bench: Bench) -> Iterator[Figure]:
    """Flink's own scripts, run by streamgpu, beside the same queries in the DSL."""
    pairs = {}
    for query, (from_sql, from_dsl) in _race(bench, [FROM_SQL, OURS], 9):
        pairs[query] = median(from_sql.per_cpu_second), median(from_dsl.per_cpu_second)
        note(f"  q{query}: {pairs[query][0]:.2f} from SQL, and {pairs[query][1]:.2f} from the DSL")
    means = [[statistics.geometric_mean(each)] for each in zip(*pairs.values(), strict=True)]
    yield Figure(f"Nexmark from SQL, geometric mean of {len(pairs)} queries", RATE, means[0], _DSL, means[1], 0.9)
    worst = min(pairs, key=lambda query: pairs[query][0] / pairs[query][1])
    yield Figure(
        "Nexmark from SQL, the query that loses most",
        RATE,
        [pairs[worst][0]],
        f"{_DSL}, q{worst}",
        [pairs[worst][1]],
        0.9,
    )


def _race(bench: Bench, racers: Sequence[Engine], rounds: int, repeats: int = 1) -> Iterator[tuple[int, list[Rates]]]:
    tasks = [nexmark_input(bench, bench.size(events)) for events in (_CHECKED, _SMALL, _LARGE)]
    with ExitStack() as stack:
        oracles = [stack.enter_context(_oracle(task)) for task in tasks]
        engines = {each: stack.enter_context(processes.started(each.program())) for each in racers}

        def run(engine: Engine, size: int, query: int) -> processes.Cost:
            with bench.placed(dataclasses.replace(tasks[size], query=query, keep_rows=not size)) as task:
                for file in Path(task.source).iterdir():
                    warm(file)
                cost, rows = engines[engine].ask(*engine.arguments(task))
                if not (_counts_agree if size else _rows_agree)(oracles[size], engine, task, rows):
                    raise RuntimeError(f"{engine.title} gave a wrong answer to q{query} on {task.events:,} events.")
            note(f"  q{query}, {engine.title}, {task.events:,} events: {cost.cpu_seconds:.2f} s of CPU")
            return cost

        for query in sorted(QUERIES.keys() & set(bench.queries)):
            for engine in engines:
                run(engine, 0, query)
                run(engine, 1, query)  # Or the JVM's compiling would fall on the small run, and flatter its rate.
            costs = {engine: ([], []) for engine in engines}
            for _ in range(bench.rounds(rounds)):
                for size in (1, 2):
                    for engine, spent in costs.items():
                        times = repeats if engine is OURS else 1
                        spent[size - 1].extend(run(engine, size, query) for _ in range(times))
            results = [rates(engine, tasks[2].events - tasks[1].events, *spent) for engine, spent in costs.items()]
            yield query, results


def distinct(bench: Bench) -> Iterator[Figure]:
    """The memory of q16, which keeps the most state: distinct bidders and auctions for each channel and day."""
    task = dataclasses.replace(nexmark_input(bench, bench.size(5_000_000)), query=16)
    with _oracle(task) as oracle, bench.placed(dataclasses.replace(task, keep_rows=True)) as checked:
        processes.run([*OURS.program(), *OURS.arguments(checked)])
        if not _rows_agree(oracle, OURS, checked, 0):
            raise RuntimeError("streamgpu gave a wrong answer to q16.")
    peaks = [processes.run([*OURS.program(), *OURS.arguments(task)]).peak_mb for _ in range(bench.rounds(3))]
    yield Figure(f"Peak memory on Nexmark's q16, of {task.events:,} events", "MB", peaks, target=500, at_most=True)


def nexmark_input(bench: Bench, count: int) -> Task:
    def tables(events: Events) -> dict[str, pa.Table]:
        return {"person": events.persons.table(), "auction": events.auctions.table(), "bid": events.bids.table()}

    sample = tables(Events(100, _PER_SECOND))
    types = {pa.int64(): "BIGINT", pa.string(): "STRING", pa.timestamp("us", "UTC"): "TIMESTAMP"}
    columns = {name: {field.name: types[field.type] for field in table.schema} for name, table in sample.items()}
    version = zlib.crc32(repr([table.to_pylist() for table in sample.values()]).encode())
    folder = bench.inputs / f"nexmark-{count}-{version:08x}"
    if not folder.exists():
        note(f"Writing {folder}")
        (partial := folder.with_suffix(".partial")).mkdir(exist_ok=True)
        with _connect() as connection:
            for name, table in tables(Events(count, _PER_SECOND)).items():
                times = [column for column, type in columns[name].items() if type == "TIMESTAMP"]
                as_numbers = ", ".join(f"epoch_us({column}) // 1000 AS {column}" for column in times)
                connection.register("events", table)
                connection.execute(f"COPY (SELECT * REPLACE ({as_numbers}) FROM events) TO '{partial}/{name}.jsonl'")
        partial.rename(folder)
    return Task("nexmark", str(folder), count, tables=columns)


def _connect() -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    return connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")


def _oracle(task: Task) -> duckdb.DuckDBPyConnection:
    connection = _connect()
    for name, columns in task.tables.items():
        times = ", ".join(f"epoch_ms({column}) AS {column}" for column, type in columns.items() if type == "TIMESTAMP")
        connection.execute(f"CREATE TABLE {name} AS SELECT * REPLACE ({times}) FROM '{task.source}/{name}.jsonl'")
    return connection


def _sql(engine: Engine, query: int) -> str:
    """Two rows that are exactly the gap apart share a session in Flink. In the DSL they do not."""
    return SQL[query].replace(">= INTERVAL", "> INTERVAL") if query == _SESSIONS and engine is not OURS else SQL[query]


def _counts_agree(oracle: duckdb.DuckDBPyConnection, engine: Engine, task: Task, rows: int) -> bool:
    if task.query == _BY_WALL_CLOCK:  # At most a row for each bid. Flink never closes its last window.
        bidders, bids = oracle.sql("SELECT count(DISTINCT bidder), count(*) FROM bid").fetchall()[0]
        return (0 if engine is ROOMY_FLINK else bidders) <= rows <= bids
    table = f"count_{engine.name}_{task.query}"
    oracle.execute(f"CREATE TABLE IF NOT EXISTS {table} AS SELECT count(*) FROM ({_sql(engine, task.query)})")
    if (expected := oracle.table(table).fetchall()[0][0]) != rows:
        note(f"  {rows:,} rows in place of {expected:,}")
    return expected == rows


def _rows_agree(oracle: duckdb.DuckDBPyConnection, engine: Engine, task: Task, rows: int) -> bool:
    by_wall_clock = task.query == _BY_WALL_CLOCK
    expected = oracle.sql(
        "SELECT NULL, NULL, bidder, count(*) FROM bid GROUP BY ALL" if by_wall_clock else _sql(engine, task.query)
    )
    names = [f"c{number}" for number in range(len(expected.columns))]
    # Sums of floats depend on their order, so they are compared in single precision.
    types = [str(type).replace("DOUBLE", "FLOAT").removesuffix(" WITH TIME ZONE") for type in expected.types]
    if engine is not ROOMY_FLINK:
        file = f"'{task.out}/rows.parquet'"
        updating = "_op" in oracle.sql(f"FROM {file}").columns
        found = f"SELECT {_SIGN if updating else '1, *'} FROM {file}"
    else:
        columns = dict.fromkeys(["sign", *names], "VARCHAR")
        found = (
            f"FROM read_csv('{task.out}/rows.tsv', sep = '\t', header = false, columns = {columns}, auto_detect = 0)"
        )
    oracle.execute(f"CREATE OR REPLACE VIEW found(sign, {', '.join(names)}) AS {found}")
    expected.create_view("right_rows")
    oracle.execute(f"CREATE OR REPLACE VIEW expected(sign, {', '.join(names)}) AS SELECT -1, * FROM right_rows")
    if by_wall_clock:  # Its windows differ from run to run, so each bidder's bids are added up over all of them.
        values, weight, wrong = "c2::BIGINT", "sign::INT * c3::BIGINT", "> 0" if engine is ROOMY_FLINK else "<> 0"
    else:
        values = ", ".join(f"{name}::{type}" for name, type in zip(names, types, strict=True))
        weight, wrong = "sign::INT", "<> 0"
    both = " UNION ALL ".join(
        f"SELECT ({values}, 0) AS row, {weight} AS n FROM {each}" for each in ("found", "expected")
    )
    differences = oracle.sql(f"SELECT row::VARCHAR, sum(n) FROM ({both}) GROUP BY row HAVING sum(n) {wrong} LIMIT 5")
    for row, excess in (found_wrong := differences.fetchall()):
        note(f"  {excess:+} of {row}")
    return not found_wrong
