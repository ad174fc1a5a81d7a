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
from streamgpu.columns.column import WORD_BYTES, ArrowColumn, Column, ListColumn, is_set
from streamgpu.columns.convert import to_arrow, to_words
from streamgpu.core.errors import DataError
from streamgpu.core.location import mistake
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.expr.resolve import Typed
from streamgpu.expr.types import Family, family_of
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import (
    ON_GPU,
    Bytes,
    Floats,
    Longs,
    address_of,
    atomic_max,
    float32s_at,
    floats_at,
    inline,
    int32s_at,
    thread_count,
    thread_index,
)

_NUMBERS = (Family.BOOL, Family.INTEGER, Family.FLOAT)
_INT64, _UINT64, _FLOAT64, _FLOAT32, _INT32 = range(5)
_FORMS = {np.dtype("i8"): _INT64, np.dtype("f8"): _FLOAT64, np.dtype("f4"): _FLOAT32, np.dtype("i4"): _INT32}
DEVICE_DTYPES = frozenset(_FORMS)
"""The types of matrix that kernels can put together."""
_TWO_TO_64 = float(1 << 64)


@inline
def number_at(values: Floats, narrow: int, at: int) -> float:
    """In a kernel: an element of some float64s, or if `narrow` of some float32s."""
    return float32s_at(address_of(values))[at] if narrow != 0 else values[at]


@inline
def _copy_element(source: Longs, form: int, at: int, out: Longs, out_form: int, to: int) -> bool:
    """Return whether it fits. Only integers go to integers."""
    if form == _FLOAT32 or form == _FLOAT64:  # noqa: SIM109
        value = number_at(floats_at(address_of(source)), form == _FLOAT32, at)
    else:
        word = source[at]
        if out_form == _INT64:
            out[to] = word
            return word >= 0 or form != _UINT64
        if out_form == _INT32:
            int32s_at(address_of(out))[to] = word
            return (0 if form == _UINT64 else -(1 << 31)) <= word < 1 << 31
        value = float(word) + (_TWO_TO_64 if word < 0 and form == _UINT64 else 0.0)
    _store_float(out, out_form, to, value)
    return True


@inline
def _store_float(out: Longs, out_form: int, to: int, value: float) -> None:
    if out_form == _FLOAT32:
        float32s_at(address_of(out))[to] = value
    elif out_form == _FLOAT64:
        floats_at(address_of(out))[to] = value


@kernel
def place_elements(
    rows: int,
    width: int,
    source: Longs,
    form: int,
    source_valid: Bytes,
    ranges: Longs,
    valid: Bytes,
    out: Longs,
    out_form: int,
    out_width: int,
    nulls: Longs,
    faults: Longs,
) -> None:
    """Copy `width` elements of each row into a matrix. With no `ranges`, rows lie one after another in `source`.

    A null becomes NaN, and sets its row's word in any `nulls`. `faults` gets a wrong length plus 1, then whether an
    integer does not fit. On a GPU a thread has one element, so that a warp reads and writes neighbours.
    """
    for item in range(thread_index(), rows * width if ON_GPU else rows, thread_count()):
        row = item // width if ON_GPU else item
        first, there = row * width, is_set(valid, row)
        if there and address_of(ranges) != 0:
            first = ranges[2 * row]
            if ranges[2 * row + 1] != width:
                atomic_max(faults, 0, ranges[2 * row + 1] + 1)
                there = False
        start = item - row * width if ON_GPU else 0
        for column in range(start, start + 1 if ON_GPU else width):
            if not (there and is_set(source_valid, first + column)):
                _store_float(out, out_form, row * out_width + column, math.nan)
                if address_of(nulls) != 0:
                    atomic_max(nulls, row, 1)
            elif not _copy_element(source, form, first + column, out, out_form, row * out_width + column):
                atomic_max(faults, 1, 1)


@dataclass(frozen=True)
class Matrix:
    """A matrix on a device, one row after another."""

    values: Buffer
    rows: int
    width: int
    dtype: np.dtype[Any]

    @staticmethod
    def allocate(rows: int, width: int, dtype: np.dtype[Any], stream: DeviceStream) -> "Matrix":
        return Matrix(stream.allocate(rows * width * dtype.itemsize), rows, width, dtype)

    @property
    def narrow(self) -> int:
        """For `number_at`."""
        return int(self.dtype == np.float32)

    def slice(self, first: int, rows: int) -> "Matrix":
        row_bytes = self.width * self.dtype.itemsize
        return Matrix(self.values.slice(first * row_bytes, rows * row_bytes), rows, self.width, self.dtype)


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

    def on_device(self, batch: Batch, bolt: str, stream: DeviceStream, *, writable: bool = False) -> Matrix:
        """Return floats, with NaN for null. They are float32s if every piece is, unless it must be `writable`.

        The batch has no dropped rows. One column of Arrow's floats is used as it is.
        """
        types = {element_type(typed.type) for typed in self.pieces.values()}
        dtype = np.dtype(np.float32 if types == {pa.float32()} and not writable else np.float64)
        (name, typed), *others = self.pieces.items()
        column = batch.columns[name]
        if not (others or writable) and is_list(typed.type) and isinstance(column, ArrowColumn):
            flat = self._elements(column.array, typed, self.width, bolt)
            if flat.type == pa.from_numpy_dtype(dtype) and not flat.null_count:
                return Matrix(stream.upload(np.require(flat.to_numpy(), None, "A")), batch.rows, self.width, dtype)
        matrix = Matrix.allocate(batch.rows, self.width, dtype, stream)
        self.place(batch, matrix, None, bolt, stream)
        return matrix

    def place(self, batch: Batch, matrix: Matrix, nulls: Buffer | None, bolt: str, stream: DeviceStream) -> None:
        """Write the batch's vectors to `matrix`, and set the word in `nulls` of each row that has a null."""
        first, size = 0, matrix.dtype.itemsize
        for (name, typed), width in zip(self.pieces.items(), self.widths, strict=True):
            column, ranges, valid = batch.columns[name], None, None
            if isinstance(column, ListColumn) and not isinstance(column.elements, ArrowColumn):
                ranges, valid, column = column.ranges, column.valid, column.elements
            elif is_list(typed.type):
                column = ArrowColumn(self._elements(to_arrow(column, batch.rows, stream), typed, width, bolt))
            # Only a check that can fail is waited for.
            checked = matrix.dtype.kind == "i" and (size < WORD_BYTES or element_type(typed.type) == pa.uint64())
            checked |= ranges is not None and not pa.types.is_fixed_size_list(typed.type)
            faults = stream.filled(2 * WORD_BYTES) if checked else None
            out = matrix.values.slice(first * size, matrix.values.size - first * size), _FORMS[matrix.dtype], self.width
            given = batch.rows, width, *_source(column, stream), ranges, valid, *out, nulls, faults
            stream.launch(place_elements, batch.rows * width, *given)
            length, unfit = (0, 0) if faults is None else stream.read(faults)
            if length:
                raise self._wrong_length(typed, length - 1, width, bolt)
            if unfit:
                raise DataError(f'bolt "{bolt}" cannot give `{typed}` to {self.other}: a value is no {matrix.dtype}.')
            first += width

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
                raise self._wrong_length(typed, wrong[0].as_py(), width, bolt)
        flat = lists.flatten()
        if not lists.null_count:
            return flat
        present = np.repeat(lists.is_valid().to_numpy(zero_copy_only=False), width)
        return flat.take(pa.array(np.cumsum(present) - 1, mask=~present))

    def _wrong_length(self, typed: Typed, length: int, width: int, bolt: str) -> DataError:
        return DataError(
            f'bolt "{bolt}" has a row in which `{typed}` has {length} elements, but {self.other} needs {width}. '
            f"Filter on .list.len(), or declare the column as pa.list_({typed.type.value_type}, {width}), so that a "
            "spout rejects such records."
        )


def _source(column: Column, stream: DeviceStream) -> tuple[Buffer, int, Buffer | None]:
    """Return a column's numbers on the device, their form, and which are valid. Float32s go up as they are."""
    if isinstance(column, ArrowColumn) and column.type == pa.float32() and not column.array.null_count:
        return stream.upload(np.require(column.array.to_numpy(), None, "A")), _FLOAT32, None
    words = to_words(column, stream)
    if family_of(column.type) is Family.FLOAT:
        return words.values, _FLOAT64, words.valid
    return words.values, _UINT64 if column.type == pa.uint64() else _INT64, words.valid


def element_type(type: pa.DataType) -> pa.DataType:
    return type.value_type if is_list(type) else type


def is_vector(type: pa.DataType) -> bool:
    return is_list(type) and family_of(type.value_type) in _NUMBERS


def is_list(type: pa.DataType) -> bool:
    return isinstance(type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def features_of(pieces: Sequence[Typed], width: int | None, who: str, other: str, prefix: str = "vector") -> Features:
    """`width` is what `other` needs, if that is known. It also settles the length of one list that has none."""
    for typed in pieces:
        if family_of(element_type(typed.type)) not in _NUMBERS:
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


def points_of(given: Any, what: str) -> NDArray[np.floating]:
    """Return a copy of a user's vectors, as the rows of a matrix: of float32s if they are, and else of float64s."""
    try:
        given = _from_arrow(given) if isinstance(given, pa.Array | pa.ChunkedArray) else given
        narrow = isinstance(given, np.ndarray) and given.dtype == np.float32
        points: NDArray[np.floating] = np.array(given, "f4" if narrow else "f8")
    except (TypeError, ValueError) as error:
        raise mistake(f"{what} must be vectors of numbers, all of one length: {error}") from None
    if points.ndim != 2 or not points.size:
        raise mistake(f"{what} must be one or more vectors, as the rows of a matrix, but its shape is {points.shape}.")
    if len(bad := np.flatnonzero(~np.isfinite(points).all(axis=1))):
        raise mistake(f"vector {bad[0]} of {what} has a null, a NaN or an infinity.")
    return points


def _from_arrow(lists: pa.Array | pa.ChunkedArray) -> Any:
    if is_list(lists.type) and not lists.null_count and len(pc.unique(pc.list_value_length(lists))) == 1:
        return pc.list_flatten(lists).to_numpy(zero_copy_only=False).reshape(len(lists), -1)
    return lists.to_numpy(zero_copy_only=False).tolist()
