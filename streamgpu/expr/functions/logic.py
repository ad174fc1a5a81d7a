"""Three-valued logic, bitwise operators, nulls and choices."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa

from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.functions.casts import cast, cast_beside, decode, expect, unify
from streamgpu.expr.syntax import describe, walk
from streamgpu.expr.terms import Form, Term, choose, compute, holds, negation, only_where, present
from streamgpu.expr.types import BOOL, INT64, UINT64, Family, bounds
from streamgpu.kernels.lang import signed

_CONNECTIVES = (Form.AND, Form.OR)


def as_condition(root: Term) -> Term:
    """Whether a boolean is true. Null is as good as false here, so a null side of an & also excuses the other."""
    if root.family not in (Family.BOOL, Family.NULL):
        what = f"`{describe(root.source)}`" if root.source else "this one"
        raise ExpressionError(f"A condition must be a boolean, but {what} is {root.type}.")
    conditions: dict[Term, Term] = {}
    for term in walk([root], lambda term: term.args if term.op in _CONNECTIVES else ()):
        if term.op in _CONNECTIVES:
            conditions[term] = Term(BOOL, term.op, tuple(conditions[arg] for arg in term.args))
        else:
            conditions[term] = holds(cast(decode(term), BOOL))
    return conditions[root]


def connect(op: str, left: Term, right: Term) -> Term:
    families = {left.family, right.family} - {Family.NULL}
    if families <= {Family.BOOL}:
        args = cast(left, BOOL), cast(right, BOOL)
        return compute(BOOL, "{0} ^ {1}", *args) if op == "^" else Term(BOOL, Form.AND if op == "&" else Form.OR, args)
    if families == {Family.INTEGER}:
        type = UINT64 if UINT64 in (left.type, right.type) else INT64
        return compute(type, f"{{0}} {op} {{1}}", cast_beside(left, type, right), cast_beside(right, type, left))
    raise ExpressionError(
        f"{op} needs two booleans or two integers, not {left.type} and {right.type}. It binds tighter than a "
        f"comparison, so write (a > 1) {op} (b < 2)"
    )


def invert(term: Term) -> Term:
    term = expect(term, (Family.BOOL, Family.INTEGER), BOOL)
    if term.family is Family.BOOL:
        return negation(term)
    if pa.types.is_unsigned_integer(term.type):
        return compute(term.type, f"{{0}} ^ {signed(bounds(term.type)[1])}", term)
    return compute(INT64, "~{0}", term)


def when(*args: Term) -> Term:
    """The arguments are each condition and its value, and last the value for when none is true."""
    *values, result = unify([*args[1::2], args[-1]])
    branches, untaken = [], compute(BOOL, "True")
    for test, value in zip(args[:-1:2], values, strict=True):
        condition = only_where(as_condition(test), untaken)
        branches.append((condition, only_where(value, compute(BOOL, "{0} & {1}", untaken, condition))))
        untaken = compute(BOOL, "{0} & (not {1})", untaken, condition)
    result = only_where(result, untaken)
    for condition, value in reversed(branches):
        result = choose(condition, value, result)
    return result


def coalesce(*args: Term) -> Term:
    *values, result = unify(args)
    for value in reversed(values):
        result = choose(present(value), value, result)
    return result


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "invert": invert,
    "when": when,
    "coalesce": coalesce,
    "fill_null": coalesce,
    "is_not_null": present,
    "is_null": lambda term: negation(present(term)),
    **{op: partial(connect, op) for op in "&|^"},
}
