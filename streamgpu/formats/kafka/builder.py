"""Builds the record batches that a producer sends."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.columns.column import ArrowColumn, WordColumn
from streamgpu.columns.convert import to_words
from streamgpu.devices.base import Buffer
from streamgpu.devices.cpu import HOST
from streamgpu.formats.kafka.compression import compress
from streamgpu.formats.kafka.crc import crc32c
from streamgpu.formats.kafka.layout import (
    ATTRIBUTES,
    BASE_OFFSET,
    BASE_SEQUENCE,
    BASE_TIME,
    CRC,
    FORMAT,
    HEADER_BYTES,
    LAST_OFFSET_DELTA,
    LEADER_EPOCH,
    LENGTH,
    MAGIC,
    MAX_TIME,
    NULL,
    PLAIN,
    PRODUCER_EPOCH,
    PRODUCER_ID,
    RECORD_COUNT,
    TRANSACTIONAL,
    varint_size,
    write_int,
    write_varint,
)
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, address_of, bytes_at, copy_bytes, inline

MAX_RECORD_OVERHEAD = 5 + 9 + 4
"""What its length and the longest time and offset deltas add to `record_size(0, 0, ...)`."""

# The words of a batch that is being built.
SIZE, RECORDS, NEXT_SIZE, LATEST_TIME = range(4)


def nullable_views(array: pa.Array) -> WordColumn:
    """Return the address and length of each value of a binary array. As in a record, a null has the length -1."""
    views = to_words(ArrowColumn(array), HOST)
    if array.null_count:
        HOST.download_array(views.values)[1::2][array.is_null().to_numpy(zero_copy_only=False)] = NULL
    return views


@dataclass(slots=True)
class OutgoingMessages:
    """The messages of one batch of rows, on their way to a topic."""

    count: int
    keys: WordColumn | None
    values: WordColumn
    """These and the keys are `nullable_views`."""
    time_ms: int
    """The moment of writing."""
    times: NDArray[np.int64] | None = None
    """Each message's own timestamp, in place of that."""
    headers: WordColumn | None = None
    """As `header_sections` gives them."""

    def buffers(self) -> tuple[Buffer | None, Buffer, Buffer | None]:
        """The views of the keys, the values and the headers."""
        keys, headers = (None if column is None else column.values for column in (self.keys, self.headers))
        return keys, self.values.values, headers

    def time_of(self, row: int) -> int:
        return self.time_ms if self.times is None else int(self.times[row])

    def erase(self, rows: NDArray[np.int64]) -> None:
        """Make tombstones of some messages, with nothing of their own but their keys."""
        HOST.download_array(self.values.values)[2 * rows + 1] = NULL
        if self.headers is not None:
            HOST.download_array(self.headers.values)[2 * rows + 1] = 0
        if self.times is not None:
            self.times[rows] = self.time_ms


@dataclass(slots=True, eq=False)
class RecordRun:
    """The rows of some `OutgoingMessages` that wait to go to one partition."""

    messages: OutgoingMessages
    rows: NDArray[np.int64]
    nbytes: int
    """At least what they take as records."""


@inline
def field_length(views: Longs, row: int) -> int:
    return views[2 * row + 1] if address_of(views) != 0 else NULL


@inline
def record_size(time_delta: int, offset_delta: int, keys: Longs, values: Longs, headers: Longs, row: int) -> int:
    """What follows its length. The attributes take a byte, and so does a count of no headers."""
    key_bytes, value_bytes = field_length(keys, row), values[2 * row + 1]
    numbers = varint_size(time_delta) + varint_size(offset_delta) + varint_size(key_bytes) + varint_size(value_bytes)
    return 1 + numbers + max(key_bytes, 0) + max(value_bytes, 0) + max(field_length(headers, row), 1)


@inline
def write_field(out: Bytes, at: int, views: Longs, row: int) -> int:
    length = field_length(views, row)
    at = write_varint(out, at, length)
    if length > 0:
        copy_bytes(out, at, bytes_at(views[2 * row]), 0, length)
    return at + max(length, 0)


@kernel
def append_records(
    count: int,
    rows: Longs,
    keys: Longs,
    values: Longs,
    headers: Longs,
    times: Longs,
    time_ms: int,
    base_time: int,
    out: Bytes,
    capacity: int,
    state: Longs,
) -> None:
    """Append rows until one does not fit. `state[NEXT_SIZE]` then has the capacity that it would need."""
    at, records, latest = state[SIZE], state[RECORDS], state[LATEST_TIME]
    for index in range(count):
        row = rows[index]
        time = times[row] if address_of(times) != 0 else time_ms
        size = record_size(time - base_time, records, keys, values, headers, row)
        if at + varint_size(size) + size > capacity:
            state[NEXT_SIZE] = at + varint_size(size) + size
            break
        at = write_varint(out, at, size)
        out[at] = 0
        at = write_varint(out, at + 1, time - base_time)
        at = write_varint(out, at, records)
        at = write_field(out, write_field(out, at, keys, row), values, row)
        header_bytes = field_length(headers, row)
        if header_bytes > 0:
            copy_bytes(out, at, bytes_at(headers[2 * row]), 0, header_bytes)
        else:
            out[at] = 0
        at += max(header_bytes, 1)
        records, latest = records + 1, max(latest, time)
    state[SIZE], state[RECORDS], state[LATEST_TIME] = at, records, latest


@kernel
def seal_batch(
    out: Bytes,
    size: int,
    records: int,
    base_time: int,
    max_time: int,
    producer: int,
    epoch: int,
    sequence: int,
    attributes: int,
) -> None:
    write_int(out, BASE_OFFSET, 8, 0)
    write_int(out, LENGTH, 4, size - LEADER_EPOCH)
    write_int(out, LEADER_EPOCH, 4, NULL)
    out[MAGIC] = FORMAT
    write_int(out, ATTRIBUTES, 2, attributes)
    write_int(out, LAST_OFFSET_DELTA, 4, records - 1)
    write_int(out, BASE_TIME, 8, base_time)
    write_int(out, MAX_TIME, 8, max_time)
    write_int(out, PRODUCER_ID, 8, producer)
    write_int(out, PRODUCER_EPOCH, 2, epoch)
    write_int(out, BASE_SEQUENCE, 4, sequence)
    write_int(out, RECORD_COUNT, 4, records)
    write_int(out, CRC, 4, crc32c(out, ATTRIBUTES, size))


@dataclass(slots=True)
class BuiltBatch:
    """A Kafka record batch for one partition. It can be sent once it has been sealed."""

    data: pa.Buffer
    plain_bytes: int
    """Its size with no compression."""
    records: int
    times: tuple[int, int]
    """The first record's timestamp, and the latest."""
    parts: list[tuple[RecordRun, int]]
    """The runs whose first rows it holds, and how many of each."""

    def seal(self, codec: int, producer: int, epoch: int, sequence: int, transactional: bool) -> None:
        """Compress the records, unless that makes them no smaller, and fill in the header."""
        attributes = TRANSACTIONAL if transactional else 0
        if codec != PLAIN:
            packed = compress(self.data.slice(HEADER_BYTES), codec)
            if HEADER_BYTES + len(packed) < self.data.size:
                self.data, attributes = pa.py_buffer(bytearray(HEADER_BYTES) + packed), attributes | codec
        who = producer, epoch, sequence
        HOST.launch(seal_batch, 1, self.data, self.data.size, self.records, *self.times, *who, attributes)


def build_batch(runs: Sequence[RecordRun], max_bytes: int, max_records: int = 1 << 31) -> BuiltBatch:
    """Copy up to `max_bytes` of messages from the front of `runs`. One that is larger gets a batch to itself."""
    capacity = HEADER_BYTES
    for run in runs:
        capacity = min(capacity + run.nbytes, max_bytes)
        if capacity == max_bytes:
            break
    base_time = runs[0].messages.time_of(runs[0].rows[0])
    out, state = HOST.allocate(capacity), HOST.write([HEADER_BYTES, 0, 0, base_time])
    size, records, parts, latest = HEADER_BYTES, 0, [], base_time
    for run in runs:
        messages, rows, before = run.messages, run.rows[: max_records - records], records
        times = None if messages.times is None else HOST.upload(messages.times)
        arguments = len(rows), HOST.upload(rows), *messages.buffers(), times, messages.time_ms, base_time
        while True:
            HOST.launch(append_records, 1, *arguments, out, out.size, state)
            size, records, next_size, latest = HOST.read(state)
            if records:
                break
            out = HOST.allocate(next_size)
        if records > before:
            parts.append((run, records - before))
        if records - before < len(run.rows) or records == max_records:
            break
    return BuiltBatch(out.slice(0, size), size, records, (base_time, latest), parts)
