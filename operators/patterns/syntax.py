"""A pattern as it is written, such as "start down+ up", and where matching goes on after a match."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from streamgpu.core.errors import TopologyError, suggest

MOST_VARIABLES = 60
MOST_ROWS = 1_000_000
"""The most rows that one key keeps for a match that is not yet decided."""

_BLANK = re.compile(r"(?:\s+|--[^\n]*|/\*.*?\*/)*", re.DOTALL)
_NAME = re.compile(r"`((?:[^`]|``)+)`|([^\W\d]\w*)")
_QUANTIFIER = re.compile(r"([*+?]|\{\s*(\d{0,9})\s*(,?)\s*(\d{0,9})\s*\})(\s*\?)?")
_BOUNDS: dict[str, tuple[int, int | None]] = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_UNSUPPORTED = {
    "|": "Alternatives (|) are not supported. Give one variable a condition with OR.",
    "{-": "Exclusion ({- -}) is not supported.",
    **dict.fromkeys("^$", "Anchors (^ and $) are not supported."),
}
_SKIP = re.compile(r"\s*(?:(past\s+last\s+row)|(to\s+next\s+row)|to\s+(?:(first|last)\s+)?(\S.*?))\s*", re.IGNORECASE)


class PatternError(TopologyError):
    """A mistake in the text of a pattern, at the character `offset`."""

    def __init__(self, message: str, offset: int = 0) -> None:
        super().__init__(message)
        self.problem, self.offset = message, offset


@dataclass(frozen=True)
class PatternVariable:
    """One variable of a pattern, which takes a run of consecutive rows."""

    name: str
    least: int = 1
    most: int | None = 1
    kind: Literal["plain", "greedy", "reluctant", "absent"] = "plain"
    """A plain one has a fixed count or a `?`. An absent one takes no row, and no row may meet its condition."""

    def __str__(self) -> str:
        if self.kind == "absent":
            return f"NOT {self.name}"
        bounds = self.least, self.most
        counts = f"{{{self.least}}}" if self.least == self.most else f"{{{self.least},{self.most or ''}}}"
        quantifier = next((sign for sign, each in _BOUNDS.items() if each == bounds), counts)
        return self.name + quantifier * (bounds != (1, 1)) + "?" * (self.kind == "reluctant")


@dataclass(frozen=True)
class Skip:
    """The row at which the search goes on after a match."""

    to: Literal["past last row", "next row", "first", "last"]
    variable: str = ""

    def __str__(self) -> str:
        return self.to if self.to == "past last row" else f"to {self.to} {self.variable}".rstrip()


@dataclass(frozen=True)
class Pattern:
    """A sequence of variables, with the limits in time of a match."""

    variables: Sequence[PatternVariable]
    skip: Skip
    within_us: int | None = None
    forget_us: int | None = None
    """The silence of its key that ends a partial match."""

    @property
    def names(self) -> list[str]:
        return [variable.name for variable in self.variables]

    @property
    def lifetime_us(self) -> int | None:
        """How long a partial match can outlast its key's latest row."""
        return min(filter(None, (self.within_us, self.forget_us)), default=None)

    def __str__(self) -> str:
        return " ".join(map(str, self.variables))


def parse_variables(text: str) -> list[PatternVariable]:
    """Return the variables of a pattern's text, or raise a `PatternError`."""
    variables: list[PatternVariable] = []
    at, depth, is_absent = _past_blanks(text, 0), 0, False
    while at < len(text):
        start, name = at, _NAME.match(text, at)
        if text[at] in "()" and not is_absent:
            depth, at = depth + (1 if text[at] == "(" else -1), at + 1
            if depth < 0:
                raise PatternError("This bracket closes nothing.", start)
            if _QUANTIFIER.match(text, _past_blanks(text, at)):
                raise PatternError("A quantifier on a group is not supported. It can only follow a variable.", start)
        elif name is None:
            known = (message for sign, message in _UNSUPPORTED.items() if text.startswith(sign, at))
            raise PatternError(next(known, f'A variable must come here, and not "{text[at]}".'), at)
        elif name[0].upper() == "PERMUTE":
            raise PatternError("PERMUTE is not supported.", at)
        elif name[0].upper() == "NOT" and not is_absent:
            is_absent, at = True, name.end()
        else:
            quantifier = _QUANTIFIER.match(text, _past_blanks(text, name.end()))
            variable = _variable(name[2] or name[1].replace("``", "`"), quantifier, is_absent)
            _check_next(variables, variable, start)
            variables.append(variable)
            is_absent, at = False, (quantifier or name).end()
        at = _past_blanks(text, at)
    if depth or is_absent:
        raise PatternError("The pattern ends too soon.", max(len(text) - 1, 0))
    _check_whole(variables)
    return variables


def parse_skip(text: str, variables: Sequence[PatternVariable]) -> Skip:
    """Read what follows AFTER MATCH SKIP in SQL, or raise a `PatternError`."""
    if (found := _SKIP.fullmatch(text)) is None:
        raise PatternError(
            f'A match cannot skip "{text}". Say "past last row", "to next row", "to first A" or "to last A".'
        )
    if found[1] or found[2]:
        return Skip("past last row" if found[1] else "next row")
    name, names = found[4], [variable.name for variable in variables if variable.kind != "absent"]
    if name not in names:
        raise PatternError(f'A match cannot skip to "{name}", which takes none of its rows. {suggest(name, names)}')
    skip = Skip("first" if (found[3] or "").lower() == "first" else "last", name)
    if name == names[0] and (skip.to == "first" or variables[0].most == 1):
        raise PatternError(f'To skip {skip} would find the same match for ever. Skip "to next row".')
    return skip


def _past_blanks(text: str, at: int) -> int:
    blanks = _BLANK.match(text, at)
    assert blanks is not None
    return blanks.end()


def _variable(name: str, quantifier: re.Match[str] | None, is_absent: bool) -> PatternVariable:
    if quantifier is None:
        return PatternVariable(name, 0, None, "absent") if is_absent else PatternVariable(name)
    if is_absent:
        raise PatternError(f"NOT {name} takes no quantifier.", quantifier.start())
    sign, low, comma, high, reluctant = quantifier.groups()
    least, most = _BOUNDS.get(sign) or (int(low or 0), int(high) if high else None if comma else int(low or 0))
    if most == 0 or (most is not None and least > most) or (high and not comma):
        raise PatternError(f"{sign} must be like {{2}}, {{2,}} or {{2,5}}, and allow a row.", quantifier.start())
    if least > MOST_ROWS:
        raise PatternError(f"A match can have {MOST_ROWS:,} rows at most.", quantifier.start())
    if least == most or ((least, most) == (0, 1) and not reluctant):
        return PatternVariable(name, least, most)
    return PatternVariable(name, least, most, "reluctant" if reluctant else "greedy")


def _check_next(earlier: Sequence[PatternVariable], variable: PatternVariable, at: int) -> None:
    if variable.name in (each.name for each in earlier):
        raise PatternError(f'The pattern has "{variable.name}" twice. Give each place a variable of its own.', at)
    if earlier and earlier[-1].kind == "absent":
        raise PatternError(
            f'NOT can only end a pattern. For no {earlier[-1].name} before {variable.name}, write "other*? '
            f'{variable.name}", where the condition of "other" is that the row is no {earlier[-1].name}.',
            at,
        )
    if len(earlier) == MOST_VARIABLES:
        raise PatternError(f"A pattern can have {MOST_VARIABLES} variables at most.", at)


def _check_whole(variables: Sequence[PatternVariable]) -> None:
    if not any(variable.least for variable in variables):
        raise PatternError("A pattern that can match no rows at all is not supported. One variable must need a row.")
    if variables[-1].kind in ("greedy", "absent"):
        return
    for index, variable in enumerate(variables):
        if variable.kind == "greedy" and not any(later.least for later in variables[index + 1 :]):
            raise PatternError(
                f"Only optional variables follow the greedy {variable}, which is not supported. End the pattern "
                "there, or with a variable that needs a row."
            )
