"""The functions of numbers."""

import math
from functools import partial

import pyarrow as pa

from streamgpu.expr.api import Expr, lit
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.types import INT64, MAX_DECIMAL_DIGITS, NUMBERS, Family, digits_of
from streamgpu.sql.functions import times
from streamgpu.sql.functions.signatures import ANY, DOUBLE, FIXED_INTEGER, FIXED_TEXT, NUMBER, SqlFunction
from streamgpu.sql.operands import Operand, operation
from streamgpu.sql.operators import arithmetic


def _in_own_type(number: Operand, result: Expr) -> Expr:
    return result if number.family is Family.INTEGER else number.of(result).cast(number.type)


def _to_places(name: str, number: Operand, places: int = 0) -> Expr:
    if number.family is Family.FLOAT:
        return operation(name, number.expr, places=places, dtype=number.type)
    whole, scale = digits_of(number.type)
    if places >= scale:
        return number.expr
    kept = max(places, 0)
    type = INT64 if number.family is Family.INTEGER else pa.decimal128(min(whole + 1 + kept, MAX_DECIMAL_DIGITS), kept)
    return operation(name, number.expr, places=places, dtype=type)


def _whole(name: str, value: Operand, unit: str | None = None) -> Expr:
    if unit is not None:
        return times.to_unit(name, value, unit)
    if value.family not in NUMBERS | {Family.NULL}:
        raise ExpressionError(f"{name.upper()} takes a number, or a time and then TO with a unit, and not {value}.")
    if value.family is Family.DECIMAL and value.type.scale > 0:
        return operation(name, value.expr, places=0, dtype=pa.decimal128(value.type.precision))
    if value.family in (Family.INTEGER, Family.DECIMAL, Family.NULL):
        return value.expr
    return _in_own_type(value, value.expr._call(name))


def _sign(number: Operand) -> Expr:
    if number.family is Family.DECIMAL and number.type.precision == number.type.scale:
        return number.expr.sign()  # Its own type does not hold 1.
    return _in_own_type(number, number.expr.sign())


FUNCTIONS = {
    "ABS": SqlFunction(lambda number: _in_own_type(number, number.expr.abs()), NUMBER),
    "SIGN": SqlFunction(_sign, NUMBER),
    "MOD": SqlFunction(partial(arithmetic, "%"), NUMBER, NUMBER),
    "FLOOR": SqlFunction(partial(_whole, "floor"), ANY, FIXED_TEXT, optional=1),
    **dict.fromkeys(("CEIL", "CEILING"), SqlFunction(partial(_whole, "ceil"), ANY, FIXED_TEXT, optional=1)),
    "ROUND": SqlFunction(partial(_to_places, "round"), NUMBER, FIXED_INTEGER, optional=1),
    "TRUNCATE": SqlFunction(partial(_to_places, "truncate"), NUMBER, FIXED_INTEGER, optional=1),
    "POWER": SqlFunction(Expr.pow, DOUBLE, DOUBLE),
    **{
        name.upper(): SqlFunction(getattr(Expr, name), DOUBLE) for name in ("sqrt", "exp", "log10", "sin", "cos", "tan")
    },
    "LN": SqlFunction(Expr.log, DOUBLE),
    "LOG": SqlFunction(lambda *given: given[-1].log(*given[:-1]), DOUBLE, DOUBLE, optional=1),
    "LOG2": SqlFunction(lambda number: number.log(2.0), DOUBLE),
    "COT": SqlFunction(lambda angle: 1.0 / angle.tan(), DOUBLE),
    **{
        name.upper(): SqlFunction(partial(operation, name), DOUBLE)
        for name in ("asin", "acos", "atan", "sinh", "cosh", "tanh")
    },
    "ATAN2": SqlFunction(partial(operation, "atan2"), DOUBLE, DOUBLE),
    "DEGREES": SqlFunction(lambda angle: angle * (180 / math.pi), DOUBLE),
    "RADIANS": SqlFunction(lambda angle: angle * (math.pi / 180), DOUBLE),
    "PI": SqlFunction(lambda: lit(math.pi)),
    "E": SqlFunction(lambda: lit(math.e)),
}
