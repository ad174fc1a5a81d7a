"""What has become of the files that were read whole or in part, and are no longer among the inputs."""

import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from streamgpu.connectors.files.content import File
from streamgpu.connectors.files.marks import Mark
from streamgpu.connectors.files.paths import is_within, status_of
from streamgpu.core.errors import ConnectorError

Entry = dict[str, Any]
"""Where a `FilePartition` stands in one file."""

_log = logging.getLogger("streamgpu")


def has_rows(entry: Entry) -> bool:
    """Whether more than a header has been read. Only a CSV file's entry has a line."""
    at = entry["at"]
    if "line" in at:
        return bool(at["line"] + ("unended" in at) > at.get("first_line", 2))
    return bool(at.get("row") or at.get("offset"))


def find_moves(
    left: Mapping[str, Entry], new: Mapping[str, str], patterns: Sequence[str], *, may_refuse: bool
) -> dict[str, str]:
    """Return the old name of each of the `new` files that is surely one of those that have `left`.

    Content is no proof, since two files may have the same rows. One that is only alike gets a warning or an error.
    """
    left = {name: entry for name, entry in left.items() if has_rows(entry)}
    if not left:
        return {}
    suspects: dict[object, list[str]] = defaultdict(list)
    for name, entry in left.items():
        suspects[entry["inode"]].append(name)
        suspects[os.path.basename(name), entry["modified_ns"]].append(name)
    moves: dict[str, str] = {}
    others: dict[str, File] = {}
    for name, path in new.items():
        if status_of(path) is None:
            continue
        file = File(path)
        olds = [*suspects[file.inode], *suspects[os.path.basename(name), file.modified_ns]]
        if old := next((old for old in olds if old in left and _is_same(old, left[old], name, file)), None):
            moves[name] = old
            del left[old]
        else:
            others[name] = file
    _tell_of_likenesses(left, others, patterns, may_refuse)
    return moves


def _is_same(old: str, entry: Entry, name: str, file: File) -> bool:
    """An inode is used again and times are coarse, so two of inode, time and name must agree, as well as content."""
    mark, same_inode = Mark(*entry["mark"]), file.inode == entry["inode"]
    same_name = os.path.basename(old) == os.path.basename(name)
    if file.modified_ns == entry["modified_ns"]:
        return (same_inode or same_name) and mark.fits(file)
    return same_inode and same_name and file.size > mark.size and mark.fits(file)


def _tell_of_likenesses(
    left: Mapping[str, Entry], new: Mapping[str, File], patterns: Sequence[str], may_refuse: bool
) -> None:
    suspects: dict[object, dict[Mark, str]] = defaultdict(dict)
    for old, entry in left.items():
        mark = Mark(*entry["mark"])
        for key in (mark.size, entry["inode"], os.path.basename(old)):
            suspects[key][mark] = old
    for name, file in new.items():
        base = os.path.basename(name)
        olds = suspects[file.size] | suspects[file.inode] | suspects[base]
        marks = (Mark.of(file, size) for size in {mark.size for mark in olds} if size <= file.size)
        if (alike := next((olds[mark] for mark in marks if mark in olds), None)) is None:
            continue
        if may_refuse and os.path.basename(alike) == base and not is_within(alike, patterns):
            raise ConnectorError(
                f'Cannot resume: "{file.path}" has the name and the rows of "{alike}", which was read, but another '
                "modification time. If it is that file, put it back, or bring it here with its time (mv, cp -p). If it "
                "is new data, give it another name."
            )
        warn_of_likeness(file.path, alike)


def warn_of_likeness(path: str, old: str) -> None:
    _log.warning(
        '"%s" starts with all that was read from "%s", but nothing shows that it is the same file. It is read as a '
        "new one, so if it is a copy its rows are repeated.",
        *(path, old),
    )
