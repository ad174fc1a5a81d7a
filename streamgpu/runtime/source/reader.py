"""What the tasks of one spout share on one worker."""

import copy
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from streamgpu.checkpoints.model import SpoutState
from streamgpu.columns.sizes import least_values
from streamgpu.core.blame import Blame
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, SECOND_US
from streamgpu.formats.base import Chunk, DecodingSpout
from streamgpu.planner.graph import Graph, Port
from streamgpu.planner.logical import Read
from streamgpu.planner.plan import Exchange, Stage
from streamgpu.runtime.assignment import Assignment
from streamgpu.runtime.exchange.channel import Barrier, Wake, Watermark
from streamgpu.runtime.exchange.outlet import Outlet
from streamgpu.runtime.messages import BoundaryReport, InjectBarrier, PositionTransfer, SourceExhausted, SourceProgress
from streamgpu.runtime.metrics.counters import SlowestPartition, SourceStatus, Stopwatch
from streamgpu.runtime.source.boundaries import BoundaryAlignment
from streamgpu.runtime.source.decoder import TimestampAssigner
from streamgpu.runtime.source.partitions import Partitions
from streamgpu.runtime.source.poller import PartitionPoller
from streamgpu.runtime.source.reorder_buffer import BarrierPositions, Entry, ReorderBuffer, RowOffsets
from streamgpu.runtime.source.sizer import BatchSizer
from streamgpu.runtime.source.watermarks import (
    PartitionEvent,
    RemoteWatermark,
    Silence,
    WatermarkAlignment,
    WatermarkTracker,
)
from streamgpu.runtime.steppable import AGAIN, WHEN_WOKEN
from streamgpu.runtime.tasks.task import TaskContext

_END = Watermark(AFTER_ALL_US)
_Signal = Watermark | Barrier | RemoteWatermark


@dataclass(frozen=True)
class SourceEpoch:
    """A spout's tasks and channels on one worker, from one rescale to the next."""

    assignment: Assignment
    senders: Sequence[str]
    """The workers whose positions must arrive before it begins. There are none while the spout stays on one worker."""
    devices: Sequence[str]
    wakers: Sequence[Wake]
    """One for each task."""
    outlets: Mapping[Exchange, Outlet]


def merged(states: Sequence[SpoutState]) -> SpoutState:
    """Return the state of a whole spout, from its state on each worker."""
    partitions = {name: each for state in states for name, each in state.partitions.items()}
    return SpoutState(min(state.watermark_us for state in states), partitions)


class SourceReader:
    """One spout on one worker: it ties the poller, the reorder buffer and the watermark tracker together.

    The spout's tasks call `poll` for chunks. Barriers join the same sequence under the same lock, so the positions at a
    barrier cover exactly the chunks before it. At a rescale, partitions move between workers as positions.
    """

    def __init__(
        self, stage: Stage, context: TaskContext, alignment: WatermarkAlignment, graph: Graph, suspends: bool
    ) -> None:
        """`suspends` leaves the stream open at the end of its input, for a later run to read on."""
        assert isinstance(stage.head.step, Read)
        self.read = read = stage.head.step
        self._stage = stage
        self._context = context
        self._suspends = suspends
        self._blame = Blame(str(stage.head))
        decodes = isinstance(read.spout, DecodingSpout)
        columns = max(1, sum(least_values(field.type) for field in stage.decoded or ())) if decodes else 0
        self.sizer = BatchSizer(graph.latency_us / SECOND_US, columns, self._allowance)
        self.timestamps = TimestampAssigner(stage, read) if read.time else None
        self.backpressure = Stopwatch(context.clocks.monotonic)
        """How long it could not read, because an ordered channel was full."""
        self._partitions = Partitions(read.spout, self._blame)
        self._offsets = RowOffsets(restores_spans=not decodes)
        self._watermarks = WatermarkTracker(read.time, alignment, suspends)
        self._poller = PartitionPoller(
            read,
            Port(stage.head).schema,
            self._partitions,
            self._watermarks,
            self.sizer,
            self._on_event,
            self._wake_one,
        )
        if isinstance(read.spout, DecodingSpout) and graph.memory_limit_bytes is not None:
            partition_bytes = read.spout.make_decoder(stage.decoded).partition_bytes
            self._poller.fit_open_partitions(partition_bytes, graph.memory_limit_bytes)
        reads = {node.name: node.step for node in graph.used_nodes if isinstance(node.step, Read)}
        log = read.spout.transaction_log
        self._log_spouts = [name for name in reads if log is not None and reads[name].spout.transaction_log == log]
        """The spouts that read its transaction log, itself among them, if it has one."""
        self._boundary = BoundaryAlignment((stage.name, context.worker), self._partitions, context.send)
        self._lock = threading.Lock()
        self._signals: deque[_Signal] = deque()
        """What the next poll is to put in the sequence."""
        self._next_epoch: SourceEpoch | None = None
        self._receivers: Sequence[str] = ()
        """The workers that need its positions at the end of this epoch."""
        self._positions: dict[str, SpoutState] = {}
        """What each sender of the next epoch has sent."""
        self._peers: dict[str, SourceProgress | None] = {}
        """The latest progress of the same spout on each other worker."""
        self._tasks_past_barrier = self._chunks = 0
        self._idle: set[int] = set()
        """The tasks that have nothing to read."""
        self._watched_until = AGAIN
        """When the first task will poll again unless it is woken. It watches the clock for all."""
        self._epoch_is_ending = self._reported_exhausted = self._has_unread_input = self._has_polled = False
        self._total_bytes: int | None = None
        self.epoch: SourceEpoch | None = None
        """None before the spout has started, and after it has left this worker."""
        self.ended = self.exhausted = False
        """Whether its last watermark has been sent; whether it has nothing more to read."""

    @property
    def watermark_us(self) -> int:
        return self._watermarks.watermark_us

    @property
    def backlog_bytes(self) -> int:
        return self._poller.backlog_bytes if self.epoch else 0

    # For the executor.

    def prepare(self, next_epoch: SourceEpoch | None, receivers: Sequence[str]) -> None:
        """Say what follows this epoch, and which workers need its last positions. With None, the spout will leave."""
        self._next_epoch, self._receivers = next_epoch, receivers

    def start(self, restored: SpoutState | None, has_run: bool) -> None:
        """Reach the input. A spout that is new to the job may be given a watermark, but begins at its own start."""
        assert self._next_epoch is not None
        assigned, worker = self._next_epoch.assignment.stages[self._stage.name], self._context.worker
        state, first_worker = restored or SpoutState(BEFORE_ALL_US, {}), assigned.workers[0]
        self._partitions.restore(state.partitions if has_run else None)
        self._watermarks.restore(state)
        self._offsets.restore(state.partitions, state.partitions)
        if state.watermark_us == AFTER_ALL_US:
            self._has_unread_input = worker == first_worker and self._partitions.any_unread()
        else:
            for name in self._partitions.start():
                self._offsets.rank(name)
            for name in self._partitions.keep_assigned(assigned.partitions, worker, default=first_worker):
                self._watermarks.join(name)
        self._begin_epoch()
        if not state.partitions and not self.ended:
            with self._blame:
                self._total_bytes = self.read.spout.total_input_bytes()

    def inject(self, order: InjectBarrier) -> None:
        """Put a barrier in the sequence. To drain, first end the stream after what has been read so far."""
        # A spout that is new on this worker may have begun the next epoch before the order has come.
        if (epoch := self.epoch) is not None and epoch.assignment.epoch == order.epoch:
            if self._log_spouts:
                stages = epoch.assignment.stages
                self._boundary.hold(order, [(name, each) for name in self._log_spouts for each in stages[name].workers])
            else:
                self._admit(order)
            self._wake_all(epoch)

    def receive_boundary(self, report: BoundaryReport) -> None:
        self._boundary.receive(report)
        self._wake_all(self.epoch)

    def committed(self, topology: str) -> None:
        """Tell the spout that the positions of its last barrier are in a checkpoint."""
        partitions = self._at_barrier.partitions
        positions = {name: each.position for name, each in partitions.items() if each.position is not None}
        with self._blame:
            self.read.spout.committed(topology, positions)

    def receive_positions(self, positions: PositionTransfer) -> None:
        self._positions[positions.worker] = positions.state
        self._wake_all(self._next_epoch)

    def receive_progress(self, progress: SourceProgress) -> None:
        """Learn how far the spout has got on another worker. With no partition to wait for here, follow that."""
        before, self._peers[progress.worker] = self._peers.get(progress.worker), progress
        if before is None or before.chunks != progress.chunks:
            self._poller.end_silence(self._context.clocks.monotonic())
        peers = [each for each in self._peers.values() if each is not None]
        if len(peers) == len(self._peers) and not self._signals and not self._watermarks.is_held_back:
            least_us = min((each.watermark_us for each in peers if each.is_held_back), default=BEFORE_ALL_US)
            self._signals.append(RemoteWatermark(least_us, max(each.latest_us for each in peers)))
            self._wake_all(self.epoch)

    def progress(self) -> SourceProgress | None:
        if (epoch := self.epoch) is None or self._epoch_is_ending:
            return None
        time, where = self._watermarks, (self._stage.name, self._context.worker, epoch.assignment.epoch)
        return SourceProgress(
            *where, time.behind_us, time.watermark_us, time.is_held_back, time.latest_us, self._chunks
        )

    def status(self) -> SourceStatus:
        partitions, slowest = self._partitions, None
        if not self.read.spout.bounded and (behind := self._watermarks.slowest_partition()):
            slowest = SlowestPartition(*behind, partitions.has_backlog(behind[0]))
        unfinished = partitions.unfinished if self._context.remote else ()
        facts = self._total_bytes, self._has_unread_input, self.backpressure.seconds, unfinished, slowest
        return SourceStatus(self._stage.name, self.watermark_us, partitions.lag, *facts, self._watermarks.latest_us)

    def hurry(self) -> None:
        """Skip the waits between polls, for a driver whose clock stands still."""
        self._poller.hurry()

    def close(self) -> None:
        self._partitions.close_all()

    # For the spout's tasks.

    def enter(self, assignment: Assignment) -> bool:
        """Begin the epoch of `assignment` if all that it waits for has happened. Return whether the epoch has begun."""
        with self._lock:
            if self.epoch is not None and self.epoch.assignment is assignment:
                return True
            assert self._next_epoch is not None
            if self.epoch is not None and self._tasks_past_barrier < len(self.epoch.wakers):
                return False
            if len(self._positions) < len(self._next_epoch.senders):
                return False
            if self._next_epoch.senders:
                self._reassign(assignment)
            else:
                self._begin_epoch()
            self._wake_all(self.epoch)
            return True

    def poll(self, task: int) -> tuple[int, str, Chunk | pa.RecordBatch, int] | float:
        """Return a chunk's number in the sequence, its partition, the chunk and its size, or else when to ask again.

        A task that gets a chunk wakes one more task if there is more to read. So a trickle occupies one task.
        """
        with self._lock:
            if isinstance(polled := self._poll(), float):
                return self._rest(task, polled)
            if task == 0:
                self._watched_until = AGAIN
            self._idle.discard(task)
            if self._idle and self._poller.has_due and self.epoch is not None:
                self._idle.remove(helper := min(self._idle))
                self.epoch.wakers[helper]()
            return polled

    def next_poll_at(self, task: int) -> float:
        """Return when a task that has finished a chunk is to poll. In a trickle, a poll now would find nothing."""
        with self._lock:
            poller, has_signal = self._poller, self._signals or self._boundary.order is not None
            if has_signal or not poller.is_resting or self.reorder_buffer.is_backpressured:
                return AGAIN
            return self._rest(task, at) if (at := poller.next_poll_at) > self._context.clocks.monotonic() else AGAIN

    def _rest(self, task: int, until: float) -> float:
        """Note that a task has nothing to read until then, and return when to step it."""
        self._idle.add(task)
        if task == 0:
            self._watched_until = until
            return until
        if until < self._watched_until:
            self._wake_one()
        return WHEN_WOKEN

    def _poll(self) -> tuple[int, str, Chunk | pa.RecordBatch, int] | float:
        self._release_barrier()
        while self._signals and not self._epoch_is_ending:
            self._put_signal(self._signals.popleft())
        if self._epoch_is_ending:
            return WHEN_WOKEN
        if not (self.exhausted or self.ended):
            buffer, holds_barrier = self.reorder_buffer, self._boundary.order is not None
            reads = self._boundary.must_read if holds_barrier else self._context.progress.reading
            is_backpressured = self.backpressure.run_if(buffer.is_backpressured)
            if is_backpressured or not buffer.has_room or not reads:
                return WHEN_WOKEN
            self._has_polled = True
            if (polled := self._poller.poll(self._context.clocks.monotonic, not holds_barrier)) is not None:
                self._chunks += 1
                return buffer.issue(), *polled
            if holds_barrier and self._release_barrier():  # A boundary can be reached with no row to show for it.
                self._wake_all(self.epoch)
                return AGAIN
            if not self._poller.exhausted:
                return self._poller.next_poll_at
            self._watermarks.align(backlogged=())
            if not self._suspends:
                self._put_signal(_END)
            self.exhausted = True
        if self.exhausted and not self._reported_exhausted and self.epoch is not None:
            self._reported_exhausted, epoch = True, self.epoch.assignment.epoch
            self._context.tell(SourceExhausted(self._stage.name, self._context.worker, epoch, self.ended))
        return WHEN_WOKEN

    def close_partition(self, name: str) -> None:
        with self._lock:
            self._partitions.close(name)

    def pass_barrier(self, barrier: Barrier) -> SpoutState | None:
        """Each task calls this once it has sent the barrier on. The last task gets the state at the barrier."""
        with self._lock:
            self._tasks_past_barrier += 1
            if self._tasks_past_barrier < len(self.reorder_buffer.queues):
                return None
            self._at_barrier = state = self.reorder_buffer.state_at_barrier
            if not barrier.moves:
                self._tasks_past_barrier = 0
                return state
            if self._next_epoch is None:
                self.epoch = None
                self._watermarks.close()
                self.close()
        for worker in self._receivers:
            self._context.send(worker, PositionTransfer(self._stage.name, self._context.worker, state))
        self._wake_all(self._next_epoch)
        return state

    def _begin_epoch(self) -> None:
        epoch, is_first, here = self._next_epoch, self.epoch is None, self._context.worker
        assert epoch is not None
        workers = epoch.assignment.stages[self._stage.name].workers
        self.reorder_buffer = ReorderBuffer(
            self.read.time, self._watermarks, self._offsets, epoch.wakers, epoch.outlets
        )
        self._poller.discovers = workers[0] == here
        self._peers = dict.fromkeys(worker for worker in workers if worker != here)
        self.epoch, self._next_epoch, self._tasks_past_barrier = epoch, None, 0
        self.ended = self.exhausted = self.watermark_us == AFTER_ALL_US
        self._reported_exhausted = self._epoch_is_ending = False
        self._idle, self._watched_until = set(), AGAIN
        if self.watermark_us > BEFORE_ALL_US:
            self._signals.appendleft(Watermark(self.watermark_us))  # The new channels have had no watermark yet.
        if is_first and not self.ended:
            self._poller.start(self._context.clocks.monotonic())

    def _reassign(self, assignment: Assignment) -> None:
        """Begin an epoch with this worker's share of the partitions. All workers assign them alike, from one state."""
        assigned = assignment.stages[self._stage.name]
        states, self._positions = dict(sorted(self._positions.items())), {}
        whole = merged(list(states.values()))
        if self.epoch is None and not self.read.spout.scheduling_traits.splittable:
            self.start(whole, has_run=True)
            return
        owners = {
            name: assigned.partitions.get(name, worker if worker in assigned.workers else assigned.workers[0])
            for worker, state in states.items()
            for name in state.partitions
        }
        ours = {name: state for name, state in whole.partitions.items() if owners[name] == self._context.worker}
        new = {name: ours[name] for name in self._partitions.reassign(ours, owners.keys() - ours.keys())}
        self._poller.forget_closed()
        self._offsets.restore(new, whole.partitions)
        self._watermarks.reassign(whole, ours.keys(), new.keys())
        self._begin_epoch()

    def _admit(self, order: InjectBarrier) -> None:
        self._signals.extend([_END, order.barrier] if order.drain else [order.barrier])

    def _release_barrier(self) -> bool:
        if (order := self._boundary.release(self._has_polled)) is not None:
            self._admit(order)
        return order is not None

    def _put_signal(self, signal: _Signal) -> None:
        if not isinstance(signal, Barrier):
            self.ended = self.ended or signal == _END
            self._put(signal)
            return
        self._epoch_is_ending = signal.last or signal.moves
        is_stored = (signal.saves and self._context.job_id is not None) or (signal.moves and bool(self._receivers))
        positions = self._partitions.positions(is_stored)
        if signal.uploader is not None:  # A position that JSON cannot hold fails the savepoint later, and not the job.
            positions = copy.deepcopy(positions)
        self._put(BarrierPositions(signal, positions, signal.last and self.exhausted))

    def _on_event(self, event: PartitionEvent | Silence) -> None:
        """A spout is silent only if it is silent on every worker."""
        if isinstance(event, PartitionEvent) or all(
            each and not each.is_held_back for each in list(self._peers.values())
        ):
            self._put(event)

    def _put(self, entry: Entry) -> None:
        self.reorder_buffer.put(self.reorder_buffer.issue(), entry)

    def _allowance(self) -> tuple[int, float]:
        host, devices = self._context.host, epoch.devices if (epoch := self.epoch) else ("cpu",)
        return min(map(host.batch_bytes, devices)), host.batch_seconds()

    def _wake_one(self) -> None:
        if (epoch := self.epoch) is not None:
            epoch.wakers[0]()

    @staticmethod
    def _wake_all(epoch: SourceEpoch | None) -> None:
        for wake in epoch.wakers if epoch else ():
            wake()
