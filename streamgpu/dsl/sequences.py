"""Checks the arguments of `top_k`, `unique` and `in_order`, and builds their nodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from streamgpu.columns.batch import OP
from streamgpu.core.location import mistake
from streamgpu.core.time import format_duration
from streamgpu.dsl import checks
from streamgpu.dsl.builder import BoltBuilder, free_name
from streamgpu.dsl.checks import Columns
from streamgpu.dsl.joins import bounds_to_add
from streamgpu.expr.api import as_expr, col
from streamgpu.expr.features import Feature, split_features
from streamgpu.expr.resolve import Typed, columns_of, resolve
from streamgpu.operators.buffering.columns import EVENT_ORDER, RowOrder
from streamgpu.operators.windows import Window
from streamgpu.planner.event_time import require_time
from streamgpu.planner.graph import Port, schema_of
from streamgpu.planner.logical import Deduplicate, RollingFeatures, TopN

MAX_K = 1 << 30


def top_k(
    bolt: BoltBuilder,
    keys: Mapping[str, Typed],
    k: int,
    by: Columns,
    reverse: bool | Sequence[bool],
    ties: bool,
    rank: str | None,
    window: Window | None = None,
    ttl_us: int | None = None,
    lateness_us: int | None = None,
) -> Port:
    who, k = bolt.who, checks.count(k, "k", MAX_K)
    ranking = bolt.scope.argument("by", by)
    for typed in ranking:
        if pa.types.is_nested(typed.type):
            raise mistake(f"{who} cannot rank by {typed}, since it is {typed.type}. Use a number, string or time.")
    flags: list[Any] = list(reverse) if isinstance(reverse, list | tuple) else [reverse] * len(ranking)
    if len(flags) != len(ranking) or not all(isinstance(flag, bool) for flag in flags):
        raise mistake(f"{who} needs True or False for reverse=, or one for each of by=, not {reverse!r}.")
    if rank is not None:
        checks.name(rank, "rank=, the name of a new column,")
    if window is not None:
        checks.fixed_window(window, "top_k()")
    return _add_top(bolt, keys, k, ranking, flags, bool(ties), rank, window, ttl_us, lateness_us)


def unique(
    bolt: BoltBuilder, keys: Mapping[str, Typed], keep_last: bool, within_us: int | None, unbounded: bool
) -> Port:
    who, port = bolt.who, bolt.source
    if port.is_updating:
        if within_us is not None:
            raise mistake(f"{who} cannot have within=, since {port} is updating, and any of its rows may be retracted.")
        return _add_top(bolt, keys, 1, [], [], False, None, None, keeps_first=not keep_last)
    if keep_last and within_us is not None:
        raise mistake(
            f'{who} cannot have both keep="last" and within=. For the last row of each key in each window, '
            "use key_by(...).window(...).top_k(1, by=the event time). To forget a silent key, leave out the window "
            "and use key_by(..., ttl=)."
        )
    if within_us is None and not unbounded and not port.time.bounded:
        bound = "" if keep_last else ' Say how far apart repeats may be, as in within="1h".'
        raise mistake(
            f"{who} would remember every key for ever, as {port} is unbounded.{bound} If that is what you want, "
            "pass unbounded=True."
        )
    if keep_last:
        return _add_top(bolt, keys, 1, [], [], False, None, None)
    if within_us is not None or not port.time.bounded:  # Rows with no time can be put in order only at their end.
        require_time(port, "deduplication")
    return bolt.add(Deduplicate(keys, within_us), port.schema)


def one_row_per_key(bolt: BoltBuilder, key: Sequence[str]) -> Port:
    """Add the step that puts each key's changes in order for an upsert sink, by showing one of its rows at a time."""
    free_name(bolt.graph, bolt.name)
    columns = columns_of(bolt.source.schema)
    return _add_top(bolt, {name: columns[name] for name in key}, 1, [], [], False, None, None)


def rolling(
    bolt: BoltBuilder,
    keys: Mapping[str, Typed],
    exprs: Sequence[Any],
    named: Mapping[str, Any],
    forget_us: int | None,
    unbounded: bool,
    order: RowOrder = EVENT_ORDER,
) -> Port:
    who, port, schema = bolt.who, bolt.source, bolt.source.schema
    with checks.reading(who, port):
        given = [*map(as_expr, exprs), *map(as_expr, named.values())]
        features, raw, outputs = split_features(given, schema)
        typed = [resolve(expr, raw) for expr in outputs]
    if not features:
        raise mistake(f'{who} looks back at nothing. Give it a feature, such as mean=sg.col("x").rolling_mean(10).')
    names = [_name(each, features) for each in typed[: len(exprs)]]
    checks.column_names([*names, *named], who)
    results = {each: resolve(col(each), raw) for each in schema.names}
    results.update(zip([*names, *named], typed, strict=True))
    spans_us = [feature.span_us for feature in features.values() if feature.span_us is not None]
    if forget_us is not None and forget_us < max(spans_us, default=0):
        longest = format_duration(max(spans_us))
        raise mistake(
            f'{who} looks back over "{longest}", but forget_after="{format_duration(forget_us)}" would forget '
            f'rows that are still in that window. Make forget_after at least "{longest}".'
        )
    if forget_us is None and len(spans_us) == len(features):
        forget_us = max(spans_us)  # After so long a silence, every window is empty anyway.
    if forget_us is None and keys and not unbounded and not port.time.bounded:
        raise mistake(
            f"{who} would remember every key for ever, as {port} is unbounded. Say after how long a silence a key "
            'starts afresh, as in in_order(forget_after="1d"). If the keys are few, pass unbounded=True.'
        )
    if not order.processing and (forget_us is not None or not port.time.bounded):
        require_time(port, "a rolling feature")
    return bolt.add(RollingFeatures(keys, features, results, forget_us, order), schema_of(results))


def _add_top(
    bolt: BoltBuilder,
    keys: Mapping[str, Typed],
    k: int,
    by: list[Typed],
    reverse: list[bool],
    ties: bool,
    rank: str | None,
    window: Window | None,
    ttl_us: int | None = None,
    lateness_us: int | None = None,
    keeps_first: bool = False,
) -> Port:
    port = bolt.source
    if port.is_updating and any((OP,) in typed.paths for typed in (*keys.values(), *by)):
        raise mistake(f'{bolt.who} goes by "{OP}", so a retraction would never meet its row.')
    # A key that is computed, or is a field, becomes a column. A key that has a column's name replaces that column.
    columns = columns_of(port.row_schema) | {key: typed for key, typed in keys.items() if typed.path != (key,)}
    bounds = bounds_to_add(schema_of(columns)) if window else []
    fields = [*bounds, *schema_of(columns), *([pa.field(rank, pa.int64())] if rank else [])]
    if window is None or lateness_us is not None or port.is_updating:
        fields.append(pa.field(OP, pa.string()))
    checks.column_names((field.name for field in fields), bolt.who)
    step = TopN(keys, columns, k, by, reverse, ties, rank, window, bool(bounds), ttl_us, keeps_first, lateness_us)
    return bolt.add(step, pa.schema(fields))


def _name(typed: Typed, features: Mapping[str, Feature]) -> str:
    """A result with no alias takes the name of its leftmost column."""
    return _name(features[typed.name].input, features) if typed.name in features else typed.name
