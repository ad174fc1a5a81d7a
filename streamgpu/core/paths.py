"""Paths that must mean the same in another process, or after a power cut."""

import os


class LocalPath(str):
    """A path that a built-in step was given. Shipped to a cluster, a relative one is joined to the client's folder."""

    __slots__ = ()


def sync_folder(folder: str) -> None:
    """A file's own fsync does not make its name durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
