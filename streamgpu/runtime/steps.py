"""Breaks a change of layout into steps, each of which moves a few key groups."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from streamgpu.runtime.layout import Layout, Seat, Seating
from streamgpu.scheduler.model import Slot


@dataclass(frozen=True)
class Goal:
    """What a stage is to become."""

    slots: Sequence[Slot]
    owners: Sequence[int]
    steps: int = 1
    partitions: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Move:
    goals: Mapping[str, Goal]
    sites: Mapping[str, tuple[str, str]]
    reason: str


def steps_of(move: Move, layout: Layout, ids: Iterator[int]) -> Iterator[Layout]:
    """Yield each layout on the way. `ids` are for new tasks."""
    paths = {name: _path(layout.stages[name], goal, ids) for name, goal in move.goals.items()}
    sites = {**layout.sites, **move.sites}
    for step in range(max(map(len, paths.values()), default=0)):
        stages = {name: replace(seating, partitions={}) for name, seating in layout.stages.items()}
        stages |= {name: path[step] for name, path in paths.items() if step < len(path)}
        layout = Layout(layout.epoch + 1, stages, sites)
        yield layout


def _path(now: Seating, goal: Goal, ids: Iterator[int]) -> list[Seating]:
    seats = tuple(
        seat if seat is not None and seat.slot == slot else Seat(next(ids), slot)
        for slot, seat in zip(goal.slots, itertools.chain(now.seats, itertools.repeat(None)), strict=False)
    )
    last = Seating(seats, len(seats), tuple(goal.owners), goal.partitions)
    everyone = seats + tuple(seat for seat in now.seats if seat not in seats)
    owners = [everyone.index(now.seats[owner]) for owner in now.owners]
    moving = [group for group, owner in enumerate(owners) if owner != goal.owners[group]]
    count, path = min(goal.steps, len(moving)), []
    for step in range(count - 1):
        for group in moving[step::count]:  # From every giver at once, so that none does a whole step's work.
            owners[group] = goal.owners[group]
        path.append(Seating(everyone, len(seats), tuple(owners)))
    return [*path, last]
