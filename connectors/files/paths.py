"""Turns what the user names into a list of files, and finds their format."""

import errno
import functools
import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from streamgpu.connectors.files.rotation import unstamped
from streamgpu.core.errors import ConnectorError, suggest
from streamgpu.core.location import Location, mistake
from streamgpu.core.paths import LocalPath

Files = Mapping[str, os.stat_result]
Signature = tuple[int, int, int]
"""Differs if a file has been written to or replaced."""

FORMATS = ("json", "csv", "parquet")
_BY_EXTENSION = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
}
_PASSED_OVER = (".", "_")
_WILDCARD = re.compile(r"[*?[]")
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+(?=://)")


def local_path(path: Any, what: str, takes: str = "a local path") -> str:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise mistake(f"{what} must be a path, as a str or a PathLike, not {path!r}.")
    if url := _URL.match(text):
        raise mistake(f"{what} must be {takes}, not a {url[0]}:// address.")
    return LocalPath(os.path.expanduser(text))


def absolute_pattern(pattern: str) -> str:
    """The working directory is no glob, whatever is in its name."""
    if os.path.isabs(pattern):
        return pattern
    is_glob = _WILDCARD.search(pattern) and not os.path.lexists(pattern)
    return os.path.join(glob.escape(os.getcwd()) if is_glob else os.getcwd(), pattern)


def check_format(format: Any) -> None:
    if format not in FORMATS:
        raise mistake(
            f'format={format!r} is not known. {suggest(str(format), FORMATS)}Give "json" (lines), "csv" or "parquet".'
        )


def list_files(patterns: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Return each file once, in name order, and the patterns that match none.

    A file's real path, which is the same in every run, leads to its path as the user spelt its start.
    """
    found: dict[str, str] = {}
    unmatched = []
    real_folder = functools.cache(os.path.realpath)
    for pattern in patterns:
        with reading(pattern):
            files = sorted(_expand(pattern))
        if not files:
            unmatched.append(pattern)
        for file in files:
            folder, name = os.path.split(file)
            real = os.path.realpath(file) if os.path.islink(file) else os.path.join(real_folder(folder), name)
            found.setdefault(real, file)
    return dict(sorted(found.items(), key=lambda item: os.path.abspath(item[1]))), unmatched


def nothing_at(pattern: str) -> str:
    why = "no file matches it" if _WILDCARD.search(pattern) else os.strerror(errno.ENOENT)
    return f'Cannot read "{pattern}": {"the folder has no files" if os.path.isdir(pattern) else why}.'


def format_by_extension(path: str) -> str | None:
    return _BY_EXTENSION.get(os.path.splitext(unstamped(path.lower()))[1])


def common_format(files: Sequence[str], where: Location) -> str:
    examples: dict[str, str] = {}
    for file in files:
        format = format_by_extension(file)
        if format is None:
            raise mistake(
                f'The format of "{file}" cannot be told from its name. Give format="json", "csv" or "parquet", or a '
                f"path or glob that matches only {', '.join(_BY_EXTENSION)} files.",
                where,
            )
        examples.setdefault(format, file)
    if len(examples) > 1:
        mixed = ", ".join(f'"{file}" is {format}' for format, file in examples.items())
        raise mistake(f"A FileSpout reads one format, but {mixed}. Use a glob, and a spout for each.", where)
    return next(iter(examples))


@contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConnectorError(f'Cannot read "{error.filename or path}": {error.strerror or error}.') from error


def status_of(path: str, *, follow_links: bool = True) -> os.stat_result | None:
    """Return None if there is no such file."""
    try:
        return os.stat(path, follow_symlinks=follow_links)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConnectorError(f'Cannot read "{path}": {error.strerror or error}.') from error


def files_in(folder: str, prefix: str = "") -> Files:
    """Return the folder's own files whose names start with `prefix`. Links are not among them."""
    try:
        paths = [os.path.join(folder, name) for name in os.listdir(folder) if name.startswith(prefix)]
    except (FileNotFoundError, NotADirectoryError):
        return {}
    found = {path: status_of(path, follow_links=False) for path in paths}
    return {path: status for path, status in found.items() if status and stat.S_ISREG(status.st_mode)}


def is_away(path: str, device: int | None) -> bool:
    """Whether the folder of a file that was on `device` is missing, or is the empty place where it was mounted."""
    folder = os.path.dirname(path)
    status = status_of(folder)
    if status is None or not stat.S_ISDIR(status.st_mode):
        return True
    with reading(folder):
        return device is not None and status.st_dev != device and not os.listdir(folder)


def is_within(path: str, patterns: Iterable[str]) -> bool:
    """Whether a real path is at or under the part of some pattern that has no wildcard."""
    for pattern in patterns:
        wildcard = None if os.path.lexists(pattern) else _WILDCARD.search(pattern)
        root = os.path.realpath(os.path.dirname(pattern[: wildcard.start()]) if wildcard else pattern)
        if os.path.commonpath([root, path]) == root:
            return True
    return False


def signature(status: os.stat_result) -> Signature:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _expand(pattern: str) -> Iterator[str]:
    # A name that exists is taken as it is, even if it has brackets.
    wildcard = _WILDCARD.search(pattern)
    if wildcard is None or os.path.lexists(pattern):
        yield from _files_at(pattern)
        return
    fixed = pattern.rfind(os.sep, 0, wildcard.start()) + 1
    asked_for = tuple(mark for mark in _PASSED_OVER if os.sep + mark in os.sep + pattern[fixed:])
    for match in glob.glob(pattern, recursive=True):
        parts = match[fixed:].split(os.sep)
        if not any(part.startswith(_PASSED_OVER) and not part.startswith(asked_for) for part in parts):
            yield from _files_at(match)


def _files_at(path: str, parents: tuple[tuple[int, int], ...] = ()) -> Iterator[str]:
    status = status_of(path)
    if status is None:
        if parents and os.path.islink(path):
            raise ConnectorError(f'Cannot read "{path}": it is a link to a file that does not exist.')
        return
    identity = status.st_dev, status.st_ino
    if stat.S_ISREG(status.st_mode):
        yield path
    elif not stat.S_ISDIR(status.st_mode):
        raise ConnectorError(f'Cannot read "{path}": it is a pipe or a device. Save its content to a file first.')
    elif identity not in parents:  # A link may lead back up.
        try:
            names = os.listdir(path)
        except FileNotFoundError:  # It has just been removed.
            return
        for name in names:
            if not name.startswith(_PASSED_OVER):
                yield from _files_at(os.path.join(path, name), (*parents, identity))
