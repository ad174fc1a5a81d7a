"""An expression as the user wrote it, before any schema is known."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

_Item = TypeVar("_Item")

AGGREGATES = (
    *("count", "sum", "min", "max", "mean", "var", "first", "last", "min_by", "max_by"),
    *("n_unique", "approx_n_unique", "approx_quantile", "quantile", "median", "any", "all", "implode", "filter"),
)
Interpolation = Literal["nearest", "lower", "higher", "midpoint", "linear"]
"""What a quantile gives where it falls between two values."""
_ROLLING = "sum", "mean", "min", "max", "var", "std", "count", "n_unique", "first", "last"
SEQUENTIAL = ("shift", "ewm_mean", *(f"rolling_{name}" for name in _ROLLING))
"""The methods that look back over a key's earlier rows."""
CALENDAR_PERIOD = re.compile(r"([1-9][0-9]{0,5})(mo|q|y)")
MONTHS = {"mo": 1, "q": 3, "y": 12}
MIRRORED = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
"""Each comparison, and the one that means the same with its operands swapped."""
SQL = "sql."
"""Starts the name of an operation that only SQL has, or that has another meaning there."""
_INFIX = {"+", "-", "*", "/", "//", "%", "**", "==", "!=", "<", "<=", ">", ">=", "&", "|", "^"}
_PREFIX = {"negate": "-", "invert": "~"}
_MAX_TEXT = 600
_MAX_SHOWN_VALUES = 6


@dataclass(frozen=True, eq=False)
class SyntaxNode:
    """A node of an expression's syntax tree.

    `op` is an operator's symbol or a method's name, and `options` are its arguments that are not expressions.
    """

    op: str
    args: tuple["SyntaxNode", ...] = field(default=(), repr=False)
    options: dict[str, Any] = field(default_factory=dict)


def walk(roots: Iterable[_Item], children: Callable[[_Item], Iterable[_Item]]) -> list[_Item]:
    """Return each item once, after its children. No recursion, since users fold hundreds of terms into one."""
    done: dict[_Item, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        item, expanded = stack.pop()
        if expanded:
            done[item] = None
        elif item not in done:
            stack.append((item, True))
            stack.extend((child, False) for child in reversed(list(children(item))))
    return list(done)


def nodes_of(root: SyntaxNode) -> list[SyntaxNode]:
    return walk([root], lambda node: node.args)


def without_alias(node: SyntaxNode) -> SyntaxNode:
    while node.op == "alias":
        node = node.args[0]
    return node


def describe(root: SyntaxNode) -> str:
    """Return an expression much as it was written, with bare column names. A very long text loses its middle."""
    texts: dict[SyntaxNode, str] = {}
    for node in nodes_of(root):
        text = _text(node, [texts[arg] for arg in node.args])
        texts[node] = text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT // 3]} ... {text[-_MAX_TEXT // 3 :]}"
    return texts[root]


def _text(node: SyntaxNode, args: list[str]) -> str:
    op, options = node.op.removeprefix(SQL), node.options
    if "text" in options:  # An aggregate's result is shown as its call.
        return str(options["text"])
    if op == "col":
        name: str = options["name"]
        return name if all(part.isidentifier() for part in name.split(".")) else f"col({_show(name)})"
    if op == "lit":
        return str(options["constant"].text)
    if op == "alias":
        return args[0]
    if op == "when":
        branches = (f"when({test}).then({value})" for test, value in zip(args[:-1:2], args[1::2], strict=True))
        return f"{'.'.join(branches)}.otherwise({args[-1]})"
    if op == "udf":
        return f"{options['function'].name}({', '.join(args)})"
    if op != node.op and op not in _INFIX:
        given = [_show(value) for name, value in options.items() if name not in ("reason", "strict")]
        return f"{op.upper()}({', '.join(args + given)})"
    if op in ("coalesce", "struct") or not args:
        return f"{op}({', '.join(args)})"
    operands = [
        f"({text})" if without_alias(arg).op.removeprefix(SQL) in _INFIX or text.startswith(("-", "~")) else text
        for arg, text in zip(node.args, args, strict=True)
    ]
    if op in _INFIX:
        return f"{operands[0]} {op} {operands[1]}"
    if op in _PREFIX:
        return _PREFIX[op] + operands[0]
    if node.args[0].op == "lit":
        operands[0] = f"lit({args[0]})"
    shown = [_show(value) if at == 0 else f"{name}={_show(value)}" for at, (name, value) in enumerate(options.items())]
    return f"{operands[0]}.{op}({', '.join(args[1:] + shown)})"


def _show(value: Any) -> str:
    if isinstance(value, tuple):
        more = [f"... {len(value)} in all"] if len(value) > _MAX_SHOWN_VALUES else []
        return f"[{', '.join([item.text for item in value[:_MAX_SHOWN_VALUES]] + more)}]"
    return quote(value) if isinstance(value, str) else str(value)


def quote(text: str) -> str:
    shown = repr(text)
    return shown if '"' in text else f'"{shown[1:-1]}"'
