"""Rows that wait for the watermark, and then come out in order."""

from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.columns.batch import Batch
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.lang import INT_MAX
from streamgpu.state.partition import leaving_rows
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.rows.runs import SortedRun, SortedRuns
from streamgpu.state.rows.sorting import SortKey, sort_rows
from streamgpu.state.rows.store import RowStore
from streamgpu.state.words import Words, joined, numbered, picked, where, words_of


class WaitingRows:
    """A buffer of rows that the watermark releases in order. A release costs only the rows that it releases."""

    def __init__(
        self, schema: pa.Schema, order: Sequence[str], stream: DeviceStream, descending: Collection[str] = ()
    ) -> None:
        """`order` names the columns that rows are sorted by. The first, an int64 that is never null, is their time."""
        self.store = RowStore(schema, stream)
        self._order, self._descending = order, descending
        self._due = SortedRuns(stream)
        self._stream = stream

    @property
    def count(self) -> int:
        return self._due.count

    @property
    def held_bytes(self) -> int:
        return self.store.held_bytes + self._due.held_bytes

    def earliest(self) -> int:
        """Return the earliest row's time, or `INT_MAX` if there is none. Waits for the stream."""
        return self._due.earliest()

    def add(self, batch: Batch) -> None:
        """Copy the kept rows. Waits for the stream."""
        stream = self._stream
        batch = batch.select(self.store.schema.names).compact(stream)
        if batch.rows:
            rows = numbered(self.store.append(batch), batch.rows, stream)
            self._due.add(SortedRun.sorted(None, words_of(batch, self._order[0], stream), rows, stream))

    def release(self, before: int, least_rows: Callable[[], int] = int) -> Iterator[Batch]:
        """Yield the rows that are earlier, in order, and forget them. A batch is a micro-batch, or `least_rows()`."""
        rows = self._due.pop_before(before)
        if rows.count:
            rows, first = self._sorted(rows), 0
            while first < rows.count:
                usual, least = max(self._stream.batch_bytes // self.store.mean_bytes, 1), least_rows()
                some = rows.slice(first, min(max(usual, least), rows.count - first))
                yield from map(self.store.take, [some] if least > usual else self.store.pieces(some))
                first += some.count
            self._sweep()

    def forget(self, before: int) -> None:
        """Drop the rows that are earlier."""
        if self._due.pop_before(before).count:
            self._sweep()

    def export(self, keys: Sequence[str], leaving: NDArray[np.bool_]) -> list[Batch]:
        """Remove and return the rows whose key groups are `leaving`."""
        stream, batches = self._stream, list(self.peek())

        def rows_in(batch: Batch, groups: NDArray[np.bool_]) -> Batch:
            rows = leaving_rows(batch, keys, groups, stream)
            return batch.take(rows.buffer, rows.count, stream)

        self.forget(INT_MAX)
        for batch in batches:
            self.add(rows_in(batch, ~leaving))
        return [rows_in(batch, leaving) for batch in batches]

    def peek(self) -> Iterator[Batch]:
        """Yield all the rows in order, for a snapshot."""
        return map(self.store.take, self.store.pieces(self._sorted(self._due.rows()))) if self.count else iter(())

    def rows(self) -> Words:
        """Return the numbers in `store` of the rows that wait, in no order."""
        return self._due.rows()

    def _sweep(self) -> None:
        if 2 * self.count <= self.store.count:
            self.store.keep(self._due.rows())
            self._due.renumber()

    def _sorted(self, rows: Words) -> Words:
        stream, by = self._stream, self.store.take(rows, self._order)
        keys = [SortKey(by.words((name,), stream), name in self._descending) for name in self._order]
        return picked(rows, sort_rows(keys, rows.count, stream), stream)


def with_keys(store: RowStore, rows: Words, names: Sequence[str], keys: Batch, stream: DeviceStream) -> Words:
    """Return those of the rows whose columns `names` are one of `keys`. Every row's key is read, and nothing else."""
    if rows.count == 0:
        return rows
    types = [store.schema.field(name).type for name in names]
    index, found = KeyIndex(pa.schema(zip(keys.columns, types, strict=True)), stream), []
    index.add(keys)
    for piece in store.pieces(rows):
        own = store.take(piece, names, borrow=True).columns
        ids = index.find(Batch(piece.count, {key: own[name] for key, name in zip(keys.columns, names, strict=True)}))
        found.append(picked(piece, where(ids, stream, 0), stream))
    return joined(found, stream)
