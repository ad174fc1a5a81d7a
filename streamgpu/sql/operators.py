"""Comparison, arithmetic and pattern matching, with SQL's conversions."""

import operator
import re
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from functools import reduce

import pyarrow as pa

from streamgpu.expr.api import Expr, lit
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.syntax import SyntaxNode
from streamgpu.expr.types import BOOL, FLOAT64, INSTANTS, NUMBERS, TEMPORAL, Family, are_comparable, zone_of
from streamgpu.sql import literals
from streamgpu.sql.operands import Operand, null, operation, unified
from streamgpu.sql.types import INT32, STRING, arithmetic_type

_PYTHON: dict[str, Callable[[Expr, Expr], Expr]] = {"+": operator.add, "-": operator.sub, "*": operator.mul}
_DAY = timedelta(days=1)


def any_of(tests: Iterable[Expr]) -> Expr:
    return reduce(operator.or_, tests)


def all_of(tests: Iterable[Expr]) -> Expr:
    return reduce(operator.and_, tests)


def compare(op: str, left: Operand, right: Operand) -> Expr:
    """`op` is one of Python's."""
    if pa.types.is_struct(left.type) and pa.types.is_struct(right.type) and len(left.type) == len(right.type):
        return _compare_rows(op, _fields(left), _fields(right))
    left, right = _beside(left, right), _beside(right, left)
    sides = [left.expr, right.expr]
    if Family.NULL in (left.family, right.family):
        return null(BOOL)
    if not are_comparable(left.family, right.family):
        raise ExpressionError(f"{left} cannot be compared with {right}. Use CAST.")
    if left.family is Family.OTHER:
        if op not in ("==", "!="):
            raise ExpressionError(f"Values of {left} have no order.")
        sides = unified([left, right], "The two sides")
    return sides[0]._call(op, sides[1])


def _beside(operand: Operand, other: Operand) -> Operand:
    """Convert what would otherwise not compare as SQL has it. The engine compares numbers and times exactly."""
    if operand.family is Family.TEXT and other.family in TEMPORAL - {Family.DURATION}:
        read = literals.moment(other.family.name, operand.value or "") if operand.constant else None
        operand = operand.of(operand.cast(other.type) if read is None else read)
    if operand.family in INSTANTS and not getattr(operand.type, "tz", None) and zone_of(other.type):
        return operand.of(operand.cast(pa.timestamp(getattr(operand.type, "unit", "s"), other.type.tz)))
    if operand.family is Family.DECIMAL and other.family is Family.FLOAT:
        return operand.of(operand.cast(FLOAT64))
    return operand


def _fields(row: Operand) -> list[Operand]:
    if row.expr._node.op == "struct":  # It need not be built.
        return [row.of(Expr(field.args[0] if field.op == "alias" else field)) for field in row.expr._node.args]
    return [row.of(row.expr.struct[name]) for name in row.type.names]


def _compare_rows(op: str, left: Sequence[Operand], right: Sequence[Operand]) -> Expr:
    pairs = list(zip(left, right, strict=True))
    if op in ("==", "!="):
        return (all_of if op == "==" else any_of)([compare(op, *pair) for pair in pairs])
    result = compare(op, *pairs.pop())
    for pair in reversed(pairs):
        result = compare(op[0], *pair) | (compare("==", *pair) & result)
    return result


def is_same(left: Operand, right: Operand) -> Expr:
    """IS NOT DISTINCT FROM."""
    if pa.types.is_struct(left.type) and pa.types.is_struct(right.type) and len(left.type) == len(right.type):
        fields = all_of(list(map(is_same, _fields(left), _fields(right))))
        return fields & (left.expr.is_null() == right.expr.is_null())
    return compare("==", left, right).fill_null(left.expr.is_null() & right.expr.is_null())


def is_among(value: Operand, options: Sequence[Operand]) -> Expr:
    """IN. The constants are looked up as one set."""
    members, tests = [], []
    for option in (_beside(option, value) for option in options):
        constant = option.constant
        is_plain = option.family is not Family.OTHER and are_comparable(value.family, option.family)
        if constant and constant.value is not None and is_plain and _beside(value, option) is value:
            members.append(constant)
        else:
            tests.append(compare("==", value, option))
    if members:
        tests.insert(0, Expr(SyntaxNode("is_in", (value.expr._node,), {"values": tuple(members)})))
    return any_of(tests)


def arithmetic(op: str, left: Operand, right: Operand) -> Expr:
    left, right = _typed_null(left, right), _typed_null(right, left)
    families = left.family, right.family
    if set(families) <= NUMBERS:
        type = arithmetic_type(op, left.type, right.type)
        if pa.types.is_floating(type):
            left, right = left.of(left.cast(type)), right.of(right.cast(type))
        if op not in _PYTHON or pa.types.is_decimal(type):
            return operation(op, left.expr, right.expr, dtype=type)
        result = _PYTHON[op](left.expr, right.expr)
        return result.cast(type) if type == pa.float32() else result
    if left.family in TEMPORAL and right.family is Family.DURATION and op in "+-":
        return shifted(op, left, right)
    if left.family is Family.DURATION and right.family in TEMPORAL and op == "+":
        return shifted(op, right, left)
    if left.family is Family.DURATION and right.family in NUMBERS and op in "*/":
        return _scaled(op, left, right)
    if left.family in NUMBERS and right.family is Family.DURATION and op == "*":
        return _scaled(op, right, left)
    hint = " Use TIMESTAMPDIFF." * (set(families) <= INSTANTS) + " To join text, use ||." * (Family.TEXT in families)
    raise ExpressionError(f"{op} is not defined for {left} and {right}.{hint}")


def _typed_null(operand: Operand, other: Operand) -> Operand:
    if operand.family is not Family.NULL:
        return operand
    return operand.of(null(pa.duration("s") if other.family in TEMPORAL - {Family.DURATION} else INT32))


def _scaled(op: str, interval: Operand, number: Operand) -> Expr:
    if op == "*" and interval.constant and number.constant and isinstance(number.value, int) and interval.value:
        try:
            return lit(interval.value * number.value)
        except OverflowError:
            raise ExpressionError("This interval is too long.") from None
    factor = number.expr if op == "*" and number.family is Family.INTEGER else number.cast(FLOAT64)
    return interval.expr * factor if op == "*" else interval.expr / factor


def shifted(op: str, time: Operand, interval: Operand) -> Expr:
    """Move a time, or add intervals. A date takes only an interval's whole days."""
    if time.family in (Family.TIMESTAMP, Family.DURATION):
        if interval.constant is None and time.family is Family.TIMESTAMP and time.type.unit in ("s", "ms"):
            # Flink's intervals are in milliseconds, so a TIMESTAMP(3) stays one.
            return _PYTHON[op](time.expr, interval.expr.cast(pa.duration("ms")))
        return _PYTHON[op](time.expr, interval.expr)
    if time.type == pa.date32() and time.constant and interval.constant and time.value and interval.value:
        days = time.constant.value + int(interval.value / _DAY) * (1 if op == "+" else -1)
        return literals.typed(days, time.type, f"{time.expr} {op} {interval.expr}")
    return operation("add_interval", time.expr, interval.expr if op == "+" else -interval.expr)


def months_later(time: Operand, months: Expr) -> Expr:
    if time.family not in INSTANTS:
        raise ExpressionError(f"Months and years can be added to a DATE or a TIMESTAMP, and not to {time}.")
    return operation("add_months", time.expr, months)


def like(text: Operand, pattern: Operand, escape: str) -> Expr:
    """A constant pattern with % only at its ends needs no search of the pattern."""
    subject, symbols = _texts("LIKE", text, pattern)
    if pattern.constant and pattern.value is not None:
        tokens = _tokens(pattern.value, escape, "%_")
        inner = tokens[tokens[:1] == ["%"] : len(tokens) - (tokens[1:][-1:] == ["%"])]
        if not {"%", "_"} & set(inner):
            plain = "".join(token[-1] for token in inner)
            match tokens[:1] == ["%"], tokens[1:][-1:] == ["%"]:
                case True, True:
                    return subject.str.contains(plain, literal=True)
                case True, False:
                    return subject.str.ends_with(plain)
                case False, True:
                    return subject.str.starts_with(plain)
            return subject == plain
    return operation("like", subject, symbols, escape=escape)


def similar(text: Operand, pattern: Operand, escape: str) -> Expr:
    """SIMILAR TO is a regular expression of the whole text, with LIKE's two symbols."""
    subject, _ = _texts("SIMILAR TO", text, pattern)
    if not pattern.constant or pattern.value is None:
        raise ExpressionError("The pattern of SIMILAR TO must be a literal or a parameter.")
    pieces, in_class = [], False
    for token in _tokens(pattern.value, escape, "%_[]()|^-+*?{}"):
        in_class = token == "[" or (in_class and token != "]")
        plain = len(token) > 1 or token in "\\$" or (token == "^" and not in_class)
        pieces.append(re.escape(token[-1]) if plain else token if in_class else {"%": ".*", "_": "."}.get(token, token))
    return subject.str.contains(f"^(?s:{''.join(pieces)})$")


def _texts(what: str, *operands: Operand) -> list[Expr]:
    for operand in operands:
        if operand.family not in (Family.TEXT, Family.NULL):
            raise ExpressionError(f"{what} takes text, and not {operand}. Use CAST.")
    return [operand.expr if operand.family is Family.TEXT else null(STRING) for operand in operands]


def _tokens(pattern: str, escape: str, symbols: str) -> list[str]:
    """Return each character, together with any escape before it."""
    tokens: list[str] = re.findall(f"{re.escape(escape)}.?|." if escape else ".", pattern, re.DOTALL)
    for token in tokens:
        if escape and token[0] == escape and (len(token) == 1 or token[1] not in symbols + escape):
            raise ExpressionError(f"In this pattern, {escape} must be followed by one of {' '.join(symbols + escape)}")
    return tokens
