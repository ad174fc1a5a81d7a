"""The row that follows a table of a real Postgres, whose own CPU is not counted."""

import contextlib
import tempfile
import time
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

import streamgpu as sg
from benchmarks.suite.bench import Bench
from benchmarks.suite.figures import Figure
from streamgpu.connectors import PostgresCdcSpout
from streamgpu.devices.cpu import CPU, HOST
from tests.postgres_server import PostgresServer

_CHANGES, _ROUNDS = 1_200_000, 3
_TARGET = 0.3
_SNAPSHOT_ROWS = 2
"""A truncation, and the one row that the table starts with."""
_LINGER_SECONDS = 0.025
"""As a job of the default latency waits after a small chunk."""
_TABLE = "orders (id bigint PRIMARY KEY, customer_id bigint, amount numeric(12, 2), status text, placed timestamptz)"
# Each turn of the loop makes three transactions, which insert some rows, update them, and delete most of them.
_WRITE = """
DO $$ BEGIN
    SET synchronous_commit = off;
    FOR low IN 1..{last} BY {rows} LOOP
        INSERT INTO orders SELECT n, n % 1000, n % 9999 / 100.0, 'new', now()
            FROM generate_series(low, low + {rows} - 1) n;
        COMMIT;
        UPDATE orders SET status = 'paid', amount = amount + 1 WHERE id BETWEEN low AND low + {rows} - 1;
        COMMIT;
        DELETE FROM orders WHERE id BETWEEN low AND low + {rows} - 1 AND id % 10 <> 0;
        COMMIT;
    END LOOP;
END $$
"""


class _Balance(sg.Sink):
    """Counts the rows that the changes leave, and adds up their ids and amounts."""

    rows = ids = amount = 0

    def write(self, batch: pa.RecordBatch) -> None:
        signs = pc.if_else(pc.equal(batch["_op"], "insert"), 1, -1)
        self.rows += pc.sum(signs, min_count=0).as_py()
        self.ids += pc.sum(pc.multiply(batch["id"], signs), min_count=0).as_py()
        self.amount += pc.sum(pc.multiply(batch["amount"], signs), min_count=0).as_py()


def cdc(bench: Bench) -> Iterator[Figure]:
    with PostgresServer(wal_level="logical", fsync="off") as server:
        for rows, changes in (1000, _CHANGES), (1, _CHANGES // 4):
            for measure, what, target in (decoded_per_cpu_second, "decoded", _TARGET), (_applied, "in a job", None):
                rates = [measure(server, bench.size(changes), rows) / 1e6 for _ in range(bench.rounds(_ROUNDS))]
                work = f"Postgres changes {what}, {rows:,} to a transaction"
                yield Figure(work, "M changes per CPU-second", rates, target=target)


def decoded_per_cpu_second(server: PostgresServer, changes: int, rows_per_transaction: int) -> float:
    """Time the spout alone, with its thread, as it receives changes to five columns and makes batches of them."""
    spout = _new_table(server)
    decoder = spout.make_decoder(spout.schema)
    with contextlib.closing(spout.open(spout.partitions()[0], None)) as partition:

        def read(rows: int) -> None:
            while rows > 0:
                chunk = partition.poll(CPU.batch_bytes)
                rows -= 0 if chunk is None else decoder.decode(chunk, HOST).batch.rows
                if chunk is None or chunk.nbytes < CPU.batch_bytes // 2:
                    time.sleep(_LINGER_SECONDS)
            if rows:
                raise AssertionError("the spout gave more changes than were made")

        read(_SNAPSHOT_ROWS)
        started = time.process_time()
        read(made := _write(server, changes, rows_per_transaction))
        return made / (time.process_time() - started)


def _applied(server: PostgresServer, changes: int, rows_per_transaction: int) -> float:
    """Time a job with checkpoints that also applies the changes to its table, and sinks the result."""
    topology, sink = sg.Topology("changes"), _Balance()
    topology.spout("orders", _new_table(server)).sink("out", sink)
    with tempfile.TemporaryDirectory() as state:

        def run(rows: int) -> float:
            job = topology.start(device="cpu", threads=1, checkpoint=state)
            started = time.process_time()
            while job.metrics()["rows_read"] < rows:
                with contextlib.suppress(TimeoutError):
                    job.wait(0.25)
            job.stop()
            return time.process_time() - started

        run(_SNAPSHOT_ROWS)
        seconds = run(made := _write(server, changes, rows_per_transaction))
    server.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
    if [(sink.rows, sink.ids, sink.amount)] != server.sql("SELECT count(*), sum(id), sum(amount) FROM orders"):
        raise AssertionError(f"the changes left {sink.rows} rows, which are not the table's")
    return made / seconds


def _new_table(server: PostgresServer) -> PostgresCdcSpout:
    server.sql(f"DROP TABLE IF EXISTS orders; CREATE TABLE {_TABLE}; INSERT INTO orders VALUES (0, 0, 0, 'new', now())")
    return PostgresCdcSpout(server.dsn, "orders")


def _write(server: PostgresServer, changes: int, rows_per_transaction: int) -> int:
    """Make about so many changes, and return how many."""
    ids = max(changes // 3000, 1) * 1000
    server.sql(_WRITE.format(last=ids, rows=rows_per_transaction))
    return 3 * ids - ids // 10
