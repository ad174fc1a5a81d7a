"""Converts a column of CSV cells to a type, and finds the cells that do not convert."""

import ctypes
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamgpu.columns.column import WORD_BYTES, Kind, kind_of
from streamgpu.core.location import mistake
from streamgpu.core.time import DAY_SECONDS
from streamgpu.devices.cpu import HOST
from streamgpu.formats.base import Rows
from streamgpu.formats.csv.cells import BAD, FRACTION, INTEGER, PADDING, VALUE, read_cells
from streamgpu.formats.json.table import DATE, TICKS, TIME_OF_DAY, TIMESTAMP
from streamgpu.formats.rejects import cast_each
from streamgpu.kernels.lang import INT_MAX, INT_MIN, signed

_types = pa.types
_NO_ROWS: Rows = np.empty(0, np.int64)
_NOT_FINITE = r"(?i)^[-+]?(?:nan|inf|infinity)$"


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

    `exact` is for a type that was inferred: it refuses 007, +1, integers that a float would round, and epoch times.
    """
    if not len(cells):
        return pa.array([], type), _NO_ROWS
    if kind_of(type) is Kind.STRING:
        if _types.is_dictionary(type):
            return cells.cast(type.value_type).dictionary_encode().cast(type), _NO_ROWS
        return cells.cast(type), _NO_ROWS
    if _types.is_boolean(type) or _types.is_null(type):
        return _words(cells, type, exact)
    if _types.is_floating(type) or _types.is_decimal(type):
        return _fractions(cells, type, exact)
    values, outcomes = _read(cells, *_settings(type), exact)
    if type.bit_width < 64:
        values = values.astype(f"i{type.bit_width // 8}")
    bitmap = pa.py_buffer(np.packbits(outcomes == VALUE, bitorder="little"))
    return pa.Array.from_buffers(type, len(cells), [bitmap, pa.py_buffer(values)]), np.flatnonzero(outcomes == BAD)


def _settings(type: pa.DataType) -> tuple[int, int, int, int]:
    """The form, the ticks in a second (in a day, for a date), and the largest and least integer."""
    if _types.is_timestamp(type):
        return TIMESTAMP, TICKS[type.unit], INT_MAX, INT_MIN
    if _types.is_time(type):
        return TIME_OF_DAY, TICKS[type.unit], 0, 0
    if _types.is_date(type):
        return DATE, 1 if _types.is_date32(type) else DAY_SECONDS * TICKS["ms"], 0, 0
    if _types.is_unsigned_integer(type):
        return INTEGER, 0, signed((1 << type.bit_width) - 1), 0
    half = 1 << type.bit_width - 1
    return INTEGER, 0, half - 1, -half


def _read(cells: pa.Array, form: int, unit: int, most: int, least: int, exact: bool) -> tuple[NDArray[Any], ...]:
    rows = len(cells)
    _, offsets, data = cells.buffers()
    padded = HOST.allocate(data.size + PADDING)
    ctypes.memmove(padded.address, data.address, data.size)
    values, outcomes = HOST.allocate(rows * WORD_BYTES), HOST.allocate(rows)
    offsets = offsets.slice(cells.offset * 4)
    HOST.launch(read_cells, 1, rows, offsets, padded, form, unit, most, least, int(exact), values, outcomes)
    return HOST.download_array(values), HOST.download_array(outcomes, np.uint8)


def _fractions(cells: pa.Array, type: pa.DataType, exact: bool) -> tuple[pa.Array, Rows]:
    outcomes = _read(cells, FRACTION, 0, 0, 0, exact)[1]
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


def _words(cells: pa.Array, type: pa.DataType, exact: bool) -> tuple[pa.Array, Rows]:
    cells = pc.ascii_trim(cells, " \t")
    null = _flags(pc.is_in(cells, pa.array(["", "NA", None])))
    if _types.is_null(type):
        return pa.nulls(len(cells)), np.flatnonzero(~null)
    words = ["false", "true"] if exact else ["false", "true", "0", "1"]
    places = pc.index_in(pc.ascii_lower(cells), pa.array(words))
    return pc.bit_wise_and(places, 1).cast(type), np.flatnonzero(_flags(places.is_null()) & ~null)


def _flags(array: pa.Array) -> NDArray[np.bool_]:
    flags: NDArray[np.bool_] = array.to_numpy(zero_copy_only=False)
    return flags
