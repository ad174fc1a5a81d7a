import os

import polars as pl
import pytest

from tests.connectors.kills import LINES, KillTest
from tests.connectors.lake.readers import Delta, Iceberg

KILLS = int(os.environ.get("STREAMGPU_KILLS", "2"))
SINKS = """
bids.sink("delta", DeltaSink("delta"), parallelism=tasks)
bids.sink("iceberg", IcebergSink("iceberg"), parallelism=4 - tasks)
totals.sink("totals", DeltaSink("totals"))
bids.sink("latest", DeltaSink("latest", key="auction"))
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_kills_lose_and_repeat_nothing(tmp_path, duck):
    delta, iceberg = Delta(tmp_path / "delta"), Iceberg(tmp_path / "iceberg")
    test = KillTest(tmp_path, SINKS)
    test.kill_and_finish(lambda: len(list(tmp_path.glob("delta/_delta_log/*.json"))), KILLS)
    rows = pl.read_ndjson(tmp_path / "bids.jsonl")
    assert len(rows) == LINES
    for lake in delta, iceberg:
        assert lake.read().sort("line").equals(rows)
        assert lake.orphans() == []
    totals = Delta(tmp_path / "totals").read().select(pl.col("window_start").dt.epoch("ms"), "auction", "bids", "total")
    assert sorted(totals.rows()) == test.expected(duck)
    assert Delta(tmp_path / "latest").read().sort("line").equals(rows.unique("auction", keep="last").sort("line"))
