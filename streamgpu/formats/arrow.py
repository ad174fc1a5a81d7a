"""Takes a record batch from a spout as if it had been decoded."""

import functools
from collections import deque
from dataclasses import replace

import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import ArrowColumn, Column
from streamgpu.columns.select import take_array
from streamgpu.columns.sizes import bounded_arrow, ceiling_bytes, shares_values
from streamgpu.core.errors import TopologyError
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.base import Decoded, Rows, numbered
from streamgpu.formats.json.encoder import JsonEncoder


def rows_as_json(batch: pa.RecordBatch, rows: Rows) -> pa.Array:
    """Return the payloads of rejected rows that were never bytes. A value that JSON has no form for is its text."""
    columns = [_encodable(take_array(column, pa.array(rows))) for column in batch.columns]
    picked = pa.record_batch(columns, names=batch.schema.names)
    return JsonEncoder(picked.schema).encode(picked, newline=False).cast(pa.binary())


def _encodable(column: pa.Array) -> pa.Array:
    try:
        JsonEncoder(pa.schema([("", column.type)]))
    except TopologyError:
        return pa.array([None if value is None else str(value) for value in column.to_pylist()], pa.string())
    return column


def decode_arrow_in_parts(batch: pa.RecordBatch, wanted: pa.Schema, partition: str, stream: DeviceStream) -> Decoded:
    """Like `decode_arrow`, but a batch whose rows share long values comes in parts of a bounded plain size."""
    if not (batch.num_rows and any(map(shares_values, wanted.types))):
        return decode_arrow(batch, wanted, partition)
    most_bytes = max(ceiling_bytes(stream), 2 * batch.nbytes)
    counts = deque(piece.num_rows for piece in bounded_arrow(batch.select(wanted.names), most_bytes))
    return _next_part(batch, counts, wanted, partition)


def _next_part(batch: pa.RecordBatch, counts: deque[int], wanted: pa.Schema, partition: str) -> Decoded:
    rows = counts.popleft()
    rest = functools.partial(_next_part, batch.slice(rows), counts, wanted, partition) if counts else None
    return replace(decode_arrow(batch.slice(0, rows), wanted, partition), rest=rest)


def decode_arrow(batch: pa.RecordBatch, wanted: pa.Schema, partition: str) -> Decoded:
    def origins(rows: Rows, first: int) -> pa.Array:
        return numbered(f"partition {partition}, row ", rows + first + 1)

    rows, payloads = batch.num_rows, functools.partial(rows_as_json, batch)
    columns: dict[str, Column] = {name: ArrowColumn(batch.column(name)) for name in wanted.names}
    return Decoded(Batch(rows, columns), rows, payloads, origins, rows)
