"""The conversions that SQL makes otherwise than the DSL does: to and from text, and from a float to a decimal.

The checks that a value is there are here too.
"""

from collections.abc import Callable

import pyarrow as pa

from streamgpu.expr.functions import decimals
from streamgpu.expr.functions.casts import cast, wall_clock
from streamgpu.expr.functions.integers import narrow
from streamgpu.expr.host import sql_text as host_text
from streamgpu.expr.rows import sql_text
from streamgpu.expr.terms import (
    Term,
    call,
    choose,
    compute,
    holds,
    literal,
    negation,
    null_if,
    on_host,
    present,
    relabel,
    require,
)
from streamgpu.expr.types import BOOL, INT64, Family

_TEXT = pa.string()
_LONGEST_NUMBER = 80


def convert(term: Term, dtype: pa.DataType, strict: bool) -> Term:
    if dtype == _TEXT:
        return _to_text(term, strict)
    if term.family is Family.FLOAT:
        # By way of its shortest digits, so that 0.1 is just that. Text with a larger exponent is not read.
        usual = holds(compute(BOOL, "(abs({0}) >= 1e-29) & (abs({0}) < 1e29)", term))
        return choose(usual, cast(cast(term, _TEXT), dtype, strict), cast(term, dtype, strict))
    term = trimmed(term)
    if not pa.types.is_integer(dtype):
        return cast(term, dtype, strict)
    read = call(decimals.PAIR, sql_text.read_integer, term, costly=True)
    reason = f"has text that is not a number of {dtype}"
    return narrow(
        require(compute(INT64, "{0}[0]", read), compute(BOOL, "{0}[1] == 0", read), reason, strict), dtype, strict
    )


def trimmed(term: Term) -> Term:
    spaces = literal(b" \t\r\n", _TEXT)
    return call(term.type, sql_text.trim_end, call(term.type, sql_text.trim_start, term, spaces), spaces)


def _to_text(term: Term, strict: bool) -> Term:
    match term.family:
        case Family.BOOL:
            word = choose(holds(term), literal(b"TRUE", _TEXT), literal(b"FALSE", _TEXT))
            return null_if(word, negation(present(term)))
        case Family.FLOAT:
            return on_host(_TEXT, host_text.of_float, term, added_bytes=_LONGEST_NUMBER)
        case Family.DECIMAL:
            return on_host(_TEXT, host_text.of_decimal, term, added_bytes=_LONGEST_NUMBER)
        case Family.TIMESTAMP:
            term = relabel(wall_clock(term, strict), pa.timestamp(term.type.unit))
    return cast(term, _TEXT, strict)


def not_null(term: Term) -> Term:
    """It is true, or else an error."""
    return require(present(term), negation(present(term)), "has a null for a column that is NOT NULL, or is in a key")


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "cast": convert,
    "not_null": not_null,
    "require": lambda value, failed, reason: require(value, failed, reason),
}
