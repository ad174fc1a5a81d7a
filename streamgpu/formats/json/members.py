"""The CPU's short cut for records that share no layout: keys in any order, and any of them missing.

It takes a tile of objects one member at a time. What the next key or value is cannot be predicted, so the usual cases
(plain keys, numbers with no exponent, short plain strings, literals, a space at most) are told apart by arithmetic and
not by branches. For each key and each value, one loop copies a few words of every row's text into arrays, and a second,
which the compiler vectorises, judges them. Any other value goes to the complete parser, and so does any other object.
"""

from streamgpu.formats.json.layout import ARRAY_WORDS, CURSORS, ENDS, ORDER, STARTS
from streamgpu.formats.json.parse import clear_tokens, find_field, has_fields, parse_value
from streamgpu.formats.json.table import (
    HEADER_WORDS,
    NAME_AT,
    NAME_LENGTH,
    NODE_COUNT,
    NODE_WORDS,
    OTHERS,
    PARENT,
    ROOM,
    SLOTS_AT,
)
from streamgpu.formats.json.tokens import (
    BOOLEAN,
    CLOSE_OBJECT,
    COLON,
    COMMA,
    DOT,
    FALSE_TEXT,
    INTEGER,
    MINUS,
    NINE,
    NULL,
    NULL_TEXT,
    NUMBER,
    OBJECT,
    OPEN_OBJECT,
    QUOTE,
    SPACE,
    STRING,
    TRUE_TEXT,
    ZERO,
    make_token,
)
from streamgpu.formats.json.vectors import BLOCK, block_not_plain, bytes_between, fetch_ahead
from streamgpu.kernels.lang import Bytes, Longs, address_of, below, inline, load8, longs_at, outline, trailing_zeros

# More of a tile's `places`. Like its cursors, each has a word for every object that is still open.
_ROWS, _LIMITS, _KEYS, _KEY_LENGTHS, _NODES, _TOKENS, _FIRST, _SECOND, _THIRD, PLACE_WORDS = range(
    CURSORS + ARRAY_WORDS, CURSORS + 11 * ARRAY_WORDS, ARRAY_WORDS
)

_UNUSUAL_KEY, _NOT_LOOKED_UP = -1, -2
"""In place of a node."""
_SHORT_KEY_BYTES = 16
_FEW_NAMES = 48
"""To compare a vector of short keys with each of so many names is quicker than to hash each key."""
_KEY_END = QUOTE | COLON << 8


@outline
def _copy_keys(data: Bytes, places: Longs, count: int, ahead: int) -> None:
    """Each cursor is at a brace or a comma. A key with no opening quote gets a length that no block has."""
    index = 0
    while index < count:
        at = places[CURSORS + index]
        fetch_ahead(data, at + ahead)
        key = at + 2 + (data[at + 1] == SPACE)
        length = trailing_zeros(block_not_plain(data, key))
        first, second, after, opening = load8(data, key), load8(data, key + 8), load8(data, key + length), data[key - 1]
        places[_KEYS + index], places[_KEY_LENGTHS + index] = key, length | (opening ^ QUOTE) << 8
        places[_FIRST + index], places[_SECOND + index], places[_THIRD + index] = first, second, after
        index += 1


@inline
def _first_bytes(word: int, count: int) -> int:
    return word if count >= 8 else word & ~(-1 << 8 * max(count, 0))


@outline
def _judge_keys(table: Longs, places: Longs, count: int) -> int:
    """Move the cursors to the values, and note the node of each short key. Return how many keys are longer.

    A struct is left as not looked up, so that the complete parser takes its value, and forgets any earlier one.
    """
    names, others = (table[SLOTS_AT] - HEADER_WORDS) // NODE_WORDS, table[HEADER_WORDS + OTHERS]
    longest, longer = _SHORT_KEY_BYTES if names <= _FEW_NAMES else -1, 0
    for index in range(count):
        length, after, limit = places[_KEY_LENGTHS + index], places[_THIRD + index], places[_LIMITS + index]
        start = places[_KEYS + index] + length + 2 + (after >> 16 & 0xFF == SPACE)
        is_usual = (length <= BLOCK) & (after & 0xFFFF == _KEY_END) & (start < limit)
        node = others if length <= longest else _NOT_LOOKED_UP
        places[CURSORS + index], places[_NODES + index] = min(start, limit), node if is_usual else _UNUSUAL_KEY
        places[_FIRST + index] = _first_bytes(places[_FIRST + index], length)
        places[_SECOND + index] = _first_bytes(places[_SECOND + index], length - 8)
        places[_THIRD + index] = length if is_usual else -1
        longer += length > longest
    for name in range(1, names):
        entry = HEADER_WORDS + name * NODE_WORDS
        at, length = table[entry + NAME_AT], table[entry + NAME_LENGTH]
        if table[entry + PARENT] == 0 and at != 0 and length <= longest:
            first, second = table[at] if length > 0 else 0, table[at + 1] if length > 8 else 0
            node = 0 if name >= table[NODE_COUNT] else _NOT_LOOKED_UP if has_fields(table, name) else name
            for index in range(count):
                differs = places[_FIRST + index] ^ first | places[_SECOND + index] ^ second
                same = differs | places[_THIRD + index] ^ length == 0
                places[_NODES + index] ^= (places[_NODES + index] ^ node) * same
    return longer


@outline
def _copy_values(data: Bytes, places: Longs, count: int) -> None:
    """Find the byte that would end a plain string, or if the cursor is at no quote, a number with one point at most."""
    index = 0
    while index < count:
        start = places[CURSORS + index]
        word, points = load8(data, start), bytes_between(data, start, DOT, DOT)
        in_number = bytes_between(data, start, ZERO, NINE) | points & -points
        quoted = -int(word & 0xFF == QUOTE)
        length = trailing_zeros((block_not_plain(data, start) & quoted | ~(in_number | quoted)) & -2)
        places[_FIRST + index], places[_SECOND + index] = word, load8(data, start + length)
        places[_THIRD + index], places[_TOKENS + index] = points, length
        index += 1


@outline
def _judge_values(places: Longs, count: int) -> None:
    """Note the token of each usual value of a key that has been looked up, and 0 for the others."""
    for index in range(count):
        word, after, length = places[_FIRST + index], places[_SECOND + index], places[_TOKENS + index]
        digits, point = word >> 8 * (word & 0xFF == MINUS), places[_THIRD + index] & -places[_THIRD + index]
        tag, last = INTEGER, 1 << (length - 1 & 63)
        tag += (NUMBER - INTEGER) * below(point - 1, last)
        is_padded = (digits & 0xFF == ZERO) & below((digits >> 8 & 0xFF) - ZERO, 10)
        is_usual = below((digits & 0xFF) - ZERO, 10) & (point != last) & (not is_padded)
        is_false, is_null = word & 0xFFFFFFFFFF == FALSE_TEXT, word & 0xFFFFFFFF == NULL_TEXT
        if word & 0xFF == QUOTE:
            tag, length, after, is_usual = STRING, length + 1, after >> 8, after & 0xFF == QUOTE
        if is_false | is_null | (word & 0xFFFFFFFF == TRUE_TEXT):
            tag, length, after, is_usual = NULL if is_null else BOOLEAN, 4 + is_false, word >> 32 + 8 * is_false, True
        start = places[CURSORS + index]
        is_usual &= (after & 0xFF == COMMA) | (after & 0xFF == CLOSE_OBJECT)
        is_usual &= (start + length < places[_LIMITS + index]) & (places[_NODES + index] >= 0)
        places[_TOKENS + index] = make_token(start, start + length, tag) * is_usual
        places[CURSORS + index] = start + length * is_usual
        places[_SECOND + index] = after & 0xFF if is_usual else 0


@outline
def _store_tokens(places: Longs, tokens: Longs, nodes: int, count: int) -> int:
    """From the last object down, store those that a comma follows. Return how many are left."""
    while count > 0 and places[_SECOND + count - 1] == COMMA:
        count -= 1
        tokens[places[_ROWS + count] * nodes + places[_NODES + count]] = places[_TOKENS + count]
    return count


@inline
def _finish_member(data: Bytes, table: Longs, places: Longs, index: int, found: Longs) -> int:
    """Store a member's token, and return where it ends: at the object's end if the complete parser must judge that."""
    node, at, end = places[_NODES + index], places[CURSORS + index], places[_LIMITS + index]
    if places[_TOKENS + index] != 0:
        found[node] = places[_TOKENS + index]
        return at
    if node == _UNUSUAL_KEY:
        return end
    if node == _NOT_LOOKED_UP:
        node = find_field(table, 0, data, places[_KEYS + index], places[_KEYS + index] + places[_KEY_LENGTHS + index])
    at, cause = parse_value(data, at, end, table[ROOM] - 1, node - (node == 0), table, found)
    return at if cause == 0 else end


@outline
def _look_up_long_keys(data: Bytes, table: Longs, places: Longs, count: int) -> None:
    for index in range(count):
        if places[_NODES + index] == _NOT_LOOKED_UP:
            key = places[_KEYS + index]
            node = find_field(table, 0, data, key, key + places[_KEY_LENGTHS + index])
            places[_NODES + index] = _NOT_LOOKED_UP if (node != 0) & has_fields(table, node) else node


@outline
def follow_members(data: Bytes, limit: int, table: Longs, places: Longs, tokens: Longs, first: int, live: int) -> int:
    """Of the rows from `first` to `live` in the order, fill the tokens of those that are usual objects.

    They move to the front. Return where they end. The others are for the complete parser to judge.
    """
    nodes, count = table[NODE_COUNT], live - first
    for index in range(count):
        places[_ROWS + index] = places[ORDER + first + index]
    index, count = count, 0
    for place in range(index):
        row = places[_ROWS + place]
        start, end = places[STARTS + row], places[ENDS + row]
        if start < end and data[start] == OPEN_OBJECT:
            clear_tokens(longs_at(address_of(tokens) + 8 * nodes * row), nodes)
            places[_ROWS + count], places[CURSORS + count], places[_LIMITS + count] = row, start, end
            count += 1
        else:
            live -= 1
            places[ORDER + live] = row
    while count > 0:
        _copy_keys(data, places, count, limit - places[STARTS])
        if _judge_keys(table, places, count):
            _look_up_long_keys(data, table, places, count)
        _copy_values(data, places, count)
        _judge_values(places, count)
        # Values that are no node's overwrite the root's token, which is put right at the closing brace.
        index = _store_tokens(places, tokens, nodes, count)
        while index > 0:
            index -= 1
            row, end = places[_ROWS + index], places[_LIMITS + index]
            found = longs_at(address_of(tokens) + 8 * nodes * row)
            at = places[CURSORS + index] = _finish_member(data, table, places, index, found)
            if at >= end or data[at] != COMMA:
                if at + 1 == end and data[at] == CLOSE_OBJECT:
                    found[0], places[ORDER + first] = OBJECT, row
                    first += 1
                else:
                    live -= 1
                    places[ORDER + live] = row
                count -= 1
                places[_ROWS + index], places[_LIMITS + index] = places[_ROWS + count], places[_LIMITS + count]
                places[CURSORS + index] = places[CURSORS + count]
            if index > 0 and places[_SECOND + index - 1] == COMMA:
                index = _store_tokens(places, tokens, nodes, index)
    return first
