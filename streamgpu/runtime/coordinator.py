"""Drives an execution: opens it, takes its checkpoints one at a time, and ends it with a last barrier.

A checkpoint goes: barriers from the spouts; a share from every task, sinks' `prepare` among them; the store; the
sinks' `commit`; a record that they have. With no store the last barrier still goes that way, so sinks commit only if
the whole job has succeeded.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from streamgpu.checkpoints.model import Header, Snapshot, Status, Store, TaskState
from streamgpu.core.errors import BoltError
from streamgpu.planner.graph import Aggregate, Graph
from streamgpu.runtime.channel import Barrier
from streamgpu.runtime.feed import Feed
from streamgpu.runtime.ledger import Share
from streamgpu.runtime.recovery import sinks_after
from streamgpu.runtime.sink_task import SinkTask
from streamgpu.runtime.task import AGAIN, WHEN_WOKEN, Steppable, Steps, Surroundings, Task


@dataclass(frozen=True)
class Checkpointing:
    store: Store
    interval_seconds: float
    suspend_at_end: bool = False


class Coordinator(Steppable):
    name = "the coordinator"
    own_thread = True  # It writes the checkpoints, in the background of the tasks.

    def __init__(
        self,
        graph: Graph,
        tasks: Sequence[Task],
        feeds: Mapping[str, Feed],
        checkpointing: Checkpointing | None,
        around: Surroundings,
    ) -> None:
        self._graph = graph
        self._tasks = tasks
        self._sinks = [task for task in tasks if isinstance(task, SinkTask)]
        self._sinks_after = {n.name: sinks_after(graph, n) for n in graph.nodes if isinstance(n.step, Aggregate)}
        self._feeds = feeds
        self._checkpointing = checkpointing
        self._around = around
        self._ledger = around.ledger
        self._drain: bool | None = None
        self._due_at = WHEN_WOKEN
        self._counts: deque[tuple[int, Counter[str]]] = deque(maxlen=2)
        self.completed = 0
        self.last: Header | None = None
        self.last_seconds = 0.0
        self.opened = self.stopped = False

    def stop(self, drain: bool) -> None:
        """The first request stands."""
        if self._drain is None:
            self._drain = drain or self._checkpointing is None
        self._around.wake(self)

    def checkpoint_now(self) -> None:
        self._due_at = AGAIN
        self._around.wake(self)

    def counts_at(self, number: int) -> Counter[str]:
        """Return the rows of this execution that a checkpoint covers. One whose write failed may yet be durable."""
        return dict(self._counts).get(number, Counter())

    def run(self) -> Steps:
        yield from self._open()
        clock, feeds = self._around.clocks.monotonic, self._feeds.values()
        while self._drain is None and not all(feed.exhausted for feed in feeds):
            if self._checkpointing is None:
                yield WHEN_WOKEN
            elif clock() < self._due_at:
                yield self._due_at
            else:
                yield from self._checkpoint("running")
        self.stopped = not all(feed.exhausted for feed in feeds)
        suspend_at_end = self._checkpointing is not None and self._checkpointing.suspend_at_end
        drain = self._drain or (not self.stopped and not suspend_at_end) or all(feed.ended for feed in feeds)
        for feed in feeds if drain else ():
            feed.drain()
        yield from self._checkpoint("finished" if drain else "suspended")

    def _open(self) -> Iterator[float]:
        ledger, restored = self._ledger, self._around.restored
        if self._checkpointing is not None:
            yield from self._until(lambda: ledger.take_arrivals("replayed", len(self._sinks)))
            if restored is not None and not restored.committed:
                self._checkpointing.store.mark_committed(restored.header.number)
            ledger.recovered = True
            self._wake(self._sinks)
        yield from self._until(lambda: ledger.take_arrivals("opened", len(self._tasks)))
        self.opened = True
        if self._checkpointing is not None:
            self._due_at = self._around.clocks.monotonic() + self._checkpointing.interval_seconds
            if restored is None:
                # Or a crash before the first interval would move a start at "latest", and lose what lay between.
                yield from self._checkpoint("running")
        ledger.reading = True
        self._wake(self._tasks)

    def _checkpoint(self, status: Status) -> Iterator[float]:
        ledger, clock = self._ledger, self._around.clocks.monotonic
        store = self._checkpointing.store if self._checkpointing else None
        number, started = store.next_number() if store else 0, clock()
        if self._checkpointing is not None:
            self._due_at = started + self._checkpointing.interval_seconds
        for feed in self._feeds.values():
            feed.cut(Barrier(number, last=status != "running"))
        while (shares := ledger.take_shares(len(self._tasks))) is None:
            yield WHEN_WOKEN
        snapshot = self._assemble(number, status, shares)
        header = snapshot.header
        self._counts.append((number, sum((share.counts for share in shares), Counter[str]())))
        del shares
        if store is not None:
            store.write(snapshot)
        del snapshot
        ledger.durable = number
        self._wake(self._sinks)
        yield from self._until(lambda: ledger.take_arrivals("committed", len(self._sinks)))
        if store is not None:
            store.mark_committed(number)
        ledger.settled = number
        self._wake(self._sinks)
        for name, feed in self._feeds.items():
            feed.committed(self._graph.name, header.spouts[name])
        self.last, self.last_seconds = header, clock() - started
        self.completed += 1
        # One that outlasts the interval must not leave the job with no time between checkpoints.
        if self._checkpointing is not None and self._due_at != AGAIN:
            self._due_at = max(self._due_at, clock() + self._checkpointing.interval_seconds / 2)

    def _assemble(self, number: int, status: Status, shares: Sequence[Share]) -> Snapshot:
        bolts: dict[str, list[TaskState]] = {}
        for share in sorted(shares, key=lambda share: share.task):
            for name, state in share.bolts.items():
                if name in self._sinks_after:
                    state = replace(state, facts={**state.facts, "sinks": self._sinks_after[name]})
                bolts.setdefault(name, []).append(state)
                if _form(state) != _form(bolts[name][0]):
                    raise BoltError(f'the tasks of bolt "{name}" declare different state. Declare the same in each.')
        header = Header(
            number=number,
            status=status,
            topology=self._graph.name,
            key_groups=self._graph.key_groups,
            spouts={name: feed.state_at_barrier for name, feed in self._feeds.items()},
            sinks={share.stage: share.prepared for share in shares if share.prepared is not None},
        )
        return Snapshot(header, bolts)

    def _until(self, condition: Callable[[], bool]) -> Iterator[float]:
        while not condition():
            yield WHEN_WOKEN

    def _wake(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            task.wake()


def _form(state: TaskState) -> dict[str, object]:
    return {name: part.rows.schema for name, part in state.parts.items()}
