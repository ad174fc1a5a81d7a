"""The kernel that checks Avro messages and reads their values, by following a table of steps.

The table has the first step's index, then steps of `STEP_WORDS` each, with the lists and text that they point to among
them. Every read is checked against the message's end, and a message may take only so many steps for its size, so no
input can make it stray or hang.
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
    float_bits,
    inline,
    load8,
    outline,
    scratch,
    shift_right,
    signed,
    store8,
    thread_count,
    thread_index,
)

ACTION, NEXT = 0, 1
PLACE = 2
"""How many words of each row belong to earlier columns."""
FLAG = 3
"""Which column's validity to set, or -1 if the value is only checked."""
LOW, HIGH = 4, 5
"""The range of a varint. For a decimal, the halves of the power of ten that it stays below."""
DETAIL = 6
"""A union's list of steps; an enum's offsets and lengths; a fixed size, or -1; the step that a call or a block runs."""
STEP_WORDS = 7

# Those up to BLOCK start with a varint.
INTEGER, UNION, ENUM, BLOCK, STRING, BYTES, DECIMAL, DOUBLE, FLOAT, BOOLEAN = range(10)
STRUCT, ITEM, CALL, RETURN, REFUSE = range(10, 15)

# A fault is one of these, plus FAULTS times the index of its step.
CUT_SHORT, LONG_VARINT, OUT_OF_RANGE, NOT_UTF8, LEFT_OVER, TOO_DEEP, TOO_MANY, REFUSED, FAULTS = range(1, 10)

STEPS_PER_BYTE, SPARE_STEPS = 64, 4096
"""Nulls and empty records take no bytes, so a few bytes could otherwise claim any number of them."""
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
def read_message(
    data: Bytes, at: int, end: int, table: Longs, stack: Bytes, row: int, stride: int, values: Longs, valid: Bytes
) -> int:
    """Return its fault, or 0. `stack` has the step after each open call, and the items left in each open block."""
    step, top, steps_left = table[0], 0, SPARE_STEPS + STEPS_PER_BYTE * (end - at)
    while steps_left > 0:
        steps_left -= 1
        action, following, blame = table[step + ACTION], table[step + NEXT], FAULTS * step
        first = second = words = 0
        if action <= BLOCK:
            first, at, fault = read_long(data, at, end)
            if fault != 0:
                return blame + fault
            if first < table[step + LOW] or first > table[step + HIGH]:
                return blame + OUT_OF_RANGE
            if action == INTEGER:
                words = 1
            elif action == UNION:
                following = table[table[step + DETAIL] + first]
            elif action == ENUM:
                symbol = table[step + DETAIL] + 2 * first
                first, second, words = address_of(table) + table[symbol], table[symbol + 1], 2
            elif first != 0:
                if first < 0:  # The block's size in bytes follows.
                    _, at, fault = read_long(data, at, end)
                if fault != 0 or top == SCRATCH_BYTES:
                    return blame + (fault if fault != 0 else TOO_DEEP)
                store8(stack, top, max(first, -first))
                top, following = top + 8, table[step + DETAIL]
        elif action <= BOOLEAN:
            size = table[step + DETAIL]
            if size < 0:
                size, at, fault = read_long(data, at, end)
                if fault != 0:
                    return blame + fault
            if below(end - at, size):
                return blame + CUT_SHORT
            if action <= BYTES:
                if action == STRING and not is_utf8(data, at, at + size):
                    return blame + NOT_UTF8
                first, second, words = address_of(data) + at, size, 2
            elif action == DECIMAL:
                first, second, in_range = read_decimal(data, at, at + size, table[step + LOW], table[step + HIGH])
                words = 2
                if not in_range:
                    return blame + OUT_OF_RANGE
            elif action == BOOLEAN:
                first, words = data[at], 1
                if first > 1:
                    return blame + OUT_OF_RANGE
            else:
                first, words = load8(data, at), 1
                if action == FLOAT:
                    first = widen_float(first)
            at += size
        elif action == RETURN:
            if top == 0:
                return 0 if at == end else blame + LEFT_OVER
            top -= 8
            following = load8(stack, top)
        elif action == CALL:
            if top == SCRATCH_BYTES:
                return blame + TOO_DEEP
            store8(stack, top, following)
            top, following = top + 8, table[step + DETAIL]
        elif action == ITEM:
            left = load8(stack, top - 8) - 1
            store8(stack, top - 8, left)
            if left > 0:
                following = table[step + DETAIL]
            else:
                top -= 8
        elif action == REFUSE:
            return blame + REFUSED
        flag = table[step + FLAG]
        if flag >= 0:
            valid[flag * stride + row] = 1
            place = table[step + PLACE] * stride + words * row
            if words > 0:
                values[place] = first
            if words > 1:
                values[place + 1] = second
        step = following
    return FAULTS * step + TOO_MANY


@kernel
def decode_avro(
    data: Bytes,
    rows: int,
    starts: Longs,
    lengths: Longs,
    table: Longs,
    stride: int,
    values: Longs,
    valid: Bytes,
    faults: Longs,
    fault_count: Longs,
) -> None:
    """`valid` starts as zeros. `faults` gets a row and its fault for each bad message, in any order.

    A message with a negative length is passed over. `data` has 8 bytes to spare after the last.
    """
    stack = scratch()
    for row in range(thread_index(), rows, thread_count()):
        if lengths[row] >= 0:
            fault = read_message(
                data, starts[row], starts[row] + lengths[row], table, stack, row, stride, values, valid
            )
            if fault != 0:
                index = atomic_add(fault_count, 0, 1)
                faults[2 * index], faults[2 * index + 1] = row, fault
