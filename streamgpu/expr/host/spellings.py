"""Reads an array of texts as times, dates or booleans, with the parser of `rows.spellings`."""

import ctypes
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.columns.column import WORD_BYTES
from streamgpu.core.time import DAY_SECONDS
from streamgpu.devices.cpu import HOST
from streamgpu.expr.host.zones import find_zone, from_wall_seconds
from streamgpu.expr.rows import spellings
from streamgpu.expr.rows.spellings import PADDING, parse_moment, read_spelling, vocabulary
from streamgpu.expr.types import SECOND_NS, tick_ns, zone_of
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import INT_MAX, Bytes, Longs, address_of

Outcomes = NDArray[np.uint8]

_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


@kernel
def read_spellings(
    rows: int,
    offsets: Longs,
    data: Bytes,
    form: int,
    unit: int,
    rules: int,
    words: Longs,
    values: Longs,
    outcomes: Bytes,
    nanoseconds: Longs,
) -> None:
    """Given `nanoseconds`, it heeds no form or unit, and writes what `parse_moment` returns."""
    for row in range(rows):
        at, stop = offsets[row], offsets[row + 1]
        if address_of(nanoseconds) != 0:
            values[row], nanoseconds[row], outcomes[row] = parse_moment(data, at, stop, rules, words)
        else:
            values[row], outcomes[row] = read_spelling(data, at, stop, form, unit, rules, words)


def settings_of(type: pa.DataType) -> tuple[int, int, int]:
    """Return the parser's form and unit for a type, and the rules that the type itself asks for."""
    if pa.types.is_boolean(type):
        return spellings.BOOLEAN, 1, 0
    if pa.types.is_date(type):
        return spellings.DATE, DAY_SECONDS * SECOND_NS // tick_ns(type), 0
    if pa.types.is_time(type):
        return spellings.TIME_OF_DAY, SECOND_NS // tick_ns(type), 0
    if zone := zone_of(type):
        find_zone(zone)
    return spellings.TIMESTAMP, SECOND_NS // tick_ns(type), spellings.LOCAL * (zone is not None)


def unit_problem(outcome: int, type: pa.DataType) -> str | None:
    """Say why a number was not taken for a timestamp, if its unit is the cause."""
    if outcome < spellings.DATE_IN_DIGITS:
        return None
    own = _UNIT_NAMES[type.unit]
    if outcome == spellings.DATE_IN_DIGITS:
        return (
            f"the number looks like a date in digits, not {own} since the epoch: read it as a date or as text, or if "
            "it is a spreadsheet's count of days, save the column as dates"
        )
    unit, name = list(_UNIT_NAMES.items())[outcome - spellings.IN_SECONDS]
    return f'the number looks like {name} since the epoch, not {own}: give the type the unit "{unit}"'


def placed(ticks: NDArray[np.int64], type: pa.DataType) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Return the instants at which the clock of the type's zone shows `ticks`, and which of them the type holds."""
    unit = SECOND_NS // tick_ns(type)
    seconds, rest = np.divmod(ticks, unit)
    seconds = from_wall_seconds(seconds, type.tz)
    return seconds * unit + rest, np.abs(seconds) < INT_MAX // unit


def read_texts(texts: pa.Array, type: pa.DataType, rules: int = 0) -> tuple[pa.Array, Outcomes]:
    """Return the values, and each row's outcome. A value is null unless that is READ; a null text is UNREADABLE."""
    form, unit, own_rules = settings_of(type)
    values, outcomes = _launch(texts, form, unit, rules | own_rules, None)
    if own_rules & spellings.LOCAL and len(walls := np.flatnonzero(outcomes == spellings.WALL_CLOCK)):
        values[walls], fits = placed(values[walls], type)
        outcomes[walls] = np.where(fits, spellings.READ, spellings.BEYOND_RANGE)
    bitmap = pa.py_buffer(np.packbits(outcomes == spellings.READ, bitorder="little"))
    if form == spellings.BOOLEAN:
        values = np.packbits(values != 0, bitorder="little")
    elif type.bit_width < 64:
        values = values.astype(np.int32)
    return pa.Array.from_buffers(type, len(texts), [bitmap, pa.py_buffer(values)]), outcomes


def parse(texts: pa.Array, type: pa.DataType) -> pa.Array:
    """Return the values, which are null where a text cannot be read."""
    settings_of(type)  # It refuses an unknown zone, even with no text to read.
    return pa.nulls(len(texts), type) if texts.null_count == len(texts) else read_texts(texts, type)[0]


def moments(texts: pa.Array, rules: int = 0) -> tuple[NDArray[np.int64], NDArray[np.int64], Outcomes]:
    """Return each date or time's seconds and nanoseconds, and its parts, which are 0 for any other text."""
    nanoseconds = np.empty(len(texts), np.int64)
    seconds, parts = _launch(texts, 0, 0, rules, pa.py_buffer(nanoseconds))
    return seconds, nanoseconds, parts


def _launch(
    texts: pa.Array, form: int, unit: int, rules: int, nanoseconds: pa.Buffer | None
) -> tuple[NDArray[Any], Outcomes]:
    rows = len(texts)
    values, outcomes = np.empty(rows, np.int64), np.empty(rows, np.uint8)
    if rows:
        texts = texts.cast(pa.large_binary())
        texts = texts.fill_null(b"") if texts.null_count else texts
        _, offsets, data = texts.buffers()
        bounds = np.frombuffer(offsets, np.int64, rows + 1, texts.offset * WORD_BYTES)
        first, size = int(bounds[0]), int(bounds[-1] - bounds[0])
        padded = HOST.allocate(size + PADDING)
        if size:
            ctypes.memmove(padded.address, data.address + first, size)
        given = rows, HOST.upload(bounds - first), padded, form, unit, rules, HOST.upload(vocabulary())
        HOST.launch(read_spellings, 1, *given, pa.py_buffer(values), pa.py_buffer(outcomes), nanoseconds)
    return values, outcomes
