"""Bolts that keep nothing between batches."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamgpu.columns.batch import HIDDEN, Batch
from streamgpu.columns.conform import conform
from streamgpu.core.blame import Blame
from streamgpu.core.errors import BoltError
from streamgpu.devices.base import Lane
from streamgpu.expr.program import Program
from streamgpu.operators.base import Operator


class Compute(Operator):
    """Neighbouring filters and projections, as one kernel."""

    def __init__(self, program: Program, lane: Lane) -> None:
        self._program = program
        self._lane = lane

    def process(self, batch: Batch) -> Iterable[Batch]:
        return (self._program.run(batch, self._lane),)


@dataclass(frozen=True)
class BatchFunction:
    function: Callable[[pa.RecordBatch], Any]
    schema: pa.Schema
    one_to_one: bool


class MapBatches(Operator):
    """A user's function of a record batch."""

    def __init__(self, bolt: str, mapping: BatchFunction, lane: Lane) -> None:
        self._mapping = mapping
        self._lane = lane
        self._blame = Blame(f'bolt "{bolt}"')

    def process(self, batch: Batch) -> Iterable[Batch]:
        kept = batch.compact(self._lane)
        if kept.rows == 0:
            return ()
        hidden = {name: column for name, column in kept.columns.items() if name.startswith(HIDDEN)}
        given = kept.select(name for name in kept.columns if name not in hidden).to_arrow(self._lane)
        with self._blame:
            result = Batch.from_arrow(conform(self._mapping.function(given), self._mapping.schema))
            if not self._mapping.one_to_one:
                return (result,) if result.rows else ()
            if result.rows != kept.rows:
                raise BoltError(
                    f"returned {result.rows} rows for {kept.rows}. If it adds or drops rows, pass one_to_one=False, "
                    "or write a Bolt, which can keep their event time."
                )
        return (Batch(kept.rows, result.columns | hidden),)
