"""Measured figures, and the file that keeps them from one command to the next."""

import dataclasses
import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Figure:
    work: str
    unit: str
    ours: list[float]
    """One value for each round."""
    beside: str = ""
    """What `theirs` is of."""
    theirs: list[float] = field(default_factory=list)
    target: float | None = None
    """For the ratio of ours to theirs or, with no `theirs`, for ours."""
    at_most: bool = False
    row: str = ""
    machine: str = ""

    @property
    def value(self) -> float:
        """What the target is for."""
        return median(self.ours) / (median(self.theirs) or math.nan) if self.theirs else median(self.ours)

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.value <= self.target if self.at_most else self.value >= self.target


def median(values: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, values)) else statistics.median(values)


def load(path: Path) -> list[Figure]:
    return [Figure(**fields) for fields in json.loads(path.read_text())] if path.exists() else []


def save(path: Path, figure: Figure) -> None:
    """It takes the place of an earlier figure for the same work and peer, in whatever version."""
    figures = {(each.work, each.unit, each.beside.rstrip(" .0123456789")): each for each in [*load(path), figure]}
    lines = ",\n".join(json.dumps(dataclasses.asdict(_rounded(each))) for each in figures.values())
    path.with_suffix(".partial").write_text(f"[\n{lines}\n]\n")
    path.with_suffix(".partial").rename(path)


def _rounded(figure: Figure) -> Figure:
    ours, theirs = ([float(f"{value:.5g}") for value in values] for values in (figure.ours, figure.theirs))
    return dataclasses.replace(figure, ours=ours, theirs=theirs)
