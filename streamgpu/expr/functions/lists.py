"""The functions under `.list` and `.map`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa

from streamgpu.columns.types import decoded, element_type, is_list_like
from streamgpu.expr import nested
from streamgpu.expr.errors import ExpressionError
from streamgpu.expr.functions import decimals
from streamgpu.expr.functions.casts import adapt, cast, expect
from streamgpu.expr.functions.comparison import compare
from streamgpu.expr.functions.strings import Splitter, piece
from streamgpu.expr.host import lists as host_lists
from streamgpu.expr.rows import elements
from streamgpu.expr.terms import (
    HostCall,
    Literal,
    Term,
    choose,
    compute,
    field_of,
    holds,
    literal,
    negation,
    null_if,
    on_columns,
    on_host,
    present,
    require,
)
from streamgpu.expr.types import BOOL, FLOAT64, INT64, MAX_DECIMAL_DIGITS, NUMBERS, Family, family_of
from streamgpu.kernels.lang import INT_MAX

_NO_SUCH_ELEMENT = "has a list with no such element (null_on_oob=True gives null instead)"


def _element_type(term: Term, *families: Family) -> pa.DataType:
    """With `families`, the elements must be of one of them."""
    if not is_list_like(term.type) or pa.types.is_map(term.type):
        raise ExpressionError(f"expected a list, but found {term.type}")
    if families and family_of(element_type(term.type)) not in families:
        raise ExpressionError(
            f"expected a list of {' or '.join(each.value for each in families)}, but found {term.type}"
        )
    return element_type(term.type)


def _ordered_type(term: Term) -> pa.DataType:
    if family_of(type := _element_type(term)) is Family.OTHER:
        raise ExpressionError(f"values of type {type} have no order")
    return type


def _shorter(term: Term) -> pa.DataType:
    """Return the type of lists that have some of a list's elements."""
    return (pa.large_list if pa.types.is_large_list(term.type) else pa.list_)(_element_type(term))


def _ranges(term: Term) -> Term:
    return on_columns(decimals.PAIR, partial(nested.ranges, type=decimals.PAIR), term)


def _integer(term: Term) -> Term:
    return cast(expect(term, [Family.INTEGER], INT64), INT64)


def length(term: Term) -> Term:
    _element_type(term)
    return compute(INT64, "{0}[1]", _ranges(term))


def get(term: Term, given: Term | None = None, *, index: int = 0, null_on_oob: bool) -> Term:
    """The index is `given` as an expression, or else is `index`."""
    is_split = isinstance(term.op, HostCall) and isinstance(term.op.function, Splitter)
    if given is None and is_split and 0 <= index <= INT_MAX:
        assert isinstance(term.op, HostCall) and isinstance(term.op.function, Splitter)
        return require(*piece(term.args[0], term.op.function.by, index), _NO_SUCH_ELEMENT, strict=not null_on_oob)
    type, ranges = _element_type(term), _ranges(term)
    at = compute(INT64, "{1} + choose({1} < 0, {0}[1], 0)", ranges, _integer(given or literal(index, INT64)))
    short = compute(BOOL, "not below({1}, {0}[1])", ranges, at)
    place = compute(INT64, "choose({2}, -1, {0}[0] + {1})", ranges, at, short)
    element = on_columns(type, nested.element, term, place)
    return element if null_on_oob else require(element, short, _NO_SUCH_ELEMENT)


def slice_list(term: Term, offset: Term, count: Term | None = None) -> Term:
    """The part of the slice that lies before the start of the list counts towards its length."""
    type, ranges = _shorter(term), _ranges(term)
    start = compute(INT64, "{1} + choose({1} < 0, {0}[1], 0)", ranges, _integer(offset))
    first = compute(INT64, "min(max({1}, 0), {0}[1])", ranges, start)
    rest = compute(INT64, "{0}[1] - {1}", ranges, first)
    if count is not None:
        rest = compute(INT64, "min(max(max({0}, 0) + min({1}, 0), 0), {2})", _integer(count), start, rest)
    part = compute(decimals.PAIR, "({0}[0] + {1}, {2})", ranges, first, rest)
    return on_columns(type, partial(nested.with_ranges, type=type), term, part)


def tail(term: Term, count: Term) -> Term:
    offset = compute(INT64, "max({0} - max({1}, 0), 0)", length(term), _integer(count))
    return slice_list(term, offset)


def _sought(item: Term, type: pa.DataType) -> tuple[Term, Term]:
    """Return the item in the elements' type, and whether that type has no equal of it."""
    type = decoded(type)
    item = adapt(item, type)
    if item.type == type or item.family is Family.NULL:
        return cast(item, type), compute(BOOL, "False")
    compare("==", literal(None, type), item)  # It refuses types that cannot be compared.
    converted = cast(item, type, strict=False)
    return converted, compute(BOOL, "{0} & (not {1})", present(item), holds(compare("==", converted, item)))


def contains(term: Term, item: Term) -> Term:
    item, has_no_equal = _sought(item, _element_type(term))
    return compute(BOOL, "({0} >= 0) & (not {1})", on_columns(INT64, nested.place_of, term, item), has_no_equal)


def extreme(goal: int, term: Term) -> Term:
    return on_columns(_ordered_type(term), partial(nested.found, goal=goal), term)


def _totals(term: Term) -> tuple[Term, Term]:
    """Return the sums, as floats or as decimals of 38 digits, and the counts."""
    type = decoded(_element_type(term, *NUMBERS, Family.BOOL, Family.DURATION))
    if pa.types.is_decimal(type) and not decimals.is_usual(type):
        raise ExpressionError(f"decimal arithmetic is limited to {MAX_DECIMAL_DIGITS} digits")
    total = FLOAT64 if pa.types.is_floating(type) else pa.decimal128(MAX_DECIMAL_DIGITS, getattr(type, "scale", 0))
    both = pa.struct({"sum": total, "count": INT64})
    totals = on_columns(both, partial(nested.totals, type=both), term)
    sums = field_of(totals, "sum")
    return decimals.checked(sums) if pa.types.is_decimal(type) else sums, field_of(totals, "count")


def total(term: Term) -> Term:
    sums, family = _totals(term)[0], family_of(_element_type(term))
    if family is Family.DURATION:
        return cast(cast(sums, INT64), decoded(_element_type(term)))
    return sums if family in (Family.FLOAT, Family.DECIMAL) else cast(sums, INT64)


def mean(term: Term) -> Term:
    _element_type(term, *NUMBERS, Family.BOOL)
    sums, counts = _totals(term)
    return null_if(compute(FLOAT64, "{0} / float({1})", cast(sums, FLOAT64), counts), compute(BOOL, "{0} == 0", counts))


def has(value: bool, term: Term) -> Term:
    _element_type(term, Family.BOOL)
    return contains(term, literal(value, BOOL))


def _rearranged(function: Callable[..., pa.Array], term: Term, **options: Any) -> Term:
    return on_host(_shorter(term), partial(function, **options), term)


def sort(term: Term, descending: bool, nulls_last: bool) -> Term:
    _ordered_type(term)
    return _rearranged(host_lists.sort, term, descending=descending, nulls_last=nulls_last)


def join(term: Term, separator: str, ignore_nulls: bool) -> Term:
    _element_type(term, Family.TEXT)
    function = partial(host_lists.join, separator=separator, ignore_nulls=ignore_nulls)
    return on_host(pa.string(), function, term, copies=1 + len(separator.encode()) // 4)  # An element has 4 bytes.


def _map_type(term: Term) -> pa.DataType:
    if not pa.types.is_map(term.type):
        hint = ". For a struct's field, use .struct.field()" if pa.types.is_struct(term.type) else ""
        raise ExpressionError(f"expected a map, but found {term.type}{hint}")
    return term.type


def map_part(place: int, term: Term) -> Term:
    type = pa.list_(element_type(_map_type(term)).field(place).type)
    return on_columns(type, partial(nested.map_part, place=place, type=type), term)


def map_get(term: Term, key: Term) -> Term:
    is_literal = isinstance(key.op, Literal)
    sought, has_no_equal = _sought(key, _map_type(term).key_type)
    if not (is_literal and isinstance(sought.op, Literal)):
        sought = choose(has_no_equal, literal(None, sought.type), sought)  # No map has a null key.
    return on_columns(term.type.item_type, partial(nested.found, goal=elements.EQUAL, by_key=True), term, sought)


FUNCTIONS: dict[str, Callable[..., Term]] = {
    "list.len": length,
    "list.get": get,
    "list.first": partial(get, index=0, null_on_oob=True),
    "list.last": partial(get, index=-1, null_on_oob=True),
    "list.slice": slice_list,
    "list.tail": tail,
    "list.contains": contains,
    "list.min": partial(extreme, elements.LEAST),
    "list.max": partial(extreme, elements.MOST),
    "list.sum": total,
    "list.mean": mean,
    "list.any": partial(has, True),
    "list.all": lambda term: negation(has(False, term)),
    "list.sort": sort,
    "list.unique": partial(_rearranged, host_lists.unique),
    "list.reverse": partial(_rearranged, host_lists.reverse),
    "list.drop_nulls": partial(_rearranged, host_lists.drop_nulls),
    "list.join": join,
    "map.get": map_get,
    "map.keys": partial(map_part, 0),
    "map.values": partial(map_part, 1),
    "map.len": lambda term: length(map_part(0, term)),
    "map.contains_key": lambda term, key: contains(map_part(0, term), key),
}
