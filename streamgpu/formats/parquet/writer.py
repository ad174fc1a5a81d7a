"""Writes one Parquet file, gathering small batches into row groups that are worth reading."""

from typing import BinaryIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamgpu.columns.types import is_list_like, leaves
from streamgpu.core.location import mistake
from streamgpu.formats.stand_ins import StandIns, for_parquet

ROW_GROUP_BYTES = 6 << 20
"""The most Arrow memory that waits for its row group."""
_ROW_GROUP_BATCHES = 4096  # Each costs some memory beyond its buffers.
_SAMPLE_ROWS = 1024
_REPEATS = 8
"""How often a sample's numbers must repeat, on average, for a dictionary to take less CPU than Snappy does."""


def check_schema(schema: pa.Schema) -> None:
    for field in StandIns(schema, for_parquet).schema:
        alone = pa.schema([field])
        try:
            with pq.ParquetWriter(pa.BufferOutputStream(), alone) as writer:
                writer.write_table(pa.Table.from_batches([], alone))
        except pa.ArrowException as error:
            raise mistake(f'Parquet cannot hold column "{field.name}", of type {field.type}: {error}') from error


class ParquetWriter:
    """The writer of one Parquet file, which gathers small batches into row groups."""

    def __init__(self, file: BinaryIO, schema: pa.Schema, most_held_bytes: int) -> None:
        self._stand_ins = StandIns(schema, for_parquet)
        self._file = file
        types = self._stand_ins.schema.types
        self._encoded = [at for at, type in enumerate(types) if any(map(pa.types.is_dictionary, leaves(type)))]
        self._group_bytes = min(ROW_GROUP_BYTES, most_held_bytes)
        self._batches: list[pa.RecordBatch] = []
        self._held_bytes = 0
        self._writer: pq.ParquetWriter | None = None
        """Made for the first row group, whose rows choose the encodings."""

    def write(self, batch: pa.RecordBatch) -> None:
        batch = self._stand_ins.convert(batch)
        if any(_has_null_entry(batch[at]) for at in self._encoded):  # Arrow writes only nulls that are indices.
            batch = StandIns(batch.schema, _decoded).convert(batch).cast(batch.schema)
        nbytes = batch.nbytes
        # A small slice would keep the whole of its buffers alive.
        self._batches.append(pa.concat_batches([batch]) if batch.get_total_buffer_size() > 2 * nbytes else batch)
        self._held_bytes += nbytes
        if self._held_bytes >= self._group_bytes or len(self._batches) >= _ROW_GROUP_BATCHES:
            self.flush()

    def finish(self) -> None:
        self.flush()
        self._opened(pa.Table.from_batches([], self._stand_ins.schema)).close()

    def discard(self) -> None:
        if self._writer is not None:
            # Left open, Arrow's writer would write its footer when collected, to a file that is closed by then.
            writer, self._writer.is_open = self._writer.writer, False
            writer.close()

    def flush(self) -> None:
        batches, self._batches, self._held_bytes = self._batches, [], 0
        if batches:
            rows = pa.Table.from_batches(batches)
            self._opened(rows).write_table(rows)

    def _opened(self, rows: pa.Table) -> pq.ParquetWriter:
        if self._writer is None:
            schema = self._stand_ins.schema
            self._writer = pq.ParquetWriter(
                self._file, schema, compression="snappy", use_dictionary=_dictionaries(rows)
            )
        return self._writer


def _has_null_entry(array: pa.Array) -> bool:
    """Whether a dictionary in it, at any depth, has a null among its values."""
    if isinstance(array, pa.DictionaryArray):
        return bool(array.dictionary.null_count)
    if isinstance(array, pa.StructArray):
        return any(map(_has_null_entry, array.flatten()))
    return not isinstance(array, pa.ExtensionArray) and is_list_like(array.type) and _has_null_entry(array.values)


def _decoded(array: pa.Array) -> pa.Array:
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def _dictionaries(rows: pa.Table) -> bool | list[str]:
    """Return the columns that get a dictionary: all but the numbers and times that seldom repeat.

    Those are written plain. Deltas would be smaller, but older readers refuse them.
    """
    if any(field.type.num_fields for field in rows.schema):
        return True  # Encodings are set by the path of each leaf, and naming some turns dictionaries off for the rest.

    def seldom_repeats(column: pa.ChunkedArray) -> bool:
        is_float = column.type in (pa.float32(), pa.float64())
        is_number = is_float or pa.types.is_integer(column.type) or pa.types.is_timestamp(column.type)
        return bool(is_number and len(pc.unique(column)) * _REPEATS > len(column))

    sample = rows.slice(0, _SAMPLE_ROWS)
    return [
        name for name, column in zip(sample.column_names, sample.columns, strict=True) if not seldom_repeats(column)
    ]
