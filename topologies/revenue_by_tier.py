"""Keeps a Postgres table of revenue by customer tier up to date, as orders and customers change.

streamgpu run topologies/revenue_by_tier.py --param dsn=postgresql://writer@localhost/shop --checkpoint state

The server needs wal_level = logical, and tables that have at least these columns:

CREATE TABLE customers (id bigint PRIMARY KEY, tier text);
CREATE TABLE orders (id bigint PRIMARY KEY, customer_id bigint, amount numeric(12, 2));
"""

import streamgpu as sg
from streamgpu.connectors import PostgresCdcSpout, PostgresSink


def build(dsn: str, orders: str = "orders", customers: str = "customers", out: str = "revenue_by_tier") -> sg.Topology:
    """The last three are the names of tables. `out` is made if it is missing."""
    topology = sg.Topology("revenue-by-tier")
    sales = topology.spout("orders", PostgresCdcSpout(dsn, orders, columns=["customer_id", "amount"]))
    tiers = topology.spout("customers", PostgresCdcSpout(dsn, customers, columns=["id", "tier"]))
    (
        sales.join(tiers, left_on="customer_id", right_on="id")
        .key_by("tier")
        .aggregate(orders=sg.count(), revenue=sg.col("amount").sum())
        .sink("out", PostgresSink(out, dsn=dsn, create=True))
    )
    return topology
