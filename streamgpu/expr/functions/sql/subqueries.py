"""The check that a scalar subquery has just one row."""

from collections.abc import Callable

from streamgpu.expr.terms import Term, holds, require


def only_row(value: Term, has_several: Term) -> Term:
    return require(value, holds(has_several), "a subquery that is used as a value has more than one row")


FUNCTIONS: dict[str, Callable[..., Term]] = {"only_row": only_row}
