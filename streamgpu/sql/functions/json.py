"""The functions that look into JSON, and those that write it."""

import json
import re

import pyarrow as pa

from streamgpu.columns.types import element_type, is_list_like
from streamgpu.expr.api import Expr, coalesce, lit, struct
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.syntax import SQL
from streamgpu.expr.types import Family
from streamgpu.sql.functions.signatures import ANY, FIXED_BOOLEAN, FIXED_TEXT, TEXT, SqlFunction
from streamgpu.sql.operands import Operand, choice, null, null_unless, operation
from streamgpu.sql.types import STRING

_STEP = r"""\.([^.\[\]*\s()?]+)|\.?\[(?:(\d{1,9})|'([^'\\]*)'|"([^"\\]*)")\]"""
_PATH = re.compile(rf"\s*(?:(lax|strict)\s+)?\$((?:{_STEP})*)\s*", re.IGNORECASE)


def _find(text: Expr, path: str) -> tuple[Expr, bool]:
    """Return the value's JSON text, or null, and whether the path is lax."""
    if not (found := _PATH.fullmatch(path)):
        raise ExpressionError(f"The path {path} is not supported. A path has keys and indices: $.a[0]['b c'].")
    steps = [int(index) if index else key + "".join(quoted) for key, index, *quoted in re.findall(_STEP, found[2])]
    return operation("json_find", text, steps=json.dumps(steps)), (found[1] or "").lower() == "lax"


def _is_container(value: Expr) -> Expr:
    return value.str.starts_with("{") | value.str.starts_with("[")


def is_json(text: Operand, kind: str) -> Expr:
    """`kind` is VALUE, SCALAR, ARRAY or OBJECT."""
    if text.family not in (Family.TEXT, Family.NULL):
        raise ExpressionError(f"IS JSON takes text, and not {text}.")
    value, _ = _find(text.cast(STRING), "$")
    tests = {"SCALAR": ~_is_container(value), "ARRAY": value.str.starts_with("["), "OBJECT": value.str.starts_with("{")}
    return tests.get(kind, value.is_not_null()).fill_null(False)


def _value(
    text: Expr, path: str, typed: Operand, empty_fails: bool, if_empty: Operand, error_fails: bool, on_error: Operand
) -> Expr:
    """Where there is no scalar, a lax path finds it empty, and a strict one has an error."""
    value, is_lax = _find(text, path)
    scalar = typed.of(operation("json_unquote", null_unless(~_is_container(value) & (value != "null"), value)))
    result, is_missing = scalar.cast(typed.type, strict=False), scalar.expr.is_null()
    has_error = result.is_null() & ~is_missing if is_lax else result.is_null()
    for happens, fails, default in [(is_missing, empty_fails, if_empty)] * is_lax + [
        (has_error, error_fails, on_error)
    ]:
        if fails:
            reason = f"finds no value of {typed} at {path}"
            result = operation("require", result, happens & text.is_not_null(), reason=reason)
        elif default.family is not Family.NULL:
            result = choice([happens & text.is_not_null()], [default.cast(typed.type), result])
    return result


def _query(text: Expr, path: str) -> Expr:
    value, _ = _find(text, path)
    return operation("json_compact", null_unless(_is_container(value), value))


def _exists(text: Expr, path: str) -> Expr:
    return null_unless(text.is_not_null(), (_find(text, path)[0] != "null").fill_null(False))


def _has_map(type: pa.DataType) -> bool:
    if pa.types.is_struct(type):
        return any(_has_map(each.type) for each in type)
    return pa.types.is_map(type) or (is_list_like(type) and _has_map(element_type(type)))


def _in_order(value: Operand) -> Expr:
    """Flink writes a row's fields in the order of their names."""
    if not pa.types.is_struct(value.type):
        return value.expr
    fields = (_in_order(value.of(value.expr.struct[name])).alias(name) for name in sorted(value.type.names))
    return null_unless(value.expr.is_not_null(), struct(*fields))


def _written(value: Operand) -> Expr:
    """Return its JSON text, which is null for a null."""
    if value.expr._node.op == f"{SQL}json":
        return value.expr
    if _has_map(value.type):
        raise ExpressionError("A MAP cannot be written as JSON here. Use JSON_OBJECT.")
    if value.family is Family.NULL:
        return null(STRING)
    return null_unless(value.expr.is_not_null(), operation("json_string", _in_order(value)))


def _container(brackets: str, keeps_nulls: bool, members: list[tuple[str, Operand]]) -> Expr:
    """Each member is what to write before a value, and the value. The result is marked, so that it can be nested."""
    values = [(start, coalesce(_written(v), lit("null")) if keeps_nulls else _written(v)) for start, v in members]
    parts = [operation("concat", lit(start), value) if start else value for start, value in values]
    inner = operation("concat_ws", lit(","), *parts) if parts else lit("")
    return operation("json", operation("concat", lit(brackets[0]), inner, lit(brackets[1])))


def _object(keeps_nulls: bool, *given: Operand) -> Expr:
    """Its keys are in order, as Flink writes them."""
    if not all(key.constant and isinstance(key.value, str) for key in given[::2]):
        raise ExpressionError("The keys of JSON_OBJECT must be literals or parameters of text.")
    members = {key.value: value for key, value in zip(given[::2], given[1::2], strict=True)}
    return _container(
        "{}", keeps_nulls, [(json.dumps(k, ensure_ascii=False) + ":", members[k]) for k in sorted(members)]
    )


FUNCTIONS = {
    "JSON_VALUE": SqlFunction(_value, TEXT, FIXED_TEXT, ANY, FIXED_BOOLEAN, ANY, FIXED_BOOLEAN, ANY),
    "JSON_QUERY": SqlFunction(_query, TEXT, FIXED_TEXT),
    "JSON_EXISTS": SqlFunction(_exists, TEXT, FIXED_TEXT),
    "JSON_STRING": SqlFunction(_written, ANY),
    "JSON_OBJECT": SqlFunction(_object, FIXED_BOOLEAN, ANY, optional=1, variadic=True),
    "JSON_ARRAY": SqlFunction(
        lambda keeps_nulls, *values: _container("[]", keeps_nulls, [("", value) for value in values]),
        FIXED_BOOLEAN,
        ANY,
        optional=1,
        variadic=True,
    ),
}
