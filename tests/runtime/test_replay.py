"""A job gives one answer with and without recordings, whatever turns up in the middle of its input."""

import io
import json
import math
import random
from collections import Counter, defaultdict

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSpout, MemorySpout
from streamgpu.core.errors import DataError
from streamgpu.devices.registry import get_device
from streamgpu.devices.replay import replayer
from tests.harness import bag, collect

START_MS, ROWS, BATCH_BYTES = 1_700_000_000_000, 24_000, 16 << 10
SCHEMA = pa.schema({"auction": pa.int64(), "name": pa.string(), "price": pa.int64(), "ts": pa.int64()})
PRICE = sg.col("price")


def eventful_lines():
    """Usual rows, among which come each of the things that a recording does not expect."""
    draw = random.Random(17)
    for at in range(ROWS):
        auction = at if 15_000 <= at < 19_000 else draw.randrange(20)  # A run of new keys fills the table.
        row = {"auction": auction, "name": f"n{auction}", "price": draw.randrange(300), "ts": START_MS + at}
        row["ts"] -= 5_000 * (at in (8_000, 8_001, 21_000))
        row |= {9_000: {"price": None}, 10_000: {"price": "free"}, 11_000: {"ts": None}}.get(at, {})
        row |= {12_000: {"name": 'a "quoted" one'}, 13_000: {"price": 250.0}}.get(at, {})
        padding = "" if 20_000 <= at < 20_600 else " " * 60  # Short lines outgrow the arenas.
        yield {7_000: '{"auction": 1, "pri', 14_000: ""}.get(at, json.dumps(row) + padding)


def expected(lines, key):
    groups, late, bad, latest = defaultdict(list), 0, 0, 0
    for line in filter(None, lines):
        row = json.loads(line) if line.rstrip().endswith("}") else {"ts": None}
        if row["ts"] is None or row["price"] == "free":
            bad += 1
        elif row["ts"] < (latest := max(latest, row["ts"])) - 1000:
            late += 1
        elif (row["price"] or 0) >= 100:
            groups[row["ts"] // 10_000 * 10_000, row[key]].append(row["price"])
    return Counter((*group, len(prices), sum(prices)) for group, prices in groups.items()), late, bad


class Lines(sg.EncodedSpout):
    bounded = True

    def __init__(self, lines, schema=SCHEMA, batch_rows=150, **options):
        super().__init__(schema, **options)
        self.lines, self.batch_rows = lines, batch_rows

    def partitions(self):
        return ["lines"]

    def open(self, partition, position):
        return _Lines(self.lines, self.batch_rows)


class _Lines(sg.Partition):
    def __init__(self, lines, batch_rows):
        self.lines, self.batch_rows, self.at = lines, batch_rows, 0

    def poll(self, max_bytes):
        first, self.at = self.at, self.at + self.batch_rows
        return sg.EncodedRecords(self.lines[first : self.at], first=first)

    def position(self):
        return self.at

    def finished(self):
        return self.at >= len(self.lines)


def run(topology, device_name, threads, monkeypatch, replays):
    """Returns the counts of the spout's stage."""
    with monkeypatch.context() as patch:
        patch.setattr(get_device(device_name), "batch_bytes", BATCH_BYTES)
        patch.setattr(replayer, "PATIENCE", replayer.PATIENCE if replays else math.inf)
        job = topology.start(threads=threads, device=device_name, autoscale=False)
        job.wait()
    stage = job.metrics()["stages"]["in"]
    assert stage["device"] == get_device(device_name).name
    return stage["replays"], stage["general_runs"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "key", "threads"),
    [("file", "auction", 2), ("messages", "name", 2), pytest.param("file", "name", 1, marks=pytest.mark.not_emulated)],
)
def test_rare_events_take_the_general_path_to_the_same_answer(device_name, source, key, threads, tmp_path, monkeypatch):
    lines = list(eventful_lines())
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    answers = []
    for replays in (True, False):
        topology = sg.Topology("eventful", latency="1h")
        spout = FileSpout(tmp_path / "in.jsonl", schema=SCHEMA) if source == "file" else Lines(lines)
        bids = topology.spout("in", spout, event_time="ts", max_delay="1s")
        totals = (
            bids.filter(PRICE >= 100).key_by(key).window(sg.tumbling("10s")).aggregate(n=sg.count(), sum=PRICE.sum())
        )
        sinks = collect(totals.select("window_start", key, "n", "sum")), collect(bids.late, "late")
        rejected = collect(bids.rejected, "bad")

        replayed, general = run(topology, device_name, threads, monkeypatch, replays)

        assert (replayed > general > 10) if replays else replayed == 0
        answers.append([bag(sink) for sink in (*sinks, rejected)])
    groups, late, bad = answers[0]
    assert (groups, late.total(), bad.total()) == expected(lines, key)
    assert answers[0] == answers[1]


def test_arrow_batches_are_replayed_with_and_without_nulls(device_name, monkeypatch):
    prices = [None if at in (2_500, 2_900) or at % 7 == 0 < at - 4_000 else at % 300 for at in range(8_000)]
    table = pa.table({"price": prices, "name": list(map(str, range(8_000))), "ts": range(START_MS, START_MS + 8_000)})
    topology = sg.Topology("arrow")
    bids = topology.spout("in", MemorySpout(table, batch_rows=100), event_time="ts")
    sink = collect(bids.filter(PRICE >= 100).select("name", double=PRICE * 2))

    replayed, general = run(topology, device_name, 1, monkeypatch, replays=True)

    assert replayed > 2 * general
    wanted = [{"name": str(at), "double": 2 * price} for at, price in enumerate(prices) if (price or 0) >= 100]
    assert sink.table().to_pylist() == wanted


def test_rows_are_shuffled_by_key_in_a_recording(device_name, monkeypatch):
    rows = [{"auction": at * at % 97, "name": f"n{at % 5}", "price": at % 300, "ts": START_MS} for at in range(9_000)]
    topology = sg.Topology("shuffled")
    bids = topology.spout("in", Lines(list(map(json.dumps, rows))), event_time="ts", max_delay="0s")
    sink = collect(bids.key_by("auction", "name", parallelism=3).top_k(1, by="price"))

    replayed, general = run(topology, device_name, 1, monkeypatch, replays=True)

    assert replayed + general == 3 * len(rows) // 150 and replayed > 5 * general
    best = {(row["auction"], row["name"]): row["price"] for row in sorted(rows, key=lambda row: row["price"])}
    assert bag(sink.current().select(["auction", "name", "price"])) == Counter(
        (*key, price) for key, price in best.items()
    )


@pytest.mark.parametrize("price_type", [pa.int64(), pa.float32()], ids=["in_kernel", "converted_on_host"])
def test_avro_is_replayed_around_its_rare_records(device_name, price_type, monkeypatch):
    fastavro = pytest.importorskip("fastavro")
    channel = {"type": "enum", "name": "Channel", "symbols": ["web", "app"]}
    types = {"channel": channel, "tags": {"type": "array", "items": "string"}, "price": ["null", "long"], "ts": "long"}
    writer = {"type": "record", "name": "Bid", "fields": [{"name": name, "type": type} for name, type in types.items()]}
    schema = pa.schema({"channel": pa.string(), "tags": pa.list_(pa.string()), "price": price_type, "ts": pa.int64()})
    parsed, messages, wanted = fastavro.parse_schema(writer), [], []
    for at in range(6_000):
        tags = [f"t{at}"] * (3_000 if at == 4_000 else at % 3)  # One list outgrows the arenas.
        row = {"channel": channel["symbols"][at % 2], "tags": tags, "price": at % 300 or None, "ts": START_MS + at}
        row["ts"] -= 5_000 * (at in (2_000, 5_000))
        fastavro.schemaless_writer(out := io.BytesIO(), parsed, row)
        messages.append({2_001: out.getvalue()[:-2], 2_500: b"\x08" + out.getvalue()[1:], 3_000: b""}.get(at))
        if messages[-1] is None:
            messages[-1] = out.getvalue()
            wanted.append(row)

    for replays in (True, False):
        topology = sg.Topology("avro", latency="1h")
        spout = Lines(messages, schema, 100, format="avro", message_schema=writer)
        bids = topology.spout("in", spout, event_time="ts", max_delay="1s")
        sink, late, bad = collect(bids), collect(bids.late, "late"), collect(bids.rejected, "bad")

        replayed, general = run(topology, device_name, 1, monkeypatch, replays)

        assert replayed > 45 and general > 4 if replays else replayed == 0
        assert sorted(sink.table().to_pylist() + late.table().to_pylist(), key=str) == sorted(
            pa.Table.from_pylist(wanted, schema).to_pylist(), key=str
        )
        assert (late.table().num_rows, bad.table().num_rows) == (2, 2)


def test_an_error_in_a_replayed_batch_names_its_row(device_name, monkeypatch):
    topology = sg.Topology("overflow")
    table = pa.table({"price": [1] * 5_000 + [1 << 62] + [1] * 99})
    collect(topology.spout("in", MemorySpout(table, batch_rows=100)).select(double=PRICE * 2))
    with pytest.raises(DataError, match=f"overflows.*The row has price = {1 << 62}"):
        run(topology, device_name, 1, monkeypatch, replays=True)
