"""Writes savepoints. A savepoint is a folder with a mark, one committed checkpoint's state files, and its manifest."""

import logging
import os
import secrets
from dataclasses import dataclass
from time import sleep
from types import TracebackType
from typing import Self

from streamgpu.checkpoints import manifest as manifests
from streamgpu.checkpoints.finder import CheckpointFinder
from streamgpu.checkpoints.listing import (
    COMMITTED,
    MANIFEST,
    CheckpointId,
    RunId,
    StoreListing,
    checkpoint_file,
    savepoint_mark,
)
from streamgpu.checkpoints.manifest import Manifest
from streamgpu.checkpoints.reader import Checkpoint
from streamgpu.checkpoints.storage import LocalStorage, Storage, find_storage
from streamgpu.checkpoints.uploader import StateUploader
from streamgpu.core.errors import CheckpointError, StreamError
from streamgpu.core.retry import Backoff
from streamgpu.core.sizes import format_size
from streamgpu.core.time import SECOND_US

_COMMIT_WAIT_US = 5 * SECOND_US
"""A job that is running on a store has committed its newest checkpoint by then."""
_MOST_TRIES = 10
_log = logging.getLogger("streamgpu")


@dataclass(frozen=True)
class Savepoint:
    """A savepoint that has been written. `str()` describes it."""

    location: str
    """Its folder or URI, without any secret."""
    topology: str
    checkpoint: int
    """The number of the checkpoint that it is a copy of."""
    state_bytes: int

    def __str__(self) -> str:
        return (
            f'Savepoint "{self.location}" has checkpoint {self.checkpoint} of topology "{self.topology}", with '
            f"{format_size(self.state_bytes)} of state."
        )


class SavepointWriter:
    """The writer of one savepoint, as a context manager. Unless it is finished, leaving removes what it wrote.

    Entering claims an empty folder: it puts a mark of its own there, and then checks that nothing else has come. The
    manifest is written last, and until then nothing can be restored from the folder. A local folder that does not
    exist is filled under another name, and renamed.
    """

    def __init__(self, location: str | os.PathLike[str] | Storage) -> None:
        self._target = self._storage = find_storage(location)
        self._run = RunId(1, secrets.token_hex(4))
        self._mark = savepoint_mark(self._run.token)
        self._is_claimed = self._is_finished = False
        self._copied: set[str] = set()
        """The state files that are known to be whole there."""

    def __enter__(self) -> Self:
        try:
            with self._target.doing("write a savepoint to"):
                self._check_empty(self._target)
                if isinstance(self._target, LocalStorage) and not self._target.exists():
                    self._storage = self._target.beside(f"{self._run.token}.unfinished")
                self._storage.create()
                self._storage.put(self._mark, [])
                self._check_empty(self._storage)
        except BaseException:
            self._remove()
            raise
        self._is_claimed = True
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if not self._is_finished:
            self._remove()

    def uploader(self) -> StateUploader:
        """For the tasks of a job with no store, which write their state straight into the savepoint."""
        return StateUploader(self._storage, self._run, is_for_savepoint=True)

    def copy(self, checkpoint: Checkpoint) -> Savepoint:
        """Copy a committed checkpoint, one file at a time, checking each. A second try keeps the files it shares."""
        files = checkpoint.manifest.files
        with self._target.doing("write a savepoint to"):
            self._copied.intersection_update(files)
            for name in self._storage.list():
                if checkpoint_file(name) and name not in self._copied:
                    self._storage.delete(name)
            for name in (name for name in files if name not in self._copied):
                self._storage.put(name, [memoryview(checkpoint.read_file(files[name]))])
                self._copied.add(name)
        return self._finish(checkpoint.id, checkpoint.manifest)

    def finish(self, manifest: Manifest) -> Savepoint:
        """Write the manifest of the state that was given to `uploader`."""
        try:
            return self._finish(CheckpointId(manifest.header.number, self._run), manifest)
        except TypeError as error:
            raise CheckpointError(f"A savepoint needs spouts whose positions JSON can hold: {error}.") from None

    def _finish(self, id: CheckpointId, manifest: Manifest) -> Savepoint:
        with self._target.doing("write a savepoint to"):
            self._storage.put(id.file(MANIFEST), [manifests.encode(manifest)])
            if self._storage is not self._target:
                assert isinstance(self._storage, LocalStorage) and isinstance(self._target, LocalStorage)
                self._storage.rename_to(self._target)
        self._is_finished = True
        size = sum(file.size for file in manifest.files.values())
        return Savepoint(self._target.label, manifest.header.topology, id.number, size)

    def _check_empty(self, storage: Storage) -> None:
        if set(storage.entries()) - {self._mark}:
            raise CheckpointError(
                f'"{self._target.label}" is not empty, and a savepoint overwrites nothing. Give it a new folder.'
            )

    def _remove(self) -> None:
        """The manifest goes first and the mark last, so that what is left never looks like a savepoint or a store."""
        storage = self._storage
        try:
            names = StoreListing(storage.list()).names
            ours = [name for name in names if not name.startswith(self._mark) and self._is_claimed]
            for name in sorted(ours, key=lambda name: MANIFEST not in name):
                storage.delete(name)
            for name in storage.list():
                if name.startswith(self._mark):
                    storage.delete(name)
            if storage is not self._target and isinstance(storage, LocalStorage):
                storage.remove()
        except (OSError, StreamError) as error:
            if self._is_claimed:
                _log.warning('The files of the savepoint that failed are left in "%s": %s', storage.label, error)


def savepoint_from_store(store: Storage, location: str | os.PathLike[str], number: int | None = None) -> Savepoint:
    """Copy a store's checkpoint, by default the newest. A job may be running on the store, and is not disturbed."""
    with SavepointWriter(location) as writer:
        for _ in range(_MOST_TRIES):
            finder = CheckpointFinder.of(store)
            try:
                return writer.copy(committed(store, finder.numbered(number, checks_files=False)))
            except CheckpointError:
                if number is not None or not (finder.lineage and finder.finder().has_pruned(finder.lineage[-1])):
                    raise
    raise CheckpointError(
        f'The job on "{store.label}" prunes its checkpoints faster than one can be copied. Give it a larger '
        "keep_checkpoints=, or ask the job itself for the savepoint."
    )


def committed(store: Storage, checkpoint: Checkpoint) -> Checkpoint:
    """Return a checkpoint that is to be used away from its store, or raise if its sinks still owe a commit.

    Only a run on that store can make the commit: it has the job's id, and can record that it is done.
    """
    backoff = Backoff(_COMMIT_WAIT_US)
    while checkpoint.owes_commit:
        finder = CheckpointFinder.of(store)
        if finder.listing.has(checkpoint.id, COMMITTED) or finder.has_pruned(checkpoint.id):
            break
        if not backoff.may_retry():
            earlier = [id.number for id in finder.lineage if id.number < checkpoint.id.number]
            other = f" Or take checkpoint {earlier[-1]}, after which that output is written again." if earlier else ""
            raise CheckpointError(
                f"{finder.named(checkpoint.id)} has output that its sinks have yet to commit, which would be lost. "
                f"Run the job on that store once, which commits it first of all.{other}"
            )
        sleep(backoff.wait_seconds)
    return checkpoint
