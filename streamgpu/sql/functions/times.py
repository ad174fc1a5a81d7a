"""The functions of dates and times."""

import re
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial

import pyarrow as pa

from streamgpu.core.errors import suggest
from streamgpu.expr.api import Expr, col, lit
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.types import INSTANTS, INT64, NUMBERS, Family, tick_ns
from streamgpu.kernels.lang import INT_MIN
from streamgpu.sql.functions.signatures import ANY, FIXED_TEXT, INSTANT, INTEGER, NUMBER, TEXT, SqlFunction
from streamgpu.sql.literals import MICROSECONDS, MONTHS
from streamgpu.sql.operands import Operand, choice, null, null_unless, operation, unified
from streamgpu.sql.operators import months_later, shifted
from streamgpu.sql.scope import PROCTIME

_USUAL_FORMAT = "yyyy-MM-dd HH:mm:ss"
_MILLISECONDS = pa.timestamp("ms")
_DATE_FIELDS: dict[str, Callable[[Expr], Expr]] = {
    "MILLENNIUM": lambda time: (time.dt.year() + 999) // 1000,
    "CENTURY": lambda time: (time.dt.year() + 99) // 100,
    "DECADE": lambda time: time.dt.year() // 10,
    "YEAR": lambda time: time.dt.year(),
    "ISOYEAR": partial(operation, "iso_year"),
    "QUARTER": lambda time: (time.dt.month() + 2) // 3,
    "MONTH": lambda time: time.dt.month(),
    "WEEK": partial(operation, "week"),
    "DAY": lambda time: time.dt.day(),
    "DOY": lambda time: time.dt.ordinal_day(),
    "DOW": lambda time: time.dt.weekday() % 7 + 1,
    "ISODOW": lambda time: time.dt.weekday(),
    "EPOCH": lambda time: time.dt.epoch("s"),
}
_CLOCK_FIELDS = "HOUR", "MINUTE", "SECOND"
_PER_SECOND = {"MILLISECOND": 10**3, "MICROSECOND": 10**6, "NANOSECOND": 10**9}
_PERIODS = {"YEAR": "1y", "QUARTER": "1q", "MONTH": "1mo", "DAY": "1d", "HOUR": "1h", "MINUTE": "1m", "SECOND": "1s"}
_PERIODS["MILLISECOND"] = "1ms"
_LETTERS = {
    "yyyy": "%Y", "uuuu": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "dd": "%d", "DDD": "%j",
    "EEEE": "%A", "EEE": "%a", "E": "%a", "HH": "%H", "hh": "%I", "a": "%p", "mm": "%M", "ss": "%S",
    "SSS": "%3f", "SSSSSS": "%6f", "SSSSSSSSS": "%9f", "Z": "%z", "xx": "%z", "xxx": "%:z",
}  # fmt: skip
_READ_ONLY = dict.fromkeys(("X", "XX", "XXX"), "%z") | dict.fromkeys(("S", "SS"), "%f")
_UNPADDED: dict[str, Callable[[Expr], Expr]] = {
    "M": lambda time: time.dt.month(),
    "d": lambda time: time.dt.day(),
    "H": lambda time: time.dt.hour(),
    "h": lambda time: (time.dt.hour() + 11) % 12 + 1,
    "m": lambda time: time.dt.minute(),
    "s": lambda time: time.dt.second(),
}
_FORMAT_TOKEN = re.compile(r"'((?:''|[^'])+)'|('')|(([A-Za-z])\4*)|(.)", re.DOTALL)


def _check_unit(unit: str, known: Iterable[str]) -> None:
    if unit not in known:
        raise ExpressionError(f"{unit} is not a unit here. {suggest(unit, known)}The units are {', '.join(known)}.")


def _extract(unit: str, time: Operand) -> Expr:
    _check_unit(unit, [*_DATE_FIELDS, *_CLOCK_FIELDS, *_PER_SECOND])
    if time.family is Family.NULL:
        return null(INT64)
    if time.family not in INSTANTS and (time.family is not Family.TIME or unit in _DATE_FIELDS):
        raise ExpressionError(f"{time} has no {unit}.")
    if unit in _DATE_FIELDS:
        return _DATE_FIELDS[unit](time.expr)
    if time.family is Family.DATE:
        time = time.of(time.cast(pa.timestamp("s")))
    if unit in _CLOCK_FIELDS:
        return time.expr._call(f"dt.{unit.lower()}")
    ticks_a_second = _PER_SECOND["NANOSECOND"] // tick_ns(time.type)
    return time.expr.cast(INT64) % ticks_a_second * _PER_SECOND[unit] // ticks_a_second


def to_unit(name: str, time: Operand, unit: str) -> Expr:
    """FLOOR or CEIL. As in Flink, a week starts on Sunday, and CEIL to a week or more pays no heed to the clock."""
    _check_unit(unit, [*_PERIODS, "WEEK"])
    if time.family not in INSTANTS:
        raise ExpressionError(f"{name.upper()} ... TO takes a DATE or a TIMESTAMP, and not {time}.")
    if unit != "WEEK" and name == "floor":
        return time.expr.dt.truncate(_PERIODS[unit])
    if unit != "WEEK" and unit not in MONTHS and unit != "DAY":
        floor = time.expr.dt.truncate(_PERIODS[unit])
        later = time.of(floor + timedelta(microseconds=MICROSECONDS[unit])).cast(time.type)
        return choice([floor == time.expr], [floor, later])
    day = time.expr.dt.date()
    if unit == "WEEK":
        start = (day + timedelta(days=1)).dt.truncate("1w") - timedelta(days=1)
    else:
        start = day.dt.truncate(_PERIODS[unit])
    if name == "ceil":
        step = lit(MONTHS[unit]) if unit in MONTHS else lit(timedelta(microseconds=MICROSECONDS[unit]))
        later = months_later(time.of(start), step) if unit in MONTHS else start + step
        is_whole = time.expr.dt.truncate("1d") == time.expr if unit == "DAY" else start == day
        start = choice([is_whole], [start, later])
    return time.of(start).cast(time.type)


def _add(unit: str, count: Expr, time: Operand) -> Expr:
    _check_unit(unit, [*MONTHS, *MICROSECONDS])
    if unit in MONTHS:
        return months_later(time, count * MONTHS[unit])
    if time.family not in INSTANTS | {Family.TIME}:
        raise ExpressionError(f"TIMESTAMPADD takes a DATE, a TIME or a TIMESTAMP, and not {time}.")
    if time.family is Family.DATE and unit not in ("DAY", "WEEK"):
        time = time.of(time.cast(pa.timestamp("us")))
    own = next(each for each in ("s", "ms", "us") if MICROSECONDS[unit] * 1000 % tick_ns(pa.duration(each)) == 0)
    length = (count * (MICROSECONDS[unit] * 1000 // tick_ns(pa.duration(own)))).cast(pa.duration(own))
    return time.expr + length if time.family is Family.TIMESTAMP else shifted("+", time, time.of(length))


def _difference(unit: str, start: Operand, end: Operand) -> Expr:
    """In whole units, rounded towards zero."""
    _check_unit(unit, [*MONTHS, *MICROSECONDS])
    first, last = unified([start, end], "The two times")
    if unit in MONTHS:
        return operation("/", operation("months_between", first, last), lit(MONTHS[unit]), dtype=INT64)
    length = start.of(last - first)
    tick, wanted = tick_ns(length.type), MICROSECONDS[unit] * 1000
    ticks = length.expr.cast(INT64)
    return ticks * (tick // wanted) if tick >= wanted else operation("/", ticks, lit(wanted // tick), dtype=INT64)


def _directives(format: str, known: Iterable[str]) -> list[tuple[str, str]]:
    """Split one of Java's formats into runs of a letter, and text in which % is doubled."""
    pieces = []
    for quoted, quote, letters, _, other in _FORMAT_TOKEN.findall(format):
        if (letters and letters not in known) or other in ("'", "[", "]"):
            raise ExpressionError(f"A format cannot have {letters or other} here. It can have {' '.join(known)}.")
        pieces.append((letters, (quoted + quote + other).replace("''", "'").replace("%", "%%")))
    return pieces


def _write(time: Expr, format: str) -> Expr:
    parts, pending = [], ""
    for letters, text in _directives(format, [*_LETTERS, *_UNPADDED]):
        if letters in _UNPADDED:
            parts += [time.dt.strftime(pending)] * bool(pending) + [_UNPADDED[letters](time).cast(str)]
            pending = ""
        else:
            pending += _LETTERS[letters] if letters else text
    parts += [time.dt.strftime(pending)] * (bool(pending) or not parts)
    return parts[0] if len(parts) == 1 else operation("concat", *parts)


def _read(text: Expr, format: str | None, zone: str | None = None) -> Expr:
    """Give a TIMESTAMP(3), or null. With a zone it is an instant, and text with no offset is that zone's clock."""
    if format is not None:
        known = _LETTERS | _READ_ONLY | {letter: _LETTERS[2 * letter] for letter in _UNPADDED}
        format = "".join(known[letters] if letters else plain for letters, plain in _directives(format, known))
    time = text.str.to_datetime(format, time_unit="ms", time_zone=zone, strict=False)
    return time if zone else time.cast(_MILLISECONDS)


def _text(name: str, value: Operand) -> Expr:
    if value.family not in (Family.TEXT, Family.NULL):
        raise ExpressionError(f"{name} cannot read {value} here.")
    return value.cast(pa.string())


def _date_format(time: Operand, format: str) -> Expr:
    if time.family in INSTANTS:
        return _write(time.cast(_MILLISECONDS) if time.family is Family.DATE else time.expr, format)
    return _write(_read(_text("DATE_FORMAT", time), None), format)


def _from_epoch(number: Operand, unit_ms: int) -> Expr:
    count = number.expr
    if number.family is not Family.INTEGER:
        count, unit_ms = (count * unit_ms).floor(), 1
    return operation("from_epoch", count, unit_ms=unit_ms, dtype=pa.timestamp("ms", number.zone))


def _to_instant(value: Operand, *others: Operand) -> Expr:
    if any(other.constant is None for other in others):
        raise ExpressionError("TO_TIMESTAMP_LTZ takes literals or parameters after its first argument.")
    given = [other.value for other in others]
    if value.family in NUMBERS | {Family.NULL} and given in ([], [0], [3]):
        return _from_epoch(
            value.of(value.cast(INT64)) if value.family is Family.NULL else value, 1000 if given == [0] else 1
        )
    if value.family in NUMBERS or not all(isinstance(each, str) for each in given):
        raise ExpressionError("TO_TIMESTAMP_LTZ takes a number and the precision 0 or 3, or text, a format and a zone.")
    format, zone = given[0] if given else None, given[1] if given[1:] else value.zone
    return _read(_text("TO_TIMESTAMP_LTZ", value), format, zone).dt.convert_time_zone(value.zone)


def _unix_timestamp(value: Operand, format: str | None = None) -> Expr:
    """Text that cannot be read gives the least BIGINT, as in Flink."""
    text = _text("UNIX_TIMESTAMP", value)
    return null_unless(text.is_not_null(), _read(text, format, value.zone).dt.epoch("s").fill_null(INT_MIN))


def _convert_zone(text: Expr, old: str, new: str) -> Expr:
    return _write(_read(text, None, old).dt.convert_time_zone(new), _USUAL_FORMAT)


FUNCTIONS = {
    "EXTRACT": SqlFunction(_extract, FIXED_TEXT, ANY),
    **{
        unit: SqlFunction(partial(_extract, unit), ANY) for unit in ("YEAR", "QUARTER", "MONTH", "WEEK", *_CLOCK_FIELDS)
    },
    "DAYOFYEAR": SqlFunction(partial(_extract, "DOY"), ANY),
    "DAYOFMONTH": SqlFunction(partial(_extract, "DAY"), ANY),
    "DAYOFWEEK": SqlFunction(partial(_extract, "DOW"), ANY),
    "TIMESTAMPADD": SqlFunction(_add, FIXED_TEXT, INTEGER, ANY),
    "TIMESTAMPDIFF": SqlFunction(_difference, FIXED_TEXT, INSTANT, INSTANT),
    "DATE_FORMAT": SqlFunction(_date_format, ANY, FIXED_TEXT),
    "TO_DATE": SqlFunction(lambda text, format=None: _read(text, format).dt.date(), TEXT, FIXED_TEXT, optional=1),
    "TO_TIMESTAMP": SqlFunction(lambda text, format=None: _read(text, format), TEXT, FIXED_TEXT, optional=1),
    "TO_TIMESTAMP_LTZ": SqlFunction(_to_instant, ANY, ANY, ANY, optional=2),
    "FROM_UNIXTIME": SqlFunction(
        lambda seconds, format=_USUAL_FORMAT: _write(_from_epoch(seconds, 1000), format), NUMBER, FIXED_TEXT, optional=1
    ),
    "UNIX_TIMESTAMP": SqlFunction(_unix_timestamp, ANY, FIXED_TEXT, optional=1),
    "CONVERT_TZ": SqlFunction(_convert_zone, TEXT, FIXED_TEXT, FIXED_TEXT),
    "PROCTIME": SqlFunction(lambda: col(PROCTIME)),
}
