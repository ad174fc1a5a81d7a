"""Errors that show the line of SQL, with a caret under the mistake."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from sqlglot import exp

from streamgpu.core.errors import TopologyError, suggest
from streamgpu.core.location import Location, user_line
from streamgpu.core.masking import mask, mask_source
from streamgpu.core.terminal import escape

_SHOWN_NAMES = 40
_SHOWN_BEFORE, _SHOWN_AFTER = 80, 40
_CLAUSES = {"with_": "WITH", "from_": "FROM", "group": "GROUP BY", "order": "ORDER BY", "locks": "FOR UPDATE"}


class SqlError(TopologyError):
    """A mistake in SQL, whose message shows the place."""


@dataclass(frozen=True, eq=False)
class SqlText:
    """A query or a script, as it was given. Every node that is parsed from it refers to it."""

    text: str
    file: str | None = None

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def line_of(self, offset: int) -> int:
        return self.text.count("\n", 0, offset) + 1

    def error(self, message: str, start: int, end: int | None = None) -> SqlError:
        """Make an error that points at the characters from `start` to `end`, both included."""
        first = self.text.rfind("\n", 0, start) + 1
        written = self.text[first:].split("\n", 1)[0].rstrip().replace("\t", " ")
        # A mask has another length than its secret, so the caret's place is measured in masked text too.
        line, column = _shown(written), len(_shown(written[: start - first]))
        marked = len(_shown(written[: (end or start) - first + 1])) - column
        width = max(1, min(marked, len(line) - column, _SHOWN_AFTER))
        skipped = max(column - _SHOWN_BEFORE, min(column, len(line) - len(line.lstrip())))
        cut, stop = "..." * bool(line[:skipped].strip()), column + width + _SHOWN_AFTER
        shown = cut + line[skipped:stop] + "..." * (len(line) > stop)
        caret = " " * (len(cut) + column - skipped) + "^" * width
        number = self.line_of(start)
        place = f"{self.file}:{number}" if self.file else f"line {number} of the query"
        caller = "" if self.file else f"\n  {user_line()}"
        return SqlError(f"{message}\n  {place}:\n    {shown}\n    {caret}{caller}")


def _shown(source: str) -> str:
    return escape(mask(mask_source(source)))


def error(node: exp.Expr, message: str) -> SqlError:
    """Make the error for a mistake at `node`."""
    text, start, end = place_of(node)
    return text.error(message, start, end)


def unsupported(node: exp.Expr, what: str | None = None, instead: str = "") -> SqlError:
    """Refuse a construct by name, which by default is taken from its node."""
    return error(node, f"{what or _name_of(node)} is not supported. {instead}".rstrip())


def unknown(node: exp.Expr, kind: str, name: str, known: Iterable[str]) -> SqlError:
    """Say that there is no column, table or function of this name, and which is nearest."""
    names = list(dict.fromkeys(known))
    listed = f"The {kind}s are {', '.join(names)}." if 0 < len(names) <= _SHOWN_NAMES else ""
    return error(node, f'There is no {kind} "{name}". {suggest(name, names)}{listed}'.rstrip())


def only(node: exp.Expr, *allowed: str) -> None:
    """Refuse a node that has any argument but these, since to pass over one would change the query's meaning."""
    for name, value in node.args.items():
        if name not in allowed and value is not None and value is not False and value != []:
            part = value[0] if isinstance(value, list) else value
            what = _CLAUSES.get(name, name.strip("_").replace("_", " ").upper())
            raise unsupported(part if isinstance(part, exp.Expr) else node, f"{what} in {_name_of(node)}")


@contextmanager
def pointing_at(node: exp.Expr) -> Iterator[None]:
    """Show an error of the DSL or of an expression at this node."""
    try:
        yield
    except SqlError:
        raise
    except TopologyError as problem:
        message = Exception.__str__(problem).removesuffix(f"\n  {user_line()}")
        raise error(node, message) from None


def location_of(node: exp.Expr) -> Location:
    """Return the node's line in a script's file, or else the line of Python that gave the query."""
    text, start, _ = place_of(node)
    return Location(text.file, text.line_of(start)) if text.file else user_line()


def place_of(node: exp.Expr) -> tuple[SqlText, int, int]:
    """Return the node's text, and the offsets of its own token, or else of all its parts."""
    while not (parts := [each.meta for each in node.walk() if {"start", "text"} <= each.meta.keys()]):
        assert node.parent is not None, "the node was not parsed"
        node = node.parent
    if "start" in node.meta and not node.meta.get("guessed") and not isinstance(node, exp.Query):
        parts = parts[:1]
    parts = [part for part in parts if not part.get("guessed")] or parts
    return parts[0]["text"], min(part["start"] for part in parts), max(part["end"] for part in parts)


def _name_of(node: exp.Expr) -> str:
    if isinstance(node, exp.Anonymous):
        return node.name.upper()
    if isinstance(node, exp.Func):
        return node.sql_name()
    return "".join(f" {letter}" if letter.isupper() else letter for letter in type(node).__name__).strip().upper()
