"""Scripts of SQL on a real server."""

from datetime import datetime
from decimal import Decimal

import pytest

import streamgpu as sg
from tests.harness import wait_until
from tests.postgres_server import PASSWORD
from tests.scripts.support import load, options, own_folder, run  # noqa: F401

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
