"""Drives a FileSpout and a FileSink through their contracts, as the runtime does."""

import json
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from streamgpu.core.bolt import Context
from streamgpu.devices.cpu import HOST


@dataclass
class Read:
    batches: list = field(default_factory=list)
    origins: list = field(default_factory=list)
    """Of the good rows."""
    rejected: list = field(default_factory=list)
    """(origin, payload, reason)"""
    marks: list = field(default_factory=list)
    """After each chunk: its position, and how many good and bad rows came before that."""
    records: int = 0
    nbytes: int = 0

    @property
    def rows(self):
        return [row for batch in self.batches for row in batch.to_pylist()]

    @property
    def table(self):
        return pa.Table.from_batches(self.batches)

    @property
    def lines(self):
        return [line_of(origin) for origin in self.origins]

    @property
    def bad(self):
        return [(line_of(origin), payload) for origin, payload, _ in self.rejected]

    @property
    def reasons(self):
        return [reason for _, _, reason in self.rejected]


def line_of(origin):
    return int(origin.rpartition(":")[2])


def read(spout, max_bytes=1 << 20, *, wanted=None, position=None, stream=HOST):
    """Poll each partition to its end, then decode its chunks from last to first."""
    result = Read()
    names = spout.partitions()
    decoder = spout.make_decoder(spout.schema if wanted is None else wanted)
    for name in names:
        partition = spout.open(name, position)
        polled = []
        while not partition.finished():
            if (chunk := partition.poll(max_bytes)) is not None:
                polled.append((chunk, json.loads(json.dumps(partition.position()))))
        span = 0
        decoded = [decoder.decode(chunk, stream) for chunk, _ in reversed(polled)][::-1]
        parts = ((one, *each) for first, each in zip(decoded, polled, strict=True) for one in first.parts())
        for one, chunk, after in parts:
            batch = one.batch.to_arrow(stream)
            keep = one.batch.keep
            kept = np.ones(one.batch.rows) if keep is None else stream.download_array(keep, np.uint8)[: one.batch.rows]
            assert one.records == len(batch) + len(one.bad_rows)
            result.batches.append(batch)
            result.origins += one.origins(np.flatnonzero(kept), span).to_pylist()
            if len(one.bad_rows):
                facts = one.origins(one.bad_rows, span), one.payloads(one.bad_rows), one.reasons
                result.rejected += zip(*(fact.to_pylist() for fact in facts), strict=True)
            if one.rest is None:
                result.marks.append((after, len(result.origins), len(result.rejected)))
                result.nbytes += chunk.nbytes
            result.records += one.records
            span += one.span
        partition.close()
    return result


def assert_resumes_anywhere(spout, max_bytes):
    whole = read(spout, max_bytes)
    rows = whole.rows
    assert len(whole.marks) > 2
    for position, good, bad in whole.marks:
        rest = read(spout, 3 * max_bytes, position=position)
        assert (rest.rows, rest.origins, rest.rejected) == (rows[good:], whole.origins[good:], whole.rejected[bad:])


def opened(sink, schema):
    sink.check(schema)
    sink.open(Context("out", schema))
    return sink


def write(sink, table, batch_rows=1000):
    opened(sink, table.schema)
    for batch in table.to_batches(batch_rows):
        sink.write(batch)
    sink.commit(sink.prepare(0))
    sink.close()
