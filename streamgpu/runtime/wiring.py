"""Makes one epoch's channels on one worker. Every epoch has new ones, so a watermark may start lower in it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from streamgpu.core.time import AFTER_ALL_US
from streamgpu.planner.plan import Exchange, Plan, Stage
from streamgpu.runtime.channel import Channel, Inbox, Outgoing
from streamgpu.runtime.fleet import Send
from streamgpu.runtime.layout import Layout, Seat
from streamgpu.runtime.messages import ChannelId, Credit
from streamgpu.runtime.remote_channel import RemoteChannel
from streamgpu.runtime.routing import Route

Wake = Callable[[], None]


@dataclass
class Wires:
    """One task's, for one epoch."""

    layout: Layout
    inbox: Inbox
    routes: dict[Exchange, Route] = field(default_factory=dict)


class Wiring:
    def __init__(self, plan: Plan, layout: Layout, worker: str, wakers: Mapping[int, Wake], send: Send) -> None:
        """`wakers` has each seat on this worker."""
        self._layout = layout
        self._worker = worker
        self._wakers = wakers
        self._send = send
        self.wires = {seat: Wires(layout, Inbox(wake)) for seat, wake in wakers.items()}
        self.incoming: dict[ChannelId, Channel] = {}
        """From other workers."""
        self.outgoing: dict[ChannelId, RemoteChannel] = {}
        every = [(stage, each) for stage in plan.stages for each in stage.walk() if isinstance(each, Exchange)]
        for number, (stage, exchange) in enumerate(every):
            self._connect(number, stage, exchange)

    def _connect(self, number: int, stage: Stage, exchange: Exchange) -> None:
        layout, to = self._layout, self._layout.stages[exchange.to.name]
        # The tasks that put their output back in order share their channels.
        senders: dict[int | str, list[Seat]] = {}
        for seat in layout.stages[stage.name].seats:
            senders.setdefault(seat.slot.worker if exchange.ordered else seat.id, []).append(seat)
        for key, seats in senders.items():
            ends = [self._channel((layout.epoch, number, key, each.id), exchange, seats, each) for each in to.seats]
            if seats[0].slot.worker != self._worker:
                continue
            channels = [end for end in ends if end is not None]
            distances = [layout.distance(self._worker, each.slot.worker) for each in to.seats]
            for seat in seats:
                resident = [each.slot == seat.slot and not exchange.to.takes_arrow for each in to.seats]
                self.wires[seat.id].routes[exchange] = Route(to, channels, distances, resident)

    def _channel(self, id: ChannelId, exchange: Exchange, senders: Sequence[Seat], to: Seat) -> Outgoing | None:
        """Make the ends that are on this worker, and return the sending one if it is."""
        source = senders[0].slot.worker
        wakers = [self._wakers[seat.id] for seat in senders] if source == self._worker else []
        if to.slot.worker == self._worker:
            channel = self.wires[to.id].inbox.connect(exchange.input, wakers)
            if exchange.is_timeless:
                channel.watermark_us = AFTER_ALL_US
            if wakers:
                return channel
            channel.credit = functools.partial(self._credit, source, id)
            self.incoming[id] = channel
        elif wakers:
            self.outgoing[id] = RemoteChannel(id, to.slot.worker, self._send, wakers)
            return self.outgoing[id]
        return None

    def _credit(self, worker: str, id: ChannelId, nbytes: int, limit_bytes: int) -> None:
        self._send(worker, Credit(id, nbytes, limit_bytes))
