"""Passes on the first row to arrive of each key, at once. Unlike `Unique` it needs no time, and no row is late."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from streamgpu.columns.batch import HIDDEN, Batch
from streamgpu.core.time import AFTER_ALL_US
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import Kernel
from streamgpu.kernels.lang import INT_MIN
from streamgpu.operators.buffering.base import BufferingOperator, BufferingSpec, Settings, Tables
from streamgpu.operators.buffering.columns import BufferedColumns, OperatorInput, listed, stable_names
from streamgpu.operators.spec import OperatorContext, Use
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.words import between, numbered, picked, put, scale_words, scaled, where, zeros


@dataclass(frozen=True)
class FirstSeen(BufferingSpec):
    """The spec of SELECT DISTINCT on an append-only stream, and of deduplication by processing time."""

    source: OperatorInput

    kind = "first seen"
    needs_time = False

    def buffered(self, use: Use) -> Sequence[BufferedColumns]:
        return [self.source.buffered(use, order=use.order)]

    def settings(self, use: Use) -> Settings:
        return {"keys": stable_names(self.source.keys)}

    def tables(self, use: Use) -> Tables:
        (buffered,) = self.buffered(use)
        return {"seen": buffered.table(pa.schema(map(buffered.schema.field, buffered.keys)), expires=True)}

    def summary(self) -> str:
        return f"keep the first row to arrive of each {listed(self.source.keys)}"

    def own_kernels(self, use: Use) -> list[Kernel]:
        return [scale_words]

    def operator(self, use: Use, context: OperatorContext) -> BufferingOperator:
        return _FirstKeeper(self, use, context.stream)


class _FirstKeeper(BufferingOperator):
    """The operator of `FirstSeen`."""

    def __init__(self, spec: FirstSeen, use: Use, stream: DeviceStream) -> None:
        super().__init__(spec, use, stream)
        (self._buffered,) = spec.buffered(use)
        self._keys = KeyIndex(self._buffered.key_schema(), stream)

    @property
    def state_bytes(self) -> int:
        return self._keys.held_bytes

    def process(self, batch: Batch) -> Iterator[Batch]:
        stream, known = self._stream, self._keys.count
        if not (batch := batch.compact(stream)).rows:
            return
        ids = self._keys.add(self._buffered.keys_of(batch))
        if self._keys.count == known:
            return
        # A new key's first row is the one whose negated place is largest.
        fresh, firsts = where(ids, stream, known), numbered(INT_MIN, self._keys.count - known, stream, step=0)
        new_ids = scaled(picked(ids, fresh, stream), stream, plus=-known)
        put(firsts, new_ids, scaled(fresh, stream, times=-1), stream, larger=True)
        is_first = zeros(batch.rows, stream)
        put(is_first, scaled(firsts, stream, times=-1), 1, stream)
        hidden = {name: column for name, column in batch.columns.items() if name.startswith(HIDDEN)}
        yield Batch(batch.rows, self._buffered.renamed(batch) | hidden, between(is_first, 1, 1, stream))

    def _advance(self) -> Sequence[Batch]:
        if self._watermark_us == AFTER_ALL_US:
            self._keys.clear()
        return ()

    def _save(self, table: str, keys: Batch | None) -> Iterator[Batch]:
        store = self._keys.keys
        for ids in store.pieces(self._keys.known(keys)):
            columns = store.take(ids, borrow=True).columns.values()
            yield Batch(ids.count, dict(zip(self._buffered.keys, columns, strict=True)))

    def _load(self, table: str, batches: Iterator[Batch], rows: int) -> None:
        for batch in batches:
            self._keys.add(self._buffered.keys_of(batch))
