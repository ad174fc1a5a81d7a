"""SQL's calendar arithmetic. It goes by the wall clock of a timestamp's own zone."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa

from streamgpu.expr.functions.casts import OUT_OF_YEARS, cast, days_of, wall_clock
from streamgpu.expr.functions.integers import checked, constant, narrow
from streamgpu.expr.functions.times import in_zone
from streamgpu.expr.rows import calendar, numbers
from streamgpu.expr.terms import Term, call, compute, null_if, require
from streamgpu.expr.types import BOOL, DAY_NS, INT64, Family, tick_ns

_FIRST_MS, _END_MS = -62_167_219_200_000, 253_402_300_800_000  # The years 0 to 9999.
_MOST_MONTHS = 12 * 10_000


def add_months(term: Term, months: Term) -> Term:
    wall, per_day, months = wall_clock(term), DAY_NS // tick_ns(term.type), cast(months, INT64)
    months = require(
        months, compute(BOOL, f"({{0}} > {_MOST_MONTHS}) | ({{0}} < -{_MOST_MONTHS})", months), OUT_OF_YEARS
    )
    days = call(INT64, calendar.add_months, days_of(wall), months)
    ticks = checked("+", checked("*", days, constant(per_day)), compute(INT64, f"{{0}} % {per_day}", wall))
    return in_zone(narrow(ticks, wall.type), term.type)


def add_interval(term: Term, interval: Term) -> Term:
    """To a date, which takes its whole days, or to a time of day, which goes round."""
    tick, own = tick_ns(term.type), tick_ns(interval.type)
    if term.family is Family.DATE:
        days = call(INT64, numbers.quotient, interval, constant(DAY_NS // own))
        return narrow(checked("+", cast(term, pa.date32()), days), pa.date32())
    moved = f"({{0}} + {{1}} % {DAY_NS // own} * {own} // {tick}) % {DAY_NS // tick}"
    return compute(term.type, moved, term, interval)


def months_between(start: Term, end: Term) -> Term:
    """The two are of one type."""
    per_day = constant(DAY_NS // tick_ns(start.type))
    return call(INT64, calendar.months_between, wall_clock(start), wall_clock(end), per_day)


def iso_week_field(field: Callable[[int], int], term: Term) -> Term:
    return call(INT64, field, call(INT64, calendar.thursday_of, days_of(term)))


def from_epoch(number: Term, unit_ms: int, dtype: pa.DataType) -> Term:
    """`unit_ms` is 1 for milliseconds and 1000 for seconds. It is null outside the years that SQL has."""
    number = cast(number, INT64, strict=False)
    outside = compute(BOOL, f"({{0}} < {_FIRST_MS // unit_ms}) | ({{0}} >= {_END_MS // unit_ms})", number)
    return null_if(compute(dtype, f"{{0}} * {unit_ms}", number), outside)


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "add_months": add_months,
    "add_interval": add_interval,
    "months_between": months_between,
    "iso_year": partial(iso_week_field, calendar.year_of),
    "week": lambda term: compute(INT64, "({0} + 6) // 7", iso_week_field(calendar.ordinal_day_of, term)),
    "from_epoch": from_epoch,
}
