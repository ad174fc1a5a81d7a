"""What a GPU's two decoding kernels share: a thread decodes one record, from the text that its block has staged.

It goes by `staged_layout` if it can, and otherwise by the row functions of `records`, as the CPU does. A record that is
not wholly in shared memory is decoded where it lies, by the same code.
"""

from streamgpu.formats.json.parse import clear_tokens
from streamgpu.formats.json.records import EMPTY, EMPTY_COUNT, parse_record, reject, store_column, trimmed_end
from streamgpu.formats.json.staged_layout import EVERY_NODE, LAYOUT_BYTES, follow_layout_staged
from streamgpu.formats.json.table import FIRST_COLUMN, NODE_COUNT
from streamgpu.kernels.lang import (
    BLOCK_THREADS,
    Bytes,
    Longs,
    address_after,
    address_of,
    atomic_add,
    block_thread,
    bytes_at,
    inline,
    load16,
    longs_at,
    shared,
    store16,
)

SLACK_BYTES = 48
"""How far past a record's end the row functions may read."""
SHARED_NODES = 11
"""The tokens of a larger table are in global memory. It is odd, so that the lanes of a warp use different banks."""
_TOKEN_BYTES = 8 * SHARED_NODES * BLOCK_THREADS

Chunk = tuple[Bytes, int, Longs, Longs, Longs]
"""The text, `max_bytes`, the table, the layout in shared memory, and room for all tokens or None."""
Outputs = tuple[int, Longs, Bytes, Bytes, Longs, Longs]
"""`stride`, `values`, `valid`, `keep`, `control` and `faults`, as `records` describes them."""


@inline
def copy_in(stage: Bytes, source: Bytes, first: int, nbytes: int) -> None:
    """Copy with the whole block, 16 bytes a thread at a time."""
    for at in range(16 * block_thread(), nbytes, 16 * BLOCK_THREADS):
        low, high = load16(source, first + at)
        store16(stage, at, low, high)


@inline
def stage_layout(learned: Bytes) -> Longs:
    """Return the layout in shared memory. It is there after the next barrier."""
    layout = shared(LAYOUT_BYTES)
    copy_in(bytes_at(layout), learned, 0, longs_at(address_of(learned))[1])
    return longs_at(layout)


@inline
def decode_record(
    row: int, start: int, end: int, is_line: bool, is_staged: bool, stage: Bytes, low: int, chunk: Chunk, out: Outputs
) -> None:
    """`stage` has the chunk's text from `low` on."""
    (data, max_bytes, table, layout, work), (stride, values, valid, keep, control, faults) = chunk, out
    source, found = address_of(data), longs_at(shared(_TOKEN_BYTES) + 8 * SHARED_NODES * block_thread())
    if address_of(work) != 0:
        found = longs_at(address_of(work) + 8 * table[NODE_COUNT] * row)
    # With its own copy of the short cut, a staged record gets the quicker loads of shared memory.
    if is_staged:
        text = bytes_at(address_after(stage, -low))
        end = trimmed_end(text, start, end, is_line, max_bytes)
        unstored = follow_layout_staged(stage, low, source, start - low, end - low, is_line, row, layout, found)
    else:
        text, end = data, trimmed_end(data, start, end, is_line, max_bytes)
        unstored = follow_layout_staged(data, 0, source, start, end, is_line, row, layout, found)
    keep[row] = 1
    if unstored == 0:
        return
    fault = parse_record(text, start, end, is_line, table, found) if unstored == EVERY_NODE else 0
    if fault == EMPTY:
        keep[row] = 0
        atomic_add(control, EMPTY_COUNT, 1)
    elif fault != 0:
        reject(row, fault, keep, control, faults)
    if fault != 0:
        clear_tokens(found, table[NODE_COUNT])
    for node in range(table[FIRST_COLUMN], table[NODE_COUNT]):
        if unstored >> min(node, 63) & 1:
            store_column(
                text, source, node, table, found, row, row + 1, stride, values, valid, keep, control, faults, found
            )
