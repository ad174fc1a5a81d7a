"""The sink that appends to or upserts into a Delta table."""

import os
from collections.abc import Sequence

import pyarrow as pa

from streamgpu.columns.types import underlying
from streamgpu.connectors.files.sink import IfExists
from streamgpu.connectors.keyed import column_names, table_key
from streamgpu.connectors.lake.delta_log import table_folder
from streamgpu.connectors.lake.sink import LakeSink
from streamgpu.connectors.lake.table import LakeTable, require_extra
from streamgpu.core.errors import TopologyError
from streamgpu.core.location import mistake
from streamgpu.core.time import Duration


class DeltaSink(LakeSink):
    """A sink that writes the Delta table in the local folder `path`, which is made if it is missing.

    Rows are appended, or with `key` each replaces the one that has its key, and a retraction deletes that. An updating
    stream brings its own key, and needs none if it has only one row. A new table is partitioned by the columns
    `partition_by`.

    With checkpoints, each is a commit and each row is written once. Without, an input that ends is committed at its
    end, and any other every `commit_every`. A commit that other writers keep beating is retried for `retry_for`.

    `if_exists` is for a table that has rows. "fail" refuses to append rows that an earlier run may have appended.
    "append" goes on regardless. "replace" removes all the rows, in the job's first commit.
    """

    format = "Delta"
    parallel = True
    changelog_mode = "upsert"

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        key: str | Sequence[str] = (),
        partition_by: str | Sequence[str] = (),
        if_exists: IfExists = "fail",
        commit_every: Duration = "10s",
        retry_for: Duration = "1m",
    ) -> None:
        require_extra("DeltaSink", "deltalake", "delta")
        super().__init__(partition_by, if_exists, commit_every, retry_for)
        self._path = table_folder(path)
        self._key = column_names(key, "key") or None
        self._checked: pa.Schema | None = None

    def __repr__(self) -> str:
        return f"DeltaSink({self._path!r})"

    def check(self, schema: pa.Schema) -> None:
        super().check(schema)
        self._checked = schema
        if len(self._partition_by) == len(self._columns(schema)):
            raise mistake("a table of Delta needs a column that it is not partitioned by.")
        for field in map(schema.field, self._key or ()):
            if underlying(field.type).num_fields:
                raise mistake(f'its key "{field.name}" is {field.type}, and rows cannot be merged by a nested value.')

    def check_update_key(self, key: Sequence[str]) -> Sequence[str]:
        self._key = table_key(self._key or (), key) if self._key or key else []
        if self._checked is not None:
            self.check(self._checked)
        return self._key

    def partition_key(self) -> Sequence[str] | None:
        return self._key

    def _open_table(self, columns: pa.Schema) -> LakeTable:
        from streamgpu.connectors.lake.delta_table import DeltaLakeTable

        table = DeltaLakeTable(self._path, columns, self._partition_by)
        if self._key == [] and self._if_exists != "replace" and table.has_several_rows():
            raise TopologyError(
                f"{table.label} has several rows, and the stream has one, with no key to say which it replaces. "
                'Give the sink key= or if_exists="replace", or choose another table.'
            )
        return table
