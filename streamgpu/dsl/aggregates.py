"""Checks the expressions of `aggregate`, and builds its node."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa

from streamgpu.columns.batch import OP
from streamgpu.core.location import mistake
from streamgpu.dsl import checks
from streamgpu.dsl.builder import BoltBuilder, automatic_name
from streamgpu.expr.aggregate import AggregateCall, columns_in, split_aggregates
from streamgpu.expr.api import Expr, col
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.resolve import Typed, columns_of, resolve
from streamgpu.operators.aggregate.changing_sessions import SESSION_BOUNDS, ChangingSessions
from streamgpu.operators.aggregate.functions import ROWS, AggregateFunction, WholeRows, function_of
from streamgpu.operators.aggregate.spec import Trigger
from streamgpu.operators.buffering.columns import OperatorInput
from streamgpu.operators.windows import END, START
from streamgpu.planner.graph import Port, schema_of, with_op
from streamgpu.planner.logical import Aggregate, Operate
from streamgpu.state.layout import BOUND


def aggregate(bolt: BoltBuilder, keys: Mapping[str, Typed], trigger: Trigger, aggregates: Mapping[str, Expr]) -> Port:
    who, port = bolt.who, bolt.source
    if port.changelog == "updating" and any((OP,) in key.paths for key in keys.values()):
        raise mistake(f'{who} is keyed by "{OP}", so a retraction would never meet its row.')
    if port.time.revised and trigger.window and trigger.window._kind == "session" and not trigger.processing:
        checks.column_names([START, END, *keys], who)
        port = with_sessions(replace(bolt, name=automatic_name(bolt.graph, "sessions")), keys, trigger.window._size_us)
        sessions = {
            name: resolve(col(own), port.schema) for name, own in zip((START, END), SESSION_BOUNDS, strict=True)
        }
        bolt, keys, trigger = replace(bolt, source=port), {**sessions, **keys}, Trigger(None)
    trigger = _over(port, trigger, who)
    bounds = {} if trigger.window is None else {START: BOUND, END: BOUND}
    _check_aggregates(who, aggregates)
    checks.column_names([*bounds, *keys, *aggregates, *[OP] * trigger.updating], who)
    with checks.reading(who, port):
        calls, outputs = split_aggregates(aggregates, port.schema)
        if trigger.weighted:
            calls = {name: _weighted(name, call, port) for name, call in calls.items()}
        # An error about a call names the first of the user's columns that is made from it.
        labels = {name: output for output in reversed(outputs) for name in columns_in(outputs[output])}
        functions = [function_of(name, labels[name], call, trigger.updating) for name, call in calls.items()]
        heading = bounds | {name: typed.type for name, typed in keys.items()}
        raw = pa.schema(heading | {function.name: function.type for function in functions})
        results = {out: resolve(expr, raw) for out, expr in ({name: col(name) for name in heading} | outputs).items()}
    step = Aggregate(trigger, keys, functions, _row_count(trigger), results)
    return bolt.add(step, pa.schema([*schema_of(results), *[pa.field(OP, pa.string())] * trigger.updating]))


def whole_windows(bolt: BoltBuilder, keys: Mapping[str, Typed], trigger: Trigger, who: str) -> Port:
    """Add a bolt that gives each window's bounds, and its rows as a list, for the user's bolt `who`."""
    trigger = _over(bolt.source, trigger, who)
    if trigger.revised:
        raise mistake(
            f"{who} gets each window once, as it closes, but any row of {bolt.source} may still change, so its windows "
            "never close. Use .aggregate(), whose results update."
        )
    function = WholeRows(ROWS, columns_of(bolt.source.row_schema), trigger.weighted)
    results = columns_of(pa.schema({START: BOUND, END: BOUND, ROWS: function.type}))
    step = Aggregate(trigger, keys, [function], _row_count(trigger), results)
    return bolt.add(step, schema_of(results))


def with_sessions(bolt: BoltBuilder, keys: Mapping[str, Typed], gap_us: int) -> Port:
    """Add the step that gives each row of a table its session's bounds."""
    rows = bolt.source.row_schema
    checks.column_names([*rows.names, *SESSION_BOUNDS], bolt.who)
    source = OperatorInput(columns_of(rows), list({typed.identity: typed for typed in keys.values()}.values()), True)
    schema = with_op(pa.schema([*rows, *(pa.field(name, BOUND) for name in SESSION_BOUNDS)]))
    return bolt.add(Operate(ChangingSessions(source, gap_us)), schema)


def _row_count(trigger: Trigger) -> AggregateFunction:
    return function_of(" #rows", "its count of rows", AggregateCall("count", None, weighted=trigger.weighted), False)


def _over(port: Port, trigger: Trigger, who: str) -> Trigger:
    """Return the trigger for this input, or refuse a group from which a retraction could not take its row."""
    if port.changelog != "updating":
        return trigger
    window = trigger.window
    if trigger.processing:
        problem = 'with time="processing" a retraction could fall in another window than its row. Go by event time'
    elif window is not None and window._kind == "cumulating" and port.time.revised:
        problem = f"any of its rows may change, so {window} would never close. Use tumbling or hopping windows"
    elif window is not None and window._kind in ("session", "count"):
        problem = f"a retraction could split or shift the windows of {window}. Use tumbling or hopping windows"
    else:
        return replace(trigger, weighted=True, revised=window is not None and port.time.revised)
    raise mistake(f"{who} reads {port}, which is an updating stream, and {problem}.")


def _weighted(name: str, call: AggregateCall, port: Port) -> AggregateCall:
    text = name.rstrip("'")
    if any(typed is not None and (OP,) in typed.paths for typed in (call.input, call.by)):
        raise ExpressionError(f'`{text}` reads "{OP}", so a retraction would not take back what its row had added.')
    if call.function == "approx_n_unique":
        raise ExpressionError(f"its input is an updating stream, and `{text}` cannot take a row back. n_unique() can.")
    if call.function in ("first", "last") and not port.time.stamped:
        raise ExpressionError(
            f"its input is an updating stream whose rows have no event time, so they are in no order for `{text}`. "
            f"Use .{'min_by' if call.function == 'first' else 'max_by'}() with a column that orders them."
        )
    return replace(call, weighted=True, timed=port.time.stamped)


def _check_aggregates(who: str, aggregates: Mapping[str, Expr]) -> None:
    for output, expr in aggregates.items():
        if not isinstance(expr, Expr):
            option = f" Options such as {output}= go on window() or key_by()." * (
                output in ("emit", "allowed_lateness", "parallelism", "device")
            )
            raise mistake(f'{who} needs an aggregate such as sg.col("x").sum() for "{output}", not {expr!r}.{option}')
    if not aggregates:
        raise mistake(f"{who} has nothing to compute. Name an aggregate, as in aggregate(rows=sg.count()).")
