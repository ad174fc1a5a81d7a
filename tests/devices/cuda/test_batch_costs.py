"""What a batch of the reference job asks of the driver, counted on the emulated device."""

import itertools
import re

import pyarrow as pa
import pytest

from streamgpu.devices import registry
from streamgpu.runtime.source.sizer import BatchSizer
from streamgpu.runtime.tasks.operator_chain import OperatorChain
from streamgpu.topologies.bids import bid_lines
from tests.devices.cuda.reference_job import auctions, run_stepped

pytestmark = pytest.mark.slow

FULL_BYTES, BID_BYTES = registry.CUDA_BATCH_BYTES, 133


def run(folder, monkeypatch, lines, sizes, threads):
    """Run the job on chunks of these sizes. Return its GPU, and the device's traffic as each chunk was begun."""
    monkeypatch.setattr(BatchSizer, "next_bytes", lambda sizer: next(sizes))
    (folder / "bids.jsonl").write_text("".join(lines))

    gpu, readings, readers = run_stepped(folder, monkeypatch, threads)

    prices = [int(price) for price in re.findall(r'"price":(\d+)', "".join(lines))]
    assert sum(auctions(folder)["total"].to_pylist()) == sum(each for each in prices if each >= 100)
    assert readers == threads
    return gpu, readings


def bids(count, time_of):
    lines = pa.chunked_array(bid_lines(count)).to_pylist()
    return [f"{line[: line.rindex(':')]}:{1_700_000_000_000 + time_of(at)}}}\n" for at, line in enumerate(lines)]


def test_a_full_batch_is_one_graph_and_one_wait_and_allocates_nothing(tmp_path, monkeypatch):
    """Small chunks are recorded, two full ones size the ring and the table, and the next two are counted."""
    monkeypatch.setattr(OperatorChain, "_skips_partial", lambda chain, exchange: False)  # As with several readers.
    sizes = itertools.chain([300_000] * 6, itertools.repeat(FULL_BYTES))
    lines = bids((4 * FULL_BYTES + 7 * 300_000) // BID_BYTES, lambda at: at // 100)

    gpu, readings = run(tmp_path, monkeypatch, lines, sizes, threads=1)

    for before, after in itertools.pairwise(readings[8:11]):
        moved = after - before
        assert (moved.graphs, moved.launches, moved.waits, moved.allocations) == (1, 0, 1, 0)
        assert moved.uploads == 1 and moved.upload_bytes > 0.99 * FULL_BYTES and 0 < moved.graph_bytes < 16 << 10
    assert gpu.count("pageable_bytes") == gpu.count("spinning_waits") == 0


def test_four_readers_close_their_windows_together(tmp_path, monkeypatch):
    """Each chunk spans 12.6 s as a full one does, so each closes a window. The mean includes their output."""
    chunk_rows, chunks = 150, 500
    lines = bids(chunks * chunk_rows, lambda at: at * 12_600 // chunk_rows)
    lines = [re.sub(r'"auction":\d+', f'"auction":{at % 12}', line) for at, line in enumerate(lines)]

    gpu, readings = run(tmp_path, monkeypatch, lines, itertools.repeat(chunk_rows * BID_BYTES), threads=4)

    moved, batches = readings[-1] - readings[100], len(readings) - 101
    assert moved.graphs / batches < 1.2 and moved.launches / batches < 1.5
    assert moved.waits / batches < 2 and moved.allocations / batches < 5
    assert gpu.count("pageable_bytes") == 0
