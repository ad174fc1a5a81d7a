"""The CPU's short cut for records that differ from their neighbours in their values alone, as most do.

The model is a record that the complete parser has accepted. Its layout is the texts between its values: keys, braces
and spaces. A record that has the same texts, with any well-formed values between them, is well-formed too and means
the same. A tile of records is taken through the layout together, a value at a time. Within one record each step must
wait for the last, but in a tile the steps of different records overlap, and what the model says is read only once.

A tile's `places` are arrays with a word for each row: an order of the rows; by row, the record's start and its end;
and by place in that order, a cursor. Its `tokens` have a word for each node of each row. A cursor may run on into the
next record, but then it cannot stop at its own record's end, and so the row fails.
"""

from streamgpu.formats.json.lists import likely_array_end
from streamgpu.formats.json.parse import has_fields, parse_value
from streamgpu.formats.json.scan import next_byte, scan_scalar, scan_string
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
    DOT,
    ESCAPED,
    INTEGER,
    NINE,
    NUMBER,
    OBJECT,
    OPEN_ARRAY,
    OPEN_OBJECT,
    QUOTE,
    STRING,
    TAG_MASK,
    TRUNCATED,
    ZERO,
    make_token,
    span,
)
from streamgpu.formats.json.vectors import (
    BLOCK,
    WIDTH,
    block_not_plain,
    bytes_between,
    bytes_differing,
    fetch_ahead,
    match_text_then_digits,
    match_text_then_plain,
)
from streamgpu.kernels.lang import (
    INT_MIN,
    Bytes,
    Longs,
    address_of,
    bytes_at,
    inline,
    longs_at,
    outline,
    trailing_zeros,
)

TILE = 128
"""So many usual records and their places stay in the first-level cache."""
ARRAY_WORDS = TILE + 8  # So that the same row of two arrays is never 4 KB apart, which would stall its loads.
ORDER, STARTS, ENDS, CURSORS = range(0, 4 * ARRAY_WORDS, ARRAY_WORDS)

# A layout is where its steps end, and then each step: a `_Step`, and what it expects.
_STEPS_END, _FIRST_STEP, _STEP_WORDS, _MOST_STEPS = 0, 1, 6, 1024

# What a step expects after its text, if not a tag. _END is the end of the record. A struct or a missing field has no
# text to pass, so its step has the model's token in place of one, which is the _SAME_TOKEN for every row.
_NOTHING, _END, _SAME_TOKEN, _LONG_STRING = -1, -2, -3, OBJECT + 1
_SHORT_STRING = BLOCK - 8
"""If the model's string and its text are longer than this, others may well need a second block."""
_SPARE_DIGITS = 3

_Step = tuple[int, int, int, int, int]
"""Where the model has the text; its length, `WIDTH` at most; the byte after the value; its node; its room to nest."""
_Tile = tuple[Longs, int, int, int]
"""Its tokens; how many each row has; a place that no record goes beyond; about how far on the next tile is."""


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
def _pass_usual(data: Bytes, step: _Step, expected: int, tile: _Tile, places: Longs, first: int, live: int) -> int:
    """These are the decoder's hottest loops, so each check leaves at once, for `_take_step` to look closer."""
    text, length, follower, node, _ = step
    tokens, nodes, limit, ahead = tile
    is_string = (expected == STRING) | (expected == _LONG_STRING)
    # Tokens are linear in their places, so most of one is the same for every row.
    token = make_token(length, length, STRING if is_string else expected) - make_token(0, length, 0)
    column, next_tile = longs_at(address_of(tokens) + 8 * node), bytes_at(address_of(data) + ahead)
    while first < live:
        at = places[CURSORS + first]
        fetch_ahead(next_tile, at)
        if expected < 0:
            run = length
            if bytes_differing(data, at, text) & (1 << length) - 1 != 0:
                break
            if expected == _END and at + run != places[ENDS + places[ORDER + first]]:
                break
        elif is_string:
            run = match_text_then_plain(data, at, text, length + 1)
            if expected == _LONG_STRING:
                run += trailing_zeros(block_not_plain(data, at + BLOCK) | INT_MIN) & -(run >> 6)
            if run <= length or data[at + run] != QUOTE:
                break
            run += 1
        else:
            run = match_text_then_digits(data, at, text, length)
            if run <= length:
                if run < length or data[at + run] != ZERO:
                    break
                run += 1
            if expected == NUMBER:
                decimals = trailing_zeros(~bytes_between(data, at + run + 1, ZERO, NINE))
                if data[at + run] != DOT or decimals == 0:
                    break
                run += 1 + decimals
            if data[at + run] != follower:
                break
        if at + run > limit:
            break
        places[CURSORS + first] = at + run
        if expected >= 0 and node != NO_NODE:
            column[places[ORDER + first] * nodes] = token + (at << 32) + make_token(0, run, 0)
        first += 1
    return first


@outline
def _pass_usual_rows(data: Bytes, step: _Step, expected: int, tile: _Tile, places: Longs, first: int, live: int) -> int:
    """Take rows past a text and a usual value, and return the first that has not. Each kind gets its own loop."""
    if expected == INTEGER:
        return _pass_usual(data, step, INTEGER, tile, places, first, live)
    if expected == STRING:
        return _pass_usual(data, step, STRING, tile, places, first, live)
    if expected == _LONG_STRING:
        return _pass_usual(data, step, _LONG_STRING, tile, places, first, live)
    if expected == NUMBER:
        return _pass_usual(data, step, NUMBER, tile, places, first, live)
    if expected == _END:
        return _pass_usual(data, step, _END, tile, places, first, live)
    return _pass_usual(data, step, _NOTHING, tile, places, first, live)


@outline
def _take_step(
    data: Bytes, step: _Step, expected: int, tile: _Tile, table: Longs, places: Longs, first: int, live: int
) -> int:
    """Take the rows from `first` to `live` in the order past a text, and the value after it.

    Those that fail move behind the rest. Return the new `live`.
    """
    text, length, _, node, room = step
    tokens, nodes, _, _ = tile
    has_loop = (expected < 0) | (INTEGER <= expected <= STRING) | (expected == _LONG_STRING)
    while first < live:
        if has_loop:
            first = _pass_usual_rows(data, step, expected, tile, places, first, live)
            if first == live:
                break
        row, at = places[ORDER + first], places[CURSORS + first]
        start, stop, end, tag = at + length, at, places[ENDS + row], TRUNCATED
        if expected >= 0 and start <= end and bytes_differing(data, at, text) & (1 << length) - 1 == 0:
            stop, tag = _scan_any(data, start, end, room, node, table)
        if tag > OBJECT:
            live -= 1
            places[ORDER + first], places[ORDER + live] = places[ORDER + live], row
            places[CURSORS + first] = places[CURSORS + live]
            continue
        places[CURSORS + first] = stop
        if node != NO_NODE:
            tokens[row * nodes + node] = make_token(start, stop, tag)
        first += 1
    return live


@inline
def layout_words(nodes: int) -> int:
    """The size of a layout for a table of so many nodes."""
    return _FIRST_STEP + _STEP_WORDS * (_MOST_STEPS + nodes)


@inline
def _add_step(layout: Longs, step: _Step, expected: int) -> None:
    at = layout[_STEPS_END]
    layout[at], layout[at + 1], layout[at + 2], layout[at + 3], layout[at + 4] = step
    layout[at + 5], layout[_STEPS_END] = expected, at + _STEP_WORDS


@outline
def learn_layout(data: Bytes, at: int, end: int, table: Longs, found: Longs, layout: Longs) -> bool:
    """Write the steps of a record whose tokens have been `found`. Return False if it has too many."""
    nodes, text, room, layout[_STEPS_END] = table[NODE_COUNT], at, table[ROOM], _FIRST_STEP
    while text < end:
        byte, expected, node, stop = data[at], _END, NO_NODE, end
        if at < end:
            room += (byte == CLOSE_OBJECT) - (byte == OPEN_OBJECT)
            at = scan_string(data, at, end)[0] if byte == QUOTE else at + 1
            if byte != COLON:
                continue
            at, byte = next_byte(data, at, end)
            node = nodes - 1
            while node != NO_NODE and span(found[node])[0] != at:
                node -= 1
            if byte == OPEN_OBJECT and (node == NO_NODE or has_fields(table, node)):
                continue
            stop, expected = _scan_any(data, at, end, room, NO_NODE, table)
        if (layout[_STEPS_END] - _FIRST_STEP) // _STEP_WORDS + (at - text) // WIDTH + 2 > _MOST_STEPS:
            return False
        # A number must be in one vector with its text, though it may be a little longer than the model's.
        most = max(WIDTH - _SPARE_DIGITS - (stop - at), 0) if INTEGER <= expected <= NUMBER else WIDTH
        while at - text > most:
            length = min(at - text, WIDTH)
            _add_step(layout, (text, length, 0, NO_NODE, 0), _NOTHING)
            text += length
        if STRING <= expected <= ESCAPED:
            expected = STRING if stop - text <= _SHORT_STRING else _LONG_STRING
        _add_step(layout, (text, at - text, data[stop], node, room), expected)
        text = at = stop
    for node in range(table[FIRST_COLUMN], nodes):
        if (found[node] == 0) | (found[node] & TAG_MASK == OBJECT) & has_fields(table, node):
            _add_step(layout, (found[node], 0, 0, node, 0), _SAME_TOKEN)
    return True


@outline
def follow_layout(
    data: Bytes, layout: Longs, limit: int, table: Longs, places: Longs, tokens: Longs, first: int, live: int
) -> int:
    """Of the rows from `first` to `live` in the order, fill the tokens of those that have the layout.

    They move to the front. Return where they end. The others are for the complete parser to judge. No record of the
    tile goes beyond `limit`.
    """
    nodes, at = table[NODE_COUNT], _FIRST_STEP
    for index in range(first, live):
        places[CURSORS + index] = places[STARTS + places[ORDER + index]]
    tile = tokens, nodes, limit, limit - places[STARTS]
    while at < layout[_STEPS_END] and first < live:
        step, expected = (layout[at], layout[at + 1], layout[at + 2], layout[at + 3], layout[at + 4]), layout[at + 5]
        if expected == _SAME_TOKEN:
            for index in range(first, live):
                tokens[places[ORDER + index] * nodes + step[3]] = step[0]
        else:
            live = _take_step(data, step, expected, tile, table, places, first, live)
        at += _STEP_WORDS
    return live
