"""Arrays of int64 on a device: row numbers, ids and times, and the moves between them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import WORD_BYTES, WordColumn
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    INT_MAX,
    ON_GPU,
    Bytes,
    Longs,
    address_of,
    atomic_max,
    prefetch,
    thread_count,
    thread_index,
)
from streamgpu.primitives.compact import kept_rows

NO_ROW = -1
"""In place of a row's number or a key's id."""
AHEAD = 24
"""How many rows early a CPU asks for a record that is in no cache."""


@dataclass(frozen=True, slots=True)
class Words:
    """An array of int64 on a device, such as row numbers, ids or times."""

    buffer: Buffer
    count: int
    stride: int = 1
    """Above 1 for one word of each record of a store. Such words are only read by `picked` and `dense`, or `put`."""

    def slice(self, first: int, count: int) -> "Words":
        start = min(first * self.stride * WORD_BYTES, self.buffer.size)
        size = min(count * self.stride * WORD_BYTES, self.buffer.size - start)
        return Words(self.buffer.slice(start, size), count, self.stride)

    def pieces(self, most: int) -> Iterator["Words"]:
        """Yield consecutive slices of at most `most` words."""
        return (self.slice(first, min(most, self.count - first)) for first in range(0, self.count, most))

    @property
    def column(self) -> WordColumn:
        return WordColumn(pa.int64(), self.buffer)


@kernel
def pick_words(count: int, indices: Longs, source: Longs, stride: int, width: int, out: Longs) -> None:
    """Copy `width` words from each of `indices`, which is None for 0, 1, 2 and so on. `NO_ROW` gives `NO_ROW`."""
    if address_of(indices) == 0 and stride == width:
        for at in range(thread_index(), count * width, thread_count()):
            out[at] = source[at]
    elif address_of(indices) != 0 and width == 1:
        for at in range(thread_index(), count, thread_count()):
            out[at] = source[indices[at] * stride] if indices[at] >= 0 else NO_ROW
    else:
        for at in range(thread_index(), count, thread_count()):
            index = indices[at] if address_of(indices) != 0 else at
            if not ON_GPU and address_of(indices) != 0 and at + AHEAD < count:
                prefetch(address_of(source) + WORD_BYTES * stride * indices[at + AHEAD])
            for word in range(width):
                out[at * width + word] = source[index * stride + word] if index >= 0 else NO_ROW


@kernel
def put_words(
    count: int, indices: Longs, source: Longs, first: int, step: int, larger: int, target: Longs, stride: int
) -> None:
    """With no `source`, the values are `first`, `first + step` and so on."""
    for at in range(thread_index(), count, thread_count()):
        index = indices[at] if address_of(indices) != 0 else at
        value = source[at] if address_of(source) != 0 else first + step * at
        if index >= 0:
            if larger:
                atomic_max(target, index * stride, value)
            else:
                target[index * stride] = value


@kernel
def flag_between(count: int, values: Longs, stride: int, least: int, most: int, flags: Bytes) -> None:
    for at in range(thread_index(), count, thread_count()):
        flags[at] = (least <= values[at * stride]) & (values[at * stride] <= most)


@kernel
def scale_words(count: int, values: Longs, times: int, plus: int, out: Longs) -> None:
    for at in range(thread_index(), count, thread_count()):
        out[at] = values[at] * times + plus


def allocated(count: int, stream: DeviceStream) -> Words:
    return Words(stream.allocate(count * WORD_BYTES), count)


def zeros(count: int, stream: DeviceStream) -> Words:
    return Words(stream.filled(count * WORD_BYTES), count)


def words_of(batch: Batch, name: str, stream: DeviceStream) -> Words:
    """Return an integer column that has no nulls."""
    return Words(batch.words((name,), stream).values, batch.rows)


def numbered(first: int, count: int, stream: DeviceStream, step: int = 1) -> Words:
    out = allocated(count, stream)
    stream.launch(put_words, count, count, None, None, first, step, 0, out.buffer, 1)
    return out


def picked(source: Words, indices: Words, stream: DeviceStream) -> Words:
    out = allocated(indices.count, stream)
    stream.launch(pick_words, out.count, out.count, indices.buffer, source.buffer, source.stride, 1, out.buffer)
    return out


def scaled(values: Words, stream: DeviceStream, *, times: int = 1, plus: int = 0) -> Words:
    out = allocated(values.count, stream)
    stream.launch(scale_words, out.count, out.count, values.buffer, times, plus, out.buffer)
    return out


def dense(source: Words, stream: DeviceStream) -> Words:
    return source if source.stride == 1 else joined([source], stream)


def joined(parts: Sequence[Words], stream: DeviceStream) -> Words:
    """Return a copy of the parts, one after another."""
    out, first = allocated(sum(part.count for part in parts), stream), 0
    for part in parts:
        target = out.slice(first, part.count).buffer
        stream.launch(pick_words, part.count, part.count, None, part.buffer, part.stride, 1, target)
        first += part.count
    return out


def put(
    target: Words, indices: Words | None, values: Words | int, stream: DeviceStream, *, larger: bool = False
) -> None:
    """Write at `indices`, leaving out `NO_ROW`, or everywhere. They may repeat only if the `larger` is to be kept."""
    count, where = (target.count, None) if indices is None else (indices.count, indices.buffer)
    source, first = (None, values) if isinstance(values, int) else (values.buffer, 0)
    stream.launch(put_words, count, count, where, source, first, 0, int(larger), target.buffer, target.stride)


def between(values: Words, least: int, most: int, stream: DeviceStream) -> Buffer:
    """Return a byte for each value, as a batch's `keep` has. Both ends are included."""
    flags = stream.allocate(values.count)
    stream.launch(flag_between, values.count, values.count, values.buffer, values.stride, least, most, flags)
    return flags


def where(values: Words, stream: DeviceStream, least: int, most: int = INT_MAX) -> Words:
    """Return the places of the values from `least` to `most`, in order. Waits for the stream."""
    return Words(*kept_rows(between(values, least, most, stream), values.count, stream))
