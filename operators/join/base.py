"""What the joins of two streams share, whether their output is append-only or updating."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from streamgpu.columns.batch import Batch
from streamgpu.core.time import format_duration
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import Kernel
from streamgpu.operators.buffering import windowing
from streamgpu.operators.buffering.base import BufferingSpec, Settings
from streamgpu.operators.buffering.columns import OperatorInput, listed, stable_names
from streamgpu.operators.join.condition import JoinCondition
from streamgpu.operators.spec import Use
from streamgpu.operators.windows import Window

How = Literal["inner", "left", "right", "full", "semi", "anti"]
SIDES = "left", "right"


def makes_pairs(how: How) -> bool:
    """Whether a join emits the pairs that match. A semi or an anti join only chooses among the left rows."""
    return how not in ("semi", "anti")


@dataclass(frozen=True)
class TwoStreamSpec(BufferingSpec):
    """The base spec of the joins that keep the rows of two streams, and match each against the other side's."""

    left: OperatorInput
    right: OperatorInput
    how: How
    condition: JoinCondition | None = None
    between_us: tuple[int, int] | None = None
    """The least and the most by which a right row may be later than a left one."""
    window: Window | None = None
    adds_bounds: bool = False

    @property
    def has_bound(self) -> bool:
        """Whether rows match only if their event times do."""
        return self.between_us is not None or self.window is not None

    def is_outer(self, input: int) -> bool:
        """Whether a side's rows may be emitted alone, so that it must know which have a partner."""
        return self.how in (("right", "full") if input else ("left", "full", "semi", "anti"))

    def partners_us(self, input: int) -> tuple[int, int]:
        """Return the least and the most by which a partner may be later than a row."""
        earliest_us, latest_us = self.between_us or (0, 0)
        return (-latest_us, -earliest_us) if input else (earliest_us, latest_us)

    def held_watermark(self, input_us: int) -> int:
        """Return the earliest time that a row which is emitted alone can still have, in a join with a bound."""
        if self.window:
            return min(input_us, windowing.first_open_us(self.window, input_us))
        return input_us - max([0, *(self.partners_us(input)[1] for input in (0, 1) if self.is_outer(input))])

    def settings(self, use: Use) -> Settings:
        return {
            "left keys": stable_names(self.left.keys),
            "right keys": stable_names(self.right.keys),
            "how": [self.how],
            "bound": [self.bound()],
            "condition": [self.condition.predicate.stable_name] if self.condition else [],
        }

    def summary(self) -> str:
        where = f" where {self.condition.predicate}" if self.condition else ""
        return f"{self.how} join of {listed(self.left.keys)} to {listed(self.right.keys)}{where}, {self.bound()}"

    def bound(self) -> str:
        if self.between_us is not None:
            return f"between {' and '.join('-' * (us < 0) + format_duration(abs(us)) for us in self.between_us)}"
        return f"in {self.window!r}" if self.window else "keeping every row"

    def host_work(self, use: Use) -> Sequence[str]:
        own = self.condition.program(use.bolt).on_host if self.condition else []
        return [*windowing.host_work(self.window), *own]

    def own_kernels(self, use: Use) -> list[Kernel]:
        own = self.condition.program(use.bolt).kernels() if self.condition else []
        sharing = [windowing.share_windows] * windowing.overlaps(self.window)
        return [*windowing.kernels(self.window), *sharing, *own]

    def ordered_by(self, use: Use) -> Sequence[str]:
        return use.columns


def without_nulls(batch: Batch, names: Iterable[str], stream: DeviceStream) -> Batch:
    for name in names:
        batch = Batch(batch.rows, batch.columns, batch.words((name,), stream).valid).compact(stream)
    return batch
