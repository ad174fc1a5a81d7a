"""Each row's nearest neighbours in a reference set."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from streamgpu.columns.batch import Batch, Path
from streamgpu.columns.column import WORD_BYTES, ArrowColumn, Column, WordColumn
from streamgpu.columns.convert import to_arrow
from streamgpu.columns.sizes import array_sizes, bounded
from streamgpu.core.location import mistake
from streamgpu.devices.base import Buffer
from streamgpu.expr.program import Program, Project
from streamgpu.kernels.kernel import Kernel
from streamgpu.operators.base import Operator
from streamgpu.operators.ml import search
from streamgpu.operators.ml.features import Features, place_elements
from streamgpu.operators.ml.per_worker import PerWorker
from streamgpu.operators.ml.reference import ReferenceSet, read_reference
from streamgpu.operators.ml.reloading import Reloader, Reloading, Version
from streamgpu.operators.spec import OperatorContext, RowCost, StatelessSpec, Use

REFERENCE_VERSION = pa.field("reference_version", pa.string())


@dataclass(frozen=True, eq=False)
class Nearest(StatelessSpec):
    """The spec of an exact nearest-neighbour search."""

    features: Features
    reference: ReferenceSet | Reloading
    count: int
    resident_bytes: int
    """This and `count` are of the reference set as the topology was built."""
    ids: str | None
    k: int | None
    """None gives one neighbour as plain columns, where a number gives lists."""
    metric: str
    added: pa.Schema
    """The column of neighbours, that of distances, and if it reloads `REFERENCE_VERSION`."""
    shared: PerWorker = field(default_factory=PerWorker)

    accepts_updates = True

    def reads(self, use: Use) -> Iterable[Path]:
        passed = {(name,) for name in use.columns if name not in self.added.names}
        return passed.union(*(typed.paths for typed in self.features.pieces.values()))

    def program(self, use: Use) -> Program:
        return Program([Project(use.bolt, self.features.pieces)])

    def kernels(self, use: Use, on_gpu: bool) -> Sequence[Kernel]:
        return [*self.program(use).kernels(), place_elements, *search.kernels(self.count, self.features.width, on_gpu)]

    def work(self, use: Use) -> RowCost:
        copied_bytes = self.features.row_bytes + 2 * WORD_BYTES * (self.k or 1)
        operations = search.operations(self.count, self.features.width, self.k or 1)
        return RowCost(operations, copied_bytes, self.resident_bytes)

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        reloads = isinstance(self.reference, Reloading)
        vectors = f"{'the' if reloads else f'{self.count:,}'} vectors of {self.features.width}"
        results = ["lists of neighbours"] * (self.k is not None) + ["their ids"] * (self.ids is not None)
        on_host = [*self.program(use).on_host, *(results if on_gpu else [])]
        return [
            f"the {self.k or 1} nearest to {self.features} of {vectors}, by {self.metric} distance",
            *([str(self.reference)] if reloads else []),
            *([f"(on the host: {', '.join(on_host)})"] if on_host else []),
        ]

    def operator(self, use: Use, context: OperatorContext) -> Operator:
        return _NearestOperator(self, use, context)

    def revised(self, data: bytes) -> ReferenceSet:
        """Return the reference set in a file, if the bolt can use it in place of the first."""
        found = read_reference(data, self.ids, self.metric)
        (count, width), id_type = found.points.shape, self.added[0].type.value_type if self.k else self.added[0].type
        if width != self.features.width:
            raise mistake(f"its vectors have {width} elements, not {self.features.width}.")
        if count < (self.k or 1):
            raise mistake(f"it has {count} vectors, which is fewer than k={self.k}.")
        if found.id_type != id_type:
            raise mistake(f"its ids are {found.id_type}, not {id_type}.")
        return found


@dataclass(frozen=True)
class _Searchable:
    """A reference set on a device."""

    points: search.PointSet
    ids: pa.Array | None
    id_bytes: int
    """Of the longest."""


class _NearestOperator(Operator):
    """The operator that adds each row's nearest neighbours. Tasks on one device share the reference set."""

    def __init__(self, spec: Nearest, use: Use, context: OperatorContext) -> None:
        self._spec, self._bolt, self._stream, self._now_us = spec, use.bolt, context.stream, context.now_us
        self._program = spec.program(use)
        self._shared = spec.shared.get(context.stream.device.name, self._open)

    def _open(self) -> Version[_Searchable] | Reloader[_Searchable]:
        reference = self._spec.reference
        if isinstance(reference, Reloading):
            return Reloader(reference, self._bolt, self._load)
        return Version("", self._upload(reference))

    def _load(self, data: bytes) -> _Searchable:
        return self._upload(self._spec.revised(data))

    def _upload(self, reference: ReferenceSet) -> _Searchable:
        points = search.PointSet(reference.points, self._stream, cosine=self._spec.metric == "cosine")
        self._stream.wait()
        return _Searchable(
            points, reference.ids, 0 if reference.ids is None else int(np.max(array_sizes(reference.ids)))
        )

    def process(self, batch: Batch) -> Iterator[Batch]:
        batch, spec, shared = batch.compact(self._stream), self._spec, self._shared.value
        if not batch.rows:
            return
        version = shared.current(self._load, self._now_us()) if isinstance(shared, Reloader) else shared
        added_bytes = WORD_BYTES * spec.features.width + (2 * WORD_BYTES + version.value.id_bytes) * (spec.k or 1)
        try:
            for piece in bounded(batch, self._stream, {}, added_bytes):
                yield self._search(piece, version)
        finally:
            if isinstance(shared, Reloader):  # Another task may replace it while our kernels still read it.
                self._stream.hold(version)

    def _search(self, batch: Batch, version: Version[_Searchable]) -> Batch:
        spec, stream, reference = self._spec, self._stream, version.value
        vectors = self._program.run(batch, stream)
        matrix = spec.features.on_device(vectors, self._bolt, stream, writable=spec.metric == "cosine")
        found = reference.points.search(matrix, spec.k or 1, stream)
        added = [
            self._column(pa.int64(), found.indices, found.valid, reference.ids),
            self._column(pa.float64(), found.distances, found.valid, None),
            *([version.column(batch.rows)] if isinstance(spec.reference, Reloading) else []),
        ]
        return Batch(batch.rows, batch.columns | dict(zip(spec.added.names, added, strict=True)))

    def close(self) -> None:
        self._stream.hold(self._shared)
        del self._shared

    def _column(self, type: pa.DataType, values: Buffer, valid: Buffer, ids: pa.Array | None) -> Column:
        stream, k, rows = self._stream, self._spec.k, valid.size
        if k is None:
            words = WordColumn(type, values, valid)
            return words if ids is None else ArrowColumn(ids.take(to_arrow(words, rows, stream)))
        flat = pa.Array.from_buffers(type, rows * k, [None, stream.download(values)])
        if ids is not None:  # A row that found nothing has -1, and is null as a whole.
            flat = ids.take(np.maximum(flat.to_numpy(), 0))
        nulls = pa.array(stream.download_array(valid, np.uint8) == 0)
        return ArrowColumn(pa.FixedSizeListArray.from_arrays(flat, k, mask=nulls))
