"""Drives a user's topology from a test."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from random import Random
from typing import Any, TypeVar

import pyarrow as pa

from streamgpu.checkpoints.storage import MemoryStorage
from streamgpu.checkpoints.store import CheckpointStore, open_store
from streamgpu.core.errors import EngineError, suggest
from streamgpu.core.location import mistake
from streamgpu.core.options import RunOptions
from streamgpu.core.spout import Spout
from streamgpu.core.time import MILLISECOND_US, SECOND_US, Duration, from_datetime, parse_duration
from streamgpu.devices.registry import check_device_name
from streamgpu.dsl import checks
from streamgpu.formats.base import DecodingSpout
from streamgpu.formats.table import ConstantSpout
from streamgpu.planner.graph import Graph, Node
from streamgpu.planner.logical import Read, Write
from streamgpu.queries.request import LiveState, ReadRequest
from streamgpu.queries.steps import ReadableSteps
from streamgpu.runtime.control.checkpoint_coordinator import Checkpointing
from streamgpu.runtime.control.reading import CheckedRead
from streamgpu.runtime.control.rescaling import checked_request
from streamgpu.runtime.steppable import Clocks
from streamgpu.testing.connectors import DecodingLogSpout, Destination, Log, LogSpout, TransactionalSink, as_records
from streamgpu.testing.stepper import SteppedRun
from streamgpu.topology import Topology

_T = TypeVar("_T")
# The clock runs a billionth fast. Or a third tick of 0.1 s, due at 0.30000000000000004, would not have come by 0.3 s.
_SECONDS_PER_US = (1 + 1e-9) / SECOND_US
_MOST_READ_ROUNDS = 3
"""A read flushes partial aggregates, asks the tasks, and takes their answers."""


class Harness(LiveState):
    """A test driver that runs a copy of `topology`, with its spouts and sinks replaced by ones in memory.

    Each method returns when the job has nothing left to do, and raises the job's error if it fails. `seed` picks the
    order in which tasks take turns, and `threads` sets how many there are. The clock starts at `now`, a datetime or
    epoch milliseconds, and only `advance` moves it. With no `checkpoint_interval`, call `checkpoint` for one.
    """

    _suspend_at_end = False
    _workers: Sequence[str] = ()
    """The workers of a simulated cluster."""

    def __init__(
        self,
        topology: Topology,
        *,
        seed: int = 0,
        threads: int = 1,
        device: str = "auto",
        checkpoint_interval: Duration | None = None,
        now: datetime | int = 0,
    ) -> None:
        if type(seed) is not int:
            raise mistake(f"seed={seed!r} must be a whole number.")
        if not isinstance(now, datetime) and type(now) is not int:
            raise mistake(f"now={now!r} must be a datetime or epoch milliseconds.")
        interval_us = checks.optional_duration(checkpoint_interval, "checkpoint_interval")
        self._interval_seconds = math.inf if interval_us is None else interval_us / SECOND_US
        self._random = Random(seed)
        self._start_us = from_datetime(now) if isinstance(now, datetime) else now * MILLISECOND_US
        self._elapsed_us = 0
        self._storage = MemoryStorage()
        self._logs: dict[str, dict[str, Log]] = defaultdict(dict)
        self._destinations: dict[str, Destination] = defaultdict(Destination)
        self._sinks: dict[str, TransactionalSink] = {}
        self._run: SteppedRun | None = None
        self._finished = False
        self._topology, self._threads, self._device = topology, threads, device
        self.restore()

    def push(self, spout: str, rows: Any, *, partition: str | int = 0) -> None:
        """Give a spout more input, which waits for `restore` if the job is down.

        `rows` is a list of dicts, a dict of columns or a table; or for a spout of files or Kafka, a list of bytes,
        each one JSON record. A partition exists from its first push, which may be of no rows.
        """
        spouts = {node.name: node.step.spout for node in self._topology._graph.nodes if isinstance(node.step, Read)}
        records = as_records(rows, _named(spouts, spout, "spout"), f'spout "{spout}"')
        if type(partition) not in (str, int):
            raise mistake(f"partition={partition!r} must be a name or a number.")
        if self._finished:
            raise mistake("the job has finished, so it would never read these rows.")
        self._logs[spout].setdefault(str(partition), Log()).append(records)
        self._settle()

    def advance(self, duration: Duration) -> None:
        """Move the clock, with every tick and checkpoint that falls due on the way."""
        end_us = self._elapsed_us + parse_duration(duration, "duration", allow_zero=True)
        while self._elapsed_us < end_us:
            # Spouts are polled at each of these stops. To stop for each of their own polls would make an hour slow.
            due_us = self._run.next_deadline() / _SECONDS_PER_US if self._run else end_us
            self._elapsed_us = max(self._elapsed_us + 1, math.ceil(min(due_us, end_us)))
            self._settle()

    def checkpoint(self) -> None:
        """Take a checkpoint, and commit the output so far."""
        self._running("checkpoint").job_master.checkpoint_now()
        self._settle()

    def rebalance(self, parallelism: Mapping[str, int], *, device: str | None = None) -> None:
        """Resize bolts or sinks, or change their device, as `Job.rebalance` does. It holds until a `restore`."""
        run = self._running("rebalance")
        request = checked_request(run.autoscaler.plan, parallelism, device, None)
        run.job_master.rebalance(request)
        self._settle()
        if request.error is not None:
            raise request.error

    def crash(self) -> None:
        """Kill the job. All that it has done since its last checkpoint is lost, but for the input."""
        self._kill(self._running("crash"))

    def restore(
        self, topology: Topology | None = None, *, threads: int | None = None, device: str | None = None
    ) -> None:
        """Start again from the last checkpoint, with any of these changed. A running job is first stopped cleanly."""
        topology = self._topology if topology is None else topology
        checks.instance(topology, Topology, "the topology")
        threads = checks.count(self._threads if threads is None else threads, "threads")
        device = self._device if device is None else device
        check_device_name(device)
        if self._run is not None:
            self._stop(drain=False)
        self._start(topology, threads, device)
        self._settle()

    def finish(self) -> None:
        """End the input: close every window, call each bolt's `finish`, and commit."""
        self._running("finish")
        self._stop(drain=True)
        self._finished = True

    def output(self, sink: str, *, committed: bool = False) -> pa.Table:
        """Return all the rows that a sink has had, less those that a crash took back.

        `committed=True` leaves out those that no checkpoint has committed yet, as an outside reader would.
        """
        return _named(self._sinks, sink, "sink").table(committed or self._run is None)

    def _read(self, request: ReadRequest) -> pa.Table:
        """The clock stands still, so there is no timeout."""
        run = self._running("lookup" if request.is_lookup else "table")
        steps = run.job_master.reads.read(CheckedRead(request, ReadableSteps(run.autoscaler.plan)), lambda: None)
        try:
            for _ in range(_MOST_READ_ROUNDS):
                next(steps)
                self._settle()
        except StopIteration as done:
            return done.value
        raise EngineError(f'the read of "{request.name}" is stuck.')

    def _monotonic(self) -> float:
        return self._elapsed_us * _SECONDS_PER_US

    def _wall(self) -> float:
        return (self._start_us + self._elapsed_us) / SECOND_US

    def _running(self, call: str) -> SteppedRun:
        if self._run is None:
            why = "has finished" if self._finished else "is down. Call restore() first"
            raise mistake(f"{call}() needs a running job, and this one {why}.")
        return self._run

    def _start(self, topology: Topology, threads: int, device: str) -> None:
        graph = self._with_stand_ins(topology._graph)
        # Of the policies, round-robin sends the most between workers.
        settings = RunOptions(
            threads=threads,
            device=device,
            at_end="suspend" if self._suspend_at_end else "finish",
            scheduler="round-robin",
            autoscale=False,
        )
        self._store = self._open_store()
        checkpointing = Checkpointing(self._store, self._interval_seconds, self._suspend_at_end)
        try:
            clocks = Clocks(self._monotonic, self._wall)
            self._run = SteppedRun(graph, settings, checkpointing, clocks, self._random, self._workers)
        except BaseException:
            self._store.close()
            raise
        self._topology, self._threads, self._device = topology, threads, device
        sinks = {node.name: node.step.sink for node in graph.nodes if isinstance(node.step, Write)}
        self._sinks = {name: sink for name, sink in sinks.items() if isinstance(sink, TransactionalSink)}

    def _open_store(self) -> CheckpointStore:
        return open_store(self._storage)

    def _with_stand_ins(self, graph: Graph) -> Graph:
        def stand_in(node: Node) -> Node:
            step = node.step
            if isinstance(step, Read) and not isinstance(step.spout, ConstantSpout):
                step = replace(step, spout=self._spout(node.name, step.spout))
            elif isinstance(step, Write):
                sink = self._sink(node.name, node.inputs[0].source.schema, step.sink.parallel)
                step = replace(step, sink=sink, tick_us=None)
            return replace(node, step=step)

        return graph.map_nodes(stand_in)

    def _spout(self, name: str, original: Spout) -> Spout:
        kind = DecodingLogSpout if isinstance(original, DecodingSpout) else LogSpout
        return kind(original.schema, self._logs[name])

    def _sink(self, name: str, schema: pa.Schema, parallel: bool) -> TransactionalSink:
        return TransactionalSink(self._destinations[name], schema, parallel)

    def _settle(self) -> None:
        if self._run is not None:
            self._run.settle()
            if self._run.over:
                self._wind_up(self._run)

    def _stop(self, drain: bool) -> None:
        assert self._run is not None
        self._run.job_master.stop(drain)
        self._settle()
        if self._run is not None:
            raise EngineError(f"the job is stuck, with {', '.join(each.name for each in self._run.due_at)} waiting.")

    def _wind_up(self, run: SteppedRun) -> None:
        self._run = None
        run.cancel()
        self._store.close()
        if run.error is not None:
            raise run.error

    def _kill(self, run: SteppedRun) -> None:
        self._run = None
        self._store.close()
        for name, sink in self._sinks.items():
            self._sinks[name] = self._sink(name, sink.schema, sink.parallel)
            sink.sever()
        run.discard()


def _named(known: Mapping[str, _T], name: str, kind: str) -> _T:
    if not isinstance(name, str) or name not in known:
        listed = f"Its {kind}s are {', '.join(known)}." if known else ""
        raise mistake(f'the topology has no {kind} "{name}". {suggest(str(name), known)}{listed}')
    return known[name]
