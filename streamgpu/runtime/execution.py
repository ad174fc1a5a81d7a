"""One attempt at running a plan, from a checkpoint or from the start. It has no threads: its owner steps it."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from streamgpu.core.errors import EngineError, StreamError
from streamgpu.devices.registry import get_device
from streamgpu.planner.graph import Read
from streamgpu.planner.plan import Plan, Stage
from streamgpu.runtime import metrics, recovery, wiring
from streamgpu.runtime.coordinator import Checkpointing, Coordinator
from streamgpu.runtime.feed import Feed
from streamgpu.runtime.ledger import Ledger
from streamgpu.runtime.memory import StateBudget
from streamgpu.runtime.pace import make_paces
from streamgpu.runtime.task import Clocks, Steppable, Surroundings, Task

_log = logging.getLogger("streamgpu")


class Execution:
    """Making one reaches the inputs and compiles the kernels. Then step each of `members`, and report its `end`."""

    def __init__(
        self, plan: Plan, checkpointing: Checkpointing | None, clocks: Clocks, wake: Callable[[Steppable], None]
    ) -> None:
        self._plan = plan
        self.restored = checkpointing.store.latest() if checkpointing else None
        if self.restored is not None:
            recovery.check_restorable(plan, self.restored)
        self._budget = StateBudget(plan.graph.memory_limit_bytes)
        ledger = Ledger(lambda: wake(self.coordinator))
        job_id = checkpointing.store.job_id if checkpointing else None
        around = Surroundings(clocks, wake, ledger, self._budget, plan.graph.key_groups, job_id, self.restored)
        self._feeds = self._make_feeds(around, checkpointing is not None and checkpointing.suspend_at_end)
        self._tasks = {stage: wiring.make_tasks(stage, around, self._feeds.get(stage)) for stage in plan.stages}
        tasks = [task for instances in self._tasks.values() for task in instances]
        feeds = {stage.name: feed for stage, feed in self._feeds.items()}
        self.coordinator = Coordinator(plan.graph, tasks, feeds, checkpointing, around)
        self.members: list[Steppable] = [*tasks, self.coordinator]
        self._lock = threading.Lock()
        self._readers = {self.coordinator, *(task for stage in self._feeds for task in self._tasks[stage])}
        try:
            self._prepare()
        except BaseException:
            self.close_inputs()
            raise

    @property
    def unread_spouts(self) -> list[str]:
        """Those that had ended in the checkpoint, and have had input since."""
        return [stage.name for stage, feed in self._feeds.items() if feed.has_unread_input]

    def metrics(self) -> dict[str, Any]:
        return metrics.measure(self._tasks, self._feeds) | {"state_bytes": dict(self._budget.by_bolt())}

    def delays_needed(self) -> dict[str, Any]:
        return metrics.delays_needed(self._tasks)

    def end(self, member: Steppable, error: BaseException | None) -> StreamError | None:
        """Tidy up after a member, and return what users should hear, if it or the tidying failed."""
        if isinstance(member, Task):
            del member.pipeline  # A job that is kept for its counts must not keep its tables.
        with self._lock:
            # Partitions outlast the spouts' tasks, since the last checkpoint is reported to their spout.
            last = self._readers == {member}
            self._readers.discard(member)
        try:
            if last:
                self.close_inputs()
        except Exception as closing:
            if error is not None:
                _log.error("While the job was ending: %s", closing)
            error = error or closing
        return None if error is None else _for_users(error, member.name)

    def close_inputs(self) -> None:
        errors = []
        for feed in self._feeds.values():
            try:
                feed.partitions.close_all()
            except Exception as error:
                errors.append(error)
        if errors:
            raise errors[0]

    def _make_feeds(self, around: Surroundings, suspend_at_end: bool) -> dict[Stage, Feed]:
        plan = self._plan
        reads = {stage: stage.head.step for stage in plan.stages if isinstance(stage.head.step, Read)}
        # Beside an unbounded spout a job has no end to suspend at, and a bounded one must not hold its windows open.
        suspends = suspend_at_end and all(read.spout.bounded for read in reads.values())
        paces = make_paces(plan.graph.nodes)
        restored = self.restored
        states = {stage: recovery.spout_state(plan, stage.head, restored) if restored else None for stage in reads}
        latency_us = plan.graph.latency_us
        return {stage: Feed(stage, around, states[stage], paces[stage.head], latency_us, suspends) for stage in reads}

    def _prepare(self) -> None:
        """Inputs are reached first, since a wrong address should not wait for the compiler."""
        for stage, feed in self._feeds.items():
            feed.start([task.wake for task in self._tasks[stage]])
        by_device: dict[str, list[Stage]] = {}
        for stage in self._plan.stages:
            by_device.setdefault(stage.device, []).append(stage)
        for device, stages in by_device.items():
            get_device(device).prepare([kernel for stage in stages for kernel in self._plan.kernels(stage)])
        wiring.connect(self._plan, self._tasks, self._feeds)


def _for_users(error: BaseException, who: str) -> StreamError:
    if isinstance(error, StreamError):
        return error
    if isinstance(error, MemoryError):
        wrapped = StreamError(f"{who} ran out of memory: {error}")
    else:
        wrapped = EngineError(f"a bug in streamgpu stopped {who}: {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
