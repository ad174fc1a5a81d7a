"""The CPU's short cut: most records differ from an earlier one in their values alone.

A layout is learned from a record that the complete parser has accepted. It is a step for each value that is not an
object: the text between the value before and this one (keys, braces, spaces), and the node that the value fills. A last
step has the text that ends the record. A record that has the same texts, with any well-formed values between them, is
well-formed too and means the same. The texts stay where they are in the chunk, so a layout lasts for one launch.
"""

from streamgpu.formats.base import MAX_NESTING
from streamgpu.formats.json.parse import parse_value
from streamgpu.formats.json.scan import next_byte, scan_scalar, scan_string
from streamgpu.formats.json.table import NO_NODE, NODE_COUNT
from streamgpu.formats.json.tokens import (
    ARRAY,
    CLOSE_OBJECT,
    COLON,
    OBJECT,
    OPEN_ARRAY,
    OPEN_OBJECT,
    QUOTE,
    make_token,
    span,
)
from streamgpu.formats.json.vectors import WIDTH, bytes_differing
from streamgpu.kernels.lang import Bytes, Longs, inline, outline, trailing_zeros

_TEXT_AT, _TEXT_LENGTH, _NODE, _ROOM, _STEP_WORDS = range(5)
LAYOUT_WORDS = 1024 * _STEP_WORDS


@outline
def learn_layout(data: Bytes, at: int, end: int, table: Longs, found: Longs, layout: Longs, tokens: Longs) -> int:
    """Learn from an object whose tokens are `found`. Return where the last step is, or -1 if there are too many.

    `tokens` is for `follow_layout`, and gets those that no step changes: of objects, and of missing fields. It has a
    spare word at its end, for the values that are no node's.
    """
    nodes = table[NODE_COUNT]
    node = 0
    while node < nodes:
        tokens[node] = found[node]
        node += 1
    step, text, room = 0, at, MAX_NESTING
    while at < end:
        byte = data[at]
        at = scan_string(data, at, end)[0] if byte == QUOTE else at + 1
        room += (byte == CLOSE_OBJECT) - (byte == OPEN_OBJECT)
        if byte == COLON:
            at, byte = next_byte(data, at, end)
            if byte != OPEN_OBJECT:
                node = 0
                while node < nodes and span(found[node])[0] != at:
                    node += 1
                layout[step + _TEXT_AT], layout[step + _TEXT_LENGTH] = text, at - text
                layout[step + _NODE], layout[step + _ROOM] = node, room
                step += _STEP_WORDS
                if step == LAYOUT_WORDS:
                    return -1
                text = at = parse_value(data, at, end, room, NO_NODE, table, found)[0]
    layout[step + _TEXT_AT], layout[step + _TEXT_LENGTH] = text, end - text
    return step


@inline
def follow_layout(data: Bytes, at: int, end: int, table: Longs, layout: Longs, last: int, tokens: Longs) -> bool:
    """Fill `tokens` if the record is well-formed and has the layout. If not, it is for the complete parser to judge."""
    step = 0
    while True:
        text, length = layout[step + _TEXT_AT], layout[step + _TEXT_LENGTH]
        start = at + length
        if start > end:
            return False
        while length > WIDTH:
            length -= WIDTH
            if bytes_differing(data, start - length - WIDTH, text) != 0:
                return False
            text += WIDTH
        if trailing_zeros(bytes_differing(data, start - length, text)) < length:
            return False
        if step == last or start == end:
            return (step == last) & (start == end)
        at, tag = scan_scalar(data, start, end)
        if tag > OBJECT:
            if data[start] != OPEN_ARRAY:
                return False
            at, cause = parse_value(data, start, end, layout[step + _ROOM], NO_NODE, table, tokens)
            if cause != 0:
                return False
            tag = ARRAY
        tokens[layout[step + _NODE]] = make_token(start, at, tag)
        step += _STEP_WORDS
