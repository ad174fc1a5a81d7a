"""What the CUDA device needs of a driver. Addresses are plain ints, and every failure is a `DeviceError`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from streamgpu.kernels.kernel import Kernel


class Event(ABC):
    """A point in a stream."""

    @abstractmethod
    def done(self) -> bool:
        """Whether the stream has passed it. Never blocks."""

    @abstractmethod
    def synchronize(self) -> None:
        """Return when the stream has passed it."""


class Stream(ABC):
    """A queue of work, which runs in order and at any time before a `synchronize`. It ends with its last reference.

    Allocating and freeing are queued work too, as with `cudaMallocAsync`. Memory may be used between the two, by this
    stream or by one that events order between them. Host memory must stay as it is until its copy has run.
    """

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """Return an address that is a multiple of 64. `nbytes` is not 0."""

    @abstractmethod
    def free(self, address: int) -> None:
        """May be called from any thread, and from a finaliser."""

    @abstractmethod
    def fill(self, address: int, byte: int, nbytes: int) -> None: ...

    @abstractmethod
    def copy_to_device(self, address: int, host: int, nbytes: int) -> None: ...

    @abstractmethod
    def copy_to_host(self, host: int, address: int, nbytes: int) -> None: ...

    @abstractmethod
    def launch(self, function: Any, blocks: int, block_threads: int, parameters: bytes) -> None:
        """`function` is from `Driver.load`, and `parameters` has 8 bytes for each of its own."""

    @abstractmethod
    def record(self) -> Event:
        """Return the point after the work queued so far."""

    @abstractmethod
    def wait_for(self, event: Event) -> None:
        """Hold back later work until another stream has passed `event`. The host does not wait."""

    @abstractmethod
    def synchronize(self) -> None:
        """Return when the work queued so far is done."""


class Driver(ABC):
    """One GPU. Any thread may call it."""

    description: str
    resident_threads: int
    """How many threads it runs at once."""
    memory_bytes: int
    """What was free when it was opened."""

    @abstractmethod
    def stream(self, priority: int = 0, groups: tuple[int, ...] = ()) -> Stream:
        """A lower `priority` is more urgent. With `groups`, its kernels run only on those multiprocessors."""

    @abstractmethod
    def group_count(self) -> int:
        """Return how many equal groups its multiprocessors form, or raise if they cannot be partitioned."""

    @abstractmethod
    def load(self, kernels: Sequence[Kernel]) -> list[Any]:
        """Compile and load kernels, and return a function for each."""

    @abstractmethod
    def allocate_pinned(self, nbytes: int) -> int:
        """Return page-locked host memory, aligned to 64 bytes. Slow."""

    @abstractmethod
    def free_pinned(self, host: int) -> None:
        """Slow: it may wait for the whole GPU."""

    @abstractmethod
    def memory_in_use(self) -> int:
        """Return the bytes of device memory that have been allocated and not freed."""
