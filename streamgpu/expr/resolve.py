"""Checks an expression against a schema, and gives it a type."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from streamgpu.columns.batch import HIDDEN, Path
from streamgpu.expr.api import Expr, col
from streamgpu.expr.errors import ExpressionError, UnknownColumnError
from streamgpu.expr.functions import FUNCTIONS
from streamgpu.expr.functions.casts import decode
from streamgpu.expr.identity import identity, stable_name
from streamgpu.expr.syntax import AGGREGATES, SEQUENTIAL, SyntaxNode, describe, nodes_of, quote, walk, without_alias
from streamgpu.expr.terms import Literal, ReadColumn, Term

_READS = "col", "struct.field"


@dataclass(frozen=True, eq=False)
class Typed:
    """An expression that has been checked against a schema, with its type and the columns that it reads."""

    type: pa.DataType
    name: str
    """Its alias, or else the name of its leftmost column."""
    paths: frozenset[Path]
    """The columns and fields that it reads."""
    path: Path | None
    """Set if it is a column or field and nothing more, perhaps under an alias."""
    text: str
    term: Term = field(repr=False)
    node: SyntaxNode = field(repr=False)

    @cached_property
    def stable_name(self) -> str:
        """The name by which a checkpoint knows the expression."""
        return stable_name(self.node)

    @cached_property
    def identity(self) -> str:
        """The part of `stable_name` by which expressions are compared. It names the column in a buffer of rows."""
        return identity(self.stable_name)

    def __str__(self) -> str:
        return self.text


def resolve(expr: Expr, schema: pa.Schema) -> Typed:
    root = expr._node
    terms: dict[SyntaxNode, Term] = {}
    for node in nodes_of(root):
        terms[node] = _term(node, terms, schema)
        for term in walk([terms[node]], lambda term: () if term.source else term.args):
            term.source = term.source or node
    paths = {n: term.op.path for n, term in terms.items() if n.op in _READS and isinstance(term.op, ReadColumn)}
    # A struct that is only read for a field needs no other.
    whole = (arg for node in terms if node.op != "alias" and node not in paths for arg in node.args)
    read = frozenset(paths[node] for node in map(without_alias, (root, *whole)) if node in paths)
    term, path = terms[root], paths.get(without_alias(root))
    return Typed(term.type, _name(root, terms), read, path, describe(root), term, root)


def _term(node: SyntaxNode, terms: dict[SyntaxNode, Term], schema: pa.Schema) -> Term:
    args = [terms[arg] for arg in node.args]
    if node.op == "col":
        try:
            path, type = _find(node.options["name"], schema)
        except UnknownColumnError as error:
            if "bare" not in node.options:
                raise
            hint = f"In then() and otherwise(), a string names a column: for text, use sg.lit({quote(error.column)})."
            raise ExpressionError(f"{error} {hint}") from None
        return Term(type, ReadColumn(path))
    if node.op == "lit":
        constant = node.options["constant"]
        return Term(constant.type, Literal(constant.value, constant.adapts))
    if node.op == "alias":
        return args[0]
    if node.op in AGGREGATES:
        raise ExpressionError(f"`{describe(node)}` is an aggregate, so it belongs in aggregate(), after a window.")
    try:
        if node.op in SEQUENTIAL:
            raise ExpressionError("it looks at earlier rows, so it belongs in key_by(...).in_order().with_columns(...)")
        options = {"names": [_name(arg, terms) for arg in node.args]} if node.op == "struct" else node.options
        return FUNCTIONS[node.op](*map(decode, args), **options)
    except ExpressionError as error:
        raise ExpressionError(f"In `{describe(node)}`: {str(error).rstrip('.')}.") from None


def _find(name: str, schema: pa.Schema) -> tuple[Path, pa.DataType]:
    """At each level the longest name that fits is tried first, since a field's own name may have dots.

    A name that fits nothing as it is written may fit one column in another letter case, as a file's header has it.
    """
    pending: list[tuple[Path, list[pa.Field], str]] = [((), list(schema), name)]
    deepest: tuple[Path, list[pa.Field]] = (), list(schema)
    while pending:
        path, fields, rest = pending.pop()
        exact = [field for field in fields if field.name == rest]
        if len(exact) > 1:
            raise ExpressionError(f'There are {len(exact)} columns named "{name}".')
        if exact:
            return (*path, rest), exact[0].type
        if len(path) > len(deepest[0]):
            deepest = path, fields
        for parent in sorted(fields, key=lambda field: len(field.name)):
            if pa.types.is_struct(parent.type) and rest.startswith(f"{parent.name}."):
                pending.append(((*path, parent.name), list(parent.type), rest[len(parent.name) + 1 :]))
    if len(alike := list(_in_any_case(name.lower(), schema))) == 1:
        return alike[0]
    path, fields = deepest
    raise UnknownColumnError(name, (".".join((*path, f.name)) for f in fields if not f.name.startswith(HIDDEN)))


def _in_any_case(name: str, fields: Iterable[pa.Field], path: Path = ()) -> Iterator[tuple[Path, pa.DataType]]:
    for each in fields:
        if each.name.lower() == name:
            yield (*path, each.name), each.type
        elif pa.types.is_struct(each.type) and name.startswith(start := f"{each.name.lower()}."):
            yield from _in_any_case(name.removeprefix(start), each.type, (*path, each.name))


def _name(node: SyntaxNode, terms: dict[SyntaxNode, Term]) -> str:
    while node.op not in ("alias", "lit", *_READS):
        node = node.args[1 if node.op == "when" else 0]
    if node.op == "col" and isinstance(read := terms[node].op, ReadColumn):
        written = str(node.options["name"])
        return written[len(written) - len(read.path[-1]) :]  # In the letter case that the user gave it.
    return "literal" if node.op == "lit" else str(node.options["name"])


def columns_of(schema: pa.Schema) -> dict[str, Typed]:
    """Return each column as an expression."""
    return {name: resolve(col(name), schema) for name in schema.names}
