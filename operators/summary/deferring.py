"""For windows that close one key at a time, and so must look through all the groups to act on a watermark.

With a large state, watermarks are let pass until they and their rows pay for that look, or until a tick or a barrier.
So a row costs the same beside any state. Results come later for it, and are the same.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator

from streamgpu.columns.batch import Batch
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US
from streamgpu.devices.base import Lane
from streamgpu.operators.summary.base import Summary, Work
from streamgpu.operators.summary.tally import FEW_MEMBERS, MEMBERS_PER_ROW
from streamgpu.state.panes import Panes

_GROUPS_PER_MEMBER = 8
"""A group is only read, where a member is looked up."""


class Deferring(Summary):
    def __init__(self, work: Work, panes: Panes, lane: Lane) -> None:
        super().__init__(work, panes, lane)
        self._offered_us = BEFORE_ALL_US
        self._paid_members = 0

    @abstractmethod
    def _add(self, batch: Batch) -> None:
        """Take a batch with rows and no `keep`."""

    @abstractmethod
    def _advance(self) -> Iterator[Batch]:
        """Act on `_watermark_us`."""

    def process(self, batch: Batch) -> Iterable[Batch]:
        if (batch := batch.compact(self._lane)).rows:
            self._paid_members += MEMBERS_PER_ROW * batch.rows
            self._add(batch)
        return ()

    def advance(self, watermark_us: int) -> Iterable[Batch]:
        self._offered_us = max(self._offered_us, watermark_us)
        self._paid_members += FEW_MEMBERS
        price = self._totals.member_count() + self._totals.groups.count() // _GROUPS_PER_MEMBER
        return self.flush() if price <= self._paid_members or watermark_us == AFTER_ALL_US else ()

    def flush(self) -> Iterator[Batch]:
        if self._offered_us > self._watermark_us:
            self._watermark_us, self._paid_members = self._offered_us, 0
            yield from self._advance()

    def tick(self) -> Iterable[Batch]:
        return self.flush()

    def output_watermark(self, input_us: int) -> int:
        return min(input_us, self._watermark_us) if self._offered_us > self._watermark_us else input_us
