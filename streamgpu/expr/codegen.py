"""Writes the source of one kernel, which computes terms for each row in straight-line code.

Every term that the roots need is written, and then the lines and parameters that nothing uses are left out. So a
term that was computed on the host brings in its arguments only if they can have faults.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import reduce
from typing import Any

from streamgpu.columns.column import Kind, is_set, is_wide, kind_of
from streamgpu.expr.rows.intrinsics import choose, choose_float, first_fault
from streamgpu.expr.syntax import walk
from streamgpu.expr.terms import SAME, Call, Compute, Form, HostCall, Literal, ReadColumn, Require, Term
from streamgpu.expr.types import Family, in_kernel
from streamgpu.kernels.kernel import Kernel, generate
from streamgpu.kernels.lang import signed

FAULT_BITS = 16
ROW_SHIFT = 2 * FAULT_BITS
"""The word in `errors` is the least of all (row, check, fault), so the error does not depend on threads' order."""

_NAME = re.compile(r"[A-Za-z_]\w*")
_MAX_TERMS_INLINE = 3


@dataclass(frozen=True)
class Check:
    """A check for errors: a fault of `term` is an error in the rows of `keep`."""

    term: Term
    keep: Term
    context: str
    """How the error starts: the bolt, and the column if there is one."""


@dataclass(frozen=True)
class TermSource:
    """A term as names in the source."""

    name: str
    valid: tuple[str, ...] = ()
    """It is not null where all of these are true."""
    faults: tuple[str, ...] = ()
    """Ints, each 0 or the number of a fault. Causes come before their effects."""


class KernelSource:
    """The source of one generated kernel. Its parameters are, in order:

    - `rows` and the incoming `keep`;
    - the values and validity of each of `inputs`;
    - the values of each of `columns`, and its validity if it is `nullable`; then a byte a row for each of `masks`;
    - `errors`, one word, and `strings`, the bytes of `pool`: each None if there is no need of it;
    - `constants`, where a string is its offset in the pool and its length, and a wide decimal its two words.
    """

    def __init__(self, columns: Sequence[tuple[Term, str]], masks: Sequence[Term], checks: Sequence[Check]) -> None:
        """Each column comes with a name, which serves only to make the source readable."""
        self.faults: list[tuple[Term, str]] = []
        """Fault n is that of `faults[n - 1]`, for the reason beside it."""
        self.nullable: list[bool] = []
        self.checks: list[Check] = []
        """Those that can fail."""
        self._values: dict[Term, TermSource] = {}
        self._lines: list[tuple[str, str]] = []
        self._inputs: dict[str, Term] = {}
        self._literals: dict[str, Term] = {}
        self._outputs: list[str] = []
        self._functions: dict[str, Any] = {f.__name__: f for f in (is_set, choose, choose_float, first_fault)}
        self._count = 0
        self._add("kept", "is_set(keep, row)")
        for check in checks:
            self._check(check)
        for term, name in columns:
            self._store(term, self._fresh(name))
        for term in masks:
            name = self._fresh("keep")
            self._outputs.append(f"{name}: Bytes")
            self._add("", f"{name}[row] = {self._emit(term).name}")
        self._finish()

    def _needed_lines(self) -> tuple[list[str], set[str]]:
        """Return the statements and the lines that they depend on, in order, and the names that those use."""
        used: set[str] = set()
        body: list[str] = []
        for target, text in reversed(self._lines):
            if not target or target in used:
                used.update(_NAME.findall(text))
                body.append(f"{target} = {text}" if target else text)
        return body[::-1], used

    def _finish(self) -> None:
        body, used = self._needed_lines()
        inputs = {name: term for name, term in self._inputs.items() if {f"{name}_values", f"{name}_valid"} & used}
        self.inputs = list(inputs.values())
        self.constants: list[int | float] = []
        self.pool = bytearray()
        parameters = [
            "rows: int, keep: Bytes",
            *(f"{name}_values: {_pointer(term)}, {name}_valid: Bytes" for name, term in inputs.items()),
            *self._outputs,
            "errors: Longs, strings: Bytes",
            *(self._pass(name, term) for name, term in self._literals.items() if name in used),
        ]
        lines = [
            "def evaluate(",
            *(f"    {parameter}," for parameter in parameters),
            ") -> None:",
            "    for row in range(thread_index(), rows, thread_count()):",
            *(f"        {line}" for line in body),
        ]
        self._text = "\n".join(lines) + "\n"

    def kernel(self) -> Kernel:
        return generate("evaluate", self._text, self._functions)

    def _pass(self, name: str, term: Term) -> str:
        assert isinstance(term.op, Literal)
        value, kind = term.op.value, kind_of(term.type)
        if kind is Kind.STRING:
            self.constants += len(self.pool), len(value)
            self.pool += value + bytes(8 - len(value) % 8)  # A set's table must start at a whole word.
            return f"{name}_at: int, {name}_size: int"
        if term.family is Family.DECIMAL:
            value = int(Fraction(value) * Fraction(10) ** term.type.scale)
            if is_wide(term.type):
                self.constants += signed(value % (1 << 64)), value >> 64
                return f"{name}_low: int, {name}_high: int"
        self.constants.append(float(value) if kind is Kind.FLOAT else signed(int(value)))
        return f"{name}: {'float' if kind is Kind.FLOAT else 'int'}"

    def _check(self, check: Check) -> None:
        if not can_fail(check.term):
            return
        keep, fault = self._emit(check.keep).name, self._fault(self._emit(check.term))
        self._add("", f"if {keep} & ({fault} != 0):")
        self._add("", f"    atomic_min(errors, 0, row << {ROW_SHIFT} | {len(self.checks)} << {FAULT_BITS} | {fault})")
        self.checks.append(check)

    def _store(self, term: Term, name: str) -> None:
        value = self._emit(term)
        self.nullable.append(bool(value.valid))
        self._outputs.append(f"{name}_out: {_pointer(term)}" + (f", {name}_out_valid: Bytes" if value.valid else ""))
        if is_pair(term):
            self._add("", f"{name}_out[2 * row], {name}_out[2 * row + 1] = {value.name}")
        else:
            self._add("", f"{name}_out[row] = {value.name}")
        if value.valid:
            self._add("", f"{name}_out_valid[row] = {all_true(value.valid)}")

    def _emit(self, root: Term) -> TermSource:
        for term in walk([root], lambda term: () if term in self._values else term.children):
            if term not in self._values:
                self._values[term] = self._shorten(self._term(term, [self._values[arg] for arg in term.args]))
        return self._values[root]

    def _term(self, term: Term, args: list[TermSource]) -> TermSource:
        op = term.op
        valid = tuple(dict.fromkeys(name for arg in args for name in arg.valid))
        faults = tuple(dict.fromkeys(name for arg in args for name in arg.faults))
        if isinstance(op, Literal):
            return self._literal(term, op)
        if isinstance(op, ReadColumn):
            return self._load(term, "_".join(op.path))
        if isinstance(op, Call):
            chooses = isinstance(op, HostCall) and op.chooses
            return replace(self._load(term, "host"), faults=self._chosen_faults(*args) if chooses else faults)
        if isinstance(op, Compute):
            return args[0] if op == SAME else TermSource(self._compute(term, op, args), valid, faults)
        if isinstance(op, Require):
            failed, number = args[1], str(len(self.faults) + 1)
            if term.args[1].family is not Family.BOOL:
                failed, number = replace(failed, name=f"({failed.name} != 0)"), f"{len(self.faults)} + {failed.name}"
            self.faults += ((term, reason) for reason in op.reasons)
            fault = self._let("fault", f"choose({_is_true(failed)}, {number}, 0)")
            return TermSource(args[0].name, args[0].valid, (*faults, fault))
        match op:
            case Form.KEPT:
                return TermSource("kept")
            case Form.PRESENT:
                return TermSource(self._let("present", all_true(valid)), (), faults)
            case Form.HOLDS:
                return TermSource(self._let("holds", _is_true(args[0])) if valid else args[0].name, (), faults)
            case Form.NULL_IF:
                return TermSource(args[0].name, (*valid, self._let("ok", f"not {args[1].name}")), faults)
            case Form.CHOOSE:
                return self._choose(term, *args)
            case Form.AND | Form.OR:
                return self._connect(op, args[0], args[1], TermSource("", valid, faults))

    def _literal(self, term: Term, op: Literal) -> TermSource:
        kind = kind_of(term.type)
        if op.value is None or not in_kernel(term.type):
            return TermSource(self._let("null", _nothing(term)), ("False",))
        name = self._fresh("literal")
        self._literals[name] = term
        if kind is Kind.STRING:
            self._add(name, f"(address_of(strings) + {name}_at, {name}_size)")
        elif is_wide(term.type):
            self._add(name, f"({name}_low, {name}_high)")
        return TermSource(self._let("flag", f"{name} != 0") if term.family is Family.BOOL else name)

    def _load(self, term: Term, stem: str) -> TermSource:
        kind, name = kind_of(term.type), self._fresh(stem)
        if not in_kernel(term.type):
            return TermSource(name)  # Only calls read it.
        self._inputs[name] = term
        self._add(f"{name}_ok", f"is_set({name}_valid, row)")
        if kind is Kind.STRING:
            self._add(name, f"({name}_values[2 * row], choose(kept & {name}_ok, {name}_values[2 * row + 1], 0))")
        elif is_wide(term.type):
            self._add(name, f"({name}_values[2 * row], {name}_values[2 * row + 1])")
        else:
            self._add(name, f"{name}_values[row]" + (" != 0" if term.family is Family.BOOL else ""))
        return TermSource(name, (f"{name}_ok",))

    def _compute(self, term: Term, op: Compute, args: list[TermSource]) -> str:
        self._functions.update((function.__name__, function) for function in op.uses)
        text = op.template.format(*(arg.name for arg in args))
        if term.keep is not None:
            text = f"{text} if {self._values[term.keep].name} else {_nothing(term)}"
        return self._let("value", text)

    def _choose(self, term: Term, condition: TermSource, chosen: TermSource, other: TermSource) -> TermSource:
        test, a, b, kind = condition.name, chosen.name, other.name, kind_of(term.type)
        if term.family is Family.BOOL:
            text = _either(test, a, b)
        elif is_pair(term):
            text = f"(choose({test}, {a}[0], {b}[0]), choose({test}, {a}[1], {b}[1]))"
        else:
            text = f"{'choose_float' if kind is Kind.FLOAT else 'choose'}({test}, {a}, {b})"
        valid = chosen.valid
        if other.valid != valid:
            valid = (self._let("ok", _either(test, all_true(chosen.valid), all_true(other.valid))),)
        return TermSource(self._let("value", text), valid, self._chosen_faults(condition, chosen, other))

    def _chosen_faults(self, condition: TermSource, chosen: TermSource, other: TermSource) -> tuple[str, ...]:
        if not chosen.faults and not other.faults:
            return condition.faults
        taken = self._let("fault", f"choose({condition.name}, {self._fault(chosen)}, {self._fault(other)})")
        return (*condition.faults, taken)

    def _connect(self, op: Form, left: TermSource, right: TermSource, both: TermSource) -> TermSource:
        """A side decides when it is false (for AND) or true (for OR). Then the other's null or fault is no matter."""
        if not both.valid and not both.faults:
            return TermSource(self._let("value", f"{left.name} {'&' if op is Form.AND else '|'} {right.name}"))

        def decides(side: TermSource) -> str:
            sound = [f"({self._fault(side)} == 0)"] if side.faults else []
            return " & ".join([f"(not {side.name})" if op is Form.AND else side.name, *side.valid, *sound])

        decided = self._let("decided", f"({decides(left)}) | ({decides(right)})")
        return TermSource(
            self._let("value", f"not {decided}") if op is Form.AND else decided,
            (self._let("ok", f"{decided} | ({all_true(both.valid)})"),) if both.valid else (),
            (self._let("fault", f"choose({decided}, 0, {self._fault(both)})"),) if both.faults else (),
        )

    def _shorten(self, value: TermSource) -> TermSource:
        if len(value.valid) > _MAX_TERMS_INLINE:
            value = replace(value, valid=(self._let("ok", all_true(value.valid)),))
        return replace(value, faults=(self._fault(value),)) if len(value.faults) > _MAX_TERMS_INLINE else value

    def _fault(self, value: TermSource) -> str:
        if len(value.faults) <= 1:
            return value.faults[0] if value.faults else "0"
        return self._let("fault", reduce(lambda earlier, later: f"first_fault({earlier}, {later})", value.faults))

    def _let(self, stem: str, text: str) -> str:
        name = self._fresh(stem)
        self._add(name, text)
        return name

    def _add(self, target: str, text: str) -> None:
        """A line with no target is a statement, which is always kept."""
        self._lines.append((target, text))

    def _fresh(self, stem: str) -> str:
        self._count += 1
        return f"{re.sub(r'[^A-Za-z0-9]+', '_', stem)[:30].lstrip('_0123456789') or 'column'}_{self._count}"


def can_fail(root: Term) -> bool:
    return any(isinstance(term.op, Require) for term in walk([root], lambda term: term.args))


def is_pair(term: Term) -> bool:
    """Return whether a kernel holds the term as two words."""
    return kind_of(term.type) is Kind.STRING or is_wide(term.type)


def _pointer(term: Term) -> str:
    return "Floats" if kind_of(term.type) is Kind.FLOAT else "Longs"


def _nothing(term: Term) -> str:
    if term.family is Family.BOOL:
        return "False"
    return "(0, 0)" if is_pair(term) else "0.0" if kind_of(term.type) is Kind.FLOAT else "0"


def all_true(names: Sequence[str]) -> str:
    return " & ".join(names) or "True"


def _is_true(value: TermSource) -> str:
    return all_true([value.name, *value.valid])


def _either(condition: str, chosen: str, other: str) -> str:
    return f"({condition} & {chosen}) | ((not {condition}) & {other})"
