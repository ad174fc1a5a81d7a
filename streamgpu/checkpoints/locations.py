"""Finds the storage that a user's `checkpoint=` names."""

import os
import re
from urllib.parse import unquote

from streamgpu.checkpoints.storage import LocalStorage, Storage
from streamgpu.core.errors import CheckpointError

Location = str | os.PathLike[str] | Storage

_SCHEME = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+):/")


def find_storage(location: Location) -> Storage:
    """It creates nothing."""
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
    from streamgpu.checkpoints.remote import RemoteStorage

    return RemoteStorage(text)
