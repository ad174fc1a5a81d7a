"""The contract of a user's processing step."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from types import MappingProxyType
from typing import Any, Protocol

import pyarrow as pa

from streamgpu.core.errors import BoltError
from streamgpu.core.state import State
from streamgpu.core.time import Duration


@dataclass
class Context:
    """A task's view of its place in the job. The engine keeps it current."""

    name: str
    """The bolt's or sink's name."""
    schema: pa.Schema
    """The columns of the current input."""
    task: int = 0
    """This task's number, from 0. It may change at a rebalance."""
    tasks: int = 1
    """How many tasks the bolt or sink has. It may change at a rebalance."""
    job_id: str | None = None
    """The same in every run that shares a checkpoint store. None in a run that has no checkpoints."""
    input: str | None = None
    """The name of the stream that the current batch came from."""
    times: pa.Array | None = None
    """During `Bolt.process`, each row's event time, if the input has one. During `on_timer`, each timer's."""
    watermark: datetime | None = None
    """No row still to come is earlier than this, unless it is late. None while the inputs have promised nothing."""
    buffer_bytes: int = sys.maxsize
    """How much a sink's task may hold of rows that it has yet to write. It is small only under a `memory_limit`."""
    rejects_are_read: bool = False
    """Whether something reads a sink's `.rejected`. If not, the sink need not work to find which row was refused."""
    _state: State | None = field(default=None, repr=False)
    _reject: Callable[[pa.RecordBatch, str | pa.Array], None] | None = field(default=None, repr=False)

    @property
    def state(self) -> State:
        """All of a bolt that survives a restore."""
        if self._state is None:
            raise BoltError("used ctx.state, which only a Bolt has.")
        return self._state

    def reject(self, rows: pa.RecordBatch, reason: str | pa.Array) -> None:
        """Send rows that a sink's server can never take to its `.rejected` stream, with one reason or one for each.

        The rows have the columns of `schema`. It is for `write`, `on_tick` and `prepare`, on the engine's thread. If
        nothing reads that stream, it raises DataError.
        """
        if self._reject is None:
            raise BoltError("used ctx.reject(), which only a Sink has. A Bolt can emit to one of its `outputs`.")
        self._reject(rows, reason)


class Collector(Protocol):
    """The object through which a bolt emits its output."""

    def emit(
        self, data: Any, *, parents: Any = None, time: Any = None, stream: str | None = None, task: int | None = None
    ) -> None:
        """Send rows on: a record batch, a table, or a mapping of column names to arrays or lists.

        Rows keep an event time through `parents` (for each row, the index of the input row that it came from) or
        through `time` (timestamps or epoch milliseconds: one for all rows, or one for each). The input batch itself
        needs neither. `stream` names one of the bolt's `outputs`. `task` picks the receiver on a direct grouping.
        """

    def hold(self, time: datetime | int | None) -> None:
        """Keep this task's watermark at or before `time`, while it buffers rows of that time. None lets it go."""

    def receivers(self, stream: str | None = None) -> int:
        """Return how many tasks `task=` can choose from on the stream's direct grouping."""


class Bolt(ABC):
    """A processing step. Only `process` is required. Each task has its own copy, and a thread of its own."""

    schema: pa.Schema | None = None
    """The columns of its output; those of its input when not given."""

    outputs: Mapping[str, pa.Schema] = MappingProxyType({})
    """Further output streams by name, which `Stream.output` reads."""

    tick_every: Duration | None = None
    """How often `on_tick` is called, by the wall clock."""

    movable: bool = False
    """Whether all that it must remember is in `ctx.state`, so that it may be resized and moved automatically."""

    accepts_updates: bool = False
    """Whether it heeds the `_op` column of an updating stream. If not, such an input is refused."""

    def open(self, ctx: Context) -> None:  # noqa: B027
        """Get ready, and declare what `ctx.state` keeps. Called before any data is read."""

    @abstractmethod
    def process(self, batch: pa.RecordBatch, out: Collector) -> None:
        """Handle a batch, which is never empty."""

    def on_tick(self, out: Collector) -> None:  # noqa: B027
        """Do what depends on the clock."""

    def on_timer(self, keys: pa.RecordBatch, out: Collector) -> None:  # noqa: B027
        """Handle the keys whose timers the watermark has reached: a row for each timer, in time order.

        `ctx.times` and `parents=` refer to these rows. The watermark goes on only once they have been handled.
        """

    def finish(self, out: Collector) -> None:  # noqa: B027
        """Emit what is still buffered. Called once, when every input has ended and every timer has fired."""

    def close(self) -> None:  # noqa: B027
        """Release what `open` took. Called once, however the run ends."""
