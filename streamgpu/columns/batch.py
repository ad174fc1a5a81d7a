"""The micro-batch that passes between built-in bolts."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns import convert
from streamgpu.columns.column import ArrowColumn, Column, ListColumn, StructColumn, WideColumn, WordColumn
from streamgpu.columns.select import slice_column, take_columns
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.primitives.compact import kept_rows

HIDDEN = "\0"
"""Starts the name of a column that the engine carries and users never see."""
TIME = HIDDEN + "time"
"""Event time, as int64 microseconds. Never null in a kept row."""
SOURCE, OFFSET = HIDDEN + "source", HIDDEN + "offset"
ORDER = SOURCE, OFFSET
"""Two int64 columns, never null, that order rows of equal `TIME`. They are made only if something reads them."""
ARRIVAL, SERIAL, ORIGIN = HIDDEN + "arrival", HIDDEN + "serial", HIDDEN + "origin"
LATENESS = {ARRIVAL: pa.int64(), SERIAL: pa.int64(), ORIGIN: pa.large_string()}
"""Only a batch with a late row has these. For a row that is on time they are its `TIME`, 0 and null.

For a late row: its partition's watermark as it was read; a number above 0 that says which of a spout's rows it is, by
which losses are measured; and where it came from, if that is known.
"""
WEIGHT = HIDDEN + "weight"
"""In an updating stream: an int64, never null or 0. The row is inserted that many times, or retracted if below 0.

A batch without it inserts each row once, so an append-only stream pays nothing. A retraction repeats every bit of the
row that it takes back, and its `TIME`, and never comes before that row.
"""
OP, INSERT, RETRACT = "_op", "insert", "retract"
"""The string column that stands for `WEIGHT` in a schema, and its values. Only users' code and sinks get its rows."""

Path = tuple[str, ...]
"""A column's name, then the names of the fields that lead into it."""


@dataclass(slots=True)
class Batch:
    """A micro-batch: named columns of equal length. Neither it nor its buffers change once it has been passed on."""

    rows: int
    columns: dict[str, Column]
    keep: Buffer | None = None
    """A byte for each row, 0 if it has been dropped and 1 otherwise; None keeps all. So a filter moves no data."""

    @staticmethod
    def from_arrow(batch: pa.RecordBatch) -> "Batch":
        columns = zip(batch.schema.names, batch.columns, strict=True)
        return Batch(batch.num_rows, {name: ArrowColumn(array) for name, array in columns})

    def to_arrow(self, stream: DeviceStream) -> pa.RecordBatch:
        """Return the kept rows on the host, hidden columns included."""
        kept = self.compact(stream)
        if not kept.columns:
            return pa.record_batch([pa.nulls(kept.rows)], names=[""]).select([])
        arrays = convert.to_arrays(list(kept.columns.values()), kept.rows, stream)
        return pa.RecordBatch.from_arrays(arrays, names=list(kept.columns))

    def column(self, path: Path) -> Column:
        column = self.columns[path[0]]
        for name in path[1:]:
            if isinstance(column, StructColumn):
                column = column.fields[name]
            else:
                assert isinstance(column, ArrowColumn)
                column = ArrowColumn(pc.struct_field(column.array, [name]))
        return column

    def words(self, path: Path, stream: DeviceStream, *, exact: bool = False) -> WordColumn:
        """Return a column or nested field of any type in its `word_kind`. See `convert.pack` for `exact`."""
        column = self.column(path)
        if isinstance(column, WordColumn):
            return column
        return convert.pack(column, self.rows, self.keep, stream, exact=exact)

    def select(self, names: Iterable[str]) -> "Batch":
        return Batch(self.rows, {name: self.columns[name] for name in names}, self.keep)

    def with_columns(self, columns: Mapping[str, Column]) -> "Batch":
        """Return the batch with these columns added, or in place of those of the same name."""
        return Batch(self.rows, {**self.columns, **columns}, self.keep)

    def slice(self, first: int, rows: int) -> "Batch":
        """Return a view of some rows, which keeps the whole alive."""
        columns = {name: slice_column(column, first, rows) for name, column in self.columns.items()}
        return Batch(rows, columns, None if self.keep is None else self.keep.slice(first, rows))

    def compact(self, stream: DeviceStream) -> "Batch":
        """Return the kept rows alone, in order."""
        if self.keep is None:
            return self
        indices, count = kept_rows(self.keep, self.rows, stream)
        return Batch(self.rows, self.columns) if count == self.rows else self.take(indices, count, stream)

    def take(self, indices: Buffer, count: int, stream: DeviceStream) -> "Batch":
        """Return the rows at `count` int64 indices on the device, each of which must be a kept row."""
        return Batch(count, take_columns(self.columns, indices, count, stream))

    @property
    def nbytes(self) -> int:
        """The memory that the batch keeps alive, accurate enough to bound a queue by."""
        owners: dict[int, int] = {}
        return _nbytes(list(self.columns.values()), owners) + sum(owners.values())


def _nbytes(columns: Sequence[Column], owners: dict[int, int]) -> int:
    total = 0
    for column in columns:
        if isinstance(column, ArrowColumn):
            total += column.array.nbytes
        elif isinstance(column, StructColumn):
            total += _nbytes(list(column.fields.values()), owners)
        elif isinstance(column, ListColumn):
            total += column.ranges.size + _nbytes([column.elements], owners)
        elif isinstance(column, WideColumn):
            total += column.values.size
        else:
            total += column.values.size
            owners.update((owner.address, owner.size) for owner in column.owners)
    return total
