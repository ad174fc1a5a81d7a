"""A reference set, from a matrix, a table or a file."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.core.errors import suggest
from streamgpu.core.location import mistake
from streamgpu.operators.ml.features import is_vector, points_of

_WHAT = "the reference set"


@dataclass(frozen=True, eq=False)
class ReferenceSet:
    """The vectors that `nearest` searches, and what stands for each in its results if not its index."""

    points: NDArray[np.floating]
    ids: pa.Array | None

    @property
    def id_type(self) -> pa.DataType:
        return pa.int64() if self.ids is None else self.ids.type


def reference_of(given: Any, ids: str | None, metric: str) -> ReferenceSet:
    labels = None
    if ids is not None or isinstance(given, pa.Table | pa.RecordBatch):
        given, labels = _from_table(given, ids)
    points = points_of(given, _WHAT)
    if metric == "cosine":
        lengths = np.einsum("ij,ij->i", points, points, dtype=np.float64)
        if len(bad := np.flatnonzero((lengths == 0) | np.isinf(lengths))):
            raise mistake(f"vector {bad[0]} of {_WHAT} has no direction, which the cosine needs.")
    return ReferenceSet(points, labels)


def read_reference(data: bytes, ids: str | None, metric: str) -> ReferenceSet:
    """Both formats say how long they are, so a file that was cut short is an error, and not a smaller set."""
    try:
        if data.startswith(b"\x93NUMPY"):
            given = np.load(io.BytesIO(data), allow_pickle=False)
        elif data.startswith(b"PAR1"):
            import pyarrow.parquet

            given = pyarrow.parquet.ParquetFile(pa.BufferReader(data), page_checksum_verification=True).read()
        else:
            raise ValueError("it is neither NumPy's .npy nor Parquet")
    except (ValueError, OSError, EOFError, pa.ArrowException) as error:
        raise mistake(f"the file of {_WHAT} cannot be read: {error}") from None
    return reference_of(given, ids, metric)


def _from_table(given: Any, ids: str | None) -> tuple[Any, pa.Array | None]:
    try:
        table = pa.table(given)
    except (TypeError, ValueError):
        raise mistake(f'ids="{ids}" names a column, so {_WHAT} must be a table or a Parquet file.') from None
    labels = None
    if ids is not None:
        if ids not in table.column_names:
            known = table.column_names
            raise mistake(f'{_WHAT} has no column "{ids}". {suggest(str(ids), known)}It has: {", ".join(known)}.')
        labels, table = _plain(table[ids]), table.drop_columns(ids)
        if labels.null_count:
            raise mistake(f'column "{ids}" of {_WHAT} has a null, which would look like a row with no neighbour.')
    lists = [each.name for each in table.schema if is_vector(each.type)]
    if len(lists) > 1:
        raise mistake(f"{_WHAT} must have one column of vectors, but has {', '.join(lists)}.")
    return table[lists[0]] if lists else table, labels


def _plain(column: pa.ChunkedArray) -> pa.Array:
    """Libraries write text in different types, and a new version's must be that of the old."""
    type = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    wider = {pa.large_string(): pa.string(), pa.string_view(): pa.string(), pa.binary_view(): pa.large_binary()}
    return column.cast(type).cast(wider.get(type, type)).combine_chunks()
