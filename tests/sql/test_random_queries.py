"""Random queries against DuckDB. STREAMGPU_SQL_SEEDS=0:500 searches further."""

import os
import random

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySpout
from tests.harness import rows
from tests.sql.queries import ChangingTables, assert_same, oracle
from tests.sql.random_queries import SCHEMAS, QueryMaker, random_row

SEEDS = range(*map(int, os.environ.get("STREAMGPU_SQL_SEEDS", "0:4").split(":")))
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", SEEDS)
def test_a_query_is_kept_up_to_date(seed):
    rng = random.Random(seed)
    query, updating = QueryMaker(rng).statement(), [name for name in SCHEMAS if rng.random() < 0.7]
    job = ChangingTables(SCHEMAS, {"query": query}, updating=updating, seed=seed)
    job.check()
    for round in range(6):
        for name, schema in SCHEMAS.items():
            share = rng.choice([0, 0.3, 0.3, 1]) * (name in updating)
            deleted = [place for place in range(len(job.tables[name])) if rng.random() < share]
            job.change(name, [random_row(rng, schema) for _ in range(rng.choice([0, 1, 3, 6]))], deleted)
        if round == 3:
            job.harness.crash()
            job.harness.restore(job.topology())
        job.check()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_query_of_tables_that_end_gives_their_rows(seed):
    """Inputs that end are joined by other operators."""
    rng, topology, duck = random.Random(seed), sg.Topology("sql"), oracle()
    query = QueryMaker(rng).statement()
    for name, schema in SCHEMAS.items():
        table = pa.Table.from_pylist([random_row(rng, schema) for _ in range(rng.choice([0, 1, 5, 8, 12]))], schema)
        topology.spout(name, MemorySpout(table, batch_rows=3))
        duck.from_arrow(table).create(name)
    assert_same(rows(topology.sql(query).collect(threads=1)), rows(duck.sql(query).to_arrow_table()), query)
