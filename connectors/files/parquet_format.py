"""Parquet. A poll hands out rows by the footer alone; row groups are then read in parallel, each in bounded batches."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import ArrowColumn, Column
from streamgpu.columns.sizes import ceiling_bytes
from streamgpu.columns.types import leaves, plain_schema
from streamgpu.connectors.files.content import File
from streamgpu.connectors.files.drift import FileLayout, check_widens
from streamgpu.connectors.files.file_format import INFERRED, FileFormat, FileReader, origins, union_of_files
from streamgpu.core.errors import ConnectorError
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.arrow import rows_as_json
from streamgpu.formats.base import Chunk, Decoded, Decoder
from streamgpu.formats.csv.header import distinct
from streamgpu.formats.options import TextOptions
from streamgpu.formats.parquet.reader import INT96_UNIT, RowGroups, arrange, fields_mismatch
from streamgpu.formats.rejects import Rejects, cast_each
from streamgpu.formats.spellings import converted, unit_advice

_DECODED_VALUE_BYTES = 8
_OPEN_COLUMN_BYTES = 3 << 19
"""A page of the usual size, with its dictionary and its read buffer."""
_MAX_BATCH_ROWS = 1 << 17
_BYTES_OF_TEXT = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}


@dataclass(slots=True)
class _ParquetChunk(Chunk):
    """A range of rows from one or more row groups of a Parquet file, not yet read."""

    file: File
    groups: RowGroups
    number: int
    first_row: int
    rows: int
    layout: FileLayout


class _ParquetReader(FileReader):
    """A reader that cuts a Parquet file into chunks by its footer alone. Its position is `row`."""

    def __init__(self, file: File, metadata: pq.FileMetaData | None, row: int, layout: FileLayout) -> None:
        self._file = file
        self._layout = layout
        self._metadata = metadata
        self._rows: int = sum(_rows_of_groups(metadata)) if metadata else 0
        if row > self._rows:
            raise ConnectorError(f'"{file.path}" is shorter than the {row} rows already read from it.')
        self._row = row
        self._next_group = self._next_group_row = 0
        self._groups: RowGroups | None = None
        self._stored_bytes = self._decoded_bytes = 0.0
        """The size of a row: by the footer, and as last decoded."""
        self._constant_bytes = layout.row_bytes

    def next(self, max_bytes: int) -> _ParquetChunk | None:
        chunk = None
        if self._row < self._rows:
            if self._groups is not None:
                self._decoded_bytes = self._groups.row_bytes or self._decoded_bytes
            if self._groups is None or not self._groups.uncut_rows:
                self._groups = self._next_groups(max_bytes)
            groups, row_bytes = self._groups, max(self._stored_bytes, self._decoded_bytes, 1) + self._constant_bytes
            rows = max(1, min(round(max_bytes / row_bytes), groups.uncut_rows, _MAX_BATCH_ROWS))
            chunk = _ParquetChunk(self._file, groups, groups.cut(rows), self._row, rows, self._layout)
            self._row += rows
        self.done = self._row == self._rows
        return chunk

    def position(self) -> dict[str, int]:
        return {"row": self._row}

    def progress(self) -> int:
        return self._file.size * self._row // max(self._rows, 1)

    def relies_on(self) -> int:
        return self._file.size

    def _next_groups(self, max_bytes: int) -> RowGroups:
        """Return the next row group, or several if they are small enough for one chunk."""
        metadata: pq.FileMetaData = self._metadata
        first = self._row
        groups: list[int] = []
        nbytes = rows = 0
        while self._next_group < metadata.num_row_groups:
            group = metadata.row_group(self._next_group)
            size = max(group.total_byte_size, group.num_rows * group.num_columns * _DECODED_VALUE_BYTES)
            if groups and nbytes + size > max_bytes:
                break
            if group.num_rows and self._next_group_row + group.num_rows > first:
                groups.append(self._next_group)
                nbytes, rows = nbytes + size, rows + group.num_rows
            self._next_group += 1
            self._next_group_row += group.num_rows
        self._stored_bytes = nbytes / rows
        return RowGroups(self._file.open_arrow, metadata, groups, rows - (self._next_group_row - first))


class _ParquetChunkDecoder(Decoder):
    """The decoder of Parquet chunks, which reads the wanted columns and casts them to the schema's types."""

    name = "decode Parquet"
    on_device = False

    def __init__(self, wanted: pa.Schema, inferred: bool) -> None:
        self._wanted = wanted
        self._blame = INFERRED * inferred
        self.partition_bytes = _OPEN_COLUMN_BYTES * sum(1 for type in wanted.types for _ in leaves(type))

    def decode(self, chunk: _ParquetChunk, stream: DeviceStream) -> Decoded:
        path, first_row = chunk.file.path, chunk.first_row
        stored: dict[str, pa.Array] = {}
        columns: dict[str, Column] = {}
        with _reading_parquet(path):
            in_file = chunk.layout.stored(self._wanted)
            try:
                table = chunk.groups.take(chunk.number, in_file, ceiling_bytes(stream)) if in_file.names else None
            finally:
                chunk.file.check_unchanged()  # Or the footer would describe other pages than those just read.
            table = in_file.empty_table() if table is None else table
            rows = len(table) if in_file.names else chunk.rows
            rejects = Rejects(rows)
            for field in in_file:
                stored[field.name] = _whole(table[field.name])
                array = _checked_text(arrange(stored[field.name], field.type), field.name, rejects)
                if array.type != field.type:
                    problem = f'column "{field.name}": its {array.type} value does not convert to {field.type}'
                    array, bad = converted(array, field.type)
                    rejects.add(bad, problem + self._blame)
                columns[field.name] = ArrowColumn(array)
        keep, bad_rows, reasons = rejects.result(stream)
        batch = chunk.layout.restore(Batch(rows, columns, keep), self._wanted, stream)
        rest = _ParquetChunk(chunk.file, chunk.groups, chunk.number, first_row + rows, chunk.rows - rows, chunk.layout)
        return Decoded(
            batch,
            rows,
            # A Parquet row has no bytes of its own, so its payload is the columns that were read.
            lambda rows: rows_as_json(pa.record_batch(stored) if stored else batch.to_arrow(stream), rows),
            lambda rows, _: origins(path, rows + first_row + 1),
            bad_rows=bad_rows,
            reasons=reasons,
            rest=functools.partial(self.decode, rest, stream) if rest.rows else None,
        )


class ParquetFileFormat(FileFormat):
    """The Parquet format. Its inferred schema holds the columns of every file."""

    @staticmethod
    def infer(paths: Sequence[str], max_record_bytes: int, options: TextOptions) -> pa.Schema | None:
        return union_of_files(_columns_of, paths)

    def columns_of(self, file: File) -> pa.Schema | None:
        return _columns_of(file)

    def reader(self, file: File, position: dict[str, Any] | None, previous: Any) -> FileReader:
        metadata, layout = None, FileLayout()
        if file.size:
            metadata, found = _read_footer(file)
            layout = self.layout(file.path, found)
            stored = layout.stored(self.schema)
            if problem := fields_mismatch(list(found), list(stored)):
                raise ConnectorError(f'"{file.path}" {problem}{INFERRED * self.inferred}.')
            if self.inferred:
                check_widens(file.path, found, stored)
            _check_units(file.path, metadata, found, stored)
        return _ParquetReader(file, metadata, position["row"] if position else 0, layout)

    def decoder(self, wanted: pa.Schema) -> Decoder:
        return _ParquetChunkDecoder(wanted, self.inferred)


def _columns_of(file: File) -> pa.Schema | None:
    return _read_footer(file)[1] if file.size else None


def _read_footer(file: File) -> tuple[pq.FileMetaData, pa.Schema]:
    with (
        _reading_parquet(file.path),
        file.open_arrow() as source,
        pq.ParquetFile(source, coerce_int96_timestamp_unit=INT96_UNIT) as parquet,
    ):
        rows, found = _rows_of_groups(parquet.metadata), parquet.schema_arrow
        # Some writers leave the file's own count at 0.
        if parquet.metadata.num_rows not in (0, sum(rows)) or min(rows, default=0) < 0:
            raise pa.ArrowInvalid("its footer is damaged: the counts of rows do not add up.")
        return parquet.metadata, pa.schema(zip(distinct(found.names), found.types, strict=True))


def _rows_of_groups(metadata: pq.FileMetaData) -> list[int]:
    return [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]


def _whole(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:
        return column.chunk(0)
    # Several row groups' dictionaries together may not fit a narrow index type.
    return column.cast(plain_schema(pa.schema([("", column.type)])).types[0]).combine_chunks()


def _check_units(path: str, metadata: pq.FileMetaData, found: pa.Schema, stored: pa.Schema) -> None:
    """Refuse to read integers as timestamps if the footer shows that the least and largest are in another unit."""
    for field in stored:
        if not (pa.types.is_timestamp(field.type) and pa.types.is_integer(found.field(field.name).type)):
            continue
        places = [place for place in range(metadata.num_columns) if metadata.schema.column(place).path == field.name]
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        figures = [group.column(place).statistics for group in groups for place in places]
        ends = [str(end) for each in figures if each and each.has_min_max for end in (each.min, each.max)]
        advice = set(unit_advice(pa.array(ends, pa.string()), field.type).to_pylist())
        if len(advice) == 1 and (problem := advice.pop()):
            raise ConnectorError(f'"{path}" has {ends[0]} in column "{field.name}", which is {field.type}{problem}.')


def _checked_text(array: pa.Array, name: str, rejects: Rejects) -> pa.Array:
    """Parquet's reader takes the writer's word that text is UTF-8."""
    if array.type not in _BYTES_OF_TEXT:
        return array
    text, bad = cast_each(array.view(_BYTES_OF_TEXT[array.type]), array.type)
    rejects.add(bad, f'column "{name}": its text is not UTF-8')
    return text


@contextmanager
def _reading_parquet(path: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
        raise ConnectorError(f'Cannot read "{path}" as Parquet: {str(error).strip()}') from error
