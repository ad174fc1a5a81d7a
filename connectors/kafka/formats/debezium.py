"""A topic of Debezium's change events: in JSON, or with a registry in Avro. Its messages' keys give the table's key."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from streamgpu.connectors.kafka.formats.base import MessageFormat, NoSampleError, Sample
from streamgpu.connectors.kafka.formats.framing import HEADER_BYTES, FramedDecoder, Path
from streamgpu.connectors.kafka.formats.registry import RegisteredSchema, RegistryClient
from streamgpu.core.errors import ConnectorError
from streamgpu.core.location import mistake
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.avro import schema as avro
from streamgpu.formats.debezium.events import ConnectDecoder
from streamgpu.formats.debezium.table import NEEDS_KEY, DebeziumTable, JsonSample, row_columns, unwrapped
from streamgpu.formats.debezium.wire import from_avro
from streamgpu.formats.messages import VALUE, Encode, MessageDecoder, Messages, SchemaError, Values, blaming, screen
from streamgpu.formats.mixed import decode_by_writer

KeyedSample = Callable[[], Sequence[tuple[bytes | None, bytes]]]
"""Reads the keys and values of some of the topic's messages. Raises NoSampleError if there are none."""


@dataclass
class DebeziumFormat(MessageFormat):
    """Change events. `describe` must be called first. As a `MessageFormat` it decodes the events themselves."""

    kind = "AVRO"

    def describe(self, schema: pa.Schema | None, key: Any, commit_time: Any, sample: KeyedSample) -> DebeziumTable:
        """Settle the table's columns and key, from the arguments, the registry and a sample."""
        pairs: Sequence[tuple[bytes | None, bytes]] = ()
        if self.registry is None or schema is None or key is None:
            with suppress(NoSampleError):
                pairs = sample()
        values = [value for _, value in pairs]
        if values and {value[0] == 0 for value in values} == {self.registry is None}:
            raise mistake(
                "The topic's events start with a schema's id, so they need registry=."
                if self.registry is None
                else "The topic's events have no schema's id, so they are JSON. Leave registry= out."
            )
        events = JsonSample(values if self.registry is None else ())
        if schema is None:
            schema = events.columns() if self.registry is None else self.infer(lambda: values)
        if schema is None:
            raise ConnectorError("The topic has no change event to take the table's columns from. Pass schema=.")
        events.check_columns(schema)
        self.has_message_key = key is None
        """Whether the table's key is that of the messages, and not one that the user named."""
        key = self._key_names([each for each, _ in pairs]) if key is None else key
        self.table = DebeziumTable.of(schema, key, commit_time, events.rows)
        self.decoder(self.table.event_columns(schema))
        return self.table

    def infer(self, sample: Sample) -> pa.Schema:
        assert self.registry is not None
        if (registered := self.registry.latest() or _newest(self.registry, sample())) is None:
            raise ConnectorError(f'The registry has no schema for "{self.subject}". Pass schema=.')
        with blaming(f'The schema for "{self.subject}"'):
            return row_columns(from_avro(_parse(registered)))

    def _key_names(self, keys: Sequence[bytes | None]) -> Sequence[str]:
        """Debezium gives no key to the events of a table that has none, and to a truncation."""
        present = [key for key in keys if key]
        if keys and not present:
            return ()
        if present and present[-1][0] != 0:
            if isinstance(payload := unwrapped(present[-1])[1], dict) and payload:
                return list(payload)
        elif (registry := self._key_registry()) and (found := _newest(registry, present) or registry.latest()):
            with blaming("The schema of the topic's keys"):
                if (names := avro.columns_of(written := _parse(found)).names) != [VALUE] or not written.is_wrapper:
                    return list(names)
        why = "do not name its columns" if present else "are not known, since it is empty"
        raise ConnectorError(f"The topic's keys {why}. {NEEDS_KEY}, or key=[] if it has none.")

    def _key_registry(self) -> RegistryClient | None:
        return self.registry and self.registry.for_subject(self.subject.removesuffix("-value") + "-key")

    def decoder(self, wanted: pa.Schema) -> MessageDecoder:
        if self.registry is None:
            return self.table.json_event_decoder(wanted)
        return _framed(self.registry, wanted, self.table.columns.names)

    def encoder(self, schema: pa.Schema) -> Encode:
        raise mistake('format="debezium" is only read. To write changes, use mode="upsert".')

    def key_decoder(self) -> MessageDecoder:
        return _KeyDecoder(self.table, self._key_registry())


class _KeyDecoder(MessageDecoder):
    """The decoder of keys. Connect has a converter of its own for them, so they may be JSON beside Avro values."""

    name = "keys"

    def __init__(self, table: DebeziumTable, registry: RegistryClient | None) -> None:
        self._columns, self._json = table.key_columns, table.json_key_decoder()
        self._avro = self._json if registry is None else _framed(registry, self._columns)

    def decode(self, messages: Messages, stream: DeviceStream) -> Values:
        rejects, is_framed = screen(messages), np.frombuffer(messages.data, np.uint8)[messages.starts] == 0
        kinds = (is_framed & rejects.good, self._avro), (~is_framed & rejects.good, self._json)
        parts = [(np.flatnonzero(rows), decoder) for rows, decoder in kinds if rows.any()]
        return decode_by_writer(messages, parts, self._columns, rejects, stream)


def _framed(registry: RegistryClient, wanted: pa.Schema, row: Sequence[str] = ()) -> MessageDecoder:
    def make(registered: RegisteredSchema, path: Path) -> MessageDecoder:
        return ConnectDecoder.of_avro(_parse(registered), wanted, row)

    return FramedDecoder(registry, "AVRO", wanted, ConnectDecoder.of_avro(avro.Type("record"), wanted), make)


def _parse(registered: RegisteredSchema) -> avro.Type:
    if registered.kind != "AVRO":
        raise SchemaError(f"is {registered.kind}, and with a registry change events must be Avro")
    return avro.parse(registered.text, (text for _, text in registered.references))


def _newest(registry: RegistryClient, messages: Sequence[bytes]) -> RegisteredSchema | None:
    """Return the schema of the last framed message."""
    framed = (each for each in reversed(messages) if each[0] == 0 and len(each) >= HEADER_BYTES)
    return None if (last := next(framed, None)) is None else registry.by_id(int.from_bytes(last[1:HEADER_BYTES]))
