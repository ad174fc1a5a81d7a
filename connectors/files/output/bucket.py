"""A sink's folder in S3, where a file cannot be renamed: publishing copies it within the store, and then deletes it.

A run that has been fenced can therefore still copy. That does no harm, since it only publishes what a checkpoint has,
under the same names as the later run does. The checkpoint store keeps it from completing another checkpoint.
"""

import errno
import functools
import logging
import os
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, TypeVar

from streamgpu.connectors.files.output.pending import Folder, files_in_partitions, is_receipt
from streamgpu.core.errors import TransientError
from streamgpu.core.object_store import ObjectStore, StoreAddress
from streamgpu.core.retry import retrying

_T = TypeVar("_T")
_MARKER = "open.pending"
"""An empty object that stands for the pending folder itself, from the run's start until it is closed or fenced.

A bucket's expiry rule may delete it too, so its absence alone does not show that the run is fenced.
"""
_UPLOAD_BYTES = 8 << 20
_REQUESTS_AT_ONCE = 8
_log = logging.getLogger("streamgpu")


class BucketFolder(Folder):
    """A sink's folder in an object store. Each file is written locally first, so that its upload can be repeated."""

    def __init__(self, address: StoreAddress, pending: str, resumable: bool, retry_us: int) -> None:
        self._retry_us = retry_us
        self._earlier: set[str] = set()
        """The pending folders of this job's earlier runs."""
        self._store = self._retrying(lambda: ObjectStore(address, "Cannot write to"))
        super().__init__(self._store.root, address.label, pending, resumable)

    def open(self) -> list[str]:
        names = self._retrying(lambda: self._list(self._root))
        self._earlier = self._of_same_owner(names)
        self._put_marker()
        return names

    def published(self) -> list[str]:
        """One recursive listing takes far fewer requests than one for each partition."""
        entries = defaultdict(list)
        for info in self._retrying(lambda: self._store.list(self._root, recursive=True)):
            folder, name = os.path.split(info.path.removeprefix(self._root + "/"))
            entries[folder].append((name, not info.is_file))
        return list(files_in_partitions(lambda folder: list(dict.fromkeys(entries[folder]))))

    def create(self, name: str) -> BinaryIO:
        return tempfile.TemporaryFile()

    def keep(self, name: str, file: BinaryIO) -> None:
        def upload() -> None:
            file.seek(0)
            self._store.put(self._waiting(self.pending, name), iter(lambda: file.read(_UPLOAD_BYTES), b""))

        file.flush()
        self._retrying(upload)

    def delete(self, names: Sequence[str]) -> None:
        self._for_each(lambda name: self._store.delete(self._path(name)), names)

    def remove(self, names: Sequence[str]) -> None:
        def remove_each() -> None:
            for name in names:
                self._store.delete(self._waiting(self.pending, name))

        self._tidy(remove_each)

    def fence(self, pending: str) -> None:
        self._tidy(lambda: self._store.delete(self._path(pending, _MARKER)))
        self._tidy(lambda: self._store.delete(self._path(pending), folder=True))

    def close(self) -> None:
        def remove_if_empty() -> None:
            if all(name == _MARKER or is_receipt(name) for name in self._list(self._path(self.pending))):
                self._store.delete(self._path(self.pending), folder=True)

        self._tidy(remove_if_empty)

    def _pending_files(self, pending: str) -> set[str] | None:
        names = set(self._retrying(lambda: self._list(self._path(pending))))
        if pending != self.pending or _MARKER in names:
            return names or None
        # A fenced run's uploads make its folder again, so only the later run's own folder tells the two cases apart.
        if self._of_same_owner(self._retrying(lambda: self._list(self._root))) - self._earlier:
            return None
        self._put_marker()
        return names

    def _of_same_owner(self, names: Sequence[str]) -> set[str]:
        """Return the pending folders that other runs of this job have for this task."""
        prefix = self.pending.rpartition("-")[0] + "-"
        return {name for name in names if self._resumable and name.startswith(prefix)} - {self.pending}

    def _put_marker(self) -> None:
        self._retrying(lambda: self._store.put(self._path(self.pending, _MARKER)))

    def _has(self, name: str) -> bool:
        return self._retrying(lambda: self._store.is_file(self._path(name)))

    def _move(self, pending: str, waiting: Sequence[str], names: Sequence[str]) -> None:
        def move(name: str) -> None:
            try:
                self._store.move(self._waiting(pending, name), self._path(name))
            except (OSError, TransientError):
                if self._store.is_file(self._waiting(pending, name)):
                    raise
                if not self._store.is_file(self._path(name)):
                    lost.append(name)

        lost: list[str] = []
        self._for_each(move, waiting)
        if lost:
            raise FileNotFoundError(errno.ENOENT, f'"{lost[0]}" is gone')

    def _note_receipt(self, path: str, outdated: str | None) -> None:
        self._retrying(lambda: self._store.put(path))
        if outdated is not None:
            self._tidy(lambda: self._store.delete(outdated))

    def _for_each(self, step: Callable[[str], None], names: Sequence[str]) -> None:
        pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "streamgpu-publish")
        try:
            list(pool.map(self._retrying, [functools.partial(step, name) for name in names]))
        finally:
            pool.shutdown(cancel_futures=True)

    def _list(self, folder: str) -> list[str]:
        return [info.base_name for info in self._store.list(folder)]

    def _tidy(self, step: Callable[[], object]) -> None:
        """Not retried: what is left only takes space, and the run may be ending because the store is down."""
        try:
            step()
        except TransientError as error:
            _log.warning("%s Files that were never published may be left in a .pending- folder.", error)

    def _retrying(self, step: Callable[[], _T]) -> _T:
        return retrying(step, self._retry_us)
