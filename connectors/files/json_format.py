"""JSON lines, and JSON whose records span lines."""

import contextlib
import ctypes
import functools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from typing import Any, cast

import pyarrow as pa

from streamgpu.connectors.files.content import Content, ContentReader, File, StreamedContent, last_line_end
from streamgpu.connectors.files.drift import FileLayout, compare
from streamgpu.connectors.files.file_format import (
    SAMPLE_BYTES,
    SPELLING_BYTES,
    FileFormat,
    FileReader,
    blame_sample,
    sample_paths,
)
from streamgpu.connectors.files.hive import folder_values
from streamgpu.connectors.files.lines import LineChunk, LineReader, LineText, shortened, take_lines
from streamgpu.connectors.files.remote import look_at_each
from streamgpu.core.errors import ConnectorError
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.base import Decoded, Decoder, ListsTooLargeError
from streamgpu.formats.csv.header import folded
from streamgpu.formats.json.decoder import PADDING, JsonDecoder, check_schema
from streamgpu.formats.json.infer import infer_schema
from streamgpu.formats.json.reframe import PROBE_BYTES, Reframer, spans_lines
from streamgpu.formats.json.respell import Respelling, advised, as_meant, has_only_quoted_numbers
from streamgpu.formats.messages import list_room
from streamgpu.formats.options import ENCODING_ADVICE, TextOptions
from streamgpu.formats.spellings import Readings
from streamgpu.kernels.kernel import Kernel

_FIRST_LINE_BYTES = 4 << 10
_KEYS_BYTES = 16 << 10
"""How much of a file may show how its keys are spelt."""
_SAMPLE_LINES = 10_000
_LEAST_SAMPLE_LINES = 32
_MOST_DECODERS = 64
_NEXT_RECORD = re.compile(r"[ \t\0]*(?=\{)")
_log = logging.getLogger("streamgpu")


class _ReframedContent(StreamedContent):
    """JSON whose records span lines, as in an array, with one record on each line."""

    def _open(self, source: ContentReader) -> Any:
        return source, Reframer()

    def _read(self, wanted: int) -> bytes:
        source, reframer = self._stream
        while True:
            data = source.read(max(wanted, _FIRST_LINE_BYTES))
            try:
                lines: bytes = reframer.convert(data)
            except ValueError as error:
                raise ConnectorError(f'Cannot read "{self.file.path}": {error}.') from None
            if lines or not data:
                return lines


class JsonText(LineText):
    """A JSON file as the lines that the decoder takes, however the file was laid out and spelt.

    Only a followed file's first line is looked at, since what more showed would depend on the moment.
    """

    def __init__(
        self,
        file: File,
        position: dict[str, Any],
        schema: pa.Schema,
        options: TextOptions,
        readings: Readings | None = None,
    ) -> None:
        super().__init__(file, position, options.encoding)
        self._schema = schema
        self._options = options
        self._readings = readings or Readings()
        self.reframed: bool = position.get("reframed", False) if position["offset"] else self._spans_lines()
        """Whether its lines are made here, one for each record. A position's offset is then in those."""
        self.unit = "record " * self.reframed

    def open(self) -> Content:
        return _ReframedContent(super().open()) if self.reframed else super().open()

    def position(self) -> dict[str, Any]:
        return ({"reframed": True} if self.reframed else {}) | super().position()

    def settled_bytes(self, line: bytes, added: bytes, offset: int) -> int:
        """Half a record was rejected, so it is read again. Whole records before it are not."""
        return len(line) if not added.strip() or _is_closed(line) else _whole_records_size(line)

    @functools.cached_property
    def respelling(self) -> Respelling:
        sample = b"" if self.file.followed else bytes(self.open().peek(SPELLING_BYTES))
        path, readings = self.file.path, self._readings
        ours = {spelling: column[-1] for column, spelling in self.layout.spellings.items()}

        def note(key: str, order: str, date: str) -> None:
            readings.note(path, ours.get(key, key), order, date)

        return Respelling(FileLayout(self.layout.spellings).stored(self._schema), self._options, sample, note)

    def head(self, size: int, max_record_bytes: int) -> bytes:
        """Return the lines that show how its keys are spelt, about `size` bytes of them."""
        if not self.file.followed:
            return bytes(take_lines(self.open(), size, max_record_bytes))
        start = self.open().peek(_FIRST_LINE_BYTES)
        start = start if last_line_end(start) else self.open().peek(_KEYS_BYTES)
        return b"".join(start.lstrip().splitlines()[:1])

    def _spans_lines(self) -> bool:
        if self.file.followed:
            return False
        first, ended, _ = self._start.peek(_FIRST_LINE_BYTES).partition(b"\n")
        if ended and first.startswith(b"{") and first.count(b"{") == first.count(b"}") and first.rstrip()[-1:] == b"}":
            return False
        return spans_lines(bytes(self._start.peek(PROBE_BYTES)))


class _JsonChunkDecoder(Decoder):
    """The decoder of JSON chunks. It decodes a chunk again, respelt, if the chunk has bad records."""

    name = "decode JSON"
    on_device = True

    def __init__(self, wanted: pa.Schema, file_format: "JsonFileFormat") -> None:
        self._wanted = wanted
        self._file_format = file_format
        self._decoders: dict[object, JsonDecoder] = {}
        self._plain = self._decoder(FileLayout())

    def kernels(self, on_gpu: bool) -> Sequence[Kernel]:
        return self._plain.kernels(on_gpu)

    def decode(self, chunk: LineChunk, stream: DeviceStream) -> Decoded:
        return self._decode_first([chunk], stream)

    def _decode_first(self, chunks: list[LineChunk], stream: DeviceStream) -> Decoded:
        """A chunk is halved while its lists would be too large: each "{}" in one takes a word for every field."""
        chunk, *later = chunks
        room: int | None = list_room(stream)
        while True:
            data = chunk.read(stream)
            try:
                part = self._decode(chunk, data, stream, room)
            except ListsTooLargeError:
                if (halves := chunk.halves(data)) is None:
                    room = None
                else:
                    chunk, later = halves[0], [halves[1], *later]
            else:
                part.rest = functools.partial(self._decode_first, later, stream) if later else None
                return part

    def _decode(self, chunk: LineChunk, data: pa.Buffer, stream: DeviceStream, room: int | None) -> Decoded:
        text, numbers, size = cast(JsonText, chunk.text), chunk.numbers, chunk.size
        decoder = self._decoder(text.layout)
        rows = decoder.decode_lines(data, size, stream, room)
        payloads = functools.partial(shortened, rows.payloads, self._file_format.max_record_bytes)
        if len(rows.bad_rows) and (respelling := text.respelling):  # So a clean file pays nothing for it.
            respelt = respelling.apply(ctypes.string_at(data.address, size))
            again = stream.staging(respelt.size + PADDING)
            ctypes.memmove(again.address, respelt.address, respelt.size)
            rows = decoder.decode_lines(again, respelt.size, stream, room)
        reasons, kept = None if rows.reasons is None else advised(rows.reasons), rows.lines
        lines, records = rows.batch.rows + rows.left_out, rows.batch.rows - rows.empty
        numbers.add(lines)
        if self._file_format.inferred and reasons is not None:
            reasons = blame_sample(reasons)
        census = self._file_format.census
        for key, having in rows.unknown_keys.items() if self._file_format.inferred else ():
            census.note_unread(text.file.path, key, len(having))
        if not self._file_format.inferred:
            census.note_absent(rows.absent, records - len(rows.bad_rows))
        return Decoded(
            text.layout.restore(rows.batch, self._wanted, stream),
            records,
            payloads,
            lambda which, before: numbers.origins(which if kept is None else kept[which], before),
            lines,
            bad_rows=rows.bad_rows,
            reasons=reasons,
        )

    def _decoder(self, layout: FileLayout) -> JsonDecoder:
        """An inferred schema may lack keys of the records, and a given one may have fields that they lack."""
        given = self._file_format
        notes_absent = not given.inferred and given.census.awaits_fields
        key = (notes_absent, *layout.spellings.items(), *layout.constants)
        if key not in self._decoders:
            if len(self._decoders) >= _MOST_DECODERS:
                self._decoders.clear()
            self._decoders[key] = JsonDecoder(
                layout.stored(self._wanted),
                max_record_bytes=given.max_record_bytes,
                inferred=given.inferred,
                returns_end_lines=True,
                known=FileLayout(layout.spellings).stored(given.schema) if given.inferred else None,
                notes_absent=notes_absent,
            )
        return self._decoders[key]


class JsonFileFormat(FileFormat):
    """The JSON format: it infers columns, and finds how each file spells their keys."""

    def __post_init__(self) -> None:
        check_schema(self.schema)
        self.columns = _leaves(pa.struct(self.schema))
        self._readings = Readings()
        names = {name for siblings in _siblings(pa.struct(self.schema)) for name in siblings}
        self._keys = {_as_key(name): folded(name) for name in names}

    @staticmethod
    def infer(paths: Sequence[str], max_record_bytes: int, options: TextOptions) -> pa.Schema | None:
        paths = sample_paths(paths)

        def sample(file: File) -> bytes:
            content = JsonText(file, {"offset": 0}, pa.schema([]), options).open()
            most_lines = max(_SAMPLE_LINES // len(paths), _LEAST_SAMPLE_LINES)
            return b"\n".join(_sample(content, most_lines, SAMPLE_BYTES // len(paths), max_record_bytes))

        samples = list(filter(None, look_at_each(sample, paths)))
        if not samples:
            return None
        try:
            while True:
                schema = infer_schema(b"\n".join(samples).split(b"\n"), functools.partial(as_meant, options=options))
                if (respelt := _with_one_spelling(samples, schema)) == samples:
                    break
                samples = respelt
        except ConnectorError as error:
            advice = "" if _is_utf8(samples[0].partition(b"\n")[0]) else f" Its text is not UTF-8: {ENCODING_ADVICE}."
            others = " and the other files" if len(paths) > 1 else ""
            raise ConnectorError(f'In "{paths[0]}"{others}, {error}{advice}') from None
        if options.quoted_numbers is None and has_only_quoted_numbers(b"\n".join(samples)):
            _log.warning('The numbers in "%s" are quoted, so are text unless quoted_numbers=True.', paths[0])
        return schema

    def reader(self, file: File, position: dict[str, Any] | None, previous: Any) -> FileReader:
        position = position or {"offset": 0}
        text = JsonText(file, position, self.schema, self.options, self._readings)
        head = text.head(_FIRST_LINE_BYTES, self.max_record_bytes)
        if not (file.followed or all(key in head for key in self._keys)):
            head = text.head(_KEYS_BYTES, self.max_record_bytes)
        text.layout = self._layout_of(file.path, head)
        return LineReader(text, position, previous, self.max_record_bytes, self.columns)

    def decoder(self, wanted: pa.Schema) -> Decoder:
        return _JsonChunkDecoder(wanted, self)

    def finished_size(self, file: File, start: int) -> int:
        """A last record that is closed needs no line end: nothing that follows can be part of it."""
        size = super().finished_size(file, start)
        if 0 < file.size - size <= self.max_record_bytes and _is_closed(file.read(size, file.size - size)):
            return file.size - (file.read(file.size - 1, 1) == b"\r")
        return size

    def _layout_of(self, path: str, head: bytes) -> FileLayout:
        """The records are parsed only if they may spell a key in another way, lack them all, or be in a partition."""
        unseen = [name for key, name in self._keys.items() if key not in head]
        text = head.decode(errors="replace").casefold() if unseen else ""
        is_wrapped = b"[" in head and not (self.inferred or self.following)
        if not (any(name in text for name in unseen) or is_wrapped or folder_values(path)):
            return FileLayout()
        records = list(_records(head if unseen or folder_values(path) else head.lstrip().partition(b"\n")[0]))
        try:
            spellings, missing = compare(pa.struct(self.schema), _keys_of(records, pa.struct(self.schema)))
        except UnicodeEncodeError:  # A key has half a surrogate pair.
            spellings, missing = {}, []
        lacking = [each[0] for each in missing if len(each) == 1]
        for key, value in records[0].items() if is_wrapped and records and len(lacking) == len(self.schema) else ():
            if isinstance(value, list) and value and isinstance(value[0], dict) and value[0].keys() & lacking:
                raise ConnectorError(
                    f'"{path}" has its records in an array under the key "{key}". Save that array alone, or '
                    f'give a schema= in which "{key}" is a list of structs.'
                )
        keys = {name: spellings.get((name,), name) for name in self.schema.names if name not in lacking}
        patchy = [name for name, key in keys.items() if any(key not in record for record in records)]
        constants = self.folder_constants(path, lacking if records else self.schema.names)
        return FileLayout(spellings, constants, self.folder_constants(path, patchy))


def _records(lines: bytes) -> Iterator[dict[str, Any]]:
    """Yield the first record of each line that has one. The decoder rejects the others."""
    decoder = json.JSONDecoder()
    for line in lines.splitlines():
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(record := decoder.raw_decode(line.decode().lstrip(" \t\0"))[0], dict):
                yield record


def _keys_of(values: list[Any], guide: pa.DataType) -> pa.DataType:
    """Return the keys that some values have, as a struct, wherever `guide` has a struct."""
    if pa.types.is_map(guide):
        return _keys_of(
            [each for value in values if isinstance(value, dict) for each in value.values()], guide.item_type
        )
    if not pa.types.is_struct(guide):
        within = [each for value in values if isinstance(value, list) for each in value] if guide.num_fields else []
        return _keys_of(within, guide.value_type) if within else pa.null()
    members: dict[str, list[Any]] = {}
    for value in values:
        for key, member in value.items() if isinstance(value, dict) else ():
            members.setdefault(key, []).append(member)
    guides = {folded(field.name): field.type for field in guide}
    return pa.struct({key: _keys_of(each, guides.get(folded(key), pa.null())) for key, each in members.items()})


def _siblings(type: pa.DataType) -> Iterator[list[str]]:
    """Yield the names of each struct's fields, at every depth."""
    if pa.types.is_struct(type):
        yield type.names
    for index in range(type.num_fields):
        yield from _siblings(type.field(index).type)


def _as_key(name: str) -> bytes:
    return json.dumps(name, ensure_ascii=False).encode()


def _with_one_spelling(samples: list[bytes], schema: pa.Schema) -> list[bytes]:
    """Two keys that differ only in case or spacing are one, unless some file's sample has both."""
    for names in _siblings(pa.struct(schema)):
        firsts: dict[str, str] = {}
        for name in names:
            if (first := firsts.setdefault(folded(name), name)) != name:
                old, new = (re.compile(re.escape(_as_key(each)) + rb"\s*:") for each in (name, first))
                if not any(old.search(sample) and new.search(sample) for sample in samples):
                    samples = [(_as_key(first) + b":").join(old.split(sample)) for sample in samples]
    return samples


def _is_closed(line: bytes | bytearray) -> bool:
    """Whether a line has nothing but whole objects."""
    line = line.strip(b" \t\r\0")
    if not (line.startswith(b"{") and line.endswith(b"}")):
        return False
    try:
        (reframer := Reframer()).convert(line)
        reframer.convert(b"")
    except ValueError:
        return False
    return True


def _whole_records_size(line: bytes) -> int:
    """Return where the last record starts, in a line that may have several."""
    text, decoder, start = line.decode("latin-1"), json.JSONDecoder(), 0
    with contextlib.suppress(ValueError, RecursionError):
        while following := _NEXT_RECORD.match(text, decoder.raw_decode(text, start)[1]):
            start = following.end()
    return start


def _is_utf8(line: bytes) -> bool:
    return line.decode(errors="ignore").encode() == line


def _leaves(type: pa.DataType) -> int:
    return sum(_leaves(field.type) for field in type) if pa.types.is_struct(type) else 1


def _sample(content: Content, max_lines: int, max_bytes: int, max_record_bytes: int) -> list[bytes]:
    lines: list[bytes] = []
    step = min(_KEYS_BYTES, max_bytes)
    while len(lines) < max_lines and max_bytes > 0 and (data := take_lines(content, step, max_record_bytes)):
        found = [line for line in bytes(data).splitlines() if line.strip() and len(line) <= max_record_bytes]
        lines += found
        max_bytes -= sum(map(len, found))
    return lines
