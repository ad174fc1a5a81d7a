"""SQL's arithmetic: division rounds towards zero and refuses a zero divisor, and decimals are rounded to their type."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa

from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.functions import decimals
from streamgpu.expr.functions.casts import cast, cast_beside
from streamgpu.expr.functions.comparison import compare
from streamgpu.expr.functions.integers import constant
from streamgpu.expr.rows import intrinsics, numbers
from streamgpu.expr.rows.decimals import CEIL, FLOOR, HALF_AWAY_FROM_ZERO, TOWARDS_ZERO
from streamgpu.expr.terms import SAME, Literal, Term, call, compute, literal, present, require
from streamgpu.expr.types import BOOL, FLOAT64, INT64, MAX_DECIMAL_DIGITS, MAX_DECIMALS, OVERFLOWS, Family

_MODES = {"round": HALF_AWAY_FROM_ZERO, "truncate": TOWARDS_ZERO, "floor": FLOOR, "ceil": CEIL}


def arithmetic(op: str, left: Term, right: Term, dtype: pa.DataType) -> Term:
    """Integers and floats come here only for / and %."""
    if pa.types.is_floating(dtype):
        left, right = cast(left, FLOAT64), cast(right, FLOAT64)
        if op == "%":
            return cast(call(FLOAT64, intrinsics.fmod, left, right, costly=True), dtype)
        return cast(compute(FLOAT64, "{0} / {1}", left, right), dtype)
    if not decimals.is_usual(left.type, right.type):
        raise ExpressionError(f"decimal arithmetic is limited to {MAX_DECIMAL_DIGITS} digits")
    if op in ("+", "-"):
        return cast(decimals.arithmetic(op, left, right), dtype)
    if op == "*":
        return decimals.product(left, right, dtype)
    if pa.types.is_decimal(dtype):
        value = (decimals.quotient if op == "/" else decimals.remainder)(left, right, dtype)
    else:
        left, right = cast_beside(left, INT64, right), cast_beside(right, INT64, left)
        value = call(INT64, numbers.quotient if op == "/" else numbers.remainder, left, right)
        if op == "/" and not _is_other_than(right, -1):
            value = require(value, call(BOOL, numbers.divide_overflows, left, right), OVERFLOWS)
    if _is_other_than(right, 0):
        return value
    by_zero = compute(BOOL, "{0} & {1}", present(left), compare("==", right, constant(0)))
    return require(value, by_zero, "divides by zero")


def _is_other_than(term: Term, value: int) -> bool:
    while term.op == SAME:
        term = term.args[0]
    return isinstance(term.op, Literal) and term.op.value != value


def to_places(name: str, term: Term, places: int, dtype: pa.DataType) -> Term:
    """`places` is fewer than an exact number has. Floats come here only to be rounded or truncated."""
    if term.family is Family.FLOAT:
        scale = float(10 ** min(abs(places), MAX_DECIMALS))
        up, down, half = *((scale, 1.0) if places >= 0 else (1.0, scale)), 0.5 if name == "round" else 1.0
        given = (literal(each, FLOAT64) for each in (up, down, half))
        return cast(call(FLOAT64, numbers.round_as_written, cast(term, FLOAT64), *given), dtype)
    exact = dtype if pa.types.is_decimal(dtype) else decimals.PAIR
    return cast(decimals.shortened(term, places, _MODES[name], exact), dtype)


def _elementary(name: str, *terms: Term) -> Term:
    places = ", ".join(f"{{{at}}}" for at in range(len(terms)))
    return compute(FLOAT64, f"math.{name}({places})", *(cast(term, FLOAT64) for term in terms), costly=True)


FUNCTIONS: dict[str, Callable[..., Term]] = {
    **{op: partial(arithmetic, op) for op in "+-*/%"},
    **{name: partial(to_places, name) for name in _MODES},
    **{name: partial(_elementary, name) for name in ("asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh")},
}
