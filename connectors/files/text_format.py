"""Plain text, such as a server's log: each line is a row with one column."""

import functools
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.connectors.files.content import File
from streamgpu.connectors.files.file_format import FileFormat, FileReader
from streamgpu.connectors.files.lines import LineChunk, LineReader, LineText, shortened
from streamgpu.core.errors import GO_BACK, ConnectorError
from streamgpu.core.location import mistake
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.base import Decoded, Decoder
from streamgpu.formats.options import TextOptions
from streamgpu.formats.text import decode_text, split_lines
from streamgpu.kernels.kernel import Kernel

LINE = "line"
_COLUMNS = pa.schema({LINE: pa.string()})
_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


class _PlainText(LineText):
    """A text file's lines."""

    def settled_bytes(self, line: bytes, added: bytes, offset: int) -> int:
        raise ConnectorError(
            f'The last line of "{self.file.path}" had no line end when it was read, and has been continued since, so '
            f"the row that was read is cut short. To keep that row and go on, put a line end after the file's first "
            f"{offset} bytes. To correct it, {GO_BACK}."
        )


class _TextChunkDecoder(Decoder):
    """The decoder of chunks of text. The host finds the lines, which the device then has where they lie."""

    name = "split lines"
    on_device = True

    def __init__(self, wanted: pa.Schema, type: pa.DataType, max_record_bytes: int) -> None:
        self._wanted, self._type, self._max_record_bytes = wanted, type, max_record_bytes

    def kernels(self, on_gpu: bool) -> Sequence[Kernel]:
        return [] if on_gpu else [split_lines]

    def decode(self, chunk: LineChunk, stream: DeviceStream) -> Decoded:
        rows = decode_text(chunk.stage(stream), chunk.size, self._type, self._max_record_bytes, stream)
        numbers, lines = chunk.numbers, rows.lines
        numbers.add(rows.span)
        keep, bad_rows, reasons = rows.rejects.result(stream)
        batch = Batch(len(lines), {LINE: rows.column} if LINE in self._wanted.names else {}, keep)
        return Decoded(
            chunk.text.layout.restore(batch, self._wanted, stream),
            len(lines),
            functools.partial(shortened, rows.messages.payloads, self._max_record_bytes),
            lambda which, before: numbers.origins(lines[which], before),
            rows.span,
            bad_rows=bad_rows,
            reasons=reasons,
        )


class TextFileFormat(FileFormat):
    """The text format. Any column but `line` comes from a file's folders."""

    def __post_init__(self) -> None:
        if LINE not in self.schema.names or self.schema.field(LINE).type not in _TYPES:
            raise mistake(f'format="text" gives one column, "{LINE}", so schema must have it, as a string or binary.')

    @staticmethod
    def infer(paths: Sequence[str], max_record_bytes: int, options: TextOptions) -> pa.Schema:
        return _COLUMNS

    def columns_of(self, file: File) -> pa.Schema:
        return _COLUMNS

    def reader(self, file: File, position: dict[str, Any] | None, previous: Any) -> FileReader:
        position = position or {"offset": 0}
        text = _PlainText(file, position, self.options.encoding)
        if len(self.schema) > 1:
            text.layout = self.layout(file.path, _COLUMNS)
        return LineReader(text, position, previous, self.max_record_bytes)

    def decoder(self, wanted: pa.Schema) -> Decoder:
        return _TextChunkDecoder(wanted, self.schema.field(LINE).type, self.max_record_bytes)
