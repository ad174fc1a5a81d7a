"""Folders named `column=value`, as Hive, Spark, DuckDB and Polars write and read them."""

import os
from collections.abc import Sequence
from urllib.parse import quote, unquote

import pyarrow as pa

_NULL = "__HIVE_DEFAULT_PARTITION__"
_TYPES = pa.int64(), pa.bool_(), pa.date32()


def folder_name(column: str, value: str | None) -> str:
    text = _NULL if value is None else quote(value, safe="")
    if value is not None and (value == _NULL or value.lower() == "null"):  # Some readers take these for a null.
        text = f"%{ord(value[0]):02X}{value[1:]}"
    return f"{column}={text}"


def folder_values(path: str) -> dict[str, str | None]:
    """Return those of the run of such folders that a file is directly in."""
    pairs = []
    for folder in reversed(os.path.dirname(os.path.abspath(path)).split(os.sep)):
        column, equals, text = folder.partition("=")
        if not (column and equals):
            break
        pairs.append((unquote(column), None if text == _NULL else unquote(text)))
    return dict(reversed(pairs))


def infer_folder_columns(paths: Sequence[str]) -> dict[str, pa.DataType]:
    """Return the columns that every file's folders give. One is text unless a type spells all its values just so."""
    folders = [folder_values(path) for path in {os.path.dirname(path): path for path in paths}.values()]
    columns = {}
    for name in (name for name in folders[0] if all(name in each for each in folders)):
        texts = pa.array([each[name] for each in folders], pa.string())
        columns[name] = next((type for type in _TYPES if _spells(type, texts)), pa.string())
    return columns


def _spells(type: pa.DataType, texts: pa.Array) -> bool:
    try:
        return bool(texts.null_count < len(texts) and texts.cast(type).cast(pa.string()) == texts)
    except pa.ArrowInvalid:
        return False
