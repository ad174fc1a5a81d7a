"""`PostgresCdcSpout` against a real server, whose own answers to queries are the oracle."""

import random
import threading
from collections import Counter
from contextlib import closing, contextmanager
from decimal import Decimal

import cloudpickle
import psycopg
import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import PostgresCdcSpout
from streamgpu.connectors.postgres import replication
from streamgpu.core.errors import ConnectorError, DataError, TopologyError
from streamgpu.formats.pgoutput.values import approximated
from tests.harness import collect, wait_until
from tests.postgres_server import PASSWORD, PostgresServer

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("postgres")]
BIG = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 300) n)"
"""Too long and too random to stay in its row."""
CUT_OFF = "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE backend_type = 'walsender'"


class Follower:
    """A running job that copies a table into memory."""

    def __init__(self, pg, table, run, **options):
        self.pg, self.table = pg, table
        topology = sg.Topology("copy", latency="20ms")
        self.spout = cloudpickle.loads(
            cloudpickle.dumps(PostgresCdcSpout(options.pop("dsn", pg.dsn), table, **options))
        )
        self.sink = collect(topology.spout("in", self.spout))
        self.job = topology.start(device="cpu", threads=1, **run)

    def agrees(self, columns="*"):
        expected = Counter(map(repr, self.pg.sql(f"SELECT {columns} FROM {self.table}")))
        wait_until(lambda: Counter(repr(tuple(row.values())) for row in self.current()) == expected)

    def current(self):
        try:
            self.job.wait(0.01)
        except TimeoutError:
            return self.sink.current().to_pylist()
        raise AssertionError("the job has ended")


@contextmanager
def following(pg, table="t", checkpoint=None, run=(), **options):
    run = dict(run) | ({"checkpoint": checkpoint, "checkpoint_interval": "50ms"} if checkpoint else {})
    follower = Follower(pg, table, run, **options)
    try:
        yield follower
    finally:
        follower.job.stop()


def fails(pg, error, match, change=None, **options):
    with pytest.raises(error, match=match) as caught, following(pg, **options) as follower:
        if change:
            wait_until(follower.current)
            pg.sql(change)
        follower.job.wait(60)
    assert PASSWORD not in str(caught.value)


def leftovers(pg):
    return pg.sql("SELECT slot_name FROM pg_replication_slots UNION ALL SELECT pubname FROM pg_publication")


VALUES = {
    "bool": ["true", "false"],
    "int2": ["-32768"],
    "int4": ["2147483647"],
    "int8": ["-9223372036854775808"],
    "float4": ["0.5", "-Infinity"],
    "float8": ["0.30000000000000004", "5e-324", "Infinity"],
    "numeric(12, 2)": ["-1234567890.12", "0"],
    "numeric(38, 0)": ["9" * 38],
    "numeric(50, 25)": ["1234567890123456789012345.1234567890123456789012345"],
    "numeric(2, -3)": ["12000"],
    "numeric(2, 5)": ["0.00012"],
    "numeric": ["19.99", "-" + "9" * 20 + "." + "9" * 18, "1." + "0" * 60, "100"],
    "money_amount": ["5.25"],
    "text": ["", "\\N", "a\tb\nc\r\\\b\f\v", "é 🙂"],
    "char(3)": ["a"],
    "bytea": ["\\x00ff5c", ""],
    "date": ["0001-01-01", "9999-12-31"],
    "time": ["23:59:59.999999", "00:00"],
    "timestamp": ["1969-07-20 20:17:40.123456", "0001-01-01"],
    "timestamptz": ["2024-03-31 02:30:00.5+05:30"],
    "int4[]": ["{1,NULL,-3}", "{}"],
    "text[]": [r'{"a,b","","NULL",NULL,"q\"\\","{x}"," "}'],
    "numeric(5, 1)[]": ["{1.5}"],
    "bytea[]": [r'{"\\x01",NULL}'],
    "timestamptz[]": ['{"2024-01-01 00:00:00+00"}'],
    "bool[]": ["{t,f}"],
}
AS_TEXT = {
    "uuid": ["00000000-0000-0000-0000-000000000007"],
    "json": ['{"a":  1}'],
    "jsonb": ['{"a": [1, "\\n"]}'],
    "mood": ["so so"],
    "interval": ["1 year 2 mons -3 days +04:05:06"],
    "inet": ["10.0.0.0/8"],
    "int4range": ["[1,5)"],
    "numeric(100, 0)": ["9" * 100],
}


def test_every_type_is_exact_in_the_snapshot_and_in_the_log_whatever_the_sessions_defaults(pg):
    types = VALUES | AS_TEXT
    pg.sql("CREATE TYPE mood AS ENUM ('so so'); CREATE DOMAIN money_amount AS numeric(6, 2)")
    columns = ", ".join(f'"{type}" {type}' for type in types)
    pg.sql(f"CREATE TABLE t (id serial PRIMARY KEY, {columns}, twice int GENERATED ALWAYS AS (2 * id) STORED)")

    def insert():
        with psycopg.connect(pg.dsn) as connection:
            for n in range(5):
                row = [values[n] if n < len(values) else None for values in types.values()]
                connection.execute(f"INSERT INTO t VALUES (DEFAULT{', %s' * len(row)})", row)

    insert()
    odd = (
        "?options=-cDateStyle%3DGerman%20-cTimeZone%3DAsia/Kolkata%20-cextra_float_digits%3D0%20-cbytea_output%3Descape"
    )
    with following(pg, dsn=pg.dsn + odd) as follower:
        wait_until(lambda: len(follower.current()) == 5)
        insert()
        wait_until(lambda: len(follower.current()) == 10)
    selected = ", ".join(f'"{type}"' + "::text" * (type in AS_TEXT) for type in types)
    got = follower.sink.current().sort_by("id")
    assert [tuple(row.values()) for row in got.to_pylist()] == pg.sql(f"SELECT id, {selected} FROM t ORDER BY id")
    assert got["money_amount"].type == pa.decimal128(6, 2)
    wait_until(lambda: not leftovers(pg))


@pytest.mark.parametrize(
    ("key", "identity"),
    [("PRIMARY KEY", "DEFAULT"), ("PRIMARY KEY", "FULL"), ("UNIQUE", "USING INDEX t_a_b_key"), (None, "FULL")],
)
def test_toast_changed_keys_truncation_and_added_columns(pg, key, identity):
    pg.sql(f"CREATE TABLE t (n int, b text NOT NULL, big text, a int NOT NULL{f', {key} (a, b)' * bool(key)})")
    pg.sql(f"ALTER TABLE t REPLICA IDENTITY {identity}")
    pg.sql(f"INSERT INTO t SELECT n, 'b', n || {BIG}, n FROM generate_series(1, 5) n")
    changes = [
        "UPDATE t SET n = n + 1",
        "UPDATE t SET a = a + 10 WHERE a < 3; UPDATE t SET b = 'c', n = NULL WHERE a > 10; DELETE FROM t WHERE a = 4",
        f"INSERT INTO t VALUES (1, left({BIG}, 2500), NULL, 7); UPDATE t SET n = 9; UPDATE t SET a = 8 WHERE a = 7",
        "ALTER TABLE t ADD more int DEFAULT 3, ALTER b TYPE varchar(9000); UPDATE t SET big = NULL WHERE a = 3",
        "INSERT INTO t VALUES (1, 'x', '', 99); TRUNCATE t; INSERT INTO t VALUES (1, 'y', '', 1)",
    ]
    with following(pg) as follower:
        follower.agrees()
        for change in changes + ["INSERT INTO t SELECT * FROM t", "UPDATE t SET n = 2"] * (not key):
            pg.sql(change)
            follower.agrees("n, b, big, a")


class Audit(sg.Sink):
    """Notes the sum of a column, and the number of rows, at each checkpoint."""

    def __init__(self):
        self.total, self.rows, self.seen = 0, 0, []

    def write(self, batch):
        for amount, op in zip(batch["amount"].to_pylist(), batch["_op"].to_pylist(), strict=True):
            sign = 1 if op == "insert" else -1
            self.total, self.rows = self.total + sign * amount, self.rows + sign

    def prepare(self, checkpoint):
        self.seen.append((self.total, self.rows))
        return b""


def test_no_checkpoint_has_half_a_transaction_of_two_tables_through_lost_connections(pg, tmp_path, monkeypatch):
    """The spouts may buffer a few rows only, so the snapshot and the large transactions are cut off in the middle."""
    monkeypatch.setattr("streamgpu.connectors.postgres.spout._BUFFER_BYTES", 1)
    monkeypatch.setattr("streamgpu.connectors.postgres.copy_reader.BLOCK_BYTES", 16_000)
    rows, blocks, put = 3000, Counter(), replication.ReplicationSession._put

    def cut_off_twice(session, event):
        put(session, event)
        if getattr(event, "nbytes", 0) > 4000:
            blocks[phase := (session._table.name[1], session._is_streaming)] += 1
            if blocks[phase] == 2:
                raise psycopg.OperationalError("cut off")

    monkeypatch.setattr(replication.ReplicationSession, "_put", cut_off_twice)
    for table in "ab":
        pg.sql(f"CREATE TABLE {table} (id int, amount int, pad text); ALTER TABLE {table} REPLICA IDENTITY FULL")
        pg.sql(f"INSERT INTO {table} SELECT n, 1, md5(n::text) FROM generate_series(1, {rows}) n")
    topology, audit, done = sg.Topology("bank", latency="20ms"), Audit(), threading.Event()
    first, second = (topology.spout(table, PostgresCdcSpout(pg.dsn, table)) for table in "ab")
    first.sink("first", audit), second.sink("second", other := Audit())

    def transfer():
        rng = random.Random(0)
        with psycopg.connect(pg.dsn, autocommit=True) as connection:
            while not done.wait(0.02):
                where = f"WHERE id <= {rng.choice([1, 1, 2, 5, 10, rows // 3])}"
                connection.execute(
                    f"UPDATE a SET amount = amount - 1 {where}; UPDATE b SET amount = amount + 1 {where}"
                )

    (writer := threading.Thread(target=transfer)).start()
    try:
        job = topology.start(device="cpu", threads=2, checkpoint=tmp_path, checkpoint_interval="10ms")
        wait_until(lambda: len(set(audit.seen)) > 10 and min(blocks[table, True] for table in "ab") > 3)
        pg.sql(CUT_OFF)
        seen = len(set(audit.seen))
        wait_until(lambda: len(set(audit.seen)) > seen + 3)
    finally:
        done.set(), writer.join()
    wait_until(lambda: [(audit.total,)] == pg.sql("SELECT sum(amount) FROM a"))
    job.stop()
    sums = {(a + b, n + m) for (a, n), (b, m) in zip(audit.seen, other.seen, strict=True)}
    assert sums == {(0, 0), (2 * rows, 2 * rows)}


def test_a_slot_follows_checkpoints_even_if_idle_and_its_loss_is_explained(pg, tmp_path):
    pg.sql("CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE other (n int); INSERT INTO t VALUES (1)")

    def confirmed():
        return pg.sql("SELECT confirmed_flush_lsn - '0/0' FROM pg_replication_slots")[0][0]

    with following(pg, run={"checkpoint": tmp_path, "checkpoint_interval": "1h"}) as follower:
        follower.agrees()
        start = confirmed()
        pg.sql("INSERT INTO t VALUES (2)")
        follower.agrees()
        wait_until(lambda: pg.sql(f"SELECT write_lsn - '0/0' > {start} FROM pg_stat_replication") == [(True,)])
        assert confirmed() == start
    assert confirmed() > start
    [(slot,), (publication,)] = leftovers(pg)
    assert slot == publication and slot.startswith("streamgpu_copy_in_")

    pg.sql("INSERT INTO t VALUES (3)")
    with following(pg, checkpoint=tmp_path) as follower:
        pg.crash(), pg.start()
        pg.sql("INSERT INTO other VALUES (1)")
        [(end,)] = pg.sql("SELECT pg_current_wal_flush_lsn() - '0/0'")
        wait_until(lambda: confirmed() >= end)
    assert follower.sink.table().to_pylist() == [{"id": 3, "_op": "insert"}]

    pg.sql(f"SELECT pg_drop_replication_slot('{slot}')")
    pg.sql("DELETE FROM t WHERE id = 1")
    fails(pg, ConnectorError, f'slot "{slot}" is gone.*drop_state', checkpoint=tmp_path)
    pg.sql(f"SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')")
    fails(pg, ConnectorError, "has gone past the job's checkpoint", checkpoint=tmp_path)
    with following(pg, checkpoint=tmp_path, run={"drop_state": ["in"]}) as follower:
        wait_until(lambda: len(follower.sink.table()) == 5)
    changes = Counter((row["id"], row["_op"]) for row in follower.sink.table().to_pylist())
    assert changes == Counter([*((n, "retract") for n in (1, 2, 3)), (2, "insert"), (3, "insert")])


def test_with_no_checkpoints_a_lost_connection_is_made_good_and_nothing_is_left(pg):
    pg.sql("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1), (2)")
    pg.sql("CREATE PUBLICATION _streamgpu_temp_0_ab FOR TABLE t")  # As a run that is killed leaves.
    with following(pg, commit_time="at") as follower:
        wait_until(follower.current)
        pg.sql(f"{CUT_OFF}; DELETE FROM t WHERE id = 1")
        wait_until(lambda: [row["id"] for row in follower.current()] == [2])
        [(before,)] = pg.sql("INSERT INTO t VALUES (3) RETURNING now()")
        wait_until(lambda: len(follower.current()) == 2)
        times = {row["id"]: row["at"] for row in follower.current()}
        assert times[2] < before < times[3] < pg.sql("SELECT now()")[0][0]
    wait_until(lambda: not leftovers(pg))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("ALTER TABLE t DROP n; INSERT INTO t VALUES (2)", 'Column "n".*has been dropped'),
        ("ALTER TABLE t ALTER n TYPE text; INSERT INTO t VALUES (2)", 'Column "n".*another type'),
        ("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (n); DELETE FROM t", "primary key.*has changed"),
        ("ALTER TABLE t DROP n, ADD n int", 'Column "n".*has been dropped'),
        ("DROP TABLE t; CREATE TABLE t (id int PRIMARY KEY, n int)", "is not the one"),
    ],
)
def test_a_change_to_the_table_that_the_log_cannot_tell_is_an_error(pg, monkeypatch, change, message):
    monkeypatch.setattr(replication, "_CHECK_SECONDS", 1000 if "INTO" in change or "FROM" in change else 0.1)
    pg.sql("CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 1)")
    fails(pg, ConnectorError, message, change)


def test_a_value_that_its_type_cannot_hold_names_the_way_on_and_leaves_no_slot(pg, tmp_path):
    pg.sql("CREATE TABLE t (id int PRIMARY KEY, n numeric, until date)")
    pg.sql("INSERT INTO t VALUES (0, 1, NULL), (1, 1 / 3.0, 'infinity')")
    fails(pg, DataError, r'"n".*0\.33333333333333333333.*types=', checkpoint=tmp_path)
    assert not leftovers(pg)
    with following(pg, columns=["n", "until"], types={"n": pa.decimal128(30, 25), "until": pa.string()}) as follower:
        wait_until(lambda: {"id": 1, "n": Decimal("0." + "3" * 20), "until": "infinity"} in follower.current())


@pytest.mark.parametrize("key", ["PRIMARY KEY", ""])
def test_a_job_keeps_its_state_through_an_added_column_and_values_that_do_not_fit(pg, tmp_path, key):
    pg.sql(f"CREATE TABLE t (id int {key}, n numeric, until timestamp); ALTER TABLE t REPLICA IDENTITY FULL")
    pg.sql("INSERT INTO t VALUES (0, 0, NULL), (1, 1, NULL)")
    with following(pg, checkpoint=tmp_path) as follower:
        wait_until(follower.current)
    pg.sql("ALTER TABLE t ADD more int DEFAULT 3; UPDATE t SET n = 2 / 3.0, until = 'infinity' WHERE id = 1")
    pg.sql("UPDATE t SET n = 'NaN' WHERE id = 0; UPDATE t SET until = NULL, n = 5 WHERE id = 0")
    fails(pg, DataError, r'lossy=\["n"\]', checkpoint=tmp_path)
    with following(pg, checkpoint=tmp_path, lossy=["n", "until"]) as follower:
        wait_until(lambda: 5 in follower.sink.table()["n"].to_pylist())
    net = Counter()
    for *row, op in map(dict.values, follower.sink.table().to_pylist()):
        net[*row] += 1 if op == "insert" else -1
    assert +net == Counter(pg.sql("SELECT id, round(n, 18), NULL FROM t"))
    assert -net == Counter([(0, 0, None), (1, 1, None)])
    fails(pg, ConnectorError, 'gained "more".*drop the replication slot', checkpoint=tmp_path / "another")
    assert "more" in sg.Topology("other").spout("in", PostgresCdcSpout(pg.dsn, "t")).schema.names
    options = {"columns": ["id", "n", "until", "more"], "lossy": ["n", "until"], "checkpoint": tmp_path}
    fails(pg, TopologyError, 'Add "in" to drop_state', run={"drop_state": ["in-table"]}, **options)
    with following(pg, run={"drop_state": ["in", "in-table"]}, **options) as follower:
        wait_until(lambda: follower.sink.table()["more"].to_pylist().count(3) == 2)


@pytest.mark.parametrize(("precision", "scale"), [(38, 18), (3, 0), (2, 2), (60, 30)])
def test_a_lossy_decimal_is_what_postgres_would_round_it_to(pg, precision, scale):
    texts = ["NaN", "-Infinity", None, "0", "-0.005", "0.994", "0.995", "999.49", "-999.5", "1" + "0" * 90, "1234"]
    texts += ["0." + "0" * 18 + "5", "-0." + "6" * 80, "9" * 20 + "." + "9" * 19, "9" * 20]
    rounded = f"round(n::numeric, {scale})"
    query = f"SELECT CASE WHEN abs({rounded}) < 1e{precision - scale} THEN {rounded} END FROM unnest(%s::text[]) n"
    with psycopg.connect(pg.dsn) as connection:
        expected = [value for (value,) in connection.execute(query, [texts])]
    type = (pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale)
    assert approximated(pa.array(texts, pa.large_binary()), type).equals(pa.array(expected, type))


def test_what_cannot_be_followed_is_refused_before_anything_is_published(pg):
    tables = {
        "TABLE t (n int)": "REPLICA IDENTITY FULL",
        "TABLE t (n int PRIMARY KEY DEFERRABLE)": "REPLICA IDENTITY FULL",
        "TABLE t (n int PRIMARY KEY); ALTER TABLE t REPLICA IDENTITY NOTHING": "REPLICA IDENTITY FULL",
        "UNLOGGED TABLE t (n int PRIMARY KEY)": "logs no changes",
        "TABLE t (n int PRIMARY KEY) PARTITION BY LIST (n); CREATE TABLE p PARTITION OF t DEFAULT": "such as p",
        'TABLE "T" (n int PRIMARY KEY)': "no table",
    }
    for table, message in tables.items():
        pg.sql(f"DROP TABLE IF EXISTS t; CREATE {table}")
        with pytest.raises(ConnectorError, match=message):
            PostgresCdcSpout(pg.dsn, "t")
    mistakes = {"columns": (["m"], "no column"), "types": ({"n": pa.null()}, "It takes"), "commit_time": ("n", "new")}
    mistakes["lossy"] = ["n"], "in the key"
    for option, (value, message) in mistakes.items():
        with pytest.raises(TopologyError, match=message):
            PostgresCdcSpout(pg.dsn, "T", **{option: value})
    assert not leftovers(pg)
    with PostgresServer() as plain, pytest.raises(ConnectorError, match="ALTER SYSTEM SET wal_level = logical"):
        PostgresCdcSpout(plain.dsn, "t")


def test_each_missing_right_is_explained_and_the_owners_publication_can_be_used(pg):
    table = '"it\'s ""100%"""'
    pg.sql(f"CREATE TABLE {table} (id int PRIMARY KEY); CREATE TABLE other (n int); INSERT INTO {table} VALUES (1)")
    pg.sql(f"DROP ROLE IF EXISTS reader; CREATE ROLE reader LOGIN PASSWORD '{PASSWORD}'")
    pg.sql(f"GRANT USAGE ON SCHEMA public TO reader; CREATE PUBLICATION few FOR TABLE {table} WHERE (id > 5)")
    pg.sql(f"CREATE PUBLICATION {table} FOR TABLE {table}, other")
    given = {"table": 'it\'s "100%"', "dsn": pg.dsn.replace("writer", "reader")}
    fails(pg, ConnectorError, 'ALTER ROLE "reader" REPLICATION', **given)
    pg.sql("ALTER ROLE reader REPLICATION")
    fails(pg, ConnectorError, "must own the table", **given)
    fails(pg, ConnectorError, "with every change", publication="few", **given)
    fails(pg, ConnectorError, "GRANT SELECT", publication=given["table"], **given)
    pg.sql(f"GRANT SELECT ON {table} TO reader")
    with following(pg, publication=given["table"], **given) as follower:
        wait_until(follower.current)
        pg.sql(f"INSERT INTO other VALUES (5); TRUNCATE other; INSERT INTO {table} VALUES (2)")
        wait_until(lambda: len(follower.current()) == 2)
    assert follower.sink.table()["id"].to_pylist() == [1, 2]


def test_a_job_that_waits_for_an_open_transaction_can_be_stopped(pg, tmp_path):
    pg.sql("CREATE TABLE t (id int PRIMARY KEY)")
    with closing(psycopg.connect(pg.dsn)) as connection:
        connection.execute("INSERT INTO t VALUES (1)")
        with following(pg, checkpoint=tmp_path):
            wait_until(lambda: len(leftovers(pg)) == 2)
        assert not leftovers(pg)
        with following(pg, checkpoint=tmp_path) as follower:
            wait_until(lambda: len(leftovers(pg)) == 2)
            connection.commit()
            follower.agrees()
