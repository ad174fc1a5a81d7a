"""Random events, and a run that crashes and changes its parallelism half way."""

import math

import numpy as np
import pyarrow as pa

import streamgpu as sg
from streamgpu.connectors import MemorySink
from streamgpu.testing import Harness
from tests.harness import Pushed, rows

SCHEMA = pa.schema({"id": pa.int64(), "key": pa.string(), "x": pa.int64(), "ts": pa.int64()})
DELAY_MS = 40


def events(count, seed=0, keys=("a", "a2", "", "a rather long key", None)):
    """Times cross zero, repeat often, and are never late."""
    random = np.random.default_rng(seed)
    times = (np.cumsum(random.choice([0, 0, 5, 10, 90], count)) + random.integers(0, DELAY_MS, count)) // 5 * 5 - 500
    return pa.table(
        {
            "id": np.arange(count) + 1000 * seed,
            "key": pa.array(keys, pa.string()).take(random.integers(len(keys), size=count)),
            "x": pa.array(random.integers(-4, 5, count), mask=random.random(count) < 0.15),
            "ts": times,
        },
        schema=SCHEMA,
    )


def topology_of(build, tables, **options):
    """`build` gets an unbounded stream for each table."""
    topology = sg.Topology("test", key_groups=8)
    options = {"event_time": "ts", "max_delay": f"{DELAY_MS}ms"} | options
    streams = [topology.spout(name, Pushed(table.schema), **options) for name, table in tables.items()]
    build(*streams).sink("out", MemorySink())
    return topology


def run(build, device, batch_rows, **tables):
    """`build(*streams, parallelism)` gives the output, which must not depend on any of what happens here."""
    job = Harness(topology_of(lambda *streams: build(*streams, 2), tables), device=device, seed=batch_rows)
    starts = range(0, max(map(len, tables.values())), batch_rows)

    def push(some):
        for start in some:
            for name, table in tables.items():
                job.push(name, table.slice(start, batch_rows))

    half = (len(starts) + 1) // 2
    push(starts[:half])
    job.checkpoint()
    push(starts[half : half + 1])
    job.crash()
    job.restore(topology_of(lambda *streams: build(*streams, 3), tables))
    push(starts[half + 1 :])
    job.finish()
    return job.output("out")


def sizes(device):
    """The emulated device is slow to launch, so it gets no single rows."""
    return (1, 16, 1000) if device == "cpu" else (45,)


def answer(duck, query, **tables):
    for name, table in tables.items():
        duck.register(name, table)
    return pa.table(duck.sql(query).arrow())


def assert_same(found, expected):
    """As bags of rows, with floats to within rounding."""
    assert found.schema.names == expected.schema.names
    assert expected.num_rows > 0

    def ordered(table):
        return sorted(rows(table), key=lambda row: [repr(value) for value in row if not isinstance(value, float)])

    for ours, theirs in zip(ordered(found), ordered(expected), strict=True):
        assert all(map(_close, ours, theirs)), (ours, theirs)


def _close(ours, theirs):
    if isinstance(ours, float) and theirs is not None:
        return math.isclose(ours, theirs, rel_tol=1e-9, abs_tol=1e-9) or (math.isnan(ours) and math.isnan(theirs))
    return ours == theirs


def applied(changes):
    """Return what an updating stream comes to. A retraction must be of a row that is there."""
    held = []
    for row in changes.to_pylist():
        (held.append if row.pop("_op") == "insert" else held.remove)(row)
    return pa.Table.from_pylist(held, changes.drop_columns("_op").schema)
