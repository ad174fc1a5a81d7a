"""The key of a message: which columns it holds, and how they are written in it."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pyarrow as pa

from streamgpu.columns.column import ArrowColumn, Kind, kind_of
from streamgpu.connectors.kafka.formats.base import MessageFormat
from streamgpu.connectors.kafka.formats.builtin import JsonFormat, make_format
from streamgpu.connectors.kafka.settings import ClientSettings
from streamgpu.connectors.keyed import column_names
from streamgpu.core.errors import suggest
from streamgpu.core.location import mistake
from streamgpu.devices.base import DeviceStream
from streamgpu.expr.arguments import check_choice
from streamgpu.formats.messages import Encode, MessageDecoder, Messages, Values
from streamgpu.formats.rejects import Rejects, cast_each

KeyFormat = Literal["json", "avro", "protobuf"]


@dataclass(frozen=True)
class MessageKey:
    """The columns in a topic's keys. With no `format`, one column is its bytes or its text, and several are JSON."""

    columns: tuple[str, ...]
    format: MessageFormat | None

    @staticmethod
    def of(
        settings: ClientSettings, key: Any, format: KeyFormat | None, registry: Any, subject: str | None, given: Any
    ) -> "MessageKey":
        """Check a connector's `key`, `key_format`, `registry`, `key_subject` and `key_schema`."""
        columns = () if key is None else tuple(column_names(key, "key"))
        if format is None:
            if subject is not None or given is not None:
                raise mistake("key_subject= and key_schema= need key_format=.")
            return MessageKey(columns, None)
        check_choice("key_format", format, get_args(KeyFormat))
        if given is None and (format == "protobuf" or format == "avro") and registry is None:
            raise mistake(f'key_format="{format}" needs registry=, or the schema that bare keys have as key_schema=.')
        if subject is None and registry is not None:
            subject = f"{settings.topic}-key"
        return MessageKey(columns, make_format(settings, format, registry, subject, given))

    def check_writable(self, schema: pa.Schema) -> None:
        fields = self._fields(schema)
        if (format := self._record_format()) is not None:
            format.encoder(fields)

    def check_readable(self, schema: pa.Schema) -> None:
        fields = self._fields(schema)
        if (format := self._record_format()) is not None:
            format.check_readable(fields)
        elif pa.types.is_duration(fields[0].type) or pa.types.is_time(fields[0].type):
            raise mistake(f'Column "{fields[0].name}" is {fields[0].type}, which is read only by a key_format=.')

    def open_encoder(self, schema: pa.Schema) -> Encode:
        """This registers the key's schema, if it is framed."""
        if (format := self._record_format()) is None:
            return lambda batch: as_bytes(batch[self.columns[0]])
        encode = format.open_encoder(self._fields(schema))
        return lambda batch: encode(batch.select(self.columns))

    def decoder(self, wanted: pa.Schema) -> MessageDecoder:
        """`wanted` has at least one of the key's columns, and no others."""
        return _PlainKeyDecoder(wanted[0]) if (format := self._record_format()) is None else format.decoder(wanted)

    def _record_format(self) -> MessageFormat | None:
        return self.format or (JsonFormat(None, "", None) if len(self.columns) > 1 else None)

    def _fields(self, schema: pa.Schema) -> pa.Schema:
        fields = pa.schema(column_field("key=", name, schema) for name in self.columns)
        if self._record_format() is None and not has_text(fields[0].type):
            raise mistake(
                f'Column "{fields[0].name}" is {fields[0].type}, which cannot be a Kafka key. '
                'Make a string column of it, or give key_format="json".'
            )
        return fields


class _PlainKeyDecoder(MessageDecoder):
    """The decoder of keys that are one column's bytes or text. A message with no key has a null there."""

    name = "plain keys"

    def __init__(self, field: pa.Field) -> None:
        self._field = field

    def decode(self, messages: Messages, stream: DeviceStream) -> Values:
        rejects, type, rows = Rejects(len(messages)), self._field.type, np.arange(len(messages))
        keys = messages.payloads(rows).take(pa.array(rows, mask=messages.lengths < 0))
        is_binary = pa.types.is_binary(type) or pa.types.is_large_binary(type) or pa.types.is_binary_view(type)
        for step in [type] if is_binary else [pa.string(), type]:
            keys, bad = cast_each(keys, step)
            rejects.add(bad, f'it is not the text of a {type} for column "{self._field.name}"')
        return Values.of({self._field.name: ArrowColumn(keys)}, rejects, stream)


def column_field(argument: str, name: str, schema: pa.Schema) -> pa.Field:
    if name not in schema.names:
        raise mistake(
            f'{argument} has "{name}", which is no column. {suggest(name, schema.names)}'
            f"They are {', '.join(schema.names)}."
        )
    return schema.field(name)


def has_text(type: pa.DataType) -> bool:
    return kind_of(type) is not None or bool(pa.types.is_decimal(type))


def as_bytes(array: pa.Array) -> pa.Array:
    """Strings and binary values as they are, and others as their text."""
    return (array if kind_of(array.type) is Kind.STRING else array.cast(pa.large_string())).cast(pa.large_binary())
