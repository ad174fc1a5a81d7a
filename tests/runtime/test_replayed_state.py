"""Operators give one answer with and without recordings, while their tables grow, spill and are replaced."""

import math
import random
from collections import Counter, defaultdict

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySpout
from streamgpu.devices.registry import get_device
from streamgpu.devices.replay import replayer
from streamgpu.runtime.memory import StateBudget
from streamgpu.state.store import store
from tests.harness import bag, collect

pytestmark = pytest.mark.slow
ROWS, BATCH_ROWS = 9_000, 100
PRICE = sg.col("price")


@pytest.fixture(params=[True, False], ids=["replayed", "as_python"])
def replays(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(replayer, "PATIENCE", math.inf)
    return request.param


def run(topology, stage, device_name, **options):
    """Returns how many of the stage's batches were replayed."""
    job = topology.start(device=device_name, autoscale=False, **{"threads": 1} | options)
    job.wait()
    counts = job.metrics()["stages"][stage]
    assert counts["device"] == get_device(device_name).name
    return counts["replays"]


def eventful_bids():
    """Row 5,000 is late for an open window, and 7,000 for a closed one. A run of new keys fills the table."""
    draw = random.Random(17)
    for at in range(ROWS):
        name = None if at == 1_500 else f"n{at if 2_000 <= at < 3_500 else draw.randrange(20)}"
        price = None if at == 4_200 else draw.randrange(300)
        yield {"name": name, "price": 200 if at in (5_000, 7_000) else price, "ts": at - 1_500 * (at in (5_000, 7_000))}


@pytest.mark.parametrize("windowed", [True, False], ids=["windows", "running"])
def test_an_aggregate_spills_and_resumes_between_replays(device_name, windowed, replays, tmp_path, monkeypatch):
    bids, asked = list(eventful_bids()), iter(range(1, 1 << 30))
    monkeypatch.setattr(store, "_FEW_KEYS", 1)  # So a checkpoint writes only the keys that were noted as dirty.
    monkeypatch.setattr(StateBudget, "must_spill", lambda *_: next(asked) % 70 == 0)
    results, replayed = [], 0
    for count, at_end in (2_800, "suspend"), (5_500, "suspend"), (ROWS, "drain"):
        topology = sg.Topology("bids", latency="1h")
        spout = MemorySpout(pa.Table.from_pylist(bids[:count]), batch_rows=BATCH_ROWS)
        keyed = topology.spout("in", spout, event_time="ts", max_delay="100ms").filter(PRICE >= 30).key_by("name")
        keyed = keyed.window(sg.tumbling("3s")) if windowed else keyed
        totals = keyed.aggregate(n=sg.count(), total=PRICE.sum()).named("totals")
        sink = collect(totals)
        if windowed:
            collect(totals.late, "late")
        options = {"at_end": at_end} if at_end == "suspend" else {}
        replayed += run(topology, "totals", device_name, checkpoint=tmp_path, **options)
        results.append(sink.table())

    found = Counter()
    for row in pa.concat_tables(results).to_pylist():
        window = round(row["window_start"].timestamp()) // 3 if windowed else 0
        found[window, row["name"], row["n"], row["total"]] += -1 if row.get("_op") == "retract" else 1
    groups = defaultdict(list)
    for at, bid in enumerate(bids):
        if (bid["price"] or 0) >= 30 and not (windowed and at == 7_000):
            groups[bid["ts"] // 3_000 * windowed, bid["name"]].append(bid["price"])
    assert found == Counter((*group, len(prices), sum(prices)) for group, prices in groups.items())
    assert next(asked) > 70
    assert replayed > 30 if replays else replayed == 0


def test_partial_groups_are_merged_in_a_recording(device_name, replays):
    bids = [{"auction": at % 7, "price": at % 300, "ts": at} for at in range(ROWS)]
    topology = sg.Topology("merged", latency="1ms")
    spout = MemorySpout(pa.Table.from_pylist(bids), batch_rows=BATCH_ROWS)
    keyed = topology.spout("in", spout, event_time="ts", max_delay="0s").key_by("auction")
    totals = keyed.window(sg.tumbling("100ms"), parallelism=2).aggregate(total=PRICE.sum()).named("totals")
    sink = collect(totals.select("window_start", "auction", "total"))

    replayed = run(topology, "totals", device_name)

    wanted = Counter()
    for bid in bids:
        wanted[bid["ts"] // 100 * 100, bid["auction"]] += bid["price"]
    assert bag(sink) == Counter((*group, total) for group, total in wanted.items())
    assert bool(replayed) == replays
