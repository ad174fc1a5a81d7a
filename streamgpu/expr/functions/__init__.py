"""The rule of each operator and function: which types it takes, and the terms that compute it.

A rule gets the terms of a node's arguments, with dictionaries decoded, and its options by name. It raises
`ExpressionError` with the reason alone, to which the resolver adds the expression.
"""

from collections.abc import Callable

from streamgpu.expr.functions import (
    arithmetic,
    casts,
    comparison,
    lists,
    logic,
    maths,
    sql,
    strings,
    structs,
    times,
    udfs,
)
from streamgpu.expr.terms import Term

FUNCTIONS: dict[str, Callable[..., Term]] = {
    "cast": casts.cast,
    "udf": udfs.udf,
    **arithmetic.FUNCTIONS,
    **comparison.FUNCTIONS,
    **lists.FUNCTIONS,
    **logic.FUNCTIONS,
    **maths.FUNCTIONS,
    **sql.FUNCTIONS,
    **strings.FUNCTIONS,
    **structs.FUNCTIONS,
    **times.FUNCTIONS,
}
