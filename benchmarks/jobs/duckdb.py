"""DuckDB, as a batch query with no watermark. It is the oracle too."""

import json
import sys
from pathlib import Path

import duckdb

task = json.loads(sys.argv[1])
connection = duckdb.connect(
    config={"threads": task["threads"], "preserve_insertion_order": False, "autoinstall_known_extensions": False}
)
connection.execute("SET enable_progress_bar = false")
columns = task["columns"]
bids = connection.read_json(task["source"], format="newline_delimited", columns=columns).filter("price >= 100")
if task["job"] == "windows":
    sums = "".join(f", sum({name})::BIGINT AS {name}" for name in list(columns)[3:])
    measures = f"count(*) AS bids, sum(price)::{columns['price']} AS total, max(price) AS top{sums}"
    bids = bids.query("kept", f"SELECT ts - ts % 10000 AS window_start, auction, {measures} FROM kept GROUP BY ALL")
Path(task["out"], "auctions").mkdir()
bids.write_parquet(str(Path(task["out"], "auctions", "all.parquet")))
