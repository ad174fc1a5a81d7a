"""Repeats each row of an updating stream, by multiplying its weight."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from streamgpu.columns.batch import WEIGHT, Batch, Path
from streamgpu.devices.base import DeviceStream
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import Longs, thread_count, thread_index
from streamgpu.operators.base import Operator
from streamgpu.operators.spec import OperatorContext, StatelessSpec, Use
from streamgpu.state.rows.weights import weights_of
from streamgpu.state.words import allocated, words_of


@kernel
def multiply_weights(rows: int, weights: Longs, copies: Longs, out: Longs) -> None:
    for row in range(thread_index(), rows, thread_count()):
        out[row] = weights[row] * copies[row]


@dataclass(frozen=True)
class Copies(StatelessSpec):
    """The spec of the step. `column` is an int64 above 0, which says how many times its row is to appear."""

    column: str

    accepts_updates = True
    one_to_one = False

    def reads(self, use: Use) -> Iterable[Path]:
        return {(name,) for name in (*use.columns, self.column)}

    def kernels(self, use: Use, on_gpu: bool) -> Sequence[Kernel]:
        return [multiply_weights]

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        return [f"repeat each row {self.column} times"]

    def operator(self, use: Use, context: OperatorContext) -> Operator:
        return _Copier(self.column, context.stream)


class _Copier(Operator):
    """The operator of `Copies`."""

    def __init__(self, column: str, stream: DeviceStream) -> None:
        self._column, self._stream = column, stream

    def process(self, batch: Batch) -> Iterator[Batch]:
        stream = self._stream
        if (batch := batch.compact(stream)).rows:
            weights, copies = weights_of(batch, stream), words_of(batch, self._column, stream)
            out = allocated(batch.rows, stream)
            stream.launch(multiply_weights, batch.rows, batch.rows, weights.buffer, copies.buffer, out.buffer)
            yield batch.with_columns({WEIGHT: out.column})
