"""Reads the wanted parts of Parquet row groups, and gives them the wanted types."""

import sys
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from streamgpu.columns.sizes import plain_bytes
from streamgpu.formats.csv.header import distinct
from streamgpu.formats.parquet.widths import RowWidths

INT96_UNIT = "us"
"""Of Spark's and Hive's timestamps. In Arrow's default, nanoseconds, a date such as 9999-12-31 wraps round."""
_READ_BUFFER_BYTES = 256 << 10
_REMOTE_BUFFER_BYTES = 1 << 20
_UNMEASURED_ROWS = 1024
"""The most rows that are read at once where nothing but the rows before them tells their size."""
_types = pa.types


class RowGroups:
    """Some row groups of a file, cut into numbered chunks, which any thread may ask for in any order.

    Pages can only be decoded in turn. A chunk that is passed on the way to another waits here for its own caller,
    so memory is bounded by the chunks that have been handed out and not yet asked for. A chunk whose rows prove too
    large for one batch comes in parts, and no later chunk is read before its last part.
    """

    def __init__(
        self, open_file: Callable[[], pa.NativeFile], metadata: pq.FileMetaData, groups: Sequence[int], skip: int
    ) -> None:
        self._open_file = open_file
        self._metadata = metadata
        self._groups = groups
        self._skip = skip
        self._rows: int = sum(metadata.row_group(group).num_rows for group in groups) - skip
        self.uncut_rows = self._rows
        self.row_bytes = 0
        """The mean size of the rows that were last decoded."""
        self._chunk_rows: list[int] = []
        self._parts: Iterator[tuple[int, pa.Table, bool]] | None = None
        self._waiting: dict[int, deque[pa.Table]] = defaultdict(deque)
        self._unfinished: int | None = None
        """The chunk of which only some parts have been read."""
        self._failure: Exception | None = None
        self._lock = threading.Lock()

    def cut(self, rows: int) -> int:
        """Make a chunk of the next rows, and return its number."""
        self._chunk_rows.append(rows)
        self.uncut_rows -= rows
        return len(self._chunk_rows) - 1

    def take(self, number: int, wanted: pa.Schema, most_bytes: int) -> pa.Table | None:
        """Return a chunk's next part, or None while an earlier chunk has parts to come. `wanted` must not change."""
        with self._lock:
            self._parts = self._parts or self._read(wanted, most_bytes)
            while number not in self._waiting:
                if self._failure is not None:
                    raise self._failure
                if self._unfinished not in (None, number):
                    return None
                try:
                    found, table, is_last = next(self._parts)
                except (OSError, pa.ArrowException) as error:
                    self._failure = error
                    raise
                self._waiting[found].append(table)
                self._unfinished = None if is_last else found
            table = self._waiting[number].popleft()
            if not self._waiting[number]:
                del self._waiting[number]
            return table

    def _read(self, wanted: pa.Schema, most_bytes: int) -> Iterator[tuple[int, pa.Table, bool]]:
        """Yield each part's chunk, its rows, and whether it ends that chunk."""
        with self._open_file() as source:
            cursor = _RowCursor(source, self._metadata, self._groups, wanted, most_bytes)
            while self._skip:
                self._skip -= len(cursor.read(self._skip)[0])
            number, left = 0, self._chunk_rows[0]
            while True:
                table, nbytes = cursor.read(left)
                self.row_bytes, self._rows, left = nbytes // len(table), self._rows - len(table), left - len(table)
                if not self._rows:
                    break
                yield number, table, not left
                if not left:
                    number, left = number + 1, self._chunk_rows[number + 1]
        del cursor
        yield number, table, True  # The last, after the file is closed.


class _RowCursor:
    """A place in some row groups. It reads on in steps that stay within `most_bytes` whatever values come."""

    def __init__(
        self, source: pa.NativeFile, footer: pq.FileMetaData, groups: Sequence[int], wanted: pa.Schema, most_bytes: int
    ) -> None:
        self._file = file = pq.ParquetFile(
            source,
            metadata=footer,
            buffer_size=_READ_BUFFER_BYTES if isinstance(source, pa.OSFile) else _REMOTE_BUFFER_BYTES,
            pre_buffer=False,
            coerce_int96_timestamp_unit=INT96_UNIT,
            page_checksum_verification=True,
        )
        # By index, as the public call takes dotted names, which are ambiguous when a name has a dot.
        found = file.schema_arrow
        names = dict(zip(distinct(found.names), found.names, strict=True))
        read = {names[name] for name in wanted.names}
        self._names = [name for name in names if names[name] in read] if len(set(found.names)) < len(found) else []
        """The names of what is read, if the file repeats one. Columns of one name are then read together, whole."""
        if self._names:
            self._leaves = [index for index, path in enumerate(file.reader.column_paths) if path[0] in read]
        else:
            self._leaves = _leaves(wanted, found, file.reader.column_paths)
        self._footer, self._groups, self._most_bytes = footer, groups, most_bytes
        self._widths = RowWidths(source, footer, self._leaves)
        self._batches: Iterator[pa.RecordBatch] | None = None
        self._unmeasured = deque(groups)
        self._widest_bytes, self._measured_rows = 1, 0
        """A bound on the size of a row, and for how many more rows it holds."""
        self._trusted_rows = sys.maxsize
        """How many rows the next step may have. It is small if only the rows before tell how large they are."""
        if (widest_bytes := self._widths.at_a_glance(groups, most_bytes)) is not None:
            self._widest_bytes, self._measured_rows = widest_bytes, sys.maxsize

    def read(self, most_rows: int) -> tuple[pa.Table, int]:
        """Return the next rows and their plain size. There are fewer than `most_rows` only if they are too large."""
        batches, rows, nbytes = [], 0, 0
        while rows < most_rows and 4 * nbytes < 3 * self._most_bytes:
            fitting_rows = max((self._most_bytes - nbytes) // self._widest_bytes, 1)
            if self._measured_rows:
                batch = self._step(min(most_rows - rows, fitting_rows, self._measured_rows, self._trusted_rows))
            else:
                batch = self._enter_group()
            batches.append(batch)
            batch_bytes = plain_bytes(batch)
            rows, nbytes = rows + len(batch), nbytes + batch_bytes
            self._measured_rows -= len(batch)
            if self._trusted_rows <= _UNMEASURED_ROWS:
                fitting_rows = max(self._most_bytes * len(batch) // (4 * batch_bytes + 1), 1)
                self._trusted_rows = min(2 * self._trusted_rows, fitting_rows, _UNMEASURED_ROWS)
        table = pa.Table.from_batches(batches)
        return table.rename_columns(self._names) if self._names else table, nbytes

    def _enter_group(self) -> pa.RecordBatch:
        """Read the first row of the next row group, and measure that group."""
        first_row, number = self._step(1), self._unmeasured.popleft()
        self._measured_rows = self._footer.row_group(number).num_rows
        self._widest_bytes, shares_prefixes = self._widths.measure(number, self._most_bytes)
        self._trusted_rows = 1 if shares_prefixes else sys.maxsize
        return first_row

    def _step(self, rows: int) -> pa.RecordBatch:
        reader = self._file.reader
        self._batches = self._batches or reader.iter_batches(rows, self._groups, self._leaves, use_threads=False)
        reader.set_batch_size(rows)
        if (batch := next(self._batches, None)) is None or not 0 < len(batch) <= rows:
            raise pa.ArrowInvalid("a row group does not have as many rows as the footer says")
        return batch


def mismatch(found: pa.DataType, wanted: pa.DataType, name: str) -> str | None:
    """Say why a column of type `found` can never fill one of type `wanted`, if so."""
    if _types.is_struct(found) and _types.is_struct(wanted):
        return fields_mismatch(list(found), list(wanted), f"{name}.")
    if all(_types.is_list(type) or _types.is_large_list(type) for type in (found, wanted)):
        return mismatch(found.value_type, wanted.value_type, f"{name}[]")
    try:
        if found != wanted and not _types.is_null(found):
            pa.nulls(0, found).cast(wanted)
    except pa.ArrowException:
        return f'has column "{name}" as {found}, which does not convert to {wanted}'
    return None


def fields_mismatch(found: Sequence[pa.Field], wanted: Sequence[pa.Field], prefix: str = "") -> str | None:
    for field in wanted:
        types = [other.type for other in found if other.name == field.name]
        if len(types) > 1:
            return f'has more than one field "{prefix}{field.name}"'
        if types and (problem := mismatch(types[0], field.type, prefix + field.name)):
            return problem
    return None


def arrange(array: pa.Array, wanted: pa.DataType) -> pa.Array:
    """Return a struct with the wanted fields alone, in their order, at every depth. One that it lacks is null."""
    if _types.is_null(array.type):
        return pa.nulls(len(array), wanted)
    if array.type == wanted or not (_types.is_struct(wanted) and _types.is_struct(array.type)):
        return array
    if not wanted.num_fields:
        return pa.array(np.full(len(array), {}), wanted, mask=array.is_null().to_numpy(zero_copy_only=False))
    found, nulls = set(array.type.names), pa.nulls(len(array))
    children = [arrange(array.field(field.name) if field.name in found else nulls, field.type) for field in wanted]
    fields = [field.with_type(child.type) for field, child in zip(wanted, children, strict=True)]
    return pa.StructArray.from_arrays(children, fields=fields, mask=array.is_null())


def _leaves(wanted: pa.Schema, found: pa.Schema, paths: Sequence[Sequence[str]]) -> list[int]:
    """Return the indices of the stored columns that are needed."""

    def under(prefix: list[str], wanted: pa.DataType, found: pa.DataType) -> list[int]:
        stored = [index for index, path in enumerate(paths) if list(path[: len(prefix)]) == prefix]
        if not (_types.is_struct(wanted) and _types.is_struct(found)):
            return stored
        shared = (field for field in wanted if found.get_field_index(field.name) >= 0)
        needed = [leaf for f in shared for leaf in under([*prefix, f.name], f.type, found.field(f.name).type)]
        return needed or stored[:1]  # Any one field shows where the struct is null.

    return sorted(leaf for field in wanted for leaf in under([field.name], field.type, found.field(field.name).type))
