"""Translates a scalar expression. A node that has no case here is refused."""

import math
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

import pyarrow as pa
from sqlglot import exp

from streamgpu.expr.api import Expr, col, lit, struct
from streamgpu.expr.constants import constant_of
from streamgpu.expr.syntax import SyntaxNode
from streamgpu.expr.types import BOOL, INT64, NUMBERS, SECOND_NS, Family, tick_ns
from streamgpu.sql import functions, literals, operators, types
from streamgpu.sql.errors import error, only, place_of, pointing_at, unsupported
from streamgpu.sql.functions import collections, json
from streamgpu.sql.grammar import SqlType, TypedLiteral
from streamgpu.sql.operands import Operand, choice, null, operation, unified
from streamgpu.sql.scope import PROCTIME, Scope, lookup
from streamgpu.sql.types import common_type

__all__ = ["coerce", "common_type", "compare", "condition", "constant", "divide", "translate"]

_Symbols = dict[type[exp.Expr], str]
_COMPARISONS: _Symbols = {exp.EQ: "==", exp.NEQ: "!=", exp.LT: "<", exp.LTE: "<=", exp.GT: ">", exp.GTE: ">="}
_ARITHMETIC: _Symbols = {exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/", exp.Mod: "%"}
_CLOCK_WORDS: _Symbols = {exp.CurrentDate: "CURRENT_DATE", exp.CurrentTime: "CURRENT_TIME", exp.CurrentTimestamp: "NOW"}
_CLOCKS = {
    **dict.fromkeys(("NOW", "CURRENT_TIMESTAMP", "CURRENT_ROW_TIMESTAMP")),
    **dict.fromkeys(("CURRENT_TIME", "LOCALTIME"), pa.time32("s")),
    "LOCALTIMESTAMP": pa.timestamp("ms"),
    "CURRENT_DATE": pa.date32(),
}
"""The readings of processing time, each with its type if that is not an instant's."""
_LONGEST_CHAR = 1 << 16


def translate(node: exp.Expr, scope: Scope) -> Expr:
    """Return the expression, which is known to fit the scope's columns. `scope.type_of` gives its type."""
    return _translated(node, scope).expr


def condition(node: exp.Expr, scope: Scope) -> Expr:
    operand = _operand(node, scope)
    if operand.family not in (Family.BOOL, Family.NULL):
        raise error(node, f"A condition must be a BOOLEAN, and this is {operand}.")
    return operand.cast(BOOL)


def compare(op: str, left: Expr, right: Expr, scope: Scope) -> Expr:
    """`op` is one of Python's, such as "=="."""
    return operators.compare(op, Operand(left, scope), Operand(right, scope))


def divide(left: Expr, right: Expr, scope: Scope) -> Expr:
    """SQL's `/`. An integer or a decimal divided by zero is an error."""
    return operators.arithmetic("/", Operand(left, scope), Operand(right, scope))


def coerce(expr: Expr, type: pa.DataType, scope: Scope) -> Expr:
    """Convert as CAST does."""
    return Operand(expr, scope).cast(type)


def constant(node: exp.Expr, scope: Scope) -> Any:
    """Return the value of a literal or a parameter. An interval is a timedelta."""
    operand = _operand(node, replace(scope, special=None))
    if operand.constant is None:
        raise error(node, "This must be a literal or a parameter.")
    return operand.value


def _operand(node: exp.Expr, scope: Scope) -> Operand:
    return _local(_translated(node, scope))


def _local(operand: Operand) -> Operand:
    """Processing time is a column in UTC, which gets the time zone only where something is computed from it."""
    is_clock = operand.expr._node.op == "col" and operand.expr._node.options["name"] == PROCTIME
    return (
        operand.of(operand.expr.dt.convert_time_zone(operand.zone)) if is_clock and operand.zone != "UTC" else operand
    )


def _clock(name: str, scope: Scope) -> Expr:
    now, type = _local(Operand(col(PROCTIME), scope)), _CLOCKS[name]
    return now.expr if type is None else now.cast(type)


def _translated(node: exp.Expr, scope: Scope) -> Operand:
    with pointing_at(node):
        special = scope.special(node, scope) if scope.special else None
        try:
            operand = Operand(_scalar(node, scope) if special is None else special, scope)
        except RecursionError:
            if node.parent is not None and type(node.parent) is type(node):
                raise
            raise error(node, "This expression is nested too deeply.") from None
        _ = operand.type
        return operand


def _sides(node: exp.Expr, scope: Scope, *others: str) -> tuple[Operand, Operand]:
    only(node, "this", "expression", *others)
    return _operand(node.this, scope), _operand(node.expression, scope)


def _scalar(node: exp.Expr, scope: Scope) -> Expr:
    if type(node) in _COMPARISONS:
        return operators.compare(_COMPARISONS[type(node)], *_sides(node, scope))
    if type(node) in _ARITHMETIC:
        return _arithmetic(node, scope)
    if type(node) in _RULES:
        return _RULES[type(node)](node, scope)
    if type(node) in _CLOCK_WORDS:
        only(node)
        return _clock(_CLOCK_WORDS[type(node)], scope)
    raise unsupported(node, "ILIKE", "Use LOWER(text) LIKE.") if isinstance(node, exp.ILike) else unsupported(node)


# Values


def _column(node: exp.Column, scope: Scope) -> Expr:
    """A few functions need no parentheses, unless a column has the name."""
    name = "" if node.table or node.this.args.get("quoted") else node.name.upper()
    if name in ("PI", "LOCALTIME", "LOCALTIMESTAMP") and all(each.name.upper() != name for each in scope.fields):
        return lit(math.pi) if name == "PI" else _clock(name, scope)
    return scope.column(node)


def _parameter(node: exp.Placeholder, scope: Scope) -> Expr:
    if "parameter" not in node.meta:
        raise error(node, "This parameter has no value.")
    value = scope.bindings.parameters[node.meta["parameter"]]
    return Expr(SyntaxNode("lit", options={"constant": constant_of(value)}))


def _bytes(node: exp.HexString, scope: Scope) -> Expr:
    text, start, _ = place_of(node)
    if len(node.this) % 2 or text.text[start] == "0":  # sqlglot reads 0x10 as bytes too.
        raise error(node, "Write bytes as x'0aff', with two hexadecimal digits for each. A number is in decimal.")
    return lit(bytes.fromhex(node.this))


def _interval(node: exp.Interval, scope: Scope) -> Expr:
    length = literals.interval(node.this.name, node.text("unit"))
    if not isinstance(length, timedelta):
        raise error(node, "Months and years vary in length, so this interval can only be added to a time.")
    return lit(length)


def _row(node: exp.Tuple, scope: Scope) -> Expr:
    only(node, "expressions")
    return struct(*(translate(item, scope).alias(f"EXPR${at}") for at, item in enumerate(node.expressions)))


def _element(node: exp.Bracket, scope: Scope) -> Expr:
    only(node, "this", "expressions")
    if len(node.expressions) != 1:
        raise error(node, "Give one index or key between the brackets.")
    return collections.element_at(_operand(node.this, scope), _operand(node.expressions[0], scope))


def _field(node: exp.Dot, scope: Scope) -> Expr:
    if not isinstance(node.expression, exp.Identifier):
        raise unsupported(node.expression, "A qualified function, or * after an expression,")
    return scope.field_of(translate(node.this, scope), node.expression)


def _cast(node: exp.Cast, scope: Scope) -> Expr:
    only(node, "this", "to")
    if not isinstance(to := node.args["to"], SqlType):
        raise unsupported(node, "::", "Write CAST(value AS type).")
    target = types.arrow_type(to, scope.bindings.time_zone)
    value = _operand(node.this, scope).cast(target, strict=not isinstance(node, exp.TryCast))
    name, sizes = types.name_of(to), to.args.get("sizes")
    if name == "CHAR":
        if (length := (sizes or [1])[0]) > _LONGEST_CHAR:
            raise error(to, f"A CHAR has at most {_LONGEST_CHAR:,} characters. Use VARCHAR.")
        return operation("concat", value, lit(" " * length)).str.slice(0, length)
    if name == "VARCHAR" and sizes:
        return value.str.slice(0, sizes[0])
    if name in ("BINARY", "VARBINARY") and (sizes or name == "BINARY"):
        raise unsupported(to, f"A cast to a {name} of some length", "Use BYTES.")
    if name.startswith("TIME") and (step := SECOND_NS // tick_ns(target) // 10 ** types.places_of(to)) > 1:
        ticks: Expr = value.cast(INT64) // step * step
        return ticks.cast(target)
    return value


# Operators


def _arithmetic(node: exp.Expr, scope: Scope) -> Expr:
    op = _ARITHMETIC[type(node)]
    if op in "+-" and _has_months(node.expression):
        months = _months(node.expression, scope)
        return operators.months_later(_operand(node.this, scope), months if op == "+" else -months)
    if op == "+" and _has_months(node.this):
        return operators.months_later(_operand(node.expression, scope), _months(node.this, scope))
    return operators.arithmetic(op, *_sides(node, scope))


def _has_months(node: exp.Expr) -> bool:
    """Whether it is an interval of months or years. No type holds one, so it is known by its syntax."""
    if isinstance(node, exp.Interval):
        return node.text("unit").split()[0] in literals.MONTHS
    return isinstance(node, exp.Paren | exp.Neg | exp.Mul) and any(map(_has_months, node.iter_expressions()))


def _months(node: exp.Expr, scope: Scope) -> Expr:
    if isinstance(node, exp.Interval):
        with pointing_at(node):
            return lit(literals.interval(node.this.name, node.text("unit")))
    if not isinstance(node, exp.Mul):
        return -_months(node.this, scope) if isinstance(node, exp.Neg) else _months(node.this, scope)
    months, count = (node.this, node.expression) if _has_months(node.this) else (node.expression, node.this)
    if (factor := _operand(count, scope)).family is not Family.INTEGER:
        raise error(count, f"An interval of months can be multiplied by an integer, and not by {factor}.")
    return _months(months, scope) * factor.expr


def _negative(node: exp.Neg, scope: Scope) -> Expr:
    if isinstance(node.this, exp.Literal) and not node.this.is_string:
        return literals.number(f"-{node.this.name}")
    operand = _operand(node.this, scope)
    if operand.family is Family.DURATION:
        return lit(-operand.value) if operand.constant and operand.value else -operand.expr
    if operand.family not in NUMBERS | {Family.NULL}:
        raise error(node, f"- is not defined for {operand}.")
    return (-operand.expr).cast(operand.type) if operand.type == pa.float32() else -operand.expr


def _connective(node: exp.Expr, scope: Scope) -> Expr:
    """A chain of hundreds of ORs is one deep tree, so it is followed with no recursion."""
    kind, tests = type(node), []
    while True:
        tests.append(condition(node.expression, scope))
        node = node.this
        if type(node) is not kind or (scope.special and scope.special(node, scope) is not None):
            break
    return (operators.all_of if kind is exp.And else operators.any_of)([condition(node, scope), *reversed(tests)])


def _is(node: exp.Is, scope: Scope) -> Expr:
    only(node, "this", "expression", "negate")
    match node.expression:
        case exp.Null():
            result = translate(node.this, scope).is_null()
        case exp.Boolean(this=wanted):
            test = condition(node.this, scope)
            result = (test if wanted else ~test).fill_null(False)
        case exp.JSON():
            only(node.expression, "this")
            result = json.is_json(_operand(node.this, scope), node.expression.name or "VALUE")
        case _:
            raise error(node.expression, "IS takes NULL, TRUE, FALSE, UNKNOWN, JSON or DISTINCT FROM.")
    return ~result if node.args.get("negate") else result


def _between(node: exp.Between, scope: Scope) -> Expr:
    only(node, "this", "low", "high", "symmetric")
    value, low, high = (_operand(node.args[name], scope) for name in ("this", "low", "high"))
    orders = [(low, high), (high, low)] if node.args.get("symmetric") else [(low, high)]
    return operators.any_of([operators.compare(">=", value, a) & operators.compare("<=", value, b) for a, b in orders])


def _in(node: exp.In, scope: Scope) -> Expr:
    only(node, "this", "expressions")
    if not node.expressions:
        raise error(node, "IN needs at least one value.")
    return operators.is_among(_operand(node.this, scope), [_operand(each, scope) for each in node.expressions])


def _matching(node: exp.Expr, scope: Scope) -> Expr:
    escape = ""
    if isinstance(node, exp.Escape):
        escape = constant(node.expression, scope)
        if not (isinstance(escape, str) and len(escape) == 1 and escape.isascii()):
            raise error(node.expression, "ESCAPE takes one ASCII character.")
        node = node.this
    if type(node) not in (exp.Like, exp.SimilarTo):
        raise unsupported(node)
    result = (operators.like if isinstance(node, exp.Like) else operators.similar)(
        *_sides(node, scope, "negate"), escape
    )
    return ~result if node.args.get("negate") else result


def _case(node: exp.Case, scope: Scope) -> Expr:
    subject, tests = _operand(node.this, scope) if node.this else None, []
    for branch in node.args["ifs"]:
        if subject is None:
            tests.append(condition(branch.this, scope))
            continue
        options = [_operand(each, scope) for each in branch.this.expressions]
        with pointing_at(branch.this):
            tests.append(operators.any_of([operators.compare("==", subject, option) for option in options]))
    values = [_operand(branch.args["true"], scope) for branch in node.args["ifs"]]
    values.append(_operand(node.args["default"], scope) if node.args.get("default") else Operand(lit(None), scope))
    return choice(tests, unified(values, "The results of this CASE"))


def _call(node: exp.Anonymous, scope: Scope) -> Expr:
    """A user's function comes before a built-in one of its name, as a temporary system function does in Flink."""
    only(node, "this", "expressions")
    own = lookup(node.name, scope.bindings.functions)
    if own is None and node.name.upper() in _CLOCKS:
        only(node, "this")
        return _clock(node.name.upper(), scope)
    function = functions.find(node, scope.bindings.functions) if own is None else None
    operands = [_operand(argument, scope) for argument in node.expressions]
    if function is not None:
        return function.apply(node, operands)
    assert own is not None
    result = own(*(operand.expr for operand in operands))
    if not isinstance(result, Expr):
        raise error(node, f"{node.name} must be a @sg.udf, or a function that makes an expression of expressions.")
    return result


def _joined(node: exp.DPipe, scope: Scope) -> Expr:
    """Another type than text is cast to it."""
    return operation("concat", *(side.cast(types.STRING) for side in _sides(node, scope, "safe")))


_RULES: dict[type[exp.Expr], Callable[[Any, Scope], Expr]] = {
    exp.Column: _column,
    exp.Paren: lambda node, scope: translate(node.this, scope),
    exp.Literal: lambda node, scope: lit(node.this) if node.is_string else literals.number(node.this),
    exp.Boolean: lambda node, scope: lit(node.this),
    exp.Null: lambda node, scope: null(pa.null()),
    exp.HexString: _bytes,
    TypedLiteral: lambda node, scope: literals.time_literal(node.args["kind"], node.this),
    exp.Interval: _interval,
    exp.Placeholder: _parameter,
    exp.Tuple: _row,
    exp.Bracket: _element,
    exp.Dot: _field,
    exp.Cast: _cast,
    exp.TryCast: _cast,
    exp.Neg: _negative,
    exp.DPipe: _joined,
    exp.And: _connective,
    exp.Or: _connective,
    exp.Not: lambda node, scope: ~condition(node.this, scope),
    exp.Is: _is,
    exp.NullSafeEQ: lambda node, scope: operators.is_same(*_sides(node, scope)),
    exp.NullSafeNEQ: lambda node, scope: ~operators.is_same(*_sides(node, scope)),
    exp.Between: _between,
    exp.In: _in,
    exp.Like: _matching,
    exp.SimilarTo: _matching,
    exp.Escape: _matching,
    exp.Case: _case,
    exp.Anonymous: _call,
}
