"""streamgpu's jobs. With no argument it takes a task from each line of its input, and prints what that cost."""

import json
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa

import streamgpu as sg
from streamgpu.connectors import FileSink, FileSpout, MemorySink
from streamgpu.topologies import hot_auctions, revenue_by_category, route_latency

_TYPES = {
    "BIGINT": pa.int64(),
    "DOUBLE": pa.float64(),
    "DECIMAL(12, 2)": pa.decimal128(12, 2),
    "STRING": pa.string(),
    "TIMESTAMP": pa.timestamp("ms", "UTC"),
}
price = sg.col("price")


def windows(task: SimpleNamespace) -> int:
    if (schema := _schema(task.columns)) == hot_auctions.BID:
        return _run(hot_auctions.build(task.source, task.servers, task.servers and "latest", task.out), task)
    topology = sg.Topology("hot-auctions", latency="100ms")
    bids = topology.spout("bids", FileSpout(task.source, schema=schema), event_time="ts", max_delay="2s")
    sums = {name: sg.col(name).sum() for name in schema.names[3:]}
    keyed = bids.filter(price >= 100).key_by("auction").window(sg.tumbling("10s"))
    results = keyed.aggregate(bids=sg.count(), total=price.sum(), top=price.max(), **sums)
    results.sink("out", FileSink(Path(task.out, "auctions")))
    return _run(topology, task)


def relay(task: SimpleNamespace) -> int:
    from streamgpu.connectors import KafkaSink, KafkaSpout  # Here, or a file's job would pay for it at start-up.

    topology = sg.Topology("relay", latency="10ms" if task.live else "100ms")
    stop, guarantee = (None, "at_least_once") if task.live else ("latest", "exactly_once")
    bids = topology.spout(
        "bids", KafkaSpout(task.source, servers=task.servers, schema=_schema(task.columns), stop=stop)
    )
    bids.filter(price >= 100).sink("out", KafkaSink(task.target, servers=task.servers, guarantee=guarantee))
    return _run(topology, task)


def nested(task: SimpleNamespace) -> int:
    return _run(revenue_by_category.build(task.source, f"{task.out}/auctions"), task)


def log(task: SimpleNamespace) -> int:
    return _run(route_latency.build(task.source, f"{task.out}/auctions"), task)


def changes(task: SimpleNamespace) -> int:
    topology = sg.Topology("revenue-by-tier", latency="2s")  # As Flink has for its mini-batches.

    def table(name: str) -> sg.Stream:
        """Event time keeps the files in step, as live changes are. Otherwise customers would change with no orders."""
        path, schema = Path(task.source, f"{name}.jsonl"), _schema(task.tables[name])
        events = FileSpout(path, format="debezium", schema=schema, key="id", commit_time="committed")
        return topology.spout(name, events, event_time="committed", max_delay="1s")

    orders, customers = table("orders"), table("customers")
    by_tier = orders.join(customers, left_on="customer_id", right_on="id").key_by("tier")
    by_tier.aggregate(orders=sg.count(), revenue=sg.col("amount").sum()).sink("out", FileSink(task.out))
    return _run(topology, task)


class Tally(sg.Sink):
    """Counts the rows that are left once updates are applied."""

    rows = 0

    def write(self, batch: pa.RecordBatch) -> None:
        import pyarrow.compute as pc

        retracted = pc.equal(batch["_op"], "retract").true_count if "_op" in batch.schema.names else 0
        self.rows += batch.num_rows - 2 * retracted


def nexmark(task: SimpleNamespace) -> int:
    import pyarrow.parquet as pq

    from streamgpu.topologies.nexmark.job import connect

    spouts = {
        f"{name}s": FileSpout(Path(task.source, f"{name}.jsonl"), schema=_schema(columns))
        for name, columns in task.tables.items()
    }
    sink = MemorySink() if task.keep_rows else Tally()
    written = _run(connect(task.query, SimpleNamespace(**spouts), sink), task)
    if not task.keep_rows:
        return sink.rows
    pq.write_table(sink.table(), Path(task.out, "rows.parquet"))
    return written


def _schema(columns: dict[str, str]) -> pa.Schema:
    return pa.schema({name: _TYPES[type] for name, type in columns.items()})


def _run(topology: sg.Topology, task: SimpleNamespace) -> int:
    saving = {"checkpoint": Path(task.out, "state"), "checkpoint_interval": "1s"} if task.checkpoints else {}
    return topology.run(threads=task.threads, device=task.device, **saving).rows_written


if __name__ == "__main__":
    for line in sys.argv[1:] or sys.stdin:
        task = SimpleNamespace(**json.loads(line))
        started, cpu_started = time.perf_counter(), time.process_time()
        rows = {job.__name__: job for job in (windows, relay, nested, log, changes, nexmark)}[task.job](task)
        print("cost", time.perf_counter() - started, time.process_time() - cpu_started, rows, flush=True)
