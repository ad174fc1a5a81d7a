"""The decoder's main kernel: it checks each record, and fills the columns. `staged` has its form for a GPU.

Integers, short decimals, booleans and plain strings are finished here, and on the CPU short floats too. Any other value
leaves its token in its word and its action in its byte of validity, for a pass of `passes`: so a job compiles only what
its input needs.

- `values`: a node's column starts at word PLACE * `stride`. `valid`: its bytes start at node * `stride`.
- `control`: the count of bad rows; of empty rows; a flag for each later pass that has work, at its action; and from
  HAS_NULLS, a flag for each node that is null in some row, then one for each node that some row has.
- `faults`: two words for each bad row, in any order: the row, then its cause with a detail above the low 8 bits. The
  detail is the node, or for malformed text the place in the record.
"""

from streamgpu.expr.rows.spellings import TIMESTAMP, plain_ticks
from streamgpu.formats.json.layout import ENDS, ORDER, STARTS, TILE, follow_layout, layout_words, learn_layout
from streamgpu.formats.json.members import PLACE_WORDS, follow_members
from streamgpu.formats.json.parse import clear_tokens, has_fields, parse_value
from streamgpu.formats.json.scan import ONES, next_byte, scan_string
from streamgpu.formats.json.table import (
    ACTIONS,
    FIRST_COLUMN,
    FORM,
    HEADER_WORDS,
    IS_MAP,
    IS_WIDE,
    MOST,
    MOST_NEGATIVE,
    NODE_COUNT,
    NODE_WORDS,
    PASSES,
    PLACE,
    READ_ESCAPED,
    READ_EXACT,
    READ_FLOAT,
    READ_SPELLING,
    ROOM,
    SET_BOOLEAN,
    SET_DECIMAL,
    SET_INTEGER,
    SET_NULL,
    SET_SOURCE,
    SET_VALID,
    SET_VIEW,
    UNIT,
)
from streamgpu.formats.json.tile_values import store_decimals, store_floats, store_integers, store_views
from streamgpu.formats.json.tokens import (
    CAUSE_BITS,
    COLON,
    INTEGER,
    MINUS,
    MISSING,
    NOT_OBJECT,
    NUMBER,
    OBJECT,
    OUT_OF_RANGE,
    QUOTE,
    RETURN,
    STRING,
    TAG_MASK,
    TOO_LARGE,
    TRAILING,
    TRUNCATED,
    make_token,
    span,
)
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    ON_GPU,
    Bytes,
    Longs,
    address_of,
    atomic_add,
    atomic_load,
    atomic_max,
    below,
    bytes_at,
    inline,
    leading_zeros,
    load8,
    longs_at,
    outline,
    prefetch,
    shift_right,
)

BAD_COUNT, EMPTY_COUNT = 0, 1
HAS_WALL_CLOCKS = READ_ESCAPED + 1
HAS_NULLS = HAS_WALL_CLOCKS + 1
SAFE_DIGITS = 19
"""So many digits always fit in 64 unsigned bits."""

_WORTHWHILE = 8
"""A model is poor if it serves fewer than one in so many of the rows that are tried against it."""
_POOR_MODELS = 2
"""After so many, no more layouts are tried on a tile."""
_NO_HABIT, _ONE_LAYOUT, _NO_LAYOUT = range(3)
"""How a tile starts, going by the last: with the complete parser, with a layout that served well, or by members."""
_HABIT_ROWS = 32 * TILE
"""A habit is given up after so many rows, since the records may have changed."""
EMPTY = -1
"""In place of a fault, for a record with no text."""
_FLOAT64_BITS = 53
_LINE_WORDS = 8
_BYTE_ORDER_MARK = 0xBFBBEF


@inline
def eight_digits(word: int) -> int:
    word = shift_right((word & 0x0F0F0F0F0F0F0F0F) * (10 << 8 | 1), 8)
    word = shift_right((word & 0x00FF00FF00FF00FF) * (100 << 16 | 1), 16)
    return shift_right((word & 0x0000FFFF0000FFFF) * (10_000 << 32 | 1), 32)


@inline
def read_digits(data: Bytes, at: int, stop: int) -> int:
    """The unsigned value of 1 to SAFE_DIGITS digits."""
    head = (stop - at - 1 & 7) + 1
    value = eight_digits(load8(data, at) << 64 - 8 * head)
    if stop - at > 8:
        if stop - at > 16:
            value = value * 100_000_000 + eight_digits(load8(data, stop - 16))
        value = value * 100_000_000 + eight_digits(load8(data, stop - 8))
    return value


@inline
def _read_price(data: Bytes, at: int, stop: int, scale: int) -> int:
    """A well-formed number of 8 bytes at most, with no sign or exponent, times 10**scale. Otherwise -1."""
    if (stop - at > 8) | (scale > 10):
        return -1
    spare = 64 - 8 * (stop - at)
    word = load8(data, at) << spare
    marks = shift_right(~word, 4) & ONES << spare  # Of a number's bytes, only its digits have this bit.
    point = marks & -marks
    zeros = scale - (leading_zeros(point) >> 3 & 7)
    if (marks != point) | (word & 0x40 * ONES != 0) | (data[at] == MINUS) | (zeros < 0):
        return -1
    value = eight_digits(word & -(point << 8) | (word & point - 1) << 8 * (point != 0))
    while zeros > 0:
        value, zeros = 10 * value, zeros - 1
    return value


@inline
def reject(row: int, fault: int, keep: Bytes, control: Longs, faults: Longs) -> None:
    """A row keeps its first fault."""
    if keep[row] != 0:
        keep[row] = 0
        at = 2 * atomic_add(control, BAD_COUNT, 1)
        faults[at], faults[at + 1] = row, fault


@inline
def integer_range(data: Bytes, token: int, entry: int, table: Longs) -> tuple[int, int]:
    """The least and the most that a node takes with no closer look. For times, those are near the token's."""
    is_time = table[entry + PASSES] >> READ_SPELLING & 1 != 0 and table[entry + FORM] == TIMESTAMP
    if not is_time or table[entry + ACTIONS] >> 4 * INTEGER & 15 != SET_INTEGER:
        return 0, table[entry + MOST]
    start, stop = span(token)
    plain = token & TAG_MASK == INTEGER and stop - start <= SAFE_DIGITS
    return plain_ticks(read_digits(data, start, stop) if plain else -1, table[entry + UNIT])


@outline
def store_column(
    data: Bytes,
    source: int,
    node: int,
    table: Longs,
    tokens: Longs,
    row: int,
    stop_row: int,
    stride: int,
    values: Longs,
    valid: Bytes,
    keep: Bytes,
    control: Longs,
    faults: Longs,
    work: Longs,
) -> None:
    """Store one node's values for a tile of rows. Strings point into `source`, of which `data` may be a copy."""
    entry, nodes = HEADER_WORDS + node * NODE_WORDS, table[NODE_COUNT]
    actions = table[entry + ACTIONS]
    words = longs_at(address_of(values) + 8 * table[entry + PLACE] * stride)
    states = bytes_at(address_of(valid) + node * stride)
    integer = INTEGER if actions >> 4 * INTEGER & 15 == SET_INTEGER else -1
    (least, most), wide, index, seen = integer_range(data, tokens[node], entry, table), table[entry + IS_WIDE], node, 0
    spelt = table[entry + PASSES] >> READ_SPELLING & 1
    filled = 0
    if not ON_GPU:
        column, count = longs_at(address_of(tokens) + 8 * node), stop_row - row
        out, flags = longs_at(address_of(words) + 8 * (row << wide)), bytes_at(address_of(states) + row)
        for at in range(count << wide, 2 * count << wide, _LINE_WORDS):  # The next tile's, which are in no cache.
            prefetch(address_of(out) + 8 * at)
        if integer == INTEGER:
            limits = least, most, table[entry + MOST_NEGATIVE]
            filled = store_integers(data, column, nodes, count, work, out, flags, limits)
        elif actions >> 4 * STRING & 15 == SET_VIEW:
            filled = store_views(data, column, nodes, count, out, flags)
        elif actions >> 4 * NUMBER & 15 == READ_FLOAT and table[entry + UNIT] == _FLOAT64_BITS:
            filled = store_floats(data, column, nodes, count, work, out, flags)
        elif actions >> 4 * NUMBER & 15 == SET_DECIMAL and not wide:
            filled = store_decimals(data, column, nodes, count, work, out, flags, table[entry + UNIT], most)
        row, seen = stop_row if filled == count else row, filled
    while row < stop_row:
        if filled != 0 and states[row] == SET_VALID:
            row, index = row + 1, index + nodes
            continue
        token = tokens[index]
        start, stop = span(token)
        state, cause = SET_VALID, 0
        seen |= token
        if token & TAG_MASK == integer:
            negative = int(data[start] == MINUS)
            if stop - start - negative <= SAFE_DIGITS:
                magnitude = read_digits(data, start + negative, stop)
                words[row] = -magnitude if negative else magnitude
                if below(table[entry + MOST_NEGATIVE] if negative else most, magnitude) | below(magnitude, least):
                    if spelt:
                        words[row], state = token, READ_SPELLING
                    else:
                        state, cause = SET_NULL, OUT_OF_RANGE
            else:
                words[row], state = token, READ_SPELLING if spelt else READ_EXACT
        else:
            action = actions >> 4 * (token & TAG_MASK) & 15
            if action == SET_VIEW:
                words[2 * row], words[2 * row + 1] = source + start + 1, stop - start - 2
            elif action == SET_DECIMAL:
                value = _read_price(data, start, stop, table[entry + UNIT])
                if (value < 0) | below(most, value):
                    value, state = token, READ_EXACT
                words[(row << wide) + wide] = 0
                words[row << wide] = value
            elif action < SET_INTEGER:
                words[row << wide], state = token, action
            elif action == SET_BOOLEAN:
                words[row] = stop - start == 4
            elif action == SET_SOURCE:
                words[2 * row], words[2 * row + 1] = source + start, stop - start
            else:
                state, cause = SET_NULL, token & TAG_MASK if token & TAG_MASK != 0 else MISSING
        states[row] = state
        if state != SET_VALID:
            flag = HAS_NULLS + node if state == SET_NULL else state
            if cause != 0:
                reject(row, node << CAUSE_BITS | cause, keep, control, faults)
            elif atomic_load(control, flag) == 0 and keep[row] != 0:
                atomic_max(control, flag, 1)
        row += 1
        index += nodes
    if seen != 0 and atomic_load(control, HAS_NULLS + nodes + node) == 0:
        atomic_max(control, HAS_NULLS + nodes + node, 1)


@inline
def parse_record(data: Bytes, start: int, end: int, is_line: bool, table: Longs, found: Longs) -> int:
    """Return its fault, EMPTY or 0. An `end` of -1 stands for a record that is too large."""
    if end < 0:
        return TOO_LARGE
    if end == (next_byte(data, start, end)[0] if is_line else start):
        return EMPTY
    clear_tokens(found, table[NODE_COUNT])
    marked = (load8(data, start) & 0xFFFFFF == _BYTE_ORDER_MARK) & (start + 3 <= end)
    at, node = start + 3 * marked * table[FIRST_COLUMN], 0
    if table[IS_MAP] != 0 and data[start] == QUOTE:  # The complete parser has checked every map.
        stop, tag = scan_string(data, start, end)
        colon, byte = next_byte(data, stop, end)
        if byte == COLON:
            found[0], found[1] = OBJECT, make_token(start, stop, tag)
            at, node = colon + 1, 2
    at, cause = parse_value(data, at, end, table[ROOM], node, table, found)
    if cause == 0:
        at = next_byte(data, at, end)[0]
        if at == end:
            return NOT_OBJECT * (table[FIRST_COLUMN] & (found[0] & TAG_MASK != OBJECT))
        cause = TRAILING
    return at - start << CAUSE_BITS | (cause if at < end else TRUNCATED)


@inline
def record_bounds(row: int, starts: Longs, lengths: Longs) -> tuple[int, int]:
    start = starts[row]
    if address_of(lengths) == 0:
        return start, starts[row + 1] - 1
    start *= lengths[row] > 0
    return start, start + max(lengths[row], 0)


@inline
def trimmed_end(data: Bytes, start: int, end: int, is_line: bool, max_bytes: int) -> int:
    """The end, less a line's carriage return. It is -1 for a record that is too large."""
    if is_line:
        end -= data[max(end - 1, start)] == RETURN
    return end if end - start <= max_bytes else -1


@inline
def _bounds(data: Bytes, row: int, starts: Longs, lengths: Longs, max_bytes: int) -> tuple[int, int]:
    start, end = record_bounds(row, starts, lengths)
    return start, trimmed_end(data, start, end, address_of(lengths) == 0, max_bytes)


@outline
def _place_tile(
    data: Bytes, first: int, count: int, starts: Longs, lengths: Longs, max_bytes: int, places: Longs, keep: Bytes
) -> int:
    """Note the bounds of a tile's records, and return the last place where one starts or ends."""
    limit = 0
    for row in range(count):
        places[STARTS + row], places[ENDS + row] = _bounds(data, first + row, starts, lengths, max_bytes)
    for row in range(count):
        places[ORDER + row], keep[first + row] = row, 1
        limit = max(limit, max(places[STARTS + row], places[ENDS + row]))
    return limit


@kernel
def decode_json(
    data: Bytes,
    rows: int,
    starts: Longs,
    lengths: Longs,
    max_bytes: int,
    table: Longs,
    work: Longs,
    stride: int,
    values: Longs,
    valid: Bytes,
    keep: Bytes,
    control: Longs,
    faults: Longs,
) -> None:
    """`lengths` is None for lines, each of which ends just before the next one starts. `work` has `work_words`."""
    nodes, tokens = table[NODE_COUNT], longs_at(address_of(work) + 8 * PLACE_WORDS)
    of_structs = (table[FIRST_COLUMN] != 0) | has_fields(table, 0) & (table[IS_MAP] == 0)
    usual = longs_at(address_of(tokens) + 8 * TILE * nodes)
    other, first, habit = longs_at(address_of(usual) + 8 * layout_words(nodes)), 0, _NO_HABIT
    while first < rows:
        count = min(TILE, rows - first)
        done, chances, habit = 0, _POOR_MODELS * of_structs, habit if first % _HABIT_ROWS else _NO_HABIT
        limit = _place_tile(data, first, count, starts, lengths, max_bytes, work, keep)
        if habit == _ONE_LAYOUT:
            done = follow_layout(data, usual, limit, table, work, tokens, 0, count)
            habit = habit if done * _WORTHWHILE > count else _NO_HABIT
        elif habit == _NO_LAYOUT:
            done = follow_members(data, limit, table, work, tokens, 0, count)
        while done < count:
            row = work[ORDER + done]
            done += 1
            found = longs_at(address_of(tokens) + 8 * nodes * row)
            start, end = _bounds(data, first + row, starts, lengths, max_bytes)
            fault = parse_record(data, start, end, address_of(lengths) == 0, table, found)
            keep[first + row] = fault != EMPTY
            if fault != 0:
                clear_tokens(found, nodes)
                if fault == EMPTY:
                    atomic_add(control, EMPTY_COUNT, 1)
                else:
                    reject(first + row, fault, keep, control, faults)
            elif chances > 0 and found[0] & TAG_MASK == OBJECT:
                before, layout = done, usual if habit == _NO_HABIT else other
                if learn_layout(data, start, end, table, found, layout):
                    done = follow_layout(data, layout, limit, table, work, tokens, done, count)
                chances -= (done - before) * _WORTHWHILE <= count - before
                if habit == _NO_HABIT and (done - before) * _WORTHWHILE > count:
                    habit = _ONE_LAYOUT
                if chances == 0:
                    habit = _NO_LAYOUT if done * _WORTHWHILE < count else habit
                    done = follow_members(data, limit, table, work, tokens, done, count)
        node = table[FIRST_COLUMN]
        while node < nodes:
            stop = first + count
            store_column(
                data,
                address_of(data),
                node,
                table,
                tokens,
                first,
                stop,
                stride,
                values,
                valid,
                keep,
                control,
                faults,
                work,
            )
            node += 1
        first += TILE


def work_words(nodes: int) -> int:
    """The places and tokens of one tile, and two layouts."""
    return PLACE_WORDS + TILE * nodes + 2 * layout_words(nodes)
