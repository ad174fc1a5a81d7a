"""The contract between the parts of a job, which have no threads, and whatever steps them."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Protocol

from streamgpu.core.errors import EngineError, StreamError
from streamgpu.devices.base import DeviceStream
from streamgpu.runtime.memory import StateBudget

AGAIN = -math.inf
"""Step me again, once others have had a turn."""
WHEN_WOKEN = math.inf

Steps = Generator[float, None, None]
"""Yields the time at which to step it again, if it is not woken first. A needless step must do no harm."""


class Steppable(ABC):
    """A part of a job that runs as a generator: a task, an executor or the job master. Hosts call it a member."""

    name: str
    device = "cpu"
    own_thread = False
    """Whether it may wait, or runs users' code that may be tied to a thread."""
    python = False
    """Whether it runs a user's Python for each batch, and so holds the GIL."""
    drains = False
    """Whether it works off what other members made. It goes first, so that rows and barriers meet short queues."""
    batches_in_flight = 0
    """About how many micro-batches' worth of memory it takes, apart from its state: queued, in work and buffered."""
    busy_seconds = cpu_seconds = longest_step_seconds = 0.0
    step_began: float | None = None
    """By the monotonic clock, while it is in a step."""
    step_began_cpu: float | None = None
    """By its thread's CPU clock, if its host has threads."""

    @property
    def state_bytes(self) -> int:
        """What it holds on its device. Asked between its steps."""
        return 0

    @abstractmethod
    def run(self) -> Steps:
        """Return the generator of all its steps. Closing the generator cancels it."""

    def backlog(self) -> tuple[int, float | None]:
        """Return about how many bytes wait for it, and since when if that is known. It takes no lock."""
        return 0, None

    def move_to_host(self) -> bool:
        """Ask for its state to be moved to the host, and return whether that can be done."""
        return False

    def spill_from_device(self) -> bool:
        """Ask it to spill its state though it stays on its device, and return whether it will. From any thread."""
        return False


@dataclass(frozen=True)
class Clocks:
    """The clocks that a job reads, which a test replaces."""

    monotonic: Callable[[], float]
    """Seconds, never going back."""
    wall: Callable[[], float]
    """Seconds since the epoch."""


SYSTEM_CLOCKS = Clocks(time.monotonic, time.time)


class TaskHost(Protocol):
    """The runner of one executor and its tasks: a `Tenant` on real threads, or a test on its own thread."""

    budget: StateBudget

    def add(self, member: Steppable) -> None: ...

    def wake(self, member: Steppable) -> None:
        """Harmless before `add`, and after the member's end."""

    def wake_soon(self, member: Steppable, lingers: bool) -> None:
        """Wake a member for a little work, once the caller's step is over.

        If it `lingers` it may wait for more to come: a small part of the latency target, and only while others work.
        """

    def stream(self, device_name: str) -> DeviceStream: ...

    def batch_bytes(self, device_name: str) -> int:
        """How large a micro-batch may be now."""

    def batch_seconds(self) -> float:
        """How long a micro-batch may take now."""

    def metrics(self) -> dict[str, Any]: ...


def for_users(error: BaseException, who: str) -> StreamError:
    """Return any error as a `StreamError`. `who` names the task, or the other part of a job, that raised it."""
    if isinstance(error, StreamError):
        return error
    if isinstance(error, MemoryError):
        wrapped = StreamError(f"{who} ran out of memory: {error}")
    else:
        wrapped = EngineError(f"a bug in streamgpu stopped {who}: {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
