"""Spark Structured Streaming, in local mode. It takes a task from each line of its input, and prints what that cost.

It leaves open the windows that the last watermark has not passed.
"""

import json
import os
import sys
import time
from pathlib import Path

from pyspark.sql import SparkSession, functions

_SETTINGS = {
    "spark.master": "local[1]",
    "spark.sql.shuffle.partitions": 1,  # Not 200, each of which has a state store to commit.
    "spark.driver.memory": "2g",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": False,
}


def windows(source: str, out: Path) -> None:
    inbox = out / "inbox"  # A stream of files is read from a folder.
    inbox.mkdir()
    (inbox / "bids.jsonl").symlink_to(source)
    bids = spark.readStream.json(str(inbox), schema="auction BIGINT, price BIGINT, ts BIGINT").filter("price >= 100")
    timed = bids.withColumn("time", functions.timestamp_millis("ts")).withWatermark("time", "2 seconds")
    results = timed.groupBy(functions.window("time", "10 seconds"), "auction").agg(
        functions.count("*").alias("bids"), functions.sum("price").alias("total"), functions.max("price").alias("top")
    )
    rows = results.selectExpr("unix_millis(window.start) AS window_start", "auction", "bids", "total", "top")
    writer = rows.writeStream.trigger(availableNow=True).option("checkpointLocation", str(out / "state"))
    writer.start(str(out / "auctions"), format="parquet", outputMode="append").awaitTermination()


def cpu_seconds() -> float:
    """Of this process and of the JVM."""
    fields = Path(f"/proc/{spark.sparkContext._gateway.proc.pid}/stat").read_text().rpartition(")")[2].split()
    return time.process_time() + (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


spark = SparkSession.builder.config(map=_SETTINGS).getOrCreate()
for task in map(json.loads, sys.stdin):
    started, cpu_started = time.perf_counter(), cpu_seconds()
    windows(task["source"], Path(task["out"]))
    print("cost", time.perf_counter() - started, cpu_seconds() - cpu_started, 0, flush=True)
