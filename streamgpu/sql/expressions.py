"""Translates a scalar expression."""

import operator
from collections.abc import Callable
from decimal import Decimal

from sqlglot import exp

from streamgpu.expr.api import Expr, lit
from streamgpu.sql.errors import only, pointing_at, unsupported
from streamgpu.sql.scope import Scope

_BINARY: dict[type[exp.Expr], Callable[[Expr, Expr], Expr]] = {
    exp.EQ: operator.eq,
    exp.NEQ: operator.ne,
    exp.LT: operator.lt,
    exp.LTE: operator.le,
    exp.GT: operator.gt,
    exp.GTE: operator.ge,
    exp.And: operator.and_,
    exp.Or: operator.or_,
    exp.Add: operator.add,
    exp.Sub: operator.sub,
    exp.Mul: operator.mul,
}


def translate(node: exp.Expr, scope: Scope) -> Expr:
    """Return the expression, which is known to fit the scope's columns. `scope.type_of` gives its type."""
    with pointing_at(node):
        special = scope.special(node, scope) if scope.special else None
        expr = _scalar(node, scope) if special is None else special
        scope.type_of(expr)
        return expr


def _scalar(node: exp.Expr, scope: Scope) -> Expr:
    match node:
        case exp.Column():
            return scope.column(node)
        case exp.Paren():
            return translate(node.this, scope)
        case exp.Literal():
            return lit(node.this if node.is_string else int(node.this) if node.is_int else Decimal(node.this))
    if type(node) not in _BINARY:
        raise unsupported(node)
    only(node, "this", "expression")
    return _BINARY[type(node)](translate(node.this, scope), translate(node.expression, scope))
