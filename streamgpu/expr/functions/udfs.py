"""A call of a user's function, which `streamgpu.expr.udf` has put in the kernel language."""

import pyarrow as pa

from streamgpu.expr.codegen import ROW_SHIFT
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.functions.casts import cast
from streamgpu.expr.rows.python import none_failed_before
from streamgpu.expr.terms import Compute, Literal, Require, Term, choose, compute, literal, null_if, present
from streamgpu.expr.types import BOOL, FLOAT64, INT64, NUMBERS, TEMPORAL, Family
from streamgpu.expr.udf.code import NULL
from streamgpu.expr.udf.translate import UNPACKED, Translation

_TYPES = {bool: BOOL, int: INT64, float: FLOAT64, str: pa.string()}
_ACCEPTED = {
    bool: {Family.BOOL},
    int: {Family.BOOL, Family.INTEGER},
    float: {Family.BOOL, *NUMBERS},
    str: {Family.TEXT},
}
_TWO_WORDS = pa.binary()
"""What the function returns is held like a string, so that a string result keeps alive all that it may point into."""


def udf(*args: Term, function: Translation) -> Term:
    runs = compute(BOOL, "True")
    passed: list[Term] = []
    for arg, (name, (type, optional)) in zip(args, function.parameters.items(), strict=True):
        if arg.family not in _ACCEPTED[type] | {Family.NULL}:
            way = ".dt.epoch() or .cast()" if arg.family in TEMPORAL else ".cast()"
            raise ExpressionError(f'parameter "{name}" is {type.__name__}, but is given {arg.type}. Use {way}')
        arg = cast(arg, _TYPES[type])
        if optional:
            passed += choose(present(arg), arg, literal(b"" if type is str else type(), arg.type)), present(arg)
        else:
            passed.append(arg)
            runs = compute(BOOL, "{0} & {1}", runs, present(arg))
    constants = Literal(function.pool, longest_part=function.longest_text)
    pool = Term(_TWO_WORDS, constants) if function.pool else compute(_TWO_WORDS, "(0, 0)")
    text = f"{function.function.__name__}({{1}}[0], {', '.join(f'{{{at + 2}}}' for at in range(len(passed)))})"
    if function.loops:  # Its loops might run to their limit on the words of a null, or in each of many rows that fail.
        text = f"({text} if {{0}} and none_failed_before(errors, row << {ROW_SHIFT}) else (0, -{NULL}))"
    op = Compute(text, (function.function, none_failed_before), costly=True, guarded=function.loops)
    result = Term(_TWO_WORDS, op, (runs, pool, *passed))
    value = compute(_TYPES[function.returns.type], UNPACKED[function.returns.type], result)
    value = null_if(value, compute(BOOL, "{0}[1] < 0", result))
    if not function.reasons:
        return value
    fault = compute(INT64, f"choose({{0}}[1] < -{NULL}, -{NULL} - {{0}}[1], 0)", result)
    return Term(value.type, Require(function.reasons), (value, fault))
