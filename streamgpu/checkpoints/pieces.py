"""Cuts a task's rows into Arrow IPC messages, one for each key group.

A call that lets go of the GIL may wait milliseconds to get it back, so there are a few for a slab of many groups, and
none for a small group.
"""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from streamgpu.checkpoints.model import Part
from streamgpu.columns.batch import Batch
from streamgpu.core.errors import EngineError
from streamgpu.devices.cpu import CPU, HOST
from streamgpu.state.partition import KeyPartitioner

SLAB_BYTES = 16 << 20
"""About how much is gathered at a time. A larger group becomes several pieces."""
END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

_HASHED_ROWS = 1 << 20
_DIGEST_LETTERS = 32
_KEEPS_GIL_BYTES = 2047  # hashlib lets go of it for any more.
_SMALL_BYTES = 64 << 10
_PREFIX = struct.Struct("<4xi")
_BODY_LENGTH_SLOT = 10  # In the flatbuffer's table of fields: two sizes, then `Message.bodyLength` as the fourth.


class Slab(NamedTuple):
    data: memoryview
    messages: Sequence[tuple[int, int, int, int]]
    """The owner, rows, start and end of each. They lie side by side in `data`."""


def digest(message: memoryview) -> str:
    state = hashlib.sha256()
    step = _KEEPS_GIL_BYTES if len(message) < _SMALL_BYTES else len(message)
    for at in range(0, len(message), step):
        state.update(message[at : at + step])
    return state.hexdigest()[:_DIGEST_LETTERS]


def cut(part: Part, task: int, key_groups: int) -> Iterator[Slab]:
    """Rows keep their order within a group, so a group that has not changed gives the same bytes again."""
    if part.rows.num_rows == 0:
        return
    # There is more than one batch only if a column's strings are too long for one.
    for batch in part.rows.combine_chunks().to_batches():
        order, counts = _order(batch, part.keys, task, key_groups)
        most = max(1, SLAB_BYTES * batch.num_rows // max(1, batch.nbytes))
        # A power of two, so that the cuts in a large group seldom move.
        most = 1 << most.bit_length() - 1
        sizes: list[tuple[int, int]] = []
        start = end = 0
        for owner, count in counts:
            for done in range(0, count, most):
                rows = min(most, count - done)
                if end + rows - start > most:
                    yield _slab(batch, order[start:end], sizes)
                    start, sizes = end, []
                sizes.append((owner, rows))
                end += rows
        if sizes:
            yield _slab(batch, order[start:end], sizes)


def _order(
    batch: pa.RecordBatch, keys: Sequence[str] | None, task: int, key_groups: int
) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """Return the rows' indices by owner, and each owner with its count."""
    if not keys:
        return np.arange(batch.num_rows), [(task if keys is None else 0, batch.num_rows)]
    partitioner = KeyPartitioner([batch.schema.field(key).type for key in keys], key_groups)
    CPU.prepare(partitioner.kernels())
    groups = np.empty(batch.num_rows, np.min_scalar_type(key_groups - 1))  # NumPy sorts short integers by radix.
    counts = np.zeros(key_groups, np.int64)
    for start in range(0, batch.num_rows, _HASHED_ROWS):
        some = Batch.from_arrow(batch.slice(start, _HASHED_ROWS))
        # With a task for each group, a key's task is its group.
        found, _ = partitioner.choices(some, [(key,) for key in keys], key_groups, HOST)
        groups[start : start + some.rows] = found
        counts += np.bincount(found, minlength=key_groups)
    return np.argsort(groups, kind="stable"), [(group, count) for group, count in enumerate(counts.tolist()) if count]


def _slab(batch: pa.RecordBatch, order: np.ndarray, sizes: Sequence[tuple[int, int]]) -> Slab:
    indices, chunks, at = pa.array(order), [], 0
    for _, rows in sizes:
        chunks.append(indices.slice(at, rows))
        at += rows
    # Each chunk of indices gets buffers of its own. Slices of one would be padded with their neighbours' bytes.
    taken = pa.Table.from_batches([batch]).take(pa.chunked_array(chunks))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)) as writer:
        writer.write_table(taken)
    data = memoryview(sink.getvalue()).cast("B")
    ends = list(_message_ends(data))  # The first is the schema's.
    if len(ends) != len(sizes) + 1:
        raise EngineError(f"rows of {batch.schema.types} cannot be checkpointed")
    return Slab(data, [(*size, start, end) for size, start, end in zip(sizes, ends, ends[1:], strict=False)])


def _message_ends(stream: memoryview) -> Iterator[int]:
    """Arrow's own reader would let go of the GIL for each. A message is a prefix, a flatbuffer and a body."""
    at = 0
    while metadata_bytes := _PREFIX.unpack_from(stream, at)[0]:
        at += _PREFIX.size
        table = at + struct.unpack_from("<I", stream, at)[0]
        fields = table - struct.unpack_from("<i", stream, table)[0]
        has_slot = struct.unpack_from("<H", stream, fields)[0] > _BODY_LENGTH_SLOT
        field = struct.unpack_from("<H", stream, fields + _BODY_LENGTH_SLOT)[0] if has_slot else 0
        at += metadata_bytes + (struct.unpack_from("<q", stream, table + field)[0] if field else 0)
        yield at
