"""Processing time, for windows, rolling features and patterns."""

from collections.abc import Iterable, Iterator

from streamgpu.columns.batch import TIME, Batch
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US
from streamgpu.operators.base import Operator
from streamgpu.operators.spec import OperatorContext
from streamgpu.state.words import numbered


class ProcessingTimeWindows(Operator):
    """A wrapper that runs a stateful operator with the wall clock in place of event times and watermarks."""

    def __init__(self, inner: Operator, context: OperatorContext, emit_ticks: int | None) -> None:
        """One tick in every `emit_ticks` is passed on to `inner`."""
        self._inner, self._context, self._emit_ticks = inner, context, emit_ticks
        self._ticks = 0
        self._now_us = self._closed_us = BEFORE_ALL_US

    @property
    def state_bytes(self) -> int:
        return self._inner.state_bytes

    def process(self, batch: Batch) -> Iterable[Batch]:
        times = numbered(self._read_clock(), batch.rows, self._context.stream, step=0)
        return self._inner.receive(batch.with_columns({TIME: times.column}), 0)

    def tick(self) -> Iterator[Batch]:
        self._closed_us, self._ticks = self._read_clock(), self._ticks + 1
        yield from self._inner.advance(self._closed_us)
        if self._emit_ticks is not None and self._ticks % self._emit_ticks == 0:
            yield from self._inner.tick()

    def advance(self, watermark_us: int) -> Iterable[Batch]:
        return self._inner.advance(watermark_us) if watermark_us == AFTER_ALL_US else ()

    def output_watermark(self, input_us: int) -> int:
        return self._inner.output_watermark(self._closed_us)

    def flush(self) -> Iterable[Batch]:
        return self._inner.flush()

    def close(self) -> None:
        self._inner.close()

    def _read_clock(self) -> int:
        """Time stands still while a clock that was set back catches up."""
        self._now_us = max(self._now_us, self._context.now_us())
        return self._now_us
