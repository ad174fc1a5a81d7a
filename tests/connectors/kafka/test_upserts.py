"""KafkaSink(mode="upsert") against a real broker, and KafkaSpout reading its topic back as a changelog."""

import json
import math
import random
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import KafkaSink, MemorySink
from streamgpu.connectors.kafka.upserts import UpsertBuffer
from tests.connectors.kafka.clients import bounded, consume, end_of, patiently, produce, read_all, write, writing
from tests.harness import collect, source
from tests.kafka_broker import needs_broker

pytestmark = needs_broker


def changes(*rows):
    """Each row is a key and a number, which is negative in a retraction."""
    ops = ["insert" if n > 0 else "retract" for _, n in rows]
    return pa.record_batch(
        {"k": pa.array([k for k, _ in rows], pa.string()), "n": [abs(n) for _, n in rows], "_op": ops}
    )


def messages_in(kafka, topic):
    return [(message.key(), message.value() and json.loads(message.value())) for message in consume(kafka, topic)]


def test_an_update_is_one_message_and_a_delete_is_a_tombstone(kafka):
    topic = kafka.create_topic()
    write(
        KafkaSink(topic, servers=kafka.servers, mode="upsert", key="k"),
        changes(("a", 1), ("b", 1), (None, 1)),
        changes(("a", -1), ("a", 2), ("a", -2), ("a", 3), ("b", -1), (None, -1)),
        changes(("a", -3)),
        changes(("b", 2)),
    )
    written = [(b"a", 1), (b"b", 1), (None, 1), (b"a", 3), (b"b", 2)]
    rows = [(key, {"k": key and key.decode(), "n": n}) for key, n in written]
    assert messages_in(kafka, topic) == [*rows, (None, None), (b"a", None)]


def test_with_no_checkpoints_a_delete_is_written_after_a_moment(kafka, monkeypatch):
    monkeypatch.setattr("streamgpu.connectors.kafka.sink._HOLD_SECONDS", 0.05)
    topic, batch = kafka.create_topic(), changes(("a", -1))
    with writing(KafkaSink(topic, servers=kafka.servers, mode="upsert", key="k"), batch.schema) as sink:
        sink.write(batch)
        for _ in patiently():
            sink.on_tick()
            if end_of(kafka, topic):
                break
    assert messages_in(kafka, topic) == [(b"a", None)]


@pytest.mark.parametrize("max_bytes", [1, 12_000, 1 << 30])
def test_held_retractions_stay_within_their_bound_and_leave_the_right_table(max_bytes):
    rng, buffer, table, applied, deletes = random.Random(max_bytes), UpsertBuffer(max_bytes), {}, {}, 0

    def delete(came_by):
        _, keys = buffer.take_deletes(came_by) or (None, pa.array([]))
        for key in keys.to_pylist():
            applied.pop(key, None)
        return len(keys)

    for step in range(1, 200):
        rows = []
        for key in rng.choices([None, *map(str, range(300))], k=rng.randrange(1, 60)):
            rows.append((key, -table.pop(key) if key in table else table.setdefault(key, step)))
        written, keys = buffer.add(batch := changes(*rows), batch["k"], step)
        applied |= zip(keys.to_pylist(), written["n"].to_pylist(), strict=True)
        deletes += delete(-math.inf)
        assert buffer._nbytes <= max_bytes
        if step % 50 == 0:
            delete(math.inf)
            assert applied == table
    assert (deletes > 0) == (max_bytes < 1 << 30)


def test_an_updating_result_is_written_by_its_own_key_and_read_back(kafka, device_name, tmp_path):
    topic, rng = kafka.create_topic(partitions=3, settings={"cleanup.policy": "compact"}), random.Random(4)
    visits = [(rng.choice(["é", '"', None]), rng.randrange(20)) for _ in range(600)]
    topology, rows = source(dict(zip(["shop", "item"], zip(*visits, strict=True), strict=True)), 7)
    odd = rows.key_by("shop", "item").aggregate(n=sg.count()).filter(sg.col("n") % 2 == 1)
    odd.sink("out", KafkaSink(topic, servers=kafka.servers, mode="upsert"), parallelism=2)
    topology.run(device="cpu", checkpoint=tmp_path, checkpoint_interval="10ms")

    counts = {visit: visits.count(visit) for visit in visits if visits.count(visit) % 2}
    last = {tuple(json.loads(key).values()): row for key, row in messages_in(kafka, topic)}
    expected = {(shop, item): {"shop": shop, "item": item, "n": n} for (shop, item), n in counts.items()}
    assert {key: row for key, row in last.items() if row} == expected and None in last.values()

    schema, key = pa.schema({"shop": pa.string(), "item": pa.int64(), "n": pa.int64()}), ["shop", "item"]
    spout = bounded(kafka, topic, schema=schema, key=key, metadata={"tombstone": "gone"})
    topology, table = sg.Topology("back"), MemorySink()
    topology.spout("in", spout).as_changelog(key=key, deleted="gone").sink("out", table)
    assert topology.run(device=device_name).rows_skipped == 0
    assert {(row["shop"], row["item"]): row["n"] for row in table.current().to_pylist()} == counts


@pytest.mark.parametrize(
    "keys",
    [
        pa.array([-3, None], pa.int32()),
        pa.array(["", "é", None]),
        pa.array([b"\xff", b""]),
        pa.array([True, False]),
        pa.array([0.1, math.inf]),
        pa.array([Decimal("1.50")]),
        pa.array([date(2024, 3, 1)]),
        pa.array([datetime(2024, 3, 1, 2, 3, 4, 5, UTC)], pa.timestamp("us", "Asia/Tokyo")),
    ],
    ids=lambda keys: str(keys.type),
)
def test_a_tombstone_gives_back_the_key_that_was_written(kafka, keys):
    topic = kafka.create_topic()
    batch = pa.record_batch({"k": keys, "n": [1] * len(keys), "_op": ["retract"] * len(keys)})
    write(KafkaSink(topic, servers=kafka.servers, mode="upsert", key="k"), batch)
    spout = bounded(kafka, topic, schema=batch.select(["k", "n"]).schema, key="k", metadata=["tombstone"])
    assert read_all(spout).rows == [{"k": key, "n": None, "tombstone": True} for key in keys.to_pylist()]


def test_tombstones_are_rows_among_bad_and_empty_messages_whichever_columns_are_used(kafka):
    topic = kafka.create_topic()
    pairs = [(b"1", b'{"n": 1}'), (b"one", None), (b"2", b"{"), (b"3", b""), (b"1", None)]
    produce(kafka, topic, [{"key": key, "value": value} for key, value in pairs])
    topology = sg.Topology("tombstones")
    stream = topology.spout("in", bounded(kafka, topic, key="n", metadata=["tombstone"]))
    out, bad = collect(stream.select("n")), collect(stream.rejected, "bad")
    report = topology.run(device="cpu")
    assert (out.table()["n"].to_pylist(), report.rows_skipped, report.rows_rejected) == ([1, 1], 1, 2)
    assert bad.table()["reason"][0].as_py().startswith("a tombstone's key cannot be read")
    assert read_all(bounded(kafka, topic, metadata=["key", "tombstone"])).rows[1:] == [
        {"n": None, "key": key, "tombstone": True} for key in (b"one", b"1")
    ]


def test_a_key_that_would_merge_rows_is_refused():
    _, rows = source({"a": [1], "b": [2]})
    counts = rows.key_by("a", "b").aggregate(n=sg.count())
    with pytest.raises(sg.TopologyError, match='key= lacks "b"'):
        counts.sink("out", KafkaSink("t", servers="127.0.0.1:1", mode="upsert", key="a"))
