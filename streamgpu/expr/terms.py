"""The few typed operations that every expression is made of.

A term is pure: for each row it has a value, or is null, or has a fault. A fault is passed along like a null, and
becomes an error only if it reaches an output in a kept row. That is how a branch not taken never raises, with no
branches in the kernel. It also means that each operation must be safe on any words, since it meets null and dropped
rows too.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.batch import Batch, Path
from streamgpu.columns.column import Column
from streamgpu.columns.types import decoded
from streamgpu.devices.base import DeviceStream
from streamgpu.expr import nested
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.syntax import SyntaxNode, walk
from streamgpu.expr.types import BOOL, INT64, Family, family_of, in_kernel
from streamgpu.kernels.kernel import Kernel


@dataclass(frozen=True)
class ReadColumn:
    """The operation that reads an input column, or a field of one."""

    path: Path


@dataclass(frozen=True)
class Literal:
    """The operation that gives a constant, which is a parameter of the kernel. See `Constant` for the fields."""

    value: Any
    adapts: bool = False
    longest_part: int | None = None
    """For a pool of constants: the most of its bytes that one value has."""


@dataclass(frozen=True)
class Compute:
    """An operation in kernel source, where {0}, {1}... are the arguments. It is null where any argument is."""

    template: str
    uses: tuple[Callable[..., Any], ...] = ()
    costly: bool = False
    """Worth a branch to skip it in dropped rows."""
    guarded: bool = False
    """It may take long, and is skipped where its first argument is false."""


@dataclass(frozen=True)
class ColumnCall:
    """A function of a batch of the arguments and of a stream, which gives a column. See `expr.nested`."""

    function: Callable[[Batch, DeviceStream], Column]
    kernels: tuple[Kernel, ...] = ()
    """Those that are slow to compile."""


@dataclass(frozen=True)
class HostCall:
    """A function of Arrow arrays of the kept rows, in `host_type`. It must not raise, whatever their values are."""

    function: Callable[..., pa.Array]
    chooses: bool = False
    """It is `Form.CHOOSE` for a type that kernels do not see, and has that rule for faults."""
    copies: int = 1
    added_bytes: int = 0
    """A result is at most `copies` times as large as its arguments together, and this much more."""


Call = ColumnCall | HostCall
"""The operations that are done between generated kernels, a whole column at a time."""


@dataclass(frozen=True)
class Require:
    """The operation that gives its first argument, with a fault where the second is true.

    If the second argument is an int, it picks one of `reasons`, counting from 1.
    """

    reasons: tuple[str, ...]


class Form(Enum):
    """Operations with their own rules for nulls and faults."""

    KEPT = auto()
    """Whether the incoming batch keeps the row."""
    PRESENT = auto()
    """Whether the argument is not null."""
    HOLDS = auto()
    """Whether the argument is true, as opposed to false or null."""
    NULL_IF = auto()
    """The first argument, but null where the second is true."""
    CHOOSE = auto()
    """The second argument where the first, which is never null, is true; otherwise the third."""
    AND = auto()
    OR = auto()


SAME = Compute("{0}")


@dataclass(eq=False)
class Term:
    """A node of a typed expression: one operation on other terms."""

    type: pa.DataType
    op: ReadColumn | Literal | Compute | Call | Require | Form
    args: tuple["Term", ...] = field(default=(), repr=False)
    source: SyntaxNode | None = field(default=None, repr=False)
    """The part of the user's expression that it came from."""
    keep: "Term | None" = field(default=None, repr=False)
    """Within a program, for a term that skips dropped rows: the rows that reach its step."""

    @property
    def family(self) -> Family:
        return family_of(self.type)

    @property
    def children(self) -> tuple["Term", ...]:
        return self.args if self.keep is None else (*self.args, self.keep)


def literal(value: Any, type: pa.DataType) -> Term:
    return Term(type, Literal(value))


def compute(type: pa.DataType, template: str, *args: Term, costly: bool = False) -> Term:
    return Term(type, Compute(template, costly=costly), args)


def call(type: pa.DataType, function: Callable[..., Any], *args: Term, costly: bool = False) -> Term:
    """Apply a function that is written in the kernel language."""
    template = f"{function.__name__}({', '.join(f'{{{index}}}' for index in range(len(args)))})"
    return Term(type, Compute(template, (function,), costly), args)


def relabel(term: Term, type: pa.DataType) -> Term:
    """The same words, as another type."""
    return term if term.type == type else Term(type, SAME, (term,))


def require(value: Term, failed: Term, reason: str, strict: bool = True) -> Term:
    """A fault where `failed` is true, or a null if not `strict`."""
    return Term(value.type, Require((reason,)) if strict else Form.NULL_IF, (value, failed))


def null_if(value: Term, condition: Term) -> Term:
    return Term(value.type, Form.NULL_IF, (value, condition))


def negation(term: Term) -> Term:
    return compute(BOOL, "not {0}", term)


def present(term: Term) -> Term:
    return Term(BOOL, Form.PRESENT, (term if in_kernel(term.type) else on_columns(INT64, nested.nulls, term),))


def holds(term: Term) -> Term:
    return Term(BOOL, Form.HOLDS, (term,))


def choose(condition: Term, chosen: Term, other: Term) -> Term:
    """`condition` must never be null."""
    if in_kernel(chosen.type):
        return Term(chosen.type, Form.CHOOSE, (condition, chosen, other))
    return on_host(chosen.type, pc.if_else, condition, chosen, other, chooses=True)


def only_where(root: Term, needed: Term) -> Term:
    """The same where `needed`, which is never null, is true. Elsewhere its guarded parts are skipped."""
    changed: dict[Term, Term] = {}
    for term in walk([root], lambda term: term.args):
        args = [changed.get(arg, arg) for arg in term.args]
        if isinstance(term.op, Compute) and term.op.guarded:
            args[0] = compute(BOOL, "{0} & {1}", needed, args[0])
        if args != list(term.args):
            changed[term] = replace(term, args=tuple(args))
    return changed.get(root, root)


def on_columns(
    type: pa.DataType, function: Callable[..., Column], *args: Term, kernels: tuple[Kernel, ...] = ()
) -> Term:
    return Term(type, ColumnCall(function, kernels), args)


def field_of(struct: Term, name: str) -> Term:
    type = struct.type.field(name).type
    if isinstance(struct.op, ReadColumn):
        return Term(type, ReadColumn((*struct.op.path, name)))
    return on_columns(type, partial(nested.field, name=name), struct)


def host_type(type: pa.DataType) -> pa.DataType:
    """The type in which host functions get a column, so that each deals with one layout of strings."""
    return {Family.TEXT: pa.large_string(), Family.BINARY: pa.large_binary()}.get(family_of(type), decoded(type))


def on_host(
    type: pa.DataType,
    function: Callable[..., pa.Array],
    *args: Term,
    chooses: bool = False,
    copies: int = 1,
    added_bytes: int = 0,
) -> Term:
    """Tries the function on a null row, so that a bad pattern or type is found before any data is read."""
    try:
        function(*(pa.nulls(1, host_type(arg.type)) for arg in args))
    except pa.ArrowException as error:
        raise ExpressionError(str(error)) from None
    return Term(type, HostCall(function, chooses, copies, added_bytes), args)


def require_result(result: Term, reason: str, strict: bool = True) -> Term:
    """For a host function that gives null where it fails: a fault where it did so with no null argument."""
    if not strict:
        return result
    failed = negation(present(result))
    for arg in result.args:
        failed = compute(BOOL, "{0} & {1}", failed, present(arg))
    return require(result, failed, reason)


def stored(term: Term) -> Term:
    """Return the term whose column this one shares."""
    while isinstance(term.op, Require):
        term = term.args[0]
    return term
