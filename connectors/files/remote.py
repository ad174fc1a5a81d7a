"""Files in an object store, or anywhere else that `pyarrow.fs` opens by URI."""

import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import pyarrow as pa

from streamgpu.connectors.files.content import File
from streamgpu.connectors.files.paths import matches, status_of
from streamgpu.connectors.files.prefix_digest import AppendOnlyFile, PrefixDigest
from streamgpu.core.errors import ConnectorError
from streamgpu.core.location import mistake
from streamgpu.core.object_store import ObjectStore, StoreAddress
from streamgpu.core.retry import retrying

_T = TypeVar("_T")
_HEAD_BYTES = 64 << 10
_MOST_AHEAD_BYTES = 4 << 20
_REQUESTS_AT_ONCE = 8
_FIRST_WILDCARD = re.compile(r"/[^/]*[*[]")


class StorePattern:
    """A URI that names an object, a folder or a glob. It is shown without its secrets, and connects on first use."""

    def __init__(self, uri: str, retry_us: int) -> None:
        try:
            self.label = StoreAddress(uri).label
        except ValueError as error:
            raise mistake(f"path: the {error}") from None
        scheme, _, place = self.label.partition("://")
        wildcard = _FIRST_WILDCARD.search(place)
        fixed = place[: wildcard.start()] if wildcard else place
        self._glob = unquote(place[len(fixed) :])
        self.root_label = f"{scheme}://{unquote(fixed).rstrip('/')}"
        user, at, rest = uri.partition("://")[2].rpartition("@")
        self._address = StoreAddress(f"{scheme}://{user}{at}{quote(fixed, safe='/%:=')}{rest[len(place) :]}")
        self._retry_us = retry_us
        self._store: ObjectStore | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_store": None}

    def list(self) -> list["ObjectPath"]:
        def find(store: ObjectStore) -> list[ObjectPath]:
            if not self._glob and (info := store.info(store.root)).is_file:
                return [ObjectPath(self.root_label, self, info)]
            found = {info.path[len(store.root) :]: info for info in store.list(store.root, recursive=True)}
            taken = (name for name, info in found.items() if info.is_file and matches(name.split("/")[1:], self._glob))
            return [ObjectPath(self.root_label + name, self, found[name]) for name in taken]

        return self.request(self.label, find)

    def request(self, shown: str, call: Callable[[ObjectStore], _T]) -> _T:
        def attempt() -> _T:
            self._store = self._store or ObjectStore(self._address, "Cannot read")
            return call(self._store)

        try:
            return retrying(attempt, self._retry_us)
        except OSError as error:
            raise ConnectorError(f'Cannot read "{shown}": {error.strerror}.') from None


class ObjectPath(str):
    """An object's URI, with no secrets. It carries the way to the object, and what the listing said of it."""

    pattern: StorePattern
    key: str
    size: int
    modified_ns: int

    def __new__(cls, uri: str, pattern: StorePattern, info: Any) -> "ObjectPath":
        self = super().__new__(cls, uri)
        self.pattern, self.key, self.size, self.modified_ns = pattern, info.path, info.size, _whole_seconds(info)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def has_beside(self, levels: int, name: str) -> bool:
        """Whether the folder that is so many levels above it has a folder of this name."""
        key = f"{self.key.rsplit('/', levels)[0]}/{name}"
        return bool(self.pattern.request(self, lambda store: store.list(key)))


class RemoteFile(File):
    """An object as it was listed. An object is only ever replaced whole, which each request checks for.

    A request takes far longer than its bytes do, so reads that go on in order fetch more and more ahead.
    """

    reads_anywhere = False
    inode = device = 0

    def __init__(self, path: ObjectPath) -> None:
        self.path = self._object = path
        self.size, self.modified_ns = path.size, path.modified_ns
        self._window: tuple[int, pa.Buffer] = 0, pa.py_buffer(b"")
        self._mark: PrefixDigest | None = None

    def read_into(self, buffer: Any, offset: int, count: int) -> None:
        start, held = self._window
        if not (start <= offset and offset + count <= start + held.size):
            goes_on = start <= offset <= start + held.size
            kept = held[offset - start :] if goes_on else held[:0]
            ahead = min(max(_HEAD_BYTES, 4 * held.size * goes_on), _MOST_AHEAD_BYTES)
            fetched = self._fetch(offset + kept.size, max(count - kept.size, ahead))
            start, held = self._window = offset, pa.py_buffer(b"".join((kept, fetched))) if kept.size else fetched
        memoryview(buffer).cast("B")[:count] = memoryview(held).cast("B")[offset - start : offset - start + count]

    def open_arrow(self) -> pa.NativeFile:
        return self._object.pattern.request(self.path, lambda store: store.open(self._object.key))

    def check_unchanged(self) -> None:
        info = self._object.pattern.request(self.path, lambda store: store.info(self._object.key))
        if not info.is_file or (info.size, _whole_seconds(info)) != (self.size, self.modified_ns):
            raise ConnectorError(f'"{self.path}" was replaced or removed while it was being read.')

    def mark(self, size: int) -> PrefixDigest:
        """Return a digest of its start, whatever has been read. Its size and time stand for the rest."""
        self._mark = self._mark or PrefixDigest.of_bytes(bytes(self.read(0, _HEAD_BYTES)))
        return self._mark

    def _fetch(self, offset: int, count: int) -> pa.Buffer:
        data = self._object.pattern.request(self.path, lambda store: store.get(self._object.key, offset, count))
        self.check_unchanged()
        return data


def _whole_seconds(info: Any) -> int:
    """S3's listings have finer times than its other answers."""
    return int((info.mtime_ns or 0) // 10**9 * 10**9)


def list_objects(patterns: Iterable[StorePattern]) -> tuple[dict[str, str], list[str]]:
    """Like `list_files`. An object's URI is its real path."""
    found = {pattern.label: pattern.list() for pattern in patterns}
    paths = sorted(path for listed in found.values() for path in listed)
    return {str(path): path for path in paths}, [label for label, listed in found.items() if not listed]


def exists(path: str) -> bool:
    """An object counts as there if it was listed."""
    return isinstance(path, ObjectPath) or status_of(path) is not None


def open_file(path: str) -> File:
    return RemoteFile(path) if isinstance(path, ObjectPath) else File(path)


def open_guarded(path: str) -> AppendOnlyFile | RemoteFile:
    """Return a file whose reads fail if what was read has been changed."""
    return RemoteFile(path) if isinstance(path, ObjectPath) else AppendOnlyFile(path)


def look_at_each(look: Callable[[File], _T], paths: Sequence[str]) -> list[_T]:
    """Return what `look` makes of each file. Objects are fetched several at once."""
    if not any(isinstance(path, ObjectPath) for path in paths):
        return [look(File(path)) for path in paths]
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(lambda path: look(open_file(path)), paths))
