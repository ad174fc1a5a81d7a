"""Micro-batches, by a clock that the test moves."""

import math

import numpy as np
import pyarrow as pa
import pytest

from streamgpu.connectors import MemorySpout
from streamgpu.core.blame import Blame
from streamgpu.core.spout import Partition
from streamgpu.planner.logical import Read
from streamgpu.runtime.source.partitions import Partitions
from streamgpu.runtime.source.poller import PartitionPoller
from streamgpu.runtime.source.sizer import BatchSizer
from streamgpu.runtime.source.watermarks import WatermarkAlignment, WatermarkTracker
from tests.harness import Pushed

MEGABYTE = 1 << 20


def started(spout, wake=lambda: None, slice_seconds=math.inf, most_bytes=MEGABYTE, latency=0.1, columns=0):
    partitions = Partitions(spout, Blame("spout"))
    partitions.start()
    sizer = BatchSizer(latency, columns, lambda: (most_bytes, slice_seconds))
    watermarks = WatermarkTracker(None, WatermarkAlignment(), suspends=False)
    poller = PartitionPoller(Read(spout, None), spout.schema, partitions, watermarks, sizer, [].append, wake)
    poller.start(0.0)
    return poller


def test_a_trickle_is_gathered_for_a_quarter_of_the_latency():
    spout = Pushed({"n": pa.int64()})
    poller = started(spout)
    spout.push(n=[1])
    assert poller.poll(lambda: 0.0)[1].num_rows == 1
    spout.push(n=[2])
    spout.push(n=[3])
    assert poller.poll(lambda: 0.024) is None
    assert poller.next_poll_at == 0.025
    assert poller.poll(lambda: 0.025)[1]["n"].to_pylist() == [2, 3]


def test_a_partition_that_reports_arrivals_is_seldom_polled_and_read_at_once(monkeypatch):
    spout, reports, wakes = Pushed({"n": pa.int64()}), [], []
    monkeypatch.setattr(Partition, "notify_on_arrival", lambda _, arrived: reports.append(arrived) or True)
    poller, now, polls = started(spout, lambda: wakes.append(1)), 0.0, 0
    while now < 10:
        assert poller.poll(lambda: now) is None  # noqa: B023
        polled_at, now, polls = now, poller.next_poll_at, polls + 1
    assert polls < 55
    spout.push(n=[1])
    assert poller.poll(lambda: polled_at) is None
    reports[0]()
    assert wakes == [1] and poller.poll(lambda: polled_at)[1].num_rows == 1
    spout.push(n=[2])
    reports[0]()
    assert poller.poll(lambda: polled_at) is None, "a trickle is still gathered"


def test_a_full_batch_does_not_wait():
    spout = Pushed({"n": pa.int64()})
    poller = started(spout)
    for _ in range(2):
        spout.push(n=pa.arange(0, MEGABYTE // 8))
    assert [poller.poll(lambda: 0.0)[1].nbytes for _ in range(2)] == [MEGABYTE, MEGABYTE]


def test_batches_shrink_when_they_miss_the_budget_and_grow_back():
    poller = started(MemorySpout(pa.table({"n": pa.arange(0, MEGABYTE)})))
    sizes = []
    for seconds in (0.05, 0.05, 0.015, 0.001, 0.001, 0.001, 0.001):
        sizes.append(poller.poll(lambda: 0.0)[1].nbytes)
        poller._sizer.observe(seconds)
    assert [MEGABYTE // size for size in sizes] == [1, 2, 4, 4, 2, 1, 1]


@pytest.mark.parametrize(("allowed", "record_bytes", "settled"), [(2, 400, 8), (2, 64, 4), (2, 16, 2), (1, 400, 1)])
def test_long_records_fill_larger_batches_unless_the_tenant_is_cut_down(allowed, record_bytes, settled):
    poller = started(MemorySpout(pa.table({"n": pa.arange(0, 8 * MEGABYTE)})), most_bytes=allowed * MEGABYTE, columns=1)
    for _ in range(5):
        nbytes = poller.poll(lambda: 0.0)[1].nbytes
        poller._sizer.observe(0.001, rows=nbytes // record_bytes)
    assert nbytes == settled * MEGABYTE


def test_batches_of_many_columns_are_bounded_by_their_decoded_size():
    poller = started(MemorySpout(pa.table({"n": pa.arange(0, MEGABYTE)})), columns=200)
    sizes = []
    for _ in range(4):
        sizes.append(poller.poll(lambda: 0.0)[1].num_rows)
        poller._sizer.observe(0.0, sizes[-1])
    assert max(sizes) * 200 * 8 <= 32 * MEGABYTE
    assert sizes[-1] * 200 * 8 <= 16 * MEGABYTE


def test_batches_fill_a_time_slice_and_do_not_swing_though_two_are_in_flight():
    poller, taken = started(MemorySpout(pa.table({"n": pa.arange(0, 4 * MEGABYTE)})), slice_seconds=0.008), []
    for _ in range(12):
        for batch in [poller.poll(lambda: 0.0)[1] for _ in range(2)]:
            taken.append(0.001 + batch.nbytes * 1e-8)
            poller._sizer.observe(taken[-1], batch.num_rows, batch.nbytes)
    assert max(taken) <= 0.008
    assert min(taken[-10:]) >= 0.0065


def test_batches_shrink_while_a_slow_task_holds_the_spout_up_and_grow_back():
    poller = started(MemorySpout(pa.table({"n": pa.arange(0, 8 * MEGABYTE)})))

    def settled(downstream_bytes_per_second):
        for _ in range(16):
            nbytes = poller.poll(lambda: 0.0)[1].nbytes
            poller._sizer.observe(0.001, 0, nbytes, nbytes / downstream_bytes_per_second)
        return nbytes

    assert settled(100 * MEGABYTE) == MEGABYTE
    assert settled(MEGABYTE) < MEGABYTE // 4
    assert settled(math.inf) == MEGABYTE


def test_a_job_that_can_wait_keeps_its_batches_for_a_round_trip_but_not_for_slow_rows():
    poller = started(MemorySpout(pa.table({"n": pa.arange(0, 4 * MEGABYTE)})), latency=10.0)

    def settled(held_seconds):
        for _ in range(12):
            nbytes = poller.poll(lambda: 0.0)[1].nbytes
            poller._sizer.observe(0.001, 0, nbytes, held_seconds(nbytes))
        return nbytes

    assert settled(lambda _: 0.3) == MEGABYTE
    assert settled(lambda nbytes: 2 * nbytes / MEGABYTE) == pytest.approx(MEGABYTE / 4, rel=0.01)


def sizes_under(cost, batches=300):
    """Return the sizes that a sizer chooses when a batch of so many bytes takes `cost(number, nbytes)` seconds."""
    sizer, sizes = BatchSizer(0.1, 0, lambda: (2 * MEGABYTE, math.inf)), []
    sizer.start()
    for number in range(batches):
        sizes.append(sizer.next_bytes())
        sizer.observe(cost(number, sizes[-1]), sizes[-1] // 4000, sizes[-1])
    return sizes


@pytest.mark.parametrize("fixed_seconds", [0.012, 0.03, 0.3])
def test_batches_stay_large_where_their_time_is_mostly_a_fixed_cost(fixed_seconds):
    stalls = np.random.default_rng(0).choice([0, 0.1], 300, p=[0.85, 0.15])
    sizes = sizes_under(lambda number, nbytes: fixed_seconds + stalls[number] + 0.002 * nbytes / MEGABYTE)
    assert np.mean(sizes[-200:]) > MEGABYTE


def test_batches_shrink_as_far_as_it_helps_and_follow_a_change_of_load():
    def cost(number, nbytes):
        return (0.04 if number < 150 else 0.001) + 0.08 * nbytes / MEGABYTE

    sizes = sizes_under(cost)
    assert np.median(sizes[50:150]) == MEGABYTE // 2
    assert np.median(sizes[-50:]) == MEGABYTE // 4
