"""The kernels that finish what `decode_json` leaves, each for all the columns that need it.

They share their parameters, which `records` describes. A row belongs to the same thread in every column.
"""

from streamgpu.expr.rows.spellings import (
    BEYOND_RANGE,
    EXACT,
    READ,
    TICKS_ALLOWED,
    WALL_CLOCK,
    read_scaled,
    read_spelling,
)
from streamgpu.formats.json.numbers import read_float, read_short, would_round
from streamgpu.formats.json.records import HAS_WALL_CLOCKS, reject
from streamgpu.formats.json.table import (
    FIXED_BINARY,
    FORM,
    HEADER_WORDS,
    IS_WIDE,
    MOST,
    MOST_HIGH,
    NODE_COUNT,
    NODE_WORDS,
    PASSES,
    PLACE,
    READ_ESCAPED,
    READ_EXACT,
    READ_FLOAT,
    READ_SPELLING,
    RULES,
    TEXT,
    UNIT,
    UUID,
)
from streamgpu.formats.json.text import read_uuid, unescape
from streamgpu.formats.json.tokens import (
    CAUSE_BITS,
    ESCAPED,
    INFINITY_TEXT,
    INTEGER,
    LONE_SURROGATE,
    MINUS,
    NAN_TEXT,
    OUT_OF_RANGE,
    PLUS,
    ROUNDED_FRACTION,
    ROUNDED_INTEGER,
    SPELLING,
    STRING,
    TAG_MASK,
    WRONG_SIZE,
    span,
)
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    ON_GPU,
    SCRATCH_BYTES,
    Bytes,
    Longs,
    address_of,
    atomic_load,
    atomic_max,
    below,
    bytes_at,
    inline,
    load8,
    prefetch,
    scratch,
    thread_count,
    thread_index,
)

WALL_CLOCK_STATE = READ_SPELLING
"""What stays in the byte of validity of a time that the host must place in its zone."""

_TIME_ROOM = SCRATCH_BYTES - 32
_AHEAD = 8
"""A chunk has left the nearest caches by the time of a later pass, so text is fetched this many rows early."""

_INFINITY, _NAN = 0x7FF << 52, 0xFFF << 51


@inline
def _next_value(
    action: int, node: int, row: int, rows: int, table: Longs, stride: int, valid: Bytes
) -> tuple[int, int]:
    """This thread's first node and row that wait for `action`, from those given on. The node is -1 if none does."""
    while node < table[NODE_COUNT]:
        if table[HEADER_WORDS + node * NODE_WORDS + PASSES] >> action & 1:
            while row < rows:
                if valid[node * stride + row] == action:
                    return node, row
                row += thread_count()
        node, row = node + 1, thread_index()
    return -1, 0


@inline
def _settle(
    cause: int, node: int, row: int, stride: int, valid: Bytes, keep: Bytes, control: Longs, faults: Longs
) -> None:
    valid[node * stride + row] = cause == 0
    if cause != 0:
        reject(row, node << CAUSE_BITS | cause, keep, control, faults)


@inline
def _read_non_finite(data: Bytes, start: int, stop: int, negative: int) -> int:
    """The bits of the magnitude that a string's text stands for, or -1 if it is not NaN, Infinity or -Infinity."""
    word = load8(data, start + negative)
    if stop - start == 3 and word & 0xFFFFFF == NAN_TEXT:
        return _NAN
    return _INFINITY if stop - start - negative == 8 and word == INFINITY_TEXT else -1


@kernel
def read_json_floats(
    data: Bytes,
    rows: int,
    table: Longs,
    stride: int,
    values: Longs,
    valid: Bytes,
    keep: Bytes,
    control: Longs,
    faults: Longs,
    powers: Longs,
) -> None:
    node, row = _next_value(READ_FLOAT, 0, thread_index(), rows, table, stride, valid)
    while node >= 0:
        entry = HEADER_WORDS + node * NODE_WORDS
        at = table[entry + PLACE] * stride + row
        start, stop = span(values[at])
        if values[at] & TAG_MASK == STRING:
            negative = int(data[start + 1] == MINUS)
            bits = _read_non_finite(data, start + 1, stop - 1, negative)
            cause = STRING * (bits < 0)
        else:
            negative = int(data[start] == MINUS)
            bits = read_float(data, start + negative, stop, table[entry + UNIT], table[entry + MOST], powers)
            cause = OUT_OF_RANGE * (bits < 0)
            if stop - start >= 16 and table[entry + RULES] & EXACT != 0 and would_round(data, start + negative, stop):
                cause = ROUNDED_INTEGER if values[at] & TAG_MASK == INTEGER else ROUNDED_FRACTION
        values[at] = bits | negative << 63
        _settle(cause, node, row, stride, valid, keep, control, faults)
        node, row = _next_value(READ_FLOAT, node, row + thread_count(), rows, table, stride, valid)


@kernel
def read_json_exact(
    data: Bytes,
    rows: int,
    table: Longs,
    stride: int,
    values: Longs,
    valid: Bytes,
    keep: Bytes,
    control: Longs,
    faults: Longs,
) -> None:
    """Decimals, and integers that are written with a fraction, an exponent, or 20 digits or more."""
    node, row = _next_value(READ_EXACT, 0, thread_index(), rows, table, stride, valid)
    while node >= 0:
        entry = HEADER_WORDS + node * NODE_WORDS
        at = table[entry + PLACE] * stride + (row << table[entry + IS_WIDE])
        start, stop = span(values[at])
        quoted = int(values[at] & TAG_MASK == STRING)
        start, stop = start + quoted, stop - quoted
        negative = int(data[start] == MINUS)
        start += negative | (data[start] == PLUS)
        low, high, outcome = read_short(data, start, stop, table[entry + UNIT]), 0, READ
        if low < 0:
            low, high, outcome = read_scaled(data, start, stop, table[entry + UNIT])
        most_high = table[entry + MOST_HIGH]
        if (high > most_high) | (high == most_high) & below(table[entry + MOST + negative], low):
            outcome = BEYOND_RANGE
        values[at + table[entry + IS_WIDE]] = -high - (low != 0) if negative else high
        values[at] = -low if negative else low
        cause = (SPELLING + outcome) * (outcome != READ)
        _settle(cause, node, row, stride, valid, keep, control, faults)
        node, row = _next_value(READ_EXACT, node, row + thread_count(), rows, table, stride, valid)


@kernel
def read_json_spellings(
    data: Bytes,
    rows: int,
    table: Longs,
    stride: int,
    values: Longs,
    valid: Bytes,
    keep: Bytes,
    control: Longs,
    faults: Longs,
    words: Longs,
) -> None:
    """Times, and booleans that are not `true` or `false`."""
    unescaped = scratch()
    node, row = _next_value(READ_SPELLING, 0, thread_index(), rows, table, stride, valid)
    while node >= 0:
        entry = HEADER_WORDS + node * NODE_WORDS
        at = table[entry + PLACE] * stride + row
        start, stop = span(values[at])
        if not ON_GPU and row + _AHEAD < rows:
            prefetch(address_of(data) + span(values[at + _AHEAD])[0])
        text, tag, form, rules = data, values[at] & TAG_MASK, table[entry + FORM], table[entry + RULES]
        if tag == ESCAPED:
            text, start, stop = unescaped, 0, max(unescape(data, start + 1, stop - 1, unescaped, _TIME_ROOM, False), 0)
        elif tag == STRING:
            start, stop = start + 1, stop - 1
        else:
            rules |= TICKS_ALLOWED
        values[at], outcome = read_spelling(text, start, stop, form, table[entry + UNIT], rules, words)
        if outcome != WALL_CLOCK:
            _settle((SPELLING + outcome) * (outcome != READ), node, row, stride, valid, keep, control, faults)
        elif atomic_load(control, HAS_WALL_CLOCKS) == 0:
            atomic_max(control, HAS_WALL_CLOCKS, 1)
        node, row = _next_value(READ_SPELLING, node, row + thread_count(), rows, table, stride, valid)


@kernel
def read_json_escapes(
    data: Bytes,
    rows: int,
    table: Longs,
    stride: int,
    values: Longs,
    valid: Bytes,
    keep: Bytes,
    control: Longs,
    faults: Longs,
    texts: Bytes,
) -> None:
    """`texts` is as large as `data`, and a string goes to the same place in it."""
    node, row = _next_value(READ_ESCAPED, 0, thread_index(), rows, table, stride, valid)
    while node >= 0:
        entry = HEADER_WORDS + node * NODE_WORDS
        at = table[entry + PLACE] * stride + 2 * row
        start, stop = span(values[at])
        address = address_of(texts) + start
        form = table[entry + FORM]
        length = unescape(data, start + 1, stop - 1, bytes_at(address), stop - start, form != TEXT)
        cause = LONE_SURROGATE * (length < 0)
        if form == UUID:
            length = read_uuid(bytes_at(address), length)
        if form >= FIXED_BINARY and length != table[entry + MOST]:
            cause = WRONG_SIZE
        values[at], values[at + 1] = address, length
        _settle(cause, node, row, stride, valid, keep, control, faults)
        node, row = _next_value(READ_ESCAPED, node, row + thread_count(), rows, table, stride, valid)
