"""Whole jobs on machines that the stand-in plays. Each has a process that takes it for NVIDIA's driver."""

import json
import os
import subprocess
import sys

import numpy as np
import pyarrow.dataset as ds
import pytest

from streamgpu.devices.emulated import stand_in

pytestmark = pytest.mark.slow
pytest.importorskip("numba_cuda")
ROWS, POINTS, WIDTH = 60, 512, 4
ALL_MEMORY = 3 << 30
OUT_OF_MEMORY, ILLEGAL_ADDRESS, DRIVER_MISMATCH = 2, 700, 803
NVML_DRIVER_NOT_LOADED, NVML_GPU_IS_LOST = 9, 15

# The threshold is lowered so that "auto" wants a GPU for a search that is quick to emulate.
# Its small batches let a fault come in the middle.
JOB = """
import ctypes, json, logging, sys
import numpy as np, pyarrow as pa
import streamgpu as sg
from streamgpu.connectors import FileSink, MemorySpout
from streamgpu.planner import devices

devices.GPU_OPERATIONS_PER_BYTE = 1

def run(out, **options):
    queries = np.load("queries.npy")
    vectors = pa.FixedSizeListArray.from_arrays(queries.ravel(), queries.shape[1])
    topology = sg.Topology("search")
    rows = topology.spout("in", MemorySpout(pa.table({"id": range(len(queries)), "v": vectors}), batch_rows=BATCH))
    rows.nearest("v", np.load("points.npy")).select("id", "neighbor").sink("out", FileSink(out, format="parquet"))
    return topology.run(**options)

def count(name, gpu=0):
    return ctypes.CDLL("libcuda.so.1").stand_in_count(gpu, name.encode())

BATCH = 10
logging.basicConfig(format="%(message)s")
"""


class Machine:
    def __init__(self, folder):
        self.folder = folder
        random = np.random.default_rng(0)
        self.use(random.normal(size=(ROWS, WIDTH)), random.normal(size=(POINTS, WIDTH)))

    def use(self, queries, points):
        np.save(self.folder / "queries.npy", queries)
        np.save(self.folder / "points.npy", points)
        self.expected = list(enumerate(((queries[:, None] - points) ** 2).sum(axis=2).argmin(axis=1).tolist()))

    def python(self, script, **settings):
        environment = os.environ | stand_in.environment(self.folder / "libraries", **settings)
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        command = [sys.executable, "-c", JOB + script]
        return subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True, timeout=240)

    def runs(self, script, **settings):
        """Check that it succeeds with NumPy's answer. Return what it printed, and the lines that it logged."""
        done = self.python(script, **settings)
        assert done.returncode == 0, done.stderr
        assert self.found("out") == self.expected
        return json.loads(done.stdout or "null"), [line for line in done.stderr.splitlines() if "rows" not in line]

    def found(self, out):
        table = ds.dataset(self.folder / out).to_table()
        return sorted(zip(table["id"].to_pylist(), table["neighbor"].to_pylist(), strict=True))


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


CHECK_LAUNCHES = 9
"""Those of the known answers, with which a GPU is opened. A graph's kernels count one by one."""
MID_JOB = CHECK_LAUNCHES + 1
DEFAULT_JOB = 'run("out"); print(count("launches"))'
UNFIT = {
    "a CUDA 12 driver": ({"driver": 12040}, "it supports CUDA 12.4, and CUDA 13.0"),
    "a V100": ({"sm": 70}, "sm_70) is too old"),
    "a virtual GPU with no pools": ({"pools": 0}, "no stream-ordered memory pools"),
    "a driver that was upgraded without a reboot": ({"cuInit": DRIVER_MISMATCH}, "the NVIDIA driver says"),
    "no room for a context": ({"cuDevicePrimaryCtxRetain": OUT_OF_MEMORY}, "cuda:0 is out of memory"),
    "no memory": ({"taken": ALL_MEMORY}, "cuda:0 is out of memory"),
    "wrong answers": ({"cuMemsetD8Async": 0}, "wrong answers for copies"),
    "a fault at the first launch": ({"cuLaunchKernel": ILLEGAL_ADDRESS}, "cuda:0 has failed"),
}


@pytest.mark.parametrize("settings", [{}, {"sm": 140}], ids=["an H100", "a card that is newer than the compiler"])
def test_a_default_job_uses_a_sound_gpu(machine, settings):
    launches, logged = machine.runs(DEFAULT_JOB, **settings)
    assert launches > CHECK_LAUNCHES and logged == []


@pytest.mark.parametrize("kind", UNFIT)
def test_on_an_unfit_gpu_a_default_job_uses_the_cpu_and_one_that_names_it_fails(machine, kind):
    script = """
run("out")
launches = count("launches")
try:
    run("named", device="cuda")
except sg.DeviceError as error:
    print(json.dumps([launches, str(error)]))
"""
    settings, cause = UNFIT[kind]
    (launches, error), [line] = machine.runs(script, **settings)
    assert launches <= 1 and "runs on the CPU" in line
    assert cause in line and (cause in error or "has failed" in error)
    assert not list(machine.folder.glob("named/*.parquet"))


def test_a_gpu_with_little_memory_free_is_left_alone(machine):
    launches, [line] = machine.runs(DEFAULT_JOB, taken=ALL_MEMORY - 50_000_000)
    assert launches == CHECK_LAUNCHES and "cuda:0 has only 50.0 MB of memory free" in line


def test_a_sound_gpu_is_used_beside_an_old_one(machine):
    script = 'run("out"); print([count("launches", gpu) for gpu in (0, 1)])'
    (old, sound), logged = machine.runs(script, gpus=2, **{"0.sm": 70})
    assert old == 0 and sound > CHECK_LAUNCHES and logged == []


@pytest.mark.parametrize(
    ("settings", "lines"),
    [({"mig": 1}, 1), ({"nvml": 0}, 1), ({"nvmlInitWithFlags": NVML_DRIVER_NOT_LOADED}, 1),
     ({"nvmlDeviceGetTemperature": 999}, 0), ({"nvmlDeviceGetMemoryInfo": NVML_GPU_IS_LOST}, 0)],
    ids=["MIG", "absent", "refuses to start", "fails one reading", "thinks it lost"],
)  # fmt: skip
def test_a_gpu_works_whatever_nvml_does(machine, settings, lines):
    launches, logged = machine.runs(DEFAULT_JOB, **settings)
    assert launches > CHECK_LAUNCHES
    assert ["NVML cannot measure cuda:0" in line for line in logged] == [True] * lines


def test_the_real_pynvml_reads_a_gpu_and_a_cluster_worker_offers_only_a_fit_one(machine):
    script = """
from streamgpu.cluster.meter import UsageMeter
usage = UsageMeter(owns_gpu=True).sample()
gpu = usage.gpu
print(json.dumps([usage.gpu_problem, gpu and [gpu.memory_bytes, gpu.others_load, gpu.temperature_c]]))
"""
    sound, mig, old = (
        json.loads(machine.python(script, taken=1 << 30, load=30, celsius=71, **settings).stdout)
        for settings in ({}, {"mig": 1}, {"sm": 70})
    )
    assert (sound, mig) == ([None, [2 << 30, 0.3, 71]], [None, [ALL_MEMORY, 0, None]])
    assert "too old" in old[0] and old[1] is None


@pytest.mark.parametrize("device", ["cpu", "emulated"])
def test_a_job_that_cannot_use_a_gpu_starts_neither_cuda_nor_nvml(machine, device):
    script = f'run("out", device="{device}"); print(json.dumps(open("/proc/self/maps").read()))'
    maps, _ = machine.runs(script)
    assert "libcuda.so" not in maps and "libnvidia-ml" not in maps


def test_the_emulated_device_and_a_gpu_share_a_process_and_nothing_else(machine):
    script = """
from streamgpu.devices.registry import gpu_count, usable_gpus
run("before", device="emulated")
seen = [gpu_count(), count("launches"), usable_gpus().names]
run("out", device="cuda")
launches = count("launches")
run("after", device="emulated")
print(json.dumps([*seen, launches, count("launches") - launches]))
"""
    *seen, launches, later_launches = machine.runs(script)[0]
    assert seen == [1, 0, ["cuda:0"]] and launches > CHECK_LAUNCHES and later_launches == 0
    assert machine.found("before") == machine.found("after") == machine.expected


def test_a_default_job_outlasts_a_neighbour_that_takes_all_the_memory(machine):
    launches, logged = machine.runs(DEFAULT_JOB, taken=ALL_MEMORY, after=MID_JOB)
    assert launches > MID_JOB and "has run out of memory on cuda:0" in logged[0]


def test_a_long_default_job_leaves_a_gpu_that_stays_full(machine):
    random = np.random.default_rng(1)
    machine.use(random.normal(size=(600, WIDTH)), random.normal(size=(POINTS, WIDTH)))
    _, logged = machine.runs('BATCH = 2; run("out")', taken=ALL_MEMORY, after=MID_JOB)
    assert any("is moving to the host" in line for line in logged)


def test_a_job_that_names_the_gpu_fails_when_it_is_full(machine):
    done = machine.python('run("out", device="cuda")', taken=ALL_MEMORY, after=MID_JOB)
    assert done.returncode and "cuda:0 is out of memory" in done.stderr


def test_a_default_job_starts_on_the_cpu_if_its_kernels_do_not_load(machine):
    launches, [line] = machine.runs(DEFAULT_JOB, cuModuleLoadData=OUT_OF_MEMORY, after=CHECK_LAUNCHES)
    assert launches == CHECK_LAUNCHES and "goes on with the CPU" in line and "out of memory" in line


def test_after_a_sticky_fault_a_default_job_goes_on_from_its_checkpoint_on_the_cpu(machine):
    script = 'print(run("out", checkpoint="store").restarts)'
    restarts, logged = machine.runs(script, cuLaunchKernel=ILLEGAL_ADDRESS, after=MID_JOB)
    assert restarts == 1 and any("goes on with the CPU" in line and "cuda:0 has failed" in line for line in logged)


def test_a_sticky_fault_fails_a_job_that_names_the_gpu_even_with_checkpoints(machine):
    done = machine.python(
        'run("out", device="cuda", checkpoint="store")', cuLaunchKernel=ILLEGAL_ADDRESS, after=MID_JOB
    )
    assert done.returncode and "cuda:0 has failed" in done.stderr and "with the CPU" not in done.stderr


def test_with_no_checkpoints_a_sticky_fault_fails_the_job_and_the_next_one_uses_the_cpu(machine):
    script = """
try:
    run("failed")
except sg.DeviceError as error:
    print(json.dumps(str(error)))
run("out")
"""
    error, logged = machine.runs(script, cuLaunchKernel=ILLEGAL_ADDRESS, after=MID_JOB)
    assert "cuda:0 has failed" in error and "With a checkpoint store" in error
    assert "runs on the CPU: cuda:0 has failed" in logged[-1]
    assert not list(machine.folder.glob("failed/*.parquet"))


def test_a_device_bolt_shares_memory_by_dlpack_and_waits_for_no_other_stream(machine):
    """CuPy refuses the stand-in, so this plays its part by the protocol: a kernel on the default stream."""
    script = """
import struct
from streamgpu.connectors import MemorySink
from streamgpu.devices.cuda.driver import DriverStream
from streamgpu.devices.registry import get_device
from tests.devices.support import add_one

gpu = get_device("cuda")
[function], own = gpu.driver.load([add_one]), gpu.stream()
default, lent_streams = DriverStream(gpu.driver, 1, gpu.driver.context), []
pointer = ctypes.pythonapi.PyCapsule_GetPointer
pointer.restype, pointer.argtypes = ctypes.c_size_t, [ctypes.py_object, ctypes.c_char_p]

class PlusOne:
    def __init__(self, column, versioned):
        self.capsule = column.__dlpack__(stream=STREAM, max_version=(1, 0) if versioned else None)
        tensor = pointer(self.capsule, b"dltensor_versioned") + 32 if versioned else pointer(self.capsule, b"dltensor")
        data, *described, shape = struct.unpack("QiiiBBHQ", ctypes.string_at(tensor, 32))
        assert described == [2, 0, 1, 0, 64, 1] and ctypes.c_int64.from_address(shape).value == len(column)
        self.out = own.allocate(8 * len(column))
        own.wait()
        default.launch(function, 1, 32, struct.pack("qqq", len(column), data, self.out.address))
        self.__cuda_array_interface__ = {"shape": (len(column),), "typestr": "<i8", "data": (self.out.address, False)}

    def __dlpack__(self, stream):
        lent_streams.append(stream)
        event = default.record()
        gpu.driver.call(gpu.driver.cu.cuStreamWaitEvent, stream, event.handle, 0)

class Bolt(sg.DeviceBolt):
    kept = None

    def process(self, batch, out):
        if self.kept is not None:  # Its kernel is queued, and the earlier batch's column is then let go.
            late, self.kept = PlusOne(self.kept, True), None
            late.capsule = None
        self.kept = batch["n"]
        out.emit(batch.with_columns(n=PlusOne(batch["n"], len(lent_streams) % 2)))

results = []
for STREAM in (1, 12345):
    topology, sink = sg.Topology("mine"), MemorySink()
    numbers = topology.spout("in", MemorySpout(pa.table({"n": range(40)}), batch_rows=10))
    topology.bolt("mine", Bolt(), numbers, device="cuda").sink("out", sink)
    topology.run()
    results.append([sorted(sink.table()["n"].to_pylist()), count("context_waits") > 0])
print(json.dumps([results, min(lent_streams) > 2]))
"""
    done = machine.python(script)
    assert done.returncode == 0, done.stderr
    # Only a stream that the engine cannot keep alive makes it wait for the whole GPU.
    assert json.loads(done.stdout) == [[[list(range(1, 41)), False], [list(range(1, 41)), True]], True]
