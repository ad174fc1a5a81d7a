"""Converts a column of CSV cells to a type, and finds the cells that do not convert.

Kernels for the host read the numbers and times, with the parser that the JSON decoder uses.
Arrow's casts would not do: they stop at the first bad value, take "0x10" and "007" for integers, and refuse a column
that has times with and without offsets.
"""

import ctypes
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamgpu.columns.column import WORD_BYTES, Kind, kind_of
from streamgpu.core.location import mistake
from streamgpu.devices.cpu import HOST
from streamgpu.expr.host.spellings import read_texts
from streamgpu.expr.rows.spellings import EXACT, READ, TICKS_ALLOWED, read_scaled, trimmed
from streamgpu.formats.base import Rows
from streamgpu.formats.json.numbers import would_round
from streamgpu.formats.rejects import cast_each
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import Bytes, Int32s, Longs, below, inline, signed

PADDING = 64
"""How many bytes must follow the last cell."""

INTEGER, FLOAT, DECIMAL = range(3)
"""Forms of number. The last two are only checked, and are left for Arrow to convert."""

NULL, VALUE, BAD = range(3)

_PLUS, _MINUS, _DOT, _ZERO, _LOWER_E, _UPPER_E, _UPPER_N, _UPPER_A = b"+-.0eENA"
_SAFE_DIGITS = 18


_types = pa.types
_NO_ROWS: Rows = np.empty(0, np.int64)
_NOT_FINITE = r"(?i)^[-+]?(?:nan|inf|infinity)$"


@inline
def _digits(data: Bytes, at: int, stop: int) -> tuple[int, int]:
    """Return where they end, and their value, which wraps."""
    value = 0
    while at < stop and below(data[at] - _ZERO, 10):
        value = 10 * value + data[at] - _ZERO
        at += 1
    return at, value


@inline
def _is_number(data: Bytes, at: int, point: int, stop: int) -> bool:
    """Whether the digits from `at` to `point` are followed by nothing but a fraction and an exponent."""
    digits = point - at
    at = point
    if at < stop and data[at] == _DOT:
        at = _digits(data, at + 1, stop)[0]
        digits += at - point - 1
    if digits > 0 and at + 1 < stop and (data[at] == _LOWER_E or data[at] == _UPPER_E):
        first = at + 1 + (data[at + 1] == _PLUS or data[at + 1] == _MINUS)
        return first < stop and _digits(data, first, stop)[0] == stop
    return digits > 0 and at == stop


@inline
def _read_number(data: Bytes, at: int, stop: int, form: int, most: int, least: int, exact: int) -> tuple[int, bool]:
    sign = data[at]
    at += sign == _MINUS or (sign == _PLUS and not exact)
    point, value = _digits(data, at, stop)
    if not _is_number(data, at, point, stop) or (exact and point - at > 1 and data[at] == _ZERO):
        return 0, False
    if form != INTEGER:
        return 0, not exact or form == DECIMAL or not would_round(data, at, stop)
    limit = -least if sign == _MINUS else most
    if point == stop and point - at <= _SAFE_DIGITS:
        good = not below(limit, value)
    else:
        value, high, outcome = read_scaled(data, at, stop, 0)
        good = outcome == READ and high == 0 and not below(limit, value)
    return -value if sign == _MINUS else value, good


@kernel
def read_cells(
    rows: int,
    offsets: Int32s,
    data: Bytes,
    form: int,
    most: int,
    least: int,
    exact: int,
    values: Longs,
    outcomes: Bytes,
) -> None:
    """`most` is unsigned. `exact` refuses what may not be meant as a number, or would not survive as one."""
    for row in range(rows):
        at, stop = trimmed(data, offsets[row], offsets[row + 1])
        if at == stop or (stop - at == 2 and data[at] == _UPPER_N and data[at + 1] == _UPPER_A):
            values[row], outcomes[row] = 0, NULL
            continue
        value, good = _read_number(data, at, stop, form, most, least, exact)
        values[row], outcomes[row] = value, VALUE if good else BAD


def check_schema(schema: pa.Schema) -> None:
    for field in schema:
        type = field.type
        readable = kind_of(type) is not None or _types.is_decimal(type)
        if _types.is_dictionary(type):  # A narrower index may not hold all the values of a chunk.
            readable = kind_of(type) is Kind.STRING and type.index_type.bit_width >= 32
        if not readable:
            raise mistake(
                f'column "{field.name}" has type {type}, which cannot be read from CSV. Use an integer, float, '
                "decimal, boolean, string, binary, timestamp, date, time or duration type."
            )


def convert(cells: pa.Array, type: pa.DataType, *, exact: bool) -> tuple[pa.Array, Rows]:
    """Return the values, and the rows whose cells do not convert. Outside text, empty and NA are null even in quotes.

    `exact` is for a type that was inferred: it refuses 007, +1, numbers that a float would round, epoch times,
    times finer than their unit, and booleans other than true and false.
    """
    if not len(cells):
        return pa.array([], type), _NO_ROWS
    if kind_of(type) is Kind.STRING:
        if _types.is_dictionary(type):
            return cells.cast(type.value_type).dictionary_encode().cast(type), _NO_ROWS
        return cells.cast(type), _NO_ROWS
    if _types.is_null(type):
        return pa.nulls(len(cells)), _filled(cells, np.arange(len(cells)))
    if _types.is_boolean(type) or (_types.is_temporal(type) and not _types.is_duration(type)):
        # A number in a column of dates may be a spreadsheet's count of days, which starts in 1900.
        spelt, outcomes = read_texts(cells, type, EXACT if exact else TICKS_ALLOWED * _types.is_timestamp(type))
        return spelt, _filled(cells, np.flatnonzero(outcomes != READ))
    if _types.is_floating(type) or _types.is_decimal(type):
        return _fractions(cells, type, exact)
    values, outcomes = _read(cells, INTEGER, *_limits(type), exact)
    if type.bit_width < 64:
        values = values.astype(f"i{type.bit_width // 8}")
    bitmap = pa.py_buffer(np.packbits(outcomes == VALUE, bitorder="little"))
    return pa.Array.from_buffers(type, len(cells), [bitmap, pa.py_buffer(values)]), np.flatnonzero(outcomes == BAD)


def _limits(type: pa.DataType) -> tuple[int, int]:
    """The largest and the least integer."""
    if _types.is_unsigned_integer(type):
        return signed((1 << type.bit_width) - 1), 0
    half = 1 << type.bit_width - 1
    return half - 1, -half


def _read(cells: pa.Array, form: int, most: int, least: int, exact: bool) -> tuple[NDArray[Any], ...]:
    rows = len(cells)
    _, offsets, data = cells.buffers()
    padded = HOST.allocate(data.size + PADDING)
    ctypes.memmove(padded.address, data.address, data.size)
    values, outcomes = HOST.allocate(rows * WORD_BYTES), HOST.allocate(rows)
    offsets = offsets.slice(cells.offset * 4)
    HOST.launch(read_cells, 1, rows, offsets, padded, form, most, least, int(exact), values, outcomes)
    return HOST.download_array(values), HOST.download_array(outcomes, np.uint8)


def _fractions(cells: pa.Array, type: pa.DataType, exact: bool) -> tuple[pa.Array, Rows]:
    outcomes = _read(cells, DECIMAL if _types.is_decimal(type) else FLOAT, 0, 0, exact)[1]
    numbers, bad = outcomes == VALUE, outcomes == BAD
    cells = pc.ascii_trim(cells, " \t")
    if _types.is_floating(type) and bad.any():
        bad[bad] = ~_flags(pc.match_substring_regex(cells.filter(bad), _NOT_FINITE))
    readable = numbers | ((outcomes == BAD) & ~bad)
    if len(cells) - readable.sum() != cells.null_count:
        cells = pc.if_else(readable, cells, None)
    values, refused = cast_each(cells, type)
    bad[refused] = True
    if _types.is_floating(type):
        bad |= numbers & np.isinf(values.to_numpy(zero_copy_only=False))  # Too large, rather than written as "inf".
    return values, np.flatnonzero(bad)


def _filled(cells: pa.Array, rows: Rows) -> Rows:
    """Return those of the rows whose cells do not stand for null."""
    if not len(rows):
        return rows
    return rows[~_flags(pc.is_in(pc.ascii_trim(cells.take(rows), " \t"), pa.array(["", "NA", None])))]


def _flags(array: pa.Array) -> NDArray[np.bool_]:
    flags: NDArray[np.bool_] = array.to_numpy(zero_copy_only=False)
    return flags
