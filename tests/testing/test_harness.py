import re
import threading
from pathlib import Path

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSink, FileSpout, MemorySink, MemorySpout
from streamgpu.testing import Harness
from tests.harness import collect, rows, source
from tests.simulation.support import at, counted, windows

NUMBERS = pa.schema({"n": pa.int64()})


def through(bolt=None, **options):
    topology, stream = source({"n": [99]})
    collect(stream if bolt is None else topology.bolt("mine", bolt, stream, **options))
    return topology


def numbers(job, **options):
    return job.output("out", **options)["n"].to_pylist()


class Passing(sg.Bolt):
    def process(self, batch, out):
        out.emit(batch)


class Ticking(Passing):
    tick_every = "100ms"

    def on_tick(self, out):
        out.emit({"n": [0]})


class Inverting(sg.Bolt):
    def process(self, batch, out):
        out.emit({"n": [60 // n for n in batch["n"].to_pylist()]})


def test_the_example_in_the_manual_passes():
    [example] = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/testing.md").read_text(), re.S)
    names = {}
    exec(example, names)
    names["test_a_crash_loses_no_bid"]()


@pytest.mark.parametrize(
    "given",
    [[{"n": 1}, {}], {"n": [1, None]}, pa.table({"n": [1, None]}), pa.record_batch({"n": pa.array([1, None], "int8")})],
)
def test_pushed_rows_reach_the_output_with_no_checkpoint(given):
    job = Harness(through())
    assert job.output("out") == NUMBERS.empty_table()
    job.push("in", given)
    assert numbers(job) == [1, None]
    assert numbers(job, committed=True) == []


def test_the_topology_is_untouched_and_no_thread_starts(tmp_path):
    topology, kept = sg.Topology("mine"), MemorySink()
    stream = topology.spout("in", MemorySpout(pa.table({"n": [99]})))
    topology.bolt("mine", Passing(), stream, parallelism=2).sink("out", kept)
    stream.sink("files", FileSink(tmp_path / "out", format="json"))
    threads = set(threading.enumerate())
    job = Harness(topology, threads=4)
    job.push("in", {"n": [1]})
    assert set(threading.enumerate()) <= threads
    job.finish()
    assert (numbers(job), rows(kept), list(tmp_path.iterdir())) == ([1], [], [])
    topology.run()
    assert rows(kept) == [(99,)]


def test_a_crash_takes_back_what_was_not_committed_and_a_restore_reads_it_again():
    job = Harness(through())
    job.push("in", {"n": [1]})
    job.checkpoint()
    job.push("in", {"n": [2]})
    job.crash()
    job.push("in", {"n": [3]})
    assert numbers(job) == [1]
    job.restore()
    assert (numbers(job), numbers(job, committed=True)) == ([1, 2, 3], [1])
    job.finish()
    assert numbers(job, committed=True) == [1, 2, 3]


def test_nothing_that_a_killed_job_does_reaches_the_sinks_or_the_store():
    job = Harness(through())
    job.push("in", {"n": [1]})
    sink, store = job._sinks["out"], job._store
    prepared = sink.prepare(2)
    job.crash()
    job._sinks["out"].commit(prepared)
    assert numbers(job) == [1], "the dying job aborted what was prepared"
    with pytest.raises(sg.CheckpointError):
        store.mark_committed(1)


def test_a_bolt_that_fails_to_close_does_not_trouble_a_crash():
    closed = []

    class Fragile(Passing):
        def close(self):
            closed.append(True)
            raise OSError("gone")

    job = Harness(through(Fragile()))
    job.crash()
    job.restore()
    with pytest.raises(sg.BoltError, match="gone"):
        job.finish()
    assert closed == [True, True]


def test_checkpoints_follow_the_clock_only_with_an_interval():
    timed, untimed = Harness(through(), checkpoint_interval="10s"), Harness(through())
    for job in (timed, untimed):
        job.push("in", {"n": [1]})
        job.advance("9999ms")
        assert numbers(job, committed=True) == []
        job.advance("1ms")
    untimed.advance("365d")
    assert (numbers(timed, committed=True), numbers(untimed, committed=True)) == ([1], [])


def test_every_tick_comes_and_only_advance_moves_the_clock():
    job = Harness(through(Ticking()))
    for _ in range(50):
        job.push("in", {"n": [1]})
    for ticks in range(1, 30):
        job.advance("99999us")
        assert numbers(job).count(0) == ticks - 1
        job.advance("1us")
        assert numbers(job).count(0) == ticks
    job.advance("10s")
    assert numbers(job).count(0) == 129


def test_restoring_a_running_job_stops_it_cleanly_and_keeps_its_windows():
    job = Harness(counted())
    job.push("in", at(1, 11))
    job.restore(threads=4)
    assert job.output("out", committed=True).num_rows == 1
    job.push("in", at(12, 20))
    assert windows(job) == [(0, 1), (10, 2)]


def test_state_moves_between_devices(device_name):
    job = Harness(counted(), device=device_name)
    job.push("in", at(1))
    job.restore(device="cpu")
    job.push("in", at(2))
    job.restore(device=device_name)
    job.finish()
    assert windows(job) == [(0, 2)]


def test_a_mended_topology_goes_on_from_the_checkpoint():
    job = Harness(through(Inverting()))
    job.push("in", {"n": [2]})
    job.checkpoint()
    with pytest.raises(sg.BoltError) as in_harness:
        job.push("in", {"n": [0]})
    topology, stream = source({"n": [0]})
    collect(topology.bolt("mine", Inverting(), stream))
    with pytest.raises(sg.BoltError) as in_run:
        topology.run()
    assert str(in_harness.value) == str(in_run.value)
    assert isinstance(in_harness.value.__cause__, ZeroDivisionError)
    job.restore(through(Passing()))
    assert numbers(job) == [30, 0]


def test_a_change_that_is_refused_leaves_the_checkpoint_usable():
    job = Harness(counted())
    job.push("in", at(1))
    with pytest.raises(sg.TopologyError, match='the checkpoint is of topology "counted"'):
        job.restore(through())
    job.restore()
    job.finish()
    assert windows(job) == [(0, 1)]


def test_a_restored_topology_may_have_further_columns():
    job = Harness(through())
    job.push("in", {"n": [1]})
    job.checkpoint()
    job.push("in", {"n": [2]})
    job.crash()
    wider, stream = source({"n": [0], "word": [""]})
    collect(stream)
    job.restore(wider)
    job.push("in", [{"n": 3, "word": "three"}])
    assert rows(job.output("out")) == [(1, None), (2, None), (3, "three")]


def test_bytes_are_decoded_and_numbered_across_a_restore(device_name):
    def build(rejected):
        topology = sg.Topology("raw")
        stream = topology.spout("in", FileSpout("absent.jsonl", schema=NUMBERS))
        collect(stream)
        if rejected:
            collect(stream.rejected, "bad")
        return topology

    job = Harness(build(rejected=False), device=device_name)
    job.push("in", [b'{"n": 1}', b""], partition="p")
    job.push("in", [{"n": 2}], partition="p")
    job.checkpoint()
    with pytest.raises(sg.DataError, match="bad record at partition p, row 4"):
        job.push("in", [b'{"n": 2zz}', b'{"n": 3}'], partition="p")
    job.restore(build(rejected=True))
    assert numbers(job) == [1, 2, 3]
    assert [row[:2] for row in rows(job.output("bad"))] == [(b'{"n": 2zz}', "partition p, row 4")]


def test_a_seed_decides_the_order():
    def order(seed):
        job = Harness(through(Passing(), parallelism=4), seed=seed)
        job.push("in", {"n": range(4)})
        return tuple(numbers(job))

    orders = [order(seed) for seed in range(5)]
    assert orders == [order(seed) for seed in range(5)]
    assert len(set(orders)) > 1


def test_a_finished_job_writes_nothing_twice():
    job = Harness(counted())
    job.push("in", at(1))
    job.finish()
    job.restore()
    assert windows(job) == [(0, 1)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda job: job.push("inn", []), 'no spout "inn". Did you mean "in"?'),
        (lambda job: job.output("ot"), 'no sink "ot". Did you mean "out"?'),
        (lambda job: job.push("in", [{"m": 1}]), 'spout "in" has no column "m"'),
        (lambda job: job.push("in", {"m": [1]}), "gave the columns m, but its schema has n."),
        (lambda job: job.push("in", [{"n": 1.5}]), 'column "n" that are not int64'),
        (lambda job: job.push("in", {"n": 1}), 'column "n" that are not int64'),
        (lambda job: job.push("in", [1, 2]), "takes a list of dicts"),
        (lambda job: job.push("in", [b"{}"]), "is given rows, not bytes"),
        (lambda job: job.push("in", [], partition=None), "must be a name or a number"),
        (lambda job: job.advance(5), "is not a duration"),
        (lambda job: job.restore(threads=0), "threads=0"),
        (lambda job: (job.crash(), job.checkpoint()), "is down. Call restore() first"),
        (lambda job: (job.finish(), job.crash()), "has finished"),
        (lambda job: (job.finish(), job.push("in", [])), "would never read"),
        (lambda job: Harness(through), "must be a Topology, not function"),
        (lambda job: Harness(through(), now="today"), "must be a datetime"),
    ],
)
def test_a_mistake_points_at_the_tests_line(call, message):
    with pytest.raises(sg.TopologyError, match=re.escape(message)) as raised:
        call(Harness(through()))
    assert "test_harness.py:" in str(raised.value)
