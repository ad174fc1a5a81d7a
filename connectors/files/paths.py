"""Turns what the user names into a list of files."""

import errno
import fnmatch
import functools
import glob
import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from streamgpu.core.errors import ConnectorError
from streamgpu.core.location import mistake
from streamgpu.core.paths import LocalPath

Files = Mapping[str, os.stat_result]
Signature = tuple[int, int, int]
"""Differs if a file has been written to or replaced."""

_PASSED_OVER = (".", "_")
_WILDCARD = re.compile(r"[*?[]")
_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+(?=://)")


def is_uri(path: Any) -> bool:
    return isinstance(path, str) and _URL.match(path) is not None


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


@contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(path, error) from error


def unreadable(path: str, error: OSError) -> ConnectorError:
    return ConnectorError(f'Cannot read "{error.filename or path}": {error.strerror or error}.')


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
    return any(os.path.commonpath([root, path]) == root for root in map(fixed_part, patterns))


def fixed_part(pattern: str) -> str:
    """Return the real path of the part of a pattern that has no wildcard."""
    return os.path.realpath(_split(pattern)[0])


def would_list(pattern: str, folder: str, names: Sequence[str]) -> bool:
    """Whether `list_files` would find a file that is yet to be made in `folder`, under the subfolders in `names`.

    The last of `names` is the file's. Each other is `column=`, and stands for that column's folder with any value.
    """
    goal = os.path.join(os.path.realpath(folder), *names)
    to_be_made, path = {}, goal
    while (parent := os.path.dirname(path)) != path:
        to_be_made[parent], path = os.path.basename(path), parent
    fixed, rest = _split(pattern)
    asked_for = _asked_for(rest)
    seen = set()

    def reaches(path: str, parts: tuple[str, ...]) -> bool:
        """Whether the rest of the pattern leads from a real path to the goal."""
        if path == goal:
            return set(parts) <= {"**"}
        if (path, parts) in seen:  # A link may lead back up.
            return False
        seen.add((path, parts))
        coming = [to_be_made[path]] if path in to_be_made else []
        if parts and parts[0] == "**" and reaches(path, parts[1:]):
            return True
        if not parts:  # A folder is read whole.
            found = [name for name in (*coming, *_folders_in(path)) if not name.startswith(_PASSED_OVER)]
        elif coming and coming[0] in names[:-1] and parts[0].startswith(coming[0]):
            found = coming
        elif _WILDCARD.search(parts[0]):
            found = [
                name for name in fnmatch.filter([*coming, *_folders_in(path)], parts[0]) if _is_taken(name, asked_for)
            ]
        else:
            found = [parts[0]]
        after = parts if parts[:1] == ("**",) else parts[1:]
        return any(reaches(os.path.realpath(os.path.join(path, name)), after) for name in found)

    # The fixed part too may name a partition's folder, as in lake/day=1/.
    start = glob.escape(os.path.realpath(fixed)).split(os.sep)
    return reaches(os.sep, tuple(filter(None, [*start, *rest.split(os.sep)])))


def matches(names: Sequence[str], pattern: str) -> bool:
    """Whether a glob takes the file that these folders and name lead to. An empty glob is the folder they are in."""

    def fits(names: Sequence[str], parts: Sequence[str]) -> bool:
        if not parts:  # A folder is read whole.
            return not any(name.startswith(_PASSED_OVER) for name in names)
        if parts[0] == "**" and fits(names, parts[1:]):
            return True
        if not (names and fnmatch.fnmatchcase(names[0], parts[0]) and _is_taken(names[0], _asked_for(pattern))):
            return False
        return fits(names[1:], parts if parts[0] == "**" else parts[1:])

    return fits(names, [part for part in pattern.split("/") if part])


def signature(status: os.stat_result) -> Signature:
    return status.st_ino, status.st_size, status.st_mtime_ns


def _expand(pattern: str) -> Iterator[str]:
    fixed, rest = _split(pattern)
    if not rest:
        yield from _files_at(pattern)
        return
    asked_for = _asked_for(rest)
    for match in glob.glob(pattern, recursive=True):
        if all(_is_taken(part, asked_for) for part in match[len(fixed) :].split(os.sep)):
            yield from _files_at(match)


def _split(pattern: str) -> tuple[str, str]:
    """Return the folders before its first wildcard, and the rest. A name that exists is no glob, even with brackets."""
    wildcard = _WILDCARD.search(pattern)
    if wildcard is None or os.path.lexists(pattern):
        return pattern, ""
    fixed = pattern.rfind(os.sep, 0, wildcard.start()) + 1
    return pattern[:fixed], pattern[fixed:]


def _asked_for(rest: str) -> tuple[str, ...]:
    """Return the first characters of hidden names that a glob spells out."""
    return tuple(mark for mark in _PASSED_OVER if os.sep + mark in os.sep + rest)


def _is_taken(name: str, asked_for: tuple[str, ...]) -> bool:
    return not name.startswith(_PASSED_OVER) or name.startswith(asked_for)


def _folders_in(path: str) -> list[str]:
    """Links are among them, since one may lead to a folder that is yet to be made."""
    try:
        with os.scandir(path) as entries:
            return [entry.name for entry in entries if entry.is_symlink() or entry.is_dir()]
    except OSError:  # It is missing or is a file. If it cannot be read, the spout says so as it runs.
        return []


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
