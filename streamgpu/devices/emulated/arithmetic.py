"""The PTX instructions that compute one register from others, each as a C expression.

In a template, {0} and so on are the sources; {bits} and {signed} describe the type; {wide} is the C type of twice its
size; and {f} is the suffix of its maths functions. The helpers are in instructions.h.
"""

import functools
from typing import NamedTuple


class Formula(NamedTuple):
    """One PTX instruction as a C expression."""

    template: str
    result: str
    """The type to write."""
    sources: tuple[str, ...]
    """The type to read each source as."""
    rounding: str | None = None
    """The mode to compute in, if it is not to the nearest."""


_PRODUCT = "({wide}){0} * {1}"
_HIGH = f"({_PRODUCT} >> {{bits}})"
_JOINED = "((u64){1} << 32 | {0})"
_CLAMPED = "({2} > 32 ? 32 : {2})"

# Each has the types of its result and sources: T is the instruction's own, W twice as wide, U a u32, P a predicate.
_INTEGER = {
    "mov": ("TT", "{0}"),
    "selp": ("TTTP", "{2} ? {0} : {1}"),
    "add": ("TTT", "{0} + {1}"),
    "sub": ("TTT", "{0} - {1}"),
    "mul.lo": ("TTT", "{0} * {1}"),
    "mul.hi": ("TTT", _HIGH),
    "mul.wide": ("WTT", _PRODUCT),
    "mad.lo": ("TTTT", "{0} * {1} + {2}"),
    "mad.hi": ("TTTT", _HIGH + " + {2}"),
    "mad.wide": ("WTTW", _PRODUCT + " + {2}"),
    "div": ("TTT", "{0} / divisor(t, {1}, {line})"),
    "rem": ("TTT", "{0} % divisor(t, {1}, {line})"),
    "neg": ("TT", "-{0}"),
    "abs": ("TT", "{0} < 0 ? -{0} : {0}"),
    "min": ("TTT", "{0} < {1} ? {0} : {1}"),
    "max": ("TTT", "{0} > {1} ? {0} : {1}"),
    "and": ("TTT", "{0} & {1}"),
    "or": ("TTT", "{0} | {1}"),
    "xor": ("TTT", "{0} ^ {1}"),
    "not": ("TT", "~{0}"),
    "cnot": ("TT", "!{0}"),
    "lop3": ("TTTTT", "logic3({0}, {1}, {2}, {3})"),
    "shl": ("TTU", "shift_left({0}, {1})"),
    "shr": ("TTU", "shift_right_{sign}({0}, {1})"),
    "shf.l.wrap": ("TTTU", _JOINED + " << ({2} & 31) >> 32"),
    "shf.r.wrap": ("TTTU", _JOINED + " >> ({2} & 31)"),
    "shf.l.clamp": ("TTTU", f"{_JOINED} << {_CLAMPED} >> 32"),
    "shf.r.clamp": ("TTTU", f"{_JOINED} >> {_CLAMPED}"),
    "popc": ("UT", "__builtin_popcountll({0})"),
    "clz": ("UT", "leading_zeros({0}, {bits})"),
    "bfind": ("UT", "highest_bit({0}, {bits}, 0)"),
    "bfind.shiftamt": ("UT", "highest_bit({0}, {bits}, 1)"),
    "brev": ("TT", "reverse_bits({0}, {bits})"),
    "bfe": ("TTUU", "extract_field({0}, {1}, {2}, {signed})"),
    "bfi": ("TTTUU", "insert_field({0}, {1}, {2}, {3})"),
    "prmt": ("TTTT", "permute({0}, {1}, {2})"),
    "prmt.f4e": ("TTTT", _JOINED + " >> 8 * ({2} & 3)"),
    "add.cc": ("TTT", "add_carry(t, {0}, {1}, 0, {bits})"),
    "addc": ("TTT", "{0} + {1} + t->carry"),
    "addc.cc": ("TTT", "add_carry(t, {0}, {1}, t->carry, {bits})"),
    "sub.cc": ("TTT", "subtract_borrow(t, {0}, {1}, 0, {bits})"),
    "subc": ("TTT", "{0} - {1} - t->carry"),
    "subc.cc": ("TTT", "subtract_borrow(t, {0}, {1}, t->carry, {bits})"),
    "mad.lo.cc": ("TTTT", "add_carry(t, {0} * {1}, {2}, 0, {bits})"),
    "mad.hi.cc": ("TTTT", f"add_carry(t, {_HIGH}, {{2}}, 0, {{bits}})"),
    "madc.lo": ("TTTT", "{0} * {1} + {2} + t->carry"),
    "madc.hi": ("TTTT", _HIGH + " + {2} + t->carry"),
    "madc.lo.cc": ("TTTT", "add_carry(t, {0} * {1}, {2}, t->carry, {bits})"),
    "madc.hi.cc": ("TTTT", f"add_carry(t, {_HIGH}, {{2}}, t->carry, {{bits}})"),
    # Each space has addresses of its own here, so a generic address is the same number.
    **{f"cvta{way}.{space}": ("TT", "{0}") for way in ("", ".to") for space in ("global", "local", "const")},
    "cvta.shared": ("TT", "SHARED_WINDOW + {0}"),
    "cvta.to.shared": ("TT", "{0} - SHARED_WINDOW"),
}

_PREDICATE = {name: _INTEGER[name] for name in ("mov", "and", "or", "xor")} | {"not": ("TT", "!{0}")}

_FLOAT = {
    "mov": _INTEGER["mov"],
    "selp": _INTEGER["selp"],
    "neg": ("TT", "-{0}"),
    "abs": ("TT", "__builtin_fabs{f}({0})"),
    "min": ("TTT", "smaller({0}, {1})"),
    "max": ("TTT", "larger({0}, {1})"),
    "copysign": ("TTT", "__builtin_copysign{f}({1}, {0})"),
    "testp.finite": ("PT", "!!__builtin_isfinite({0})"),
    "testp.infinite": ("PT", "!!__builtin_isinf({0})"),
    "testp.number": ("PT", "{0} == {0}"),
    "testp.notanumber": ("PT", "{0} != {0}"),
    # The hardware's own last bits are not published. These are within its stated error.
    "div.approx": ("TTT", "{0} / {1}"),
    "div.full": ("TTT", "{0} / {1}"),
    "rcp.approx": ("TT", "1 / {0}"),
    "sqrt.approx": ("TT", "__builtin_sqrt({0})"),
    "rsqrt.approx": ("TT", "1 / __builtin_sqrt({0})"),
    "ex2.approx": ("TT", "__builtin_exp2({0})"),
    "lg2.approx": ("TT", "__builtin_log2({0})"),
    "sin.approx": ("TT", "__builtin_sin({0})"),
    "cos.approx": ("TT", "__builtin_cos({0})"),
    "tanh.approx": ("TT", "__builtin_tanh({0})"),
}

# These must name their rounding. Without it the assembler may fuse them, and a GPU's answer would not be ours.
_ROUNDED = {
    "add": ("TTT", "{0} + {1}"),
    "sub": ("TTT", "{0} - {1}"),
    "mul": ("TTT", "{0} * {1}"),
    "div": ("TTT", "{0} / {1}"),
    "fma": ("TTTT", "__builtin_fma{f}({0}, {1}, {2})"),
    "mad": ("TTTT", "__builtin_fma{f}({0}, {1}, {2})"),
    "rcp": ("TT", "1 / {0}"),
    "sqrt": ("TT", "__builtin_sqrt{f}({0})"),
}
_ROUNDINGS = {"rn": None, "rz": "TO_ZERO", "rm": "DOWNWARD", "rp": "UPWARD"}
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}

_ORDERED = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_UNSIGNED = {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_UNORDERED = "__builtin_isunordered({0}, {1})"
_INTEGER_TESTS = {name: f"{{0}} {sign} {{1}}" for name, sign in (_ORDERED | _UNSIGNED).items()}
_FLOAT_TESTS = {
    **{name: f"!{_UNORDERED} && {_INTEGER_TESTS[name]}" for name in _ORDERED},
    **{name + "u": f"{_UNORDERED} || {_INTEGER_TESTS[name]}" for name in _ORDERED},
    "nan": _UNORDERED,
    "num": f"!{_UNORDERED}",
}
_COMBINE = {"and": "&", "or": "|", "xor": "^"}


def bits_of(type: str) -> int:
    return 8 if type == "pred" else int(type[1:])


@functools.cache
def formula(name: str, types: tuple[str, ...]) -> Formula | None:
    """Return None for an instruction that is not here. The template still has its sources and {line} to fill."""
    opcode, *modifiers = name.split(".")
    flushes, saturates = "ftz" in modifiers, "sat" in modifiers
    modifiers = [modifier for modifier in modifiers if modifier not in ("ftz", "sat")]
    if opcode == "cvt":
        found = _conversion(".".join(modifiers), *types) if len(types) == 2 else None
    elif len(types) == 1:
        found = _comparison(modifiers, types[0]) if opcode == "setp" else _computation(opcode, modifiers, types[0])
    else:
        return None
    if found is None or (saturates and found.result[0] != "f"):
        return None
    template = found.template
    if flushes:
        rough = modifiers == ["approx"] and types == ("f64",)
        flush = "flush_f64(upper_half({}))" if rough else "flush_f32({})"
        flushed = "f64" if rough else "f32"
        sources = [flush.format(f"{{{at}}}") if t == flushed else f"{{{at}}}" for at, t in enumerate(found.sources)]
        template = template.format(*sources)
        template = flush.format(template) if found.result == flushed else template
    return found._replace(template=f"saturate({template})" if saturates else template)


def _computation(opcode: str, modifiers: list[str], type: str) -> Formula | None:
    table = _PREDICATE if type == "pred" else _FLOAT if type[0] == "f" else _INTEGER
    entry, rounding = table.get(".".join([opcode, *modifiers])), None
    if table is _FLOAT and len(modifiers) == 1 and modifiers[0] in _ROUNDINGS:
        entry, rounding = _ROUNDED.get(opcode), _ROUNDINGS[modifiers[0]]
    if entry is None:
        return None
    shape, template = entry
    bits, sign = bits_of(type), "s" if type[0] == "s" else "u"
    wide = f"{sign}{2 * bits}"
    result, *sources = ({"T": type, "W": wide, "U": "u32", "P": "pred"}[letter] for letter in shape)
    facts = {"bits": bits, "sign": sign, "signed": int(sign == "s"), "wide": wide, "f": "f" * (type == "f32")}
    template = template.format(*(f"{{{at}}}" for at in range(len(sources))), line="{line}", **facts)
    return Formula(template, result, tuple(sources), rounding)


def _comparison(modifiers: list[str], type: str) -> Formula | None:
    test = (_FLOAT_TESTS if type[0] == "f" else _INTEGER_TESTS).get(modifiers[0]) if modifiers else None
    if test is not None and len(modifiers) == 1:
        return Formula(test, "pred", (type, type))
    if test is not None and len(modifiers) == 2 and modifiers[1] in _COMBINE:
        return Formula(f"({test}) {_COMBINE[modifiers[1]]} {{2}}", "pred", (type, type, "pred"))
    return None


def _conversion(rounding: str, target: str, source: str) -> Formula | None:
    """An integer is written extended to 64 bits, since its register may be wider than its type."""
    whole = f"__builtin_{_TO_WHOLE[rounding]}({{0}})" if rounding in _TO_WHOLE and source[0] == "f" else None
    if target[0] == "f":
        if rounding in ("", *_ROUNDINGS):
            return Formula("{0}", target, (source,), _ROUNDINGS.get(rounding))
        return Formula(whole, target, (source,)) if whole else None
    if whole:
        arguments = f"{bits_of(target)}, {int(target[0] == 's')}, {bits_of(source)}"
        return Formula(f"to_integer({whole}, {arguments})", "u64", (source,))
    return None if rounding or source[0] == "f" else Formula(f"({target}){{0}}", "u64", (source,))
