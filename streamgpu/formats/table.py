"""A table in memory as a source of batches, for a lookup join and for connectors."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from streamgpu.columns.conform import conform
from streamgpu.columns.sizes import bounded_arrow, shares_values
from streamgpu.columns.types import plain_schema
from streamgpu.core.errors import TopologyError
from streamgpu.core.location import mistake
from streamgpu.core.spout import Partition, Position, Spout, Standing

_MOST_EXPANSION = 4
"""A batch of dictionaries may have a plain size of so many times the bytes that a poll asks for."""
_ADVICE = {"LazyFrame": "Call its collect_batches()", "DuckDBPyConnection": "Use its sql() in place of execute()"}


def stream_of(source: Any, who: str) -> pa.RecordBatchReader:
    needs = f"{who} needs a pyarrow table or another Arrow stream of rows, such as a Polars or pandas frame or a DuckDB"
    if not hasattr(source, "__arrow_c_stream__"):
        advice = _ADVICE.get(type(source).__name__, "Make one with pa.table()")
        raise mistake(f"{needs} relation, not {type(source).__name__}. {advice}.")
    try:
        return pa.RecordBatchReader.from_stream(source)
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise mistake(f"{needs} relation. This {type(source).__name__} does not give one: {error}") from None


def read_table(source: Any, who: str) -> pa.Table:
    """Read an Arrow stream whole, into a table of the types that the engine uses, except that runs are not undone."""
    if not isinstance(source, pa.Table | pa.RecordBatch):
        with stream_of(source, who) as reader:
            source = reader.read_all()
    if len(set(source.schema.names)) < source.num_columns:
        raise mistake(f"the table has two columns of one name: {', '.join(source.schema.names)}.")
    kept = zip(source.schema, plain_schema(source.schema), strict=True)
    schema = pa.schema([(to.name, of.type) if pa.types.is_run_end_encoded(of.type) else to for of, to in kept])
    return pa.Table.from_batches([conform(batch, schema) for batch in pa.table(source).to_batches()], schema)


class TableSpout(Spout):
    """The table that a user gave to `join`, as one bounded partition."""

    bounded = True

    def __init__(self, source: Any) -> None:
        table = read_table(source, "join()")
        self.schema = plain_schema(table.schema)
        self.table = pa.Table.from_batches([conform(batch, self.schema) for batch in table.to_batches()], self.schema)

    def partitions(self) -> Sequence[str]:
        return ["0"]

    def open(self, partition: str, position: Position | None) -> Partition:
        return TablePartition(self.table, None, position or 0)


class ConstantSpout(TableSpout):
    """Rows that are written in a query. Later steps keep them, so it cannot resume once they have been edited."""

    def __init__(self, table: pa.Table, digest: str) -> None:
        """`digest` stands for the rows, and for whatever the query computes from them alone."""
        super().__init__(table)
        self._digest = digest

    def open(self, partition: str, position: Position | None) -> Partition:
        return _ConstantPartition(self.table, position["rows"] if isinstance(position, dict) else 0, self._digest)

    def restore_positions(self, stored: Standing) -> Standing:
        """It is the job that has changed. For changed input, a spout that has ended would only be warned of."""
        for position, _ in stored.values():
            if isinstance(position, dict) and position["rows"] and position["digest"] != self._digest:
                raise TopologyError(
                    "Cannot resume: the rows of VALUES have changed. Put them back, or name this spout and the steps "
                    "that keep its rows in drop_state."
                )
        return stored


class TablePartition(Partition):
    """A table's rows from `row` on, `batch_rows` at a time if that is given. Its position is the next row's number."""

    def __init__(self, table: pa.Table, batch_rows: int | None, row: int) -> None:
        self._table = table
        self._batch_rows = batch_rows
        self._row_bytes = max(1, table.nbytes // max(1, table.num_rows))
        self._row = row
        self._schema = plain_schema(table.schema)
        self._shares_values = any(map(shares_values, table.schema.types))
        self._pieces: Iterator[pa.RecordBatch] = iter(())

    def poll(self, max_bytes: int) -> pa.RecordBatch | None:
        if self.finished():
            return None
        if (batch := next(self._pieces, None)) is None:
            rows = self._table.slice(self._row, self._batch_rows or max(1, max_bytes // self._row_bytes))
            batch = rows.combine_chunks().to_batches()[0]
            if self._shares_values and not (self._batch_rows and batch.schema == self._schema):
                self._pieces = bounded_arrow(batch, _MOST_EXPANSION * max_bytes)
                batch = next(self._pieces)
        self._row += batch.num_rows
        return conform(batch, self._schema)

    def position(self) -> Position:
        return self._row

    def finished(self) -> bool:
        return bool(self._row >= self._table.num_rows)

    def lag(self) -> int:
        return int(self._table.num_rows - self._row)


class _ConstantPartition(TablePartition):
    """The partition of a `ConstantSpout`, whose position says what it was reading."""

    def __init__(self, table: pa.Table, row: int, digest: str) -> None:
        super().__init__(table, None, row)
        self._digest = digest

    def position(self) -> Position:
        return {"rows": self._row, "digest": self._digest}
