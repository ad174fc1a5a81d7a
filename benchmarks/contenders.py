"""The reference job on each engine: `python -m benchmarks.contenders NAME SOURCE OUT THREADS [SERVERS]`.

Each writes Parquet under OUT/auctions, and imports only what it needs, since start-up is measured too.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

WINDOW_MS = 10_000
_POLL_MESSAGES = 20_000


def ours(device: str, checkpoint_interval: str | None = None) -> Callable[..., None]:
    def run(source: str, out: Path, threads: int, servers: str | None = None) -> None:
        from streamgpu.topologies.hot_auctions import build

        topology = build(source, servers, "latest" if servers else None, str(out))
        store = out / "state" if checkpoint_interval else None
        topology.run(threads=threads, device=device, checkpoint=store, checkpoint_interval=checkpoint_interval)

    return run


def duckdb(source: str, out: Path, threads: int) -> None:
    import duckdb

    config = {"threads": threads, "preserve_insertion_order": False, "autoinstall_known_extensions": False}
    connection = duckdb.connect(config=config)
    connection.execute("SET enable_progress_bar = false")
    literal = "'" + source.replace("'", "''") + "'"
    connection.sql(
        f"""SELECT ts - ts % {WINDOW_MS} AS window_start, auction, count(*) AS bids, sum(price)::BIGINT AS total,
            max(price) AS top
        FROM read_json({literal}, format = 'newline_delimited',
            columns = {{auction: 'BIGINT', price: 'BIGINT', ts: 'BIGINT'}})
        WHERE price >= 100 GROUP BY ALL"""
    ).write_parquet(_file(out))


def pyarrow(source: str, out: Path, threads: int) -> None:
    import pyarrow as pa

    pa.set_cpu_count(threads)
    _finish([_partial(_parse(source, threads > 1))], out)


def confluent(topic: str, out: Path, threads: int, servers: str) -> None:
    """Messages are taken in large batches and joined, so that pyarrow parses and aggregates them in bulk."""
    import pyarrow as pa
    from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

    pa.set_cpu_count(threads)
    settings = {
        "bootstrap.servers": servers,
        "group.id": "benchmark",
        "enable.auto.commit": False,
        "enable.metrics.push": False,
        "check.crcs": True,  # As ours does.
        "fetch.queue.backoff.ms": 5,
    }
    consumer = Consumer(settings)
    numbers = consumer.list_topics(topic).topics[topic].partitions
    partitions = [TopicPartition(topic, number, OFFSET_BEGINNING) for number in numbers]
    left = sum(consumer.get_watermark_offsets(partition)[1] for partition in partitions)
    consumer.assign(partitions)
    partials = []
    while left:
        if messages := consumer.consume(min(left, _POLL_MESSAGES), 1.0):
            left -= len(messages)
            lines = b"\n".join([message.value() for message in messages])
            partials.append(_partial(_parse(pa.BufferReader(lines), False)))
    consumer.close()
    _finish(partials, out)


def _parse(source: Any, use_threads: bool) -> Any:
    import pyarrow as pa
    import pyarrow.json

    schema = pa.schema({"auction": pa.int64(), "price": pa.int64(), "ts": pa.int64()})
    parsing = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    return pyarrow.json.read_json(source, pyarrow.json.ReadOptions(use_threads=use_threads), parsing)


def _partial(bids: Any) -> Any:
    import pyarrow.compute as pc

    bids = bids.filter(pc.greater_equal(bids["price"], 100))
    bids = bids.append_column("window_start", pc.multiply(pc.divide(bids["ts"], WINDOW_MS), WINDOW_MS))
    measures = [("price", "count"), ("price", "sum"), ("price", "max")]
    return bids.group_by(["window_start", "auction"], use_threads=False).aggregate(measures)


def _finish(partials: list[Any], out: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.concat_tables(partials)
    if len(partials) > 1:
        measures = [("price_count", "sum"), ("price_sum", "sum"), ("price_max", "max")]
        table = table.group_by(["window_start", "auction"], use_threads=False).aggregate(measures)
    pq.write_table(table.rename_columns(["window_start", "auction", "bids", "total", "top"]), _file(out))


def _file(out: Path) -> str:
    (out / "auctions").mkdir(parents=True)
    return str(out / "auctions" / "all.parquet")


CONTENDERS: dict[str, Callable[..., None]] = {
    "streamgpu": ours("cpu"),
    "streamgpu-cuda": ours("cuda"),
    "streamgpu-checkpoints": ours("cpu", "1s"),
    "duckdb": duckdb,
    "pyarrow": pyarrow,
    "confluent-kafka": confluent,
}

if __name__ == "__main__":
    name, source, out, threads, *servers = sys.argv[1:]
    CONTENDERS[name](source, Path(out), int(threads), *servers)
