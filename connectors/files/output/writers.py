"""Writes the content of one file, in each format. Each is imported on demand, to keep start-up short."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO, Literal, Protocol

import pyarrow as pa

from streamgpu.formats.base import value_bytes
from streamgpu.formats.options import JsonStyle

OutputFormat = Literal["json", "csv", "parquet"]
EXTENSIONS = {"json": ".jsonl", "csv": ".csv", "parquet": ".parquet"}


class FileWriter(Protocol):
    """The writer of one file's content. Its last call is `finish` or `discard`, and neither closes the file."""

    def write(self, batch: pa.RecordBatch) -> None: ...

    def flush(self) -> None:
        """Hold no more rows in memory."""

    def finish(self) -> None: ...

    def discard(self) -> None: ...


@dataclass(frozen=True)
class TextStyle:
    """How CSV and JSON files are spelt."""

    escape_formulas: bool = True
    header: bool = True
    json: JsonStyle = "default"


class _TextWriter:
    """The writer of a JSON or CSV file, which holds no rows back."""

    def __init__(self, file: BinaryIO, encode: Callable[[pa.RecordBatch], pa.Buffer]) -> None:
        self._file = file
        self._encode = encode

    def write(self, batch: pa.RecordBatch) -> None:
        self._file.write(self._encode(batch))

    def flush(self) -> None:
        pass

    def finish(self) -> None:
        pass

    def discard(self) -> None:
        pass


def check_schema(format: str, schema: pa.Schema) -> None:
    if format == "parquet":
        from streamgpu.formats.parquet import writer

        writer.check_schema(schema)
    else:
        _text_encoding(format, schema, TextStyle(escape_formulas=False))


def make_writer(format: str, file: BinaryIO, schema: pa.Schema, most_held_bytes: int, style: TextStyle) -> FileWriter:
    if format == "parquet":
        from streamgpu.formats.parquet.writer import ParquetWriter

        return ParquetWriter(file, schema, most_held_bytes)
    header, encode = _text_encoding(format, schema, style)
    file.write(header)
    return _TextWriter(file, encode)


def _text_encoding(
    format: str, schema: pa.Schema, style: TextStyle
) -> tuple[bytes, Callable[[pa.RecordBatch], pa.Buffer]]:
    if format == "csv":
        from streamgpu.formats.csv.encoder import CsvEncoder

        csv = CsvEncoder(schema, style.escape_formulas)
        return csv.header if style.header else b"", csv.encode

    from streamgpu.formats.json.encoder import JsonEncoder

    json = JsonEncoder(schema, style.json)
    return b"", lambda batch: value_bytes(json.encode(batch, newline=True))
