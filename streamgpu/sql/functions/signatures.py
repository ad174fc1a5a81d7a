"""What a function takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from sqlglot import exp

from streamgpu.expr.api import Expr
from streamgpu.expr.types import BOOL, FLOAT64, INSTANTS, NUMBERS, Family, family_of
from streamgpu.sql.errors import error
from streamgpu.sql.operands import Operand, null
from streamgpu.sql.types import INT32, STRING, is_array


@dataclass(frozen=True)
class Parameter:
    """A kind of argument, and the form in which a function's builder gets it."""

    described: str
    accepts: Callable[[pa.DataType], bool]
    form: Callable[[Operand], Any]
    null_type: pa.DataType | None = None
    """The type that a bare NULL is given."""
    is_constant: bool = False


def _of(*families: Family) -> Callable[[pa.DataType], bool]:
    return lambda type: family_of(type) in families


def _expr(operand: Operand) -> Expr:
    return operand.expr


def _whole(operand: Operand) -> Operand:
    return operand


def _value(operand: Operand) -> Any:
    return operand.value


TEXT = Parameter("text", _of(Family.TEXT), _expr, STRING)
INTEGER = Parameter("an integer", _of(Family.INTEGER), _expr, INT32)
DOUBLE = Parameter("a number", _of(*NUMBERS), lambda operand: operand.cast(FLOAT64), FLOAT64)
BOOLEAN = Parameter("a BOOLEAN", _of(Family.BOOL), _expr, BOOL)
# These stay `Operand`s.
ANY = Parameter("a value", lambda type: True, _whole)
NUMBER = Parameter("a number", _of(*NUMBERS), _whole, INT32)
INSTANT = Parameter("a DATE or a TIMESTAMP", _of(*INSTANTS), _whole, pa.timestamp("ms"))
ARRAY = Parameter("an ARRAY", is_array, _whole)
MAP = Parameter("a MAP", pa.types.is_map, _whole)
# These become Python's values.
FIXED_TEXT = Parameter("text", _of(Family.TEXT), _value, is_constant=True)
FIXED_INTEGER = Parameter("an integer", _of(Family.INTEGER), _value, is_constant=True)
FIXED_BOOLEAN = Parameter("a BOOLEAN", _of(Family.BOOL), _value, is_constant=True)


class SqlFunction:
    """A built-in function. The last `optional` parameters may be left out, and the last repeats if it is `variadic`."""

    def __init__(
        self, build: Callable[..., Expr], *parameters: Parameter, optional: int = 0, variadic: bool = False
    ) -> None:
        self._build, self._parameters, self._variadic = build, parameters, variadic
        self._least = len(parameters) - optional

    def apply(self, call: exp.Expr, operands: Sequence[Operand]) -> Expr:
        name, least, most = call.name.upper(), self._least, len(self._parameters)
        if len(operands) < least or (len(operands) > most and not self._variadic):
            count = f"at least {least}" if self._variadic else str(least) if least == most else f"{least} to {most}"
            raise error(call, f"{name} takes {count} argument{'s' * (not count.endswith('1'))}, not {len(operands)}.")
        arguments = []
        for at, (node, operand) in enumerate(zip(call.expressions, operands, strict=True)):
            parameter = self._parameters[min(at, most - 1)]
            if operand.family is Family.NULL and parameter.null_type is not None:
                operand = operand.of(null(parameter.null_type))
            if not parameter.accepts(operand.type):
                raise error(node, f"{name} takes {parameter.described} here, and not {operand}.")
            if parameter.is_constant and (operand.constant is None or operand.value is None):
                raise error(node, f"{name} takes a literal or a parameter here, which is not null.")
            arguments.append(parameter.form(operand))
        return self._build(*arguments)
