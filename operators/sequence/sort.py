"""Sorts an append-only stream: by event time as the watermark moves, or by any columns at its end."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from streamgpu.columns.batch import TIME, Batch
from streamgpu.core.time import AFTER_ALL_US
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.resolve import Typed
from streamgpu.kernels.kernel import Kernel
from streamgpu.operators import late
from streamgpu.operators.buffering.base import BufferingOperator, OneInputSpec, Settings, Tables
from streamgpu.operators.buffering.columns import BufferedColumns, due_after, listed, stable_names
from streamgpu.operators.spec import OperatorContext, Use
from streamgpu.state.rows.waiting import WaitingRows
from streamgpu.state.words import scale_words


@dataclass(frozen=True)
class Sort(OneInputSpec):
    """The spec of ORDER BY. If its source is `timed`, `by` orders the rows of equal time. It has no keys."""

    by: Sequence[Typed]
    descending: Sequence[bool]

    kind = "sort"
    passes_late_rows = False

    def buffered(self, use: Use) -> Sequence[BufferedColumns]:
        return [self.source.buffered(use, order=True, also=self.by)]

    def settings(self, use: Use) -> Settings:
        return {"order": ["event time"] * self.source.timed + stable_names(self.by)}

    def tables(self, use: Use) -> Tables:
        (buffered,) = self.buffered(use)
        return {"waiting": buffered.table(buffered.schema, due_after(TIME) if self.source.timed else None)}

    def summary(self) -> str:
        if not self.source.timed:
            return f"sort by {listed(self.by)}, at the end"
        return "sort by event time" + f", {listed(self.by)}" * bool(self.by)

    def own_kernels(self, use: Use) -> list[Kernel]:
        return [scale_words]

    def operator(self, use: Use, context: OperatorContext) -> BufferingOperator:
        return _Sorter(self, use, context.stream)


class _Sorter(BufferingOperator):
    """The operator of `Sort`. A late row has missed its place, and is left out."""

    def __init__(self, spec: Sort, use: Use, stream: DeviceStream) -> None:
        super().__init__(spec, use, stream)
        (self._buffered,) = spec.buffered(use)
        by = dict(reversed([(typed.identity, flag) for typed, flag in zip(spec.by, spec.descending, strict=True)]))
        order = list(dict.fromkeys([TIME, *(typed.identity for typed in spec.by), *self._buffered.order]))
        descending = [name for name, flag in by.items() if flag]
        self._waiting = self._buffers["waiting"] = WaitingRows(self._buffered.schema, order, stream, descending)

    def process(self, batch: Batch) -> Iterator[Batch]:
        if self._buffered.timed:
            batch, left_out = late.admit(batch, late.ON_TIME, self._stream)
            yield from left_out
        self._waiting.add(self._buffered.received(batch, self._stream))

    def _advance(self) -> Iterator[Batch]:
        if self._buffered.timed or self._watermark_us == AFTER_ALL_US:
            for batch in self._waiting.release(self._watermark_us):
                yield Batch(batch.rows, self._buffered.renamed(batch) | batch.select(self._buffered.passed).columns)

    def _save(self, table: str, keys: Batch | None) -> Sequence[Batch]:
        return ()
