"""Files of Debezium's change events in JSON, laid out in any way that other JSON may be."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamgpu.connectors.files.content import File
from streamgpu.connectors.files.file_format import SAMPLE_BYTES, FileReader, sample_paths
from streamgpu.connectors.files.json_format import JsonFileFormat, JsonText
from streamgpu.connectors.files.lines import LineChunk, LineReader, shortened, take_lines
from streamgpu.connectors.files.remote import look_at_each
from streamgpu.core.errors import ConnectorError
from streamgpu.core.location import mistake
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.base import Decoded, Decoder
from streamgpu.formats.debezium.changes import ChangeDecoder
from streamgpu.formats.debezium.table import NEEDS_KEY, DebeziumTable, JsonSample
from streamgpu.formats.messages import MessageDecoder
from streamgpu.formats.mixed import decode_by_writer
from streamgpu.formats.options import TextOptions
from streamgpu.formats.text import decode_text


def describe_table(
    paths: Sequence[str], schema: pa.Schema | None, key: Any, commit_time: Any, most_bytes: int, options: TextOptions
) -> DebeziumTable:
    """Settle the table's columns and key. A file has no message keys, so by default a row's key is the whole row."""
    paths = sample_paths(paths)

    def head(file: File) -> bytes:
        content = JsonText(file, {"offset": 0}, pa.schema([]), options).open()
        return bytes(take_lines(content, SAMPLE_BYTES // len(paths), most_bytes))

    events = JsonSample(b"\n".join(look_at_each(head, paths)).splitlines())
    if (schema := events.columns() if schema is None else schema) is None:
        raise ConnectorError("There is no change event to take the table's columns from. Give schema=.")
    events.check_columns(schema)
    if key is None and events.has_partial_befores():
        raise mistake(f"The files' updates or deletes do not repeat the whole row. {NEEDS_KEY}, or key=[] if they do.")
    return DebeziumTable.of(schema, key, commit_time, events.rows)


@dataclass(eq=False)
class DebeziumFileFormat(JsonFileFormat):
    """The format of change events. Its `schema` is the spout's, and its `table` is set before it is used."""

    table: DebeziumTable | None = None

    def __post_init__(self) -> None:
        """The table has checked the columns."""

    def reader(self, file: File, position: dict[str, Any] | None, previous: Any) -> FileReader:
        position = position or {"offset": 0}
        text = JsonText(file, position, pa.schema([]), self.options)
        return LineReader(text, position, previous, self.max_record_bytes, len(self.schema))

    def decoder(self, wanted: pa.Schema) -> Decoder:
        assert self.table is not None
        columns = self.table.event_columns(wanted)
        events = _EventLinesDecoder(self.table.json_event_decoder(columns), columns, self.max_record_bytes)
        return ChangeDecoder(self.table, wanted, events)


class _EventLinesDecoder(Decoder):
    """The decoder of chunks in which each line is an event."""

    on_device = False

    def __init__(self, events: MessageDecoder, columns: pa.Schema, max_record_bytes: int) -> None:
        self.name = f"decode {events.name}"
        self._events, self._columns, self._max_record_bytes = events, columns, max_record_bytes

    def decode(self, chunk: LineChunk, stream: DeviceStream) -> Decoded:
        text, numbers = (
            decode_text(chunk.stage(stream), chunk.size, pa.binary(), self._max_record_bytes, stream),
            chunk.numbers,
        )
        numbers.add(text.span)
        messages = text.messages
        parts = [(text.rejects.good.nonzero()[0], self._events)]
        decoded = decode_by_writer(messages, parts, self._columns, text.rejects, stream).as_chunk(
            len(messages),
            functools.partial(shortened, messages.payloads, self._max_record_bytes),
            lambda which, before: numbers.origins(text.lines[which], before),
            maskable=True,
        )
        decoded.span = text.span
        return decoded
