"""Assigns messages to partitions, as Java's producer does: by the murmur2 hash of the key."""

from streamgpu.columns.column import WORD_BYTES
from streamgpu.devices.cpu import HOST
from streamgpu.formats.kafka.builder import MAX_RECORD_OVERHEAD, OutgoingMessages, RecordRun, field_length, record_size
from streamgpu.formats.kafka.layout import NULL, read_little
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, bytes_at

SEED = 0x9747B28C
MULTIPLIER = 0x5BD1E995
LOW_32 = 0xFFFFFFFF
LOW_31 = 0x7FFFFFFF


def murmur2(data: Bytes, length: int) -> int:
    state, whole = (SEED ^ length) & LOW_32, length & ~3
    for at in range(0, whole, 4):
        word = read_little(data, at, 4) * MULTIPLIER & LOW_32
        state = (state * MULTIPLIER ^ (word ^ word >> 24) * MULTIPLIER) & LOW_32
    if whole < length:
        state = (state ^ read_little(data, whole, length - whole)) * MULTIPLIER & LOW_32
    state = (state ^ state >> 13) * MULTIPLIER & LOW_32
    return state ^ state >> 15


@kernel
def sort_by_partition(
    count: int,
    keys: Longs,
    values: Longs,
    headers: Longs,
    partitions: int,
    keyless: int,
    chosen: Longs,
    order: Longs,
    ends: Longs,
    sizes: Longs,
) -> None:
    """A stable counting sort of the rows, into `order`. `ends` and `sizes` start as zeros, one for each partition.

    They take where each partition's rows end, and the most bytes that they need.
    """
    for row in range(count):
        length = field_length(keys, row)
        partition = keyless if length == NULL else (murmur2(bytes_at(keys[2 * row]), length) & LOW_31) % partitions
        chosen[row] = partition
        ends[partition] += 1
        sizes[partition] += record_size(0, 0, keys, values, headers, row) + MAX_RECORD_OVERHEAD
    ahead = 0
    for partition in range(partitions):
        ends[partition], ahead = ahead, ahead + ends[partition]
    for row in range(count):
        order[ends[chosen[row]]] = row
        ends[chosen[row]] += 1


def partition_messages(messages: OutgoingMessages, partitions: int, keyless: int) -> dict[int, RecordRun]:
    """Return the messages of each partition that gets any. Those with no key go to the partition `keyless`."""
    count = messages.count
    chosen, order = HOST.allocate(count * WORD_BYTES), HOST.allocate(count * WORD_BYTES)
    ends, sizes = HOST.write([0] * partitions), HOST.write([0] * partitions)
    HOST.launch(sort_by_partition, 1, count, *messages.buffers(), partitions, keyless, chosen, order, ends, sizes)
    rows, edges = HOST.download_array(order), [0, *HOST.read(ends)]
    return {
        partition: RecordRun(messages, rows[edges[partition] : edges[partition + 1]], size)
        for partition, size in enumerate(HOST.read(sizes))
        if size
    }
