"""How a checkpoint holds the rows that wait to be counted off."""

from collections.abc import Iterable, Mapping

import pyarrow as pa

from streamgpu.checkpoints.model import Part, StoredPart
from streamgpu.columns.batch import HIDDEN, ORDER, TIME, Batch
from streamgpu.expr.identity import identity, readable
from streamgpu.expr.resolve import Typed
from streamgpu.expr.terms import host_type

WAITING = "waiting"


class WaitingForm:
    def __init__(self, keys: Mapping[str, Typed], inputs: Mapping[str, Typed]) -> None:
        columns, hidden = {**keys, **inputs}, (TIME, *ORDER)
        self.schema = pa.schema(
            {name: typed.type for name, typed in columns.items()} | dict.fromkeys(hidden, pa.int64())
        )
        self._keys = tuple(f"key {at} {identity(typed.stable_name)}" for at, typed in enumerate(keys.values()))
        names = [*self._keys, *(f"{host_type(typed.type)} {identity(typed.stable_name)}" for typed in inputs.values())]
        self._texts = [readable(typed.stable_name) for typed in columns.values()]
        names += [name.removeprefix(HIDDEN) for name in hidden]
        self._stored = pa.schema(zip(names, map(host_type, self.schema.types), strict=True))

    def part(self, pieces: Iterable[pa.RecordBatch]) -> Part:
        batches = [piece.rename_columns(self._stored.names).cast(self._stored) for piece in pieces]
        return Part(pa.Table.from_batches(batches, self._stored), self._keys)

    def batch(self, rows: pa.RecordBatch) -> Batch:
        return Batch.from_arrow(rows.select(self._stored.names).rename_columns(self.schema.names))

    def difference_in(self, stored: StoredPart) -> str | None:
        if stored.rows and stored.keys != self._keys:
            return "its keys have changed"
        for field, text in zip(self._stored, self._texts, strict=False):
            if stored.rows and field not in list(stored.schema):
                return f"the rows that wait for the watermark have no {text} of type {field.type}"
        return None
