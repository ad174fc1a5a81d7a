"""A row's vector, which is one or more columns of numbers or of lists of numbers, end to end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import WORD_BYTES
from streamgpu.columns.convert import to_arrow
from streamgpu.columns.elements.widen import Elements, widen
from streamgpu.core.errors import DataError
from streamgpu.core.location import mistake
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.expr.resolve import Typed
from streamgpu.expr.types import Family, family_of

_NUMBERS = (Family.BOOL, Family.INTEGER, Family.FLOAT)


@dataclass(frozen=True)
class Matrix:
    """A matrix of float64s on a device, in which NaN stands for null. Steps are in elements."""

    values: Buffer
    rows: int
    width: int
    row_step: int
    column_step: int


@dataclass(frozen=True)
class Features:
    """The columns that make up each row's feature vector, and their conversion to a matrix."""

    pieces: dict[str, Typed]
    """By the names that they have in a batch, once they have been computed."""
    widths: tuple[int, ...]
    other: str
    """What the vector must suit, as in "the reference set"."""

    @property
    def width(self) -> int:
        return sum(self.widths)

    @property
    def row_bytes(self) -> int:
        """The size of one vector as it is uploaded. A list of float32s stays narrow, and anything else is words."""
        narrow = (is_list(typed.type) and typed.type.value_type == pa.float32() for typed in self.pieces.values())
        return sum(width * (4 if each else WORD_BYTES) for each, width in zip(narrow, self.widths, strict=True))

    def __str__(self) -> str:
        return ", ".join(map(str, self.pieces.values()))

    def on_device(self, batch: Batch, bolt: str, stream: DeviceStream) -> Matrix:
        """The batch has no dropped rows. A GPU gets columns together, so that neighbouring threads read neighbours."""
        rows, first = batch.rows, 0
        steps = (1, rows) if stream.device.is_gpu else (self.width, 1)
        values = stream.allocate(rows * self.width * WORD_BYTES)
        for (name, typed), width in zip(self.pieces.items(), self.widths, strict=True):
            column, start = batch.columns[name], first * steps[1] * WORD_BYTES
            if is_list(typed.type):
                flat = self._elements(to_arrow(column, rows, stream), typed, width, bolt)
                if flat.null_count or flat.type not in (pa.float32(), pa.float64()):
                    flat = flat.cast(pa.float64(), safe=False).fill_null(math.nan)
                host = np.require(flat.to_numpy(), requirements="A")
                source, valid, dtype = stream.upload(host), None, host.dtype
            else:
                words = batch.words((name,), stream)
                kind = "f8" if family_of(typed.type) is Family.FLOAT else "u8" if typed.type == pa.uint64() else "i8"
                source, valid, dtype = words.values, words.valid, np.dtype(kind)
            out = values.slice(start, values.size - start)
            widen(Elements(source.address, dtype, rows, width, width), out, steps, stream, as_float=True, valid=valid)
            first += width
        return Matrix(values, rows, self.width, *steps)

    def on_host(self, batch: pa.RecordBatch, dtype: Any, bolt: str) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Return a new array with a row for each vector, and whether each has a null."""
        matrix, nulls, first = np.empty((batch.num_rows, self.width), dtype), np.zeros(batch.num_rows, bool), 0
        for (name, typed), width in zip(self.pieces.items(), self.widths, strict=True):
            flat = self._elements(batch[name], typed, width, bolt) if is_list(typed.type) else batch[name]
            flat = flat.dictionary_decode() if pa.types.is_dictionary(flat.type) else flat
            if flat.null_count:
                nulls |= flat.is_null().to_numpy(zero_copy_only=False).reshape(-1, width).any(axis=1)
                flat = flat.fill_null(pa.scalar(0).cast(flat.type))
            try:
                flat = flat.cast(pa.from_numpy_dtype(dtype), safe=np.dtype(dtype).kind != "f")
            except pa.ArrowInvalid as error:
                raise DataError(f'bolt "{bolt}" cannot give `{typed}` to {self.other}: {error}') from None
            matrix[:, first : first + width] = flat.to_numpy(zero_copy_only=False).reshape(-1, width)
            first += width
        return matrix, nulls

    def _elements(self, lists: pa.Array, typed: Typed, width: int, bolt: str) -> pa.Array:
        """Return `width` elements for each row, which are null if the row is."""
        if not pa.types.is_fixed_size_list(lists.type):
            lengths = pc.list_value_length(lists)
            if len(wrong := lengths.filter(pc.not_equal(lengths, width))):
                raise DataError(
                    f'bolt "{bolt}" has a row in which `{typed}` has {wrong[0]} elements, but {self.other} needs '
                    f"{width}. Filter on .list.len(), or declare the column as pa.list_({lists.type.value_type}, "
                    f"{width}), so that a spout rejects such records."
                )
        flat = lists.flatten()
        if not lists.null_count:
            return flat
        present = np.repeat(lists.is_valid().to_numpy(zero_copy_only=False), width)
        return flat.take(pa.array(np.cumsum(present) - 1, mask=~present))


def is_list(type: pa.DataType) -> bool:
    return isinstance(type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def features_of(pieces: Sequence[Typed], width: int | None, who: str, other: str, prefix: str = "vector") -> Features:
    """`width` is what `other` needs, if that is known. It also settles the length of one list that has none."""
    for typed in pieces:
        if family_of(typed.type.value_type if is_list(typed.type) else typed.type) not in _NUMBERS:
            raise mistake(f"{who} needs numbers or lists of them, but `{typed}` is {typed.type}. Use .cast().")
    widths = [getattr(typed.type, "list_size", None) if is_list(typed.type) else 1 for typed in pieces]
    known, shown = sum(filter(None, widths)), ", ".join(map(str, pieces))
    if not pieces or 0 in widths:
        raise mistake(f"{who} needs a vector: a column of lists, or a list of one or more columns.")
    if widths.count(None) > (width is not None):
        raise mistake(f"{who} cannot tell how long `{shown}` is. Give each list a length: pa.list_(pa.float32(), 8).")
    if width is not None and (known >= width if None in widths else known != width):
        count = f"more than {known}" if None in widths else known
        raise mistake(f"{who} has vectors of {count} elements in `{shown}`, but {other} needs {width}.")
    settled = tuple(each or (width or 0) - known for each in widths)
    return Features({f"{prefix}.{at}": typed for at, typed in enumerate(pieces)}, settled, other)


def points_of(given: Any, what: str) -> NDArray[np.float64]:
    """Return a copy of a user's vectors, as the rows of a matrix."""
    try:
        points = np.array(given.to_numpy(zero_copy_only=False).tolist() if _is_arrow(given) else given, np.float64)
    except (TypeError, ValueError) as error:
        raise mistake(f"{what} must be vectors of numbers, all of one length: {error}") from None
    if points.ndim != 2 or not points.size:
        raise mistake(f"{what} must be one or more vectors, as the rows of a matrix, but its shape is {points.shape}.")
    if len(bad := np.flatnonzero(~np.isfinite(points).all(axis=1))):
        raise mistake(f"vector {bad[0]} of {what} has a null, a NaN or an infinity.")
    return points


def _is_arrow(given: Any) -> bool:
    return isinstance(given, pa.Array | pa.ChunkedArray)
