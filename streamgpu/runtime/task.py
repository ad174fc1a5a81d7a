"""A task is one instance of a stage. It has no thread and reads no clock of its own: its caller steps it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass

from streamgpu.devices.registry import get_device
from streamgpu.planner.plan import Stage
from streamgpu.runtime.pipeline import Pipeline, Work

AGAIN = -math.inf
"""Step me again, once others have had a turn."""
WHEN_WOKEN = math.inf

Steps = Generator[float, None, None]
"""Yields the time at which to step the task again, if it is not woken first. A needless step must do no harm."""


@dataclass(frozen=True)
class Surroundings:
    """What a job lends its tasks."""

    clock: Callable[[], float]
    """Seconds, never going back."""
    wake: Callable[["Task"], None]
    opened: Callable[[], None]
    """To be called once by each task, when it is ready for data."""
    all_open: Callable[[], bool]


class Task(ABC):
    pipeline: Pipeline
    """Set by the wiring, before the first step."""

    own_thread = False
    """Whether it runs users' code, which may wait or be tied to a thread."""

    def __init__(self, stage: Stage, index: int, around: Surroundings) -> None:
        self.stage = stage
        self.index = index
        self.around = around
        self.lane = get_device(stage.device).lane()
        self.busy_seconds = 0.0

    def wake(self) -> None:
        self.around.wake(self)

    @abstractmethod
    def run(self) -> Steps:
        """The task's whole life. Closing the generator cancels it."""

    def _drive(self, work: Work) -> Iterator[float]:
        """Do `work`, pausing while a channel downstream is full."""
        for _ in work:
            while self.pipeline.full:
                yield WHEN_WOKEN
