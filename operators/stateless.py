"""The operators behind `filter`, `select` and `map_batches`, which keep nothing between batches."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamgpu.columns.batch import HIDDEN, TIME, Batch
from streamgpu.columns.conform import conform
from streamgpu.columns.sizes import bounded
from streamgpu.core.blame import Blame
from streamgpu.core.errors import BoltError
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.program import Program
from streamgpu.operators.base import Operator, RecordableStep
from streamgpu.operators.python.reordering import ReorderDetector, are_equal
from streamgpu.operators.spec import OperatorContext, StatelessSpec, Use


class FusedProgram(Operator, RecordableStep):
    """The operator that runs neighbouring filters and projections as one program."""

    keeps_rows = True

    def __init__(self, program: Program, stream: DeviceStream) -> None:
        self._program = program
        self._stream = stream

    def process(self, batch: Batch) -> Iterable[Batch]:
        return self._program.run_in_pieces(batch, self._stream)

    def prepare(self, batch: Batch) -> tuple[()] | None:
        return () if self._program.takes_whole(batch.rows, self._stream) else None

    def apply(self, batch: Batch, prepared: tuple[()], stream: DeviceStream) -> Batch:
        return self._program.run(batch, stream)


@dataclass(frozen=True)
class BatchFunction(StatelessSpec):
    """The step that `map_batches` adds. The planner's rules set `timed` and `keeps`."""

    function: Callable[[pa.RecordBatch], Any]
    schema: pa.Schema
    one_to_one: bool
    timed: bool = False
    """Whether a later step goes by the event times of its rows, which are carried by position."""
    keeps: tuple[str, ...] = ()
    """The columns that it must not change, since a sink applies its rows by them."""

    def describe(self, use: Use, on_gpu: bool) -> list[str]:
        return [f"{getattr(self.function, '__name__', type(self.function).__name__)}, in Python on the host"]

    def operator(self, use: Use, context: OperatorContext) -> Operator:
        return MapBatches(use.bolt, self, context.stream)


class MapBatches(Operator):
    """The operator that calls a user's function of a record batch, and checks what the function returns."""

    def __init__(self, bolt: str, mapping: BatchFunction, stream: DeviceStream) -> None:
        self._mapping = mapping
        self._stream = stream
        self._blame = Blame(f'bolt "{bolt}"')
        self._detector = ReorderDetector(self._call)

    def process(self, batch: Batch) -> Iterable[Batch]:
        kept = batch.compact(self._stream)
        if kept.rows == 0:
            return ()
        hidden = {name: column for name, column in kept.columns.items() if name.startswith(HIDDEN)}
        given = kept.select(name for name in kept.columns if name not in hidden).to_arrow(self._stream)
        with self._blame:
            result = self._call(given)
            if not self._mapping.one_to_one:
                return bounded(Batch.from_arrow(result), self._stream) if result.num_rows else ()
            if result.num_rows != kept.rows:
                raise BoltError(
                    f"returned {result.num_rows} rows for {kept.rows}. If it adds or drops rows, pass "
                    "one_to_one=False, or write a Bolt, which can keep their event time."
                )
            if changed := [name for name in self._mapping.keeps if not _is_kept(given[name], result[name])]:
                raise BoltError(
                    f'changed or reordered "{changed[-1]}", by which a sink applies this updating stream, so rows '
                    "could overwrite one another. Keep the rows in order, and put computed values in new columns."
                )
            if (
                self._mapping.timed
                and hidden
                and self._detector.has_moved_rows(given, result, lambda: self._times(kept))
            ):
                raise BoltError(
                    "returned its rows in another order, so they would get one another's event times. Keep the order "
                    "of the batch, or write a Bolt, which can keep each row's time with emit(..., parents=)."
                )
        return bounded(Batch(kept.rows, Batch.from_arrow(result).columns | hidden), self._stream)

    def _times(self, batch: Batch) -> pa.Array | None:
        return batch.select([TIME]).to_arrow(self._stream)[0] if TIME in batch.columns else None

    def _call(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        return conform(self._mapping.function(batch), self._mapping.schema)


def _is_kept(before: pa.Array, after: pa.Array) -> bool:
    """A column counts as unchanged in another type, if the cast back loses nothing."""
    try:
        return are_equal(before, after.cast(before.type))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return False
