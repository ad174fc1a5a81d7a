"""The cheap serial step of reading. Chunks are decoded in any order, and pass through here in reading order."""

import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from streamgpu.checkpoints.model import PartitionState, SpoutState
from streamgpu.core.spout import Standing
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US
from streamgpu.operators.event_time import EventTime
from streamgpu.planner.plan import Exchange
from streamgpu.runtime.exchange.channel import Barrier, Wake, Watermark
from streamgpu.runtime.exchange.outlet import Outlet
from streamgpu.runtime.exchange.partitioner import PendingOutput, carries
from streamgpu.runtime.source.decoder import DecodedChunk
from streamgpu.runtime.source.watermarks import PartitionEvent, TimeEvent, WatermarkTracker

_LEAST_SPARE_CHUNKS, _SPARE_SHARE = 4, 4


@dataclass(frozen=True)
class LeapCheck:
    """A request that the task which decoded a chunk follow its leaps. The sequence waits for `ReorderBuffer.resume`."""

    chunk: DecodedChunk


@dataclass(frozen=True)
class BarrierPositions:
    """A barrier, with the partitions' positions at the moment when it was put in the sequence."""

    barrier: Barrier
    positions: Standing
    at_end: bool


Entry = DecodedChunk | TimeEvent | BarrierPositions
Queued = DecodedChunk | LeapCheck | PartitionEvent | Barrier
"""What a task is given to do. A `PartitionEvent` names a finished partition, for the task to close."""


class RowOffsets:
    """A count of what each partition has given, from which rows get their line numbers and their order."""

    def __init__(self, restores_spans: bool) -> None:
        """A built-in spout's position knows its own line number, so its spans are not restored."""
        self._restores_spans = restores_spans
        self._next_rank = self._rows = 0
        self._spans: dict[str, int] = {}
        self._places: dict[str, tuple[int, int]] = {}
        """Each partition's rank, and the offset of its next row."""

    def restore(self, ours: Mapping[str, PartitionState], every: Mapping[str, PartitionState]) -> None:
        """Take the counts of partitions that are about to be opened here. New ones rank after `every` partition."""
        self._spans |= {name: state.span if self._restores_spans else 0 for name, state in ours.items()}
        self._places |= {name: state.place for name, state in ours.items() if state.place}
        self._next_rank = max([self._next_rank, *(state.place[0] + 1 for state in every.values() if state.place)])

    def snapshot(self, name: str) -> tuple[int, tuple[int, int] | None]:
        return self._spans.get(name, 0), self._places.get(name)

    def rank(self, name: str) -> tuple[int, int]:
        """Rank a partition, in the order that partitions were first listed. Return its rank and its next offset."""
        if name not in self._places:
            self._places[name] = self._next_rank, 0
            self._next_rank += 1
        return self._places[name]

    def count(self, chunk: DecodedChunk) -> None:
        """Tell a chunk what came before it, and add it to the counts."""
        name, rows = chunk.partition, chunk.decoded.batch.rows
        chunk.rows_before, chunk.span_before = self._rows, self._spans.get(name, 0)
        rank, offset = chunk.place = self.rank(name)
        self._spans[name], self._places[name] = chunk.span_before + chunk.decoded.span, (rank, offset + rows)
        self._rows += rows

    def forget(self, name: str) -> None:
        self._spans.pop(name, None)
        self._places.pop(name, None)


class ReorderBuffer:
    """The sequence of one spout's chunks, events and barriers on one worker, for one epoch.

    An entry gets its number when it is read, and the buffer restores that order twice. After decoding, it passes the
    entries to the `WatermarkTracker`, and queues each chunk for its task and each barrier for every task. After the
    stage's bolts, it sends their output on the ordered exchanges, and the watermark on all exchanges.

    A task that keeps rows in a partial aggregate puts a hold on the watermark, at the end of their first pane. Only
    such a task is given a watermark, and only once that has passed its hold. So the other tasks cost a chunk nothing.

    A chunk that is decoded in parts holds the sequence until its last part. A chunk with too much output to keep waits
    until it is the earliest, and then sends that output as it is made.
    """

    def __init__(
        self,
        time: EventTime | None,
        watermarks: WatermarkTracker,
        offsets: RowOffsets,
        wakers: Sequence[Wake],
        outlets: Mapping[Exchange, Outlet],
    ) -> None:
        self._time = time
        self._watermarks = watermarks
        self._offsets = offsets
        self._wakers = wakers
        self._outlets = list(outlets.values())
        self._timed = {each: outlet for each, outlet in outlets.items() if carries(each, Watermark(BEFORE_ALL_US))}
        """The outlets that carry watermarks."""
        self._ordered = [outlet for exchange, outlet in outlets.items() if exchange.ordered]
        # A chunk for each task, and some more so that tasks go on past a slow chunk. Each may keep ten megabytes.
        self._most_in_flight = len(wakers) + max(min(len(wakers), _LEAST_SPARE_CHUNKS), len(wakers) // _SPARE_SHARE)
        self._holds_us = [BEFORE_ALL_US] * len(wakers)
        self.watermark = Watermark(BEFORE_ALL_US)
        """The watermark after the chunks that have been sent. No task has an earlier row still to process."""
        self._lock = threading.Lock()
        self._arrived: dict[int, Entry] = {}
        self._unsent: dict[int, tuple[PendingOutput, Watermark | Barrier | None]] = {}
        self._issued = self._sequenced = self._sent = 0
        self._blocked = False
        """Whether the sequence waits for a `LeapCheck`, or has stopped at a fatal chunk."""
        self._awaits_turn = False
        """Whether a task waits for earlier chunks to be sent."""
        self.queues: list[deque[Queued]] = [deque() for _ in wakers]
        """One for each task."""
        self._given: set[int] = set()
        """The tasks that have been given something, and have yet to be woken."""
        self.state_at_barrier: SpoutState

    @property
    def has_room(self) -> bool:
        """Whether few enough chunks are in flight for another to be read."""
        return self._issued - self._sent <= self._most_in_flight

    @property
    def is_backpressured(self) -> bool:
        return any(outlet.full for outlet in self._ordered)

    def issue(self) -> int:
        """Return the next number in the sequence. The caller holds the lock under which partitions are polled."""
        self._issued += 1
        return self._issued - 1

    def put(self, number: int, entry: Entry) -> None:
        with self._lock:
            self._arrived[number] = entry
            self._advance()
            self._wake_given(entry.task if isinstance(entry, DecodedChunk) else None)

    def resume(self) -> None:
        """Go on after a `LeapCheck`."""
        with self._lock:
            self._blocked = False
            self._advance()
            self._wake_given(None)

    def hold(self, task: int, time_us: int) -> None:
        """Keep the watermark at or before this time for a task, and wake the task when the watermark would pass it."""
        if time_us != self._holds_us[task]:
            self._holds_us[task], hold = time_us, Watermark(time_us)
            for exchange, outlet in self._timed.items():
                if not exchange.ordered:
                    outlet.put(task, hold)

    def is_held_by(self, task: int) -> bool:
        return self.watermark.time_us > self._holds_us[task]

    def release(self, chunk: DecodedChunk, output: PendingOutput) -> None:
        """Send a chunk's output on the ordered exchanges, once the output of every earlier chunk has been sent."""
        with self._lock:
            self._send(chunk.number, output, chunk.watermark)

    def send_early(self, chunk: DecodedChunk, output: PendingOutput, watermark: Watermark | None = None) -> bool:
        """Send some of a chunk's output if it is that chunk's turn and the channels have room. Return whether it did.

        Otherwise the tasks are woken when it is worth trying again.
        """
        with self._lock:
            if self._ordered and self._sent != chunk.number:
                self._awaits_turn = True
                return False
            if self.is_backpressured:
                return False
            self._put_in_channels(output, watermark if self._sent == chunk.number else None)
            return True

    def _advance(self) -> None:
        while self._sequenced in self._arrived and not self._blocked:
            entry = self._arrived[self._sequenced]
            if not isinstance(entry, DecodedChunk):
                signal = self._pass_barrier(entry) if isinstance(entry, BarrierPositions) else self._pass_event(entry)
                self._send(self._sequenced, [], signal)
                if isinstance(signal, Barrier):
                    for task in range(len(self.queues)):
                        self._give(task, signal)
            elif self._needs_leap_check(entry):
                self._blocked = True
                self._give(entry.task, LeapCheck(entry))
                return
            else:
                self._pass_chunk(entry)
            del self._arrived[self._sequenced]
            self._sequenced += not (isinstance(entry, DecodedChunk) and entry.decoded.rest)

    def _needs_leap_check(self, chunk: DecodedChunk) -> bool:
        """Tell a chunk its partition's time, unless it has been checked already. Return whether it may hold a leap."""
        name, times, watermarks = chunk.partition, chunk.times, self._watermarks
        if times is not None and times.largest_before is not None:
            return False
        chunk.prior_us, chunk.cause = watermarks.join(name), watermarks.cause(name)
        if times is None or self._time is None or not self._time.may_leap(times, chunk.prior_us, chunk.now_us):
            return False
        chunk.leaps = watermarks.leaps(name)
        return True

    def _pass_chunk(self, chunk: DecodedChunk) -> None:
        self._offsets.count(chunk)
        if chunk.times is not None and chunk.times.smallest_us < AFTER_ALL_US:
            self._watermarks.on_rows(chunk.partition, chunk.times.largest_us, chunk.leaps)
        self._blocked = chunk.fatal
        chunk.watermark = None if chunk.fatal else self._watermarks.advance(chunk.read_at)
        self._give(chunk.task, chunk)

    def _pass_event(self, event: TimeEvent) -> Watermark | None:
        if isinstance(event, PartitionEvent):
            (self._offsets.forget if event.kind == "gone" else self._offsets.rank)(event.name)
            if event.kind == "finished":
                self._give(0, event)
        return self._watermarks.on_event(event)

    def _pass_barrier(self, entry: BarrierPositions) -> Barrier:
        watermarks, partitions = self._watermarks, {}
        for name, (position, finished) in entry.positions.items():
            (span, place), active = self._offsets.snapshot(name), watermarks.is_active(name) and not entry.at_end
            partitions[name] = PartitionState(
                position, watermarks.time_us(name), span, finished, active, place, watermarks.leaps(name)
            )
        self.state_at_barrier = SpoutState(watermarks.watermark_us, partitions)
        return entry.barrier

    def _give(self, task: int, queued: Queued) -> None:
        self.queues[task].append(queued)
        self._given.add(task)

    def _wake_given(self, caller: int | None) -> None:
        while self._given:
            if (task := self._given.pop()) != caller:
                self._wakers[task]()

    def _send(self, number: int, output: PendingOutput, signal: Watermark | Barrier | None) -> None:
        self._unsent[number], had_room, first = (output, signal), self.has_room, self._sent
        while self._sent in self._unsent:
            self._put_in_channels(*self._unsent.pop(self._sent))
            self._sent += 1
        if self._sent > first and (self._awaits_turn or not had_room):
            self._awaits_turn = False
            for wake in self._wakers:
                wake()

    def _put_in_channels(self, output: PendingOutput, signal: Watermark | Barrier | None) -> None:
        for outlet, data, ranges in output:
            outlet.put(0, (data, ranges))
        if signal is None:
            return
        for outlet in self._timed.values() if isinstance(signal, Watermark) else self._outlets:
            outlet.put(outlet.senders - 1, signal)
        if isinstance(signal, Watermark):
            self.watermark = signal
            for task, hold_us in enumerate(self._holds_us):
                if hold_us < signal.time_us:
                    self._wakers[task]()
