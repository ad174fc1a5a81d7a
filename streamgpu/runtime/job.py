"""A running topology, which restarts from its last checkpoint after a fault that may pass."""

import logging
import threading
import time
from collections import Counter
from datetime import timedelta
from typing import Any

from streamgpu.core.errors import EngineError, StreamError, TransientError
from streamgpu.planner.plan import Plan
from streamgpu.runtime.coordinator import Checkpointing
from streamgpu.runtime.report import Report
from streamgpu.runtime.threaded import ThreadedRun

# After a failure, how long the other tasks get to close. One that is stuck in a user's code is left behind.
_CLOSING_SECONDS = 2.0
# A restart waits longer, and does not go ahead beside a task that might still write.
_CLOSING_TO_RESTART_SECONDS = 180.0
_BACKOFF_SECONDS = (1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
_HEALTHY_SECONDS = 300.0
"""A run that lasts this long, and completes a checkpoint, has all its restarts again."""
_log = logging.getLogger("streamgpu")


class Job:
    """Made by `Topology.start`. Its methods may be called from any thread but the job's own."""

    def __init__(self, plan: Plan, checkpointing: Checkpointing | None) -> None:
        self._plan = plan
        self._checkpointing = checkpointing
        self._over = threading.Event()
        self._stopping = threading.Event()
        self._drain = False
        self._error: StreamError | None = None
        self._started_at = self._ended_at = 0.0
        self._restarts = self._checkpoints = 0
        self._delays_needed: dict[str, timedelta] = {}
        try:
            self._current = ThreadedRun(plan, checkpointing), Counter[str]()
            """With the rows that earlier runs of this job made durable. One value, so that readers see a pair."""
        except BaseException:
            self._release_store()
            raise
        restored = self._run.execution.restored
        self._resumed = restored.header if restored else None
        for spout in self._run.execution.unread_spouts:
            _log.warning('spout "%s" has new input, which is not read, since it had ended in the checkpoint.', spout)

    def metrics(self) -> dict[str, Any]:
        """Return the counts so far, in values that JSON can hold."""
        run, earlier = self._current
        measured, coordinator = run.execution.metrics(), run.execution.coordinator
        checkpoints = {
            "completed": self._checkpoints + coordinator.completed,
            "number": coordinator.last.number if coordinator.last else None,
            "seconds": coordinator.last_seconds if coordinator.last else None,
        }
        return measured | {name: measured[name] + rows for name, rows in earlier.items()} | {
            "seconds": self._seconds(),
            "restarts": self._restarts,
            "checkpoints": checkpoints if self._checkpointing else None,
        }  # fmt: skip

    def stop(self, *, drain: bool = False) -> Report:
        """Stop reading, deliver all that was read, and wait for the end.

        Open windows are kept in a last checkpoint, for the next run. With `drain=True`, or with no checkpoints, they
        are closed and written, and the job is finished for good.
        """
        self._ask_to_stop(drain)
        return self.wait()

    def wait(self, timeout: float | None = None) -> Report:
        """Wait for the end, and raise the job's error if it failed. TimeoutError leaves the job running."""
        if not self._over.wait(timeout):
            raise TimeoutError(f'topology "{self._plan.graph.name}" is still running')
        if self._error is not None:
            raise self._error
        execution = self._run.execution
        last = execution.coordinator.last
        assert last is not None
        return Report(
            name=self._plan.graph.name,
            seconds=self._seconds(),
            max_delay_needed=self._delays_needed,
            stopped=execution.coordinator.stopped,
            suspended=last.status == "suspended",
            checkpoint=last.number if self._checkpointing else None,
            resumed_from=self._resumed.number if self._resumed else None,
            restarts=self._restarts,
            _was_finished=self._resumed is not None and self._resumed.status == "finished",
            _unread_spouts=tuple(execution.unread_spouts),
            **{name: value for name, value in self.metrics().items() if name.startswith("rows_")},
        )

    @property
    def _run(self) -> ThreadedRun:
        return self._current[0]

    def _launch(self) -> None:
        self._started_at = time.monotonic()
        threading.Thread(target=self._supervise, name="streamgpu-job", daemon=True).start()

    def _ask_to_stop(self, drain: bool = False) -> None:
        if not self._stopping.is_set():
            self._drain = drain
            self._stopping.set()
        self._run.execution.coordinator.stop(self._drain)

    def _cancel(self, error: StreamError) -> None:
        self._stopping.set()
        self._run.cancel(error)

    def _supervise(self) -> None:
        try:
            self._run_and_restart()
        except StreamError as error:
            self._error = error
        except BaseException as error:
            self._error = EngineError(f"a bug in streamgpu stopped the job: {type(error).__name__}: {error}")
            self._error.__cause__ = error
        self._ended_at = time.monotonic()
        self._run.closed.wait(_CLOSING_SECONDS)
        try:
            self._release_store()
        except StreamError as error:
            self._error = self._error or error
        finally:
            self._over.set()

    def _run_and_restart(self) -> None:
        failures = 0
        while True:
            run, started = self._run, time.monotonic()
            run.launch()
            run.over.wait()
            for spout, delay in run.execution.delays_needed().items():
                self._delays_needed[spout] = max(delay, self._delays_needed.get(spout, delay))
            if run.error is None:
                return
            if not self._restarts and not run.execution.coordinator.opened:
                raise run.error  # More likely a wrong address than a fault that will pass.
            if time.monotonic() - started > _HEALTHY_SECONDS and run.execution.coordinator.completed:
                failures = 0
            failures = self._restart(run.error, failures)

    def _restart(self, error: StreamError, failures: int) -> int:
        """Make the next run, and return how many tries it has taken so far. Raise `error` if there is to be none."""
        failed, earlier = self._current
        while True:
            if not isinstance(error, TransientError) or self._checkpointing is None or self._stopping.is_set():
                raise error
            if failures == len(_BACKOFF_SECONDS):
                error.args = (f"{error}\nThe job gave up after {failures} restarts. Its last checkpoint is whole.",)
                raise error
            _log.warning("Restarting from the last checkpoint in %g s: %s", _BACKOFF_SECONDS[failures], error)
            if self._stopping.wait(_BACKOFF_SECONDS[failures]) or not failed.closed.wait(_CLOSING_TO_RESTART_SECONDS):
                raise error
            failures += 1
            try:
                run = ThreadedRun(self._plan, self._checkpointing)
            except StreamError as again:
                error = again
                continue
            coordinator, restored = failed.execution.coordinator, run.execution.restored
            self._checkpoints += coordinator.completed
            self._restarts += 1
            self._current = run, earlier + coordinator.counts_at(restored.header.number if restored else 0)
            if self._stopping.is_set():
                run.execution.coordinator.stop(self._drain)
            return failures

    def _release_store(self) -> None:
        if self._checkpointing is not None:
            self._checkpointing.store.close()

    def _seconds(self) -> float:
        return (self._ended_at or time.monotonic()) - self._started_at
