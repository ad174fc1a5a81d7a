"""Making structs, and reading their fields."""

from collections.abc import Callable
from functools import partial

import pyarrow as pa

from streamgpu.core.errors import suggest
from streamgpu.expr import nested
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.terms import Term, field_of, on_columns


def field(term: Term, name: str) -> Term:
    if not pa.types.is_struct(term.type):
        hint = ". For a map's value, use .map.get()" if pa.types.is_map(term.type) else ""
        raise ExpressionError(f"expected a struct, but found {term.type}{hint}")
    if (count := term.type.names.count(name)) != 1:
        known = f"{suggest(name, term.type.names)}Its fields are {', '.join(term.type.names)}"
        raise ExpressionError(f'the struct has {count or "no"} field{"s" * (count > 1)} "{name}". {known}')
    return field_of(term, name)


def struct(*fields: Term, names: list[str]) -> Term:
    if twice := [name for name in names if names.count(name) > 1]:
        raise ExpressionError(f'two fields are named "{twice[0]}". Rename one')
    type = pa.struct(zip(names, (term.type for term in fields), strict=True))
    return on_columns(type, partial(nested.struct, type=type), *fields)


FUNCTIONS: dict[str, Callable[..., Term]] = {"struct": struct, "struct.field": field}
