"""The one wrapper of `pyarrow.fs`, for checkpoints and files. No message here repeats a URI's secrets."""

import contextlib
import errno
import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar
from urllib.parse import unquote

import pyarrow as pa

from streamgpu.core.errors import TransientError
from streamgpu.core.masking import mask_values

_T = TypeVar("_T")
_PERMANENT_CODES = (errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENOTDIR, errno.ENOENT)
# Arrow gives most of a service's answers only as text.
_PERMANENT = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|NO_SUCH_BUCKET|PERMISSION_DENIED|UNAUTHENTICATED"
    r"|InvalidBucketName|PermanentRedirect|QuotaExceeded|StorageFull|AuthenticationFailed|Authorization\w*(Fail|Mis|Mal)"
    r"|ContainerNotFound|HTTP status (301|401|403|507)"
)
_WITHOUT_FOLDERS = ("s3", "gcs")
_UNSENT_BYTES = 32 << 20
"""Arrow queues what is written to S3 with no limit, so an upload waits for the store after this many bytes."""
_SHORTEST_SECRET = 4
_PLAIN_OPTIONS = ("region", "scheme", "endpoint_override", "allow_bucket_creation")


class StoreAddress:
    """An object store's URI, which may have secrets in it."""

    def __init__(self, uri: str) -> None:
        """Raise ValueError, with the end of a sentence, if its secrets cannot be told from the rest."""
        scheme, rest = uri.split("://", 1)
        user, _, place = rest.rpartition("@")
        if "?" in user or "#" in user or (":" in user and "/" in user):
            raise ValueError(
                f"{scheme}:// URI cannot be read. In a key or an option, write / as %2F, ? as %3F, # as %23 and "
                "@ as %40."
            )
        place, _, query = place.partition("?")
        self.uri = uri
        self.label = f"{scheme}://{place}"
        """Safe to show."""
        options = [option.partition("=") for option in query.split("&")]
        hidden = [query, *user.split(":", 1), *(value for name, _, value in options if name not in _PLAIN_OPTIONS)]
        self._secrets = {form for text in hidden for form in (text, unquote(text)) if len(form) >= _SHORTEST_SECRET}

    def reason(self, error: Exception) -> str:
        """Return what Arrow said, less the secrets."""
        if "Cannot parse URI" in str(error):  # Its account of bad syntax quotes a character, which may be a secret's.
            return "it is not a valid URI"
        return mask_values(str(error).replace(self.uri, self.label), self._secrets).rstrip(". \n")


class ObjectStore:
    """A connection to the object store at an address, whose folder is `root`. Paths start with `root`.

    A transient fault is a TransientError whose message starts with `failure`, such as "Cannot {action} the store".
    Any other fault is an OSError. Nothing is retried here.
    """

    def __init__(self, address: StoreAddress, failure: str) -> None:
        import pyarrow.fs  # It loads the clients of every cloud, which takes a while.

        self._address, self._failure, self._selector = address, failure, pyarrow.fs.FileSelector
        self._system, root = self._call("reach", lambda: pyarrow.fs.FileSystem.from_uri(address.uri))
        self.root: str = root.rstrip("/")

    def put(self, path: str, chunks: Iterable[bytes | memoryview] = ()) -> None:
        """On some stores the file is there, empty or cut short, until this returns, and for good if it fails."""

        def upload() -> None:
            with self._system.open_output_stream(path, compression=None) as stream:
                unsent = 0
                for chunk in chunks:
                    if unsent >= _UNSENT_BYTES:
                        stream.flush()
                        unsent = 0
                    unsent += stream.write(chunk)

        self._call("write to", upload)

    def get(self, path: str, offset: int, length: int | None) -> pa.Buffer:
        def download() -> pa.Buffer:
            with self._system.open_input_file(path) as file:
                if (left := file.size() - offset) <= 0:
                    return pa.py_buffer(b"")
                file.seek(offset)
                return file.read_buffer(left if length is None else min(left, length))

        return self._call("read", download)

    def open(self, path: str) -> pa.NativeFile:
        """Return the file for a reader of Arrow's, whose own faults are then OSErrors."""
        return self._call("read", lambda: self._system.open_input_file(path))

    def info(self, path: str) -> Any:
        """Return Arrow's `FileInfo`, also for a path at which there is nothing."""
        return self._call("reach", lambda: self._system.get_file_info(path))

    def list(self, folder: str, *, recursive: bool = False) -> list[Any]:
        """Return Arrow's `FileInfo` for each entry, and none if there is no folder."""
        selector = self._selector(folder, recursive=recursive, allow_not_found=True)
        return list(self._call("read", lambda: self._system.get_file_info(selector)))

    def is_file(self, path: str) -> bool:
        return bool(self.info(path).is_file)

    def move(self, source: str, target: str) -> None:
        self._call("write to", lambda: self._system.move(source, target))

    def delete(self, path: str, *, folder: bool = False) -> None:
        """The file, or the folder, need not exist."""
        with contextlib.suppress(FileNotFoundError):
            self._call("write to", lambda: self._system.delete_dir(path) if folder else self._system.delete_file(path))

    def create_root(self) -> None:
        if self._system.type_name not in _WITHOUT_FOLDERS:
            self._call("reach", lambda: self._system.create_dir(self.root))

    def _call(self, action: str, request: Callable[[], _T]) -> _T:
        try:
            return request()
        except (OSError, ValueError, NotImplementedError, ImportError) as error:
            reason = self._address.reason(error)
            failure: Exception = OSError(getattr(error, "errno", None), reason)
            if isinstance(error, OSError) and error.errno not in _PERMANENT_CODES and not _PERMANENT.search(str(error)):
                failure = TransientError(f'{self._failure.format(action=action)} "{self._address.label}": {reason}.')
        raise failure  # Outside the handler, since Arrow's error may quote the URI.
