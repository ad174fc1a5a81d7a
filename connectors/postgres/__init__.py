"""Rows into a PostgreSQL table."""

from streamgpu.connectors.postgres.sink import PostgresSink

__all__ = ["PostgresSink"]
