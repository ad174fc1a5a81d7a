"""Operators that take each key's rows in event order: deduplication, rolling features and patterns."""
