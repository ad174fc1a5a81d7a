"""Turns what `find_records` noted of keys, timestamps and headers into Arrow columns."""

import numpy as np
import pyarrow as pa

from streamgpu.columns.column import WORD_BYTES, WordColumn
from streamgpu.columns.convert import to_arrow
from streamgpu.devices.cpu import HOST
from streamgpu.formats.kafka.layout import NULL, BatchError, read_field, read_varint
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Longs, address_of, bytes_at

TIME_TYPE = pa.timestamp("ms", "UTC")
HEADERS_TYPE = pa.list_(pa.struct({"key": pa.string(), "value": pa.binary()}))


def times(words: pa.Buffer, count: int) -> pa.Array:
    """A record with no time has -1."""
    values = np.frombuffer(words, np.int64, count)
    missing = values == NULL
    return pa.array(values, TIME_TYPE, mask=missing if missing.any() else None)


def binary(views: pa.Buffer, count: int) -> pa.Array:
    """`views` has an address and a length for each value."""
    valid = np.frombuffer(views, np.int64, 2 * count)[1::2] != NULL
    return to_arrow(WordColumn(pa.binary(), views, HOST.upload(valid)), count, HOST)


@kernel
def find_headers(count: int, sections: Longs, firsts: Longs, keys: Longs, values: Longs) -> None:
    """`firsts` takes the number of headers ahead of each record, then their total, which is -1 for damage.

    `sections`, `keys` and `values` are views. With `keys` None, it only counts.
    """
    found = 0
    firsts[count] = -1
    for record in range(count):
        data, end = bytes_at(sections[2 * record]), sections[2 * record + 1]
        firsts[record] = found
        left, at = read_varint(data, 0, end)
        while left > 0:
            key, key_length, at = read_field(data, at, end)
            value, value_length, at = read_field(data, at, end)
            if at > end or key_length == NULL:
                return
            if address_of(keys) != 0:
                keys[2 * found], keys[2 * found + 1] = address_of(data) + key, key_length
                values[2 * found], values[2 * found + 1] = address_of(data) + value, value_length
            found += 1
            left -= 1
        if left < 0 or at != end:
            return
    firsts[count] = found


def headers(sections: pa.Buffer, count: int) -> pa.Array:
    firsts = HOST.allocate((count + 1) * WORD_BYTES)
    HOST.launch(find_headers, 1, count, sections, firsts, None, None)
    offsets = HOST.download_array(firsts)
    total = int(offsets[-1])
    if total < 0:
        raise BatchError("a record has damaged headers")
    keys, values = (HOST.allocate(2 * total * WORD_BYTES) for _ in range(2))
    HOST.launch(find_headers, 1, count, sections, firsts, keys, values)
    pairs = pa.StructArray.from_arrays([_text(binary(keys, total)), binary(values, total)], ["key", "value"])
    return pa.ListArray.from_arrays(offsets.astype(np.int32), pairs)


def _text(names: pa.Array) -> pa.Array:
    try:
        return names.cast(pa.string())
    except pa.ArrowInvalid:
        # Java's consumer too reads a name that is not UTF-8, with replacement characters.
        distinct = names.dictionary_encode()
        mended = [name.decode(errors="replace") for name in distinct.dictionary.to_pylist()]
        return pa.array(mended, pa.string()).take(distinct.indices)
