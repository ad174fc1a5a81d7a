"""The contract of an output."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import pyarrow as pa

from streamgpu.core.bolt import Context
from streamgpu.core.connector import RunStart, SchedulingTraits
from streamgpu.core.time import Duration


class Sink(ABC):
    """An output, where a stream ends. Only `write` is required.

    After `open` come `write` and `on_tick`. At each checkpoint, and at the end of any run, `prepare` is called, and
    `commit` follows once the checkpoint is durable: perhaps after further writes, but before the next `prepare`.

    With checkpoints, a run first repeats the `commit` that the last run may not have finished, and then calls
    `abort`. `abort` is never called while a commit is owed, so a run that fails in between calls only `close`.

    A `parallel` sink keeps these laws for each task number, `ctx.task`, by itself. After a restore with fewer tasks,
    copies are opened with the numbers that are gone, from `ctx.tasks` up, only to repeat their commit and to abort.
    """

    parallel: bool = False
    """Whether it can run as several tasks. Each task then has a deep copy, and the object itself is never opened.

    Every class must say so itself, since a subclass may add what only works as one task.
    """

    changelog_mode: Literal["append", "retract", "upsert"] = "retract"
    """What it can do with an updating stream. Every sink takes an append-only stream.

    With "append" such a stream is refused. With "retract" it gets each change, as a row with an `_op` column. With
    "upsert" it gets the same rows, and applies them by the key from `check_update_key`: an insertion replaces the row
    that has its key, and a retraction deletes that row. Each key's changes then come in order.
    """

    tick_every: Duration | None = None
    """How often `on_tick` is called, by the wall clock."""

    writes_to_stdout: bool = False
    """Whether it prints its rows. The command line then keeps its own output off standard output."""

    scheduling_traits: SchedulingTraits = SchedulingTraits()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.parallel = vars(cls).get("parallel", False)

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
        """Discard all that is not committed, whether this run wrote it or an earlier one with this `ctx.job_id`.

        A `parallel` sink must discard only what was written under its own `ctx.task`.
        """

    def close(self) -> None:  # noqa: B027
        """Release what `open` took."""

    def check_update_key(self, key: Sequence[str]) -> Sequence[str]:
        """In "upsert" mode: learn an updating stream's key, and return the columns by which its changes are applied.

        Raise TopologyError if they cannot be. `key` is empty if the stream has none that tells its rows apart, or has
        only one row. It may be called twice. A topology that drops a column of the key is refused.
        """
        return key

    def partition_key(self) -> Sequence[str] | None:
        """Return the columns by which a `parallel` sink needs its rows in order, or None if it needs no order.

        Rows that agree in them go to one task, as do an updating stream's changes to one key. Called after `check`
        and `check_update_key`.
        """
        return None

    def after_commit(self, prepared: Sequence[bytes]) -> None:  # noqa: B027
        """Do what must wait until every task has committed a checkpoint. Called in task 0, with what each prepared.

        The next run repeats it if it may not have finished, so doing it twice must do no harm.
        """

    def before_first_write(self, start: RunStart) -> None:  # noqa: B027
        """Learn where the run begins, or raise to refuse it. Called after any repeated `commit`, and before `abort`."""

    def before_last_prepare(self, complete: bool) -> None:  # noqa: B027
        """Learn that the run is ending. It is `complete` unless it stops before a bounded input's end."""

    def rewind_to_checkpoint(self, checkpoint: int | None) -> None:  # noqa: B027
        """Forget the rows written since `checkpoint`, or all rows if it is None, since the job will send them again.

        It is for a sink that keeps its output in the user's own process, and is called there before `open`.
        """
