"""Decides whose step runs next on one device.

Each tenant brings its own threads, and the dispatcher hands out the device's slots among them. A step that is overdue
loses its slot, so a tenant that is stuck, or waits for the compiler, blocks only its own threads.
"""

import math
import threading
import time
from _thread import LockType
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from streamgpu.runtime.steppable import AGAIN, WHEN_WOKEN, Steppable, Steps
from streamgpu.scheduler.dispatch import DispatchPolicy, ReadyBatch, TenantClaim

_OVERDUE_SECONDS = 0.25
_OVERDUE_SLICES = 2

Ended = Callable[[Steppable, BaseException | None], None]


@dataclass(slots=True)
class _Turn:
    """Permission for one member to take one step."""

    member: Steppable
    overdue_at: float
    step: ReadyBatch | None = None
    """What `policy` picked. None if no policy was asked."""
    policy: DispatchPolicy | None = None


class Dispatcher:
    """The arbiter of one device's slots among the run queues of all tenants, by a sharing policy."""

    def __init__(self, policy: DispatchPolicy, cores: int) -> None:
        """It has as many slots as `cores`, or as the most threads that one tenant asks for."""
        self.lock = threading.Lock()
        self._policy = policy
        self._cores = self._slots = cores
        self._queues: dict[TenantClaim, RunQueue] = {}
        self.has_choices = policy.ranks_bolts
        """Whether the policy has anything to decide. If not, the one queue helps itself."""

    def use(self, policy: DispatchPolicy) -> None:
        with self.lock:
            self._policy = policy
            for claim in self._queues:
                policy.join(claim)
            self._count_slots()

    # The rest is for queues, which hold the lock.

    def join(self, queue: "RunQueue") -> None:
        self._queues[queue.claim] = queue
        self._policy.join(queue.claim)
        self._count_slots()

    def leave(self, queue: "RunQueue") -> None:
        del self._queues[queue.claim]
        self._policy.leave(queue.claim)
        self._count_slots()

    def grant(self, now: float, taker: "RunQueue | None" = None) -> None:
        """Fill the free slots. The calling thread will itself take the first turn that `taker` gets."""
        queues = self._queues.values()
        for queue in queues:
            queue.rouse(now)
        while able := [queue for queue in queues if queue.can_run]:
            if sum(turn.overdue_at > now for queue in queues for turn in queue.running.values()) >= self._slots:
                return
            queue, turn = self._pick(able, now)
            queue.give(turn, now, notify=queue is not taker or bool(queue.granted))

    def next_overdue_at(self, now: float) -> float:
        times = (turn.overdue_at for queue in self._queues.values() for turn in queue.running.values())
        return min((at for at in times if at > now), default=now)

    def report(self, turn: _Turn, seconds: float, now: float) -> None:
        if turn.step is not None and turn.policy is self._policy:
            self._policy.served(turn.step, seconds, max(turn.step.nbytes - turn.member.backlog()[0], 0), now)

    def _pick(self, able: "list[RunQueue]", now: float) -> "tuple[RunQueue, _Turn]":
        members: dict[ReadyBatch, Steppable] = {}
        for queue in able:
            bolts = set()
            for member, ready_at in queue.ready.items():
                if member.name not in bolts:
                    bolts.add(member.name)
                    nbytes, oldest_at = member.backlog()
                    oldest_at = ready_at if oldest_at is None else oldest_at
                    members[ReadyBatch(queue.claim, member.name, ready_at, oldest_at, nbytes)] = member
        step = self._policy.pick(list(members), now)
        queue = self._queues[step.claim]
        return queue, _Turn(members[step], now + queue.patience_seconds, step, self._policy)

    def _count_slots(self) -> None:
        self._slots = max([self._cores, *(queue.threads for queue in self._queues.values())])
        self.has_choices = len(self._queues) > 1 or self._policy.ranks_bolts


class RunQueue:
    """One tenant's members (tasks and its executor) on one dispatcher, and the threads that step them.

    The queue has threads, and a place in the dispatcher, only while it has members.
    """

    def __init__(self, dispatcher: Dispatcher, claim: TenantClaim, threads: int, name: str, ended: Ended) -> None:
        """`ended` is called once for each member, with its error if it failed."""
        self.claim = claim
        self.threads = threads
        self.patience_seconds = _OVERDUE_SECONDS
        self.ready: dict[Steppable, float] = {}
        """The members that can run, each with the time since when, the earliest first."""
        self.running: dict[Steppable, _Turn] = {}
        self.granted: deque[_Turn] = deque()
        """The turns in `running` that no thread has taken yet."""
        self.steps = 0
        self.busy_seconds = self.waited_seconds = 0.0
        self._dispatcher = dispatcher
        self._name = name
        self._ended = ended
        self._lock = dispatcher.lock
        self._serving: set[int] = set()
        """The ids of its threads."""
        self._sleepers: dict[LockType, float] = {}
        """The lock on which each idle thread waits, and until when. The last has the warmest cache, and goes first."""
        self._lives: dict[Steppable, Steps] = {}
        self._parked: dict[Steppable, float] = {}
        """The members that sleep, each with the time at which it is due."""
        self._soonest = WHEN_WOKEN
        """No parked member is due before this."""
        self._lingering: set[Steppable] = set()
        """The parked members that have a little work, and wait for more."""
        self._woken: dict[Steppable, float] = {}
        """The running members that have been woken, each with the time at which it is to run again."""
        self._started = 0
        self._cancelled = False

    @property
    def can_run(self) -> bool:
        return bool(self.ready) and len(self.running) < self.threads

    def expect(self, batch_seconds: float) -> None:
        """Say how long its steps should take."""
        self.patience_seconds = min(_OVERDUE_SECONDS, _OVERDUE_SLICES * batch_seconds)

    def add(self, member: Steppable, life: Steps) -> None:
        with self._lock:
            if self._started < min(self.threads, len(self._lives) + 1):
                # Daemons, so that a bolt that never returns cannot keep the process alive.
                name = f"streamgpu-{self._name}-{self._started}"
                threading.Thread(target=self._serve, name=name, daemon=True).start()
                self._started += 1
            if not self._lives:
                self._dispatcher.join(self)
            self._lives[member] = life
            self.ready[member] = now = time.monotonic()
            self._offer(now)

    def wake(self, member: Steppable) -> None:
        with self._lock:
            if member in self._parked:
                self._unpark([member], now := time.monotonic())
                self._offer(now)
            elif member in self.running:
                self._woken[member] = AGAIN  # It may be past the point where it would have seen the news.

    def wake_soon(self, member: Steppable, seconds: float) -> None:
        """Wake a member after `seconds`, or sooner if there is nothing else to do.

        If the caller is one of the queue's threads, it sees to that when its step ends. So a small batch usually goes
        from task to task on one thread, where a hand-over would cost more than the batch.
        """
        with self._lock:
            now = time.monotonic()
            if member in self._parked and not self.running:
                self._unpark([member], now)
                self._offer(now)
            elif member in self._parked:
                self._park(member, min(self._parked[member], now + seconds))
                self._lingering.add(member)
                if threading.get_ident() not in self._serving:
                    self._offer(now)
            elif member in self.running:
                self._woken[member] = min(self._woken.get(member, WHEN_WOKEN), now + seconds)

    def cancel(self) -> None:
        """End every member at its next step."""
        with self._lock:
            self._cancelled = True
            self._unpark(list(self._parked), now := time.monotonic())
            self._offer(now)

    def rouse(self, now: float) -> None:
        if self._soonest <= now:
            self._unpark([member for member, until in self._parked.items() if until <= now], now)
        if self._lingering and not (self.ready or self.running):
            self._unpark(list(self._lingering), now)

    def give(self, turn: _Turn, now: float, notify: bool) -> None:
        self.waited_seconds += now - self.ready.pop(turn.member)
        self.running[turn.member] = turn
        self.granted.append(turn)
        if notify:
            self._notify()

    def _park(self, member: Steppable, until: float) -> None:
        self._parked[member] = until
        self._soonest = min(self._soonest, until)

    def _unpark(self, members: Iterable[Steppable], now: float) -> None:
        for member in members:
            self.ready[member] = min(self._parked.pop(member), now)
            self._lingering.discard(member)
        self._soonest = min(self._parked.values(), default=WHEN_WOKEN)

    def _offer(self, now: float) -> None:
        self._grant(now, None)
        if self._sleepers:
            self._keep_watch(now)

    def _grant(self, now: float, taker: "RunQueue | None") -> None:
        """Give turns to ready members. With no choices to make, those that drain channels go first."""
        if self._dispatcher.has_choices or not self._lives:  # One that has just left passes its slot on.
            self._dispatcher.grant(now, taker)
            return
        if self._soonest <= now or self._lingering:
            self.rouse(now)
        while self.ready and len(self.running) < self.threads:
            for member in self.ready:
                if member.drains:
                    break
            else:
                member = next(iter(self.ready))
            self.give(_Turn(member, now + self.patience_seconds), now, notify=taker is None or bool(self.granted))

    def _needs_watch_at(self, now: float) -> float:
        """Return when a member is due or, if one waits for a slot, when a step will be overdue."""
        if self.ready and self.can_run:
            return min(self._soonest, self._dispatcher.next_overdue_at(now))
        return self._soonest

    def _keep_watch(self, now: float) -> None:
        """Steps may be long, so an idle thread must watch the clock. Wake one, unless one will wake in time."""
        if self._needs_watch_at(now) < min(self._sleepers.values()):
            self._notify()

    def _notify(self) -> None:
        if self._sleepers:
            self._sleepers.popitem()[0].release()

    def _serve(self) -> None:
        bell = threading.Lock()
        bell.acquire()
        with self._lock:
            self._serving.add(threading.get_ident())
            turn = self._next(bell, time.monotonic())
        while turn is not None:
            member, error = turn.member, None
            member.step_began = started = time.monotonic()
            member.step_began_cpu = cpu_started = time.thread_time()
            try:
                if self._cancelled:
                    self._lives[member].close()
                until = next(self._lives[member], None)
            except BaseException as raised:
                until, error = None, raised
            seconds = time.monotonic() - started
            member.step_began, member.longest_step_seconds = None, max(member.longest_step_seconds, seconds)
            member.busy_seconds += seconds
            member.cpu_seconds += time.thread_time() - cpu_started
            if until is None:
                self._ended(member, error)
            del member, error  # An idle thread must not keep a task, or its failure's frames, alive.
            with self._lock:
                self._settle(turn, seconds, until, now := time.monotonic())
                turn = None
                turn = self._next(bell, now)

    def _settle(self, turn: _Turn, seconds: float, until: float | None, now: float) -> None:
        member = turn.member
        del self.running[member]
        self.steps += 1
        self.busy_seconds += seconds
        if turn.step is not None:
            self._dispatcher.report(turn, seconds, now)
        woken_at = self._woken.pop(member, WHEN_WOKEN)
        if until is None:
            del self._lives[member]
            if not self._lives:
                self._dispatcher.leave(self)
                while self._sleepers:
                    self._notify()
        elif until <= now or woken_at <= now or self._cancelled:
            self.ready[member] = now
        else:
            self._park(member, min(until, woken_at))
            if woken_at != WHEN_WOKEN:
                self._lingering.add(member)

    def _next(self, bell: LockType, now: float) -> _Turn | None:
        while True:
            self._grant(now, self)
            if self.granted:
                turn = self.granted.popleft()
                if self._sleepers:
                    self._keep_watch(now)
                return turn
            if not self._lives:
                self._started -= 1
                self._serving.remove(threading.get_ident())
                return None
            until = self._needs_watch_at(now)
            self._sleep(bell, until if until < min(self._sleepers.values(), default=math.inf) else math.inf, now)
            now = time.monotonic()

    def _sleep(self, bell: LockType, until: float, now: float) -> None:
        """Wait to be notified, or for a time. The caller holds the lock, which is released meanwhile."""
        self._sleepers[bell] = until
        self._lock.release()
        was_rung = bell.acquire(timeout=-1 if until == math.inf else min(max(until - now, 0), threading.TIMEOUT_MAX))
        self._lock.acquire()
        if not was_rung and self._sleepers.pop(bell, None) is None:
            bell.acquire()  # It was rung just after the time ran out.
