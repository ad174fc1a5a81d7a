"""Looks into translated expressions, and rewrites them."""

from collections.abc import Mapping
from dataclasses import replace

from streamgpu.expr.api import Expr
from streamgpu.expr.identity import identity, stable_name
from streamgpu.expr.syntax import SyntaxNode, nodes_of, without_alias


def columns_read(*exprs: Expr) -> frozenset[str]:
    return frozenset(node.options["name"] for expr in exprs for node in nodes_of(expr._node) if node.op == "col")


def column_of(expr: Expr) -> str | None:
    """Return the name of the column that the expression is, if it is no more than that."""
    node = without_alias(expr._node)
    return str(node.options["name"]) if node.op == "col" else None


def identity_of(expr: Expr) -> str:
    """Return a text that is the same for expressions that are written alike."""
    return identity(stable_name(expr._node))


def substitute(expr: Expr, columns: Mapping[str, Expr]) -> Expr:
    """Put an expression in the place of each of these columns."""
    nodes: dict[SyntaxNode, SyntaxNode] = {}
    for node in nodes_of(expr._node):
        if node.op == "col" and node.options["name"] in columns:
            nodes[node] = columns[node.options["name"]]._node
        else:
            nodes[node] = replace(node, args=tuple(nodes[arg] for arg in node.args))
    return Expr(nodes[expr._node])
