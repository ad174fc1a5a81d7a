"""Launches the decoder's main kernel on a GPU, which gives what `records.decode_json` does on the CPU.

A block copies text to shared memory with wide, coalesced loads, and each thread decodes a record from there. The kernel
for messages and the elements of lists is here, and that for lines is in `staged_lines`.
"""

from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.formats.json.records import record_bounds
from streamgpu.formats.json.staged_layout import LAYOUT_BYTES, learn_layout
from streamgpu.formats.json.staged_lines import TILE_BYTES, decode_json_lines
from streamgpu.formats.json.staged_records import SHARED_NODES, SLACK_BYTES, copy_in, decode_record, stage_layout
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    BLOCK_THREADS,
    Bytes,
    Longs,
    barrier,
    barrier_count,
    block_count,
    block_index,
    block_thread,
    bytes_at,
    shared,
)
from streamgpu.primitives.lookback import new_progress

STAGE_BYTES = 20 << 10

_Outputs = tuple[int, Buffer, Buffer, Buffer, Buffer, Buffer]


@kernel
def decode_json_messages(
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
    """A block takes a record for each thread. They mostly lie in order, so it stages from the first to the last."""
    stage = bytes_at(shared(STAGE_BYTES))
    chunk, out = (data, max_bytes, table, stage_layout(learned), work), (stride, values, valid, keep, control, faults)
    for first in range(block_index() * BLOCK_THREADS, rows, block_count() * BLOCK_THREADS):
        row, stop = first + block_thread(), min(first + BLOCK_THREADS, rows)
        pending, (start, end) = row < rows, record_bounds(min(row, rows - 1), starts, lengths)
        high = min(record_bounds(stop - 1, starts, lengths)[1], size) + SLACK_BYTES + 15 & -16
        # The stage is filled twice at most. More rounds would leave too many threads idle in each.
        left, is_last_round = stop - first, False
        while left > 0:
            low = record_bounds(stop - left, starts, lengths)[0] & -16
            staged_bytes = min(high - low, STAGE_BYTES)
            copy_in(stage, data, low, staged_bytes)
            barrier()
            fits = (start >= low) & (end + SLACK_BYTES <= low + staged_bytes)
            if pending & (fits | is_last_round):
                pending = False
                decode_record(row, start, end, False, fits, stage, low, chunk, out)
            left, is_last_round = barrier_count(pending), True


STAGED_KERNELS = learn_layout, decode_json_lines, decode_json_messages


def decode_staged(
    stream: DeviceStream,
    text: tuple[Buffer, int],
    rows: int,
    places: tuple[Buffer | None, Buffer | None],
    count: Buffer,
    max_bytes: int,
    table: Buffer,
    nodes: int,
    outputs: _Outputs,
) -> None:
    """`text` is the data and its size less the padding, and `places` the messages' starts and lengths.

    With no places it has lines: `count` gets how many, and there is room for `rows` of them.
    """
    stride, values, valid, _, control, _ = outputs
    layout, model = stream.allocate(LAYOUT_BYTES), stream.allocate(8 * nodes)
    work = stream.allocate(8 * nodes * rows) if nodes > SHARED_NODES else None
    learned = table, model, layout, stride, values, valid, control
    stream.launch(learn_layout, min(rows, 1), *text, *places, max_bytes, *learned)
    rest = max_bytes, table, work, layout, *outputs
    if places[0] is not None:
        stream.launch(decode_json_messages, rows, *text, rows, *places, *rest)
    else:
        tiles = -(-text[1] // TILE_BYTES)
        stream.launch(decode_json_lines, tiles * BLOCK_THREADS, *text, rows, new_progress(tiles, stream), count, *rest)
