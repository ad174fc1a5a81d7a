"""What the engine costs for each small batch, beside a bare loop that does the same work with pyarrow.

Batches fall due by the clock, so both sides sleep between them and come back to cold caches, as a quiet job does.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

import streamgpu as sg
from benchmarks.suite.bench import Bench, note
from benchmarks.suite.figures import Figure

_ROWS, _PER_SECOND, _SECONDS, _WARM_UP_BATCHES = 100, 250, 4, 20
_TARGET, _CHECK_SECONDS = 2, 0.5
_SCHEMA = pa.schema({"auction": pa.int64(), "price": pa.int64(), "ts": pa.int64()})

Input = pa.RecordBatch | bytes


class _Schedule(sg.Partition):
    """Gives each input when it is due. It notes the process's CPU time after the warm-up, and at the last input."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._inputs, self._given, self._started = inputs, 0, None
        self.cpu_seconds: list[float] = []

    @property
    def wait_seconds(self) -> float:
        self._started = self._started or time.monotonic()
        return self._started + self._given / _PER_SECOND - time.monotonic()

    @property
    def batch_seconds(self) -> float:
        return (self.cpu_seconds[1] - self.cpu_seconds[0]) / (len(self._inputs) - 1 - _WARM_UP_BATCHES)

    def take(self) -> Input:
        if self._given in (_WARM_UP_BATCHES, len(self._inputs) - 1):
            self.cpu_seconds.append(time.process_time())
        self._given += 1
        return self._inputs[self._given - 1]

    def poll(self, max_bytes: int) -> pa.RecordBatch | sg.EncodedRecords | None:
        if self.finished() or self.wait_seconds > 0:
            return None
        given = self.take()
        return sg.EncodedRecords(given, first=self._given * _ROWS) if isinstance(given, bytes) else given

    def position(self) -> int:
        return self._given

    def finished(self) -> bool:
        return self._given == len(self._inputs)


class _OnePartition:
    schedule: _Schedule
    schema = _SCHEMA

    def partitions(self) -> list[str]:
        return ["0"]

    def open(self, partition: str, position: None) -> _Schedule:
        return self.schedule


class _ArrowSpout(_OnePartition, sg.Spout):
    pass


class _JsonSpout(_OnePartition, sg.EncodedSpout):
    pass


class _Kept(sg.Sink):
    def __init__(self) -> None:
        self.batches: list[pa.RecordBatch] = []

    def write(self, batch: pa.RecordBatch) -> None:
        self.batches.append(batch)


def _ours(schedule: _Schedule, is_json: bool) -> list[pa.RecordBatch]:
    spout, sink = _JsonSpout(_SCHEMA) if is_json else _ArrowSpout(), _Kept()
    spout.schedule, topology = schedule, sg.Topology("small", latency="10ms")
    bids = topology.spout("bids", spout, event_time="ts", max_delay="2s")
    bids.filter(sg.col("price") >= 100).with_columns(cents=sg.col("price") * 100).sink("out", sink)
    job = topology.start(threads=1, device="cpu")
    try:
        while not schedule.finished():
            with suppress(TimeoutError):
                job.wait(_CHECK_SECONDS)  # It raises if the job has failed.
    finally:
        job.stop()
    return sink.batches


def _bare(schedule: _Schedule, is_json: bool) -> list[pa.RecordBatch]:
    kept, least, factor = [], pa.scalar(100), pa.scalar(100)
    options = pyarrow.json.ReadOptions(use_threads=False), pyarrow.json.ParseOptions(explicit_schema=_SCHEMA)
    while not schedule.finished():
        time.sleep(max(schedule.wait_seconds, 0))
        batch = schedule.take()
        if is_json:
            [batch] = pyarrow.json.read_json(pa.BufferReader(batch), *options).to_batches()
        batch = batch.filter(pc.greater_equal(batch["price"], least))
        kept.append(batch.append_column("cents", pc.multiply_checked(batch["price"], factor)))
    return kept


def small(bench: Bench) -> Iterator[Figure]:
    random, count = np.random.default_rng(7), _WARM_UP_BATCHES + max(10, round(_SECONDS * _PER_SECOND * bench.scale))
    auctions, prices = random.integers(10_000, size=count * _ROWS), random.integers(500, size=count * _ROWS)
    times = 1_700_000_000_000 + np.arange(count * _ROWS) * 1000 // (_ROWS * _PER_SECOND)
    expected = [column[prices >= 100] for column in (auctions, prices, times, 100 * prices)]
    batches = pa.table([auctions, prices, times], schema=_SCHEMA).to_batches(_ROWS)
    line = '{{"auction":{auction},"price":{price},"ts":{ts}}}\n'.format_map
    texts = ["".join(map(line, batch.to_pylist())).encode() for batch in batches]

    def measure(run: Callable[[_Schedule, bool], list[pa.RecordBatch]], inputs: Sequence[Input]) -> float:
        written = run(schedule := _Schedule(inputs), inputs is texts)
        if not all(map(np.array_equal, pa.Table.from_batches(written).columns, expected)):
            raise RuntimeError("A job of small batches gave other rows than NumPy's.")
        note(f"  {run.__name__.strip('_')}: {len(written)} batches written, {schedule.batch_seconds * 1e6:.0f} us each")
        return schedule.batch_seconds * 1e6

    for name, inputs in ("Arrow", batches), ("JSON", texts):
        _ours(_Schedule(inputs[:_WARM_UP_BATCHES]), inputs is texts)  # Compiles, so that no batch falls behind.
        ours, bare = zip(
            *((measure(_ours, inputs), measure(_bare, inputs)) for _ in range(bench.rounds(5))), strict=True
        )
        work = f"{_ROWS}-row batches of {name}, {_PER_SECOND} a second"
        yield Figure(work, "µs of CPU a batch", list(ours), "A bare pyarrow loop", list(bare), _TARGET, at_most=True)
