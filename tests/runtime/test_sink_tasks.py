"""Which sinks run as several tasks, how many they get, and which rows go to each."""

import ssl
import threading
from copy import deepcopy

import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.connectors import FileSink, KafkaSink, MemorySink, MemorySpout, PostgresSink
from streamgpu.runtime.control.autoscaler import Autoscaler
from streamgpu.testing import Harness
from tests.harness import Pushed, wait_until

TABLE = pa.table({"k": [1, 2], "v": [3, 4], "x": [0.5, 1.5], "l": [[1], [2]]})


class Keyed(sg.Sink):
    parallel = True

    def __init__(self, key=None):
        self.key = key

    def partition_key(self):
        return self.key

    def write(self, batch):
        pass


def rows(topology):
    return topology.spout("in", MemorySpout(TABLE))


def counts(topology):
    return rows(topology).key_by("k", "v").aggregate(n=sg.count())


def postgres(key):
    pytest.importorskip("psycopg")
    return PostgresSink("t", dsn="host=127.0.0.1", key=key)


def kafka(key):
    return KafkaSink("t", servers="127.0.0.1", key=key)


@pytest.mark.parametrize(
    ("stream", "sink", "grouping"),
    [
        (rows, Keyed, "shuffle grouping"),
        (rows, lambda: kafka("v"), "fields grouping on v"),
        (rows, lambda: Keyed(["l", "k"]), "fields grouping on l, k"),
        (rows, lambda: postgres(["k", "x"]), "fields grouping on k"),
        (counts, lambda: FileSink("out"), "fields grouping on k, v"),
        (counts, lambda: kafka("v"), "fields grouping on v"),
        (counts, lambda: postgres(()), "fields grouping on k, v"),
        (lambda topology: counts(topology).select("k", "n", "_op"), lambda: kafka("k"), "fields grouping on k"),
    ],
)
def test_rows_whose_order_matters_go_to_one_task(stream, sink, grouping):
    stream(topology := sg.Topology("job")).sink("out", sink(), parallelism=2)
    assert str(topology._graph.nodes[-1].inputs[0].grouping) == grouping


@pytest.mark.parametrize(
    ("stream", "sink", "tasks", "message"),
    [
        (rows, MemorySink, 2, "says parallel = True, as MemorySink does not"),
        (rows, lambda: type("Mine", (FileSink,), {})("out"), 2, "as Mine does not"),
        (rows, Keyed, 0, "whole number from 1"),
        (rows, lambda: Keyed(["k"]), 129, "from 1 to 128"),
        (rows, lambda: Keyed(["kk"]), 1, r'partition_key\(\) has "kk"'),
        (counts, lambda: kafka("n"), 2, "no column of its key"),
        (lambda topology: rows(topology).aggregate(n=sg.count()), Keyed, 2, "no column of its key"),
        (lambda topology: counts(topology).select("k", "n", "_op"), Keyed, 2, "no known key"),
        (lambda topology: rows(topology).with_columns(_op=sg.lit("insert")), Keyed, 2, "no known key"),
    ],
)
def test_several_tasks_are_refused_where_they_could_do_harm(stream, sink, tasks, message):
    with pytest.raises(sg.TopologyError, match=message):
        stream(sg.Topology("job", key_groups=128)).sink("out", sink(), parallelism=tasks)


def test_a_sink_that_cannot_be_copied_is_named():
    topology, sink = sg.Topology("job"), Keyed()
    sink.lock = threading.Lock()
    rows(topology).sink("out", sink, parallelism=2)
    with pytest.raises(sg.TopologyError, match=r'sink "out".*cannot be copied'):
        topology.run(device="cpu")


def test_copies_of_a_kafka_sink_share_its_tls_context():
    sink = KafkaSink("t", servers="127.0.0.1", security_protocol="SSL", ssl_context=ssl.create_default_context())
    assert deepcopy(sink)._settings is sink._settings


def test_with_no_store_a_rescale_commits_no_other_sink():
    class Notes(sg.Sink):
        def __init__(self):
            self.calls = []

        def write(self, batch):
            self.calls.append("write")

        def commit(self, prepared):
            self.calls.append("commit")

    topology, notes = sg.Topology("job"), Notes()
    stream = topology.spout("in", spout := Pushed({"n": pa.int64()}))
    stream.sink("out", Keyed()), stream.sink("notes", notes)
    job = topology.start(device="cpu")
    spout.push("a", n=[1])
    wait_until(lambda: notes.calls)
    job.rebalance({"out": 2})
    assert notes.calls == ["write"]
    job.stop()
    assert notes.calls == ["write", "commit"]


@pytest.mark.parametrize("live", [False, True])
def test_a_restore_aborts_the_output_of_tasks_that_were_added_since_its_rows_were_committed(live):
    def build(tasks):
        rows(topology := sg.Topology("job")).sink("out", Keyed(), parallelism=tasks)
        return topology

    job = Harness(build(1), device="cpu")
    if live:
        job.rebalance({"out": 2})
    else:
        job.restore(build(2))
    job.push("in", TABLE)
    job.crash()
    job.restore(build(1))
    assert job.output("out") == TABLE


@pytest.mark.parametrize("workers", [(), ("x", "y", "z")])
def test_only_on_a_cluster_does_a_sink_get_more_tasks_unasked(workers):
    class OnWorkers(Harness):
        _workers = workers

    topology = sg.Topology("job")
    totals = rows(topology).key_by("k", parallelism=4).aggregate(n=sg.count())
    totals.sink("free", Keyed()), totals.sink("pinned", Keyed(), parallelism=2), totals.sink("single", MemorySink())
    totals.late.sink("late", Keyed())
    run = OnWorkers(topology, threads=2, device="cpu")._run
    autoscaler = run.autoscaler
    sizes = {name: stage.tasks for name, stage in run.job_master.executors.assignment.stages.items()}
    assert [sizes[name] for name in ("free", "pinned", "single", "late")] == [len(workers) or 1, 2, 1, 1]
    demands = autoscaler._describer.workload(run.survey(), sizes, autoscaler._costs, {}).demands
    resizable = {each.name for each in demands if each.resizable} & {"free", "pinned", "single"}
    assert resizable == ({"free"} if workers else set())


class OnThreeWorkers(Harness):
    _workers = "x", "y", "z"


class Split(sg.Spout):
    schema = TABLE.schema

    def partitions(self):
        return ["a", "b"]

    def open(self, partition, position):
        raise AssertionError("it is only planned")


def split(topology):
    return topology.spout("in", Split())


@pytest.mark.parametrize(
    ("stream", "sink", "first", "most"),
    [
        (rows, Keyed, 1, 1),
        (split, Keyed, 2, 2),
        (split, lambda: kafka("k"), 1, 1),
        (lambda topology: split(topology).union(topology.spout("more", Split())), Keyed, 1, 1),
        (lambda topology: split(topology).key_by("k").aggregate(n=sg.count()), lambda: kafka("k"), 3, 256),
        (lambda topology: split(topology).key_by("k").aggregate(n=sg.count()), lambda: postgres(()), 1, 1),
    ],
)
def test_a_cluster_gives_a_sink_no_tasks_that_would_cost_it_an_order(stream, sink, first, most):
    stream(topology := sg.Topology("job")).sink("out", sink())
    run = OnThreeWorkers(topology, threads=2, device="cpu")._run
    autoscaler = Autoscaler(topology._graph, run.autoscaler.settings, run.survey, remote=True, has_store=True)
    stages = autoscaler.first_assignment(None).stages
    sizes, sources = {name: each.tasks for name, each in stages.items()}, autoscaler._spouts
    sources = {each.name: autoscaler._list(each, None) for each in sources}
    demands = autoscaler._describer.workload(run.survey(), sizes, autoscaler._costs, sources).demands
    assert (demands[-1].name, demands[-1].tasks, demands[-1].most_tasks) == ("out", first, most)


def test_on_a_cluster_each_partition_is_written_by_one_task_until_the_user_asks_for_more():
    def written_by_task():
        tasks = job._destinations["out"].tasks.values()
        found = [[n for batch in task.written for n in batch["n"].to_pylist()] for task in tasks]
        return sorted(filter(None, found))

    topology = sg.Topology("job")
    topology.spout("in", MemorySpout(pa.table({"n": [0]}))).sink("out", Keyed())
    job = OnThreeWorkers(topology, threads=2, device="cpu")
    for partition in range(3):
        job.push("in", {"n": [-1]}, partition=partition)
    job.checkpoint()
    job.restore()
    for tasks, first in (3, 0), (6, 10):
        job.rebalance({"in": tasks})
        for partition in range(3):
            job.push("in", {"n": range(100 * partition + first, 100 * partition + first + 10)}, partition=partition)
    assert written_by_task() == [list(range(first, first + 20)) for first in (0, 100, 200)]
    job.rebalance({"out": 2})
    job.push("in", {"n": range(10)})
    assert list(map(len, written_by_task())) == [5, 5]
