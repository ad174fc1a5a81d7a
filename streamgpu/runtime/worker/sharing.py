"""Lets several jobs share one process, each as a tenant with its own threads, memory quota and priority."""

import contextlib
import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from streamgpu.core.errors import suggest
from streamgpu.core.location import mistake
from streamgpu.core.time import SECOND_US
from streamgpu.devices.base import DeviceStream, Lease
from streamgpu.devices.cpu import CPU, core_count
from streamgpu.devices.recycler import RECYCLER
from streamgpu.devices.registry import get_device
from streamgpu.runtime.memory import StateBudget
from streamgpu.runtime.steppable import Steppable, Steps
from streamgpu.runtime.worker.allocator import ALLOCATOR
from streamgpu.runtime.worker.dispatcher import Dispatcher, Ended, RunQueue
from streamgpu.runtime.worker.pressure import LEAST_BATCH_BYTES, MemoryPressure, check_limit
from streamgpu.scheduler.dispatch import DEFAULT_SHARING, POLICIES, PRIORITIES, SHARING, TenantClaim
from streamgpu.scheduler.dispatch.baselines import Fifo

_MOST_DEFERRED_SECONDS = 0.025
_RECHECK_SECONDS = 0.001
_LONG_STEP_SECONDS = 0.002
_DOUBLING_SECONDS = 0.1
"""Sizes grow by the clock and not by the step, since a channel may still be full of batches of an earlier size."""
_MOST_DOUBLINGS = 8
_SWITCH_SECONDS = 0.0002
_LINGER_SHARE, _MOST_LINGER_SECONDS = 1 / 8, 0.25
"""How long fragments may wait for others at an exchange, as a share of the latency target."""
_IDLE_THREAD_BYTES, _IDLE_SHARE = 32 << 20, 16
"""What may be kept for reuse: two chunks and their columns for each thread, or this part of a memory limit."""
_ROUNDING = 1e-9
_log = logging.getLogger("streamgpu")


@dataclass(frozen=True)
class TenantConfig:
    """What a job asks of the process that it shares: a latency, a priority, a share and a memory limit."""

    name: str
    latency_us: int
    priority: str = "normal"
    share: float | None = None
    """Of each device that it uses, above 0 and up to 1."""
    memory_limit_bytes: int | None = None
    automatic: bool = False
    """Whether `auto` chose every GPU that the job uses."""

    def claim(self) -> TenantClaim:
        return TenantClaim(self.name, self.latency_us / SECOND_US, self.priority, self.share)


class GilThrottle:
    """A limit on what a tenant's Python code costs a real-time neighbour, which needs the GIL for its many calls."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.defers_to: Sequence[Callable[[], bool]] = ()
        """For each real-time neighbour, whether a step of its is running. The worker sets it."""
        self._doublings = 0
        self._changed_at = time.monotonic()

    def most_batch_bytes(self) -> float:
        """Cap the batches. A spout sizes them by its own time, but a bolt's call can keep the GIL for a whole batch."""
        if not (self.names and self.defers_to):
            return math.inf
        if self._doublings < _MOST_DOUBLINGS and time.monotonic() - self._changed_at > _DOUBLING_SECONDS:
            self._resize(1)
        return LEAST_BATCH_BYTES << self._doublings

    def throttled(self, member: Steppable, life: Steps) -> Steps:
        """Step a member, after waiting for real-time steps. A member with its own thread has no slot to wait for."""
        with contextlib.closing(life):
            while True:
                if not self.defers_to:
                    if (until := next(life, None)) is None:
                        return
                    yield until
                    continue
                latest = time.monotonic() + (_MOST_DEFERRED_SECONDS if member.own_thread else 0)
                while (now := time.monotonic()) < latest and any(running() for running in self.defers_to):
                    yield now + _RECHECK_SECONDS
                started = time.thread_time()
                if (until := next(life, None)) is None:
                    return
                if time.thread_time() - started > _LONG_STEP_SECONDS:
                    self._resize(-1)
                yield until

    def _resize(self, doublings: int) -> None:
        self._doublings, self._changed_at = max(self._doublings + doublings, 0), time.monotonic()


class SharedProcess:
    """The registry of this process's tenants. It admits them, and holds their policy and each device's dispatcher."""

    def __init__(self, cores: int | None = None) -> None:
        self.sharing = DEFAULT_SHARING
        self.checks_shares = True
        """A cluster's queue counts them itself, device by device."""
        self._cores = cores
        self._lock = threading.RLock()
        self._tenants: list[Tenant] = []
        self._dispatchers: dict[str, Dispatcher] = {}
        self._warned: set[tuple[Tenant, Tenant]] = set()
        self._usual_switch_seconds: float | None = None

    def admit(self, tenant: "Tenant") -> None:
        with self._lock:
            check_sharing(tenant.sharing)
            if self.checks_shares:
                check_shares([*(other.claim for other in self._tenants), tenant.claim])
            for other in self._tenants:
                if tenant.sharing and other.sharing and tenant.sharing != other.sharing:
                    raise mistake(
                        f'topology "{tenant.claim.name}" asks for sharing="{tenant.sharing}", but "{other.claim.name}" '
                        f'runs in the same process with "{other.sharing}". A process has one policy: give both the '
                        "same, or leave it out of one."
                    )
            self._tenants.append(tenant)
            self.review()

    def dismiss(self, tenant: "Tenant") -> None:
        with self._lock:
            if tenant in self._tenants:
                self._tenants.remove(tenant)
                self.review()

    def dispatcher(self, device: str) -> Dispatcher:
        with self._lock:
            if device not in self._dispatchers:
                self._dispatchers[device] = Dispatcher(POLICIES[self.sharing](), self._cores or core_count())
            return self._dispatchers[device]

    def neighbours(self, tenant: "Tenant") -> list[str]:
        with self._lock:
            return [other.claim.name for other in self._tenants if other is not tenant]

    def review(self) -> None:
        """Suit the policy, the batches and the interpreter to the tenants that there are now."""
        with self._lock:
            sharing = next((tenant.sharing for tenant in self._tenants if tenant.sharing), DEFAULT_SHARING)
            if sharing != self.sharing:
                self.sharing = sharing
                for dispatcher in self._dispatchers.values():
                    dispatcher.use(POLICIES[sharing]())
            # Every tenant counts, whatever its devices: all of them need the cores and the interpreter.
            policy, claims = POLICIES[sharing](), [tenant.claim for tenant in self._tenants]
            urgent = [tenant for tenant in self._tenants if tenant.claim.priority == "realtime"]
            for tenant in self._tenants:
                tenant.cut_batches(policy.batch_seconds(tenant.claim, claims))
                defers = policy.cuts_batches and tenant not in urgent
                tenant.python.defers_to = [other.is_running for other in urgent if defers]
            self._tune_gil_switching(urgent)

    def _tune_gil_switching(self, urgent: "list[Tenant]") -> None:
        pairs = [(a, b) for a in urgent for b in self._tenants if b is not a and b.python.names]
        if pairs and self._usual_switch_seconds is None:
            self._usual_switch_seconds = sys.getswitchinterval()
            sys.setswitchinterval(min(_SWITCH_SECONDS, self._usual_switch_seconds))
        elif not pairs and self._usual_switch_seconds is not None:
            sys.setswitchinterval(self._usual_switch_seconds)
            self._usual_switch_seconds = None
        for victim, holder in pairs:
            if (victim, holder) not in self._warned:
                _log.warning(
                    'The real-time topology "%s" shares this process with Python code: %s of "%s". While that code '
                    "runs, each of the dozens of calls that a real-time batch makes can wait %g ms for the "
                    "interpreter, or as long as any one call that keeps it, against a target of %g ms. To avoid "
                    "that, run them in separate processes.",
                    *(victim.claim.name, holder.python.names[0], holder.claim.name),
                    *(sys.getswitchinterval() * 1e3, victim.claim.latency_seconds * 1e3),
                )
        self._warned = set(pairs)


def check_sharing(sharing: object) -> None:
    if sharing is not None and sharing not in SHARING:
        raise mistake(
            f"there is no sharing policy {sharing!r}. {suggest(str(sharing), SHARING)}They are {', '.join(SHARING)}."
        )


def check_shares(claims: list[TenantClaim]) -> None:
    total = sum(claim.share or 0 for claim in claims)
    if total > 1 + _ROUNDING:
        listed = ", ".join(f'"{claim.name}" {100 * claim.share:g}%' for claim in claims if claim.share)
        raise mistake(
            f"the shares of the topologies in this process come to {100 * total:g}%: {listed}. "
            "Lower them to 100% in all, or leave one out: a topology with no share gets what is left."
        )


THIS_PROCESS = SharedProcess()


class Tenant:
    """One job's place in this process, and the `TaskHost` that steps the job's members in turn with other jobs'.

    The constructor joins the process, or raises a `TopologyError` that says why it cannot. Any thread may use a tenant.
    """

    def __init__(
        self,
        config: TenantConfig,
        threads: int,
        sharing: str | None,
        ended: Ended,
        worker: SharedProcess = THIS_PROCESS,
    ) -> None:
        """`threads` is the most that it uses on each device. A `sharing` of None accepts the other tenants' policy."""
        self.config = config
        self.claim = config.claim()
        self.sharing = sharing
        self.python = GilThrottle()
        self.budget = StateBudget(config.memory_limit_bytes)
        self._threads = threads
        self._ended = ended
        self._worker = worker
        self._lock = threading.Lock()
        self._shared: dict[str, RunQueue] = {}
        self._queues: dict[Steppable, RunQueue] = {}
        self._pressures: dict[str, MemoryPressure] = {}
        self._opening = threading.Lock()
        self._batch_seconds = math.inf
        self._linger_seconds = min(self.claim.latency_seconds * _LINGER_SHARE, _MOST_LINGER_SECONDS)
        self._cancelled = self._closed = False
        check_limit(config.name, config.memory_limit_bytes)
        worker.admit(self)
        idle_bytes, limit_bytes = (1 + threads) * _IDLE_THREAD_BYTES, config.memory_limit_bytes
        RECYCLER.allow(self, idle_bytes if limit_bytes is None else min(idle_bytes, limit_bytes // _IDLE_SHARE))

    def add(self, member: Steppable) -> None:
        """Start stepping a member. `ended` is called once for it, on its thread, with its error if it failed."""
        if member.python and member.name not in self.python.names:
            self.python.names.append(member.name)
            self._worker.review()
        dispatcher = Dispatcher(Fifo(), 1) if member.own_thread else self._worker.dispatcher(member.device)
        pressure = self._pressure(member.device)
        life = _watched(member, pressure) if pressure.quota.device.is_gpu else member.run()
        if member.python:
            life = self.python.throttled(member, life)
        if self.config.memory_limit_bytes is not None:
            life = ALLOCATOR.guarded(life)
        with self._lock:
            if member.own_thread:
                queue = RunQueue(dispatcher, self.claim, 1, member.name, self._on_end)
            elif member.device in self._shared:
                queue = self._shared[member.device]
            else:
                queue = RunQueue(dispatcher, self.claim, self._threads, "worker", self._on_end)
                self._shared[member.device] = queue
                queue.expect(self._batch_seconds)
            self._queues[member] = queue
            if self._cancelled:
                queue.cancel()
        self._share_memory()
        queue.add(member, life)

    def wake(self, member: Steppable) -> None:
        """Harmless before `add`, and after the member's end."""
        if (queue := self._queues.get(member)) is not None:
            queue.wake(member)

    def wake_soon(self, member: Steppable, lingers: bool) -> None:
        if (queue := self._queues.get(member)) is not None:
            queue.wake_soon(member, self._linger_seconds * lingers)

    def cancel(self) -> None:
        """End every member at its next step, and those that are added later."""
        with self._lock:
            self._cancelled = True
            queues = set(self._queues.values())
        for queue in queues:
            queue.cancel()

    def close(self) -> None:
        """Leave the worker, cancelling any member that is left. It does not wait, and may be repeated."""
        self.cancel()
        with self._opening:
            self._closed = True
            for pressure in self._pressures.values():
                pressure.quota.close()
            ALLOCATOR.forget(self)
            RECYCLER.allow(self, 0)
        self._worker.dismiss(self)

    def stream(self, device_name: str) -> DeviceStream:
        """Make a stream. The first on a GPU raises a `TopologyError` if the memory limit does not fit there."""
        return self._pressure(device_name).quota.stream()

    def batch_bytes(self, device_name: str) -> int:
        """How large one of its batches may be now: the device's size, or less for the sake of memory or the GIL."""
        return int(min(self._pressure(device_name).quota.batch_bytes, self.python.most_batch_bytes()))

    def batch_seconds(self) -> float:
        """How long one of its batches may take now, for the sake of more urgent tenants."""
        return self._batch_seconds

    def cut_batches(self, seconds: float) -> None:
        with self._lock:
            self._batch_seconds = seconds
            for queue in self._shared.values():
                queue.expect(seconds)

    def is_running(self) -> bool:
        return any(queue.running for queue in list(self._shared.values()))

    def metrics(self) -> dict[str, Any]:
        """Return the tenant's counts, in values that JSON can hold."""
        with self._lock:
            queues = dict(self._shared)
        return {
            "priority": self.config.priority,
            "share": self.config.share,
            "policy": self._worker.sharing,
            "neighbours": self._worker.neighbours(self),
            "batch_seconds": None if self._batch_seconds == math.inf else self._batch_seconds,
            "devices": {
                device: {
                    "steps": queue.steps,
                    "busy_seconds": queue.busy_seconds,
                    "waited_seconds": queue.waited_seconds,
                }
                for device, queue in queues.items()
            },
            "memory": {device: pressure.metrics() for device, pressure in list(self._pressures.items())},
        }

    def _pressure(self, device_name: str) -> MemoryPressure:
        if device_name in self._pressures:
            return self._pressures[device_name]
        device, config = get_device(device_name), self.config
        with self._opening:
            if device.name not in self._pressures:
                urgency = len(PRIORITIES) - 1 - self.claim.rank
                quota = device.quota(
                    Lease(config.name, urgency, config.share, config.memory_limit_bytes, config.automatic)
                )
                self._pressures[device.name] = MemoryPressure(quota)
                if self._closed:
                    quota.close()
            return self._pressures[device.name]

    def _share_memory(self) -> None:
        """Size the CPU's batches for the members that there are now, so that more tasks take no more memory."""
        limit_bytes, pressure = self.config.memory_limit_bytes, self._pressure(CPU.name)
        with self._lock:
            pressure.share_among(sum(member.batches_in_flight for member in self._queues))
            alone = [member.own_thread for member in self._queues if member.batches_in_flight]
        with self._opening:
            if limit_bytes is not None and not self._closed:
                ALLOCATOR.consider(self, limit_bytes, sum(alone) + min(alone.count(False), self._threads))

    def _on_end(self, member: Steppable, error: BaseException | None) -> None:
        with self._lock:
            del self._queues[member]
        self._share_memory()
        self._ended(member, error)


def _watched(member: Steppable, pressure: MemoryPressure) -> Steps:
    try:
        with contextlib.closing(member.run()) as life:
            for until in life:
                pressure.review(member)
                yield until
    finally:
        pressure.forget(member)
