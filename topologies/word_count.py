"""Word count in Storm's style: a spout and two bolts of our own, joined by groupings.

streamgpu run topologies/word_count.py --param path=README.md
"""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

import streamgpu as sg
from streamgpu.connectors import ConsoleSink


class Lines(sg.Spout):
    """A text file, as one partition whose position is a byte offset."""

    schema = pa.schema({"line": pa.string()})
    bounded = True

    def __init__(self, path: str) -> None:
        self.path = path

    def partitions(self) -> list[str]:
        return [self.path]

    def open(self, partition: str, position: int | None) -> sg.Partition:
        return LinePartition(Path(partition), position or 0)


class LinePartition(sg.Partition):
    """The partition that reads the file's lines."""

    def __init__(self, path: Path, position: int) -> None:
        self.file = path.open("rb")
        self.file.seek(position)

    def poll(self, max_bytes: int) -> pa.RecordBatch | None:
        return pa.record_batch([self.file.readlines(max_bytes)], schema=Lines.schema)

    def position(self) -> int:
        return self.file.tell()

    def finished(self) -> bool:
        return not self.file.peek(1)

    def close(self) -> None:
        self.file.close()


class Split(sg.Bolt):
    """A bolt that splits lines into words."""

    schema = pa.schema({"word": pa.string()})

    def process(self, batch: pa.RecordBatch, out: sg.Collector) -> None:
        words = pc.utf8_split_whitespace(batch["line"])
        out.emit({"word": pc.list_flatten(words)}, parents=pc.list_parent_indices(words))


class Count(sg.Bolt):
    """A bolt that counts words. The fields grouping sends each word to one task, so that task's count is the total."""

    schema = pa.schema({"word": pa.string(), "count": pa.int64()})

    def open(self, ctx: sg.Context) -> None:
        self.counts = ctx.state.keyed("counts", pa.schema({"count": pa.int64()}))

    def process(self, batch: pa.RecordBatch, out: sg.Collector) -> None:
        words, counts = pc.value_counts(batch["word"]).flatten()
        before = self.counts.get(words)["count"].fill_null(0)
        self.counts.put(words, {"count": pc.add(before, counts)})

    def finish(self, out: sg.Collector) -> None:
        out.emit(self.counts.table())


def build(path: str) -> sg.Topology:
    topology = sg.Topology("word-count")
    lines = topology.spout("lines", Lines(path))
    split = topology.bolt("split", Split(), lines.shuffle_grouping(), parallelism=2)
    words = split.filter(sg.col("word") != "")  # Space at either end of a line leaves an empty one.
    counts = topology.bolt("count", Count(), words.fields_grouping("word"), parallelism=4)
    counts.sink("out", ConsoleSink())
    return topology
