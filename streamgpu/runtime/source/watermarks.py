"""Where a spout's watermark is computed: see `WatermarkTracker.advance`.

Downstream, a task's watermark is the least of its channels' watermarks, which `InputGate` takes.
"""

from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Literal

from streamgpu.checkpoints.model import LeapRun, SpoutState
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, SECOND_US
from streamgpu.operators.event_time import EventTime
from streamgpu.runtime.exchange.channel import Watermark

RESTORED = "was restored from the checkpoint"
"""A cause: what moved time, for messages about late rows. Every cause completes the phrase "a watermark that"."""
_MIN_LEAD_US = 10 * SECOND_US
"""A partition may be read this far ahead of the slowest partition, or `max_delay` ahead if that is more."""


@dataclass(frozen=True, slots=True)
class PartitionEvent:
    """A change in a partition's status, between two chunks. A partition that was idle joins again with its next row."""

    kind: Literal["joined", "idle", "finished", "gone"]
    name: str


@dataclass(frozen=True, slots=True)
class Silence:
    """The event that every partition is idle, and that the last row was read this long ago."""

    quiet_us: int


@dataclass(frozen=True)
class RemoteWatermark:
    """The event that tells how far the same spout has got on other workers."""

    watermark_us: int
    """The least among the workers whose partitions hold it back, or `BEFORE_ALL_US` if there are no such workers."""
    latest_us: int


TimeEvent = PartitionEvent | Silence | RemoteWatermark | Watermark
"""What can move a watermark, besides rows. A `Watermark` sets it outright."""


class WatermarkAlignment:
    """The progress in event time of a group of spouts whose rows meet in a stateful bolt, as one worker knows it.

    Rows that are read far ahead of the rest only pile up as state, so a partition that leads is paused. A member is a
    spout on this worker or on another. Each member writes only its own entries, so there is no lock.
    """

    def __init__(self) -> None:
        self._behind_us: dict[Hashable, int] = {}
        self._watermarks_us: dict[Hashable, int] = {}

    def report_backlog(self, member: Hashable, behind_us: int) -> None:
        """Record the time of the member's slowest partition that has a backlog."""
        self._behind_us[member] = behind_us

    def report_watermark(self, member: Hashable, watermark_us: int) -> None:
        self._watermarks_us[member] = watermark_us

    def remove(self, member: Hashable) -> None:
        self._behind_us.pop(member, None)
        self._watermarks_us.pop(member, None)

    def slowest_us(self) -> int:
        return min([AFTER_ALL_US, *self._behind_us.values()])

    def others_us(self, member: Hashable) -> int:
        """Return the least watermark of the other members that have a watermark and have not ended."""
        others = (time_us for key, time_us in list(self._watermarks_us.items()) if key is not member)
        return min((time_us for time_us in others if BEFORE_ALL_US < time_us < AFTER_ALL_US), default=BEFORE_ALL_US)


class WatermarkTracker:
    """The watermark of one spout on one worker, and the event time of each of its partitions there.

    A partition's time is the largest event time that it has given. The watermark is the least time among the partitions
    that hold it back, less `max_delay`. The `ReorderBuffer` feeds the tracker in reading order, so the order in which
    chunks finish decoding cannot change the result.
    """

    def __init__(self, time: EventTime | None, alignment: WatermarkAlignment, suspends: bool) -> None:
        """`suspends` is whether a later run will read on from the end of this run's input."""
        self._max_delay_us = time.max_delay_us if time else None
        self._alignment = alignment
        self._suspends = suspends
        self._holding: dict[str, int] = {}
        """The time of each partition that holds the watermark back: those that are neither idle nor finished."""
        self._cause = RESTORED
        """What last moved the watermark."""
        self.behind_us = AFTER_ALL_US
        """The time of the slowest partition that has a backlog."""
        self.restore(SpoutState(BEFORE_ALL_US, {}))

    def restore(self, state: SpoutState) -> None:
        self._largest_us = {name: each.largest_us for name, each in state.partitions.items()}
        self._leaps = {name: each.leaps for name, each in state.partitions.items()}
        self._active = {name for name, each in state.partitions.items() if each.active}
        self._causes = dict.fromkeys(state.partitions, RESTORED)
        """What moved a partition's time, unless that was a row of its own in this run."""
        self._resumed_us = state.watermark_us + (self._max_delay_us or 0)
        """How far silence had moved time on in an earlier run."""
        self.latest_us = max(self._largest_us.values(), default=BEFORE_ALL_US)
        """The largest event time that the spout has read."""
        self._set(state.watermark_us)

    def reassign(self, whole: SpoutState, ours: Collection[str], new: Collection[str]) -> None:
        """Track the partitions `ours` after a rescale. The watermark may fall, to that of the `whole` spout."""
        for name in self._largest_us.keys() - ours:
            self._forget(name)
        self._set(whole.watermark_us)
        self.latest_us = max([self.latest_us, *(state.largest_us for state in whole.partitions.values())])
        for name in new:
            state = whole.partitions[name]
            self._largest_us[name], self._leaps[name] = state.largest_us, state.leaps
            if state.active:
                self._active.add(name)
            if self.watermark_us < AFTER_ALL_US and (not state.finished or (self._suspends and state.active)):
                self.join(name)

    def close(self) -> None:
        self._alignment.remove(self)

    @property
    def is_held_back(self) -> bool:
        return bool(self._holding)

    def slowest_partition(self) -> tuple[str, int] | None:
        """Return the partition that holds the watermark where it is, and its time. Any thread may ask."""
        return min(dict(self._holding).items(), key=lambda each: each[1], default=None)

    def time_us(self, partition: str) -> int:
        return self._largest_us.get(partition, BEFORE_ALL_US)

    def cause(self, partition: str) -> str:
        return self._causes.get(partition) or moved_by(partition)

    def leaps(self, partition: str) -> LeapRun | None:
        return self._leaps.get(partition)

    def is_active(self, partition: str) -> bool:
        """Return whether the partition has given rows since the job last reached the end of its input."""
        return partition in self._active

    def align(self, backlogged: Iterable[str]) -> int:
        """Report the partitions that have a backlog. Return the time beyond which a partition must pause for others."""
        if self._max_delay_us is None:
            return AFTER_ALL_US
        self.behind_us = min([AFTER_ALL_US, *map(self.time_us, backlogged)])
        self._alignment.report_backlog(self, self.behind_us)
        return self._alignment.slowest_us() + max(self._max_delay_us, _MIN_LEAD_US)

    def join(self, partition: str) -> int:
        """Let a partition hold the watermark back, and return its time. A new or idle one starts from the watermark."""
        if partition not in self._holding:
            largest_us, least_us = self.time_us(partition), self.watermark_us + (self._max_delay_us or 0)
            if self._max_delay_us is not None and self.watermark_us > BEFORE_ALL_US and least_us > largest_us:
                largest_us, self._causes[partition] = least_us, self._cause
            self._holding[partition] = self._largest_us[partition] = largest_us
        return self._holding[partition]

    def on_rows(self, partition: str, largest_us: int, leaps: LeapRun | None) -> None:
        """Take a chunk that has a row with a time. `largest_us` leaves out its leaps, unless they were believed."""
        self._leaps[partition] = leaps
        if largest_us > self._holding[partition]:
            self._causes.pop(partition, None)
            self._holding[partition] = self._largest_us[partition] = largest_us
        if largest_us > BEFORE_ALL_US:
            self._active.add(partition)
            self.latest_us = max(self.latest_us, largest_us)

    def on_event(self, event: TimeEvent) -> Watermark | None:
        """Return the watermark to send, if the event has moved it."""
        match event:
            case Watermark(time_us):
                self._set(time_us)
                return Watermark(time_us, self.latest_us)
            case Silence(quiet_us):
                return self._advance_in_silence(quiet_us)
            case RemoteWatermark(watermark_us, latest_us):
                self.latest_us = max(self.latest_us, latest_us)
                cause = "the spout's partitions on other workers had moved"
                return None if self._holding else self._rise_to(watermark_us, cause)
            case PartitionEvent("joined", name):
                self.join(name)
            case PartitionEvent("gone", name):
                self._forget(name)
            # If the next run will read on, a finished partition that gave rows in this run is likely to give more.
            case PartitionEvent(kind, name) if kind == "idle" or not (self._suspends and name in self._active):
                self._holding.pop(name, None)
        return self.advance()

    def advance(self, read_at: float = 0.0) -> Watermark | None:
        """Compute the watermark from the partitions' times, and return it if it has risen."""
        # With no new rows, how far it rose before a suspension would depend on the order in which partitions ended.
        if self._max_delay_us is None or not self._holding or (self._suspends and not self._active):
            return None
        slowest = min(self._holding, key=self._holding.__getitem__)
        return self._rise_to(self._holding[slowest] - self._max_delay_us, self.cause(slowest), read_at)

    def _advance_in_silence(self, quiet_us: int) -> Watermark | None:
        """With every partition idle, time moves on with the clock. A spout that has had no row follows other spouts."""
        if self._max_delay_us is None or self._holding:
            return None
        if self.latest_us > BEFORE_ALL_US:
            watermark_us = max(self.latest_us, self._resumed_us) + quiet_us - self._max_delay_us
        else:
            watermark_us = self._alignment.others_us(self)
        return self._rise_to(watermark_us, "idle_timeout had moved while every partition was silent")

    def _rise_to(self, watermark_us: int, cause: str, read_at: float = 0.0) -> Watermark | None:
        if not self.watermark_us < watermark_us < AFTER_ALL_US:
            return None
        self._cause = cause
        self._set(watermark_us)
        return Watermark(watermark_us, read_at=read_at)

    def _set(self, watermark_us: int) -> None:
        self.watermark_us = watermark_us
        self._alignment.report_watermark(self, watermark_us)

    def _forget(self, partition: str) -> None:
        for known in (self._holding, self._largest_us, self._leaps, self._causes):
            known.pop(partition, None)
        self._active.discard(partition)


def moved_by(partition: str) -> str:
    """Return the ordinary cause. See `RESTORED`."""
    return f"a row of partition {partition} had moved"
