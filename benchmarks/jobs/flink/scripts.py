"""Flink SQL for each job, as one line for Scripts.java."""

from pathlib import Path

from benchmarks.jobs.flink.nexmark import QUERIES
from benchmarks.jobs.flink.patterns import PATTERNS
from benchmarks.suite.task import Task

SETTINGS = {
    "pipeline.object-reuse": "true",
    "table.optimizer.agg-phase-strategy": "TWO_PHASE",
    "table.local-time-zone": "UTC",
    "restart-strategy.type": "none",
    "jobmanager.bind-host": "127.0.0.1",
    "jobmanager.rpc.address": "127.0.0.1",
    "taskmanager.bind-host": "127.0.0.1",
    "taskmanager.host": "127.0.0.1",
    "rest.bind-address": "127.0.0.1",
    "rest.address": "127.0.0.1",
}
# Aggregates and joins with no window then touch their state once for each key in a batch.
_MINI_BATCHES = {
    "table.exec.mini-batch.enabled": "true",
    "table.exec.mini-batch.allow-latency": "2s",
    "table.exec.mini-batch.size": "50000",
}
_EVENT_TIME = "t AS TO_TIMESTAMP_LTZ({}, 3), WATERMARK FOR t AS t - INTERVAL '{}' SECOND"


def script(task: Task) -> str:
    settings = SETTINGS | {"parallelism.default": task.threads, "io.tmp.dirs": task.out}
    if task.checkpoints:
        store = Path(task.out, "state").as_uri()
        settings |= {"execution.checkpointing.interval": "1s", "execution.checkpointing.dir": store}
    if task.job in ("nexmark", "changes"):
        settings |= _MINI_BATCHES
    if task.memory_limit:
        # Its memory for RocksDB is apart from that for the buffers of windows and mini-batches.
        settings |= _MINI_BATCHES | {
            "state.backend.type": "rocksdb",
            "state.backend.rocksdb.memory.fixed-per-slot": task.memory_limit,
            "state.backend.rocksdb.use-bloom-filter": "true",
            "state.backend.rocksdb.memory.partitioned-index-filters": "true",  # Or whole filters thrash its cache.
            "table.optimizer.agg-phase-strategy": "ONE_PHASE",
        }
    jobs = {"windows": _windows, "relay": _relay, "nexmark": _nexmark, "patterns": _nexmark, "changes": _changes}
    statements = _large_state(task) if task.memory_limit else jobs[task.job](task)
    text = "; ".join([*(f"SET {name}={value}" for name, value in settings.items()), *statements])
    return text.replace("\n", " ")


def _windows(task: Task) -> list[str]:
    parquet = {
        "format": "parquet",
        "parquet.utc-timezone": "true",
        "parquet.write.int64.timestamp": "true",
        "parquet.timestamp.time.unit": "millis",
    }
    results = "window_start TIMESTAMP(3), auction BIGINT, bids BIGINT, total BIGINT, top BIGINT"
    return [
        _table("bid", f"{_columns(task.columns)}, {_EVENT_TIME.format('ts', 2)}", _source(task)),
        _table("results", results, _files(Path(task.out, "auctions")) | parquet),
        "CREATE TEMPORARY VIEW kept AS SELECT * FROM bid WHERE price >= 100",
        """INSERT INTO results SELECT window_start, auction, COUNT(*), SUM(price), MAX(price)
        FROM TUMBLE(TABLE kept, DESCRIPTOR(t), INTERVAL '10' SECOND) GROUP BY window_start, window_end, auction""",
    ]


def _relay(task: Task) -> list[str]:
    sink = _topic(task, task.target)
    if task.live:
        sink |= {"sink.delivery-guarantee": "at-least-once", "properties.linger.ms": 0}
    else:
        sink |= {
            "sink.delivery-guarantee": "exactly-once",
            "sink.transactional-id-prefix": task.target,
            "properties.transaction.timeout.ms": 600_000,
            "properties.linger.ms": 50,
            "properties.batch.size": 1 << 19,
        }
    return [
        _table("bid", _columns(task.columns), _source(task)),
        _table("results", _columns(task.columns), sink),
        "INSERT INTO results SELECT * FROM bid WHERE price >= 100",
    ]


def _nexmark(task: Task) -> list[str]:
    """Times are read as epoch milliseconds, which is quicker than text. `t` is each table's event time."""
    tables = [
        _table(
            name,
            f"{_columns(columns).replace('TIMESTAMP', 'BIGINT')}, {_EVENT_TIME.format('`time`', 4)}",
            _files(Path(task.source, f"{name}.jsonl")),
        )
        for name, columns in task.tables.items()
    ]
    sink = {"connector": "tally"} | ({"path": Path(task.out, "rows.tsv")} if task.keep_rows else {})
    query = list(PATTERNS.values())[task.query] if task.job == "patterns" else QUERIES[task.query]
    return [
        *tables,
        "CREATE TEMPORARY FUNCTION side_input AS 'Scripts$SideInput'",
        "CREATE TEMPORARY FUNCTION count_char AS 'Scripts$CountChar'",
        f"CREATE TABLE results {_with(sink)} AS {query}",
    ]


def _changes(task: Task) -> list[str]:
    """Flink trusts each event's `before`, and so keeps no copy of the tables beside that of its join."""
    tables = [
        _table(
            name,
            f"{_columns(columns)}, PRIMARY KEY (id) NOT ENFORCED",
            _files(Path(task.source, f"{name}.jsonl")) | {"format": "debezium-json"},
        )
        for name, columns in task.tables.items()
    ]
    query = """SELECT tier, COUNT(*) AS orders, SUM(amount) AS revenue
        FROM orders JOIN customers ON customer_id = customers.id GROUP BY tier"""
    sink = {"connector": "tally", "path": Path(task.out, "rows.tsv")}
    return [*tables, f"CREATE TABLE results {_with(sink)} AS {query}"]


def _large_state(task: Task) -> list[str]:
    parquet = {"format": "parquet"}
    tables = [
        _table(
            name,
            f"{_columns(columns)}, {_EVENT_TIME.format('ts', 0)}",
            _files(Path(task.source, f"{name}.parquet")) | parquet,
        )
        for name, columns in task.tables.items()
    ]
    totals = "SELECT `key`, COUNT(*) AS bids, SUM(price) AS total, MAX(price) AS top"
    query = {
        "window": f"""{totals} FROM TUMBLE(TABLE bids, DESCRIPTOR(t), INTERVAL '1' DAY)
        GROUP BY window_start, window_end, `key`""",
        "running": f"{totals} FROM bids GROUP BY `key`",
        "join": """SELECT l.`key`, l.price, l.ts, l.a, l.b, l.c, l.d,
        r.price AS p, r.ts AS t, r.a AS w, r.b AS x, r.c AS y, r.d AS z
        FROM lefts l JOIN rights r ON l.`key` = r.`key`""",
    }[task.job]
    return [*tables, f"CREATE TABLE results {_with({'connector': 'tally'})} AS {query}"]


def _source(task: Task) -> dict[str, object]:
    if not task.servers:
        return _files(Path(task.source))
    ending = {} if task.live else {"scan.bounded.mode": "latest-offset"}
    reading = {"scan.startup.mode": "earliest-offset", "properties.max.poll.records": 10_000}
    return _topic(task, task.source) | reading | ending | {"properties.group.id": Path(task.out).name}


def _files(path: Path) -> dict[str, object]:
    return {"connector": "filesystem", "path": path.as_uri(), "format": "json"}


def _topic(task: Task, topic: str | None) -> dict[str, object]:
    client = {"properties.bootstrap.servers": task.servers, "properties.enable.metrics.push": "false"}
    return {"connector": "kafka", "topic": topic, "format": "json"} | client


def _columns(columns: dict[str, str]) -> str:
    return ", ".join(f"`{name}` {type}" for name, type in columns.items())


def _table(name: str, columns: str, options: dict[str, object]) -> str:
    return f"CREATE TABLE {name} ({columns}) {_with(options)}"


def _with(options: dict[str, object]) -> str:
    return "WITH (" + ", ".join(f"'{name}' = '{value}'" for name, value in options.items()) + ")"
