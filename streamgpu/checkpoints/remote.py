"""A folder in an object store, through `pyarrow.fs`. No message here repeats a URI's secrets."""

import errno
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.fs

from streamgpu.checkpoints.storage import Data, Storage
from streamgpu.core.errors import CheckpointError, TransientError

_WITHOUT_FOLDERS = ("s3", "gcs")
_LASTING_CODES = (errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.ENOTDIR, errno.ENOENT)
# Arrow gives most of a service's answers only as text.
_LASTING = re.compile(
    r"ACCESS_DENIED|INVALID_ACCESS_KEY_ID|SIGNATURE_DOES_NOT_MATCH|NO_SUCH_BUCKET|PERMISSION_DENIED|UNAUTHENTICATED"
    r"|InvalidBucketName|PermanentRedirect|QuotaExceeded|StorageFull|AuthenticationFailed|Authorization\w*(Fail|Mis|Mal)"
    r"|ContainerNotFound|HTTP status (301|401|403|507)"
)
_SHORTEST_SECRET = 4
_PLAIN_OPTIONS = ("region", "scheme", "endpoint_override", "allow_bucket_creation")


class RemoteStorage(Storage):
    def __init__(self, uri: str) -> None:
        scheme, rest = uri.split("://", 1)
        user, _, place = rest.rpartition("@")
        if "?" in user or "#" in user or (":" in user and "/" in user):
            raise CheckpointError(
                f"The checkpoint store's {scheme}:// URI cannot be read. In a key or an option, write / as %2F, "
                "? as %3F, # as %23 and @ as %40."
            )
        place, _, query = place.partition("?")
        self.label = f"{scheme}://{place}"
        options = [option.partition("=") for option in query.split("&")]
        hidden = [query, *user.split(":", 1), *(value for name, _, value in options if name not in _PLAIN_OPTIONS)]
        forms = {form for text in hidden for form in (text, unquote(text)) if len(form) >= _SHORTEST_SECRET}
        self._secrets = [uri, *sorted(forms, key=len, reverse=True)]
        try:
            with self._faults("reach"):
                self._system, folder = pyarrow.fs.FileSystem.from_uri(uri)
        except (ValueError, NotImplementedError, ImportError) as error:
            # Arrow's account of bad syntax quotes a character, which may be a secret's.
            reason = "it is not a valid URI" if "Cannot parse URI" in str(error) else self._hide(error)
            raise CheckpointError(f'Cannot keep checkpoints in "{self.label}": {reason}.') from None
        self._folder = folder.rstrip("/")

    def put(self, name: str, chunks: Sequence[Data]) -> None:
        with self._faults("write to"), self._system.open_output_stream(self._path(name), compression=None) as file:
            for chunk in chunks:
                file.write(chunk)

    def get(self, name: str, offset: int = 0, length: int | None = None) -> pa.Buffer:
        with self._faults("read"), self._system.open_input_file(self._path(name)) as file:
            left = file.size() - offset
            if left <= 0:
                return pa.py_buffer(b"")
            file.seek(offset)
            return file.read_buffer(left if length is None else min(left, length))

    def list(self) -> Sequence[str]:
        with self._faults("read"):
            found = self._system.get_file_info(pyarrow.fs.FileSelector(self._folder, allow_not_found=True))
        return [info.base_name for info in found if info.is_file]

    def delete(self, name: str) -> None:
        try:
            with self._faults("write to"):
                self._system.delete_file(self._path(name))
        except FileNotFoundError:
            return

    def lock(self) -> Callable[[], None]:
        """There are no locks here: the store's fence is all that keeps two runs apart."""
        with self._faults("reach"):
            if self._system.get_file_info(self._folder).is_file:
                raise CheckpointError(f'Checkpoints need a folder, and "{self.label}" is a file.')
            if self._system.type_name not in _WITHOUT_FOLDERS:
                self._system.create_dir(self._folder)
        return lambda: None

    def _path(self, name: str) -> str:
        return f"{self._folder}/{name}"

    @contextmanager
    def _faults(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = self._hide(error)
            if error.errno in _LASTING_CODES or _LASTING.search(str(error)):
                raise OSError(error.errno, reason) from None
            raise TransientError(f'Cannot {action} the checkpoint store "{self.label}": {reason}.') from None

    def _hide(self, error: Exception) -> str:
        text = str(error).replace(self._secrets[0], self.label)
        for secret in self._secrets[1:]:
            text = text.replace(secret, "***")
        return text.rstrip(". \n")
