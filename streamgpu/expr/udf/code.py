"""Collects the kernel source of a user's function, and of those that it calls.

A translated function takes `pool`, the address of its constant strings and tables, then each argument, with a flag
after each optional one. It returns two words: its value's bits and 0, or a string's address and length. If the second
is negative, it is minus a status: `NULL`, or a fault's number after that.

A step that fails only notes its status, and the first status stays, so the checks need no branches. Every step must
therefore be safe on any words. Loops end as soon as there is a status.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import NoneType

from streamgpu.expr.udf.definition import Definition

NULL = 1
MAX_ROUNDS = 10_000_000
"""Of all the loops in one call. A kernel cannot be interrupted, so one that never ended would hang its job."""

ZEROS = {bool: "False", int: "0", float: "0.0", str: "(0, 0)", NoneType: "0"}
_NUMBERS = (bool, int, float)


@dataclass(frozen=True)
class Value:
    """A name or a literal in the source."""

    text: str
    type: type
    present: str | None = None
    """The flag that is false where it is None, if it can be."""


NONE = Value("0", NoneType, "False")


@dataclass
class UdfModule:
    """The source and constants that a udf shares with the udfs that it calls."""

    sources: list[str] = field(default_factory=list)
    names: dict[Definition, str | None] = field(default_factory=dict)
    """Each function's name in the source, or None while it is being translated."""
    pool: bytearray = field(default_factory=bytearray)
    longest_text: int = 0
    """The bytes of the longest string in the pool."""
    reasons: list[str] = field(default_factory=list)
    identity: dict[str, None] = field(default_factory=dict)
    """The syntax and the outer constants that decide its results."""
    loops: bool = False

    def place(self, data: bytes) -> str:
        """Return the address of constant bytes, which is a multiple of 8."""
        padded = data + bytes(8 - len(data) % 8)
        at = self.pool.find(padded)
        if at < 0 or at % 8:
            at = len(self.pool)
            self.pool += padded
        return f"pool + {at}"

    def status(self, reason: str) -> int:
        if reason not in self.reasons:
            self.reasons.append(reason)
        return NULL + 1 + self.reasons.index(reason)


class CodeWriter:
    """A writer of one function's body in the kernel language."""

    def __init__(self, module: UdfModule) -> None:
        self.module = module
        self.lines: list[str] = []
        self.place = ""
        """The user's file and line that is being translated."""
        self._depth = 1
        self._count = 0

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self._depth += 1
        before = len(self.lines)
        yield
        if len(self.lines) == before:
            self.line("pass")
        self._depth -= 1

    def fresh(self) -> str:
        self._count += 1
        return f"t{self._count}"

    def let(self, type: type, text: str) -> Value:
        name = self.fresh()
        self.line(f"{name} = {text}")
        return Value(name, type)

    def fail_if(self, condition: str, reason: str) -> None:
        self._note(condition, self.module.status(f"{reason} at {self.place}"))

    def null_if(self, condition: str) -> None:
        self._note(condition, NULL)

    def _note(self, condition: str, status: int) -> None:
        self.line(f"status = first_fault(status, choose({condition}, {status}, 0))")

    def constant(self, value: bool | int | float | str) -> Value:
        if isinstance(value, str):
            data = value.encode(errors="surrogatepass")
            self.module.longest_text = max(self.module.longest_text, len(data))
            return self.let(str, f"({self.module.place(data)}, {len(data)})")
        if isinstance(value, float) and not math.isfinite(value):
            return self.let(float, "math.nan" if math.isnan(value) else "math.inf" if value > 0 else "-math.inf")
        return Value(f"({value!r})" if repr(value).startswith("-") else repr(value), type(value))

    def sure(self, value: Value) -> Value:
        """Return `value` for an operation that cannot take None. Where it is None, the udf's result is null."""
        if value.present is not None:
            self.null_if(f"not {value.present}")
        return Value(value.text, int if value.type is NoneType else value.type)

    def truth(self, value: Value) -> str:
        tests = {bool: "{}", float: "({} != 0.0)", str: "({}[1] != 0)"}
        test = tests.get(value.type, "({} != 0)").format(value.text)
        return test if value.present is None else f"({value.present} & {test})"

    def assign(self, target: Value, value: Value) -> None:
        self.line(f"{target.text} = {widened(value, target.type)}")
        if target.present is not None:
            self.line(f"{target.present} = {value.present or True}")


def common(left: type, right: type) -> type | None:
    """Return the type that holds both, if there is one."""
    if left is NoneType or right is NoneType:
        return right if left is NoneType else left
    if left in _NUMBERS and right in _NUMBERS:
        return max(left, right, key=_NUMBERS.index)
    return left if left is right else None


def widened(value: Value, type: type) -> str:
    """Return the source of a value as `type`, which must hold it."""
    if value.type is type:
        return value.text
    if value.type is NoneType:
        return ZEROS[type]
    text = f"choose({value.text}, 1, 0)" if value.type is bool else value.text
    return f"float({text})" if type is float else text


def name_of(type: type) -> str:
    return "None" if type is NoneType else type.__name__


class Unsupported(Exception):
    """Raised for code that cannot be compiled. The caller that knows the line turns it into the user's error."""
