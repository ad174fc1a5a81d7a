"""The ready-made job, killed again and again under concurrent writes, against the same query in Postgres."""

import os
import random
import signal
import subprocess
import sys
import threading
import time

import psycopg
import pytest

from tests.harness import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("postgres")]
KILLS = int(os.environ.get("STREAMGPU_KILLS", "4"))
ORDERS, CUSTOMERS = 5000, 50
QUERY = "SELECT tier, count(*), sum(amount) FROM orders JOIN customers c ON c.id = customer_id GROUP BY 1 ORDER BY 1"
OUTPUT = "SELECT tier, orders, revenue FROM revenue_by_tier ORDER BY 1"

# It tells of each part of the orders' snapshot and of each commit. A run to be killed in its snapshot never ends that.
JOB = """
import os, sys, time
from streamgpu.connectors import PostgresSink
from streamgpu.connectors.postgres.partition import CdcPartition
from streamgpu.topologies import revenue_by_tier

poll, commit, parts = CdcPartition.poll, PostgresSink.commit, []

def told_poll(self, max_bytes):
    if len(parts) == 8 and sys.argv[2] == "snapshot":
        return None
    chunk = poll(self, 8000 if self._snapshot else max_bytes)
    if chunk is not None and self._snapshot and self._table.name[1] == "orders":
        parts.append(os.write(1, b"s"))
    return chunk

CdcPartition.poll = told_poll
PostgresSink.commit = lambda self, prepared: commit(self, prepared) or (prepared and os.write(1, b"c"))
topology = revenue_by_tier.build(sys.argv[1])
topology.run(device="cpu", threads=int(sys.argv[3]), checkpoint="state", checkpoint_interval="30ms")
"""


def transaction(rng):
    """Each leaves every order with a customer, and the total of the amounts as it was."""
    order, other, customer = rng.randrange(ORDERS), rng.randrange(ORDERS), rng.randrange(CUSTOMERS)
    new, cents, tier = rng.randrange(10**6, 10**12), rng.randrange(9999), rng.choice(["'a'", "'b'", "'c'", "NULL"])
    some = f"(SELECT id FROM orders ORDER BY id OFFSET {order // 2} LIMIT 1)"
    whose = f"(SELECT id FROM customers ORDER BY id OFFSET {customer} LIMIT 1)"
    return rng.choice(
        [
            f"UPDATE orders SET amount = amount - {cents} / 100.0 WHERE id = {some};"
            f"INSERT INTO orders VALUES ({new}, {whose}, {cents} / 100.0)",
            f"WITH gone AS (DELETE FROM orders WHERE id = {other} RETURNING amount) "
            f"INSERT INTO orders SELECT {new}, {whose}, amount FROM gone",
            f"UPDATE orders SET id = {new}, customer_id = {whose} WHERE id = {some}",
            f"UPDATE customers SET tier = {tier} WHERE id = {whose}",
            f"UPDATE customers SET id = {new} WHERE id = {whose}",
            f"INSERT INTO customers VALUES ({new}, {tier}); UPDATE orders SET customer_id = {new} "
            f"WHERE customer_id = {whose}; DELETE FROM customers WHERE id = {whose}",
        ]
    )


def test_revenue_equals_the_query_through_kills_and_is_never_half_a_transaction(pg, tmp_path):
    pg.sql(
        "CREATE TABLE customers (id bigint PRIMARY KEY, tier text);"
        "CREATE TABLE orders (id bigint PRIMARY KEY, customer_id bigint REFERENCES customers ON UPDATE CASCADE,"
        "amount numeric(12, 2));"
        f"INSERT INTO customers SELECT n, chr(97 + n % 3) FROM generate_series(0, {CUSTOMERS - 1}) n;"
        f"INSERT INTO orders SELECT n, n % {CUSTOMERS}, n / 100.0 FROM generate_series(0, {ORDERS - 1}) n"
    )
    rng, done, totals = random.Random(0), threading.Event(), set()
    [(total,)] = pg.sql("SELECT sum(amount) FROM orders")

    def write(rng):
        with psycopg.connect(pg.dsn, autocommit=True) as connection:
            while not done.wait(0.03):
                try:
                    connection.execute(f"BEGIN ISOLATION LEVEL REPEATABLE READ; {transaction(rng)}; COMMIT")
                    totals.add(connection.execute("SELECT sum(revenue) FROM revenue_by_tier").fetchone()[0])
                except (psycopg.errors.UndefinedTable, psycopg.OperationalError, psycopg.IntegrityError):
                    connection.rollback()

    def launch(phase):
        command = [sys.executable, "-c", JOB, pg.dsn, phase, str(rng.randint(1, 3))]
        return subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    writers = [threading.Thread(target=write, args=(random.Random(n),)) for n in range(2)]
    for writer in writers:
        writer.start()
    try:
        for kill in range(KILLS):
            phase, sign = ("snapshot", b"s") if kill < max(KILLS // 4, 1) else ("log", b"c")
            with launch(phase) as process:
                count = rng.randint(2, 8)
                while count and (told := process.stdout.read(1)):
                    count -= told == sign
                time.sleep(rng.random() * 0.05)
                process.kill()
                assert (count, process.wait()) == (0, -signal.SIGKILL), process.stderr.read().decode()
            if kill == KILLS // 2:
                pg.sql("ALTER TABLE orders ADD note text DEFAULT 'new'")
    finally:
        done.set()
        for writer in writers:
            writer.join()
    pg.sql("UPDATE customers SET tier = 'last' WHERE tier = 'a'; DELETE FROM orders WHERE id % 7 = 0")
    with launch("log") as process:
        try:
            wait_until(lambda: time.sleep(0.1) or process.poll() is not None or pg.sql(OUTPUT) == pg.sql(QUERY))
        finally:
            process.terminate()
        assert process.wait() == 0, process.stderr.read().decode()
    assert pg.sql(OUTPUT) == pg.sql(QUERY)
    assert totals - {None} == {total}
    assert pg.sql("SELECT (SELECT count(*) FROM pg_replication_slots), (SELECT count(*) FROM pg_publication)") == [
        (2, 2)
    ]
