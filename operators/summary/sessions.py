"""Session windows.

Time is cut into panes as long as the gap, so all of a key's rows in one pane are in one session, and rows are added in
any order. Once the watermark is a gap past a record's latest row, nothing more can join it: it merges into the key's
record in the next pane if that starts within the gap, and is otherwise a finished session.
"""

from collections.abc import Iterator

from streamgpu.columns.batch import Batch
from streamgpu.core.time import AFTER_ALL_US
from streamgpu.devices.base import Lane
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import INT_MIN, Longs, thread_count, thread_index
from streamgpu.operators.summary.base import Work
from streamgpu.operators.summary.deferring import Deferring
from streamgpu.operators.summary.tally import EARLIEST, GROUPS, LATEST, narrowed
from streamgpu.state.panes import Panes
from streamgpu.state.rows.words import NO_ROW, numbered, picked, put, where
from streamgpu.state.table import Selection


@kernel
def link_records(
    count: int, due: Longs, followers: Longs, earliest: Longs, latest: Longs, width: int, gap: int, links: Longs
) -> None:
    for at in range(thread_index(), count, thread_count()):
        record, follower = due[at], followers[at]
        if follower != NO_ROW and earliest[follower * width] < latest[record * width] + gap:
            links[record] = follower


@kernel
def shorten_links(count: int, due: Longs, links: Longs, further: Longs) -> None:
    """Find each link's own link, which halves the way to the end of its chain."""
    for at in range(thread_index(), count, thread_count()):
        link = links[due[at]]
        further[at] = links[link] if link != NO_ROW and links[link] != NO_ROW else link


class Sessions(Deferring):
    def __init__(self, work: Work, gap_us: int, lane: Lane) -> None:
        super().__init__(work, Panes(gap_us, gap_us), lane)
        self._gap_us = gap_us

    def _add(self, batch: Batch) -> None:
        self._totals.add(batch)

    def _advance(self) -> Iterator[Batch]:
        due = self._due()
        if due is not None and self._merge_onwards(due):
            due = self._due()
        if due is not None:
            chosen = self._totals.pick(due)
            batch = self._spanned(chosen, self._gap_us)
            self._totals.remove(chosen)
            yield from self._in_pieces(batch)

    def _due(self) -> Selection | None:
        lane = self._lane
        limit_us = self._watermark_us - (self._gap_us if self._watermark_us < AFTER_ALL_US else 0)
        found = self._totals.groups.select(INT_MIN, self._panes.pane_at(limit_us) + 1)
        if found is None:
            return None
        places = where(picked(self._totals.measure(LATEST), found.records, lane), lane, INT_MIN, limit_us)
        return narrowed(found, picked(found.records, places, lane)) if places.count else None

    def _merge_onwards(self, due: Selection) -> bool:
        """Merge each record that its session outlasts into the last that it leads to. Return whether any was."""
        lane, totals, count = self._lane, self._totals, due.count
        earliest, latest = totals.measure(EARLIEST), totals.measure(LATEST)
        followers = totals.groups.find(totals.partials(GROUPS, due.records), self._gap_us)
        links = numbered(NO_ROW, latest.count, lane, step=0)
        times = earliest.buffer, latest.buffer, latest.stride
        lane.launch(link_records, count, count, due.indices, followers.buffer, *times, self._gap_us, links.buffer)
        ends = picked(links, due.records, lane)
        for _ in range(min(count, (due.last_pane - due.first_pane) // 2).bit_length()):
            lane.launch(shorten_links, count, count, due.indices, links.buffer, ends.buffer)
            put(links, due.records, ends, lane)
        moving = where(ends, lane, 0)
        if moving.count:
            chosen = totals.pick(narrowed(due, picked(due.records, moving, lane)))
            totals.move(chosen, picked(latest, picked(ends, moving, lane), lane))
        return moving.count > 0
