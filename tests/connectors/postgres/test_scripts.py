"""Scripts of SQL on a real server."""

import json
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import pytest

import streamgpu as sg
from tests.harness import wait_until
from tests.postgres_server import PASSWORD
from tests.scripts.support import files, load, options, own_folder, read_lines, run, write_lines  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("postgres")]
LOGIN = {"username": "writer", "password": "${PG_LOGIN}"}


def jdbc(pg, table, **more):
    url = f"jdbc:postgresql://127.0.0.1:{pg.port}/postgres?sslmode=disable"
    return options(connector="jdbc", url=url, table__name=table, **LOGIN, **more)


def test_a_tables_changes_keep_another_up_to_date(pg, monkeypatch):
    monkeypatch.setenv("PG_LOGIN", PASSWORD)
    pg.sql("""CREATE TABLE orders (id int PRIMARY KEY, shop text, amount numeric, made timestamp, unread point);
        INSERT INTO orders VALUES (1, 'a', 1.5, '2024-01-01 10:00:00.123456'), (2, 'b', 2, '2024-01-02');
        CREATE TABLE revenue (shop text PRIMARY KEY, total numeric(9, 2), latest timestamp)""")
    place = {"hostname": "127.0.0.1", "port": pg.port, "database__name": "postgres", "schema__name": "public"}
    topology = load(f"""
    CREATE TABLE orders (id INT PRIMARY KEY NOT ENFORCED, shop STRING, amount DECIMAL(7, 2), made TIMESTAMP(3),
        origin STRING METADATA FROM 'table_name' VIRTUAL, changed TIMESTAMP_LTZ(3) METADATA FROM 'op_ts' VIRTUAL)
        {options(connector="postgres-cdc", table__name="orders", slot_name="flink", **place, **LOGIN)};
    CREATE TABLE revenue (shop STRING PRIMARY KEY NOT ENFORCED, total DECIMAL(9, 2), latest TIMESTAMP(3))
        {jdbc(pg, "public.Revenue")};
    INSERT INTO revenue SELECT shop, SUM(amount), MAX(made) FROM orders
    WHERE origin = 'orders' AND YEAR(changed) > 2000 GROUP BY shop""")
    first, second = datetime(2024, 1, 1, 10, 0, 0, 123_000), datetime(2024, 1, 2)
    job = topology.start(device="cpu", threads=1, checkpoint="state", checkpoint_interval="100ms")
    try:
        wait_until(lambda: pg.sql("TABLE revenue ORDER BY 1") == [("a", Decimal("1.5"), first), ("b", 2, second)])
        pg.sql("UPDATE orders SET shop = 'b' WHERE id = 1")
        wait_until(lambda: pg.sql("TABLE revenue") == [("b", Decimal("3.5"), second)])
    finally:
        job.stop()


def test_a_table_is_appended_to_and_a_wrong_password_stays_unsaid(pg, monkeypatch):
    script = f"""CREATE TABLE t (n INT, s STRING) {jdbc(pg, "notes", sink_create__table="true")};
        INSERT INTO t VALUES (1, '''); DROP TABLE notes; --'), (1, NULL)"""
    monkeypatch.setenv("PG_LOGIN", PASSWORD)
    run(script)
    assert pg.sql("TABLE notes") == [(1, "'); DROP TABLE notes; --"), (1, None)]
    monkeypatch.setenv("PG_LOGIN", f"hunter2' password='{PASSWORD}")
    with pytest.raises(sg.ConnectorError, match="authentication failed") as refused:
        run(script)
    assert "hunter2" not in str(refused.value)


def test_a_table_is_read_once_with_the_declared_types(pg, monkeypatch, capsys):
    monkeypatch.setenv("PG_LOGIN", PASSWORD)
    pg.sql(r"""CREATE TABLE items (itemid bigint, note text, third numeric, made timestamp, tags int[]);
        INSERT INTO items VALUES (1, E'a\tb\\N', 2 / 3.0, '2024-01-01 10:00:00.123456', '{1,NULL}'),
            (2, NULL, NULL, NULL, NULL);
        CREATE VIEW broken AS SELECT 1 / (50000 - n) AS n FROM generate_series(1, 50000) n""")
    columns = "itemId INT, note STRING, third DECIMAL(3, 2), made TIMESTAMP(3), tags ARRAY<INT>"
    run(f"CREATE TABLE t ({columns}) {jdbc(pg, 'items')}; SELECT * FROM t")
    assert [list(json.loads(line).values()) for line in capsys.readouterr().out.splitlines()] == [
        [1, "a\tb\\N", 0.67, "2024-01-01T10:00:00.123", [1, None]],
        [2, None, None, None, None],
    ]
    with pytest.raises(sg.TopologyError, match='Did you mean "note"'):
        load(f"CREATE TABLE t (nate STRING) {jdbc(pg, 'items')}; SELECT * FROM t")
    with pytest.raises(sg.DataError, match="division by zero"):
        run(f"CREATE TABLE t {jdbc(pg, 'broken')}; SELECT COUNT(*) FROM t")


def test_no_checkpoint_holds_a_part_of_a_scan(pg, monkeypatch):
    """The job is stopped while the server has paused in the middle of the rows."""
    monkeypatch.setenv("PG_LOGIN", PASSWORD)
    pg.sql("CREATE VIEW slow AS SELECT n, pg_sleep((n = 20000)::int)::text FROM generate_series(1, 30000) n")
    script = f"""CREATE TABLE t (n INT) {jdbc(pg, "slow")}; CREATE TABLE copy {files("copy")} AS SELECT n FROM t"""
    job = load(script).start(device="cpu", threads=1, checkpoint="state", checkpoint_interval="20ms")
    try:
        wait_until(lambda: job.metrics()["rows_read"])
    finally:
        job.stop()
    run(script, checkpoint="state")
    assert sorted(row["n"] for row in read_lines("copy")) == list(range(1, 30_001))
    assert not [file for file in Path("state").rglob("*") if file.is_file() and PASSWORD.encode() in file.read_bytes()]


def test_a_lookup_sees_the_table_as_it_is_unless_it_has_a_cache(pg, monkeypatch):
    monkeypatch.setenv("PG_LOGIN", PASSWORD)
    pg.sql("CREATE TABLE names (id int PRIMARY KEY, name text); INSERT INTO names VALUES (1, 'old'), (2, 'gone')")
    write_lines("in.jsonl", {"id": 1}, {"id": 2}, {"id": 3})
    tables = f"""CREATE TABLE a (id INT, now AS PROCTIME()) {files("in.jsonl", source_monitor__interval="1 s")};
    CREATE TABLE names (id INT PRIMARY KEY NOT ENFORCED, name STRING) {jdbc(pg, "names")};
    CREATE TABLE cached WITH ('lookup.partial-cache.expire-after-write' = '1 h') LIKE names;"""
    job = load(f"""{tables} CREATE TABLE named {files("named")} AS SELECT n.name AS fresh, c.name AS kept FROM a
    LEFT JOIN names FOR SYSTEM_TIME AS OF a.now n ON a.id = n.id
    LEFT JOIN cached FOR SYSTEM_TIME AS OF a.now c ON a.id = c.id""").start(
        device="cpu", threads=2, checkpoint="state", checkpoint_interval="50ms"
    )
    try:
        wait_until(lambda: len(read_lines("named")) == 3)
        pg.sql("UPDATE names SET name = 'new' WHERE id = 1; UPDATE names SET id = 3, name = 'come' WHERE id = 2")
        write_lines("in.jsonl", {"id": 1}, {"id": 2}, {"id": 3})
        wait_until(lambda: len(read_lines("named")) == 6)
        pg.sql("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'streamgpu'")
        write_lines("in.jsonl", {"id": 3})
        wait_until(lambda: len(read_lines("named")) == 7)
    finally:
        job.stop()
    before, after = [("old", "old"), ("gone", "gone"), (None, None)], [("new", "old"), (None, "gone"), ("come", None)]
    found = [tuple(row.values()) for row in read_lines("named")]
    assert sorted(found, key=str) == sorted([*before, *after, after[-1]], key=str)
    with pytest.raises(sg.TopologyError, match="a retraction could miss"):
        load(f"""{tables} SELECT name FROM (SELECT id, COUNT(*) AS n FROM a GROUP BY id) c
        JOIN names FOR SYSTEM_TIME AS OF PROCTIME() ON c.id = names.id""")
