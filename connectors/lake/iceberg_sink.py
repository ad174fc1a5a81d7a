"""The sink that appends to an Iceberg table."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from streamgpu.connectors.files.paths import local_path
from streamgpu.connectors.files.sink import IfExists
from streamgpu.connectors.lake.sink import LakeSink
from streamgpu.connectors.lake.table import LakeTable, require_extra
from streamgpu.core.location import mistake
from streamgpu.core.time import Duration

if TYPE_CHECKING:
    from pyiceberg.catalog import Catalog


class IcebergSink(LakeSink):
    """A sink that appends to an Iceberg table, which is made if it is missing.

    `table` is a local folder, which holds the whole table. With `catalog` it is a name there, such as "sales.orders".
    `catalog` is a pyiceberg catalog, its name in pyiceberg's configuration, or properties for `load_catalog`.

    A table in a folder has nothing else to expire its snapshots, so only the sink's last `keep_snapshots` are kept, or
    all with None. The other options are those of `DeltaSink`.
    """

    format = "Iceberg"
    parallel = True
    changelog_mode = "append"

    def __init__(
        self,
        table: str | os.PathLike[str],
        *,
        catalog: "Catalog | str | Mapping[str, str] | None" = None,
        partition_by: str | Sequence[str] = (),
        if_exists: IfExists = "fail",
        keep_snapshots: int | None = 100,
        commit_every: Duration = "10s",
        retry_for: Duration = "1m",
    ) -> None:
        require_extra("IcebergSink", "pyiceberg", "iceberg")
        super().__init__(partition_by, if_exists, commit_every, retry_for)
        if keep_snapshots is not None and (type(keep_snapshots) is not int or keep_snapshots < 1):
            raise mistake(f"keep_snapshots={keep_snapshots!r} must be a whole number, at least 1, or None.")
        if catalog is None:
            table = os.path.abspath(local_path(table, "table", "a local folder, or with catalog= a table's name"))
        elif not (isinstance(catalog, str | Mapping) or hasattr(catalog, "commit_table")):
            raise mistake(f"catalog must be a pyiceberg catalog, a name or properties, not {type(catalog).__name__}.")
        elif not isinstance(table, str) or "." not in table or not all(table.split(".")):
            raise mistake(f'with catalog=, table={table!r} must be a name such as "namespace.table".')
        self._name, self._catalog, self._keep_snapshots = table, catalog, keep_snapshots

    def __repr__(self) -> str:
        return f"IcebergSink({self._name!r})"

    def __getstate__(self) -> dict[str, Any]:
        """A catalog's connections cannot go to another process, so it is made again there."""
        if (catalog := self._catalog) is None or isinstance(catalog, str | Mapping):
            return vars(self)
        kind = f"{type(catalog).__module__}.{type(catalog).__qualname__}"
        properties = {name: value for name, value in catalog.properties.items() if name != "type"}
        return vars(self) | {"_catalog": properties | {"name": catalog.name, "py-catalog-impl": kind}}

    def __deepcopy__(self, memo: dict[int, Any]) -> "IcebergSink":
        """Tasks in one process share a catalog."""
        twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self) | {"_catalog": None}, memo), _catalog=self._catalog)
        return twin

    def _open_table(self, columns: pa.Schema) -> LakeTable:
        from streamgpu.connectors.lake.iceberg_table import IcebergTable

        return IcebergTable(self._name, self._catalog, columns, self._partition_by, self._keep_snapshots)
