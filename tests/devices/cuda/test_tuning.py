"""What a GPU's speed depends on, as far as it can be counted without one."""

import numpy as np
import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.columns.batch import Batch
from streamgpu.devices.cuda import code
from streamgpu.devices.cuda.device import CudaStream
from streamgpu.devices.registry import CUDA_BATCH_BYTES, get_device
from streamgpu.expr.api import col
from streamgpu.expr.resolve import resolve
from streamgpu.formats.json.decoder import PADDING
from streamgpu.formats.json.lines import line_starts, mark_newlines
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
    assert {"decode_json", "claim_slots", "add_rows"} <= {kernel.name for kernel in launched.values()}
    for kernel in (*launched.values(), *search.KERNELS):
        for sm in code.CHECKED_SMS:
            used = code.resources(kernel, sm)
            assert used.spill_bytes == 0, (kernel.name, sm, used)
            # The search keeps 16 sums at once, which hide its latency as more threads would.
            assert used.registers <= MOST_REGISTERS or kernel is search.search_tiles, (kernel.name, sm, used)


def test_a_spill_would_be_noticed():
    """No load may wait until after a store, which might change it, so 160 words are live at once."""
    loads, stores = ([line.format(at) for at in range(160)] for line in ("v{0} = a[{0}]", "b[{0} * step] = v{0}"))
    source = "\n    ".join(["def greedy(a: Longs, b: Longs, step: int) -> None:", *loads, *stores])
    assert code.resources(generate("greedy", source + "\n"), 90).spill_bytes > 0


def test_a_full_batch_of_the_reference_job_costs_the_launches_and_waits_that_the_manual_says(tmp_path):
    """At a GPU's batch size and with its four readers. The mean is over the whole run, with the windows' output."""
    launched, moved = launches(tmp_path, 1_000_000, CUDA_BATCH_BYTES, threads=4)
    batches = (tmp_path / "bids.jsonl").stat().st_size / CUDA_BATCH_BYTES
    assert launched.count(mark_newlines) <= batches + 4
    assert moved.launches / batches < 30
    # Timing decides how often partial results are flushed and windows close, so what those cost is counted apart.
    names = [kernel.name for kernel in launched]
    flushes, closings = names.count("read_partials"), names.count("read_results")
    upkeep = names.count("move_records") + names.count("scatter_items")
    assert (moved.launches - 4 * flushes - 4 * closings - upkeep) / batches == pytest.approx(12, abs=1.5)
    assert (moved.waits - moved.downloads - flushes - closings) / batches == pytest.approx(7, abs=1.5)


@pytest.mark.parametrize("size", [1, 64, 257, (1 << 20) + 65])
def test_lines_are_found_whatever_the_size_of_a_tile(stream, size):
    text = np.random.default_rng(size).choice(np.frombuffer(b"\n\x0b\x8a\x00abcdefgh", np.uint8), size + PADDING)
    text[size - 1 :] = ord("\n")
    starts, lines = line_starts(stream.upload(text), size, stream)
    assert stream.download_array(starts)[: lines + 1].tolist() == [0, *np.flatnonzero(text[:size] == ord("\n")) + 1]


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

    spread = clock.measure(batch, 0, stream)
    late = clock.judge(rows, spread, -100, stream).late

    assert (spread.smallest_us, spread.largest_us, spread.disorder_us) == (times.min(), times.max(), behind.max())
    assert np.array_equal(stream.download_array(late, np.uint8), behind > 20)
