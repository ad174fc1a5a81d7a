"""Runs an execution on real threads, by the real clock."""

import logging
import threading
import time

from streamgpu.core.errors import StreamError
from streamgpu.planner.plan import Plan
from streamgpu.runtime.coordinator import Checkpointing
from streamgpu.runtime.dispatcher import Dispatcher
from streamgpu.runtime.execution import Execution
from streamgpu.runtime.task import Clocks, Steppable

_log = logging.getLogger("streamgpu")


class ThreadedRun:
    def __init__(self, plan: Plan, checkpointing: Checkpointing | None) -> None:
        self._threads = plan.threads
        self._dispatchers: dict[Steppable, Dispatcher] = {}
        self.execution = Execution(plan, checkpointing, Clocks(time.monotonic, time.time), self._wake)
        members = self.execution.members
        self._pool = Dispatcher([member for member in members if not member.own_thread], self._on_end)
        self._dispatchers = {m: Dispatcher([m], self._on_end) if m.own_thread else self._pool for m in members}
        self._lock = threading.Lock()
        self._running = len(members)
        self.error: StreamError | None = None
        self.over = threading.Event()
        """Set at the first error, or when all is done."""
        self.closed = threading.Event()
        """Set when every member has ended."""

    def launch(self) -> None:
        self._pool.start(self._threads, "worker")
        for member, dispatcher in self._dispatchers.items():
            if dispatcher is not self._pool:
                dispatcher.start(1, member.name)

    def cancel(self, error: StreamError) -> None:
        with self._lock:
            if self.error is not None:
                _log.error("While the job was ending: %s", error)
                return
            self.error = error
        for dispatcher in set(self._dispatchers.values()):
            dispatcher.cancel()
        self.over.set()

    def _wake(self, member: Steppable) -> None:
        if self._dispatchers:  # Until there are any, every member has its first step still to come.
            self._dispatchers[member].wake(member)

    def _on_end(self, member: Steppable, raised: BaseException | None) -> None:
        if (error := self.execution.end(member, raised)) is not None:
            self.cancel(error)
        with self._lock:
            self._running -= 1
            if self._running:
                return
        self.closed.set()
        self.over.set()
