"""A following spout's files: which there are, which partition has each, and the partition of a whole file."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from streamgpu.connectors.files.content import Content, File, codec_of, open_content
from streamgpu.connectors.files.file_format import FileFormat
from streamgpu.connectors.files.follow.tail import PATIENCE_SECONDS, SiblingPartitions, TailPartition
from streamgpu.connectors.files.follow.tracked_file import (
    DescriptorCache,
    FileMovedError,
    TrackedFile,
    first_row_digest,
)
from streamgpu.connectors.files.formats import format_by_extension
from streamgpu.connectors.files.partition import FilePartition
from streamgpu.connectors.files.paths import (
    Files,
    Signature,
    files_in,
    is_away,
    list_files,
    reading,
    signature,
    status_of,
)
from streamgpu.connectors.files.prefix_digest import PrefixDigest
from streamgpu.connectors.files.resume import Entry, find_moves, warn_of_lookalike
from streamgpu.connectors.files.rotation import uncompressed, unstamped
from streamgpu.core.errors import ConnectorError
from streamgpu.core.spout import Partition, Position, Standing

_PARQUET_MAGIC = b"PAR1"
_CHECK_BYTES = 8 << 20
_log = logging.getLogger("streamgpu")


_SEARCHES = 2
"""A file that is renamed during one search for it is missed."""


class WholeFilePartition(Partition):
    """The partition of a Parquet or compressed file, which waits until it is whole.

    Its position is a FilePartition's.
    """

    def __init__(
        self, name: str, position: Position | None, file_format: FileFormat, siblings: SiblingPartitions
    ) -> None:
        self.name = name
        self._shown = siblings.shown(name)
        self._file_format = file_format
        self._siblings = siblings
        self._partition: FilePartition | None = None
        self._seen: Signature | None = None
        self._checking: Content | None = None
        self._warn_at = float("inf")
        self._passed_over = False
        if position and not (position[name]["done"] and was_replaced(self._shown, position[name])):
            self._partition = FilePartition(lambda: file_format, {name: self._shown}, position)

    @property
    def was_read(self) -> bool:
        return self._partition is not None and self._partition.finished()

    def poll(self, max_bytes: int) -> Any:
        if self._partition is None and self._is_ready():
            self._partition = FilePartition(lambda: self._file_format, {self.name: self._shown}, None)
        return self._partition and self._partition.poll(max_bytes)

    def position(self) -> Position:
        return self._partition and self._partition.position()

    def finished(self) -> bool:
        return self._passed_over or self.was_read

    def caught_up(self) -> bool:
        return self._partition is None and self._checking is None

    def close(self) -> None:
        self._siblings.closed(self.name, self.finished())

    def _is_ready(self) -> bool:
        status = status_of(self.name)
        if status is None:
            _log.warning('"%s" was removed before it could be read.', self._shown)
            self._passed_over = True
            return False
        if signature(status) != self._seen:
            self._seen, self._warn_at = signature(status), time.monotonic() + PATIENCE_SECONDS
            file = File(self._shown)
            self._checking = open_content(file) if codec_of(file) else None
            if uncompressed(self.name) == self.name and _has_footer(file):
                return True
        if self._checking is not None and self._inflates():
            return self._is_new(status)
        if time.monotonic() >= self._warn_at and self._checking is None:
            self._warn_at = float("inf")
            _log.warning('"%s" is half written or damaged. It will be read if it becomes whole.', self._shown)
        return False

    def _inflates(self) -> bool:
        """Only its end shows that a compressed file is whole. Each call goes a step on, so that none takes long."""
        assert self._checking is not None
        try:
            self._checking.skip(_CHECK_BYTES)
            return not self._checking.peek(1)
        except ConnectorError:  # The warning says so, if it lasts.
            self._checking = None
            return False

    def _is_new(self, status: os.stat_result) -> bool:
        self._siblings.reconcile()
        try:
            self._passed_over = self._siblings.is_taken(self.name, status)
        except FileMovedError:
            return False
        return not self._passed_over


def was_replaced(path: str, entry: dict[str, Any]) -> bool:
    """Whether a file that was read to its end has given way to another, which is then read as a new one."""
    if status_of(path) is None or PrefixDigest(*entry["mark"]).fits(File(path)):
        return False
    _log.warning('"%s" was replaced after it had been read. It is read again, as a new file.', path)
    return True


def _has_footer(file: File) -> bool:
    count = len(_PARQUET_MAGIC)
    return file.size > 2 * count and file.read(file.size - count, count) == _PARQUET_MAGIC


class FolderWatcher:
    """The state that a following spout's partitions share: which files there are, and which partition has each.

    All that must outlast a run is in the partitions' positions. The engine opens them all before it polls any.
    """

    def __init__(
        self, patterns: Sequence[str], format: str | None, file_format: Callable[[str], FileFormat | None]
    ) -> None:
        """`format` is the one that the user gave. `file_format` gives the spout's format, if a file is of it."""
        self._patterns = patterns
        self._format = format
        self._file_format = file_format
        self.descriptors = DescriptorCache()
        self._files: dict[str, str] = {}
        self._tails: dict[str, TailPartition] = {}
        self._by_stem: dict[str, list[TailPartition]] = {}
        self._inodes: set[int] = set()
        """The inodes of all tracked files."""
        self._wholes: dict[str, WholeFilePartition] = {}
        self._read: dict[str, tuple[Signature | None, Entry]] = {}
        """The whole files that have been read, as they were last seen, with their positions."""
        self._left: dict[str, tuple[float, Entry]] = {}
        """The whole files that have just gone, and when. A file moved during one listing is found by the next."""
        self._moved: dict[str, Entry] = {}
        """The positions of whole files that have moved, by their new names."""
        self._listed: set[str] | None = None
        """The partitions that were last listed. None as a run starts, when what earlier runs read is unknown."""
        self._warned: set[str] = set()

    def list_files(self) -> dict[str, str]:
        self._files = list_files(self._patterns)[0]
        return self._files

    def restore_positions(self, stored: Standing) -> Standing:
        """Start a run. A name that is new to the job is to begin with what was rotated from it meanwhile."""
        tails = {name: at for name, (at, _) in stored.items() if at and "modified" in at}
        self._read = {
            name: (None, at[name]) for name, (at, done) in stored.items() if at and done and name not in tails
        }
        self._read = {name: read for name, read in self._read.items() if name not in self._files}
        self._left, self._listed = {}, None
        tracks = [track for at in tails.values() for track in at["files"]]
        self._warn_of_copies(tracks, stored)
        # What was written later than all that the job has seen is new, unless its own files have been moved here.
        in_place = not any(is_away(name, None) for name in tails)
        seen_ns = max((at["modified"] or 0 for at in tails.values()), default=0) if in_place else 0
        inodes, started = {track["inode"] for track in tracks}, dict(stored)
        for name in filter(_is_archive, self._files):
            home, status = unstamped(name), status_of(name)
            if (
                home in tails
                or status is None
                or status.st_ino in inodes
                or self._file_format(self.shown(name)) is None
            ):
                continue
            if home in self._files and self.is_tail(home) and 0 < seen_ns < status.st_mtime_ns:
                started[home] = {"files": [], "modified": seen_ns, "searching": True}, False
            elif uncompressed(name) not in self._files:
                self._warn_of_archive(name)
        return started

    def first_position(self, name: str) -> Position | None:
        return {name: self._moved[name]} if name in self._moved else None

    def partitions(self) -> list[str]:
        self.list_files()
        self._warned &= self._files.keys()
        self.reconcile()
        now = time.monotonic()
        self._left = {name: left for name, left in self._left.items() if now - left[0] < PATIENCE_SECONDS}
        for name in [name for name in list(self._read) if not self._is_as_read(name)]:
            entry = self._read.pop(name)[1]
            if name not in self._files or status_of(name) is None:
                self._left[name] = now, entry
        owned = {track.path for tail in self._tails.values() for track in tail.tracks if not track.unnamed}
        known = self._read.keys() | self._wholes.keys() | self._tails.keys()
        # The engine opens a name that has finished again only once it has been missing from a list.
        others = self._files.keys() - known - owned - (self._listed or set())
        names = [name for name in self._files if name in known or (name in others and self._is_input(name))]
        names = self._follow_moves(names, known)
        self._listed = set(names)
        return names

    def open(self, name: str, position: Position | None) -> Partition:
        if name in self._tails or name in self._wholes:
            raise ConnectorError(f'"{self.shown(name)}" is being followed by this FileSpout already. Make another.')
        file_format = self._file_format(self.shown(name))
        if file_format is None:
            raise ConnectorError(f'Cannot resume "{self.shown(name)}": it is not of the format of the other files.')
        if not self.is_tail(name):
            self._read.pop(name, None)
            self._wholes[name] = WholeFilePartition(name, position, file_format, self)
            return self._wholes[name]
        self._tails[name] = TailPartition(name, position, file_format, self)
        self._by_stem.setdefault(self._tails[name].stem, []).append(self._tails[name])
        return self._tails[name]

    def closed(self, name: str, finished: bool) -> None:
        if (tail := self._tails.pop(name, None)) is not None:
            self._by_stem[tail.stem].remove(tail)
            if not self._by_stem[tail.stem]:
                del self._by_stem[tail.stem]
        if (whole := self._wholes.pop(name, None)) is not None and whole.was_read:
            self._read[name] = None, whole.position()[name]
        if not finished:  # The run is ending.
            self._listed = None

    def is_tail(self, name: str) -> bool:
        """Whether a file of this name is followed as it grows, and not read once, whole."""
        return uncompressed(name) == name and (self._format or format_by_extension(self.shown(name))) != "parquet"

    def shown(self, path: str) -> str:
        return self._files.get(path, path)

    def reconcile(self) -> None:
        # A rotation may be under way. What it disturbs is put right by the next poll, which comes here again.
        with contextlib.suppress(FileMovedError), reading(self._patterns[0]):
            self._reconcile()

    def is_taken(self, path: str, status: os.stat_result) -> bool:
        for tail in self._tails.values() if status.st_ino in self._inodes else ():
            for track in tail.tracks:
                if track.inode == status.st_ino and (own := track.status()) and own.st_dev == status.st_dev:
                    return True
        return self._original(path) is not None

    def is_free(self, path: str, status: os.stat_result) -> bool:
        return status.st_ino not in self._inodes and path not in self._read

    def _reconcile(self) -> None:
        # The shortest first, since the others may be its rotated names.
        tails = sorted(self._tails.values(), key=lambda tail: len(tail.name))
        nearby = functools.cache(self._nearby)
        lost = [(tail, track) for tail in tails for track in tail.tracks if track.unnamed or track.status() is None]
        for _ in range(_SEARCHES):
            if lost:
                self.list_files()
                nearby.cache_clear()
                lost = [(tail, track) for tail, track in lost if not tail.find_renamed(track, nearby(_folder(tail)))]
        # A track with no lead may have mistaken another's copy for its own file, by an inode that was used again.
        unplaced = {track for _, track in lost}
        unsure = [(tail, track) for tail in tails for track in tail.tracks if not (track.lead or track in unplaced)]
        self._inodes = {track.inode for tail in tails for track in tail.tracks if track.lead and track not in unplaced}
        for tail, track in lost:
            tail.find_copy(track)
            if track in tail.tracks:
                self._inodes.add(track.inode)
        found = {track.path for tail, track in lost if track in tail.tracks and not track.unnamed}
        for tail, track in unsure:
            if track.path in found:
                tail.drop(track)
            self._inodes.add(track.inode)
        for tail in tails:
            tail.take_new()
            self._inodes.update(track.inode for track in tail.tracks)

    def _follow_moves(self, names: list[str], known: set[str]) -> list[str]:
        """Add the whole files that the engine must not forget, and note which new ones are old ones moved."""
        new = {name: self.shown(name) for name in names if name not in known and not self.is_tail(name)}
        closing = [name for name, whole in self._wholes.items() if whole.was_read and name not in self._files]
        self._moved = {}
        if closing:  # Where they have gone is asked once they are closed.
            names = [name for name in names if name not in new]
        elif new and self._listed is not None:
            away = {name: entry for name, (_, entry) in self._read.items() if name not in self._files}
            left = away | {name: entry for name, (_, entry) in self._left.items()}
            try:
                moves = find_moves(left, new, self._patterns, may_refuse=False)
            except ConnectorError:  # One has moved again, so they are judged at the next look.
                moves, names = {}, [name for name in names if name not in new]
            for name, old in moves.items():
                self._moved[name] = left[old]
                self._read.pop(old, None)
                self._left.pop(old, None)
        return [*names, *closing, *(name for name in self._read if name not in self._files)]

    def _warn_of_copies(self, tracks: list[dict[str, Any]], stored: Standing) -> None:
        """A followed file is found in another folder only by its inode, so a copy of it there is a new file."""
        left: dict[str, list[dict[str, Any]]] = {}
        for track in tracks:
            if track["lead"] and track["mark"][0] and track["path"] not in self._files:
                left.setdefault(os.path.basename(track["path"]), []).append(track)
        for name in self._files.keys() - stored.keys():
            for track in left.get(os.path.basename(name), ()):
                with contextlib.suppress(ConnectorError):  # It has gone again.
                    if (file := File(name)).inode != track["inode"] and PrefixDigest(*track["mark"]).fits(file):
                        warn_of_lookalike(self.shown(name), track["path"])

    def _nearby(self, folder: str) -> Files:
        """Where a renamed file is looked for: beside its name, and among all the spout's files."""
        elsewhere = (path for path in self._files if os.path.dirname(path) != folder)
        return {**files_in(folder), **{path: status for path in elsewhere if (status := status_of(path))}}

    def _original(self, path: str) -> TrackedFile | None:
        """Return the track that the file at `path` is a copy of, perhaps compressed and perhaps not yet complete."""
        stems = (path[:end] for end in range(path.rfind(os.sep) + 1, len(path)))
        for tail in (tail for stem in stems for tail in self._by_stem.get(stem, ())):
            for track in tail.tracks if tail.may_have_copy_at(path) else ():
                if track.status() is None:  # It has just been rotated, and this may be where it went.
                    raise FileMovedError
                try:
                    file = File(path)
                    if path != uncompressed(path) == track.path and not track.unnamed:
                        return track
                    if track.starts_with(file):
                        return track
                except ConnectorError:  # It is half written or gone, so it is judged at a later look.
                    return track
        return None

    def _is_input(self, name: str) -> bool:
        """Whether a file that no partition has should become a partition."""
        try:
            with reading(name):
                return (status := status_of(name)) is not None and self._should_read(name, status)
        except FileMovedError:
            return False

    def _should_read(self, name: str, status: os.stat_result) -> bool:
        shown = self.shown(name)
        settled = self._listed is not None and time.time() - status.st_ctime > PATIENCE_SECONDS
        file_format = self._file_format(shown)
        if file_format is None:
            self._warn(name, f'"{shown}" is not read, since by its name it is not of the format of this spout.')
        elif _is_archive(name):
            # Its name will change again, and a partition that has finished cannot follow that.
            if settled and not self.is_taken(name, status):
                self._warn_of_archive(name)
        elif (original := self._original(name)) is not None:
            with contextlib.suppress(ConnectorError):
                if settled and first_row_digest(File(name), file_format.header_lines):
                    self._warn(name, f'"{shown}" is not read, since it is a copy of "{self.shown(original.path)}".')
        else:
            return not self.is_taken(name, status)
        return False

    def _is_as_read(self, name: str) -> bool:
        seen, entry = self._read[name]
        status = status_of(name)
        if status is None or name not in self._files:
            return name not in self._files and is_away(name, entry["device"])
        if signature(status) != seen:
            if was_replaced(self.shown(name), entry):
                return False
            if status.st_size > entry["mark"][0]:
                raise ConnectorError(
                    f'"{self.shown(name)}" has grown since it was read, and a compressed file cannot be followed. With '
                    "checkpoints, the next run reads on from where it ended."
                )
            self._read[name] = signature(status), entry
        return True

    def _warn_of_archive(self, name: str) -> None:
        why = "it was rotated and compressed before it was followed. To have it read, name it like old.jsonl.gz"
        self._warn(name, f'"{self.shown(name)}" is not read, since {why}, with its own extension.')

    def _warn(self, name: str, message: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            _log.warning("%s", message)


def _is_archive(name: str) -> bool:
    """Whether it is named like `app.log.1.gz`."""
    return name != uncompressed(name) != unstamped(name)


def _folder(tail: TailPartition) -> str:
    return os.path.dirname(tail.name)
