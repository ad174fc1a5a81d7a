"""The CPU's short cut for filling a column: the usual values of a tile, in loops that the compiler vectorises.

Those are plain strings, and numbers of up to 16 bytes with no exponent. A first loop only copies each number's text
into arrays of words. The second has no branch and no load from the chunk, so it converts a vector of them at a time.

Each function sets the state of the rows that it fills to SET_VALID, and of the others to 0, and returns how many it
has filled. `tokens` has the column's token for a row at every `nodes` words. `work` is the tile's spent `places`.
"""

from streamgpu.formats.json.layout import ARRAY_WORDS
from streamgpu.formats.json.scan import ONES
from streamgpu.formats.json.table import SET_VALID
from streamgpu.formats.json.tokens import INTEGER, MINUS, NUMBER, STRING, TAG_MASK, ZERO, span
from streamgpu.kernels.lang import Bytes, Longs, address_of, below, float_bits, inline, load8, outline, shift_right

_TOKENS, _FIRST_WORDS, _SECOND_WORDS = range(0, 3 * ARRAY_WORDS, ARRAY_WORDS)
_MOST_BYTES = 16
_FLOAT_BYTES = 15
"""So many digits are exact in a float64, as is the power of ten below them, so their quotient is correctly rounded."""
_DECIMAL_DIGITS = 18
_POINTS, _LETTERS = 0x10 * ONES, 0x40 * ONES
"""Once ZERO is taken out of a number's bytes, the bit that only its point, and only its exponent's letter, can have."""
_BYTES_AFTER = 0x0706050403020100
"""Times the lowest bit of one byte of a word, its top byte is how many bytes follow that one."""


@inline
def _eight_digits(word: int) -> int:
    """Of bytes from 0 to 9. Every factor has 32 bits, since few CPUs multiply vectors of wider ones."""
    word = word * 10 + (word >> 8) & 0x00FF00FF00FF00FF
    first, second = (word & 0xFFFFFFFF) * (100 << 16 | 1), shift_right(word, 32) * (100 << 16 | 1)
    return (first >> 16 & 0xFFFF) * 10_000 + (second >> 16 & 0xFFFF)


@outline
def _copy_texts(data: Bytes, tokens: Longs, nodes: int, count: int, work: Longs) -> None:
    row, index = 0, 0
    while row < count:
        token = tokens[index]
        first, second = load8(data, span(token)[0]), load8(data, span(token)[0] + 8)
        work[_TOKENS + row], work[_FIRST_WORDS + row], work[_SECOND_WORDS + row] = token, first, second
        row, index = row + 1, index + nodes


@inline
def _digits(work: Longs, row: int) -> tuple[int, int, int, bool]:
    """Return a number's digits as two words that end with its last, its length, and whether it is negative."""
    start, stop = span(work[_TOKENS + row])
    first, second = work[_FIRST_WORDS + row] ^ ZERO * ONES, work[_SECOND_WORDS + row] ^ ZERO * ONES
    negative = first & 0xFF == MINUS ^ ZERO
    first, spare = first & -0x100 if negative else first, -8 * (stop - start) & 63
    moved, carried = first << spare, second << spare | shift_right(shift_right(first, 1), 63 - spare)
    is_long = stop - start > 8
    return moved if is_long else 0, carried if is_long else moved, stop - start, negative


@inline
def _without_point(word: int, point: int) -> int:
    """Move the digits before the point into its place. `point` is the lowest bit of its byte."""
    return word & -(point << 8) | (word & point - 1) << 8


@inline
def _fixed_point(work: Longs, row: int) -> tuple[int, int, int, bool]:
    """Return the value of a number's digits, how many follow the point, its length, and whether it is negative.

    For anything but a number with no exponent, the length is too long.
    """
    high, low, length, negative = _digits(work, row)
    is_usual = below((work[_TOKENS + row] & TAG_MASK) - INTEGER, NUMBER + 1 - INTEGER) & ((high | low) & _LETTERS == 0)
    high_point, low_point = (high & _POINTS) >> 4, (low & _POINTS) >> 4
    decimals = shift_right(low_point * _BYTES_AFTER + high_point * (_BYTES_AFTER + 8 * ONES), 56)
    low = _without_point(low, low_point) | shift_right(high, 56) if low_point != 0 else low
    high = _without_point(high, high_point) if high_point != 0 else high << 8 * (low_point != 0)
    value = _eight_digits(high) * 100_000_000 + _eight_digits(low)
    return value, decimals, length if is_usual else _MOST_BYTES + 1, negative


@inline
def _power_of_ten(exponent: int) -> int:
    """From 0 to 15."""
    power = (10 if exponent & 1 else 1) * (100 if exponent & 2 else 1) * (10_000 if exponent & 4 else 1)
    return power * (100_000_000 if exponent & 8 else 1)


@outline
def store_integers(
    data: Bytes,
    tokens: Longs,
    nodes: int,
    count: int,
    work: Longs,
    words: Longs,
    states: Bytes,
    limits: tuple[int, int, int],
) -> int:
    """`limits` are unsigned: the least magnitude, the most if it is positive, and the most if it is negative."""
    _copy_texts(data, tokens, nodes, count, work)
    (least, most, most_negative), filled = limits, 0
    for row in range(count):
        high, low, length, negative = _digits(work, row)
        value = _eight_digits(high) * 100_000_000 + _eight_digits(low)
        is_usual = (work[_TOKENS + row] & TAG_MASK == INTEGER) & (length <= _MOST_BYTES)
        is_usual &= not (below(most_negative if negative else most, value) | below(value, least))
        words[row], states[row] = -value if negative else value, SET_VALID * is_usual
        filled += is_usual
    return filled


@outline
def store_floats(data: Bytes, tokens: Longs, nodes: int, count: int, work: Longs, words: Longs, states: Bytes) -> int:
    """For a column of float64."""
    _copy_texts(data, tokens, nodes, count, work)
    filled = 0
    for row in range(count):
        value, decimals, length, negative = _fixed_point(work, row)
        words[row] = float_bits(float(value) / float(_power_of_ten(decimals))) | int(negative) << 63
        states[row] = SET_VALID * (length <= _FLOAT_BYTES)
        filled += length <= _FLOAT_BYTES
    return filled


@outline
def store_decimals(
    data: Bytes, tokens: Longs, nodes: int, count: int, work: Longs, words: Longs, states: Bytes, scale: int, most: int
) -> int:
    """For a column of one word."""
    _copy_texts(data, tokens, nodes, count, work)
    filled = 0
    for row in range(count):
        value, decimals, length, negative = _fixed_point(work, row)
        zeros = scale - decimals
        value *= _power_of_ten(zeros)
        is_usual = (length <= _MOST_BYTES) & below(zeros, 16) & (length + zeros <= _DECIMAL_DIGITS) & (value <= most)
        words[row], states[row] = -value if negative else value, SET_VALID * is_usual
        filled += is_usual
    return filled


@outline
def store_views(data: Bytes, tokens: Longs, nodes: int, count: int, words: Longs, states: Bytes) -> int:
    filled, row, index = 0, 0, 0
    while row < count:
        (start, stop), is_plain = span(tokens[index]), tokens[index] & TAG_MASK == STRING
        words[2 * row], words[2 * row + 1] = address_of(data) + start + 1, (stop - start - 2) * is_plain
        states[row] = SET_VALID * is_plain
        filled, row, index = filled + is_plain, row + 1, index + nodes
    return filled
