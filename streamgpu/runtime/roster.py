"""The coordinator's hold on its shards: which there are, how they are laid out, and waiting for their answers."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from typing import Any

from streamgpu.core.errors import TopologyError
from streamgpu.planner.devices import CPU
from streamgpu.runtime import messages
from streamgpu.runtime.channel import Barrier
from streamgpu.runtime.fleet import Crew
from streamgpu.runtime.layout import Layout
from streamgpu.runtime.ledger import Ledger
from streamgpu.runtime.messages import Point, Share
from streamgpu.runtime.status import ShardStatus
from streamgpu.runtime.steppable import WHEN_WOKEN
from streamgpu.scheduler.model import Slot


class Roster:
    def __init__(self, crew: Crew, ledger: Ledger, layout: Layout, begin: messages.Begin) -> None:
        self.layout = layout
        self.progress = messages.Progress()
        self._crew = crew
        self._ledger = ledger
        self._begin = begin
        self._workers: list[str] = []

    def statuses(self) -> list[ShardStatus]:
        """Any thread may ask. Shards in other processes report of themselves."""
        if not self._begin.remote:
            self.tell_all(messages.Ask())
        return self._ledger.statuses()

    def tell_all(self, message: object) -> None:
        for worker in list(self._workers):
            self._crew.send(worker, message)

    def publish(self, **changes: Any) -> None:
        self.progress = replace(self.progress, **changes)
        self.tell_all(self.progress)

    def reserve(self, slots: Iterable[Slot]) -> Generator[float, None, TopologyError | None]:
        """Get room on those that are GPUs and new to the job. Return why not, if one has none."""
        held = {seat.slot for seat in self.layout.seats()}
        wanted = [slot for slot in dict.fromkeys(slots) if slot.device != CPU and slot not in held]
        self._ledger.refusal = None
        for slot in wanted:
            self._enlist(slot.worker, restores=False)
            self._crew.send(slot.worker, messages.Reserve(slot.device))
        yield from self.until("reserved", len(wanted))
        return self._ledger.refusal

    def prepare(self, layout: Layout) -> Iterator[float]:
        """Have every shard make its part of the first layout, or of the next."""
        before = self.layout if layout.epoch else None
        for worker in layout.workers:
            self._enlist(worker, restores=before is None)
        self.tell_all(messages.Prepare(layout, before))
        yield from self.until("prepared", len(self._workers))

    def cut(self, barrier: Barrier, drain: bool = False) -> Generator[float, None, list[Share]]:
        """Send a barrier through the job, and return each task's share, in the order of the tasks."""
        seats = {seat.id: place for place, seat in enumerate(self.layout.seats())}
        self.tell_all(messages.Inject(barrier, self.layout.epoch, drain))
        while (shares := self._ledger.take_shares(len(seats))) is None:
            yield WHEN_WOKEN
        return sorted(shares, key=lambda share: seats[share.seat])

    def until(self, point: Point, count: int) -> Iterator[float]:
        while not self._ledger.take_arrivals(point, count):
            yield WHEN_WOKEN

    def dismiss_idle(self) -> Iterator[float]:
        """Let go of the workers that have no task left, so that they may be shut down."""
        for worker in [each for each in self._workers if each not in self.layout.workers]:
            self._workers.remove(worker)
            self._crew.send(worker, messages.Finish())
            yield from self.until("finished", 1)
            self._ledger.dismiss(worker)
            self._crew.dismiss(worker)

    def finish(self) -> Iterator[float]:
        workers, self._workers = self._workers, []
        for worker in workers:
            self._crew.send(worker, messages.Finish())
        yield from self.until("finished", len(workers))

    def _enlist(self, worker: str, restores: bool) -> None:
        if worker not in self._workers:
            self._crew.enlist(worker)
            self._workers.append(worker)
            self._crew.send(worker, self._begin if restores else replace(self._begin, restored=None))
            self._crew.send(worker, self.progress)
