"""Translates aggregates with OVER, and LAG, to rolling features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta

from sqlglot import exp

from streamgpu.core.time import format_duration
from streamgpu.dsl import sequences
from streamgpu.expr.aggregate import AggregateCall, split_aggregates
from streamgpu.expr.api import Expr, col, lit
from streamgpu.expr.syntax import SyntaxNode
from streamgpu.sql.calls import AGGREGATE_NAMES, aggregate_call, aggregate_name
from streamgpu.sql.errors import error, only, pointing_at, unknown, unsupported
from streamgpu.sql.expressions import constant, translate
from streamgpu.sql.operands import Operand, choice, unified
from streamgpu.sql.relation import ColumnNames, Relation
from streamgpu.sql.rewriting import identity_of, substitute
from streamgpu.sql.row_order import Ordering, key_of, ordering
from streamgpu.sql.scope import Scope

_ROLLING = "count", "sum", "min", "max", "mean", "var", "n_unique", "first", "last"
_NEED_LATER_ROWS = "LEAD", "NTILE", "PERCENT_RANK", "CUME_DIST"
_MOST_ROWS = (1 << 30) - 1
_MICROSECOND = timedelta(microseconds=1)


@dataclass(frozen=True)
class _Frame:
    """The rows that an aggregate with OVER is of."""

    size: int | str | None = None
    """A number of rows, a duration that leaves out its far end, or None for all the rows so far."""
    with_peers: bool = False
    lag: int = 0
    """How many rows before the present one it ends."""

    def roll(self, function: str, values: Expr, **options: int) -> Expr:
        values = values.shift(self.lag) if self.lag else values
        window = {"window_size": self.size, "min_samples": 1, **({"with_peers": True} if self.with_peers else {})}
        return Expr(SyntaxNode(f"rolling_{function}", (values._node,), window | options))


def add_over(calls: Sequence[exp.Window], source: Relation, scope: Scope) -> tuple[Relation, list[Expr]]:
    """Return the relation with a column for each call, and those columns. Calls that order rows alike share a step."""
    steps: dict[object, tuple[exp.Window, list[Expr], Ordering, dict[str, Expr]]] = {}
    names, results = ColumnNames(source.schema.names), []
    for call in calls:
        only(call, "this", "partition_by", "order", "spec", "over")
        keys, order = (
            [translate(each, scope) for each in call.args.get("partition_by") or ()],
            ordering(call, "OVER", source, scope),
        )
        ties = ((identity_of(expr), descending) for expr, descending in order.ties)
        shape = order.is_processing, frozenset(map(identity_of, keys)), *ties
        results.append(name := names.fresh(call.parent.alias if isinstance(call.parent, exp.Alias) else "over"))
        with pointing_at(call):
            steps.setdefault(shape, (call, keys, order, {}))[3][name] = _feature(call, order, scope)
    # Processing time takes the place of event time, so its steps come last.
    for call, keys, order, columns in sorted(steps.values(), key=lambda step: step[2].is_processing):
        with pointing_at(call):
            source = source.with_clock([*keys, *columns.values()])
            stream, typed = source.stream, {identity_of(key): key_of(key, source) for key in keys}
            port = sequences.rolling(stream._bolt("rolling"), typed, (), columns, None, True, order.row_order(source))
        source = replace(source.without_time() if order.is_processing else source, stream=stream._at(port))
    return source, list(map(col, results))


def _feature(call: exp.Window, order: Ordering, scope: Scope) -> Expr:
    function, name = call.this, aggregate_name(call.this)
    if name is None:
        raise unsupported(function)
    if name in _NEED_LATER_ROWS:
        raise unsupported(function, name, "It needs rows that come after its own.")
    if name == "LAG":
        return _lag(function, scope)
    if name == "DENSE_RANK":
        return _dense_rank(function, order)
    if name not in AGGREGATE_NAMES:
        raise unknown(function, "aggregate", name, [*AGGREGATE_NAMES, "LAG", "DENSE_RANK"])
    frame = _frame(call, order, scope)
    found, outputs = split_aggregates({name: aggregate_call(function, scope)}, scope.whole_schema)
    if any(each.function not in _ROLLING for each in found.values()):
        raise unsupported(function, f"{name}{'(DISTINCT)' * bool(function.find(exp.Distinct))} with OVER")
    return substitute(outputs[name], {column: _rolled(each, frame) for column, each in found.items()})


def _rolled(call: AggregateCall, frame: _Frame) -> Expr:
    values = lit(1) if call.input is None else Expr(call.input.node)
    return frame.roll(call.function, values, **({"ddof": call.ddof} if call.function == "var" else {}))


def _lag(node: exp.Expr, scope: Scope) -> Expr:
    only(node, "this", "expressions")
    if not 1 <= len(node.expressions) <= 3:
        raise error(node, "LAG takes a value, and then perhaps a number of rows and a default.")
    value, *options = node.expressions
    rows = _count(options[0], scope) if options else 1
    if rows == 0:
        raise unsupported(options[0], "LAG of no rows", "Use the value itself.")
    if len(options) < 2:
        return translate(value, scope).shift(rows)
    earlier, default = unified([Operand(translate(each, scope), scope) for each in (value, options[1])], "LAG")
    return choice([lit(True).shift(rows).is_null()], [default, earlier.shift(rows)])


def _dense_rank(node: exp.Expr, order: Ordering) -> Expr:
    """It counts the rows that differ from the row before in what orders them."""
    only(node, "this")
    if order.is_processing:
        raise unsupported(node, "DENSE_RANK by processing time")
    differs = lit(True).shift().is_null()
    for key in [*([] if order.time is None else [order.time]), *(expr for expr, _ in order.ties)]:
        differs |= (key != key.shift()).fill_null(key.is_null() != key.shift().is_null())
    return _Frame().roll("sum", differs)


def _frame(call: exp.Window, order: Ordering, scope: Scope) -> _Frame:
    """With no frame it is RANGE UNBOUNDED PRECEDING. No two rows are peers in processing time."""
    if (spec := call.args.get("spec")) is None:
        return _Frame(with_peers=not order.is_processing)
    only(spec, "kind", "start", "start_side", "end", "end_side")
    if "FOLLOWING" in (spec.text("start_side").upper(), spec.text("end_side").upper()):
        raise unsupported(spec, "FOLLOWING", "A frame can only have its own row and earlier ones.")
    kind, start, end = spec.text("kind").upper(), _offset(spec, "start"), _offset(spec, "end")
    if spec.text("end").upper() == "UNBOUNDED":
        raise error(spec, "This frame ends before it starts.")
    is_unbounded = spec.text("start").upper() == "UNBOUNDED"
    if kind == "ROWS":
        first, lag = (0 if each is None else _count(each, scope) for each in (start, end))
        if first < lag and not is_unbounded:
            raise error(spec, "This frame ends before it starts.")
        return _Frame(None if is_unbounded else first - lag + 1, lag=lag)
    if kind != "RANGE" or end is not None:
        raise unsupported(spec, "A RANGE that ends before CURRENT ROW" if kind == "RANGE" else f"A frame of {kind}")
    if is_unbounded:
        return _Frame(with_peers=not order.is_processing)
    span = timedelta() if start is None else constant(start, scope)
    if order.time is None or order.ties or not isinstance(span, timedelta) or span < timedelta():
        raise error(
            spec,
            "A RANGE with a start needs an ORDER BY of just a time attribute, and an interval of days or less, as in "
            "RANGE BETWEEN INTERVAL '1' HOUR PRECEDING AND CURRENT ROW.",
        )
    return _Frame(format_duration(span // _MICROSECOND + 1), with_peers=not order.is_processing)


def _offset(spec: exp.Expr, bound: str) -> exp.Expr | None:
    """Return how far a frame's start or end precedes the row, unless it is CURRENT ROW or UNBOUNDED."""
    value = spec.args.get(bound)
    return value if isinstance(value, exp.Expr) else None


def _count(node: exp.Expr, scope: Scope) -> int:
    rows = constant(node, scope)
    if type(rows) is not int or not 0 <= rows <= _MOST_ROWS:
        raise error(node, f"This must be a number of rows, from 0 to {_MOST_ROWS:,}.")
    return rows
