"""Where tasks and the coordinator meet. Only one checkpoint is under way at a time."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from streamgpu.checkpoints.model import TaskState


@dataclass(frozen=True)
class Share:
    """What a task adds to a checkpoint, as the barrier passes it."""

    stage: str
    task: int
    bolts: Mapping[str, TaskState] = field(default_factory=dict)
    prepared: bytes | None = None
    """A sink's."""
    counts: Counter[str] = field(default_factory=Counter)
    """Its rows so far, which stand if the job restarts from this checkpoint."""


class Ledger:
    def __init__(self, wake_coordinator: Callable[[], None]) -> None:
        self._wake = wake_coordinator
        self._lock = threading.Lock()
        self._arrivals = Counter[str]()
        self._shares: list[Share] = []
        self.recovered = False
        """Whether the restored checkpoint is recorded as committed, so that sinks may discard the rest."""
        self.reading = False
        """Whether every task is open, so that spouts may read."""
        self.durable = -1
        """The newest checkpoint that sinks may commit."""
        self.settled = -1
        """The newest that is recorded as committed."""

    def arrive(self, point: str) -> None:
        """Say that a task has got this far: "replayed", "opened", "exhausted" or "committed"."""
        with self._lock:
            self._arrivals[point] += 1
        self._wake()

    def take_arrivals(self, point: str, count: int) -> bool:
        """Whether `count` tasks have arrived. If so, the count starts afresh."""
        with self._lock:
            if self._arrivals[point] < count:
                return False
            del self._arrivals[point]
            return True

    def add(self, share: Share) -> None:
        with self._lock:
            self._shares.append(share)
        self._wake()

    def take_shares(self, count: int) -> list[Share] | None:
        with self._lock:
            if len(self._shares) < count:
                return None
            shares, self._shares = self._shares, []
            return shares
