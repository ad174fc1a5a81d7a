"""The operator behind `explode`, which makes a row of each element of a list."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamgpu.columns.batch import HIDDEN, Batch, Path
from streamgpu.columns.column import WORD_BYTES, Column, ListColumn, WordColumn, is_set
from streamgpu.columns.convert import on_device
from streamgpu.columns.select import gather, gather_or_null, slice_column, take_or_null
from streamgpu.columns.sizes import ceiling_bytes, cuts, row_sizes
from streamgpu.columns.types import element_type, plain_schema
from streamgpu.core.errors import DataError
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import INT_MAX, Bytes, Longs, atomic_max, thread_count, thread_index
from streamgpu.operators.base import Operator
from streamgpu.operators.spec import OperatorContext, StatelessSpec, Use
from streamgpu.state.rows.spans import Spans, expand_spans
from streamgpu.state.words import NO_ROW, Words, allocated, between, scaled


@kernel
def count_elements(
    rows: int,
    keep: Bytes,
    ranges: Longs,
    valid: Bytes,
    of_empty: int,
    of_null: int,
    checks: int,
    counts: Longs,
    differs: Longs,
) -> None:
    """Write how many rows each row makes. If it `checks`, set `differs` where `counts` has another number."""
    for row in range(thread_index(), rows, thread_count()):
        count = 0
        if is_set(keep, row):
            count = max(ranges[2 * row + 1], of_empty) if is_set(valid, row) else of_null
        if checks and counts[row] != count:
            atomic_max(differs, 0, 1)
        counts[row] = count


@kernel
def place_elements(
    count: int, rows: Longs, indices: Longs, ranges: Longs, valid: Bytes, places: Longs, run: Longs
) -> None:
    """`run` is two zeros. It gets the first place, and then a 1 unless the places are that and those that follow it."""
    first, broken = ranges[2 * rows[0]] + indices[0], False
    for at in range(thread_index(), count, thread_count()):
        row = rows[at]
        there = is_set(valid, row) and ranges[2 * row + 1] > 0
        places[at] = ranges[2 * row] + indices[at] if there else NO_ROW
        broken |= (not there) | (places[at] != first + at)
    if thread_index() == 0:
        run[0] = first
    if broken:
        atomic_max(run, 1, 1)


@dataclass(frozen=True)
class Explode(StatelessSpec):
    """The spec of `explode`. Several columns are exploded side by side."""

    columns: tuple[str, ...]
    empty_as_null: bool
    keep_nulls: bool
    place: str | None = None
    """The name of a further column, for each element's place in its list, from 1."""

    accepts_updates = True
    one_to_one = False

    def bind(self, *inputs: pa.Schema) -> tuple["Explode", pa.Schema]:
        fields = (each.with_type(element_type(each.type)) if each.name in self.columns else each for each in inputs[0])
        return self, plain_schema(pa.schema([*([(self.place, pa.int64())] if self.place else []), *fields]))

    def reads_for(self, wanted: frozenset[Path], schema: pa.Schema) -> set[Path]:
        """Return what it needs of its input. A path into a list of structs names a field of each element."""
        paths = set(wanted) - {(self.place,)}
        for name in set(self.columns) - {path[0] for path in wanted}:  # Any one field gives a list's length.
            element = element_type(schema.field(name).type)
            paths.add((name, *element.names[:1]) if pa.types.is_struct(element) else (name,))
        return paths

    def kernels(self, use: Use, on_gpu: bool) -> Sequence[Kernel]:
        return [count_elements, expand_spans, place_elements, gather, gather_or_null]

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        kept = ", with a row for an empty list" * self.empty_as_null + ", with no row for a null" * (
            not self.keep_nulls
        )
        return [f"explode {', '.join(self.columns)}{kept}"]

    def operator(self, use: Use, context: OperatorContext) -> Operator:
        return _Exploder(self, use, context.stream)


class _Exploder(Operator):
    """The operator of `Explode`."""

    def __init__(self, spec: Explode, use: Use, stream: DeviceStream) -> None:
        self._spec, self._use, self._stream = spec, use, stream

    def process(self, batch: Batch) -> Iterator[Batch]:
        stream, read = self._stream, self._use.columns
        lists = {name: self._lists(batch, name) for name in self._spec.columns}
        others = batch.select(n for n in batch.columns if n not in lists and (n in read or n.startswith(HIDDEN)))
        for rows, indices in self._pieces(others, Spans(None, self._counts(batch, lists), stream)):
            elements = {name: self._elements(lists[name], rows, indices) for name in lists.keys() & read}
            piece = others.take(rows.buffer, rows.count, stream).with_columns(elements)
            piece = piece.select(name for name in batch.columns if name in piece.columns)
            if (place := self._spec.place) is not None and place in read:
                piece = piece.with_columns({place: self._places(next(iter(lists.values())), rows, indices)})
            yield piece

    def _places(self, lists: ListColumn, rows: Words, indices: Words) -> Column:
        """The row that stands for an empty or a null list has null."""
        stream, count = self._stream, rows.count
        found, run = allocated(count, stream), stream.filled(2 * WORD_BYTES)
        given = rows.buffer, indices.buffer, lists.ranges, lists.valid
        stream.launch(place_elements, count, count, *given, found.buffer, run)
        return WordColumn(pa.int64(), scaled(indices, stream, plus=1).buffer, between(found, 0, INT_MAX, stream))

    def _elements(self, lists: ListColumn, rows: Words, indices: Words) -> Column:
        """Lists that have just been decoded lie one after another, and then no element is copied."""
        stream, count = self._stream, rows.count
        places, run = allocated(count, stream).buffer, stream.filled(2 * WORD_BYTES)
        stream.launch(place_elements, count, count, rows.buffer, indices.buffer, lists.ranges, lists.valid, places, run)
        first, is_broken = stream.read(run)
        if is_broken:
            return take_or_null(lists.elements, places, None, count, stream)
        return slice_column(lists.elements, first, count)

    def _lists(self, batch: Batch, name: str) -> ListColumn:
        lists = on_device(batch.columns[name], batch.rows, batch.keep, self._stream)
        assert isinstance(lists, ListColumn)
        return lists

    def _counts(self, batch: Batch, lists: dict[str, ListColumn]) -> Words:
        stream, spec, rows = self._stream, self._spec, batch.rows
        counts, differs = allocated(rows, stream), stream.filled(WORD_BYTES)
        for place, column in enumerate(lists.values()):
            given = batch.keep, column.ranges, column.valid, int(spec.empty_as_null), int(spec.keep_nulls), place
            stream.launch(count_elements, rows, rows, *given, counts.buffer, differs)
        if len(lists) > 1 and stream.read(differs)[0]:
            raise DataError(
                f'bolt "{self._use.bolt}" explodes {" and ".join(lists)} side by side, but a row has lists of '
                "different lengths. For every combination, explode them one after another."
            )
        return counts

    def _pieces(self, repeated: Batch, spans: Spans) -> Iterator[tuple[Words, Words]]:
        """Yield rows and their elements' indices, so that the copies of the other columns fit a batch."""
        stream, most_bytes = self._stream, ceiling_bytes(self._stream)
        sizes = row_sizes(repeated, stream) if spans.total else 0
        widest = int(np.max(sizes))
        for rows, indices in spans.pairs(max(stream.batch_bytes // (2 * WORD_BYTES), 1)):
            if widest * rows.count <= most_bytes:
                yield rows, indices
                continue
            own = sizes if isinstance(sizes, int) else sizes[stream.download_array(rows.buffer)[: rows.count]]
            yield from ((rows.slice(*cut), indices.slice(*cut)) for cut in cuts(own, rows.count, most_bytes))
