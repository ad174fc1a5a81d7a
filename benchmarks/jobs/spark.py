"""Spark Structured Streaming, in local mode. It leaves open the windows that the last watermark has not passed."""

import json
import sys
from pathlib import Path

from pyspark.sql import SparkSession, functions

task = json.loads(sys.argv[1])
out = Path(task["out"])
settings = {
    "spark.master": f"local[{task['threads']}]",
    "spark.sql.shuffle.partitions": task["threads"],  # Not 200, each of which has a state store to commit.
    "spark.sql.warehouse.dir": str(out / "warehouse"),
    "spark.driver.memory": "2g",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": False,
}
spark = SparkSession.builder.config(map=settings).getOrCreate()

inbox = out / "inbox"  # A stream of files is read from a folder.
inbox.mkdir()
(inbox / "bids.jsonl").symlink_to(task["source"])
bids = spark.readStream.json(str(inbox), schema="auction BIGINT, price BIGINT, ts BIGINT").filter("price >= 100")
timed = bids.withColumn("time", functions.timestamp_millis("ts")).withWatermark("time", "2 seconds")
results = timed.groupBy(functions.window("time", "10 seconds"), "auction").agg(
    functions.count("*").alias("bids"), functions.sum("price").alias("total"), functions.max("price").alias("top")
)
rows = results.selectExpr("unix_millis(window.start) AS window_start", "auction", "bids", "total", "top")
writer = rows.writeStream.trigger(availableNow=True).option("checkpointLocation", str(out / "state"))
writer.start(str(out / "auctions"), format="parquet", outputMode="append").awaitTermination()
spark.stop()
