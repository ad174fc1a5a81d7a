"""Revenue by category and hour, from orders whose items are nested in them. Money stays decimal, and so exact.

streamgpu run topologies/revenue_by_category.py --param source=orders.jsonl

Each line is an order, with at least these fields:

{"placed": "2024-03-05T21:34:02Z", "items": [{"category": "books", "quantity": 2, "price": 17.85}]}
"""

import pyarrow as pa

import streamgpu as sg
from streamgpu.connectors import FileSink, FileSpout

ITEM = pa.struct({"category": pa.string(), "quantity": pa.int32(), "price": pa.decimal128(12, 2)})
ORDER = pa.schema({"placed": pa.timestamp("ms", "UTC"), "items": pa.list_(ITEM)})


def build(source: str, out: str = "revenue") -> sg.Topology:
    """`out` is a folder, for Parquet files."""
    quantity = sg.col("items.quantity")
    topology = sg.Topology("revenue-by-category")
    (
        topology.spout("orders", FileSpout(source, schema=ORDER), event_time="placed", max_delay="1m")
        .explode("items", empty_as_null=False, keep_nulls=False)  # An order with no items makes no row.
        .key_by("items.category")
        .window(sg.tumbling("1h"))
        .aggregate(units=quantity.sum(), revenue=(sg.col("items.price") * quantity).sum())
        .sink("out", FileSink(out, format="parquet"))
    )
    return topology
