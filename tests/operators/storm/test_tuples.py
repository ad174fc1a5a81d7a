"""TupleBolt."""

from collections import Counter

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.operators import TupleBolt
from tests.harness import bag, collect, source


class Split(TupleBolt):
    schema = pa.schema({"word": pa.string()})
    outputs = {"blank": pa.schema({"ts": pa.int64()})}  # noqa: RUF012

    def execute(self, row, out):
        for word in row["line"].split():
            out.emit([word])
        if not row["line"]:
            out.emit({"ts": row["ts"]}, stream="blank")


class Count(TupleBolt):
    schema = pa.schema({"word": pa.string(), "count": pa.int64()})
    tick_every = "1h"

    def open(self, ctx):
        self.counts = Counter()

    def execute(self, row, out):
        self.counts[row["word"]] += 1

    def tick(self, out):
        while self.counts:
            out.emit(self.counts.popitem())


@pytest.mark.parametrize("batch_rows", [1, None])
def test_a_ported_word_count_keeps_event_time_and_gets_a_last_tick(batch_rows):
    columns = {"line": ["a b", "", "b", "b c"], "ts": [500, 700, 1_500, 900]}
    topology, lines = source(columns, batch_rows, event_time="ts", max_delay="1s")
    words = topology.bolt("split", Split(), lines, parallelism=2)
    windows, blank = (
        collect(words.window(sg.tumbling("1s")).aggregate(n=sg.count())),
        collect(words.output("blank"), "b"),
    )
    counts = collect(topology.bolt("count", Count(), words.fields_grouping("word"), parallelism=2), "counts")
    topology.run(device="cpu")
    assert bag(windows) == {(0, 1_000, 4): 1, (1_000, 2_000, 1): 1} and bag(blank) == {(700,): 1}
    assert bag(counts) == {("a", 1): 1, ("b", 3): 1, ("c", 1): 1}


@pytest.mark.parametrize(
    ("execute", "message"),
    [
        (lambda row, out: out.emit([1, 2]), "not one value for each of n"),
        (lambda row, out: out.emit({"m": 1}), "not one value for each of n"),
        (lambda row, out: out.emit("a"), "not one value for each of n"),
        (lambda row, out: out.emit([1.5]), "not int64"),
        (lambda row, out: out.emit([1], stream="x"), "not among its `outputs`"),
        (lambda row, out: [1], "would be lost"),
        (lambda row, out: (yield [1]), "would be lost"),
    ],
)
def test_a_wrong_emit_is_named(execute, message):
    topology, given = source({"n": [1]})
    collect(topology.bolt("wrong", type("Wrong", (TupleBolt,), {"execute": staticmethod(execute)})(), given))
    with pytest.raises(sg.BoltError, match=message):
        topology.run(device="cpu")
