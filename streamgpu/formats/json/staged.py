"""The decoder's main kernel on a GPU. It gives what `records.decode_json` does, by the same row functions.

A block takes a record for each thread, and copies their text to shared memory with wide, coalesced loads. Each thread
then parses its record from there: by `staged_layout` if it can, and otherwise by the complete parser. A record that
does not fit is parsed where it lies, by the same code.
"""

from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.formats.json.parse import clear_tokens
from streamgpu.formats.json.records import (
    EMPTY,
    EMPTY_COUNT,
    parse_record,
    record_bounds,
    reject,
    store_column,
    trimmed_end,
)
from streamgpu.formats.json.staged_layout import EVERY_NODE, LAYOUT_BYTES, follow_layout_staged, learn_layout
from streamgpu.formats.json.table import FIRST_COLUMN, NODE_COUNT
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    BLOCK_THREADS,
    Bytes,
    Longs,
    address_after,
    address_of,
    atomic_add,
    barrier,
    barrier_count,
    block_count,
    block_index,
    block_thread,
    bytes_at,
    inline,
    load16,
    longs_at,
    shared,
    store16,
)

STAGE_BYTES = 20 << 10
_SLACK_BYTES = 32
"""How far past a record's end the row functions may read."""
_SHARED_NODES = 11
"""The tokens of a larger table are in global memory. It is odd, so that the lanes of a warp use different banks."""
_TOKEN_BYTES = 8 * _SHARED_NODES * BLOCK_THREADS


@inline
def _copy_in(stage: Bytes, source: Bytes, first: int, nbytes: int) -> None:
    at = 16 * block_thread()
    while at < nbytes:
        low, high = load16(source, first + at)
        store16(stage, at, low, high)
        at += 16 * BLOCK_THREADS


@kernel
def decode_json_staged(
    data: Bytes,
    size: int,
    rows: int,
    starts: Longs,
    lengths: Longs,
    max_bytes: int,
    table: Longs,
    work: Longs,
    learned: Bytes,
    stride: int,
    values: Longs,
    valid: Bytes,
    keep: Bytes,
    control: Longs,
    faults: Longs,
) -> None:
    """`data` is aligned to 16, and `size` includes its padding. `work` is None if the tokens fit in shared memory."""
    stage, layout = bytes_at(shared(STAGE_BYTES)), longs_at(shared(LAYOUT_BYTES))
    own_tokens = address_after(longs_at(shared(_TOKEN_BYTES)), 8 * _SHARED_NODES * block_thread())
    nodes, first_column, is_line = table[NODE_COUNT], table[FIRST_COLUMN], address_of(lengths) == 0
    source = address_of(data)
    _copy_in(bytes_at(address_of(layout)), learned, 0, longs_at(address_of(learned))[1])
    for first in range(block_index() * BLOCK_THREADS, rows, block_count() * BLOCK_THREADS):
        row, count = first + block_thread(), min(BLOCK_THREADS, rows - first)
        pending, (start, end) = row < rows, record_bounds(min(row, rows - 1), starts, lengths)
        found = longs_at(own_tokens if address_of(work) == 0 else address_of(work) + 8 * nodes * row)
        high = min(record_bounds(first + count - 1, starts, lengths)[1] + _SLACK_BYTES + 15, size) & -16
        # The stage is filled twice at most. More rounds would leave too many threads idle in each.
        left, is_last_round = count, False
        while left > 0:
            low = record_bounds(first + count - left, starts, lengths)[0] & -16
            staged_bytes = min(high - low, STAGE_BYTES)
            _copy_in(stage, data, low, staged_bytes)
            barrier()
            fits = (start >= low) & (end + _SLACK_BYTES <= low + staged_bytes)
            if pending & (fits | is_last_round):
                pending = False
                # With its own copy of the short cut, a staged record gets the quicker loads of shared memory.
                if fits:
                    text = bytes_at(address_after(stage, -low))
                    end = trimmed_end(text, start, end, is_line, max_bytes)
                    unstored = follow_layout_staged(stage, low, source, start - low, end - low, row, layout, found)
                else:
                    text, end = data, trimmed_end(data, start, end, is_line, max_bytes)
                    unstored = follow_layout_staged(data, 0, source, start, end, row, layout, found)
                fault = parse_record(text, start, end, is_line, table, found) if unstored == EVERY_NODE else 0
                keep[row] = fault != EMPTY
                if fault != 0:
                    clear_tokens(found, nodes)
                    if fault == EMPTY:
                        atomic_add(control, EMPTY_COUNT, 1)
                    else:
                        reject(row, fault, keep, control, faults)
                node = first_column
                while unstored != 0 and node < nodes:
                    if unstored >> min(node, 63) & 1:
                        store_column(text, source, node, table, found, row, row + 1,
                                     stride, values, valid, keep, control, faults, found)  # fmt: skip
                    node += 1
            left, is_last_round = barrier_count(pending), True


STAGED_KERNELS = learn_layout, decode_json_staged


def decode_staged(
    stream: DeviceStream,
    data: Buffer,
    rows: int,
    bounds: tuple[Buffer, Buffer | None, int],
    table: Buffer,
    nodes: int,
    outputs: tuple[int, Buffer, Buffer, Buffer, Buffer, Buffer],
) -> None:
    """`bounds` are `starts`, `lengths` and `max_bytes`, and `outputs` the parameters from `stride` on."""
    stride, values, valid, _, control, _ = outputs
    layout, model = stream.allocate(LAYOUT_BYTES), stream.allocate(8 * nodes)
    work = stream.allocate(8 * nodes * rows) if nodes > _SHARED_NODES else None
    stream.launch(learn_layout, min(rows, 1), data, *bounds, table, model, layout, stride, values, valid, control)
    stream.launch(decode_json_staged, rows, data, data.size, rows, *bounds, table, work, layout, *outputs)
