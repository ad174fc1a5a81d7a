"""Files that have a record on each line. A poll only finds where a chunk ends, so one file is read on every core.

A line ends with LF, CRLF or a lone CR, in any mix.
"""

import ctypes
import functools
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.column import WORD_BYTES
from streamgpu.connectors.files.content import (
    STEP_BYTES,
    Content,
    File,
    PlainContent,
    check_encoding,
    last_line_end,
    open_text,
    resume,
)
from streamgpu.connectors.files.drift import FileLayout
from streamgpu.connectors.files.file_format import FileReader, origins
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.base import Chunk, Rows
from streamgpu.formats.json.decoder import PADDING
from streamgpu.formats.json.lines import end_lines_at_returns
from streamgpu.formats.rejects import OVERLONG_PAYLOAD_BYTES

_PROBE_BYTES = 4 << 10
_DENSITY_BYTES = 1 << 10
_CELLS_PER_BYTE = 2
_SHORTEST_LINE_BYTES = len(b"0\n")
_LINE_END_BYTES = len(b"\r\n")
_LINE_FEED = ord("\n")
_LINE_END = re.compile(rb"[\r\n]")


class LineText(ABC):
    """One file as the lines that its format's decoder takes."""

    layout = FileLayout()
    unit = ""
    """What an origin calls a line, if it is not the file's own."""

    def __init__(self, file: File, position: dict[str, Any], encoding: str | None) -> None:
        self.file = file
        self._encoding = encoding
        check_encoding(file, position, encoding)
        self._start = open_text(file, encoding)

    def open(self) -> Content:
        return self._start.fork()

    def position(self) -> dict[str, Any]:
        return {"encoding": self._encoding} if self._encoding else {}

    @abstractmethod
    def settled_bytes(self, line: bytes, added: bytes, offset: int) -> int:
        """A last `line` with no end was read up to `offset`, and has gained more. Return how much not to reread."""


class _LineNumbers:
    """The line counts of a partition's files, which turn a row's place in the partition into a line of its file.

    Lines are only counted as they are decoded. By the time that an origin is asked for, all earlier chunks have been.
    """

    def __init__(self, text: LineText, resumed_at: int, previous: "_LineNumbers | None") -> None:
        self._text = text
        self._resumed_at = resumed_at
        self._lines_by_file: list[int] = previous._lines_by_file if previous else []
        self._index = len(self._lines_by_file)
        self._lines_by_file.append(0)
        self._lock = threading.Lock()

    def add(self, lines: int) -> None:
        with self._lock:
            self._lines_by_file[self._index] += lines

    def origins(self, rows: Rows, lines_before: int) -> pa.Array:
        return origins(self._text.file.path, rows + (lines_before + self._first_line), self._text.unit)

    @functools.cached_property
    def _first_line(self) -> int:
        line = 1 - sum(self._lines_by_file[: self._index])
        if self._resumed_at:  # Counted only now, so that resuming does not read the file's start again.
            content = self._text.open()
            while (step := min(STEP_BYTES, self._resumed_at - content.offset)) > 0 and (data := content.peek(step + 1)):
                line += count_lines(data[:step]) - (data[step - 1 :] == b"\r\n")
                content.skip(step)
        return line


@dataclass(frozen=True, slots=True)
class _KnownLines:
    """The line numbers of one chunk of a followed file, whose earlier lines may be gone when an origin is asked for."""

    file: File
    first_line: int

    def add(self, lines: int) -> None:
        pass

    def origins(self, rows: Rows, lines_before: int) -> pa.Array:
        return origins(self.file.path, rows + self.first_line)


@dataclass(slots=True)
class LineChunk(Chunk):
    """A byte range of whole lines, which is usually not read until it is decoded."""

    text: LineText
    numbers: _LineNumbers | _KnownLines
    offset: int
    size: int
    data: bytes | bytearray | None = None
    """The text, if framing had to read it."""

    def read(self, stream: DeviceStream) -> pa.Buffer:
        """Return its bytes with `PADDING` to spare."""
        data = stream.staging(self.size + PADDING)
        if self.data is None:
            self.text.file.read_into(data, self.offset, self.size)
        else:
            ctypes.memmove(data.address, pa.py_buffer(self.data).address, self.size)
        return data

    def stage(self, stream: DeviceStream) -> pa.Buffer:
        """`read` it, and put a line feed in place of each lone return."""
        end_lines_at_returns(data := self.read(stream), self.size)
        return data

    def halves(self, staged: pa.Buffer) -> "tuple[LineChunk, LineChunk] | None":
        """Cut its text, once lone returns are line feeds, at a line end near its middle. None if it is one line."""
        data = ctypes.string_at(staged.address, self.size)
        cut = data.find(b"\n", self.size // 2, -1) + 1 or data.rfind(b"\n", 0, self.size // 2) + 1
        if not cut:
            return None
        numbers = self.numbers
        if isinstance(numbers, _KnownLines):
            numbers = _KnownLines(numbers.file, numbers.first_line + data.count(b"\n", 0, cut))
        first = LineChunk(self.text, self.numbers, self.offset, cut, data[:cut])
        return first, LineChunk(self.text, numbers, self.offset + cut, self.size - cut, data[cut:])


class LineReader(FileReader):
    """A reader that cuts a file into chunks of lines.

    Its position is `offset`, with `line` if the file is followed, and what its `LineText` adds.
    """

    def __init__(
        self,
        text: LineText,
        position: dict[str, Any],
        previous: "LineReader | None",
        max_record_bytes: int,
        columns: int = 1,
    ) -> None:
        self._text = text
        self._max_record_bytes = max_record_bytes
        self._columns = columns + text.layout.row_bytes // WORD_BYTES
        self._content = _resumed(text, position["offset"], max_record_bytes)
        resumed_at = position["offset"] and self._content.offset
        self._numbers: _LineNumbers = _LineNumbers(text, resumed_at, previous._numbers if previous else None)
        self._line: int = position.get("line", 1)

    def next(self, max_bytes: int) -> LineChunk | None:
        content = self._content
        file, offset, data = content.file, content.offset, None
        max_bytes = self._fewer_if_dense(max_bytes)
        reads_later = isinstance(content, PlainContent) and file.reads_anywhere and not file.followed
        if reads_later and (size := _probe(content, max_bytes, self._max_record_bytes)):
            content.skip(size)
            self.done = content.offset == file.size
        else:
            data = take_lines(content, max_bytes, self._max_record_bytes)
            size = len(data)
            self.done = not content.peek(1)
        if not size:
            return None
        if data is None or not file.followed:
            return LineChunk(self._text, self._numbers, offset, size, data)
        chunk = LineChunk(self._text, _KnownLines(file, self._line), offset, size, data)
        self._line += count_lines(data)
        return chunk

    def position(self) -> dict[str, Any]:
        line = {"line": self._line} if self._content.file.followed else {}
        return {"offset": self._content.offset} | line | self._text.position()

    def progress(self) -> int:
        return self._content.progress()

    def _fewer_if_dense(self, max_bytes: int) -> int:
        """Each line takes a cell in every column, so a chunk of lines far shorter than a row must be a small one."""
        if self._columns <= _CELLS_PER_BYTE * _SHORTEST_LINE_BYTES or max_bytes <= _PROBE_BYTES:
            return max_bytes
        sample = self._content.peek(_DENSITY_BYTES)
        cells = count_lines(sample) * self._columns
        allowed = len(sample) * _CELLS_PER_BYTE
        return max_bytes if cells <= allowed else max(_PROBE_BYTES, max_bytes * allowed // cells)


def count_lines(data: bytes | bytearray) -> int:
    """Return how many line ends there are."""
    feeds = int(np.count_nonzero(np.frombuffer(data, np.uint8) == _LINE_FEED))
    return feeds + (data.count(b"\r") - data.count(b"\r\n") if b"\r" in data else 0)


def take_lines(content: Content, max_bytes: int, max_record_bytes: int) -> bytes | bytearray:
    """Return whole lines, at least one. Of an overlong one, return just enough for the decoder to reject it."""
    if (data := content.peek(max_bytes)).startswith(b"\0"):
        content.skip_nuls()
        data = content.peek(max_bytes)
    if size := len(data) if len(data) < max_bytes else last_line_end(data):
        content.skip(size)
        return data[:size]
    line, step = bytearray(), _PROBE_BYTES
    while data := content.peek(step):
        end = _LINE_END.search(data)
        size = end.start() if end else len(data)
        line += data[: min(size, max_record_bytes + 1 - len(line))]
        content.skip(size)
        if end:
            content.skip(1 + (content.peek(_LINE_END_BYTES) == b"\r\n"))
            return line + b"\n"
        step = min(8 * step, STEP_BYTES)
    return line


def shortened(payloads: Callable[[Rows], pa.Array], max_record_bytes: int, rows: Rows) -> pa.Array:
    """Cut overlong records to one length, since how much was read of them depends on where chunks fell."""
    whole = payloads(rows)
    starts = pc.binary_slice(whole, 0, min(OVERLONG_PAYLOAD_BYTES, max_record_bytes))
    return pc.if_else(pc.greater(pc.binary_length(whole), max_record_bytes), starts, whole)


def _probe(content: Content, max_bytes: int, max_record_bytes: int) -> int:
    """Return the size of the whole lines among the next `max_bytes`, having read only their end. 0 leaves it open."""
    file, left = content.file, content.file.size - content.offset
    if min(left, max_bytes) > max_record_bytes and content.peek(1) == b"\0":  # A hole would make its line overlong.
        return 0
    return left if left <= max_bytes else file.whole_lines(content.offset, max_bytes)


def _resumed(text: LineText, offset: int, max_record_bytes: int) -> Content:
    """Return a cursor at `offset`, or before it if a line that was read half written has been continued."""
    content = text.open()
    if offset <= content.offset:
        return content
    resume(content, max(content.offset, offset - max_record_bytes - _LINE_END_BYTES - 1))
    earlier = content.offset
    resume(content, offset - 1)
    added = _LINE_END.split(content.peek(_PROBE_BYTES), 1)[0][1:]
    resume(content, offset)
    if added:
        content.offset = earlier
        before = bytes(content.peek(offset - earlier))
        line = before[last_line_end(before + b" ") :].lstrip(b"\0")
        content.skip(len(before) - len(line) + (text.settled_bytes(line, bytes(added), offset) if line else 0))
    return content
