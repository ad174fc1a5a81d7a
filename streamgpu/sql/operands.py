"""A translated expression with its type, and the conversions between types."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import pyarrow as pa

from streamgpu.columns.types import decoded, element_type, is_list_like
from streamgpu.expr.api import Expr, lit, struct, when
from streamgpu.expr.constants import Constant, exactly
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.syntax import SQL, SyntaxNode, without_alias
from streamgpu.expr.types import INSTANTS, NUMBERS, STRINGS, TEMPORAL, Family, family_of, zone_of
from streamgpu.sql import literals
from streamgpu.sql.scope import Scope
from streamgpu.sql.types import STRING, common_type, is_array, sql_name

_PLAIN_NUMBER = re.compile(r"-?\d{1,18}(\.\d{1,18})?", re.ASCII)
_SCALARS = NUMBERS | TEMPORAL | STRINGS | {Family.BOOL}
_CASTS = (
    (NUMBERS | {Family.BOOL}, NUMBERS | {Family.BOOL}),
    ({Family.TEXT}, _SCALARS - {Family.DURATION}),
    (_SCALARS - {Family.DURATION}, {Family.TEXT}),
    (STRINGS, STRINGS),
    (INSTANTS, INSTANTS),
    ({Family.TIMESTAMP, Family.TIME}, {Family.TIME}),
    ({Family.DURATION}, {Family.DURATION}),
)
"""Pairs of the families that can be cast, and those that they can be cast to."""


def operation(name: str, *operands: Expr, **options: Any) -> Expr:
    """Apply one of the operations in `streamgpu.expr.functions.sql`."""
    return Expr(SyntaxNode(SQL + name, tuple(operand._node for operand in operands), options))


def null(type: pa.DataType) -> Expr:
    return literals.typed(None, type, "NULL")


@dataclass(frozen=True, eq=False)
class Operand:
    """An expression in its scope. Its methods raise `ExpressionError`, to which the caller adds the place."""

    expr: Expr
    scope: Scope

    @cached_property
    def type(self) -> pa.DataType:
        return decoded(self.scope.type_of(self.expr))

    @property
    def family(self) -> Family:
        return family_of(self.type)

    @property
    def zone(self) -> str:
        """The zone of the times that a function makes of it."""
        return self.scope.bindings.time_zone

    @property
    def constant(self) -> Constant | None:
        """Set if it is a literal or a parameter."""
        node = without_alias(self.expr._node)
        return node.options["constant"] if node.op == "lit" else None

    @property
    def value(self) -> Any:
        """A constant's value in Python."""
        assert self.constant is not None
        return pa.scalar(self.constant.value, self.constant.type).as_py()

    def __str__(self) -> str:
        return sql_name(self.type)

    def of(self, expr: Expr) -> Operand:
        return Operand(expr, self.scope)

    def cast(self, target: pa.DataType, strict: bool = True) -> Expr:
        """Convert as CAST does, or as TRY_CAST does if not `strict`."""
        expr, source, family = self.expr, self.family, family_of(target)
        if self.type == target:
            return expr
        if source is Family.NULL or (self.constant and self.constant.value is None):
            return null(target)
        if Family.OTHER in (source, family):
            return self._cast_nested(target, strict)
        if not any(source in sources and family in targets for sources, targets in _CASTS):
            raise self._uncastable(target)
        if (folded := self._folded(target)) is not None:
            return folded
        if source in INSTANTS and family is Family.TIMESTAMP:
            own = getattr(self.type, "tz", None)
            if bool(own) != bool(target.tz) and zone_of(self.type if own else target):  # The clock's reading stays.
                expr = expr if own else expr.cast(pa.timestamp(target.unit), strict=strict)
                expr = expr.dt.replace_time_zone(target.tz)
        elif (
            (source is Family.TEXT and family in NUMBERS)
            or (source is Family.FLOAT and family is Family.DECIMAL)
            or (family is Family.TEXT and source not in STRINGS)
        ):
            return operation("cast", expr, dtype=STRING if family is Family.TEXT else target, strict=strict)
        return expr.cast(target, strict=strict)

    def _folded(self, target: pa.DataType) -> Expr | None:
        """A constant stays one, if the type holds it exactly."""
        constant, family = self.constant, family_of(target)
        if constant and self.family is Family.TEXT and family in TEMPORAL:
            read = literals.moment(family.name, self.value)
            return None if read is None else self.of(read)._folded(target)
        if constant and self.family is Family.TEXT and family in NUMBERS and _PLAIN_NUMBER.fullmatch(self.value):
            return self.of(literals.number(self.value))._folded(target)
        if constant is None or zone_of(self.type) or zone_of(target):
            return None
        if {self.family, family} <= NUMBERS and target == pa.float64():
            return literals.typed(float(constant.value), target, constant.text)
        alike = {self.family, family} <= NUMBERS or {self.family, family} <= INSTANTS or self.family is family
        if not alike or self.family is Family.FLOAT or family is Family.FLOAT:
            return None
        value = exactly(constant.value, self.type, target)
        return None if value is None else literals.typed(value, target, constant.text)

    def _cast_nested(self, target: pa.DataType, strict: bool) -> Expr:
        if pa.types.is_struct(self.type) and pa.types.is_struct(target) and len(target) == len(self.type):
            fields = zip(self.type.names, target, strict=True)
            row = struct(*(self.of(self.expr.struct[own]).cast(to.type, strict).alias(to.name) for own, to in fields))
            return row if self.expr._node.op == "struct" else when(self.expr.is_not_null()).then(row)
        if not _is_widened(self.type, target):
            raise self._uncastable(target)
        return self.expr.cast(target, strict=strict)

    def _uncastable(self, target: pa.DataType) -> ExpressionError:
        families = self.family, family_of(target)
        hint = ""
        if families[0] in NUMBERS and families[1] in INSTANTS:
            hint = " For milliseconds since 1970, use TO_TIMESTAMP_LTZ(n, 3)."
        elif families[0] in INSTANTS and families[1] in NUMBERS:
            hint = " For seconds since 1970, use EXTRACT(EPOCH FROM t)."
        return ExpressionError(f"{self} cannot be cast to {sql_name(target)}.{hint}")


def _is_widened(source: pa.DataType, target: pa.DataType) -> bool:
    """Whether Arrow's cast of a list's elements means what SQL's does. It refuses a value that would lose a digit."""
    if pa.types.is_struct(source) and pa.types.is_struct(target):
        return source.names == target.names and all(map(_is_widened, *([f.type for f in t] for t in (source, target))))
    if is_list_like(source) and is_list_like(target) and is_array(source) == is_array(target):
        return _is_widened(element_type(source), element_type(target))
    families = {family_of(source), family_of(target)}
    alike = families <= NUMBERS or (len(families) == 1 and Family.OTHER not in families)
    return source == target or pa.types.is_null(source) or (alike and zone_of(source) == zone_of(target))


def unified(operands: Sequence[Operand], what: str) -> list[Expr]:
    """Bring values to the one type that holds them all. `what` they are is for the error."""

    def meet(one: pa.DataType, other: pa.DataType) -> pa.DataType:
        if (type := common_type(one, other)) is None:
            raise ExpressionError(f"{what} have no type in common: {sql_name(one)} and {sql_name(other)}. Use CAST.")
        return type

    type = reduce(meet, (operand.type for operand in operands))
    return [operand.cast(type) for operand in operands]


def choice(tests: Sequence[Expr], values: Sequence[Expr]) -> Expr:
    """The value of the first test that is true, or else the last value. They are of one type."""
    pairs = (each._node for pair in zip(tests, values[:-1], strict=True) for each in pair)
    return Expr(SyntaxNode("when", (*pairs, values[-1]._node)))


def null_unless(condition: Expr, value: Expr) -> Expr:
    return choice([condition], [value, lit(None)])
