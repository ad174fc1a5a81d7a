"""Runs the reference job so that its counts on the emulated device are the same every time."""

from random import Random
from typing import NamedTuple

import pyarrow.parquet as pq

from streamgpu.core.options import RunOptions
from streamgpu.devices import registry
from streamgpu.devices.cuda.device import Transfers
from streamgpu.devices.emulated.stand_in import EmulatedGpu
from streamgpu.runtime.source.decoder import ChunkDecoder
from streamgpu.runtime.steppable import Clocks
from streamgpu.state import table
from streamgpu.testing.stepper import SteppedRun
from streamgpu.topologies import hot_auctions


class Outcome(NamedTuple):
    gpu: EmulatedGpu
    readings: list[Transfers]
    """The device's traffic as each chunk was begun, and at the end."""
    readers: int
    """How many tasks decoded a chunk."""


def run_stepped(folder, monkeypatch, threads, seed=0):
    """Run it from `bids.jsonl` in the folder, to `auctions` there. `seed` picks the tasks' turns and the keys' slots.

    The clock stands still, since the emulator takes seconds over what a GPU does well within the latency target.
    """
    device = registry.emulated_device(gpu := EmulatedGpu(), registry.CUDA_BATCH_BYTES)
    readings, readers, decode = [], set(), ChunkDecoder.decode

    def noting(decoder, *given):
        readings.append(device.transfers())
        readers.add(id(decoder))
        return decode(decoder, *given)

    graph = hot_auctions.build(str(folder / "bids.jsonl"), out=str(folder))._graph
    settings, random = RunOptions(threads=threads, device="emulated", autoscale=False), Random(seed)
    with monkeypatch.context() as patch:
        patch.setitem(registry._devices, "emulated", device)
        patch.setattr(ChunkDecoder, "decode", noting)
        patch.setattr(table, "TABLE_SEED", random.getrandbits(63))
        run = SteppedRun(graph, settings, None, Clocks(lambda: 0.0, lambda: 0.0), random, ())
        run.settle()
        is_over = run.over
        run.cancel()
    if run.error is not None:
        raise run.error
    assert is_over
    return Outcome(gpu, [*readings, device.transfers()], len(readers))


def auctions(folder):
    return pq.read_table(folder / "auctions").sort_by([("window_start", "ascending"), ("auction", "ascending")])
