"""Writes one Parquet file, gathering small batches into row groups that are worth reading."""

from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from streamgpu.core.location import mistake
from streamgpu.formats.stand_ins import StandIns, for_parquet

ROW_GROUP_BYTES = 6 << 20
"""The most Arrow memory that waits for its row group."""
_ROW_GROUP_BATCHES = 4096  # Each costs some memory beyond its buffers.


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
        schema = self._stand_ins.schema
        self._group_bytes = min(ROW_GROUP_BYTES, most_held_bytes)
        self._batches: list[pa.RecordBatch] = []
        self._held_bytes = 0
        self._writer = pq.ParquetWriter(file, schema, compression="snappy", **_encodings(schema))

    def write(self, batch: pa.RecordBatch) -> None:
        batch = self._stand_ins.convert(batch)
        nbytes = batch.nbytes
        # A small slice would keep the whole of its buffers alive.
        self._batches.append(pa.concat_batches([batch]) if batch.get_total_buffer_size() > 2 * nbytes else batch)
        self._held_bytes += nbytes
        if self._held_bytes >= self._group_bytes or len(self._batches) >= _ROW_GROUP_BATCHES:
            self.flush()

    def finish(self) -> None:
        self.flush()
        self._writer.close()

    def discard(self) -> None:
        # Left open, Arrow's writer would write its footer when collected, to a file that is closed by then.
        writer, self._writer.is_open = self._writer.writer, False
        writer.close()

    def flush(self) -> None:
        batches, self._batches, self._held_bytes = self._batches, [], 0
        if batches:
            self._writer.write_table(pa.Table.from_batches(batches))


def _encodings(schema: pa.Schema) -> dict[str, Any]:
    """Deltas for integers and times, which take less CPU than a dictionary and make a smaller file."""
    if any(field.type.num_fields for field in schema):
        return {}  # Encodings are set by the path of each leaf, and naming some turns dictionaries off for the rest.
    types = pa.types
    deltas = [f.name for f in schema if types.is_signed_integer(f.type) or types.is_timestamp(f.type)]
    return {
        "use_dictionary": [name for name in schema.names if name not in deltas],
        "column_encoding": dict.fromkeys(deltas, "DELTA_BINARY_PACKED"),
    }
