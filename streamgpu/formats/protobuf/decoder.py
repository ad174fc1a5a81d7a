"""Decodes Protobuf messages of one type. The library parses each, and only the wanted fields are taken from it."""

import functools
from collections.abc import Callable
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError

from streamgpu.columns.column import ArrowColumn, Column
from streamgpu.devices.base import DeviceStream
from streamgpu.formats.base import Rows
from streamgpu.formats.fit import fit
from streamgpu.formats.json.table import TICKS
from streamgpu.formats.messages import MessageDecoder, Messages, Values, screen, spread
from streamgpu.formats.protobuf.files import MessageType
from streamgpu.formats.protobuf.resolution import check_alike, choose_sources
from streamgpu.formats.protobuf.types import SECOND_NS, is_map, is_repeated, is_timestamp, is_wrapper, struct_type
from streamgpu.formats.rejects import Rejects

Reader = Callable[[Any], Any]
_UNFIT = ValueError, OverflowError, pa.ArrowException


class ProtobufDecoder(MessageDecoder):
    """The decoder of Protobuf messages of one type."""

    name = "Protobuf"

    def __init__(
        self,
        writer: MessageType,
        wanted: pa.Schema,
        *,
        declared: pa.Schema | None = None,
        reader: MessageType | None = None,
        binding: bool = True,
    ) -> None:
        """Raises SchemaError. `declared` is the spout's whole schema, from which `wanted` was pruned.

        Where `reader` is another version of the writer's message, fields are matched with it by their numbers.
        """
        self._wanted = wanted
        ours = writer.load()
        theirs = None if reader is None or reader == writer else reader.load()
        written, read = ours.DESCRIPTOR, theirs and theirs.DESCRIPTOR
        sources = choose_sources(written, read, wanted if declared is None else declared, binding=binding)
        by_reader = pa.struct(field for field in wanted if sources.get(field.name, written) is not written)
        by_writer = pa.struct(field for field in wanted if sources.get(field.name) is written)
        check_alike(written, read, by_reader)
        self._parsers = [_MessageParser(theirs, by_reader)] if theirs and by_reader.num_fields else []
        if by_writer.num_fields or not self._parsers:
            self._parsers.append(_MessageParser(ours, by_writer))

    def decode(self, messages: Messages, stream: DeviceStream) -> Values:
        """A message of no bytes is one whose fields all have their defaults."""
        rejects, arrays = screen(messages), dict[str, pa.Array]()
        for parser in self._parsers:
            arrays |= parser.parse(messages, rejects)
        columns: dict[str, Column] = {}
        for field in self._wanted:
            array = arrays[field.name] if field.name in arrays else pa.nulls(len(messages), field.type)
            columns[field.name] = ArrowColumn(fit(array, field.type, field.name, rejects))
        return Values.of(columns, rejects, stream)


class _MessageParser:
    """Parses messages as one class, and takes some of its fields."""

    def __init__(self, cls: Any, wanted: pa.StructType) -> None:
        self._class = cls
        self._as_written = struct_type(cls.DESCRIPTOR, wanted)
        self._readers = _readers(cls.DESCRIPTOR, self._as_written)

    def parse(self, messages: Messages, rejects: Rejects) -> dict[str, pa.Array]:
        present, parse, parsed, bad = np.flatnonzero(rejects.good), self._class.FromString, [], []
        for row, payload in zip(present.tolist(), messages.payloads(present).to_pylist(), strict=True):
            try:
                parsed.append(parse(payload))
            except (DecodeError, UnicodeDecodeError):
                bad.append(row)
        rejects.add(np.array(bad, np.int64), f"malformed Protobuf: it is not a {self._class.DESCRIPTOR.full_name}")
        rows = np.flatnonzero(rejects.good)
        return {name: spread(self._column(name, parsed, rows, rejects), rows, len(messages)) for name in self._readers}

    def _column(self, name: str, parsed: list[Any], rows: Rows, rejects: Rejects) -> pa.Array:
        read, type = self._readers[name], self._as_written.field(name).type
        try:
            return pa.array(list(map(read, parsed)), type)
        except _UNFIT:
            values, bad = [None] * len(parsed), []  # Some time is out of range, or some proto2 string is not UTF-8.
        for index, message in enumerate(parsed):
            try:
                pa.array([value := read(message)], type)
                values[index] = value
            except _UNFIT:
                bad.append(index)
        rejects.add(rows[bad], f'column "{name}" has a value that does not fit {type}')
        return pa.array(values, type)


def _readers(message: Any, type: pa.DataType) -> dict[str, Reader]:
    return {field.name: _field_reader(message.fields_by_name[field.name], field.type) for field in type}


def _field_reader(field: Any, type: pa.DataType) -> Reader:
    """Return what takes the field from its message, as a value that Arrow takes for `type`."""
    name, get = field.name, attrgetter(field.name)
    if is_map(field):
        item = _value_reader(field.message_type.fields[1], type.item_type) or _same
        return lambda message: [(key, item(get(message)[key])) for key in sorted(get(message))]
    if is_repeated(field):
        element = _value_reader(field, type.value_type)
        return lambda message: list(map(element, get(message)) if element else get(message))
    read = _value_reader(field, type)
    if read is None and not field.has_presence:
        return get
    value = read or _same
    if field.has_presence:
        return lambda message: value(get(message)) if message.HasField(name) else None
    return lambda message: value(get(message))


def _value_reader(field: Any, type: pa.DataType) -> Reader | None:
    """Return None if a value will do as it is."""
    if field.enum_type is not None:
        names = {value.number: value.name for value in reversed(field.enum_type.values)}
        return lambda number: names.get(number) or str(number)
    if field.message_type is None:
        return None
    if is_wrapper(field.message_type):
        return attrgetter("value")
    if is_timestamp(field.message_type):
        return functools.partial(_ticks, TICKS[type.unit])
    readers = _readers(field.message_type, type).items()
    return lambda message: {name: read(message) for name, read in readers}


def _ticks(per_second: int, time: Any) -> int:
    fraction, finer = divmod(time.nanos * per_second, SECOND_NS)
    if finer:
        raise ValueError("the time is finer than the column's unit")
    return int(time.seconds * per_second + fraction)


def _same(value: Any) -> Any:
    return value
