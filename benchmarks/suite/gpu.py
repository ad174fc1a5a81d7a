"""A GPU beside its own limit, and beside 1, 4 and all of the host's cores. It installs nothing.

Jobs run in this process, since starting CUDA takes longer than they do. docs/gpus.md explains the limits.
"""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

import streamgpu as sg
from benchmarks.suite.answers import read_answer
from benchmarks.suite.bench import Bench, note, warm
from benchmarks.suite.bids import Bids
from benchmarks.suite.engines import OURS
from benchmarks.suite.figures import Figure
from benchmarks.suite.files import LARGE
from benchmarks.suite.gpu_limits import Peaks, measure_peaks, nearest_demand, reference_demand
from streamgpu.connectors import MemorySink, MemorySpout
from streamgpu.devices.base import Device
from streamgpu.devices.cpu import core_count
from streamgpu.devices.registry import get_device
from streamgpu.topologies import hot_auctions

_RATE = "M events a second"
_QUERIES, _POINTS, _WIDTH = 1_000_000, 4096, 64
_HOST_QUERIES = 60_000
"""For each thread, so that a run takes as long on 1 core as on 16."""
_CHECKED_QUERIES = 100
_CHAIN_ROWS, _CHAIN_COLUMNS, _CHAIN_STEPS = 20_000_000, "abcd", 4
_CHAIN_TARGET = 2

Run = Callable[[], tuple[int, float]]
"""Runs a job and checks its answer. It returns the count of events, and the seconds that the run alone took."""


def gpu(bench: Bench) -> Iterator[Figure]:
    return itertools.chain.from_iterable(parts(bench).values())


def parts(bench: Bench) -> dict[str, Iterator[Figure]]:
    """Each part measures as it is iterated, so a caller can go on to the next after one has failed."""
    device = get_device(bench.device)
    peaks = measure_peaks(device, bench.scale)
    found = {
        "peaks": _peaks(peaks),
        "the reference job": _reference(bench, peaks),
        "nearest": _nearest(bench, peaks),
        "a chain of bolts": _chain(bench),
    }
    return {name: (labelled(figure, device) for figure in figures) for name, figures in found.items()}


def is_emulated(device: Device) -> bool:
    """The emulator also serves as "cuda:0", behind the stand-in for NVIDIA's driver, and then says so in its name."""
    return "emulated" in f"{device.name} {device.describe()}".lower()


def labelled(figure: Figure, device: Device) -> Figure:
    where = "EMULATED, so no GPU's figure" if is_emulated(device) else f"on {device.describe()}"
    return dataclasses.replace(figure, work=f"{figure.work}, {where}")


def _peaks(peaks: Peaks) -> Iterator[Figure]:
    yield Figure("Uploads from pinned memory", "GB a second", [peaks.bus_bytes / 1e9])
    yield Figure("Device memory, read and written", "GB a second", [peaks.memory_bytes / 1e9])
    yield Figure("Float32 arithmetic, fused", "G operations a second", [peaks.operations / 1e9])


def _reference(bench: Bench, peaks: Peaks) -> Iterator[Figure]:
    case = bench.case(OURS, Bids(bench.size(LARGE)))
    source, events = Path(case.task.source), case.task.events

    def run(device: str, threads: int) -> tuple[int, float]:
        warm(source)
        with bench.placed(case.task) as task:
            seconds = _timed(hot_auctions.build(task.source, out=task.out), device, threads)
            case.check(read_answer(Path(task.out)))
        return events, seconds

    limit = peaks.limit(reference_demand(source.stat().st_size / events))
    yield from _beside_host(bench, "Reference job", run, limit)


def _nearest(bench: Bench, peaks: Peaks) -> Iterator[Figure]:
    random, rows = np.random.default_rng(7), bench.size(_QUERIES)
    points = random.standard_normal((max(16, round(_POINTS * min(bench.scale, 1))), _WIDTH), np.float32)
    queries = random.standard_normal((rows, _WIDTH), np.float32)
    table = pa.table({"id": np.arange(rows), "vector": pa.FixedSizeListArray.from_arrays(queries.ravel(), _WIDTH)})
    host_rows = min(rows, bench.size(_HOST_QUERIES))
    checked = random.choice(host_rows, _CHECKED_QUERIES, replace=False)
    expected = [((points - queries[row].astype(np.float64)) ** 2).sum(axis=1).argmin() for row in checked]

    def run(device: str, threads: int) -> tuple[int, float]:
        count = min(rows, host_rows * threads) if device == "cpu" else rows
        topology, sink = sg.Topology("nearest"), MemorySink()
        found = topology.spout("queries", MemorySpout(table[:count])).nearest("vector", points)
        found.select("id", "neighbor", "distance").sink("out", sink)
        seconds = _timed(topology, device, threads)
        result = sink.table().sort_by("id")
        _check("nearest", len(result) == count and np.array_equal(result["neighbor"].take(checked), expected))
        return count, seconds

    work = f"Nearest of {len(points):,} vectors of {_WIDTH}"
    yield from _beside_host(bench, work, run, peaks.limit(nearest_demand(len(points), _WIDTH)))


class _OnDevice(sg.DeviceBolt):
    def process(self, batch: sg.DeviceBatch, out: sg.Collector) -> None:
        out.emit(batch)


class _OnHost(sg.Bolt):
    def process(self, batch: pa.RecordBatch, out: sg.Collector) -> None:
        out.emit(batch)


def _chain(bench: Bench) -> Iterator[Figure]:
    """The same steps of arithmetic, with a bolt between them that only passes its batch on: on the device, or not."""
    random, rows = np.random.default_rng(7), bench.size(_CHAIN_ROWS)
    columns = {name: random.integers(0, 1 << 30, rows) for name in _CHAIN_COLUMNS}
    table = pa.table(columns)
    for _ in range(_CHAIN_STEPS):
        columns = {name: values * 3 + 1 for name, values in columns.items()}
    kept = columns["a"] % 101 == 0
    expected = np.sort(sum(columns.values())[kept])

    def run(between: type[sg.Bolt]) -> tuple[int, float]:
        topology, sink = sg.Topology("chain"), MemorySink()
        stream = topology.spout("numbers", MemorySpout(table))
        for step in range(_CHAIN_STEPS):
            if step:
                stream = topology.bolt(f"pass-{step}", between(), stream, parallelism=1)
            stream = stream.with_columns(**{name: sg.col(name) * 3 + 1 for name in _CHAIN_COLUMNS})
        stream.filter(sg.col("a") % 101 == 0).sink("out", sink)
        seconds = _timed(topology, bench.device, core_count())
        found = sum(column.to_numpy() for column in sink.table().columns)
        _check("the chain", np.array_equal(np.sort(found), expected))
        return rows, seconds

    (resident, few), (returning, many) = _race(bench, [lambda: run(_OnDevice), lambda: run(_OnHost)])
    work = f"A chain of {_CHAIN_STEPS} bolts on the device"
    yield Figure(work, _RATE, resident, "Round trips through the host", returning, _CHAIN_TARGET)
    yield Figure(work, "bytes over the bus an event", few, "Round trips through the host", many)


def _beside_host(
    bench: Bench, work: str, run: Callable[[str, int], tuple[int, float]], limit: tuple[str, float]
) -> Iterator[Figure]:
    cores = core_count()
    threads = sorted({1, min(4, cores), cores})
    runs = [functools.partial(run, bench.device, cores), *(functools.partial(run, "cpu", each) for each in threads)]
    (on_gpu, moved), *on_host = _race(bench, runs)
    bound, per_second = limit
    yield Figure(work, _RATE, on_gpu, f"Its limit, set by {bound}", [per_second / 1e6])
    for count, (rates, _) in zip(threads, on_host, strict=True):
        yield Figure(work, _RATE, on_gpu, f"{'All' if count == cores else f'{count} of the'} {cores} cores", rates)
    yield Figure(work, "bytes over the bus an event", moved)


def _race(bench: Bench, runs: Sequence[Run]) -> list[tuple[list[float], list[float]]]:
    """Return each one's rates and its bytes over the bus, by round. They take turns, after a run that compiles."""
    device = get_device(bench.device)
    results: list[tuple[list[float], list[float]]] = [([], []) for _ in runs]
    for run in runs:
        run()
    for _ in range(bench.rounds(3)):
        for run, (rates, traffic) in zip(runs, results, strict=True):
            before, (events, seconds) = device.transfers(), run()
            moved = device.transfers() - before
            rates.append(events / seconds / 1e6)
            control_bytes = moved.write_bytes + moved.read_bytes + moved.graph_bytes
            traffic.append((moved.upload_bytes + moved.download_bytes + control_bytes) / events)
            note(f"  {events:,} events: {seconds:.3f} s, {moved.graphs} graphs, {moved.launches} other launches")
    return results


def _timed(topology: sg.Topology, device: str, threads: int) -> float:
    started = time.perf_counter()
    topology.run(threads=threads, device=device)
    return time.perf_counter() - started


def _check(work: str, right: bool) -> None:
    if not right:
        raise RuntimeError(f"streamgpu gave a wrong answer for {work}: it is not NumPy's.")
