"""The formats that files are read and written in, and how a file's name shows its format."""

import os
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from streamgpu.connectors.files.rotation import unstamped
from streamgpu.core.errors import suggest
from streamgpu.core.location import Location, mistake

FormatName = Literal["json", "csv", "parquet", "avro", "text", "debezium"]


class KnownFormat(NamedTuple):
    """A format that a FileSpout reads."""

    implementation: str
    """Its `FileFormat`, which is imported on demand, so that a job pays at start-up only for its own format."""
    extensions: tuple[str, ...] = ()


_PACKAGE = "streamgpu.connectors.files"
FORMATS = {
    "json": KnownFormat(f"{_PACKAGE}.json_format:JsonFileFormat", (".jsonl", ".ndjson", ".json")),
    "csv": KnownFormat(f"{_PACKAGE}.csv_format:CsvFileFormat", (".csv", ".tsv")),
    "parquet": KnownFormat(f"{_PACKAGE}.parquet_format:ParquetFileFormat", (".parquet",)),
    "avro": KnownFormat(f"{_PACKAGE}.avro_format:AvroFileFormat", (".avro",)),
    "text": KnownFormat(f"{_PACKAGE}.text_format:TextFileFormat"),  # A .log or .txt file may as well be JSON or CSV.
    "debezium": KnownFormat(f"{_PACKAGE}.debezium_format:DebeziumFileFormat"),
}
_BY_EXTENSION = {extension: name for name, known in FORMATS.items() for extension in known.extensions}


def check_format(format: Any, known: Collection[str]) -> None:
    if not isinstance(format, str) or format not in known:
        raise mistake(f"format={format!r} is not known. {suggest(str(format), known)}Give {_any_of(known)}.")


def format_by_extension(path: str) -> str | None:
    return _BY_EXTENSION.get(os.path.splitext(unstamped(path.lower()))[1])


def common_format(files: Sequence[str], where: Location) -> str:
    examples: dict[str, str] = {}
    for file in files:
        format = format_by_extension(file)
        if format is None:
            raise mistake(
                f'The format of "{file}" cannot be told from its name. Give format={_any_of(FORMATS)}, or a path or '
                f"glob that matches only {', '.join(_BY_EXTENSION)} files.",
                where,
            )
        examples.setdefault(format, file)
    if len(examples) > 1:
        mixed = ", ".join(f'"{file}" is {format}' for format, file in examples.items())
        raise mistake(f"A FileSpout reads one format, but {mixed}. Use a glob, and a spout for each.", where)
    return next(iter(examples))


def _any_of(names: Collection[str]) -> str:
    *others, last = (f'"{name}"' for name in names)
    return f"{', '.join(others)} or {last}"
