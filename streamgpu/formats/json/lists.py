"""Kernels for arrays and objects as lists and maps: where one ends, where its elements are, and which keys repeat.

They follow only strings and brackets, a block of bytes at a time, and check nothing. Each element is then decoded as a
record is, and an array is well-formed exactly if all the pieces that it was cut into are. So the CPU may first guess
at the usual cuts with no regard for strings: a wrong guess leaves a piece that is not JSON.
"""

from streamgpu.formats.json.scan import HIGH_BITS, ONES, next_byte
from streamgpu.formats.json.tokens import (
    BACKSLASH,
    CLOSE_ARRAY,
    CLOSE_OBJECT,
    COMMA,
    OPEN_ARRAY,
    OPEN_OBJECT,
    QUOTE,
    SPACE,
    span,
)
from streamgpu.formats.json.vectors import BLOCK, block_between
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    ON_GPU,
    Bytes,
    Longs,
    atomic_add,
    atomic_max,
    bytes_at,
    inline,
    load8,
    outline,
    shift_right,
    signed,
    thread_count,
    thread_index,
    trailing_zeros,
)

TOTAL, ANY_UNFIT = 0, 1
"""The control words of `split_json_lists`."""

_GATHER = 0x0102040810204080
"""Multiplying by it brings the lowest bit of each byte into the top byte."""
_MIX = signed(0x9E3779B97F4A7C15)


@inline
def equal_bytes(word: int, byte: int) -> int:
    """A bit for each of a word's 8 bytes that is `byte`."""
    word ^= byte * ONES
    zeros = ~((word & ~HIGH_BITS) + ~HIGH_BITS | word) & HIGH_BITS
    return shift_right(shift_right(zeros, 7) * _GATHER, 56)


@inline
def _block() -> int:
    return 8 if ON_GPU else BLOCK


@inline
def _marks(data: Bytes, at: int, byte: int) -> int:
    """A bit for each `byte` in the block at `at`."""
    if ON_GPU:
        return equal_bytes(load8(data, at), byte)
    return block_between(data, at, byte, byte)


@inline
def _outside_strings(data: Bytes, at: int, end: int, inside: int, escaped: int) -> tuple[int, int, int]:
    """Return a bit for each byte of the block that is before `end` and in no string; then the state for the next.

    `inside` is -1 if the block starts in a string, and `escaped` is 1 if it starts after a backslash.
    """
    quotes, backslashes = _marks(data, at, QUOTE) & ~escaped, _marks(data, at, BACKSLASH) & ~escaped
    escaped = 0
    while backslashes != 0:
        first = backslashes & -backslashes
        escaped = first >> _block() - 1 & 1
        quotes &= ~(first << 1)
        backslashes &= ~(first | first << 1)
    # Each bit becomes the parity of the quotes up to it.
    quotes ^= quotes << 1
    quotes ^= quotes << 2
    quotes ^= quotes << 4
    quotes ^= quotes << 8
    quotes ^= quotes << 16
    quotes ^= quotes << 32 ^ inside
    within = shift_right(-1, 64 - min(end - at, _block()))
    return ~quotes & within, quotes >> 63, escaped


@outline
def bracket_end(data: Bytes, at: int, end: int) -> int:
    """The place after the bracket that closes the array or object at `at`, or -1 if none does before `end`."""
    opening, depth, inside, escaped = data[at], 0, 0, 0
    while at < end:
        outside, inside, escaped = _outside_strings(data, at, end, inside, escaped)
        opens = _marks(data, at, opening)
        brackets = (opens | _marks(data, at, opening + CLOSE_ARRAY - OPEN_ARRAY)) & outside
        while brackets != 0:
            place = trailing_zeros(brackets)
            depth += 2 * (opens >> place & 1) - 1
            if depth == 0:
                return at + place + 1
            brackets &= brackets - 1
        at += _block()
    return -1


@inline
def likely_array_end(data: Bytes, at: int, end: int) -> int:
    """`bracket_end` for the CPU, but the first closing bracket is taken to be the one, unless another has opened."""
    place = at + 1
    while place < end:
        brackets = _marks(data, place, OPEN_ARRAY) | _marks(data, place, CLOSE_ARRAY)
        if brackets != 0:
            place += trailing_zeros(brackets)
            break
        place += _block()
    return place + 1 if place < end and data[place] == CLOSE_ARRAY else bracket_end(data, at, end)


@inline
def _note(data: Bytes, start: int, stop: int, index: int, room: int, starts: Longs, lengths: Longs) -> None:
    if index < room:
        start = next_byte(data, start, stop)[0]  # So that all the elements have one layout.
        starts[index], lengths[index] = start, stop - start


@inline
def _split(data: Bytes, at: int, end: int, index: int, room: int, starts: Longs, lengths: Longs) -> int:
    """Note the elements between two brackets, from `index` on and below `room`. Return how many there are."""
    if next_byte(data, at, end)[0] >= end:
        return 0
    first, start, depth, inside, escaped = index, at, 0, 0, 0
    while at < end:
        outside, inside, escaped = _outside_strings(data, at, end, inside, escaped)
        opens = _marks(data, at, OPEN_OBJECT) | _marks(data, at, OPEN_ARRAY)
        brackets = (opens | _marks(data, at, CLOSE_OBJECT) | _marks(data, at, CLOSE_ARRAY)) & outside
        commas, outermost = _marks(data, at, COMMA) & outside, -int(depth == 0)
        while brackets != 0:
            bracket = brackets & -brackets
            depth += 1 if opens & bracket != 0 else -1
            outermost = outermost & bracket - 1 | -bracket & -int(depth == 0)
            brackets ^= bracket
        commas &= outermost
        while commas != 0:
            stop = at + trailing_zeros(commas)
            _note(data, start, stop, index, room, starts, lengths)
            start, index = stop + 1, index + 1
            commas &= commas - 1
        at += _block()
    _note(data, start, end, index, room, starts, lengths)
    return index + 1 - first


@inline
def _split_flat_objects(data: Bytes, at: int, end: int, index: int, room: int, starts: Longs, lengths: Longs) -> int:
    """`_split` for the CPU, which cuts after each closing brace. Return -1 unless that seems to end an element."""
    first, start, unusual = index, at, data[at] ^ OPEN_OBJECT
    while at < end and unusual == 0:
        within = shift_right(-1, 64 - min(end - at, _block()))
        braces = _marks(data, at, CLOSE_OBJECT) & within
        unusual = _marks(data, at, OPEN_ARRAY) & within
        while braces != 0:
            stop = at + trailing_zeros(braces) + 1
            if index < room:
                starts[index], lengths[index] = start, stop - start
            start, index = stop + 1 + (data[stop + 1] == SPACE), index + 1
            unusual |= (data[stop] ^ COMMA | data[start] ^ OPEN_OBJECT) * (stop < end)
            braces &= braces - 1
        at += _block()
    return index - first if unusual == 0 and data[end - 1] == CLOSE_OBJECT else -1


@kernel
def split_json_lists(
    data: Bytes,
    rows: int,
    tokens: Longs,
    valid: Bytes,
    least: int,
    most: int,
    guesses: int,
    ranges: Longs,
    room: int,
    starts: Longs,
    lengths: Longs,
    control: Longs,
) -> None:
    """Write each row's range of elements, and each element's start and length if there is `room` for all.

    A list of fewer than `least` or more than `most` is unfit. It gets no elements, and its range is -1 and its count.
    A CPU that `guesses` may cut inside a string, which shows when the elements are decoded.
    """
    for row in range(thread_index(), rows, thread_count()):
        first, count = 0 if ON_GPU else control[TOTAL], 0
        if valid[row] != 0:
            start, stop = span(tokens[row])
            count = -1
            if not ON_GPU:  # noqa: SIM102 (only a test of ON_GPU alone is settled at compile time)
                if guesses:
                    count = _split_flat_objects(data, start + 1, stop - 1, first, room, starts, lengths)
            if count < 0:  # One thread knows where its elements go. Many must count them first.
                count = _split(data, start + 1, stop - 1, first, 0 if ON_GPU else room, starts, lengths)
            if least <= count <= most:
                first = atomic_add(control, TOTAL, count)
                if ON_GPU:
                    _split(data, start + 1, stop - 1, first, room, starts, lengths)
            else:
                first = -1
                atomic_max(control, ANY_UNFIT, 1)
        ranges[2 * row], ranges[2 * row + 1] = first, count


@inline
def _key_part(keys: Longs, words: int, is_text: int, entry: int, index: int) -> int:
    return bytes_at(keys[2 * entry])[index] if is_text else keys[words * entry + index]


@kernel
def drop_repeated_keys(
    rows: int,
    ranges: Longs,
    keys: Longs,
    words: int,
    is_text: int,
    good: Bytes,
    slots: Longs,
    places: Longs,
    dropped: Longs,
) -> None:
    """Keep the last entry of each key in a map, at the place of its first, and shorten the map's range.

    `places` gets the entry for each place. `slots` is zeros, two for each entry: a hash table for each map.
    """
    for row in range(thread_index(), rows, thread_count()):
        first, count, kept = ranges[2 * row], ranges[2 * row + 1], 0
        for entry in range(first, first + count * (first >= 0)):
            places[entry] = entry
            if good[entry] == 0:
                continue
            size, state = keys[2 * entry + 1] if is_text else words, 0
            for index in range(size):
                state = (state ^ shift_right(state, 32) ^ _key_part(keys, words, is_text, entry, index)) * _MIX + 1
            slot = shift_right(state, 33) * 2 * count >> 31
            while slots[2 * first + slot] != 0:
                other, index = places[slots[2 * first + slot] - 1], 0
                if not is_text or keys[2 * other + 1] == size:
                    while index < size and (
                        _key_part(keys, words, is_text, entry, index) == _key_part(keys, words, is_text, other, index)
                    ):
                        index += 1
                    if index == size:
                        break
                slot = slot + 1 if slot + 1 < 2 * count else 0
            if slots[2 * first + slot] == 0:
                kept += 1
                slots[2 * first + slot] = first + kept
            places[slots[2 * first + slot] - 1] = entry
        if first >= 0 and kept < count:
            ranges[2 * row + 1] = kept
            atomic_max(dropped, 0, 1)
