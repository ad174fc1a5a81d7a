"""The kernel that checks Avro messages and reads their values, by following a table of steps.

The table has a header, then steps of `STEP_WORDS` each, with the lists and text that they point to among them. Every
read is checked against the message's end, and a message may take only so many steps for its size, so no input can make
it stray or hang.

The elements of each wanted array or map are the rows of a *level*, and the messages are those of level 0. Where there
are such levels, a first launch counts each message's elements, and a second writes them where the counts' sums say.
"""

from streamgpu.formats.json.text import utf8_length
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    SCRATCH_BYTES,
    Bytes,
    Longs,
    address_of,
    atomic_add,
    below,
    bytes_at,
    float_bits,
    inline,
    load8,
    longs_at,
    multiply_high,
    outline,
    scratch,
    shift_right,
    signed,
    store8,
    thread_count,
    thread_index,
)

FIRST_STEP, STEPS_PER_BYTE, LEVELS, HEADER_WORDS = range(4)

ACTION, NEXT = 0, 1
VALUES, FLAGS = 2, 3
"""The addresses of the step's output and of its validity, which each chunk fills in. With 0 nothing is stored."""
WORDS, LEVEL = 4, 5
"""The size of the output's values, and whose rows it has."""
LOW, HIGH = 6, 7
"""The range of a varint, or of a list's length. For a decimal, the halves of the power of ten that it stays below."""
DETAIL = 8
"""A union's list of steps; an enum's offsets and lengths; a fixed size, or -1; the step that a call or a block runs;
the level of a list's elements; the offset of a default's bytes, whose length is HIGH."""
FACTOR = 9
"""What an integer or a decimal is multiplied by, for its column's unit or scale."""
STEP_WORDS = 10

# Those up to BLOCK start with a varint.
INTEGER, UNION, ENUM, BLOCK, STRING, BYTES, DECIMAL, DOUBLE, FLOAT, BOOLEAN = range(10)
STRUCT, ITEM, ELEMENT, OPEN_LIST, CLOSE_LIST, CALL, RETURN, BEGIN_DEFAULT, END_DEFAULT, REFUSE = range(10, 20)

# A fault is one of these, plus FAULTS times the index of its step.
CUT_SHORT, LONG_VARINT, OUT_OF_RANGE, NOT_UTF8, LEFT_OVER, TOO_DEEP, TOO_MANY, REFUSED, FAULTS = range(1, 10)

SPARE_STEPS = 4096
"""Nulls and empty records take no bytes, so a few bytes could claim any number of them but for a limit on steps."""
ELEMENT_STEPS = 16
"""What a stored element counts as, since it takes memory as well as time."""
_HIGH_BITS = signed(0x8080808080808080)
_SMALLEST_FLOAT32 = 2.0**-149


@inline
def read_long(data: Bytes, at: int, end: int) -> tuple[int, int, int]:
    """Return a zigzag varint, where it ends, and a fault or 0."""
    bits = shift = 0
    while at < end:
        byte = data[at]
        at += 1
        if shift == 63 and byte > 1:
            return 0, at, LONG_VARINT
        bits |= (byte & 0x7F) << shift
        if byte < 0x80:
            return shift_right(bits, 1) ^ -(bits & 1), at, 0
        shift += 7
    return 0, at, CUT_SHORT


@inline
def is_utf8(data: Bytes, at: int, end: int) -> bool:
    while at < end:
        if (load8(data, at) & _HIGH_BITS) << 8 * max(at + 8 - end, 0) == 0:
            at += 8
        elif data[at] < 0x80:
            at += 1
        else:
            length = utf8_length(data, at, end)
            if length == 0:
                return False
            at += length
    return True


@inline
def widen_float(bits: int) -> int:
    """Return the bits of the float64 that equals the float32 in the low half of `bits`."""
    exponent, fraction, sign = bits >> 23 & 0xFF, bits & 0x7FFFFF, (bits >> 31 & 1) << 63
    if exponent == 0:
        return sign | float_bits(fraction * _SMALLEST_FLOAT32)
    return sign | (0x7FF if exponent == 0xFF else exponent + 1023 - 127) << 52 | fraction << 29


@outline
def read_decimal(data: Bytes, at: int, end: int, limit_low: int, limit_high: int) -> tuple[int, int, bool]:
    """Return the halves of a big-endian integer, and whether its magnitude is below the limit."""
    low = high = -(data[at] >> 7) if at < end else 0
    while at < end:
        if high << 8 >> 8 != high:
            return 0, 0, False
        high, low = high << 8 | shift_right(low, 56), low << 8 | data[at]
        at += 1
    size_low, size_high = (-low, ~high + (low == 0)) if high < 0 else (low, high)
    return low, high, below(size_high, limit_high) or (size_high == limit_high and below(size_low, limit_low))


@inline
def read_record(
    data: Bytes, at: int, end: int, steps: int, table: Longs, stack: Bytes, row: int, cursors: Longs
) -> tuple[int, int, int]:
    """Return its fault or 0, where it ends, and how many of `steps` are left.

    `stack` has the step after each open call, and the items left in each open block. `cursors` has the next row of
    each level from 1.
    """
    step, top = table[FIRST_STEP], 0
    while steps > 0:
        steps -= 1
        action, following, blame = table[step + ACTION], table[step + NEXT], FAULTS * step
        first = second = 0
        if action <= BLOCK:
            first, at, fault = read_long(data, at, end)
            if fault != 0:
                return blame + fault, at, steps
            if first < table[step + LOW] or first > table[step + HIGH]:
                return blame + OUT_OF_RANGE, at, steps
            if action == INTEGER:
                first *= table[step + FACTOR]
            elif action == UNION:
                following = table[table[step + DETAIL] + first]
            elif action == ENUM:
                symbol = table[step + DETAIL] + 2 * first
                first, second = address_of(table) + table[symbol], table[symbol + 1]
                if second < 0:  # The reader lacks the symbol, and this is the step that says so.
                    following, second = table[symbol], 0
            elif first != 0:
                if first < 0:  # The block's size in bytes follows.
                    _, at, fault = read_long(data, at, end)
                if fault != 0 or top == SCRATCH_BYTES:
                    return blame + (fault if fault != 0 else TOO_DEEP), at, steps
                store8(stack, top, max(first, -first))
                top, following = top + 8, table[step + DETAIL]
        elif action <= BOOLEAN:
            size = table[step + DETAIL]
            if size < 0:
                size, at, fault = read_long(data, at, end)
                if fault != 0:
                    return blame + fault, at, steps
            if below(end - at, size):
                return blame + CUT_SHORT, at, steps
            if action <= BYTES:
                if action == STRING and not is_utf8(data, at, at + size):
                    return blame + NOT_UTF8, at, steps
                first, second = address_of(data) + at, size
            elif action == DECIMAL:
                first, second, in_range = read_decimal(data, at, at + size, table[step + LOW], table[step + HIGH])
                if not in_range:
                    return blame + OUT_OF_RANGE, at, steps
                factor = table[step + FACTOR]
                first, second = first * factor, second * factor + multiply_high(first, factor)
            elif action == BOOLEAN:
                first = data[at]
                if first > 1:
                    return blame + OUT_OF_RANGE, at, steps
            else:
                first = load8(data, at)
                if action == FLOAT:
                    first = widen_float(first)
            at += size
        elif action == STRUCT:
            pass
        elif action == RETURN:
            if top == 0:
                return 0, at, steps
            top -= 8
            following = load8(stack, top)
        elif action == ITEM:
            left = load8(stack, top - 8) - 1
            store8(stack, top - 8, left)
            if left > 0:
                following = table[step + DETAIL]
            else:
                top -= 8
        elif action == ELEMENT:
            cursors[table[step + DETAIL] - 1] += 1
            steps -= ELEMENT_STEPS
        elif action == OPEN_LIST:
            first = cursors[table[step + DETAIL] - 1]
        elif action == CLOSE_LIST:
            if table[step + FLAGS] != 0:
                level = table[step + LEVEL]
                first = longs_at(table[step + VALUES])[2 * (row if level == 0 else cursors[level - 1] - 1)]
                second = cursors[table[step + DETAIL] - 1] - first
                if second < table[step + LOW] or second > table[step + HIGH]:
                    return blame + REFUSED, at, steps
        elif action == CALL:
            if top == SCRATCH_BYTES:
                return blame + TOO_DEEP, at, steps
            store8(stack, top, following)
            top, following = top + 8, table[step + DETAIL]
        elif action == BEGIN_DEFAULT:  # Its bytes are in the table, which an offset from `data` reaches as well.
            if top + 16 > SCRATCH_BYTES:
                return blame + TOO_DEEP, at, steps
            store8(stack, top, at)
            store8(stack, top + 8, end)
            top, at = top + 16, address_of(table) + table[step + DETAIL] - address_of(data)
            end = at + table[step + HIGH]
        elif action == END_DEFAULT:
            top -= 16
            at, end = load8(stack, top), load8(stack, top + 8)
        elif action == REFUSE:
            return blame + REFUSED, at, steps
        if table[step + FLAGS] != 0:
            level, words, values = table[step + LEVEL], table[step + WORDS], longs_at(table[step + VALUES])
            place = row if level == 0 else cursors[level - 1] - 1
            bytes_at(table[step + FLAGS])[place] = 1
            if words == 1:
                values[place] = first
            elif words == 2:
                values[2 * place], values[2 * place + 1] = first, second
        step = following
    return FAULTS * step + TOO_MANY, at, steps


@kernel
def decode_avro(
    data: Bytes,
    rows: int,
    starts: Longs,
    lengths: Longs,
    table: Longs,
    cursors: Longs,
    counts: Longs,
    faults: Longs,
    fault_count: Longs,
) -> None:
    """With no `faults`, fill `counts` with each message's elements, a level at a time. With them, it has their sums.

    `cursors` has room for a word for each message and level. The outputs' flags start as zeros. `faults` gets a row and
    its fault for each bad message, in any order. A message with a negative length is passed over.
    `data` has 8 bytes to spare after the last.
    """
    stack, levels, stores = scratch(), table[LEVELS], address_of(faults) != 0
    for row in range(thread_index(), rows, thread_count()):
        ours = longs_at(address_of(cursors) + 8 * levels * row)
        for level in range(levels):
            ours[level] = counts[level * rows + row] - counts[level * rows] if stores else 0
        if lengths[row] >= 0:
            end, steps = starts[row] + lengths[row], SPARE_STEPS + table[STEPS_PER_BYTE] * (lengths[row] + 1)
            fault, at, _ = read_record(data, starts[row], end, steps, table, stack, row, ours)
            if stores and (fault != 0 or at != end):
                index = atomic_add(fault_count, 0, 1)
                faults[2 * index], faults[2 * index + 1] = row, fault if fault != 0 else LEFT_OVER
        for level in range(0 if stores else levels):
            counts[level * rows + row] = ours[level]
