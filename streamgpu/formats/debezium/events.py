"""Decodes the messages that Kafka Connect writes, a change event or its key, by the schema that each one has."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamgpu.columns.column import ArrowColumn, Column
from streamgpu.devices.base import DeviceStream
from streamgpu.devices.cpu import HOST
from streamgpu.formats.avro import schema as avro
from streamgpu.formats.avro.decoder import AvroDecoder
from streamgpu.formats.base import Rows
from streamgpu.formats.debezium.scan import starts_with
from streamgpu.formats.debezium.values import ValueReader, flags, struct_of, unavailable
from streamgpu.formats.debezium.wire import DecimalSpelling, WireType, from_avro, from_connect
from streamgpu.formats.encoded import JsonMessageDecoder
from streamgpu.formats.messages import (
    ABSENT,
    NO_SHARED_FIELD,
    MessageDecoder,
    Messages,
    SchemaError,
    Values,
    screen,
    spread,
)
from streamgpu.formats.mixed import decode_by_writer
from streamgpu.formats.rejects import Rejects

BEFORE, AFTER = "before", "after"
UNAVAILABLE = "unavailable"
"""The struct of an event that says, for each field of `after`, whether Debezium left its value out."""

_WRAPPER = pa.schema({"schema": pa.string(), "payload": pa.string()})
_NOTHING = (
    r'^\s*(null|\{\s*"schema"\s*:.*"payload"\s*:\s*null\s*\}|\{\s*"payload"\s*:\s*null\s*(,\s*"schema".*)?\})?\s*$'
)
_MAX_SCHEMAS = 64
_EVENT_START = b'{"before"'
"""How Debezium starts a bare event, which then needs no search for a wrapper."""
_WRAPPER_START = re.compile(rb'\{"schema":(\{.*?\}),"payload":\{')


class ConnectDecoder(MessageDecoder):
    """The decoder of one writer's messages: the format's own decoder reads them, and their values are converted."""

    name = "Debezium"

    def __init__(
        self,
        wire: WireType,
        wanted: pa.Schema,
        values: ValueReader,
        make_decoder: Callable[[pa.Schema], MessageDecoder],
        row: Sequence[str] = (),
    ) -> None:
        """`row` names all of a table's columns, if the messages are its events. Raises SchemaError."""
        self._wire, self._wanted, self._values, self._is_event = wire, wanted, values, bool(row)
        if wire.form != "struct":
            raise SchemaError("is not that of a record")
        if row and AFTER in wire.members and wire.members[AFTER].members.keys().isdisjoint(row):
            raise SchemaError(NO_SHARED_FIELD)
        self._decoder = make_decoder(pa.schema(values.stored(wire, pa.struct(wanted))))

    @staticmethod
    def of_avro(writer: avro.Type, wanted: pa.Schema, row: Sequence[str] = ()) -> "ConnectDecoder":
        return ConnectDecoder(
            from_avro(writer), wanted, ValueReader(False), functools.partial(AvroDecoder, writer), row
        )

    def decode(self, messages: Messages, stream: DeviceStream) -> Values:
        rejects, decoded = screen(messages), self._decoder.decode(messages, HOST)
        rejects.add(decoded.bad_rows, decoded.reasons)
        kept, batch = decoded.kept_rows(HOST), decoded.batch.to_arrow(HOST)
        if len(kept) < len(messages):
            rejects.skip(np.delete(np.arange(len(messages)), kept))
        stored, inner = dict(zip(batch.schema.names, batch.columns, strict=True)), Rejects(len(kept))
        arrays = {UNAVAILABLE: self._take_out_placeholders(stored, inner)} if self._is_event and AFTER in stored else {}
        for field in (field for field in self._wanted if field.name in stored):
            path = "" if self._is_event and field.name in (BEFORE, AFTER) else field.name
            wire = self._wire.members[field.name]
            arrays[field.name] = self._values.convert(stored[field.name], wire, field.type, path, inner)
        if not inner.good.all():
            rejects.add_elements(inner, np.searchsorted(kept, np.arange(len(messages))))
        columns: dict[str, Column] = {}
        for field in self._wanted:
            array = arrays[field.name] if field.name in arrays else pa.nulls(len(kept), field.type)
            columns[field.name] = ArrowColumn(spread(array, kept, len(messages)))
        return Values.of(columns, rejects, stream)

    def _take_out_placeholders(self, stored: dict[str, pa.Array], rejects: Rejects) -> pa.Array:
        """Put the value in `before` in place of each placeholder in `after`, or else null. Return where it is null."""
        before, after = (_fields(stored[side]) if side in stored else {} for side in (BEFORE, AFTER))
        for name, values in before.items():
            rejects.add(np.flatnonzero(unavailable(values)), f'the row before the change lacks its value of "{name}"')
        lacking = {name: unavailable(values) for name, values in after.items()}
        for name, rows in lacking.items():
            if rows.any():
                old = before[name] if name in before else pa.nulls(len(rows), after[name].type)
                after[name] = pa.concat_arrays([after[name], old]).take(np.arange(len(rows)) + rows * len(rows))
                rows &= flags(old.is_null())
        stored[AFTER] = struct_of(stored[AFTER].type, list(after.values()), stored[AFTER])
        type, none = self._wanted.field(UNAVAILABLE).type, np.zeros(len(stored[AFTER]), np.bool_)
        return struct_of(type, [pa.array(lacking.get(name, none)) for name in type.names], stored[AFTER])


def _fields(struct: pa.Array) -> dict[str, pa.Array]:
    return dict(zip(struct.type.names, struct.flatten(), strict=True))


class ConnectJsonDecoder(MessageDecoder):
    """The decoder of what Connect's JSON converter writes: a bare payload, or one that is wrapped with its schema."""

    name = "Debezium's JSON"

    def __init__(
        self, wanted: pa.Schema, bare: WireType, decimals: DecimalSpelling | None, row: Sequence[str] = ()
    ) -> None:
        """`bare` is how a payload with no schema is written. `row` is as for a `ConnectDecoder`."""
        self._wanted, self._row, self._values = wanted, row, ValueReader(True, decimals)
        self._bare = ConnectDecoder(bare, wanted, self._values, JsonMessageDecoder, row)
        self._untold = bare.members
        """For the fields that a wrapper's schema does not describe, which would otherwise be read as nulls."""
        self._wrappers = JsonMessageDecoder(_WRAPPER)
        self._decoder = functools.lru_cache(_MAX_SCHEMAS)(self._decoder_for)

    def decode(self, messages: Messages, stream: DeviceStream) -> Values:
        rejects = screen(messages.without_empty())
        unsure = rejects.good & ~starts_with(messages, _EVENT_START)
        if not unsure.any() and rejects.good.any():
            only = np.flatnonzero(rejects.good), self._bare
            return decode_by_writer(messages, [only], self._wanted, rejects, stream)
        if unsure.any() and (values := self._decode_alike(messages, rejects.good, stream)) is not None:
            return values
        schemas, payloads = self._unwrap(replace(messages, lengths=np.where(unsure, messages.lengths, ABSENT)))
        bare = np.flatnonzero(flags(payloads.is_null()) & rejects.good)
        blank = bare[unsure[bare]]
        rejects.skip(blank[flags(pc.match_substring_regex(messages.payloads(blank), _NOTHING))])
        if payloads.null_count < len(payloads):
            whole = spread(messages.payloads(bare), bare, len(messages))
            messages = Messages.of_array(pc.coalesce(payloads.cast(pa.binary()), whole))
        distinct = schemas.dictionary_encode()
        writers = np.where(rejects.good, distinct.indices.fill_null(-1).to_numpy(), -2)
        order = np.argsort(writers, kind="stable")
        parts: list[tuple[Rows, MessageDecoder]] = []
        for rows in np.split(order, np.flatnonzero(np.diff(writers[order])) + 1):
            if len(rows) and (writer := writers[rows[0]]) >= -1:
                decoder = self._bare if writer < 0 else self._decoder(distinct.dictionary[writer].as_py())
                if isinstance(decoder, str):
                    rejects.add(rows, f"the message's schema {decoder}")
                else:
                    parts.append((rows, decoder))
        return decode_by_writer(messages, parts, self._wanted, rejects, stream)

    def _decode_alike(self, messages: Messages, good: NDArray[np.bool_], stream: DeviceStream) -> Values | None:
        """Decode the payloads where they lie, if all have the very wrapper of the longest, and none is bad.

        A wrapper is several times as long as its payload, and this only compares it.
        """
        longest = messages.payloads(np.array([np.argmax(messages.lengths * good)]))[0].as_py()
        if not (start := _WRAPPER_START.match(longest)) or not start[1].isascii():
            return None
        alike = good & starts_with(messages, start[0])
        alike[alike] = np.frombuffer(messages.data, np.uint8)[(messages.starts + messages.lengths - 1)[alike]] == ord(
            "}"
        )
        others = np.flatnonzero(good & ~alike)
        if not alike.any() or not flags(pc.match_substring_regex(messages.payloads(others), _NOTHING)).all():
            return None
        if isinstance(decoder := self._decoder(start[1].decode()), str):
            return None
        lengths = np.where(alike, messages.lengths - start.end(), np.where(good, ABSENT, messages.lengths))
        payloads = replace(messages, starts=messages.starts + alike * (start.end() - 1), lengths=lengths)
        values = decoder.decode(payloads.without_empty(), stream)
        return None if len(values.bad_rows) else values

    def _unwrap(self, messages: Messages) -> tuple[pa.Array, pa.Array]:
        """Return the JSON text of each message's schema and payload, or nulls if it has no wrapper or is damaged."""
        values = self._wrappers.decode(messages, HOST)
        batch, kept = values.batch, values.kept_rows(HOST)
        schemas, payloads = (spread(array, kept, batch.rows) for array in batch.to_arrow(HOST).columns)
        is_wrapped = flags(pc.starts_with(payloads, "{"))
        if not self._row:  # A key may have a column named "payload".
            is_wrapped &= flags(pc.starts_with(schemas, "{"))
        if is_wrapped.all():
            return schemas, payloads
        return pc.if_else(is_wrapped, schemas, None), pc.if_else(is_wrapped, payloads, None)

    def _decoder_for(self, schema: str) -> MessageDecoder | str:
        try:
            wire = from_connect(json.loads(schema))
            told = {name: member for name, member in wire.members.items() if member.members or member.form != "struct"}
            wire = replace(wire, members=self._untold | told)
            return ConnectDecoder(wire, self._wanted, self._values, JsonMessageDecoder, self._row)
        except SchemaError as error:
            return str(error)
        except (ValueError, RecursionError):
            return "is not JSON"
