"""Brings a checkpoint's positions up to date with the files that there are now, which may have moved or gone."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from streamgpu.connectors.files.content import File
from streamgpu.connectors.files.paths import is_away, is_uri, is_within, status_of
from streamgpu.connectors.files.prefix_digest import PrefixDigest
from streamgpu.connectors.files.remote import exists, open_file
from streamgpu.core.errors import DROP_SPOUT, ConnectorError
from streamgpu.core.spout import Standing

Entry = dict[str, Any]
"""A `FilePartition`'s position in one file."""

_log = logging.getLogger("streamgpu")

ALL_FILES = "files"
"""The one partition of an ordered spout."""
UNMATCHED = "nothing at "


def has_rows(entry: Entry) -> bool:
    """Whether more than a header has been read. Only a CSV file's entry has a line."""
    at = entry["at"]
    if "line" in at:
        return bool(at["line"] + ("unended" in at) > at.get("first_line", 2))
    return bool(at.get("row", at.get("offset")))


def find_moves(
    left: Mapping[str, Entry], new: Mapping[str, str], patterns: Sequence[str], *, may_refuse: bool
) -> dict[str, str]:
    """Return the old name of each of the `new` files that is surely one of those that have `left`.

    Content is no proof, since two files may have the same rows. A mere lookalike gets a warning or an error.
    """
    left = {name: entry for name, entry in left.items() if has_rows(entry) and not is_uri(name)}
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
    _report_lookalikes(left, others, patterns, may_refuse)
    return moves


def _is_same(old: str, entry: Entry, name: str, file: File) -> bool:
    """An inode is used again and times are coarse, so two of inode, time and name must agree, as well as content."""
    mark, same_inode = PrefixDigest(*entry["mark"]), file.inode == entry["inode"]
    same_name = os.path.basename(old) == os.path.basename(name)
    if file.modified_ns == entry["modified_ns"]:
        return (same_inode or same_name) and mark.fits(file)
    return same_inode and same_name and file.size > mark.size and mark.fits(file)


def _report_lookalikes(
    left: Mapping[str, Entry], new: Mapping[str, File], patterns: Sequence[str], may_refuse: bool
) -> None:
    suspects: dict[object, dict[PrefixDigest, str]] = defaultdict(dict)
    for old, entry in left.items():
        mark = PrefixDigest(*entry["mark"])
        for key in (mark.size, entry["inode"], os.path.basename(old)):
            suspects[key][mark] = old
    for name, file in new.items():
        base = os.path.basename(name)
        olds = suspects[file.size] | suspects[file.inode] | suspects[base]
        marks = (PrefixDigest.of(file, size) for size in {mark.size for mark in olds} if size <= file.size)
        if (alike := next((olds[mark] for mark in marks if mark in olds), None)) is None:
            continue
        if may_refuse and os.path.basename(alike) == base and not is_within(alike, patterns):
            raise ConnectorError(
                f'Cannot resume: "{file.path}" has the name and the rows of "{alike}", which was read, but another '
                "modification time. If it is that file, put it back, or bring it here with its time (mv, cp -p). If it "
                "is new data, give it another name."
            )
        warn_of_lookalike(file.path, alike)


def warn_of_lookalike(path: str, old: str) -> None:
    _log.warning(
        '"%s" starts with all that was read from "%s", but nothing shows that it is the same file. It is read as a '
        "new one, so if it is a copy its rows are repeated.",
        *(path, old),
    )


def check_mode(stored: Standing, *, ordered: bool, is_tail: Callable[[str], bool]) -> None:
    """Refuse options under which the partitions that have been read would have other names or positions."""
    for name, (position, _) in stored.items():
        if not position:
            continue
        if (name == ALL_FILES) != ordered:
            option = f"ordered={not ordered}"
        elif (followed := "modified" in position) != (not ordered and is_tail(name)):
            option = f"follow={followed}"
        else:
            continue
        raise ConnectorError(
            f"Cannot resume: the checkpoint was made with {option}, and with that changed the files would be read "
            f"again. Keep {option}, or {DROP_SPOUT}."
        )


def update_positions(stored: Standing, files: Mapping[str, str], patterns: Sequence[str], *, ordered: bool) -> Standing:
    """Return `stored` with moved files renamed and vanished files dropped. A followed name's partition is kept."""
    kept: Standing = {}
    entries: dict[str, Entry] = {}
    for name, (position, finished) in stored.items():
        if position and "modified" in position:
            kept[name] = position, finished
        elif position:
            entries |= position
        elif name.startswith(UNMATCHED):
            if position is None:  # The first run has yet to complain of it.
                kept[name] = position, finished
        elif not (name in files or name == ALL_FILES or finished):
            _warn_of_unread(name)
    left = {name: entry for name, entry in entries.items() if name not in files}
    new = {name: path for name, path in files.items() if name not in entries and name not in kept}
    for name, old in find_moves(left, new, patterns, may_refuse=True).items():
        entries[name] = entries.pop(old)
    entries = {name: entry for name, entry in entries.items() if _is_remembered(name, entry, files)}
    if ordered:
        return kept | {ALL_FILES: (entries, False)}
    return kept | {name: ({name: entry}, entry["done"]) for name, entry in entries.items()}


def _is_remembered(name: str, entry: Entry, files: Mapping[str, str]) -> bool:
    if entry["done"]:
        return name in files or (not is_uri(name) and (os.path.lexists(name) or is_away(name, entry["device"])))
    if name not in files:
        if not has_rows(entry):
            _warn_of_unread(name)
        return has_rows(entry)
    if has_rows(entry) and exists(files[name]) and open_file(files[name]).size == 0:
        _log.warning('"%s" was emptied before it had been read to its end. The rest is given up.', files[name])
        return False
    return has_rows(entry)


def _warn_of_unread(name: str) -> None:
    _log.warning('"%s" is no longer among the input files, and none of its rows had been read.', name)
