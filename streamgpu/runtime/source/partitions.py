"""A spout's partitions through a run: listed, opened at their positions, found later, and closed."""

import json
import logging
import time
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

from streamgpu.checkpoints.model import PartitionState
from streamgpu.core.blame import Blame
from streamgpu.core.errors import BoltError, ConnectorError, TransientError
from streamgpu.core.spout import Partition, Position, Spout, Standing
from streamgpu.core.time import BEFORE_ALL_US

_PROBE_BYTES = 64 << 10
_PROBE_SECONDS, _PROBE_PAUSE_SECONDS = 120, 0.005
_UNREAD = PartitionState(None, BEFORE_ALL_US, 0, finished=False, active=False)
_log = logging.getLogger("streamgpu")


@dataclass(eq=False)
class OpenPartition:
    """An open partition, with what the `PartitionPoller` has learned of it."""

    name: str
    partition: Partition
    backoff_seconds: float = 0.0
    lag: int | None = None
    has_backlog: bool = True
    quiet_since: float | None = None
    """When it was first found at its end, with no row since."""
    polled_at: float = 0.0
    idle: bool = False
    reports_arrivals: bool = False


class Partitions:
    """The partitions of one spout on one worker, with their positions.

    Only `lag`, `unfinished` and `has_backlog` may be used without the `SourceReader`'s lock.
    """

    def __init__(self, spout: Spout, blame: Blame) -> None:
        self._spout = spout
        self.blame = blame
        self._elsewhere: set[str] = set()
        """The partitions that other workers read."""
        self.unopened: deque[str] = deque()
        self.open: dict[str, OpenPartition] = {}
        self.restore(None)

    def restore(self, states: Mapping[str, PartitionState] | None) -> None:
        """Take the positions in a checkpoint, or None in the spout's first run."""
        self._has_run = states is not None
        self._positions = {name: state.position for name, state in (states or {}).items()}
        """While a partition is open, it has a newer position of its own."""
        self._finished = {name for name, state in (states or {}).items() if state.finished}

    @property
    def lag(self) -> int | None:
        known = [reader.lag for reader in list(self.open.values()) if reader.lag is not None]
        return sum(known) if known else None

    @property
    def unfinished(self) -> list[str]:
        return [name for name in list(self._positions) if name not in self._finished]

    def has_backlog(self, name: str) -> bool:
        return (reader := self.open.get(name)) is not None and reader.has_backlog

    def start(self) -> list[str]:
        """Return the partitions to read: those that the spout lists, and any other that was left unfinished."""
        standing = self._recalled()
        self._positions = {name: position for name, (position, _) in standing.items()}
        self._finished = {name for name, (_, finished) in standing.items() if finished}
        names = list(dict.fromkeys([*self._list(), *(self._positions.keys() - self._finished)]))
        for name in names:
            if name not in self._positions:
                self._positions[name] = self._origin(name)
        self._finished -= set(names)  # A file may have grown.
        self.unopened.extend(names)
        return names

    def keep_assigned(self, assigned: Mapping[str, str], worker: str, default: str) -> list[str]:
        """Keep the partitions that are assigned to `worker`, and return those that it is to open.

        Workers may list different partitions, so the assignment decides. An unassigned partition goes to `default`.
        """
        owners = dict.fromkeys(self._positions, default) | dict(assigned)
        ours = [name for name in owners if owners[name] == worker]
        unlisted = {name: replace(_UNREAD, position=self._origin(name)) for name in ours if name not in self._positions}
        self.reassign(unlisted, owners.keys() - ours)
        return list(self.unopened)

    def reassign(self, ours: Mapping[str, PartitionState], elsewhere: Collection[str]) -> list[str]:
        """Close the partitions that other workers now read, and return those of `ours` that are new here."""
        self._elsewhere = set(elsewhere)
        for name in self._elsewhere & self._positions.keys():
            del self._positions[name]
            if name in self.open:
                self.close(name)
        new = [name for name in ours if name not in self._positions]
        self._positions |= {name: ours[name].position for name in new}
        self._finished = self._finished - self._elsewhere | {name for name in new if ours[name].finished}
        waiting = [*self.unopened, *(name for name in new if not ours[name].finished)]
        self.unopened = deque(name for name in waiting if name not in self._elsewhere)
        return new

    def discover(self) -> tuple[list[str], list[str]]:
        """Return the new partitions, and the finished partitions that are no longer listed, which are forgotten."""
        listed = self._list()
        new = [name for name in listed if name not in self._positions and name not in self._elsewhere]
        self._positions |= {name: self._first_position(name) for name in new}
        self.unopened.extend(new)
        gone = sorted(self._finished - set(listed) - self.open.keys())
        for name in gone:
            self._finished.remove(name)
            del self._positions[name]
        return new, gone

    def open_next(self) -> OpenPartition:
        name = self.unopened.popleft()
        with self.blame:
            self.open[name] = OpenPartition(name, self._spout.open(name, self._positions[name]))
        return self.open[name]

    def finish(self, reader: OpenPartition) -> None:
        """Record a partition's last position. It stays open until its last chunk has been decoded."""
        with self.blame:
            self._positions[reader.name] = reader.partition.position()
        self._finished.add(reader.name)

    def positions(self, to_store: bool) -> Standing:
        """Return each partition's position, and whether it has finished.

        With `to_store`, a position is as a later run will see it, and is safe from changes to the partition's own.
        """
        with self.blame:
            live = {name: each.partition.position() for name, each in self.open.items() if name not in self._finished}
            return {
                name: (_through_json(position) if to_store else position, name in self._finished)
                for name, position in (self._positions | live).items()
            }

    def next_boundary(self) -> int:
        with self.blame:
            return max((each.partition.next_boundary() for each in self.open.values()), default=0)

    def stop_at(self, boundary: int | None) -> bool:
        """Tell every partition, and return whether all have got there."""
        with self.blame:
            partitions = [each.partition for each in self.open.values()]
            return not [each for each in partitions if not (each.stop_at(boundary) or each.finished())]

    def any_unread(self) -> bool:
        """Return whether a spout that has ended has input beyond its positions. The positions do not move."""
        is_gone = False
        try:
            standing, is_gone = self._recalled(), True
            listed, is_gone = self._list(), False
            return any(self._has_unread(name, standing) for name in listed)
        except TransientError:
            raise
        except ConnectorError as error:
            _log.warning("The job has finished, and its input is no longer as it was read. %s", error)
            return not is_gone  # Input that has changed is new. Input that can no longer be listed is not.

    def close(self, name: str) -> None:
        reader = self.open.pop(name)
        with self.blame:
            reader.partition.close()

    def close_all(self) -> None:
        """Close every partition, even if some fail. The error is that of the failed partition that was opened first."""
        with ExitStack() as stack:
            for name in list(self.open):
                stack.callback(self.close, name)

    def _recalled(self) -> Standing:
        with self.blame:
            standing = {name: (position, name in self._finished) for name, position in self._positions.items()}
            return self._spout.restore_positions(standing)

    def _has_unread(self, name: str, standing: Standing) -> bool:
        position = standing[name][0] if name in standing else self._first_position(name)
        with self.blame:
            partition = self._spout.open(name, position)
            try:
                # A poll never waits, so a partition that fetches in the background may need some time to tell.
                deadline = time.monotonic() + _PROBE_SECONDS
                while not (partition.lag() or partition.finished()):
                    if (polled := partition.poll(_PROBE_BYTES)) is not None and getattr(polled, "num_rows", 1) > 0:
                        return True
                    if partition.caught_up():
                        return False
                    if time.monotonic() > deadline:
                        raise TransientError(
                            f"partition {name} did not say within {_PROBE_SECONDS} s if it has new rows."
                        )
                    time.sleep(_PROBE_PAUSE_SECONDS)
                return bool(partition.lag())
            finally:
                partition.close()

    def _list(self) -> list[str]:
        with self.blame:
            names = list(self._spout.partitions())
            if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
                raise BoltError(f"partitions() must give strings that differ, not {names}.")
        return names

    def _origin(self, name: str) -> Position | None:
        """Return where to begin a partition that is found as the run starts. None leaves that to the spout."""
        return self._first_position(name) if self._has_run else None

    def _first_position(self, name: str) -> Position | None:
        with self.blame:
            return self._spout.first_position(name)


def _through_json(position: Position | None) -> Position:
    try:
        return json.loads(json.dumps(position, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise BoltError(f"position() must give a value that JSON can hold: {error}.") from None
