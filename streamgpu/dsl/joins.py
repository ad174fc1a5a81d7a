"""Checks the arguments of `join` and `join_asof`, and builds their nodes.

The operator that runs a join is chosen in `planner/rules/operators.py`.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import pyarrow as pa

from streamgpu.columns.batch import OP
from streamgpu.columns.column import Kind, kind_of
from streamgpu.columns.types import decoded
from streamgpu.core.location import mistake
from streamgpu.core.spout import Spout
from streamgpu.core.time import Duration, parse_duration
from streamgpu.dsl import checks
from streamgpu.dsl.builder import BoltBuilder
from streamgpu.dsl.checks import CallScope
from streamgpu.dsl.table_versions import join_to_versions
from streamgpu.expr.resolve import Typed, columns_of
from streamgpu.formats.table import TableSpout
from streamgpu.operators.join.base import How, makes_pairs
from streamgpu.operators.join.condition import JoinCondition
from streamgpu.operators.windows import END, START, Window
from streamgpu.planner.event_time import require_time
from streamgpu.planner.graph import Port, schema_of, with_op
from streamgpu.planner.join_key import derive_join_key
from streamgpu.planner.logical import (
    AsOfJoin,
    EquiJoin,
    IntervalJoin,
    LookupJoin,
    RegularJoin,
    UpdatingJoin,
    WindowJoin,
)
from streamgpu.state.layout import BOUND

PerSide = tuple[Any, Any]
"""What an argument such as `on` gives for the left side, and for the right."""


def lookup(bolt: BoltBuilder, table: pa.Table | Spout, on: PerSide, how: How, suffix: str, where: Any) -> Port:
    who, port = bolt.who, bolt.source
    if how in ("right", "full"):
        raise mistake(
            f'{who} cannot tell when a row of a table will never be matched. Use how="inner" or "left", or make the '
            "table a stream with topology.spout()."
        )
    right = CallScope(who, "the table", checks.schema(table.schema, "the table's schema"))
    join = _equi_join(_rows(who, port), right, on, how, suffix, where, port.is_updating)
    return add_lookup(bolt, join, table)


def add_lookup(bolt: BoltBuilder, join: EquiJoin, table: pa.Table | Spout) -> Port:
    """Add a join whose keys and columns are resolved. SQL resolves them by rules of its own."""
    who, port, how = bolt.who, bolt.source, join.how
    spout, primary_key = table if isinstance(table, Spout) else TableSpout(table), None
    if keyed := spout.as_keyed_table():
        spout, key = keyed
        primary_key = columns_of(spout.schema)[key]
    elif not spout.bounded:
        raise mistake(
            f"{who} needs a table that ends, or a Kafka topic, whose messages replace one another by key. The "
            f"rows of this {type(spout).__name__} would pile up for ever. To join it by time, make it a stream "
            "with topology.spout(), and use within= or join_asof()."
        )
    if port.is_updating and (spout.changes_in_place or not spout.bounded):
        raise mistake(
            f"{who} looks up {port}, which is updating, in a table that changes. So a retraction could miss the match "
            "that its row had. Make the table a stream, with topology.spout(...).as_changelog(key=...), and join that."
        )
    is_single = _has_each_key_once(table, join.right_keys) or not (makes_pairs(how) or isinstance(table, Spout))
    step = LookupJoin(**vars(join), table=spout, primary_key=primary_key, unique_keys=is_single)
    if port.is_updating:
        return bolt.add(replace(step, key=derive_join_key(step, [port])), with_op(_schema(join)))
    if step.is_row_wise(bolt.parallelism, bolt.device):  # An `_op` column stays last.
        return bolt.add(step, pa.schema(sorted(_schema(join), key=lambda field: field.name == OP)))
    return bolt.add(step, _schema(join))


def streams(
    bolt: BoltBuilder,
    other: Port,
    on: PerSide,
    how: How,
    suffix: str,
    between_us: tuple[int, int] | None,
    window: Any,
    unbounded: bool,
    where: Any,
) -> Port:
    if window is not None:
        checks.fixed_window(window, "a window join")
    resolve = functools.partial(
        _equi_join, _rows(bolt.who, bolt.source), _rows(bolt.who, other), on, how, suffix, where
    )
    return add_stream_join(bolt, other, how, resolve, between_us, window, unbounded)


def add_stream_join(
    bolt: BoltBuilder,
    other: Port,
    how: How,
    resolve: Callable[[bool], EquiJoin],
    between_us: tuple[int, int] | None,
    window: Window | None,
    unbounded: bool,
) -> Port:
    """`resolve` gives the join's keys and columns, once it is told whether the result is updating."""
    who, ports = bolt.who, (bolt.source, other)
    has_bound = between_us is not None or window is not None
    right_is_table = how not in ("right", "full") and bolt.source.has_time and other.time.is_table
    endless = [port for port in ports if not (port.time.bounded or port.is_updating)]
    # With no end to wait for, a row is shown alone until a partner comes.
    takes_back = bool(endless) and how != "inner" and not has_bound and not right_is_table
    is_updating = takes_back or any(port.is_updating for port in ports)
    join = resolve(is_updating)
    bounds = bounds_to_add(_schema(join)) if window else []
    schema = pa.schema([*bounds, *_schema(join)])
    closes = has_bound and not any(port.time.revised for port in ports)
    for port in ports if has_bound else ():
        if closes or not port.time.stamped:
            require_time(port, "a window join" if window else "an interval join")
    if endless and not unbounded and not closes and (is_updating or not right_is_table):
        raise mistake(_why_endless(who, endless[0], ports, how))
    step: EquiJoin
    if is_updating:
        checks.column_names([*schema.names, OP], who)
        step = UpdatingJoin(
            **vars(join),
            between_us=between_us,
            window=window,
            adds_bounds=bool(bounds),
            closes=closes,
            time_from=_time_from(ports, how),
        )
        return bolt.add(replace(step, key=derive_join_key(step, ports)), with_op(schema), other)
    if window is not None:
        step = WindowJoin(**vars(join), window=window, adds_bounds=bool(bounds))
    elif between_us is not None:
        step = IntervalJoin(**vars(join), between_us=between_us)
    else:
        step = RegularJoin(**vars(join), right_is_table=right_is_table)
    return bolt.add(step, schema, other)


def as_of(
    bolt: BoltBuilder,
    other: Port,
    on: PerSide,
    by: PerSide,
    how: How,
    suffix: str,
    forward: bool,
    tolerance: Duration | None,
    unbounded: bool,
) -> Port:
    who, ports, left, right = bolt.who, (bolt.source, other), bolt.scope, _rows(bolt.who, other)
    _check_as_of(bolt, other, forward)
    keys = ([], []) if by[0] is None else _paired_keys("by", left, right, by)
    dropped = _repeated(*keys)
    if on[0] is not None:
        left_time, right_time = _time_column(who, bolt.source, on[0]), _time_column(who, other, on[1])
        dropped |= _repeated([left_time], [right_time]) if left_time.path == right_time.path else set()
    tolerance_us = checks.optional_duration(tolerance, "tolerance", allow_zero=True)
    if tolerance_us is None and not other.is_updating and not all(port.time.bounded for port in ports):
        if forward:
            raise mistake(f'{who} could wait for ever for a later row. Say how long, as in tolerance="1m".')
        if keys[0] and not unbounded:
            raise mistake(
                f"{who} would keep the latest row of every key for ever. Say how old a match may be, as in "
                'tolerance="1h". If the keys are few, pass unbounded=True.'
            )
    columns = _right_columns(who, left.schema.names, right, dropped, suffix)
    return add_as_of(bolt, AsOfJoin(how, *keys, columns_of(left.schema), columns, None, forward, tolerance_us), other)


def add_as_of(bolt: BoltBuilder, join: AsOfJoin, other: Port) -> Port:
    _check_as_of(bolt, other, join.forward)
    if other.is_updating:
        join, other = join_to_versions(bolt, join, other)
    return bolt.add(join, _schema(join), other)


def _check_as_of(bolt: BoltBuilder, other: Port, forward: bool) -> None:
    who, ports = bolt.who, (bolt.source, other)
    if bolt.source.is_updating:
        raise mistake(
            f"{who} has {bolt.source} on its left, which is updating: a retraction could come after the right rows "
            "of its time were forgotten. For the right rows as they stand now, use join()."
        )
    if other.is_updating and forward:
        raise mistake(f'{who} finds the row of {other} that is in force, so it cannot have strategy="forward".')
    for port in ports[:1] if other.is_updating else ports:
        require_time(port, "an as-of join")


def per_side(who: str, names: tuple[str, str, str], both: Any, left: Any, right: Any) -> PerSide:
    """Return what was given for each side, by one argument or by two."""
    if (both is not None and (left is not None or right is not None)) or (left is None) != (right is None):
        raise mistake(f"{who} takes either {names[0]}=, or both {names[1]}= and {names[2]}=.")
    return (left, right) if both is None else (both, both)


def interval_us(within: Duration | None, between: Any) -> tuple[int, int] | None:
    if within is not None:
        reach_us = parse_duration(within, "within", allow_zero=True)
        return -reach_us, reach_us
    if between is None:
        return None
    if not isinstance(between, tuple | list) or len(between) != 2:
        raise mistake(f'between={between!r} must be two durations, as in ("-1m", "5m").')
    earliest_us, latest_us = map(_signed_us, between)
    if earliest_us > latest_us:
        raise mistake(f"between={between!r} ends before it starts.")
    return earliest_us, latest_us


def bounds_to_add(schema: pa.Schema) -> list[pa.Field]:
    """Return a window's two bounds, unless the rows are an earlier window's results, which keep that window's."""
    return [] if {START, END} & set(schema.names) else [pa.field(START, BOUND), pa.field(END, BOUND)]


def _signed_us(value: Duration) -> int:
    if isinstance(value, str) and value.startswith("-"):
        return -parse_duration(value[1:], "between", allow_zero=True)
    if isinstance(value, timedelta) and value < timedelta():
        return -parse_duration(-value, "between")
    return parse_duration(value, "between", allow_zero=True)


def _paired_keys(what: str, left: CallScope, right: CallScope, given: PerSide) -> tuple[list[Typed], list[Typed]]:
    who, left_keys, right_keys = left.who, left.keys(what, given[0]), right.keys(what, given[1])
    if len(left_keys) != len(right_keys):
        raise mistake(f"{who} has {len(left_keys)} keys for {left.label} and {len(right_keys)} for {right.label}.")
    for one, other in zip(left_keys, right_keys, strict=True):
        if not comparable(one.type, other.type):
            raise mistake(
                f"{who} cannot match {one} of {left.label}, which is {one.type}, with {other} of {right.label}, which "
                f"is {other.type}. Give them one type with .cast(), as in right_on=sg.col(...).cast(...)."
            )
    return left_keys, right_keys


def comparable(*types: pa.DataType) -> bool:
    """Whether equal values of the two types have the same bits on a device."""
    one, other = map(decoded, types)
    if pa.types.is_integer(one) and pa.types.is_integer(other):
        return pa.uint64() not in (one, other) or all(map(pa.types.is_unsigned_integer, (one, other)))
    if pa.types.is_timestamp(one) and pa.types.is_timestamp(other):
        return bool(one.unit == other.unit and (one.tz is None) == (other.tz is None))
    if kind_of(one) is kind_of(other) is Kind.STRING:
        return ("string" in str(one)) == ("string" in str(other))
    return bool(one == other or kind_of(one) is kind_of(other) is Kind.FLOAT)


def _repeated(left_keys: Sequence[Typed], right_keys: Sequence[Typed]) -> set[str]:
    """Return the right side's columns that would only repeat a column of the left."""
    pairs = zip(left_keys, right_keys, strict=True)
    return {right.path[0] for left, right in pairs if left.path and right.path and len(right.path) == 1}


def _rows(who: str, port: Port) -> CallScope:
    return CallScope(who, str(port), port.row_schema)


def _equi_join(
    left: CallScope, right: CallScope, on: PerSide, how: How, suffix: str, where: Any, updating: bool
) -> EquiJoin:
    """Resolve what every kind of `join` has: its keys, its columns and its condition."""
    keys, left_columns = _paired_keys("on", left, right, on), columns_of(left.schema)
    if how == "right":
        left_columns = {name: each for name, each in left_columns.items() if name not in _repeated(*keys[::-1])}
    dropped, taken = () if how in ("right", "full") else _repeated(*keys), [*left_columns, *[OP] * updating]
    is_named = makes_pairs(how) or where is not None
    right_columns = _right_columns(left.who, taken, right, dropped, suffix) if is_named else {}
    condition = None if where is None else _condition(left, right, (left_columns, right_columns), suffix, where)
    return EquiJoin(how, *keys, left_columns, right_columns if makes_pairs(how) else {}, condition)


def _right_columns(
    who: str, taken: Sequence[str], right: CallScope, dropped: Iterable[str], suffix: str
) -> dict[str, Typed]:
    if not isinstance(suffix, str):
        raise mistake(f"{who} needs a string for suffix=, not {suffix!r}.")
    kept = [(name, typed) for name, typed in columns_of(right.schema).items() if name not in dropped]
    named = [(name + suffix * (name in taken), typed) for name, typed in kept]
    checks.column_names([*dict.fromkeys(taken), *(name for name, _ in named)], who)
    return dict(named)


def _condition(
    left: CallScope, right: CallScope, paired: Sequence[Mapping[str, Typed]], suffix: str, where: Any
) -> JoinCondition:
    """It reads the columns of a pair by their names in the output, and the keys that are left out of that too."""
    sides = [dict(side) for side in paired]
    for scope, side in zip((left, right), sides, strict=True):
        shown = {typed.path for typed in side.values()}
        for name, typed in columns_of(scope.schema).items():
            free = [each for each in (name, name + suffix)[: 1 + (scope is right)] if each not in sides[0] | sides[1]]
            if typed.path not in shown and free:
                side[free[0]] = typed
    predicate = CallScope(left.who, "a pair of its rows", schema_of(sides[0] | sides[1])).expression(where)
    if not (pa.types.is_boolean(predicate.type) or pa.types.is_null(predicate.type)):
        raise mistake(
            f"{left.who} needs a condition for where=, but {predicate} is {predicate.type}. Compare it with something."
        )
    read = {path[0] for path in predicate.paths}
    ours, theirs = ({name: typed for name, typed in side.items() if name in read} for side in sides)
    return JoinCondition(predicate, (ours, theirs))


def _schema(join: EquiJoin) -> pa.Schema:
    return schema_of({**join.left_columns, **join.right_columns})


def _time_from(ports: Sequence[Port], how: How) -> tuple[int, ...]:
    """Return the inputs whose times an updating join's rows take the later of. One alone must be in every row."""
    stamped = tuple(input for input, port in enumerate(ports) if port.time.stamped)
    if not makes_pairs(how):
        return (0,)
    return stamped if (stamped, how) in [((0,), "inner"), ((0,), "left"), ((1,), "inner"), ((1,), "right")] else (0, 1)


def _why_endless(who: str, source: Port, ports: Sequence[Port], how: How) -> str:
    left, right = ports
    if right.is_updating:
        ways = f" To give each row the partner that {right} had at the row's time, use join_asof()."
    elif left.is_updating:
        ways = " If its rows replace one another, say so with as_changelog(key=...)."
    else:
        ways = ' Bound it in time, with within="1m", between=("0s", "1h") or window=sg.tumbling("1m").'
        table = " To look rows up in a file or table, pass its spout itself: join(FileSpout(...), on=...)."
        ways += table * right.time.bounded
    waits = "" if how == "inner" else "could never tell that a row has no match, and "
    return (
        f"{who} {waits}would keep every row for ever, as {source} is unbounded.{ways} If that is what you want, "
        "pass unbounded=True."
    )


def _time_column(who: str, port: Port, given: Any) -> Typed:
    typed, *more = CallScope.of(who, port).argument("on", given)
    known = port.time.columns
    if more or typed.path not in known:
        names = " or ".join(sorted(f'"{".".join(path)}"' for path in known))
        advice = f"Give on={names}, or leave it out" if known else "Leave on= out"
        raise mistake(
            f"{who} searches by event time, and {given!r} is not known to be that of {port}. "
            f"{advice}. Keys that must be equal go in by=."
        )
    return typed


def _has_each_key_once(table: Any, keys: Sequence[Typed]) -> bool:
    """False where that cannot be told without reading it. Arrow groups no lists, and takes -0.0 for another key."""
    names = [typed.path[0] for typed in keys if typed.path and len(typed.path) == 1]
    unsure = pa.types.is_floating, pa.types.is_dictionary, pa.types.is_nested
    plain = not any(is_unsure(each.type) for each in keys for is_unsure in unsure)
    if isinstance(table, Spout) or len(names) < len(keys) or not plain:
        return False
    columns = [
        table[name].cast(pa.large_binary()) if "view" in str(table[name].type) else table[name] for name in names
    ]
    places = [str(place) for place in range(len(names))]
    return bool(
        pa.table(columns, names=places).group_by(places, use_threads=False).aggregate([]).num_rows == table.num_rows
    )
