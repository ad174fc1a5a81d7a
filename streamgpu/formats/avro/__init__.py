"""Avro to columns and back. The kernel is driven by a table, so a new schema compiles nothing."""
