"""A running topology."""

import logging
import threading
import time
from typing import Any

from streamgpu.core.errors import EngineError, StreamError
from streamgpu.devices.registry import get_device
from streamgpu.planner.graph import Read
from streamgpu.planner.plan import Plan, Stage
from streamgpu.runtime import metrics, wiring
from streamgpu.runtime.dispatcher import Dispatcher
from streamgpu.runtime.feed import Feed
from streamgpu.runtime.report import Report
from streamgpu.runtime.task import Surroundings, Task

# After a failure, how long the other tasks get to close. One that is stuck in a user's code is left behind.
_CLOSING_SECONDS = 2.0
_log = logging.getLogger("streamgpu")


class Job:
    """Made by `Topology.start`. Its methods may be called from any thread but the job's own."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._lock = threading.Lock()
        self._over = threading.Event()
        self._closed = threading.Event()
        self._error: StreamError | None = None
        self._started_at = self._ended_at = 0.0
        self._dispatchers: dict[Task, Dispatcher] = {}
        reading = [stage for stage in plan.stages if isinstance(stage.head.step, Read)]
        self._feeds = {stage: Feed(stage, plan.graph.latency_us) for stage in reading}
        around = Surroundings(time.monotonic, self._wake, self._on_open, lambda: self._unopened == 0)
        self._tasks = {stage: wiring.make_tasks(stage, around, self._feeds.get(stage)) for stage in plan.stages}
        self._unopened = self._running = sum(stage.tasks for stage in plan.stages)
        try:
            self._prepare()
        except BaseException:
            for feed in self._feeds.values():
                feed.poller.close_all()
            raise

    def metrics(self) -> dict[str, Any]:
        """Return the counts so far, in values that JSON can hold."""
        return {"seconds": self._seconds(), **metrics.measure(self._tasks, self._feeds)}

    def stop(self, drain: bool = False) -> Report:
        """Stop reading, deliver all that was read, and wait for the end.

        `drain=True` closes every open window. So does `drain=False` when there is no checkpoint to keep them in.
        """
        self._ask_to_stop()
        return self.wait()

    def wait(self, timeout: float | None = None) -> Report:
        """Wait for the end, and raise the job's error if it failed. TimeoutError leaves the job running."""
        if not self._over.wait(timeout):
            raise TimeoutError(f'topology "{self._plan.graph.name}" is still running')
        if self._error is not None:
            self._closed.wait(self._ended_at + _CLOSING_SECONDS - time.monotonic())
            raise self._error
        counts = {name: value for name, value in self.metrics().items() if name.startswith("rows_")}
        return Report(
            name=self._plan.graph.name,
            seconds=self._seconds(),
            max_delay_needed=metrics.delays_needed(self._tasks),
            stopped=any(feed.cut_short for feed in self._feeds.values()),
            **counts,
        )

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

    def _launch(self) -> None:
        tasks = [task for instances in self._tasks.values() for task in instances]
        groups = [([task], 1, task.stage.name) for task in tasks if task.own_thread]
        groups.append(([task for task in tasks if not task.own_thread], self._plan.threads, "worker"))
        dispatchers = [Dispatcher(group, self._on_end) for group, _, _ in groups]
        for dispatcher, (group, _, _) in zip(dispatchers, groups, strict=True):
            self._dispatchers |= dict.fromkeys(group, dispatcher)
        self._started_at = time.monotonic()
        for dispatcher, (_, threads, name) in zip(dispatchers, groups, strict=True):
            dispatcher.start(threads, name)

    def _ask_to_stop(self) -> None:
        for feed in self._feeds.values():
            feed.stop()

    def _cancel(self, error: StreamError) -> None:
        with self._lock:
            if self._error is not None:
                _log.error("While the job was ending: %s", error)
                return
            self._error, self._ended_at = error, time.monotonic()
        for dispatcher in set(self._dispatchers.values()):
            dispatcher.cancel()
        self._over.set()

    def _seconds(self) -> float:
        return (self._ended_at or time.monotonic()) - self._started_at

    def _wake(self, task: Task) -> None:
        self._dispatchers[task].wake(task)

    def _on_open(self) -> None:
        with self._lock:
            self._unopened -= 1
            if self._unopened:
                return
        for stage in self._feeds:
            for task in self._tasks[stage]:
                task.wake()

    def _on_end(self, task: Task, error: BaseException | None) -> None:
        if error is not None:
            self._cancel(_for_users(error, task))
        try:
            if task.stage in self._feeds:
                self._feeds[task.stage].leave()
        except Exception as closing:
            self._cancel(_for_users(closing, task))
        del task.pipeline  # A job that is kept for its counts must not keep its tables.
        with self._lock:
            self._running -= 1
            if self._running:
                return
            self._ended_at = self._ended_at or time.monotonic()
        self._closed.set()
        self._over.set()


def _for_users(error: BaseException, task: Task) -> StreamError:
    if isinstance(error, StreamError):
        return error
    if isinstance(error, MemoryError):
        wrapped = StreamError(f"{task.stage.head} ran out of memory: {error}")
    else:
        wrapped = EngineError(f"a bug in streamgpu stopped {task.stage.head}: {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
