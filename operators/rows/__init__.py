"""The bolts that keep whole rows: joins, top-N, deduplication and rolling features."""
