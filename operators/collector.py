"""Collects what a user's bolt emits, and holds it to the rules of schemas and of time."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from numbers import Integral
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.batch import HIDDEN, TIME
from streamgpu.columns.conform import conform
from streamgpu.core.errors import BoltError, suggest
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, format_time
from streamgpu.state.user.call import Call, microseconds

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
    def __init__(self, outputs: Mapping[str, Output], call: Call) -> None:
        self._outputs = outputs
        self._emitted: list[tuple[str, pa.RecordBatch]] = []
        self._call = call
        self.held_us = AFTER_ALL_US
        self.passed_us = BEFORE_ALL_US
        """The watermark that the task has sent on."""

    def drain(self) -> list[tuple[str, pa.RecordBatch]]:
        emitted, self._emitted = self._emitted, []
        return emitted

    def emit(
        self, data: Any, *, parents: Any = None, time: Any = None, stream: str | None = None, task: int | None = None
    ) -> None:
        output = self._output(stream)
        batch = conform(data, output.schema)
        if batch.num_rows == 0:
            return
        if (times := self._times(data, batch.num_rows, parents, time, output)) is not None:
            batch = batch.append_column(TIME, times)
        for name, column in self._receiver(batch.num_rows, task, output).items():
            batch = batch.append_column(name, column)
        self._emitted.append((stream or MAIN, batch))

    def hold(self, time: datetime | int | None) -> None:
        held_us = AFTER_ALL_US if time is None else microseconds(time, 1, "what it holds")[0].as_py()
        self._check_not_behind(held_us, "held the watermark at")
        self.held_us = held_us

    def receivers(self, stream: str | None = None) -> int:
        return self._output(stream).direct_receivers

    def _output(self, stream: str | None) -> Output:
        if (stream or MAIN) not in self._outputs:
            hint = suggest(str(stream), self._outputs)
            raise BoltError(f'used the stream "{stream}", which is not among its `outputs`. {hint}'.rstrip())
        return self._outputs[stream or MAIN]

    def _times(self, data: Any, rows: int, parents: Any, time: Any, output: Output) -> pa.Array | None:
        times = self._call.times_of(data, rows, parents, time, "emitted")
        if times is not None and time is not None:
            self._check_not_behind(pc.min(times).as_py(), "emitted a row at")
        elif times is None and output.needs_time:
            why = "Pass parents= or time= to emit()" if parents is None else "Its input has none, so pass time="
            raise BoltError(f"emitted rows with no event time, which a window downstream needs. {why}.")
        return times

    def _receiver(self, rows: int, task: int | None, output: Output) -> dict[str, pa.Array]:
        if task is None and not output.direct_receivers:
            return {}
        if not output.direct_receivers:
            raise BoltError("emitted with task=, but no bolt reads that stream by direct_grouping().")
        if not isinstance(task, Integral) or not 0 <= task < output.direct_receivers:
            raise BoltError(
                f"emitted with task={task!r} on a direct grouping, which needs a task from 0 to "
                f"{output.direct_receivers - 1}."
            )
        return {RECEIVER: pa.repeat(int(task), rows)}

    def _check_not_behind(self, time_us: int, did: str) -> None:
        if time_us < self.passed_us:
            raise BoltError(
                f"{did} {format_time(time_us)}, behind its watermark of {format_time(self.passed_us)}. "
                "A bolt that buffers rows must call out.hold() with the earliest time as it takes them."
            )
