"""The partition that reads files one after another."""

import logging
import shlex
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from streamgpu.connectors.files.content import File
from streamgpu.connectors.files.file_format import FileFormat, FileReader
from streamgpu.connectors.files.paths import status_of
from streamgpu.connectors.files.prefix_digest import AppendOnlyFile, PrefixDigest, checksum
from streamgpu.connectors.files.remote import ObjectPath, RemoteFile, exists, open_guarded
from streamgpu.core.errors import DROP_SPOUT, ConnectorError
from streamgpu.core.spout import Partition, Position

_MAX_CHECKSUM_BYTES = 64 << 20
"""A checksum reads the bytes a second time, while a checkpoint waits."""
_Reading = tuple[str, AppendOnlyFile | RemoteFile, FileReader]
_log = logging.getLogger("streamgpu")


class FilePartition(Partition):
    """A partition that reads one file, or several files in order.

    Its position has an entry for each file that it has begun, by its real path.

    An entry is `{"at": what the format needs, "mark": a digest of the bytes read, "done": whether they were all}`, with
    the file's "inode", "device" and "modified_ns", by which it is known if it is moved, and its "size". A mark that is
    only a sample may have a "checksum" of all its bytes beside it. An object in a store has the mark of its start, and
    0 for its inode and device.
    """

    def __init__(
        self,
        file_format: Callable[[], FileFormat],
        files: Mapping[str, str],
        position: Position | None,
        checkpointed: bool = True,
        closed: Callable[[bool], None] = lambda finished: None,
    ) -> None:
        """`files` gives the path to read and to show for each real path, in order."""
        self._file_format = file_format
        self._checkpointed = checkpointed
        self._closed = closed
        self._entries: dict[str, dict[str, Any]] = dict(position or {})
        self._waiting: deque[tuple[str, str]] = deque()
        self._current: _Reading | None = None
        self._previous: FileReader | None = None
        self._counted_bytes = 0
        for name, entry in (position or {}).items():
            if not entry["done"] and (name not in files or not exists(files[name])):
                raise ConnectorError(
                    f'Cannot resume: "{name}" had not been read to its end, and is no longer among the input files. '
                    "Put it back, whole if it was cut short. To give up the rest of it, put an empty file in its place."
                )
        for name, path in files.items():
            entry = (position or {}).get(name)
            if entry is None or _has_more(path, entry):
                self._waiting.append((name, path))
            elif not isinstance(path, ObjectPath) and (status := status_of(path)):
                # It may have been copied back, or its volume mounted anew.
                self._entries[name] = entry | _identity(status.st_ino, status.st_dev, status.st_mtime_ns)
        self._warn_of_disorder(files)

    def poll(self, max_bytes: int) -> Any:
        while not self.finished():
            reader = (self._current or self._begin())[2]
            chunk = reader.next(max(1, max_bytes))
            if chunk is not None:
                progress = reader.progress()
                chunk.nbytes, self._counted_bytes = progress - self._counted_bytes, progress
            if reader.done:
                self._note_position()
                self._current, self._previous = None, reader
            if chunk is not None:
                return chunk
        return None

    def position(self) -> Position:
        self._note_position()
        return dict(self._entries)

    def finished(self) -> bool:
        return self._current is None and not self._waiting

    def close(self) -> None:
        self._closed(self.finished())

    def _begin(self) -> _Reading:
        name, path = self._waiting.popleft()
        file, entry = open_guarded(path), self._entries.get(name)
        reader = self._file_format().reader(file, entry and entry["at"], self._previous)
        self._counted_bytes = reader.progress() if entry else 0
        self._current = name, file, reader
        return self._current

    def _note_position(self) -> None:
        if self._current is not None:
            name, file, reader = self._current
            mark = file.mark(file.size if reader.done else reader.relies_on())
            entry = {"at": reader.position(), "mark": mark, "done": reader.done, "size": file.size}
            if self._checkpointed and mark.is_sampled and mark.size <= _MAX_CHECKSUM_BYTES:
                entry["checksum"] = _checksum_after(self._entries.get(name, {}), file, mark.size)
            self._entries[name] = entry | _identity(file.inode, file.device, file.modified_ns)

    def _warn_of_disorder(self, files: Mapping[str, str]) -> None:
        names = list(files)
        last = max((index for index, name in enumerate(names) if name in self._entries), default=0)
        if early := [files[name] for name in names[:last] if name not in self._entries]:
            _log.warning(
                '"%s"%s is new, but sorts before "%s", which an earlier run read. It is read now, so rows may be late.',
                *(early[0], f" (with {len(early) - 1} more)" if early[1:] else "", files[names[last]]),
            )


def _identity(inode: int, device: int, modified_ns: int) -> dict[str, int]:
    return {"inode": inode, "device": device, "modified_ns": modified_ns}


def _checksum_after(earlier: dict[str, Any], file: File, size: int) -> int:
    """Carry on from the file's earlier entry, so that no byte is summed twice."""
    if "checksum" in earlier and (start := PrefixDigest(*earlier["mark"]).size) <= size:
        return checksum(file, start, size, earlier["checksum"])
    return checksum(file, 0, size)


def _has_more(path: str, entry: dict[str, Any]) -> bool:
    """Raise if the file is not the one that `entry` is of. One that was read to its end may have been deleted."""
    if isinstance(path, ObjectPath):
        return _object_has_more(path, entry)
    if status_of(path) is None:
        return False
    file, mark = File(path), PrefixDigest(*entry["mark"])
    is_changed = not _identity(file.inode, file.device, file.modified_ns).items() <= entry.items()
    if not mark.fits(file) or (
        is_changed and "checksum" in entry and checksum(file, 0, mark.size) != entry["checksum"]
    ):
        what = "it is shorter than" if file.size < mark.size else "it no longer starts with"
        raise ConnectorError(
            f'Cannot resume "{path}": {what} the {mark.size} bytes already read from it, so it was replaced, truncated '
            f"or rewritten since the checkpoint. Put the old file back and give new data a new name, or {DROP_SPOUT}."
        )
    in_place = (file.inode, file.device, file.size) == (entry["inode"], entry["device"], entry.get("size", mark.size))
    if in_place and is_changed and mark.is_sampled and "checksum" not in entry:
        seconds, nanoseconds = divmod(entry["modified_ns"], 10**9)
        raise ConnectorError(
            f'Cannot resume "{path}": it was modified in place since the checkpoint, and has not grown, so the rows '
            f"already read from it may have been rewritten. Give new data a new name, or {DROP_SPOUT}. "
            f"If its first {mark.size} bytes are as they were, say so by giving it its old time: "
            f"touch -d @{seconds}.{nanoseconds:09d} {shlex.quote(path)}"
        )
    return not entry["done"] or file.size > mark.size


def _object_has_more(path: ObjectPath, entry: dict[str, Any]) -> bool:
    """An object cannot be appended to. One that is uploaded again is the same only if its mark covers all of it."""
    mark = PrefixDigest(*entry["mark"])
    is_untouched = path.modified_ns == entry["modified_ns"]
    if path.size == entry["size"]:
        if is_untouched and entry["done"]:
            return False
        if (is_untouched or mark.size == path.size) and RemoteFile(path).mark(mark.size) == mark:
            return not entry["done"]
    raise ConnectorError(
        f'Cannot resume "{path}": it was replaced since the checkpoint, so rows that were read may have changed. Give '
        f"new data a new name, or {DROP_SPOUT}."
    )
