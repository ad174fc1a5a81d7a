"""The sending end of an exchange on one worker, which all of a stage's tasks there share."""

from collections import deque
from collections.abc import Callable, Sequence

from streamgpu.core.time import BEFORE_ALL_US
from streamgpu.runtime.exchange.channel import (
    Barrier,
    Data,
    Lock,
    OutputChannel,
    Room,
    TaskRanges,
    Watermark,
    put_shares,
    put_signal,
)

_Held = tuple[Data, TaskRanges] | Watermark | Barrier


class Outlet:
    """A channel to each receiver of an exchange, shared by several senders.

    It merges the senders' watermarks and aligns their barriers once, where each receiver would otherwise do so for
    every sender. What a sender puts in behind a barrier is held back until all senders have reached that barrier.
    """

    def __init__(self, channels: Sequence[OutputChannel], room: Room, senders: int, lock: Lock, leads: bool) -> None:
        """If the last sender `leads`, it has the stage's watermark, and the others only hold that back for their rows.

        So it is in a spout's stage, where the last sender is the `ReorderBuffer`.
        """
        self.channels = channels
        self.senders = senders
        self._room, self._lock, self._leads = room, lock, leads
        self._times_us = [BEFORE_ALL_US] * senders
        self._sent_us = self._latest_us = BEFORE_ALL_US
        self._read_at = 0.0
        self._held: dict[int, deque[_Held]] = {}
        """For each sender that has reached the barrier: what it has put in since."""
        self._has_sent = [False] * senders
        """Whether each sender has put in a batch since its last barrier."""
        self._waiting: set[int] = set()
        """The senders that have a batch held back."""

    @property
    def full(self) -> bool:
        return bool(self._room.full)

    def watch(self) -> Callable[[], bool]:
        """Return a function that says whether the receivers have kept up since it was last called."""
        room, seen = self._room, self._room.stalls

        def kept_up() -> bool:
            nonlocal seen
            before, seen = seen, room.stalls
            return seen == before and not room.full

        return kept_up

    def blocks(self, sender: int) -> bool:
        """Return whether a sender must pause.

        One that has sent nothing since its barrier goes on, however full the others have made the channels. Their
        receivers may be waiting for that same barrier, on a path through another of its exchanges.
        """
        return sender in self._waiting or (self._has_sent[sender] and bool(self._room.full))

    def overrun_bytes(self, sender: int) -> int:
        """Return how far the channels are past their limits, with what is held back for this sender."""
        with self._lock:
            held = sum(each[0].nbytes for each in self._held.get(sender, ()) if isinstance(each, tuple))
        return held + sum(max(channel.nbytes - channel.limit_bytes, 0) for channel in self.channels)

    def put(self, sender: int, message: _Held) -> None:
        """Send a batch's ranges to their tasks, or a signal to all."""
        with self._lock:
            self._put(sender, message)
            if isinstance(message, Watermark):
                self._send_watermark(min(self._times_us))
            elif isinstance(message, Barrier):
                while len(self._held) == self.senders:
                    self._release()

    def _put(self, sender: int, message: _Held) -> None:
        if sender in self._held:
            held = self._held[sender]
            if isinstance(message, tuple):
                self._waiting.add(sender)
            elif isinstance(message, Watermark) and held and isinstance(held[-1], Watermark):
                held.pop()
            held.append(message)
        elif isinstance(message, tuple):
            self._has_sent[sender] = True
            put_shares(self.channels, *message)
        elif isinstance(message, Watermark):
            self._times_us[sender] = message.time_us
            self._latest_us = max(self._latest_us, message.latest_us)
            self._read_at = message.read_at or self._read_at
        else:
            self._barrier, self._held[sender], self._has_sent[sender] = message, deque(), False

    def _release(self) -> None:
        if self._leads:  # The other senders have flushed, so they hold nothing back.
            self._send_watermark(self._times_us[-1])
        put_signal(self.channels, self._barrier)
        held, waiting, self._held, self._waiting = self._held, self._waiting, {}, set()
        for sender, messages in held.items():
            for message in messages:
                self._put(sender, message)
        self._send_watermark(min(self._times_us))
        if waiting:
            self._room.wake_senders()

    def _send_watermark(self, time_us: int) -> None:
        if time_us > self._sent_us:
            self._sent_us = time_us
            put_signal(self.channels, Watermark(time_us, self._latest_us, self._read_at))
