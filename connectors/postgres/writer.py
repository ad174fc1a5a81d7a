"""A run's claim to write for one task of its sink, which makes every step safe to repeat and shuts out earlier runs.

Each task of a job's sink has one row in `_streamgpu_sinks`, which every transaction locks first:

- `run` counts the runs. One that finds a later number there has been fenced.
- `copies` counts this run's COPYs, so that one whose answer was lost is not made twice.
- `published` is the last staging table that was moved, which tells a repeated commit from a lost table.

A role that may not write to another's `_streamgpu_sinks` has a table of its own for that.

A failover to a standby that lagged turns the whole database back, this row included. So what the job knows, in memory
and in its checkpoints, is compared with the row at every step.
"""

import hashlib
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from streamgpu.connectors.postgres.database import Cursor
from streamgpu.connectors.postgres.tables import (
    ORDER,
    TargetTable,
    is_published_unasked,
    quote,
    schema_of,
    take_turns_to_create,
    unpublished,
)
from streamgpu.core.bolt import Context
from streamgpu.core.errors import GO_BACK, ConnectorError

_SINKS = "_streamgpu_sinks"
_LEDGER = f"""
SELECT '{_SINKS}_' || left(encode(sha256(convert_to(current_user, 'UTF8')), 'hex'), 16),
    NOT has_table_privilege(to_regclass(%s), 'UPDATE')
"""
_log = logging.getLogger("streamgpu")


@dataclass(frozen=True)
class StagingTable:
    """The staging table that holds one checkpoint's rows."""

    schema: str
    name: str
    target: TargetTable
    """Kept with it, since the run that publishes it may have other columns."""
    last_copy: int | None
    """The number of the COPY that completed it. The table's comment has the number of the last COPY that it holds."""
    after: str | None
    """The name of the staging table that is published before it."""

    @property
    def owner(self) -> str:
        """The row of `_streamgpu_sinks` that accounts for it."""
        return self.name.split("_")[-3]


def _order(name: str | None) -> tuple[int, ...]:
    """A staging table's name ends with its run and its first COPY."""
    return () if name is None else tuple(map(int, name.split("_")[-2:]))


def _owner(ctx: Context, task: int) -> str:
    return hashlib.sha256(ascii((ctx.job_id, ctx.name, task)).encode()).hexdigest()[:16]


def _row_of(owner: str) -> str:
    return f"WHERE owner = '{owner}'"


def _ledger(cursor: Cursor, schema: str) -> tuple[str, str]:
    """Return the table in `schema` that has this role's rows, or is to have them."""
    own, is_barred = cursor.execute(_LEDGER, [quote(schema, _SINKS)]).fetchone()
    return schema, own if is_barred or schema_of(cursor, (schema, own)) is not None else _SINKS


def _marking(ledger: Sequence[str], stage: StagingTable, name: str) -> str:
    """Return the statement that records `name` as the last table that the owner of `stage` has published."""
    return f"UPDATE {quote(*ledger)} SET published = '{name}' {_row_of(stage.owner)}"


class PostgresWriter:
    """One run's claim to write for a task of its sink. It stages rows, and publishes each staging table once."""

    def __init__(self, cursor: Cursor, schema: str, ctx: Context) -> None:
        """Take over from any earlier run. `schema` is where the sink's own tables go."""
        self.schema = schema
        self._ctx = ctx
        self._owner = _owner(ctx, ctx.task)
        self._mine = _row_of(self._owner)
        if not cursor.execute("SELECT has_schema_privilege(%s, 'CREATE')", [schema]).fetchone()[0]:
            raise ConnectorError(
                "With checkpoints, a PostgresSink stages rows in tables of its own, but its role may not create any "
                f"in schema {quote(schema)}. Grant it CREATE there, or give staging_schema=."
            )
        if is_new := schema_of(cursor, _ledger(cursor, schema)) is None:
            take_turns_to_create(cursor)
        self._ledger = _ledger(cursor, schema)
        self._sinks = quote(*self._ledger)
        if is_new:
            columns = "owner text PRIMARY KEY, run bigint NOT NULL, copies bigint NOT NULL, published text"
            cursor.execute(f"CREATE TABLE IF NOT EXISTS {self._sinks} ({columns})")
        # A user who accepts a loss sets `published` by hand, perhaps to a table of a run that this server never saw.
        last_run = "greatest(s.run, split_part(s.published, '_', 4)::bigint)"
        with unpublished(cursor, self._ledger):
            run, published = cursor.execute(
                f"INSERT INTO {self._sinks} AS s VALUES ('{self._owner}', 1, 0) "
                f"ON CONFLICT (owner) DO UPDATE SET run = {last_run} + 1, copies = 0 RETURNING run, published"
            ).fetchone()
        self._run: int = run
        self._published_before: str | None = published
        """The last staging table that was published before this run, as far as the server knows."""

    def answers_for(self, stages: Iterable[StagingTable]) -> list[StagingTable]:
        """Return those of a checkpoint's staging tables that this task must keep checking, with its own last.

        Task 0 takes those of the tasks that no longer exist, whose last commits a failover may yet undo.
        """
        by_owner: dict[str, dict[str, StagingTable]] = {}
        for stage in sorted(stages, key=lambda stage: (stage.owner == self._owner, _order(stage.name))):
            by_owner.setdefault(stage.owner, {})[stage.name] = stage
        others = {_owner(self._ctx, task) for task in range(1, self._ctx.tasks)}
        owners = [owner for owner in by_owner if (owner == self._owner if self._ctx.task else owner not in others)]
        return [stage for owner in owners for stage in list(by_owner[owner].values())[-2:]]

    def last_of(self, stages: Sequence[StagingTable]) -> str | None:
        """Return the name of this task's last staging table, among these or else before this run."""
        return next((stage.name for stage in reversed(stages) if stage.owner == self._owner), self._published_before)

    def stage_name(self, first_copy: int) -> str:
        return f"_streamgpu_{self._owner}_{self._run}_{first_copy}"

    def copy(
        self, cursor: Cursor, target: TargetTable, first_copy: int, number: int, fill: Callable[[Sequence[str]], None]
    ) -> None:
        """Make this run's COPY `number`, from 1, by `fill`, into the staging table that `first_copy` starts."""
        if self.check_copies(cursor, number - 1) < number:
            into = stage = self.schema, self.stage_name(first_copy)
            if number == first_copy:
                target.create_stage(cursor, stage)
            elif is_published_unasked(cursor, stage):  # Hiding a table's writes rewrites it, so it must start empty.
                into = self.schema, f"_streamgpu_part_{self._owner}_{self._run}_{number}"
                cursor.execute(f"CREATE TABLE {quote(*into)} () INHERITS ({quote(*stage)})")
            with unpublished(cursor, into):
                fill(into)
            cursor.execute(f"COMMENT ON TABLE {quote(*stage)} IS '{number}'")
            with unpublished(cursor, self._ledger):
                cursor.execute(f"UPDATE {self._sinks} SET copies = {number} {self._mine}")

    def unstage(self, cursor: Cursor, first_copy: int, rows: Collection[int]) -> None:
        """Take the rows of these numbers out of a staging table, and out of those that inherit from it."""
        self._hold(cursor)
        stage, where = quote(self.schema, self.stage_name(first_copy)), f"WHERE {ORDER} = ANY('{set(rows)}'::bigint[])"
        holders = f"SELECT relname FROM pg_class WHERE oid IN (SELECT tableoid FROM {stage} {where})"
        for (name,) in cursor.execute(holders).fetchall():
            with unpublished(cursor, (self.schema, name)):
                cursor.execute(f"DELETE FROM ONLY {quote(self.schema, name)} {where}")

    def check_copies(self, cursor: Cursor, made: int) -> int:
        """Return how many of this run's COPYs the server has, which must be `made` at least."""
        if (copies := self._hold(cursor)) < made:
            raise self._turned_back()
        return copies

    def publish(self, cursor: Cursor, stages: Sequence[StagingTable], known: Sequence[StagingTable]) -> None:
        """Move those of `stages` that the server has not moved, in order. The `known` ones were moved before."""
        self._hold(cursor)
        for stage in stages:
            ledger = self._ledger if stage.schema == self.schema else _ledger(cursor, stage.schema)
            published = self._last_published(cursor, ledger, stage)
            if _order(published) >= _order(stage.name):
                continue
            if stage.after is not None and _order(published) < _order(stage.after):
                raise self._lost(ledger, stage, stage.after)
            if not self._is_whole(cursor, stage):
                raise self._lost(ledger, stage, stage.name)
            if stage in known:
                message = "Postgres has lost a commit to %s, perhaps in a failover. Its rows are published again."
                _log.warning(message, quote(*stage.target.table))
            stage.target.move_from(cursor, (stage.schema, stage.name))
            with unpublished(cursor, ledger):
                cursor.execute(_marking(ledger, stage, stage.name))

    def discard(self, cursor: Cursor, keep: Sequence[StagingTable]) -> None:
        """Drop the other staging tables of every run so far, unless they have become a later run's business."""
        if cursor.execute(f"SELECT run FROM {self._sinks} {self._mine} FOR UPDATE").fetchone() == (self._run,):
            query = "SELECT tablename FROM pg_tables WHERE schemaname = %s AND starts_with(tablename, %s)"
            for (name,) in cursor.execute(query, [self.schema, f"_streamgpu_{self._owner}_"]).fetchall():
                if name not in (stage.name for stage in keep):
                    cursor.execute(f"DROP TABLE {quote(self.schema, name)} CASCADE")

    def _hold(self, cursor: Cursor) -> int:
        """Lock the row, and return its `copies`."""
        if is_published_unasked(cursor, self._ledger):  # Two tasks that took this lock later would deadlock.
            cursor.execute(f"LOCK TABLE {self._sinks}")
        row = cursor.execute(f"SELECT run, copies FROM {self._sinks} {self._mine} FOR UPDATE").fetchone()
        if row is None or row[0] < self._run:
            raise self._turned_back()
        if row[0] > self._run:
            raise ConnectorError("A later run of this job has taken over its Postgres table. So this run stops.")
        return int(row[1])

    def _is_whole(self, cursor: Cursor, stage: StagingTable) -> bool:
        query = "SELECT obj_description(oid, 'pg_class') FROM pg_class WHERE oid = to_regclass(%s)"
        row = cursor.execute(query, [quote(stage.schema, stage.name)]).fetchone()
        return row is not None and (stage.last_copy is None or row[0] == str(stage.last_copy))

    def _last_published(self, cursor: Cursor, ledger: Sequence[str], stage: StagingTable) -> str | None:
        """An earlier run may have had another staging_schema, and each has a row of its own."""
        schema, owners_row = stage.schema, _row_of(stage.owner)
        if schema != self.schema and schema_of(cursor, ledger) is None:
            raise ConnectorError(
                f"The job's checkpoint is accounted for in {quote(*ledger)}, which is gone. Run the job once "
                f"with staging_schema={schema!r}."
            )
        row = cursor.execute(f"SELECT published FROM {quote(*ledger)} {owners_row} FOR UPDATE").fetchone()
        return row[0] if row else None

    def _turned_back(self) -> ConnectorError:
        return ConnectorError(
            f"Postgres has lost writes of this run, as its row in {self._sinks} shows, perhaps in a failover. Run the "
            "job again, to go on from its last checkpoint."
        )

    def _lost(self, ledger: Sequence[str], stage: StagingTable, name: str) -> ConnectorError:
        statement = _marking(ledger, stage, name)
        if stage.owner != self._owner:  # The server may have lost that task's row too, and no run makes it again.
            row = f"('{stage.owner}', 0, 0, '{name}')"
            statement += f"; INSERT INTO {quote(*ledger)} VALUES {row} ON CONFLICT DO NOTHING"
        return ConnectorError(
            f"Postgres lacks rows for {quote(*stage.target.table)} that the job's checkpoint counts as written. They "
            f"were staged in {quote(stage.schema, name)}, which is gone or incomplete. Either the server failed over "
            "to a standby that lagged, or it was restored, or that table was dropped, or the sink's dsn was changed. "
            f"Go back to a server that has the rows. To write them again, {GO_BACK}. "
            f"To go on without the rows, run: {statement}"
        )
