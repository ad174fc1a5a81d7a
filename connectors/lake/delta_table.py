"""Commits to a Delta table, through deltalake. Markers are the format's own application transactions."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs
import pyarrow.parquet as pq
from deltalake import CommitProperties, DeltaTable, Schema, Transaction, write_deltalake
from deltalake.exceptions import CommitFailedError
from deltalake.transaction import AddAction

from streamgpu.connectors.files.hive import folder_name
from streamgpu.connectors.lake import delta_log
from streamgpu.connectors.lake.table import DELETED, CommitConflict, LakeTable, StagedFile, column_bounds
from streamgpu.core.errors import TopologyError
from streamgpu.core.paths import sync_folder

_types = pa.types
_PARTITION_TYPES = _types.is_integer, _types.is_boolean, _types.is_date, _types.is_string
_MAX_FOLDER_CHARACTERS = 200
# Those that ask nothing of a writer of plain files, or that `unwritable` looks into.
_KNOWN_FEATURES = {"appendOnly", "invariants", "checkConstraints", "generatedColumns", "changeDataFeed"}
_KNOWN_FEATURES |= {"columnMapping", "deletionVectors", "timestampNtz", "variantType", "v2Checkpoint"}
_COLUMN_RULES = {"delta.invariants": "an invariant", "delta.generationExpression": "a generated column"}
_COLUMN_RULES["delta.identity.start"] = "an identity column"


class DeltaLakeTable(LakeTable):
    """A Delta table in a local folder, which is made if it is missing."""

    stores_partition_columns = False

    def __init__(self, path: str, columns: pa.Schema, partition_by: Sequence[str]) -> None:
        self.label = f'Delta table "{path}"'
        self.files, self.root = pyarrow.fs.LocalFileSystem(), os.path.abspath(path)
        self._failure = f"Cannot write to {self.label}"
        os.makedirs(self.root, exist_ok=True)
        others = [name for name in os.listdir(self.root) if not name.startswith((".", "_"))]
        with self._committing():
            if DeltaTable.is_deltatable(uri := delta_log.table_uri(self.root)):
                self._table = delta_log.load_table(self.root)
                return
            if others:  # They would be hidden from readers, and a VACUUM would delete them.
                raise TopologyError(f'"{path}" is no Delta table, but has "{min(others)}". Choose an empty folder.')
            # With no retries, the second of two that create it fails, and does not replace the first one's schema.
            once = CommitProperties(max_commit_retries=0)
            self._table = DeltaTable.create(uri, columns, "ignore", list(partition_by), commit_properties=once)
        self._sync(after=-1)
        sync_folder(os.path.dirname(self.root))

    def refresh(self) -> None:
        with delta_log.delta_errors(self._failure):
            self._table.update_incremental()

    def schema(self) -> pa.Schema:
        return pa.schema(self._table.schema().to_arrow())

    def partition_columns(self) -> list[str]:
        return self._table.metadata().partition_columns

    def unwritable(self, removes_rows: bool) -> str | None:
        """A row that broke a rule would be found only as it was committed, and then in every later run."""
        settings, schema = self._table.metadata().configuration, self.schema()
        if unknown := sorted(set(self._table.protocol().writer_features or ()) - _KNOWN_FEATURES):
            return f'has the feature "{unknown[0]}", which the sink lacks'
        if settings.get("delta.columnMapping.mode", "none") != "none":
            return "uses column mapping, which the sink lacks"
        if any(name.startswith("delta.constraints.") for name in settings):
            return "has a CHECK constraint, which the sink cannot enforce"
        for name, rule in _COLUMN_RULES.items():
            if f'"{name}":' in self._table.schema().to_json():
                return f"has {rule}, which the sink cannot honour"
        if removes_rows and settings.get("delta.appendOnly", "").lower() == "true":
            return "is append-only, and the sink would remove rows"
        for field in map(schema.field, self.partition_columns()):
            if not any(test(field.type) for test in _PARTITION_TYPES):
                return f'is partitioned by "{field.name}", and the sink cannot partition by {field.type}'
        return None

    def is_empty(self) -> bool:
        return not self._table.get_add_actions().num_rows

    def has_several_rows(self) -> bool:
        """A file whose rows were not counted may have several."""
        counts = pa.table(self._table.get_add_actions())["num_records"]
        return bool(counts.null_count or pc.sum(counts, min_count=0).as_py() > 1)

    def marker(self, run: str) -> int | None:
        with delta_log.delta_errors(self._failure):
            return self._table.transaction_version(run)

    def markers(self) -> dict[str, int]:
        return delta_log.transactions(self.root)

    def add_columns(self, columns: pa.Schema) -> None:
        before = self._table.version()
        with self._committing():
            self._table.alter.add_columns(Schema.from_arrow(columns).fields)
        self._sync(before)

    def partition_keys(self, rows: pa.Table) -> list[pa.ChunkedArray]:
        return [rows[name].cast(pa.string()) for name in self.partition_columns()]

    def path_of(self, file: StagedFile) -> str:
        """The log has a file's partition, so its folders' names may be cut short."""
        folders = [folder_name(quote(name, safe=""), value) for name, value in self._partition(file).items()]
        return os.path.join(self.root, *(folder[:_MAX_FOLDER_CHARACTERS] for folder in folders), file.name)

    def append(self, files: Sequence[StagedFile], markers: Mapping[str, int], replace: bool) -> None:
        before, now, actions = self._table.version(), time.time_ns() // 1_000_000, list[Any]()
        for file in files:
            relative = os.path.relpath(path := self.path_of(file), self.root)
            statistics = _statistics(pq.read_metadata(path))
            actions.append(AddAction(relative, os.path.getsize(path), self._partition(file), now, True, statistics))
        mode, schema = "overwrite" if replace else "append", self._table.schema()
        with self._committing():
            self._table.create_write_transaction(
                actions, mode, schema, self.partition_columns(), commit_properties=_setting(markers)
            )
        self._sync(before)

    def upsert(self, changes: pa.Table, key: Sequence[str], markers: Mapping[str, int], replace: bool) -> None:
        before = self._table.version()
        if replace:
            rows, schema = changes.filter(pc.invert(changes[DELETED])).drop_columns(DELETED), self.schema()
            columns = [rows[f.name] if f.name in rows.schema.names else pa.nulls(len(rows), f.type) for f in schema]
            whole = pa.table(columns, schema=schema)
            with self._committing():
                write_deltalake(self._table, whole, mode="overwrite", commit_properties=_setting(markers))
        else:
            self._merge(changes, key, markers)
        if self._table.version() == before:  # It only deleted absent keys, and a repeat must still find its marker.
            self.append([], markers, replace=False)
        self._sync(before)

    def _merge(self, changes: pa.Table, key: Sequence[str], markers: Mapping[str, int]) -> None:
        conditions = []
        for name in key:  # Only "=" lets files be skipped by their bounds, which leave out nulls and NaN.
            is_plain = not (changes[name].null_count or _types.is_floating(changes[name].type))
            conditions.append(f"(t.{_quoted(name)} {'=' if is_plain else 'IS NOT DISTINCT FROM'} s.{_quoted(name)})")
        values = {_quoted(name): f"s.{_quoted(name)}" for name in changes.schema.names if name != DELETED}
        matches, deleted = " AND ".join(conditions) or "true", f"s.{_quoted(DELETED)}"
        with self._committing():
            merge = self._table.merge(changes, matches, "s", "t", commit_properties=_setting(markers))
            merge = merge.when_matched_delete(deleted).when_matched_update(values)
            merge.when_not_matched_insert(values, f"NOT {deleted}").execute()

    def _partition(self, file: StagedFile) -> dict[str, Any]:
        return dict(zip(self.partition_columns(), file.partition, strict=True))

    def _sync(self, after: int) -> None:
        """Make the commits since a version durable, with the files that they add. deltalake does not."""
        self.refresh()
        paths = []
        for version in range(after + 1, self._table.version() + 1):
            with contextlib.suppress(FileNotFoundError):  # A checkpoint of the log has replaced it.
                actions = delta_log.read_actions(commit := delta_log.commit_path(self.root, version))
                added = [action[kind]["path"] for action in actions for kind in ("add", "cdc") if kind in action]
                paths += [*(os.path.join(self.root, unquote(path)) for path in added), commit]
        for path in dict.fromkeys([*paths, *map(os.path.dirname, paths), self.root]):
            with contextlib.suppress(FileNotFoundError):  # It is another writer's.
                sync_folder(path)

    @contextlib.contextmanager
    def _committing(self) -> Iterator[None]:
        with delta_log.delta_errors(self._failure):
            try:
                yield
            except CommitFailedError as error:
                raise CommitConflict(str(error)) from error


def _setting(markers: Mapping[str, int]) -> CommitProperties:
    """deltalake retries a commit by itself only if no commit in between has set one of these."""
    transactions = [Transaction(run, number) for run, number in markers.items()]
    return CommitProperties({"streamgpu": dict(markers)}, app_transactions=transactions)


def _quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _statistics(footer: pq.FileMetaData) -> str:
    found: dict[str, Any] = {"numRecords": footer.num_rows, "minValues": {}, "maxValues": {}, "nullCount": {}}
    for field, (nulls, *ends) in column_bounds(footer):
        found["nullCount"][field.name] = nulls
        if ends[0] is not None and _types.is_temporal(field.type):
            times = np.array(ends, "datetime64[D]" if _types.is_date(field.type) else "datetime64[us]")
            texts = np.datetime_as_string(times, timezone="UTC" if getattr(field.type, "tz", None) else "naive")
            ends = texts.tolist() if all(text[4] == "-" and text >= "0001" for text in texts) else [None]
        if ends[0] is not None:
            found["minValues"][field.name], found["maxValues"][field.name] = ends
    return json.dumps(found)
