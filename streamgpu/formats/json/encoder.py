"""Encodes record batches as JSON objects, on the host."""

import ctypes
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.core.location import mistake
from streamgpu.core.time import DAY_SECONDS
from streamgpu.devices.cpu import HOST
from streamgpu.formats.json import write
from streamgpu.formats.json.table import TICKS
from streamgpu.formats.json.vectors import WIDTH
from streamgpu.formats.options import JsonStyle
from streamgpu.formats.stand_ins import StandIns, for_json

_UTC_LETTER = ord("Z")
_VALUE_BYTES = 24
"""A guess at the size of a value that has no text yet."""


class JsonEncoder:
    """The encoder of each row as one JSON object, with no spaces, and with every column in order.

    Threads may share it.
    """

    def __init__(self, schema: pa.Schema, style: JsonStyle = "default") -> None:
        self._style = style
        self._stand_ins = StandIns(schema, for_json)
        for field in self._stand_ins.schema:
            _check(field.type, field.name)

    def encode(self, batch: pa.RecordBatch, *, newline: bool) -> pa.LargeBinaryArray:
        """The objects lie back to back, and fill the array's data buffer."""
        batch = self._stand_ins.convert(batch)
        # An empty array need not have buffers.
        after = b"\n" if newline else b""
        steps = list(_members(batch.schema, batch.columns, self._style, after)) if batch.num_rows else []
        offsets, data = _run(steps, batch.num_rows)
        buffers = [None, pa.py_buffer(offsets), data.slice(0, int(offsets[-1]))]
        return pa.Array.from_buffers(pa.large_binary(), batch.num_rows, buffers)


@dataclass(slots=True)
class _Step:
    """One instruction of the program that the encoder's kernel follows for each row."""

    kind: int
    text: bytes
    array: pa.Array | None = None
    """Its nulls are the step's, and so are its values or offsets."""
    data: pa.Buffer | None = None
    setting: int = 0
    zone: int = 0

    def words(self, text_address: int) -> tuple[int, ...]:
        bitmap = offset = values = 0
        if self.array is not None:
            buffers, offset = self.array.buffers(), self.array.offset
            bitmap = buffers[0].address if self.array.null_count else 0
            values = buffers[1].address if self.kind != write.STRUCT else 0
        data = self.zone if self.data is None else self.data.address
        return self.kind, text_address, len(self.text), bitmap, offset, values, data, self.setting


def _kind(type: pa.DataType) -> int | None:
    types = pa.types
    if types.is_integer(type) or types.is_duration(type) or types.is_null(type):
        return write.UNSIGNED if types.is_uint64(type) else write.SIGNED
    if type in _TEXT_TYPES or types.is_fixed_size_binary(type):
        return write.STRING
    return next((kind for matches, kind in _KINDS if matches(type)), None)


_TEXT_TYPES = {pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()}
_KINDS = (
    (pa.types.is_floating, write.FLOAT),
    (pa.types.is_timestamp, write.TIMESTAMP),
    (pa.types.is_boolean, write.BOOLEAN),
    (pa.types.is_date, write.DATE),
    (pa.types.is_time, write.TIME_OF_DAY),
    (pa.types.is_decimal, write.DECIMAL),
    (pa.types.is_struct, write.STRUCT),
    (pa.types.is_list, write.LIST),
    (pa.types.is_large_list, write.LIST),
    (pa.types.is_fixed_size_list, write.LIST),
    (pa.types.is_map, write.LIST),
)


def _check(type: pa.DataType, path: str) -> None:
    if pa.types.is_dictionary(type):
        _check(type.value_type, path)
    elif _kind(type) is None:
        raise mistake(f'column "{path}" has type {type}, which cannot be written as JSON. Cast it, or leave it out.')
    for index in range(type.num_fields):
        field = type.field(index)
        _check(field.type, f"{path}.{field.name}" if pa.types.is_struct(type) else f"{path}[]")


def _members(
    fields: pa.Schema | pa.StructType, arrays: list[pa.Array], style: JsonStyle, after: bytes = b""
) -> Iterator[_Step]:
    before = b"{"
    for field, array in zip(fields, arrays, strict=True):
        yield from _steps(before + _key(field.name), array, style)
        before = b","
    yield _Step(write.TEXT_ONLY, (b"}" if arrays else b"{}") + after)


@functools.lru_cache(maxsize=1 << 12)
def _key(name: str) -> bytes:
    return json.dumps(name, ensure_ascii=False).encode() + b":"


def _steps(text: bytes, array: pa.Array, style: JsonStyle) -> list[_Step]:
    """The steps that write `text` and then a row's value."""
    type = array.type
    if pa.types.is_dictionary(type):
        return _steps(text, array.dictionary_decode(), style)
    kind = _kind(type)
    assert kind is not None
    if kind == write.STRUCT:
        members = list(_members(type, [array.field(index) for index in range(type.num_fields)], style))
        return [_Step(kind, text, array, setting=len(members)), *members]
    if kind == write.LIST:
        return [_list_step(text, array, style)]
    if kind >= write.STRING:
        if kind != write.STRING:
            array = (array.cast(pa.float32()) if pa.types.is_float16(type) else array).cast(pa.large_string())
        return [_text_step(kind, text, array.cast(pa.large_binary()))]
    if kind in (write.TIMESTAMP, write.TIME_OF_DAY):
        zone = _UTC_LETTER if kind == write.TIMESTAMP and type.tz else 0
        zone |= write.SPACED * (style == "flink-sql")
        return [_Step(kind, text, _longs(array), setting=TICKS[type.unit], zone=zone)]
    if pa.types.is_date32(type):
        return [_Step(kind, text, pc.multiply(_longs(array), DAY_SECONDS), setting=1)]
    return [_Step(kind, text, _longs(array), setting=TICKS["ms"] if kind == write.DATE else 0)]


def _longs(array: pa.Array) -> pa.Array:
    if pa.types.is_date32(array.type) or pa.types.is_time32(array.type):
        array = array.view(pa.int32())
    return array if not pa.types.is_null(array.type) and array.type.bit_width == 64 else array.cast(pa.int64())


def _text_step(kind: int, text: bytes, array: pa.Array) -> _Step:
    """The kernel reads beyond a text's end, so the texts are copied to a buffer with room for that."""
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    first, size = int(bounds[0]), int(bounds[-1] - bounds[0])
    padded = HOST.allocate(size + WIDTH)
    if size:
        ctypes.memmove(padded.address, data.address + first, size)
    return _Step(kind, text, _with_offsets(array, bounds - first), padded)


def _list_step(text: bytes, array: pa.Array, style: JsonStyle) -> _Step:
    if pa.types.is_fixed_size_list(array.type):
        bounds = (array.offset + np.arange(len(array) + 1)) * array.type.list_size
    else:
        bounds = array.offsets.to_numpy()
    elements = array.values.slice(bounds[0], bounds[-1] - bounds[0])
    is_object = style != "default" and pa.types.is_map(array.type) and array.type.key_type in _TEXT_TYPES
    parts = [(b"", elements.field(0)), (b":", elements.field(1))] if is_object else [(b"", elements)]
    steps = [step for part in parts for step in _steps(*part, style)] if len(elements) else []
    steps += [_Step(write.TEXT_ONLY, b",")] * bool(steps)
    offsets, data = _run(steps, len(elements))
    return _Step(write.LIST, text, _with_offsets(array, offsets[bounds - bounds[0]]), data, write.BRACES * is_object)


def _with_offsets(array: pa.Array, offsets: np.ndarray) -> pa.Array:
    """Return an int64 array that is null where `array` is, and whose buffer has all of `offsets`."""
    bitmap = array.is_valid().buffers()[1] if array.null_count else None
    return pa.Array.from_buffers(pa.int64(), len(array), [bitmap, pa.py_buffer(offsets)])


def _run(steps: list[_Step], rows: int) -> tuple[np.ndarray, pa.Buffer]:
    """Return the rows' offsets, and a buffer of their text with `WIDTH` bytes to spare."""
    texts = pa.py_buffer(b"".join(step.text for step in steps) + bytes(WIDTH))
    words: list[int] = []
    address, size = texts.address, 1024
    for step in steps:
        words += step.words(address)
        address += len(step.text)
        size += rows * len(step.text) + (rows * _VALUE_BYTES if step.data is None else 4 * rows + step.data.size)
    offsets = np.zeros(rows + 1, np.int64)
    program, progress, out = HOST.write(words), HOST.write([0]), HOST.allocate(size)
    while True:
        HOST.launch(write.encode_json, rows, rows, program, len(words), out, out.size, HOST.upload(offsets), progress)
        (done,) = HOST.read(progress)
        if done == rows:
            return offsets, out
        full, out = out, HOST.allocate(2 * out.size)
        ctypes.memmove(out.address, full.address, int(offsets[done]))
