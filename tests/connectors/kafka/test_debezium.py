"""Real Debezium's events, from a topic and from files, against the table in Postgres."""

import base64
import json
import random
from contextlib import ExitStack

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSpout, KafkaSink, KafkaSpout
from streamgpu.connectors.kafka.formats.framing import header
from tests.conftest import _unavailable
from tests.connectors.kafka.clients import produce
from tests.connectors.test_debezium import table_of
from tests.debezium_engine import debezium
from tests.formats.avro.test_avro import write
from tests.harness import wait_until
from tests.kafka_broker import BrokerUnavailable, needs_broker
from tests.postgres_server import PostgresServer, find_programs
from tests.schema_registry import SmallRegistry

pytestmark = needs_broker

COLUMNS = {
    "id": ("int PRIMARY KEY", pa.int32(), "{id}"),
    "price": ("numeric(12, 2) NOT NULL", pa.decimal128(12, 2), "{n} / 100.0"),
    "whole": ("numeric(9)", pa.decimal128(9, 0), "{n} % 10000"),
    "free": ("numeric", pa.decimal128(38, 18), "round({n} / 7.0, abs({n}) % 6)"),
    "day": ("date", pa.date32(), "date '2024-03-05' + {n} % 9999"),
    "clock3": ("time(3)", pa.time32("ms"), "time '12:00' + {n} * interval '1 ms'"),
    "clock": ("time", pa.time64("us"), "time '12:00' + {n} * interval '1 us'"),
    "at3": ("timestamp(3)", pa.timestamp("ms"), "timestamp '2024-03-05' + {n} * interval '1 ms'"),
    "at": ("timestamp", pa.timestamp("us"), "timestamp '2024-03-05' + {n} * interval '1 us'"),
    "zoned": ("timestamptz", pa.timestamp("us", "UTC"), "timestamptz '2024-03-05 01:00+02' + {n} * interval '1 us'"),
    "fees": ("numeric(6, 2)[]", pa.list_(pa.decimal128(6, 2)), "ARRAY[{n} % 99, NULL, 0.5]"),
    "body": ("text", pa.string(), "repeat('é{id}', {size})"),
    "data": ("bytea", pa.binary(), "repeat('ab{id}', {size})::bytea"),
    "counts": ("int[]", pa.list_(pa.int32()), "array_fill({id}, ARRAY[{size}])"),
}
LARGE = "body", "data", "counts"
SCHEMA = pa.schema({name: type for name, (_, type, _) in COLUMNS.items()})
BARE = {"converter.schemas.enable": "false"}
CONNECTORS = {
    "wrapped": {},
    "bare": BARE,
    "strings": BARE | {"decimal.handling.mode": "string", "time.precision.mode": "nanoseconds"},
    "doubles": {"decimal.handling.mode": "double", "time.precision.mode": "isostring"},
}


def changes(rng, table, ids):
    """Yield statements. Large values are kept out of line, and most updates leave them as they are."""

    def values(id, size):
        return {
            name: sql.format(id=id, size=size, n=f"({rng.randrange(-(10**6), 10**6)})")
            for name, (*_, sql) in COLUMNS.items()
        }

    for id in ids:
        yield f"INSERT INTO {table} VALUES ({', '.join(values(id, 1000 if id % 2 else 1).values())})"
        other = rng.choice(ids)
        new = values(other, 900 if other % 2 else 2)
        names = rng.sample(list(COLUMNS)[1:], 2)
        yield f"UPDATE {table} SET {', '.join(f'{name} = {new[name]}' for name in names)} WHERE id = {other}"
    yield f"UPDATE {table} SET whole = NULL, zoned = NULL WHERE id % 3 = 0"
    yield f"UPDATE {table} SET id = -id WHERE id % 4 = 0 AND id >= {ids[0]}"
    yield f"DELETE FROM {table} WHERE id % 5 = 0"


@pytest.fixture(scope="module")
def captured():
    """Return the rows of each table, and each connector's events for it. `whole_rows` logs the row before a change."""
    if find_programs() is None:
        _unavailable("PostgreSQL is not installed")
    rng, tables = random.Random(1), ("keyed", "whole_rows", "emptied")
    with PostgresServer(wal_level="logical") as server, ExitStack() as stack:
        for table in tables:
            server.sql(f"CREATE TABLE {table} ({', '.join(f'{name} {sql}' for name, (sql, *_) in COLUMNS.items())})")
            server.sql(f"ALTER TABLE {table} {', '.join(f'ALTER {name} SET STORAGE EXTERNAL' for name in LARGE)}")
            server.sql(";".join(changes(rng, table, range(1, 12))))
        server.sql("ALTER TABLE whole_rows REPLICA IDENTITY FULL; CREATE TABLE done AS SELECT 1 AS n")
        try:
            events = stack.enter_context(debezium(server, **CONNECTORS))
        except BrokerUnavailable as error:
            _unavailable(f"no Debezium: {error}")
        for connector in CONNECTORS:
            events(connector, "done")
        server.sql("TRUNCATE emptied")
        for table in tables:
            server.sql(";".join(changes(rng, table, range(20, 40))))
        server.sql("INSERT INTO done VALUES (2)")
        wait_until(lambda: all(len(events(connector, "done")) == 2 for connector in CONNECTORS))
        rows = {
            table: [dict(zip(COLUMNS, row, strict=True)) for row in server.sql(f"TABLE {table} ORDER BY id")]
            for table in tables
        }
        return rows, {(connector, table): events(connector, table) for connector in CONNECTORS for table in tables}


def topic_of(kafka, events, partitions=1, **arguments):
    topic = arguments.pop("topic", None) or kafka.create_topic(partitions=partitions)
    produce(kafka, topic, [{"key": key, "value": value} for key, value in events])
    return KafkaSpout(topic, servers=kafka.servers, format="debezium", stop="latest", group=False, **arguments)


@pytest.mark.parametrize("connector", CONNECTORS)
def test_a_topic_gives_the_table_though_the_connector_restarts(kafka, captured, connector):
    rows, events = captured[0]["keyed"], captured[1][connector, "keyed"]
    assert sum(b"__debezium_unavailable_value" in (value or b"") for _, value in events) > 5
    spout = topic_of(kafka, events + events[len(events) // 2 :], 3, schema=SCHEMA)
    assert spout.changelog.key == ("id",) and table_of(spout) == rows


def test_wrapped_events_need_no_argument_and_a_tombstone_deletes_by_itself(kafka, captured):
    compacted = [each for each in captured[1]["wrapped", "emptied"] if b'"op":"d"' not in (each[1] or b"")]
    spout = topic_of(kafka, compacted, commit_time="committed", metadata=["offset"])
    found = table_of(spout, event_time="committed")
    assert all(row.pop("offset") > 0 and row.pop("committed").year > 2020 for row in found)
    assert spout.schema.types[: len(SCHEMA)] == SCHEMA.types and found == captured[0]["emptied"]
    with pytest.raises(sg.DataError, match="the table was truncated"):
        table_of(topic_of(kafka, compacted, 2))


def test_events_with_no_key_go_by_their_whole_rows(kafka, captured):
    events = [(None, value) for _, value in captured[1]["wrapped", "whole_rows"]]
    assert table_of(topic_of(kafka, events)) == captured[0]["whole_rows"]


@pytest.mark.parametrize(("connector", "table", "key"), [("bare", "emptied", "id"), ("strings", "whole_rows", None)])
def test_a_file_gives_the_table(tmp_path, captured, connector, table, key):
    (tmp_path / "events").write_bytes(b"\n".join(value or b"null" for _, value in captured[1][connector, table]))
    assert table_of(FileSpout(tmp_path / "events", format="debezium", schema=SCHEMA, key=key)) == captured[0][table]


def avro_schema(connect, defined):
    """As Confluent's converter translates a schema."""
    kind, name = connect["type"], connect.get("name")
    schema = {"type": {"int16": "int", "int32": "int", "int64": "long"}.get(kind, kind), "connect.name": name}
    if kind == "struct" and name in defined:
        schema = name
    elif kind == "struct":
        defined.add(name)
        fields = [{"name": each["field"], "type": avro_schema(each, defined)} for each in connect["fields"]]
        schema |= {"type": "record", "name": name, "fields": fields}
    elif kind == "array":
        schema["items"] = avro_schema(connect["items"], defined)
    elif name == "org.apache.kafka.connect.data.Decimal":
        schema |= {"logicalType": "decimal", "precision": 64, "scale": int(connect["parameters"]["scale"])}
    return ["null", schema] if connect.get("optional") else schema


def avro_value(connect, value):
    if value is not None and connect["type"] == "struct":
        return {each["field"]: avro_value(each, value.get(each["field"])) for each in connect["fields"]}
    if value is not None and connect["type"] == "array":
        return [avro_value(connect["items"], each) for each in value]
    return base64.b64decode(value) if value is not None and connect["type"] == "bytes" else value


@pytest.mark.parametrize("keys_too", [True, False])
def test_the_same_events_in_avro(kafka, captured, keys_too):
    topic = kafka.create_topic()
    with SmallRegistry() as registry:

        def framed(message, part):
            if message is None or (part == "key" and not keys_too):
                return message
            connect, payload = json.loads(message).values()
            schema = avro_schema(connect, set())
            return header(registry.add(f"{topic}-{part}", schema)) + write(schema, avro_value(connect, payload))

        events = [(framed(key, "key"), framed(value, "value")) for key, value in captured[1]["wrapped", "emptied"]]
        spout = topic_of(kafka, events, topic=topic, registry=registry.url, schema=SCHEMA if keys_too else None)
        assert table_of(spout) == captured[0]["emptied"]
    with pytest.raises(sg.TopologyError, match="need registry="):
        KafkaSpout(topic, servers=kafka.servers, format="debezium")


def test_a_delete_needs_only_its_messages_key_and_an_empty_topic_needs_key(kafka):
    topic, schema = kafka.create_topic(), pa.schema({"payload": pa.string(), "n": pa.int64()})
    access = {"servers": kafka.servers, "format": "debezium"}
    with pytest.raises(sg.ConnectorError, match=r"it is empty\. Give key="):
        KafkaSpout(topic, schema=schema, **access)
    assert KafkaSpout(topic, schema=schema, key="payload", **access).changelog.key == ("payload",)
    events = [({"payload": name}, {"op": "c", "after": {"payload": name, "n": 1}}) for name in "ab"]
    events += [({"payload": "a"}, {"op": "d", "before": None})]
    events = [tuple(json.dumps(part).encode() for part in event) for event in events]
    assert table_of(topic_of(kafka, events, topic=topic, schema=schema), by="n") == [{"payload": "b", "n": 1}]
    with pytest.raises(sg.TopologyError, match='key has "payload", which is not in schema='):
        KafkaSpout(topic, schema=schema.remove(0), **access)
    with pytest.raises(sg.TopologyError, match="is only read"):
        KafkaSink(topic, **access).check(schema)
