"""The part of one attempt that runs on one worker."""

import itertools
import threading
from collections import deque
from collections.abc import Sequence
from typing import assert_never

from streamgpu.core.errors import TopologyError
from streamgpu.devices.registry import get_device
from streamgpu.planner.logical import Process, Read, Write
from streamgpu.planner.plan import Plan, Stage
from streamgpu.runtime import messages
from streamgpu.runtime.assignment import Assignment, Subtask
from streamgpu.runtime.exchange.channel import Credit, Envelope
from streamgpu.runtime.exchange.wiring import Wiring
from streamgpu.runtime.messages import Order, Send, Tell, ToExecutor
from streamgpu.runtime.metrics.counters import ExecutorStatus, TaskStatus, departed
from streamgpu.runtime.source.manager import SourceManager
from streamgpu.runtime.source.spout_task import SpoutTask
from streamgpu.runtime.steppable import AGAIN, WHEN_WOKEN, Clocks, Steppable, Steps, TaskHost
from streamgpu.runtime.tasks import storm
from streamgpu.runtime.tasks.bolt_task import copy_bolt
from streamgpu.runtime.tasks.device_bolt_task import task_class
from streamgpu.runtime.tasks.input_task import InputTask, OperatorTask
from streamgpu.runtime.tasks.migration import MigrationPlan
from streamgpu.runtime.tasks.sink_task import SinkTask
from streamgpu.runtime.tasks.task import Task, TaskContext
from streamgpu.runtime.worker.precompile import kernels_of
from streamgpu.runtime.worker.pressure import buffer_bytes

_REPORT_SECONDS = 0.2


class TaskExecutor(Steppable):
    """The owner of an attempt's tasks on one worker. It makes them, routes their messages and reports their status.

    It has no thread. Add it to its host, which steps it and its tasks; `deliver` its messages; and call `end` as the
    executor and each task ends.
    """

    name = "the job"
    own_thread = True  # It waits for connections and for the compiler.

    def __init__(
        self, plan: Plan, suspend_at_end: bool, worker: str, clocks: Clocks, host: TaskHost, send: Send, tell: Tell
    ) -> None:
        self.plan = plan
        self.context = TaskContext(worker, clocks, host, self._send, tell, plan.graph.key_groups)
        self.tasks: dict[int, Task] = {}
        """The running tasks, by subtask."""
        self.sources = SourceManager(plan, self.context, suspend_at_end)
        self._send_out = send
        self._lock = threading.Lock()
        self._serial = itertools.count()
        self._unlaunched: list[Task] = []
        self._departed: dict[tuple[str, str], TaskStatus] = {}
        self._wirings: dict[int, Wiring] = {}
        self._readers: set[Steppable] = {self}
        """The members that use the inputs, which are closed when the last of them ends."""
        self._orders: deque[Order] = deque()
        self._report_at = AGAIN

    def deliver(self, message: ToExecutor) -> None:
        """Take a message, on any thread. This never waits: an order that may take long is queued for `run`."""
        match message:
            case Envelope():
                self._wirings[message.channel[0]].incoming[message.channel].put(message.message)
            case Credit():
                if (wiring := self._wirings.get(message.channel[0])) is not None:
                    wiring.outgoing[message.channel].credit(message)
            case messages.StateTransfer():
                if isinstance(target := self.tasks.get(message.target), InputTask):  # Unless it has failed.
                    target.receive_state(message)
            case messages.PositionTransfer():
                self.sources.readers[message.spout].receive_positions(message)
            case messages.BoundaryReport():
                self.sources.readers[message.spout].receive_boundary(message)
            case messages.SourceProgress():
                self.sources.receive_progress(message)
                self.context.host.wake(self)
            case messages.CommitSink() | messages.FinishCommit() | messages.ResumeSink():
                if isinstance(sink := self.tasks.get(message.subtask), SinkTask):  # Unless it has failed.
                    sink.receive_order(message)
            case messages.CheckpointCompleted():
                for task in list(self.tasks.values()):
                    if isinstance(task, SinkTask):
                        task.on_checkpoint_completed(message.checkpoint)
                if message.notify_spouts:
                    self._queue(message)
            case messages.Progress():
                self.context.progress = message
                for task in list(self.tasks.values()):
                    task.wake()
            case messages.ReadState() | messages.CancelRead():
                if isinstance(owner := self.tasks.get(message.subtask), InputTask):  # Unless it has left.
                    owner.receive_read(message)
            case messages.FlushPartials():
                if (feeder := self.tasks.get(message.subtask)) is not None:
                    feeder.ask_to_flush(message)
            case messages.PartialsFlushed():
                self.context.tell(message)
            case messages.RequestStatus():
                self._report()
            case _:
                self._queue(message)

    def run(self) -> Steps:
        context = self.context
        while True:
            while self._orders:
                match order := self._orders.popleft():
                    case messages.StartAttempt():
                        context.job_id, context.restored, context.remote = order.job_id, order.restored, order.remote
                        context.uploader, context.provenance = order.uploader, order.provenance
                        if order.uploader is not None and order.remote:
                            order.uploader.check_reach(f'worker "{context.worker}"')
                    case messages.ReserveDevice():
                        self._reserve(order.device)
                    case messages.DeployTasks():
                        self._deploy(order.assignment, order.before)
                        self.sources.reset_alignment(order.assignment)
                        self._report()
                        context.tell(messages.TasksDeployed(context.worker))
                    case messages.StartTasks():
                        self._start_tasks()
                    case messages.InjectBarrier():
                        for source in self.sources.running():
                            source.inject(order)
                    case messages.CheckpointCompleted():
                        for source in self.sources.running():
                            source.committed(self.plan.graph.name)
                    case messages.StopExecutor():
                        while self.tasks:
                            yield WHEN_WOKEN
                        self.sources.close()
                        self._report()
                        context.tell(messages.ExecutorStopped(context.worker))
                        return
                    case _:
                        assert_never(order)
            yield min(self._report_if_due(), self.sources.exchange_progress()) if context.remote else WHEN_WOKEN

    def end(self, member: Steppable) -> None:
        """Tidy up after a member. Report its failure first, since the job may finish once its last task has gone."""
        with self._lock:
            if isinstance(member, Task):
                key = member.stage.name, member.device
                self._departed[key] = departed(member.status(), self._departed.get(key))
                del self.tasks[member.subtask.id]
                member.retire()
            # Partitions outlast the spouts' tasks, since the last checkpoint is reported to their spout.
            last = self._readers == {member}
            self._readers.discard(member)
        self.context.host.wake(self)
        if last:
            self.sources.close()

    def _queue(self, order: Order) -> None:
        self._orders.append(order)
        self.context.host.wake(self)

    def _reserve(self, device: str) -> None:
        try:
            self.context.host.stream(device)
        except TopologyError as error:
            self.context.tell(messages.DeviceReserved(self.context.worker, error))
        else:
            self.context.tell(messages.DeviceReserved(self.context.worker))

    def _report_if_due(self) -> float:
        if (now := self.context.clocks.monotonic()) >= self._report_at:
            self._report_at = now + _REPORT_SECONDS
            self._report()
        return self._report_at

    def _report(self) -> None:
        context = self.context
        with self._lock:
            tasks = [*(task.status() for task in self.tasks.values()), *self._departed.values()]
            sources = [source.status() for source in self.sources.running()]
            facts = next(self._serial), context.clocks.monotonic(), tasks, sources
        held, spilled = context.host.budget.by_bolt()
        context.tell(ExecutorStatus(context.worker, *facts, dict(held), context.host.metrics(), dict(spilled)))

    def _deploy(self, assignment: Assignment, before: Assignment | None) -> None:
        """Make the new tasks and channels. Inputs come first, so a wrong address does not wait for the compiler."""
        self._share_buffers(assignment)
        new = [task for stage in self.plan.stages for task in self._make_tasks(stage, assignment)]
        # A task that left in the last step may still be closing.
        old = [self.tasks.get(subtask.id) for subtask in before.subtasks()] if before else []
        tasks = {task.subtask.id: task for task in (*old, *new) if task is not None}
        assigned = {subtask.id: tasks[subtask.id] for subtask in assignment.subtasks() if subtask.id in tasks}
        wiring = Wiring(self.plan, assignment, self.context.worker, assigned, self._send)
        self._wirings = {epoch: each for epoch, each in self._wirings.items() if epoch == assignment.epoch - 1}
        self._wirings[assignment.epoch] = wiring
        self.sources.deploy(assignment, before, list(assigned.values()), wiring)
        for device in dict.fromkeys(task.device for task in assigned.values()):
            there = [(task.stage, task.subtask) for task in assigned.values() if task.device == device]
            get_device(device).prepare(kernels_of(self.plan, assignment, there))
        for id, task in tasks.items():
            if isinstance(task, InputTask) and before is not None:
                task.migration = MigrationPlan(
                    task.subtask, before.stages[task.stage.name], assignment.stages[task.stage.name]
                )
            if id in assigned:
                task.connect(wiring.tasks[id])
        self._unlaunched = new

    def _share_buffers(self, assignment: Assignment) -> None:
        """Divide the connectors' share of the memory limit among the spouts and the sinks' tasks that are here."""
        connectors = 0
        for stage in self.plan.stages:
            here = sum(each.slot.worker == self.context.worker for each in assignment.stages[stage.name].subtasks)
            connectors += here if isinstance(stage.head.step, Write) else isinstance(stage.head.step, Read) and here > 0
        self.context.buffer_bytes = buffer_bytes(self.plan.graph.memory_limit_bytes, connectors)

    def _start_tasks(self) -> None:
        new, self._unlaunched = self._unlaunched, []
        with self._lock:
            self.tasks |= {task.subtask.id: task for task in new}
            self._readers |= {task for task in new if isinstance(task, SpoutTask)}
        for task in new:
            self.context.host.add(task)

    def _send(self, to: str, message: ToExecutor) -> None:
        if to == self.context.worker:
            self.deliver(message)
        else:
            self._send_out(to, message)

    def _make_tasks(self, stage: Stage, assignment: Assignment) -> Sequence[Task]:
        context, step = self.context, stage.head.step
        subtasks: list[Subtask] = [
            subtask for subtask in assignment.stages[stage.name].subtasks if subtask.slot.worker == context.worker
        ]
        subtasks = [subtask for subtask in subtasks if subtask.id not in self.tasks]
        if not subtasks:
            return []
        if isinstance(step, Read):
            if not self.sources.is_running(stage.name):
                self._introduce(step.spout, stage, assignment)
                self.sources.add(stage)
            reader = self.sources.readers[stage.name]
            return [SpoutTask(stage, subtask, assignment, context, reader) for subtask in subtasks]
        if isinstance(step, Process):
            bolts = copy_bolt(stage.head, len(subtasks))
            for bolt in bolts:
                self._introduce(bolt, stage, assignment)
            made = task_class(step.bolt)
            return [
                made(stage, subtask, assignment, context, bolt) for subtask, bolt in zip(subtasks, bolts, strict=True)
            ]
        if isinstance(step, Write):
            return [SinkTask(stage, subtask, assignment, context, self.plan.graph) for subtask in subtasks]
        return [OperatorTask(stage, subtask, assignment, context) for subtask in subtasks]

    def _introduce(self, component: object, stage: Stage, assignment: Assignment) -> None:
        tasks = {name: stage_assignment.tasks for name, stage_assignment in assignment.stages.items()}
        storm.introduce(
            component, self.plan.graph, stage.head, tasks, self.context.job_id is not None, self.context.buffer_bytes
        )
