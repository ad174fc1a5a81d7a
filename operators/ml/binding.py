"""Gives a model its inputs and takes its outputs in a device's memory, so that no value goes through the host."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from streamgpu.columns.batch import Batch
from streamgpu.columns.column import WORD_BYTES, Column, ListColumn, WordColumn
from streamgpu.columns.elements.widen import widen_elements
from streamgpu.columns.lists import range_offsets, ranges_of
from streamgpu.core.blame import Blame
from streamgpu.devices.base import Buffer, DeviceStream
from streamgpu.kernels.kernel import kernel
from streamgpu.kernels.lang import INT_MAX, Bytes, Int32s, Longs, atomic_min, thread_count, thread_index
from streamgpu.operators.ml.features import Features, Matrix, element_type, place_elements
from streamgpu.operators.ml.model import BoundModel
from streamgpu.state.words import numbered

_WORDS = np.dtype(np.int64)


@kernel
def mark_whole_rows(rows: int, nulls: Longs, valid: Bytes, first: Longs) -> None:
    """`first` gets the first row that has no null. Only a row that begins a run of such rows need try."""
    for row in range(thread_index(), rows, thread_count()):
        valid[row] = nulls[row] == 0
        if nulls[row] == 0 and (row == 0 or nulls[row - 1] != 0):
            atomic_min(first, 0, row)


@kernel
def fill_rows(rows: int, padded: int, words: int, valid: Bytes, first: Longs, matrix: Int32s) -> None:
    """Copy the first whole row over each that has a null or is padding, so the model sees only values that rows had."""
    for at in range(thread_index(), padded * words if first[0] < rows else 0, thread_count()):
        if at // words >= rows or valid[at // words] == 0:
            matrix[at] = matrix[first[0] * words + at % words]


KERNELS = place_elements, mark_whole_rows, fill_rows, widen_elements, range_offsets


def score_on_device(
    model: BoundModel,
    inputs: Mapping[str, Features],
    added: pa.Schema,
    parts: Sequence[Batch],
    bolt: str,
    blame: Blame,
    stream: DeviceStream,
) -> Batch:
    """Return the model's outputs for the rows of all `parts`, one part after another."""
    rows = sum(part.rows for part in parts)
    step = model.fixed_rows or rows
    padded = rows + -rows % step
    matrices = {name: Matrix.allocate(padded, each.width, model.dtypes[name], stream) for name, each in inputs.items()}
    nulls, start = stream.filled(rows * WORD_BYTES), 0
    for part in parts:
        own_nulls = nulls.slice(start * WORD_BYTES, part.rows * WORD_BYTES)
        for name, features in inputs.items():
            features.place(part, matrices[name].slice(start, part.rows), own_nulls, bolt, stream)
        start += part.rows
    valid, first = stream.allocate(rows), stream.write([INT_MAX])
    stream.launch(mark_whole_rows, rows, rows, nulls, valid, first)
    for matrix in matrices.values():
        words = matrix.width * matrix.dtype.itemsize // 4
        stream.launch(fill_rows, padded * words, rows, padded, words, valid, first, matrix.values)
    # The wait is needed in any case: an input that only the host's operators read is copied as soon as it is bound.
    any_whole = stream.read(first)[0] < rows
    outputs = {each.name: Matrix.allocate(padded, _width(each.type), _WORDS, stream) for each in added}
    for start in range(0, padded if any_whole else 0, step):
        with blame:
            model.run(*({name: each.slice(start, step) for name, each in side.items()} for side in (matrices, outputs)))
    return Batch(rows, {each.name: _column(each.type, outputs[each.name].values, valid, stream) for each in added})


def _width(type: pa.DataType) -> int:
    return int(getattr(type, "list_size", 1))


def _column(type: pa.DataType, words: Buffer, valid: Buffer, stream: DeviceStream) -> Column:
    rows, width = valid.size, _width(type)
    words = words.slice(0, rows * width * WORD_BYTES)
    if not pa.types.is_fixed_size_list(type):
        return WordColumn(type, words, valid)
    ranges = ranges_of(numbered(0, rows + 1, stream, step=width).buffer, rows, stream)
    return ListColumn(type, ranges, WordColumn(element_type(type), words), valid)
