"""Names an expression for a checkpoint, which must know it again in another process and a later release.

A column is its name, in JSON's quotes unless that is made of identifiers and dots. Anything else is its text, " #"
and a digest. The text is only for people: it leaves things out, and its wording may change. The digest must not.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from streamgpu.expr.constants import Constant
from streamgpu.expr.syntax import SyntaxNode, describe, nodes_of, without_alias

NAMED = "named"
"""The operation of a node that stands for an expression by its text and its digest."""
_DIGITS = 16
_DIGEST = re.compile(rf" (#[0-9a-f]{{{_DIGITS}}})$")


def stable_name(root: SyntaxNode) -> str:
    """Aliases make no difference, nor does the order of `is_in`'s values, which in a set varies between processes."""
    root = without_alias(root)
    if root.op == "col":
        name: str = root.options["name"]
        return name if all(part.isidentifier() for part in name.split(".")) else json.dumps(name, ensure_ascii=False)
    known = named(root).options
    return f"{known['text']} #{known['digest'][:_DIGITS]}"


def named(root: SyntaxNode) -> SyntaxNode:
    """Return a single node that has the expression's identity, alone or as a part of another expression."""
    root = without_alias(root)
    if root.op == "col":
        return SyntaxNode("col", options={"name": root.options["name"]})
    ordered: dict[SyntaxNode, SyntaxNode] = {}
    digests: dict[SyntaxNode, str] = {}
    for node in nodes_of(root):
        options = {name: _ordered(value) for name, value in node.options.items() if name != "bare"}
        ordered[node] = replace(node, args=tuple(ordered[arg] for arg in node.args), options=options)
        shape = [node.op, [digests[arg] for arg in node.args], {name: _plain(each) for name, each in options.items()}]
        digest = hashlib.sha256(json.dumps(shape, sort_keys=True).encode()).hexdigest()
        digests[node] = (
            digests[node.args[0]] if node.op == "alias" else options["digest"] if node.op == NAMED else digest
        )
    return SyntaxNode(NAMED, options={"text": describe(ordered[root]), "digest": digests[root]})


def identity(name: str) -> str:
    """Return the part of a stable name by which two are compared."""
    return found[1] if (found := _DIGEST.search(name)) else name


def identity_over(root: SyntaxNode, columns: Mapping[str, str | SyntaxNode]) -> str:
    """Return the identity that the expression would have if its columns had other names, or were other expressions."""
    renamed: dict[SyntaxNode, SyntaxNode] = {}
    for node in nodes_of(root):
        if node.op != "col":
            renamed[node] = replace(node, args=tuple(renamed[arg] for arg in node.args))
        else:
            other = columns[node.options["name"]]
            renamed[node] = replace(node, options={"name": other}) if isinstance(other, str) else other
    return identity(stable_name(renamed[root]))


def readable(name: str) -> str:
    return _DIGEST.sub("", name)


def _ordered(option: Any) -> Any:
    return tuple(sorted(option, key=_plain)) if type(option) is tuple else option


def _plain(option: Any) -> Any:
    if isinstance(option, Constant):
        return [str(option.type), repr(option.value)]
    return [_plain(each) for each in option] if isinstance(option, tuple) else str(option)
