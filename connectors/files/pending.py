"""The hidden folders in which a sink's files wait to be published.

Each run has its own, `.pending-<owner>-<token>`. The owner stands for the job and the sink, and is left out if there
are no checkpoints. They are folders since DuckDB's `*` matches hidden files.
"""

import contextlib
import errno
import hashlib
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import BinaryIO

from streamgpu.core.bolt import Context
from streamgpu.core.errors import ConnectorError
from streamgpu.core.paths import sync_folder

_UNPUBLISHED = ".pending"
"""Ends the name of a file that waits, since readers that go into hidden folders choose files by extension."""
_FENCED = ".fenced"


def pending_prefix(ctx: Context) -> str:
    if ctx.job_id is None:
        return ".pending-"
    owner = hashlib.sha256(ascii((ctx.job_id, ctx.name, ctx.task)).encode()).hexdigest()[:16]
    return f".pending-{owner}-"


class Folder(ABC):
    """A sink's folder, as one run uses it. A file's name is the path that it will have there. Faults are OSErrors."""

    def __init__(self, root: str, label: str, pending: str) -> None:
        self.label = label
        self.pending = pending
        self._root = root

    @abstractmethod
    def open(self) -> list[str]:
        """Make it and the run's pending folder. Return the names that it had."""

    @abstractmethod
    def create(self, name: str) -> BinaryIO: ...

    @abstractmethod
    def keep(self, name: str, file: BinaryIO) -> None:
        """Make a whole file's content durable."""

    @abstractmethod
    def seal(self) -> None:
        """Make sure that the files which were kept will be found. FileNotFoundError means that the run is fenced."""

    @abstractmethod
    def publish(self, pending: str, names: Sequence[str]) -> None:
        """Move files out of a pending folder, unless that has been done."""

    @abstractmethod
    def remove(self, names: Sequence[str]) -> None:
        """Remove those of the run's pending files that exist."""

    @abstractmethod
    def fence(self, pending: str) -> None:
        """Remove an earlier run's folder, so that it can publish nothing more even if it is still alive."""

    @abstractmethod
    def close(self) -> None:
        """Remove the run's pending folder, if no file waits in it."""

    def _path(self, *names: str) -> str:
        return os.path.join(self._root, *names)

    def _waiting(self, pending: str, name: str) -> str:
        return self._path(pending, os.path.basename(name) + _UNPUBLISHED)

    def _lost(self, pending: str, name: str, how: str) -> ConnectorError:
        """A prepared file leaves its folder only by being published. So while that stays, none is lost."""
        return ConnectorError(
            f'Cannot publish "{name}": it is not in "{self.label}", and its folder "{pending}" is gone from there. '
            "Either a later run of this job has taken over, or that folder was removed, or the sink's folder "
            f"was changed. If the file was published and moved away, {how}, and run again."
        )


class LocalFolder(Folder):
    def __init__(self, root: str, pending: str) -> None:
        super().__init__(root, root, pending)

    def open(self) -> list[str]:
        with contextlib.suppress(FileExistsError):  # Something that is not a folder: listing it says so.
            os.makedirs(self._root)
            sync_folder(os.path.dirname(os.path.abspath(self._root)))
        names = os.listdir(self._root)
        os.mkdir(self._path(self.pending))
        sync_folder(self._root)
        return names

    def create(self, name: str) -> BinaryIO:
        return open(self._waiting(self.pending, name), "xb")

    def keep(self, name: str, file: BinaryIO) -> None:
        file.flush()
        os.fsync(file.fileno())

    def seal(self) -> None:
        sync_folder(self._path(self.pending))

    def publish(self, pending: str, names: Sequence[str]) -> None:
        changed = {""}
        for name in names:
            if (folder := os.path.dirname(name)) not in changed:
                os.makedirs(self._path(folder), exist_ok=True)
            while folder not in changed:
                changed.add(folder)
                folder = os.path.dirname(folder)
            if os.path.exists(self._path(name)):
                continue
            try:
                os.rename(self._waiting(pending, name), self._path(name))
            except FileNotFoundError:
                if os.path.exists(self._waiting(pending, name)):  # Its partition's folder has just been removed.
                    raise
                if not os.path.isdir(self._path(pending)):
                    raise self._lost(pending, name, "make that folder, empty") from None
        for folder in changed:
            sync_folder(self._path(folder))

    def remove(self, names: Sequence[str]) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                os.remove(self._waiting(self.pending, name))

    def fence(self, pending: str) -> None:
        """It is renamed first, so that a writer that is still alive loses it at once."""
        path = self._path(pending)
        fenced = path.removesuffix(_FENCED) + _FENCED
        with contextlib.suppress(FileNotFoundError):
            os.rename(path, fenced)
            shutil.rmtree(fenced)

    def close(self) -> None:
        try:
            os.rmdir(self._path(self.pending))
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.ENOENT):
                raise
