"""What all tasks have in common."""

import contextlib
import logging
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from streamgpu.checkpoints.model import Provenance
from streamgpu.checkpoints.reader import Checkpoint
from streamgpu.checkpoints.uploader import StateUploader
from streamgpu.core.time import SECOND_US
from streamgpu.operators.base import Operator, StatefulOperator
from streamgpu.operators.spec import OperatorContext
from streamgpu.planner.devices import AUTO, CPU
from streamgpu.planner.plan import Stage
from streamgpu.runtime.assignment import Assignment, StageAssignment, Subtask
from streamgpu.runtime.exchange.channel import Barrier
from streamgpu.runtime.exchange.wiring import TaskChannels
from streamgpu.runtime.messages import (
    FLUSHING_SECONDS,
    CheckpointAck,
    FlushPartials,
    MoveToHost,
    PartialsFlushed,
    Progress,
    Send,
    Tell,
)
from streamgpu.runtime.metrics.counters import Stopwatch, TaskCounters, TaskStatus
from streamgpu.runtime.stage_traits import runs_python
from streamgpu.runtime.steppable import WHEN_WOKEN, Clocks, Steppable, TaskHost
from streamgpu.runtime.tasks.managed_operator import ManagedOperator
from streamgpu.runtime.tasks.operator_chain import OperatorChain, Work

_REPORTED = ("rows_read", "rows_late", "rows_dropped", "rows_rejected", "rows_skipped", "rows_written")
_PARTIAL_BATCHES = 8
"""How many micro-batches a partial aggregate's table may be as large as, before it is flushed."""
_MOST_OVERRUN_BYTES = 16 << 20
"""How far a task may overfill its channels, to finish its work and so answer a read."""
_log = logging.getLogger("streamgpu")


@dataclass
class TaskContext:
    """The services and job-wide facts that an executor shares with its tasks."""

    worker: str
    clocks: Clocks
    host: TaskHost
    send: Send
    tell: Tell
    key_groups: int
    job_id: str | None = None
    """None if there is no store."""
    uploader: StateUploader | None = None
    restored: Checkpoint | None = None
    provenance: Provenance = field(default_factory=Provenance)
    remote: bool = False
    buffer_bytes: int = sys.maxsize
    """What each spout, and each task of a sink, may buffer."""
    progress: Progress = field(default_factory=Progress)


class Task(Steppable):
    """One parallel instance of a stage. It has no thread and reads no clock of its own: its host steps it."""

    chain: OperatorChain
    assignment: Assignment
    """The assignment of the epoch that the task is in, or is to start in."""

    def __init__(self, stage: Stage, subtask: Subtask, assignment: Assignment, context: TaskContext) -> None:
        self.name = str(stage.head)
        self.device = subtask.slot.device
        self.python = runs_python(stage)
        self.batches_in_flight = _PARTIAL_BATCHES * sum(link.is_partial for link in stage.links())
        self.stage = stage
        self.subtask = subtask
        self.assignment = assignment
        self.context = context
        self.stream = context.host.stream(self.device)
        self.counters = TaskCounters()
        self.backpressure = Stopwatch(context.clocks.monotonic)
        self.added_by_rescale = assignment.epoch > 0
        """Whether its state comes from other tasks, and not from a checkpoint."""
        self.next_channels: TaskChannels | None = None
        self._is_asked_to_spill = self._has_overrun = False
        self._flushes: deque[FlushPartials] = deque()
        self._flushing_until: dict[str, float] = {}
        """For each aggregate that is being read, until when its partial phase is to hold no rows."""

    @property
    def stage_assignment(self) -> StageAssignment:
        return self.assignment.stages[self.stage.name]

    @property
    def index(self) -> int:
        return self.stage_assignment.subtasks.index(self.subtask)

    @property
    def state_bytes(self) -> int:
        return self.chain.state_bytes

    def connect(self, channels: TaskChannels) -> None:
        """Give the task its channels for its first epoch, or for the next epoch."""
        if channels.assignment is not self.assignment:
            self.next_channels = channels
            return
        self.chain = OperatorChain(self.stage, self.counters, self.context.tell, self.context.host.budget, self._manage)
        self._enter(channels)

    def wake(self) -> None:
        self.context.host.wake(self)

    def wake_soon(self, lingers: bool) -> None:
        self.context.host.wake_soon(self, lingers)

    def ask_to_spill(self) -> None:
        """Any thread may call it, so that a task with no input gives up its memory too."""
        self._is_asked_to_spill = True
        self.wake()

    def ask_to_flush(self, order: FlushPartials) -> None:
        self._flushes.append(order)
        self.wake()

    def move_to_host(self) -> bool:
        """A bolt that names its own `device=` is never moved."""
        if self.device == CPU or self.stage.head.device not in (None, AUTO):
            return False
        self.context.tell(MoveToHost(self.stage.name))
        return True

    def spill_from_device(self) -> bool:
        return self.chain.managed is not None and self.chain.managed.account.press()

    def retire(self) -> None:
        """Free the task's state, since a job that is kept for its counts keeps its tasks."""
        self.context.host.budget.close(self)
        del self.chain

    def status(self) -> TaskStatus:
        counters = self.counters
        busy = {"busy_seconds": self.busy_seconds, "backpressure_seconds": self.backpressure.seconds}
        busy["cpu_seconds"] = self.cpu_seconds if self.own_thread else self.busy_seconds
        sent = {target: dict(totals) for target, totals in list(counters.sent.items())}
        totals, groups = dict(counters.totals) | busy, dict(counters.group_rows)
        step_seconds = 0.0 if (began := self.step_began) is None else self.context.clocks.monotonic() - began
        queued_bytes = self.backlog()[0] if self.drains else 0
        facts = queued_bytes, counters.delay_needed_us, counters.samples.kept, step_seconds, self.longest_step_seconds
        return TaskStatus(self.stage.name, self.subtask.id, self.device, totals, sent, groups, *facts)

    def _enter(self, channels: TaskChannels) -> None:
        self.assignment, self.next_channels = channels.assignment, None
        wall, assigned = self.context.clocks.wall, self.stage_assignment
        context = OperatorContext(self.stream, lambda: round(wall() * SECOND_US), self.index, assigned.tasks)
        self.chain.connect(channels.routes, context, alone=len(assigned.subtasks) == 1)

    def _work_seconds(self) -> float:
        """Return a clock that runs while the task works. For built-in work on the CPU, that is its CPU time.

        Time spent waiting for a core or for the GIL is no reason for smaller batches, which would only add to it.
        """
        if self.step_began_cpu is None or self.python or self.device != CPU:
            return self.context.clocks.monotonic() - self.backpressure.seconds
        return self.cpu_seconds + time.thread_time() - self.step_began_cpu

    def _must_pause(self) -> bool:
        """State is whole only between two pieces of work. So for a read, a task finishes first and pauses after."""
        if not self.chain.full:
            return False
        overruns = self._is_being_read() and self.chain.overrun_bytes < _MOST_OVERRUN_BYTES
        self._has_overrun |= overruns
        return not overruns

    def _is_being_read(self) -> bool:
        return bool(self._flushes)

    def _has_reads_to_serve(self) -> bool:
        return bool(self._has_overrun or self._flushing_until) or self._is_being_read()

    def _serve_reads(self) -> Iterator[float]:
        """Between two pieces of work: serve reads, and go on doing so until channels that were overfilled have room."""
        while self._has_reads_to_serve():
            self._flush_partials()
            self._has_overrun = self.backpressure.run_if(self._has_overrun and self.chain.full)
            yield from self._answer_reads(self._has_overrun)
            if not self._has_overrun:
                return
            yield WHEN_WOKEN

    def _answer_reads(self, is_blocked: bool) -> Iterator[float]:
        return iter(())

    def _flush_partials(self) -> None:
        """It does not pause, since rows that go from a partial aggregate to a channel take no more memory there."""
        now, orders = self.context.clocks.monotonic(), [self._flushes.popleft() for _ in range(len(self._flushes))]
        self._flushing_until = {bolt: until for bolt, until in self._flushing_until.items() if until > now}
        self._flushing_until |= {order.bolt: now + FLUSHING_SECONDS for order in orders}
        for bolt in self._flushing_until:
            for _ in self.chain.flush_partial(bolt):
                self._has_overrun = True
        for order in orders:
            for worker in self.assignment.stages[order.bolt].workers:
                self.context.send(worker, PartialsFlushed(order.read, order.subtask, worker))

    def _manage(self, bolt: str, operator: StatefulOperator, make: Callable[[], Operator]) -> ManagedOperator:
        budget, key_groups, totals = self.context.host.budget, self.context.key_groups, self.counters.totals
        return ManagedOperator(bolt, operator, make, self.stream, budget, key_groups, self.ask_to_spill, totals)

    def _drive(self, work: Work) -> Iterator[float]:
        """Do `work`, pausing while a channel downstream is full."""
        for _ in work:
            while self.backpressure.run_if(self._must_pause()):
                yield WHEN_WOKEN
        self.chain.account_for_partials()

    def _acknowledge(self, barrier: Barrier) -> CheckpointAck:
        counts = Counter({name: int(rows) for name, rows in self.counters.totals.items() if name in _REPORTED})
        return CheckpointAck(self.subtask.id, barrier.number, self.stage.name, counts=counts)


@contextlib.contextmanager
def on_failure(tidy: Callable[[], None]) -> Iterator[None]:
    """Call `tidy` if the block fails or is cancelled. Its own error must not hide the block's, which is the cause."""
    try:
        yield
    except GeneratorExit:
        tidy()
        raise
    except BaseException:
        try:
            tidy()
        except Exception as error:
            _log.error("While the job was ending: %s", error)
        raise
