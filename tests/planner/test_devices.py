"""What `device="auto"` chooses, and what it says. The emulated device plays each GPU."""

import json
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import streamgpu as sg
from streamgpu.cluster.admission import AdmissionController
from streamgpu.connectors import FileSink, FileSpout, MemorySpout
from streamgpu.core.errors import DeviceError
from streamgpu.core.options import RunOptions
from streamgpu.devices import registry
from streamgpu.devices.base import Lease
from streamgpu.devices.emulated import stand_in
from streamgpu.devices.nvml import GpuReading
from streamgpu.devices.registry import UsableGpus, get_device
from streamgpu.operators.ml import onnx as onnx_models
from streamgpu.planner import devices
from streamgpu.runtime.control import local_backend
from streamgpu.runtime.control.explaining import explain_placed
from streamgpu.scheduler.placement.policies import POLICIES
from streamgpu.topologies import hot_auctions
from tests.cluster.test_survey import node, sighting
from tests.harness import collect
from tests.scheduler.described import cluster, cpu, gpu

WIDTH = 16
RANDOM = np.random.default_rng(3)
POINTS, QUERIES = RANDOM.normal(size=(10_240, WIDTH)), RANDOM.normal(size=(20, WIDTH)).astype(np.float32)
TABLE = pa.table({"v": pa.FixedSizeListArray.from_arrays(QUERIES.ravel(), WIDTH), "x": np.ones(20), "ts": range(20)})
NEAREST = [((POINTS - query) ** 2).sum(axis=1).argmin() for query in QUERIES]
TOO_OLD = UsableGpus((), "cuda:0 is too old")


class Passing(sg.Bolt):
    def process(self, batch, out):
        out.emit(batch)


class PassingColumns(sg.DeviceBolt):
    def process(self, batch, out):
        out.emit(batch)


def job(build, *, as_json=False, **limits):
    """`build(topology, stream)` adds the bolts."""
    topology = sg.Topology("job", **limits)
    spout = FileSpout("rows.jsonl", schema=TABLE.schema) if as_json else MemorySpout(TABLE)
    return topology, collect(build(topology, topology.spout("in", spout, event_time="ts")))


def search(topology, stream):
    return stream.nearest("v", POINTS)


def waves(topology, stream):
    return stream.select(y=sum((sg.col("x") * n).sin() for n in range(1, 21)))


def on_gpus(text):
    return dict(re.findall(r'stage "(\S+)": \d+ tasks? on (cuda:\d+|emulated)', text))


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.fixture
def machine(monkeypatch):
    """Call it with what a look for GPUs is to find. It returns a list that grows with each look."""

    def set_up(found):
        looks = []
        monkeypatch.setattr(devices, "usable_gpus", lambda: looks.append(1) or found)
        monkeypatch.setattr(local_backend, "usable_gpus", lambda: found)
        if found.names:
            pytest.importorskip("numba_cuda")
            monkeypatch.setattr(devices, "get_device", lambda name: get_device("emulated"))
        return looks

    return set_up


LIGHT = {
    "the reference job": lambda: hot_auctions.build("bids.jsonl"),
    "JSON into a Python bolt": lambda: job(lambda t, s: t.bolt("mine", Passing(), s), as_json=True)[0],
    "JSON into a DeviceBolt": lambda: job(lambda t, s: search(t, t.bolt("mine", PassingColumns(), s)), as_json=True)[0],
    "a filter": lambda: job(lambda t, s: s.filter(sg.col("x").log() > 0))[0],
    "a search of a few points": lambda: job(lambda t, s: s.nearest("v", POINTS[:8]))[0],
    "a search that the CPU's product makes cheap": lambda: job(lambda t, s: s.nearest("v", POINTS[:1024]))[0],
    "k-means with a few centres": lambda: job(lambda t, s: s.kmeans("v", POINTS[:8], every="1s"))[0],
    "a model in Python": lambda: job(lambda t, s: s.score(lambda matrix: matrix[:, 0], "v"))[0],
    "a search that names the CPU": lambda: job(lambda t, s: s.nearest("v", POINTS, device="cpu"))[0],
}


@pytest.mark.parametrize("name", LIGHT)
def test_a_job_that_cannot_gain_stays_on_the_cpu_and_looks_for_no_gpu(machine, name):
    looks = machine(UsableGpus(("cuda:0",)))
    assert on_gpus(LIGHT[name]().explain()) == {}
    assert looks == []


@pytest.mark.parametrize("as_json", [False, True], ids=["Arrow", "JSON"])
@pytest.mark.parametrize(
    ("build", "stage"),
    [
        (search, "in"),
        (lambda t, s: s.kmeans("v", POINTS, every="1s"), "kmeans-1"),
        (lambda t, s: search(t, t.bolt("mine", Passing(), s)), "mine"),
        (lambda t, s: search(t, s).key_by("neighbor").window(sg.tumbling("1s")).aggregate(n=sg.count()), "in"),
    ],
    ids=["nearest", "k-means", "after a bolt", "before a window"],
)
def test_only_the_stage_with_the_arithmetic_gets_the_first_usable_gpu_in_any_format(machine, build, stage, as_json):
    looks = machine(UsableGpus(("cuda:1", "cuda:2")))
    assert on_gpus(job(build, as_json=as_json)[0].explain()) == {stage: "cuda:1"}
    assert looks == [1]


def test_heavy_expressions_earn_a_gpu(machine):
    machine(UsableGpus(("cuda:0",)))
    assert on_gpus(job(waves)[0].explain()) == {"in": "cuda:0"}


def test_explain_gives_the_estimate(machine):
    machine(UsableGpus(("cuda:0",)))
    # 10,240 / 16 operations to bound and 16 to visit, for each of 16 coordinates, over 64 bytes up and 16 down: 131.2.
    assert "(device: about 130 operations for each byte copied, and a GPU pays from 30)" in job(search)[0].explain()
    text = hot_auctions.build("bids.jsonl").explain()
    assert re.search(
        r'"bids".*\n.*\n.*about [1-4](\.\d)? operations for each byte copied, and a GPU pays from 30', text
    )


@pytest.mark.parametrize(
    ("found", "logged"),
    [
        (TOO_OLD, ['Topology "job" would gain from a GPU, but runs on the CPU: cuda:0 is too old']),
        (UsableGpus((), "this machine has no NVIDIA driver", present=False), []),
    ],
    ids=["an unusable GPU", "a laptop"],
)
def test_with_no_usable_gpu_it_runs_on_the_cpu_and_warns_once_if_there_is_a_gpu(machine, caplog, found, logged):
    machine(found)
    topology, out = job(search)
    assert f"would suit a GPU, but {found.reason})" in topology.explain()
    topology.run()
    assert out.table()["neighbor"].to_pylist() == NEAREST
    assert warnings(caplog) == logged


def test_a_job_that_cannot_gain_is_not_warned_of_an_unusable_gpu(machine, caplog):
    looks = machine(TOO_OLD)
    job(lambda t, s: s.filter(sg.col("x") > 0))[0].run()
    assert (looks, warnings(caplog)) == ([], [])


@pytest.mark.parametrize(("run", "bolt"), [("cuda:9999", None), ("auto", "cuda:9999")])
def test_a_device_that_is_named_never_falls_back(run, bolt):
    with pytest.raises(DeviceError, match="cuda:9999"):
        job(lambda t, s: s.nearest("v", POINTS, device=bolt))[0].run(device=run)


def test_a_gpu_that_other_topologies_have_filled_is_passed_over(machine, caplog):
    machine(UsableGpus(("cuda:0",)))
    device, (topology, out) = get_device("emulated"), job(search)
    neighbour = device.quota(Lease("neighbour", limit_bytes=device.driver.memory_bytes))
    try:
        topology.run()
    finally:
        neighbour.close()
    assert out.table()["neighbor"].to_pylist() == NEAREST
    assert "cuda:0 has too little memory left" in "".join(warnings(caplog))
    assert on_gpus(topology.explain()) == {"in": "cuda:0"}


def test_a_reference_set_over_the_memory_limit_stays_on_the_host(machine):
    machine(UsableGpus(("cuda:0",)))
    text = job(search, memory_limit="1MiB")[0].explain()
    assert on_gpus(text) == {}
    assert "over its memory_limit" in text


def dense_model(outputs):
    onnx = pytest.importorskip("onnx")
    make, floats = onnx.helper.make_tensor_value_info, onnx.TensorProto.FLOAT
    nodes = [onnx.helper.make_node("MatMul", ["x", "w"], ["h"]), onnx.helper.make_node("MatMul", ["h", "u"], ["y"])]
    shapes = {"w": (WIDTH, outputs), "u": (outputs, 1)}
    weights = [onnx.numpy_helper.from_array(np.ones(shape, np.float32), name) for name, shape in shapes.items()]
    graph = onnx.helper.make_graph(
        nodes, "m", [make("x", floats, [None, WIDTH])], [make("y", floats, [None, 1])], weights
    )
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("provider", "hidden", "expected"), [(True, 512, {"score-1": "cuda:0"}), (True, 4, {}), (False, 512, {})]
)
def test_a_large_model_gets_a_gpu_if_onnx_runtime_can_use_one(machine, monkeypatch, provider, hidden, expected):
    machine(UsableGpus(("cuda:0",)))
    monkeypatch.setattr(onnx_models.OnnxModel, "can_use_gpu", lambda self: provider)
    assert on_gpus(job(lambda t, s: s.score(dense_model(hidden), "v"))[0].explain()) == expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_model_that_cannot_start_on_the_gpu_scores_on_the_cpu_unless_the_gpu_was_named(machine, monkeypatch, caplog):
    machine(UsableGpus(("cuda:0",)))
    # This build of ONNX Runtime has no CUDA provider, so it fails as one does that lacks its libraries.
    monkeypatch.setattr(onnx_models.OnnxModel, "can_use_gpu", lambda self: True)
    device = get_device("emulated")
    monkeypatch.setattr(device, "name", "cuda:0")
    monkeypatch.setitem(registry._devices, "cuda:0", device)
    topology, out = job(lambda t, s: s.score(dense_model(512), "v"))
    topology.run()
    np.testing.assert_allclose(out.table()["y"].to_numpy(), 512 * QUERIES.sum(axis=1), rtol=1e-3)
    assert ['Bolt "score-1" scores on the CPU' in each for each in warnings(caplog)] == [True]
    with pytest.raises(DeviceError, match="ONNX Runtime could not start on cuda:0"):
        topology.run(device="cuda")


def placed(topology, *processors, **settings):
    return explain_placed(topology._graph, RunOptions(**settings), cluster(*processors), False)


def from_files(folder, build):
    (folder / "rows.jsonl").write_text("")
    topology = sg.Topology("job")
    stream = topology.spout("in", FileSpout(folder / "rows.jsonl", schema=TABLE.schema), event_time="ts")
    build(topology, stream).sink("out", FileSink(folder.parent / f"{folder.name}-out"))
    return topology


@pytest.mark.parametrize("scheduler", POLICIES)
def test_no_policy_gives_a_clusters_gpu_to_a_job_that_cannot_gain(machine, tmp_path, scheduler):
    looks = machine(UsableGpus(("cuda:0",)))
    topology = from_files(tmp_path, lambda t, s: s.key_by("x").window(sg.tumbling("1s")).aggregate(n=sg.count()))
    assert "cuda" not in placed(topology, cpu("a", threads=1), gpu("a"), cpu("b"), gpu("b"), scheduler=scheduler)
    assert looks == []


def test_a_cluster_is_judged_by_its_workers_gpus_and_not_by_this_machines(machine, tmp_path):
    looks, topology = machine(TOO_OLD), from_files(tmp_path, search)
    text = placed(topology, cpu("a", threads=1), gpu("a", memory=1000), cpu("b", threads=1), gpu("b"))
    assert re.search(r'stage "in": \d+ tasks? on cuda:0, worker b', text)
    assert "would suit a GPU, but no worker has a usable one" in placed(topology, cpu("a"))
    text = placed(topology, cpu("a"), gpu("a", memory=1000))
    assert on_gpus(text) == {}
    assert "but it needs" in text
    assert looks == []


ON_A_MACHINE = """
import json, logging, pathlib, sys
import streamgpu as sg
from tests.planner import test_devices as jobs
logging.basicConfig(format="%(message)s")
builds = {"light": lambda t, s: t.bolt("mine", jobs.Passing(), s.filter(sg.col("x") > 0)), "heavy": jobs.search}
topology, out = jobs.job(builds[sys.argv[1]])
topology.explain()
run = topology.start()
run.wait()
maps = pathlib.Path("/proc/self/maps").read_text()
neighbors = out.table()["neighbor"].to_pylist() if sys.argv[1] == "heavy" else None
print(json.dumps([run.metrics()["stages"]["in"]["device"], "libcuda.so" in maps or "libnvidia-ml" in maps, neighbors]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("work", "settings", "device", "line"),
    [
        ("light", {}, "cpu", None),
        ("heavy", {}, "cuda:0", None),
        ("heavy", {"gpus": 2, "0.sm": 70}, "cuda:1", None),
        ("heavy", {"gpus": 0}, "cpu", None),
        ("heavy", {"sm": 70}, "cpu", "sm_70"),
        ("heavy", {"driver": 12040}, "cpu", "12.4"),
        ("heavy", {"taken": (3 << 30) - (64 << 20)}, "cpu", "memory"),
    ],
    ids=["no gain", "sound", "second card", "no card", "old card", "old driver", "full"],
)
def test_a_default_run_through_the_driver(tmp_path, work, settings, device, line):
    pytest.importorskip("numba_cuda")
    environment = os.environ | stand_in.environment(tmp_path, **settings)
    command = [sys.executable, "-c", ON_A_MACHINE, work]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [device, work == "heavy", NEAREST if work == "heavy" else None]
    lines = done.stderr.splitlines()
    assert [line in each and "runs on the CPU" in each for each in lines] == [True] if line else lines == []


@pytest.mark.parametrize(("build", "kind"), [(search, "gpu"), (lambda t, s: s.filter(sg.col("x") > 0), "cpu")])
def test_a_clusters_queue_sets_a_share_of_a_gpu_aside_only_for_a_job_that_would_gain(build, kind):
    worker = sighting("a/0", node("a", gpus=1), owns_gpu=True, gpu=GpuReading(bus="0000:0a:00.0", memory_bytes=8 << 30))
    standing = AdmissionController(lambda: [worker]).apply(job(build, share=0.5)[0]._graph, RunOptions(), lambda: None)
    assert [need.kind for need in standing.ticket.needs] == [kind]
