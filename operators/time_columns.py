"""Moves times between the hidden event time, the wall clock and ordinary columns."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import ARRIVAL, TIME, Batch, Path
from streamgpu.columns.column import ArrowColumn
from streamgpu.core.time import BEFORE_ALL_US, MILLISECOND_US, format_duration
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.resolve import Typed
from streamgpu.kernels.kernel import Kernel
from streamgpu.operators.base import Operator, StatefulOperator
from streamgpu.operators.spec import InputSpec, OperatorContext, StatefulSpec, StatelessSpec, Use
from streamgpu.state.words import put, put_words, scale_words, scaled, words_of

CLOCK_TYPE = pa.timestamp("ms", "UTC")
_NEW_TIME = " new event time"


@dataclass(frozen=True)
class EventTimeColumn(StatelessSpec):
    """The spec of the step that adds each row's event time as a column of microseconds."""

    column: str

    accepts_updates = True

    def bind(self, *inputs: pa.Schema) -> tuple["EventTimeColumn", pa.Schema]:
        return self, pa.schema([(self.column, pa.int64()), *inputs[0]])

    def reads(self, use: Use) -> Iterable[Path]:
        return {(TIME,), *((name,) for name in use.columns if name != self.column)}

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        return [f"copy the event time to {self.column}"]

    def operator(self, use: Use, context: OperatorContext) -> Operator:
        return _EventTimeCopier(self.column)


class _EventTimeCopier(Operator):
    """The operator of `EventTimeColumn`."""

    def __init__(self, column: str) -> None:
        self._column = column

    def process(self, batch: Batch) -> Iterator[Batch]:
        yield batch.with_columns({self._column: batch.columns[TIME]})


@dataclass(frozen=True)
class ClockColumn(StatelessSpec):
    """The spec of the step that adds a column with the wall clock's time as each batch passes."""

    column: str

    def bind(self, *inputs: pa.Schema) -> tuple["ClockColumn", pa.Schema]:
        return self, inputs[0].append(pa.field(self.column, CLOCK_TYPE))

    def reads(self, use: Use) -> Iterable[Path]:
        return {(name,) for name in use.columns if name != self.column}

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        return [f"read the clock for {self.column}"]

    def operator(self, use: Use, context: OperatorContext) -> Operator:
        return _ClockReader(self.column if self.column in use.columns else None, context)


class _ClockReader(Operator):
    """The operator of `ClockColumn`. With no column, nothing reads the time."""

    def __init__(self, column: str | None, context: OperatorContext) -> None:
        self._column, self._now_us = column, context.now_us

    def process(self, batch: Batch) -> Iterator[Batch]:
        if self._column is not None:
            now = pa.scalar(self._now_us() // MILLISECOND_US, CLOCK_TYPE)
            batch = batch.with_columns({self._column: ArrowColumn(pa.repeat(now, batch.rows))})
        yield batch


@dataclass(frozen=True)
class Retime(StatefulSpec):
    """The spec of the step that gives rows a new event time, such as that of one side of an interval join.

    `time` is in microseconds and never null. It is at most `delay_us` before a row's present time, so the watermark is
    held back by that much. Only the head of a stage can do that, though this one keeps no rows.
    """

    columns: Mapping[str, Typed]
    time: Typed
    delay_us: int

    kind = "retime"

    def input_specs(self, use: Use) -> Sequence[InputSpec]:
        columns = {name: self.columns[name] for name in use.columns} | {_NEW_TIME: self.time}
        return [InputSpec(columns, order=use.order, partitioning="shuffle")]

    def ordered_by(self, use: Use) -> Sequence[str] | None:
        return None

    def kernels(self, use: Use, on_gpu: bool) -> Sequence[Kernel]:
        return [put_words, scale_words]

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        held = f", with the watermark {format_duration(self.delay_us)} behind" * bool(self.delay_us)
        return [f"take the event time from {self.time}{held}"]

    def difference_from(self, use: Use, stored: StoredBolt) -> str | None:
        return None

    def operator(self, use: Use, context: OperatorContext) -> StatefulOperator:
        return _Retimer(self.delay_us, context.stream)


class _Retimer(StatefulOperator):
    """The operator of `Retime`."""

    def __init__(self, delay_us: int, stream: DeviceStream) -> None:
        self._delay_us, self._stream, self._watermark_us = delay_us, stream, BEFORE_ALL_US

    def process(self, batch: Batch) -> Iterator[Batch]:
        stream, batch = self._stream, batch.compact(self._stream)
        times = words_of(batch, _NEW_TIME, stream)
        changed = {TIME: times.column}
        if ARRIVAL in batch.columns:  # A row is on time if it arrives at its own time.
            arrivals = scaled(words_of(batch, ARRIVAL, stream), stream, plus=-self._delay_us)
            put(arrivals, None, times, stream, larger=True)
            changed[ARRIVAL] = arrivals.column
        yield batch.select(name for name in batch.columns if name != _NEW_TIME).with_columns(changed)

    def advance(self, watermark_us: int) -> Sequence[Batch]:
        self._watermark_us = max(self._watermark_us, watermark_us)
        return ()

    def output_watermark(self, input_us: int) -> int:
        return max(input_us - self._delay_us, BEFORE_ALL_US)

    def facts(self) -> dict[str, Any]:
        return {"kind": Retime.kind, "watermark_us": self._watermark_us}

    def resume(self, facts: Sequence[Mapping[str, Any]]) -> None:
        self._watermark_us = max(each["watermark_us"] for each in facts)
