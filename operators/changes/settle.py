"""Holds an updating stream's changes until they pause, so that a row which is soon retracted is never passed on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import WEIGHT, Batch
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, SECOND_US
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.resolve import Typed
from streamgpu.operators.base import StatefulOperator
from streamgpu.operators.spec import InputSpec, OperatorContext, StatefulSpec, Use
from streamgpu.state.rows.weights import consolidate

_MOST_PIECES = 64
_ROWS_AT_ONCE = 1 << 13


@dataclass(frozen=True)
class Settle(StatefulSpec):
    """The spec of the step. At a barrier every earlier step has caught up, so the rows that are left then are real."""

    columns: Mapping[str, Typed]
    bounded: bool
    """Whether its input ends. If not, a barrier may never come, so a second with no change will do too."""

    kind = "settle"
    accepts_updates = True
    needs_time = False
    passes_late_rows = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "tick_us", None if self.bounded else SECOND_US)
        object.__setattr__(self, "update_key", tuple(self.columns))

    def input_specs(self, use: Use) -> Sequence[InputSpec]:
        return [InputSpec(self.columns)]

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        return ["hold changes until they pause"]

    def difference_from(self, use: Use, stored: StoredBolt) -> str | None:
        return None

    def operator(self, use: Use, context: OperatorContext) -> StatefulOperator:
        return _Settler([*self.columns, WEIGHT], context.stream)


class _Settler(StatefulOperator):
    """The operator of `Settle`. It holds nothing across a barrier."""

    def __init__(self, names: Sequence[str], stream: DeviceStream) -> None:
        self._names, self._stream, self._watermark_us = names, stream, BEFORE_ALL_US
        self._held: list[pa.RecordBatch] = []
        self._is_quiet, self._bytes = True, 0

    @property
    def state_bytes(self) -> int:
        return self._bytes

    def process(self, batch: Batch) -> Sequence[Batch]:
        if (rows := batch.select(self._names).to_arrow(self._stream)).num_rows:
            self._held.append(rows)
            self._is_quiet, self._bytes = False, self._bytes + rows.nbytes
            if len(self._held) >= _MOST_PIECES:
                net = self._net()
                self._held, self._bytes = [net] if net.num_rows else [], net.nbytes
        return ()

    def flush(self) -> Iterator[Batch]:
        if self._held:
            net, self._held, self._bytes = self._net(), [], 0
            for first in range(0, net.num_rows, _ROWS_AT_ONCE):
                yield Batch.from_arrow(net.slice(first, _ROWS_AT_ONCE))

    def tick(self) -> Iterator[Batch]:
        if self._is_quiet:
            yield from self.flush()
        self._is_quiet = True

    def advance(self, watermark_us: int) -> Iterator[Batch]:
        self._watermark_us = max(self._watermark_us, watermark_us)
        if watermark_us == AFTER_ALL_US:
            yield from self.flush()

    def facts(self) -> dict[str, Any]:
        return {"kind": Settle.kind, "watermark_us": self._watermark_us}

    def resume(self, facts: Sequence[Mapping[str, Any]]) -> None:
        self._watermark_us = max(each["watermark_us"] for each in facts)

    def _net(self) -> pa.RecordBatch:
        return consolidate(Batch.from_arrow(pa.concat_batches(self._held)), self._stream).to_arrow(self._stream)
