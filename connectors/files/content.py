"""A file's content: its bytes, plain or compressed, and its text as UTF-8, whatever it was saved as."""

import codecs
import copy
import gzip
import io
import json
import lzma
import os
import re
import zlib
from abc import ABC, abstractmethod
from typing import Any

import pyarrow as pa

from streamgpu.connectors.files.paths import reading, unreadable
from streamgpu.core.errors import DROP_SPOUT, ConnectorError

STEP_BYTES = 1 << 20
"""How much is held at a time of bytes that are only passed over."""

_PROBE_BYTES = 4 << 10
_COMPRESSED_READ_BYTES = 128 << 10
_MAGIC_BYTES = 10
# Frames that are to be skipped, which pzstd starts with, have sixteen numbers of their own.
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)|(?P<lz4>\x04\x22\x4d\x18)"
    rb"|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\x00)"
)


_UNDECODABLE = "streamgpu.undecodable"

# What cannot be decoded becomes a byte that is not UTF-8, and so costs its own record.
codecs.register_error(_UNDECODABLE, lambda error: ("\udcff", error.end))


def last_line_end(data: bytes | bytearray) -> int:
    """Return the size of the whole lines. A return that is the last byte ends none, since a line feed may follow."""
    end = data.rfind(b"\n") + 1
    return max(end, data.rfind(b"\r", end, len(data) - 1) + 1)


class File:
    """A file as it was when it was first seen. Any thread may read it.

    It holds no descriptor between reads, since a job may be part of the way through thousands of files.
    """

    followed = False
    """Whether it may be renamed or truncated at any moment, so that nothing can be left to be read later."""
    growing = False
    """Whether more may be written after `size`."""
    reads_anywhere = True
    """Whether a small read at any offset is cheap. If not, it is best read once, in order."""

    def __init__(self, path: str) -> None:
        self.path = path
        with reading(path):
            status = os.stat(path)
        self.size = status.st_size
        self.inode = status.st_ino
        self.device = status.st_dev
        self.modified_ns = status.st_mtime_ns
        self.changed_ns = status.st_ctime_ns

    def read_into(self, buffer: Any, offset: int, count: int) -> None:
        view = memoryview(buffer)[:count]
        try:  # Every batch comes here twice, and `reading` would cost it six calls each time.
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                while view and (got := os.preadv(descriptor, [view], offset)):
                    view, offset = view[got:], offset + got
                status = os.fstat(descriptor)  # Afterwards, so that it shows a write that came during the read.
            finally:
                os.close(descriptor)
        except OSError as error:
            raise unreadable(self.path, error) from error
        if status.st_ino != self.inode:
            raise ConnectorError(f'"{self.path}" was replaced while it was being read.')
        if view:
            raise ConnectorError(f'"{self.path}" was cut short while it was being read.')
        self._check_read(status)

    def _check_read(self, status: os.stat_result) -> None:
        """Raise if the bytes that were just read cannot be trusted, given the file's status since."""

    def open_arrow(self) -> pa.NativeFile:
        """Open it for a reader of Arrow's, which must call `check_unchanged` afterwards."""
        return pa.OSFile(self.path)

    def whole_lines(self, offset: int, count: int) -> int:
        """Return the size of the whole lines among `count` bytes, having read only their end."""
        step = _PROBE_BYTES
        while count > 0:
            start = max(0, count - step)
            if found := last_line_end(self.read(offset + start, count - start)):
                return start + found
            count, step = start + bool(start), min(8 * step, STEP_BYTES)  # The byte after a return is seen again.
        return 0

    def check_unchanged(self) -> None:
        self.read(self.size - 1, 1)

    def read(self, offset: int, count: int) -> bytearray:
        data = bytearray(max(0, min(count, self.size - offset)))
        if data:
            self.read_into(data, offset, len(data))
        return data


class Content(ABC):
    """A cursor in a file's text. To move it back, set `offset`."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.offset = 0
        """In the text, which is the file's content once decompressed."""

    @abstractmethod
    def peek(self, count: int) -> bytes | bytearray:
        """Return the next `count` bytes, or all that is left."""

    @abstractmethod
    def skip(self, count: int) -> None:
        """Move on by `count` bytes, or to the end."""

    @abstractmethod
    def progress(self) -> int:
        """How many of the file's stored bytes are behind it."""

    def skip_nuls(self) -> None:
        """Pass the hole that is left when a log is truncated under a writer that keeps its offset."""
        step = 1
        while (data := self.peek(step)).startswith(b"\0"):
            self.skip(len(data) - len(data.lstrip(b"\0")))
            step = min(64 * step, STEP_BYTES)

    def fork(self) -> "Content":
        """Return a second cursor at the same place, which another thread may use."""
        return copy.copy(self)


class PlainContent(Content):
    """The file's own bytes."""

    def peek(self, count: int) -> bytearray:
        return self.file.read(self.offset, count)

    def skip(self, count: int) -> None:
        self.offset = min(self.offset + count, self.file.size)

    def progress(self) -> int:
        return self.offset


class ContentReader(io.RawIOBase):
    """A cursor as a binary file, for a library to read."""

    def __init__(self, content: Content) -> None:
        self._content = content

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._content.peek(len(buffer))
        self._content.skip(len(data))
        buffer[: len(data)] = data
        return len(data)


class StreamedContent(Content):
    """Text that is made, in order, from the rest of another cursor. Moving back means making it again from the start.

    It makes little more than is asked for, so its memory does not depend on how far the data expands.
    """

    def __init__(self, source: Content) -> None:
        super().__init__(source.file)
        self._source, self._source_start = source, source.offset
        self._stream: Any = None
        self._progress = 0
        self._ahead, self._made = b"", 0
        """The text that has been made and not yet passed, and the offset of its end."""

    def peek(self, count: int) -> bytes:
        self.skip(0)
        parts = [self._ahead]
        while (missing := self.offset + count - self._made) > 0 and (part := self._make(missing)):
            parts.append(part)
        self._ahead = b"".join(parts)
        return self._ahead[:count]

    def skip(self, count: int) -> None:
        target = self.offset + count
        if self._stream is None or target < self._made - len(self._ahead):
            self._stream, self._ahead, self._made = self._open(self._input()), b"", 0
        while self._made < target and (part := self._make(target - self._made)):
            self._ahead = part
        self.offset = min(target, self._made)
        self._ahead = self._ahead[len(self._ahead) - (self._made - self.offset) :]

    def progress(self) -> int:
        return self._progress

    def fork(self) -> Content:
        other = copy.copy(self)
        other._source, other._stream, other._progress = self._source.fork(), None, 0
        return other

    @abstractmethod
    def _open(self, source: ContentReader) -> Any:
        """Return the stream that `_read` reads."""

    @abstractmethod
    def _read(self, wanted: int) -> bytes:
        """Return about `wanted` bytes, and none only at the end."""

    def _input(self) -> ContentReader:
        self._source.offset = self._source_start
        return ContentReader(self._source)

    def _make(self, wanted: int) -> bytes:
        try:
            part = self._read(min(wanted, STEP_BYTES))
        except BaseException:
            self._stream = None  # A stream that has failed might pass for one that has ended.
            raise
        self._made += len(part)
        self._progress = max(self._progress, self._source.progress())
        return part


class CompressedContent(StreamedContent):
    """The content of a compressed file, which may have many members or frames."""

    def __init__(self, file: File, codec: str) -> None:
        super().__init__(PlainContent(file))
        self._codec = codec

    def _open(self, source: ContentReader) -> Any:
        if self._codec == "xz":
            return lzma.LZMAFile(source)  # type: ignore[arg-type]
        return pa.input_stream(source, compression=self._codec, buffer_size=_COMPRESSED_READ_BYTES)

    def _read(self, wanted: int) -> bytes:
        try:
            try:
                return bytes(self._stream.read(wanted))
            except OSError:
                if self._codec != "gzip" or isinstance(self._stream, gzip.GzipFile):
                    raise
            # Arrow refuses the zeros that tape archivers leave after a member. Python's slower reader takes them.
            self._stream = gzip.GzipFile(fileobj=self._input())
            self._stream.seek(self._made)
            return bytes(self._stream.read(wanted))
        except EOFError:
            message = f'"{self.file.path}" is a truncated {self._codec} file: it ends in the middle of its data.'
            raise ConnectorError(message) from None
        except (OSError, zlib.error, lzma.LZMAError) as error:
            raise ConnectorError(f'"{self.file.path}" is a damaged {self._codec} file: {error}.') from error


def codec_of(file: File) -> str | None:
    """Return how the file is compressed, which its first bytes say."""
    magic = _MAGIC.match(file.read(0, _MAGIC_BYTES))
    return magic.lastgroup if magic else None


def open_content(file: File) -> Content:
    codec = codec_of(file)
    return CompressedContent(file, codec) if codec else PlainContent(file)


def resume(content: Content, offset: int) -> None:
    content.skip(offset - content.offset)
    if content.offset != offset:
        raise ConnectorError(f'"{content.file.path}" is shorter than the {offset} bytes already read from it.')


class _RecodedContent(StreamedContent):
    """Text in `encoding`, as UTF-8. Arrow's transcoding stream would fail the whole file for one undecodable byte."""

    def __init__(self, source: Content, encoding: str, *, returns_end_lines: bool = False) -> None:
        super().__init__(source)
        self._encoding = encoding
        self._newline = None if returns_end_lines else ""

    def _open(self, source: ContentReader) -> Any:
        errors = "surrogateescape" if self._encoding == "utf-8" else _UNDECODABLE
        return io.TextIOWrapper(io.BufferedReader(source), self._encoding, errors, self._newline)

    def _read(self, wanted: int) -> bytes:
        try:
            return bytes(self._stream.read(wanted).encode(errors="surrogateescape"))
        except ValueError as error:
            raise ConnectorError(f'Cannot read "{self.file.path}": {error}.') from None


def open_text(file: File, encoding: str | None) -> Content:
    """Return a cursor at the start of the text. A byte-order mark says more than `encoding` does."""
    content = open_content(file)
    start = content.peek(_PROBE_BYTES)
    detected = json.detect_encoding(start)
    if detected == "utf-8-sig":
        content.skip(len(codecs.BOM_UTF8))
        encoding = None
    elif detected in ("utf-16", "utf-32"):  # These codecs read the mark themselves.
        encoding = detected
    elif encoding is None and detected.startswith("utf-16") and bytes(4) in (start[0:8:2], start[1:8:2]):
        # Every other byte is NUL. One or two may just be strays in UTF-8.
        raise ConnectorError(f'"{file.path}" seems to be UTF-16 with no byte-order mark. Give encoding="{detected}".')
    if file.followed:  # It is known by offsets in its own bytes.
        if encoding:
            raise ConnectorError(f'"{file.path}" is in {encoding}, and only UTF-8 can be followed.')
        return content
    text = _RecodedContent(content.fork(), encoding) if encoding else content
    start = text.peek(_PROBE_BYTES) if encoding else start
    if b"\n" not in start and b"\r" in start[:-1]:  # So the line ends in quoted cells become line feeds too.
        return _RecodedContent(content, encoding or "utf-8", returns_end_lines=True)
    return text


def check_encoding(file: File, position: dict[str, Any], encoding: str | None) -> None:
    """A position's offset holds under another encoding only if that gives the same text so far."""
    if position.get("encoding") == encoding or not position["offset"]:
        return
    before, now = open_text(file, position.get("encoding")), open_text(file, encoding)
    while (step := min(STEP_BYTES, position["offset"] - now.offset)) > 0 and (part := now.peek(step)):
        if part != before.peek(step):
            raise ConnectorError(
                f'Cannot resume "{file.path}": it was begun with encoding={position.get("encoding")!r}, and what was '
                f"read differs under the new one. Keep that encoding, or {DROP_SPOUT}."
            )
        before.skip(step)
        now.skip(step)
