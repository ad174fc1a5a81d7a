"""A run's claim to write for its job and sink, which makes every step safe to repeat and shuts out earlier runs.

Each job and sink has one row in `_streamgpu_sinks`, which every transaction locks first:

- `run` counts the runs. One that finds a later number there has been fenced.
- `copies` counts this run's COPYs, so that one whose answer was lost is not made twice.
- `published` is the last staging table that was moved, which tells a repeated commit from a lost table.
"""

import hashlib
from collections.abc import Sequence

import pyarrow as pa

from streamgpu.connectors.postgres.database import Cursor
from streamgpu.connectors.postgres.tables import Target, quote, schema_of, take_turns_to_create
from streamgpu.core.bolt import Context
from streamgpu.core.errors import ConnectorError

_SINKS = "_streamgpu_sinks"


class Writer:
    def __init__(self, cursor: Cursor, schema: str, ctx: Context) -> None:
        """Take over from any earlier run. `schema` is where the sink's own tables go."""
        self._schema = schema
        self._sinks = quote(schema, _SINKS)
        self._owner = hashlib.sha256(ascii((ctx.job_id, ctx.name, ctx.task)).encode()).hexdigest()[:16]
        self._mine = f"WHERE owner = '{self._owner}'"
        if not cursor.execute("SELECT has_schema_privilege(%s, 'CREATE')", [schema]).fetchone()[0]:
            raise ConnectorError(
                "With checkpoints, a PostgresSink stages rows in tables of its own, but its role may not create any "
                f"in schema {quote(schema)}. Grant it CREATE there, or give staging_schema=."
            )
        if schema_of(cursor, (schema, _SINKS)) is None:
            take_turns_to_create(cursor)
            columns = "owner text PRIMARY KEY, run bigint NOT NULL, copies bigint NOT NULL, published text"
            cursor.execute(f"CREATE TABLE IF NOT EXISTS {self._sinks} ({columns})")
        self._run: int = cursor.execute(
            f"INSERT INTO {self._sinks} AS s VALUES ('{self._owner}', 1, 0) "
            "ON CONFLICT (owner) DO UPDATE SET run = s.run + 1, copies = 0 RETURNING run"
        ).fetchone()[0]

    def stage_name(self, first_copy: int) -> tuple[str, str]:
        return self._schema, f"_streamgpu_{self._owner}_{self._run}_{first_copy}"

    def copy(self, cursor: Cursor, target: Target, first_copy: int, number: int, rows: Sequence[pa.Buffer]) -> None:
        """Make this run's COPY `number`, from 1, into the staging table that `first_copy` starts."""
        copies = self._hold(cursor)[0]
        if copies < number - 1:
            raise ConnectorError(
                f"Postgres has lost rows that it had taken for {quote(*target.table)}, perhaps in a failover. Run "
                "the job again, to go on from its last checkpoint."
            )
        if copies < number:
            if number == first_copy:
                target.create_stage(cursor, self.stage_name(first_copy))
            target.copy(cursor, self.stage_name(first_copy), rows)
            cursor.execute(f"UPDATE {self._sinks} SET copies = {number} {self._mine}")

    def publish(self, cursor: Cursor, target: Target, stage: Sequence[str]) -> None:
        if self._hold(cursor)[1] == stage[1]:
            return
        if schema_of(cursor, stage) is None:
            raise ConnectorError(
                f"The last checkpoint's rows for {quote(*target.table)} were staged in {quote(*stage)}, which is gone. "
                "Either it was dropped, or the database was restored, or the sink's dsn or staging_schema was changed. "
                "Undo that, or start afresh with a new checkpoint folder and an empty table."
            )
        target.move_from(cursor, stage)
        cursor.execute(f"UPDATE {self._sinks.replace('%', '%%')} SET published = %s {self._mine}", [stage[1]])

    def discard(self, cursor: Cursor) -> None:
        """Drop the staging tables of every run so far, unless they have become a later run's business."""
        if cursor.execute(f"SELECT run FROM {self._sinks} {self._mine} FOR UPDATE").fetchone() == (self._run,):
            query = "SELECT tablename FROM pg_tables WHERE schemaname = %s AND starts_with(tablename, %s)"
            for (name,) in cursor.execute(query, [self._schema, f"_streamgpu_{self._owner}_"]).fetchall():
                cursor.execute(f"DROP TABLE {quote(self._schema, name)}")

    def _hold(self, cursor: Cursor) -> tuple[int, str | None]:
        row = cursor.execute(f"SELECT run, copies, published FROM {self._sinks} {self._mine} FOR UPDATE").fetchone()
        if row is None or row[0] != self._run:
            raise ConnectorError(
                f"A later run of this job has taken over its Postgres table, or its row in {self._sinks} was changed. "
                "So this run stops."
            )
        return row[1], row[2]
