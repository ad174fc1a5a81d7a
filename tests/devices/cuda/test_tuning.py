"""What a GPU's speed depends on, as far as it can be counted without one."""

import numpy as np
import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.columns.batch import Batch
from streamgpu.devices.cuda import code
from streamgpu.devices.cuda.device import CudaStream
from streamgpu.devices.registry import get_device
from streamgpu.expr.api import col
from streamgpu.expr.resolve import resolve
from streamgpu.kernels.kernel import generate
from streamgpu.operators.event_time import EventTime
from streamgpu.operators.ml import search
from streamgpu.topologies import hot_auctions
from streamgpu.topologies.bids import write_bids

pytestmark = pytest.mark.slow

MOST_REGISTERS = 128
"""With more, a multiprocessor holds under 512 threads."""


def launches(folder, bids, batch_bytes, threads):
    """Run the reference job. Return each kernel that it launches, and its `Transfers`."""
    device, launched, launch = get_device("emulated"), [], CudaStream.launch
    write_bids(folder / "bids.jsonl", bids)

    def note(stream, kernel, threads, *arguments):
        launched.extend([kernel] if threads > 0 else [])
        launch(stream, kernel, threads, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CudaStream, "launch", note)
        patch.setattr(device, "batch_bytes", batch_bytes)
        # Or the batches would shrink on a slow machine.
        patch.setattr(sg, "Topology", lambda name, latency, make=sg.Topology: make(name, latency="1h"))
        before = device.transfers()
        topology = hot_auctions.build(str(folder / "bids.jsonl"), out=str(folder / "out"))
        topology.run(threads=threads, device="emulated", autoscale=False)
    return launched, device.transfers() - before


def test_the_reference_job_and_the_search_spill_no_registers(tmp_path):
    launched = {kernel.digest: kernel for kernel in launches(tmp_path, 50_000, 1 << 20, 1)[0]}
    assert {"decode_json_lines", "claim_slots", "add_rows"} <= {kernel.name for kernel in launched.values()}
    for kernel in (*launched.values(), *search.kernels(4096, 64, True), search.search_tiles):
        for sm, in_graph in [*((sm, False) for sm in code.CHECKED_SMS), (code.CHECKED_SMS[-1], True)]:
            used = code.resources(kernel, sm, in_graph)
            assert used.spill_bytes == 0, (kernel.name, sm, used)
            assert used.registers <= MOST_REGISTERS, (kernel.name, sm, used)


def test_a_spill_would_be_noticed():
    """No load may wait until after a store, which might change it, so 160 words are live at once."""
    loads, stores = ([line.format(at) for at in range(160)] for line in ("v{0} = a[{0}]", "b[{0} * step] = v{0}"))
    source = "\n    ".join(["def greedy(a: Longs, b: Longs, step: int) -> None:", *loads, *stores])
    assert code.resources(generate("greedy", source + "\n"), 90).spill_bytes > 0


@pytest.mark.parametrize("rows", [33, 2049, 140_000])
def test_lateness_is_carried_through_every_level_of_tiles(stream, rows):
    random = np.random.default_rng(rows)
    times = np.arange(rows) - random.integers(0, 50, rows)
    times[rows // 7] += rows * 5 // 6  # Most rows after it are late, but only by a time that is many tiles back.
    behind = np.maximum.accumulate(times) - times
    clock, batch = (
        EventTime(resolve(col("t"), pa.schema({"t": pa.int64()})), "us", 20),
        Batch.from_arrow(pa.record_batch({"t": times})),
    )

    spread = clock.measure(stream, rows, clock.values(batch, stream), None, 0)
    late = clock.judge(rows, spread, -100, stream).late

    assert (spread.smallest_us, spread.largest_us, spread.disorder_us) == (times.min(), times.max(), behind.max())
    assert np.array_equal(stream.download_array(late, np.uint8), behind > 20)
