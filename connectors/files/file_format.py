"""The contract that each file format keeps, and what all of them share."""

import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.batch import Path
from streamgpu.connectors.files.census import ColumnCensus
from streamgpu.connectors.files.content import File
from streamgpu.connectors.files.drift import FileLayout, compare, pair_names, union_schema
from streamgpu.connectors.files.hive import folder_values
from streamgpu.connectors.files.remote import look_at_each, open_file
from streamgpu.core.errors import ConnectorError, suggest
from streamgpu.formats.base import Chunk, Decoder, Rows, numbered
from streamgpu.formats.options import TextOptions
from streamgpu.formats.spellings import converted

SAMPLE_FILES = 1000
SAMPLE_BYTES = 4 << 20
SPELLING_BYTES = 1 << 20
"""How much of a file may show how its numbers and dates are spelt."""
INFERRED = " (the schema was inferred from a sample; give schema= to set the types)"
_log = logging.getLogger("streamgpu")


class FileReader(ABC):
    """A cursor that cuts one file into chunks."""

    done = False
    """Whether it has returned its last chunk."""

    @abstractmethod
    def next(self, max_bytes: int) -> Chunk | None:
        """Return None only if it is now done. The partition sets the chunk's `nbytes`."""

    @abstractmethod
    def position(self) -> dict[str, Any]:
        """What `FileFormat.reader` needs to carry on from here."""

    @abstractmethod
    def progress(self) -> int:
        """How many of the file's stored bytes the reader has passed."""

    def relies_on(self) -> int:
        """How many of the file's bytes must stay unchanged for the position to remain valid."""
        return self.progress()


@dataclass(eq=False)
class FileFormat(ABC):
    """A format that files are read in. It infers their schema, and makes their readers and decoders."""

    schema: pa.Schema
    inferred: bool
    max_record_bytes: int
    options: TextOptions
    inputs: Callable[[], Sequence[str]] = list
    """Lists all the spout's files."""
    following: bool = False
    census: ColumnCensus = field(default_factory=ColumnCensus)
    _accounted_for: set[Path] = field(default_factory=set, init=False)
    """The columns that a file has lacked, and that have been looked for in the others."""

    header_lines = 0

    def __post_init__(self) -> None:  # noqa: B027
        """Raise TopologyError if the format cannot fill `schema`."""

    @staticmethod
    @abstractmethod
    def infer(paths: Sequence[str], max_record_bytes: int, options: TextOptions) -> pa.Schema | None:
        """Return the columns that the files themselves have, or None if they are empty."""

    @abstractmethod
    def reader(self, file: File, position: dict[str, Any] | None, previous: Any) -> FileReader:
        """`previous` is the reader of the partition's last file, or None for the first that it opens."""

    @abstractmethod
    def decoder(self, wanted: pa.Schema) -> Decoder: ...

    def finished_size(self, file: File, start: int) -> int:
        """Return how much of a file that is being written can be read now. A record starts at `start`."""
        return start + file.whole_lines(start, file.size - start)

    def columns_of(self, file: File) -> pa.Schema | None:
        """Return the columns that a file declares, in a format whose files do. None if it is empty."""
        return None

    def layout(self, path: str, found: pa.Schema) -> FileLayout:
        """Place the schema in a file that declares these columns. What it lacks is null, unless all files lack it."""
        ours, theirs = pa.struct(self.schema), pa.struct(found)
        spellings, missing = compare(ours, theirs)
        lacking = [each[0] for each in missing if len(each) == 1]
        in_folders = self.folder_constants(path, lacking)
        if not self.inferred:
            self._look_for([each for each in missing if each[0] not in in_folders], path, found)
        for unread in compare(theirs, ours)[1] if self.inferred else ():
            self.census.note_unread(path, ".".join(unread))
        return FileLayout(spellings, dict.fromkeys(lacking, pa.scalar(None)) | in_folders)

    def folder_constants(self, path: str, names: Sequence[str]) -> dict[str, pa.Scalar]:
        """Return the value of each of these columns that the file's `column=value` folders give."""
        texts = folder_values(path) if names else {}
        values: dict[str, pa.Scalar] = {}
        for name, spelling in pair_names(names, texts).items():
            type = self.schema.field(name).type
            with contextlib.suppress(pa.ArrowException):  # Arrow has no such cast.
                value, bad = converted(pa.array([texts[spelling]], pa.string()), type)
                values |= {} if len(bad) else {name: value[0]}
            if name not in values:
                raise ConnectorError(
                    f'The folder of "{path}" gives column "{name}" the value "{texts[spelling]}", which does not '
                    f"convert to {type}. Give schema= with a type that holds it."
                )
        return values

    def _look_for(self, missing: Sequence[Path], path: str, found: pa.Schema) -> None:
        """A column that no file has is likely to be misspelt. The newest files are tried first."""
        sought = [each for each in missing if each not in self._accounted_for]
        for other in reversed(self.inputs()) if sought else ():
            with contextlib.suppress(ConnectorError):  # The file's own partition reports that.
                if (columns := self.columns_of(open_file(other))) is not None:
                    lacks = compare(pa.struct(self.schema), pa.struct(columns))[1]
                    given = pair_names(self.schema.names, folder_values(other))
                    lacks = [each for each in lacks if each[0] not in given]
                    sought = [each for each in sought if any(each[: len(lack)] == lack for lack in lacks)]
            if not sought:
                break
        for name in map(".".join, sought):
            others = ", and neither has any other file" * (len(self.inputs()) > 1)
            problem = f'"{path}" has no column "{name}"{others}. {suggest(name, found.names)}{listed(found.names)}'
            if not self.following:
                raise ConnectorError(problem)
            _log.warning("%s It is null until a file has it.", problem)
        self._accounted_for.update(missing)


def blame_sample(reasons: pa.Array) -> pa.Array:
    """Only a reason that names a column can be the fault of inference: the others are about syntax."""
    about_type = pc.starts_with(reasons, 'column "')
    return pc.if_else(about_type, pc.binary_join_element_wise(reasons, INFERRED, ""), reasons)


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(f'"{name[:60]}"' for name in names[:40])
    return f"Its columns are {shown}{', ...' if len(names) > 40 else ''}."


def origins(path: str, numbers: Rows, unit: str = "") -> pa.Array:
    name = path.encode(errors="backslashreplace").decode()  # A file's name need not be UTF-8.
    return numbered(f"{name}:{unit}", numbers)


def union_of_files(columns_of: Callable[[File], pa.Schema | None], paths: Sequence[str]) -> pa.Schema | None:
    """Return the schema that holds the columns which all the files declare."""
    found = zip(paths, look_at_each(columns_of, paths), strict=True)
    return union_schema((path, schema) for path, schema in found if schema is not None)


def sample_paths(paths: Sequence[str], most: int = SAMPLE_FILES) -> list[str]:
    """Return the files that are not empty, or else `most` of them, evenly spread from the first to the last."""
    filled = [path for path in paths if open_file(path).size]
    if len(filled) <= most:
        return filled
    return [filled[number * (len(filled) - 1) // (most - 1)] for number in range(most)]
