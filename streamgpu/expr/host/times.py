"""Time zones, and times as text. Arrow's `strptime` is not used: it has no fractions, and takes February 30."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamgpu.core.time import DAY_SECONDS
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.host.strings import join
from streamgpu.expr.host.zones import from_wall_seconds, periods_of
from streamgpu.expr.types import SECOND_NS, bounds, tick_ns, zone_of

_Function = Callable[[pa.Array], pa.Array]

_FIRST_SECOND, _END_SECOND = -62_135_596_800, 253_402_300_800  # The years 1 to 9999.
MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_DIRECTIVE = re.compile(r"(%[.:]?[369]?.?)", re.DOTALL)
_SHORTHANDS = {"%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M", "%D": "%m/%d/%y"}
_OFFSET = r"(?:(?P<utc>[Zz])|(?P<sign>[+-])(?P<east_hours>[01]\d|2[0-3])(?::?(?P<east_minutes>[0-5]\d))?)"
_FRACTION = r"(?P<fraction>\d{1,9})\d*"
_READ = {
    "%Y": r"(?P<year>\d{4})",
    "%y": r"(?P<short_year>\d\d)",
    "%m": r"(?P<month>\d\d?)",
    "%b": rf"(?i:(?P<month_name>{'|'.join(MONTHS)}))",
    "%B": rf"(?i:(?P<month_name>{'|'.join(MONTHS)})(?:uary|ruary|ch|il|e|y|ust|tember|ober|ember)?)",
    "%d": r"(?P<day>\d\d?)",
    "%e": r" ?(?P<day>\d\d?)",
    "%a": r"(?i:mon|tue|wed|thu|fri|sat|sun)",
    "%A": r"(?i:mon|tues|wednes|thurs|fri|satur|sun)(?i:day)",
    "%H": r"(?P<hour>\d\d?)",
    "%I": r"(?P<half_hour>1[0-2]|0?[1-9])",
    "%p": r"(?i:(?P<pm>pm)|am)",
    "%M": r"(?P<minute>\d\d?)",
    "%S": r"(?P<second>\d\d?)",
    "%z": _OFFSET,
    "%:z": _OFFSET,
    "%%": "%",
    **{f"%{digits}f": _FRACTION for digits in ("", 3, 6, 9)},
    **{f"%.{digits}f": rf"(?:\.{_FRACTION})?" for digits in ("", 3, 6, 9)},
}
_WRITTEN_BY_ARROW = {f"%{letter}" for letter in "YymbBdeaAHIpMSjuwGVUW%"}
_OF_ZONE = ("%z", "%:z", "%Z")


def within_years(array: pa.Array) -> pa.Array:
    """Arrow's calendar wraps round further out. A day is spared at the ends of the type, for a zone's offset."""
    tick, (low, high) = tick_ns(array.type), bounds(array.type)
    spare = DAY_SECONDS * SECOND_NS // tick
    first = max(_FIRST_SECOND * SECOND_NS // tick, low + spare)
    end = min(_END_SECOND * SECOND_NS // tick, high - spare)
    ticks = array.view(pa.int64() if array.type.bit_width == 64 else pa.int32())
    return pc.if_else(pc.and_(pc.greater_equal(ticks, first), pc.less(ticks, end)), array, None)


def wall_clock(array: pa.Array) -> pa.Array:
    ticks, nulls, per_second = _unpack(array)
    periods, at = periods_of(ticks // per_second, array.type.tz)
    return pa.array(ticks + periods.offsets[at] * per_second, pa.timestamp(array.type.unit), mask=nulls)


def from_wall_clock(array: pa.Array, zone: str) -> pa.Array:
    ticks, nulls, per_second = _unpack(array)
    ticks = from_wall_seconds(ticks // per_second, zone) * per_second + ticks % per_second
    return pa.array(ticks, pa.timestamp(array.type.unit, zone), mask=nulls)


def _unpack(array: pa.Array) -> tuple[NDArray[np.int64], NDArray[np.bool_], int]:
    """Return timestamps' ticks, which are null or out of range, and how many ticks make a second."""
    ticks = within_years(array).view(pa.int64())
    return np.asarray(ticks.fill_null(0)), np.asarray(ticks.is_null()), SECOND_NS // tick_ns(array.type)


def _pieces(format: str) -> list[str]:
    """Text and directives, by turns."""
    return _DIRECTIVE.split(_DIRECTIVE.sub(lambda found: _SHORTHANDS.get(found[0], found[0]), format))


def has_offset(format: str | None) -> bool:
    return bool({"%z", "%:z"} & set(_pieces(format or "")))


def pattern_of(format: str) -> str:
    """Return the regular expression whose groups are the parts of a time in this format."""
    pieces = _pieces(format)
    if unknown := [piece for piece in pieces[1::2] if piece not in _READ]:
        raise ExpressionError(f"{unknown[0]} cannot be read. These can: {' '.join([*_READ, *_SHORTHANDS])}")
    pattern = "".join(_READ[piece] if at % 2 else re.escape(piece) for at, piece in enumerate(pieces))
    names = re.findall(r"\(\?P<(\w+)>", pattern)
    if not {"year", "short_year"} & set(names) or len(set(names)) < len(names):
        raise ExpressionError("the format must have a year, and no part twice")
    return f"^{pattern}$"


def formatter(format: str, type: pa.DataType) -> _Function:
    """Arrow is given the wall clock in whole seconds, as it puts the fraction in %S. The rest is written here."""
    writers: list[str | int] = [""]  # A format for Arrow, one of _OF_ZONE, or how many digits of the fraction.
    for at, piece in enumerate(_pieces(format)):
        if at % 2 == 0 or piece in _WRITTEN_BY_ARROW:
            writers[-1] = f"{writers[-1]}{piece}"
        elif piece in _OF_ZONE:
            writers += piece, ""
        elif piece in _READ:
            own = len(str(SECOND_NS // tick_ns(type))) - 1
            digits = int(piece.strip("%.f") or (own if piece == "%.f" else 9))
            writers += ["." if "." in piece else "", digits, ""] if digits else []
        else:
            raise ExpressionError(f"{piece} is not a directive that can be written. For a percent sign, use %%")
    return partial(_format, writers=[writer for writer in writers if writer] or [""])


def _format(array: pa.Array, writers: list[str | int]) -> pa.Array:
    ticks, nulls, per_second = _unpack(array)
    seconds, rest = np.divmod(ticks, per_second)
    periods, at = periods_of(seconds, zone_of(array.type) or "+00:00")
    wall = pa.array(seconds + periods.offsets[at], pa.timestamp("s"), mask=nulls)

    def write(writer: str | int) -> pa.Array:
        if isinstance(writer, int):
            digits = pa.array(rest * tick_ns(array.type) // 10 ** (9 - writer), mask=nulls)
            return pc.utf8_lpad(digits.cast(pa.large_string()), writer, "0")
        if writer not in _OF_ZONE:
            return pc.strftime(wall, writer).cast(pa.large_string())
        texts = [_offset_text(offset, ":" if ":" in writer else "") for offset in periods.offsets.tolist()]
        if writer == "%Z":
            texts = list(periods.names) if zone_of(array.type) else ["UTC"]
        return pa.array(texts, pa.large_string()).take(pa.array(at, mask=nulls))

    return join([write(writer) for writer in writers])


def _offset_text(seconds: int, separator: str) -> str:
    hours, minutes = divmod(abs(seconds) // 60, 60)
    return f"{'-' if seconds < 0 else '+'}{hours:02}{separator}{minutes:02}"
