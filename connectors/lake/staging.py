"""The hidden folders, within a table's own, in which files wait for their commit.

Readers, VACUUM and the removal of orphan files all pass over hidden folders. A file leaves its folder only for a commit
that is owed, so to abort is to remove a folder, and never touches the table.
"""

import contextlib
import posixpath
from collections.abc import Iterable, Sequence

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet as pq

from streamgpu.connectors.lake.table import LakeTable, StagedFile
from streamgpu.core.errors import GO_BACK, ConnectorError
from streamgpu.core.paths import sync_folder

_WAITING = ".pending"
"""Ends the name of a file that waits, for readers that take every "*.parquet"."""


class PendingFolder:
    """One run's folder of files that are not yet committed. Faults are OSErrors."""

    def __init__(self, table: LakeTable, name: str) -> None:
        self.name = name
        self._table = table
        self._path = f"{table.root}/{name}"

    @staticmethod
    def all_of(table: LakeTable, prefix: str) -> list["PendingFolder"]:
        found = table.files.get_file_info(pyarrow.fs.FileSelector(table.root, allow_not_found=True))
        return [PendingFolder(table, each.base_name) for each in found if each.base_name.startswith(prefix)]

    def make(self) -> None:
        self._table.files.create_dir(self._path)
        self._sync([self._table.root])

    def create(self, name: str) -> pa.NativeFile:
        return self._table.files.open_output_stream(self._waiting(name), compression=None)

    def seal(self, files: Sequence[StagedFile]) -> None:
        """Make finished files durable."""
        self._sync([*(self._waiting(file.name) for file in files), self._path])

    def read(self, file: StagedFile) -> pa.Table:
        try:
            with self._table.files.open_input_file(self._waiting(file.name)) as source:
                return pq.ParquetFile(source).read()
        except FileNotFoundError:
            raise self._lost(file) from None

    def publish(self, files: Sequence[StagedFile]) -> None:
        """Move files to their places in the table. An earlier run may have moved some, or be moving them now."""
        folders = set()
        for file in files:
            folder = posixpath.dirname(path := self._table.path_of(file))
            if folder not in folders:
                self._table.files.create_dir(folder)
            while folder.startswith(self._table.root):
                folders.add(folder)
                folder = posixpath.dirname(folder)
            try:
                self._table.files.move(self._waiting(file.name), path)
            except OSError:
                if self._table.files.get_file_info(self._waiting(file.name)).is_file:
                    raise
                if not self._table.files.get_file_info(path).is_file:
                    raise self._lost(file) from None
        self._sync(folders)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                self._table.files.delete_file(self._waiting(name))

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._table.files.delete_dir(self._path)

    def remove_if_empty(self) -> None:
        if not self._table.files.get_file_info(pyarrow.fs.FileSelector(self._path, allow_not_found=True)):
            self.remove()

    def _waiting(self, name: str) -> str:
        return f"{self._path}/{name}{_WAITING}"

    def _sync(self, paths: Iterable[str]) -> None:
        for path in paths if self._table.files.type_name == "local" else ():
            sync_folder(path)  # It serves for a file too.

    def _lost(self, file: StagedFile) -> ConnectorError:
        return ConnectorError(
            f'Cannot commit to {self._table.label}: "{self.name}/{file.name}{_WAITING}" is gone from its folder. '
            "Either a later run of this job has taken over, or the file was removed, or the sink's table was changed. "
            f"Put the file back, or {GO_BACK}."
        )
