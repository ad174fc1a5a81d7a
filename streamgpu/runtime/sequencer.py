"""The cheap serial step of reading. Chunks are decoded in any order, and pass through here in the order read."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US
from streamgpu.formats.base import Decoded
from streamgpu.operators.event_time import Spread
from streamgpu.planner.plan import Exchange
from streamgpu.runtime.channel import Barrier, Channel, Watermark
from streamgpu.runtime.pipeline import Parcel, carries
from streamgpu.runtime.poller import Reader


@dataclass(slots=True)
class Ticket:
    """A decoded chunk. It stays with the task that decoded it, in whose cache or on whose lane it lies."""

    number: int
    task: int
    reader: Reader
    decoded: Decoded
    spread: Spread | None
    nbytes: int
    seconds: float
    fatal: bool
    """Whether it has a bad record with nowhere to go. Nothing after it is passed, so the first one is reported."""
    carried_us: int = BEFORE_ALL_US
    """Set in sequence: the largest time in the partition's earlier chunks."""
    first: int = 0
    """Set in sequence: the sum of their spans."""
    watermark: Watermark | None = None
    """Set in sequence, if the chunk moves the spout's watermark."""


Entry = Ticket | Reader | Watermark | Barrier
"""A reader stands for the end of its partition."""


class Sequencer:
    """Gives each task its tickets, and the spout's signals among them, in one order that all tasks share."""

    def __init__(self, partitions: Sequence[str], max_delay_us: int | None, wakers: Sequence[Callable[[], None]]):
        self._largest_us = dict.fromkeys(partitions, BEFORE_ALL_US)
        self._max_delay_us = max_delay_us
        self._wakers = wakers
        self._lock = threading.Lock()
        self._arrived: dict[int, Entry] = {}
        self._unsent: dict[int, tuple[Sequence[Parcel], Watermark | Barrier | None]] = {}
        self._ordered: dict[Exchange, Sequence[Channel]] = {}
        self._issued = self._sequenced = self._sent = 0
        self._stuck = False
        self.queues: list[deque[Entry]] = [deque() for _ in wakers]
        self.watermark_us = BEFORE_ALL_US

    def add_ordered(self, exchange: Exchange, channels: Sequence[Channel]) -> None:
        self._ordered[exchange] = channels

    @property
    def has_room(self) -> bool:
        """Whether another chunk may be read: few are in flight, and no ordered channel is full."""
        if self._issued - self._sent > 2 * len(self.queues):
            return False
        return not any(channel.full for channels in self._ordered.values() for channel in channels)

    def issue(self) -> int:
        """Return the next place in the sequence. Called under the lock that polling holds."""
        self._issued += 1
        return self._issued - 1

    def arrive(self, number: int, entry: Entry) -> None:
        with self._lock:
            self._arrived[number] = entry
            while self._sequenced in self._arrived and not self._stuck:
                self._sequence(self._sequenced, self._arrived.pop(self._sequenced))
                self._sequenced += 1
        self._wake_all()

    def release(self, ticket: Ticket, parcels: Sequence[Parcel]) -> None:
        """Send a chunk's output on the ordered exchanges, once that of every earlier chunk has been sent."""
        with self._lock:
            had_room = self._issued - self._sent <= 2 * len(self.queues)
            self._send(ticket.number, parcels, ticket.watermark)
        if not had_room:
            self._wake_all()

    def _sequence(self, number: int, entry: Entry) -> None:
        signal: Watermark | Barrier | None
        if isinstance(entry, Ticket):
            reader = entry.reader
            entry.carried_us, entry.first = reader.largest_us, reader.span
            reader.span += entry.decoded.span
            if entry.spread is not None:
                self._largest_us[reader.name] = reader.largest_us = max(reader.largest_us, entry.spread.largest_us)
            self.queues[entry.task].append(entry)
            self._stuck = entry.fatal
            signal = entry.watermark = None if entry.fatal else self._risen_watermark()
        else:
            if isinstance(entry, Reader):
                del self._largest_us[entry.name]
                self.queues[0].append(entry)
                signal = self._risen_watermark()
            else:
                signal = entry
            self._send(number, (), signal)
        if signal is not None:
            for queue in self.queues:
                queue.append(signal)

    def _risen_watermark(self) -> Watermark | None:
        if self._max_delay_us is None or not self._largest_us:
            return None
        watermark_us = min(self._largest_us.values()) - self._max_delay_us
        if not self.watermark_us < watermark_us < AFTER_ALL_US:
            return None
        self.watermark_us = watermark_us
        return Watermark(watermark_us)

    def _send(self, number: int, parcels: Sequence[Parcel], signal: Watermark | Barrier | None) -> None:
        self._unsent[number] = parcels, signal
        while self._sent in self._unsent:
            parcels, signal = self._unsent.pop(self._sent)
            self._sent += 1
            for channel, message in parcels:
                channel.put(message)
            for exchange, channels in self._ordered.items():
                for channel in channels if signal is not None and carries(exchange, signal) else ():
                    assert signal is not None
                    channel.put(signal)

    def _wake_all(self) -> None:
        for wake in self._wakers:
            wake()
