"""A matcher by brute force, which shares no code with the engine's: it tries every count of rows for every variable."""

import itertools
import math
from dataclasses import dataclass, field


@dataclass
class Var:
    name: str
    least: int = 1
    most: float = 1
    kind: str = "plain"
    """Or "greedy", "reluctant" or "absent"."""
    test: object = None
    """A function of the rows by variable, with the new row, and of that row. Under None are the rows of all."""

    def __str__(self):
        if self.kind == "absent":
            return f"NOT {self.name}"
        counts = f"{self.least},{'' if self.most == math.inf else self.most}"
        return f"{self.name}{{{counts}}}" + "?" * (self.kind == "reluctant")


@dataclass
class Rules:
    variables: list
    skip: str = "past last row"
    within: float = math.inf
    forget: float = math.inf
    timeouts: list = field(default_factory=list)
    """Is given the time of each attempt that a deadline ended."""

    @property
    def text(self):
        return " ".join(map(str, self.variables))


def _split(variables, counts, rows):
    starts = [0, *itertools.accumulate(counts)]
    by_name = {var.name: [] for var in variables}
    by_name |= {var.name: rows[start:stop] for var, start, stop in zip(variables, starts, starts[1:], strict=False)}
    return by_name | {None: rows[: starts[-1]]}


def _holds(variables, counts, index, rows, row):
    """Whether variable `index` would take the row after these."""
    taken = _split(variables, counts, rows)
    taken |= {name: [*taken[name], row] for name in (variables[index].name, None)}
    return variables[index].test is None or bool(variables[index].test(taken, row))


def _can_take(variables, counts, index, rows, row):
    """Whether the row can go to variable `index`, after rows that were shared out by `counts`."""
    latest = max((at for at, count in enumerate(counts) if count), default=0)
    for passed in range(latest, index):
        if counts[passed] < variables[passed].least:
            return False
        if variables[passed].kind == "greedy" and _holds(variables, counts, passed, rows, row):
            return False
    return index >= latest


def _attempt(rules, rows, end):
    """Return the counts of the match that starts with the first row, or None, and when that was certain."""
    variables, last = rules.variables, rules.variables[-1]
    is_open = last.kind in ("greedy", "absent")

    def best(ways):
        signs = [1 if var.kind == "reluctant" else -1 for var in variables]
        return min(ways, key=lambda counts: [sign * count for sign, count in zip(signs, counts, strict=True)])

    def is_whole(counts):
        return all(count >= var.least for var, count in zip(variables, counts, strict=True))

    ways, deadline = [(0,) * len(variables)], math.inf
    for row in rows:
        if row["ts"] >= deadline:
            break
        deadline = min(rows[0]["ts"] + rules.within, row["ts"] + rules.forget)
        longer, done = [], []
        for counts, (index, var) in itertools.product(ways, enumerate(variables)):
            if not _can_take(variables, counts, index, rows, row):
                continue
            holds = _holds(variables, counts if var.kind != "absent" else (*counts[:-1], 0), index, rows, row)
            if holds != (var.kind == "absent") and counts[index] < var.most:
                longer.append(grown := (*counts[:index], counts[index] + 1, *counts[index + 1 :]))
                done += [grown] if is_whole(grown) and (not is_open or grown[-1] == last.most) else []
            elif var is last and var.kind == "greedy" and is_whole(counts):
                done.append(counts)
        if done or not longer:
            return best(done) if done else None, row["ts"]
        ways = longer
    rules.timeouts.append(deadline)
    whole = [counts for counts in ways if is_open and is_whole(counts)]
    if not whole:
        return None, end if deadline == math.inf else deadline
    counts = best(whole)
    return (*counts[:-1], 0) if last.kind == "absent" else counts, end if deadline == math.inf else deadline


def matches(rules, rows, end):
    """Return each match of one key's rows, which are in order: its rows by variable, and its time.

    `end` is the latest time in the input. A skip that leads nowhere is a `LookupError`.
    """
    found, start, now = [], 0, -math.inf
    while start < len(rows):
        counts, time = _attempt(rules, rows[start:], end)
        now, skipped = max(now, time), 1
        if counts is not None:
            found.append((taken := _split(rules.variables, counts, rows[start:]), now))
            match rules.skip.split():
                case ["past", *_]:
                    skipped = len(taken[None])
                case ["to", "first" | "last" as which, name]:
                    if not (skipped := taken[None].index(taken[name][0 if which == "first" else -1])):
                        raise LookupError("the same match for ever")
        start += skipped
    return found
