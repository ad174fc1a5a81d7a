"""A PostgreSQL table's changes in, and rows out to a table."""

from streamgpu.connectors.postgres.sink import PostgresSink
from streamgpu.connectors.postgres.spout import PostgresCdcSpout

__all__ = ["PostgresCdcSpout", "PostgresSink"]
