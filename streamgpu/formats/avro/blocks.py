"""Finds the records in a container file's blocks, where they lie back to back with no lengths."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from streamgpu.devices.cpu import HOST
from streamgpu.formats.avro.read import SPARE_STEPS, STEPS_PER_BYTE, read_record
from streamgpu.formats.avro.schema import Type
from streamgpu.formats.avro.table import AvroTable
from streamgpu.formats.base import Rows
from streamgpu.formats.messages import Messages
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, longs_at, scratch

_SPARE_RECORDS = 4096
"""How many more records than bytes a block may have. Only a record of nothing but nulls takes no byte."""


@kernel
def split_avro_blocks(
    data: Bytes, blocks: int, starts: Longs, lengths: Longs, counts: Longs, table: Longs, found: Longs, out: Longs
) -> None:
    """Put the start and the length of each record in `out`. A block's last record has all that is left of the block."""
    stack, total = scratch(), 0
    for block in range(blocks):
        at, end, count, fault = starts[block], starts[block] + lengths[block], 0, 0
        steps = SPARE_STEPS + table[STEPS_PER_BYTE] * (lengths[block] + counts[block])
        while fault == 0 and count < counts[block]:
            fault, after, steps = read_record(data, at, end, steps, table, stack, 0, longs_at(0))
            count += 1
            after = end if fault != 0 or count == counts[block] else after
            out[2 * total], out[2 * total + 1] = at, after - at
            at, total = after, total + 1
        found[block] = count


class BlockSplitter:
    """Cuts blocks of one writer's records into messages for an `AvroDecoder`."""

    def __init__(self, writer: Type) -> None:
        """Raises SchemaError."""
        self._table = AvroTable(writer, pa.schema([]), checks_values=False)

    def split(self, blocks: Messages, counts: Rows) -> tuple[Messages, Rows]:
        """Return the records of blocks that claim `counts` of them, and how many were found in each block.

        A bad value is left for the decoder to find, and costs only its record. Where a record's end cannot be told, the
        rest of its block is that record, which the decoder rejects, and the block gives fewer than it claims.
        """
        counts = np.clip(counts, blocks.lengths > 0, blocks.lengths + _SPARE_RECORDS).astype(np.int64)
        found, out = np.empty(len(blocks), np.int64), np.empty((int(counts.sum()), 2), np.int64)
        given = (HOST.upload(np.ascontiguousarray(each)) for each in (blocks.starts, blocks.lengths, counts))
        outputs = pa.py_buffer(found), pa.py_buffer(out.reshape(-1))
        HOST.launch(split_avro_blocks, 1, blocks.data, len(blocks), *given, self._table.words.on(HOST), *outputs)
        starts, lengths = out[: found.sum()].T.copy()
        return replace(blocks, starts=starts, lengths=lengths), found
