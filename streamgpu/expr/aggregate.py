"""Splits the expressions of `aggregate` into calls over rows, and what is then computed from their results."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from streamgpu.columns.column import Kind, kind_of
from streamgpu.expr.api import Expr, as_expr, lit, when
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.resolve import Typed, resolve
from streamgpu.expr.syntax import AGGREGATES, Interpolation, SyntaxNode, describe, nodes_of, walk, without_alias
from streamgpu.expr.types import MAX_DECIMAL_DIGITS, NUMBERS, Family, family_of

_PLAIN = ("count", "sum", "min", "max", "mean", "var")
_MEDIAN: dict[str, Any] = {"quantile": 0.5, "interpolation": "linear"}
_SUMMABLE = (Family.INTEGER, Family.BOOL, Family.NULL, Family.FLOAT)


@dataclass(frozen=True)
class AggregateCall:
    """One call of an aggregate function, with its typed inputs."""

    function: str
    """One of `AGGREGATES`."""
    input: Typed | None
    """None counts rows."""
    ddof: int = 1
    """For "var" alone."""
    by: Typed | None = None
    """For "min_by" and "max_by". For "implode", which keeps nulls: null in the rows that a filter leaves out."""
    quantile: float = 0.5
    unfiltered: SyntaxNode | None = None
    """The input before any `filter`. It only names the values: on the other rows it may raise."""
    interpolation: Interpolation = "nearest"
    """For "quantile"."""
    weighted: bool = False
    """Whether the input is updating, so that rows may be taken back."""
    timed: bool = True
    """Whether rows go by their event time, where their order matters. Some updating inputs have none."""

    @property
    def is_plain(self) -> bool:
        """Whether a table has an accumulator for just this."""
        return self.function in _PLAIN and (self.input is None or kind_of(self.input.type) is not None)


def split_aggregates(exprs: Mapping[str, Expr], schema: pa.Schema) -> tuple[dict[str, AggregateCall], dict[str, Expr]]:
    """Return the distinct calls by name, and each output as an expression over those names.

    A call is named for its text, such as "price.sum()", so that an error about it reads well.
    """
    calls: dict[str, AggregateCall] = {}
    names: dict[int, str] = {}
    shapes: dict[object, int] = {}

    def column_of(node: SyntaxNode) -> Expr:
        if node.op in ("any", "all"):
            return _any_or_all(node, schema, column_of)
        if node.op == "mean" and family_of(resolve(_values(node), schema).type) is Family.DECIMAL:
            return column_of(replace(node, op="sum")).cast(float) / column_of(replace(node, op="count"))
        shape = _shape(node, shapes)
        if shape not in names:
            name = describe(node)
            while name in calls or name in exprs or name in schema.names:
                name += "'"
            names[shape], calls[name] = name, _call(node, schema)
        return Expr(SyntaxNode("col", options={"name": names[shape], "text": describe(node)}))

    outputs = {}
    for output, expr in exprs.items():
        if bare := columns_in(expr):
            raise ExpressionError(
                f'"{output}" uses column "{bare[0]}" outside an aggregate. Use its .sum(), .min(), '
                ".max(), .mean(), .first() or the like. The keys are in the output already."
            )
        outputs[output] = _with_calls(expr, column_of)
    return calls, outputs


def columns_in(expr: Expr) -> list[str]:
    """Return the columns that the expression reads outside any aggregate."""
    return [node.options["name"] for node in _outer_nodes(expr) if node.op == "col"]


def _any_or_all(node: SyntaxNode, schema: pa.Schema, column_of: Callable[[SyntaxNode], Expr]) -> Expr:
    """Both are counts, which can take a row back."""
    values = _values(node)
    if family_of(type := resolve(values, schema).type) is not Family.BOOL:
        raise ExpressionError(f"`{describe(node)}` needs booleans, not {type}.")
    if node.op == "any":
        return column_of(when(values).then(True).count()._node) > 0
    return column_of(when(~values).then(True).count()._node) == 0


def _outer_nodes(expr: Expr) -> list[SyntaxNode]:
    return walk([as_expr(expr)._node], lambda node: () if node.op in AGGREGATES else node.args)


def _with_calls(expr: Expr, change: Callable[[SyntaxNode], Expr]) -> Expr:
    rewritten: dict[SyntaxNode, SyntaxNode] = {}
    for node in _outer_nodes(expr):
        if node.op == "filter":
            rewritten[node] = change(_filtered_count(node))._node
        elif node.op in AGGREGATES:
            rewritten[node] = change(node)._node
        else:
            rewritten[node] = replace(node, args=tuple(rewritten[arg] for arg in node.args))
    return Expr(rewritten[as_expr(expr)._node])


def _filtered_count(node: SyntaxNode) -> SyntaxNode:
    """`count()` has no input to put a filter on, so its filter comes after it."""
    counted, conditions = _without_filters(node)
    if (counted := without_alias(counted)).op != "count" or counted.args:
        raise ExpressionError(f"`{describe(node)}` needs an aggregate straight after it, as in x.filter(...).sum().")
    return functools.reduce(Expr.filter, reversed(conditions), lit(True)).count()._node


def _shape(root: SyntaxNode, shapes: dict[object, int]) -> int:
    """Return a number that is the same for expressions that are written alike."""
    numbers: dict[SyntaxNode, int] = {}
    for node in nodes_of(root):
        key = node.op, tuple(numbers[arg] for arg in node.args), repr(node.options)
        numbers[node] = shapes.setdefault(key, len(shapes))
    return numbers[root]


def _without_filters(node: SyntaxNode) -> tuple[SyntaxNode, list[Expr]]:
    conditions = []
    while without_alias(node).op == "filter":
        node, predicate = without_alias(node).args
        conditions.append(Expr(predicate))
    return node, conditions


def _values(call: SyntaxNode, argument: int = 0) -> Expr:
    """Every aggregate skips nulls, so a filter only has to make the other rows null."""
    node, conditions = _without_filters(call.args[argument])
    values = Expr(node)
    for condition in reversed(conditions):
        values = when(condition).then(values)
    for inner in nodes_of(values._node):
        if inner.op == "filter":
            raise ExpressionError(f"In `{describe(call)}`, filter() must come straight before the aggregate.")
        if inner.op in AGGREGATES:
            raise ExpressionError(f"`{describe(call)}` has one aggregate inside another.")
    return values


def _call(node: SyntaxNode, schema: pa.Schema) -> AggregateCall:
    function, text = node.op, f"`{describe(node)}`"
    if not node.args:
        return AggregateCall(function, None)
    values = _values(node)
    typed = resolve(values, schema)
    if function == "count" and kind_of(typed.type) is None:
        typed = replace(resolve(when(values.is_not_null()).then(True), schema), node=typed.node)
    family = family_of(typed.type)
    if function in ("approx_quantile", "quantile", "median"):
        if family not in NUMBERS:
            raise ExpressionError(f"{text} needs numbers, not {typed.type}.")
        function, options = ("quantile", _MEDIAN) if function == "median" else (function, node.options)
        return AggregateCall(function, resolve(values.cast(float), schema), **options)
    hint = " Convert it first, with .cast(float)." if family is Family.DECIMAL else ""
    exact = _is_small_decimal(typed.type) and function != "var"
    if function in ("sum", "mean", "var") and family not in _SUMMABLE and not exact:
        raise ExpressionError(f"{text} needs integers, floats or booleans, not {typed.type}.{hint}")
    if function in _PLAIN and kind_of(typed.type) is None and not exact:
        raise ExpressionError(f"{text} cannot order values of type {typed.type}.{hint}")
    if function == "implode" and (conditions := _without_filters(node.args[0])[1]):
        chosen = functools.reduce(lambda inner, test: when(test).then(inner), conditions, lit(True))
        return AggregateCall(function, typed, by=resolve(chosen, schema))
    by = resolve(_values(node, 1), schema) if len(node.args) > 1 else None
    if by is not None and kind_of(by.type) not in (Kind.INT, Kind.FLOAT) and not _is_small_decimal(by.type):
        raise ExpressionError(f"{text} must go by a number or a time, not by {by.type}.")
    return AggregateCall(function, typed, node.options.get("ddof", 1), by, unfiltered=_without_filters(node.args[0])[0])


def _is_small_decimal(type: pa.DataType) -> bool:
    return bool(pa.types.is_decimal(type) and type.precision <= MAX_DECIMAL_DIGITS)
