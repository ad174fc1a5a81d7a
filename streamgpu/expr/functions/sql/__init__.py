"""The rules of the operations that only SQL has, or that have another meaning there. They follow Flink.

`streamgpu.sql` has checked the operands' types, and has worked out any result's. The rules are here, and not there,
because an expression that a checkpoint stores must be computed again with no SQL at hand.
"""

from collections.abc import Callable

from streamgpu.expr.functions.sql import casts, json, lists, numbers, subqueries, text, times
from streamgpu.expr.syntax import SQL
from streamgpu.expr.terms import Term

FUNCTIONS: dict[str, Callable[..., Term]] = {
    SQL + name: rule
    for rules in (casts, json, lists, numbers, subqueries, text, times)
    for name, rule in rules.FUNCTIONS.items()
}
