"""Gathers rows into batches of a size that suits a model, and adds its outputs to them."""

import contextlib
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import Batch
from streamgpu.columns.column import WORD_BYTES
from streamgpu.columns.conform import conform
from streamgpu.columns.sizes import ceiling_bytes, plain_bytes
from streamgpu.core.blame import Blame
from streamgpu.core.errors import BoltError, DeviceError
from streamgpu.core.time import AFTER_ALL_US, BEFORE_ALL_US, format_duration
from streamgpu.devices.base import DeviceStream
from streamgpu.devices.cpu import HOST
from streamgpu.expr.resolve import Typed
from streamgpu.kernels.kernel import Kernel
from streamgpu.operators.base import StatefulOperator
from streamgpu.operators.ml import binding
from streamgpu.operators.ml.features import Features
from streamgpu.operators.ml.model import BoundModel, Model, Predict
from streamgpu.operators.ml.per_worker import PerWorker
from streamgpu.operators.ml.reloading import Reloader, Reloading, UntriedError, Version
from streamgpu.operators.spec import InputSpec, OperatorContext, RowCost, StatefulSpec, Use

MODEL_VERSION = pa.field("model_version", pa.string())
_ROW = "row."
_log = logging.getLogger("streamgpu")

_Loaded = Predict | BoundModel


@dataclass(frozen=True, eq=False)
class Score(StatefulSpec):
    """The spec of model scoring.

    It starts a stage so that it gets ticks. It has no state, since buffered rows are scored before each barrier.
    """

    model: Model
    inputs: Mapping[str, Features]
    passed: Mapping[str, Typed]
    added: pa.Schema
    batch_rows: int
    tick_us: int = field()
    reloading: Reloading | None = None
    """With it, `model` is the first version, which the others must be like, and rows get a `MODEL_VERSION`."""
    shared: PerWorker = field(default_factory=PerWorker)

    kind = "score"
    needs_time = False

    def input_specs(self, use: Use) -> Sequence[InputSpec]:
        columns = {_ROW + name: typed for name, typed in self.passed.items() if name in use.columns}
        for features in self.inputs.values():
            columns |= features.pieces
        return [InputSpec(columns, order=use.order, partitioning="shuffle")]

    def ordered_by(self, use: Use) -> None:
        return None

    def work(self, use: Use) -> RowCost:
        given = sum(each.width * self.model.inputs[name].dtype.itemsize for name, each in self.inputs.items())
        added = WORD_BYTES * sum(getattr(type, "list_size", 1) for type in self.added.types)
        return replace(self.model.work(), copied_bytes=given + added)

    def kernels(self, use: Use, on_gpu: bool) -> Sequence[Kernel]:
        return binding.KERNELS if self.binds(on_gpu) else ()

    def binds(self, on_gpu: bool) -> bool:
        return on_gpu and self.model.can_use_gpu() and self.model.binds()

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        on_host = "its inputs and outputs" if on_gpu and self.model.can_use_gpu() else "the model"
        every = format_duration(self.tick_us)
        return [
            f"score with {self.model.name}, {self.batch_rows:,} rows at a time or every {every}",
            *([str(self.reloading)] if self.reloading else []),
            *([] if self.binds(on_gpu) else [f"(on the host: {on_host})"]),
        ]

    def difference_from(self, use: Use, stored: StoredBolt) -> None:
        return None

    def operator(self, use: Use, context: OperatorContext) -> StatefulOperator:
        return _ScoreOperator(self, use, context)


class _ScoreOperator(StatefulOperator):
    """The operator that gathers rows into batches of the model's size, and adds the model's outputs."""

    def __init__(self, spec: Score, use: Use, context: OperatorContext) -> None:
        self._spec, self._use, self._stream, self._now_us = spec, use, context.stream, context.now_us
        self._blame = Blame(f'{spec.model.name} of bolt "{use.bolt}"')
        self._on_device = spec.binds(self._stream.device.is_gpu)
        # A run that names the GPU must not be handed a model that fell back to the CPU in another.
        key = f"{self._stream.device.name}{' or cpu' if use.automatic else ''}"
        self._model = spec.shared.get(f"{key} {id(self._stream)}" if self._on_device else key, self._open)
        self._gathered: deque[tuple[int, Batch]] = deque()
        """Each buffered batch, with the watermark at its arrival. None of its rows is earlier than that."""
        self._rows = self._passed_bytes = 0
        self._watermark_us = BEFORE_ALL_US

    def _open(self) -> Version[_Loaded] | Reloader[_Loaded]:
        if self._spec.reloading:
            return Reloader(self._spec.reloading, self._use.bolt, self._load_revision)
        with self._blame:
            return Version("", _load(self._spec.model, self._stream, self._use))

    def _load_revision(self, data: bytes) -> _Loaded:
        return _load(self._spec.model.revised(data), self._stream, self._use)

    def process(self, batch: Batch) -> Iterator[Batch]:
        passed = [name for name in batch.columns if name.startswith(_ROW)]
        if self._on_device:
            batch = batch.compact(self._stream)
            passed_bytes = batch.select(passed).nbytes
        else:
            rows = batch.to_arrow(self._stream)
            batch, passed_bytes = Batch.from_arrow(rows), plain_bytes(rows.select(passed))
        if self._gathered and _types(batch) != _types(self._gathered[0][1]):
            yield from self.flush()  # Of a union's inputs, only some may have event time.
        if batch.rows:
            self._gathered.append((self._watermark_us, batch))
            self._rows += batch.rows
        while self._rows >= self._spec.batch_rows:
            yield from self._score(self._take(self._spec.batch_rows))
        # The model's inputs are as large as `batch_rows` says. Columns that only ride along must not pile up.
        self._passed_bytes += passed_bytes
        if self._passed_bytes > ceiling_bytes(self._stream):
            yield from self.flush()

    def flush(self) -> Iterator[Batch]:
        if self._rows:
            yield from self._score(self._take(self._rows))

    def tick(self) -> Iterable[Batch]:
        return self.flush()

    def advance(self, watermark_us: int) -> Iterable[Batch]:
        self._watermark_us = max(self._watermark_us, watermark_us)
        return self.flush() if watermark_us == AFTER_ALL_US else ()

    def output_watermark(self, input_us: int) -> int:
        return min(input_us, self._gathered[0][0]) if self._gathered else input_us

    def facts(self) -> dict[str, Any]:
        return {"kind": self._spec.kind, "watermark_us": self._watermark_us}

    def resume(self, facts: Sequence[Mapping[str, Any]]) -> None:
        self._watermark_us = min(each["watermark_us"] for each in facts)

    def close(self) -> None:
        if self._on_device:  # The session may still have work on the stream. A fault there has been raised already.
            with contextlib.suppress(DeviceError):
                self._stream.wait()
        self._gathered.clear()
        del self._model

    def _take(self, count: int) -> list[Batch]:
        parts, self._rows, self._passed_bytes = [], self._rows - count, 0
        while count:
            watermark_us, batch = self._gathered.popleft()
            if batch.rows > count:
                self._gathered.appendleft((watermark_us, batch.slice(count, batch.rows - count)))
            parts.append(batch.slice(0, min(count, batch.rows)))
            count -= parts[-1].rows
        return parts

    def _score(self, parts: list[Batch]) -> Iterator[Batch]:
        def load_and_try(data: bytes) -> _Loaded:
            tried = self._outputs(model := self._load_revision(data), parts).to_arrow(self._stream)
            if tried[0].null_count == tried.num_rows:  # Every row had a null feature, so the model was not run.
                raise UntriedError
            return model

        if not self._on_device and len(parts) > 1:
            parts = [Batch.from_arrow(self._joined(parts))]
        shared, first = self._model.value, 0
        pieces = {name for features in self._spec.inputs.values() for name in features.pieces}
        try:
            version = shared.current(load_and_try, self._now_us()) if isinstance(shared, Reloader) else shared
            scored = self._outputs(version.value, parts)
            if self._spec.reloading:
                scored = scored.with_columns({MODEL_VERSION.name: version.column(scored.rows)})
            for part in parts:
                passed = {name.removeprefix(_ROW): each for name, each in part.columns.items() if name not in pieces}
                yield Batch(part.rows, passed | scored.slice(first, part.rows).columns)
                first += part.rows
        finally:
            if self._on_device:  # Their memory may be another stream's.
                self._stream.hold(parts)

    def _joined(self, parts: Sequence[Batch]) -> pa.RecordBatch:
        rows = [part.to_arrow(self._stream) for part in parts]
        return rows[0] if len(rows) == 1 else pa.concat_batches(rows)

    def _outputs(self, model: _Loaded, parts: Sequence[Batch]) -> Batch:
        spec, bolt = self._spec, self._use.bolt
        if isinstance(model, BoundModel):
            return binding.score_on_device(model, spec.inputs, spec.added, parts, bolt, self._blame, self._stream)
        rows, matrices = self._joined(parts), {}
        nulls = np.zeros(rows.num_rows, bool)
        for name, features in spec.inputs.items():
            matrices[name], missing = features.on_host(rows, spec.model.inputs[name].dtype, bolt)
            nulls |= missing
        count = rows.num_rows - int(nulls.sum())
        if count < rows.num_rows:
            matrices = {name: matrix[~nulls] for name, matrix in matrices.items()}
        scored = pa.RecordBatch.from_pylist([], spec.added)
        if count:
            with self._blame:
                scored = _columns(model(matrices), count, spec.added)
        if count < rows.num_rows:
            scored = scored.take(pa.array(np.cumsum(~nulls) - 1, mask=nulls))
        return Batch.from_arrow(scored)


def _types(batch: Batch) -> list[tuple[str, pa.DataType]]:
    return [(name, column.type) for name, column in batch.columns.items()]


def _load(model: Model, stream: DeviceStream, use: Use) -> _Loaded:
    try:
        return model.load(stream)
    except DeviceError as error:
        if not stream.device.is_gpu:
            raise
        if not use.automatic:
            raise DeviceError(f'{error}. To score on the host, pass device="cpu".') from error
        _log.warning('Bolt "%s" scores on the CPU: %s', use.bolt, error)
        return model.load(HOST)


def _columns(result: Any, rows: int, schema: pa.Schema) -> pa.RecordBatch:
    if not isinstance(result, Mapping):
        if len(schema) != 1:
            raise BoltError(f"returned one array, but its schema has {', '.join(schema.names)}. Return a mapping.")
        result = {schema.names[0]: result}
    types = dict(zip(schema.names, schema.types, strict=True))
    return conform({name: _column(name, values, rows, types.get(name)) for name, values in result.items()}, schema)


def _column(name: str, values: Any, rows: int, type: pa.DataType | None) -> Any:
    if type is None or (isinstance(values, pa.Array | pa.ChunkedArray) and len(values) == rows):
        return values
    array, width = np.asarray(values), getattr(type, "list_size", 1)
    if array.shape[:1] != (rows,) or array.size != rows * width:
        raise BoltError(
            f'returned shape {array.shape} for "{name}", where {rows} rows of {type} were expected. '
            'For several values in a row, pass schema=pa.schema({"score": pa.list_(pa.float64(), 2)}) or the like.'
        )
    flat = pa.array(array.flatten())
    return pa.FixedSizeListArray.from_arrays(flat, width) if pa.types.is_fixed_size_list(type) else flat
