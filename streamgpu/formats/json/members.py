"""The CPU's second short cut, for records that share no layout: keys in any order, and any of them missing.

It takes a tile of objects (see `layout`) one member at a time. What the next key or value is cannot be predicted here,
so the usual cases (plain keys, integers, plain strings, a space at most) are told apart by arithmetic, not by branches.
"""

from streamgpu.formats.base import MAX_NESTING
from streamgpu.formats.json.layout import CURSORS, ENDS, ORDER, STARTS
from streamgpu.formats.json.parse import clear_tokens, find_field, parse_value
from streamgpu.formats.json.scan import not_plain
from streamgpu.formats.json.table import NODE_COUNT
from streamgpu.formats.json.tokens import (
    CLOSE_OBJECT,
    COLON,
    COMMA,
    INTEGER,
    MINUS,
    NINE,
    OBJECT,
    OPEN_OBJECT,
    QUOTE,
    SPACE,
    STRING,
    ZERO,
    make_token,
)
from streamgpu.formats.json.vectors import WIDTH, bytes_between
from streamgpu.kernels.lang import Bytes, Longs, address_of, inline, load8, longs_at, outline, trailing_zeros

_KEY_END = QUOTE | COLON << 8


@inline
def _take_member(data: Bytes, at: int, end: int, table: Longs, found: Longs) -> int:
    """`at` follows a brace or a comma. Return where the value ends, or `end` if the member is not a usual one.

    The root's token is overwritten, by values that are no node's.
    """
    key = at + 1 + (data[at] == SPACE)
    at = key + trailing_zeros(not_plain(data, key) | 1 << WIDTH)
    start = at + 2 + (data[at + 2] == SPACE)
    if start >= end or data[key - 1] != QUOTE or load8(data, at) & 0xFFFF != _KEY_END:
        return end
    node = find_field(table, 0, data, key, at)

    lead = data[start]
    quoted, negative = int(lead == QUOTE), int(lead == MINUS)
    in_string = not_plain(data, start) & ~1 | not_plain(data, start + WIDTH) << WIDTH
    in_number = ~(bytes_between(data, start, ZERO, NINE) | negative)
    last = start + trailing_zeros(in_string & -quoted | in_number & quoted - 1)
    digits = last - start - negative
    # Each of these is 0 for a good value of its kind.
    bad_string, bad_number = data[last] ^ QUOTE, (digits == 0) + (data[start + negative] == ZERO) * (digits - 1)
    stop = last + quoted
    if bad_string & -quoted | bad_number & quoted - 1 == 0 and (data[stop] == COMMA or stop + 1 == end):
        found[node] = make_token(start, stop, INTEGER + (STRING - INTEGER) * quoted)
        return stop
    stop, cause = parse_value(data, start, end, MAX_NESTING - 1, node - (node == 0), table, found)
    return stop if cause == 0 else end


@outline
def follow_members(data: Bytes, table: Longs, places: Longs, tokens: Longs, first: int, live: int) -> int:
    """Of the rows from `first` to `live` in the order, fill the tokens of those that are usual objects.

    They move to the front. Return where they end. The others are for the complete parser to judge.
    """
    nodes, before = table[NODE_COUNT], OPEN_OBJECT
    while first < live:
        index = first
        while index < live:
            row = places[ORDER + index]
            found, end = longs_at(address_of(tokens) + 8 * nodes * row), places[ENDS + row]
            at = places[(STARTS if before == OPEN_OBJECT else CURSORS) + row]
            if before == OPEN_OBJECT:
                clear_tokens(found, nodes)
            at = _take_member(data, at + 1, end, table, found) if data[at] == before else end
            if at >= end:
                live -= 1
                places[ORDER + index], places[ORDER + live] = places[ORDER + live], row
                continue
            places[CURSORS + row] = at
            if at + 1 == end and data[at] == CLOSE_OBJECT:
                found[0] = OBJECT
                places[ORDER + index], places[ORDER + first] = places[ORDER + first], row
                first += 1
            index += 1
        before = COMMA
    return first
