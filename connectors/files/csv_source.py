"""CSV. Whether a newline ends a record depends on all before it, so framing is serial. Parsing is parallel."""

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
from streamgpu.formats.base import Chunk, Decoded, Decoder
from streamgpu.formats.csv.convert import check_schema
from streamgpu.formats.csv.decoder import CsvDecoder
from streamgpu.formats.csv.infer import infer_type
from streamgpu.formats.csv.scan import END, FAULT, LINES, LONE_RETURN, STRAY_QUOTE, Records, Scanner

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
    def __init__(self, file: File, position: dict[str, int] | None, max_record_bytes: int) -> None:
        self._content = open_text(file)
        self._max_record_bytes = max_record_bytes
        self._line = 1
        self.header = self._read_header()
        if position is not None:
            resume(self._content, position["offset"])
            self._line = position["line"]

    def next(self, max_bytes: int) -> _Records | None:
        content, chunk = self._content, None
        if data := content.peek(max_bytes):
            text = pa.py_buffer(data)
            words = Scanner().scan(text, len(data) < max_bytes, len(data) // _BYTES_PER_RECORD + _PROBE_BYTES)
            if words.size:
                records = Records(text[: words[END, -1]], words)
            else:
                records = _peek_record(content, self._max_record_bytes)
            chunk = _Records(content.file.path, self.header, self._line, records)
            self._pass(records)
        self.done = not content.peek(1)
        return chunk

    def position(self) -> dict[str, int]:
        return {"offset": self._content.offset, "line": self._line}

    def progress(self) -> int:
        return self._content.progress()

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

    def reader(self, file: File, position: dict[str, int] | None, previous: Any) -> Reader:
        reader = _RecordReader(file, position, self.max_record_bytes)
        if reader.header:
            _check_header(file.path, reader.header, self.schema.names, self.inferred)
        return reader

    def decoder(self, wanted: pa.Schema) -> Decoder:
        return _RecordsDecoder(CsvDecoder(wanted, INFERRED if self.inferred else None, self.max_record_bytes))


def _peek_record(content: Content, max_record_bytes: int) -> Records:
    """Return the next record, however long, holding no more of it than shows that it is overlong."""
    ahead, scanner, step = content.fork(), Scanner(), _PROBE_BYTES
    while True:
        data = ahead.peek(step)
        words = scanner.scan(pa.py_buffer(data), len(data) < step, 1)
        if words.size:
            size = min(int(words[END, 0]), max_record_bytes + _LINE_END_BYTES + 1)
            return Records(pa.py_buffer(content.peek(size)), words)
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
