"""Connectors that are written against the public API alone."""

import csv
import io
import itertools
import json
import re
import struct

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSink, MemorySink

SCHEMA = pa.schema({"id": pa.int64(), "note": pa.string(), "price": pa.float64()})
AVRO = {
    "type": "record",
    "name": "Order",
    "fields": [{"name": "id", "type": "long"}, {"name": "note", "type": "string"}, {"name": "price", "type": "double"}],
}
ROWS = [{"id": n, "note": f'é "{n}",\nnext', "price": n / 4} for n in range(500)]


def as_json(row):
    return json.dumps(row).encode()


def as_avro(row):
    """Written out, since the device tests must run on a GPU host that has no Avro library."""

    def long(n):  # Zigzag, in at most two bytes.
        return bytes([2 * n] if n < 64 else [2 * n & 0x7F | 0x80, 2 * n >> 7])

    note = row["note"].encode()
    return long(row["id"]) + long(len(note)) + note + struct.pack("<d", row["price"])


def as_csv(row):
    csv.writer(out := io.StringIO()).writerow(row.values())
    return out.getvalue().removesuffix("\r\n" * (row["id"] % 2)).encode()


FORMATS = {
    "json": (as_json, b'{"id": ', {}),
    "avro": (as_avro, b"\2\xff", {"message_schema": AVRO}),
    "csv": (as_csv, b'1,"open,2', {}),
}


class Queue(sg.EncodedSpout):
    bounded = True

    def __init__(self, records, pack=list, step=64, schema=SCHEMA, **options):
        super().__init__(schema, **options)
        self.records, self.pack, self.step = records, pack, step

    def partitions(self):
        return ["0"]

    def open(self, partition, position):
        return Reader(self, position or 0)


class Reader(sg.Partition):
    def __init__(self, queue, offset):
        self.queue, self.offset = queue, offset

    def poll(self, max_bytes):
        first, records = self.offset, self.queue.records[self.offset : self.offset + self.queue.step]
        self.offset += len(records)
        return sg.EncodedRecords(self.queue.pack(records), first=first, label="offset") if len(records) else None

    def position(self):
        return self.offset

    def finished(self):
        return self.offset == len(self.queue.records)


def build(spout, *columns):
    topology, good, bad = sg.Topology("orders"), MemorySink(), MemorySink()
    stream = topology.spout("in", spout)
    (stream.select(*columns) if columns else stream).sink("good", good)
    stream.rejected.sink("bad", bad)
    return topology, good, bad


def run(spout, *columns, **options):
    topology, good, bad = build(spout, *columns)
    report = topology.run(**options)
    return good.table().to_pylist(), bad.table().to_pylist(), report


@pytest.mark.parametrize("format", FORMATS)
def test_records_are_decoded_skipped_or_rejected(format, device_name):
    encode, damaged, options = FORMATS[format]
    records = list(map(encode, ROWS))
    records[70:70] = [None, damaged, b""]
    good, bad, report = run(Queue(records, format=format, **options), device=device_name)
    assert good == ROWS
    assert [(row["origin"], row["payload"]) for row in bad] == [("offset 71", damaged)]
    assert (report.rows_read, report.rows_rejected, report.rows_skipped) == (503, 1, 2)


@pytest.mark.parametrize(("format", "record"), [("json", b'{"id": 1, "price": "x"}'), ("csv", b"1,a,x")])
def test_a_column_that_is_not_used_is_not_converted(format, record):
    assert run(Queue([record], format=format), "id")[:2] == ([{"id": 1}], [])
    assert '"price"' in run(Queue([record], format=format))[1][0]["reason"]


@pytest.mark.parametrize("format", ["json", "avro"])
def test_explain_shows_the_kernels_and_the_columns_that_are_decoded(format):
    text = build(Queue([], format=format, **FORMATS[format][2]), "id")[0].explain()
    assert f"decode {format} in kernels: id\n" in text.lower()


def test_records_may_be_lines_or_a_slice_of_an_arrow_array():
    records = list(map(as_json, ROWS))
    assert run(Queue(records, pack=lambda some: b"\r\n".join(some) + b"\n"))[0] == ROWS
    for type in (pa.string(), pa.large_binary()):
        assert run(Queue(pa.array(records, type), pack=lambda some: some))[0] == ROWS


@pytest.mark.parametrize("step", [1, 3, 64])
def test_a_csv_record_never_reaches_into_its_neighbour(step):
    records = [b'1;"open;1', b'2;close";2,5', b"", b"3;a;3\n4;b;4", b"5;a", b"6;\xff;6", b'7;"a\nb";7\r\n', b";;"]
    good, bad, _ = run(Queue(records, step=step, format="csv", delimiter=";", decimal=","))
    assert [tuple(row.values()) for row in good] == [(2, 'close"', 2.5), (7, "a\nb", 7.0), (None, None, None)]
    assert [(row["origin"], row["payload"]) for row in bad] == [(f"offset {n}", records[n]) for n in (0, 3, 4, 5)]
    assert "just one record" in bad[1]["reason"]


def test_a_resumed_run_reads_on_and_numbers_its_records_as_before(tmp_path):
    records = list(map(as_json, ROWS))
    assert run(Queue(records[:100]), checkpoint=tmp_path, at_end="suspend")[0] == ROWS[:100]
    good, bad, _ = run(Queue([*records, b"{"]), checkpoint=tmp_path)
    assert (good, bad[0]["origin"]) == (ROWS[100:], "offset 500")


def test_a_secret_in_a_bad_record_is_not_shown():
    topology = sg.Topology("logins")
    schema = pa.schema({"id": pa.int64(), "password": pa.string()})
    topology.spout("in", Queue([b"x,hunter2"], schema=schema, format="csv")).sink("out", MemorySink())
    with pytest.raises(sg.DataError, match="offset 0") as caught:
        topology.run()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "xml"}, 'must be "json", "avro" or "csv"'),
        ({"format": "avro"}, "needs the schema"),
        ({"delimiter": ";"}, 'only for format="csv"'),
        ({"format": "avro", "message_schema": AVRO | {"fields": AVRO["fields"][:2]}}, 'no field for column "price"'),
        ({"format": "csv", "schema": pa.schema({"a": pa.list_(pa.int8())})}, "cannot be read from CSV"),
    ],
)
def test_wrong_options_are_refused_as_the_spout_is_made(options, message):
    with pytest.raises(sg.TopologyError, match=re.escape(message)):
        Queue([], **options)


@pytest.mark.parametrize(("records", "message"), [([], "at least one record"), ("{}", "not one string")])
def test_wrong_records_stop_the_run(records, message):
    with pytest.raises(sg.StreamError, match=message):
        run(Queue([b"{}"], pack=lambda _: records))


def test_only_an_encoded_spout_may_return_encoded_records():
    class Plain(sg.Spout):
        schema, bounded, partitions = SCHEMA, True, Queue.partitions

        def open(self, partition, position):
            return Reader(Queue([b"{}"]), 0)

    with pytest.raises(sg.BoltError, match="only if its spout is an EncodedSpout"):
        run(Plain())


def test_an_endless_spout_may_mix_batches_with_encoded_records():
    class Mixing(Reader):
        def poll(self, max_bytes):
            records = super().poll(max_bytes)
            return pa.RecordBatch.from_pylist([ROWS[self.offset - 1]]) if records and self.offset % 2 else records

    class Endless(Queue):
        bounded = False

        def open(self, partition, position):
            return Mixing(self, 0)

    stream = sg.Topology("mixed").spout("in", Endless(list(map(as_json, ROWS[:10])), step=1))
    rows = (row for batch in stream.batches() for row in batch.to_pylist())
    assert list(itertools.takewhile(lambda row: row["id"] < 9, rows)) == ROWS[:9]


def test_a_spout_learns_its_context_and_names_its_input(tmp_path):
    class Named(Queue):
        def set_topology_context(self, context):
            seen.append((context.topology, context.name, context.checkpointed))

        def input_origins(self, topology):
            return [sg.InputOrigin(("queue", self.name))]

    def copy(name):
        spout, topology = Named([as_json(ROWS[0])]), sg.Topology("copy")
        spout.name = name
        topology.spout("in", spout).sink("out", FileSink(tmp_path, format="json"))
        topology.run()

    seen = []
    copy("a")
    assert seen == [("copy", "in", False)]
    with pytest.raises(sg.StreamError, match="if_exists"):
        copy("a")
    copy("b")
    assert len(list(tmp_path.glob("*.jsonl"))) == 2


def test_a_sink_learns_its_key_and_how_the_run_begins_and_ends():
    class Upserts(sg.Sink):
        changelog_mode = "upsert"

        def check_update_key(self, key):
            calls.append(tuple(key))
            return key

        def before_first_write(self, start):
            calls.append((start.checkpoint, start.bounded))

        def write(self, batch):
            pass

        def before_last_prepare(self, complete):
            calls.append(complete)

    calls, topology = [], sg.Topology("totals")
    orders = topology.spout("in", Queue(list(map(as_json, ROWS))))
    orders.key_by("id", emit="1s").aggregate(n=sg.count()).sink("out", Upserts())
    topology.run()
    assert calls == [("id",), (None, True), True]
