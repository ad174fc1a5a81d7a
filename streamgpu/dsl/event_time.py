"""Checks the event time that a spout is given."""

from dataclasses import replace

import pyarrow as pa

from streamgpu.core.location import mistake
from streamgpu.core.time import SECOND_US, Duration, parse_duration
from streamgpu.dsl import checks
from streamgpu.dsl.checks import CallScope
from streamgpu.expr.api import Expr, as_expr
from streamgpu.expr.syntax import SyntaxNode, nodes_of
from streamgpu.expr.types import NUMBERS, Family, family_of
from streamgpu.operators.event_time import UNITS_PER_SECOND, EventTime

_CONVERSIONS = ("cast", "dt.combine")
_COMBINE = ' For a date and a time of day, use sg.col("date").dt.combine("time").'


def spout_time(
    who: str,
    schema: pa.Schema,
    column: str | Expr | None,
    unit: str | None,
    max_delay: Duration | None,
    max_ahead: Duration | None,
    idle_timeout: Duration | None,
    max_leap: Duration,
) -> EventTime | None:
    delay_us = checks.optional_duration(max_delay, "max_delay", allow_zero=True)
    ahead_us = checks.optional_duration(max_ahead, "max_ahead", allow_zero=True)
    idle_us = checks.optional_duration(idle_timeout, "idle_timeout")
    leap_us = parse_duration(max_leap, "max_leap")
    for name, given in (("max_delay", max_delay), ("time_unit", unit), ("max_ahead", max_ahead)):
        if column is None and given is not None:
            raise mistake(f"{who} has {name}, but no event_time.")
    if delay_us is None and idle_us is not None:
        raise mistake(f"{who} has idle_timeout, but no watermark for it to move. Give it event_time and max_delay.")
    if column is None:
        return None
    if not isinstance(column, str | Expr):
        combine = _COMBINE * isinstance(column, list | tuple)
        raise mistake(f"the event_time of {who} must be a column's name or an expression, not {column!r}.{combine}")
    if unit is not None and unit not in UNITS_PER_SECOND:
        raise mistake(f'time_unit={unit!r} must be "s", "ms", "us" or "ns".')
    scope, expr = CallScope("event_time", who, schema), _lenient(as_expr(column))
    typed, converted = replace(scope.expression(expr), text=scope.expression(column).text), None
    family, own_unit = family_of(typed.type), "us"
    if family is Family.TIMESTAMP:
        own_unit = typed.type.unit
    elif family is Family.INTEGER:
        own_unit = unit or "ms"
    elif family in (Family.FLOAT, Family.DECIMAL):
        own_unit = unit or "s"
        micros = expr.cast(pa.float64()) * (SECOND_US / UNITS_PER_SECOND[own_unit])
        converted = scope.expression(micros.round().cast(pa.int64(), strict=False))
    elif family in (Family.DATE, Family.TEXT):
        # Text may be a number since the epoch, as when it is cut from a line of a log.
        spelt = expr.cast(pa.timestamp(unit, "UTC"), strict=False) if unit and family is Family.TEXT else expr
        converted = scope.expression(spelt.cast(pa.timestamp("us", "UTC"), strict=False))
    else:
        combine = _COMBINE * (family is Family.TIME)
        raise mistake(
            f"the event_time of {who} is {typed}, which is {typed.type}. It must be a timestamp, a date, a number "
            f"since the epoch, or text.{combine}"
        )
    if unit is not None and family not in (*NUMBERS, Family.TEXT) and (converted or unit != own_unit):
        raise mistake(f'{who} has time_unit="{unit}", but "{typed}" is {typed.type}, which has its own unit.')
    is_assumed = unit is None and family in NUMBERS
    return EventTime(typed, own_unit, delay_us, ahead_us, idle_us, leap_us, is_assumed, converted)


def _lenient(expr: Expr) -> Expr:
    """Make each conversion give null where it would fail, so that a bad time rejects its record and costs no other."""
    nodes: dict[SyntaxNode, SyntaxNode] = {}
    for node in nodes_of(expr._node):
        options = (
            {**node.options, "strict": False} if node.op in _CONVERSIONS or "strict" in node.options else node.options
        )
        nodes[node] = replace(node, args=tuple(nodes[arg] for arg in node.args), options=options)
    return Expr(nodes[expr._node])
