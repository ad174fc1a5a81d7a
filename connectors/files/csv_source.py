"""CSV. Whether a newline ends a record depends on all before it, so framing is serial. Parsing is parallel."""

import contextlib
import csv
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamgpu.connectors.files.content import STEP_BYTES, Content, File, open_text, resume
from streamgpu.connectors.files.partition import INFERRED, SAMPLE_BYTES, Reader, Source, origins, sample_files
from streamgpu.core.errors import ConnectorError, suggest
from streamgpu.devices.base import Lane
from streamgpu.formats.base import Chunk, Decoded, Decoder, Rows
from streamgpu.formats.csv.convert import check_schema
from streamgpu.formats.csv.decoder import CsvDecoder
from streamgpu.formats.csv.infer import infer_type
from streamgpu.formats.csv.scan import (
    CELLS,
    END,
    FAULT,
    LINE_FEED,
    LINES,
    LONE_RETURN,
    STRAY_QUOTE,
    WELL_FORMED,
    Records,
    Scanner,
)

_PROBE_BYTES = 4 << 10
_MAX_HEADER_BYTES = 1 << 20
_LINE_END_BYTES = len(b"\r\n")
_BYTES_PER_RECORD = 16
"""Bounds the scanner's output: a chunk of shorter records ends early."""
_OTHER_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars"}


@dataclass(slots=True)
class _Records(Chunk):
    path: str
    header: Sequence[str]
    first_line: int
    records: Records


class _RecordReader(Reader):
    """Its position is `offset` and `line`, with `header` if the file is followed.

    After a last record that has no line end, `unended` has the same for its start, and whether it had all its cells.
    """

    def __init__(self, file: File, position: dict[str, Any] | None, max_record_bytes: int) -> None:
        self._content = open_text(file)
        self._max_record_bytes = max_record_bytes
        self._line = 1
        self._unended: dict[str, Any] | None = None
        self._inherited: list[str] = position.get("header", []) if position else []
        self.header = self._find_header()
        if position is not None and position["offset"] > self._content.offset:
            self._resume(position)

    def next(self, max_bytes: int) -> _Records | None:
        content = self._content
        records = self._peek_records(max_bytes) if self.header or not content.file.growing else None
        if records is None:
            self.done = True
            return None
        chunk = _Records(content.file.path, self.header, self._line, records)
        start, words = content.offset, records.words
        self._pass(records)
        self.done = not content.peek(1)
        self._unended = None
        if self.done and records.data.size == words[END, -1] and records.data[-1] != LINE_FEED:
            offset, lines = (int(words[word, -2]) if words.shape[1] > 1 else 0 for word in (END, LINES))
            whole = bool(words[CELLS, -1] == len(self.header) and words[FAULT, -1] == WELL_FORMED)
            self._unended = {"offset": start + offset, "line": chunk.first_line + lines, "whole": whole}
        return chunk

    def position(self) -> dict[str, Any]:
        position: dict[str, Any] = {"offset": self._content.offset, "line": self._line}
        if self._unended:
            position["unended"] = self._unended
        if self._content.file.followed:
            position["header"] = self.header or self._inherited
        return position

    def progress(self) -> int:
        return self._content.progress()

    def _peek_records(self, max_bytes: int) -> Records | None:
        content = self._content
        if not (data := content.peek(max_bytes)):
            return None
        capacity = len(data) // _BYTES_PER_RECORD + _PROBE_BYTES
        words = _scan(Scanner(), data, len(data) < max_bytes, content.file.growing, capacity)
        if words.size:
            return Records(pa.py_buffer(data)[: words[END, -1]], words)
        return _peek_record(content, self._max_record_bytes)

    def _resume(self, position: dict[str, Any]) -> None:
        content, unended = self._content, position.get("unended")
        if unended:
            resume(content, unended["offset"])
            self._content = content.fork()
        resume(self._content, position["offset"])
        self._line = position["line"]
        if not unended:
            return
        added = self._content.peek(_LINE_END_BYTES)
        if added.startswith((b"\n", b"\r\n")):
            self._content.skip(added.index(b"\n") + 1)
        elif not added:
            self._unended = unended
        elif not unended["whole"]:  # It was rejected, so it can be read again.
            self._content, self._line = content, unended["line"]
        else:
            raise ConnectorError(
                f"The record at {content.file.path}:{unended['line']} had no line end when it was read, and has been "
                "continued since, so the row that was read may be cut short. To keep that row and go on, put a line "
                f"end after the file's first {position['offset']} bytes. To correct it, start afresh."
            )

    def _find_header(self) -> list[str]:
        """A file that follows another at the same name goes on with that one's header, if it has none of its own."""
        if not self._inherited:
            return self._read_header()
        start = self._content.fork()
        with contextlib.suppress(ConnectorError):  # It is a bad record then, and is rejected as one.
            header = self._read_header()
            if not header or set(header) & set(self._inherited):
                return header
        self._content, self._line = start, 1
        return self._inherited

    def _pass(self, records: Records) -> None:
        self._content.skip(int(records.words[END, -1]))
        self._line += int(records.words[LINES, -1])

    def _read_header(self) -> list[str]:
        """Return no names if the file has only blank lines."""
        content = self._content
        while data := content.peek(_PROBE_BYTES):
            if not (blank := data.rfind(b"\n", 0, len(data) - len(data.lstrip())) + 1):
                break
            self._line += data.count(b"\n", 0, blank)
            content.skip(blank)
        if not data:
            return []
        where = f"The header at {content.file.path}:{self._line}"
        record = _peek_record(content, _MAX_HEADER_BYTES)
        if record is None:
            return []
        self._pass(record)
        if record.words[FAULT, 0] == LONE_RETURN:
            raise ConnectorError(f"{where} has a carriage return in it. Lines must end with LF or CRLF.")
        if record.words[END, 0] > _MAX_HEADER_BYTES:
            raise ConnectorError(f"{where} is longer than {_MAX_HEADER_BYTES} bytes.")
        try:
            text = record.data.to_pybytes().decode()
            if record.words[FAULT, 0] == STRAY_QUOTE:
                raise ConnectorError(f"{where} has a stray quote.{_separator_hint(text)}")
            return next(csv.reader([text])) if text.strip() else []
        except UnicodeDecodeError as error:
            raise ConnectorError(f"{where} is not UTF-8. Save the file as UTF-8.") from error
        except csv.Error as error:
            raise ConnectorError(f"{where} cannot be read: {error}.") from error


class _RecordsDecoder(Decoder):
    name = "decode CSV"
    on_device = False

    def __init__(self, decoder: CsvDecoder) -> None:
        self._csv = decoder

    def decode(self, chunk: _Records, lane: Lane) -> Decoded:
        rows = self._csv.decode(chunk.records, chunk.header, lane)
        path, lines, first_line = chunk.path, rows.lines, chunk.first_line
        return Decoded(
            rows.batch,
            rows.batch.rows,
            rows.payloads,
            lambda which, _: origins(path, lines[which] + first_line),
            bad_rows=rows.bad_rows,
            reasons=rows.reasons,
        )


class CsvSource(Source):
    header_lines = 1

    def __init__(self, schema: pa.Schema, *, inferred: bool, max_record_bytes: int) -> None:
        super().__init__(schema, inferred=inferred, max_record_bytes=max_record_bytes)
        check_schema(schema)

    @staticmethod
    def infer(paths: Sequence[str], max_record_bytes: int) -> pa.Schema | None:
        files = sample_files(paths)
        cells: dict[str, list[pa.Array]] = {}
        for file in files:
            reader = _RecordReader(file, None, max_record_bytes)
            header = reader.header
            if not header:
                continue
            cells = cells or {name: [] for name in header}
            _check_header(file.path, header, list(cells), inferred=True)
            if len(header) == 1 and (hint := _separator_hint(header[0])):
                raise ConnectorError(f'The header of "{file.path}" is one column, "{header[0]}".{hint}')
            decoder = CsvDecoder(pa.schema(dict.fromkeys(header, pa.string())), None, max_record_bytes)
            end = reader.position()["offset"] + SAMPLE_BYTES // len(files)
            while (left := end - reader.position()["offset"]) > 0 and (chunk := reader.next(left + _PROBE_BYTES)):
                for name, column in decoder.sample(chunk.records, header).items():
                    cells[name].append(column)
        if not cells:
            return None
        return pa.schema({name: infer_type(pa.chunked_array(parts, pa.string())) for name, parts in cells.items()})

    def reader(self, file: File, position: dict[str, Any] | None, previous: Any) -> Reader:
        reader = _RecordReader(file, position, self.max_record_bytes)
        if reader.header:
            _check_header(file.path, reader.header, self.schema.names, self.inferred)
        return reader

    def decoder(self, wanted: pa.Schema) -> Decoder:
        return _RecordsDecoder(CsvDecoder(wanted, INFERRED if self.inferred else None, self.max_record_bytes))


def _scan(scanner: Scanner, data: bytes | bytearray, at_end: bool, growing: bool, capacity: int) -> Rows:
    """The end of a growing file is that of a line, but perhaps not of a record."""
    if at_end and growing:
        # The scanner wants to see past a quote. Nothing after a line feed changes what it makes of one before it.
        return scanner.scan(pa.py_buffer(data + b"  "), False, capacity)
    return scanner.scan(pa.py_buffer(data), at_end, capacity)


def _peek_record(content: Content, max_record_bytes: int) -> Records | None:
    """Return the next record, however long, holding no more of it than shows that it is overlong.

    Return None if a growing file ends inside its quotes, unless it is overlong already.
    """
    ahead, scanner, step = content.fork(), Scanner(), _PROBE_BYTES
    while True:
        data = ahead.peek(step)
        waits = content.file.growing and content.file.size - content.offset <= max_record_bytes
        words = _scan(scanner, data, len(data) < step, waits, 1)
        if words.size:
            size = min(int(words[END, 0]), max_record_bytes + _LINE_END_BYTES + 1)
            return Records(pa.py_buffer(content.peek(size)), words)
        if len(data) < step:
            return None
        ahead.skip(scanner.advance())
        step = min(8 * step, STEP_BYTES)


def _check_header(path: str, header: list[str], names: list[str], inferred: bool) -> None:
    found, known = set(header), set(names)
    shown = ", ".join(f'"{name[:60]}"' for name in header[:40]) + (", ..." if len(header) > 40 else "")
    if inferred and found != known:
        odd = next(name for name in names + header if name not in found or name not in known)
        raise ConnectorError(
            f'"{path}" {"has" if odd in found else "lacks"} column "{odd}", unlike the file that the schema was '
            "inferred from. Give schema= with the columns that all the files have."
        )
    for name in names:
        if name not in found:
            hint = _separator_hint(header[0]) if len(header) == 1 else ""
            raise ConnectorError(
                f'"{path}" has no column "{name}". {suggest(name, header)}Its header is {shown}.{hint}'
            )
    for name, twin in itertools.pairwise(sorted(header)):
        if name == twin and name in known:
            raise ConnectorError(
                f'"{path}" has more than one column named "{name}". Its first line, which must be the header, is '
                f"{shown}."
            )


def _separator_hint(text: str) -> str:
    others = [name for separator, name in _OTHER_SEPARATORS.items() if separator in text]
    return f" It seems to be separated by {others[0]}, and only commas are read." if others else ""
