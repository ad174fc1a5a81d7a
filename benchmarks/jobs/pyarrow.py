"""The reference job by hand: pyarrow parses and aggregates a file, or what confluent-kafka takes from a topic."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json as pj
import pyarrow.parquet as pq

_POLL_MESSAGES = 20_000
_KEYS = ["window_start", "auction"]


def blocks(topic: str, servers: str) -> Iterator[pa.BufferReader]:
    from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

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
    while left:
        if messages := consumer.consume(min(left, _POLL_MESSAGES), 1.0):
            left -= len(messages)
            yield pa.BufferReader(b"\n".join([message.value() for message in messages]))
    consumer.close()


def partial(lines: str | pa.BufferReader, use_threads: bool) -> pa.Table:
    schema = pa.schema({"auction": pa.int64(), "price": pa.int64(), "ts": pa.int64()})
    parsing = pj.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore")
    bids = pj.read_json(lines, pj.ReadOptions(use_threads=use_threads), parsing)
    bids = bids.filter(pc.greater_equal(bids["price"], 100))
    bids = bids.append_column("window_start", pc.multiply(pc.divide(bids["ts"], 10_000), 10_000))
    return bids.group_by(_KEYS, use_threads=False).aggregate([("price", "count"), ("price", "sum"), ("price", "max")])


task = json.loads(sys.argv[1])
pa.set_cpu_count(task["threads"])
if task["servers"]:
    partials = pa.concat_tables([partial(block, False) for block in blocks(task["source"], task["servers"])])
    measures = [("price_count", "sum"), ("price_sum", "sum"), ("price_max", "max")]
    results = partials.group_by(_KEYS, use_threads=False).aggregate(measures)
else:
    results = partial(task["source"], task["threads"] > 1)
Path(task["out"], "auctions").mkdir()
pq.write_table(results.rename_columns([*_KEYS, "bids", "total", "top"]), Path(task["out"], "auctions", "all.parquet"))
