"""Tables in and out, for tests, scripts and notebooks."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import pyarrow as pa

from streamgpu.columns.batch import OP
from streamgpu.columns.types import plain_schema
from streamgpu.core.bolt import Context
from streamgpu.core.connector import InputOrigin, SchedulingTraits, TopologyContext
from streamgpu.core.errors import DROP_SPOUT, ConnectorError, StreamError
from streamgpu.core.location import mistake
from streamgpu.core.sink import Sink
from streamgpu.core.spout import Partition, Position, Spout
from streamgpu.formats.checksums import RowChecksums
from streamgpu.formats.table import TablePartition, read_table
from streamgpu.state.rows.weights import rows_left

_CHECKED_AT_ONCE_ROWS = 1 << 16
_HEAD_ROWS = 100


class MemorySpout(Spout):
    """A table as one bounded partition, in batches of `batch_rows` or else of the size that suits the device.

    Any other Arrow stream, such as a Polars or pandas frame or a DuckDB result, is read whole, here and now. It resumes
    from a checkpoint only if the table still starts with the rows that were read.
    """

    bounded = True
    partitioned_by_key = True
    _checkpointed = True

    def __init__(self, table: Any, *, batch_rows: int | None = None) -> None:
        if batch_rows is not None and (not isinstance(batch_rows, Integral) or batch_rows < 1):
            raise mistake(f"batch_rows={batch_rows!r} must be a whole number, 1 or more.")
        self._table = read_table(table, "MemorySpout")
        self.schema = plain_schema(self._table.schema)
        self._batch_rows = batch_rows

    def partitions(self) -> Sequence[str]:
        return ["0"]

    def open(self, partition: str, position: Position | None) -> Partition:
        stored = position if isinstance(position, dict) else {"rows": position or 0, "checksums": {}}
        if stored["rows"] > self._table.num_rows:
            raise ConnectorError(f"the table has fewer than the {stored['rows']:,} rows that were read of it before.")
        rows = _ChecksummedPartition(self._table, self._batch_rows, stored["rows"])
        if stored["checksums"] and (difference := rows.checksums().difference_from(stored["checksums"])):
            raise ConnectorError(
                f"Cannot resume: the table does not start with the {stored['rows']:,} rows that were read of it "
                f"before: {difference}. Give the same table, with any new rows at its end, or {DROP_SPOUT}."
            )
        return rows if self._checkpointed else TablePartition(self._table, self._batch_rows, stored["rows"])

    def input_origins(self, topology: str) -> Sequence[InputOrigin]:
        return [InputOrigin(("memory", topology), self._head)]

    def set_topology_context(self, context: TopologyContext) -> None:
        self._checkpointed = context.checkpointed

    def _head(self) -> bytes:
        checksums = RowChecksums()
        for batch in self._table.slice(0, _HEAD_ROWS).to_batches():
            checksums.add(batch)
        return ascii(checksums.by_column()).encode() if checksums.rows else b""


class _ChecksummedPartition(TablePartition):
    """A table's rows in a run with checkpoints. Its position is `{"rows": how many were read, "checksums": theirs}`."""

    def __init__(self, table: pa.Table, batch_rows: int | None, row: int) -> None:
        super().__init__(table, batch_rows, row)
        self._checksums = RowChecksums()

    def checksums(self) -> RowChecksums:
        """Return the checksums of the rows that have been read."""
        unchecked = self._table.slice(self._checksums.rows, self._row - self._checksums.rows)
        for batch in unchecked.to_batches(_CHECKED_AT_ONCE_ROWS):
            self._checksums.add(batch)
        return self._checksums

    def position(self) -> Position:
        return {"rows": self._row, "checksums": self.checksums().by_column()}


class MemorySink(Sink):
    """A sink that keeps every row of the latest run, so it is for output that fits in memory."""

    scheduling_traits = SchedulingTraits(in_client="required", blocking=False, holds_gil=False)

    def __init__(self) -> None:
        self._schema: pa.Schema | None = None
        self._batches: list[pa.RecordBatch] = []
        self._marks: dict[int, int] = {}
        """For each checkpoint that may yet be restored: how many batches it covers."""
        self._continues = False

    def __getstate__(self) -> dict[str, Any]:
        """The rows of an earlier run are not shipped with the next."""
        return vars(self) | {"_batches": [], "_marks": {}}

    def check(self, schema: pa.Schema) -> None:
        self._schema = schema

    def open(self, ctx: Context) -> None:
        if not self._continues:
            self.rewind_to_checkpoint(None)
        self._schema, self._continues = ctx.schema, False

    def write(self, batch: pa.RecordBatch) -> None:
        self._batches.append(batch)

    def prepare(self, checkpoint: int) -> bytes:
        self._marks = dict([*self._marks.items()][-1:]) | {checkpoint: len(self._batches)}
        return b""

    def rewind_to_checkpoint(self, checkpoint: int | None) -> None:
        kept = 0 if checkpoint is None else self._marks.get(checkpoint, 0)
        self._batches, self._continues = self._batches[:kept], True
        self._marks = {} if checkpoint is None else {checkpoint: kept}

    def table(self) -> pa.Table:
        """Return the rows written so far. It may be called while the job runs."""
        if self._schema is None:
            raise StreamError("this MemorySink is in no topology. Pass it to a stream's .sink().")
        return pa.Table.from_batches(self._batches.copy(), self._schema)

    def current(self) -> pa.Table:
        """Return the rows that are left once an updating stream's changes are applied, without the `_op` column."""
        changes = self.table()
        return rows_left(changes) if OP in changes.schema.names else changes
