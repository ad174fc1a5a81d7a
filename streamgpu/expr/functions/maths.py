"""Functions of one number."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa

from streamgpu.expr.functions import decimals
from streamgpu.expr.functions.arithmetic import negate
from streamgpu.expr.functions.casts import cast, expect
from streamgpu.expr.functions.integers import constant, unfit
from streamgpu.expr.host import casts as host_casts
from streamgpu.expr.rows import intrinsics, numbers
from streamgpu.expr.rows.decimals import CEIL, FLOOR, HALF_AWAY_FROM_ZERO, HALF_TO_EVEN
from streamgpu.expr.terms import Term, call, choose, compute, holds, literal, on_host, require_result
from streamgpu.expr.types import BOOL, FLOAT64, INT64, MAX_DECIMALS, UINT64, Family

_NUMBERS = (Family.INTEGER, Family.FLOAT, Family.DECIMAL)
_DECIMAL128_DIGITS, _DECIMAL256_DIGITS = 38, 76
_MODES_IN_ARROW = {
    FLOOR: "down",
    CEIL: "up",
    HALF_TO_EVEN: "half_to_even",
    HALF_AWAY_FROM_ZERO: "half_towards_infinity",
}


def _as_float(term: Term) -> Term:
    return cast(expect(term, _NUMBERS, FLOAT64), FLOAT64)


def _of_decimal(term: Term, name: str, **options: Any) -> Term:
    result = on_host(term.type, partial(host_casts.decimal_function, name=name, **options), term)
    return require_result(result, unfit(term.type))


def _round_decimal(term: Term, places: int, mode: int) -> Term:
    target = term.type
    if target.precision not in (_DECIMAL128_DIGITS, _DECIMAL256_DIGITS):  # 9.9 may become 10.0.
        wider = pa.decimal256 if target.precision > _DECIMAL128_DIGITS else pa.decimal128
        target = wider(target.precision + 1, target.scale)
    if decimals.is_usual(term.type):
        return decimals.rounded(term, places, mode, target)
    return _of_decimal(cast(term, target), "round", ndigits=places, round_mode=_MODES_IN_ARROW[mode])


def absolute(term: Term) -> Term:
    term = expect(term, (*_NUMBERS, Family.DURATION), INT64)
    if term.family is Family.FLOAT:
        return compute(FLOAT64, "abs({0})", term)
    if term.family is Family.DECIMAL:
        return decimals.absolute(term) if decimals.is_usual(term.type) else _of_decimal(term, "abs")
    if term.type == UINT64:
        return term
    negated = negate(term)
    return choose(holds(compute(BOOL, "{0} < 0", term)), negated, cast(term, negated.type))


def sign(term: Term) -> Term:
    term = expect(term, _NUMBERS, INT64)
    if term.family is Family.FLOAT:
        return call(FLOAT64, numbers.sign_float, term)
    if term.family is Family.DECIMAL:
        return cast(sign(_as_float(term)), INT64, strict=False)
    return call(INT64, numbers.compare_unsigned if term.type == UINT64 else numbers.compare_ints, term, constant(0))


def _whole(function: Callable[[float], float], term: Term) -> Term:
    term = expect(term, _NUMBERS, FLOAT64)
    if term.family is Family.DECIMAL:
        return _round_decimal(term, 0, FLOOR if function is intrinsics.floor else CEIL)
    return term if term.family is Family.INTEGER else call(FLOAT64, function, term)


def round_to(term: Term, decimals: int, mode: str) -> Term:
    term, to_even = expect(term, _NUMBERS, FLOAT64), mode == "half_to_even"
    if term.family is Family.DECIMAL:
        return _round_decimal(term, decimals, HALF_TO_EVEN if to_even else HALF_AWAY_FROM_ZERO)
    if term.family is Family.INTEGER:
        return term
    scale = literal(float(10 ** min(decimals, MAX_DECIMALS)), FLOAT64)
    return call(FLOAT64, numbers.round_half_to_even if to_even else numbers.round_half_away_from_zero, term, scale)


def _elementary(name: str, term: Term) -> Term:
    return compute(FLOAT64, f"math.{name}({{0}})", _as_float(term), costly=name != "sqrt")


def log(term: Term, base: Term | None = None) -> Term:
    if base is None:
        return _elementary("log", term)
    # By way of base 2, so that powers of 2 give whole numbers.
    return compute(FLOAT64, "{0} / {1}", _elementary("log2", term), _elementary("log2", base))


def is_nan(term: Term) -> Term:
    return compute(BOOL, "{0} != {0}", _as_float(term))


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "abs": absolute,
    "sign": sign,
    "floor": partial(_whole, intrinsics.floor),
    "ceil": partial(_whole, intrinsics.ceil),
    "round": round_to,
    "log": log,
    "is_nan": is_nan,
    **{name: partial(_elementary, name) for name in ("sqrt", "exp", "log10", "sin", "cos", "tan")},
}
