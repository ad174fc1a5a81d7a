"""Finds a CSV file's delimiter and header from its first lines, and matches the header's names to a schema's."""

import contextlib
import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from streamgpu.core.errors import ConnectorError

_DELIMITERS = ",;\t|"
_ROWS = 60
_EXCEL_HINT = re.compile(r'"?sep=([^"\w\r\n])"?\s*', re.I | re.ASCII)
_VALUE = re.compile(r"[-+]?[.,]?\d(?:[-+\d.,:/ ]|[eET](?=[-+]?\d))*Z?")
_STARTS_EVENLY = 0.2
"""What a delimiter gains, beside its share of even rows, if the first two are among those."""


class FileStart(NamedTuple):
    """The place of a CSV file's header, and its delimiter."""

    skipped: int
    """How many lines are above the header."""
    delimiter: str


class _Row(NamedTuple):
    """One of a file's first records, which may be a title, the header or data."""

    line: int
    """From 0."""
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").casefold().split())


def matched(header: Sequence[str], names: Sequence[str]) -> list[str]:
    """Spell a header's cells as `names` does, where they differ only in spaces and case.

    Blank ones are numbered, and so are those that repeat a name.
    """
    known = set(names)
    found = [cell if cell in known else cell.strip() or unnamed(place) for place, cell in enumerate(header)]
    if missing := known.difference(found):
        spellings = {folded(name): name for name in sorted(missing)}
        found = [cell if cell in known else spellings.get(folded(cell), cell) for cell in found]
    return distinct(found)


def distinct(names: Sequence[str]) -> list[str]:
    """Number each name that comes again, as DuckDB does: `id`, `id_1`, `id_2`."""
    taken, repeats, result = set(names), Counter[str](), []
    if len(taken) == len(names):
        return list(names)
    for name in names:
        numbered = name
        while repeats[name] and (numbered := f"{name}_{repeats[name]}") in taken:
            repeats[name] += 1
        repeats[name] += 1
        taken.add(numbered)
        result.append(numbered)
    return result


def unnamed(place: int) -> str:
    return f"column_{place + 1}"


def find_named(
    lines: Sequence[str], names: Sequence[str], delimiter: str | None, titles: bool, least: int
) -> FileStart | None:
    """Find the line with the most of `names`, if it has `least`. With `titles`, lines with fewer cells may be above."""
    skipped, delimiter = _hinted(lines, delimiter) if titles else (0, delimiter)
    bare = [name.strip() for name in names]
    wanted, best = set(bare), None
    for each in delimiter or _DELIMITERS:
        fullest = 0
        for row in itertools.islice(_rows(lines, skipped, each), _ROWS if titles else 1):
            if fullest < max(2, row.filled) and (count := len(wanted & set(matched(row.cells, bare)))) >= least:
                best, least = FileStart(row.line, each), count + 1
                if count == len(wanted):
                    return best
            fullest = max(fullest, row.filled)
    return best


def find_delimiter(lines: Sequence[str], where: str) -> str:
    """Choose the one that splits the rows most evenly."""
    scores = {}
    for each in _DELIMITERS:
        widths = [len(row.cells) for row in itertools.islice(_rows(lines, 0, each), _ROWS)]
        if widths and (width := _usual(widths)) > 1:
            scores[each] = widths.count(width) / len(widths) + _STARTS_EVENLY * (set(widths[:2]) == {width})
    best = [each for each in scores if scores[each] == max(scores.values())]
    if len(best) > 1:
        raise ConnectorError(f"{where} splits as evenly at {best[0]!r} as at {best[1]!r}. Give delimiter=.")
    first = next((line for line in lines if line.strip()), "")
    return best[0] if best else next((each for each in _DELIMITERS if each in first), ",")


def find_unnamed(lines: Sequence[str], delimiter: str | None, where: str, first_line: int) -> FileStart:
    """Find the header when its names are not known. Raise rather than guess."""
    skipped, delimiter = _hinted(lines, delimiter)
    delimiter = delimiter or find_delimiter(lines[skipped:], where)
    rows = list(itertools.islice(_rows(lines, skipped, delimiter), _ROWS))
    if not rows:
        return FileStart(skipped, delimiter)
    width, fullest = _usual([len(row.cells) for row in rows]), max(row.filled for row in rows)

    def is_title(row: _Row) -> bool:
        return 2 * row.filled < fullest or (2 * row.filled == fullest and bool(row.cells[0]))

    place = next((place for place, row in enumerate(rows) if len(row.cells) == width and not is_title(row)), 0)
    header, above, below = rows[place], rows[:place], rows[place + 1 :]
    line = header.line + first_line
    of_values = [column for column in range(len(header.cells)) if _is_of_values(below, column)]
    if above:
        named = not _has_values(header)
        apart = header.line > above[-1].line + 1 or not above[-1].filled
        if named and all(map(is_title, above)) and (of_values or apart):
            return FileStart(header.line, delimiter)
        if is_title(above[0]) or (named and of_values):
            raise ConnectorError(
                f"{where} has its header on line {above[0].line + first_line} or on line {line}, which has "
                f"{header.filled} cells split at {delimiter!r}. Give header= with the line's number"
                + (', or decimal="," if it has one column of numbers.' if (width, delimiter) == (2, ",") else ".")
            )
    elif of_values and all(_VALUE.fullmatch(header.cells[column]) for column in of_values):
        raise ConnectorError(
            f'{where} seems to have no header: line {line} has "{header.cells[of_values[0]]}" above values '
            f"like it. Give header=False, or header={line} if those are names."
        )
    return FileStart(rows[0].line, delimiter)


def lone_column(lines: Sequence[str]) -> str | None:
    """Return a delimiter that splits nothing, if all the commas may be the decimal marks of one column."""
    return ";" if all(re.fullmatch(r"[^,;\t|]*|[-+ ]*[\d.]*,\d+\s*", line) for line in lines) else None


def _hinted(lines: Sequence[str], delimiter: str | None) -> tuple[int, str | None]:
    hint = _EXCEL_HINT.fullmatch(lines[0]) if lines else None
    return (1, delimiter or hint[1]) if hint and hint[1].isascii() else (0, delimiter)


def _rows(lines: Sequence[str], skipped: int, delimiter: str) -> Iterator[_Row]:
    reader, line = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=delimiter != " "), skipped
    with contextlib.suppress(csv.Error):  # The rows so far will do. The scanner says what is wrong with this one.
        for cells in reader:
            if len(cells) > 1 or "".join(cells).strip():
                yield _Row(line, [cell.strip() for cell in cells])
            line = skipped + reader.line_num


def _usual(widths: Sequence[int]) -> int:
    return max(Counter(widths).items(), key=lambda item: item[::-1])[0]


def _has_values(row: _Row) -> bool:
    return any(map(_VALUE.fullmatch, row.cells))


def _is_of_values(rows: Sequence[_Row], column: int) -> bool:
    cells = [row.cells[column] for row in rows if column < len(row.cells) and row.cells[column]]
    return 2 * sum(bool(_VALUE.fullmatch(cell)) for cell in cells) > len(cells)
