"""Shows a fixed row while a table of one row at most is empty, as SQL's aggregate with no GROUP BY does."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import WEIGHT, Batch
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, SECOND_US
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.resolve import columns_of
from streamgpu.operators.base import StatefulOperator
from streamgpu.operators.spec import InputSpec, OperatorContext, StatefulSpec, Use
from streamgpu.state.rows.weights import weights_of


@dataclass(frozen=True)
class DefaultRow(StatefulSpec):
    """The spec of the step. An update passes through a moment with no row, so the default waits for a pause."""

    row: pa.RecordBatch
    bounded: bool
    """Whether its input ends. If not, it cannot wait for a barrier or the end, which may never come."""

    kind = "default row"
    accepts_updates = True
    needs_time = False
    passes_late_rows = False
    update_key = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "tick_us", None if self.bounded else SECOND_US)

    def input_specs(self, use: Use) -> Sequence[InputSpec]:
        return [InputSpec({name: typed for name, typed in columns_of(self.row.schema).items() if name in use.columns})]

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        return ["give a row of zeros and nulls while there is no other"]

    def difference_from(self, use: Use, stored: StoredBolt) -> str | None:
        return None

    def operator(self, use: Use, context: OperatorContext) -> StatefulOperator:
        return _DefaultShower(self.row.select(use.columns), context.stream)


class _DefaultShower(StatefulOperator):
    """The operator of `DefaultRow`."""

    def __init__(self, row: pa.RecordBatch, stream: DeviceStream) -> None:
        self._row, self._stream = row, stream
        self._rows, self._shows_default, self._watermark_us = 0, False, BEFORE_ALL_US

    def process(self, batch: Batch) -> Iterator[Batch]:
        stream = self._stream
        if (batch := batch.select([*self._row.schema.names, WEIGHT]).compact(stream)).rows:
            self._rows += int(stream.download_array(weights_of(batch, stream).buffer)[: batch.rows].sum())
            yield from self._show(False)
            yield batch

    def flush(self) -> Iterator[Batch]:
        return self._show(self._rows == 0)

    tick = flush

    def advance(self, watermark_us: int) -> Iterator[Batch]:
        self._watermark_us = max(self._watermark_us, watermark_us)
        if watermark_us == AFTER_ALL_US:
            yield from self.flush()

    def facts(self) -> dict[str, Any]:
        own = {"rows": self._rows, "shows_default": self._shows_default}
        return {"kind": DefaultRow.kind, "watermark_us": self._watermark_us, **own}

    def resume(self, facts: Sequence[Mapping[str, Any]]) -> None:
        self._rows, self._shows_default = sum(each["rows"] for each in facts), any(f["shows_default"] for f in facts)
        self._watermark_us = max(each["watermark_us"] for each in facts)

    def _show(self, wanted: bool) -> Iterator[Batch]:
        if wanted != self._shows_default:
            self._shows_default = wanted
            columns = [*self._row.columns, pa.array([1 if wanted else -1])]
            yield Batch.from_arrow(pa.record_batch(columns, [*self._row.schema.names, WEIGHT]))
