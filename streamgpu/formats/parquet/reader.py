"""Reads the wanted parts of Parquet row groups, and gives them the wanted types."""

import threading
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

INT96_UNIT = "us"
"""Of Spark's and Hive's timestamps. In Arrow's default, nanoseconds, a date such as 9999-12-31 wraps round."""
_READ_BUFFER_BYTES = 256 << 10
_types = pa.types


class RowGroups:
    """Some row groups of a file, read as numbered batches of `step` rows, which any thread may ask for in any order.

    Pages can only be decoded in turn. A batch that is passed on the way to another waits here for its own caller,
    so memory is bounded by the batches that have been handed out and not yet asked for.
    """

    def __init__(self, path: str, metadata: pq.FileMetaData, groups: Sequence[int], skip: int, step: int) -> None:
        self._path = path
        self._metadata = metadata
        self._groups = groups
        self._skip = skip
        self._step = step
        self.rows: int = sum(metadata.row_group(group).num_rows for group in groups) - skip
        self._batches: Iterator[tuple[int, pa.Table]] | None = None
        self._waiting: dict[int, pa.Table] = {}
        self._failure: Exception | None = None
        self._lock = threading.Lock()

    def take(self, number: int, wanted: pa.Schema) -> pa.Table:
        """Each batch may be taken once, and always with the same `wanted`."""
        with self._lock:
            self._batches = self._batches or enumerate(self._read(wanted))
            while number not in self._waiting:
                if self._failure is not None:
                    raise self._failure
                try:
                    found, table = next(self._batches)
                except (OSError, pa.ArrowException) as error:
                    self._failure = error
                    raise
                self._waiting[found] = table
            return self._waiting.pop(number)

    def _read(self, wanted: pa.Schema) -> Iterator[pa.Table]:
        with (
            pa.OSFile(self._path) as source,
            pq.ParquetFile(
                source,
                metadata=self._metadata,
                buffer_size=_READ_BUFFER_BYTES,
                pre_buffer=False,
                coerce_int96_timestamp_unit=INT96_UNIT,
                page_checksum_verification=True,
            ) as file,
        ):
            leaves = _leaves(wanted, file.schema_arrow, file.reader.column_paths)
            skip, left, held = self._skip, self.rows, None
            # By index, as the public call takes dotted names, which are ambiguous when a name has a dot.
            for batch in file.reader.iter_batches(self._step, self._groups, leaves, use_threads=False):
                table, skip = pa.table(batch.slice(min(skip, len(batch)))), max(0, skip - len(batch))
                held = table if held is None or not len(held) else pa.concat_tables([held, table])
                if len(held) == left <= self._step:
                    break
                while len(held) >= self._step < left:
                    yield held.slice(0, self._step)
                    held, left = held.slice(self._step), left - self._step
        if held is None or len(held) != left:
            raise pa.ArrowInvalid("a row group does not have as many rows as the footer says")
        yield held  # The last, after the file is closed.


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
        if len(types) != 1:
            names = ", ".join(prefix + other.name for other in found)
            return f'has {"more than one" if types else "no"} column "{prefix}{field.name}": it has {names}'
        if problem := mismatch(types[0], field.type, prefix + field.name):
            return problem
    return None


def arrange(array: pa.Array, wanted: pa.DataType) -> pa.Array:
    """Return a struct with the wanted fields alone, in their order, at every depth."""
    if _types.is_null(array.type):
        return pa.nulls(len(array), wanted)
    if array.type == wanted or not (_types.is_struct(wanted) and _types.is_struct(array.type)):
        return array
    if not wanted.num_fields:
        return pa.array(np.full(len(array), {}), wanted, mask=array.is_null().to_numpy(zero_copy_only=False))
    children = [arrange(array.field(field.name), field.type) for field in wanted]
    fields = [field.with_type(child.type) for field, child in zip(wanted, children, strict=True)]
    return pa.StructArray.from_arrays(children, fields=fields, mask=array.is_null())


def _leaves(wanted: pa.Schema, found: pa.Schema, paths: Sequence[Sequence[str]]) -> list[int]:
    """Return the indices of the stored columns that are needed."""

    def under(prefix: list[str], wanted: pa.DataType, found: pa.DataType) -> list[int]:
        stored = [index for index, path in enumerate(paths) if list(path[: len(prefix)]) == prefix]
        if not (_types.is_struct(wanted) and _types.is_struct(found)):
            return stored
        needed = [leaf for f in wanted for leaf in under([*prefix, f.name], f.type, found.field(f.name).type)]
        return needed or stored[:1]  # Any one field shows where the struct is null.

    return sorted(leaf for field in wanted for leaf in under([field.name], field.type, found.field(field.name).type))
