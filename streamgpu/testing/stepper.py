"""Runs one attempt at a job on its caller's thread, in an order that a seed decides."""

import contextlib
import logging
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from random import Random
from typing import Any

from streamgpu.core.errors import StreamError
from streamgpu.core.options import RunOptions
from streamgpu.devices.base import DeviceStream
from streamgpu.devices.registry import get_device
from streamgpu.planner.graph import Graph
from streamgpu.planner.lowering import make_plan
from streamgpu.runtime.backend import JOB_MASTER, WorkerGroup
from streamgpu.runtime.control.autoscaler import Autoscaler
from streamgpu.runtime.control.checkpoint_coordinator import Checkpointing
from streamgpu.runtime.control.job_master import JobMaster
from streamgpu.runtime.control.local_backend import LocalBackend
from streamgpu.runtime.memory import StateBudget, machine_bytes
from streamgpu.runtime.messages import Tell, ToExecutor
from streamgpu.runtime.source.spout_task import SpoutTask
from streamgpu.runtime.steppable import AGAIN, WHEN_WOKEN, Clocks, Steppable, Steps, for_users
from streamgpu.runtime.worker.executor import TaskExecutor
from streamgpu.scheduler.model import Cluster, Processor, Slot

Deliver = Callable[[Any], None]
_log = logging.getLogger("streamgpu")


class SteppedConnection(Steppable):
    """A simulated link from one address to another. A step delivers one message, so other links may overtake it."""

    def __init__(self, name: str, deliver: Deliver) -> None:
        self.name = name
        self.messages: deque[object] = deque()
        self._deliver = deliver

    def run(self) -> Steps:
        while True:
            if self.messages:
                self._deliver(self.messages.popleft())
            yield AGAIN if self.messages else WHEN_WOKEN


class _SteppedHost:
    """A `TaskHost` that hands an executor's tasks to the `SteppedRun`."""

    executor: TaskExecutor

    def __init__(self, graph: Graph, run: "SteppedRun") -> None:
        self.budget = StateBudget(graph.memory_limit_bytes)
        self._run = run

    def add(self, member: Steppable) -> None:
        self._run.add(member, self.executor)

    def wake(self, member: Steppable) -> None:
        self._run.wake(member)

    def wake_soon(self, member: Steppable, lingers: bool) -> None:
        self._run.wake(member)  # Members are stepped in any order, so it may linger as it is.

    def stream(self, device_name: str) -> DeviceStream:
        return get_device(device_name).stream()

    def batch_bytes(self, device_name: str) -> int:
        return get_device(device_name).batch_bytes

    def batch_seconds(self) -> float:
        return inf

    def metrics(self) -> dict[str, Any]:
        return {}


class SteppedRun:
    """One attempt, whose job master, executors and tasks (its members) are stepped one at a time.

    Like a dispatcher, it steps only a member that was woken or is due, so a lost wake-up shows as a stall. It is also
    the attempt's `ClusterBackend` and `WorkerGroup`. With no `workers`, messages arrive as they are sent.
    """

    def __init__(
        self,
        graph: Graph,
        settings: RunOptions,
        checkpointing: Checkpointing,
        clocks: Clocks,
        random: Random,
        workers: Sequence[str],
    ) -> None:
        self._graph, self._settings, self._clocks, self._workers = graph, settings, clocks, workers
        self._random = random
        self.due_at: dict[Steppable, float] = {}
        """When to step each member that has not ended."""
        self._steps: dict[Steppable, Steps] = {}
        self._executors: dict[Steppable, TaskExecutor] = {}
        self._stepping: set[Steppable] = set()
        self.error: StreamError | None = None
        self._connections: dict[tuple[str, str], SteppedConnection] = {}
        self._receivers: dict[str, Deliver] = {}
        self.autoscaler = Autoscaler(graph, settings, self.survey, bool(workers), True)
        self.job_master = JobMaster(self.autoscaler, self, checkpointing, clocks, self._wake_job_master, self._fail)
        self.job_master.launch()
        self.add(self.job_master, None)

    @property
    def over(self) -> bool:
        return self.error is not None or self.job_master not in self.due_at

    def ready(self) -> list[Steppable]:
        now = self._clocks.monotonic()
        return [member for member, at in self.due_at.items() if at <= now and member not in self._stepping]

    def step(self, member: Steppable) -> None:
        """Step a member. This may be called within another's step, which is how a slow step is overtaken."""
        self.due_at[member] = WHEN_WOKEN
        self._stepping.add(member)
        try:
            next_step = next(self._steps[member], None)
        except BaseException as error:
            self._end(member, error)
            if isinstance(error, KeyboardInterrupt):
                raise
            return
        finally:
            self._stepping.remove(member)
        if next_step is None:
            self._end(member, None)
        else:
            self.due_at[member] = min(self.due_at[member], next_step)  # It may have been woken meanwhile.

    def next_deadline(self) -> float:
        """Return the time of the next tick or checkpoint."""
        return min(at for member, at in self.due_at.items() if not isinstance(member, SpoutTask | SteppedConnection))

    def settle(self) -> None:
        """Read and process all that there is, with the clock standing still."""
        calm, seen = 0, None
        # One spout may act on what another found in the round before, so it takes two to show that all is done.
        while calm < 2:
            for task in self._spout_tasks():
                task.source.hurry()
                self.wake(task)
            while not self.over and (ready := self.ready()):
                self.step(self._random.choice(ready))
            progress = [(task.counters.totals["rows_read"], task.source.watermark_us) for task in self._spout_tasks()]
            calm, seen = calm + 1 if progress == seen else 0, progress

    def cancel(self) -> None:
        """End every member that is left, as after an error."""
        for member in self._random.sample(list(self.due_at), len(self.due_at)):
            try:
                self._steps[member].close()
            except StreamError as error:
                _log.error("While the job was ending: %s", error)
            self._end(member, None)

    def discard(self) -> None:
        """Free a run that counts as killed, whose errors nobody could have heard."""
        for member in self.due_at:
            with contextlib.suppress(StreamError):
                self._steps[member].close()
        self.due_at = {}

    def survey(self) -> Cluster:
        if not self._workers:
            return LocalBackend(self._graph, self._settings).survey()
        devices = dict.fromkeys(("cpu", self._settings.device))
        slots = [Slot(worker, device) for worker in self._workers for device in devices]
        return Cluster(processors=[Processor(slot=s, node=s.worker, memory_bytes=machine_bytes()) for s in slots])

    def worker_group(self, deliver: Tell, fail: Callable[..., None]) -> WorkerGroup:
        self._receivers[JOB_MASTER] = deliver
        return self

    def start_executor(self, worker: str) -> None:
        settings, host = self._settings, _SteppedHost(self._graph, self)
        host.budget.area.folder = settings.spill_dir
        plan = make_plan(self._graph, threads=settings.threads or 1, device=settings.device)
        send, tell = partial(self._send, worker), partial(self._send, worker, JOB_MASTER)
        host.executor = TaskExecutor(plan, settings.suspend_at_end, worker, self._clocks, host, send, tell)
        self._receivers[worker] = host.executor.deliver
        host.add(host.executor)

    def send(self, to: str, message: ToExecutor) -> None:
        self._send(JOB_MASTER, to, message)

    def release(self, worker: str) -> None:
        self._receivers[worker] = lambda message: None
        self._connections = {ends: connection for ends, connection in self._connections.items() if ends[1] != worker}

    def close(self) -> None:
        """Do nothing, since `cancel` and `discard` end the members."""

    def _send(self, source: str, to: str, message: object) -> None:
        if not self._workers:
            self._receivers[to](message)
            return
        if (source, to) not in self._connections:
            self._connections[source, to] = SteppedConnection(f"the link from {source} to {to}", self._receivers[to])
            self.add(self._connections[source, to], None)
        self._connections[source, to].messages.append(message)
        self.wake(self._connections[source, to])

    def wake(self, member: Steppable) -> None:
        if member in self.due_at:
            self.due_at[member] = AGAIN

    def _wake_job_master(self) -> None:
        self.wake(self.job_master)

    def _spout_tasks(self) -> list[SpoutTask]:
        return [member for member in self.due_at if isinstance(member, SpoutTask) and member.source.epoch]

    def add(self, member: Steppable, executor: TaskExecutor | None) -> None:
        self._steps[member], self.due_at[member] = member.run(), AGAIN
        if executor is not None:
            self._executors[member] = executor

    def _fail(self, error: StreamError) -> None:
        self.error = self.error or error

    def _end(self, member: Steppable, raised: BaseException | None) -> None:
        del self.due_at[member], self._steps[member]
        if raised is not None:
            self._fail(for_users(raised, member.name))
        try:
            if member in self._executors:
                self._executors.pop(member).end(member)
        except Exception as error:
            self._fail(for_users(error, member.name))
