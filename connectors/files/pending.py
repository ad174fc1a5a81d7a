"""The hidden folders in which a sink's files wait to be published.

Each run has its own, `.pending-<owner>-<token>`. The owner stands for the job and the sink, and is left out if there
are no checkpoints. They are folders since DuckDB's `*` matches hidden files.
"""

import contextlib
import errno
import hashlib
import os
import shutil
from collections.abc import Sequence

from streamgpu.core.bolt import Context
from streamgpu.core.errors import ConnectorError

UNPUBLISHED = ".pending"
"""Ends the name of a file that waits, since readers that go into hidden folders choose files by extension."""
_FENCED = ".fenced"


def pending_prefix(ctx: Context) -> str:
    if ctx.job_id is None:
        return ".pending-"
    owner = hashlib.sha256(ascii((ctx.job_id, ctx.name, ctx.task)).encode()).hexdigest()[:16]
    return f".pending-{owner}-"


def publish(folder: str, pending: str, names: Sequence[str]) -> None:
    """Move files into `folder`, unless that has been done."""
    for name in names:
        if os.path.exists(target := os.path.join(folder, name)):
            continue
        try:
            os.rename(os.path.join(folder, pending, name + UNPUBLISHED), target)
        except FileNotFoundError:
            # A prepared file leaves its folder only by being published. So a reader has taken this one away.
            if not os.path.isdir(os.path.join(folder, pending)):
                raise ConnectorError(
                    f'Cannot publish "{name}": it is not in "{folder}", and its folder "{pending}" is gone from there. '
                    "Either a later run of this job has taken over, or that folder was removed, or the sink's folder "
                    "was changed. If the file was published and moved away, make that folder, empty, and run again."
                ) from None
    sync_folder(folder)


def fence(folder: str, pending: str) -> None:
    """Remove an earlier run's folder. It is renamed first, so that a writer that is still alive loses it at once."""
    path = os.path.join(folder, pending)
    fenced = path.removesuffix(_FENCED) + _FENCED
    with contextlib.suppress(FileNotFoundError):
        os.rename(path, fenced)
        shutil.rmtree(fenced)


def remove_if_empty(path: str) -> None:
    try:
        os.rmdir(path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.ENOENT):
            raise


def sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
