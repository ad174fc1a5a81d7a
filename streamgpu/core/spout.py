"""The contract of a source. The engine owns the loop: it lists partitions, opens them and polls them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamgpu.core.connector import InputOrigin, SchedulingTraits, TopologyContext
from streamgpu.core.sink import Sink

Position = Any
"""Where a partition stands, as a value that JSON can hold."""
Standing = dict[str, tuple[Position | None, bool]]
"""Each partition's position, and whether the partition has finished."""

TRUNCATE, UNCHANGED, OLD_KEY = "truncate", "_unchanged", "_old_key"


@dataclass(frozen=True)
class Changelog:
    """How the rows of an updating spout change a table. The spout's schema has a text column `_op`, which says how.

    With a `key`, "insert" replaces the row that has its key, and "retract" removes that row and needs no other column.
    So a change that comes twice does no harm. With no key, "retract" must repeat the whole row that it takes back.
    """

    key: tuple[str, ...] = ()
    truncates: bool = False
    """Whether `_op` may be "truncate", which removes every row. The spout must then have one partition."""
    partial: bool = False
    """Whether an "insert" may leave values as they were. The spout must then have a key, and one partition.

    Its schema has two more columns, which are null in most rows. `_unchanged` is binary: bit `n % 8` of byte `n // 8`
    says that column `n` keeps its value. `_old_key` is a struct of the key's columns, for a row whose key has changed.
    """
    repeats: bool = False
    """Whether changes may come again. An "insert" that keeps values of a row which is gone is then passed over."""


class Partition(ABC):
    """An ordered run of records. Its methods are called one at a time, but not always from the same thread."""

    @abstractmethod
    def poll(self, max_bytes: int) -> pa.RecordBatch | None:
        """Return what has arrived, about `max_bytes` of it at most, or None. Never blocks."""

    @abstractmethod
    def position(self) -> Position:
        """Where to resume so that exactly the rows not yet returned are read."""

    def finished(self) -> bool:
        """Whether `poll` has returned the last row that there will ever be."""
        return False

    def lag(self) -> int | None:
        """How many records are known to wait behind `position`, if that can be told without blocking."""
        return None

    def caught_up(self) -> bool:
        """Whether it is known to be at its end, just after `poll` gave None. False while it cannot be reached."""
        return not self.lag()

    def close(self) -> None:  # noqa: B027
        """Release what `Spout.open` took. Called once, however the run ends."""

    def notify_on_arrival(self, arrived: Callable[[], None]) -> bool:
        """Return True to promise a call of `arrived`, from any thread, when rows come after a `poll` that gave None.

        The engine then polls an idle partition less often.
        """
        return False

    def is_outdated(self) -> bool:
        """With `Spout.changes_in_place`, once it has finished: whether another reading may give other rows."""
        return False

    def next_boundary(self) -> int:
        """With `Spout.transaction_log`: the first place in the log after every transaction that it has begun to return.

        Places are integers from 0. One is after a transaction if it is greater than the place of its commit.
        """
        return 0

    def stop_at(self, boundary: int | None) -> bool:
        """Have `poll` begin no transaction that commits at `boundary` or later. None lets it go on.

        Return whether it has returned all that commit earlier. A checkpoint waits for that, while polls go on.
        """
        return True


class Spout(ABC):
    """A source of rows. One spout object may be run many times, so a run's state belongs in its partitions."""

    schema: pa.Schema
    """The columns of every batch that its partitions return."""

    schema_is_inferred: bool = False
    """Whether `schema` was worked out from the input, so that another run may have another. Errors then say so."""

    bounded: bool = False
    """Whether every partition finishes."""

    changes_in_place: bool = False
    """Whether it is bounded, but a later reading may differ. A lookup join then asks `Partition.is_outdated`."""

    changelog: Changelog | None = None
    """Set if its rows are changes to a table. Its stream is then updating."""

    partitioned_by_key: bool = False
    """Whether all the changes to one row are in one partition, so that they can be applied in the order read."""

    transaction_log: str | None = None
    """Names the log that it reads, if no checkpoint may hold part of a transaction. See `Partition.stop_at`.

    Each checkpoint cuts all the partitions of all the spouts that give one name at the same place.
    """

    scheduling_traits: SchedulingTraits = SchedulingTraits()

    @abstractmethod
    def partitions(self) -> Sequence[str]:
        """Return the partitions' names, which must mean the same in every run.

        An unbounded spout is asked again about once a second, for new ones. Those calls should not block. A name
        that has finished is new again once it has been missing from one of them.
        """

    @abstractmethod
    def open(self, partition: str, position: Position | None) -> Partition:
        """Start reading at `position`, or at the spout's own start if it is None."""

    def first_position(self, partition: str) -> Position | None:
        """Where to start a partition that has appeared since the job first ran, if not at the spout's own start."""
        return None

    def committed(self, topology: str, positions: Mapping[str, Position]) -> None:  # noqa: B027
        """Learn that a checkpoint has these positions. Called from a thread of its own.

        Earlier rows are asked for again only if that checkpoint is found damaged. If they are gone, `open` must raise.
        """

    def for_topology(self, topology: str, name: str) -> "Spout":
        """Return the spout to add to a topology under `name`: itself, or a copy whose schema depends on those names."""
        return self

    def set_topology_context(self, context: TopologyContext) -> None:  # noqa: B027
        """Learn the spout's place in the job, on each worker, before a task there opens a partition.

        A spout that is only probed, or is the table of a join, is opened without this call.
        """

    def restore_positions(self, stored: Standing) -> Standing:
        """Return what a run is to start from, given what its checkpoint has, which is nothing in a job's first run.

        It may rename partitions, drop them, or raise. It is called before `partitions`, perhaps in several processes,
        so it must not change the input.
        """
        return stored

    def total_input_bytes(self) -> int | None:
        """Return the sum of `nbytes` over all that a bounded spout's polls will return. It only shows progress."""
        return None

    def partition_hosts(self) -> Mapping[str, str]:
        """Return the host that serves each partition, where one does. It is a hint to read the partition near there."""
        return {}

    def input_origins(self, topology: str) -> Sequence[InputOrigin]:
        """Return the input that every run with no checkpoint reads again, so that a sink can refuse to repeat it.

        The same input must give the same origins in every run. A spout that starts at "latest" has none. By default,
        all spouts count as the same input.
        """
        return [InputOrigin(("unknown",))]

    def reads_output_of(self, sink: Sink) -> bool:
        """Whether the spout would certainly read what `sink` writes. A topology that has both is refused."""
        return False

    def as_keyed_table(self) -> "tuple[Spout, str] | None":
        """Return a spout of the same records, and the name of its column by which they replace one another.

        A lookup join keeps such a table up to date. One key's records must all be in one partition.
        """
        return None
