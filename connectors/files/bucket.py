"""A sink's folder in S3, where a file cannot be renamed: publishing copies it within the store, and then deletes it.

A run that has been fenced can therefore still copy. That does no harm, since it only publishes what a checkpoint has,
under the same names as the later run does.
"""

import contextlib
import errno
import functools
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, TypeVar

import pyarrow.fs

from streamgpu.checkpoints.address import Address, is_lasting
from streamgpu.connectors.files.pending import Folder
from streamgpu.connectors.retry import retrying
from streamgpu.core.errors import TransientError

_T = TypeVar("_T")
_MARKER = "open.pending"
"""An empty object that stands for the pending folder itself, from the run's start until it is closed or fenced."""
_UPLOAD_BYTES = 8 << 20
_COPIES_AT_ONCE = 8
_log = logging.getLogger("streamgpu")


class BucketFolder(Folder):
    """A file is written on the local disk first, so that its upload can be repeated."""

    def __init__(self, address: Address, pending: str, retry_us: int) -> None:
        self._address = address
        self._retry_us = retry_us
        self.label = address.label
        self._system, root = self._retrying(lambda: pyarrow.fs.FileSystem.from_uri(address.uri))
        super().__init__(root.rstrip("/"), address.label, pending)

    def open(self) -> list[str]:
        names = self._retrying(lambda: self._list(self._root))
        self._retrying(lambda: self._system.open_output_stream(self._path(self.pending, _MARKER)).close())
        return names

    def create(self, name: str) -> BinaryIO:
        return tempfile.TemporaryFile()

    def keep(self, name: str, file: BinaryIO) -> None:
        def upload() -> None:
            file.seek(0)
            with self._system.open_output_stream(self._waiting(self.pending, name), compression=None) as stream:
                shutil.copyfileobj(file, stream, _UPLOAD_BYTES)

        file.flush()
        self._retrying(upload)

    def seal(self) -> None:
        if not self._retrying(lambda: self._exists(self._path(self.pending, _MARKER))):
            raise FileNotFoundError(errno.ENOENT, "the pending folder is gone")

    def publish(self, pending: str, names: Sequence[str]) -> None:
        def move(name: str) -> None:
            try:
                self._system.move(self._waiting(pending, name), self._path(name))
            except OSError:
                if self._exists(self._waiting(pending, name)):
                    raise
                if not self._exists(self._path(name)) and not self._exists(self._path(pending, _MARKER)):
                    raise self._lost(pending, name, f'put an empty "{_MARKER}" in that folder') from None

        pool = ThreadPoolExecutor(_COPIES_AT_ONCE, "streamgpu-publish")
        try:
            list(pool.map(self._retrying, [functools.partial(move, name) for name in names]))
        finally:
            pool.shutdown(cancel_futures=True)

    def remove(self, names: Sequence[str]) -> None:
        def remove_each() -> None:
            for name in names:
                self._delete(self._waiting(self.pending, name))

        self._tidy(remove_each)

    def fence(self, pending: str) -> None:
        self._tidy(lambda: self._delete(self._path(pending, _MARKER)))
        self._tidy(lambda: self._system.delete_dir(self._path(pending)))

    def close(self) -> None:
        def remove_if_empty() -> None:
            if set(self._list(self._path(self.pending))) <= {_MARKER}:
                self._system.delete_dir(self._path(self.pending))

        self._tidy(remove_if_empty)

    def _list(self, folder: str) -> list[str]:
        found = self._system.get_file_info(pyarrow.fs.FileSelector(folder, allow_not_found=True))
        return [os.path.basename(info.path) for info in found]

    def _exists(self, path: str) -> bool:
        return bool(self._system.get_file_info(path).is_file)

    def _delete(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.delete_file(path)

    def _tidy(self, step: Callable[[], object]) -> None:
        """Not retried: what is left only takes space, and the run may be ending because the store is down."""
        try:
            with contextlib.suppress(FileNotFoundError):
                self._attempt(step)
        except TransientError as error:
            _log.warning("%s Files that were never published may be left in a .pending- folder.", error)

    def _retrying(self, step: Callable[[], _T]) -> _T:
        return retrying(lambda: self._attempt(step), self._retry_us)

    def _attempt(self, step: Callable[[], _T]) -> _T:
        try:
            return step()
        except (OSError, ValueError, NotImplementedError) as error:
            reason = self._address.reason(error)
            failure: Exception = OSError(getattr(error, "errno", None), reason)
            if isinstance(error, OSError) and not is_lasting(error):
                failure = TransientError(f'Cannot write to "{self.label}": {reason}.')
        raise failure  # Outside the handler, since Arrow's error may quote the URI.
