"""The reference job: bids of 100 or more, counted by auction in ten-second windows.

streamgpu run topologies/hot_auctions.py --param source=bids.jsonl
streamgpu run topologies/hot_auctions.py --param source=bids --param servers=localhost:9092

To run it again into the same folder, add --param if_exists=replace.
"""

from pathlib import Path
from typing import Literal

import pyarrow as pa

import streamgpu as sg
from streamgpu.connectors import FileSink, FileSpout
from streamgpu.connectors.files.sink import IfExists

BID = pa.schema({"auction": pa.int64(), "price": pa.int64(), "ts": pa.int64()})


def build(
    source: str,
    servers: str | None = None,
    stop: Literal["latest"] | None = None,
    out: str = "out",
    follow: bool = False,
    if_exists: IfExists = "fail",
) -> sg.Topology:
    """`source` is a file of JSON lines or, with `servers`, a topic. `stop="latest"` ends at the topic's end."""
    spout: sg.Spout
    if servers:
        from streamgpu.connectors import KafkaSpout  # Slow to import, so a run from a file is spared it.

        spout = KafkaSpout(source, servers=servers, schema=BID, stop=stop)
    else:
        spout = FileSpout(source, schema=BID, follow=follow)

    topology = sg.Topology("hot-auctions", latency="100ms")
    bids = topology.spout("bids", spout, event_time="ts", max_delay="2s")
    (
        bids.filter(sg.col("price") >= 100)
        .key_by("auction")
        .window(sg.tumbling("10s"))
        .aggregate(bids=sg.count(), total=sg.col("price").sum(), top=sg.col("price").max())
        .sink("out", FileSink(Path(out, "auctions"), format="parquet", if_exists=if_exists))
    )
    bids.late.sink("late", FileSink(Path(out, "late"), format="json", if_exists=if_exists))
    bids.rejected.sink("bad", FileSink(Path(out, "bad"), format="json", if_exists=if_exists))
    return topology
