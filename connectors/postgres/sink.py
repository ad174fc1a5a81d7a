"""The sink that appends to or upserts into a PostgreSQL table."""

import json
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa

from streamgpu.connectors.keyed import NEEDS_KEY, column_names, retractions, table_key
from streamgpu.connectors.postgres.database import Cursor, Database, Receipt, connection_options, gives_receipts
from streamgpu.connectors.postgres.rejecting import Refusals, RowSpool, refused_rows, rehearse, sift
from streamgpu.connectors.postgres.tables import TargetTable, check_name, create_table, quote, schema_of, table_name
from streamgpu.connectors.postgres.values import column_type, encode
from streamgpu.connectors.postgres.writer import PostgresWriter, StagingTable
from streamgpu.core.bolt import Context
from streamgpu.core.connector import RunStart, SchedulingTraits
from streamgpu.core.errors import ConnectorError, DataError, TransientError, suggest
from streamgpu.core.location import mistake
from streamgpu.core.masking import is_secret
from streamgpu.core.sink import Sink
from streamgpu.core.time import Duration, parse_duration

_OP = "_op"
_HELD_BYTES = 4 << 20
_HELD_BATCHES = 1024
_TEMPORARY = ("pg_temp", "_streamgpu_rows")
_SET_ASIDE = " To set such rows aside and go on, read the sink's .rejected."
_log = logging.getLogger("streamgpu")


class PostgresSink(Sink):
    """A sink that COPYs rows to `table`: "name", "schema.name", or a (schema, name) pair. Columns match by name.

    Rows are appended, or with `key` each replaces the one that has its key, and a retraction deletes that. An
    updating stream brings its own key. `create` makes the table if it is missing. With checkpoints each row is written
    exactly once, through tables of the sink's own in `staging_schema`, by default the table's. A server that is down
    is retried for `retry_for`. If the sink's `.rejected` is read, it gets the rows that Postgres can never take.
    """

    parallel = True
    changelog_mode = "upsert"
    # Only the user knows whether the table's keys, constraints and readers can bear several transactions.
    scheduling_traits = SchedulingTraits(holds_gil=False, autoscales=False)
    tick_every = "100ms"

    def __init__(
        self,
        table: str | tuple[str, str],
        *,
        dsn: str,
        key: str | Sequence[str] = (),
        create: bool = False,
        staging_schema: str | None = None,
        retry_for: Duration = "1m",
    ) -> None:
        self._table = table_name(table)
        if staging_schema is not None:
            check_name(staging_schema, "staging_schema")
        self._key = column_names(key, "key")
        self._options = connection_options(dsn, "PostgresSink")
        self._rounded: set[str] = set()
        self._create = create
        self._staging_schema = staging_schema
        self._retry_us = parse_duration(retry_for, "retry_for")

    def __repr__(self) -> str:
        return f"PostgresSink({'.'.join(self._table)!r})"

    def check(self, schema: pa.Schema) -> None:
        types = _column_types(schema)
        self._rounded = {field.name for field in schema if _may_be_rounded(field.type)}
        if not types:
            raise mistake("A PostgresSink needs at least one column to write.")
        for name in self._key:
            if name not in types:
                raise mistake(f'its key "{name}" is no column. {suggest(name, types)}They are {", ".join(types)}.')

    def partition_key(self) -> Sequence[str] | None:
        """Postgres may round two fractions or two times to one key, so such a column must not choose the task."""
        return [name for name in self._key if name not in self._rounded] if self._key else None

    def check_update_key(self, key: Sequence[str]) -> Sequence[str]:
        self._key = table_key(self._key, key)
        return self._key

    def open(self, ctx: Context) -> None:
        if _OP in ctx.schema.names and not self._key:
            raise mistake(NEEDS_KEY)
        secret_rows = any(map(is_secret, ctx.schema.names))
        action = f"write to Postgres table {quote(*self._table)}"
        self._database = Database(self._options, action, self._retry_us, secret_rows=secret_rows)
        self._ctx = ctx
        self._held: list[pa.Buffer] = []
        self._held_batches: list[pa.RecordBatch] = []
        """The same rows as they came, if they may be rejected."""
        self._spool: RowSpool | None = None
        self._refusals: Refusals = {}
        """Those of the last COPY. They outlast a transaction whose answer is lost, since that is not made again."""
        self._held_bytes = self._rows = self._copies = 0
        self._first_copy = 1
        """The number of the COPY that starts the next checkpoint's staging table."""
        self._published: list[StagingTable] = []
        """The last staging tables that were published, oldest first. A failover may bring them back."""
        self._receipt: Receipt | None = None
        try:
            self._target, self._writer = self._database.transact(lambda cursor: self._get_ready(cursor, ctx))
        except BaseException:
            self._database.close()
            raise

    def write(self, batch: pa.RecordBatch) -> None:
        self._held.append(self._encode(batch, self._rows))
        self._held_bytes += self._held[-1].size
        if self._ctx.rejects_are_read:
            self._held_batches.append(batch)
            self._held_bytes += batch.nbytes
            if self._writer is not None:
                self._spool = self._spool or RowSpool(batch.schema, self._rows)
                self._spool.write(batch)
        self._rows += len(batch)
        if self._held_bytes >= _HELD_BYTES or len(self._held) >= _HELD_BATCHES:
            self._flush()

    def on_tick(self) -> None:
        if self._writer is None:  # With checkpoints, nobody could see the rows any sooner.
            self._flush()

    def prepare(self, checkpoint: int) -> bytes:
        """Name the last stages even if no row is new, so that every commit, and the next run, checks them."""
        if (writer := self._writer) is None:
            self._flush()
            return b""
        if self._held:
            self._flush()
        elif self._copies >= self._first_copy:  # Rows that were lost can still be read again, until this returns.
            self._database.transact(lambda cursor: writer.check_copies(cursor, self._copies))
        if self._spool is not None:
            self._rehearse(writer, self._spool)
        stages = self._published
        if self._copies >= self._first_copy:
            after = writer.last_of(stages)
            stage = StagingTable(writer.schema, writer.stage_name(self._first_copy), self._target, self._copies, after)
            # Two are enough: a server that lacks an earlier commit also lacks these rows, which were staged after it.
            # But a run's first rows may have gone to a new server, so all that the run began with stay beside them.
            earlier = stages if self._first_copy == 1 else stages[-1:]
            stages, self._first_copy = [*earlier, stage], self._copies + 1
        return _encode(stages)

    def commit(self, prepared: bytes) -> None:
        if (writer := self._writer) is not None and (stages := _decode(prepared)):
            waiting = quote(stages[-1].schema, stages[-1].name)
            advice = f" The checkpoint's rows wait in {waiting}. Mend them or the table, and run again."
            self._database.transact(lambda cursor: writer.publish(cursor, stages, self._published), advice)
            self._published = [stage for stage in stages if stage.schema == writer.schema]
        elif self._receipt is not None:
            self._database.transact(self._check_receipt)

    def abort(self) -> None:
        self._held, self._held_batches, self._held_bytes, self._first_copy = [], [], 0, self._copies + 1
        self._close_spool()
        if (writer := self._writer) is not None:
            try:
                self._database.attempt(lambda cursor: writer.discard(cursor, keep=self._published))
            except TransientError as error:  # No checkpoint names those tables, so they only take space.
                _log.warning("%s Rows that were staged and not committed are left for the next run to drop.", error)

    def before_first_write(self, start: RunStart) -> None:
        """The server may have failed over since the checkpoint's commit, so that is checked, or made again."""
        if self._writer is not None:
            every = (start.prepared or b"", *start.other_tasks.values())
            self._published = self._writer.answers_for(stage for prepared in every for stage in _decode(prepared))
            self.commit(_encode(self._published))

    def close(self) -> None:
        self._close_spool()
        self._database.close()
        del self._database, self._ctx

    def _get_ready(self, cursor: Cursor, ctx: Context) -> tuple[TargetTable, PostgresWriter | None]:
        types = _column_types(ctx.schema)
        if self._create and schema_of(cursor, self._table) is None:
            create_table(cursor, self._table, types, self._key)
        if (schema := schema_of(cursor, self._table)) is None:
            raise ConnectorError(
                f"Postgres has no table {quote(*self._table)}. Give create=True to have it made. Letter case counts."
            )
        target = TargetTable(self._table, list(types), self._key)
        target.check(cursor)
        if ctx.tasks > 1:
            target.check_exact_key(cursor, {name: types[name] for name in self.partition_key() or ()})
        writer = None if ctx.job_id is None else PostgresWriter(cursor, self._staging_schema or schema, ctx)
        self._takes_receipts = writer is None and gives_receipts(cursor)
        arrays = target.array_columns(cursor)
        self._arrays = {place for place, name in enumerate(target.columns) if name in arrays}
        numbered = ctx.rejects_are_read and writer is not None
        return replace(target, table=(schema, self._table[-1]), numbered=numbered), writer

    def _encode(self, batch: pa.RecordBatch, first: int) -> pa.Buffer:
        columns = [batch[name] for name in self._target.columns]
        if self._target.has_order:
            columns += [pa.array(np.arange(first, first + len(batch))), retractions(batch)]
        return encode(columns, self._arrays)

    def _flush(self) -> None:
        if self._held:
            try:
                self._receipt = self._database.transact(self._copy)
            except DataError as error:
                raise DataError(f"{error}{_SET_ASIDE}") from None
            self._reject(self._held_batches, self._rows - sum(map(len, self._held_batches)), self._refusals)
            self._held, self._held_batches, self._held_bytes = [], [], 0
            self._copies += 1

    def _copy(self, cursor: Cursor) -> Receipt | None:
        target = self._target

        def stage(table: Sequence[str]) -> None:
            self._write_held(cursor, lambda rows: target.copy(cursor, table, rows))

        def upsert(rows: Sequence[pa.Buffer]) -> None:
            target.create_stage(cursor, _TEMPORARY)
            target.copy(cursor, _TEMPORARY, rows)
            target.move_from(cursor, _TEMPORARY)

        self._check_receipt(cursor)
        if self._writer is not None:
            self._writer.copy(cursor, target, self._first_copy, self._copies + 1, stage)
        elif self._key:
            self._write_held(cursor, upsert)
        else:
            stage(target.table)
        return Receipt.take(cursor) if self._takes_receipts else None

    def _write_held(self, cursor: Cursor, write: Callable[[Sequence[pa.Buffer]], None]) -> None:
        if not self._held_batches:
            write(self._held)
            return
        table = pa.Table.from_batches(self._held_batches)
        every = range(self._rows - len(table), self._rows)

        def write_some(rows: range) -> None:
            some = table.slice(rows.start - every.start, len(rows)).to_batches()
            write(self._held if rows == every else [self._encode(pa.concat_batches(some), rows.start)])

        self._refusals = sift(self._database, cursor, every, write_some)

    def _rehearse(self, writer: PostgresWriter, spool: RowSpool) -> None:
        """Finding the rows and taking them out are two transactions, so that either can be repeated."""
        stage, rows = (writer.schema, writer.stage_name(self._first_copy)), range(spool.first, self._rows)

        def find(cursor: Cursor) -> Refusals:
            writer.check_copies(cursor, self._copies)
            return rehearse(self._database, cursor, self._target, stage, rows)

        if refusals := self._database.transact(find):
            self._database.transact(lambda cursor: writer.unstage(cursor, self._first_copy, refusals))
            self._reject(spool.batches(), spool.first, refusals)
        self._close_spool()

    def _reject(self, batches: Iterable[pa.RecordBatch], first: int, refusals: Refusals) -> None:
        for rows, reasons in refused_rows(batches, first, refusals):
            self._ctx.reject(rows, reasons)

    def _close_spool(self) -> None:
        spool, self._spool = self._spool, None
        if spool is not None:
            spool.close()

    def _check_receipt(self, cursor: Cursor) -> None:
        if self._receipt is not None:
            self._receipt.check(cursor, quote(*self._table))


def _encode(stages: Sequence[StagingTable]) -> bytes:
    """The last stage's facts, with those of the one before it under "earlier"."""
    facts: dict[str, Any] | None = None
    for stage in stages:
        facts = {"stage": (stage.schema, stage.name), "target": asdict(stage.target), "earlier": facts}
        facts |= {"last_copy": stage.last_copy, "after": stage.after}
    return json.dumps(facts).encode() if facts else b""


def _decode(prepared: bytes) -> list[StagingTable]:
    """A sink of another kind may have had this one's name, and what that prepared holds no stage."""
    facts = json.loads(prepared) if prepared.startswith(b'{"stage":') else None
    stages: list[StagingTable] = []
    while facts:
        (schema, name), target = facts["stage"], TargetTable(**facts["target"])
        stages.insert(0, StagingTable(schema, name, target, facts.get("last_copy"), facts.get("after")))
        facts = facts.get("earlier")
    return stages


def _column_types(schema: pa.Schema) -> dict[str, str]:
    for name in schema.names:
        check_name(name, "column")
    return {field.name: column_type(field) for field in schema if field.name != _OP}


def _may_be_rounded(type: pa.DataType) -> bool:
    return bool(pa.types.is_floating(type) or getattr(type, "unit", None) == "ns")
