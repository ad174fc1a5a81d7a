"""Turns a sink's rows into staged files, within a bound on memory."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from streamgpu.connectors.lake.staging import PendingFolder
from streamgpu.connectors.lake.table import LakeTable, PartitionValues, StagedFile

HELD_BYTES = 32 << 20
FILE_BYTES = 128 << 20
MAX_OPEN_FILES = 32
_HELD_BATCHES = 4096


class StagingWriter(ABC):
    """Holds rows until there are enough to write, and keeps track of the files that it has not handed over."""

    def __init__(self, folder: PendingFolder, token: str, most_held_bytes: int) -> None:
        self._folder, self._token = folder, token
        self._most_held_bytes = min(HELD_BYTES, most_held_bytes)
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = self._count = 0
        self._files: list[StagedFile] = []
        self._open: dict[PartitionValues, tuple[pa.NativeFile, pq.ParquetWriter]] = {}
        """By partition, from the one that has gone longest without a row."""

    def write(self, batch: pa.RecordBatch) -> None:
        self._hold(batch)
        if self._held_bytes >= self._most_held_bytes or len(self._held) >= _HELD_BATCHES:
            self._make_room(self._take_held())

    def finish(self) -> list[StagedFile]:
        """Make all that was written durable, and hand over its files."""
        if self._held:
            self._write_out(self._take_held())
        for partition in list(self._open):
            self._close(partition)
        if self._files:
            self._folder.seal(self._files)
        files, self._files = self._files, []
        return files

    def discard(self) -> None:
        self._held, self._held_bytes = [], 0
        try:
            for partition in list(self._open):
                self._close(partition)
        finally:
            files, self._files = self._files, []
            self._folder.delete(file.name for file in files)

    @abstractmethod
    def _write_out(self, rows: pa.Table) -> None: ...

    def _make_room(self, rows: pa.Table) -> None:
        self._write_out(rows)

    def _hold(self, batch: pa.RecordBatch) -> None:
        # A small slice would keep the whole of its buffers alive.
        self._held.append(pa.concat_batches([batch]) if batch.get_total_buffer_size() > 2 * batch.nbytes else batch)
        self._held_bytes += batch.nbytes

    def _take_held(self) -> pa.Table:
        held, self._held, self._held_bytes = self._held, [], 0
        return pa.Table.from_batches(held)

    def _add(self, partition: PartitionValues, rows: pa.Table) -> None:
        """Write a row group to the partition's open file."""
        if partition not in self._open:
            if len(self._open) >= MAX_OPEN_FILES:
                self._close(next(iter(self._open)))
            self._count += 1
            self._files.append(staged := StagedFile(f"part-{self._token}-{self._count:08d}.parquet", partition))
            file = self._folder.create(staged.name)
            # Iceberg demands that small decimals are integers. With no Arrow schema, readers go by the table's.
            options = {"compression": "snappy", "store_decimal_as_integer": True, "store_schema": False}
            self._open[partition] = file, pq.ParquetWriter(file, rows.schema, **options)
        file, writer = self._open[partition] = self._open.pop(partition)
        writer.write_table(rows)
        if file.tell() >= FILE_BYTES:
            self._close(partition)

    def _close(self, partition: PartitionValues) -> None:
        if partition in self._open:
            file, writer = self._open.pop(partition)
            with file:
                writer.close()


class DataFileWriter(StagingWriter):
    """Writes the table's own data files, so that a commit only has to name them."""

    def __init__(self, folder: PendingFolder, token: str, most_held_bytes: int, table: LakeTable) -> None:
        super().__init__(folder, token, most_held_bytes)
        self._table = table
        self._left_out = [] if table.stores_partition_columns else table.partition_columns()

    def _write_out(self, rows: pa.Table) -> None:
        for partition, part in _split(rows.drop_columns(self._left_out), self._table.partition_keys(rows)):
            self._add(partition, part)


class ChangeFileWriter(StagingWriter):
    """Writes files of changes, each of which has a key once, and is small enough to merge in memory."""

    def __init__(self, folder: PendingFolder, token: str, most_held_bytes: int, key: Sequence[str]) -> None:
        super().__init__(folder, token, most_held_bytes)
        self._key = key

    def _make_room(self, rows: pa.Table) -> None:
        """Each file costs a merge, so rows go on being held if most were changes to the same keys."""
        rows = _last_of_each_key(rows, self._key)
        if 2 * rows.nbytes > self._most_held_bytes:
            self._write_file(rows)
        else:
            self._hold(pa.concat_batches(rows.to_batches()))

    def _write_out(self, rows: pa.Table) -> None:
        self._write_file(_last_of_each_key(rows, self._key))

    def _write_file(self, rows: pa.Table) -> None:
        self._add((), rows)
        self._close(())


def _grouped(keys: Sequence[pa.ChunkedArray], aggregate: str) -> tuple[pa.Table, pa.ChunkedArray]:
    """Return the distinct keys, and an aggregate of the numbers of each one's rows."""
    names = list(map(str, range(len(keys))))
    table = pa.table([*keys, np.arange(len(keys[0]))], names=[*names, "row"])
    groups = table.group_by(names, use_threads=False).aggregate([("row", aggregate)])
    return groups.select(names), groups[f"row_{aggregate}"]


def _split(rows: pa.Table, keys: Sequence[pa.ChunkedArray]) -> Iterator[tuple[PartitionValues, pa.Table]]:
    if not keys:
        yield (), rows
        return
    partitions, members = _grouped(keys, "list")
    rows = rows.combine_chunks()
    for values, numbers in zip(partitions.to_pylist(), members, strict=True):
        yield tuple(values.values()), rows.take(numbers.values)


def _last_of_each_key(rows: pa.Table, key: Sequence[str]) -> pa.Table:
    if not key:
        return rows.slice(len(rows) - 1)
    for name in key:
        if pa.types.is_floating(type := rows[name].type):  # Both zeros are one key, and so is every NaN.
            column = pc.add(rows[name], pa.scalar(0, type))
            column = pc.if_else(pc.is_nan(column), pa.scalar(np.nan, type), column)
            rows = rows.set_column(rows.schema.get_field_index(name), name, column)
    return rows.take(np.sort(_grouped([rows[name] for name in key], "max")[1].to_numpy()))
