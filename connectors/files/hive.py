"""Folders named `column=value`, as Hive, Spark, DuckDB and Polars write and read them."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, Literal
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.connectors.files.paths import is_uri
from streamgpu.core.errors import DataError, suggest
from streamgpu.core.location import mistake
from streamgpu.formats.stand_ins import for_json

PartitionUnit = Literal["year", "month", "day", "hour"]

_NULL = "__HIVE_DEFAULT_PARTITION__"
_TYPES = pa.int64(), pa.bool_(), pa.date32()

_types = pa.types
_MAX_NAME_BYTES = 255
_LEVELS = {"year": ["year"], "month": ["month"], "day": ["date"], "hour": ["date", "hour"]}
_BINARY = (_types.is_binary, _types.is_large_binary, _types.is_fixed_size_binary)
_NO_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def folder_name(column: str, value: str | bytes | None) -> str:
    text = _NULL if value is None else quote(value, safe="")
    if value is not None and (text == _NULL or text.lower() == "null"):  # Some readers take these for a null.
        text = f"%{ord(text[0]):02X}{text[1:]}"
    return f"{column}={text}"


def folder_values(path: str) -> dict[str, str | None]:
    """Return those of the run of such folders that a file is directly in."""
    pairs = []
    for folder in reversed(os.path.dirname(path if is_uri(path) else os.path.abspath(path)).split(os.sep)):
        column, equals, text = folder.partition("=")
        if not (column and equals):
            break
        pairs.append((unquote(column), None if text == _NULL else unquote(text)))
    return dict(reversed(pairs))


def infer_folder_columns(paths: Sequence[str]) -> dict[str, pa.DataType]:
    """Return the columns that the files' folders give. One is text unless a type spells all its values just so."""
    folders = [folder_values(path) for path in {os.path.dirname(path): path for path in paths}.values()]
    columns = {}
    for name in (name for each in folders for name in each if name not in columns):
        texts = pa.array([each.get(name) for each in folders], pa.string())
        columns[name] = next((type for type in _TYPES if _spells(type, texts)), pa.string())
    return columns


def _spells(type: pa.DataType, texts: pa.Array) -> bool:
    try:
        return bool(texts.null_count < len(texts) and texts.cast(type).cast(pa.string()) == texts)
    except pa.ArrowInvalid:
        return False


class FolderLayout:
    """The subfolders that a FileSink sorts its rows into, by time and by the values of columns."""

    def __init__(self, columns: Any, time: Any, unit: Any) -> None:
        self._columns = list(columns) if isinstance(columns, list | tuple) else [columns]
        if not all(isinstance(name, str) for name in self._columns) or len(set(self._columns)) < len(self._columns):
            raise mistake(f"partition_by={columns!r} must be a column's name, or a list of different ones.")
        if not isinstance(time, str | None):
            raise mistake(f"partition_time={time!r} must be a column's name.")
        if not isinstance(unit, str) or unit not in _LEVELS:
            raise mistake(f'partition_unit={unit!r} must be "year", "month", "day" or "hour".')
        if time is None and unit != "day":
            raise mistake("partition_unit needs partition_time, the column that has the time.")
        self._time = time
        self._levels = [] if time is None else _LEVELS[unit]
        self._names = [*(f"{time}_{level}" for level in self._levels), *self._columns]

    def __bool__(self) -> bool:
        return bool(self._names)

    @property
    def folder_prefixes(self) -> list[str]:
        return [f"{name}=" for name in self._names]

    def check(self, schema: pa.Schema) -> None:
        for name in [*self._columns, *([] if self._time is None else [self._time])]:
            if name not in schema.names:
                known = schema.names
                raise mistake(f'there is no column "{name}" to partition by. {suggest(name, known)}It has {known}.')
        for name in self._names:
            if quote(name, safe=" ") != name or name.startswith((".", "_")):
                raise mistake(f'column "{name}" cannot name a folder. Rename it with letters, digits and underscores.')
        if self._time is not None:
            type = schema.field(self._time).type
            if not (_types.is_timestamp(type) or _types.is_date(type) or type == pa.int64()):
                raise mistake(f'partition_time="{self._time}" is {type}, not a timestamp, date or epoch milliseconds.')
            if taken := [name for name in self._names[: len(self._levels)] if name in schema.names]:
                raise mistake(f'partition_time makes folders named "{taken[0]}", which is also a column. Rename that.')

    def stored(self, schema: pa.Schema) -> pa.Schema:
        """A partition's column has one value in each file, and Polars misreads an empty one from a dictionary."""
        return pa.schema([_decoded(field) if field.name in self._columns else field for field in schema])

    def split(self, batches: Sequence[pa.RecordBatch]) -> Iterator[tuple[str, pa.RecordBatch]]:
        """Yield each folder with its rows, which keep their order and have the `stored` schema."""
        schema = self.stored(batches[0].schema)
        takeable = pa.schema([field.with_type(_without_view(field.type)) for field in schema])
        rows = pa.concat_batches(
            [batch if batch.schema == takeable else self._cast(batch, takeable) for batch in batches]
        )
        keys = [*self._times(rows), *(_as_key(rows[name]) for name in self._columns)]
        names = list(map(str, range(len(keys))))
        table = pa.table([*keys, np.arange(len(rows))], names=[*names, "row"])
        groups = table.group_by(names, use_threads=False).aggregate([("row", "list")])
        values = zip(*(_spelled(groups[name]) for name in names), strict=True)
        for key, members in zip(values, groups["row_list"], strict=True):
            part = rows.take(members.values)
            yield "/".join(map(self._folder, self._names, key)), part if takeable == schema else part.cast(schema)

    def _cast(self, batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
        for place, name in enumerate(batch.schema.names):  # Arrow has no cast for a dictionary of nested values.
            if name in self._columns and isinstance(batch[place], pa.DictionaryArray):
                batch = batch.set_column(place, name, batch[place].dictionary_decode())
        return batch.cast(schema)

    def _times(self, rows: pa.RecordBatch) -> list[pa.Array]:
        if self._time is None:
            return []
        times = rows[self._time]
        times = times.cast(pa.timestamp(times.type.unit if _types.is_timestamp(times.type) else "ms"))  # In UTC.
        parts = {"year": pc.year, "hour": pc.hour, "date": lambda times: times.cast(pa.date32())}
        if self._levels == ["month"]:
            months = pc.floor_temporal(times.cast(pa.date32()), unit="month").cast(pa.string())
            return [pc.utf8_slice_codeunits(months, 0, -len("-01"))]
        return [parts[level](times) for level in self._levels]

    def _folder(self, name: str, value: str | bytes | None) -> str:
        if len(folder := folder_name(name, value)) > _MAX_NAME_BYTES:
            raise DataError(f'column "{name}" has a value too long to name a folder: "{value!s:.60}...".')
        return folder


def _without_view(type: pa.DataType) -> pa.DataType:
    """Arrow cannot pick rows out of a view, even one that an extension type is stored as."""
    return _NO_VIEWS.get(type.storage_type if isinstance(type, pa.BaseExtensionType) else type, type)


def _as_key(column: pa.Array) -> pa.Array:
    """Return a column that Arrow can group by. A UUID becomes its usual text, and a nested value its JSON."""
    column = for_json(column)
    if _types.is_nested(column.type):
        from streamgpu.formats.json.encoder import JsonEncoder

        batch = pa.record_batch([column], names=[""])
        objects = JsonEncoder(batch.schema).encode(batch, newline=False)
        return pc.if_else(column.is_valid(), pc.binary_slice(objects, len('{"":'), -len("}")), None)
    return column.cast(pa.string()) if _types.is_null(column.type) or _types.is_float16(column.type) else column


def _spelled(values: pa.ChunkedArray) -> list[str | bytes | None]:
    if _types.is_timestamp(values.type) and values.type.tz:
        values = pc.binary_join_element_wise(values.cast(pa.timestamp(values.type.unit)).cast(pa.string()), "Z", "")
    is_binary = any(is_one(values.type) for is_one in _BINARY)
    return list((values if is_binary else values.cast(pa.string())).to_pylist())


def _decoded(field: pa.Field) -> pa.Field:
    return field.with_type(field.type.value_type) if _types.is_dictionary(field.type) else field
