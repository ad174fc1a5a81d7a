import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import ArrowSpout, MemorySink, MemorySpout
from streamgpu.core.errors import ConnectorError, TopologyError

TABLE = pa.table({"n": range(100)})


def collected(spout):
    topology, sink = sg.Topology("arrow"), MemorySink()
    topology.spout("in", spout).sink("out", sink)
    topology.run(device="cpu")
    return sink.table()


def drained(partition, max_bytes=1 << 20):
    while not partition.finished():
        if (batch := partition.poll(max_bytes)) is not None:
            yield batch, partition.position()
    partition.close()


@pytest.mark.parametrize("kind", [ArrowSpout, MemorySpout])
def test_frames_and_results_are_sources(kind, duck):
    polars = pytest.importorskip("polars")
    rows = {"s": ["a", None], "c": ["x", "y"], "l": [["a", None], []], "e": ["y", None], "m": [["x"], None]}
    types = {"c": polars.Categorical, "e": polars.Enum(["x", "y"]), "m": polars.List(polars.Categorical)}
    frame = polars.DataFrame(rows, schema_overrides=types)
    for source in (frame, frame.lazy().collect_batches()):
        assert collected(kind(source)).to_pydict() == rows
    spout = kind(duck.sql("SELECT range AS n FROM range(100)"))
    assert duck.sql("SELECT 1").fetchall() == [(1,)]
    assert collected(spout) == collected(spout) == TABLE
    for wrong, message in ((rows, "not dict"), (frame["s"], "This Series"), (frame.lazy(), "collect_batches")):
        with pytest.raises(TopologyError, match=f"another Arrow stream.*{message}"):
            kind(wrong)


def test_a_reader_is_read_once_and_a_function_each_time():
    once, again = ArrowSpout(TABLE.to_reader(7)), ArrowSpout(lambda: TABLE.to_reader(7))
    assert collected(once) == collected(again) == collected(again) == TABLE
    with pytest.raises(ConnectorError, match="only once"):
        collected(once)


def test_it_resumes_anywhere_but_not_in_other_rows():
    marks = list(drained(ArrowSpout(TABLE.to_reader(30)).open("0", None), 160))
    assert [len(batch) for batch, _ in marks] == [20, 10] * 3 + [10]
    for _, position in marks:
        rest = [batch for batch, _ in drained(ArrowSpout(TABLE.to_reader(25)).open("0", position))]
        assert pa.Table.from_batches(rest, TABLE.schema) == TABLE[position["rows"] :]
    for other in (TABLE[:5], TABLE[1:]):
        with pytest.raises(ConnectorError, match="same rows in the same order"):
            list(drained(ArrowSpout(other).open("0", marks[0][1])))


def test_a_stream_that_fails_fails_the_job():
    def failing():
        yield TABLE.to_batches()[0]
        raise OSError("the cable is out")

    with pytest.raises(ConnectorError, match="the cable is out"):
        collected(ArrowSpout(pa.RecordBatchReader.from_batches(TABLE.schema, failing())))
