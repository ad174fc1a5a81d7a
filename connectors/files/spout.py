"""The spout that reads files."""

import os
from collections.abc import Sequence

import pyarrow as pa

from streamgpu.connectors.files.content import File
from streamgpu.connectors.files.partition import FilePartition, Source
from streamgpu.connectors.files.paths import (
    check_format,
    common_format,
    format_by_extension,
    list_files,
    local_path,
)
from streamgpu.core.errors import ConnectorError
from streamgpu.core.location import mistake, user_line
from streamgpu.core.spout import Partition, Position
from streamgpu.formats.base import MAX_RECORD_BYTES, Decoder, DecodingSpout

_Path = str | os.PathLike[str]
_ALL_FILES = "files"
_LARGEST_RECORD_BYTES = 256 << 20


class FileSpout(DecodingSpout):
    """Reads JSON lines, CSV or Parquet, from a file, a folder, a glob or a list of these. Text may be gzipped.

    With no `schema`, one is inferred from a sample, here and now. With no `format`, the extension gives it. Each file
    is a partition, unless `ordered` makes one partition of them all, in name order. A JSON or CSV record of more than
    `max_record_bytes` is rejected.
    """

    bounded = True

    def __init__(
        self,
        path: _Path | Sequence[_Path],
        *,
        schema: pa.Schema | None = None,
        format: str | None = None,
        ordered: bool = False,
        max_record_bytes: int = MAX_RECORD_BYTES,
    ) -> None:
        self._patterns = [local_path(one, "path") for one in (path if isinstance(path, list | tuple) else [path])]
        if not self._patterns:
            raise mistake("path is an empty list. Give at least one file, folder or glob.")
        if schema is not None and not isinstance(schema, pa.Schema):
            raise mistake(f'schema must be a pyarrow schema, such as pa.schema({{"id": pa.int64()}}), not {schema!r}.')
        if schema is not None and len(set(schema.names)) < len(schema.names):
            raise mistake(f"schema has two columns of one name: {', '.join(schema.names)}.")
        if type(max_record_bytes) is not int or not 0 < max_record_bytes <= _LARGEST_RECORD_BYTES:
            raise mistake(f"max_record_bytes={max_record_bytes!r} must be a whole number from 1 to 2**28.")
        if format is not None:
            check_format(format)
        elif all(map(format_by_extension, self._patterns)):
            format = common_format(self._patterns, user_line())
        self._ordered = ordered
        self._max_record_bytes = max_record_bytes
        self._where = user_line()
        self._files: list[str] = []
        self._inferred = schema is None
        if schema is None:
            format = format or common_format(self._listed(), self._where)
            schema = _source_type(format).infer(self._listed(), max_record_bytes)
            if schema is None:
                raise ConnectorError(f'"{self._patterns[0]}" is empty, so its columns are not known. Give schema=.')
        self.schema = schema
        self._known_source = self._make_source(format) if format else None

    def __repr__(self) -> str:
        return f"FileSpout({self._patterns[0] if len(self._patterns) == 1 else self._patterns!r})"

    def partitions(self) -> Sequence[str]:
        self._files = list_files(self._patterns)
        return [_ALL_FILES] if self._ordered else list(self._files)

    def open(self, partition: str, position: Position | None) -> Partition:
        return FilePartition(self._source(), self._listed() if self._ordered else [partition], position)

    def decoder(self, wanted: pa.Schema) -> Decoder:
        return self._source().decoder(wanted)

    def total_bytes(self) -> int:
        return sum(File(path).size for path in self._listed())

    def _listed(self) -> list[str]:
        self._files = self._files or list_files(self._patterns)
        return self._files

    def _source(self) -> Source:
        """A folder does not show its format until it is listed."""
        if self._known_source is None:
            self._known_source = self._make_source(common_format(self._listed(), self._where))
        return self._known_source

    def _make_source(self, format: str) -> Source:
        return _source_type(format)(self.schema, inferred=self._inferred, max_record_bytes=self._max_record_bytes)


def _source_type(format: str) -> type[Source]:
    """Imported on demand, so that a job pays at start-up only for its own format."""
    if format == "csv":
        from streamgpu.connectors.files.csv_source import CsvSource

        return CsvSource
    if format == "parquet":
        from streamgpu.connectors.files.parquet_source import ParquetSource

        return ParquetSource
    from streamgpu.connectors.files.json_source import JsonSource

    return JsonSource
