"""The weights of an updating stream's rows: reading them, and cancelling the changes that undo one another."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.batch import OP, RETRACT, WEIGHT, Batch
from streamgpu.columns.select import take_table
from streamgpu.core.errors import DataError
from streamgpu.devices.base import DeviceStream
from streamgpu.devices.cpu import HOST
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import INT_MIN, Longs, atomic_add, atomic_max, thread_count, thread_index
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.words import Words, allocated, joined, numbered, picked, where, words_of, zeros


@kernel
def net_weights(settles: int, rows: int, ids: Longs, weights: Longs, sums: Longs, lasts: Longs, out: Longs) -> None:
    """The first launch sums each id's weights. The one that `settles` gives the sum to the id's last row alone."""
    for row in range(thread_index(), rows, thread_count()):
        if settles:
            out[row] = sums[ids[row]] if lasts[ids[row]] == row else 0
        else:
            atomic_add(sums, ids[row], weights[row])
            atomic_max(lasts, ids[row], row)


def weights_of(batch: Batch, stream: DeviceStream) -> Words:
    """Return each row's weight. In a batch with no `WEIGHT`, every row is inserted once."""
    return words_of(batch, WEIGHT, stream) if WEIGHT in batch.columns else numbered(1, batch.rows, stream, step=0)


def net_of(ids: Words, id_count: int, weights: Words, stream: DeviceStream) -> Words:
    """Return the sum of each id's weights in the place of its last row, and 0 in the places of its other rows."""
    out = allocated(ids.count, stream)
    buffers = [each.buffer for each in (ids, weights, zeros(id_count, stream), zeros(id_count, stream), out)]
    for settles in 0, 1:
        stream.launch(net_weights, ids.count, settles, ids.count, *buffers)
    return out


def nonzero(weights: Words, stream: DeviceStream) -> Words:
    """Return the places of the retractions, and then those of the insertions. Waits for the stream."""
    return joined([where(weights, stream, INT_MIN, -1), where(weights, stream, 1)], stream)


def consolidate(batch: Batch, stream: DeviceStream) -> Batch:
    """Return a batch's net changes, with the retractions first. Rows are the same if every column has the same bits.

    A batch with no retraction is only compacted, so it may still have a row twice.
    """
    batch = batch.compact(stream)
    if WEIGHT not in batch.columns or not where(weights := weights_of(batch, stream), stream, INT_MIN, -1).count:
        return batch
    index = KeyIndex(row_schema(batch), stream, exact=True)
    net = net_of(index.add(batch), index.count, weights, stream)
    left = nonzero(net, stream)
    rows = batch.select(index.keys.schema.names).take(left.buffer, left.count, stream)
    return rows.with_columns({WEIGHT: picked(net, left, stream).column})


def unknown_retraction(bolt: str) -> DataError:
    return DataError(
        f'bolt "{bolt}" got a retraction of a row that it does not have. A retraction must repeat every column of its '
        "row, and its event time, so a function or bolt before this one must give the same result each time. And a "
        "bolt that is added to a running job must start from the same point as the steps before it."
    )


def rows_left(changes: pa.Table) -> pa.Table:
    """Apply the changes in a table that has an `_op` column. The rows are in the order of their last change."""
    rows = changes.drop_columns(OP)
    index = KeyIndex(rows.schema, HOST, exact=True)
    found = joined([index.add(Batch.from_arrow(batch)) for batch in rows.to_batches() if batch.num_rows], HOST)
    ids, copies, lasts = HOST.download_array(found.buffer)[: found.count], *np.zeros((2, index.count), np.int64)
    np.add.at(copies, ids, np.asarray(pc.if_else(pc.equal(changes[OP], RETRACT), -1, 1).fill_null(1)))
    np.maximum.at(lasts, ids, np.arange(len(ids)))
    return take_table(rows, pa.array(np.sort(np.repeat(lasts, copies.clip(0)))))


def row_schema(batch: Batch) -> pa.Schema:
    return pa.schema((name, column.type) for name, column in batch.columns.items() if name != WEIGHT)
