"""What a dispatch policy sees, and what it must answer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

PRIORITIES = ("realtime", "normal", "batch")
"""The most urgent first."""
FLOOR = 0.05
"""The least part of a device that a tenant with no share is due, while there are few of them."""
_SLICES = 6
"""An urgent batch has several steps, and each may wait for one of another tenant's. Shorter slices cost throughput."""


@dataclass(frozen=True, eq=False)
class Claim:
    """A tenant. Two of one name are still two."""

    name: str
    latency_seconds: float
    priority: str = "normal"
    share: float | None = None
    """The part of the device's time that it is promised while it has work, above 0 and up to 1."""

    @property
    def rank(self) -> int:
        """0 is the most urgent."""
        return PRIORITIES.index(self.priority)


@dataclass(frozen=True, slots=True, eq=False)
class Step:
    """The next micro-batch of one bolt."""

    claim: Claim
    bolt: str
    ready_at: float
    """Since when it could have run: the end of its task's last step, if it had work left then."""
    oldest_at: float
    """When the oldest row that waits for the bolt arrived. Its deadline is the tenant's latency after that."""
    nbytes: int = 0
    """All that waits for the bolt, or 0 if that is not known."""


class Policy(ABC):
    """One device's. Its caller makes one call at a time, and every tenant that keeps waiting is picked in the end."""

    ranks_bolts = False
    """Whether it has a use with a single tenant. If not, the caller may take that tenant's steps in turn, unasked."""
    cuts_batches = True

    def __init__(self) -> None:
        self.claims: list[Claim] = []

    def join(self, claim: Claim) -> None:
        self.claims.append(claim)

    def leave(self, claim: Claim) -> None:
        """Forget a tenant. No step of its is picked or reported afterwards."""
        self.claims.remove(claim)

    @abstractmethod
    def pick(self, waiting: Sequence[Step], now: float) -> Step:
        """Return the one to run now. There is at least one, and at most one for each bolt of a tenant."""

    @abstractmethod
    def served(self, step: Step, seconds: float, nbytes: int, now: float) -> None:
        """Learn that a step from `pick` has ended, having used up `nbytes` of its backlog. Several may run at once."""

    def batch_seconds(self, claim: Claim, present: Iterable[Claim]) -> float:
        """How long one of a tenant's batches may take. A batch is never interrupted, so it is the time slice."""
        urgent = (other.latency_seconds for other in present if other.rank < claim.rank)
        return min(urgent, default=math.inf) / _SLICES if self.cuts_batches else math.inf


def entitlements(claims: Collection[Claim]) -> dict[Claim, float]:
    """Give each its share, and split the rest evenly. Those with none are due something even if nothing is left."""
    unshared = sum(claim.share is None for claim in claims)
    left = max(1 - sum(claim.share or 0 for claim in claims), FLOOR)
    return {claim: claim.share or left / unshared for claim in claims}
