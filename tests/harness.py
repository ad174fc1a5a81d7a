"""Small spouts and shortcuts for tests of whole topologies."""

import time
from collections import Counter, deque

import pyarrow as pa

import streamgpu as sg
from streamgpu.connectors import MemorySink, MemorySpout

PATIENCE_SECONDS = 120


def source(columns, batch_rows=None, *, latency="100ms", **options):
    """Return a topology and the stream of one table."""
    topology = sg.Topology("test", latency=latency)
    return topology, topology.spout("in", MemorySpout(pa.table(columns), batch_rows=batch_rows), **options)


def collect(stream, name="out"):
    sink = MemorySink()
    stream.sink(name, sink)
    return sink


def rows(table):
    """As tuples, with timestamps as epoch milliseconds."""
    table = table.table() if isinstance(table, MemorySink) else table
    columns = [
        column.cast(pa.timestamp("ms", column.type.tz)).cast(pa.int64())
        if pa.types.is_timestamp(column.type)
        else column
        for column in table.columns
    ]
    return list(zip(*(column.to_pylist() for column in columns), strict=True))


def bag(table):
    return Counter(rows(table))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.002)


class Pushed(sg.Spout):
    """Partitions that a test fills, before or during a run. It notes which were closed."""

    def __init__(self, schema, names=("a",), *, bounded=False):
        self.schema = pa.schema(schema)
        self.bounded = bounded
        self.waiting = {name: deque() for name in names}
        self.closed = []

    def push(self, partition="a", **columns):
        self.waiting[partition].append(pa.record_batch(columns, schema=self.schema))

    def partitions(self):
        return list(self.waiting)

    def open(self, partition, position):
        return _Waiting(self, partition)


class _Waiting(sg.Partition):
    def __init__(self, spout, name):
        self.spout, self.name, self.batches, self.taken = spout, name, spout.waiting[name], 0

    def poll(self, max_bytes):
        if not self.batches:
            return None
        self.taken += 1
        return self.batches.popleft()

    def position(self):
        return self.taken

    def finished(self):
        return self.spout.bounded and not self.batches

    def close(self):
        self.spout.closed.append(self.name)


class Endless(sg.Spout):
    """The numbers from 0, as fast as they are asked for."""

    schema = pa.schema({"n": pa.int64()})

    def partitions(self):
        return ["numbers"]

    def open(self, partition, position):
        return _Counting()


class _Counting(sg.Partition):
    next = 0

    def poll(self, max_bytes):
        self.next += 10_000
        return pa.record_batch({"n": pa.arange(self.next - 10_000, self.next)})

    def position(self):
        return self.next
