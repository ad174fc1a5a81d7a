"""Avro object container files. A poll finds whole blocks, which are then decompressed and decoded on every core."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from streamgpu.columns.column import WORD_BYTES
from streamgpu.columns.sizes import ceiling_bytes, cuts
from streamgpu.columns.types import leaves
from streamgpu.connectors.files.content import Content, File, open_content, resume
from streamgpu.connectors.files.drift import FileLayout, check_widens
from streamgpu.connectors.files.file_format import FileFormat, FileReader, blame_sample, origins, union_of_files
from streamgpu.connectors.files.remote import open_file
from streamgpu.core.errors import ConnectorError
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.avro import schema as avro
from streamgpu.formats.avro.blocks import BlockSplitter
from streamgpu.formats.avro.container import (
    COUNT,
    END,
    SIZE,
    START,
    ContainerError,
    ContainerHeader,
    decompress,
    find_blocks,
    read_header,
)
from streamgpu.formats.avro.decoder import AvroDecoder
from streamgpu.formats.avro.read import decode_avro
from streamgpu.formats.base import Chunk, Decoded, Decoder, Rows
from streamgpu.formats.json.decoder import PADDING
from streamgpu.formats.messages import Messages, SchemaError, Values, decode_in_parts
from streamgpu.formats.options import TextOptions
from streamgpu.kernels.kernel import Kernel

_HEADER_PROBE_BYTES = 4 << 10
_USUAL_EXPANSION = 3
_MOST_SCHEMAS = 64


@dataclass(frozen=True, eq=False)
class _AvroFile:
    """What all the chunks of one file share."""

    path: str
    header: ContainerHeader
    layout: FileLayout


@dataclass(slots=True)
class _AvroChunk(Chunk):
    """Whole blocks of a container file, as they are stored."""

    file: _AvroFile
    data: pa.Buffer
    blocks: Rows
    first_record: int


class _AvroReader(FileReader):
    """A reader that cuts a container file at its blocks. Its position is a block's `offset`, and its first `row`."""

    def __init__(self, content: Content, file: _AvroFile | None, position: dict[str, Any]) -> None:
        """`content` is at the first block. `file` is None if there is no header yet."""
        self._content, self._file = content, file
        self._row: int = position.get("row", 0)
        resume(content, max(position.get("offset", 0), content.offset))

    def next(self, max_bytes: int) -> _AvroChunk | None:
        content, file = self._content, self._file
        wanted = max_bytes if file is None or file.header.codec == "null" else max(1, max_bytes // _USUAL_EXPANSION)
        while file is not None and (data := pa.py_buffer(content.peek(wanted))).size:
            try:
                blocks, needed = find_blocks(data, file.header.marker)
            except ContainerError as error:
                raise _damaged(file.path, f"the block at byte {content.offset} {error}") from None
            if len(blocks):
                chunk = _AvroChunk(file, data, blocks, self._row)
                self._row += sum(blocks[:, COUNT].tolist())
                content.skip(int(blocks[-1, END]))
                self.done = not content.peek(1)
                return chunk
            if data.size < wanted:
                if not content.file.growing:
                    raise _damaged(file.path, f"it ends in the middle of the block at byte {content.offset}")
                break
            wanted = needed
        self.done = True
        return None

    def position(self) -> dict[str, Any]:
        return {"offset": self._content.offset, "row": self._row}

    def progress(self) -> int:
        return self._content.progress()


class _AvroChunkDecoder(Decoder):
    """The decoder of chunks of blocks. However far they expand, each part that it returns is of a bounded size."""

    name = "decode Avro"
    on_device = True

    def __init__(self, wanted: pa.Schema, inferred: bool) -> None:
        self._wanted = wanted
        self._inferred = inferred
        self._row_bytes = 2 * WORD_BYTES * (1 + sum(1 for type in wanted.types for _ in leaves(type)))
        self._for_schemas = functools.lru_cache(_MOST_SCHEMAS)(_decoders)

    def kernels(self, on_gpu: bool) -> Sequence[Kernel]:
        return [decode_avro]

    def decode(self, chunk: _AvroChunk, stream: DeviceStream) -> Decoded:
        return _chained(self._parts(chunk, stream))

    def _parts(self, chunk: _AvroChunk, stream: DeviceStream) -> Iterator[tuple[Decoded, bool]]:
        """Yield each part, and whether it is the last."""
        file, most_bytes, first_record = chunk.file, ceiling_bytes(stream), chunk.first_record
        with _reading_avro(file.path):
            splitter, decoder = self._for_schemas(file.header.schema, file.layout.stored(self._wanted))
        done = 0
        while done < len(chunk.blocks):
            blocks = _plain_blocks(chunk, done, most_bytes // 2)
            counts = chunk.blocks[done : done + len(blocks), COUNT]
            done += len(blocks)
            records, found = splitter.split(blocks, counts)
            # A damaged block has fewer records than it claims, and those after it keep their numbers.
            skipped = np.cumsum(counts - found) - (counts - found)
            numbers = first_record + 1 + np.arange(len(records)) + np.repeat(skipped, found)
            first_record += int(counts.sum())
            row_bytes = self._row_bytes + file.layout.row_bytes
            pieces = list(cuts(records.lengths + row_bytes, len(records), most_bytes)) or [(0, 0)]
            for first, count in pieces:
                piece = records if len(pieces) == 1 else _piece(records, first, count)
                is_last = done == len(chunk.blocks) and first + count == len(records)
                values: Values | None = decode_in_parts(decoder, piece, stream)
                while values is not None:
                    yield (
                        self._part(file, piece, numbers[first : first + count], values, stream),
                        is_last and values.rest is None,
                    )
                    values = values.rest() if values.rest else None

    def _part(self, file: _AvroFile, records: Messages, numbers: Rows, values: Values, stream: DeviceStream) -> Decoded:
        if values.parents is not None:
            records, numbers = records.take(values.parents), numbers[values.parents]
        values.batch = file.layout.restore(values.batch, self._wanted, stream)
        if self._inferred and values.reasons is not None:
            values.reasons = blame_sample(values.reasons)
        places = functools.partial(_origins, file.path, numbers)
        return values.as_chunk(len(records), records.payloads, places, maskable=False)


class AvroFileFormat(FileFormat):
    """The Avro container format. Its inferred schema holds the fields of every file's writer."""

    @staticmethod
    def infer(paths: Sequence[str], max_record_bytes: int, options: TextOptions) -> pa.Schema | None:
        return union_of_files(_columns_of, paths)

    def columns_of(self, file: File) -> pa.Schema | None:
        header = _read_header(open_content(file))
        return header and self._columns(file.path, header)

    def reader(self, file: File, position: dict[str, Any] | None, previous: Any) -> FileReader:
        content = open_content(file)
        if (header := _read_header(content)) is None:
            return _AvroReader(content, None, {})
        found = self._columns(file.path, header)
        renamed = self._renamed(found)
        layout = self.layout(
            file.path, pa.schema([each.with_name(renamed.get(each.name, each.name)) for each in found])
        )
        layout = replace(layout, spellings={(new,): old for old, new in renamed.items()} | dict(layout.spellings))
        if self.inferred:
            check_widens(file.path, found, layout.stored(self.schema))
        return _AvroReader(content, _AvroFile(file.path, header, layout), position or {})

    def decoder(self, wanted: pa.Schema) -> Decoder:
        return _AvroChunkDecoder(wanted, self.inferred)

    def finished_size(self, file: File, start: int) -> int:
        """Its reader stops at a block that is half written."""
        return file.size

    def _columns(self, path: str, header: ContainerHeader) -> pa.Schema:
        with _reading_avro(path):
            return _columns(header.schema, None if self.inferred else self.schema)

    def _renamed(self, found: pa.Schema) -> dict[str, str]:
        """Return the schema's name for each of a file's fields that the newest file's writer knows by an alias."""
        lacking = [] if self.inferred else [name for name in self.schema.names if name not in found.names]
        aliases = self._newest_aliases if lacking else {}
        spare = set(found.names) - set(self.schema.names)
        return {old: name for name in lacking for old in [each for each in aliases.get(name, ()) if each in spare][:1]}

    @functools.cached_property
    def _newest_aliases(self) -> dict[str, list[str]]:
        for path in reversed(self.inputs()):
            with contextlib.suppress(ConnectorError, SchemaError):  # The file's own partition reports that.
                if header := _read_header(open_content(open_file(path))):
                    return _writer(header.schema).field_aliases
        return {}


def _read_header(content: Content) -> ContainerHeader | None:
    """Move on to the first block. Return None for a file that is empty, or that has yet to be given all its header."""
    wanted = _HEADER_PROBE_BYTES
    with _reading_avro(content.file.path):
        while (header := read_header(data := content.peek(wanted))) is None and len(data) == wanted:
            wanted *= 8
        if header is None and data and not content.file.growing:
            raise ContainerError("it ends in the middle of its header")
    content.skip(header.size if header else 0)
    return header


def _columns_of(file: File) -> pa.Schema | None:
    header = _read_header(open_content(file))
    with _reading_avro(file.path):
        return header and _columns(header.schema, None)


@functools.lru_cache(_MOST_SCHEMAS)
def _writer(text: str) -> avro.Type:
    return avro.parse(text)


@functools.lru_cache(_MOST_SCHEMAS)
def _columns(text: str, guide: pa.Schema | None) -> pa.Schema:
    """A type that contains itself has columns only as deep as a `guide` goes."""
    writer = _writer(text)
    rows = avro.row_type(writer, guide)
    try:
        return pa.schema(avro.arrow_type(rows) if rows is writer else avro.columns_of(writer))
    except SchemaError:
        if guide is None:
            raise
        return pa.schema(avro.columns_of(writer, guide))


def _decoders(text: str, stored: pa.Schema) -> tuple[BlockSplitter, AvroDecoder]:
    return BlockSplitter(_writer(text)), AvroDecoder(_writer(text), stored)


def _plain_blocks(chunk: _AvroChunk, first: int, enough_bytes: int) -> Messages:
    """Return the blocks from `first` on, decompressed, up to the one that makes `enough_bytes`."""
    blocks, codec, data = chunk.blocks[first:], chunk.file.header.codec, memoryview(chunk.data).cast("B")
    if codec == "null":
        size = int(blocks[-1, END])
        return Messages(pa.py_buffer(b"".join((data[:size], bytes(PADDING)))), size, blocks[:, START], blocks[:, SIZE])
    parts: list[Any] = []
    for start, size in blocks[:, (START, SIZE)].tolist():
        try:
            parts.append(decompress(codec, data[start : start + size]))
        except ContainerError as error:
            record = chunk.first_record + sum(chunk.blocks[: first + len(parts), COUNT].tolist()) + 1
            raise _damaged(chunk.file.path, f"in the block that starts with record {record}, {error}") from None
        if (enough_bytes := enough_bytes - len(parts[-1])) <= 0:
            break
    return Messages.of(parts)


def _piece(records: Messages, first: int, count: int) -> Messages:
    """Return some of the records with only their own bytes, since all of those are copied to the device."""
    starts, lengths = records.starts[first : first + count], records.lengths[first : first + count]
    start, stop = int(starts[0]), int(starts[-1] + lengths[-1])
    return Messages(
        pa.py_buffer(records.data[start : stop + PADDING].to_pybytes()), stop - start, starts - start, lengths
    )


def _chained(parts: Iterator[tuple[Decoded, bool]]) -> Decoded:
    part, is_last = next(parts)
    part.rest = None if is_last else functools.partial(_chained, parts)
    return part


def _origins(path: str, numbers: Rows, rows: Rows, before: int) -> pa.Array:
    return origins(path, numbers[rows], "record ")


def _damaged(path: str, problem: str) -> ConnectorError:
    return ConnectorError(f'Cannot read "{path}" as Avro: {problem}.')


@contextlib.contextmanager
def _reading_avro(path: str) -> Iterator[None]:
    try:
        yield
    except ContainerError as error:
        raise _damaged(path, str(error)) from None
    except SchemaError as error:
        raise _damaged(path, f"its schema {error}") from None
