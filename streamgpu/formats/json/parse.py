"""The complete parser. It checks any JSON value, and notes a token for each node of the table that it meets."""

from streamgpu.formats.json.scan import next_byte, scan_scalar, scan_string
from streamgpu.formats.json.table import (
    AFTER,
    HEADER_WORDS,
    MAX_NAME_BYTES,
    NAME_AT,
    NAME_LENGTH,
    NO_NODE,
    NODE_WORDS,
    PARENT,
    SLOT_MASK,
    SLOTS_AT,
    mix,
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
    TOO_DEEP,
    TRUNCATED,
    make_token,
)
from streamgpu.kernels.lang import Bytes, Longs, inline, load8, outline, scratch, shift_right

_TO_OBJECT = CLOSE_OBJECT - CLOSE_ARRAY


@inline
def _name_word(data: Bytes, at: int, stop: int) -> int:
    return load8(data, at) & shift_right(-1, 8 * max(at + 8 - stop, 0))


@inline
def _find_field(table: Longs, parent: int, data: Bytes, start: int, stop: int) -> int:
    state, at = parent, start
    while at < stop:
        state = mix(state, _name_word(data, at, stop))
        at += 8
    slot = state >> 32
    while True:
        node = table[table[SLOTS_AT] + (slot & table[SLOT_MASK])]
        if node == 0:
            return NO_NODE
        entry = HEADER_WORDS + node * NODE_WORDS
        if (table[entry + NAME_LENGTH] == stop - start) & (table[entry + PARENT] == parent):
            at, word = start, table[entry + NAME_AT]
            while at < stop and table[word] == _name_word(data, at, stop):
                at += 8
                word += 1
            if at >= stop:
                return node
        slot += 1


@outline
def _find_escaped_field(table: Longs, parent: int, data: Bytes, start: int, stop: int) -> int:
    name = scratch()
    length = unescape(data, start, stop, name, MAX_NAME_BYTES, False)
    return _find_field(table, parent, name, 0, length) if length >= 0 else NO_NODE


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
                    node = _find_field(table, holder, data, at + 1, stop - 1)
            at, byte = next_byte(data, stop, end)
            if byte != COLON:
                return at, NO_COLON
            at += 1
