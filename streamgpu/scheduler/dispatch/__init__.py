"""Whose micro-batch a device runs next. No policy has a clock or a thread: the runtime and the simulator drive it."""

from collections.abc import Callable, Mapping

from streamgpu.scheduler.dispatch.baselines import Fair, Fifo
from streamgpu.scheduler.dispatch.deadline import Deadline
from streamgpu.scheduler.dispatch.policy import PRIORITIES, Claim, Policy, Step
from streamgpu.scheduler.dispatch.shares import WorkloadShares
from streamgpu.scheduler.dispatch.srtf import ShortestRemaining
from streamgpu.scheduler.dispatch.whittle import NeuralIndex

POLICIES: Mapping[str, Callable[[], Policy]] = {
    "fifo": Fifo,
    "fair": Fair,
    "shares": WorkloadShares,
    "srtf": ShortestRemaining,
    "deadline": Deadline,
    "hgema": lambda: Deadline(NeuralIndex()),
}
SHARING = tuple(POLICIES)
DEFAULT_SHARING = "deadline"

__all__ = ["DEFAULT_SHARING", "POLICIES", "PRIORITIES", "SHARING", "Claim", "Policy", "Step"]
