"""The columns of the int64 table that describes fetched batches, with a row for each."""

ADDRESS = 0
SIZE = 1
"""Its bytes, header included."""
NEXT_OFFSET = 2
"""Compaction keeps this, even if it removes the last record."""
RECORDS = 3
"""0 for a control batch and for one that was aborted."""
WEIGHT = 4
"""About how many bytes it is when decompressed."""
BOUND = 5
"""The most that it can decompress to, or 0 if it is not compressed."""
COLUMNS = 6
