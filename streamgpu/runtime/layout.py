"""Where a job's tasks are, and what each owns. A layout holds for one epoch, which lasts from one move to the next."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from streamgpu.scheduler.model import Slot

MOST_TASKS = 1024
"""Of one stage."""
SAME_WORKER, SAME_NODE, SAME_RACK, FAR = range(4)


@dataclass(frozen=True)
class Seat:
    """A task. It never changes its slot: another takes its place."""

    id: int
    slot: Slot


@dataclass(frozen=True)
class Seating:
    """One stage's tasks."""

    seats: tuple[Seat, ...]
    tasks: int
    """The first so many seats are its tasks, by number. Any others are leaving, and still own some key groups."""
    owners: tuple[int, ...]
    """For each key group, a place in `seats`."""
    partitions: Mapping[str, str] = field(default_factory=dict)
    """For a spout: the worker that is to read each. One that is left out stays where it is, or goes to the first."""

    @property
    def workers(self) -> list[str]:
        return list(dict.fromkeys(seat.slot.worker for seat in self.seats))

    @property
    def slots(self) -> tuple[Slot, ...]:
        return tuple(seat.slot for seat in self.seats[: self.tasks])

    def owner_ids(self) -> list[int]:
        return [self.seats[owner].id for owner in self.owners]


@dataclass(frozen=True)
class Layout:
    epoch: int
    stages: Mapping[str, Seating]
    sites: Mapping[str, tuple[str, str]]
    """Each worker's node and rack."""

    @property
    def workers(self) -> list[str]:
        return list(dict.fromkeys(seat.slot.worker for seat in self.seats()))

    def seats(self) -> Iterator[Seat]:
        return (seat for seating in self.stages.values() for seat in seating.seats)

    def distance(self, worker: str, other: str) -> int:
        if worker == other:
            return SAME_WORKER
        (node, rack), (other_node, other_rack) = self.sites[worker], self.sites[other]
        return SAME_NODE if node == other_node else SAME_RACK if rack == other_rack else FAR


def even_owners(key_groups: int, tasks: int) -> tuple[int, ...]:
    """As a checkpoint deals them out."""
    return tuple(group * tasks // key_groups for group in range(key_groups))


def successor(before: Seating, after: Seating, seat: Seat) -> Seat:
    """Return who gets the per-task state of a seat that leaves."""
    number = before.seats.index(seat)
    return after.seats[(number if number < before.tasks else number - before.tasks) % after.tasks]


def handovers(before: Seating, after: Seating) -> set[tuple[int, int]]:
    """Return the ids of each seat that hands over to another between two epochs, and of that other."""
    pairs = {pair for pair in zip(before.owner_ids(), after.owner_ids(), strict=True) if pair[0] != pair[1]}
    pairs |= {(seat.id, successor(before, after, seat).id) for seat in before.seats if seat not in after.seats}
    heirs = {heir for _, heir in pairs}
    # A new task that is given nothing must still learn how far time has come.
    return pairs | {(before.seats[0].id, s.id) for s in after.seats if s not in before.seats and s.id not in heirs}
