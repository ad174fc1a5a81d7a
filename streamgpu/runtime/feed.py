"""What the tasks of one spout share: its partitions, the order of their chunks, and its counts."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from streamgpu.core.blame import Blame
from streamgpu.core.time import AFTER_ALL_US, SECOND_US
from streamgpu.devices.registry import get_device
from streamgpu.formats.base import Chunk, DecodingSpout
from streamgpu.planner.graph import Port, Read
from streamgpu.planner.plan import Stage
from streamgpu.runtime.channel import Watermark
from streamgpu.runtime.poller import Poller, Reader
from streamgpu.runtime.sequencer import Sequencer


@dataclass
class Counts:
    """Each task keeps its own, so none needs a lock."""

    rows_read: int = 0
    rows_late: int = 0
    rows_rejected: int = 0
    rows_skipped: int = 0
    bytes_read: int = 0
    delay_needed_us: int = 0


class Feed:
    def __init__(self, stage: Stage, latency_us: int) -> None:
        assert isinstance(stage.head.step, Read)
        self.read = stage.head.step
        self.blame = Blame(str(stage.head))
        batch_bytes = get_device(stage.device).batch_bytes
        self.poller = Poller(self.read.spout, Port(stage.head).schema, self.blame, latency_us / SECOND_US, batch_bytes)
        self.total_bytes: int | None = None
        self.checked_unit = self.cut_short = False
        self._lock = threading.Lock()
        self._wakers: Sequence[Callable[[], None]] = ()
        self._running = stage.tasks
        self._stopping = self._ended = False

    def start(self, wakers: Sequence[Callable[[], None]]) -> None:
        self._wakers = wakers
        max_delay_us = self.read.time.max_delay_us if self.read.time else None
        self.sequencer = Sequencer(self.poller.start(), max_delay_us, wakers)
        if isinstance(self.read.spout, DecodingSpout):
            with self.blame:
                self.total_bytes = self.read.spout.total_bytes()

    def stop(self) -> None:
        """End the stream after what has been read so far."""
        self._stopping = True
        for wake in self._wakers:
            wake()

    def poll(self, clock: Callable[[], float]) -> tuple[int, Reader, Chunk | pa.RecordBatch] | float:
        """Return a chunk and its place in the sequence, or else the time at which to ask again."""
        sequencer = self.sequencer
        with self._lock:
            while not self._ended and sequencer.has_room:
                if self._stopping or self.poller.exhausted:
                    self._ended, self.cut_short = True, not self.poller.exhausted
                    sequencer.arrive(sequencer.issue(), Watermark(AFTER_ALL_US))
                elif (polled := self.poller.poll(clock)) is None:
                    return self.poller.next_poll_at
                elif polled.chunk is None:
                    sequencer.arrive(sequencer.issue(), polled.reader)
                else:
                    return sequencer.issue(), polled.reader, polled.chunk
        return float("inf")

    def close(self, reader: Reader) -> None:
        with self._lock:
            self.poller.close(reader)

    def leave(self) -> None:
        """The last task to leave closes the partitions, since until then one may be decoding from them."""
        with self._lock:
            self._running -= 1
            if self._running == 0:
                self.poller.close_all()
