"""Runs a job for `Stream.batches`, `head` and `collect`, which give one stream's rows to the caller."""

import contextlib
import math
import queue
import sys
import threading
import time
from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from streamgpu.core.connector import SchedulingTraits
from streamgpu.core.location import mistake
from streamgpu.core.options import PREVIEW_SUFFIX
from streamgpu.core.sink import Sink
from streamgpu.dsl.builder import add_node, automatic_name
from streamgpu.planner.graph import Edge, Graph, Port
from streamgpu.planner.logical import Write

_BATCHES_AHEAD = 4
_WAIT_SECONDS = 0.05


class QueueSink(Sink):
    """A sink that queues batches for the user's loop, and blocks while the loop is behind."""

    scheduling_traits = SchedulingTraits(in_client="required")

    def __init__(self) -> None:
        self.waiting: queue.Queue[pa.RecordBatch] = queue.Queue(_BATCHES_AHEAD)
        self.left = threading.Event()

    def __reduce__(self) -> tuple[Any, ...]:
        """Other processes need only its place in the graph."""
        return QueueSink, ()

    def write(self, batch: pa.RecordBatch) -> None:
        while not self.left.is_set():
            with contextlib.suppress(queue.Full):
                return self.waiting.put(batch, timeout=_WAIT_SECONDS)
        return None


class DiscardingSink(Sink):
    """A sink that keeps nothing. It matters whether a `.late` or `.rejected` stream has a reader, even such a one."""

    scheduling_traits = SchedulingTraits(blocking=False)

    def write(self, batch: pa.RecordBatch) -> None:
        pass


def with_sink(graph: Graph, port: Port, sink: Sink, *, is_sample: bool = False) -> Graph:
    """Return a copy of the graph with one more sink."""
    graph = replace(graph, nodes=list(graph.nodes))
    add_node(graph, automatic_name(graph, "batches"), Write(sink, None, is_sample=is_sample), [Edge(port)], {})
    return graph


def leading_to(graph: Graph, port: Port, who: str) -> Graph:
    """Return the part of a graph that makes one stream. It has a name of its own, so that servers tell it apart."""
    needed = graph.upstream([port.node])
    if sinks := [node for node in graph.nodes if node in needed and isinstance(node.step, Write)]:
        raise mistake(f"{who} runs no sink, and these rows come from {sinks[0]}. Use batches().")
    part = replace(graph, name=f"{graph.name}{PREVIEW_SUFFIX}", nodes=[node for node in graph.nodes if node in needed])
    read = {edge.source: None for node in graph.nodes if node not in needed for edge in node.inputs}
    for side in (each for each in read if each.node in needed and each.is_set_aside and each != port):
        part = with_sink(part, side, DiscardingSink())
    return part


def first_rows(batches: Generator[pa.RecordBatch, None, None], schema: pa.Schema, rows: float) -> pa.Table:
    taken = []
    with contextlib.closing(batches):
        while rows > 0 and (batch := next(batches, None)) is not None:
            taken.append(batch.slice(0, min(rows, batch.num_rows)))
            rows -= batch.num_rows
    return pa.Table.from_batches(taken, schema)


def iterate(
    start: Callable[[], Any], sink: QueueSink, seconds: float = math.inf
) -> Generator[pa.RecordBatch, None, None]:
    """The job is stopped when the loop is left, or `seconds` after it has started."""
    job, over = start(), False
    deadline = time.monotonic() + seconds
    try:
        while over or time.monotonic() < deadline:
            try:
                batch = sink.waiting.get(block=not over, timeout=_WAIT_SECONDS)
            except queue.Empty:
                if over:
                    return
                over = job._over.is_set()
            else:
                yield batch
    finally:
        sink.left.set()
        if not sys.is_finalizing():  # The job's threads no longer run then.
            job.wait() if over else job.stop()
