"""The hash index under every table: open-addressed slots that map a key's hash to a record's index.

A slot is 0, or a tag above an index. A tag is 31 bits of the key's hash and then a 1, and probing is linear from the
tag's top bits. So slots grow without reading a record. The owner keeps the records, and compares keys in full.

A record that is being written cannot be read until its launch ends. So a thread that brings a new key may claim a slot
with `CLAIMED` and its row of the batch, and other threads compare their keys with that row. Nobody waits.
"""

from streamgpu.columns.column import WORD_BYTES
from streamgpu.core.errors import DeviceError
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    ON_GPU,
    Longs,
    atomic_load,
    atomic_swap_if,
    inline,
    shift_right,
    thread_count,
    thread_index,
)

TAG = -1 << 32
CLAIMED = 1 << 31
INDEX = CLAIMED - 1

_OCCUPIED = 1 << 32
_MIN_SLOTS = 1 << 7
_MAX_SLOTS = 1 << 31


@inline
def tag_of(hash: int) -> int:
    return hash & TAG | _OCCUPIED


@inline
def first_place(tag: int, shift: int) -> int:
    return shift_right(tag, shift)


@inline
def next_place(at: int, shift: int) -> int:
    return at + 1 & shift_right(-1, shift)


@inline
def probe(slots: Longs, shift: int, tag: int, at: int, claim: int) -> tuple[int, int]:
    """Return the first place from `at` whose slot has the tag or is empty, and that slot as it was.

    An empty slot is taken for `claim`, unless that is 0.
    """
    while True:
        slot = atomic_load(slots, at)
        if slot == 0 and claim != 0:
            slot = atomic_swap_if(slots, at, 0, claim)
        if slot & TAG == tag or slot == 0:
            return at, slot
        at = next_place(at, shift)


@inline
def likely_place(slots: Longs, shift: int, tag: int) -> int:
    """A key's first place, or the next if another tag has that. Keys collide at random, so it has no branch."""
    at = first_place(tag, shift)
    return at + ((slots[at] & TAG != tag) & (slots[at] != 0)) & shift_right(-1, shift)


@inline
def likely_index(slots: Longs, shift: int, tag: int) -> int:
    """For prefetching: the index at the `likely_place` if that has the tag, or else -1."""
    slot = slots[likely_place(slots, shift, tag)]
    return slot & INDEX | -int(slot & (TAG | CLAIMED) != tag)


@inline
def put_slot(slots: Longs, shift: int, slot: int) -> None:
    """Add the slot of a key that is known to be new."""
    at = first_place(slot, shift)
    while atomic_swap_if(slots, at, 0, slot) != 0:
        at = next_place(at, shift)


@inline
def _rehash_cluster(count: int, old: Longs, at: int, slot: int, slots: Longs, shift: int) -> None:
    """Move the run of full slots that starts at `at` with `slot`, to an empty table that is no smaller.

    Their new places lie within the same part of that table, so a thread needs no atomics for a run of its own.
    """
    place = first_place(slot, shift)
    while True:
        slots[place], at = slot, at + 1 & count - 1
        slot = old[at]
        if slot == 0:
            return
        place = first_place(slot, shift)
        while slots[place] != 0:
            place = next_place(place, shift)


@kernel
def rehash_slots(count: int, old: Longs, slots: Longs, shift: int) -> None:
    """Slots are nearly in the order of their tags, so this reads and writes memory in order."""
    if ON_GPU:  # noqa: SIM102 (only a test of ON_GPU alone is settled at compile time)
        if count - 1 <= shift_right(-1, shift):
            for at in range(thread_index(), count, thread_count()):
                if old[at] != 0 and old[at - 1 & count - 1] == 0:
                    _rehash_cluster(count, old, at, old[at], slots, shift)
            return
    for at in range(thread_index(), count, thread_count()):
        if old[at] != 0:
            put_slot(slots, shift, old[at])


class Slots:
    """The slots of one hash index, on a device."""

    def __init__(self, stream: DeviceStream, room: int = 0, *, dense: bool = False) -> None:
        """Make empty slots for at least `room` keys. They may get half full, or three quarters if they are `dense`."""
        quarters = 3 if dense else 2
        count = room and max(1 << (-(-4 * room // quarters) - 1).bit_length(), _MIN_SLOTS)
        if count > _MAX_SLOTS:
            raise DeviceError(f"one task cannot hold more than {_MAX_SLOTS // 2:,} keys. Raise the parallelism.")
        self.buffer, self.shift = stream.filled(count * WORD_BYTES), 65 - count.bit_length()
        self.room = count * quarters // 4
        self._stream, self._dense = stream, dense

    def grown(self, room: int) -> "Slots":
        """Return the same index, with room for at least this many keys."""
        larger, count = Slots(self._stream, room, dense=self._dense), self.buffer.size // WORD_BYTES
        self._stream.launch(rehash_slots, count, count, self.buffer, larger.buffer, larger.shift)
        return larger
