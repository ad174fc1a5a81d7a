"""Joins ranges of several batches into one batch, with one launch however many ranges and columns there are."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import (
    WORD_BYTES,
    ArrowColumn,
    Column,
    ListColumn,
    StructColumn,
    WideColumn,
    WordColumn,
    word_kind,
)
from streamgpu.columns.sizes import shares_values
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Longs, bytes_at, longs_at, thread_count, thread_index


@kernel
def concat_ranges(ranges: int, columns: int, table: Longs) -> None:
    """`table` has each output column's words for a row, and the addresses of its values and its flags.

    Then it has each range's first row, its row count, and the same two addresses for each column. Absent flags are 1.
    """
    at = 0
    for piece in range(ranges):
        entry = 3 * columns + piece * (2 + 2 * columns)
        first, rows = table[entry], table[entry + 1]
        for column in range(columns):
            words = table[3 * column]
            values = longs_at(table[entry + 2 + 2 * column] + first * words * WORD_BYTES)
            out = longs_at(table[3 * column + 1] + at * words * WORD_BYTES)
            for word in range(thread_index(), rows * words, thread_count()):
                out[word] = values[word]
            flags, out_flags = table[entry + 3 + 2 * column], table[3 * column + 2]
            if flags != 0:
                for row in range(thread_index(), rows, thread_count()):
                    bytes_at(out_flags)[at + row] = bytes_at(flags)[first + row]
            elif out_flags != 0:
                for row in range(thread_index(), rows, thread_count()):
                    bytes_at(out_flags)[at + row] = 1
        at += rows


@dataclass(slots=True)
class BatchBuffers:
    """A batch as lists of its buffers. It is made once, however many tasks then take ranges of the batch."""

    batch: Batch
    form: list[object] = field(default_factory=list)
    """Equal for batches that can be joined."""
    addresses: list[int] = field(default_factory=list)
    """Of the values and the flags of `keep` and then of each column on the device, or 0."""
    owners: list[tuple[Buffer, ...]] = field(default_factory=list)
    """For each of those: the buffers that its strings point into."""
    arrays: list[pa.Array] = field(default_factory=list)
    """The columns on the host."""

    @staticmethod
    def of(batch: Batch) -> "BatchBuffers | None":
        """Return None if it has a list on the device, or Arrow values that rows share: those are not worth joining."""
        flat = BatchBuffers(batch)
        flat._add_buffers(None, batch.keep, ())
        return flat if all(flat._add(name, column) for name, column in batch.columns.items()) else None

    def _add(self, name: str, column: Column) -> bool:
        self.form += name, type(column), column.type
        if isinstance(column, ArrowColumn):
            self.arrays.append(column.array)
            return not shares_values(column.type)
        if isinstance(column, ListColumn):
            return False
        if isinstance(column, StructColumn):
            self._add_buffers(None, column.valid, ())
            return all(self._add(*each) for each in column.fields.items())
        self._add_buffers(column.values, column.valid, column.owners if isinstance(column, WordColumn) else ())
        return True

    def _add_buffers(self, values: Buffer | None, flags: Buffer | None, owners: tuple[Buffer, ...]) -> None:
        self.addresses += 0 if values is None else values.address, 0 if flags is None else flags.address
        self.owners.append(owners)


Ranges = Sequence[tuple[BatchBuffers, int, int]]
"""Batches of one `form`, each with a first row and a count."""


def concatenate(ranges: Ranges, stream: DeviceStream) -> Batch:
    """Return the rows of these ranges in turn. Strings stay where they are."""
    output = _Output(ranges, stream)
    keep = output.allocate(0)[1]
    columns = {name: output.like(column) for name, column in ranges[0][0].batch.columns.items()}
    table, count = output.table, len(output.table) // 3
    for flat, first, rows in ranges:
        table += first, rows, *flat.addresses
    stream.launch(concat_ranges, output.rows, len(ranges), count, stream.upload(np.array(table, np.int64)))
    stream.hold(ranges)
    return Batch(output.rows, columns, keep)


class _Output:
    """The maker of the columns that `concat_ranges` fills. They must be asked for in the order of a `BatchBuffers`."""

    def __init__(self, ranges: Ranges, stream: DeviceStream) -> None:
        self._ranges, self._stream = ranges, stream
        self._has_flags = map(any, zip(*[flat.addresses[1::2] for flat, _, _ in ranges], strict=True))
        self._owners = zip(*[flat.owners for flat, _, _ in ranges], strict=True)
        self._arrays = zip(*[flat.arrays for flat, _, _ in ranges], strict=True)
        self.rows = sum([rows for _, _, rows in ranges])
        self.table: list[int] = []

    def like(self, column: Column) -> Column:
        if isinstance(column, ArrowColumn):
            arrays = zip(next(self._arrays), self._ranges, strict=True)
            return ArrowColumn(pa.concat_arrays([array.slice(first, rows) for array, (_, first, rows) in arrays]))
        if isinstance(column, StructColumn):
            valid = self.allocate(0)[1]
            return StructColumn(column.type, {name: self.like(each) for name, each in column.fields.items()}, valid)
        if isinstance(column, WideColumn):
            return WideColumn(column.type, *self.allocate(2)[:2])
        return WordColumn(column.type, *self.allocate(word_kind(column.type).words))

    def allocate(self, words: int) -> tuple[Buffer, Buffer | None, tuple[Buffer, ...]]:
        """Return the next column's values, its flags if any range has some, and the owners of its strings."""
        values = self._stream.allocate(self.rows * words * WORD_BYTES)
        flags = self._stream.allocate(self.rows) if next(self._has_flags) else None
        self.table += words, values.address, 0 if flags is None else flags.address
        return values, flags, tuple(itertools.chain.from_iterable(next(self._owners)))
