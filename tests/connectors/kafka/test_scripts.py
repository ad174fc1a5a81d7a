"""Scripts of SQL on a real broker, with librdkafka and fastavro at the other end."""

import base64
import io
import json
import signal
import subprocess

import fastavro
import pyarrow.parquet as pq
import pytest

import streamgpu as sg
from streamgpu.state.rows.weights import rows_left
from tests.cli.test_commands import COMMAND, ENVIRONMENT
from tests.connectors.kafka.clients import confluent, consume, produce
from tests.kafka_broker import PASSWORD, USER
from tests.schema_registry import SmallRegistry
from tests.scripts.support import files, options, own_folder, run  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.kafka, pytest.mark.xdist_group("kafka")]


def topic_of(kafka, topic, connector="kafka", **more):
    usual = {
        "properties_bootstrap_servers": kafka.servers,
        "value_format": "json",
        "scan_bounded_mode": "latest-offset",
    }
    return options(connector=connector, topic=topic, **usual | more)


def printed(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_metadata_keys_and_transactions_behind_a_sign_in(kafka, monkeypatch):
    source, target = kafka.create_topic(), kafka.create_topic()
    values = [{"id": 7, "at": "2024-02-29 12:00:00.5"}, {"id": 8}]
    produce(kafka, source, [{"value": json.dumps(v), "timestamp": 1000, "headers": {"trace": b"t"}} for v in values])
    monkeypatch.setenv("LOGIN", PASSWORD)
    login = {
        "properties_bootstrap_servers": kafka.listeners["SASL_SSL"],
        "properties_security_protocol": "SASL_SSL",
        "properties_sasl_mechanism": "SCRAM-SHA-256",
        "properties_sasl_jaas_config": f'ScramLoginModule required username="{USER}" password="${{LOGIN}}";',
        "properties_ssl_truststore_location": kafka.certificate,
        "properties_ssl_truststore_type": "PEM",
    }
    writing = {"key_format": "json", "key_fields": "id", "sink_delivery__guarantee": "exactly-once"}
    script = f"""
    CREATE TABLE a (id INT, `at` TIMESTAMP(3), sent TIMESTAMP_LTZ(3) METADATA FROM 'timestamp',
        `offset` BIGINT METADATA, headers MAP<STRING, BYTES> METADATA, topic STRING METADATA)
        {topic_of(kafka, source, **login)};
    CREATE TABLE b (id INT, `at` TIMESTAMP(3), origin STRING, headers MAP<STRING, BYTES> METADATA,
        `partition` INT METADATA VIRTUAL) {topic_of(kafka, target, **writing)};
    INSERT INTO b SELECT id, COALESCE(`at`, sent), topic || '@' || CAST(`offset` AS STRING), headers FROM a"""
    run(script, checkpoint="state")
    assert [(each.key(), json.loads(each.value()), each.headers()) for each in consume(kafka, target)] == [
        (b'{"id":7}', {"id": 7, "at": "2024-02-29 12:00:00.500", "origin": f"{source}@0"}, [("trace", b"t")]),
        (b'{"id":8}', {"id": 8, "at": "1970-01-01 00:00:01.000", "origin": f"{source}@1"}, [("trace", b"t")]),
    ]
    monkeypatch.setenv("LOGIN", "wrong-horse")
    with pytest.raises(sg.ConnectorError) as refused:
        run(script)
    assert "wrong-horse" not in str(refused.value)


def test_a_first_run_starts_at_the_groups_offsets_and_elsewhere_at_the_reset(kafka, capsys):
    topic = kafka.create_topic(partitions=2)
    produce(kafka, topic, [{"value": json.dumps({"n": n}), "partition": n % 2} for n in range(6)])
    earlier = confluent.Consumer({"bootstrap.servers": kafka.servers, "group.id": topic, "log_level": 0})
    earlier.commit(offsets=[confluent.TopicPartition(topic, 0, 2)], asynchronous=False)
    earlier.close()
    script = f"CREATE TABLE t (n INT) {topic_of(kafka, topic, properties_group_id=topic)}; SELECT * FROM t"
    run(script)
    assert sorted(row["n"] for row in printed(capsys)) == [1, 3, 4, 5]
    assert run(script).rows_read == 0  # That run has moved the group on.
    assert run(script.replace("'topic' =", "'scan.startup.mode' = 'earliest-offset', 'topic' =")).rows_read == 6


def test_upserts_go_by_the_order_read_and_a_tombstone_deletes(kafka, capsys):
    source, target = kafka.create_topic(), kafka.create_topic()

    def order(id, shop=None, hour=0):
        value = shop and json.dumps({"id": id, "shop": shop, "t": f"2024-01-01 {hour:02}:00:00"})
        return {"key": json.dumps({"id": id}), "value": value}

    def current():
        last = {each.key(): each.value() for each in consume(kafka, target)}
        return {key: json.loads(value)["orders"] for key, value in last.items() if value}

    script = f"""
    CREATE TABLE orders (id INT PRIMARY KEY NOT ENFORCED, shop STRING, t TIMESTAMP(3), WATERMARK FOR t AS t)
        {topic_of(kafka, source, "upsert-kafka", key_format="json")};
    CREATE TABLE shops (shop STRING, orders BIGINT, PRIMARY KEY (shop) NOT ENFORCED)
        {topic_of(kafka, target, "upsert-kafka", key_format="raw")};
    INSERT INTO shops SELECT UPPER(shop), COUNT(*) FROM orders GROUP BY shop"""
    produce(kafka, source, [order(1, "a", 9), order(2, "b", 9), order(3, "c", 9), order(1, "b", 8)])
    run(script, checkpoint="state", at_end="suspend")
    assert current() == {b"B": 2, b"C": 1}
    produce(kafka, source, [order(3), order(2, "a", 10)])
    run(script, checkpoint="state", at_end="suspend")
    assert current() == {b"A": 1, b"B": 1}
    run(f"""{script.partition("INSERT")[0]} SELECT name, s.orders
        FROM (SELECT *, PROCTIME() AS now FROM (VALUES ('A'), ('C')) AS names(name)) AS n
        JOIN shops FOR SYSTEM_TIME AS OF n.now AS s ON shop = name""")
    assert printed(capsys) == [{"name": "A", "orders": 1}]


def test_bare_avro_has_the_schema_that_flink_derives(kafka, capsys):
    topic = kafka.create_topic()
    table = f"CREATE TABLE t (id BIGINT NOT NULL, name STRING) {topic_of(kafka, topic, value_format='avro')};"
    run(f"{table} INSERT INTO t VALUES (1, 'a'), (2, NULL)")
    fields = [{"name": "id", "type": "long"}, {"name": "name", "type": ["null", "string"]}]
    schema = {"type": "record", "name": "record", "fields": fields}
    rows = [fastavro.schemaless_reader(io.BytesIO(each.value()), schema) for each in consume(kafka, topic)]
    run(f"{table} SELECT * FROM t")
    assert rows == printed(capsys) == [{"id": 1, "name": "a"}, {"id": 2, "name": None}]


def test_upserts_go_through_a_registry_that_wants_a_sign_in(kafka, capsys):
    topic = kafka.create_topic()
    with SmallRegistry() as registry:
        registry.authorization = f"Basic {base64.b64encode(b'ada:open-sesame').decode()}"
        formats = {}
        for part in "key", "value":
            formats[f"{part}_format"] = "avro-confluent"
            formats[f"{part}_avro__confluent_url"] = registry.url
            formats[f"{part}_avro__confluent_basic__auth_user__info"] = "ada:${pass}"
        table = f"CREATE TABLE t (id BIGINT PRIMARY KEY, n INT) {topic_of(kafka, topic, 'upsert-kafka', **formats)};"
        run(f"{table} INSERT INTO t VALUES (1, 5), (1, 6)", "pass=open-sesame")
        run(f"{table} SELECT * FROM t", "pass=open-sesame")
        assert sorted(registry.subjects) == [f"{topic}-key", f"{topic}-value"]
    assert printed(capsys)[-1] == {"id": 1, "n": 6, "_op": "insert"}


def test_debeziums_events_are_a_table(kafka):
    topic = kafka.create_topic()
    events = [("c", None, {"id": 1, "n": 5}), ("c", None, {"id": 2, "n": 6}), ("d", {"id": 1, "n": 5}, None)]
    produce(kafka, topic, [json.dumps({"op": op, "before": old, "after": new}) for op, old, new in events])
    run(f"""CREATE TABLE t (id INT PRIMARY KEY, n INT) {topic_of(kafka, topic, value_format="debezium-json")};
        CREATE TABLE totals {files("totals", "parquet")} AS SELECT SUM(n) AS total FROM t""")
    assert rows_left(pq.read_table("totals")).to_pylist() == [{"total": 6}]


def test_the_shell_reads_a_topic_by_its_address(kafka):
    topic = kafka.create_topic()
    produce(kafka, topic, [json.dumps({"n": n}) for n in range(3)])
    words = ["sql", f"t=kafka://{kafka.servers}/{topic}", "--format", "json", "-e", "SELECT n + 1 AS n FROM t"]
    with subprocess.Popen([*COMMAND, *words], env=ENVIRONMENT, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert [json.loads(process.stdout.readline())["n"] for _ in range(3)] == [1, 2, 3]
        finally:
            process.send_signal(signal.SIGINT)
