"""Lays the elements of a list column out in the order of its rows."""

from dataclasses import dataclass

from streamgpu.columns.column import WORD_BYTES, Column, ListColumn, is_set
from streamgpu.columns.select import slice_column, take_columns
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs, address_of, atomic_max, thread_count, thread_index
from streamgpu.primitives.scan import prefix_sums, read_total


@kernel
def measure_lists(rows: int, ranges: Longs, valid: Bytes, keep: Bytes, lengths: Longs) -> None:
    for row in range(thread_index(), rows, thread_count()):
        lengths[row] = ranges[2 * row + 1] if is_set(valid, row) and is_set(keep, row) else 0


@kernel
def list_places(rows: int, ranges: Longs, offsets: Longs, places: Longs, moved: Longs) -> None:
    """Write where each element is now. With no `places`, only set `moved` if any is not at its offset."""
    for row in range(thread_index(), rows, thread_count()):
        first, end = offsets[row], offsets[row + 1]
        if address_of(places) != 0:
            for at in range(first, end):
                places[at] = ranges[2 * row] + at - first
        elif end > first and ranges[2 * row] != first:
            atomic_max(moved, 0, 1)


@kernel
def range_offsets(rows: int, offsets: Longs, ranges: Longs) -> None:
    for row in range(thread_index(), rows, thread_count()):
        ranges[2 * row], ranges[2 * row + 1] = offsets[row], offsets[row + 1] - offsets[row]


@dataclass(frozen=True)
class Flattened:
    """The elements of some lists, one list after another, as Arrow has them."""

    offsets: Buffer
    """Where each row's elements start, and then where the last ends, as int64s."""
    elements: Column
    count: int


def flatten(column: ListColumn, rows: int, keep: Buffer | None, stream: DeviceStream) -> Flattened:
    """A list that is null or not kept has no elements. Nothing is copied if they are in order already. Waits."""
    lengths, moved = stream.allocate(rows * WORD_BYTES), stream.filled(WORD_BYTES)
    stream.launch(measure_lists, rows, rows, column.ranges, column.valid, keep, lengths)
    offsets = prefix_sums(lengths, rows, stream)
    stream.launch(list_places, rows, rows, column.ranges, offsets, None, moved)
    count = read_total(offsets, rows, stream)
    if not stream.read(moved)[0]:
        return Flattened(offsets, slice_column(column.elements, 0, count), count)
    places = stream.allocate(count * WORD_BYTES)
    stream.launch(list_places, rows, rows, column.ranges, offsets, places, None)
    return Flattened(offsets, take_columns({"": column.elements}, places, count, stream)[""], count)


def ranges_of(offsets: Buffer, rows: int, stream: DeviceStream) -> Buffer:
    """Return a `ListColumn`'s ranges, given `rows + 1` int64 offsets."""
    ranges = stream.allocate(2 * rows * WORD_BYTES)
    stream.launch(range_offsets, rows, rows, offsets, ranges)
    return ranges
