"""The complete parser. It checks any JSON value, and notes a token for each node of the table that it meets."""

from streamgpu.formats.json.scan import next_byte, scan_scalar, scan_string
from streamgpu.formats.json.table import (
    AFTER,
    HEADER_WORDS,
    MAX_NAME_BYTES,
    NAME_AT,
    NAME_HEAD,
    NAME_LENGTH,
    NAME_TAIL,
    NO_NODE,
    NODE_COUNT,
    NODE_WORDS,
    OTHERS,
    PARENT,
    SLOT_MASK,
    SLOTS_AT,
    first_slot,
)
from streamgpu.formats.json.text import unescape
from streamgpu.formats.json.tokens import (
    ARRAY,
    CLOSE_ARRAY,
    CLOSE_OBJECT,
    COLON,
    COMMA,
    ESCAPED,
    NO_COLON,
    NO_COMMA,
    NO_KEY,
    OBJECT,
    OPEN_ARRAY,
    OPEN_OBJECT,
    QUOTE,
    TAG_MASK,
    TOO_DEEP,
    TRUNCATED,
    make_token,
    span,
)
from streamgpu.kernels.lang import Bytes, Longs, count_ones, inline, load8, outline, scratch, shift_right

_TO_OBJECT = CLOSE_OBJECT - CLOSE_ARRAY


@inline
def clear_tokens(found: Longs, count: int) -> None:
    while count > 0:
        count -= 1
        found[count] = 0


@inline
def _others(table: Longs, parent: int) -> int:
    return table[HEADER_WORDS + parent * NODE_WORDS + OTHERS]


@inline
def has_fields(table: Longs, node: int) -> bool:
    return table[HEADER_WORDS + node * NODE_WORDS + AFTER] > node + 1


@inline
def find_field(table: Longs, parent: int, data: Bytes, start: int, stop: int) -> int:
    """The node that takes this key, or 0. A branch on which it is would often be mispredicted, so there is none."""
    length = stop - start
    size = 4 * min(length, 8)
    mask = ~(-1 << size << size)
    head, tail = load8(data, start) & mask, load8(data, max(stop - 8, start)) & mask
    slot, count, others = first_slot(parent, length, head, tail), table[NODE_COUNT], _others(table, parent)
    while True:
        node = table[table[SLOTS_AT] + (slot & table[SLOT_MASK])]
        entry = HEADER_WORDS + node * NODE_WORDS
        different = table[entry + NAME_HEAD] ^ head | table[entry + NAME_TAIL] ^ tail
        different |= table[entry + NAME_LENGTH] ^ length | table[entry + PARENT] ^ parent
        at = 8
        while at + 8 < length and different == 0:
            different = table[table[entry + NAME_AT] + (at >> 3)] ^ load8(data, start + at)
            at += 8
        if min(count_ones(different), node) == 0:  # An `or` would be compiled to two branches.
            return node * (node < count) + others * (node == 0)
        slot += 1


@outline
def _find_escaped_field(table: Longs, parent: int, data: Bytes, start: int, stop: int) -> int:
    name = scratch()
    length = unescape(data, start, stop, name, MAX_NAME_BYTES, False)
    return find_field(table, parent, name, 0, length) if length >= 0 else _others(table, parent)


@outline
def parse_value(data: Bytes, at: int, end: int, room: int, node: int, table: Longs, found: Longs) -> tuple[int, int]:
    """Parse the value that is next, nested `room` deep at most, as `node`, which may be NO_NODE.

    `found` has a token for each node, and starts as zeros. Return the value's end and 0, or a place and a cause.
    """
    depth = 0
    inner, outer = 0, 0  # A stack of 128 bits: 1 for each open object, and 0 for each open array.
    holder, holder_depth = NO_NODE, 0  # The innermost open object or array that is a node.
    while True:
        at, byte = next_byte(data, at, end)
        if at >= end:
            return end, TRUNCATED
        if node != NO_NODE and found[node] != 0:
            # The last of two equal keys wins, so nothing of the first may stay.
            within = node + 1
            while within < table[HEADER_WORDS + node * NODE_WORDS + AFTER]:
                found[within] = 0
                within += 1
        opened = (byte == OPEN_OBJECT) | (byte == OPEN_ARRAY)
        if opened:
            if depth >= room:
                return at, TOO_DEEP
            depth += 1
            outer = outer << 1 | shift_right(inner, 63)
            inner = inner << 1 | (byte == OPEN_OBJECT)
            if node != NO_NODE:
                found[node] = make_token(at, at, ARRAY + (inner & 1))
                holder, holder_depth = node, depth
            at += 1
        else:
            stop, tag = scan_scalar(data, at, end)
            if tag > OBJECT:
                return stop, tag
            if node != NO_NODE:
                found[node] = make_token(at, stop, tag)
            at = stop

        while True:
            if depth == 0:
                return at, 0
            at, byte = next_byte(data, at, end)
            if byte != CLOSE_ARRAY + _TO_OBJECT * (inner & 1):
                break
            if depth == holder_depth:
                found[holder] = make_token(span(found[holder])[0], at + 1, found[holder] & TAG_MASK)
                holder = table[HEADER_WORDS + holder * NODE_WORDS + PARENT]
                holder_depth -= 1
            depth -= 1
            inner = shift_right(inner, 1) | outer << 63
            outer = shift_right(outer, 1)
            opened = False
            at += 1
        if not opened:
            if byte != COMMA:
                return at, NO_COMMA
            at, byte = next_byte(data, at + 1, end)

        node = NO_NODE
        if inner & 1:
            if byte != QUOTE:
                return at, NO_KEY
            stop, tag = scan_string(data, at, end)
            if tag > OBJECT:
                return stop, tag
            if depth == holder_depth:
                if tag == ESCAPED:
                    node = _find_escaped_field(table, holder, data, at + 1, stop - 1)
                else:
                    node = find_field(table, holder, data, at + 1, stop - 1)
                node -= node == 0
            at, byte = next_byte(data, stop, end)
            if byte != COLON:
                return at, NO_COLON
            at += 1
