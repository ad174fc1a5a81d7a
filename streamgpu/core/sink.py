"""The contract of an output."""

from abc import ABC, abstractmethod

import pyarrow as pa

from streamgpu.core.bolt import Context
from streamgpu.core.time import Duration


class Sink(ABC):
    """Where a stream ends. Only `write` is required.

    After `open` come `write` and `on_tick`. At each checkpoint, and at the end of any run, `prepare` is called, and
    `commit` follows once the checkpoint is durable: perhaps after further writes, but before the next `prepare`.

    With checkpoints, a run first repeats the `commit` that the last run may not have finished, and then calls
    `abort`. `abort` is never called while a commit is owed, so a run that fails in between calls only `close`.
    """

    tick_every: Duration | None = None
    """How often `on_tick` is called, by the wall clock."""

    # A sink has a thread to itself, since it may wait or hold a handle that is tied to its thread. Built-in sinks
    # that only compute turn this off, and so stay within the run's `threads`.
    _own_thread = True
    _in_client = False
    """Whether its output is wanted in the user's own process."""

    def check(self, schema: pa.Schema) -> None:  # noqa: B027
        """Raise TopologyError if rows of `schema` cannot be written. Called as the topology is built."""

    def open(self, ctx: Context) -> None:  # noqa: B027
        """Get ready for batches of `ctx.schema`. Called before any data is read."""

    @abstractmethod
    def write(self, batch: pa.RecordBatch) -> None:
        """Take a batch, which is never empty. Waiting here slows the spouts."""

    def on_tick(self) -> None:  # noqa: B027
        """Do what depends on the clock, such as closing an old file."""

    def prepare(self, checkpoint: int) -> bytes:
        """Make all that was written durable, and return what `commit` needs to publish it, or b"" for nothing."""
        return b""

    def commit(self, prepared: bytes) -> None:  # noqa: B027
        """Publish what `prepare` made durable, perhaps in another process. Doing so twice must do no harm."""

    def abort(self) -> None:  # noqa: B027
        """Discard all that is not committed, whether this run wrote it or an earlier one with this `ctx.job_id`."""

    def close(self) -> None:  # noqa: B027
        """Release what `open` took."""

    def _rewind(self, checkpoint: int | None) -> None:  # noqa: B027
        """For one `_in_client`, before it is opened again: the job goes on from this checkpoint, or starts anew."""
