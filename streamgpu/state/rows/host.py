"""The columns of a store that kernels do not see, such as lists, structs and decimals. They stay in Arrow."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


class HostRows:
    """A few chunks, each over twice the size of the next, since Arrow's `take` would join many into one each time."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        self._chunks: list[pa.RecordBatch] = []
        self.nbytes = 0

    def append(self, batch: pa.RecordBatch) -> None:
        # Joining copies even one batch, so that a slice does not keep its whole source alive.
        parts, rows = [batch], batch.num_rows
        while self._chunks and self._chunks[-1].num_rows <= 2 * rows:
            parts.insert(0, self._chunks.pop())
            rows += parts[0].num_rows
        self._chunks.append(pa.concat_batches(parts))
        self.nbytes += batch.nbytes

    def take(self, rows: NDArray[np.int64], names: Sequence[str]) -> pa.RecordBatch:
        """A negative row gives nulls."""
        places, parts, first, taken = np.zeros(len(rows), np.int64), [], 0, 0
        for chunk in self._chunks:
            (wanted,) = np.nonzero((rows >= first) & (rows < first + chunk.num_rows))
            parts.append(chunk.select(names).take(rows[wanted] - first))
            places[wanted] = np.arange(taken, taken + len(wanted))
            first, taken = first + chunk.num_rows, taken + len(wanted)
        if taken == 0:
            return pa.record_batch({name: pa.nulls(len(rows), self.schema.field(name).type) for name in names})
        return pa.concat_batches(parts).take(pa.array(places, mask=rows < 0))

    def keep(self, rows: NDArray[np.int64]) -> None:
        kept = self.take(rows, self.schema.names)
        self._chunks, self.nbytes = [kept], kept.nbytes
