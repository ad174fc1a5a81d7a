"""Makes messages of a sink's rows: which columns become the key, the value, the timestamp and the headers."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamgpu.columns.batch import OP
from streamgpu.columns.column import WordColumn
from streamgpu.connectors.kafka.formats.base import MessageFormat
from streamgpu.connectors.kafka.formats.builtin import ArrowFormat, RawFormat
from streamgpu.connectors.kafka.keys import MessageKey, as_bytes, column_field, has_text
from streamgpu.core.errors import DataError
from streamgpu.core.location import mistake
from streamgpu.formats.base import Rows
from streamgpu.formats.ipc import read_stream
from streamgpu.formats.kafka.builder import OutgoingMessages, nullable_views
from streamgpu.formats.kafka.headers import header_sections
from streamgpu.formats.kafka.layout import NULL

_PER_SECOND = {"s": 1, "ms": 1_000, "us": 1_000_000, "ns": 1_000_000_000}
_LATEST_MS = 1 << 62


@dataclass(frozen=True)
class MessageLayout:
    """A sink's choice of columns for each part of a message."""

    format: MessageFormat
    key: MessageKey
    timestamp: str | None
    headers: Mapping[str, str] | str
    """Each header's column, by the header's name; or one column that has each row's list or map of headers."""
    upserts: bool

    @staticmethod
    def of(format: MessageFormat, key: MessageKey, timestamp: Any, headers: Any, upserts: bool) -> "MessageLayout":
        if timestamp is not None and not isinstance(timestamp, str):
            raise mistake(f"timestamp={timestamp!r} must be the name of a column.")
        if not isinstance(headers, str):
            pairs = list(headers.items()) if isinstance(headers, Mapping) else None
            if isinstance(headers, list | tuple):
                pairs = [(name, name) for name in headers]
            if pairs is None or not all(isinstance(text, str) for pair in pairs for text in pair):
                raise mistake("headers= must be a list of columns, or a mapping of each header's name to its column.")
            headers = dict(pairs)
        return MessageLayout(format, key, timestamp, headers, upserts)

    def check(self, schema: pa.Schema) -> None:
        if isinstance(self.format, ArrowFormat) and (
            self.key.columns or self.timestamp or self.headers or self.upserts
        ):
            raise mistake(
                'A message in format="arrow" has many rows, so it cannot have a key=, a timestamp= or headers=, '
                "or be an upsert."
            )
        if self.upserts and OP in self.key.columns:
            raise mistake(f'key= has "{OP}", so a retraction would never meet its row.')
        if self.key.columns:
            self.key.check_writable(schema)
        if self.timestamp is not None:
            type = column_field("timestamp=", self.timestamp, schema).type
            if not (pa.types.is_timestamp(type) or pa.types.is_date(type) or pa.types.is_integer(type)):
                raise mistake(f'timestamp= needs times or epoch milliseconds, but column "{self.timestamp}" is {type}.')
        for name in self._header_columns():
            type = column_field("headers=", name, schema).type
            if not (has_text(type) or (isinstance(self.headers, str) and _holds_headers(type))):
                raise mistake(
                    f'Column "{name}" is {type}, which cannot be a Kafka header. Make a string column of it. A map, or '
                    'a list of structs with a "key" and a "value", may be all the headers, as headers="column".'
                )

    def value_schema(self, schema: pa.Schema) -> pa.Schema:
        """Where the value is one column, the key and the timestamp are not in it unless there is no other."""
        hidden = {*self._header_columns()} - {*self.key.columns} | ({OP} if self.upserts else set())
        fields = [field for field in schema if field.name not in hidden]
        if isinstance(self.format, RawFormat):
            fields = [field for field in fields if field.name not in (*self.key.columns, self.timestamp)] or fields
        if schema and not fields:
            raise mistake("headers= takes every column, and leaves none for the message's value.")
        return pa.schema(fields, schema.metadata)

    def _header_columns(self) -> Sequence[str]:
        return [self.headers] if isinstance(self.headers, str) else list(self.headers.values())


@dataclass(slots=True)
class EncodedRows:
    """Some rows and their messages. The rows are kept, since the broker may yet refuse some."""

    rows: pa.RecordBatch
    values: pa.Array
    messages: OutgoingMessages

    def rows_in(self, messages: Rows, reasons: pa.Array) -> tuple[pa.RecordBatch, pa.Array]:
        """Return the rows of some messages, each with its message's reason."""
        if len(self.values) == self.rows.num_rows:
            return self.rows.take(messages), reasons
        counts = [read_stream(value.as_py()).num_rows for value in self.values]
        places = pc.index_in(pa.array(np.repeat(np.arange(len(counts)), counts)), pa.array(messages))
        return self.rows.filter(places.is_valid()), reasons.take(places.drop_null())


class MessageEncoder:
    """One task's maker of messages. Making one registers their schemas, if they are framed."""

    def __init__(self, layout: MessageLayout, schema: pa.Schema) -> None:
        values = layout.value_schema(schema)
        self._layout = layout
        self._value_columns = None if values.names == schema.names else values.names
        self._encode_values = layout.format.open_encoder(values)
        self._encode_keys = layout.key.open_encoder(schema) if layout.key.columns else None

    def keys(self, rows: pa.RecordBatch) -> pa.Array | None:
        return None if self._encode_keys is None else self._encode_keys(rows)

    def encode(
        self, rows: pa.RecordBatch, keys: pa.Array | None, *, tombstones: bool = False, with_headers: bool = True
    ) -> EncodedRows:
        layout, now_ms = self._layout, time.time_ns() // 1_000_000
        if tombstones:
            values = pa.nulls(rows.num_rows, pa.large_binary())
        else:
            values = self._encode_values(rows if self._value_columns is None else rows.select(self._value_columns))
        messages = OutgoingMessages(
            len(values),
            None if keys is None else nullable_views(keys),
            nullable_views(values),
            now_ms,
            None if layout.timestamp is None else _milliseconds(rows[layout.timestamp], now_ms),
            _headers(rows, layout.headers) if layout.headers and with_headers else None,
        )
        return EncodedRows(rows, values, messages)


def _milliseconds(times: pa.Array, now_ms: int) -> NDArray[np.int64]:
    """Kafka has no time before 1970, so such a message has no timestamp."""
    if pa.types.is_date(times.type):
        times = times.cast(pa.date64())
    per_second = _PER_SECOND[times.type.unit if pa.types.is_timestamp(times.type) else "ms"]
    counts = times.cast(pa.int64(), safe=False).fill_null(0).to_numpy()
    whole = np.clip(counts, NULL, _LATEST_MS // 1_000) * 1_000 if per_second == 1 else counts // (per_second // 1_000)
    return np.where(times.is_null().to_numpy(zero_copy_only=False), now_ms, np.clip(whole, NULL, _LATEST_MS))


def _holds_headers(type: pa.DataType) -> bool:
    if pa.types.is_map(type):
        return has_text(type.key_type) and has_text(type.item_type)
    is_list = pa.types.is_list(type) or pa.types.is_large_list(type)
    pair = type.value_type if is_list and pa.types.is_struct(type.value_type) else []
    return [field.name for field in pair] == ["key", "value"] and all(has_text(field.type) for field in pair)


def _headers(rows: pa.RecordBatch, headers: Mapping[str, str] | str) -> WordColumn:
    if isinstance(headers, str) and not has_text(rows[headers].type):
        lists = rows[headers]
        if pa.types.is_map(lists.type):
            lists = lists.cast(pa.list_(pa.struct([lists.type.key_field, lists.type.item_field])))
        names, values = map(as_bytes, lists.flatten().flatten())
        if names.null_count:
            raise DataError(f'column "{headers}" has a header with no name.')
        counts = pc.list_value_length(lists).fill_null(0).to_numpy()
        return header_sections(np.concatenate([[0], np.cumsum(counts, dtype=np.int64)]), names, values)
    columns = {headers: headers} if isinstance(headers, str) else headers
    count, width = rows.num_rows, len(columns)
    row, column = np.divmod(np.arange(count * width), width)
    names = as_bytes(pa.array(list(columns))).take(column)
    values = pa.concat_arrays([as_bytes(rows[name]) for name in columns.values()]).take(column * count + row)
    return header_sections(np.arange(count + 1) * width, names, values)
