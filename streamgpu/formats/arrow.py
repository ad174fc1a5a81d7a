"""Takes a record batch from a spout as if it had been decoded."""

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.batch import Batch
from streamgpu.columns.select import take_array
from streamgpu.formats.base import Decoded, Rows
from streamgpu.formats.json.encoder import JsonEncoder


def decode_arrow(batch: pa.RecordBatch, wanted: pa.Schema, partition: str) -> Decoded:
    def payloads(rows: Rows) -> pa.Array:
        picked = pa.record_batch([take_array(column, pa.array(rows)) for column in batch.columns], schema=batch.schema)
        return JsonEncoder(batch.schema).encode(picked, newline=False).cast(pa.binary())

    def origins(rows: Rows, first: int) -> pa.Array:
        numbers = pa.array(rows + first + 1).cast(pa.string())
        return pc.binary_join_element_wise(f"partition {partition}, row ", numbers, "")

    rows = batch.num_rows
    return Decoded(Batch.from_arrow(batch).select(wanted.names), rows, payloads, origins, span=rows)
