"""Reads one file after another, and the contract that each format keeps for it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.connectors.files.content import File
from streamgpu.core.errors import ConnectorError
from streamgpu.core.spout import Partition, Position
from streamgpu.formats.base import Chunk, Decoder, Rows

SAMPLE_FILES = 16
SAMPLE_BYTES = 4 << 20
INFERRED = " (the schema was inferred from a sample; give schema= to set the types)"


class Reader(ABC):
    """Cuts one file into chunks."""

    done = False
    """Whether it has returned its last chunk."""

    @abstractmethod
    def next(self, max_bytes: int) -> Chunk | None:
        """Return None only if it is now done. The partition sets the chunk's `nbytes`."""

    @abstractmethod
    def position(self) -> dict[str, int]:
        """What `Source.reader` needs to carry on from here."""

    @abstractmethod
    def progress(self) -> int:
        """How many of the file's stored bytes are behind it."""


class Source(ABC):
    """How files of one format are read."""

    def __init__(self, schema: pa.Schema, *, inferred: bool, max_record_bytes: int) -> None:
        """Raise TopologyError if the format cannot fill `schema`."""
        self.schema = schema
        self.inferred = inferred
        self.max_record_bytes = max_record_bytes

    @staticmethod
    @abstractmethod
    def infer(paths: Sequence[str], max_record_bytes: int) -> pa.Schema | None:
        """Return the schema that a bounded sample suggests, or None if the files are empty."""

    @abstractmethod
    def reader(self, file: File, position: dict[str, int] | None, previous: Any) -> Reader:
        """`previous` is the reader of the partition's last file, or None for the first that it opens."""

    @abstractmethod
    def decoder(self, wanted: pa.Schema) -> Decoder: ...


class FilePartition(Partition):
    """Its position is None before the first poll, then `{"file": path, "at": what the format needs}`."""

    def __init__(self, source: Source, paths: Sequence[str], position: Position | None) -> None:
        self._source = source
        self._paths = paths
        self._start = position
        self._index = 0
        self._reader: Reader | None = None
        self._counted_bytes = 0
        if position is not None:
            if position["file"] not in paths:
                raise ConnectorError(f'Cannot resume: "{position["file"]}" is no longer among the input files.')
            self._index = paths.index(position["file"])

    def poll(self, max_bytes: int) -> Any:
        while not self.finished():
            reader = self._current()
            chunk = reader.next(max(1, max_bytes))
            if chunk is not None:
                progress = reader.progress()
                chunk.nbytes, self._counted_bytes = progress - self._counted_bytes, progress
                return chunk
        return None

    def position(self) -> Position:
        if self._reader is None:
            return self._start
        return {"file": self._paths[self._index], "at": self._reader.position()}

    def finished(self) -> bool:
        return self._reader is not None and self._reader.done and self._index == len(self._paths) - 1

    def _current(self) -> Reader:
        if self._reader is None:
            self._reader = self._source.reader(File(self._paths[self._index]), self._start and self._start["at"], None)
        elif self._reader.done:
            self._reader = self._source.reader(File(self._paths[self._index + 1]), None, self._reader)
            self._index += 1
            self._counted_bytes = 0
        return self._reader


def origins(path: str, numbers: Rows) -> pa.Array:
    name = path.encode(errors="backslashreplace").decode()  # A file's name need not be UTF-8.
    return pc.binary_join_element_wise(name, pa.array(numbers).cast(pa.string()), ":")


def sample_files(paths: Sequence[str]) -> list[File]:
    """Return a few of the files that are not empty, evenly spread, from the first."""
    files = [file for file in map(File, paths) if file.size]
    return files[:: -(-len(files) // SAMPLE_FILES) or 1]
