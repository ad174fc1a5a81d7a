"""The decoder's main kernel: it checks each record, and fills the columns.

Integers, booleans and plain strings are finished here. Any other value leaves its token in its word and its action in
its byte of validity, for a pass of `passes`: so a job compiles only what its input needs.

- `values`: a node's column starts at word PLACE * `stride`. `valid`: its bytes start at node * `stride`.
- `control`: the count of bad rows; of empty rows; a flag for each later pass that has work, at its action; and from
  HAS_NULLS, a flag for each node that is null in some row.
- `faults`: two words for each bad row, in any order: the row, then its cause with a detail above the low 8 bits. The
  detail is the node, or for malformed text the place in the record.
"""

from streamgpu.formats.base import MAX_NESTING
from streamgpu.formats.json.layout import follow_layout, learn_layout
from streamgpu.formats.json.parse import parse_value
from streamgpu.formats.json.scan import next_byte
from streamgpu.formats.json.table import (
    ACTIONS,
    FIRST_COLUMN,
    HEADER_WORDS,
    MOST,
    NODE_COUNT,
    NODE_WORDS,
    PLACE,
    READ_ESCAPED,
    READ_WHOLE,
    REFUSE,
    SET_BOOLEAN,
    SET_INTEGER,
    SET_NULL,
    SET_VALID,
    SET_VIEW,
)
from streamgpu.formats.json.tokens import (
    MINUS,
    NOT_OBJECT,
    OBJECT,
    OUT_OF_RANGE,
    RETURN,
    TAG_MASK,
    TOO_LARGE,
    TRAILING,
    TRUNCATED,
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
    inline,
    load8,
    longs_at,
    outline,
    shift_right,
    thread_count,
    thread_index,
)

BAD_COUNT, EMPTY_COUNT = 0, 1
HAS_NULLS = READ_ESCAPED + 1
CAUSE_BITS = 8
SAFE_DIGITS = 19
"""So many digits always fit in 64 unsigned bits."""

_EMPTY = -1
_BYTE_ORDER_MARK = 0xBFBBEF


@inline
def _eight_digits(word: int) -> int:
    word = shift_right((word & 0x0F0F0F0F0F0F0F0F) * (10 << 8 | 1), 8)
    word = shift_right((word & 0x00FF00FF00FF00FF) * (100 << 16 | 1), 16)
    return shift_right((word & 0x0000FFFF0000FFFF) * (10_000 << 32 | 1), 32)


@inline
def read_digits(data: Bytes, at: int, stop: int) -> int:
    """The unsigned value of 1 to SAFE_DIGITS digits."""
    head = (stop - at - 1 & 7) + 1
    value = _eight_digits(load8(data, at) << 64 - 8 * head)
    if stop - at > 8:
        if stop - at > 16:
            value = value * 100_000_000 + _eight_digits(load8(data, stop - 16))
        value = value * 100_000_000 + _eight_digits(load8(data, stop - 8))
    return value


@inline
def reject(row: int, fault: int, keep: Bytes, control: Longs, faults: Longs) -> None:
    keep[row] = 0
    at = 2 * atomic_add(control, BAD_COUNT, 1)
    faults[at], faults[at + 1] = row, fault


@inline
def _store_row(
    data: Bytes, tokens: Longs, table: Longs, row: int, stride: int, values: Longs, valid: Bytes, control: Longs
) -> int:
    """Return the fault of the first column that has one, or 0."""
    node, nodes = table[FIRST_COLUMN], table[NODE_COUNT]
    while node < nodes:
        entry, token = HEADER_WORDS + node * NODE_WORDS, tokens[node]
        action = table[entry + ACTIONS] >> 4 * (token & TAG_MASK) & 15
        at = table[entry + PLACE] * stride + row
        start, stop = span(token)
        state = SET_VALID
        if action == SET_INTEGER:
            negative = int(data[start] == MINUS)
            if stop - start - negative <= SAFE_DIGITS:
                magnitude = read_digits(data, start + negative, stop)
                if below(table[entry + MOST + negative], magnitude):
                    return node << CAUSE_BITS | OUT_OF_RANGE
                values[at] = (magnitude ^ -negative) + negative
            else:
                values[at], state = token, READ_WHOLE
        elif action == SET_VIEW:
            values[at + row], values[at + row + 1] = address_of(data) + start + 1, stop - start - 2
        elif action == SET_BOOLEAN:
            values[at] = stop - start == 4
        elif action == REFUSE:
            return node << CAUSE_BITS | token & TAG_MASK
        else:
            state = action
            if action != SET_NULL:
                values[at + row * (action == READ_ESCAPED)] = token
        valid[node * stride + row] = state
        if state != SET_VALID:
            flag = HAS_NULLS + node if state == SET_NULL else state
            if atomic_load(control, flag) == 0:
                atomic_max(control, flag, 1)
        node += 1
    return 0


@outline
def _parse_record(data: Bytes, start: int, end: int, table: Longs, found: Longs) -> int:
    """Return its fault, or 0."""
    node = 0
    while node < table[NODE_COUNT]:
        found[node] = 0
        node += 1
    at = start + 3 * ((load8(data, start) & 0xFFFFFF == _BYTE_ORDER_MARK) & (start + 3 <= end))
    at, cause = parse_value(data, at, end, MAX_NESTING, 0, table, found)
    if cause == 0:
        at = next_byte(data, at, end)[0]
        if at == end:
            return NOT_OBJECT * (table[FIRST_COLUMN] & (found[0] & TAG_MASK != OBJECT))
        cause = TRAILING
    return at - start << CAUSE_BITS | (cause if at < end else TRUNCATED)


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
    """`lengths` is None for lines, each of which ends just before the next one starts.

    `work` has a word for each node of each row on a GPU. On the CPU it has two for each node, one more, and a layout.
    """
    nodes = table[NODE_COUNT]
    guessed, layout = longs_at(address_of(work) + 8 * nodes), longs_at(address_of(work) + 8 * (2 * nodes + 1))
    last_step, misses, patience = -1, 0, 1
    row = thread_index()
    while row < rows:
        start = starts[row]
        if address_of(lengths) == 0:
            end = starts[row + 1] - 1
            if end > start and data[end - 1] == RETURN:
                end -= 1
        else:
            end = start + lengths[row]
        found, fault, followed = guessed, 0, False
        if not ON_GPU:  # noqa: SIM102 (the compiler settles a test of ON_GPU alone)
            if last_step >= 0 and end - start <= max_bytes:
                followed = follow_layout(data, start, end, table, layout, last_step, guessed)
        if followed:
            misses = 0
        elif end - start > max_bytes:
            fault = TOO_LARGE
        elif end <= start or (address_of(lengths) == 0 and next_byte(data, start, end)[0] == end):
            fault = _EMPTY
        else:
            found = longs_at(address_of(work) + 8 * nodes * row * ON_GPU)
            fault = _parse_record(data, start, end, table, found)
            if not ON_GPU:
                # Each lesson needs a longer run of misses, so input with no settled layout pays for few.
                misses += 1
                if (misses >= patience) & (fault == 0) & (found[0] & TAG_MASK == OBJECT):
                    last_step = learn_layout(data, start, end, table, found, layout, guessed)
                    misses, patience = 0, 2 * patience
        if fault == 0:
            fault = _store_row(data, found, table, row, stride, values, valid, control)
        keep[row] = fault == 0
        if fault != 0:
            node = table[FIRST_COLUMN]
            while node < nodes:
                valid[node * stride + row] = 0
                node += 1
            if fault == _EMPTY:
                atomic_add(control, EMPTY_COUNT, 1)
            else:
                reject(row, fault, keep, control, faults)
        row += thread_count()
