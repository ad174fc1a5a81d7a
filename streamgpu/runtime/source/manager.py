"""The source side as an executor sees it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US
from streamgpu.planner.logical import Read
from streamgpu.planner.plan import Plan, Stage
from streamgpu.runtime.assignment import Assignment
from streamgpu.runtime.exchange.wiring import Wiring
from streamgpu.runtime.messages import SourceProgress
from streamgpu.runtime.recovery import restore
from streamgpu.runtime.source.reader import SourceEpoch, SourceReader
from streamgpu.runtime.source.watermarks import WatermarkAlignment
from streamgpu.runtime.stage_traits import aligned_spouts
from streamgpu.runtime.steppable import AGAIN, WHEN_WOKEN
from streamgpu.runtime.tasks.task import Task, TaskContext

_PROGRESS_SECONDS = 0.05
_REPORTS_AHEAD = 4
"""Another worker's report is stale when it is used, so its progress is extrapolated by this many reports."""


class SourceManager:
    """The owner of a job's `SourceReader`s on one worker. It also aligns their watermarks with other workers'."""

    def __init__(self, plan: Plan, context: TaskContext, suspend_at_end: bool) -> None:
        self._plan = plan
        self._context = context
        reads = [stage.head.step for stage in plan.stages if isinstance(stage.head.step, Read)]
        # Beside an unbounded spout a job has no end to suspend at, and a bounded one must not hold its windows open.
        self._suspends = suspend_at_end and all(read.spout.bounded for read in reads)
        self._groups = aligned_spouts(plan.graph)
        self._alignments = {group: WatermarkAlignment() for group in self._groups.values()}
        self.readers: dict[str, SourceReader] = {}
        self._assignment: Assignment | None = None
        self._listeners: dict[str, list[str]] = {}
        """For each spout: the other workers that run a spout whose watermark is aligned with it."""
        self._received: dict[tuple[str, str], SourceProgress] = {}
        """The latest report of each spout and worker, until it is applied."""
        self._applied: dict[tuple[str, str], SourceProgress] = {}
        self._send_at = AGAIN

    def running(self) -> Iterator[SourceReader]:
        """Yield the readers that have started and have not left this worker. Any thread may ask."""
        return (reader for reader in list(self.readers.values()) if reader.epoch is not None)

    def is_running(self, spout: str) -> bool:
        return spout in self.readers and self.readers[spout].epoch is not None

    def add(self, stage: Stage) -> None:
        alignment = self._alignments[self._groups[stage.name]]
        self.readers[stage.name] = SourceReader(stage, self._context, alignment, self._plan.graph, self._suspends)

    def deploy(self, assignment: Assignment, before: Assignment | None, every: Sequence[Task], wiring: Wiring) -> None:
        """Prepare each reader for the next epoch, whose tasks here are `every`. In the first, reach the inputs."""
        for stage in (each for each in self._plan.stages if each.name in self.readers):
            reader, tasks = self.readers[stage.name], [task for task in every if task.stage is stage]
            senders = before.stages[stage.name].workers if before else []
            receivers = assignment.stages[stage.name].workers
            if before is None or len({*senders, *receivers}) == 1:
                senders = receivers = []
            if not tasks:
                reader.prepare(None, receivers)
                continue
            routes = wiring.tasks[tasks[0].subtask.id].routes
            outlets = {exchange: route.outlet for exchange, route in routes.items()}
            devices, wakers = list(dict.fromkeys(task.device for task in tasks)), [task.wake for task in tasks]
            reader.prepare(SourceEpoch(assignment, senders, devices, wakers, outlets), receivers)
            if before is None:
                restored = self._context.restored
                state = restore.spout_state(self._plan, stage.head, restored) if restored else None
                reader.start(state, restored is not None and stage.name in restored.header.spouts)

    def reset_alignment(self, assignment: Assignment) -> None:
        """Forget what other workers have reported, and exchange progress with the workers of a new epoch."""
        for spout, worker in self._applied:
            self._alignments[self._groups[spout]].remove((spout, worker))
        self._assignment, self._applied = assignment, {}
        for spout, group in self._groups.items():
            workers = dict.fromkeys(worker for name in group for worker in assignment.stages[name].workers)
            self._listeners[spout] = [worker for worker in workers if worker != self._context.worker]

    def receive_progress(self, progress: SourceProgress) -> None:
        """Keep another worker's report for `exchange_progress`. Any thread may call this."""
        self._received[progress.spout, progress.worker] = progress

    def exchange_progress(self) -> float:
        """Apply other workers' reports, and send this worker's if they are due. Return when they are next due."""
        while self._received:
            self._apply(self._received.popitem()[1])
        if self._assignment is None or not any(self._listeners[spout] for spout in self.readers):
            return WHEN_WOKEN
        if (now := self._context.clocks.monotonic()) >= self._send_at:
            self._send_at = now + _PROGRESS_SECONDS
            for spout, reader in self.readers.items():
                # Until the next epoch has begun, a listener may be new, and have no executor yet.
                if (progress := reader.progress()) is not None and progress.epoch == self._assignment.epoch:
                    for worker in self._listeners[spout]:
                        self._context.send(worker, progress)
        return self._send_at

    def close(self) -> None:
        """Close every input, even if some fail."""
        with ExitStack() as stack:
            for reader in self.readers.values():
                stack.callback(reader.close)

    def _apply(self, progress: SourceProgress) -> None:
        if self._assignment is None or progress.epoch != self._assignment.epoch:
            return
        key, alignment = (progress.spout, progress.worker), self._alignments[self._groups[progress.spout]]
        before_us, behind_us = self._applied.get(key, progress).behind_us, progress.behind_us
        self._applied[key] = progress
        is_moving = BEFORE_ALL_US < before_us < behind_us < AFTER_ALL_US
        alignment.report_backlog(key, behind_us + (_REPORTS_AHEAD * (behind_us - before_us) if is_moving else 0))
        if (reader := self.readers.get(progress.spout)) is None or (epoch := reader.epoch) is None:
            alignment.report_watermark(key, progress.watermark_us)
        elif epoch.assignment is self._assignment:
            reader.receive_progress(progress)
