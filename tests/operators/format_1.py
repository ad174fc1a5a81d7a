"""The job whose checkpoint is in `format-1/`, and the script that made it: `python -m tests.operators.format_1 FOLDER`.

It has every built-in bolt with state that `tests/restore/format_1.py` lacks. If the folder stops restoring, mend the
reader: never make it again, and change this job only as a user would have to.
"""

import sys
from decimal import Decimal

import pyarrow as pa

import streamgpu as sg
from streamgpu.connectors import MemorySink, MemorySpout

ROWS = 60
SAVED_ROWS = 35
START_MS = 1_700_000_000_000


def _cycle(type, *values):
    return pa.array([values[row % len(values)] for row in range(ROWS)], type)


TABLE = pa.table(
    {
        "k": _cycle(pa.int64(), 1, None, -(2**40), 1, 7),
        "x": _cycle(pa.int64(), 5, -3, None, 1000, 5, 12, 8),
        "s": _cycle(pa.string(), "é", "", None, "more than eight bytes", "a", "b"),
        "d": _cycle(pa.decimal128(30, 2), Decimal("-0.01"), None, Decimal(10**25), Decimal("2.50")),
        "ts": [START_MS + (row - row % 3 * 2) // 2 * 5 for row in range(ROWS)],
    }
)


def _bolts(a, b, tasks):
    x, s, d = map(sg.col, "xsd")
    keyed, pair = a.key_by("k", parallelism=tasks), {"on": "k", "parallelism": tasks}
    common = {
        "rows": sg.count(),
        "deviation": x.std(),
        "first": s.first(),
        "top": s.max_by("x"),
        "distinct": x.filter(x > 3).n_unique(),
        "distinct_too": x.filter(x < 10).n_unique(),
        "median": x.approx_quantile(0.5),
    }
    other = {"last": s.last(), "total": d.sum(), "estimate": s.approx_n_unique()}
    features = {
        "before": s.shift(),
        "sum": x.shift().rolling_sum(3),
        "top": x.rolling_max("30ms"),
        "ewm": x.ewm_mean(span=4),
    }
    return {
        "hopping": keyed.window(sg.hopping("50ms", every="20ms")).aggregate(**common),
        "early": keyed.window(sg.tumbling("70ms"), emit="1s").aggregate(**common),
        "days": keyed.window(sg.tumbling("1d", timezone="Asia/Kolkata")).aggregate(**other),
        "sessions": keyed.window(sg.session("11ms")).aggregate(**common),
        "counts": keyed.window(sg.count_window(4)).aggregate(**common),
        "running": keyed.aggregate(**common),
        "top": keyed.window(sg.tumbling("70ms")).top_k(2, by="x", rank="place"),
        "running-top": keyed.top_k(2, by="x"),
        "unique": a.unique("k", within="25ms", parallelism=tasks),
        "rolling": keyed.in_order(forget_after="1s").with_columns(**features),
        "interval": a.join(b, how="full", within="6ms", **pair),
        "window-join": a.join(b, how="left", window=sg.tumbling("70ms"), **pair),
        "as-of": a.join_asof(b, by="k", tolerance="40ms", parallelism=tasks),
        "kmeans": a.kmeans(["x", "k"], [[0.0, 0.0], [900.0, 1.0]], every="25ms"),
    }


class _Listing(sg.Bolt):
    schema = pa.schema({"rows": pa.string()})

    def process(self, batch, out):
        out.emit({"rows": [str(batch.select(["x", "s", "d"]).to_pylist())]})


def build(rows, tasks):
    """Return the topology that reads so many rows of each input, and the sink of each bolt."""
    topology = sg.Topology("format-1", key_groups=2)
    a, b = (topology.spout(name, MemorySpout(TABLE.slice(0, rows)), event_time="ts", max_delay="15ms") for name in "ab")
    b = b.filter(sg.col("x").is_not_null())
    streams = {name: stream.named(name) for name, stream in _bolts(a, b, tasks).items()}
    streams["whole-windows"] = a.key_by("k", parallelism=tasks).window(sg.tumbling("70ms")).bolt("whole", _Listing())
    sinks = {name: MemorySink() for name in streams}
    for name, stream in streams.items():
        stream.sink(f"{name}-out", sinks[name])
    return topology, sinks


def run_first_rows(store):
    topology, sinks = build(SAVED_ROWS, 2)
    topology.run(threads=2, device="cpu", checkpoint=store, at_end="suspend")
    return sinks


if __name__ == "__main__":
    run_first_rows(sys.argv[1])
