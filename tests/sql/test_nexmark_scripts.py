"""Nexmark, from the very scripts that Flink runs in the benchmark. Its rows are checked as Flink's are there."""

import dataclasses

import pytest

from benchmarks.jobs import ours_sql
from benchmarks.jobs.flink.nexmark import QUERIES
from benchmarks.suite import nexmark
from benchmarks.suite.bench import Bench

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    """Half a minute of them, with DuckDB's copy."""
    folder = tmp_path_factory.mktemp("nexmark")
    task = nexmark.nexmark_input(Bench(folder, folder, peers=[], queries=[]), 30_000)
    with nexmark._oracle(task) as oracle:
        yield task, oracle


@pytest.mark.parametrize("query", QUERIES)
def test_flinks_script_gives_flinks_rows(query, events, tmp_path):
    task, oracle = events
    task = dataclasses.replace(task, query=query, keep_rows=True, out=str(tmp_path), threads=2)
    rows = ours_sql.run(task)
    assert rows > 0
    assert nexmark._rows_agree(oracle, nexmark.FROM_SQL, task, rows)
