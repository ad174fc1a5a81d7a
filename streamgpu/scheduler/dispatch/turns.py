"""Start-time fair queuing: whoever has had the least time, weighed by its share, goes next."""

from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

from streamgpu.scheduler.dispatch.policy import Step

Key = TypeVar("Key", bound=Hashable)


class Turns(Generic[Key]):
    def __init__(self) -> None:
        self._used: dict[Key, float] = {}
        self._clock = 0.0
        """What the last to be picked had used. Nobody counts as having used less, so idleness earns no credit."""

    def first(self, waiting: Sequence[Step], key: Callable[[Step], Key]) -> Step:
        for step in waiting:
            self._used[key(step)] = max(self._used.get(key(step), 0.0), self._clock)
        chosen = min(waiting, key=lambda step: (self._used[key(step)], step.ready_at))
        self._clock = self._used[key(chosen)]
        return chosen

    def charge(self, key: Key, weighed_seconds: float) -> None:
        self._used[key] += weighed_seconds

    def forget(self, key: Key) -> None:
        self._used.pop(key, None)
