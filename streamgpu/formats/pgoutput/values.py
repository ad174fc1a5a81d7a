"""Converts Postgres's text for a value to an Arrow type, exactly or not at all, unless it is `approximated`.

The text is that of a session with `TEXT_SETTINGS`.
"""

import binascii
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.devices.cpu import HOST
from streamgpu.formats.base import value_bytes
from streamgpu.formats.pgoutput.cells import NULL, text_of
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Longs

TEXT_SETTINGS = (
    "SET TimeZone = 'UTC'; SET DateStyle = 'ISO'; SET IntervalStyle = 'postgres'; SET extra_float_digits = 3; "
    "SET bytea_output = 'hex'"
)
_OPEN, _CLOSE, _COMMA, _QUOTE, _BACKSLASH, _N, _U, _L = b'{},"\\NUL'
_MOST_DIGITS = 76
_types = pa.types


@kernel
def split_arrays(data: Bytes, bounds: Longs, count: int, offsets: Longs, cells: Longs, text: Bytes, ok: Longs) -> None:
    """Find the elements of arrays such as `{a,"b c",NULL}`. Their cells point into `text`, which has no escapes."""
    elements = to = 0
    for row in range(count):
        at, end = bounds[row] + 1, bounds[row + 1] - 1
        if end >= at - 1 and (end < at or data[at - 1] != _OPEN or data[end] != _CLOSE):
            return
        while at < end:
            start, is_quoted = to, data[at] == _QUOTE
            if data[at] == _OPEN or data[at] == _COMMA:
                return
            at += 1 if is_quoted else 0
            while at < end and data[at] != (_QUOTE if is_quoted else _COMMA):
                at += 1 if data[at] == _BACKSLASH else 0
                text[to] = data[at]
                at, to = at + 1, to + 1
            at += 1 if is_quoted else 0
            if at > end or (at < end and data[at] != _COMMA):
                return
            is_null = not is_quoted and to - start == 4 and text[start] == _N and text[start + 1] == _U
            is_null = is_null and text[start + 2] == _L and text[start + 3] == _L
            cells[2 * elements], cells[2 * elements + 1] = start, NULL if is_null else to - start
            elements, at = elements + 1, at + 1
        offsets[row + 1] = elements
    ok[0] = 1


def is_readable(type: pa.DataType) -> bool:
    """Whether `converted` can give this type."""
    if _types.is_list(type):
        return not type.value_type.num_fields and is_readable(type.value_type)
    kinds = _types.is_integer, _types.is_decimal, _types.is_timestamp
    plain = pa.bool_(), pa.float32(), pa.float64(), pa.string(), pa.binary(), pa.date32(), pa.time64("us")
    return type in plain or any(is_kind(type) for is_kind in kinds)


def converted(text: pa.LargeBinaryArray, type: pa.DataType) -> pa.Array:
    """Raise ValueError if `type` cannot hold one of the values."""
    if text.null_count == len(text):
        return pa.nulls(len(text), type)
    if _types.is_list(type):
        return _lists(text, type)
    strings = text.cast(pa.string())
    if _types.is_binary(type):
        return _from_hex(strings)
    if _types.is_boolean(type):
        return pa.array([False, True]).take(_checked(pc.index_in(strings, pa.array(["f", "t"])), text))
    if _types.is_decimal(type):
        return _decimals(strings, type)
    if _types.is_time(type):
        moments = pc.binary_join_element_wise("1970-01-01", strings, " ").cast(pa.timestamp("us"))
        return moments.view(pa.int64()).view(type)
    values = strings.cast(type)
    if _types.is_floating(type) and pc.is_inf(values).true_count != pc.ends_with(strings, "Infinity").true_count:
        raise ValueError
    return values


def approximated(text: pa.LargeBinaryArray, type: pa.DataType) -> pa.Array:
    """Like `converted`, but spare decimal places are rounded as Postgres would, and any other unfit value is null."""
    if _types.is_decimal(type) and type.precision < _MOST_DIGITS - 1 and 0 <= type.scale <= type.precision:
        strings, whole = text.cast(pa.string()), max(type.precision - type.scale, 1)
        # One more place than is kept decides the rounding, and one more digit has room for its carry.
        digits = pc.extract_regex(strings, rf"^(?P<kept>-?\d{{1,{whole}}}(?:\.\d{{1,{type.scale + 1}}}|$))\d*$")
        wide = pc.struct_field(digits, 0).cast(pa.decimal256(_MOST_DIGITS, type.scale + 1))
        rounded, most = pc.round(wide, type.scale, "half_towards_infinity"), 10 ** (type.precision - type.scale)
        return pc.if_else(pc.less(pc.abs(rounded), pa.scalar(Decimal(most), wide.type)), rounded, None).cast(type)
    distinct = text.dictionary_encode()
    return _or_null(distinct.dictionary, type).take(distinct.indices)


def _or_null(text: pa.LargeBinaryArray, type: pa.DataType) -> pa.Array:
    try:
        return converted(text, type)
    except ValueError:
        half = len(text) // 2
    return pa.concat_arrays([_or_null(text[:half], type), _or_null(text[half:], type)]) if half else pa.nulls(1, type)


def first_unfit(text: pa.LargeBinaryArray, type: pa.DataType) -> bytes:
    """Return the first of the values for which `converted` has failed."""
    while len(text) > 1:
        half = len(text) // 2
        try:
            converted(text[:half], type)
            text = text[half:]
        except ValueError:
            text = text[:half]
    return bytes(text[0].as_py())


def _checked(values: pa.Array, text: pa.Array) -> pa.Array:
    if values.null_count != text.null_count:
        raise ValueError
    return values


def _decimals(strings: pa.Array, type: pa.DataType) -> pa.Array:
    """Arrow wraps a number that has far too many digits, so long ones are counted first."""
    if pc.max(pc.binary_length(strings)).as_py() + max(type.scale, 0) > (_MOST_DIGITS if type.bit_width == 256 else 38):
        strings = pc.replace_substring_regex(strings, r"(\.\d*?\d)0+$", r"\1")
        whole, fraction = max(type.precision - type.scale, 1), max(type.scale, 1)
        if pc.match_substring_regex(strings, rf"^-?\d{{1,{whole}}}(\.0|\.\d{{1,{fraction}}})?$").false_count:
            raise ValueError
        strings = pc.replace_substring_regex(strings, r"\.0$", "")
    return strings.cast(type)


def _from_hex(strings: pa.Array) -> pa.Array:
    if pc.starts_with(strings, "\\x").false_count:
        raise ValueError
    digits = pc.binary_replace_slice(strings.cast(pa.large_binary()), 0, 2, b"")
    bounds = np.frombuffer(digits.buffers()[1], np.int64, len(digits) + 1, 8 * digits.offset)
    if (bounds & 1).any():
        raise ValueError
    buffers = [None, pa.py_buffer((bounds - bounds[0]) // 2), pa.py_buffer(binascii.a2b_hex(value_bytes(digits)))]
    values = pa.Array.from_buffers(pa.large_binary(), len(digits), buffers).cast(pa.binary())
    return pc.if_else(strings.is_valid(), values, None)


def _lists(text: pa.LargeBinaryArray, type: pa.ListType) -> pa.Array:
    (_, bounds, data), size = text.buffers(), value_bytes(text).size
    most = len(text) + int(np.count_nonzero(np.frombuffer(value_bytes(text), np.uint8) == _COMMA))
    offsets, cells = np.zeros(len(text) + 1, np.int64), np.empty((most, 2), np.int64)
    plain, ok = HOST.allocate(size), HOST.write([0])
    given = data, bounds.slice(8 * text.offset), len(text)
    HOST.launch(split_arrays, 1, *given, HOST.upload(offsets), HOST.upload(cells), plain, ok)
    if not HOST.read(ok)[0] or pc.min(pc.binary_length(text)).as_py() == 0:
        raise ValueError
    elements = converted(text_of(plain, cells[: offsets[-1]]), type.value_type)
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), elements, type, mask=text.is_null())
