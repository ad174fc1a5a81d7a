"""The functions that take text apart by a pattern: its groups, and a time in a format."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow as pa

from streamgpu.core.time import DAY_SECONDS
from streamgpu.expr import nested, regex
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.functions.integers import constant
from streamgpu.expr.host import strings as host_strings
from streamgpu.expr.host import times as host_times
from streamgpu.expr.host.zones import from_wall_seconds
from streamgpu.expr.rows import calendar, times
from streamgpu.expr.rows.regex import find_groups
from streamgpu.expr.terms import Term, call, choose, compute, field_of, literal, null_if, on_columns, on_host, present
from streamgpu.expr.types import BOOL, INT64, SECOND_NS, tick_ns, zone_of
from streamgpu.kernels.lang import INT_MAX

_WHOLE_MATCH = "0"


def groups(text: Term, pattern: str, wanted: Mapping[str, int]) -> Term:
    """Return a struct of the groups with these numbers. A field is null if its group takes no part in a match."""
    part = text.type if text.type == pa.large_string() else pa.string()
    type, numbers = pa.struct(dict.fromkeys(wanted, part)), tuple(wanted.values())
    if regex.compiled(pattern) is None:
        return on_host(type, host_strings.extractor(pattern, numbers, type), text, copies=len(wanted))
    count = 1 + len(host_strings.group_names(pattern))
    function = partial(nested.groups, pattern=pattern, count=count, wanted=numbers, type=type)
    return on_columns(type, function, text, kernels=(find_groups,))


def extract(text: Term, pattern: str, group_index: int) -> Term:
    if not 0 <= group_index <= len(host_strings.group_names(pattern)):
        raise ExpressionError(f"the pattern has no group {group_index}. Put parentheses round the part that you want")
    return field_of(groups(text, pattern, {"wanted": group_index}), "wanted")


def extract_groups(text: Term, pattern: str) -> Term:
    names = [name or str(number) for number, name in enumerate(host_strings.group_names(pattern), 1)]
    if not names:
        raise ExpressionError("the pattern has no group. Name each part that you want, as in (?P<status>\\d+)")
    if twice := [name for name in names if names.count(name) > 1]:
        raise ExpressionError(f'the pattern has two groups named "{twice[0]}"')
    return groups(text, pattern, {name: number for number, name in enumerate(names, 1)})


def time_in_format(text: Term, format: str, target: pa.DataType) -> Term:
    """Return null where the text is not such a time."""
    pattern = host_times.pattern_of(format)
    names = {str(name): number for number, name in enumerate([_WHOLE_MATCH, *host_strings.group_names(pattern)])}
    found = groups(text, pattern, names)
    parts = {name: field_of(found, name) for name in names}

    def given(name: str) -> Term:
        return present(parts[name]) if name in parts else compute(BOOL, "False")

    def number(name: str, default: Term | int = 0, places: int = 0) -> Term:
        default = constant(default) if isinstance(default, int) else default
        if name not in parts:
            return default
        digits = constant(places) if places else compute(INT64, "{0}[1]", parts[name])
        return choose(given(name), call(INT64, times.whole_number, parts[name], digits), default)

    year, month = number("year", compute(INT64, "({0} + 31) % 100 + 1969", number("short_year"))), number("month", 1)
    if "month_name" in parts:
        known = literal("".join(host_times.MONTHS).encode(), pa.string())
        month = choose(given("month_name"), call(INT64, times.month_number, parts["month_name"], known), constant(0))
    hour = number("hour", compute(INT64, "{0} % 12 + choose({1}, 12, 0)", number("half_hour"), given("pm")))
    day, minute, second = number("day", 1), number("minute"), number("second")
    first, end = (
        call(INT64, calendar.first_day, compute(INT64, f"12 * ({{0}} - 1970) + {{1}} - {back}", year, month))
        for back in (1, 0)
    )
    days = compute(INT64, "{0} + {1} - 1", first, day)
    good = compute(
        BOOL, "({0} >= 1) & ({1} >= 1) & ({1} <= 12) & ({2} >= 1) & ({3} < {4})", year, month, day, days, end
    )
    clock = hour, minute, second
    good = compute(BOOL, "{0} & {1} & ({2} < 24) & ({3} < 60) & ({4} < 60)", given(_WHOLE_MATCH), good, *clock)
    seconds = compute(INT64, f"{{0}} * {DAY_SECONDS} + {{1}} * 3600 + {{2}} * 60 + {{3}}", days, *clock)
    seconds = null_if(seconds, compute(BOOL, "not {0}", good))
    if "sign" in parts:
        east = compute(INT64, "{0} * 3600 + {1} * 60", number("east_hours"), number("east_minutes"))
        west = compute(BOOL, f"{{0}}[1] > 0 and bytes_at({{0}}[0])[0] == {ord('-')}", parts["sign"])
        west = choose(given("sign"), west, compute(BOOL, "False"))
        seconds = compute(INT64, "{0} + choose({1}, {2}, -{2})", seconds, west, east)
    elif zone := zone_of(target):
        seconds = on_host(INT64, partial(_from_wall_clock, zone=zone), seconds)
    per_second = SECOND_NS // tick_ns(target)
    fraction = number("fraction", places=len(str(per_second)) - 1) if per_second > 1 else constant(0)
    ticks = compute(target, f"{{0}} * {per_second} + {{1}}", seconds, fraction)
    return null_if(ticks, compute(BOOL, f"abs({{0}}) >= {INT_MAX // per_second}", seconds))


def _from_wall_clock(seconds: pa.Array, zone: str) -> pa.Array:
    return pa.array(from_wall_seconds(np.asarray(seconds.fill_null(0)), zone), mask=np.asarray(seconds.is_null()))
