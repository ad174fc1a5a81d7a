"""Runs one text here and in DuckDB, over tables that keep changing, and compares the rows at every checkpoint."""

import math
import random
from collections import Counter
from decimal import Decimal

import duckdb
import pyarrow as pa

import streamgpu as sg
from streamgpu.connectors import MemorySink
from streamgpu.testing import Harness
from tests.harness import Pushed, rows


def oracle():
    """DuckDB, with Flink's order of nulls and its division of integers."""
    settings = {"default_null_order": "nulls_first_on_asc_last_on_desc", "integer_division": True, "threads": 1}
    return duckdb.connect(config=settings)


def rows_left(table):
    """Apply the changes, and check that none retracts a row that is not there."""
    if "_op" not in table.column_names:
        return rows(table)
    left = Counter()
    for row, op in zip(rows(table.drop_columns("_op")), table["_op"].to_pylist(), strict=True):
        left[row] += 1 if op == "insert" else -1
    assert min(left.values(), default=0) >= 0, f"a row was retracted too often: {left}"
    return list(left.elements())


def assert_same(found, expected, what):
    """Flink's decimals have six places after a division, where DuckDB has floats."""

    def order(row):
        return [
            (value is not None, round(float(value), 3) if isinstance(value, Decimal | float) else value or 0)
            for value in row
        ]

    def is_same(one, other):
        is_inexact = all(isinstance(each, Decimal | float) for each in (one, other)) and float in (
            type(one),
            type(other),
        )
        return math.isclose(one, other, rel_tol=1e-9, abs_tol=1e-6) if is_inexact else one == other

    found, expected = (sorted(each, key=lambda row: repr(order(row))) for each in (found, expected))
    alike = len(found) == len(expected) and all(all(map(is_same, *pair)) for pair in zip(found, expected, strict=True))
    assert alike, f"{what}\nfound {len(found)}: {found[:30]}\nexpected {len(expected)}: {expected[:30]}"


class ChangingTables:
    """A job of queries over some tables. Those that are `updating` have deletions too."""

    def __init__(self, schemas, queries, *, updating, seed=0, device="cpu"):
        self.schemas, self.queries, self.updating = schemas, queries, updating
        self.tables, self.duck = {name: [] for name in schemas}, oracle()
        self.harness = Harness(self.topology(), seed=seed, threads=random.Random(seed).choice([1, 4]), device=device)

    def topology(self):
        topology = sg.Topology("sql")
        for name, schema in self.schemas.items():
            if name in self.updating:
                topology.spout(f"{name} log", Pushed([*schema, ("_op", pa.string())])).as_changelog().named(name)
            else:
                topology.spout(name, Pushed(schema))
        for name, query in self.queries.items():
            topology.sql(query, name=name).sink(f"{name} rows", MemorySink())
        return topology

    def change(self, name, inserted, deleted_places=()):
        table, gone = self.tables[name], set(deleted_places)
        changes = [table[place] | {"_op": "retract"} for place in gone] + [row | {"_op": "insert"} for row in inserted]
        self.tables[name] = [row for place, row in enumerate(table) if place not in gone] + inserted
        if changes:
            self.harness.push(*((f"{name} log", changes) if name in self.updating else (name, inserted)))

    def check(self):
        """Take a checkpoint, and return the names of the queries that have rows."""
        self.harness.checkpoint()
        for name, table in self.tables.items():
            self.duck.from_arrow(pa.Table.from_pylist(table, self.schemas[name])).query(
                "rows", f"CREATE OR REPLACE TABLE {name} AS FROM rows"
            )
        filled = set()
        for name, query in self.queries.items():
            expected = rows(self.duck.sql(query).to_arrow_table())
            assert_same(rows_left(self.harness.output(f"{name} rows", committed=True)), expected, query)
            filled |= {name} if any(value is not None for row in expected for value in row) else set()
        return filled
