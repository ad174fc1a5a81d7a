"""One followed file, known by its inode and its content, whatever it is named and wherever it has been copied."""

import os
import sys
import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from streamgpu.connectors.files.content import STEP_BYTES, Content, File, codec_of, open_content
from streamgpu.connectors.files.file_format import FileFormat, FileReader
from streamgpu.connectors.files.paths import Signature, reading, signature, status_of
from streamgpu.connectors.files.prefix_digest import PrefixDigest
from streamgpu.core.errors import ConnectorError
from streamgpu.formats.base import Chunk

MAX_DESCRIPTORS = 64
_LEAD_BYTES = 4 << 10
_GZIP_SIZE_BYTES = 4
_MAX_VERDICTS = 1024


class FileMovedError(Exception):
    """A signal that a file was renamed, removed or truncated just now, and must be looked for again."""


class DescriptorCache:
    """The descriptors of the files that were read last, so that a deleted file can still be read to its end."""

    def __init__(self) -> None:
        self._open: OrderedDict[TrackedFile, int] = OrderedDict()

    def __contains__(self, track: "TrackedFile") -> bool:
        return track in self._open

    def get(self, track: "TrackedFile") -> int:
        if track not in self._open:
            if len(self._open) >= MAX_DESCRIPTORS:
                self.release(next(iter(self._open)))
            try:
                self._open[track] = os.open(track.path, os.O_RDONLY | os.O_NONBLOCK)
            except FileNotFoundError:
                raise FileMovedError from None
            if os.fstat(self._open[track]).st_ino != track.inode:
                self.release(track)
                raise FileMovedError
        self._open.move_to_end(track)
        return self._open[track]

    def release(self, track: "TrackedFile") -> None:
        if track in self._open:
            os.close(self._open.pop(track))


class _OpenFollowedFile(File):
    """A followed file that is read through its cached descriptor, and not by its name."""

    followed = True

    def __init__(self, path: str, descriptor: Callable[[], int]) -> None:
        self.path = path
        self._descriptor = descriptor
        self.status = os.fstat(descriptor())
        self.size = self.status.st_size

    def read_into(self, buffer: Any, offset: int, count: int) -> None:
        view = memoryview(buffer)[:count]
        while view and (got := os.preadv(self._descriptor(), [view], offset)):
            view, offset = view[got:], offset + got
        if view:
            raise FileMovedError


class TrackedFile:
    """One followed file, or "track", known by its inode and its content, whatever it is renamed or copied to."""

    def __init__(self, state: dict[str, Any], file_format: FileFormat, descriptors: DescriptorCache) -> None:
        """`state` is what `state()` gave, or for a new one just its `path`, `inode`, `device` and `at`."""
        self.path: str = state["path"]
        self.inode: int = state["inode"]
        self.device: int = state["device"]
        self.at: dict[str, Any] = state["at"]
        self.size: int = state.get("size", 0)
        """The file's size when it was last seen."""
        self.mark = PrefixDigest(*state.get("mark", (0, 0)))
        """The digest of what has been read, or of the whole file if the file is compressed."""
        self.lead = PrefixDigest(*state["lead"]) if state.get("lead") else None
        """The digest of the text up to the first row's end. Without it, content cannot identify the file."""
        self.compressed: bool = state.get("gzipped", False)
        """Stored as "gzipped", whatever its codec."""
        self._ended: bool = state.get("ended", False)
        """Whether it is compressed and read to its end."""
        self._file_format = file_format
        self._descriptors = descriptors
        self._reader: FileReader | None = None
        self._verified: Signature | None = None
        self._drained: Signature | None = None
        self._verdicts: dict[Signature, bool] = {}
        """A cache of which compressed files are copies of this file, which is slow to find out."""
        self.changed_at = time.monotonic()
        self.unnamed = False
        """Whether it has no known name, and is reached only by its descriptor."""

    def state(self) -> dict[str, Any]:
        found = {"path": self.path, "inode": self.inode, "device": self.device, "size": self.size}
        found["gzipped"] = self.compressed
        return found | {"mark": self.mark, "lead": self.lead, "at": self.at, "ended": self._ended}

    @property
    def held(self) -> bool:
        return self in self._descriptors

    @property
    def unread_bytes(self) -> int:
        """The bytes that the file is known to have beyond those that were read."""
        return (0 if self._ended else self.size) if self.compressed else max(0, self.size - self.mark.size)

    def status(self) -> os.stat_result | None:
        """Return None if it is not where it was, or no longer has what was read from it."""
        status = os.fstat(self._descriptors.get(self)) if self.unnamed and self.held else status_of(self.path)
        if status is None or status.st_ino != self.inode:
            return None
        if signature(status) != self._verified:
            try:
                with reading(self.path):
                    if not self._fits(self._file(self.path)):
                        return None
            except FileMovedError:
                return None
            self.device = status.st_dev
            self._verified, self.size, self.changed_at = signature(status), status.st_size, time.monotonic()
        return status

    def has_new_bytes(self, status: os.stat_result) -> bool:
        return not self._ended and signature(status) != self._drained

    def digest_first_row(self) -> None:
        if self.lead is None and self.size:
            file = self._file(self.path)
            self.compressed = codec_of(file) is not None
            self.lead = first_row_digest(file, self._file_format.header_lines)

    def read(self, shown: str, max_bytes: int, complete: bool) -> Chunk | None:
        """Return its next records. A last one with no line end is among them only if the file is `complete`."""
        file = self._file(shown)
        reader, self._reader = self._reader, None
        if reader is None:
            if not (complete or self.compressed):
                file.size, file.growing = self._file_format.finished_size(file, self.mark.size), True
            reader = self._file_format.reader(file, self.at, None)
        before = reader.progress()
        chunk = reader.next(max_bytes)
        mark = PrefixDigest.of(file, file.size if self.compressed else reader.progress())
        lead = self.lead or (
            None if chunk is None or self.compressed else PrefixDigest.of(file, min(mark.size, _LEAD_BYTES))
        )
        # It may have been truncated and written again, under the reader. With no lead, any change might be that.
        now = self._file(shown)
        if not self._fits(now) or (self.lead is None and signature(now.status) != self._verified):
            raise FileMovedError
        self.mark, self.lead, self.at = mark, lead, reader.position()
        if reader.done:
            self._drained, self._ended = signature(file.status), self.compressed
        elif self.compressed:
            self._reader = reader
        if chunk is not None:
            chunk.nbytes = reader.progress() - before
        return chunk

    def try_name(self, path: str) -> bool:
        """Take `path` as its name, if the file there has its inode and content."""
        before = self.path, self.unnamed
        self.path, self.unnamed = path, False
        if self.status() is None:
            self.path, self.unnamed = before
            return False
        return True

    def try_descriptor(self) -> os.stat_result | None:
        """Go on reading through the file's descriptor, if that is still open."""
        self.unnamed = self.held
        return self.status() if self.unnamed else None

    def try_copy(self, path: str, status: os.stat_result, *, short: bool) -> bool:
        """Switch to `path` if it has all that was read. With `short`, accept a copy that was made before that."""
        try:
            file = File(path)
            packed = codec_of(file) is not None and not self.compressed
            if not self.has_same_first_row(file):
                return False
            text_bytes = _text_size(file) if packed else file.size
            ended = packed and (text_bytes - self.mark.size) % (1 << 8 * _GZIP_SIZE_BYTES) == 0
            if short:
                found = not self.compressed and text_bytes < self.mark.size
            else:
                found = self.mark.fits_text(open_content(file)) if packed else self.mark.fits(file)
            if not found:
                return False
            if packed or short:
                self.mark = PrefixDigest.of(file, file.size)
        except ConnectorError:  # It is half written, or has moved on: either way it is not the copy.
            return False
        if packed:
            self.compressed, self._ended = True, ended or short
        elif short:
            self.at = {name: value for name, value in self.at.items() if name != "unended"} | {"offset": file.size}
        self.release()
        self.path, self.inode, self.size, self.unnamed = path, status.st_ino, file.size, False
        return True

    def has_same_first_row(self, file: File) -> bool:
        """Whether `file` has the same first row."""
        return self.lead is not None and self.lead.fits_text(open_content(file))

    def starts_with(self, file: File) -> bool:
        """Whether all the text of `file` is the start of this one. A first row is no proof: it may be a banner."""
        if self.compressed:
            return False
        if codec_of(file) is None:
            return PrefixDigest.of(file, file.size).fits(self._file(self.path))
        if (status := status_of(file.path)) is None or status.st_ino != file.inode or status.st_size != file.size:
            raise FileMovedError
        if signature(status) not in self._verdicts:
            verdict = self._starts_with_text(open_content(file))
            if self.status() is None:  # It was truncated meanwhile.
                raise FileMovedError
            if len(self._verdicts) >= _MAX_VERDICTS:
                self._verdicts.clear()
            self._verdicts[signature(status)] = verdict
        return self._verdicts[signature(status)]

    def release(self) -> None:
        self._descriptors.release(self)
        self._reader = self._verified = self._drained = None

    def _starts_with_text(self, text: Content) -> bool:
        own, step = self._file(self.path), _LEAD_BYTES
        while part := text.peek(step):
            if own.read(text.offset, len(part)) != part:
                return False
            text.skip(len(part))
            step = STEP_BYTES
        return True

    def _fits(self, file: File) -> bool:
        return self.mark.fits(file) and (self.lead is None or self.has_same_first_row(file))

    def _file(self, shown: str) -> _OpenFollowedFile:
        return _OpenFollowedFile(shown, lambda: self._descriptors.get(self))


def first_row_digest(file: File, header_lines: int) -> PrefixDigest | None:
    """Return the digest of the text up to the end of its first row, if that has been written."""
    start = bytes(open_content(file).peek(_LEAD_BYTES))
    *lines, rest = start.lstrip().split(b"\n", header_lines + 1)
    if len(lines) > header_lines:
        return PrefixDigest.of_bytes(start[: len(start) - len(rest)])
    return PrefixDigest.of_bytes(start) if len(start) == _LEAD_BYTES else None


def _text_size(file: File) -> int:
    """A gzip file records the low bits of its text's size, which saves inflating it."""
    if codec_of(file) == "gzip":
        return int.from_bytes(file.read(file.size - _GZIP_SIZE_BYTES, _GZIP_SIZE_BYTES), "little")
    content = open_content(file)
    content.skip(sys.maxsize)
    return content.offset
