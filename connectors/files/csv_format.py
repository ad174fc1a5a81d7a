"""CSV files: their schema, their headers, and their records, which are cut in order and parsed in parallel."""

import contextlib
import csv
import functools
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from streamgpu.columns.column import Kind, kind_of
from streamgpu.connectors.files.content import (
    STEP_BYTES,
    Content,
    File,
    check_encoding,
    last_line_end,
    open_text,
    resume,
)
from streamgpu.connectors.files.drift import FileLayout, pair_names
from streamgpu.connectors.files.file_format import (
    INFERRED,
    SAMPLE_BYTES,
    SPELLING_BYTES,
    FileFormat,
    FileReader,
    listed,
    origins,
    sample_paths,
)
from streamgpu.connectors.files.hive import folder_values
from streamgpu.connectors.files.lines import count_lines
from streamgpu.connectors.files.output.names import is_sink_output
from streamgpu.connectors.files.remote import open_file
from streamgpu.core.errors import GO_BACK, ConnectorError, suggest
from streamgpu.core.masking import is_secret
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.base import Chunk, Decoded, Decoder, Rows
from streamgpu.formats.csv.convert import check_schema
from streamgpu.formats.csv.decoder import QUOTING_ADVICE, CsvDecoder
from streamgpu.formats.csv.dialect import Dialect, infer_column
from streamgpu.formats.csv.header import (
    FileStart,
    find_delimiter,
    find_named,
    find_unnamed,
    lone_column,
    matched,
    unnamed,
)
from streamgpu.formats.csv.scan import (
    CELLS,
    END,
    FAULT,
    LINE_FEED,
    LINES,
    RETURN,
    STRAY_QUOTE,
    WELL_FORMED,
    CsvRecords,
    Scanner,
)
from streamgpu.formats.options import ENCODING_ADVICE, TextOptions
from streamgpu.formats.spellings import Readings

_PROBE_BYTES = 4 << 10
_START_BYTES = 64 << 10
_MAX_HEADER_BYTES = 1 << 20
_LINE_END_BYTES = len(b"\r\n")
_BYTES_PER_RECORD = 16
"""Bounds the scanner's output: a chunk of shorter records ends early. Columns that the file lacks count too."""
_SURVEYED_FILES = 64
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")
_INHERITED = ("header", "delimiter", "padded")

_PAST_THE_END_BYTES = _LAST_LINE_BYTES = 4 << 10
_TOTALS = re.compile(rb'^"?(?:grand )?totals?:?"?[,;\t|].*\s*\Z', re.I | re.M)


@dataclass(slots=True)
class CsvChunk(Chunk):
    """Whole records of a CSV file, scanned but not yet parsed."""

    dialect: Dialect
    first_line: int
    records: CsvRecords
    layout: FileLayout
    ends_file: bool = False


class CsvReader(FileReader):
    """A reader that cuts a CSV file into records. It is serial, since a newline's meaning depends on all before it.

    Its position is `offset` and `line`, with any `encoding` that was given, and `first_line` unless rows start on the
    second. A followed file's has `header`, and `delimiter` and `padded` if they are not the usual, and `nuls` if it
    starts with so many NULs.

    After a last record that has no line end, `unended` has the same for its start, and whether it had all its cells.
    """

    def __init__(
        self,
        file: File,
        position: dict[str, Any] | None,
        names: Sequence[str] | None,
        max_record_bytes: int,
        options: TextOptions,
        warned: set[str],
        readings: Readings,
    ) -> None:
        """`names` are those that the header should have, if they are known."""
        self._content = open_text(file, options.encoding)
        self._names = names
        self._max_record_bytes = max_record_bytes
        self._options = options
        self._line = 1
        self._unended: dict[str, Any] | None = None
        self._inherited = {name: value for name, value in (position or {}).items() if name in _INHERITED}
        self._nuls = self._skip_nuls((position or {}).get("nuls", 0))
        start = b"" if file.followed else self._content.peek(_START_BYTES)
        start = start if b'"' in start else b""
        self.dialect = Dialect(
            file.path, [], options.delimiter or ",", False, options, warned, start, readings=readings
        )
        self.layout = FileLayout()
        self.quotes_names = False
        self._find_header()
        self._first_line = self._line
        if position is not None:
            check_encoding(file, position, options.encoding)
            if position["offset"] > self._content.offset:
                self._resume(position)

    def next(self, max_bytes: int) -> CsvChunk | None:
        content, header = self._content, self.dialect.header
        records = self._peek_records(max_bytes) if header or not content.file.growing else None
        if records is None:
            self.done = True
            return None
        chunk = CsvChunk(self.dialect, self._line, records, self.layout)
        start, words = content.offset, records.words
        self._pass(records)
        self.done = not content.peek(1)
        self._unended = None
        if self.done and records.data.size == words[END, -1] and records.data[-1] not in (LINE_FEED, RETURN):
            offset, lines = (int(words[word, -2]) if words.shape[1] > 1 else 0 for word in (END, LINES))
            whole = bool(words[CELLS, -1] == len(header) and words[FAULT, -1] == WELL_FORMED)
            self._unended = {"offset": start + offset, "line": chunk.first_line + lines, "whole": whole}
        chunk.ends_file = self.done and not content.file.followed
        return chunk

    def position(self) -> dict[str, Any]:
        position: dict[str, Any] = {"offset": self._content.offset, "line": self._line}
        dialect = self.dialect
        facts: dict[str, Any] = {"unended": self._unended, "encoding": self._options.encoding}
        facts["nuls"] = self._content.file.followed and self._nuls
        if not self._content.file.followed:
            facts["first_line"] = dialect.header and self._first_line != 2 and self._first_line
        elif not dialect.header:
            position |= {"header": []} | self._inherited
        else:
            facts |= {"header": dialect.header, "delimiter": dialect.delimiter.strip(","), "padded": dialect.padded}
        return position | {name: fact for name, fact in facts.items() if fact}

    def progress(self) -> int:
        return self._content.progress()

    def _skip_nuls(self, known: int) -> int:
        """Return how many the file starts with. A follower would otherwise read them all again at each poll."""
        start = self._content.offset
        self._content.skip(known)
        self._content.skip_nuls()
        return self._content.offset - start

    def _peek_records(self, max_bytes: int) -> CsvRecords | None:
        content, dialect = self._content, self.dialect
        if not (data := content.peek(max_bytes)):
            return None
        capacity = len(data) // (_BYTES_PER_RECORD + self.layout.row_bytes) + _PROBE_BYTES
        words = _scan(
            Scanner(dialect.delimiter, dialect.quoting), data, len(data) < max_bytes, content.file.growing, capacity
        )
        if words.size:
            return CsvRecords(pa.py_buffer(data)[: words[END, -1]], words)
        return _peek_record(content, dialect, self._max_record_bytes)

    def _resume(self, position: dict[str, Any]) -> None:
        unended = position.get("unended")
        resume(self._content, position["offset"])
        self._line = position["line"]
        if not unended:
            return
        added = self._content.peek(_LINE_END_BYTES)
        if added.startswith((b"\n", b"\r")):
            self._content.skip(1 + (added == b"\r\n"))
        elif not added:
            self._unended = unended
        elif not unended["whole"]:  # It was rejected, so it can be read again.
            self._content.offset, self._line = unended["offset"], unended["line"]
        else:
            raise ConnectorError(
                f"The record at {self.dialect.path}:{unended['line']} had no line end when it was read, and has been "
                "continued since, so the row that was read may be cut short. To keep that row and go on, put a line "
                f"end after the file's first {position['offset']} bytes. To correct it, {GO_BACK}."
            )

    def _pass(self, records: CsvRecords) -> None:
        self._content.skip(int(records.words[END, -1]))
        self._line += int(records.words[LINES, -1])

    def _find_header(self) -> None:
        """A file that follows another at the same name goes on with that one's header, if it has none of its own."""
        dialect, inherited = self.dialect, self._inherited.get("header")
        if not inherited:
            return self._read_header()
        start = self._content.offset
        with contextlib.suppress(ConnectorError):  # It is a bad record then, and is rejected as one.
            self._read_header()
            if not dialect.header or set(dialect.header) & set(inherited):
                return None
        self._content.offset, self._line = start, 1
        dialect.header, dialect.padded = inherited, self._inherited.get("padded", False)
        dialect.delimiter = self._inherited.get("delimiter", ",")
        return None

    def _read_header(self) -> None:
        """The header stays empty if the file has only blank lines."""
        content, dialect, given = self._content, self.dialect, self._options.header
        self._skip_lines(max(0, (given or 0) - 1))
        if given and given > 1 and content.offset and not content.peek(1):
            raise ConnectorError(f'"{dialect.path}" ends before line {given}, which header= says is its header.')
        if not self._skip_blank_lines():
            return
        skipped, dialect.delimiter = self._find_start()
        self._skip_lines(skipped)
        record = _peek_record(content, dialect, _MAX_HEADER_BYTES)
        if record is None:
            return
        if given == 0:
            names, count = list(self._names or []), record.words[CELLS, 0]
            in_folders = pair_names(names, folder_values(dialect.path)) if count < len(names) else {}
            dialect.header = [name for name in names if name not in in_folders] or list(map(unnamed, range(count)))
            return
        where = f"The header at {dialect.path}:{self._line}"
        self._pass(record)
        if record.words[END, 0] > _MAX_HEADER_BYTES:
            raise ConnectorError(f"{where} is longer than {_MAX_HEADER_BYTES} bytes.")
        if record.words[FAULT, 0] == STRAY_QUOTE:
            raise ConnectorError(
                f"{where} has a stray quote, if its delimiter= is {dialect.delimiter!r}; {QUOTING_ADVICE}."
            )
        try:
            text = record.data.to_pybytes().decode()
            quoting: Any = csv.QUOTE_MINIMAL if dialect.quoting else csv.QUOTE_NONE
            cells = next(csv.reader([text], delimiter=dialect.delimiter, quoting=quoting)) if text.strip() else []
        except UnicodeDecodeError as error:
            raise ConnectorError(f"{where} is not {self._options.encoding or 'UTF-8'}; {ENCODING_ADVICE}.") from error
        except csv.Error as error:
            raise ConnectorError(f"{where} cannot be read: {error}.") from error
        self.quotes_names = dialect.quoting and text.startswith('"') and text.count('"') >= 2 * len(cells)
        dialect.padded = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
        if dialect.padded:
            cells = [re.sub(r'^ +"(.*)" *$', r"\1", cell) for cell in cells]
        dialect.header = matched(cells, self._names or [])

    def _find_start(self) -> FileStart:
        options, where = self._options, f'"{self.dialect.path}"'
        names = None if options.header == 0 else self._names
        titles = options.header is None and not self._content.file.followed
        # Its first line alone settles a clean file.
        found = (
            None
            if names is None
            else find_named(self._lines(_PROBE_BYTES)[:1], names, options.delimiter, False, len(set(names)))
        )
        if found and not (options.decimal == "," and len(names or ()) == 1):
            return found
        lines = self._lines(_START_BYTES)
        delimiter = options.delimiter or (options.decimal == "," and lone_column(lines)) or None
        if names is not None:
            found = find_named(lines, names, delimiter, titles, 1)
        elif titles:
            found = find_unnamed(lines, delimiter, where, self._line)
        return found or FileStart(0, delimiter or find_delimiter(lines, where))

    def _lines(self, size: int) -> list[str]:
        """Return whole lines: about `size` bytes of them, or else one that may be a long header."""
        data = self._content.peek(size)
        if len(data) == size and not last_line_end(data):
            data = self._content.peek(size := _MAX_HEADER_BYTES)
        if len(data) == size:
            data = data[: last_line_end(data) or size]
        if not self.dialect.quoting:
            data = data.replace(b'"', b"'")
        return io.StringIO(data.decode(errors="replace"), newline="").readlines()

    def _skip_lines(self, count: int) -> None:
        while count > 0 and (data := self._content.peek(_PROBE_BYTES)):
            whole = data if len(data) < _PROBE_BYTES else data[: last_line_end(data)]
            end = line.end() if (line := _LINE.match(whole)) else 0
            self._content.skip(end or len(data) - (len(data) == _PROBE_BYTES))  # Its last byte may be a return.
            self._line += bool(end)
            count -= bool(end)

    def _skip_blank_lines(self) -> bool:
        """Return whether anything is left."""
        while data := self._content.peek(_PROBE_BYTES):
            if not (blank := last_line_end(data[: len(data) - len(data.lstrip()) + 1])):
                return True
            self._line += count_lines(data[:blank])
            self._content.skip(blank)
        return False


def _scan(scanner: Scanner, data: bytes | bytearray, at_end: bool, growing: bool, capacity: int) -> Rows:
    """The end of a growing file is that of a line, but perhaps not of a record."""
    if at_end and growing:
        # The scanner wants to see past a quote. Nothing after a line feed changes what it makes of one before it.
        return scanner.scan(pa.py_buffer(data + b"  "), False, capacity)
    return scanner.scan(pa.py_buffer(data), at_end, capacity)


def _peek_record(content: Content, dialect: Dialect, max_record_bytes: int) -> CsvRecords | None:
    """Return the next record, however long, holding no more of it than shows that it is overlong.

    Return None if a growing file ends inside its quotes, unless it is overlong already.
    """
    start, scanner, step = content.offset, Scanner(dialect.delimiter, dialect.quoting), _PROBE_BYTES
    waits = content.file.growing and content.file.size - start <= max_record_bytes
    passed, most = b"", max_record_bytes + _LINE_END_BYTES + 1
    while True:
        data = content.peek(step)
        words = _scan(scanner, data, len(data) < step, waits, 1)
        if words.size or len(data) < step:
            content.offset = start
            return CsvRecords(pa.py_buffer(passed + data)[: min(words[END, 0], most)], words) if words.size else None
        count = scanner.advance()
        passed += data[: min(count, most - len(passed))]
        content.skip(count)
        step = min(8 * step, STEP_BYTES)


class _CsvChunkDecoder(Decoder):
    """The decoder of CSV chunks, which parses them in parallel on the host."""

    name = "decode CSV"
    on_device = False

    def __init__(self, wanted: pa.Schema, inferred: bool, max_record_bytes: int) -> None:
        self._wanted = wanted
        self._settings = INFERRED if inferred else None, max_record_bytes

    def decode(self, chunk: CsvChunk, stream: DeviceStream) -> Decoded:
        if chunk.ends_file and _TOTALS.search(bytes(memoryview(chunk.records.data)[-_LAST_LINE_BYTES:])):
            chunk.dialect.warn("ends with what looks like a row of totals. It is read like any other, so filter it out")
        decoder = CsvDecoder(chunk.layout.stored(self._wanted), *self._settings)
        rows = decoder.decode(chunk.records, chunk.dialect, stream, chunk.first_line)
        path, lines, first_line = chunk.dialect.path, rows.lines, chunk.first_line
        return Decoded(
            chunk.layout.restore(rows.batch, self._wanted, stream),
            rows.batch.rows,
            rows.payloads,
            lambda which, _: origins(path, lines[which] + first_line),
            bad_rows=rows.bad_rows,
            reasons=rows.reasons,
            maskable=not any(map(is_secret, chunk.dialect.header)),
        )


class CsvFileFormat(FileFormat):
    """The CSV format: it infers columns, and matches each file's header to them."""

    def __post_init__(self) -> None:
        check_schema(self.schema)
        self.header_lines = int(self.options.header != 0)
        self._shared = set[str](), Readings(self._survey)

    @staticmethod
    def infer(paths: Sequence[str], max_record_bytes: int, options: TextOptions) -> pa.Schema | None:
        paths, shared = sample_paths(paths), (set[str](), Readings())
        samples: dict[str, list[tuple[Dialect, pa.Array]]] = {}
        for path in paths:
            names = list(samples) or None
            open_reader = functools.partial(CsvReader, open_file(path), None, names, max_record_bytes, options, *shared)
            dialect = open_reader().dialect
            if not dialect.header:
                continue
            if names:
                _check_header(path, dialect.header, names)
            dialect.sample = functools.partial(_sample, open_reader, dialect.header, SPELLING_BYTES, max_record_bytes)
            cells = _sample(open_reader, dialect.header, SAMPLE_BYTES // len(paths), max_record_bytes)
            for name in cells:  # A column with no name and no values is a delimiter at the end of each line.
                if options.header == 0 or not _is_spare(name, dialect.header, cells):
                    samples.setdefault(name, []).append((dialect, cells[name]))
        return pa.schema({name: infer_column(name, each) for name, each in samples.items()}) if samples else None

    def columns_of(self, file: File) -> pa.Schema | None:
        return self._columns(self._open(file, None).dialect.header) or None

    def reader(self, file: File, position: dict[str, Any] | None, previous: Any) -> FileReader:
        reader = self._open(file, position)
        if header := reader.dialect.header:
            _check_header(file.path, header, self.schema.names)
            reader.layout = self.layout(file.path, self._columns(header))
        return reader

    def decoder(self, wanted: pa.Schema) -> Decoder:
        return _CsvChunkDecoder(wanted, self.inferred, self.max_record_bytes)

    def _columns(self, header: Sequence[str]) -> pa.Schema:
        known = set(self.schema.names)
        return pa.schema((name, pa.null()) for at, name in enumerate(header) if name in known or name != unnamed(at))

    def _open(self, file: File, position: dict[str, Any] | None) -> CsvReader:
        options = self.options
        if options.skip_empty_rows is None and is_sink_output(file.path):  # There, delimiters alone are a row of nulls.
            options = replace(options, skip_empty_rows=False)
        settings = self.schema.names, self.max_record_bytes, options, *self._shared
        reader = CsvReader(file, position, *settings)
        dialect = reader.dialect
        # R and FileSink quote all text, names too, so there a bare NA is no text.
        dialect.keeps_na = self.inferred and self.options.null_values is None and not reader.quotes_names
        dialect.has_only_text = all(kind_of(type) is Kind.STRING for type in self.schema.types)
        if not file.followed:  # What its start shows would depend on when that was looked at.
            again, header = functools.partial(CsvReader, file, None, *settings), set(dialect.header)
            typed = [field.name for field in self.schema if self.inferred or kind_of(field.type) is not Kind.STRING]
            typed = [name for name in typed if name in header]
            dialect.sample = functools.partial(_sample, again, typed, SPELLING_BYTES, self.max_record_bytes)
        return reader

    def _survey(self) -> None:
        paths = [] if self.following else sample_paths(self.inputs(), _SURVEYED_FILES)
        for path in paths if len(paths) > 1 else ():
            dialect = self._open(open_file(path), None).dialect
            dialect.sample = functools.cache(dialect.sample)
            for name, cells in dialect.sample().items():
                dialect.note_reading(self.schema.field(name), cells)


def _sample(
    open_reader: Callable[[], CsvReader], names: Sequence[str], size: int, max_record_bytes: int
) -> dict[str, pa.Array]:
    reader = open_reader()
    decoder = CsvDecoder(pa.schema(dict.fromkeys(names, pa.string())), None, max_record_bytes)
    parts, end = [], reader.position()["offset"] + size
    while (left := end - reader.position()["offset"]) > 0 and (chunk := reader.next(left + _PAST_THE_END_BYTES)):
        parts.append(decoder.sample(chunk.records, chunk.dialect))
    return {name: pa.chunked_array([part[name] for part in parts], pa.string()).combine_chunks() for name in names}


def _is_spare(name: str, header: Sequence[str], cells: dict[str, pa.Array]) -> bool:
    return name == unnamed(header.index(name)) and cells[name].null_count == len(cells[name])


def _check_header(path: str, header: Sequence[str], names: Sequence[str]) -> None:
    """A file with none of the columns is more likely to be misread than to have lost them all."""
    if names and set(names).isdisjoint(header):
        raise ConnectorError(
            f'"{path}" has no column "{names[0]}". {suggest(names[0], header)}{listed(header)} If that is not its '
            "header, give header= with its line or False, or delimiter=."
        )
