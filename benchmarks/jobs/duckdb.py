"""DuckDB, as a batch query with no watermark. It is the oracle too."""

import json
import sys
from pathlib import Path

import duckdb

_ITEMS = "STRUCT(category VARCHAR, quantity INTEGER, price DECIMAL(12, 2))[]"
_LINE = r'^\S+ \S+ \S+ \[([^\]]+)\] "\S+ ([^ ?"]+)[^"]*" \d+ \d+ "[^"]*" "[^"]*" ([\d.]+)$'


def relay() -> duckdb.DuckDBPyRelation:
    bids = connection.read_json(task["source"], format="newline_delimited", columns=task["columns"])
    return bids.filter("price >= 100")


def windows() -> duckdb.DuckDBPyRelation:
    columns = task["columns"]
    sums = "".join(f", sum({name})::BIGINT AS {name}" for name in list(columns)[3:])
    measures = f"count(*) AS bids, sum(price)::{columns['price']} AS total, max(price) AS top{sums}"
    return relay().query("kept", f"SELECT ts - ts % 10000 AS window_start, auction, {measures} FROM kept GROUP BY ALL")


def nested() -> duckdb.DuckDBPyRelation:
    columns = {"placed": "TIMESTAMP", "items": _ITEMS}
    return connection.read_json(task["source"], format="newline_delimited", columns=columns).query(
        "orders",
        """SELECT window_start, item.category,
            sum(item.quantity)::BIGINT AS units, sum(item.price * item.quantity) AS revenue
        FROM (SELECT epoch_ms(placed) // 3600000 * 3600000 AS window_start, unnest(items) AS item FROM orders)
        GROUP BY ALL""",
    )


def log() -> duckdb.DuckDBPyRelation:
    whole_lines = {"sep": "\x01", "quotechar": "", "escapechar": "", "header": False, "auto_detect": False}
    return connection.read_csv(task["source"], columns={"line": "VARCHAR"}, **whole_lines).query(
        "log",
        f"""SELECT epoch_ms(strptime(field.time, '%d/%b/%Y:%H:%M:%S %z')) // 60000 * 60000 AS window_start,
            field.route, count(*) AS requests, quantile_cont(field.seconds::DOUBLE, 0.95) AS p95
        FROM (SELECT regexp_extract(line, '{_LINE}', ['time', 'route', 'seconds']) AS field FROM log) GROUP BY ALL""",
    )


task = json.loads(sys.argv[1])
connection = duckdb.connect(
    config={"threads": task["threads"], "preserve_insertion_order": False, "autoinstall_known_extensions": False}
)
connection.execute("SET enable_progress_bar = false")
results = {job.__name__: job for job in (relay, windows, nested, log)}[task["job"]]()
Path(task["out"], "auctions").mkdir()
results.write_parquet(str(Path(task["out"], "auctions", "all.parquet")))
