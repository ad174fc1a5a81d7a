"""Finds the files of a Delta table's snapshot and of its commits, and cuts them into chunks as any Parquet file is."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.batch import INSERT, OP, RETRACT, Batch
from streamgpu.columns.column import ArrowColumn
from streamgpu.columns.types import plain_schema
from streamgpu.connectors.files.content import File
from streamgpu.connectors.files.drift import FileLayout, compare
from streamgpu.connectors.files.file_format import FileReader
from streamgpu.connectors.files.parquet_format import ParquetFileFormat
from streamgpu.connectors.lake import delta_log
from streamgpu.connectors.lake.delta_log import Action
from streamgpu.core.errors import DROP_SPOUT, ConnectorError
from streamgpu.core.spout import Partition, Position
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.base import Decoded, Decoder
from streamgpu.formats.options import TextOptions

if TYPE_CHECKING:
    from deltalake import DeltaTable

_CHANGE_TYPE = "_change_type"
# Those that leave the Parquet files plain, or that are refused where they are really used.
_KNOWN_FEATURES = {"timestampNtz", "deletionVectors", "columnMapping", "v2Checkpoint", "vacuumProtocolCheck"}
_KNOWN_FEATURES |= {"variantType", "typeWidening"}
_START_AGAIN = f"To read the table again as it is now, {DROP_SPOUT}."


class DeltaPosition(NamedTuple):
    """Where a partition of a DeltaSpout stands."""

    table: str
    """The table's id."""
    changes: bool
    version: int
    snapshot: bool
    """Whether it is among all the files of that version, and not only those of its commit."""
    until: int | None
    """The last version to read."""
    file: int = 0
    row: int = 0
    one_file: bool = False
    """Whether the partition ends with this file."""

    def next_version(self) -> "DeltaPosition":
        return DeltaPosition(self.table, self.changes, self.version + 1, False, self.until)


class _TableFile(NamedTuple):
    """A Parquet file of the table."""

    path: str
    partition: Mapping[str, pa.Scalar]
    op: str | None
    """What happens to its rows. None in a file of the change data feed, where each row says so."""


class DeltaSource:
    """A Delta table's log, as a reader sees it. Its columns are those that the table had when this was made."""

    def __init__(self, root: str, changes: bool) -> None:
        self.root, self.changes = root, changes
        self.label = f'Delta table "{root}"'
        if not os.path.isdir(os.path.join(root, delta_log.LOG)):
            raise ConnectorError(f'"{root}" is no Delta table: it has no folder "{delta_log.LOG}".')
        table = self._load(None)
        self.table_id, self._version_of_columns = str(table.metadata().id), table.version()
        self.columns = plain_schema(pa.schema(table.schema().to_arrow()))
        self._check_version(table)
        self._snapshot: tuple[int, list[_TableFile]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_snapshot": None}

    def start(self) -> DeltaPosition:
        """Return the start of the table as it is now."""
        table = self._load(None)
        self.check_same_table(str(table.metadata().id))
        return DeltaPosition(self.table_id, self.changes, table.version(), True, table.version())

    def check_same_table(self, table_id: str) -> None:
        if table_id != self.table_id:
            raise ConnectorError(f"{self.label} has been replaced by another table. {_START_AGAIN}")

    def snapshot(self, version: int) -> list[_TableFile]:
        """Return a version's files, oldest first."""
        if (cached := self._snapshot) is None or cached[0] != version:
            self._check_version(table := self._load(version))
            adds = pa.table(table.get_add_actions()).sort_by(
                [("modification_time", "ascending"), ("path", "ascending")]
            )
            if "deletion_vector" in adds.schema.names and adds["deletion_vector"].null_count < len(adds):
                raise self._has_deletion_vectors()
            names = table.metadata().partition_columns
            values = {name: pc.struct_field(adds["partition"], [name]) for name in names}
            files = [
                _TableFile(self._path(path), {name: column[n] for name, column in values.items()}, INSERT)
                for n, path in enumerate(adds["path"].to_pylist())
            ]
            cached = self._snapshot = version, files
        return cached[1]

    def commit(self, version: int) -> list[_TableFile] | None:
        """Return the files with the rows that a commit changes, or None if it is not in the log."""
        try:
            actions = delta_log.read_actions(delta_log.commit_path(self.root, version))
        except FileNotFoundError:
            return None
        if any("metaData" in action or "protocol" in action for action in actions):
            self._check_version(table := self._load(version))
            gone = sorted(set(self.columns.names) - {each.name for each in table.schema().fields})
            if gone and version > self._version_of_columns:
                raise ConnectorError(f'Version {version} of {self.label} has no column "{gone[0]}". {_START_AGAIN}')

        def changing(kind: str) -> list[Action]:
            """A compaction only moves rows between files, and says so."""
            return [action[kind] for action in actions if kind in action and action[kind]["dataChange"]]

        added, removed = changing("add"), changing("remove")
        feed = [action["cdc"] for action in actions if "cdc" in action]
        if removed and not self.changes:
            raise ConnectorError(
                f"Version {version} of {self.label} updates or deletes rows, which an append-only stream cannot show. "
                f"Give DeltaSpout changes=True, for an updating stream. {_START_AGAIN}"
            )
        if feed and self.changes:
            return [self._file(action, None) for action in feed]
        return [*(self._file(action, RETRACT) for action in removed), *(self._file(action, INSERT) for action in added)]

    def reader(self, file: _TableFile, schema: pa.Schema, row: int) -> FileReader:
        if not os.path.exists(file.path):
            raise ConnectorError(f'{self.label} has lost "{file.path}", as it does in a VACUUM. {_START_AGAIN}')
        if not (opened := File(file.path)).size:
            raise ConnectorError(f'{self.label} is damaged: "{file.path}" is empty.')
        known = {name: value for name, value in file.partition.items() if name in schema.names}
        constants = {name: value.cast(schema.field(name).type) for name, value in known.items()}
        if self.changes and file.op is not None:
            constants[OP] = pa.scalar(file.op)
        format = _DeltaFileFormat(schema, False, 0, TextOptions(), constants=constants, is_feed=file.op is None)
        return format.reader(opened, {"row": row}, None)

    def decoder(self, wanted: pa.Schema) -> Decoder:
        decoder = ParquetFileFormat(wanted, False, 0, TextOptions()).decoder(wanted)
        return _ChangeDecoder(decoder) if self.changes and OP in wanted.names else decoder

    def _load(self, version: int | None) -> "DeltaTable":
        with delta_log.delta_errors(f"Cannot read {'' if version is None else f'version {version} of '}{self.label}"):
            return delta_log.load_table(self.root, version)

    def _check_version(self, table: "DeltaTable") -> None:
        self.check_same_table(str(table.metadata().id))
        if unknown := sorted(set(table.protocol().reader_features or ()) - _KNOWN_FEATURES):
            raise ConnectorError(f'{self.label} has the feature "{unknown[0]}", which DeltaSpout lacks.')
        if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
            raise ConnectorError(f"{self.label} uses column mapping, which DeltaSpout lacks.")

    def _has_deletion_vectors(self) -> ConnectorError:
        return ConnectorError(
            f"{self.label} hides rows with deletion vectors, which DeltaSpout lacks. Have their files rewritten, as "
            "REORG TABLE ... APPLY (PURGE) does."
        )

    def _file(self, action: Action, op: str | None) -> _TableFile:
        if action.get("deletionVector"):
            raise self._has_deletion_vectors()
        if (texts := action.get("partitionValues")) is None:
            if self._load(None).metadata().partition_columns:
                raise ConnectorError(f'The log of {self.label} lacks the partition of "{action["path"]}".')
            texts = {}
        types = {field.name: field.type for field in self.columns if field.name in texts}
        values = {name: _partition_value(texts[name], type) for name, type in types.items()}
        return _TableFile(self._path(action["path"]), values, op)

    def _path(self, uri: str) -> str:
        parts = urlsplit(uri)
        if parts.scheme == "file":
            return unquote(parts.path)
        if parts.netloc:
            raise ConnectorError(f"{self.label} has files at {parts.scheme}://, and DeltaSpout reads only local ones.")
        return os.path.join(self.root, unquote(uri))


def _partition_value(text: str | None, type: pa.DataType) -> pa.Scalar:
    if not text:  # The protocol says that an empty string is a null.
        return pa.scalar(None, type)
    if pa.types.is_timestamp(type) and type.tz and not text.endswith("Z"):
        text += "Z"
    return pa.scalar(text).cast(type)


class DeltaPartition(Partition):
    """A run of a table's files: those of a snapshot, or one of them, and then those of each later commit."""

    def __init__(self, source: DeltaSource, schema: pa.Schema, at: DeltaPosition) -> None:
        source.check_same_table(at.table)
        if at.changes != source.changes:
            raise ConnectorError(f"The job began to read {source.label} with changes={at.changes}. {_START_AGAIN}")
        self._source, self._schema, self._at = source, schema, at
        self._files = source.snapshot(at.version) if at.snapshot else None
        self._reader: FileReader | None = None
        self._counted_bytes = 0
        self._last_seen: tuple[int, int] | None = None
        """Identifies the commit before the one that it waits for."""

    def poll(self, max_bytes: int) -> Any:
        while not self.finished():
            if self._files is None:
                self._files = self._next_commit()
            if (files := self._files) is None:
                return None
            if self._at.file >= len(files):
                self._at, self._files, self._last_seen = self._at.next_version(), None, self._identify(self._at.version)
                continue
            if self._reader is None:
                self._reader = self._source.reader(files[self._at.file], self._schema, self._at.row)
                self._counted_bytes = self._reader.progress()
            chunk, progress = self._reader.next(max(1, max_bytes)), self._reader.progress()
            self._at = self._at._replace(row=self._reader.position()["row"])
            if self._reader.done:
                self._reader = None
                self._at = self._at._replace(file=self._at.file + 1, row=0)
                if self._at.one_file:
                    self._at = self._at._replace(until=-1)
            if chunk is not None:
                chunk.nbytes, self._counted_bytes = progress - self._counted_bytes, progress
                return chunk
        return None

    def position(self) -> Position:
        return self._at._asdict()

    def finished(self) -> bool:
        return self._at.until is not None and self._at.version > self._at.until

    def _next_commit(self) -> list[_TableFile] | None:
        """Old commits go first, so while the one before is unchanged, a missing commit is one that is yet to come."""
        version = self._at.version
        if (before := self._identify(version - 1)) is None or before != self._last_seen:
            newest = self._source.start().version
            if newest < version - 1 or (newest >= version and not self._identify(version)):
                raise ConnectorError(f"The log of {self._source.label} has lost version {version}. {_START_AGAIN}")
            self._last_seen = before
        return self._source.commit(version)

    def _identify(self, version: int) -> tuple[int, int] | None:
        try:
            status = os.stat(delta_log.commit_path(self._source.root, version))
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_mtime_ns


@dataclass(eq=False)
class _DeltaFileFormat(ParquetFileFormat):
    """One file of a table. The log gives its partition's values, and a column that was added since is null."""

    constants: Mapping[str, pa.Scalar] = field(default_factory=dict)
    is_feed: bool = False

    def layout(self, path: str, found: pa.Schema) -> FileLayout:
        spellings, missing = compare(pa.struct(self.schema), pa.struct(found))
        nulls = {each[0]: pa.scalar(None) for each in missing if len(each) == 1}
        if self.is_feed:
            spellings = {**spellings, (OP,): _CHANGE_TYPE}
            del nulls[OP]
        return FileLayout(spellings, nulls | dict(self.constants))


class _ChangeDecoder(Decoder):
    """A Parquet decoder that puts the change data feed's four kinds of change as the engine's two."""

    on_device = False

    def __init__(self, parquet: Decoder) -> None:
        self._parquet, self.name, self.partition_bytes = parquet, parquet.name, parquet.partition_bytes

    def decode(self, chunk: Any, stream: DeviceStream) -> Decoded:
        return self._translated(self._parquet.decode(chunk, stream))

    def _translated(self, part: Decoded) -> Decoded:
        batch, rest = part.batch, part.rest
        kinds = batch.columns[OP]
        assert isinstance(kinds, ArrowColumn)
        retracts = pc.is_in(kinds.array, pa.array([RETRACT, "delete", "update_preimage"]))
        batch = Batch(batch.rows, {**batch.columns, OP: ArrowColumn(pc.if_else(retracts, RETRACT, INSERT))}, batch.keep)
        return replace(part, batch=batch, rest=None if rest is None else lambda: self._translated(rest()))
