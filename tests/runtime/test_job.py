"""Starting, stopping, failing and backpressure."""

import json
import threading
import traceback

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.formats.table import TablePartition
from streamgpu.runtime.exchange.channel import INPUT_GATE_BYTES
from streamgpu.runtime.tasks.sink_task import SinkTask
from streamgpu.runtime.worker.executor import TaskExecutor
from tests.harness import PATIENCE_SECONDS, Endless, Pushed, collect, source, wait_until

RELEASE, STUCK = threading.Event(), threading.Event()


class Notes(sg.Sink):
    def __init__(self, fail_in=None):
        self.calls, self.fail_in = [], fail_in

    def note(self, call):
        if self.calls[-1:] != [call]:
            self.calls.append(call)
        if call == self.fail_in:
            raise OSError(f"no {call}")

    def open(self, ctx):
        self.note("open")

    def write(self, batch):
        self.note("write")

    def prepare(self, checkpoint):
        self.note("prepare")
        return b"token"

    def commit(self, prepared):
        self.note(f"commit {prepared.decode()}")

    def abort(self):
        self.note("abort")

    def close(self):
        self.note("close")


@pytest.mark.parametrize(
    ("fail_in", "calls"),
    [
        (None, "open, write, prepare, commit token, close"),
        ("open", "open"),
        ("write", "open, write, abort, close"),
        ("prepare", "open, write, prepare, abort, close"),
        ("close", "open, write, prepare, commit token, close"),
    ],
)
def test_a_sinks_life(fail_in, calls):
    topology, stream = source({"n": [1, 2]}, 1)
    sink = Notes(fail_in)
    stream.sink("out", sink)
    if fail_in:
        with pytest.raises(sg.BoltError, match=f'sink "out" raised OSError: no {fail_in}'):
            topology.run()
    else:
        topology.run()
    assert ", ".join(sink.calls) == calls


def test_an_error_in_the_last_close_fails_the_run_however_threads_are_timed(monkeypatch):
    """The sink's thread is held up just after its task has ended, which lets the rest of the job finish."""
    end = TaskExecutor.end

    def slow_end(self, member):
        end(self, member)
        if isinstance(member, SinkTask):
            job._run.over.wait(PATIENCE_SECONDS)

    monkeypatch.setattr(TaskExecutor, "end", slow_end)
    topology = sg.Topology("closing")
    topology.spout("in", Pushed({"n": pa.int64()})).sink("out", Notes("close"))
    job = topology.start()
    with pytest.raises(sg.BoltError, match="no close"):
        job.stop()


@pytest.mark.parametrize("tidying", ["abort", "close"])
def test_a_sinks_error_is_not_hidden_by_one_in_tidying_up(tidying, caplog):
    sink = Notes(tidying)
    sink.write = lambda batch: 1 / 0
    topology, stream = source({"n": [1]})
    stream.sink("out", sink)
    with pytest.raises(sg.BoltError, match="ZeroDivisionError"):
        topology.run()
    assert sink.calls == ["open", "abort", "close"] and f"no {tidying}" in caplog.text


class Raises(sg.Bolt):
    tick_every = "1ms"

    def __init__(self, when, error=ValueError):
        self.when, self.error = when, error

    def maybe(self, now):
        if now == self.when:
            raise self.error(f"boom in {now}")

    def open(self, ctx):
        self.maybe("open")

    def process(self, batch, out):
        self.maybe("process")
        out.emit(batch)

    def on_tick(self, out):
        self.maybe("on_tick")


@pytest.mark.parametrize(
    ("when", "error"),
    [("open", ValueError), ("process", StopIteration), ("process", SystemExit), ("on_tick", KeyError)],
)
def test_an_exception_ends_an_endless_run_with_the_users_traceback(when, error):
    topology, sink, before = sg.Topology("endless"), Notes(), set(threading.enumerate())
    topology.bolt("fragile", Raises(when, error), topology.spout("in", Endless()), parallelism=2).sink("out", sink)
    with pytest.raises(sg.BoltError, match=f'bolt "fragile" raised {error.__name__}: .?boom in {when}') as caught:
        topology.run(threads=2)
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "maybe"
    assert sink.calls[-2:] in ([], ["abort", "close"])
    wait_until(lambda: not [t for t in set(threading.enumerate()) - before if t.name.startswith("streamgpu-worker")])


def test_a_bolts_error_is_not_hidden_by_one_in_its_close(caplog):
    class Untidy(Raises):
        def close(self):
            raise OSError("no close")

    topology, stream = source({"n": [1]})
    collect(topology.bolt("fragile", Untidy("process"), stream))
    with pytest.raises(sg.BoltError, match="boom in process"):
        topology.run()
    assert "no close" in caplog.text


class Stuck(sg.Bolt):
    def process(self, batch, out):
        STUCK.set()
        RELEASE.wait()


@pytest.mark.slow
def test_a_stuck_bolt_does_not_hold_up_anothers_error():
    def fail(batch):
        STUCK.wait(PATIENCE_SECONDS)
        return 1 / 0

    topology, stream = source({"n": [1]})
    topology.bolt("stuck", Stuck(), stream)
    collect(topology.spout("other", Endless()).map_batches(fail).named("divide"))
    try:
        with pytest.raises(sg.BoltError, match='bolt "divide" raised ZeroDivisionError'):
            topology.run(threads=4)
    finally:
        RELEASE.set()


def test_a_spouts_exception_names_it_and_closes_its_partitions():
    spout, topology = Pushed({"n": pa.int64()}, "ab"), sg.Topology("live")
    collect(topology.spout("numbers", spout))
    job = topology.start()
    spout.waiting["a"].append(pa.record_batch({"m": [1]}))
    with pytest.raises(sg.BoltError, match='spout "numbers": gave the columns m'):
        job.wait()
    assert sorted(spout.closed) == ["a", "b"]


class Gate(sg.Sink):
    def __init__(self):
        self.opened, self.next = threading.Event(), 0

    def write(self, batch):
        self.opened.wait()
        assert batch["n"].equals(pa.arange(self.next, self.next + len(batch)))
        self.next += len(batch)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_slow_sink_stops_the_spout_and_a_stop_delivers_all_that_was_read(threads):
    topology, gate = sg.Topology("endless"), Gate()
    topology.spout("in", Endless()).sink("out", gate)
    job = topology.start(threads=threads, device="cpu")
    wait_until(lambda: job.metrics()["stages"]["out"]["queued_bytes"] > 0)
    with pytest.raises(TimeoutError):
        job.wait(0.3)
    held = job.metrics()["rows_read"]
    gate.opened.set()
    assert held * 8 < 4 * INPUT_GATE_BYTES
    wait_until(lambda: job.metrics()["rows_read"] > held)

    report = job.stop(drain=True)

    assert report.rows_read == report.rows_written == gate.next
    assert job.stop() == report
    assert json.loads(json.dumps(job.metrics()))["sinks"] == {"out": {"rows_written": gate.next, "rows_rejected": 0}}


def test_one_partition_is_worked_on_by_every_thread_at_once(monkeypatch):
    together, turn = threading.Barrier(3, timeout=PATIENCE_SECONDS), threading.Semaphore()
    poll = TablePartition.poll

    def poll_in_turn(partition, max_bytes):
        """Or a task whose chunk waits for an earlier one to be decoded would take a second chunk meanwhile."""
        assert turn.acquire(timeout=PATIENCE_SECONDS)
        return poll(partition, max_bytes)

    monkeypatch.setattr(TablePartition, "poll", poll_in_turn)

    def meet(batch):
        turn.release()
        together.wait()
        return batch

    topology, stream = source({"n": [0, 1, 2]}, 1)
    out = collect(stream.map_batches(meet))
    topology.run(threads=3)
    assert out.table()["n"].to_pylist() == [0, 1, 2]


def test_more_partitions_than_may_be_open_at_once():
    spout, topology = Pushed({"n": pa.int64()}, [str(n) for n in range(300)], bounded=True), sg.Topology("many")
    for n in range(300):
        spout.push(str(n), n=[300 - n])
    stream = topology.spout("in", spout, event_time="n", max_delay="0s")
    out = collect(stream.window(sg.tumbling("1s")).aggregate(rows=sg.count()))
    assert not topology.run().stopped
    assert out.table()["rows"].to_pylist() == [300]
    assert len(spout.closed) == 300


def test_a_missing_gpu_is_an_error_and_no_fallback():
    topology, stream = source({"n": [1]})
    collect(stream.filter(sg.col("n") > 0))
    with pytest.raises(sg.DeviceError, match="cuda:999"):
        topology.run(device="cuda:999")
