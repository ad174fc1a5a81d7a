"""chdb, which is ClickHouse in a process, as a batch query with no watermark."""

import json
import sys
from pathlib import Path

import chdb

_TYPES = {"BIGINT": "Int64", "DOUBLE": "Float64", "STRING": "String"}

task = json.loads(sys.argv[1])
fields = ", ".join(f"{name} {_TYPES[type]}" for name, type in task["columns"].items())
threads = ("max_threads", "max_parsing_threads", "max_insert_threads")
settings = ", ".join(f"{name} = {task['threads']}" for name in threads)
# Extracting a tuple from whole lines is quicker than the format JSONEachRow.
chdb.connect(":memory:?send_crash_reports.enabled=false").query(
    f"""INSERT INTO FUNCTION file({{out:String}}, Parquet)
    SELECT bid.ts - bid.ts % 10000 AS window_start, bid.auction AS auction,
        count()::Int64 AS bids, sum(bid.price) AS total, max(bid.price) AS top
    FROM (SELECT JSONExtract(line, 'Tuple({fields})') AS bid FROM file({{source:String}}, LineAsString))
    WHERE bid.price >= 100 GROUP BY window_start, auction
    SETTINGS {settings}, output_format_parquet_compression_method = 'snappy'""",
    params={"source": task["source"], "out": str(Path(task["out"], "auctions", "all.parquet"))},
)
