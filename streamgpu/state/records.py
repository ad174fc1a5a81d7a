"""The memory of a table, and the kernels that need not know its keys or aggregates.

Records lie side by side in the order of their arrival, each `width` words: its pane, a header, its keys, its
accumulators. The header's upper half is the key's tag, by which `slots.py` indexes the record, and its lower half marks
the null keys.
"""

from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    ALL_LANES,
    INT_MAX,
    INT_MIN,
    ON_GPU,
    WARP_THREADS,
    Longs,
    address_of,
    atomic_add,
    atomic_max,
    atomic_min,
    ballot,
    count_ones,
    inline,
    lane_index,
    longs_at,
    prefetch,
    shift_right,
    shuffle32,
    thread_count,
    thread_index,
    trailing_zeros,
)
from streamgpu.primitives.block import rank_among
from streamgpu.state.hashing import GOLDEN
from streamgpu.state.slots import TAG, first_place, put_slot

PANE, HEADER, KEYS = range(3)
"""The words of a record."""
COUNT, NEXT_ROW, ROWS_BEHIND = range(3)
"""A table's control words."""

NULLS = ~TAG

TABLE_SEED = hash("streamgpu")
"""Differs between processes, as Python's own hashes do, so that colliding keys are hard to prepare.

It is passed to kernels as an argument. One that named it would be compiled again in every process.
"""

BLOCK_ROWS = 128
"""How many rows the CPU prefetches for at a time: a word for each fills `scratch`."""
CACHED_RECORDS = 1 << 10
"""The strings of so few records stay in the CPU's cache, and need no prefetching."""
NEW_RECORD_BYTES_AHEAD = 512
"""How far beyond the last record the CPU prefetches, for the groups that are still to come."""
ZONE_RECORDS = 64
"""A word has a bit for each."""
ZONE_WORDS = 2
UNKNOWN_ZONE_BYTE = 0x80
"""Makes a word that is less than every pane, and whose complement is more."""
NOTHING_FOUND = 0, INT_MAX, INT_MIN
REMOVED = INT_MIN
"""In place of the pane of a record that has been removed. It matches no key."""

_FOUND, _FIRST_PANE, _LAST_PANE = range(3)
_PREFETCH_RECORDS = 16


@inline
def fold(word: int) -> int:
    """A step of the tables' own hash. It is seeded and never leaves the process, so it need not be `mix`."""
    return (word ^ shift_right(word, 32)) * GOLDEN


@inline
def record_at(records: Longs, index: int, width: int) -> Longs:
    return longs_at(address_of(records) + 8 * width * index)


@inline
def aligned_record_at(records: Longs, index: int, width: int) -> Longs:
    """`record_at`, by which a compiler can see that it may load words in pairs if the width is a constant and even."""
    return longs_at(address_of(records) + 8 * width * index & (-8 if width & 1 else -16))


def _move_in_warps(count: int, width: int, old: Longs, new: Longs, slots: Longs, shift: int, control: Longs) -> None:
    """A warp takes 32 records, finds room for those that stay with one atomic, and copies their words side by side."""
    first_lane, first_word = lane_index() // width, lane_index() % width
    more_lanes, more_words = WARP_THREADS // width, WARP_THREADS % width
    for first in range(thread_index() - lane_index(), count, thread_count()):
        source = first + lane_index()
        stays = source < count and old[source * width + PANE] != REMOVED
        lanes = ballot(ALL_LANES, stays)
        if lanes == 0:
            continue
        start = shuffle32(ALL_LANES, atomic_add(control, COUNT, count_ones(lanes)) if lane_index() == 0 else 0, 0)
        if stays:
            put_slot(slots, shift, old[source * width + HEADER] & TAG | start + rank_among(lanes))
        lane, word = first_lane, first_word
        while lanes >> lane != 0:
            if lanes >> lane & 1:
                index = start + count_ones(lanes & (1 << lane) - 1)
                new[index * width + word] = old[(first + lane) * width + word]
            carries = word + more_words >= width
            lane, word = lane + more_lanes + carries, word + more_words - width * carries


@kernel
def move_records(count: int, width: int, old: Longs, records: Longs, slots: Longs, shift: int, control: Longs) -> None:
    """Add the records that have not been removed to an empty table."""
    if ON_GPU:
        _move_in_warps(count, width, old, records, slots, shift, control)
        return
    for source in range(thread_index(), count, thread_count()):
        if source + _PREFETCH_RECORDS < count:
            prefetch(address_of(slots) + 8 * first_place(old[(source + _PREFETCH_RECORDS) * width + HEADER], shift))
        if old[source * width + PANE] != REMOVED:
            index = atomic_add(control, COUNT, 1)
            word = 0
            while word < width:
                records[index * width + word] = old[source * width + word]
                word += 1
            put_slot(slots, shift, old[source * width + HEADER] & TAG | index)


@kernel
def find_records(
    count: int, width: int, records: Longs, floor: int, before: int, zones: Longs, found: Longs, out: Longs
) -> None:
    """List the records of the panes from `floor` up to `before`.

    `zones` remembers the first pane, and the complement of the last, in each full run of records. Records arrive
    roughly in time order, so to find one pane of thousands reads few of the others.
    """
    for zone in range(thread_index(), (count + ZONE_RECORDS - 1) // ZONE_RECORDS, thread_count()):
        if zones[ZONE_WORDS * zone] >= before or ~zones[ZONE_WORDS * zone + 1] < floor:
            continue
        start, end = zone * ZONE_RECORDS, min(zone * ZONE_RECORDS + ZONE_RECORDS, count)
        wanted, first, last, least, most = 0, INT_MAX, INT_MIN, INT_MAX, INT_MIN
        for index in range(start, end):
            pane = records[index * width + PANE]
            if floor <= pane < before:
                wanted, first, last = wanted | 1 << index - start, min(first, pane), max(last, pane)
            least, most = min(least, pane if pane != REMOVED else INT_MAX), max(most, pane)
        if end - start == ZONE_RECORDS:
            zones[ZONE_WORDS * zone], zones[ZONE_WORDS * zone + 1] = least, ~most
        if wanted != 0:
            atomic_min(found, _FIRST_PANE, first)
            atomic_max(found, _LAST_PANE, last)
            at = atomic_add(found, _FOUND, count_ones(wanted))
            while wanted != 0:
                out[at] = start + trailing_zeros(wanted)
                at, wanted = at + 1, wanted & wanted - 1
