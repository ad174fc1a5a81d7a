"""What a GPU's speed depends on, as far as it can be counted without one."""

import numpy as np
import pyarrow as pa
import pytest

from streamgpu.columns.batch import Batch
from streamgpu.devices.cuda import code
from streamgpu.devices.emulated.costs import counted, total
from streamgpu.devices.registry import CUDA_BATCH_BYTES
from streamgpu.expr.api import col
from streamgpu.expr.resolve import resolve
from streamgpu.formats.json.staged_lines import TILE_BYTES
from streamgpu.kernels.kernel import generate
from streamgpu.operators.event_time import EventTime
from streamgpu.operators.ml import search
from streamgpu.planner.lowering import make_plan
from streamgpu.primitives.compact import list_kept
from streamgpu.state.accumulators import aggregate_of
from streamgpu.state.codegen import combine_kernel
from streamgpu.state.layout import RecordLayout
from streamgpu.topologies import hot_auctions
from streamgpu.topologies.bids import write_bids
from tests.devices.cuda.reference_job import auctions, run_stepped

pytestmark = pytest.mark.slow

MOST_REGISTERS = 128
"""With more, a multiprocessor holds under 512 threads."""
MOST_SHARED_BYTES = 40 << 10
"""With more, an A100's multiprocessor holds under four blocks."""
MEASURES = ("count", None), ("sum", "price"), ("max", "price")


def test_a_row_of_the_reference_job_costs_what_the_manual_says(tmp_path, monkeypatch):
    """At a GPU's batch size and with its four readers. The mean is over the whole run, with the windows' output."""
    bids = 1_000_000
    write_bids(source := tmp_path / "bids.jsonl", bids)
    hot_auctions.build(str(source), out=str(tmp_path / "cpu")).run(threads=1, device="cpu")

    with counted() as costs:
        outcome = run_stepped(tmp_path, monkeypatch, threads=4)

    assert auctions(tmp_path).equals(auctions(tmp_path / "cpu"))
    assert outcome.readers == 4 and len(outcome.readings) - 1 == -(-source.stat().st_size // CUDA_BATCH_BYTES)
    _, instructions, sectors, atomics = (count / bids for count in total(costs))
    print(f"For a row: {instructions:.0f} instructions, {sectors:.1f} sectors and {atomics:.2f} atomics")
    assert 4.2 < sectors <= 20 and instructions <= 1500 and atomics <= 2, costs


def test_the_ready_made_kernels_spill_no_registers_and_leave_room_for_several_blocks():
    plans = [make_plan(hot_auctions.build("bids.jsonl")._graph, threads=n, device="emulated") for n in (1, 4)]
    kernels = {kernel.digest: kernel for plan in plans for stage in plan.stages for kernel in plan.kernels(stage)}
    assert {"decode_json_lines", "claim_slots", "add_rows", "scatter_items"} <= {it.name for it in kernels.values()}
    measures = [(name, column, aggregate_of(name, column and pa.int64(), 1)) for name, column in MEASURES]
    combine = combine_kernel(RecordLayout(pa.schema({"auction": pa.int64()}), measures), False)
    for kernel in (*kernels.values(), combine, list_kept, *search.kernels(4096, 64, True), search.search_tiles):
        for sm, in_graph in [*((sm, False) for sm in code.CHECKED_SMS), (code.CHECKED_SMS[-1], True)]:
            used = code.resources(kernel, sm, in_graph)
            assert used.spill_bytes == 0, (kernel.name, sm, used)
            assert used.registers <= MOST_REGISTERS and used.shared_bytes <= MOST_SHARED_BYTES, (kernel.name, sm, used)
            assert used.shared_bytes > TILE_BYTES or kernel.name != "decode_json_lines"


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
