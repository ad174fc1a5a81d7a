"""Columns to CSV, by Arrow. Text is always quoted, so that an empty string and a null stay different."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from streamgpu.core.location import mistake

_types = pa.types
_BINARY = (pa.binary(), pa.large_binary(), pa.binary_view())


class CsvEncoder:
    def __init__(self, schema: pa.Schema) -> None:
        # A null is an empty cell, but a blank line is no record.
        self._null = "NA" if len(schema) == 1 else ""
        for field in schema:
            try:
                self.encode(pa.record_batch([pa.nulls(1, field.type)], names=[field.name]))
            except pa.ArrowException as error:
                raise mistake(
                    f'CSV cannot hold column "{field.name}", of type {field.type}. Select its parts, or use '
                    'format="parquet".'
                ) from error
        self.header = (",".join('"' + name.replace('"', '""') + '"' for name in schema.names) + "\n").encode()

    def encode(self, batch: pa.RecordBatch) -> pa.Buffer:
        out = pa.BufferOutputStream()
        columns = [_writable(column) for column in batch.columns]
        options = pyarrow.csv.WriteOptions(include_header=False, null_string=self._null)
        pyarrow.csv.write_csv(pa.record_batch(columns, names=batch.schema.names), out, options)
        return out.getvalue()


def _writable(array: pa.Array) -> pa.Array:
    if _types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if _types.is_string_view(array.type):
        return array.cast(pa.string())
    if array.type in _BINARY or _types.is_fixed_size_binary(array.type):
        return _as_text(array.cast(pa.binary()))
    if _types.is_timestamp(array.type) and array.type.tz:
        # Arrow formats a zone's times through a slow calendar, and rounds away the seconds of an old offset.
        in_utc = array.cast(pa.timestamp(array.type.unit)).cast(pa.string())
        return pc.binary_join_element_wise(in_utc, "Z", "")
    return array


def _as_text(array: pa.Array) -> pa.Array:
    try:
        return array.cast(pa.string())
    except pa.ArrowInvalid:
        values = array.to_pylist()
        return pa.array([value and value.decode(errors="backslashreplace") for value in values], pa.string())
