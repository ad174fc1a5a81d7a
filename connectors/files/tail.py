"""The partition of a followed name: the file that has the name now, after those that had it before."""

import logging
import os
import time
from collections.abc import Mapping
from typing import Any, Protocol

from streamgpu.connectors.files.partition import Source
from streamgpu.connectors.files.paths import Signature, reading, signature, status_of
from streamgpu.connectors.files.rotation import is_generation, is_infixed, may_be_copy, recency, stem_of
from streamgpu.connectors.files.track import Descriptors, MovedError, Track
from streamgpu.core.spout import Partition, Position
from streamgpu.formats.base import Chunk

SETTLE_SECONDS = 1.0
"""How long a file that has lost its name must stay as it is, before its writer is taken to have left it."""
PATIENCE_SECONDS = 10.0
"""How long to wait for what should soon pass: a half-made file or copy, or a writer that keeps a moved file."""

Files = Mapping[str, os.stat_result]
_log = logging.getLogger("streamgpu")


class Neighbours(Protocol):
    """What a partition needs of the others, since rotation moves files from one name to another."""

    descriptors: Descriptors

    def reconcile(self) -> None:
        """Have every partition find its files, and then take those that are new."""

    def is_taken(self, path: str, status: os.stat_result) -> bool:
        """Whether some partition reads this file, or the one that it is a copy of."""

    def shown(self, path: str) -> str:
        """As the user would spell it."""

    def closed(self, name: str, finished: bool) -> None: ...


class Tail(Partition):
    """Its position is `{"files": the state of each track, oldest first, "modified": of the newest bytes seen}`.

    A file is remembered for as long as it can be found, so that no partition takes it for a new one.
    """

    def __init__(self, name: str, position: Position | None, source: Source, neighbours: Neighbours) -> None:
        self.name = name
        self.stem = stem_of(name)
        self.tracks = [Track(state, source, neighbours.descriptors) for state in position["files"]] if position else []
        self._modified_ns: int | None = position["modified"] if position else None
        self._source = source
        self._neighbours = neighbours
        self._settled = self._caught_up = False
        self._at_name: Signature | None = None
        """Of whatever had the name when the partitions were last reconciled."""
        self._last_at: dict[str, Any] = {}
        """Where the newest track stood, which a dropped one leaves for the next."""
        self._empty_since: float | None = None
        self._looked_back_at = float("-inf")

    def poll(self, max_bytes: int) -> Any:
        self._caught_up = False
        for _ in range(2):
            try:
                with reading(self.name):
                    return self._poll(max(1, max_bytes))
            except MovedError:
                self._neighbours.reconcile()
        return None

    def position(self) -> Position:
        if not self._settled:  # Or a rotation before the next checkpoint would hide the file that has the name now.
            self._neighbours.reconcile()
        return {"files": [track.state() for track in self.tracks], "modified": self._modified_ns}

    def finished(self) -> bool:
        # A name is given a moment to come back, as it does when a file is deleted and made again.
        waited = self._empty_since is None or time.monotonic() - self._empty_since >= SETTLE_SECONDS
        return self._settled and not self.tracks and waited

    def caught_up(self) -> bool:
        return self._caught_up

    def close(self) -> None:
        for track in self.tracks:
            track.release()
        self._neighbours.closed(self.name, self.finished())

    def may_have_copy_at(self, path: str) -> bool:
        return path.startswith(self.stem) and may_be_copy(path, self.name)

    def find_renamed(self, track: Track, nearby: Files) -> bool:
        """The inode of a deleted file is used again, so it is no proof unless the content or the name agrees."""
        sure = track.held or track.lead is not None
        same = (path for path, status in nearby.items() if status.st_ino == track.inode)
        return any(track.try_name(path) for path in same if sure or self.may_have_copy_at(path))

    def find_copy(self, track: Track, nearby: Files) -> None:
        """For a track that has no name: go on in one of `nearby`, or by its descriptor, or else drop it."""
        held = track.try_astray()
        if held is not None:
            track.learn_lead()
            if held.st_nlink:
                return
        since_ns, unread = self._modified_ns or 0, track.unread_bytes
        copies = [path for path in nearby if self.may_have_copy_at(path) and path != track.path]
        copies.sort(key=lambda path: (nearby[path].st_mtime_ns < since_ns, nearby[path].st_mtime_ns))
        same_name = [track.path] if track.path in nearby else []
        if any(track.try_copy(path, nearby[path], short=False) for path in same_name + copies) or held is not None:
            return
        shown, offset = self._neighbours.shown(track.path), track.at["offset"]
        copied = any(track.try_copy(path, nearby[path], short=True) for path in copies)
        if unread:
            _log.warning('"%s" was removed or truncated with %d bytes or more unread. They are lost.', shown, unread)
        elif not copied and track.path == self.name and track.path in nearby and track.lead is not None:
            _log.warning(
                '"%s" was truncated or replaced, and its old content is not to be found beside it. Any lines that '
                "followed its first %d bytes are lost. It is read again from its start.",
                *(shown, offset),
            )
        if not copied:
            self._drop(track)

    def may_have_missed_rotation(self) -> bool:
        live = self._live()
        if self._modified_ns is None or (live is not None and live.lead is not None):
            return False
        return self._name_has_changed(status_of(self.name))

    def take_missed(self, nearby: Files) -> None:
        """Take the files that had the name and lost it again, all between two looks."""
        assert self._modified_ns is not None
        rotated = [track.path for track in self.tracks if track.path != self.name and not track.astray]
        infixed = any(is_infixed(path, self.name) for path in rotated)
        for path, status in nearby.items():
            ours = path.startswith(self.stem) and (
                is_generation(path, self.name) or (infixed and is_infixed(path, self.name))
            )
            being_packed = path.endswith(".gz") and path.removesuffix(".gz") in nearby
            if not ours or being_packed or status.st_mtime_ns < self._modified_ns:
                continue
            if status.st_mtime_ns == self._modified_ns:  # These times are coarse, so a tie is no rarity.
                newer = all(recency(path, self.name) > recency(other, self.name) for other in rotated)
                if not (newer if rotated else status.st_ctime_ns > self._modified_ns):
                    continue
            if not self._neighbours.is_taken(path, status):
                self._add(path, status)
        live = self._live()
        self.tracks.sort(key=lambda track: (track is live, self._status(track).st_mtime_ns, self._recency(track)))

    def take_name(self) -> None:
        """Take the file that has the name, if it is nobody's."""
        status = status_of(self.name)
        if status is not None and self._live() is None and not self._neighbours.is_taken(self.name, status):
            self._add(self.name, status)
        live = self._live()
        if live is not None and status is not None and live.status() is not None:
            self._modified_ns = status.st_mtime_ns
            live.learn_lead()
        self._at_name, self._settled = status and signature(status), True

    def _poll(self, max_bytes: int) -> Chunk | None:
        now = time.monotonic()
        # Files that were rotated long ago seldom change, so they are looked at less often.
        look_back = now - self._looked_back_at >= SETTLE_SECONDS
        # The newest is looked at first: what a writer put in an older one before it moved on is then sure to be seen.
        seen = [(track, self._status(track)) for track in reversed(self.tracks if look_back else self.tracks[-2:])]
        self._check_name(seen[0][1] if seen and self._live() else None)
        for index in reversed(range(len(seen))):
            track, status = seen[index]
            if track.has_news(status) and (chunk := self._read(track, max_bytes, complete=False)):
                return chunk
            if not (track.astray or track.unread_bytes):
                continue
            left = status.st_nlink == 0 or any(newer.st_size for _, newer in seen[:index])
            if now - track.changed_at < (SETTLE_SECONDS if left else PATIENCE_SECONDS):
                if left and track.unread_bytes:  # Its last line comes before the newer files, and may yet be finished.
                    return None
            elif track.unread_bytes and (left or track.astray) and (chunk := self._read(track, max_bytes, True)):
                return chunk
            elif track.astray:
                self._drop(track, at_once=True)
        if look_back:
            self._looked_back_at = now
        self._caught_up = True
        return None

    def _read(self, track: Track, max_bytes: int, complete: bool) -> Chunk | None:
        return track.read(self._neighbours.shown(track.path), max_bytes, complete)

    def _check_name(self, live_status: os.stat_result | None) -> None:
        live = self._live()
        if live is not None and live.lead is not None and live_status is not None:
            self._modified_ns = live_status.st_mtime_ns
            if self._settled:
                return
        if self._name_has_changed(live_status or status_of(self.name)):
            raise MovedError

    def _name_has_changed(self, status: os.stat_result | None) -> bool:
        return not self._settled or (status and signature(status)) != self._at_name

    def _status(self, track: Track) -> os.stat_result:
        if (status := track.status()) is None:
            raise MovedError
        return status

    def _recency(self, track: Track) -> tuple[int, ...]:
        return recency(track.path, self.name)

    def _live(self) -> Track | None:
        """The track that has the name."""
        last = self.tracks[-1] if self.tracks else None
        return last if last and last.path == self.name and not last.astray else None

    def _add(self, path: str, status: os.stat_result) -> None:
        # A CSV file that was truncated goes on with no header, so a track starts with that of the one before.
        at = self.tracks[-1].at if self.tracks else self._last_at
        start = {"offset": 0, "line": 1} | ({"header": at["header"]} if "header" in at else {})
        state = {"path": path, "inode": status.st_ino, "size": status.st_size, "at": start}
        track = Track(state, self._source, self._neighbours.descriptors)
        self.tracks.insert(len(self.tracks) - (self._live() is not None), track)
        self._looked_back_at, self._empty_since = float("-inf"), None
        track.learn_lead()

    def _drop(self, track: Track, at_once: bool = False) -> None:
        track.release()
        self.tracks.remove(track)
        self._last_at = track.at
        self._empty_since = None if at_once else time.monotonic()
