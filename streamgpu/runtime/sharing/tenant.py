"""A job's place in this process. It steps the job's members, in turn with those of other jobs."""

import math
import threading
from typing import Any

from streamgpu.devices.base import Lane
from streamgpu.devices.registry import get_device
from streamgpu.runtime.sharing.dispatcher import Dispatcher, Ended, Seat
from streamgpu.runtime.sharing.terms import Terms
from streamgpu.runtime.sharing.worker import WORKER, Worker
from streamgpu.runtime.task import Steppable
from streamgpu.scheduler.dispatch.baselines import Fifo

__all__ = ["Tenant", "Terms"]


class Tenant:
    """Making one joins the worker, or raises a `TopologyError` that says why it cannot. Any thread may call it."""

    def __init__(self, terms: Terms, threads: int, sharing: str | None, ended: Ended, worker: Worker = WORKER) -> None:
        """`threads` is its most on each device. A `sharing` of None goes along with the other tenants."""
        self.terms = terms
        self.claim = terms.claim()
        self.sharing = sharing
        self.python_bolts: list[str] = []
        self._threads = threads
        self._ended = ended
        self._worker = worker
        self._lock = threading.Lock()
        self._shared: dict[str, Seat] = {}
        self._seats: dict[Steppable, Seat] = {}
        self._batch_seconds = math.inf
        self._cancelled = False
        worker.admit(self)

    def add(self, member: Steppable) -> None:
        """Start stepping a member. `ended` is called once for it, on its thread, with its error if it failed."""
        if member.python and member.name not in self.python_bolts:  # type: ignore[attr-defined, unused-ignore]
            self.python_bolts.append(member.name)
            self._worker.review()
        dispatcher = Dispatcher(Fifo(), 1) if member.own_thread else self._worker.dispatcher(member.device)  # type: ignore[attr-defined, unused-ignore]
        with self._lock:
            if member.own_thread:
                seat = Seat(dispatcher, self.claim, 1, member.name, self._on_end)
            elif member.device in self._shared:  # type: ignore[attr-defined, unused-ignore]
                seat = self._shared[member.device]  # type: ignore[attr-defined, unused-ignore]
            else:
                seat = self._shared[member.device] = Seat(dispatcher, self.claim, self._threads, "worker", self._on_end)  # type: ignore[attr-defined, unused-ignore]
                seat.expect(self._batch_seconds)
            self._seats[member] = seat
            if self._cancelled:
                seat.cancel()
        seat.add(member)

    def wake(self, member: Steppable) -> None:
        """Harmless before `add`, and after the member's end."""
        if (seat := self._seats.get(member)) is not None:
            seat.wake(member)

    def cancel(self) -> None:
        """End every member at its next step, and those that are added later."""
        with self._lock:
            self._cancelled = True
            seats = set(self._seats.values())
        for seat in seats:
            seat.cancel()

    def close(self) -> None:
        """Leave the worker, cancelling any member that is left. It does not wait, and may be repeated."""
        self.cancel()
        self._worker.dismiss(self)

    def lane(self, device_name: str) -> Lane:
        return get_device(device_name).lane()

    def batch_seconds(self) -> float:
        """How long one of its batches may take now, for the sake of more urgent tenants."""
        return self._batch_seconds

    def cut_batches(self, seconds: float) -> None:
        with self._lock:
            self._batch_seconds = seconds
            for seat in self._shared.values():
                seat.expect(seconds)

    def metrics(self) -> dict[str, Any]:
        """In values that JSON can hold."""
        with self._lock:
            seats = dict(self._shared)
        return {
            "priority": self.terms.priority,
            "share": self.terms.share,
            "policy": self._worker.sharing,
            "neighbours": self._worker.neighbours(self),
            "batch_seconds": None if self._batch_seconds == math.inf else self._batch_seconds,
            "devices": {
                device: {"steps": seat.steps, "busy_seconds": seat.busy_seconds, "waited_seconds": seat.waited_seconds}
                for device, seat in seats.items()
            },
        }

    def _on_end(self, member: Steppable, error: BaseException | None) -> None:
        with self._lock:
            del self._seats[member]
        self._ended(member, error)
