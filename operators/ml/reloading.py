"""Follows a file that holds a model or a reference set, so that a new version is used with no restart.

As with a lookup table, the file is not in checkpoints, and a task takes up a change between two batches.
"""

import hashlib
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import pyarrow as pa

from streamgpu.columns.column import ArrowColumn
from streamgpu.core.errors import DeviceError, TransientError
from streamgpu.core.location import mistake
from streamgpu.core.masking import sanitize
from streamgpu.core.object_store import ObjectStore, StoreAddress
from streamgpu.core.paths import LocalPath
from streamgpu.core.time import SECOND_US, format_duration
from streamgpu.devices.base import DeviceFaultError

_Thing = TypeVar("_Thing")

_URI = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+://")
_SETTLED_SECONDS = 2
"""A file that changed more lately may still be being written. S3 also gives its times only to the second."""
_READ_ATTEMPTS = 2
_VERSION_DIGITS = 12
_log = logging.getLogger("streamgpu")


class UntriedError(Exception):
    """A loader cannot tell yet whether a version is good. It is asked again at the next check."""


@dataclass(frozen=True)
class _Stamp:
    """What differs once a file has been written to or replaced."""

    modified_seconds: float
    rest: Hashable


class ModelFile:
    """A local file or an object in a store, which is read whole."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        text = os.fspath(path)
        try:
            self._address = StoreAddress(text) if _URI.match(text) else None
        except ValueError as error:
            raise mistake(f"the file's {error}") from None
        self._path = None if self._address else LocalPath(os.path.expanduser(text))
        self.label = self._address.label if self._address else text
        self.accepted: bytes | None = None
        """The last version that this process took, from which its new tasks start."""
        self._store: ObjectStore | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Another process must not start from a version that may since have been replaced."""
        return vars(self) | {"accepted": None, "_store": None}

    def stamp(self) -> _Stamp:
        if self._path is not None:
            found = os.stat(self._path)
            return _Stamp(found.st_mtime, (found.st_size, found.st_ino, found.st_ctime_ns))
        store = self._connected()
        if not (info := store.info(store.root)).is_file:
            raise FileNotFoundError("there is no such file")
        return _Stamp((info.mtime_ns or 0) / 1e9, info.size)

    def read(self) -> bytes:
        """A job must be able to start just as a new version is put in place, so a file that changes is read again."""
        for _ in range(_READ_ATTEMPTS):
            before = self.stamp()
            if self._path is not None:
                data = Path(self._path).read_bytes()
            else:
                data = self._connected().get(self._connected().root, 0, None).to_pybytes()
            if self.stamp() == before:
                return data
        raise OSError("it changed while it was being read")

    def _connected(self) -> ObjectStore:
        assert self._address is not None
        self._store = self._store or ObjectStore(self._address, "Cannot {action}")
        return self._store


@dataclass(frozen=True)
class Reloading:
    """A spec's request to follow a file."""

    file: ModelFile
    every_us: int

    def __str__(self) -> str:
        return f'reloading "{self.file.label}" if it has changed, every {format_duration(self.every_us)}'


@dataclass(frozen=True)
class Version(Generic[_Thing]):
    """A loaded model or reference set. Its name is the start of its file's SHA-256, so all workers agree on it."""

    name: str
    value: _Thing

    def column(self, rows: int) -> ArrowColumn:
        return ArrowColumn(pa.repeat(self.name, rows))


class Reloader(Generic[_Thing]):
    """The latest good version of a file. Tasks may share it: one loads a new version while the others go on."""

    def __init__(self, reloading: Reloading, bolt: str, load: Callable[[bytes], _Thing]) -> None:
        self._file, self._every_us, self._bolt = reloading.file, reloading.every_us, bolt
        self._lock = threading.Lock()
        self._checked_us: int | None = None
        self._judged: _Stamp | None = None
        self._unsettled: tuple[_Stamp, int] | None = None
        """A state of the file that was too new to read, and when it was first seen."""
        self._logged: object = None
        # A restart goes on from the last good version, and the first batch judges the file as any other check does.
        if (data := self._file.accepted) is not None:
            self._version = Version(_name_of(data), load(data))
            return
        try:
            self._take(self._file.read(), load)
        except DeviceError:
            raise
        except Exception as error:
            raise TransientError(
                f'bolt "{bolt}" cannot load "{self._file.label}", and this worker has no earlier version: '
                f"{_reason(error)}"
            ) from None

    def current(self, load: Callable[[bytes], _Thing], now_us: int) -> Version[_Thing]:
        """Return the version for a whole batch. `load` raises unless the bytes can replace the present version."""
        due = self._checked_us is None or not 0 <= now_us - self._checked_us < self._every_us  # Clocks can go back.
        if due and self._lock.acquire(blocking=False):
            try:
                self._checked_us = now_us
                self._check(load, now_us)
            finally:
                self._lock.release()
        return self._version

    def _check(self, load: Callable[[bytes], _Thing], now_us: int) -> None:
        stamp = None
        try:
            if (stamp := self._file.stamp()) == self._judged or not self._has_settled(stamp, now_us):
                return
            data = self._file.read()
            if self._file.stamp() != stamp:
                return
            self._judged = stamp
            if _name_of(data) != self._version.name:
                self._take(data, load)
                _log.info('Bolt "%s" now uses version %s of "%s"', self._bolt, self._version.name, self._file.label)
            self._logged = None
        except UntriedError:
            self._judged = None
        except DeviceFaultError:
            raise
        except Exception as error:  # A parser or a model may raise anything.
            if isinstance(error, DeviceError | MemoryError):
                self._judged = None  # There may be room next time.
            self._refuse(error, stamp)

    def _has_settled(self, stamp: _Stamp, now_us: int) -> bool:
        """The second test serves where the writer's clock is ahead of ours."""
        if self._unsettled is None or self._unsettled[0] != stamp:
            self._unsettled = stamp, now_us
        watched_seconds = abs(now_us - self._unsettled[1]) / SECOND_US
        return max(time.time() - stamp.modified_seconds, watched_seconds) >= _SETTLED_SECONDS

    def _take(self, data: bytes, load: Callable[[bytes], _Thing]) -> None:
        self._version = Version(_name_of(data), load(data))
        self._file.accepted = data

    def _refuse(self, error: Exception, stamp: _Stamp | None) -> None:
        if self._logged != (fault := (stamp, _reason(error))):
            self._logged = fault
            message = 'Bolt "%s" refuses "%s", and keeps version %s: %s'
            _log.error(message, self._bolt, self._file.label, self._version.name, fault[1])


def _name_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_VERSION_DIGITS]


def _reason(error: Exception) -> str:
    """A mistake's message ends with a line of source, which is no help here."""
    return sanitize(" ".join(str(error).partition("\n  ")[0].split()) or type(error).__name__)
