"""Columns to CSV, by Arrow. Text is always quoted, so that an empty string and a null stay different."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streamgpu.columns.types import decoded
from streamgpu.core.location import mistake
from streamgpu.formats.json.encoder import JsonEncoder

_types = pa.types
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())
_UNSEEN = (
    r"\p{Z}\p{Cc}\p{Cf}\p{Mn}"
    r"\x{115F}\x{1160}\x{2065}\x{2800}\x{3164}\x{FFA0}\x{FFF0}-\x{FFF8}\x{E0000}-\x{E0FFF}"
)
"""What a spreadsheet may trim: spaces, control and format characters, lone marks, and fillers that show nothing."""
_SIGNS = r"-=+@\x{FF0B}\x{FF0D}\x{FF1D}\x{FF20}"
"""With their full-width forms, which East Asian spreadsheets take for them."""
_FORMULA = rf"^(?:[{_UNSEEN}]*[{_SIGNS}]|[\t\r])"
_HARMLESS = r"^(?:[-+][\d.]*(?:[eE][-+]?\d+)?|[=@])$"
"""A number, or a sign alone."""
_MAY_START_FORMULA = np.isin(np.arange(256), [*range(ord(" ") + 1), *b"-=+@", *range(0x7F, 256)])
_PER_DAY = {"d": 1} | {unit: 86_400 * 1000**power for power, unit in enumerate(("s", "ms", "us", "ns"))}
_ARROWS_DAYS = 11_000_000
"""A little less than the 32,767 years that Arrow can spell."""


class CsvEncoder:
    """The encoder of rows as CSV lines."""

    def __init__(self, schema: pa.Schema, escape_formulas: bool) -> None:
        self._escape_formulas = escape_formulas
        for field in schema:
            try:
                if isinstance(decoded(field.type), pa.BaseExtensionType):  # Its nulls could be written, but no value.
                    raise pa.ArrowNotImplementedError(str(field.type))
                self.encode(pa.record_batch([pa.nulls(1, field.type)], names=[field.name]))
            except pa.ArrowException as error:
                raise mistake(
                    f'CSV cannot hold column "{field.name}", of type {field.type}. Select its parts, or use '
                    'format="parquet".'
                ) from error
        names = _inert(pa.array(schema.names, pa.string())).to_pylist() if escape_formulas else schema.names
        self.header = (",".join('"' + name.replace('"', '""') + '"' for name in names) + "\n").encode()

    def encode(self, batch: pa.RecordBatch) -> pa.Buffer:
        columns = [_writable(column) for column in batch.columns]
        if self._escape_formulas:
            texts = [not _types.is_temporal(type) for type in batch.schema.types]
            columns = [_inert(column) if text else column for column, text in zip(columns, texts, strict=True)]
        if len(columns) == 1 and columns[0].null_count:
            return _lone_column(columns[0])
        out = pa.BufferOutputStream()
        options = pyarrow.csv.WriteOptions(include_header=False)
        pyarrow.csv.write_csv(pa.record_batch(columns, names=batch.schema.names), out, options)
        return out.getvalue()


def _inert(array: pa.Array) -> pa.Array:
    """Put an apostrophe before text that a spreadsheet would take for a formula. Quotes do not stop it."""
    if array.type not in (pa.string(), pa.large_string()):
        return array
    _, offsets, data = array.buffers()
    starts: Any = np.frombuffer(offsets, "i4" if array.type == pa.string() else "i8", array.offset + len(array))
    starts = starts[array.offset :]
    # A look at each first byte, so that ordinary text costs no regular expression.
    if not data or not _MAY_START_FORMULA[np.frombuffer(data, np.uint8).take(starts, mode="clip")].any():
        return array
    harmless = pc.match_substring_regex(array, _HARMLESS)
    return pc.if_else(harmless, array, pc.replace_substring_regex(array, _FORMULA, r"'\0"))


def _lone_column(array: pa.Array) -> pa.Buffer:
    """Write a null as NA, since an empty cell would make a blank line, which is no record."""
    cells = array.cast(pa.string())
    if array.type in (pa.string(), pa.large_string()):
        cells = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
    lines = pc.binary_join_element_wise(cells.fill_null("NA"), "\n", "")
    return lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]


def _writable(array: pa.Array) -> pa.Array:
    if _types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if _types.is_string_view(array.type):
        return array.cast(pa.string())
    if array.type in _BINARY or _types.is_fixed_size_binary(array.type):
        return _as_text(array.cast(pa.binary()))
    if (_types.is_timestamp(array.type) or _types.is_date(array.type)) and _has_far_years(array):
        # Arrow would write "<value out of range>". These are what a time in the wrong unit becomes.
        lines = JsonEncoder(pa.schema([("", array.type)])).encode(pa.record_batch([array], names=[""]), newline=False)
        return pc.struct_field(pc.extract_regex(lines.cast(pa.string()), r':"(?P<text>.*)"'), "text")
    if _types.is_timestamp(array.type) and array.type.tz:
        # Arrow formats a zone's times through a slow calendar, and rounds away the seconds of an old offset.
        in_utc = array.cast(pa.timestamp(array.type.unit)).cast(pa.string())
        return pc.binary_join_element_wise(in_utc, "Z", "")
    return array


def _has_far_years(array: pa.Array) -> bool:
    per_day = _PER_DAY[getattr(array.type, "unit", "ms" if array.type == pa.date64() else "d")]
    ends = pc.min_max(array.view(pa.int32() if array.type == pa.date32() else pa.int64())).as_py()
    return any(abs(each or 0) // per_day > _ARROWS_DAYS for each in ends.values())


def _as_text(array: pa.Array) -> pa.Array:
    try:
        return array.cast(pa.string())
    except pa.ArrowInvalid:
        values = array.to_pylist()
        return pa.array([value and value.decode(errors="backslashreplace") for value in values], pa.string())
