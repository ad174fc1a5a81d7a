"""Works out from a file's cells how it spells numbers and dates, and rewrites them into the plain forms.

A value is rewritten only if it can mean one thing. Any other is left as it is, or made unreadable, and so rejected.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.types import decoded
from streamgpu.core.errors import ConnectorError
from streamgpu.core.time import DAY_SECONDS
from streamgpu.expr.host.spellings import moments, parse, read_texts, settings_of, unit_problem
from streamgpu.expr.rows import spellings
from streamgpu.expr.types import Family, family_of
from streamgpu.formats.base import Rows
from streamgpu.formats.rejects import cast_each

DATE_ORDERS = ("dmy", "mdy", "ymd")
UNSURE = "?"
"""In place of a decimal mark: a point is one, unless it may as well separate thousands."""
DATE_ADVICE = 'give date_order="dmy" or "mdy" to say whether the day or the month comes first'
DECIMAL_ADVICE = 'give decimal="," or "." to say which mark starts a fraction'
DAY_OR_MONTH = r"^\s*(?:0?[1-9]|1[0-2])[-/.](?:0?[1-9]|1[0-2])[-/.]\d{4}"

_READINGS = {"dmy": "with the day first", "mdy": "with the month first"}
_READINGS |= {".": "where a point starts a fraction", ",": "where a comma starts a fraction"}
_LEAST_COUNTS = 3
_SPELT = (Family.TIMESTAMP, Family.DATE, Family.TIME, Family.BOOL)
_GAPS = "'\u2019\u00a0\u202f"
_MAYBE_THOUSANDS = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
_ORDERS = {None: 0, "dmy": spellings.DAY_FIRST, "mdy": spellings.MONTH_FIRST, "ymd": spellings.YEAR_FIRST}
_MAY_BE_TIME = r"\d[-/.].*[-/.]\d|\d:\d\d|\d[Tt]\d{4}|[A-Za-z]{3}.*\d\d"
_NEEDS_ORDER = r"(?i)^\s*(?:\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d?-[a-z]{3}-\d\d)(?:$|[ ,t]+\d\d?:\d\d)"


class Readings:
    """How a spout's files read cells such as 01/02/2024 and 1.234. In one column, they must all agree."""

    def __init__(self, survey: Callable[[], None] = lambda: None) -> None:
        """`survey` has other files note their readings. A file in plain spellings never does so by itself."""
        self.noted: set[tuple[str, str]] = set()
        self._firsts: dict[str, tuple[str, str, str]] = {}
        self._survey: Callable[[], None] | None = survey

    def note(self, path: str, name: str, reading: str, cell: str) -> None:
        first = self._firsts.setdefault(name, (path, reading, cell))
        if first[1] != reading:
            ways = (f'"{file}" has "{text:.40}" {_READINGS[way]}' for file, way, text in (first, (path, reading, cell)))
            option = "date_order" if reading in DATE_ORDERS else "decimal"
            raise ConnectorError(
                f'The files disagree about column "{name}": by their other values, {", and ".join(ways)}. Give '
                f"{option}= to read them all in one way, or use a spout for each kind."
            )
        self.noted.add((path, name))
        survey, self._survey = self._survey, None
        if survey is not None:
            survey()


def _number(mark: str, spaces: bool) -> str:
    gap = f"[{',' if mark == '.' else '.'}{_GAPS}{' ' * spaces}]"
    return rf"^[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:{gap}\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?$"


def _tidied(cells: pa.Array) -> pa.Array:
    return pc.replace_substring(pc.utf8_trim_whitespace(cells), "\u2212", "-")


def plain_numbers(cells: pa.Array, mark: str | None, *, spaces: bool) -> pa.Array:
    """`mark` starts a fraction. `spaces` lets plain ones separate thousands, though a telephone number has them too."""
    cells = _tidied(cells)
    if mark is None:
        return cells
    if mark == UNSURE:
        return pc.if_else(pc.match_substring_regex(cells, _MAYBE_THOUSANDS), UNSURE, cells)
    plain = pc.replace_substring_regex(cells, f"[{',' if mark == '.' else '.'}{_GAPS} ]", "")
    if mark == ".":
        return pc.if_else(pc.match_substring_regex(cells, _number(mark, spaces)), plain, cells)
    others = pc.if_else(pc.match_substring(cells, "."), UNSURE, cells)
    return pc.if_else(
        pc.match_substring_regex(cells, _number(mark, spaces)), pc.replace_substring(plain, ",", "."), others
    )


def shown_marks(cells: pa.Array) -> set[str] | None:
    """Return the decimal marks that some cell can only be read with, or None if most are no numbers."""
    cells = _tidied(pc.unique(cells).drop_null())
    point, comma = (pc.match_substring_regex(cells, _number(mark, True)) for mark in ".,")
    if 2 * pc.or_(point, comma).true_count < len(cells):
        return None
    return {
        mark for mark, only in ((".", pc.and_not(point, comma)), (",", pc.and_not(comma, point))) if only.true_count
    }


def needs_mark(cells: pa.Array) -> pa.Array:
    """Whether each would be a number, given the right decimal mark."""
    cells = _tidied(cells)
    either = pc.match_substring_regex(cells, f"{_number('.', True)}|{_number(',', True)}")
    return pc.and_(either, pc.match_substring_regex(cells, rf"[,{_GAPS}]|\d \d|\.\d\d\d(?:\.|$)")).fill_null(False)


def needs_order(cells: pa.Array) -> pa.Array:
    """Whether each would be a date, given the right order."""
    return pc.match_substring_regex(cells, _NEEDS_ORDER).fill_null(False)


def shown_order(cells: pa.Array) -> str | None:
    """Return the order of day and month, if a number over 12 shows it and none contradicts it."""
    parts = pc.extract_regex(pc.unique(cells), r"^\s*(?P<dmy>\d\d?)[-/.](?P<mdy>\d\d?)[-/.]\d{4}").drop_null()
    shown = [order for order in ("dmy", "mdy") if (pc.max(parts.field(order).cast(pa.int8())).as_py() or 0) > 12]
    return shown[0] if len(shown) == 1 else None


def iso_times(cells: pa.Array, order: str | None, *, short_years: bool) -> pa.Array:
    """Rewrite as ISO 8601 the cells that are dates or times, given this order. The rest stay as they are."""
    if not _may_have_times(cells):
        return cells
    seconds, nanoseconds, parts = moments(cells, _ORDERS[order] | spellings.SHORT_YEARS * short_years)
    read = (parts != 0) & (parts & (spellings.DOUBTFUL | spellings.FINER) == 0)
    read &= (seconds >= -719_162 * DAY_SECONDS) & (seconds < (spellings.LAST_DAY + 1) * DAY_SECONDS)
    text = pa.array(seconds, pa.timestamp("s"), mask=~read).cast(pa.string())
    fraction = pc.ascii_rtrim(pc.ascii_lpad(pa.array(nanoseconds).cast(pa.string()), 9, "0"), "0")
    point, zone = pc.if_else(nanoseconds != 0, ".", ""), pc.if_else(parts & spellings.HAS_OFFSET != 0, "Z", "")
    timed = pc.binary_join_element_wise(text, point, fraction, zone, "")
    written = pc.if_else(parts & spellings.HAS_CLOCK != 0, timed, pc.utf8_slice_codeunits(text, 0, 10))
    return pc.coalesce(written.cast(cells.type), cells)


def infer_time_type(cells: pa.Array) -> pa.DataType | None:
    """Return the date or timestamp type that reads all the cells unaltered, if one does. None may be null.

    A timestamp has microseconds at least, since later cells may have finer times than these.
    """
    if not _may_have_times(cells) or pc.starts_with(cells, "+").true_count:  # It is more likely a telephone number.
        return None
    _, nanoseconds, parts = moments(cells)
    seen = int(np.bitwise_or.reduce(parts))
    type = pa.timestamp("ns" if (nanoseconds % 1000).any() else "us", "UTC" if seen & spellings.HAS_OFFSET else None)
    type = type if seen & spellings.HAS_CLOCK else pa.date32()
    return None if read_texts(cells, type, spellings.EXACT)[0].null_count else type


def converted(array: pa.Array, type: pa.DataType) -> tuple[pa.Array, Rows]:
    """As `cast_each`, but text is read as a time or a boolean by the parser of every format."""
    if family_of(decoded(array.type)) is not Family.TEXT or family_of(type) not in _SPELT:
        return cast_each(array, type)
    values = parse(array.cast(decoded(array.type)), type)
    return values, np.flatnonzero(pc.and_not(array.is_valid(), values.is_valid()).to_numpy(zero_copy_only=False))


def counts_from_zero(cells: pa.Array, type: pa.DataType) -> bool:
    """Whether a sample of a timestamp column counts up from the epoch's first day, as made-up times do.

    Its larger numbers are then no sign of another unit. A 0 or a -1 shows nothing, since it often stands for no time.
    """
    cells = pc.unique(cells.filter(pc.match_substring_regex(cells, r"^[1-9]\d{0,17}$")))
    if len(cells) < _LEAST_COUNTS:
        return False
    ticks, unit = cells.cast(pa.int64()).to_numpy(), settings_of(type)[1]
    is_plain = (read_texts(cells, type, spellings.TICKS_ALLOWED)[1] == spellings.READ) & (moments(cells)[2] == 0)
    early = ticks[is_plain & (ticks < spellings.RECENT_FROM * unit)]
    return len(early) >= _LEAST_COUNTS and bool(early.min() <= DAY_SECONDS * unit)


def counts_as_times(cells: pa.Array, type: pa.DataType, quote: str = "") -> pa.Array:
    """Rewrite as ISO 8601 the whole numbers that count the type's unit to a time before 1990."""
    ticks = pc.if_else(pc.match_substring_regex(cells, r"^\d{1,18}$"), cells, None).cast(pa.int64())
    ticks = pc.if_else(pc.less(ticks, spellings.RECENT_FROM * settings_of(type)[1]), ticks, None)
    text = ticks.cast(pa.timestamp(type.unit)).cast(pa.string())
    return pc.coalesce(pc.binary_join_element_wise(quote, text, "Z" + quote, ""), cells)


def unit_advice(cells: pa.Array, type: pa.DataType) -> pa.Array:
    """For each cell that is no timestamp of this type, what its unit seems to be, after "; ", or else nothing."""
    if not pa.types.is_timestamp(type):
        return pa.repeat("", len(cells))
    problems = (unit_problem(outcome, type) for outcome in range(spellings.OUTCOMES))
    advice = pa.array([f"; {problem}" if problem else "" for problem in problems])
    return advice.take(read_texts(cells, type, spellings.TICKS_ALLOWED)[1])


def _may_have_times(cells: pa.Array) -> bool:
    """So a file with no times never waits for the parser to be compiled."""
    return bool(pc.match_substring_regex(cells, _MAY_BE_TIME).true_count)
