"""A task is one instance of a stage. It has no thread and reads no clock of its own: its caller steps it."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from streamgpu.checkpoints.model import Checkpoint, TaskState
from streamgpu.core.time import SECOND_US
from streamgpu.devices.registry import get_device
from streamgpu.operators.spec import Site
from streamgpu.planner.plan import Stage
from streamgpu.runtime.ledger import Ledger
from streamgpu.runtime.memory import StateBudget
from streamgpu.runtime.pipeline import Pipeline, Work

AGAIN = -math.inf
"""Step me again, once others have had a turn."""
WHEN_WOKEN = math.inf

Steps = Generator[float, None, None]
"""Yields the time at which to step it again, if it is not woken first. A needless step must do no harm."""


class Steppable(ABC):
    """A task, or the coordinator."""

    name: str
    own_thread = False
    """Whether it may wait, or runs users' code that may be tied to a thread."""
    busy_seconds = 0.0

    @abstractmethod
    def run(self) -> Steps:
        """Its whole life. Closing the generator cancels it."""


@dataclass(frozen=True)
class Clocks:
    monotonic: Callable[[], float]
    """Seconds, never going back."""
    wall: Callable[[], float]
    """Seconds since the epoch."""


@dataclass(frozen=True)
class Surroundings:
    """What an execution lends its tasks."""

    clocks: Clocks
    wake: Callable[[Steppable], None]
    ledger: Ledger
    budget: StateBudget
    key_groups: int
    job_id: str | None
    """None if there is no store."""
    restored: Checkpoint | None


class Task(Steppable):
    pipeline: Pipeline
    """Set by the wiring, before the first step."""

    def __init__(self, stage: Stage, index: int, around: Surroundings) -> None:
        self.name = str(stage.head)
        self.stage = stage
        self.index = index
        self.around = around
        self.lane = get_device(stage.device).lane()

    @property
    def site(self) -> Site:
        wall = self.around.clocks.wall
        return Site(self.lane, lambda: round(wall() * SECOND_US), self.index, self.stage.tasks)

    def wake(self) -> None:
        self.around.wake(self)

    def _drive(self, work: Work) -> Iterator[float]:
        """Do `work`, pausing while a channel downstream is full."""
        for _ in work:
            while self.pipeline.full:
                yield WHEN_WOKEN
        for bolt, operator in self.pipeline.holders:
            self.around.budget.update(bolt, (self, id(operator)), operator.state_bytes)

    def _restore_operators(self) -> None:
        restored = self.around.restored
        for bolt, operator in self.pipeline.stateful.items():
            if restored is not None and bolt in restored.bolts:
                read = functools.partial(restored.read, bolt, task=self.index, tasks=self.stage.tasks)
                operator.restore(restored.bolts[bolt], read, self.stage.tasks)

    def _snapshot_operators(self) -> dict[str, TaskState]:
        stateful = self.pipeline.stateful if self.around.job_id is not None else {}
        return {bolt: operator.snapshot() for bolt, operator in stateful.items()}
