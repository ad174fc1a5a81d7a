"""The job whose checkpoints are in `signed-sums/`, and the script that made them: `python signed_sums.py FOLDER`.

Its aggregates of updating input were stored as sums of signs, in each format. If a folder stops restoring, mend the
reader: never make it again.
"""

import sys

import pyarrow as pa

import streamgpu as sg
from streamgpu.connectors import MemorySink, MemorySpout

ROWS, SAVED_ROWS = 90, 50
TABLE = pa.table(
    {
        "k": [row * row % 17 for row in range(ROWS)],
        "x": [None if row % 4 == 0 or row * row % 17 == 8 else row - 40 for row in range(ROWS)],
    }
)


def build(rows):
    topology, sink = sg.Topology("signed-sums", key_groups=2), MemorySink()
    total, n = sg.col("total"), sg.col("n")
    by_key = topology.spout("in", MemorySpout(TABLE.slice(0, rows))).key_by("k")
    totals = by_key.aggregate(n=sg.count(), total=sg.col("x").sum())
    signed = totals.key_by((n % 3).alias("class")).aggregate(
        keys=sg.count(),
        known=total.count(),
        total=total.sum(),
        mean=total.mean(),
        scaled=(n * 2).filter(total > 0).sum().fill_null(0) - sg.count(),
    )
    signed.sink("signed-out", sink)
    signed.aggregate(total=total.sum(), keys=sg.col("keys").sum()).sink("grand-out", grand := MemorySink())
    return topology, sink, grand


if __name__ == "__main__":
    build(SAVED_ROWS)[0].run(threads=1, device="cpu", checkpoint=sys.argv[1], at_end="suspend")
