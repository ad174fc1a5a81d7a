"""Finds the rows that Postgres can never take, for a sink whose `.rejected` is read.

The server refuses a whole statement for one row, so a range of rows that fails is halved until the row is found.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from streamgpu.connectors.postgres.database import Cursor, Database, is_of_data
from streamgpu.connectors.postgres.tables import ORDER, TargetTable, quote

Refusals = dict[int, str]
"""The reason for each refused row, by its number in the task's stream."""


def sift(database: Database, cursor: Cursor, rows: range, write: Callable[[range], None]) -> Refusals:
    """Write those of `rows` that can be written, in order, and return the others."""
    import psycopg

    try:
        with cursor.connection.transaction():
            write(rows)
            cursor.execute("SET CONSTRAINTS ALL IMMEDIATE")
        return {}
    except psycopg.Error as error:
        if not is_of_data(error):
            raise
        if len(rows) == 1:
            return {rows[0]: database.refusal(error)}
    half = len(rows) // 2
    return sift(database, cursor, rows[:half], write) | sift(database, cursor, rows[half:], write)


def rehearse(database: Database, cursor: Cursor, target: TargetTable, stage: tuple[str, str], rows: range) -> Refusals:
    """Return the staged rows that break a constraint, and undo all. At their commit it would be too late."""
    indexed = quote(stage[0], f"{stage[1]}_rehearsal")

    def write(some: range) -> None:
        within = f"{ORDER} >= {some.start} AND {ORDER} < {some.stop}"
        target.apply(cursor, f"(SELECT * FROM {indexed} WHERE {within})")

    with cursor.connection.transaction(force_rollback=True):
        if not sift(database, cursor, range(1), lambda _: target.apply(cursor, quote(*stage))):
            return {}
        cursor.execute(f"CREATE TABLE {indexed} AS SELECT * FROM {quote(*stage)}; CREATE INDEX ON {indexed} ({ORDER})")
        return sift(database, cursor, rows, write)


def refused_rows(
    batches: Iterable[pa.RecordBatch], first: int, refusals: Mapping[int, str]
) -> Iterator[tuple[pa.RecordBatch, pa.Array]]:
    """Yield the refused rows with their reasons. The rows of `batches` are numbered from `first`."""
    numbers = np.array(sorted(refusals), np.int64)
    for batch in batches if refusals else ():
        if len(here := numbers[np.searchsorted(numbers, first) : np.searchsorted(numbers, first + len(batch))]):
            yield batch.take(here - first), pa.array([refusals[number] for number in here.tolist()])
        first += len(batch)


class RowSpool:
    """The rows that have been staged since the last checkpoint, in a temporary file, as `.rejected` needs them."""

    def __init__(self, schema: pa.Schema, first: int) -> None:
        self.first = first
        """The number of its first row."""
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._writer = pa.ipc.new_stream(self._file, schema)

    def write(self, batch: pa.RecordBatch) -> None:
        self._writer.write_batch(batch)

    def batches(self) -> Iterator[pa.RecordBatch]:
        self._file.seek(0)
        yield from pa.ipc.open_stream(self._file)

    def close(self) -> None:
        self._writer.close()
        self._file.close()
