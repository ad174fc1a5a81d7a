"""The functions that choose among their arguments."""

from functools import partial

from streamgpu.expr.api import Expr, coalesce, lit
from streamgpu.sql.functions.signatures import ANY, BOOLEAN, SqlFunction
from streamgpu.sql.operands import Operand, choice, null_unless, unified
from streamgpu.sql.operators import all_of, compare

_ARGUMENTS = "The arguments"


def _first_present(*values: Operand) -> Expr:
    return coalesce(unified(values, _ARGUMENTS))


def _extreme(op: str, *values: Operand) -> Expr:
    """It is null if any value is."""
    best, *others = exprs = unified(values, _ARGUMENTS)
    for other in others:
        best = choice([compare(op, values[0].of(other), values[0].of(best))], [other, best])
    return null_unless(all_of([each.is_not_null() for each in exprs]), best)


FUNCTIONS = {
    "COALESCE": SqlFunction(_first_present, ANY, variadic=True),
    "IFNULL": SqlFunction(_first_present, ANY, ANY),
    "NULLIF": SqlFunction(
        lambda value, other: choice([compare("==", value, other)], [lit(None), value.expr]), ANY, ANY
    ),
    "IF": SqlFunction(lambda test, *values: choice([test], unified(values, "The two values")), BOOLEAN, ANY, ANY),
    "GREATEST": SqlFunction(partial(_extreme, ">"), ANY, variadic=True),
    "LEAST": SqlFunction(partial(_extreme, "<"), ANY, variadic=True),
}
