"""SQL's constructors of arrays and maps, and the functions of arrays that the DSL lacks."""

from collections.abc import Callable

import pyarrow as pa

from streamgpu.expr.host import lists as host_lists
from streamgpu.expr.terms import Term, on_host
from streamgpu.expr.types import INT64

_ELEMENT_BYTES = 16


def array(*terms: Term) -> Term:
    return on_host(pa.list_(terms[0].type), host_lists.of_values, *terms, added_bytes=_ELEMENT_BYTES * len(terms))


def map_of(*terms: Term) -> Term:
    type = pa.map_(terms[0].type, terms[1].type)
    return on_host(type, host_lists.of_entries, *terms, added_bytes=_ELEMENT_BYTES * len(terms))


def as_map(entries: Term) -> Term:
    return on_host(pa.map_(*(each.type for each in entries.type.value_type)), host_lists.as_map, entries)


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "array": array,
    "map": map_of,
    "as_map": as_map,
    "array_concat": lambda *terms: on_host(terms[0].type, host_lists.concatenate, *terms),
    "array_position": lambda lists, item: on_host(INT64, host_lists.position, lists, item),
}
