"""No input or step makes a batch of unbounded size, and the batches in flight fit in a job's memory limit."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import streamgpu as sg
from streamgpu import col
from streamgpu.connectors import ArrowSpout, FileSpout, MemorySink, MemorySpout
from streamgpu.devices.cpu import CPU
from streamgpu.operators.ml import nearest
from streamgpu.testing import Harness
from tests.harness import Pushed

BATCH_BYTES = 64 << 10
CEILING_BYTES = 8 * BATCH_BYTES
ROWS, LONG = 3000, "x" * 20_000
TOTAL_BYTES = ROWS * len(LONG)
NUMBERS = pa.array(np.arange(ROWS))
SHARED = pa.DictionaryArray.from_arrays(pa.array(np.zeros(ROWS, np.int32)), [LONG])


class Measuring(sg.Sink):
    """Notes the text in each batch, the column "n", and the most memory that Arrow held during a write."""

    def __init__(self):
        self.sizes, self.numbers, self.peak_bytes = [], [], 0

    def write(self, batch):
        self.peak_bytes = max(self.peak_bytes, pa.total_allocated_bytes())
        self.sizes.append(text_bytes(batch["text"]))
        self.numbers += batch["n"].to_pylist()


def text_bytes(array):
    if array.type.num_fields:
        return text_bytes(array.flatten())
    return pc.sum(pc.binary_length(array.cast(pa.large_binary()))).as_py() or 0


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(CPU, "batch_bytes", BATCH_BYTES)


def assert_bounded(spout, steps=lambda stream: stream, *, numbers=range(ROWS), **options):
    topology, sink = sg.Topology("test"), Measuring()
    steps(topology.spout("in", spout, **options)).sink("out", sink)
    before = pa.total_allocated_bytes()
    topology.run(threads=3, device="cpu")
    assert (sink.numbers, sum(sink.sizes)) == (list(numbers), TOTAL_BYTES)
    assert max(sink.sizes) <= CEILING_BYTES
    assert sink.peak_bytes - before < TOTAL_BYTES / 3


def numbers():
    return MemorySpout(pa.table({"n": NUMBERS}))


def pushed(text):
    spout = Pushed({"n": pa.int64(), "text": text.type}, bounded=True)
    spout.push(n=NUMBERS, text=text)
    return spout


RUNS = pa.table({"n": NUMBERS, "text": pa.RunEndEncodedArray.from_arrays([ROWS], [LONG])})
VIEW = pa.array([LONG], pa.string_view())
VIEWS = pa.Array.from_buffers(VIEW.type, ROWS, [None, pa.py_buffer(bytes(VIEW.buffers()[1]) * ROWS), VIEW.buffers()[2]])
SPOUTS = {
    "dictionary": lambda: MemorySpout(pa.table({"n": NUMBERS, "text": SHARED})),
    "one batch of a dictionary": lambda: MemorySpout(pa.table({"n": NUMBERS, "text": SHARED}), batch_rows=ROWS),
    "runs": lambda: MemorySpout(RUNS),
    "a stream of runs": lambda: ArrowSpout(RUNS),
    "a user's views": lambda: pushed(VIEWS),
}


@pytest.mark.parametrize("name", SPOUTS)
def test_arrow_whose_rows_share_one_long_value(name):
    before = pa.total_allocated_bytes()
    spout = SPOUTS[name]()
    assert pa.total_allocated_bytes() - before < CEILING_BYTES
    assert_bounded(spout, lambda stream: stream.filter(col("text").str.len_bytes() > 0))


PARQUET = {
    "dictionary": (SHARED, {"store_schema": False}),
    "dictionary type": (SHARED, {}),
    "row groups": (SHARED, {"store_schema": False, "row_group_size": 100}),
    "shared prefixes": (SHARED, {"store_schema": False, "use_dictionary": False}),
    "lists": (
        pa.ListArray.from_arrays(np.maximum(np.arange(ROWS + 1) - ROWS // 2, 0) * 2, SHARED),
        {"store_schema": False},
    ),
}


@pytest.mark.parametrize("name", PARQUET)
def test_a_small_parquet_file_of_one_long_value(tmp_path, name):
    text, options = PARQUET[name]
    if name == "shared prefixes":
        text, options = text.dictionary_decode(), options | {"column_encoding": {"text": "DELTA_BYTE_ARRAY"}}
    pq.write_table(pa.table({"n": NUMBERS, "text": text}), tmp_path / "a.parquet", **options)
    del text
    assert (tmp_path / "a.parquet").stat().st_size < 200_000
    assert_bounded(FileSpout(tmp_path), event_time="n", time_unit="ms")


def test_long_values_that_come_late_in_a_parquet_file_and_a_bad_row_among_them(tmp_path):
    short, count = 50_000, 50_000 + ROWS
    text = pa.DictionaryArray.from_arrays((np.arange(count) >= short).astype(np.int32), ["", LONG])
    table = pa.table({"n": np.where(np.arange(count) == count - 7, 1 << 40, np.arange(count)), "text": text})
    pq.write_table(table, tmp_path / "a.parquet", store_schema=False)
    spout = FileSpout(tmp_path, schema=pa.schema({"n": pa.int32(), "text": pa.string()}))
    with pytest.raises(sg.DataError, match=rf"a\.parquet:{count - 6}\b"):
        assert_bounded(spout)
    assert_bounded(FileSpout(tmp_path), numbers=table["n"].to_pylist())


def test_a_small_gzip_file_of_long_lines(tmp_path):
    with gzip.open(tmp_path / "a.jsonl.gz", "wt", compresslevel=1) as file:
        file.writelines(json.dumps({"n": n, "text": LONG}) + "\n" for n in range(ROWS))
    assert_bounded(FileSpout(tmp_path, schema=pa.schema({"n": pa.int64(), "text": pa.string()})))


def test_short_records_whose_vectors_are_missing(tmp_path):
    class Largest(sg.Sink):
        rows = nbytes = 0

        def write(self, batch):
            self.rows, self.nbytes = self.rows + len(batch), max(self.nbytes, batch.nbytes)

    (tmp_path / "a.jsonl").write_text('{"number": 1}\n' * ROWS)
    topology, schema = sg.Topology("test"), pa.schema({"number": pa.int64(), "vector": pa.list_(pa.float32(), 1024)})
    topology.spout("in", FileSpout(tmp_path, schema=schema)).sink("out", sink := Largest())
    topology.run(threads=3, device="cpu")
    assert sink.rows == ROWS and sink.nbytes <= 2 * CEILING_BYTES


class Labeller(sg.Bolt):
    schema = pa.schema({"n": pa.int64(), "text": SHARED.type})

    def process(self, batch, out):
        out.emit(labelled(batch))


def labelled(batch):
    return {"n": batch["n"], "text": SHARED[: len(batch)]}


STEPS = {
    "a long literal": lambda stream: stream.with_columns(text=sg.lit(LONG)),
    "a choice of literals": lambda stream: stream.with_columns(text=sg.when(col("n") >= 0).then(sg.lit(LONG))),
    "concatenation": lambda stream: stream.with_columns(text=col("n").cast(pa.string()).str.slice(0, 0) + sg.lit(LONG)),
    "replacement": lambda stream: stream.with_columns(text=sg.lit("ab" * 100).str.replace_all("ab", "x" * 200)),
    "a function": lambda stream: stream.map_batches(labelled, schema=Labeller.schema),
    "a bolt": lambda stream: stream._topology.bolt("label", Labeller(), stream.shuffle_grouping()),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_that_multiplies_bytes(name):
    assert_bounded(numbers(), lambda stream: STEPS[name](stream).filter(col("text").str.len_bytes() > 0))


def padded(condition):
    return sg.when(condition).then(sg.lit(LONG[1:])).otherwise(sg.lit(LONG[1:])) + sg.lit("x")


@pytest.mark.parametrize(
    "step",
    [
        lambda keyed: keyed.window(sg.tumbling("1h")).aggregate(text=padded(sg.count() > 0)),
        lambda keyed: keyed.in_order().with_columns(text=padded(col("n").shift(1) > 0)),
    ],
)
def test_a_step_with_state_whose_results_are_long(step):
    topology, sink = sg.Topology("test"), Measuring()
    step(topology.spout("in", numbers(), event_time="n", time_unit="ms").key_by("n")).sink("out", sink)
    before = pa.total_allocated_bytes()
    topology.run(threads=1, device="cpu")
    assert (sorted(sink.numbers), sum(sink.sizes)) == (list(range(ROWS)), TOTAL_BYTES)
    assert sink.peak_bytes - before < TOTAL_BYTES / 3


@pytest.mark.parametrize("kind", ["table", "lists", "file"])
def test_many_rows_look_up_one_long_value(tmp_path, kind):
    texts = [LONG, *[""] * 999]
    table = pa.table({"key": np.arange(1000), "text": [[text] for text in texts] if kind == "lists" else texts})
    if kind == "file":
        pq.write_table(table, tmp_path / "a.parquet")
        table = FileSpout(tmp_path)
    spout = MemorySpout(pa.table({"n": NUMBERS, "key": np.zeros(ROWS, np.int64)}))
    assert_bounded(spout, lambda stream: stream.join(table, on="key", **({"parallelism": 1} if kind == "file" else {})))


def test_one_long_row_matches_many_rows_of_a_table():
    spout = MemorySpout(pa.table({"key": np.arange(1000), "text": [LONG, *[""] * 999]}))
    table = pa.table({"n": NUMBERS, "key": np.zeros(ROWS, np.int64)})
    assert_bounded(spout, lambda stream: stream.join(table, on="key", parallelism=1))


def test_long_columns_do_not_pile_up_while_a_model_waits_for_its_batch():
    counts = []

    def model(matrix):
        counts.append(len(matrix))
        return matrix[:, 0]

    spout = MemorySpout(pa.table({"n": NUMBERS, "text": SHARED}))
    assert_bounded(spout, lambda stream: stream.score(model, "n", max_wait="1h"))
    assert sum(counts) == ROWS and max(counts) * len(LONG) <= 2 * CEILING_BYTES


def test_many_neighbours_are_searched_for_in_bounded_batches(monkeypatch):
    k, search, counts = 64, nearest._NearestOperator._search, []
    monkeypatch.setattr(
        nearest._NearestOperator,
        "_search",
        lambda self, batch, *rest: counts.append(batch.rows) or search(self, batch, *rest),
    )
    topology, sink = sg.Topology("test"), MemorySink()
    rows = topology.spout("in", MemorySpout(pa.table({"n": NUMBERS}), batch_rows=ROWS))
    rows.nearest("n", np.arange(100.0)[:, None], k=k).sink("out", sink)
    topology.run(device="cpu")
    assert [each[0] for each in sink.table().column(1).to_pylist()] == [min(n, 99) for n in range(ROWS)]
    assert max(counts) * 16 * k <= CEILING_BYTES


@pytest.mark.parametrize("seed", range(4))
def test_chunks_in_parts_keep_their_order_and_their_windows_through_crashes_and_rescales(seed):
    topology, count = sg.Topology("test"), 240
    stream = topology.spout("in", MemorySpout(pa.table({"n": NUMBERS, "text": SHARED})), event_time="n", max_delay="0s")
    stream.with_columns(more=sg.lit(LONG * 3)).sink("copy", MemorySink())
    counts = stream.key_by("text").window(sg.tumbling("100ms")).aggregate(rows=sg.count()).named("counts")
    counts.select("rows").sink("counts out", MemorySink())
    job, random = Harness(topology, seed=seed, threads=3), np.random.default_rng(seed)
    job.crash()
    for first in range(0, count * 5, count):  # Pushed while the job is down, so that several chunks are in flight.
        job.push("in", pa.table({"n": NUMBERS[first : first + count], "text": SHARED[:count]}))
        if random.random() < 0.4:
            job.restore()
            job.rebalance({"counts": int(random.integers(1, 4))})
            if random.random() < 0.5:
                job.checkpoint()
            job.crash()
    job.restore()
    job.finish()
    assert job.output("copy")["n"].to_pylist() == list(range(count * 5))
    assert job.output("counts out")["rows"].to_pylist() == [100] * 12
