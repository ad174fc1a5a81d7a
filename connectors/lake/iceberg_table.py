"""Commits to an Iceberg table, through pyiceberg. Markers are table properties, since snapshots expire."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg import exceptions
from pyiceberg.catalog import Catalog, load_catalog
from pyiceberg.conversions import to_bytes
from pyiceberg.io.pyarrow import PyArrowFileIO, schema_to_pyarrow
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.partitioning import PartitionField, PartitionSpec
from pyiceberg.schema import Schema, assign_fresh_schema_ids
from pyiceberg.table import Table, TableProperties, Transaction
from pyiceberg.table.snapshots import ancestors_of
from pyiceberg.transforms import IdentityTransform
from pyiceberg.typedef import Record

from streamgpu.connectors.lake.iceberg_folder import FolderCatalog
from streamgpu.connectors.lake.table import MARKER_PREFIX, CommitConflict, LakeTable, StagedFile, column_bounds
from streamgpu.core.errors import ConnectorError, StreamError, TransientError

_types = pa.types
_FIRST_PARTITION_ID = 1000
_IDENTITY_TYPES = {"int", "long", "boolean", "string", "date"}
_SINCE_EPOCH = {"year": pc.years_between, "day": pc.days_between, "hour": pc.hours_between}
_CONFLICTS = exceptions.CommitFailedException, exceptions.TableAlreadyExistsError
_TRANSIENT = exceptions.CommitStateUnknownException, exceptions.ServerError, exceptions.ServiceUnavailableError
_OPENING = threading.Lock()
"""A new SQL catalog makes its own tables as it is opened, and fails if another task is doing the same."""


class IcebergTable(LakeTable):
    """An Iceberg table in a catalog or, with none, in the folder `name`. It is made if it is missing."""

    stores_partition_columns = True

    def __init__(
        self, name: str, catalog: Any, columns: pa.Schema, partition_by: Sequence[str], keep_snapshots: int | None
    ) -> None:
        self.label = f'Iceberg table "{name}"'
        self._keep_snapshots = keep_snapshots if catalog is None else None
        self._owns_catalog = not isinstance(catalog, Catalog)
        with _OPENING, self._calling():
            self._table = _load_or_create(_catalog(name, catalog), name, columns, partition_by)
            self._spec, self._spec_schema = self._table.spec(), self._table.schema()
            self._location = self._table.location().rstrip("/")
            self._data = self._table.properties.get(TableProperties.WRITE_DATA_PATH, f"{self._location}/data")
            self._connect()

    def refresh(self) -> None:
        with self._calling():
            self._table.refresh()
            self._connect()

    def schema(self) -> pa.Schema:
        return schema_to_pyarrow(self._table.schema(), include_field_ids=True)

    def partition_columns(self) -> list[str]:
        return [self._spec_schema.find_column_name(field.source_id) or "" for field in self._spec.fields]

    def unwritable(self, removes_rows: bool) -> str | None:
        if (version := self._table.format_version) > 2:
            return f"is of format version {version}, and the sink writes 1 and 2"
        if not self._data.startswith(f"{self._location}/"):
            return f"has a {TableProperties.WRITE_DATA_PATH} outside its own folder"
        for field, name in zip(self._spec.fields, self.partition_columns(), strict=True):
            kind, type = str(field.transform), str(self._spec_schema.find_type(field.source_id))
            if kind not in (*_SINCE_EPOCH, "month") and not (kind == "identity" and type in _IDENTITY_TYPES):
                return f'is partitioned by the {kind} of "{name}", a {type}, which the sink cannot compute'
        return None

    def is_empty(self) -> bool:
        snapshot = self._table.current_snapshot()
        return snapshot is None or (snapshot.summary is not None and snapshot.summary["total-records"] == "0")

    def marker(self, run: str) -> int | None:
        return self.markers().get(run)

    def markers(self) -> dict[str, int]:
        return {run: int(value) for run, value in self._table.properties.items() if run.startswith(MARKER_PREFIX)}

    def add_columns(self, columns: pa.Schema) -> None:
        with self._calling(), self._table.update_schema() as update:
            for field in _iceberg_schema(columns).fields:
                update.add_column((field.name,), field.field_type)

    def partition_keys(self, rows: pa.Table) -> list[pa.ChunkedArray]:
        fields = zip(self._spec.fields, self.partition_columns(), strict=True)
        return [_transformed(rows[name], str(field.transform)) for field, name in fields]

    def path_of(self, file: StagedFile) -> str:
        return f"{self.root}{self._data.removeprefix(self._location).rstrip('/')}/{file.name}"

    def append(self, files: Sequence[StagedFile], markers: Mapping[str, int], replace: bool) -> None:
        if (spec := self._table.spec()).spec_id != self._spec.spec_id or any(
            len(file.partition) != len(spec.fields) for file in files
        ):
            raise ConnectorError(
                f"The partitioning of {self.label} has changed since the rows of this commit were staged. Change it "
                "back and let the job commit them. Then stop the job before you change it again."
            )
        properties = {run: str(number) for run, number in markers.items()}
        with self._calling(), self._transaction() as transaction:
            if replace and not self.is_empty():
                transaction.delete("true", snapshot_properties=properties)
            if files:
                snapshots = transaction.update_snapshot(properties)
                merges = self._table.properties.get(TableProperties.MANIFEST_MERGE_ENABLED, "").lower() == "true"
                with snapshots.merge_append() if merges else snapshots.fast_append() as snapshot:
                    for file in files:
                        snapshot.append_data_file(self._data_file(file))
            transaction.set_properties(properties)
        self._expire_snapshots()

    def close(self) -> None:
        if self._owns_catalog:
            self._table.catalog.close()

    def _transaction(self) -> Transaction:
        """Begin a transaction that fails if the table's head has moved since its markers were read.

        By default pyiceberg would retry it on the new head, and so commit a second time what another run has just
        committed. It takes the number of retries from its own copy of the metadata, so the table is not altered.
        """
        properties = self._table.properties | {TableProperties.COMMIT_NUM_RETRIES: "0"}
        self._table.metadata = self._table.metadata.model_copy(update={"properties": properties})
        return self._table.transaction()

    def _data_file(self, file: StagedFile) -> DataFile:
        with self.files.open_input_file(self.path_of(file)) as source:
            footer, size = pq.read_metadata(source), source.size()
        live, nulls, least, greatest = self._table.schema().field_ids, {}, {}, {}
        for field, bounds in column_bounds(footer):
            if (number := int(field.metadata[b"PARQUET:field_id"])) in live:
                type: Any = self._table.schema().find_type(number)
                nulls[number] = bounds.nulls
                if bounds.least is not None and bounds.greatest is not None:
                    least[number], greatest[number] = to_bytes(type, bounds.least), to_bytes(type, bounds.greatest)
        return DataFile.from_args(
            content=DataFileContent.DATA,
            file_path=f"{self._data.rstrip('/')}/{file.name}",
            file_format=FileFormat.PARQUET,
            partition=Record(*file.partition),
            record_count=footer.num_rows,
            file_size_in_bytes=size,
            spec_id=self._spec.spec_id,
            value_counts=dict.fromkeys(nulls, footer.num_rows),
            null_value_counts=nulls,
            lower_bounds=least,
            upper_bounds=greatest,
        )

    def _expire_snapshots(self) -> None:
        """Drop the oldest snapshots, if sinks made them, with their manifests. A tenth more may gather first."""
        table, keep = self._table, self._keep_snapshots
        if keep is None or len(table.snapshots()) <= keep + keep // 10 or len(table.refs()) > 1:
            return  # Another branch or a tag may share their manifests.
        line = list(ancestors_of(table.current_snapshot(), table.metadata))
        kept = len(line)
        while kept > keep and (summary := line[kept - 1].summary) is not None:
            if not any(name.startswith(MARKER_PREFIX) for name in summary.additional_properties):
                break
            kept -= 1
        if len(line) < len(table.snapshots()) or not (expired := line[kept:]):
            return
        # Another writer may be expiring the same ones. If not, the next commit tries again.
        with self._calling(), contextlib.suppress(*_CONFLICTS, FileNotFoundError):
            spent = {manifest.manifest_path for snapshot in expired for manifest in snapshot.manifests(table.io)}
            spent -= {manifest.manifest_path for manifest in line[kept - 1].manifests(table.io)}
            table.maintenance.expire_snapshots().by_ids([snapshot.snapshot_id for snapshot in expired]).commit()
            for path in *spent, *(snapshot.manifest_list for snapshot in expired):
                table.io.delete(path)

    def _connect(self) -> None:
        """A catalog may hand out new credentials with each version."""
        io = self._table.io if isinstance(self._table.io, PyArrowFileIO) else PyArrowFileIO(self._table.io.properties)
        scheme, host, self.root = io.parse_location(self._location, io.properties)
        self.files = io.fs_by_scheme(scheme, host)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """Each kind of catalog raises its own client's errors, and pyiceberg's have no common base."""
        try:
            yield
        except _CONFLICTS as error:
            raise CommitConflict(str(error)) from error
        except StreamError:
            raise
        except Exception as error:
            kind = TransientError if isinstance(error, _TRANSIENT) else ConnectorError
            raise kind(f"Cannot write to {self.label}: {type(error).__name__}: {error}") from error


def _catalog(table: str, given: Any) -> Catalog:
    if given is None:
        return FolderCatalog(table)
    if isinstance(given, Catalog):
        return given
    return load_catalog(given) if isinstance(given, str) else load_catalog(**given)


def _load_or_create(catalog: Catalog, name: str, columns: pa.Schema, partition_by: Sequence[str]) -> Table:
    with contextlib.suppress(exceptions.NoSuchTableError, exceptions.NoSuchNamespaceError):
        return catalog.load_table(name)
    schema = _iceberg_schema(columns)
    ids = {field.name: field.field_id for field in schema.fields}
    numbered = enumerate(partition_by, _FIRST_PARTITION_ID)
    spec = PartitionSpec(*(PartitionField(ids[each], number, IdentityTransform(), each) for number, each in numbered))
    if isinstance(catalog, FolderCatalog):
        catalog.create(schema, spec)
    else:
        if not catalog.namespace_exists(namespace := Catalog.namespace_from(name)):
            catalog.create_namespace_if_not_exists(namespace)
        catalog.create_table(name, schema, partition_spec=spec)
    return catalog.load_table(name)


def _iceberg_schema(columns: pa.Schema) -> Schema:
    return assign_fresh_schema_ids(Catalog._convert_schema_if_needed(columns))


def _transformed(column: pa.ChunkedArray, transform: str) -> pa.ChunkedArray:
    if transform == "identity":
        return column.cast(pa.int32()) if _types.is_date(column.type) else column
    if _types.is_timestamp(column.type):
        column = column.cast(pa.timestamp("us"))  # In UTC.
    if transform == "month":
        return pc.add(pc.multiply(pc.subtract(pc.year(column), 1970), 12), pc.subtract(pc.month(column), 1))
    return _SINCE_EPOCH[transform](pa.scalar(0, column.type), column)
