"""The CPU's two short cuts. The first uses that most records differ from their neighbours in their values alone.

The model is a record that the complete parser has accepted. Its layout is the texts between its values: keys, braces
and spaces. A record that has the same texts, with any well-formed values between them, is well-formed too and means
the same. A tile of records is taken through the layout together, a value at a time. Within one record each step must
wait for the last, but in a tile the steps of different records overlap, and what the model says is read only once.

A tile's `places` are four arrays of `TILE` words: an order of its rows; then by row, the record's start, its end, and
a cursor. Its `tokens` have a word for each node of each row.

The second short cut is for records that share no layout: keys in any order, and any of them missing. It takes a tile
of objects one member at a time. What the next key or value is cannot be predicted there, so the usual cases (plain
keys, integers, plain strings, a space at most) are told apart by arithmetic, not by branches.
"""

from streamgpu.formats.json.lists import likely_array_end
from streamgpu.formats.json.parse import clear_tokens, find_field, has_fields, parse_value
from streamgpu.formats.json.scan import next_byte, not_plain, scan_scalar, scan_string, skip_plain
from streamgpu.formats.json.table import (
    FIRST_COLUMN,
    FORM,
    HEADER_WORDS,
    NO_NODE,
    NODE_COUNT,
    NODE_WORDS,
    ROOM,
    TRUSTED,
)
from streamgpu.formats.json.tokens import (
    ARRAY,
    CLOSE_OBJECT,
    COLON,
    COMMA,
    DOT,
    INTEGER,
    MINUS,
    NINE,
    NUMBER,
    OBJECT,
    OPEN_ARRAY,
    OPEN_OBJECT,
    QUOTE,
    SPACE,
    STRING,
    TAG_MASK,
    TRUNCATED,
    ZERO,
    make_token,
    span,
)
from streamgpu.formats.json.vectors import WIDTH, bytes_between, bytes_differing
from streamgpu.kernels.lang import Bytes, Longs, address_of, inline, load8, longs_at, outline, trailing_zeros

TILE = 256
ORDER, STARTS, ENDS, CURSORS, PLACE_WORDS = range(0, 5 * TILE, TILE)

# What a step expects after its text, if not a tag. _END is the end of the record.
_NOTHING, _END = -1, -2

_Step = tuple[int, int, int, int, int]
"""Where the model has the text; its length, `WIDTH` at most; the byte after the value; its node; its room to nest."""


_KEY_END = QUOTE | COLON << 8


@inline
def _is_trusted(table: Longs, node: int) -> bool:
    return node != NO_NODE and table[HEADER_WORDS + node * NODE_WORDS + FORM] == TRUSTED


@outline
def _scan_any(data: Bytes, at: int, end: int, room: int, node: int, table: Longs) -> tuple[int, int]:
    """Return the value's end and its tag, which is above OBJECT for what no step takes."""
    if at >= end:
        return at, TRUNCATED
    byte = data[at]
    if byte != OPEN_ARRAY and byte != OPEN_OBJECT:
        return scan_scalar(data, at, end)
    if byte == OPEN_ARRAY and _is_trusted(table, node):
        stop = likely_array_end(data, at, end)
        return stop, ARRAY if stop >= 0 else TRUNCATED
    if node != NO_NODE and has_fields(table, node):
        return at, TRUNCATED
    stop, cause = parse_value(data, at, end, room, NO_NODE, table, table)  # With no node, it writes no token.
    return stop, max(cause, ARRAY + (byte == OPEN_OBJECT))


@inline
def _quick_end(data: Bytes, at: int, end: int, expected: int, follower: int) -> int:
    """The end of the value, if it is a plain string as expected, or a short number before `follower`. Otherwise -1."""
    if expected == STRING:
        stop = skip_plain(data, at + 1, end)
        return stop + 1 if data[at] == QUOTE and data[stop] == QUOTE else -1
    if expected != INTEGER and expected != NUMBER:
        return -1
    first = at + (data[at] == MINUS)
    others = ~bytes_between(data, first, ZERO, NINE)
    run = trailing_zeros(others)
    if run == 0 or (data[first] == ZERO and run > 1):
        return -1
    if expected == NUMBER:
        point, run = run, trailing_zeros(others & others - 1)
        if data[first + point] != DOT or run == point + 1:
            return -1
    return first + run if data[first + run] == follower else -1


@inline
def _step(
    data: Bytes, step: _Step, expected: int, table: Longs, places: Longs, tokens: Longs, first: int, live: int
) -> int:
    text, length, follower, node, room = step
    nodes, compared = table[NODE_COUNT], (1 << length) - 1
    while first < live:
        row = places[ORDER + first]
        at, end = places[CURSORS + row], places[ENDS + row]
        start, stop, tag = at + length, -1, expected
        if start <= end and bytes_differing(data, at, text) & compared == 0:
            if expected < 0:
                stop = start if expected == _NOTHING or start == end else -1
            else:
                stop = _quick_end(data, start, end, expected, follower)
                if stop < 0:
                    stop, tag = _scan_any(data, start, end, room, node, table)
                    stop = stop if tag <= OBJECT else -1
        if stop >= 0:
            places[CURSORS + row] = stop
            if node != NO_NODE:
                tokens[row * nodes + node] = make_token(start, stop, tag)
            first += 1
        else:
            live -= 1
            places[ORDER + first], places[ORDER + live] = places[ORDER + live], row
    return live


@outline
def _take_step(
    data: Bytes, step: _Step, expected: int, table: Longs, places: Longs, tokens: Longs, first: int, live: int
) -> int:
    """Take the rows from `first` to `live` in the order past a text, and the value after it.

    Those that fail move behind the rest. Return the new `live`. The common cases get loops of their own.
    """
    if expected == INTEGER:
        return _step(data, step, INTEGER, table, places, tokens, first, live)
    if expected == STRING:
        return _step(data, step, STRING, table, places, tokens, first, live)
    if expected == NUMBER:
        return _step(data, step, NUMBER, table, places, tokens, first, live)
    if expected == _END:
        return _step(data, step, _END, table, places, tokens, first, live)
    return _step(data, step, expected, table, places, tokens, first, live)


@outline
def follow_layout(data: Bytes, model: int, table: Longs, places: Longs, tokens: Longs, first: int, live: int) -> int:
    """Of the rows from `first` to `live` in the order, fill the tokens of those that are laid out as the row `model`.

    They move to the front. Return where they end. The others are for the complete parser to judge.
    """
    nodes, index = table[NODE_COUNT], first
    while index < live:
        places[CURSORS + places[ORDER + index]] = places[STARTS + places[ORDER + index]]
        index += 1
    at, end, room = places[STARTS + model], places[ENDS + model], table[ROOM]
    text = at
    while text < end and first < live:
        byte, expected, node, stop = data[at], _END, NO_NODE, end
        if at < end:
            room += (byte == CLOSE_OBJECT) - (byte == OPEN_OBJECT)
            at = scan_string(data, at, end)[0] if byte == QUOTE else at + 1
            if byte != COLON:
                continue
            at, byte = next_byte(data, at, end)
            node = nodes - 1
            while node != NO_NODE and span(tokens[model * nodes + node])[0] != at:
                node -= 1
            if byte == OPEN_OBJECT and (node == NO_NODE or has_fields(table, node)):
                continue
            stop, expected = _scan_any(data, at, end, room, NO_NODE, table)
        while at - text > WIDTH:
            live = _take_step(data, (text, WIDTH, 0, NO_NODE, 0), _NOTHING, table, places, tokens, first, live)
            text += WIDTH
        live = _take_step(data, (text, at - text, data[stop], node, room), expected, table, places, tokens, first, live)
        text = at = stop

    # Structs and missing fields have no step, and are as in the model.
    node = table[FIRST_COLUMN]
    while node < nodes:
        token, index = tokens[model * nodes + node], first
        while index < live and (token == 0) | (token & TAG_MASK == OBJECT) & has_fields(table, node):
            tokens[places[ORDER + index] * nodes + node] = token
            index += 1
        node += 1
    return live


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
    stop, cause = parse_value(data, start, end, table[ROOM] - 1, node - (node == 0), table, found)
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
