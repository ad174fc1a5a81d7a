"""An Iceberg table that is all in one folder, with no catalog: what the specification calls a file-system table.

Each version is `metadata/v<number>.metadata.json`, and `metadata/version-hint.text` has the newest number. Other
engines open such a table by its folder. pyiceberg can only read one, so this catalog commits to it.
"""

import contextlib
import os
import re
import secrets
from typing import Any

from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.exceptions import CommitFailedException, NoSuchTableError
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import CommitTableResponse, Table
from pyiceberg.table.metadata import TableMetadata, new_table_metadata
from pyiceberg.table.sorting import UNSORTED_SORT_ORDER
from pyiceberg.table.update import AddSnapshotUpdate, TableRequirement, TableUpdate, update_table_metadata

from streamgpu.core.errors import TopologyError
from streamgpu.core.paths import sync_folder

_VERSION = re.compile(r"v(\d+)\.metadata\.json")
_HINT = "version-hint.text"
# Without these, a commit every few seconds would make the metadata grow with the square of their number.
_PROPERTIES = {"write.metadata.delete-after-commit.enabled": "true", "commit.manifest-merge.enabled": "true"}


class FolderCatalog(NoopCatalog):
    """The catalog of the one table in a local folder. To commit is to link the next version's name, which one can."""

    def __init__(self, root: str) -> None:
        super().__init__("folder")
        self._root, self._folder, self._io = root, os.path.join(root, "metadata"), PyArrowFileIO()

    def create(self, schema: Any, spec: Any) -> None:
        names = [name for folder in (self._root, self._folder) if os.path.isdir(folder) for name in os.listdir(folder)]
        if (others := [name for name in names if name != "metadata" and name[0] != "."]) and not self._newest():
            raise TopologyError(
                f'"{self._root}" is no Iceberg table of a folder, but has "{min(others)}". Choose an empty folder. If '
                "a catalog has this table, give its name and catalog=."
            )
        os.makedirs(self._folder, exist_ok=True)
        self._store(1, new_table_metadata(schema, spec, UNSORTED_SORT_ORDER, self._root, dict(_PROPERTIES)))
        for folder in self._root, os.path.dirname(self._root):
            sync_folder(folder)

    def load_table(self, identifier: Any) -> Table:
        version, metadata = self._current()
        if os.path.realpath(metadata.location.removeprefix("file:")) != os.path.realpath(self._root):
            raise TopologyError(
                f'Iceberg table "{self._root}" was made in "{metadata.location}", and names its files by that path. '
                "Move it back, or choose another folder."
            )
        self._point_at_newest()  # A writer may have been killed just after its commit.
        return Table(("folder", "table"), metadata, self._path(version), self._io, self)

    def commit_table(
        self, table: Table, requirements: tuple[TableRequirement, ...], updates: tuple[TableUpdate, ...]
    ) -> CommitTableResponse:
        version, metadata = self._current()
        for requirement in requirements:
            requirement.validate(metadata)
        for snapshot in (update.snapshot for update in updates if isinstance(update, AddSnapshotUpdate)):
            new = [each for each in snapshot.manifests(self._io) if each.added_snapshot_id == snapshot.snapshot_id]
            for path in snapshot.manifest_list, *(manifest.manifest_path for manifest in new):
                sync_folder(self._io.parse_location(path)[2])
        metadata = update_table_metadata(metadata, updates, metadata_location=self._path(version))
        self._store(version + 1, metadata)
        return CommitTableResponse.model_construct(metadata=metadata, metadata_location=self._path(version + 1))

    def _current(self) -> tuple[int, TableMetadata]:
        if not (version := self._newest()):
            raise NoSuchTableError(f'"{self._root}" has no table')
        return version, FromInputFile.table_metadata(self._io.new_input(self._path(version)))

    def _newest(self) -> int:
        names = os.listdir(self._folder) if os.path.isdir(self._folder) else []
        return max((int(match[1]) for match in map(_VERSION.fullmatch, names) if match), default=0)

    def _path(self, version: int) -> str:
        return os.path.join(self._folder, f"v{version}.metadata.json")

    def _store(self, version: int, metadata: TableMetadata) -> None:
        written = self._write_hidden(metadata.model_dump_json(exclude_none=True))
        try:
            # Old versions are deleted, so a writer that has been paused for long may find its number free again.
            if self._newest() >= version:
                raise FileExistsError
            os.link(written, self._path(version))
        except FileExistsError:
            raise CommitFailedException(f"another writer has made version {version}") from None
        finally:
            os.remove(written)
        sync_folder(self._folder)
        self._point_at_newest()

    def _point_at_newest(self) -> None:
        """Each writer looks again after it writes the hint, so the last to write it leaves it right."""
        path = os.path.join(self._folder, _HINT)
        while True:
            newest = str(self._newest())
            with contextlib.suppress(FileNotFoundError), open(path) as hint:
                if hint.read() == newest:
                    return
            os.replace(self._write_hidden(newest), path)

    def _write_hidden(self, text: str) -> str:
        with open(os.path.join(self._folder, f".{secrets.token_hex(8)}.tmp"), "xb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        return file.name
