"""Operators that take each key's rows in event order: deduplication and rolling features."""
