"""Moves a column between Arrow and words. On the CPU, a 64-bit column's values are shared, not copied."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns import packing
from streamgpu.columns.column import (
    WORD_BYTES,
    WORD_TYPE_IDS,
    ArrowColumn,
    Column,
    Kind,
    ListColumn,
    StructColumn,
    WideColumn,
    WordColumn,
    is_packed,
    is_set,
    is_wide,
    kind_of,
    word_kind,
)
from streamgpu.columns.lists import flatten
from streamgpu.columns.types import fields_of, underlying
from streamgpu.core.errors import DataError
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.devices.cpu import HOST
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    ON_GPU,
    Bytes,
    Longs,
    address_of,
    bytes_at,
    copy_bytes,
    prefetch,
    thread_count,
    thread_index,
)
from streamgpu.primitives.scan import prefix_sums, read_total

_AHEAD = 24
"""Strings lie scattered in a chunk or an arena, so the CPU fetches them this many rows early."""


@kernel
def view_strings(rows: int, offsets: Longs, data: Bytes, views: Longs) -> None:
    """`data` starts at the first offset."""
    for row in range(thread_index(), rows, thread_count()):
        views[2 * row] = address_of(data) + offsets[row] - offsets[0]
        views[2 * row + 1] = offsets[row + 1] - offsets[row]


@kernel
def measure_strings(rows: int, views: Longs, valid: Bytes, lengths: Longs) -> None:
    for row in range(thread_index(), rows, thread_count()):
        lengths[row] = views[2 * row + 1] if is_set(valid, row) else 0


@kernel
def pack_strings(rows: int, views: Longs, offsets: Longs, data: Bytes) -> None:
    for row in range(thread_index(), rows, thread_count()):
        if not ON_GPU and row + _AHEAD < rows:
            prefetch(views[2 * (row + _AHEAD)])
        length = offsets[row + 1] - offsets[row]
        if length > 0:
            copy_bytes(data, offsets[row], bytes_at(views[2 * row]), 0, length)


def to_words(column: Column, stream: DeviceStream) -> WordColumn:
    """For a column whose type is not `is_packed`, or that has been packed."""
    if isinstance(column, WordColumn):
        return column
    assert isinstance(column, ArrowColumn), f"{column.type} must be packed first"
    user = stream if stream.device.is_gpu else None
    # If two threads convert it at once, both must get the one copy that it keeps.
    return column.uploaded.get(user) or column.uploaded.setdefault(user, _upload(column.array, stream))


def pack(column: Column, rows: int, keep: Buffer | None, stream: DeviceStream, *, exact: bool = False) -> WordColumn:
    """Return a column of any type in its `word_kind`. Equal nested values get equal bytes. May wait for the stream.

    Unless `exact`, the floats inside them are as in a key: all NaNs are one, and -0.0 is 0.0.
    """
    if isinstance(column, WordColumn) or column.type.id in WORD_TYPE_IDS or not is_packed(column.type):
        return to_words(column, stream)
    column = on_device(column, rows, keep, stream)
    if isinstance(column, WideColumn):
        return packing.pack_decimals(column, rows, stream)
    assert isinstance(column, StructColumn | ListColumn)
    valid = packing.both(column.valid, keep, rows, stream)
    if isinstance(column, StructColumn):
        fields = [pack(field, rows, valid, stream, exact=exact) for field in column.fields.values()]
        return packing.pack(column.type, fields, None, valid, rows, stream, exact)
    flat = flatten(column, rows, keep, stream)
    elements = pack(flat.elements, flat.count, None, stream, exact=exact)
    return packing.pack(column.type, [elements], flat.offsets, valid, rows, stream, exact)


def on_device(
    column: Column, rows: int, keep: Buffer | None, stream: DeviceStream
) -> WordColumn | StructColumn | ListColumn | WideColumn:
    """Return a column as its type's own class, unpacked. Its fields or elements may still be in Arrow."""
    if isinstance(column, WordColumn):
        return packing.unpack(column, rows, keep, stream)
    if not isinstance(column, ArrowColumn):
        return column
    if not is_packed(type := column.type):
        return to_words(column, stream)
    array = _underlying(column.array)
    valid = _valid(array, stream)
    if is_wide(type):
        return WideColumn(type, stream.upload(_decimal_words(array, 2)), valid)
    if (names := fields_of(type)) is not None:
        fields = union_fields(array) if pa.types.is_union(array.type) else array.flatten()
        return StructColumn(type, dict(zip(names, map(ArrowColumn, fields), strict=True)), valid)
    if pa.types.is_fixed_size_list(array.type):
        width = array.type.list_size
        starts, lengths = (array.offset + np.arange(rows)) * width, np.full(rows, width)
    elif isinstance(array, pa.ListViewArray | pa.LargeListViewArray):
        starts, lengths = (_integers(array, buffer, rows) for buffer in (1, 2))
    else:
        offsets = _integers(array, 1, rows + 1 if rows else 0)
        starts, lengths = offsets[:-1], np.diff(offsets)
    first, end = (int(starts.min()), int((starts + lengths).max())) if rows else (0, 0)
    ranges = stream.upload(np.stack([starts - first, lengths], axis=1).astype(np.int64).ravel())
    return ListColumn(type, ranges, ArrowColumn(array.values.slice(first, end - first)), valid)


def to_arrays(columns: Sequence[Column], rows: int, stream: DeviceStream) -> list[pa.Array]:
    """Return `to_arrow` of each column. A GPU is waited for once for all the columns of numbers and times."""
    if not stream.device.is_gpu:
        return [to_arrow(column, rows, stream) for column in columns]
    numbers = {
        at: column
        for at, column in enumerate(columns)
        if isinstance(column, WordColumn) and word_kind(column.type) is not Kind.STRING
    }
    values = [column.values.slice(0, rows * WORD_BYTES) for column in numbers.values()]
    flags = [column.valid.slice(0, rows) for column in numbers.values() if column.valid is not None]
    hosts = stream.download_all([*values, *flags])
    valid = iter(hosts[len(values) :])
    arrays = {
        at: to_arrow(WordColumn(column.type, words, None if column.valid is None else next(valid)), rows, HOST)
        for (at, column), words in zip(numbers.items(), hosts, strict=False)
    }
    return [arrays[at] if at in arrays else to_arrow(column, rows, stream) for at, column in enumerate(columns)]


def to_arrow(column: Column, rows: int, stream: DeviceStream) -> pa.Array:
    """Every row must be a kept one: the words of others may be anything."""
    if isinstance(column, ArrowColumn):
        return column.array
    type = column.type
    if type.id in WORD_TYPE_IDS and rows:
        assert isinstance(column, WordColumn)
        bitmap = None if column.valid is None else _bitmap(column.valid, rows, stream)
        return pa.Array.from_buffers(type, rows, [bitmap, stream.download(column.values.slice(0, rows * WORD_BYTES))])
    if rows == 0 or pa.types.is_null(type):
        return pa.nulls(rows, type)
    if isinstance(type, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(type, to_arrow(replace(column, type=type.storage_type), rows, stream))
    if pa.types.is_dictionary(type):
        plain = to_arrow(replace(column, type=type.value_type), rows, stream)
        if not pa.types.is_nested(underlying(type)):
            return plain.dictionary_encode().cast(type)
        places = pa.array(np.arange(rows), type.index_type, mask=np.asarray(plain.is_null()))
        return pa.DictionaryArray.from_arrays(places, plain, ordered=type.ordered)
    column = on_device(column, rows, None, stream)
    bitmap = _bitmap(column.valid, rows, stream)
    if isinstance(column, StructColumn):
        children = [to_arrow(field, rows, stream) for field in column.fields.values()]
        if pa.types.is_union(type):
            return _union(type, *children)
        return pa.Array.from_buffers(type, rows, [bitmap], children=children)
    if isinstance(column, ListColumn):
        return _lists(column, rows, bitmap, stream)
    if isinstance(column, WideColumn) or (pa.types.is_decimal(type) and word_kind(type) is Kind.INT):
        words = 1 + isinstance(column, WideColumn)
        return _decimals(type, stream.download_array(column.values)[: words * rows].reshape(rows, words), bitmap)
    if word_kind(type) is Kind.STRING:
        offsets, data = packed_strings(column, rows, stream)
        large = pa.large_string() if _is_text(type) else pa.large_binary()
        array = pa.Array.from_buffers(large, rows, [bitmap, stream.download(offsets), stream.download(data)])
        return array.cast(type) if kind_of(type) else _from_bytes(array, type)
    values = stream.download(column.values.slice(0, rows * WORD_BYTES))
    if pa.types.is_boolean(column.type):
        values = pa.py_buffer(np.packbits(np.frombuffer(values, np.int64) != 0, bitorder="little"))
    elif column.type.bit_width < 64:
        with np.errstate(all="ignore"):  # A null row's word may be any float.
            values = pa.py_buffer(np.frombuffer(values, _wide(column.type)).astype(_stored(column.type)))
    return pa.Array.from_buffers(column.type, rows, [bitmap, values])


def packed_strings(column: WordColumn, rows: int, stream: DeviceStream) -> tuple[Buffer, Buffer]:
    """Return int64 offsets and the bytes between them, on the device. Waits for the stream."""
    lengths = stream.allocate(rows * WORD_BYTES)
    stream.launch(measure_strings, rows, rows, column.values, column.valid, lengths)
    offsets = prefix_sums(lengths, rows, stream)
    data = stream.allocate(read_total(offsets, rows, stream))
    stream.launch(pack_strings, rows, rows, column.values, offsets, data)
    return offsets, data


def copy_strings(column: WordColumn, rows: int, stream: DeviceStream) -> None:
    """Give a string column its own copy of the bytes that it points to. Waits for the stream."""
    offsets, data = packed_strings(column, rows, stream)
    stream.launch(view_strings, rows, rows, offsets, data, column.values)
    column.owners = (data,)


def _upload(array: pa.Array, stream: DeviceStream) -> WordColumn:
    type, rows = array.type, len(array)
    if type.id in WORD_TYPE_IDS and rows and not array.null_count and not (data := array.buffers()[1]).address % 8:
        return WordColumn(type, stream.upload(data.slice(array.offset * WORD_BYTES, rows * WORD_BYTES)))
    array = _underlying(array)
    assert not is_packed(type), f"{type} must be packed first"
    if rows == 0 or pa.types.is_null(array.type):
        return WordColumn(type, stream.filled(rows * WORD_BYTES), stream.filled(rows))
    valid = _valid(array, stream)
    if pa.types.is_decimal(array.type) and word_kind(type) is Kind.INT:
        return WordColumn(type, stream.upload(_decimal_words(array, 1)), valid)
    if word_kind(type) is Kind.STRING:
        array = array if kind_of(array.type) else _as_bytes(array)
        if not (pa.types.is_large_string(array.type) or pa.types.is_large_binary(array.type)):
            array = array.cast(pa.large_string() if _is_text(array.type) else pa.large_binary())
        _, offsets, data = array.buffers()
        offsets = np.frombuffer(offsets, np.int64, rows + 1, array.offset * WORD_BYTES)
        first, last = int(offsets[0]), int(offsets[-1])
        data = stream.upload(data.slice(first, last - first)) if last > first else stream.allocate(0)
        views = stream.allocate(2 * rows * WORD_BYTES)
        stream.launch(view_strings, rows, rows, stream.upload(offsets), data, views)
        return WordColumn(type, views, valid, (data,))
    if pa.types.is_boolean(array.type):
        values = _unpack(array.buffers()[1], array.offset, rows).astype(np.int64)
    else:
        stored = _stored(array.type)
        values = np.frombuffer(array.buffers()[1], stored, rows, array.offset * stored.itemsize)
        if stored.itemsize < WORD_BYTES or not values.flags.aligned:
            with np.errstate(all="ignore"):
                values = values.astype(_wide(array.type))
    return WordColumn(type, stream.upload(values), valid)


def _underlying(array: pa.Array) -> pa.Array:
    while isinstance(array, pa.DictionaryArray | pa.ExtensionArray):
        array = array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array.storage
    return array


def _valid(array: pa.Array, stream: DeviceStream) -> Buffer | None:
    return stream.upload(_unpack(array.buffers()[0], array.offset, len(array))) if array.null_count else None


def _integers(lists: pa.Array, buffer: int, count: int) -> np.ndarray:
    """Return the offsets or the sizes of some lists."""
    size = 8 if isinstance(lists.type, pa.LargeListType | pa.LargeListViewType) else 4
    return np.frombuffer(lists.buffers()[buffer], f"i{size}", count, lists.offset * size) if count else np.zeros(0, int)


def _lists(column: ListColumn, rows: int, bitmap: pa.Buffer | None, stream: DeviceStream) -> pa.Array:
    type, flat = column.type, flatten(column, rows, None, stream)
    elements, offsets = to_arrow(flat.elements, flat.count, stream), stream.download_array(flat.offsets)[: rows + 1]
    if pa.types.is_fixed_size_list(type):
        if flat.count < rows * type.list_size:  # A null vector takes room too.
            places = (offsets[:-1, None] + np.arange(type.list_size)).ravel()
            elements = elements.take(pa.array(places, mask=np.repeat(np.diff(offsets) == 0, type.list_size)))
        return pa.Array.from_buffers(type, rows, [bitmap], children=[elements])
    if not isinstance(type, pa.LargeListType | pa.LargeListViewType):
        offsets = pa.array(offsets).cast(pa.int32()).to_numpy()
    sizes = [pa.py_buffer(np.diff(offsets))] if isinstance(type, pa.ListViewType | pa.LargeListViewType) else []
    return pa.Array.from_buffers(type, rows, [bitmap, pa.py_buffer(offsets), *sizes], children=[elements])


def union_fields(array: pa.UnionArray) -> list[pa.Array]:
    """Return the type codes, then each member's values, which are null in the other members' rows."""
    rows, type, buffers = len(array), array.type, array.buffers()
    codes = np.frombuffer(buffers[1] or b"", np.int8, rows, array.offset)
    places = np.frombuffer(buffers[2] or b"", np.int32, rows, 4 * array.offset) if type.mode == "dense" else range(rows)
    taken = (pa.array(np.asarray(places, np.int64), mask=codes != code) for code in type.type_codes)
    return [pa.array(codes), *(array.field(member).take(each) for member, each in enumerate(taken))]


def _union(type: pa.DataType, codes: pa.Array, *members: pa.Array) -> pa.Array:
    buffers = [None, pa.py_buffer(codes.fill_null(type.type_codes[0]).to_numpy())]
    buffers += [pa.py_buffer(np.arange(len(codes), dtype=np.int32))] * (type.mode == "dense")
    return pa.Array.from_buffers(type, len(codes), buffers, children=members)


def _decimal_words(array: pa.Array, words: int) -> np.ndarray:
    """Return the low words of each unscaled integer. Arrow never checks a value against its type, so this does."""
    rows, size = len(array), array.type.byte_width
    data = array.buffers()[1].slice(array.offset * size, rows * size) if rows else b""
    if size < WORD_BYTES:
        return np.frombuffer(data, np.int32).astype(np.int64)
    given = np.require(np.frombuffer(data, np.int64), requirements="A").reshape(rows, size // WORD_BYTES)
    lost = (given[:, words:] != given[:, words - 1 : words] >> 63).any(axis=1)
    if lost.any() and (lost & np.asarray(array.is_valid())).any():
        raise DataError(f"a column of {array.type} has a value with more than {array.type.precision} digits")
    return np.ascontiguousarray(given[:, :words]).ravel()


def _decimals(type: pa.DataType, words: np.ndarray, bitmap: pa.Buffer | None) -> pa.Array:
    if type.byte_width < WORD_BYTES:
        words = words.astype(np.int32)
    elif more := type.byte_width // WORD_BYTES - words.shape[1]:
        words = np.concatenate([words, *[words[:, -1:] >> 63] * more], axis=1)
    return pa.Array.from_buffers(type, len(words), [bitmap, pa.py_buffer(words)])


def _as_bytes(array: pa.Array) -> pa.Array:
    """Return values of a fixed size as binary. A decimal's bytes sort as the numbers do."""
    fixed = array.view(pa.binary(array.type.byte_width))
    if not pa.types.is_decimal(array.type):
        return fixed
    turned = _rows_of_bytes(fixed)[:, ::-1].copy()
    turned[:, 0] ^= 0x80
    return pa.Array.from_buffers(fixed.type, len(array), [None, pa.py_buffer(turned)])


def _from_bytes(array: pa.Array, type: pa.DataType) -> pa.Array:
    fixed = pc.fill_null(array, bytes(type.byte_width)).cast(pa.binary(type.byte_width))
    data = _rows_of_bytes(fixed)
    if pa.types.is_decimal(type):
        data = data[:, ::-1].copy()
        data[:, -1] ^= 0x80
    return pa.Array.from_buffers(type, len(array), [array.buffers()[0], pa.py_buffer(data)])


def _rows_of_bytes(fixed: pa.Array) -> np.ndarray:
    rows, size = len(fixed), fixed.type.byte_width
    return np.frombuffer(fixed.buffers()[1], np.uint8, rows * size, fixed.offset * size).reshape(rows, size)


def _is_text(type: pa.DataType) -> bool:
    return bool(pa.types.is_string(type) or pa.types.is_large_string(type) or pa.types.is_string_view(type))


def _stored(type: pa.DataType) -> np.dtype[np.generic]:
    letter = "f" if pa.types.is_floating(type) else "u" if pa.types.is_unsigned_integer(type) else "i"
    return np.dtype(f"{letter}{type.bit_width // 8}")


def _wide(type: pa.DataType) -> np.dtype[np.generic]:
    return np.dtype(f"{_stored(type).kind}8")


def _unpack(bitmap: pa.Buffer, offset: int, rows: int) -> np.ndarray:
    bits = np.frombuffer(bitmap, np.uint8)[offset // 8 :]
    return np.unpackbits(bits, count=offset % 8 + rows, bitorder="little")[offset % 8 :]


def _bitmap(valid: Buffer | None, rows: int, stream: DeviceStream) -> pa.Buffer | None:
    if valid is None:
        return None
    flags = stream.download(valid.slice(0, rows))
    if 0 not in flags.to_pybytes():  # For a small batch, even with the copy, this is far quicker than NumPy.
        return None
    return pa.py_buffer(np.packbits(np.frombuffer(flags, np.uint8), bitorder="little"))
