"""What the tasks of one spout share: its partitions, the order of their chunks, and the coordinator's orders."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import pyarrow as pa

from streamgpu.checkpoints.model import SpoutState
from streamgpu.columns.types import leaves
from streamgpu.core.blame import Blame
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, SECOND_US
from streamgpu.devices.registry import get_device
from streamgpu.formats.base import Chunk, DecodingSpout
from streamgpu.planner.graph import Port, Read
from streamgpu.planner.plan import Stage
from streamgpu.runtime.channel import Barrier, Watermark
from streamgpu.runtime.pace import Pace
from streamgpu.runtime.partitions import Partitions, Reader
from streamgpu.runtime.poller import Poller
from streamgpu.runtime.sequencer import Cut, Entry, Sequencer
from streamgpu.runtime.task import WHEN_WOKEN, Surroundings
from streamgpu.runtime.timeline import Timeline

_END = Watermark(AFTER_ALL_US)


@dataclass
class Counts:
    """Each task keeps its own, so none needs a lock."""

    rows_read: int = 0
    rows_late: int = 0
    rows_rejected: int = 0
    rows_skipped: int = 0
    bytes_read: int = 0
    delay_needed_us: int = 0

    def rows(self) -> Counter[str]:
        return Counter({name: count for name, count in vars(self).items() if name.startswith("rows_")})


class Feed:
    def __init__(
        self,
        stage: Stage,
        around: Surroundings,
        restored: SpoutState | None,
        pace: Pace,
        latency_us: int,
        suspends: bool,
    ) -> None:
        """`restored` is None in a job's first run. `suspends` leaves the stream open at the end of its input."""
        assert isinstance(stage.head.step, Read)
        self.read = stage.head.step
        self.blame = Blame(str(stage.head))
        # A spout that is new to the job may be given a watermark, but begins at its own start.
        has_run = around.restored is not None and stage.name in around.restored.header.spouts
        self.partitions = Partitions(self.read.spout, self.blame, restored.partitions if restored and has_run else None)
        self._around = around
        self._pace = pace
        self._suspends = suspends
        self._restored = restored or SpoutState(BEFORE_ALL_US, {})
        self._timeline = Timeline(self.read.time.max_delay_us if self.read.time else None, self._restored, suspends)
        self.poller = Poller(
            self.read,
            Port(stage.head).schema,
            self.partitions,
            self.blame,
            self._timeline.largest_us.get,
            pace,
            self._put,
            latency_us / SECOND_US,
            get_device(stage.device).batch_bytes,
        )
        if isinstance(self.read.spout, DecodingSpout):
            self.poller.limit_columns(sum(1 for field in stage.decoded or () for _ in leaves(field.type)))
        self._lock = threading.Lock()
        self._orders: deque[Watermark | Barrier] = deque()
        self._wakers: Sequence[Callable[[], None]] = ()
        self.total_bytes: int | None = None
        self.checked_unit = self.has_unread_input = self._closing = False
        self.ended = self.exhausted = self._restored.watermark_us == AFTER_ALL_US
        """Whether its last watermark has been sent; whether it has nothing more to read."""

    @property
    def watermark_us(self) -> int:
        return self._timeline.watermark_us

    @property
    def state_at_barrier(self) -> SpoutState:
        return self.sequencer.state_at_barrier

    def start(self, wakers: Sequence[Callable[[], None]]) -> None:
        spout, self._wakers = self.read.spout, wakers
        # A built-in spout's position knows its own line number.
        spans = {} if isinstance(spout, DecodingSpout) else {n: s.span for n, s in self._restored.partitions.items()}
        self.sequencer = Sequencer(self._timeline, spans, self._pace, wakers)
        self.sequencer.restore_places(self._restored)
        if self.watermark_us > BEFORE_ALL_US:
            self._orders.append(Watermark(self.watermark_us))
        if self.ended:
            self.has_unread_input = self.partitions.any_unread()
            return
        for name in self.partitions.start():
            self._timeline.join(name)
            self.sequencer.place(name)
        self.poller.start(self._around.clocks.monotonic())
        if isinstance(spout, DecodingSpout) and not self._restored.partitions:
            with self.blame:
                self.total_bytes = spout.total_bytes()

    def drain(self) -> None:
        """End the stream after what has been read so far."""
        self._order(_END)

    def cut(self, barrier: Barrier) -> None:
        self._order(barrier)

    def committed(self, topology: str, state: SpoutState) -> None:
        positions = {name: each.position for name, each in state.partitions.items() if each.position is not None}
        with self.blame:
            self.read.spout.committed(topology, positions)

    def poll(self) -> tuple[int, Reader, Chunk | pa.RecordBatch] | float:
        """Return a chunk and its place in the sequence, or else the time at which to ask again."""
        with self._lock:
            while self._orders:
                self._obey(self._orders.popleft())
            if self.exhausted or self.ended or self._closing:
                return WHEN_WOKEN
            if not (self._around.ledger.reading and self.sequencer.has_room):
                return WHEN_WOKEN
            if (polled := self.poller.poll(self._around.clocks.monotonic)) is not None:
                return self.sequencer.issue(), *polled
            if not self.poller.exhausted:
                return self.poller.next_poll_at
            self.poller.leave_pace()
            if not self._suspends:
                self._obey(_END)
            self.exhausted = True
        self._around.ledger.arrive("exhausted")
        return WHEN_WOKEN

    def close(self, reader: Reader) -> None:
        with self._lock:
            self.partitions.close(reader)

    def _order(self, order: Watermark | Barrier) -> None:
        self._orders.append(order)
        for wake in self._wakers:
            wake()

    def _obey(self, order: Watermark | Barrier) -> None:
        if isinstance(order, Watermark):
            self.ended = self.ended or order == _END
            self._put(order)
            return
        self._closing = order.last
        positions = self.partitions.positions()
        if self._around.job_id is not None:
            positions = {name: (self.partitions.stored(at), done) for name, (at, done) in positions.items()}
        self._put(Cut(order, positions, order.last and self.exhausted))

    def _put(self, entry: Entry) -> None:
        self.sequencer.arrive(self.sequencer.issue(), entry)
