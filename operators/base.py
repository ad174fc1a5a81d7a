"""The private contract between the runtime and the bolts that a task runs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from streamgpu.columns.batch import Batch


class Operator(ABC):
    """One task's instance of a built-in bolt, bound to that task's lane.

    The runtime exhausts each returned iterable before the next call, and pauses in between its batches while the
    channels downstream are full. So a large output is yielded in pieces, lazily.
    """

    @abstractmethod
    def process(self, batch: Batch) -> Iterable[Batch]:
        """Take a batch, in which no kept row is earlier than the last watermark. It may have no kept row."""

    def advance(self, watermark_us: int) -> Iterable[Batch]:
        """Emit what the watermark completes, before it is passed on. `AFTER_ALL_US` ends the stream."""
        return ()

    def flush(self) -> Iterable[Batch]:
        """Emit what is buffered but is not state, ahead of a barrier."""
        return ()
