"""The partition of a followed name: the file that has the name now, after those that had it before."""

import logging
import os
import time
from typing import Any, Protocol

from streamgpu.connectors.files.file_format import FileFormat
from streamgpu.connectors.files.follow.tracked_file import DescriptorCache, FileMovedError, TrackedFile
from streamgpu.connectors.files.paths import Files, Signature, files_in, is_away, reading, signature, status_of
from streamgpu.connectors.files.rotation import is_generation, is_infixed, may_be_copy, recency, stem_of, uncompressed
from streamgpu.core.spout import Partition, Position
from streamgpu.formats.base import Chunk

SETTLE_SECONDS = 1.0
"""How long a file that has lost its name must stay as it is, before its writer is taken to have left it."""
PATIENCE_SECONDS = 10.0
"""How long to wait for a transient state to end: a half-made file or copy, or a writer that keeps a moved file."""

_log = logging.getLogger("streamgpu")


class SiblingPartitions(Protocol):
    """A followed partition's view of the spout's other partitions, between which rotation moves files."""

    descriptors: DescriptorCache

    def reconcile(self) -> None:
        """Have every partition find its files, and then take those that are new."""

    def is_taken(self, path: str, status: os.stat_result) -> bool:
        """Whether a partition reads this file, or a file that it is a copy of. It may raise FileMovedError."""

    def is_free(self, path: str, status: os.stat_result) -> bool:
        """During `reconcile`: whether no partition has placed a file here."""

    def shown(self, path: str) -> str:
        """Return the path as the user spelt it."""

    def closed(self, name: str, finished: bool) -> None: ...


class TailPartition(Partition):
    """The partition of a followed name: the file that has the name now, after the files that had it before.

    Its position is `{"files": the state of each track, oldest first, "modified": of the newest bytes, "searching"}`.

    A file is remembered for as long as it can be found, so that no partition takes it for a new one.
    """

    def __init__(
        self, name: str, position: Position | None, file_format: FileFormat, siblings: SiblingPartitions
    ) -> None:
        self.name = name
        self.stem = stem_of(name)
        self.tracks = (
            [TrackedFile(state, file_format, siblings.descriptors) for state in position["files"]] if position else []
        )
        self._modified_ns: int | None = position["modified"] if position else None
        self._searching: bool = position["searching"] if position else False
        """Whether a whole rotation may have happened between two polls. Nothing is read until that is known."""
        self._file_format = file_format
        self._siblings = siblings
        self._settled = self._caught_up = self._warned_of_wait = False
        self._at_name: Signature | None = None
        """The signature of the file that had the name when the partitions were last reconciled."""
        self._idle_at: Signature | None = None
        """The signature of the partition's only file, once that is read to its end. Most polls look no further."""
        self._last_at: dict[str, Any] = {}
        """The position of the track that was dropped last. The next track inherits its CSV header."""
        self._empty_since: float | None = None
        self._looked_back_at = float("-inf")
        self._waits_until: float | None = None
        """When to look again for a file whose folder is missing. Nothing is read or forgotten meanwhile."""

    def poll(self, max_bytes: int) -> Any:
        if self._idle_at is not None and (status := status_of(self.name)) and signature(status) == self._idle_at:
            return None
        self._caught_up, self._idle_at = False, None
        if self._waits_until is not None and time.monotonic() >= self._waits_until:
            self._siblings.reconcile()
        for _ in range(2):
            if self._waits_until is not None:
                self._caught_up = True
                break
            try:
                with reading(self.name):
                    return self._poll(max(1, max_bytes))
            except FileMovedError:
                self._siblings.reconcile()
        return None

    def position(self) -> Position:
        if not self._settled:  # Or a rotation before the next checkpoint would hide the file that has the name now.
            self._siblings.reconcile()
        return {
            "files": [track.state() for track in self.tracks],
            "modified": self._modified_ns,
            "searching": self._searching,
        }

    def finished(self) -> bool:
        # A name is given a moment to come back, as it does when a file is deleted and made again.
        waited = self._empty_since is None or time.monotonic() - self._empty_since >= SETTLE_SECONDS
        return self._settled and not (self.tracks or self._searching) and waited

    def caught_up(self) -> bool:
        return self._caught_up

    def close(self) -> None:
        for track in self.tracks:
            track.release()
        self._siblings.closed(self.name, self.finished())

    def may_have_copy_at(self, path: str) -> bool:
        return path.startswith(self.stem) and may_be_copy(path, self.name)

    def find_renamed(self, track: TrackedFile, nearby: Files) -> bool:
        """The inode of a deleted file is used again, so it is no proof unless the content or the name agrees."""
        sure = track.held or track.lead is not None
        same = (path for path, status in nearby.items() if status.st_ino == track.inode)
        return any(track.try_name(path) for path in same if sure or self.may_have_copy_at(path))

    def find_copy(self, track: TrackedFile) -> None:
        """For a track that has no name: go on in a copy, or by its descriptor, or else drop it."""
        held = track.try_descriptor()
        if held is not None:
            track.digest_first_row()
            if held.st_nlink:
                return
        elif self._may_come_back(track):
            self._wait_for(track)
            return
        family, since_ns, unread = self._rotated_files(), self._modified_ns or 0, track.unread_bytes
        copies = [(path, at) for path, at in self._free(family) if self.may_have_copy_at(path) and path != track.path]
        copies.sort(key=lambda copy: (copy[1].st_mtime_ns < since_ns, copy[1].st_mtime_ns))
        status = status_of(track.path)
        same_name = [(track.path, status)] if status and self._siblings.is_free(track.path, status) else []
        if any(track.try_copy(*copy, short=False) for copy in same_name + copies):
            return
        self._check_no_renames(family)
        if held is not None:
            return
        shown, offset = self._siblings.shown(track.path), track.at["offset"]
        # A copy that lacks lines that were read is older than those. A later file may only start alike.
        copied = any(track.try_copy(path, at, short=True) for path, at in copies if at.st_mtime_ns <= since_ns)
        if not copied:
            self._check_no_renames(family)
            self.drop(track)
        if unread:
            _log.warning('"%s" was removed or truncated with %d bytes or more unread. They are lost.', shown, unread)
        elif not copied and same_name and track.path == self.name and track.lead is not None:
            _log.warning(
                '"%s" was truncated or replaced, and its old content is not to be found beside it. Any lines that '
                "followed its first %d bytes are lost. It is read again from its start.",
                *(shown, offset),
            )

    def take_new(self) -> None:
        """Track the file that has the name, if no partition does, and then any file that had it since the last look.

        In that order, a rotation between the two steps moves a file that is already tracked, and so is noticed.
        """
        if self._waits_until is not None:
            if any(track.status() is None for track in self.tracks):
                return
            self._waits_until, self._settled = None, False
        status, live = status_of(self.name), self._live()
        may_have_missed = self._modified_ns is not None and (live is None or live.lead is None)
        self._searching |= may_have_missed and self._name_has_changed(status)
        if status is not None and live is None and not self._siblings.is_taken(self.name, status):
            self._add(self.name, status)
        if (live := self._live()) is not None:
            self._status(live)
        for track in self.tracks:
            track.digest_first_row()
        self._searching |= may_have_missed and live is not None and live.lead is not None
        if self._searching:
            self._take_missed()
        if live is not None and status is not None:
            self._modified_ns = status.st_mtime_ns
        self._at_name, self._settled, self._searching = status and signature(status), True, False

    def drop(self, track: TrackedFile, at_once: bool = False) -> None:
        track.release()
        self.tracks.remove(track)
        self._last_at = track.at
        self._empty_since = None if at_once else time.monotonic()

    def _may_come_back(self, track: TrackedFile) -> bool:
        """A file that has the name is not kept waiting for an older one that was moved to another folder."""
        return is_away(track.path, track.device) and status_of(self.name) is None

    def _wait_for(self, track: TrackedFile) -> None:
        if self._waits_until is None:
            _log.warning(
                'The folder of "%s" is missing, and is waited for. If it is gone for good, make it again, empty.',
                track.path,
            )
        self._waits_until, self._idle_at = time.monotonic() + SETTLE_SECONDS, None

    def _take_missed(self) -> None:
        assert self._modified_ns is not None
        family = self._rotated_files()
        rotated = [track.path for track in self.tracks if track.path != self.name and not track.unnamed]
        infixed = any(is_infixed(path, self.name) for path in rotated)
        for path, status in self._free(family):
            ours = is_generation(path, self.name) or (infixed and is_infixed(path, self.name))
            if not ours or status.st_mtime_ns < self._modified_ns:
                continue
            if status.st_mtime_ns == self._modified_ns:  # These times are coarse, so a tie is no rarity.
                newer = all(recency(path, self.name) > recency(other, self.name) for other in rotated)
                if not (newer if rotated else status.st_ctime_ns > self._modified_ns):
                    continue
            if not self._siblings.is_taken(path, status):
                self._add(path, status)
        live = self._live()
        ages = {each: (self._status(each).st_mtime_ns, recency(each.path, self.name)) for each in self.tracks}
        self.tracks.sort(key=lambda track: (track is live, ages[track]))
        self._check_no_renames(family)

    def _rotated_files(self) -> Files:
        return files_in(*os.path.split(self.stem))

    def _free(self, family: Files) -> list[tuple[str, os.stat_result]]:
        """A compressed file that still has its original beside it may be half written."""
        whole = (path for path in family if uncompressed(path) == path or uncompressed(path) not in family)
        return [(path, family[path]) for path in whole if self._siblings.is_free(path, family[path])]

    def _check_no_renames(self, family: Files) -> None:
        """A search that found nothing can be trusted only if no file was renamed during the search."""
        before, now = ({path: at.st_ino for path, at in files.items()} for files in (family, self._rotated_files()))
        if before != now:
            raise FileMovedError

    def _poll(self, max_bytes: int) -> Chunk | None:
        now = time.monotonic()
        # Files that were rotated long ago seldom change, so they are looked at less often.
        look_back = now - self._looked_back_at >= SETTLE_SECONDS
        # The newest is looked at first: what a writer put in an older one before it moved on is then sure to be seen.
        seen = [(track, self._status(track)) for track in reversed(self.tracks if look_back else self.tracks[-2:])]
        self._check_name(seen[0][1] if seen and self._live() else None)
        for index in reversed(range(len(seen))):
            track, status = seen[index]
            if track.has_new_bytes(status) and (chunk := self._read(track, max_bytes, complete=False)):
                return chunk
            if not (track.unnamed or track.unread_bytes):
                continue
            left = status.st_nlink == 0 or any(newer.st_size for _, newer in seen[:index])
            if now - track.changed_at < (SETTLE_SECONDS if left else PATIENCE_SECONDS):
                if left and track.unread_bytes:  # Its last line comes before the newer files, and may yet be finished.
                    return None
            elif (
                track.unread_bytes
                and (left or track.unnamed or self._was_moved_in(track, status))
                and (chunk := self._read(track, max_bytes, True))
            ):
                return chunk
            elif track.unnamed:
                self._siblings.reconcile()  # One more look, since a file that is forgotten is read again if found.
                if track.unnamed and track in self.tracks and not track.unread_bytes:
                    if status.st_nlink and self._may_come_back(track):
                        track.release()
                        self._wait_for(track)
                    else:
                        self.drop(track, at_once=True)
                return None
            elif track.unread_bytes and track is self._live() and not self._warned_of_wait:
                self._warned_of_wait = True
                shown = self._siblings.shown(track.path)
                _log.warning(
                    '"%s" has long ended in half a record, or with no line end. The rest is waited for.', shown
                )
        if look_back:
            self._looked_back_at = now
        if len(seen) == len(self.tracks) == 1 and seen[0][0] is self._live() and not seen[0][0].unread_bytes:
            self._idle_at = signature(seen[0][1])
        self._caught_up = True
        return None

    def _was_moved_in(self, track: TrackedFile, status: os.stat_result) -> bool:
        """Whether the file got this name after its last write, as one does that was finished elsewhere."""
        return track.path == self.name and status.st_ctime_ns > status.st_mtime_ns

    def _read(self, track: TrackedFile, max_bytes: int, complete: bool) -> Chunk | None:
        return track.read(self._siblings.shown(track.path), max_bytes, complete)

    def _check_name(self, live_status: os.stat_result | None) -> None:
        if self._searching:
            raise FileMovedError
        live = self._live()
        if live is not None and live.lead is not None and live_status is not None:
            self._modified_ns = live_status.st_mtime_ns
            if self._settled:
                return
        if self._name_has_changed(live_status or status_of(self.name)):
            raise FileMovedError

    def _name_has_changed(self, status: os.stat_result | None) -> bool:
        return not self._settled or (status and signature(status)) != self._at_name

    def _status(self, track: TrackedFile) -> os.stat_result:
        if (status := track.status()) is None:
            raise FileMovedError
        return status

    def _live(self) -> TrackedFile | None:
        """Return the track that has the partition's name now."""
        last = self.tracks[-1] if self.tracks else None
        return last if last and last.path == self.name and not last.unnamed else None

    def _add(self, path: str, status: os.stat_result) -> None:
        # A CSV file that was truncated goes on with no header, so a track starts with that of the one before.
        at = self.tracks[-1].at if self.tracks else self._last_at
        start = {"offset": 0, "line": 1} | {name: at[name] for name in ("header", "delimiter", "padded") if name in at}
        state = {"path": path, "inode": status.st_ino, "device": status.st_dev, "size": status.st_size, "at": start}
        track = TrackedFile(state, self._file_format, self._siblings.descriptors)
        self.tracks.insert(len(self.tracks) - (self._live() is not None), track)
        self._looked_back_at, self._empty_since, self._idle_at = float("-inf"), None, None
        track.digest_first_row()
