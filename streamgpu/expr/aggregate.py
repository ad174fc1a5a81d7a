"""Splits the expressions of `aggregate` into calls over rows, and what is then computed from their results."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, cast

import pyarrow as pa

from streamgpu.columns.column import kind_of
from streamgpu.expr.api import Expr, as_expr, when
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.resolve import Typed, resolve
from streamgpu.expr.syntax import AGGREGATES, Node, describe, nodes_of, walk
from streamgpu.expr.types import Family, family_of

Function = Literal["count", "sum", "min", "max", "mean", "var"]

_SUMMABLE = (Family.INTEGER, Family.FLOAT, Family.BOOL, Family.NULL)


@dataclass(frozen=True)
class AggregateCall:
    function: Function
    input: Typed | None
    """Of a type that has a `Kind`. None counts rows."""
    ddof: int = 1
    """For "var" alone."""


def split_aggregates(exprs: Mapping[str, Expr], schema: pa.Schema) -> tuple[dict[str, AggregateCall], dict[str, Expr]]:
    """Return the distinct calls by name, and each output as an expression over those names.

    A call is named for its text, such as "price.sum()", so that an error about it reads well.
    """
    calls: dict[str, AggregateCall] = {}
    names: dict[int, str] = {}
    shapes: dict[object, int] = {}
    outputs = {}
    for output, expr in exprs.items():
        root = as_expr(expr)._node
        rewritten: dict[Node, Node] = {}
        for node in walk([root], lambda node: () if node.op in AGGREGATES else node.args):
            if node.op == "col":
                raise ExpressionError(
                    f'"{output}" uses column "{node.options["name"]}" outside an aggregate. Use its .sum(), .min(), '
                    ".max(), .mean(), .var() or .count(). The keys are in the output already."
                )
            if node.op not in AGGREGATES:
                rewritten[node] = replace(node, args=tuple(rewritten[arg] for arg in node.args))
                continue
            shape = _shape(node, shapes)
            if shape not in names:
                name = describe(node)
                while name in calls or name in exprs or name in schema.names:
                    name += "'"
                names[shape], calls[name] = name, _call(node, schema)
            rewritten[node] = Node("col", options={"name": names[shape], "text": describe(node)})
        outputs[output] = Expr(rewritten[root])
    return calls, outputs


def _shape(root: Node, shapes: dict[object, int]) -> int:
    """Return a number that is the same for expressions that are written alike."""
    numbers: dict[Node, int] = {}
    for node in nodes_of(root):
        key = node.op, tuple(numbers[arg] for arg in node.args), repr(node.options)
        numbers[node] = shapes.setdefault(key, len(shapes))
    return numbers[root]


def _call(node: Node, schema: pa.Schema) -> AggregateCall:
    function = cast(Function, node.op)
    if not node.args:
        return AggregateCall(function, None)
    if any(inner.op in AGGREGATES for inner in nodes_of(node.args[0])):
        raise ExpressionError(f"`{describe(node)}` has one aggregate inside another.")
    values = Expr(node.args[0])
    typed = resolve(values, schema)
    if function == "count" and kind_of(typed.type) is None:
        typed = replace(resolve(when(values.is_not_null()).then(True), schema), node=typed.node)
    family = family_of(typed.type)
    hint = " Convert it first, with .cast(float)." if family is Family.DECIMAL else ""
    if function in ("sum", "mean", "var") and family not in _SUMMABLE:
        raise ExpressionError(f"`{describe(node)}` needs integers, floats or booleans, not {typed.type}.{hint}")
    if kind_of(typed.type) is None:
        raise ExpressionError(f"`{describe(node)}` cannot order values of type {typed.type}.{hint}")
    return AggregateCall(function, typed, node.options.get("ddof", 1))
