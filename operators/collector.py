"""Collects what a user's bolt emits, and holds it to the rules of schemas and of time."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from numbers import Integral
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.batch import HIDDEN, TIME
from streamgpu.columns.conform import as_array, conform
from streamgpu.core.errors import BoltError, suggest
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, MILLISECOND_US, format_time, from_datetime

RECEIVER = HIDDEN + "receiver"
"""The task that each row is for, on a direct grouping."""
MAIN = ""
"""The name of a bolt's unnamed output."""


@dataclass(frozen=True)
class Output:
    schema: pa.Schema
    needs_time: bool
    """Whether a window reads it."""
    direct_receivers: int
    """How many tasks its direct grouping has, or 0."""


class BoltCollector:
    def __init__(self, outputs: Mapping[str, Output]) -> None:
        self._outputs = outputs
        self._emitted: list[tuple[str, pa.RecordBatch]] = []
        self._input: pa.RecordBatch | None = None
        self._input_times: pa.Array | None = None
        self.held_us = AFTER_ALL_US
        self.passed_us = BEFORE_ALL_US
        """The watermark that the task has sent on."""

    def begin(self, batch: pa.RecordBatch, times: pa.Array | None) -> None:
        self._input, self._input_times = batch, times

    def drain(self) -> list[tuple[str, pa.RecordBatch]]:
        emitted, self._emitted, self._input, self._input_times = self._emitted, [], None, None
        return emitted

    def emit(
        self, data: Any, *, parents: Any = None, time: Any = None, stream: str | None = None, task: int | None = None
    ) -> None:
        output = self._output(stream)
        batch = conform(data, output.schema)
        if batch.num_rows == 0:
            return
        times = self._times(data, batch.num_rows, parents, time)
        if times is not None:
            batch = batch.append_column(TIME, times)
        elif output.needs_time:
            why = "Pass parents= or time= to emit()" if parents is None else "Its input has none, so pass time="
            raise BoltError(f"emitted rows with no event time, which a window downstream needs. {why}.")
        if task is not None or output.direct_receivers:
            if not output.direct_receivers:
                raise BoltError("emitted with task=, but no bolt reads that stream by direct_grouping().")
            if not isinstance(task, Integral) or not 0 <= task < output.direct_receivers:
                raise BoltError(
                    f"emitted with task={task!r} on a direct grouping, which needs a task from 0 to "
                    f"{output.direct_receivers - 1}."
                )
            batch = batch.append_column(RECEIVER, pa.repeat(int(task), batch.num_rows))
        self._emitted.append((stream or MAIN, batch))

    def hold(self, time: datetime | int | None) -> None:
        held_us = AFTER_ALL_US if time is None else _microseconds(time, 1)[0].as_py()
        self._check_not_behind(held_us, "held the watermark at")
        self.held_us = held_us

    def receivers(self, stream: str | None = None) -> int:
        return self._output(stream).direct_receivers

    def _output(self, stream: str | None) -> Output:
        if (stream or MAIN) not in self._outputs:
            hint = suggest(str(stream), self._outputs)
            raise BoltError(f'used the stream "{stream}", which is not among its `outputs`. {hint}'.rstrip())
        return self._outputs[stream or MAIN]

    def _times(self, data: Any, rows: int, parents: Any, time: Any) -> pa.Array | None:
        if time is not None:
            if parents is not None:
                raise BoltError("emitted with both parents= and time=. Give one.")
            times = _microseconds(time, rows)
            self._check_not_behind(pc.min(times).as_py(), "emitted a row at")
            return times
        if parents is None:
            return self._input_times if data is self._input else None
        if self._input is None:
            raise BoltError("emitted with parents= outside process(), where there is no input batch. Pass time=.")
        indices = as_array(parents)
        if len(indices) != rows or indices.null_count or not pa.types.is_integer(indices.type):
            raise BoltError(f"emitted {rows} rows, so parents= must be {rows} integers.")
        ends = pc.min_max(indices).as_py()
        if ends["min"] < 0 or ends["max"] >= self._input.num_rows:
            raise BoltError(f"emitted with parents= outside its input of {self._input.num_rows} rows.")
        return None if self._input_times is None else self._input_times.take(indices)

    def _check_not_behind(self, time_us: int, did: str) -> None:
        if time_us < self.passed_us:
            raise BoltError(
                f"{did} {format_time(time_us)}, behind its watermark of {format_time(self.passed_us)}. "
                "A bolt that buffers rows must call out.hold() with the earliest time as it takes them."
            )


def _microseconds(time: Any, rows: int) -> pa.Array:
    if isinstance(time, datetime):
        return pa.repeat(from_datetime(time), rows)
    times = pa.repeat(time, rows) if isinstance(time, Integral | pa.Scalar) else as_array(time)
    if len(times) != rows or times.null_count:
        raise BoltError(f"emitted {rows} rows, so time= must be one time or {rows}, with no nulls.")
    try:
        if pa.types.is_integer(times.type):
            micros = pc.multiply_checked(times.cast(pa.int64()), MILLISECOND_US)
        elif pa.types.is_timestamp(times.type):
            naive = times.cast(pa.timestamp(times.type.unit))
            floored = pc.floor_temporal(naive, unit="microsecond") if times.type.unit == "ns" else naive
            micros = floored.cast(pa.timestamp("us")).cast(pa.int64())
        else:
            raise BoltError(f"gave a time of type {times.type}, not a timestamp or integer epoch milliseconds.")
    except pa.ArrowInvalid as error:
        raise BoltError(f"gave a time that is out of range: {error}") from None
    ends = pc.min_max(micros).as_py()
    if ends["min"] <= BEFORE_ALL_US or ends["max"] >= AFTER_ALL_US:
        raise BoltError("gave a time that is out of range. Integers are read as epoch milliseconds.")
    return micros
