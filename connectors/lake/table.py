"""What a sink needs of a lake table, whichever its format."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from streamgpu.core.errors import missing_extra
from streamgpu.core.location import mistake

if TYPE_CHECKING:
    import pyarrow.fs
    import pyarrow.parquet as pq

DELETED = "_op"
"""The last column of a file of changes: whether the row deletes its key. No upserted column has the name."""
MARKER_PREFIX = "streamgpu-"
_MAX_BOUND_BYTES = 64

PartitionValues = tuple[str | int | bool | None, ...]


class CommitConflict(Exception):
    """Another writer got in first. Nothing was committed, and the table must be read again."""


@dataclass(frozen=True)
class StagedFile:
    """A finished Parquet file that is not yet part of the table."""

    name: str
    """Its name, both in the pending folder and in the table."""
    partition: PartitionValues = ()


class ColumnBounds(NamedTuple):
    """A column's statistics in one file. Dates and times are Parquet's integers. The bounds may be unknown."""

    nulls: int
    least: int | str | None
    greatest: int | str | None


class LakeTable(ABC):
    """A table as it was when last read. A commit is built on that version, and may raise CommitConflict.

    Each commit also sets markers: a number under the name of the run that made its rows. Whoever repeats a commit finds
    its marker, and two commits that set one marker conflict. So of all who try, exactly one succeeds.
    """

    label: str
    """Names it in messages."""
    files: "pyarrow.fs.FileSystem"
    root: str
    """Its folder in `files`."""
    stores_partition_columns: bool

    @abstractmethod
    def refresh(self) -> None: ...

    @abstractmethod
    def schema(self) -> pa.Schema:
        """Return its columns as a data file must have them."""

    @abstractmethod
    def partition_columns(self) -> list[str]:
        """Return the columns from which `partition_keys` are made."""

    @abstractmethod
    def unwritable(self, removes_rows: bool) -> str | None:
        """Say which of its features the sink cannot honour, if any."""

    @abstractmethod
    def is_empty(self) -> bool: ...

    @abstractmethod
    def marker(self, run: str) -> int | None: ...

    @abstractmethod
    def markers(self) -> dict[str, int]: ...

    @abstractmethod
    def add_columns(self, columns: pa.Schema) -> None: ...

    @abstractmethod
    def partition_keys(self, rows: pa.Table) -> list[pa.ChunkedArray]:
        """Return each row's partition, as the table's log records it."""

    @abstractmethod
    def path_of(self, file: StagedFile) -> str:
        """Return where in `files` a data file is to be."""

    @abstractmethod
    def append(self, files: Sequence[StagedFile], markers: Mapping[str, int], replace: bool) -> None:
        """Commit files that are at their `path_of`. With `replace`, the same commit removes all other rows."""

    def upsert(self, changes: pa.Table, key: Sequence[str], markers: Mapping[str, int], replace: bool) -> None:
        """Commit changes, of which each key has one at most."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Release its connections."""


def require_extra(connector: str, module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise mistake(missing_extra(connector, extra))


def column_bounds(footer: "pq.FileMetaData") -> Iterator[tuple[pa.Field, ColumnBounds]]:
    """Yield the statistics of a file's integers, dates, times and text, by which readers skip files.

    Floats have none, since Parquet's bounds leave NaN out and some readers would then skip it.
    """
    types, schema = pa.types, footer.schema.to_arrow_schema()
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
    for index, column in enumerate(footer.schema):
        if column.path != column.name:
            continue
        field = schema.field(column.name)
        is_text = types.is_string(field.type) or types.is_large_string(field.type)
        found = [group.column(index).statistics for group in groups]
        if not (is_text or types.is_integer(field.type) or types.is_temporal(field.type)) or not all(found):
            continue
        filled = [each for each in found if each.num_values]
        ends: list[Any] = [None]
        if filled and all(each.has_min_max for each in filled):
            ends = [min(each.min_raw for each in filled), max(each.max_raw for each in filled)]
            if is_text:
                ends = [end.decode() for end in ends] if max(map(len, ends)) <= _MAX_BOUND_BYTES else [None]
        yield field, ColumnBounds(sum(each.null_count for each in found), ends[0], ends[-1])
