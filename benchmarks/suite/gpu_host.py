"""The host's time for the reference job on CUDA, which caps the job however fast the GPU is. It needs no GPU.

The job runs on the emulated device, whose own work is taken out of the tasks' CPU time. So are the sinks, and reading
the file into pinned memory, which threads do without the GIL.
"""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import pyarrow as pa

import streamgpu as sg
from benchmarks.suite.answers import read_answer
from benchmarks.suite.bench import Bench, note
from benchmarks.suite.bids import Bids
from benchmarks.suite.engines import OURS
from benchmarks.suite.figures import Figure
from streamgpu.connectors.files.lines import LineChunk
from streamgpu.devices import registry
from streamgpu.devices.base import DeviceStream
from streamgpu.devices.emulated.stand_in import EmulatedGpu
from streamgpu.runtime.tasks.task import Task
from streamgpu.topologies import hot_auctions

_READERS, _TARGET_NS = 4, 1
_FEW_EVENTS, _MANY_EVENTS = 3_500_000, 8_500_000
"""The smaller run is long enough for each reader to have made its recordings."""
_LEAST_BATCH_BYTES = 1 << 16


def host(bench: Bench) -> Iterator[Figure]:
    batch_bytes = max(round(registry.CUDA_BATCH_BYTES * min(bench.scale, 1)), _LEAST_BATCH_BYTES)
    device = registry.emulated_device(gpu := EmulatedGpu(), batch_bytes)
    spent: list[float] = []
    stage, retire, topology = LineChunk.stage, Task.retire, sg.Topology

    def timed_stage(chunk: LineChunk, stream: DeviceStream) -> pa.Buffer:
        started = time.thread_time()
        staged = stage(chunk, stream)
        spent.append(started - time.thread_time())
        return staged

    def timed_retire(task: Task) -> None:
        spent.append(task.cpu_seconds if task.device == device.name else 0)
        retire(task)

    def run(events: int) -> list[float]:
        """Return the host's seconds, and the batches, graphs, other launches, waits and allocations."""
        case, before, work_ns = bench.case(OURS, Bids(events)), device.transfers(), gpu.count("work_nanoseconds")
        spent.clear()
        with bench.placed(case.task) as task:
            hot_auctions.build(task.source, out=task.out).run(threads=_READERS, device=device.name, autoscale=False)
            case.check(read_answer(Path(task.out)))
        seconds, moved = sum(spent) - (gpu.count("work_nanoseconds") - work_ns) / 1e9, device.transfers() - before
        note(f"  {events:,} events: {seconds * 1e3:.0f} ms of the host's time")
        return [seconds, moved.upload_bytes / batch_bytes, moved.graphs, moved.launches, moved.waits, moved.allocations]

    few, many = bench.size(_FEW_EVENTS), bench.size(_MANY_EVENTS)
    with (
        mock.patch.dict(registry._devices, {device.name: device}),
        mock.patch.object(LineChunk, "stage", timed_stage),
        mock.patch.object(Task, "retire", timed_retire),
        # The emulator takes seconds over a batch, for which the job's own latency target would shrink them.
        mock.patch.object(sg, "Topology", lambda name, latency: topology(name, latency="1h")),
    ):
        run(few)  # Loads the kernels, some of which only batches of this size launch.
        seconds, batches, *counts = (high - low for low, high in zip(run(few), run(many), strict=True))
    work = f"Reference job in batches of {batch_bytes / 2**20:.3g} MiB, EMULATED, so no GPU's figure"

    def per(amount: float, count: float) -> list[float]:
        return [amount / count if amount > 0 else math.nan]  # Lost in the noise.

    yield Figure(work, "ns of host time an event", per(seconds * 1e9, many - few), target=_TARGET_NS, at_most=True)
    for name, count in zip(("graphs", "other launches", "waits", "allocations"), counts, strict=True):
        yield Figure(work, f"{name} a batch", per(count, batches))
