"""Predicts how long a bolt's backlog will take, from the batches that it has run so far."""

from dataclasses import dataclass

from streamgpu.scheduler.dispatch.policy import Claim, Step

_MEMORY = 0.8
"""How much of its weight a sample keeps at each later one."""
_LEAST_SECONDS = 1e-6


@dataclass(slots=True)
class _Sums:
    """Each decays. A ratio of sums, unlike a mean of ratios, is not thrown by a tiny batch."""

    steps: float = 0.0
    step_seconds: float = 0.0
    nbytes: float = 0.0
    byte_seconds: float = 0.0


class Predictor:
    def __init__(self) -> None:
        self._sums: dict[Claim, dict[str, _Sums]] = {}

    def observe(self, step: Step, seconds: float, nbytes: int) -> None:
        sums = self._sums.setdefault(step.claim, {}).setdefault(step.bolt, _Sums())
        sums.steps = _MEMORY * sums.steps + 1
        sums.step_seconds = _MEMORY * sums.step_seconds + seconds
        if nbytes > 0:
            sums.nbytes = _MEMORY * sums.nbytes + nbytes
            sums.byte_seconds = _MEMORY * sums.byte_seconds + seconds

    def remaining_seconds(self, step: Step) -> float:
        """A bolt that has never run is taken to be quick, so that its first batch soon gives a sample."""
        sums = self._sums.get(step.claim, {}).get(step.bolt)
        if sums is None:
            return _LEAST_SECONDS
        if step.nbytes and sums.nbytes:
            return max(step.nbytes * sums.byte_seconds / sums.nbytes, _LEAST_SECONDS)
        return max(sums.step_seconds / sums.steps, _LEAST_SECONDS)

    def forget(self, claim: Claim) -> None:
        self._sums.pop(claim, None)
