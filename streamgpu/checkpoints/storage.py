"""The few operations that the store needs of a folder: on a local disk, in an object store, or in memory for tests."""

import fcntl
import os
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from urllib.parse import unquote

import pyarrow as pa

from streamgpu.core.errors import CheckpointError
from streamgpu.core.object_store import ObjectStore, StoreAddress
from streamgpu.core.paths import sync_folder
from streamgpu.core.retry import Backoff
from streamgpu.core.time import SECOND_US

Data = bytes | memoryview

LOCK = "streamgpu.lock"
TEMPORARY = ".tmp"

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):/")
# A run that has just been killed holds its lock until the system has taken its memory apart.
_LOCK_WAIT_US = SECOND_US
_RENEW_AFTER_SECONDS = 12 * 3600
"""Half of a day, which is the shortest expiry rule that S3 takes."""


class Storage(ABC):
    """A flat folder of files.

    A call sees all that earlier calls did. A transient fault is a TransientError, and any other an OSError.
    """

    label: str
    """Names it to people, with no secret."""

    @abstractmethod
    def put(self, name: str, chunks: Sequence[Data]) -> None:
        """The file is whole and durable on return. Before that, or after a failure, it may be there but cut short."""

    @abstractmethod
    def get(self, name: str, offset: int = 0, length: int | None = None) -> pa.Buffer:
        """Return fewer bytes only at the end of the file. Raise FileNotFoundError if there is none."""

    @abstractmethod
    def list(self) -> Sequence[str]:
        """Return the files' names, in any order, and none if there is no folder."""

    def entries(self) -> Sequence[str]:
        """Like `list`, with the names of subfolders too."""
        return self.list()

    def aging(self) -> Collection[str]:
        """Return the files that are too old for a new checkpoint to refer to, since an expiry rule may take them."""
        return ()

    def create(self) -> None:  # noqa: B027
        """Make the folder if it is missing."""

    @abstractmethod
    def delete(self, name: str) -> None:
        """It need not exist."""

    @abstractmethod
    def lock(self) -> Callable[[], None]:
        """Make the folder, keep other runs out if it can be locked, and return what lets them in again."""

    @contextmanager
    def doing(self, action: str) -> Iterator[None]:
        """Turn the system's errors into ours."""
        try:
            yield
        except OSError as error:
            raise CheckpointError(self.failure(action, error)) from error

    @contextmanager
    def writing(self, number: int) -> Iterator[None]:
        """Like `doing`, for a part of a checkpoint."""
        try:
            yield
        except OSError as error:
            failure = self.failure(f"write checkpoint {number} to", error)
            raise CheckpointError(f"{failure} Earlier checkpoints are whole: mend that, and run again.") from error

    def failure(self, action: str, error: OSError) -> str:
        return f'Cannot {action} "{self.label}": {str(error.strerror or error).rstrip(".")}.'

    def _in_use(self) -> CheckpointError:
        return CheckpointError(
            f'The checkpoint store "{self.label}" is in use by another run. Stop that run first, or give each job a '
            "folder of its own."
        )


class LocalStorage(Storage):
    """A folder on a local or mounted file system, which is locked with `flock`."""

    def __init__(self, folder: str) -> None:
        self.label = folder
        self._folder = os.path.abspath(os.path.expanduser(folder))

    def put(self, name: str, chunks: Sequence[Data]) -> None:
        path = os.path.join(self._folder, name)
        with open(path + TEMPORARY, "wb", opener=_open_private) as file:
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        os.replace(path + TEMPORARY, path)
        sync_folder(self._folder)

    def get(self, name: str, offset: int = 0, length: int | None = None) -> pa.Buffer:
        with open(os.path.join(self._folder, name), "rb") as file:
            left = max(0, os.fstat(file.fileno()).st_size - offset)
            buffer = pa.allocate_buffer(left if length is None else min(left, length))
            file.seek(offset)
            return buffer.slice(0, file.readinto(buffer))

    def list(self) -> Sequence[str]:
        try:
            with os.scandir(self._folder) as entries:
                return [entry.name for entry in entries if not entry.is_dir(follow_symlinks=False)]
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            raise self._not_a_folder() from None

    def entries(self) -> Sequence[str]:
        return [*self.list(), *(os.listdir(self._folder) if self.exists() else ())]

    def exists(self) -> bool:
        return os.path.lexists(self._folder)

    def beside(self, suffix: str) -> "LocalStorage":
        """Return a hidden folder next to this one, which can be renamed to it."""
        parent, name = os.path.split(self._folder)
        return LocalStorage(os.path.join(parent, f".{name}.{suffix}"))

    def rename_to(self, target: "LocalStorage") -> None:
        """This fails if the target has anything in it."""
        os.rename(self._folder, target._folder)
        sync_folder(os.path.dirname(target._folder))

    def remove(self) -> None:
        """Remove the folder, which is empty or missing."""
        with suppress(FileNotFoundError):
            os.rmdir(self._folder)

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(self._folder, name))

    def create(self) -> None:
        """Make the folder if it is missing, for its owner alone. Folders above it may hold outputs for others."""
        try:
            _make_folder(self._folder, 0o700)
        except (FileExistsError, NotADirectoryError):
            raise self._not_a_folder() from None

    def lock(self) -> Callable[[], None]:
        self.create()
        file = open(os.path.join(self._folder, LOCK), "ab", opener=_open_private)  # noqa: SIM115
        try:
            self._wait_for_lock(file.fileno())
        except BaseException:
            file.close()
            raise

        def unlock() -> None:
            with file:
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if a user's code has forked.

        return unlock

    def _wait_for_lock(self, descriptor: int) -> None:
        backoff = Backoff(_LOCK_WAIT_US)
        while True:
            try:
                return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not backoff.may_retry():
                    raise self._in_use() from None
            time.sleep(backoff.wait_seconds)

    def _not_a_folder(self) -> CheckpointError:
        return CheckpointError(f'Checkpoints need a folder, and "{self.label}" is a file, or lies under one.')


def _open_private(path: str, flags: int) -> int:
    """State holds users' rows, so its files are private even in a folder that is not."""
    return os.open(path, flags, 0o600)


def _make_folder(folder: str, mode: int = 0o777) -> None:
    if not os.path.isdir(folder):
        parent = os.path.dirname(folder)
        _make_folder(parent)
        os.makedirs(folder, mode, exist_ok=True)
        sync_folder(parent)


class RemoteStorage(Storage):
    """A folder in an object store, such as S3."""

    def __init__(self, uri: str) -> None:
        try:
            address = StoreAddress(uri)
        except ValueError as error:
            raise CheckpointError(f"The checkpoint store's {error}") from None
        self.label = address.label
        with self.doing("keep checkpoints in"):
            self._store = ObjectStore(address, "Cannot {action} the checkpoint store")

    def put(self, name: str, chunks: Sequence[Data]) -> None:
        self._store.put(f"{self._store.root}/{name}", chunks)

    def get(self, name: str, offset: int = 0, length: int | None = None) -> pa.Buffer:
        return self._store.get(f"{self._store.root}/{name}", offset, length)

    def list(self) -> Sequence[str]:
        return [info.base_name for info in self._store.list(self._store.root) if info.is_file]

    def delete(self, name: str) -> None:
        self._store.delete(f"{self._store.root}/{name}")

    def entries(self) -> Sequence[str]:
        return [info.base_name for info in self._store.list(self._store.root)]

    def aging(self) -> Collection[str]:
        oldest = time.time() - _RENEW_AFTER_SECONDS
        files = self._store.list(self._store.root)
        return {info.base_name for info in files if info.mtime and info.mtime.timestamp() < oldest}

    def create(self) -> None:
        if self._store.is_file(self._store.root):
            raise CheckpointError(f'Checkpoints need a folder, and "{self.label}" is a file.')
        self._store.create_root()

    def lock(self) -> Callable[[], None]:
        """An object store has no locks: the run's fence is all that keeps two runs apart."""
        self.create()
        return lambda: None


class MemoryStorage(Storage):
    """A folder in memory, for tests. It outlives the stores that are opened on it, as a disk outlives processes."""

    label = "memory"

    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}
        self.before: Callable[[str, str], None] | None = None
        """Called with "put" or "delete" and a name, ahead of each change. What it raises stops the change."""
        self._holder: object | None = None
        self._mutex = threading.Lock()

    def put(self, name: str, chunks: Sequence[Data]) -> None:
        if self.before is not None:
            self.before("put", name)
        self.files[name] = b"".join(chunks)

    def get(self, name: str, offset: int = 0, length: int | None = None) -> pa.Buffer:
        data = self.files.get(name)
        if data is None:
            raise FileNotFoundError(name)
        return pa.py_buffer(data[offset : None if length is None else offset + length])

    def list(self) -> Sequence[str]:
        return tuple(self.files)

    def delete(self, name: str) -> None:
        if self.before is not None:
            self.before("delete", name)
        self.files.pop(name, None)

    def lock(self) -> Callable[[], None]:
        with self._mutex:
            if self._holder is not None:
                raise self._in_use()
            holder = self._holder = object()

        def unlock() -> None:
            with self._mutex:
                if self._holder is holder:
                    self._holder = None

        return unlock

    def break_lock(self) -> None:
        """What the death of a process does."""
        self._holder = None


def absolute(location: str | os.PathLike[str]) -> str:
    """Return a location that means the same in a process with another working directory."""
    storage = find_storage(location)
    return storage._folder if isinstance(storage, LocalStorage) else os.fspath(location)


def find_storage(location: str | os.PathLike[str] | Storage) -> Storage:
    """Return the storage that a user's `checkpoint=` names. Nothing is created."""
    if isinstance(location, Storage):
        return location
    text = os.fspath(location)
    scheme = _SCHEME.match(text)
    if not text or "\0" in text:
        raise CheckpointError("A checkpoint store must be a folder, or a URI such as s3://bucket/folder.")
    if scheme is None:
        return LocalStorage(text)
    if scheme[1].lower() == "file":
        path = re.fullmatch(r"(?://(?:localhost)?|(?!//))(/.*)", text[len("file:") :])
        if path is None:
            raise CheckpointError("A file:// URI must have a whole path and no host, as in file:///data/checkpoints.")
        return LocalStorage(unquote(path[1]))
    if not text.startswith("/", scheme.end()):
        raise CheckpointError(
            f"The checkpoint store's URI must start with {scheme[1]}://. Give it as a string: a Path drops a slash."
        )
    return RemoteStorage(text)
