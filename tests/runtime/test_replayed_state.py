"""Operators give one answer with and without recordings, while their tables grow, spill and are replaced."""

import itertools
import json
import math
import random
from collections import Counter, defaultdict
from unittest import mock

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import MemorySpout
from streamgpu.devices.registry import get_device
from streamgpu.devices.replay import replayer
from streamgpu.runtime.memory import StateBudget
from streamgpu.state.rows.keys import KeyIndex
from streamgpu.state.store import store
from tests.harness import bag, collect, rows
from tests.runtime.test_replay import Lines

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


class Replaced(MemorySpout):
    """A table that another takes the place of after every 15 batches that look at it."""

    changes_in_place = True

    def __init__(self, versions):
        super().__init__(versions[0])
        self.versions, self.loads = versions, itertools.count()

    def open(self, partition, position):
        opened, looks = MemorySpout(self.versions[next(self.loads)]).open(partition, position), itertools.count(1)
        opened.is_outdated = lambda: next(looks) >= 15
        return opened


@pytest.mark.parametrize("how", ["inner", "left", "anti"])
def test_a_lookup_is_replayed_in_each_table_that_replaces_the_last(device_name, how, replays):
    def version(number):
        """The third is far larger, the fourth is empty, and in the fifth a rare key has two rows."""
        names = [f"n{at}" for at in range(number, {2: 3_000, 3: 0}.get(number, 15))] + ["rare"] * 2 * (number == 4)
        labels = [None if at == 3 else f"{name} of {number}, row {at}" for at, name in enumerate(names)]
        return pa.table({"name": pa.array(names, pa.string()), "label": pa.array(labels, pa.string())})

    versions = list(map(version, range(20)))
    names = [{1_500: None, 6_550: "rare"}.get(at, f"n{at % 20}") for at in range(ROWS)]
    lines = [json.dumps({"id": at, "name": name}) for at, name in enumerate(names)]
    topology = sg.Topology("labelled", latency="1h")
    bids = topology.spout("in", Lines(lines, pa.schema({"id": pa.int64(), "name": pa.string()}), BATCH_ROWS))
    joined = bids.filter(sg.col("id") % 3 != 0).join(Replaced(versions), on="name", how=how, parallelism=1)
    sink = collect(joined.named("labels"))

    replayed = run(topology, "labels", device_name)

    wanted, tables = Counter(), [defaultdict(list) for _ in versions]
    for table, contents in zip(tables, versions, strict=True):
        for row in contents.to_pylist():
            table[row["name"]].append(row["label"])
    for at, name in enumerate(names):
        labels = tables[at // (15 * BATCH_ROWS)][name]
        if at % 3 and how == "anti":
            wanted[at, name] += not labels
        elif at % 3:
            wanted.update((at, name, label) for label in labels or [None] * (how == "left"))
    assert bag(sink) == +wanted
    assert replayed > 45 if replays else replayed == 0


def test_a_chained_lookup_shares_the_recording_of_the_filter_before_it(device_name, replays):
    """In one batch the filter keeps no row, and in another every row."""
    prices = [{30: 0, 40: 200}.get(at // BATCH_ROWS, at * 7 % 300) for at in range(ROWS)]
    lines = [json.dumps({"auction": at % 50, "price": price}) for at, price in enumerate(prices)]
    topology = sg.Topology("chained", latency="1h")
    bids = topology.spout("in", Lines(lines, pa.schema({"auction": pa.int64(), "price": pa.int64()}), BATCH_ROWS))
    sellers = pa.table({"auction": range(40), "seller": [f"s{at}" for at in range(40)]})
    sink = collect(bids.filter(PRICE >= 100).join(sellers, on="auction"))
    with mock.patch.object(KeyIndex, "find", autospec=True, side_effect=KeyIndex.find) as find:
        run(topology, "in", device_name)

    assert rows(sink) == [
        (at % 50, price, f"s{at % 50}") for at, price in enumerate(prices) if price >= 100 and at % 50 < 40
    ]
    assert find.call_count < 15 if replays else find.call_count == ROWS // BATCH_ROWS - 1
