"""A GPU's short cut. Most records differ from the chunk's first, the model, only in their values.

`learn_layout` notes the model's texts between values, and what became of each value. A record with the same texts, and
any well-formed scalars between them, is well-formed too. A value of the same kind as the model's is stored at once,
with no look at the table. So the lanes of a warp take the same steps, and write neighbouring words.
"""

from streamgpu.formats.json.parse import has_fields
from streamgpu.formats.json.records import (
    HAS_NULLS,
    eight_digits,
    integer_range,
    parse_record,
    record_bounds,
    trimmed_end,
)
from streamgpu.formats.json.scan import next_byte, not_digits, not_plain, scan_scalar, scan_string
from streamgpu.formats.json.staged_words import word_at
from streamgpu.formats.json.table import (
    ACTIONS,
    FIRST_COLUMN,
    HEADER_WORDS,
    IS_MAP,
    IS_WIDE,
    NAME_AT,
    NO_NODE,
    NODE_COUNT,
    NODE_WORDS,
    PLACE,
    REFUSE,
    SET_INTEGER,
    SET_NULL,
    SET_VALID,
    SET_VIEW,
)
from streamgpu.formats.json.tokens import (
    ARRAY,
    COLON,
    INTEGER,
    NEWLINE,
    OBJECT,
    OPEN_ARRAY,
    OPEN_OBJECT,
    QUOTE,
    STRING,
    TAG_MASK,
    ZERO,
    make_token,
    span,
)
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    INT_MIN,
    Bytes,
    Longs,
    address_after,
    address_of,
    below,
    bytes_at,
    count_ones,
    inline,
    load8,
    load16,
    longs_at,
    shift_right,
    store16,
    thread_index,
)

EVERY_NODE = -1
"""As a set of nodes, a bit for each."""
_MOST_NODES, _MOST_STEPS = 63, 64
_MOST_MODEL_BYTES = 4 << 10
"""One thread reads the model, while the rest of the GPU waits."""

# A layout is where its texts' steps end, where all steps end, and then the steps. Those that follow the texts' are for
# structs and missing fields, which are as in the model. Places in a layout are in bytes, and words are loaded in pairs.
_FIRST_STEP = 16
_TEXT, _COMPARED, _MORE_TEXT, _MORE_COMPARED, _LENGTH, _TAG = range(6)
"""A step has up to two words of text, each with a mask. Then comes a value, unless `_TAG` is `_NO_VALUE`."""
_ACTION, _FOLLOWER, _WORDS, _STATES, _LEAST, _RANGE, _NODE, _TOKEN = range(6, 14)
"""A value with the step's tag gets `_ACTION`, in the column at the addresses `_WORDS` and `_STATES`.

An integer must be within `_RANGE` above `_LEAST`. For other actions, `_LEAST` is how many words a row has. `_FOLLOWER`
is the byte after the model's value.
"""
_STEP_BYTES = 8 * (_TOKEN + 1)
_NO_VALUE = -1
_SKIP, _MARK = REFUSE + 1, REFUSE + 2
"""More actions: for a value that is not wanted, and for one of which only its presence is."""
LAYOUT_BYTES = _FIRST_STEP + _MOST_STEPS * _STEP_BYTES

_Outputs = tuple[int, Longs, Bytes, Longs]
"""The stride, values, validity and control words that `records` describes."""


@inline
def _step_at(layout: Longs, place: int) -> Longs:
    return longs_at(address_after(layout, place))


@inline
def _low_bytes(count: int) -> int:
    return ~(-1 << 4 * count << 4 * count)


@inline
def _note_action(step: Longs, data: Bytes, node: int, token: int, table: Longs, outputs: _Outputs) -> None:
    """It also raises the flags that the model's value calls for, so that values like it need not."""
    stride, values, valid, control = outputs
    entry = HEADER_WORDS + node * NODE_WORDS
    action = table[entry + ACTIONS] >> 4 * (token & TAG_MASK) & 15
    is_counted_key = action == SET_VALID and token & TAG_MASK < ARRAY and table[entry + NAME_AT] != 0
    step[_ACTION], step[_NODE], step[_TOKEN] = _MARK if is_counted_key else action, node, token
    step[_WORDS] = address_of(values) + 8 * table[entry + PLACE] * stride
    step[_STATES] = address_of(valid) + node * stride
    least, most = integer_range(data, token, entry, table)
    step[_LEAST], step[_RANGE] = least if action == SET_INTEGER else 1 + table[entry + IS_WIDE], most - least
    if action < SET_INTEGER and action != SET_VALID:
        control[HAS_NULLS + node if action == SET_NULL else action] = 1
    if token != 0:
        control[HAS_NULLS + table[NODE_COUNT] + node] = 1


@inline
def _note_steps(data: Bytes, at: int, end: int, table: Longs, found: Longs, layout: Longs, outputs: _Outputs) -> bool:
    """Return False if a well-formed object has too many steps, or a value that is neither a scalar nor a struct."""
    text, place, noted = at, _FIRST_STEP, 0
    while text < end:
        node, stop, tag = NO_NODE, end, _NO_VALUE
        if at < end:
            byte = data[at]
            at = scan_string(data, at, end)[0] if byte == QUOTE else at + 1
            if byte != COLON:
                continue
            at, byte = next_byte(data, at, end)
            node = table[NODE_COUNT] - 1
            while node != NO_NODE and span(found[node])[0] != at:
                node -= 1
            if byte == OPEN_OBJECT and (node == NO_NODE or has_fields(table, node)):
                continue
            if (byte == OPEN_OBJECT) | (byte == OPEN_ARRAY):
                return False
            stop, tag = scan_scalar(data, at, end)
        while text < at:
            if place == LAYOUT_BYTES:
                return False
            step, length = _step_at(layout, place), min(at - text, 16)
            step[_TEXT], step[_COMPARED] = load8(data, text), _low_bytes(min(length, 8))
            step[_MORE_TEXT], step[_MORE_COMPARED] = load8(data, text + 8), _low_bytes(max(length - 8, 0))
            step[_LENGTH], step[_TAG] = length, tag if text + length == at else _NO_VALUE
            step[_ACTION], step[_FOLLOWER] = _SKIP, data[stop]
            text, place = text + length, place + _STEP_BYTES
        if node != NO_NODE:
            _note_action(_step_at(layout, place - _STEP_BYTES), data, node, found[node], table, outputs)
            noted |= 1 << node
        text = at = stop
    layout[0] = place
    for node in range(table[FIRST_COLUMN], table[NODE_COUNT]):
        if noted >> node & 1 == 0:
            if place == LAYOUT_BYTES:
                return False
            _note_action(_step_at(layout, place), data, node, found[node], table, outputs)
            place += _STEP_BYTES
    layout[1] = place
    return True


@kernel
def learn_layout(
    data: Bytes,
    size: int,
    starts: Longs,
    lengths: Longs,
    max_bytes: int,
    table: Longs,
    found: Longs,
    layout: Longs,
    stride: int,
    values: Longs,
    valid: Bytes,
    control: Longs,
) -> None:
    """`found` has room for a token for each node. If the first record is no model, the layout has no step.

    `starts` and `lengths` are None for lines.
    """
    if thread_index() != 0:
        return
    is_line, start, end = address_of(lengths) == 0, 0, 0
    if is_line:
        while end <= min(size - 1, _MOST_MODEL_BYTES) and data[end] != NEWLINE:
            end += 1
    else:
        start, end = record_bounds(0, starts, lengths)
    is_whole = (end - start <= _MOST_MODEL_BYTES) & (not is_line or end < size)
    end = trimmed_end(data, start, end, is_line, max_bytes)
    of_structs = (table[FIRST_COLUMN] != 0) | has_fields(table, 0) & (table[IS_MAP] == 0)
    if not (
        is_whole & of_structs & (table[NODE_COUNT] <= _MOST_NODES)
        and parse_record(data, start, end, is_line, table, found) == 0
        and found[0] & TAG_MASK == OBJECT
        and _note_steps(data, start, end, table, found, layout, (stride, values, valid, control))
    ):
        layout[0] = layout[1] = _FIRST_STEP


@inline
def _bits_before(marks: int) -> int:
    """Eight for each byte before the first whose highest bit is set. There must be one."""
    return count_ones(marks ^ marks - 1) - 8


@inline
def _short_integer(text: Bytes, at: int, follower: int) -> tuple[int, int, int]:
    """The end of 1 to 15 digits before `follower`, with no leading zero, or else -1. Then the digits, in two words.

    The second word has the last eight at its top, and the first any that come before those.
    """
    head = word_at(text, at)
    others, starts_well = not_digits(head), below((head & 0xFF) - (ZERO + 1), 9)
    if others != 0:
        bits = _bits_before(others)
        is_good = (head >> bits & 0xFF == follower) & (starts_well | (bits == 8))
        return at + (bits >> 3) if is_good else -1, 0, head << (-bits & 63)
    tail = word_at(bytes_at(address_after(text, 8)), at)
    bits = _bits_before(not_digits(tail) | INT_MIN)
    stop = at + 8 + (bits >> 3) if (tail >> bits & 0xFF == follower) & starts_well else -1
    return stop, head << 8 << 56 - bits, tail << 8 << 56 - bits | shift_right(head, bits)


@inline
def _plain_string(text: Bytes, at: int, end: int, is_line: bool) -> int:
    """The end of a string of plain ASCII, or -1. After the first, its words are aligned, and so take one load each."""
    word = word_at(text, at + 1)
    others, first, place = not_plain(word), at + 1, at + 9 & -8
    while (others == 0) & (is_line | (place < end)):
        word, first = longs_at(address_after(text, place))[0], place
        others, place = not_plain(word), place + 8
    bits = _bits_before(others | INT_MIN)
    return first + (bits >> 3) + 1 if (word >> bits & 0xFF == QUOTE) & (text[at] == QUOTE) else -1


@inline
def _leave_token(step: Longs, row: int, token: int, state: int) -> None:
    words, states = load16(step, 8 * _WORDS)
    longs_at(words)[row * step[_LEAST]], bytes_at(states)[row] = token, state


@inline
def follow_layout_staged(
    text: Bytes, origin: int, source: int, at: int, end: int, is_line: bool, row: int, layout: Longs, found: Longs
) -> int:
    """Store what it can of a record, and return the nodes that it leaves, whose tokens are in `found`.

    `text`, which is aligned to 8, has the bytes of the chunk at `source` from `origin` on. `at` and `end` count from
    there. If the record is not laid out as the model, the result is `EVERY_NODE`, and what was stored means nothing.
    A line needs few checks of its end, since no step and no value takes the newline there.
    """
    (texts_end, steps_end), place, left = load16(layout, 0), _FIRST_STEP, 0
    if (place == texts_end) | (at >= end):
        return EVERY_NODE
    while True:
        step = _step_at(layout, place)
        (wanted, compared), (length, tag) = load16(step, 0), load16(step, 8 * _LENGTH)
        differences = (word_at(text, at) ^ wanted) & compared
        if length > 8:
            wanted, compared = load16(step, 8 * _MORE_TEXT)
            differences |= (word_at(bytes_at(address_after(text, 8)), at) ^ wanted) & compared
        at, place = at + length, place + _STEP_BYTES
        if (differences != 0) | (at >= end) & (not is_line):
            break
        if tag == _NO_VALUE:
            if place == texts_end:
                break
            continue
        (action, follower), stop = load16(step, 8 * _ACTION), -1
        if tag == INTEGER:
            stop, high, low = _short_integer(text, at, follower)
            if (stop >= 0) & (action == SET_INTEGER):
                (words, states), (least, most_above) = load16(step, 8 * _WORDS), load16(step, 8 * _LEAST)
                value = eight_digits(low)
                if high != 0:
                    value += eight_digits(high) * 100_000_000
                if not below(most_above, value - least):
                    longs_at(words)[row], bytes_at(states)[row], at = value, SET_VALID, stop
                    continue
        elif tag == STRING:
            stop = _plain_string(text, at, end, is_line)
        if stop < 0:
            stop, its_tag = scan_scalar(text, at, end)
            if its_tag > OBJECT:
                return EVERY_NODE
            action, tag = action if (its_tag == tag) | (action == _SKIP) else REFUSE, its_tag
        if action == _MARK:
            bytes_at(step[_STATES])[row] = SET_VALID
        elif action == SET_VIEW:
            store16(longs_at(step[_WORDS]), 16 * row, source + origin + at + 1, stop - at - 2)
            bytes_at(step[_STATES])[row] = SET_VALID
        elif action != _SKIP:
            token = make_token(origin + at, origin + stop, tag)
            if action < SET_INTEGER:
                _leave_token(step, row, token, action)
            else:
                found[step[_NODE]], left = token, left | 1 << step[_NODE]
        at = stop
    if (differences != 0) | (at != end) | (place != texts_end):
        return EVERY_NODE
    while place < steps_end:
        step, place = _step_at(layout, place), place + _STEP_BYTES
        if step[_ACTION] < SET_INTEGER:
            _leave_token(step, row, step[_TOKEN], step[_ACTION])
        else:
            found[step[_NODE]], left = step[_TOKEN], left | 1 << step[_NODE]
    return left
