"""Keeps a row that is about to be retracted from stopping a job with a division by zero.

A count is 0 until its first row comes, a sum can pass through 0, and an outer join pads a row until its partner comes.
Whether a division met such a row would be left to chance. So where rows may be retracted, a divisor of 0 gives null.
"""

from sqlglot import exp

from streamgpu.expr.api import Expr, when
from streamgpu.expr.types import Family, family_of
from streamgpu.sql.expressions import translate
from streamgpu.sql.rewriting import columns_read
from streamgpu.sql.scope import Scope


def guarded_divisor(node: exp.Expr, scope: Scope) -> Expr | None:
    """Translate the node if it is a divisor. A constant is left as it is."""
    call = node.parent
    is_second = isinstance(call, exp.Anonymous) and call.name.upper() == "MOD" and node.index == 1
    is_divisor = is_second or (isinstance(call, exp.Div | exp.Mod) and node.arg_key == "expression")
    if not is_divisor or "guarding" in node.meta:
        return None
    node.meta["guarding"] = True
    try:
        divisor = translate(node, scope)
    finally:
        del node.meta["guarding"]
    is_exact = family_of(scope.type_of(divisor)) in (Family.INTEGER, Family.DECIMAL)
    return when(divisor != 0).then(divisor) if is_exact and columns_read(divisor) else divisor
