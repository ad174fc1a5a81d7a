"""The functions under `.dt`. In a zone other than UTC the host gives the wall clock, and the kernel does the rest."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa

from streamgpu.core.time import parse_duration
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.functions.casts import OUT_OF_YEARS, cast, days_of, expect, wall_clock
from streamgpu.expr.functions.integers import checked, rescale
from streamgpu.expr.host import times as host_times
from streamgpu.expr.host.zones import find_zone
from streamgpu.expr.rows import calendar
from streamgpu.expr.syntax import CALENDAR_PERIOD, MONTHS
from streamgpu.expr.terms import Term, call, choose, compute, holds, literal, on_host, relabel, require_result
from streamgpu.expr.types import BOOL, DAY_NS, INT64, SECOND_NS, UNIT_NS, Family, tick_ns, zone_of
from streamgpu.kernels.lang import INT_MAX

_WEEK_NS = 7 * DAY_NS
_FIRST_MONDAY_NS = 4 * DAY_NS
_ANY_TIME = pa.timestamp("us")


def _instant(term: Term, families: tuple[Family, ...] = (Family.TIMESTAMP, Family.DATE)) -> Term:
    if term.family is Family.INTEGER:
        raise ExpressionError(f'{term.type} is not a time. For epoch milliseconds, use .cast(pa.timestamp("ms")) first')
    return expect(term, families, _ANY_TIME)


def _date_field(function: Callable[[int], int], term: Term) -> Term:
    return call(INT64, function, days_of(_instant(term)))


def _clock_field(seconds: int, limit: int, term: Term) -> Term:
    term = wall_clock(_instant(term, (Family.TIMESTAMP, Family.TIME)))
    return compute(INT64, f"{{0}} // {seconds * SECOND_NS // tick_ns(term.type)} % {limit}", term)


def epoch(term: Term, time_unit: str) -> Term:
    term = _instant(term)
    return rescale(term, tick_ns(term.type), DAY_NS if time_unit == "d" else UNIT_NS[time_unit], INT64)


def truncate(term: Term, every: str) -> Term:
    term = _instant(term)
    tick, wall = tick_ns(term.type), wall_clock(term)
    if period := CALENDAR_PERIOD.fullmatch(every):
        months = literal(int(period[1]) * MONTHS[period[2]], INT64)
        first = call(INT64, calendar.truncate_to_months, days_of(wall), months)
        return in_zone(rescale(first, DAY_NS, tick, wall.type), term.type)
    every_ns = parse_duration(every, "every") * UNIT_NS["us"]
    if tick % every_ns == 0:
        return term
    if every_ns % tick or every_ns // tick > INT_MAX // 2:
        raise ExpressionError(f"{term.type} cannot hold the multiples of {every}")
    step = literal(every_ns // tick, INT64)
    origin = literal(_FIRST_MONDAY_NS // tick if every.endswith("w") and every_ns % _WEEK_NS == 0 else 0, INT64)
    excess = compute(INT64, "({0} % {1} - {2}) % {1}", wall, step, origin)
    floored = rescale(checked("-", wall, excess), tick, tick, wall.type)
    if wall is term or every_ns >= DAY_NS:
        return in_zone(floored, term.type)
    # In the hour that a clock change repeats, stay on the row's own side of the change.
    same_offset = checked("-", term, excess, term.type)
    agrees = holds(compute(BOOL, "{0} == {1}", wall_clock(same_offset), floored))
    return choose(agrees, same_offset, in_zone(floored, term.type))


def in_zone(wall: Term, target: pa.DataType) -> Term:
    if zone_of(target) is None:
        return relabel(wall, target)
    return require_result(on_host(target, partial(host_times.from_wall_clock, zone=target.tz), wall), OUT_OF_YEARS)


def convert_time_zone(term: Term, time_zone: str) -> Term:
    term = _instant(term, (Family.TIMESTAMP,))
    find_zone(time_zone)
    return relabel(term, pa.timestamp(term.type.unit, time_zone))


def replace_time_zone(term: Term, time_zone: str | None) -> Term:
    term = _instant(term, (Family.TIMESTAMP,))
    if time_zone is not None:
        find_zone(time_zone)
    return in_zone(wall_clock(term), pa.timestamp(term.type.unit, time_zone))


def combine(date: Term, time: Term, strict: bool = True) -> Term:
    """Either may be text, which is what inference makes of a time of day, and in JSON of a date."""
    date = cast(date, pa.date32(), strict) if date.family is Family.TEXT else date
    time = cast(time, pa.time64("us"), strict) if time.family is Family.TEXT else time
    date, time = _instant(date), expect(time, (Family.TIME,), pa.time64("us"))
    wall = pa.timestamp("us")
    midnight = rescale(days_of(date), DAY_NS, tick_ns(wall), wall)
    moment = checked("+", midnight, rescale(time, tick_ns(time.type), tick_ns(wall), INT64), wall)
    return in_zone(moment, pa.timestamp("us", date.type.tz if date.family is Family.TIMESTAMP else None))


def strftime(term: Term, format: str) -> Term:
    term = _instant(term)
    if term.family is Family.DATE:
        term = cast(term, pa.timestamp("s"))
    text = on_host(pa.string(), host_times.formatter(format, term.type), term, added_bytes=2 * len(format.encode()))
    return require_result(text, OUT_OF_YEARS)


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "dt.year": partial(_date_field, calendar.year_of),
    "dt.month": partial(_date_field, calendar.month_of),
    "dt.day": partial(_date_field, calendar.day_of),
    "dt.weekday": partial(_date_field, calendar.weekday_of),
    "dt.ordinal_day": partial(_date_field, calendar.ordinal_day_of),
    "dt.hour": partial(_clock_field, 3600, 24),
    "dt.minute": partial(_clock_field, 60, 60),
    "dt.second": partial(_clock_field, 1, 60),
    "dt.date": lambda term: cast(_instant(term), pa.date32()),
    "dt.epoch": epoch,
    "dt.truncate": truncate,
    "dt.convert_time_zone": convert_time_zone,
    "dt.replace_time_zone": replace_time_zone,
    "dt.combine": combine,
    "dt.strftime": strftime,
}
