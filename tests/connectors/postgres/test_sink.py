import datetime as dt
import math
import random
import traceback
import uuid
from decimal import Decimal

import cloudpickle
import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySpout, PostgresSink
from streamgpu.core.bolt import Context
from streamgpu.core.errors import ConnectorError, DataError, TopologyError, TransientError
from tests.harness import collect
from tests.postgres_server import PASSWORD

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("postgres")]
either_way = pytest.mark.parametrize("job", [None, "job"])

NUMBERS = pa.table({"n": [1, 2, 3]})
TEXTS = ["", None, "\\.", "\n\\.\n", "\\N", "NULL", 'a,"b"\r\n\\', "'); DROP TABLE t; --", "%s é 🙂"]


def opened(sink, schema, job="job"):
    sink.check(schema)
    sink.open(Context("out", schema, job_id=job))
    return sink


def write(sink, table, job=None, batch_rows=1000):
    opened(sink, table.schema, job)
    try:
        for number, batch in enumerate(table.to_batches(batch_rows)):
            sink.write(batch)
            sink.commit(sink.prepare(number))
    finally:
        sink.close()


def prepared_by(sink, table):
    sink.write(table.to_batches()[0])
    return sink.prepare(1)


def tables(pg):
    return [name for (name,) in pg.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public' ORDER BY 1")]


def test_every_type_reads_back(pg):
    moment = dt.datetime(1969, 7, 20, 20, 17, 40, 123456)
    columns = [
        (pa.bool_(), False),
        (pa.int8(), -128),
        (pa.uint32(), 2**32 - 1),
        (pa.int64(), -(2**63)),
        (pa.uint64(), 2**64 - 1),
        (pa.float32(), 0.5),
        (pa.float64(), 0.1 + 0.2),
        (pa.float64(), -math.inf),
        (pa.decimal128(38, 10), Decimal("0.0000000001")),
        (pa.large_string(), "é"),
        (pa.string_view(), "view"),
        (pa.dictionary(pa.int32(), pa.string()), "word"),
        (pa.binary(), b"\0\xff\\"),
        (pa.binary(), b""),
        (pa.binary(2), b"ab"),
        (pa.uuid(), uuid.UUID(int=7)),
        (pa.date32(), dt.date(1, 1, 1)),
        (pa.date64(), dt.date(2024, 2, 29)),
        (pa.time64("us"), moment.time()),
        (pa.timestamp("ns"), moment),
        (pa.timestamp("us", "Asia/Kolkata"), moment.replace(tzinfo=dt.UTC)),
        (pa.duration("ms"), dt.timedelta(days=-400, milliseconds=1)),
        (pa.duration("ns"), dt.timedelta(days=9, microseconds=1)),
        (pa.list_(pa.int64()), [None, 1]),
        (pa.struct({"a": pa.string()}), {"a": 'q"\\'}),
        (pa.null(), None),
    ]
    table = pa.table({f"c{n}": pa.array([value, None, value], type) for n, (type, value) in enumerate(columns)})
    write(PostgresSink("t", dsn=pg.dsn + "?options=-cTimeZone%3DAsia/Tokyo", create=True), table[1:], batch_rows=1)
    assert pg.sql("SELECT * FROM t") == [(None,) * len(columns), tuple(value for _, value in columns)]


@either_way
@pytest.mark.parametrize("keyed", [False, True])
def test_names_and_values_stay_data(pg, job, keyed):
    name, column = 'T"; DROP TABLE x; -- %s \\ a.b', 'it\'s "%(x)s"'
    pg.sql("CREATE TABLE x ()")
    sink = PostgresSink(("public", name), dsn=pg.dsn, create=True, key=[column] * keyed)
    write(sink, pa.table({column: TEXTS}), job)
    found = pg.sql('SELECT "it\'s ""%(x)s""" FROM "T""; DROP TABLE x; -- %s \\ a.b"')
    assert sorted((text for (text,) in found), key=repr) == sorted(TEXTS, key=repr)
    assert tables(pg) == [name, *["_streamgpu_sinks"] * bool(job), "x"]


@either_way
@pytest.mark.parametrize("own_table", [False, True])
def test_an_updating_stream_leaves_the_last_row_of_each_key(pg, job, own_table):
    rng, state, rows = random.Random(0), {}, []
    for value in range(400):
        key = rng.choice([None, 1, 2, 3]), rng.choice([None, "", "a"])
        if key in state:
            rows.append((*key, state.pop(key), "retract"))
        if rng.random() < 0.7:
            rows.append((*key, state.setdefault(key, value), "insert"))
    if own_table:
        pg.sql("CREATE TABLE t (v int, b varchar, a int, UNIQUE (b, a))")
    table = pa.table(list(zip(*rows, strict=True)), names=["a", "b", "v", "_op"])
    write(PostgresSink("public.t", dsn=pg.dsn, key=["a", "b"], create=True), table, job, batch_rows=97)
    assert sorted(pg.sql("SELECT a, b, v FROM t"), key=repr) == sorted(((*k, v) for k, v in state.items()), key=repr)


def test_a_job_upserts_and_leaves_the_other_columns_alone(pg, tmp_path):
    pg.sql("CREATE TABLE t (k int PRIMARY KEY, v text, note text DEFAULT 'new'); INSERT INTO t VALUES (1, 'z', 'old')")
    topology, table = sg.Topology("upsert"), pa.table({"v": ["a", "b", "c"], "k": [1, 2, 1]})
    sink = cloudpickle.loads(cloudpickle.dumps(PostgresSink("t", dsn=pg.dsn, key="k")))
    topology.spout("in", MemorySpout(table)).sink("out", sink)
    assert topology.run(device="cpu", checkpoint=tmp_path).rows_written == 3
    assert pg.sql("SELECT * FROM t ORDER BY k") == [(1, "c", "old"), (2, "b", "new")]
    assert PASSWORD not in topology.explain(device="cpu") + repr(cloudpickle.loads(cloudpickle.dumps(sink)))


def test_a_later_run_commits_once_and_fences_the_earlier(pg):
    assert pg.sql("SHOW max_prepared_transactions") == [("0",)]
    first = opened(PostgresSink("t", dsn=pg.dsn, create=True), NUMBERS.schema)
    owed, _ = prepared_by(first, NUMBERS), prepared_by(first, pa.table({"n": [9]}))
    other = opened(PostgresSink("t", dsn=pg.dsn), NUMBERS.schema, "another job")
    others = prepared_by(other, pa.table({"n": [4]}))
    assert pg.sql("SELECT * FROM t") == []
    second = opened(PostgresSink("t", dsn=pg.dsn), NUMBERS.schema)
    first.abort()
    for step in (lambda: first.commit(owed), lambda: prepared_by(first, NUMBERS)):
        with pytest.raises(ConnectorError, match="A later run of this job has taken over"):
            step()
    second.commit(owed), second.commit(owed), second.abort(), other.commit(others)
    assert pg.sql("SELECT n FROM t ORDER BY n") == [(1,), (2,), (3,), (4,)]
    assert tables(pg) == ["_streamgpu_sinks", "t"]
    first.close(), second.close(), other.close()


def test_a_transaction_whose_answer_is_lost_is_not_repeated(pg):
    sink = opened(PostgresSink("t", dsn=pg.dsn, create=True), NUMBERS.schema)
    attempt, calls = sink._database.attempt, []

    def lose_every_other_answer(*arguments):
        calls.append(attempt(*arguments))
        if len(calls) % 2:
            raise TransientError("The connection was lost.")

    sink._database.attempt = lose_every_other_answer
    sink.commit(prepared_by(sink, NUMBERS))
    sink.close()
    assert (len(calls), pg.sql("SELECT count(*) FROM t")) == (4, [(3,)])


def test_a_server_that_is_down_is_waited_for(pg, monkeypatch, caplog):
    sink = opened(PostgresSink("t", dsn=pg.dsn, create=True), NUMBERS.schema)
    prepared, waits = prepared_by(sink, NUMBERS), []
    pg.crash()
    try:
        with pytest.raises(TransientError, match=r"Connection refused.*Gave up after 100ms \(retry_for=\)"):
            opened(PostgresSink("t", dsn=pg.dsn, retry_for="100ms"), NUMBERS.schema)
    except BaseException:
        pg.start()
        raise

    class Clock:
        monotonic = staticmethod(lambda: 0)
        sleep = staticmethod(lambda seconds: waits.append(seconds) or (len(waits) == 3 and pg.start()))

    monkeypatch.setattr("streamgpu.core.retry.time", Clock)
    sink.commit(prepared)
    sink.close()
    assert (len(waits), pg.sql("SELECT count(*) FROM t")) == (3, [(3,)])
    assert "Trying again for 1m" in caplog.text and PASSWORD not in caplog.text


def test_rows_that_break_a_constraint_wait_to_be_mended(pg):
    pg.sql("CREATE TABLE t (n int CHECK (n < 3))")
    sink = opened(PostgresSink("t", dsn=pg.dsn), NUMBERS.schema)
    prepared = prepared_by(sink, NUMBERS)
    with pytest.raises(DataError, match=r'violates check constraint.*rows wait in "public"."_streamgpu_'):
        sink.commit(prepared)
    pg.sql("ALTER TABLE t DROP CONSTRAINT t_n_check")
    sink.commit(prepared)
    assert pg.sql("SELECT count(*) FROM t") == [(3,)]
    prepared = prepared_by(sink, NUMBERS)
    pg.sql(f"DROP TABLE {tables(pg)[0]}")
    with pytest.raises(ConnectorError, match="which is gone"):
        sink.commit(prepared)
    sink.close()


def test_a_role_that_may_only_insert_can_stage_elsewhere(pg):
    pg.sql(
        "CREATE TABLE t (n int); CREATE ROLE clerk LOGIN PASSWORD 'pass-word'; CREATE SCHEMA own AUTHORIZATION clerk;"
        "GRANT USAGE ON SCHEMA public TO clerk; GRANT SELECT, INSERT ON t TO clerk"
    )
    dsn = f"host=127.0.0.1 port={pg.port} dbname=postgres user=clerk password=pass-word"
    with pytest.raises(ConnectorError, match=r"may not create any.*staging_schema="):
        write(PostgresSink("t", dsn=dsn), NUMBERS, "job")
    write(PostgresSink("t", dsn=dsn, staging_schema="own"), NUMBERS, "job")
    assert (tables(pg), pg.sql("SELECT count(*) FROM t")) == (["t"], [(3,)])


@pytest.mark.parametrize(
    ("columns", "options", "data", "error", "message"),
    [
        (None, {}, {"n": [1]}, ConnectorError, "no table .* create=True"),
        ("name text", {}, {"Name": ["a"]}, ConnectorError, 'no column "Name". Did you mean "name"'),
        ("n int", {"key": "n"}, {"n": [1]}, ConnectorError, "CREATE UNIQUE INDEX"),
        ("n smallint", {}, {"n": [70_000]}, DataError, '"70000" is out of range.*column n'),
        ("s text", {}, {"s": ["a\0"]}, DataError, "0x00"),
        ("n int UNIQUE", {"key": "n"}, {"n": [1], "_op": ["upsert"]}, DataError, "not 'upsert'"),
        (None, {}, {"n": [1], "_op": ["insert"]}, TopologyError, "Give key="),
        (None, {"key": "id"}, {"ID": [1]}, TopologyError, 'Did you mean "ID"'),
        (None, {}, {"é" * 32: [1]}, TopologyError, "1 to 63 bytes"),
        (None, {}, {"n": [pa.MonthDayNano([1, 1, 1])]}, TopologyError, 'no type for column "n"'),
    ],
)
def test_a_mistake_names_its_cause(pg, columns, options, data, error, message):
    if columns:
        pg.sql(f"CREATE TABLE t ({columns})")
    with pytest.raises(error, match=message):
        write(PostgresSink("t", dsn=pg.dsn, **options), pa.table(data), "job")


@pytest.mark.parametrize(
    "dsn",
    [
        "postgresql://writer:wrong-swordfish@127.0.0.1:{}/postgres",
        "postgresql://writer:a@swordfish@127.0.0.1:{}/postgres",
        "postgresql://writer:12/swordfish@127.0.0.1:{}/postgres",
        "postgresql://writer:%zzswordfish@127.0.0.1:{}/postgres",
        "host=127.0.0.1 port={} password=a swordfish",
    ],
)
def test_no_error_shows_the_password(pg, dsn):
    with pytest.raises(sg.StreamError, match=r"dsn cannot be read|password authentication failed") as caught:
        write(PostgresSink("t", dsn=dsn.format(pg.port)), NUMBERS)
    assert not isinstance(caught.value, TransientError)
    assert "swordfish" not in "".join(traceback.format_exception(caught.value, limit=0))


@pytest.mark.parametrize(
    ("columns", "named"), [("n int CHECK (n < 0), api_key text", "t_n_check"), ("n int, api_key int", "column api_key")]
)
def test_no_error_shows_the_value_of_a_secret_column(pg, columns, named):
    pg.sql(f"CREATE TABLE t ({columns})")
    with pytest.raises(DataError, match=named) as caught:
        write(PostgresSink("t", dsn=pg.dsn), pa.table({"n": [1], "api_key": ["swordfish"]}))
    assert "swordfish" not in str(caught.value)


TIMES, DIGITS = pa.array(range(20), pa.timestamp("ms")), pa.array(map(str, range(20)))


@pytest.mark.parametrize(
    ("keys", "type", "exact"),
    [
        (TIMES, "timestamptz", True),
        (TIMES, "timestamp(0)", False),
        (TIMES, "seconds", False),
        (TIMES, "date", False),
        (DIGITS, "label", True),
        (DIGITS, "integer", False),
        (DIGITS, "char(3)", False),
        (pa.array(range(20)), "numeric", True),
        (pa.array(range(20)), "real", False),
    ],
)
def test_several_tasks_refuse_a_key_column_that_merges_the_streams_keys(pg, keys, type, exact):
    pg.sql("CREATE DOMAIN seconds AS timestamp(0); CREATE DOMAIN label AS varchar(9)")
    pg.sql(f"CREATE TABLE t (k {type} PRIMARY KEY)")
    topology = sg.Topology("keys")
    rows = topology.spout("in", MemorySpout(pa.table({"k": keys})))
    rows.sink("out", PostgresSink("t", dsn=pg.dsn, key="k"), parallelism=2)
    if exact:
        topology.run(device="cpu")
    else:
        with pytest.raises(ConnectorError, match="Give this sink no parallelism"):
            topology.run(device="cpu")
    assert pg.sql("SELECT count(*) FROM t") == [(20 * exact,)]


@either_way
def test_a_null_key_keeps_its_other_columns_and_a_zone_survives_as_text(pg, job):
    pg.sql("CREATE TABLE t (k int UNIQUE, at text, note text DEFAULT 'new'); INSERT INTO t VALUES (NULL, '', 'old')")
    table = pa.table({"k": [None, 1], "at": pa.array([0, None], pa.timestamp("s", "Asia/Tokyo"))})
    write(PostgresSink("t", dsn=pg.dsn, key="k"), table, job)
    assert pg.sql("SELECT * FROM t ORDER BY k") == [(1, None, "new"), (None, "1970-01-01 00:00:00+00", "old")]


def test_lists_go_to_array_columns_and_exact_values_inside_others_to_jsonb(pg):
    money, moment = pa.decimal128(20, 2), dt.datetime(2024, 1, 1, tzinfo=dt.UTC)
    columns = {
        "text[]": (pa.list_(pa.string()), TEXTS),
        "int[]": (pa.large_list(pa.list_(pa.int8(), 2)), [[1, None], [3, 4]]),
        "numeric[]": (pa.list_(money), [Decimal("123456789012345678.90")]),
        "bytea[]": (pa.list_(pa.binary()), [b"\0"]),
        "bool[]": (pa.list_(pa.bool_()), []),
        "timestamptz[]": (pa.list_(pa.timestamp("us", "UTC")), [moment]),
        "jsonb[]": (pa.list_(pa.struct({"a": pa.string()})), [{"a": '"'}]),
        "numeric(70, 30)": (pa.decimal256(70, 30), Decimal("1" * 40 + "." + "2" * 30)),
    }
    pg.sql("CREATE TABLE t (m jsonb, " + ", ".join(f'"{type}" {type}' for type in columns) + ")")
    nested = pa.array([None, {"price": [Decimal("123456789012345678.91")]}], pa.struct({"price": pa.list_(money)}))
    table = pa.table({"m": nested} | {name: pa.array([None, value], type) for name, (type, value) in columns.items()})
    write(PostgresSink("t", dsn=pg.dsn), table, batch_rows=1)
    found = pg.sql("SELECT m -> 'price' ->> 0, * FROM t ORDER BY m NULLS FIRST")
    assert found[0] == (None,) * (len(columns) + 2)
    assert (found[1][0], *found[1][2:]) == ("123456789012345678.91", *(value for _, value in columns.values()))


def test_two_roles_can_write_in_one_schema(pg):
    for role in "one", "two":
        pg.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'; GRANT USAGE, CREATE ON SCHEMA public TO {role}")
        first = opened(PostgresSink(role, dsn=pg.dsn.replace("writer", role), create=True), NUMBERS.schema)
        prepared = prepared_by(first, NUMBERS)
        first.commit(prepared), first.close()
    pg.sql("GRANT ALL ON _streamgpu_sinks TO two")  # It must go on finding its own row.
    again = opened(PostgresSink("two", dsn=pg.dsn.replace("writer", "two")), NUMBERS.schema)
    again.commit(prepared), again.close()
    assert pg.sql("SELECT (SELECT count(*) FROM one), (SELECT count(*) FROM two)") == [(3, 3)]


@pytest.mark.parametrize("published", ["ALL TABLES", "TABLES IN SCHEMA public"])
def test_a_subscriber_to_all_tables_hears_nothing_of_the_sinks_own(pg, published):
    pg.sql(f"CREATE PUBLICATION every FOR {published}")
    pg.sql("SELECT pg_create_logical_replication_slot('subscriber', 'pgoutput')")
    sink = opened(PostgresSink("t", dsn=pg.dsn, key="k", create=True), pa.schema({"k": pa.int64(), "n": pa.int64()}))
    for checkpoint in range(2):
        for n in range(3):
            sink.write(pa.record_batch({"k": [n, 9], "n": [checkpoint, n]}))
            sink._flush()
        prepared = sink.prepare(checkpoint)
        if checkpoint and published == "ALL TABLES":
            pg.crash(), pg.start()
        sink.commit(prepared)
    sink.close()
    assert (pg.sql("SELECT * FROM t ORDER BY k"), len(tables(pg))) == ([(0, 1), (1, 1), (2, 1), (9, 2)], 2)
    options = "'subscriber', NULL, NULL, 'proto_version', '1', 'publication_names', 'every'"
    sent = [data for (data,) in pg.sql(f"SELECT data FROM pg_logical_slot_get_binary_changes({options})")]
    assert {data[5:].split(b"\0")[1] for data in sent if data.startswith(b"R")} == {b"t"}


@pytest.mark.parametrize(
    ("checkpoints", "key", "published"),
    [(False, (), False), (False, "id", False), (True, (), False), (True, "id", True)],
)
def test_rows_that_postgres_can_never_take_are_rejected(pg, tmp_path, monkeypatch, checkpoints, key, published):
    monkeypatch.setattr("streamgpu.connectors.postgres.sink._HELD_BATCHES", 1)
    pg.sql("CREATE TABLE parents (n int PRIMARY KEY); INSERT INTO parents VALUES (1)")
    pg.sql(
        "CREATE TABLE t (id int PRIMARY KEY, small smallint CHECK (small >= 0), name text NOT NULL UNIQUE, "
        "parent int REFERENCES parents DEFERRABLE INITIALLY DEFERRED)"
    )
    if published:
        pg.sql("CREATE PUBLICATION every FOR ALL TABLES")
    rows = [{"id": n, "small": n, "name": f"n{n}", "parent": 1} for n in range(40)]
    faults = {0: ("small", 70_000, "out of range"), 7: ("name", "\0", "0x00"), 8: ("small", -1, "check constraint")}
    faults |= {20: ("name", None, "not-null"), 33: ("name", "n1", "duplicate key"), 39: ("parent", 2, "foreign key")}
    for n, (column, value, _) in faults.items():
        rows[n][column] = value
    topology = sg.Topology("faults")
    stream = topology.spout("in", MemorySpout(pa.Table.from_pylist(rows), batch_rows=16))
    bad = collect(stream.sink("out", PostgresSink("t", dsn=pg.dsn, key=key)).rejected, "bad")
    topology.run(device="cpu", **{"checkpoint": tmp_path} if checkpoints else {})
    assert pg.sql("SELECT * FROM t ORDER BY id") == [tuple(row.values()) for row in rows if row["id"] not in faults]
    for n, row in zip(faults, bad.table().sort_by("id").to_pylist(), strict=True):
        assert faults[n][2] in row.pop("reason") and row == rows[n]
