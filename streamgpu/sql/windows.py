"""Window table functions, and the older forms of them in GROUP BY."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

import numpy as np
import pyarrow as pa
from sqlglot import exp

from streamgpu.core.time import DAY_SECONDS, MILLISECOND_US, SECOND_US
from streamgpu.dsl.aggregates import with_sessions
from streamgpu.expr.api import Expr, col, lit
from streamgpu.expr.host.zones import periods_of
from streamgpu.expr.types import zone_of
from streamgpu.operators.aggregate.changing_sessions import SESSION_BOUNDS
from streamgpu.operators.time_columns import EventTimeColumn
from streamgpu.operators.windows import END, START, Window, cumulating, hopping, session, tumbling
from streamgpu.sql.conditions import Conjunct
from streamgpu.sql.dialect import WindowTable
from streamgpu.sql.errors import error, only, pointing_at, unsupported
from streamgpu.sql.expressions import constant, translate
from streamgpu.sql.operators import all_of
from streamgpu.sql.relation import ColumnNames, Relation, Windowing, last_millisecond
from streamgpu.sql.rewriting import column_of, identity_of
from streamgpu.sql.scope import PROCTIME, Field, Scope
from streamgpu.sql.types import sql_name

WINDOW_TIME = "window_time"
GROUP_WINDOWS = "TUMBLE", "HOP", "SESSION"
_SIZES = {"TUMBLE": ["size"], "HOP": ["slide", "size"], "CUMULATE": ["step", "size"], "SESSION": ["gap"]}
_MOST_COPIES = 100_000
_MICROSECOND = timedelta(microseconds=1)
_RECENT_SECONDS = np.arange("2000-01", "2037-01", dtype="datetime64[M]").astype("datetime64[s]").astype(np.int64)
"""The times at which a zone's offsets are looked at."""


@dataclass(frozen=True, eq=False)
class PendingWindow:
    """The windows of a table function. GROUP BY their bounds takes them whole, and anything else computes them."""

    node: exp.Expr
    window: Window
    time: Expr
    partition: Sequence[Expr]
    names: tuple[str, str, str]
    """Those of the columns for the start, the end and the window's time."""
    type: pa.DataType
    is_timed: bool
    """Whether `time` is the event time."""
    filters: Sequence[Conjunct] = ()
    """Those that follow sessions. They cannot go first, since a row that they drop may hold a session together."""

    @property
    def columns(self) -> Mapping[str, pa.DataType]:
        return dict.fromkeys(self.names, self.type)

    @property
    def is_processing(self) -> bool:
        return column_of(self.time) == PROCTIME

    def suits(self, keys: Sequence[Expr], relation: Relation) -> bool:
        """Whether the engine's windows give just the groups of these keys, which read no other pending column."""
        given, kind = set(map(identity_of, keys)), self.window._kind
        bounds = [identity_of(col(name)) for name in self.names]
        if not (self.is_timed or self.is_processing) or not {*bounds[:2]} <= given:
            return False
        if kind == "session":
            return given - {*bounds} == set(map(identity_of, self.partition))
        return kind == "fixed" or not (relation.is_updating or self.is_processing)

    def bounds(self, start: Expr, end: Expr) -> list[Expr]:
        """Return the three columns, from the engine's bounds."""
        if self.type.tz != "UTC":
            start, end = start.cast(self.type), end.cast(self.type)
        end = last_millisecond(end) if self.window._kind == "session" else end  # See `_inclusive`.
        return [start, end, last_millisecond(end)]

    def windowing(self, start: Expr, end: Expr, time: Expr, *, is_timed: bool) -> list[Windowing]:
        """A session can end at any time, so no tumbling windows tell sessions apart."""
        window = self.window
        if window._kind == "session":
            return []
        if window._timezone is not None:
            return [Windowing(window, start, end, time, window, is_timed)]
        offset_us = (window._offset_us + window._size_us) % window._every_us
        return [
            Windowing(
                window, start, end, time, Window(window._every_us, window._every_us, _offset_us=offset_us), is_timed
            )
        ]

    def restrict(self, relation: Relation, conjuncts: Sequence[Conjunct]) -> Relation:
        if any(each.reads & {*self.names} for each in conjuncts):
            early = [each for each in conjuncts if not each.reads & {*self.names}]
            return relation.restrict(early).settled().restrict([each for each in conjuncts if each not in early])
        if self.window._kind == "session":
            return replace(relation, pending=replace(self, filters=[*self.filters, *conjuncts]))
        return relation.filter(all_of(each.expr for each in conjuncts))

    def resolve(self, relation: Relation) -> Relation:
        if self.is_processing:
            raise unsupported(self.node, "A window of processing time with no GROUP BY window_start, window_end")
        with pointing_at(self.node):
            if self.window._kind == "session":
                return self._with_sessions(relation).restrict(self.filters)
            relation = self._with_fixed_windows(relation)
        if not (self.is_timed and relation.stream._port.has_time):
            return relation
        start, end, time = map(col, self.names)
        is_tumbling = self.window._kind == "fixed" and self.window._size_us == self.window._every_us
        relation = relation.with_window_time(time, is_time=False)
        return replace(relation, windows=self.windowing(start, end, time, is_timed=is_tumbling))

    def _with_fixed_windows(self, relation: Relation) -> Relation:
        window, stream, scratch = self.window, relation.stream, f"{self.names[0]} step"
        moment, zone = self.time, window._timezone
        if not pa.types.is_timestamp(relation.typed(moment).type):
            stream = stream.apply(EventTimeColumn(own := f"{self.names[0]} time"))
            moment = col(own).cast(pa.timestamp("us", zone))
        time = (moment.dt.replace_time_zone(None) if zone else moment).dt.epoch("ms")
        size, every, offset = (
            each // MILLISECOND_US for each in (window._size_us, window._every_us, window._offset_us)
        )
        period = window._period_us // MILLISECOND_US if window._kind == "cumulating" else every
        start = time - ((time - offset) if offset else time) % period
        end = start + size
        if size != every or period != every:
            steps = range(0, max(size, period), every)
            if len(steps) > _MOST_COPIES:
                raise error(
                    self.node, f"This would make {len(steps):,} copies of a row, and the most is {_MOST_COPIES:,}."
                )
            stream = stream.with_columns(lit(pa.scalar(list(steps))).alias(scratch)).explode(scratch)
            start, end = (start, end + col(scratch)) if period != every else (start - col(scratch), end - col(scratch))
            stream = stream.filter(time < end)
        elif not self.is_timed:
            stream = stream.filter(time.is_not_null())
        start, end = (
            each.cast(pa.timestamp("ms")).dt.replace_time_zone(zone) if zone else each.cast(self.type)
            for each in (start, end)
        )
        added = map(Expr.alias, (start, end, last_millisecond(end)), self.names)
        return replace(relation, stream=stream.with_columns(*added))

    def _with_sessions(self, relation: Relation) -> Relation:
        if not self.is_timed:
            raise error(self.node, "SESSION needs the event time, and this column is not that.")
        keys = {str(place): relation.typed(each) for place, each in enumerate(self.partition)}
        stream = relation.stream._at(with_sessions(relation.stream._bolt("sessions"), keys, self.window._size_us))
        added = map(Expr.alias, self.bounds(*map(col, SESSION_BOUNDS)), self.names)
        return replace(relation.without_time(), stream=stream.with_columns(*added).drop(*SESSION_BOUNDS))


def window_table(node: WindowTable, source: Relation, scope: Scope, names: ColumnNames) -> Relation:
    """Add a table function's three columns to its table, whose names are those of `scope`."""
    only(node, "kind", "this", "time", "expressions", "partition_by", "alias", "joins")
    kind, partition = node.args["kind"], node.args["partition_by"]
    if partition and kind != "SESSION":
        raise unsupported(partition[0], f"PARTITION BY in {kind}")
    if taken := {START, END, WINDOW_TIME} & {each.name for each in source.fields}:
        raise error(node, f'{kind} adds a column "{min(taken)}", which its table has already. Rename that.')
    keys = [translate(each, scope) for each in partition]
    relation = windowed(node, kind, node.args["time"], node.expressions, keys, source, scope, names)
    assert isinstance(relation.pending, PendingWindow)
    added = map(Field, (START, END, WINDOW_TIME), map(col, relation.pending.names))
    return replace(relation, fields=[*relation.fields, *added])


def windowed(
    node: exp.Expr,
    kind: str,
    time_node: exp.Expr,
    intervals: Sequence[exp.Expr],
    partition: Sequence[Expr],
    source: Relation,
    scope: Scope,
    names: ColumnNames,
) -> Relation:
    """Return the source with these windows pending."""
    window, time = window_of(node, kind, intervals, scope), translate(time_node, scope)
    source, type = source.settled(), scope.type_of(time)
    timed, port = source.timed_by(time), source.stream._port
    if timed is None and column_of(time) != PROCTIME:
        if not pa.types.is_timestamp(type):
            raise error(time_node, f"{kind} needs the event time or a timestamp, and this is {sql_name(type)}.")
        if not (port.time.bounded or port.is_updating):
            known = [each.name for each in source.fields if each.is_time or each.time_lag_us is not None]
            advice = f'Use "{known[0]}".' if known else "Give its table a watermark, and join it only by time."
            raise error(time_node, f"These windows would never close, since this is not the event time. {advice}")
    has_own_zone = pa.types.is_timestamp(type) and column_of(time) != PROCTIME
    bound = pa.timestamp("ms", type.tz if has_own_zone else scope.bindings.time_zone)
    if (zone := zone_of(bound)) and kind != "SESSION":
        window = _on_the_clock(node, window, zone)
    start, end, last = (names.fresh(f"window {part}") for part in ("start", "end", "time"))
    pending = PendingWindow(node, window, time, partition, (start, end, last), bound, timed is not None)
    return replace(timed or source, pending=pending)


def _on_the_clock(node: exp.Expr, window: Window, zone: str) -> Window:
    """Align windows to a zone's clock, which is simple if its changes are by whole numbers of windows."""
    period_us = window._period_us if window._kind == "cumulating" else window._every_us
    if window._kind == "fixed" and window._size_us == period_us and period_us % (DAY_SECONDS * SECOND_US) == 0:
        return tumbling(_MICROSECOND * period_us, timezone=zone, offset=_MICROSECOND * window._offset_us)
    periods, places = periods_of(_RECENT_SECONDS, zone)
    shifts_us = {int(seconds) * SECOND_US % period_us for seconds in periods.offsets[places]}
    if len(shifts_us) > 1:
        raise unsupported(
            node,
            f"A window that moves against the clock of {zone} when that clock changes",
            "Use TUMBLE of whole days, windows that start every hour or more often, or UTC.",
        )
    return replace(window, _offset_us=(window._offset_us - shifts_us.pop()) % period_us)


def window_of(node: exp.Expr, kind: str, intervals: Sequence[exp.Expr], scope: Scope) -> Window:
    needed = _SIZES[kind]
    if not len(needed) <= len(intervals) <= len(needed) + (kind != "SESSION"):
        raise error(node, f"After its time, {kind} takes the intervals of its {' and its '.join(needed)}.")
    sizes = [_interval(each, scope, may_be_negative=place == len(needed)) for place, each in enumerate(intervals)]
    offset = sizes.pop() if len(sizes) > len(needed) else None
    with pointing_at(node):
        if kind in ("HOP", "CUMULATE"):
            return (hopping if kind == "HOP" else cumulating)(sizes[1], every=sizes[0], offset=offset)
        return tumbling(sizes[0], offset=offset) if kind == "TUMBLE" else _inclusive(session(sizes[0]))


def _inclusive(sessions: Window) -> Window:
    """In Flink, rows that are exactly the gap apart share a session. The engine's end is then a millisecond late."""
    return replace(sessions, _size_us=sessions._size_us + 1, _every_us=sessions._every_us + 1)


def _interval(node: exp.Expr, scope: Scope, *, may_be_negative: bool) -> timedelta:
    if not isinstance(size := constant(node, scope), timedelta) or not (may_be_negative or size > timedelta()):
        raise error(node, "A window needs an interval above zero, in days or less, such as INTERVAL '10' SECOND.")
    return size
