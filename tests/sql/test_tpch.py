"""All of TPC-H as one job, against DuckDB. STREAMGPU_TPCH_SCALE gives another scale factor."""

import os
import random
import subprocess
import sysconfig
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.sql.queries import ChangingTables
from tests.sql.tpch import QUERIES


@pytest.mark.slow
def test_every_query_is_kept_up_to_date_under_inserts_and_deletes(tmp_path):
    generator, scale = (
        Path(sysconfig.get_path("scripts"), "tpchgen-cli"),
        os.environ.get("STREAMGPU_TPCH_SCALE", "0.01"),
    )
    subprocess.run([generator, "parquet", "-s", scale, f"--output-dir={tmp_path}"], check=True, capture_output=True)
    tables, rng = {path.stem: pq.read_table(path) for path in sorted(tmp_path.glob("*.parquet"))}, random.Random(1)
    job = ChangingTables({name: table.schema for name, table in tables.items()}, QUERIES, updating=tables)
    absent = {name: table.to_pylist() for name, table in tables.items()}

    def change(inserted_share, deleted_share):
        for name, rows in absent.items():
            rng.shuffle(rows)
            present, count = job.tables[name], round(len(rows) * inserted_share)
            deleted = rng.sample(range(len(present)), round(len(present) * deleted_share))
            absent[name] = rows[count:] + [present[place] for place in deleted]
            job.change(name, rows[:count], deleted)

    assert not job.check()
    change(0.8, 0)
    job.check()
    change(1, 0)
    assert job.check() == set(QUERIES), "a query with no rows proves nothing"
    change(0, 0.1)
    job.harness.crash()
    job.harness.restore(job.topology())
    job.check()
    change(0.6, 0.05)
    job.check()
    change(0, 1)
    assert not job.check()
