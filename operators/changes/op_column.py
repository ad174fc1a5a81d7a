"""Converts between weights, which built-in operators use, and the `_op` column, which users' code and sinks see."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamgpu.columns.batch import HIDDEN, INSERT, OP, RETRACT, WEIGHT, Batch
from streamgpu.columns.column import ArrowColumn
from streamgpu.columns.convert import to_arrow
from streamgpu.core.errors import DataError
from streamgpu.core.terminal import escape_line
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import Kernel
from streamgpu.operators.base import Operator
from streamgpu.operators.spec import OperatorContext, StatelessSpec, Use
from streamgpu.state.rows.spans import Spans
from streamgpu.state.rows.weights import consolidate, net_weights, weights_of
from streamgpu.state.words import Words

_OPS = pa.array([RETRACT, INSERT])
_SHOWN_CHARACTERS = 40


@dataclass(frozen=True)
class WriteOps(StatelessSpec):
    """The spec of the step that gives an updating stream its `_op` column. A row of weight 3 becomes three rows."""

    columns: Sequence[str]
    """The columns to pass on, in order, with `_op` among them."""
    cancels: bool
    """Whether it first drops the changes that cancel within a batch. It then passes on no hidden column."""

    def kernels(self, use: Use, on_gpu: bool) -> Sequence[Kernel]:
        return [net_weights] * self.cancels

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        return [f'{"cancel changes, and " * self.cancels}write "{OP}" on the host']

    def operator(self, use: Use, context: OperatorContext) -> Operator:
        return _OpWriter(self, context.stream)


class _OpWriter(Operator):
    """The operator of `WriteOps`."""

    def __init__(self, spec: WriteOps, stream: DeviceStream) -> None:
        self._spec, self._stream = spec, stream

    def process(self, batch: Batch) -> Iterator[Batch]:
        stream, shown = self._stream, [name for name in self._spec.columns if name != OP]
        if self._spec.cancels:
            batch = consolidate(batch.select(name for name in (*shown, WEIGHT) if name in batch.columns), stream)
        if not (batch := batch.compact(stream)).rows:
            return
        weights = stream.download_array(weights_of(batch, stream).buffer)[: batch.rows]
        if (copies := np.abs(weights)).max() == 1:
            yield self._marked(batch, weights > 0)
            return
        most = max(stream.batch_bytes // max(batch.nbytes // batch.rows, 1), 1)
        for rows, _ in Spans(None, Words(stream.upload(copies), batch.rows), stream).pairs(most):
            inserted = weights[stream.download_array(rows.buffer)[: rows.count]] > 0
            yield self._marked(batch.take(rows.buffer, rows.count, stream), inserted)

    def _marked(self, batch: Batch, inserted: np.ndarray) -> Batch:
        signs = inserted.astype(np.int64)
        made = {OP: ArrowColumn(_OPS.take(signs)), WEIGHT: ArrowColumn(pa.array(2 * signs - 1))}
        marked = batch.with_columns(made)
        return marked.select([*self._spec.columns, *(name for name in marked.columns if name.startswith(HIDDEN))])


class ReadOps(StatelessSpec):
    """The spec of the step that turns the `_op` column, which a user's code has written, into weights."""

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        return [f'read "{OP}" on the host']

    def operator(self, use: Use, context: OperatorContext) -> Operator:
        return _OpReader(use.bolt, context.stream)


class _OpReader(Operator):
    """The operator of `ReadOps`."""

    def __init__(self, bolt: str, stream: DeviceStream) -> None:
        self._bolt, self._stream = bolt, stream

    def process(self, batch: Batch) -> Iterator[Batch]:
        batch = batch.compact(self._stream)
        ops = to_arrow(batch.columns[OP], batch.rows, self._stream).cast(pa.string())
        if (places := pc.index_in(ops, _OPS)).null_count:
            odd = escape_line(repr(ops.filter(places.is_null())[0].as_py())[:_SHOWN_CHARACTERS])
            raise DataError(f'bolt "{self._bolt}": column "{OP}" must be "{INSERT}" or "{RETRACT}", not {odd}.')
        weights = ArrowColumn(pa.array(2 * np.asarray(places, np.int64) - 1))
        yield batch.select(name for name in batch.columns if name != OP).with_columns({WEIGHT: weights})
