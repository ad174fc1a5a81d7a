"""Files of Debezium's change events, written out here. The tests of Kafka have real ones."""

import base64
import json
import random
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSpout, MemorySink
from streamgpu.testing import Harness
from tests.harness import collect
from tests.operators.suite import settled

TOAST = "__debezium_unavailable_value"
SCHEMA = pa.schema({"id": pa.int64(), "n": pa.int64(), "body": pa.string()})
NOON_MS = 1_709_640_000_000


def table_of(spout, by="id", device="cpu", rejected=None, **arguments):
    """Return the rows that are left. `rejected` is a list to put the bad records in."""
    topology, sink = sg.Topology("changes"), MemorySink()
    stream = topology.spout("in", spout, **arguments)
    stream.sink("out", sink)
    bad = None if rejected is None else collect(stream.rejected, "bad")
    topology.run(device=device)
    if bad is not None:
        rejected += bad.table().to_pylist()
    return sorted(sink.current().to_pylist(), key=lambda row: row[by])


def event(op, before=None, after=None):
    return {"before": before, "after": after, "source": {"ts_ms": NOON_MS}, "op": op}


def spout_of(path, events, **arguments):
    lines = (each if isinstance(each, bytes) else json.dumps(each).encode() for each in events)
    (path / "events.json").write_bytes(b"\n".join(lines))
    return FileSpout(path / "events.json", format="debezium", **arguments)


def random_events(rng, whole):
    """Return events, and the table that they leave. Unless they are `whole`, they say as little as they may."""
    table, events = {}, []
    for step in range(400):
        id, other, old = rng.randrange(30), rng.randrange(30), None
        if step == 100:
            table.clear()
            events.append(event("t"))
        elif (old := table.pop(id, None)) is None:
            table[id] = {"id": id, "n": step, "body": rng.choice([None, f"body {step}"])}
            events.append(event(rng.choice("cr"), None, table[id]))
        elif rng.random() < 0.3:
            events += [event("d", old if whole else {"id": id, "n": 0}), None]
        else:
            new = old | {"n": step, "id": id if other in table else other}
            table[new["id"]] = new
            before = old if whole else {"id": id} if new["id"] != id else None
            events.append(event("u", before, new | {"body": TOAST} if new["body"] and step % 2 else new))
    return events, [table[id] for id in sorted(table)]


@pytest.mark.parametrize("key", [None, "id"])
def test_events_leave_the_table_that_they_describe(tmp_path, device_name, key):
    events, table = random_events(random.Random(1), whole=key is None)
    schemas = None, {"type": "struct", "fields": []}
    wrapped = [{"schema": schemas[at % 2], "payload": each} if at % 3 == 0 else each for at, each in enumerate(events)]
    assert table_of(spout_of(tmp_path, wrapped, schema=SCHEMA, key=key), device=device_name) == table


@pytest.mark.parametrize("key", [[], "id"])
def test_a_followed_file_leaves_its_table_through_crashes(tmp_path, monkeypatch, key):
    monkeypatch.setattr(Harness, "_spout", lambda self, name, spout: spout)  # The real file, with its own positions.
    rng, path = random.Random(3), tmp_path / "events.json"
    events, table = random_events(rng, whole=not key)
    path.touch()

    def build():
        topology = sg.Topology("changes")
        collect(topology.spout("in", FileSpout(path, format="debezium", schema=SCHEMA, key=key, follow=True)))
        return topology

    job = Harness(build(), device="cpu")
    for first in range(0, len(events), 40):
        with path.open("a") as file:
            file.writelines(json.dumps(each) + "\n" for each in events[first : first + 40])
        job.advance("2s")
        if rng.random() < 0.5:
            job.checkpoint()
        if rng.random() < 0.7:
            job.crash()
            job.restore(build(), threads=rng.randint(1, 4))
    job.advance("2s")
    job.checkpoint()
    assert sorted(settled(job.output("out", committed=True))) == [tuple(row.values()) for row in table]
    with pytest.raises(sg.TopologyError, match="not as the bytes of events"):
        job.push("in", [b"{}"])


@pytest.mark.parametrize(
    ("change", "message"),
    [(event("d", {"id": 1, "n": 0}), "never inserted.*give key="), (event("u", None, {"id": 1}), 'no row "before"')],
)
def test_a_change_that_needs_a_key_is_an_error_though_the_sample_had_none(tmp_path, monkeypatch, change, message):
    monkeypatch.setattr(Harness, "_spout", lambda self, name, spout: spout)
    topology, events = sg.Topology("changes"), [event("c", None, {"id": 1, "n": 1}), b""]
    collect(topology.spout("in", spout_of(tmp_path, events, follow=True)))
    job = Harness(topology, device="cpu")
    with (tmp_path / "events.json").open("a") as file:
        print(json.dumps(change), file=file)
    with pytest.raises(sg.DataError, match=message):
        job.advance("2s")


@pytest.mark.parametrize("odd", [None, b',"more":{}}', b"x}"])
def test_events_that_share_a_wrapper_are_read_as_any_others(tmp_path, odd):
    events = [with_schema(decimal_field(1), event("c", None, {"id": id, "x": "BNI="})) for id in range(1000, 1003)]
    lines = [json.dumps(each, separators=",:").encode() for each in events]
    lines[1] = lines[1][:-1] + (odd or b"}")
    lines += [b"null", b'{"schema":null,"payload":null}']
    spout, bad = spout_of(tmp_path, lines, schema=pa.schema({"id": pa.int32(), "x": MONEY}), key="id"), []
    ids = [1000, 1002] if odd == b"x}" else [1000, 1001, 1002]
    assert table_of(spout, rejected=bad) == [{"id": id, "x": Decimal("123.4")} for id in ids]
    assert [row["payload"] for row in bad] == [lines[1]] * (odd == b"x}")


def test_files_are_read_in_order_and_repeats_do_no_harm(tmp_path):
    row = {"id": 1, "n": 1, "body": "large"}
    again = [event("u", None, row | {"n": 2, "body": TOAST}), event("d", {"id": 1}), event("c", None, row | {"id": 2})]
    for number, events in enumerate([[event("c", None, row)], again, again]):
        (tmp_path / f"{number}.json").write_text("\n".join(map(json.dumps, events)))
    spout = FileSpout(tmp_path, format="debezium", key=["id"], commit_time="at")
    assert table_of(spout, event_time="at") == [row | {"id": 2, "at": datetime(2024, 3, 5, 12, tzinfo=UTC)}]
    with pytest.raises(sg.ConnectorError, match="no order"):
        table_of(FileSpout(tmp_path, format="debezium", key="id", follow=True))


def test_a_delete_that_has_only_a_key_still_has_an_event_time(tmp_path):
    events = [event("c", None, {"id": id, "at": NOON_MS}) for id in (1, 2)] + [event("d", {"id": 1})]
    spout = spout_of(tmp_path, events, schema=pa.schema({"id": pa.int8(), "at": pa.timestamp("us")}), key="id")
    assert table_of(spout, event_time="at") == [{"id": 2, "at": datetime(2024, 3, 5, 12)}]


def decimal_field(scale):
    return {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": str(scale)}}


def timed(name, type="int64"):
    return {"type": type, "name": f"io.debezium.time.{name}"}


def with_schema(field, payload):
    row = {"type": "struct", "fields": [{"type": "int32", "field": "id"}, field | {"field": "x"}]}
    fields = [row | {"field": "before"}, row | {"field": "after"}, {"type": "string", "field": "op"}]
    return {"schema": {"type": "struct", "fields": fields}, "payload": payload}


MONEY, NOON = pa.decimal128(12, 2), datetime(2024, 3, 5, 12)


@pytest.mark.parametrize(
    ("column", "cases"),
    [
        (
            MONEY,
            [
                (decimal_field(2), "BNI=", Decimal("12.34")),
                (decimal_field(1), "BNI=", Decimal("123.4")),
                (decimal_field(3), "BNI=", "does not fit"),
                (decimal_field(2), "1234", Decimal("-26588.24")),
                (None, "/w==", Decimal("-0.01")),
                (None, {"scale": 4, "value": "ZA=="}, Decimal("0.01")),
                (None, {"scale": 999, "value": "ZA=="}, "does not fit"),
                (None, "-5.5000", Decimal("-5.5")),
                (None, 1e3, Decimal(1000)),
                (None, "1" * 77 + ".0", "does not fit"),
                (None, 0.125, "does not fit"),
                (None, "NAN", "does not fit"),
                ({"type": "string"}, "1234", Decimal(1234)),
            ],
        ),
        (MONEY, [(None, "1234", Decimal(1234)), (None, 7, Decimal(7))]),
        (MONEY, [(None, "-0.50", Decimal("-0.5")), (None, "1e2", Decimal(100)), (None, None, None)]),
        *((MONEY, [(None, "1.5", Decimal("1.5")), (None, bad, "does not fit")]) for bad in ('"2.5"', "0.125", "1e10")),
        (pa.decimal128(9, 0), [(None, "1234", "may be digits or base64")]),
        (
            pa.float64(),
            [(decimal_field(2), "MDk=", 123.45), ({"type": "string"}, "0.5", 0.5), (None, "BNI=", '"after.x"')],
        ),
        (pa.string(), [(decimal_field(2), "BNI=", "12.34"), (timed("Date", "int32"), 1, "1970-01-02")]),
        (
            pa.timestamp("ms"),
            [
                (timed("Timestamp"), NOON_MS, NOON),
                (timed("NanoTimestamp"), NOON_MS * 10**6 + 1, NOON),
                (timed("MicroTimestamp"), -1, datetime(1969, 12, 31, 23, 59, 59, 999000)),
                (timed("MicroTimestamp"), (1 << 63) - 1, "is infinite"),
                (timed("ZonedTimestamp", "string"), "2024-03-05T14:00:00.0001234+02:00", NOON),
                (timed("ZonedTimestamp", "string"), "-infinity", "not a finite time"),
            ],
        ),
        (pa.timestamp("ms"), [(None, NOON_MS * 1000, NOON), (None, 10**6, datetime(1970, 1, 1, 0, 0, 1))]),
        (pa.timestamp("us"), [(None, 19_787, datetime(2024, 3, 5))]),
        (pa.date32(), [(None, -1, date(1969, 12, 31)), (None, "2024-03-05", date(2024, 3, 5))]),
        (pa.time64("us"), [(None, 10**6, time(0, 0, 1)), (timed("Time", "int32"), 10**6, time(0, 16, 40))]),
        (pa.binary(), [(None, base64.b64encode(bytes(range(n))).decode(), bytes(range(n))) for n in range(5)]),
        (pa.list_(MONEY), [(None, ["BNI=", None], [Decimal("12.34"), None]), (None, ["AA==", "?"], '"x[]"')]),
        (pa.map_(pa.string(), pa.date32()), [(None, {"a": 1}, [("a", date(1970, 1, 2))])]),
    ],
)
def test_each_value_is_read_by_its_own_schema_or_rejected(tmp_path, column, cases):
    events = [event("c", None, {"id": id, "x": written}) for id, (_, written, _) in enumerate(cases)]
    events = [with_schema(case[0], each) if case[0] else each for case, each in zip(cases, events, strict=True)]
    spout, bad = spout_of(tmp_path, events, schema=pa.schema({"id": pa.int32(), "x": column}), key="id"), []
    found = {row["id"]: row["x"] for row in table_of(spout, rejected=bad)}
    reasons = {int(row["origin"].rpartition(":")[2]) - 1: row["reason"] for row in bad}
    for id, (_, written, expected) in enumerate(cases):
        assert found[id] == expected if id in found else isinstance(expected, str) and expected in reasons[id], written


def test_a_time_in_another_unit_is_rejected_where_no_sample_has_shown_the_unit(tmp_path):
    spout = spout_of(tmp_path, [], schema=pa.schema({"id": pa.int32(), "x": pa.timestamp("us")}), key="id")
    (tmp_path / "events.json").write_text(json.dumps(event("c", None, {"id": 1, "x": NOON_MS})))
    with pytest.raises(sg.DataError, match=r"looks like timestamp\[ms\]"):
        table_of(spout)


def test_what_is_no_usable_change_is_rejected_and_costs_no_other(tmp_path):
    rng, row = random.Random(2), {"id": 1, "n": 1, "body": "a"}
    known = {
        json.dumps(event("x", None, row)): "is not a change event",
        json.dumps(event("c")): 'no row "after"',
        json.dumps(event("d")): "no value for its key, id",
        json.dumps(event("c", None, row | {"body": TOAST})): 'left out the large value of "body"',
        json.dumps({"schema": {"type": 7}, "payload": event("c", None, row)}): "not a Kafka Connect schema",
    }
    good = [event("c", None, {"id": id, "n": id, "body": None}) for id in range(10**6, 10**6 + 300)]
    events, whole = (
        [*map(str.encode, known), event("m")],
        json.dumps(with_schema({"type": "int64"}, event("c", None, row))),
    )
    for each in good:
        at = rng.randrange(len(whole))
        events += [f"{whole[:at]}{rng.choice('{}[],:0 x')}{whole[at + rng.randrange(3) :]}".encode(), each]
    bad = []
    found = table_of(spout_of(tmp_path, [good[0], *events], schema=SCHEMA, key="id"), rejected=bad)
    assert found[-300:] == [each["after"] for each in good] and 100 < len(bad) < 305
    assert all(text in row["reason"] for text, row in zip(known.values(), bad, strict=False))


@pytest.mark.parametrize(
    ("events", "arguments", "message"),
    [
        ([event("u", None, {"id": 1})], {}, "do not repeat the whole row.*Give key="),
        ([event("c", None, {"id": 1, "n": 1}), event("d", {"id": 1, "n": None})], {}, "do not repeat the whole row"),
        ([event("c", None, {"id": 1})], {"commit_time": "at"}, "needs a key"),
        ([event("c", None, {"id": 1})], {"key": "ID"}, 'has "ID", which is not in schema='),
        ([event("c", None, {"other": 1})], {"schema": SCHEMA}, "schema= is the table's row"),
        ([{"id": 1}], {"schema": SCHEMA}, "No sampled message is a change event"),
    ],
)
def test_a_mistake_is_named(tmp_path, events, arguments, message):
    with pytest.raises((sg.TopologyError, sg.ConnectorError), match=message):
        spout_of(tmp_path, events, **arguments)
