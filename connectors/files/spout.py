"""The spout that reads files."""

import functools
import logging
import os
import pkgutil
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import unquote, urlsplit

import pyarrow as pa

from streamgpu.connectors.files.census import ColumnCensus
from streamgpu.connectors.files.drift import pair_names
from streamgpu.connectors.files.file_format import FileFormat
from streamgpu.connectors.files.follow.watcher import FolderWatcher
from streamgpu.connectors.files.formats import FORMATS, FormatName, check_format, common_format, format_by_extension
from streamgpu.connectors.files.hive import infer_folder_columns
from streamgpu.connectors.files.partition import FilePartition
from streamgpu.connectors.files.paths import (
    absolute_pattern,
    fixed_part,
    is_uri,
    list_files,
    local_path,
    nothing_at,
    would_list,
)
from streamgpu.connectors.files.remote import StorePattern, list_objects, open_file
from streamgpu.connectors.files.resume import ALL_FILES, UNMATCHED, check_mode, update_positions
from streamgpu.connectors.files.sink import FileSink
from streamgpu.connectors.files.tables import refuse_delta_table
from streamgpu.core.connector import InputOrigin, SchedulingTraits, TopologyContext
from streamgpu.core.errors import ConnectorError
from streamgpu.core.location import mistake, user_line
from streamgpu.core.sink import Sink
from streamgpu.core.spout import Partition, Position, Standing
from streamgpu.core.time import Duration, parse_duration
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.base import MAX_RECORD_BYTES, Decoded, Decoder, DecodingSpout
from streamgpu.formats.options import DateOrder, DecimalMark, TextOptions

if TYPE_CHECKING:
    from streamgpu.formats.debezium.table import DebeziumTable

_Path = str | os.PathLike[str]
_LARGEST_RECORD_BYTES = 256 << 20
_HEAD_BYTES = 4 << 10
_REST_PER_LISTING = 10
"""A follower lists a store again only after so many times as long as its last listing took."""
_log = logging.getLogger("streamgpu")


class FileSpout(DecodingSpout):
    """A spout of JSON lines, CSV, Parquet, Avro or text, from a file, a folder, a glob or a list of these.

    A path may be a URI that `pyarrow.fs` opens, such as "s3://bucket/logs/". A store that is out of reach is retried
    for `retry_for`. Files may be compressed, and may differ in their columns. Folders such as `region=eu/` add columns.

    With no `schema`, one is inferred, here and now. With no `format`, the extension gives it. Each file is a partition,
    unless `ordered` makes one partition of them all, in name order. With `follow` it never ends, and reads what is
    appended, through rotations, and files that appear. A line or record of more than `max_record_bytes` is rejected.

    The other options settle what a text file does not show for itself. `header` is a CSV header's line, from 1, or
    False for none. `null_values` replaces ["NA"]. `skip_empty_rows=False` reads CSV rows of delimiters alone as nulls.
    `quoting=False` makes a quote in CSV a character like any other. `quoted_numbers` reads JSON's "1" as a number.

    `format="debezium"` makes an updating spout of a table's change events in JSON, which are read in order. `schema` is
    then the table's, `key` names its key, and `commit_time` names a column to add.
    """

    _checkpointed = False

    def __init__(
        self,
        path: _Path | Sequence[_Path],
        *,
        schema: pa.Schema | None = None,
        format: FormatName | None = None,
        follow: bool = False,
        ordered: bool = False,
        max_record_bytes: int = MAX_RECORD_BYTES,
        encoding: str | None = None,
        delimiter: str | None = None,
        header: int | None = None,
        decimal: DecimalMark | None = None,
        date_order: DateOrder | None = None,
        null_values: Sequence[str] | None = None,
        skip_empty_rows: bool | None = None,
        quoting: bool | None = None,
        quoted_numbers: bool | None = None,
        key: str | Sequence[str] | None = None,
        commit_time: str | None = None,
        retry_for: Duration = "1m",
    ) -> None:
        paths = list(map(_without_file_scheme, path if isinstance(path, list | tuple) else [path]))
        retry_us = parse_duration(retry_for, "retry_for")
        self._patterns = [local_path(one, "path") for one in paths if not is_uri(one)]
        self._stores = [StorePattern(one, retry_us) for one in paths if is_uri(one)]
        if not paths:
            raise mistake("path is an empty list. Give at least one file, folder or glob.")
        if follow and self._patterns and self._stores:
            raise mistake("follow=True takes local paths or URIs, but not both. Use a spout for each.")
        if schema is not None and not isinstance(schema, pa.Schema):
            raise mistake(f'schema must be a pyarrow schema, such as pa.schema({{"id": pa.int64()}}), not {schema!r}.')
        if schema is not None and len(set(schema.names)) < len(schema.names):
            raise mistake(f"schema has two columns of one name: {', '.join(schema.names)}.")
        if type(max_record_bytes) is not int or not 0 < max_record_bytes <= _LARGEST_RECORD_BYTES:
            raise mistake(f"max_record_bytes={max_record_bytes!r} must be a whole number from 1 to 2**28.")
        if follow and ordered:
            raise mistake("follow=True cannot be ordered=True: a followed file has no end for the next to wait for.")
        if format is not None:
            check_format(format, FORMATS)
        if format != "debezium" and not (key is None and commit_time is None):
            raise mistake(
                'key= and commit_time= are only for format="debezium". For other changes, use as_changelog().'
            )
        self._options = TextOptions.checked(
            encoding=encoding,
            delimiter=delimiter,
            header=header,
            decimal=decimal,
            date_order=date_order,
            null_values=null_values,
            skip_empty_rows=skip_empty_rows,
            quoting=quoting,
            quoted_numbers=quoted_numbers,
        )
        if follow and self._patterns and (self._options.encoding or (header or 0) > 1):
            raise mistake("follow=True takes only files in UTF-8, with no lines above the header.")
        self.bounded = not follow
        # Followed files change names, so their partitions must see one another.
        self.scheduling_traits = SchedulingTraits(splittable=not follow, replayable=True)
        self._given_format = self._format = cast(str | None, format)
        self._watcher = self._new_watcher()
        if format is None and all(map(format_by_extension, self._labels)):
            self._format = common_format(self._labels, user_line())
        self._ordered = ordered or (format == "debezium" and not follow)
        self._max_record_bytes = max_record_bytes
        self._where = user_line()
        self._files: dict[str, str] = {}
        self._list_after = 0.0
        self._unclosed: set[str] = set()
        self._census: ColumnCensus | None = None
        self.schema_is_inferred = schema is None
        self._table = self._describe_table(schema, key, commit_time) if format == "debezium" else None
        if self._table is not None:
            schema, self.changelog, self.partitioned_by_key = self._table.schema, self._table.changelog, True
        self.schema = self._infer() if schema is None else schema
        self._known_format: FileFormat | None = None
        if self._format:
            self._file_format()

    def __repr__(self) -> str:
        return f"FileSpout({self._labels[0] if len(self._labels) == 1 else self._labels!r})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy may be opened in another working directory, and lists the files for itself."""
        local = dict.fromkeys(["_watcher", "_known_format", "_census"]) | {"_files": {}, "_list_after": 0.0}
        return vars(self) | local | {"_patterns": list(map(absolute_pattern, self._patterns))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._watcher = self._new_watcher()

    def partitions(self) -> Sequence[str]:
        """A file's partition is named by its real path.

        A path that matches nothing is a mistake in a job's first run, but not once its files have been read and
        removed. So it is listed as a partition, which can be opened only at `first_position`.
        """
        if not self.bounded:
            followed = self._followed_objects() if self._watcher is None else self._watcher.partitions()
            if self._table is not None and len(followed) > 1:
                raise ConnectorError(
                    f"{self!r} follows {len(followed)} files of change events, which have no order among them. Follow "
                    "one file that is never rotated, or read them with follow=False."
                )
            return followed
        self._files, unmatched = self._list()
        names = [*map(_unmatched_name, unmatched), *([ALL_FILES] if self._ordered else self._files)]
        self._unclosed = set(names)
        return names

    def first_position(self, partition: str) -> Position | None:
        if self._watcher is not None:
            return self._watcher.first_position(partition)
        return {} if partition.startswith(UNMATCHED) else None

    def open(self, partition: str, position: Position | None) -> Partition:
        if self._watcher is not None:
            return self._watcher.open(partition, position)
        files: dict[str, str] = {}
        if partition.startswith(UNMATCHED):
            for pattern in (each for each in self._labels if _unmatched_name(each) == partition):
                if position is None:
                    raise ConnectorError(nothing_at(pattern))
                _log.warning('There are no files at "%s".', pattern)
            position = None
        elif partition == ALL_FILES:
            files = self._listed()
        elif not is_uri(partition):
            files = {partition: self._files.get(partition, partition)}
        elif found := self._files.get(partition) or self._list()[0].get(partition):
            files = {partition: found}
        elif position is None:
            raise ConnectorError(f'"{partition}" was removed before it could be read.')
        closed = functools.partial(self._closed, partition)
        return FilePartition(self._file_format, files, position, self._checkpointed, closed)

    def set_topology_context(self, context: TopologyContext) -> None:
        self._checkpointed = context.checkpointed
        self._census = ColumnCensus(context.written_whole)
        if self._known_format is not None:
            self._known_format.census = self._census

    def input_origins(self, topology: str) -> Sequence[InputOrigin]:
        """A follower may come to read any file under its paths."""
        roots = [] if self.bounded else [*map(fixed_part, self._patterns), *(each.root_label for each in self._stores)]
        files = self._listed().items()
        origins = [InputOrigin(("file", *name.split(os.sep)), functools.partial(_head, path)) for name, path in files]
        return [*origins, *(InputOrigin(("file", *root.rstrip(os.sep).split(os.sep))) for root in roots)]

    def reads_output_of(self, sink: Sink) -> bool:
        if not isinstance(sink, FileSink) or (written := sink._local_example()) is None:
            return False
        folder, names = written
        if not (self.bounded or self._given_format) and self._format not in (None, format_by_extension(names[-1])):
            return False  # A follower passes over files of other formats.
        return any(would_list(pattern, folder, names) for pattern in self._patterns)

    def make_decoder(self, wanted: pa.Schema) -> Decoder:
        if self._format is None and not self._listed():
            return _DeferredDecoder(lambda: self._file_format().decoder(wanted))
        return self._file_format().decoder(wanted)

    def total_input_bytes(self) -> int | None:
        return sum(open_file(path).size for path in self._listed().values()) if self.bounded else None

    def restore_positions(self, stored: Standing) -> Standing:
        watch = self._watcher
        files = watch.list_files() if watch is not None else self._list()[0] if stored else {}
        check_mode(stored, ordered=self._ordered, is_tail=lambda name: watch is not None and watch.is_tail(name))
        if watch is None:
            return update_positions(stored, files, self._patterns, ordered=self._ordered) if stored else {}
        self._refuse_tables(files)
        wholes = {name: path for name, path in files.items() if name in stored or not watch.is_tail(name)}
        return watch.restore_positions(update_positions(stored, wholes, self._patterns, ordered=False))

    @property
    def _labels(self) -> list[str]:
        return [*self._patterns, *(each.label for each in self._stores)]

    def _new_watcher(self) -> FolderWatcher | None:
        """Objects need none, since they appear whole and are never renamed."""
        if self.bounded or self._stores:
            return None
        return FolderWatcher(self._patterns, self._given_format, self._format_for)

    def _list(self) -> tuple[dict[str, str], list[str]]:
        (files, unmatched), (objects, unmatched_uris) = list_files(self._patterns), list_objects(self._stores)
        files |= objects
        self._refuse_tables(files)
        return files, unmatched + unmatched_uris

    def _refuse_tables(self, files: dict[str, str]) -> None:
        """A file that `path` names by itself is read, wherever it lies."""
        named = set(self._labels)
        refuse_delta_table((path for path in files.values() if path not in named), self._given_format)

    def _listed(self) -> dict[str, str]:
        self._files = (self._files if self._watcher is None else None) or self._list()[0]
        return self._files

    def _followed_objects(self) -> list[str]:
        if (began := time.monotonic()) >= self._list_after:
            before, self._files = self._files, self._list()[0]
            self._list_after = began + _REST_PER_LISTING * (time.monotonic() - began)
            for name, path in self._files.items():
                if name not in before and self._format_for(name) is None:
                    _log.warning('"%s" is not read, since by its name it is not of the format of this spout.', name)
                elif name in before and vars(path) != vars(before[name]):
                    _log.warning('"%s" was replaced, and is not read again. Give new data a new name.', name)
        return [name for name in self._files if self._format_for(name)]

    def _closed(self, partition: str, finished: bool) -> None:
        self._unclosed.discard(partition)
        if self._known_format is not None and (not finished or (self.bounded and not self._unclosed)):
            self._known_format.census.report(final=True)

    def _inputs(self) -> list[str]:
        """A follower passes over files of no known format, such as those that are being written under another name."""
        paths = list(self._listed().values())
        if self.bounded or self._given_format:
            return paths
        return [path for path in paths if format_by_extension(path)] or paths

    def _infer(self) -> pa.Schema:
        """Text has its one column whether or not there are files yet."""
        self._files, unmatched = self._list()
        if unmatched and (self.bounded or not self._files) and self._format != "text":
            raise ConnectorError(nothing_at(unmatched[0]) + ("" if self.bounded else " To wait for one, give schema=."))
        paths = self._inputs()
        self._format = self._format or common_format(paths, self._where)
        schema = self._format_class(self._format).infer(paths, self._max_record_bytes, self._options)
        if schema is None:
            raise ConnectorError(f'"{self._labels[0]}" is empty, so its columns are not known. Give schema=.')
        in_folders = infer_folder_columns(paths)
        in_files = pair_names(in_folders, schema.names)
        return pa.schema([*schema, *((name, type) for name, type in in_folders.items() if name not in in_files)])

    def _describe_table(self, schema: pa.Schema | None, key: Any, commit_time: Any) -> "DebeziumTable":
        from streamgpu.connectors.files.debezium_format import describe_table

        self._files, unmatched = self._list()
        if unmatched and schema is None:
            raise ConnectorError(nothing_at(unmatched[0]) + ("" if self.bounded else " To wait for one, give schema=."))
        paths = list(self._files.values())
        return describe_table(paths, schema, key, commit_time, self._max_record_bytes, self._options)

    def _file_format(self) -> FileFormat:
        """A folder does not show its format until it is listed."""
        if self._known_format is None:
            self._format = self._format or common_format(self._inputs(), self._where)
            given = self.schema, self.schema_is_inferred, self._max_record_bytes, self._options, self._inputs
            census = self._census or ColumnCensus()
            own: dict[str, Any] = {} if self._table is None else {"table": self._table}
            self._known_format = self._format_class(self._format)(*given, not self.bounded, census, **own)
        return self._known_format

    def _format_class(self, format: str) -> type[FileFormat]:
        self._options.check_format(format, self._where)
        return cast(type[FileFormat], pkgutil.resolve_name(FORMATS[format].implementation))

    def _format_for(self, path: str) -> FileFormat | None:
        """For a follower, whose first file may be the one to show its format."""
        format = self._given_format or format_by_extension(path)
        self._format = self._format or format
        return self._file_format() if format is not None and format == self._format else None


class _DeferredDecoder(Decoder):
    """A decoder that is made on first use, for a folder that has no files yet to show its format."""

    name = "decode files"
    on_device = False

    def __init__(self, make: Callable[[], Decoder]) -> None:
        self._decoder = functools.cache(make)

    def decode(self, chunk: Any, stream: DeviceStream) -> Decoded:
        return self._decoder().decode(chunk, stream)


def _head(path: str) -> bytes:
    """A file that cannot be read is left to its partition, which says so, or follows it to its new name."""
    try:
        return bytes(open_file(path).read(0, _HEAD_BYTES))
    except ConnectorError:
        return b""


def _unmatched_name(pattern: str) -> str:
    return UNMATCHED + (pattern if is_uri(pattern) else os.path.abspath(pattern))


def _without_file_scheme(path: Any) -> Any:
    """A file:// URI is a local path, which can be followed and resumed as any other."""
    if is_uri(path) and (parts := urlsplit(path)).scheme == "file" and parts.netloc in ("", "localhost"):
        return unquote(parts.path)
    return path
