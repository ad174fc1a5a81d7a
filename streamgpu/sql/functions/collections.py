"""The functions of arrays, maps and rows."""

import pyarrow as pa

from streamgpu.columns.types import element_type
from streamgpu.expr.api import Expr, lit, struct
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.types import Family, family_of
from streamgpu.sql.functions.signatures import ANY, ARRAY, FIXED_BOOLEAN, FIXED_TEXT, INTEGER, MAP, SqlFunction
from streamgpu.sql.operands import Operand, choice, null_unless, operation, unified
from streamgpu.sql.types import common_type, is_array


def element_at(container: Operand, key: Operand) -> Expr:
    """An array counts from 1. It is null where there is no such element."""
    if pa.types.is_map(container.type):
        return container.expr.map.get(key.expr)
    if not is_array(container.type) or key.family is not Family.INTEGER:
        raise ExpressionError(f"[] takes an ARRAY and an integer, or a MAP and a key, and not {container} and {key}.")
    if key.constant is None or key.value is None:
        return container.expr.list.get(null_unless(key.expr >= 1, key.expr - 1), null_on_oob=True)
    if key.value < 1:
        raise ExpressionError("The first element of an ARRAY is number 1.")
    return container.expr.list.get(key.value - 1, null_on_oob=True)


def _typed(values: tuple[Operand, ...], what: str) -> list[Expr]:
    if all(value.family is Family.NULL for value in values):
        raise ExpressionError(f"{what} have no type. Write CAST(NULL AS type).")
    return unified(values, what)


def _map(*given: Operand) -> Expr:
    """Of two equal keys, the last has the value."""
    if len(given) % 2 or not all(key.constant and key.value is not None for key in given[::2]):
        raise ExpressionError("MAP takes keys and values by turns, and each key must be a literal or a parameter.")
    keys, values = _typed(given[::2], "The keys"), _typed(given[1::2], "The values")
    entries = {written.value: pair for written, *pair in zip(given[::2], keys, values, strict=True)}
    return operation("map", *(each for pair in entries.values() for each in pair))


def _cardinality(container: Operand) -> Expr:
    if not (pa.types.is_map(container.type) or is_array(container.type)):
        raise ExpressionError(f"CARDINALITY takes an ARRAY or a MAP, and not {container}.")
    return container.expr.list.len() if is_array(container.type) else container.expr.map.len()


def _only_element(array: Operand) -> Expr:
    return operation("require", array.expr.list.first(), array.expr.list.len() > 1, reason="has several elements")


def _with_item(array: Operand, item: Operand) -> tuple[Expr, Expr]:
    """Bring an array's elements and a value to one type."""
    if (type := common_type(element_type(array.type), item.type)) is None:
        raise ExpressionError(f"{array} cannot have an element of {item}.")
    return array.cast(pa.list_(type)), item.cast(type)


def _position(array: Operand, item: Operand) -> Expr:
    if family_of(element_type(array.type)) is Family.OTHER:
        raise ExpressionError(f"ARRAY_POSITION does not take {array}.")
    return operation("array_position", *_with_item(array, item))


def _extended(array: Operand, item: Operand, at_end: bool) -> Expr:
    elements, value = _with_item(array, item)
    parts = elements, operation("array", value)
    return operation("array_concat", *parts if at_end else parts[::-1])


def _concat(*arrays: Operand) -> Expr:
    plain = [array.of(array.cast(pa.list_(element_type(array.type)))) for array in arrays]
    return operation("array_concat", *unified(plain, "The arrays"))


def _sort(array: Operand, ascending: bool = True, nulls_first: bool | None = None) -> Expr:
    return array.expr.list.sort(
        descending=not ascending, nulls_last=not (ascending if nulls_first is None else nulls_first)
    )


def _slice(array: Operand, start: Expr, end: Expr | None = None) -> Expr:
    """Both ends are included. A negative one counts from the back, and 0 means 1."""
    length = array.expr.list.len()

    def place(given: Expr) -> Expr:
        return choice([given < 0, given == 0], [given + length + 1, lit(1), given + 0])

    first = place(start)
    first = choice([first < 1], [lit(1), first])
    return array.expr.list.slice(first - 1, None if end is None else place(end) - first + 1)


FUNCTIONS = {
    "ARRAY": SqlFunction(lambda *values: operation("array", *_typed(values, "The elements")), ANY, variadic=True),
    "MAP": SqlFunction(_map, ANY, ANY, variadic=True),
    "ROW": SqlFunction(
        lambda *values: struct(*(v.expr.alias(f"EXPR${at}") for at, v in enumerate(values))), ANY, variadic=True
    ),
    "CARDINALITY": SqlFunction(_cardinality, ANY),
    "ELEMENT": SqlFunction(_only_element, ARRAY),
    "ARRAY_CONTAINS": SqlFunction(lambda array, item: array.expr.list.contains(item.expr), ARRAY, ANY),
    "ARRAY_POSITION": SqlFunction(_position, ARRAY, ANY),
    "ARRAY_DISTINCT": SqlFunction(lambda array: array.expr.list.unique(), ARRAY),
    "ARRAY_REVERSE": SqlFunction(lambda array: array.expr.list.reverse(), ARRAY),
    "ARRAY_SORT": SqlFunction(_sort, ARRAY, FIXED_BOOLEAN, FIXED_BOOLEAN, optional=2),
    "ARRAY_MIN": SqlFunction(lambda array: array.expr.list.min(), ARRAY),
    "ARRAY_MAX": SqlFunction(lambda array: array.expr.list.max(), ARRAY),
    "ARRAY_JOIN": SqlFunction(lambda array, separator: array.expr.list.join(separator), ARRAY, FIXED_TEXT),
    "ARRAY_SLICE": SqlFunction(_slice, ARRAY, INTEGER, INTEGER, optional=1),
    "ARRAY_CONCAT": SqlFunction(_concat, ARRAY, variadic=True),
    "ARRAY_APPEND": SqlFunction(lambda array, item: _extended(array, item, at_end=True), ARRAY, ANY),
    "ARRAY_PREPEND": SqlFunction(lambda array, item: _extended(array, item, at_end=False), ARRAY, ANY),
    "ARRAY_UNION": SqlFunction(lambda *arrays: _concat(*arrays).list.unique(), ARRAY, ARRAY),
    "MAP_KEYS": SqlFunction(lambda entries: entries.expr.map.keys(), MAP),
    "MAP_VALUES": SqlFunction(lambda entries: entries.expr.map.values(), MAP),
}
