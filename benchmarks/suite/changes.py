"""A join and an aggregate over Debezium's events for two tables: orders and customers, to revenue by tier."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.suite.answers import Answer, answer_of
from benchmarks.suite.bench import RATE, Bench, Case, against
from benchmarks.suite.engines import OURS, ROOMY_FLINK, Engine
from benchmarks.suite.figures import Figure
from benchmarks.suite.records import START_MS, fixed_point, join, text
from benchmarks.suite.task import Task

_ORDERS, _ORDERS_PER_CUSTOMER = 100_000, 10
_SMALL, _LARGE = 200_000, 2_000_000
_TABLES = {
    "orders": {"id": "BIGINT", "customer_id": "BIGINT", "amount": "DECIMAL(12, 2)"},
    "customers": {"id": "BIGINT", "tier": "STRING"},
}
_RESULT = {"tier": "VARCHAR", "orders": "BIGINT", "revenue": "DECIMAL(38, 2)"}
_TIERS = pa.array(["basic", "bronze", "silver", "gold", "platinum"])
_STATUSES = pa.array(["new", "paid", "shipped", "returned"])
_DELETED_SHARE = 1 / 8
_STEPS = 10
"""A step changes at most one row in so many, and none twice."""


def changes(bench: Bench) -> Iterator[Figure]:
    orders, counts = bench.size(_ORDERS), (bench.size(_SMALL), bench.size(_LARGE) + bench.size(_SMALL))
    sides = [*((engine, orders) for engine in bench.wanted(ROOMY_FLINK)), (OURS, 10 * orders)]
    pairs = [tuple(_case(bench, engine, ShopChanges(rows, count)) for count in counts) for engine, rows in sides]
    *results, tenfold = bench.race(pairs, 3)
    yield from against("A join and an aggregate over Debezium's changes", results, {"flink": 5})
    work = "The same with tables ten times as large"
    yield Figure(work, RATE, tenfold.per_cpu_second, "Itself before", results[0].per_cpu_second, 0.5)


@dataclass(frozen=True)
class TableEvents:
    """Debezium's bare JSON for a table of Postgres with `REPLICA IDENTITY FULL`: a snapshot, and then changes.

    A change picks a row at random. It inserts the row if that is absent, and otherwise updates it or deletes it.
    """

    table: str
    rows: int
    changes: int
    suffix = ".jsonl"

    @property
    def events(self) -> int:
        return self.rows + self.changes

    def lines(self) -> Iterator[pa.StringArray]:
        random, step = np.random.default_rng(7), self.rows // _STEPS
        ids, versions = np.arange(self.rows), random.integers(0, 1 << 40, self.rows)
        present = np.ones(self.rows, bool)
        for picked in np.array_split(np.arange(self.rows), _STEPS):
            yield self._events("null", self._rows(ids[picked], versions[picked]), "r", picked, 0 * picked)
        for first in range(0, self.changes, step):
            numbers = np.arange(first, min(first + step, self.changes))
            picked = random.choice(self.rows, len(numbers), replace=False)
            was, before = present[picked], self._rows(ids[picked], versions[picked])
            present[picked] = now = ~was | (random.random(len(picked)) >= _DELETED_SHARE)
            versions[picked] = random.integers(0, 1 << 40, len(picked))
            if self.table == "orders":  # A new order has a new id, whereas a customer comes back.
                ids[picked] += self.rows * ~was
            after = self._rows(ids[picked], versions[picked])
            ops = pa.array(np.select([~was, ~now], ["c", "d"], "u"))
            # Both tables' changes span the same time, at one order's a millisecond.
            spacing = 1 if self.table == "orders" else _ORDERS_PER_CUSTOMER
            images = pc.if_else(was, before, "null"), pc.if_else(now, after, "null")
            yield self._events(*images, ops, self.rows + numbers, 1 + spacing * numbers)

    def _rows(self, ids: np.ndarray, versions: np.ndarray) -> pa.Array:
        if self.table == "customers":
            tiers = _TIERS.take(versions % len(_TIERS))
            return join('{"id":', text(ids), ',"name":"Customer ', text(ids), '","tier":"', tiers, '"}')
        customers = (ids * 0x9E3779B1 >> 8) % (self.rows // _ORDERS_PER_CUSTOMER)
        return join(
            *('{"id":', text(ids), ',"customer_id":', text(customers)),
            *(',"status":"', _STATUSES.take(versions % len(_STATUSES))),
            *('","amount":"', fixed_point((versions >> 8) % 100_000, 2), '"}'),
        )

    def _events(
        self, before: pa.Array | str, after: pa.Array, op: pa.Array | str, numbers: np.ndarray, elapsed_ms: np.ndarray
    ) -> pa.Array:
        time = text(START_MS + elapsed_ms)
        return join(
            *('{"before":', before, ',"after":', after),
            *(',"source":{"version":"3.7.0.Final","connector":"postgresql","name":"shop","ts_ms":', time),
            *(f',"db":"shop","schema":"public","table":"{self.table}","txId":', text(1000 + numbers)),
            *(
                ',"lsn":',
                text(25_000_000 + 128 * numbers),
                '},"transaction":null,"op":"',
                op,
                '","ts_ms":',
                time,
                "}\n",
            ),
        )


@dataclass(frozen=True)
class ShopChanges:
    """Both tables' events. Only the changes count as `events`, since the snapshots are part of start-up."""

    orders: int
    events: int

    @property
    def tables(self) -> list[TableEvents]:
        of_customers = self.events // (_ORDERS_PER_CUSTOMER + 1)
        return [
            TableEvents("orders", self.orders, self.events - of_customers),
            TableEvents("customers", self.orders // _ORDERS_PER_CUSTOMER, of_customers),
        ]


def _case(bench: Bench, engine: Engine, shop: ShopChanges) -> Case:
    files = {table.table: bench.file(table) for table in shop.tables}
    folder = bench.work / f"changes-{shop.orders}-{shop.events}"
    if not folder.exists():
        folder.mkdir()
        for name, file in files.items():
            (folder / f"{name}.jsonl").symlink_to(file)
    task = Task("changes", str(folder), shop.events, tables=_TABLES)
    return Case(engine, shop, task, _right_answer(folder), _rows_left)


@functools.cache
def _right_answer(folder: Path) -> Answer:
    """The batch query, on each key's last event."""
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        for name, columns in _TABLES.items():
            row = f"STRUCT({', '.join(map(' '.join, columns.items()))})"
            event = {"before": row, "after": row, "source": "STRUCT(lsn BIGINT)"}
            connection.execute(
                f"""CREATE VIEW {name} AS SELECT last.* FROM (
                    SELECT arg_max_null(after, source.lsn) AS last
                    FROM read_ndjson('{folder}/{name}.jsonl', columns = {event})
                    GROUP BY coalesce(after.id, before.id)) WHERE last IS NOT NULL"""
            )
        query = """SELECT tier, count(*) AS orders, sum(amount) AS revenue
            FROM orders JOIN customers ON customer_id = customers.id GROUP BY tier"""
        return answer_of(pa.table(connection.sql(query)))


@contextmanager
def _rows_left(task: Task) -> Iterator[tuple[Task, Callable[[], Answer]]]:
    """Both engines write every change of the result. A row that is not left exactly once or never spoils the answer."""

    def read() -> Answer:
        if (log := Path(task.out, "rows.tsv")).exists():
            columns = {"sign": "INTEGER"} | _RESULT
            written = f"read_csv('{log}', sep = '\t', header = false, columns = {columns})"
        else:
            written = f"(SELECT if(_op = 'insert', 1, -1) AS sign, * FROM '{task.out}/*.parquet')"
        with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
            query = f"SELECT {', '.join(_RESULT)}, sum(sign) AS copies FROM {written} GROUP BY ALL HAVING copies <> 0"
            left = pa.table(connection.sql(query))
        return answer_of(left.drop_columns("copies") if set(left["copies"].to_pylist()) == {1} else left)

    yield dataclasses.replace(task, keep_rows=True), read
