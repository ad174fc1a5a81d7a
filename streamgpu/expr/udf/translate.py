"""Translates a user's function into the kernel language."""

import ast
import enum
import hashlib
import inspect
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType, NoneType
from typing import Any

import numpy as np

from streamgpu.expr.rows import intrinsics, numbers, python, text
from streamgpu.expr.udf import library, operations
from streamgpu.expr.udf.code import (
    MAX_ROUNDS,
    NONE,
    NULL,
    ZEROS,
    CodeWriter,
    UdfModule,
    Unsupported,
    Value,
    common,
    name_of,
    widened,
)
from streamgpu.expr.udf.definition import SCALARS, Declared, Definition
from streamgpu.kernels.kernel import define
from streamgpu.kernels.lang import INT_MAX, INT_MIN

SYMBOLS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.LShift: "<<",
    ast.RShift: ">>",
    ast.MatMult: "@",
    ast.UAdd: "+",
    ast.USub: "-",
    ast.Invert: "~",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
NOT_CONSTANT: Any = object()
_COLLECTIONS = (tuple, list, set, frozenset, np.ndarray)
_MAX_COMPARED = 64


class _Translator:
    """One pass over a udf's statements and expressions, which writes their kernel source."""

    def __init__(self, definition: Definition, module: UdfModule, slots: dict[Any, Value]) -> None:
        """`slots` has what earlier passes learnt of the type of each local name, and of each choice of values."""
        self.definition = definition
        self.out = CodeWriter(module)
        self.slots = slots
        self.assigned: set[str] | None = set()
        """The names that have a value on every way to this point. None if there is no such way."""
        self._breaks: list[set[str] | None] = []
        """What is assigned at each way out of the innermost loop."""

    def function(self, name: str, body: Sequence[ast.stmt]) -> str:
        parameters = ["pool"]
        for at, (parameter, (type, optional)) in enumerate(self.definition.parameters.items()):
            value = Value(f"p{at}", type, f"has_p{at}" if optional else None)
            parameters += filter(None, (value.text, value.present))
            self._bind(parameter, value)
        self._block(body)
        self._return(NONE)
        start = [f"def {name}({', '.join(parameters)}):", "    status = rounds = 0"]
        for slot in self.slots.values():
            start += [f"    {slot.text} = {ZEROS[slot.type]}", *([f"    {slot.present} = False"] * bool(slot.present))]
        return "\n".join(start + self.out.lines) + "\n"

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            if self.assigned is None:
                return
            self.out.place = self.definition.place(statement)
            try:
                self._statement(statement)
            except Unsupported as error:
                raise self.definition.refuse(statement, str(error)) from None

    def _statement(self, node: ast.stmt) -> None:
        out = self.out
        match node:
            case ast.Return(value):
                self._return(NONE if value is None else self.value(value))
            case ast.Assign(targets, value):
                self._assign(targets, value)
            case ast.AnnAssign(target, _, value):
                if value is not None:
                    self._assign([target], value)
            case ast.AugAssign(target, op, value):
                name = _name(target)
                self._bind(name, operations.binary(out, SYMBOLS[type(op)], self.value(target), self.value(value)))
            case ast.If(test, body, orelse):
                before = set(self.assigned or ())
                with out.block(f"if {self.condition(test)}"):
                    self._block(body)
                after, self.assigned = self.assigned, before
                with out.block("else"):
                    self._block(orelse)
                self.assigned = _on_all([after, self.assigned])
            case ast.While(orelse=[_, *_]) | ast.For(orelse=[_, *_]):
                raise Unsupported("a loop cannot have an `else`")
            case ast.While(test, body):
                self._loop(lambda: self.condition(test), lambda: None, body, self.constant(test) in (True, 1))
            case ast.For(target, sequence, body):
                more, step = self._iterate(sequence)
                self._loop(lambda: more, lambda: self._bind(_name(target), step()), body, False)
            case ast.Break() | ast.Continue():
                self._breaks.append(self.assigned if isinstance(node, ast.Break) else None)
                out.line(ast.unparse(node))
                self.assigned = None
            case ast.Raise(error):
                out.fail_if("True", f"raises {ast.unparse(error) if error else 'an error'}")
                self._return(NONE)
            case ast.Assert(test):
                out.fail_if(f"not {self.condition(test)}", f"fails `{ast.unparse(node)}`")
            case ast.Expr(value):
                self.value(value)
            case ast.Pass():
                pass
            case _:
                kind = type(node).__name__
                raise Unsupported(f"a kernel has no `{_KEYWORDS.get(kind, kind.lower())}` statement")

    def _return(self, value: Value) -> None:
        type, out = self.definition.returns.type, self.out
        if common(value.type, type) is not type:
            raise Unsupported(f"it returns {name_of(value.type)} here, but is declared to return {type.__name__}")
        if value.present is not None:
            out.line(f"status = first_fault(status, choose({value.present}, 0, {NULL}))")
        result = out.let(type, widened(value, type)).text
        if type is str:
            out.line(f"return {result}[0], choose(status == 0, {result}[1], -status)")
        else:
            out.line(
                f"return {f'float_bits({result})' if type is float else widened(Value(result, type), int)}, -status"
            )
        self.assigned = None

    def _assign(self, targets: Sequence[ast.expr], node: ast.expr) -> None:
        """All of the right side is read before any name changes."""
        parts = node.elts if isinstance(node, ast.Tuple) and isinstance(targets[0], ast.Tuple) else [node]
        values = [self._copy(self.value(part)) for part in parts]
        for target in targets:
            names = target.elts if isinstance(target, ast.Tuple) else [target]
            if len(names) != len(values):
                raise Unsupported(f"`{ast.unparse(target)}` needs as many values, written out")
            for name, value in zip(names, values, strict=True):
                self._bind(_name(name), value)

    def _copy(self, value: Value) -> Value:
        present = value.present and self.out.let(bool, value.present).text
        return Value(self.out.let(value.type, value.text).text, value.type, present)

    def _bind(self, name: str, value: Value) -> None:
        self.store(name, value)
        if self.assigned is not None:
            self.assigned.add(name)

    def _loop(
        self, more: Callable[[], str], begin: Callable[[], None], body: Sequence[ast.stmt], endless: bool
    ) -> None:
        out, before, outer = self.out, set(self.assigned or ()), self._breaks
        out.module.loops, self._breaks = True, []
        with out.block("while status == 0"):
            with out.block(f"if not {more()}"):
                out.line("break")
            out.line("rounds += 1")
            out.fail_if(f"rounds > {MAX_ROUNDS}", f"has looped {MAX_ROUNDS:,} times in one row")
            begin()
            self._block(body)
        self.assigned, self._breaks = _on_all(self._breaks) if endless else before, outer

    def _iterate(self, node: ast.expr) -> tuple[str, Callable[[], Value]]:
        """Return the test for another item, and what takes it."""
        out = self.out
        if isinstance(node, ast.Call) and self.constant(node.func) is range and 1 <= len(node.args) <= 3:
            return self._range([out.let(int, library.index_of(out, self.value(each))).text for each in node.args])
        at = out.let(int, "0").text
        if (table := self.table(node)) is not None:

            def item() -> Value:
                value = table[1](at)
                out.line(f"{at} += 1")
                return value

            return f"({at} < {table[0]})", item
        if isinstance(node, ast.Call) or (whole := self.value(node)).type is not str:
            raise Unsupported("`for` goes over a range(), a str, or a constant tuple or list")
        string = out.let(str, out.sure(whole).text).text

        def character() -> Value:
            value = out.let(str, f"({string}[0] + {at}, skip_chars({string}, {at}, 1) - {at})")
            out.line(f"{at} += {value.text}[1]")
            return value

        return f"({at} < {string}[1])", character

    def _range(self, limits: Sequence[str]) -> tuple[str, Callable[[], Value]]:
        out = self.out
        start, stop, step = ["0", *limits, "1"] if len(limits) == 1 else [*limits, "1"][:3]
        if len(limits) == 3:
            out.fail_if(f"{step} == 0", "has a range() with a step of 0")
        at = out.let(int, start).text

        def number() -> Value:
            value = out.let(int, at)
            out.line(f"{at} = choose(add_overflows({at}, {step}), {stop}, {at} + {step})")
            return value

        return f"((({step} > 0) & ({at} < {stop})) | (({step} < 0) & ({at} > {stop})))", number

    def store(self, key: str | ast.expr, value: Value) -> Value:
        """Put a value in a name or a choice, which grows to hold it."""
        known = self.slots.get(key, Value(f"v{len(self.slots)}_{key if isinstance(key, str) else ''}", NoneType))
        type = common(known.type, value.type)
        if type is None:
            shown = key if isinstance(key, str) else ast.unparse(key)
            raise Unsupported(f"`{shown}` would be both {name_of(known.type)} and {name_of(value.type)}")
        flag = f"has_{known.text}" if known.present or value.present else None
        self.slots[key] = slot = Value(known.text, type, flag)
        self.out.assign(slot, value)
        return slot

    def value(self, node: ast.expr) -> Value:
        if (constant := self.constant(node)) is not NOT_CONSTANT:
            return self.literal(constant, node)
        match node:
            case ast.Name(name):
                if self.assigned is not None and name not in self.assigned:
                    raise Unsupported(f"`{name}` may have no value here. Give it one on every way to this line")
                return self.slots[name]
            case ast.BinOp(left, op, right):
                return operations.binary(self.out, SYMBOLS[type(op)], self.value(left), self.value(right))
            case ast.UnaryOp(ast.Not(), operand):
                return self.out.let(bool, f"not {self.condition(operand)}")
            case ast.UnaryOp(op, operand):
                return operations.unary(self.out, SYMBOLS[type(op)], self.value(operand))
            case ast.BoolOp():
                return self._connect(node, self.value)
            case ast.IfExp(test, chosen, other):
                with self.out.block(f"if {self.condition(test)}"):
                    self.store(node, self.value(chosen))
                with self.out.block("else"):
                    return self.store(node, self.value(other))
            case ast.Compare(left, ops, rights):
                return self._chain(node, self.value(left), list(zip(ops, rights, strict=True)))
            case ast.Subscript(whole, index):
                return self._subscript(whole, index)
            case ast.Call():
                return self._call(node)
        raise Unsupported(f"`{ast.unparse(node)}` is not an int, a float, a bool or a str that a kernel can make")

    def condition(self, node: ast.expr) -> str:
        """Only its truth matters, so the sides of `and` and `or` may differ in type."""
        if isinstance(node, ast.BoolOp):
            return self._connect(node, lambda side: Value(self.condition(side), bool)).text
        return self.out.truth(self.value(node))

    def constant(self, node: ast.expr) -> Any:
        """Return the Python object that it stands for in every row, or `NOT_CONSTANT`."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if not self.definition.is_local(name):
                return self.definition.outer(node)
            case ast.Attribute(owner, name) if isinstance(found := self.constant(owner), ModuleType | type):
                if not hasattr(found, name):
                    raise Unsupported(f"`{ast.unparse(node)}` is not defined")
                return getattr(found, name)
            case ast.UnaryOp(ast.USub(), operand) if isinstance(number := self.constant(operand), int | float):
                return -number
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                values = tuple(map(self.constant, items))
                return NOT_CONSTANT if any(each is NOT_CONSTANT for each in values) else values
        return NOT_CONSTANT

    def literal(self, constant: Any, node: ast.expr) -> Value:
        constant = self._scalar(constant, node)
        self.out.module.identity[f"{ast.unparse(node)} = {constant!r}"] = None
        return NONE if constant is None else self.out.constant(constant)

    def table(self, node: ast.expr) -> tuple[int, Callable[[str], Value]] | None:
        """For a constant sequence of numbers or of strings: its length, and what reads it at an index within that."""
        if not isinstance(constant := self.constant(node), tuple | list | np.ndarray):
            return None
        items, out = [self._scalar(each, node) for each in constant], self.out
        kinds = set(map(type, items))
        if not kinds or not (kinds == {str} or kinds <= {bool, int, float}):
            raise Unsupported(f"`{ast.unparse(node)}` must hold one or more numbers, or one or more strings")
        out.module.identity[f"{ast.unparse(node)} = {items!r}"] = None
        if kinds == {str}:
            encoded = [each.encode() for each in items]
            out.module.longest_text = max(out.module.longest_text, *map(len, encoded))
            data = out.module.place(b"".join(encoded))
            ends = f"longs_at({out.module.place(np.cumsum([0, *map(len, encoded)], dtype=np.int64).tobytes())})"
            return len(items), lambda at: out.let(str, f"({data} + {ends}[{at}], {ends}[{at} + 1] - {ends}[{at}])")
        kind, reader = (float, "floats_at") if float in kinds else (int, "longs_at")
        address = out.module.place(np.array(items, np.float64 if kind is float else np.int64).tobytes())
        return len(items), lambda at: out.let(kind, f"{reader}({address})[{at}]")

    def _scalar(self, constant: Any, node: ast.expr) -> Any:
        if isinstance(constant, np.generic):
            constant = constant.item()
        elif isinstance(constant, enum.IntEnum | enum.StrEnum):
            constant = constant.value
        if type(constant) not in (*SCALARS, NoneType):
            raise Unsupported(f"`{ast.unparse(node)}` has a {type(constant).__name__}, not an int, float, bool or str")
        if isinstance(constant, int) and not INT_MIN <= constant <= INT_MAX:
            raise Unsupported(f"{constant} does not fit in 64 bits. Write it as a float")
        return constant

    def _connect(self, node: ast.BoolOp, evaluate: Callable[[ast.expr], Value]) -> Value:
        slot = self.store(node, evaluate(node.values[0]))
        for side in node.values[1:]:
            with self.out.block(f"if {'not ' * isinstance(node.op, ast.Or)}{self.out.truth(slot)}"):
                slot = self.store(node, evaluate(side))
        return slot

    def _chain(self, node: ast.Compare, left: Value, links: Sequence[tuple[ast.cmpop, ast.expr]]) -> Value:
        (op, other), out = links[0], self.out
        if isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn):
            if len(links) > 1 or (isinstance(op, ast.Is | ast.IsNot) and self.constant(other) is not None):
                raise Unsupported("`is` compares only with None, and neither it nor `in` can be chained")
            found = f"not {left.present or True}" if isinstance(op, ast.Is | ast.IsNot) else self._within(left, other)
            return out.let(bool, f"not ({found})" if isinstance(op, ast.IsNot | ast.NotIn) else found)
        right = self.value(other)
        slot = self.store(node, operations.compare(out, SYMBOLS[type(op)], left, right))
        if len(links) > 1:
            with out.block(f"if {slot.text}"):
                self.store(node, self._chain(node, right, links[1:]))
        return slot

    def _within(self, item: Value, node: ast.expr) -> str:
        if isinstance(constant := self.constant(node), _COLLECTIONS):
            if len(constant) > _MAX_COMPARED:
                raise Unsupported(f"`in` takes up to {_MAX_COMPARED} values. For more, pass in col(...).is_in(...)")
            members = [self.literal(each, node) for each in sorted(constant, key=repr)]
        elif isinstance(node, ast.Tuple | ast.List | ast.Set):
            members = [self.value(each) for each in node.elts]
        else:
            return f"contains({library.text_of(self.out, self.value(node))}, {library.text_of(self.out, item)})"
        return " | ".join(operations.compare(self.out, "==", item, each).text for each in members) or "False"

    def _subscript(self, whole: ast.expr, index: ast.expr) -> Value:
        out = self.out
        if (table := self.table(whole)) is not None:
            (count, read), at = table, library.index_of(out, self.value(index))
            outside = out.let(bool, f"({at} < {-count}) | ({at} >= {count})").text
            out.fail_if(outside, "has an index out of range")
            return read(out.let(int, f"choose({outside}, 0, choose({at} < 0, {at} + {count}, {at}))").text)
        text = library.text_of(out, self.value(whole))
        if not isinstance(index, ast.Slice):
            char = out.let(str, f"char_at({text}, {library.index_of(out, self.value(index))})")
            out.fail_if(f"{char.text}[1] == 0", "has an index out of range")
            return char
        if index.step is not None:
            raise Unsupported("a slice cannot have a step")
        start, stop = (each and library.index_of(out, self.value(each)) for each in (index.lower, index.upper))
        return out.let(str, f"slice_between({text}, {start or 0}, {stop or INT_MAX})")

    def _call(self, node: ast.Call) -> Value:
        called, shown = self.constant(node.func), ast.unparse(node.func)
        if isinstance(callee := getattr(called, "_definition", None), Definition):
            return self._call_udf(callee, node)
        if called is len and len(node.args) == 1 and (table := self.table(node.args[0])):
            return self.out.constant(table[0])
        if called is float and len(node.args) == 1 and self.constant(node.args[0]) in ("inf", "-inf", "nan"):
            return self.out.constant(float(self.constant(node.args[0])))
        if called is NOT_CONSTANT and isinstance(node.func, ast.Attribute):
            if node.func.attr not in library.STRING_METHODS:
                known = ", ".join(library.STRING_METHODS)
                raise Unsupported(f"it calls .{node.func.attr}(), but the only methods are those of a str: {known}")
            rule = partial(library.STRING_METHODS[node.func.attr], self.out, self.value(node.func.value))
        elif isinstance(called, Hashable) and called in library.FUNCTIONS:
            rule = partial(library.FUNCTIONS[called], self.out)
        else:
            hint = "Mark it with @sg.udf, or" if inspect.isfunction(called) else "Use `math` and other udfs, or"
            raise Unsupported(f"it calls `{shown}`, which a kernel cannot run. {hint} run Python in map_batches")
        if node.keywords or not _takes(rule, node.args):
            raise Unsupported(f"`{shown}` does not take these arguments in a kernel")
        return rule(*map(self.value, node.args))

    def _call_udf(self, callee: Definition, node: ast.Call) -> Value:
        out, arguments = self.out, ["pool"]
        try:
            named = {str(keyword.arg): keyword.value for keyword in node.keywords}
            bound = inspect.signature(callee.function).bind(*node.args, **named)
        except TypeError as error:
            raise Unsupported(f"`{callee.name}` is called wrongly: {error}") from None
        bound.apply_defaults()
        strict = []
        for name, (type, optional) in callee.parameters.items():
            given = bound.arguments[name]
            value = self.value(given) if isinstance(given, ast.expr) else self.literal(given, node)
            if common(value.type, type) is not type:
                raise Unsupported(
                    f'parameter "{name}" of `{callee.name}` is {type.__name__}, not {name_of(value.type)}'
                )
            arguments += [widened(value, type), *([value.present or "True"] if optional else [])]
            strict += [] if optional or value.present is None else [value.present]
        call = f"{_function(callee, out.module)}({', '.join(arguments)})"
        runs = " & ".join(["(status == 0)", *strict])
        result = out.let(str, f"{call} if {runs} else (0, -1)").text
        out.line(f"status = first_fault(status, choose({result}[1] < -1, -{result}[1], 0))")
        value = out.let(callee.returns.type, UNPACKED[callee.returns.type].format(result))
        return Value(value.text, value.type, out.let(bool, f"{result}[1] >= 0").text)


def _takes(rule: Callable[..., Value], arguments: Sequence[ast.expr]) -> bool:
    try:
        inspect.signature(rule).bind(*arguments)
    except TypeError:
        return False
    return True


UNPACKED = {
    int: "{0}[0]",
    bool: "{0}[0] != 0",
    float: "float_from_bits({0}[0])",
    str: "({0}[0], choose({0}[1] < 0, 0, {0}[1]))",
}
"""The value in the two words that a translated function returns."""


_HELPERS = {name: value for module in (intrinsics, numbers, python, text) for name, value in vars(module).items()}
_KEYWORDS = {"FunctionDef": "def", "ClassDef": "class", "ImportFrom": "import", "Delete": "del"}


@dataclass(frozen=True, eq=False)
class Translation:
    """A udf in the kernel language, with what a call of it needs."""

    name: str
    parameters: dict[str, Declared]
    returns: Declared
    function: Callable[..., Any]
    """In the kernel language. See `code` for what it takes and gives."""
    pool: bytes
    longest_text: int
    reasons: tuple[str, ...]
    loops: bool
    digest: str
    """Of the user's own syntax and constants, so that a checkpoint knows it in a later release."""

    def __str__(self) -> str:
        return f"{self.name} {self.digest}"


def translate(definition: Definition) -> Translation:
    module = UdfModule()
    name = _function(definition, module)
    digest = hashlib.sha256(repr(sorted(module.identity)).encode()).hexdigest()
    # Two functions of one name may meet in a kernel, as when one factory made both.
    unique = f"{name}_{hashlib.sha256(repr(module.sources).encode()).hexdigest()[:8]}"
    function = define(unique, "\n\n".join(module.sources).replace(f"def {name}(", f"def {unique}("), _HELPERS)
    facts = bytes(module.pool), module.longest_text, tuple(module.reasons), module.loops, digest
    return Translation(definition.name, definition.parameters, definition.returns, function, *facts)


def _function(definition: Definition, module: UdfModule) -> str:
    if definition in module.names:
        if (known := module.names[definition]) is None:
            raise Unsupported(f"`{definition.name}` calls itself, which a kernel cannot. Use a loop")
        return known
    name = f"udf{len(module.names)}_{definition.name if definition.name.isascii() else ''}"
    module.names[definition] = None
    body = list(definition.tree.body)
    if ast.get_docstring(definition.tree) is not None:
        del body[0]
    module.identity[repr((definition.parameters, definition.returns, list(map(ast.unparse, body))))] = None
    slots: dict[Any, Value] = {}
    while True:  # A name that is given an int and later a float is a float throughout, which takes another pass.
        before = dict(slots)
        source = _Translator(definition, module, slots).function(name, body)
        if slots == before:
            break
    module.sources.append(source)
    module.names[definition] = name
    return name


def _name(target: ast.expr) -> str:
    if not isinstance(target, ast.Name):
        raise Unsupported(f"only its own names can be assigned, not `{ast.unparse(target)}`")
    return target.id


def _on_all(ways: Sequence[set[str] | None]) -> set[str] | None:
    reached = [way for way in ways if way is not None]
    return set.intersection(*reached) if reached else None
