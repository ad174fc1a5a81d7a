"""Makes one epoch's channels on one worker. Every epoch has new channels, so a watermark may start lower in it."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from streamgpu.core.time import AFTER_ALL_US
from streamgpu.planner.logical import Read
from streamgpu.planner.plan import Exchange, Plan, Stage
from streamgpu.runtime.assignment import Assignment, Subtask
from streamgpu.runtime.exchange.channel import Channel, ChannelId, Credit, InputGate, RemoteChannel, Room, SendRemote
from streamgpu.runtime.exchange.outlet import Outlet
from streamgpu.runtime.exchange.partitioner import Route


class Wakeable(Protocol):
    """A task, as its channels see it."""

    def wake(self) -> None: ...

    def wake_soon(self, lingers: bool) -> None: ...


@dataclass
class TaskChannels:
    """One task's input and outputs for one epoch."""

    assignment: Assignment
    input_gate: InputGate
    routes: dict[Exchange, Route] = field(default_factory=dict)


class Wiring:
    """The ends of one epoch's channels that are on one worker."""

    def __init__(
        self, plan: Plan, assignment: Assignment, worker: str, tasks: Mapping[int, Wakeable], send: SendRemote
    ) -> None:
        """`tasks` are those on this worker, by subtask."""
        self._assignment = assignment
        self._worker = worker
        self._tasks = tasks
        self._send = send
        self._lock = lock = threading.Lock()
        """One for all the channels, so that a sender takes it once for a batch, and not once for each receiver."""
        self.tasks = {
            id: TaskChannels(assignment, InputGate(task.wake, task.wake_soon, lock)) for id, task in tasks.items()
        }
        self.incoming: dict[ChannelId, Channel] = {}
        """The channels from other workers."""
        self.outgoing: dict[ChannelId, RemoteChannel] = {}
        every = [(stage, each) for stage in plan.stages for each in stage.walk() if isinstance(each, Exchange)]
        for number, (stage, exchange) in enumerate(every):
            self._connect(number, stage, exchange)

    def _connect(self, number: int, stage: Stage, exchange: Exchange) -> None:
        assignment, to = self._assignment, self._assignment.stages[exchange.to.name]
        every, is_spout = assignment.stages[stage.name], isinstance(stage.head.step, Read)
        fragmented = exchange.fragments(len(every.subtasks), len(to.subtasks))
        for worker in every.workers:
            here = [each for each in every.subtasks if each.slot.worker == worker == self._worker]
            room = Room([self._tasks[each.id].wake for each in here])
            ends = [
                self._channel((assignment.epoch, number, worker, each.id), exchange, each, room, fragmented)
                for each in to.subtasks
            ]
            if not here:
                continue
            # A spout's `ReorderBuffer` is a sender too. On an ordered exchange it is the only one.
            channels, senders = [end for end in ends if end is not None], len(here) * (not exchange.ordered) + is_spout
            outlet = Outlet(channels, room, senders, self._lock, leads=is_spout)
            distances = [assignment.distance(worker, each.slot.worker) for each in to.subtasks]
            for sender, subtask in enumerate(here):
                resident = [each.slot == subtask.slot and not exchange.to.takes_arrow for each in to.subtasks]
                self.tasks[subtask.id].routes[exchange] = Route(to, outlet, sender, distances, resident)

    def _channel(
        self, id: ChannelId, exchange: Exchange, to: Subtask, room: Room, fragmented: bool
    ) -> Channel | RemoteChannel | None:
        """Make the ends of a channel that are on this worker. Return the sending end, if that is here."""
        source = id[2]
        if to.slot.worker == self._worker:
            channel = self.tasks[to.id].input_gate.connect(exchange.input, room, fragmented)
            if exchange.is_timeless:
                channel.watermark_us = AFTER_ALL_US
            if source == self._worker:
                return channel
            channel.credit = lambda nbytes, limit_bytes: self._send(source, Credit(id, nbytes, limit_bytes))
            self.incoming[id] = channel
        elif source == self._worker:
            self.outgoing[id] = RemoteChannel(id, to.slot.worker, self._send, room, self._lock)
            return self.outgoing[id]
        return None
