"""Holds a barrier back until the spouts of one transaction log all stand between the same two transactions."""

from collections.abc import Callable, Collection

from streamgpu.runtime.messages import BoundaryReport, InjectBarrier
from streamgpu.runtime.source.partitions import Partitions

LogReader = tuple[str, str]
"""A spout and a worker that runs it."""


class BoundaryAlignment:
    """One `SourceReader`'s part in choosing the place in a transaction log at which a barrier goes.

    Each reader heads for the latest boundary that any of them needs, and tells the others where it is heading and
    whether it has arrived. Once all have arrived at one boundary, none can need a later one, so each lets its barrier
    go. Only one barrier is under way at a time, and a reader's reports arrive in order, so they need no number.
    """

    def __init__(self, me: LogReader, partitions: Partitions, send: Callable[[str, BoundaryReport], None]) -> None:
        self._me = me
        self._partitions = partitions
        self._send = send
        self._reports: dict[LogReader, tuple[int, bool]] = {}
        self._readers: Collection[LogReader] = ()
        self.order: InjectBarrier | None = None
        """The barrier that is held back."""
        self.must_read = False
        """Whether that barrier waits for this reader, which must then read on even if the job is paused."""

    def hold(self, order: InjectBarrier, readers: Collection[LogReader]) -> None:
        self._readers, self.must_read, self.order = readers, False, order

    def receive(self, report: BoundaryReport) -> None:
        """Any thread may call this, perhaps before the barrier has come here."""
        self._reports[report.sender] = report.boundary, report.is_reached

    def release(self, has_polled: bool) -> InjectBarrier | None:
        """Return the barrier, if its time has come. Call it under the reader's lock, before and after each poll.

        A reader that has not yet polled stands where a checkpoint left it. If all do, nothing needs to be read, so
        a run's first checkpoint comes before its first row.
        """
        if self.order is None:
            return None
        boundary = max((boundary for boundary, _ in list(self._reports.values())), default=0)
        is_reached = True
        if has_polled or boundary:
            boundary = max(boundary, self._partitions.next_boundary())
            is_reached = self._partitions.stop_at(boundary)
        self.must_read = not is_reached
        if self._reports.get(self._me) != (boundary, is_reached):
            self._reports[self._me] = boundary, is_reached
            for spout, worker in self._readers:
                if (spout, worker) != self._me:
                    self._send(worker, BoundaryReport(spout, self._me, boundary, is_reached))
        if any(self._reports.get(reader) != (boundary, True) for reader in self._readers):
            return None
        order, self.order, self._reports = self.order, None, {}
        self._partitions.stop_at(None)
        return order
