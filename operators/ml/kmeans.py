"""Mini-batch k-means in which a mini-batch is a period of event time, so that batching cannot change the result.

A row belongs to the centre that is nearest as its period starts. When the watermark passes the period's end, each
centre moves to the weighted mean of itself and its rows. Rows of later periods wait for their centres. A late
row is taken if its period was open at its arrival.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.checkpoints.model import StoredBolt
from streamgpu.columns.batch import HIDDEN, LATENESS, ORDER, SERIAL, TIME, Batch
from streamgpu.columns.column import WORD_BYTES, ArrowColumn, WordColumn
from streamgpu.columns.sizes import bounded_arrow
from streamgpu.core.time import BEFORE_ALL_US, MILLISECOND_US, format_duration
from streamgpu.expr.identity import identity, readable
from streamgpu.expr.resolve import Typed
from streamgpu.kernels.kernel import Kernel, kernel
from streamgpu.kernels.lang import Floats, Longs, atomic_add_float, thread_count, thread_index
from streamgpu.operators import late
from streamgpu.operators.base import StatefulOperator
from streamgpu.operators.buffering.columns import changed_type, from_stored, stored_schema, stored_type, upgraded
from streamgpu.operators.ml import search
from streamgpu.operators.ml.features import Features, number_at, place_elements
from streamgpu.operators.spec import InputSpec, OperatorContext, RowCost, StatefulSpec, Use
from streamgpu.operators.windows import Window
from streamgpu.state.layout import BOUND
from streamgpu.state.store.tables import TableSpec

ASSIGNED = pa.schema({"cluster": pa.int64(), "distance": pa.float64()})
_ROW = "row."


def centers_schema(width: int) -> pa.Schema:
    bounds = dict.fromkeys(("window_start", "window_end"), BOUND)
    return pa.schema({**bounds, "cluster": pa.int64(), "center": pa.list_(pa.float64(), width), "rows": pa.int64()})


@kernel
def sum_by_cluster(rows: int, width: int, values: Floats, narrow: int, clusters: Longs, sums: Floats) -> None:
    """`sums` has for each cluster the sum of each coordinate, and then its count. A row in cluster -1 has none."""
    for row in range(thread_index(), rows, thread_count()):
        first = clusters[row] * (width + 1)
        if first >= 0:
            for column in range(width):
                atomic_add_float(sums, first + column, number_at(values, narrow, row * width + column))
            atomic_add_float(sums, first + width, 1.0)


@dataclass(frozen=True, eq=False)
class KMeans(StatefulSpec):
    """The spec of streaming k-means."""

    features: Features
    centers: NDArray[np.float64]
    every_us: int
    half_life_us: int | None
    passed: Mapping[str, Typed] | None
    """The input's columns that its rows keep. None if it emits the centres."""

    kind = "kmeans"

    def columns(self, use: Use) -> dict[str, Typed]:
        passed = {_ROW + name: typed for name, typed in (self.passed or {}).items() if name in use.columns}
        return passed | self.features.pieces

    def waiting_schema(self, use: Use) -> pa.Schema:
        hidden = TIME, *(ORDER if self.input_specs(use)[0].order else ())
        types = {name: typed.type for name, typed in self.columns(use).items()} | dict.fromkeys(hidden, pa.int64())
        return pa.schema({name: stored_type(type) for name, type in types.items()})

    def input_specs(self, use: Use) -> Sequence[InputSpec]:
        return [InputSpec(self.columns(use), order=use.order and self.passed is not None)]

    def ordered_by(self, use: Use) -> Sequence[str] | None:
        return ("cluster",) if self.passed is None else None

    def kernels(self, use: Use, on_gpu: bool) -> Sequence[Kernel]:
        return [place_elements, *search.kernels(len(self.centers), self.features.width, on_gpu), sum_by_cluster]

    def work(self, use: Use) -> RowCost:
        copied_bytes = self.features.row_bytes + WORD_BYTES * len(ASSIGNED)
        return RowCost(search.operations(*self.centers.shape), copied_bytes, 2 * self.centers.nbytes)

    def describe(self, use: Use, on_gpu: bool) -> Sequence[str]:
        every = format_duration(self.every_us)
        return [
            f"k-means of {self.features} with {len(self.centers)} centres, which move every {every}",
            *(["(on the host: sorting rows into periods, and moving the centres)"] if on_gpu else []),
        ]

    def facts(self) -> dict[str, Any]:
        vector = [typed.stable_name for typed in self.features.pieces.values()]
        return {"kind": self.kind, "every_us": self.every_us, "shape": list(self.centers.shape), "vector": vector}

    def difference_from(self, use: Use, stored: StoredBolt) -> str | None:
        was, now = stored.facts[0], self.facts()
        if was["every_us"] != self.every_us:
            return f"its centres moved every {format_duration(was['every_us'])}, not {format_duration(self.every_us)}"
        if was["shape"] != now["shape"]:
            return "it had {} centres of {} elements, not {} of {}".format(*was["shape"], *now["shape"])
        if list(map(identity, was["vector"])) != list(map(identity, now["vector"])):
            return f"its vector was {', '.join(map(readable, was['vector']))}, not {self.features}"
        waiting = stored.parts["waiting"]
        if waiting.rows and (change := changed_type(waiting.schema, stored_schema(self.waiting_schema(use)))):
            name, before, type = change
            return f'column "{name.removeprefix(_ROW)}" changed from {before} to {type}, and rows of the old type wait'
        return None

    def operator(self, use: Use, context: OperatorContext) -> StatefulOperator:
        return _KMeansOperator(self, use, context)


class _KMeansOperator(StatefulOperator):
    """The operator of streaming k-means. It assigns rows to centres, and moves the centres as each period ends."""

    def __init__(self, spec: KMeans, use: Use, context: OperatorContext) -> None:
        self._spec, self._bolt, self._stream = spec, use.bolt, context.stream
        self._schema = spec.waiting_schema(use)
        if use.lateness and spec.passed is not None:
            self._schema = late.late_schema(self._schema, pa.schema([]))
        center, sums = (pa.list_(pa.float64(), spec.centers.shape[1] + more) for more in (0, 1))
        centers = pa.schema({"cluster": pa.int64(), "center": center, "weight": pa.float64(), "sums": sums})
        self.tables = {"centers": TableSpec(centers, ()), "waiting": TableSpec(stored_schema(self._schema), ())}
        self._watermark_us = BEFORE_ALL_US
        self._period = BEFORE_ALL_US // spec.every_us
        """The period whose rows are assigned as they come."""
        self._moved: int | None = None
        """The last period that had rows."""
        self._waiting: list[tuple[int, pa.RecordBatch]] = []
        """Rows of later periods. Each batch is in order of period, and comes with its first."""
        self._waiting_bytes = 0
        self._weights = np.zeros(len(spec.centers))
        self._place(spec.centers)

    @property
    def state_bytes(self) -> int:
        return self._waiting_bytes + self._points.nbytes + self._sums.size

    def process(self, batch: Batch) -> Iterator[Batch]:
        batch, left_out = late.admit(batch, Window(self._spec.every_us, self._spec.every_us), self._stream)
        yield from left_out
        self._add(batch)
        if self._waiting and self._waiting[-1][0] <= self._period:
            _, rows = self._waiting.pop()
            self._waiting_bytes -= rows.nbytes
            yield from self._assign(self._split(rows, self._period))

    def advance(self, watermark_us: int) -> Iterator[Batch]:
        self._watermark_us = max(self._watermark_us, watermark_us)
        reached = self._watermark_us // self._spec.every_us
        if reached == self._period:
            return
        due = [rows for first, rows in self._waiting if first <= reached]
        self._waiting = [each for each in self._waiting if each[0] > reached]
        self._waiting_bytes -= sum(rows.nbytes for rows in due)
        table = pa.Table.from_batches([self._split(rows, reached) for rows in due], self._schema)
        periods = table[TIME].to_numpy() // self._spec.every_us
        order = np.argsort(periods, kind="stable")
        each, starts = np.unique(periods[order], return_index=True)
        table = table.take(order)
        for period, start, end in zip(each.tolist(), starts, [*starts[1:], len(order)], strict=False):
            yield from self._move(period)
            for rows in self._pieces(table.slice(start, end - start).to_batches()):
                yield from self._assign(rows)
        yield from self._move(reached)

    def _pieces(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        return (piece for rows in batches for piece in bounded_arrow(rows, self._stream.batch_bytes))

    def _add(self, batch: Batch) -> None:
        self._wait(late.with_columns_of(self._schema, batch, self._stream).to_arrow(self._stream).cast(self._schema))

    def _wait(self, rows: pa.RecordBatch) -> None:
        if rows.num_rows:
            periods = rows[TIME].to_numpy() // self._spec.every_us
            if (np.diff(periods) < 0).any():
                rows = rows.take(np.argsort(periods, kind="stable"))
            self._waiting.append((int(periods.min()), rows))
            self._waiting_bytes += rows.nbytes

    def _split(self, rows: pa.RecordBatch, period: int) -> pa.RecordBatch:
        """Return the rows up to the end of `period`, and let the others wait."""
        count = np.searchsorted(rows[TIME].to_numpy() // self._spec.every_us, period, "right")
        self._wait(rows.slice(count))
        return rows.slice(0, count)

    def _assign(self, rows: pa.RecordBatch) -> Iterator[Batch]:
        batch, stream = Batch.from_arrow(rows), self._stream
        matrix = self._spec.features.on_device(batch, self._bolt, stream)
        found = self._points.search(matrix, 1, stream)
        given = matrix.rows, matrix.width, matrix.values, matrix.narrow
        stream.launch(sum_by_cluster, matrix.rows, *given, found.indices, self._sums)
        self._summed = True
        if self._spec.passed is not None:
            unwanted = () if SERIAL in batch.columns and rows[SERIAL].to_numpy().any() else LATENESS
            columns = {
                name: each for name, each in batch.columns.items() if name.startswith(HIDDEN) and name not in unwanted
            }
            for name, typed in self._spec.passed.items():
                if _ROW + name in batch.columns:
                    columns[name] = ArrowColumn(_as_type(rows[_ROW + name], typed.type))
            for each, values in zip(ASSIGNED, (found.indices, found.distances), strict=True):
                columns[each.name] = WordColumn(each.type, values, found.valid)
            yield Batch(batch.rows, columns)

    def _move(self, to_period: int) -> Iterator[Batch]:
        """End the present period, unless it is `to_period`."""
        period, spec, self._period = self._period, self._spec, to_period
        if period == to_period or not self._summed:
            return
        sums = self._sums_on_host()
        if not (counts := sums[:, -1]).any():
            return
        if spec.half_life_us is not None and self._moved is not None:
            self._weights = self._weights * 0.5 ** ((period - self._moved) * spec.every_us / spec.half_life_us)
        centers, moves = self._centers.copy(), counts > 0
        totals = centers * self._weights[:, None] + sums[:, :-1]
        self._weights, self._moved = self._weights + counts, period
        centers[moves] = totals[moves] / self._weights[moves, None]
        self._place(centers)
        if spec.passed is None:
            count, end_us = len(centers), (period + 1) * spec.every_us
            bounds = [
                pa.repeat(pa.scalar(each // MILLISECOND_US, BOUND), count) for each in (end_us - spec.every_us, end_us)
            ]
            columns = [*bounds, np.arange(count), _lists(centers), counts.astype(np.int64)]
            rows = pa.record_batch(columns, schema=centers_schema(centers.shape[1]))
            yield Batch.from_arrow(rows.append_column(TIME, pa.repeat(end_us - 1, count)))

    def _place(self, centers: NDArray[np.float64]) -> None:
        self._centers, self._points = centers, search.PointSet(centers, self._stream)
        self._sums, self._summed = self._stream.filled((centers.size + len(centers)) * WORD_BYTES), False

    def _sums_on_host(self) -> NDArray[np.float64]:
        return self._stream.download_array(self._sums, np.float64).reshape(len(self._centers), -1).copy()

    def facts(self) -> dict[str, Any]:
        return self._spec.facts() | {"watermark_us": self._watermark_us, "moved": self._moved}

    def resume(self, facts: Sequence[Mapping[str, Any]]) -> None:
        self._watermark_us = max(each["watermark_us"] for each in facts)
        self._moved = max((each["moved"] for each in facts if each["moved"] is not None), default=None)
        self._period = self._watermark_us // self._spec.every_us

    def scan(self, table: str) -> Iterator[pa.RecordBatch]:
        schema = self.tables[table].schema
        if table == "waiting":
            return self._pieces(rows.rename_columns(schema.names) for _, rows in self._waiting)
        columns = np.arange(len(self._centers)), _lists(self._centers), self._weights, _lists(self._sums_on_host())
        return self._pieces([pa.record_batch(list(columns), schema=schema)])

    def load(self, table: str, batches: Iterable[pa.RecordBatch], rows: int) -> None:
        if table == "waiting":
            for batch in batches:
                self._add(from_stored(batch))
            return
        centers, weights, sums = self._centers.copy(), self._weights.copy(), self._sums_on_host()
        for batch in batches:
            clusters = batch["cluster"].to_numpy()
            weights[clusters] = batch["weight"].to_numpy()
            for name, matrix in ("center", centers), ("sums", sums):
                matrix[clusters] = batch[name].flatten().to_numpy().reshape(-1, matrix.shape[1])
        self._place(centers)
        self._weights, self._sums, self._summed = weights, self._stream.upload(sums.ravel()), True

    def upgrade(self, stored: StoredBolt, table: str, rows: pa.RecordBatch) -> Iterable[tuple[str, pa.RecordBatch]]:
        return [(table, upgraded(rows, self.tables[table].schema, {}))]


def _as_type(array: pa.Array, type: pa.DataType) -> pa.Array:
    return (array.dictionary_encode() if pa.types.is_dictionary(type) else array).cast(type)


def _lists(matrix: NDArray[np.float64]) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), matrix.shape[1])
