"""Picks whose step runs next on a set of threads: today, the task that has been ready for longest."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from streamgpu.runtime.task import AGAIN, WHEN_WOKEN, Steppable, Steps


class Dispatcher:
    def __init__(self, tasks: Sequence[Steppable], ended: Callable[[Steppable, BaseException | None], None]) -> None:
        """`ended` is called once for each task, with its error if it failed."""
        self._steps: dict[Steppable, Steps] = {task: task.run() for task in tasks}
        self._ended = ended
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._ready = deque(tasks)
        self._parked: dict[Steppable, float] = {}
        """Until when. A task that is neither here nor ready is being stepped."""
        self._woken: set[Steppable] = set()
        self._cancelled = False

    def start(self, threads: int, name: str) -> None:
        # Daemons, so that a bolt that never returns cannot keep the process alive.
        for number in range(min(threads, len(self._steps))):
            threading.Thread(target=self._serve, name=f"streamgpu-{name}-{number}", daemon=True).start()

    def wake(self, task: Steppable) -> None:
        with self._lock:
            if self._parked.pop(task, None) is None:
                self._woken.add(task)  # It may be past the point where it would have seen the news.
            else:
                self._ready.append(task)
                self._changed.notify()

    def cancel(self) -> None:
        """End every task at its next step."""
        with self._lock:
            self._cancelled = True
            self._ready.extend(self._parked)
            self._parked.clear()
            self._changed.notify_all()

    def _serve(self) -> None:
        while (task := self._next()) is not None:
            started = time.perf_counter()
            try:
                if self._cancelled:
                    self._steps[task].close()
                next_step = next(self._steps[task], None)
            except BaseException as error:
                self._end(task, error)
                continue
            task.busy_seconds += time.perf_counter() - started
            if next_step is None:
                self._end(task, None)
            else:
                self._park(task, next_step)

    def _next(self) -> Steppable | None:
        with self._lock:
            while self._steps:
                now, soonest = time.monotonic(), min(self._parked.values(), default=WHEN_WOKEN)
                if soonest <= now:
                    for task in [task for task, until in self._parked.items() if until <= now]:
                        del self._parked[task]
                        self._ready.append(task)
                if self._ready:
                    task = self._ready.popleft()
                    self._woken.discard(task)
                    if self._ready or soonest != WHEN_WOKEN:
                        self._changed.notify()  # This step may be long, so another thread takes over the watch.
                    return task
                self._changed.wait(None if soonest == WHEN_WOKEN else min(soonest - now, threading.TIMEOUT_MAX))
            return None

    def _park(self, task: Steppable, until: float) -> None:
        with self._lock:
            if until == AGAIN or task in self._woken or self._cancelled:
                self._ready.append(task)
            else:
                self._parked[task] = until

    def _end(self, task: Steppable, error: BaseException | None) -> None:
        with self._lock:
            del self._steps[task]
            self._changed.notify_all()
        self._ended(task, error)
