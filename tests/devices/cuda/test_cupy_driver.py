"""The CuPy driver with no GPU. CuPy's own constants, classes and declared signatures check each call, and the software
driver then does its work. That cannot show that CUDA behaves as this stand-in does."""

import ast
import ctypes
import itertools
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from streamgpu.core.errors import DeviceError
from streamgpu.devices import registry
from streamgpu.devices.base import Lease
from streamgpu.devices.cuda import code, green
from streamgpu.devices.cuda.cupy_driver import CupyDriver
from streamgpu.devices.emulated.driver import EmulatedDriver
from streamgpu.devices.known_answer import check_known_answers, known_answers
from streamgpu.devices.registry import get_device

pytestmark = pytest.mark.slow
cuda = pytest.importorskip("cupy.cuda")
runtime = cuda.runtime

GPU, POOL = 1, 77
RANGES = {"int": (-(2**31), 2**31), "unsigned int": (0, 2**32), "size_t": (0, 2**64), "intptr_t": (-(2**63), 2**63)}
CLASSES = {"bytes": bytes, "str": str, "MemPoolProps": runtime.MemPoolProps, "": object}


def named_arguments(real, arguments):
    """Bind the arguments by the signature that Cython wrote into the docstring."""
    declared = re.match(r"\w+\((.*?)\)", real.__doc__)[1]
    parameters = [re.fullmatch(r"(.*?) ?(\w+)(?:=(.*))?", text).groups() for text in declared.split(", ") if text]
    assert len(arguments) <= len(parameters), real.__doc__
    named = {}
    for at, (type, name, default) in enumerate(parameters):
        assert at < len(arguments) or default is not None, real.__doc__
        value = named[name] = arguments[at] if at < len(arguments) else ast.literal_eval(default)
        assert isinstance(value, CLASSES.get(type, int)), real.__doc__
        assert type not in RANGES or RANGES[type][0] <= value < RANGES[type][1], real.__doc__
    return named


class StandIn:
    """Has a method for each function of CuPy's, with its parameters' real names. A GPU's context is its number + 1."""

    ANY_CONTEXT = ("getDevice", "setDevice", "ctxGetCurrent", "ctxSetCurrent")

    def __init__(self):
        self.driver = EmulatedDriver(memory_bytes=1 << 24)
        self.streams, self.events, self.loaded = {}, {}, {}
        self.priorities = []
        self.handles = itertools.count(100)
        self.thread = threading.local()
        self.sm, self.has_pools, self.query_status = 90, 1, None

    def checked(self, real):
        def function(*arguments):
            assert real.__name__ in self.ANY_CONTEXT or self.ctxGetCurrent() == GPU + 1
            try:
                return getattr(self, real.__name__)(**named_arguments(real, arguments))
            except DeviceError as error:
                raise runtime.CUDARuntimeError(2 if "out of memory" in str(error) else 700) from error

        function.__name__ = real.__name__
        return function

    def keep(self, table, value):
        handle = next(self.handles)
        table[handle] = value
        return handle

    def getDevice(self):
        return max(self.ctxGetCurrent() - 1, 0)

    def setDevice(self, device):
        self.thread.context = device + 1

    def ctxGetCurrent(self):
        return getattr(self.thread, "context", 0)

    def ctxSetCurrent(self, ctx):
        self.thread.context = ctx

    def getDeviceProperties(self, device):
        sizes = {"totalGlobalMem": 80 << 30, "multiProcessorCount": 2, "maxThreadsPerMultiProcessor": 512}
        return {"name": b"Stand-in %d" % device, "major": self.sm // 10, "minor": self.sm % 10, **sizes}

    def deviceGetAttribute(self, attrib, device):
        return {(runtime.cudaDevAttrMemoryPoolsSupported, GPU): self.has_pools}[attrib, device]

    def memPoolCreate(self, props):
        return POOL

    def memPoolSetAttribute(self, pool, attr, value):
        assert (pool, attr, value) == (POOL, runtime.cudaMemPoolAttrReleaseThreshold, 20 << 30)

    def memPoolGetAttribute(self, pool, attr):
        return {(POOL, runtime.cudaMemPoolAttrUsedMemCurrent): self.driver.memory_in_use()}[pool, attr]

    def mallocFromPoolAsync(self, size, pool, stream):
        assert pool == POOL
        return self.streams[stream].allocate(size)

    def freeAsync(self, ptr, stream):
        self.streams[stream].free(ptr)

    def hostAlloc(self, size, flags):
        assert flags == runtime.hostAllocPortable
        return self.driver.allocate_pinned(size)

    def freeHost(self, ptr):
        self.driver.free_pinned(ptr)

    def memsetAsync(self, ptr, value, size, stream):
        self.streams[stream].fill(ptr, value, size)

    def memcpyAsync(self, dst, src, size, kind, stream):
        name = {runtime.memcpyHostToDevice: "copy_to_device", runtime.memcpyDeviceToHost: "copy_to_host"}[kind]
        getattr(self.streams[stream], name)(dst, src, size)

    def memGetInfo(self):
        return self.driver.memory_bytes, 80 << 30

    def streamCreateWithPriority(self, flags, priority):
        assert flags == runtime.streamNonBlocking
        self.priorities.append(priority)
        return self.keep(self.streams, self.driver.stream())

    def streamDestroy(self, stream):
        del self.streams[stream]

    def streamSynchronize(self, stream):
        self.streams[stream].synchronize()

    def streamWaitEvent(self, stream, event, flags):
        self.streams[stream].wait_for(self.events[event])

    def eventCreateWithFlags(self, flags):
        assert flags == runtime.eventDisableTiming
        return self.keep(self.events, None)

    def eventRecord(self, event, stream):
        assert event in self.events
        self.events[event] = self.streams[stream].record()

    def eventQuery(self, event):
        return self.query_status or (0 if self.events[event].done() else 600)

    def eventSynchronize(self, event):
        self.events[event].synchronize()

    def eventDestroy(self, event):
        del self.events[event]

    def moduleLoadData(self, image):
        assert [image] == code.cubins([known_answers], self.sm)
        return self.keep(self.loaded, image)

    def moduleGetFunction(self, module, funcname):
        assert f"\0{funcname}\0".encode() in self.loaded[module]
        return self.keep(self.loaded, self.driver.load([known_answers])[0])

    def launchKernel(self, f, grid_dim_x, block_dim_x, stream, kernel_params, shared_mem_bytes, extra, **other_sizes):
        assert (shared_mem_bytes, extra, set(other_sizes.values())) == (0, 0, {1})
        pointers = (ctypes.c_void_p * len(known_answers.parameters)).from_address(kernel_params)
        parameters = b"".join(ctypes.string_at(pointer, 8) for pointer in pointers)
        self.streams[stream].launch(self.loaded[f], grid_dim_x, block_dim_x, parameters)


@pytest.fixture
def stand_in(monkeypatch):
    stand_in = StandIn()
    # Copies of the modules, so that a handle which outlives its test never reaches the real CuPy.
    for name in ("runtime", "driver"):
        real = vars(getattr(cuda, name))
        plain = {key: value for key, value in real.items() if isinstance(value, int | type)}
        functions = {key: stand_in.checked(real[key]) for key in vars(StandIn) if key in real and key[0] != "_"}
        monkeypatch.setattr(cuda, name, SimpleNamespace(**plain, **functions))
    monkeypatch.setattr(registry, "_probe", lambda: (GPU + 1, ""))
    monkeypatch.setattr(registry, "_devices", {})
    return stand_in


def test_first_use_checks_the_answers_and_leaves_nothing_behind(stand_in):
    device = get_device("cuda:1")
    assert (device.name, device.describe()) == ("cuda:1", "Stand-in 1, 80 GiB, sm_90")
    assert device is get_device("cuda:1")
    assert device.transfers().launches == 1
    assert (stand_in.streams, stand_in.events, device.driver.memory_in_use()) == ({}, {}, 0)


def test_a_gpu_that_answers_wrongly_is_refused(stand_in):
    stand_in.memsetAsync = lambda **arguments: None
    with pytest.raises(DeviceError, match=r"wrong answers for copies$"):
        get_device("cuda:1")


@pytest.mark.parametrize(("chosen", "left"), [(None, GPU), (0, 0), (GPU, GPU)])
def test_any_thread_may_call_and_keeps_the_gpu_that_it_chose(stand_in, chosen, left):
    device = get_device("cuda:1")

    def use():
        if chosen is not None:
            stand_in.setDevice(chosen)
        check_known_answers(device)
        return stand_in.getDevice()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(use).result() == left


def test_pinned_memory_is_waited_for_and_given_back(stand_in):
    device = get_device("cuda:1")
    device.pinned.limit_bytes = 1 << 20
    lane = device.lane()
    for _ in range(100):
        lane.upload(lane.staging(10_000))
    lane.wait()
    assert lane.staging(1 << 20).size == device.pinned.pinned_bytes
    assert device.pinned.overflows == 0


def test_cudas_errors_become_device_errors(stand_in):
    lane = get_device("cuda:1").lane()
    with pytest.raises(DeviceError, match="cuda:1 is out of memory: cudaErrorMemoryAllocation"):
        lane.allocate(1 << 30)
    lane.launch(known_answers, 1, 1, 0.1, None, None, None, None, None)
    with pytest.raises(DeviceError, match="cuda:1 has failed: cudaErrorIllegalAddress"):
        lane.wait()
    stand_in.query_status = 700
    with pytest.raises(DeviceError, match="cuda:1 has failed: cudaErrorIllegalAddress"):
        lane.hold(None)


@pytest.mark.parametrize(("change", "message"), [({"sm": 70}, "too old"), ({"has_pools": 0}, "no stream-ordered")])
def test_an_unfit_gpu_is_refused(stand_in, change, message):
    vars(stand_in).update(change)
    with pytest.raises(DeviceError, match=message):
        CupyDriver(GPU)


def test_the_real_cupy_fails_clearly_on_a_gpu_that_is_not_there():
    with pytest.raises(DeviceError, match="cuda:999 has failed: cudaError"):
        CupyDriver(999)


def test_a_tenants_kernels_go_on_a_stream_of_its_priority(stand_in):
    device = get_device("cuda:1")
    stand_in.priorities.clear()
    lanes = [device.room(Lease("job", urgency)).lane() for urgency in range(3)]
    assert stand_in.priorities[::2] == [0, -2, -4]
    assert len(stand_in.streams) == 2 * len(lanes)


class GreenStandIn:
    """An H100's 132 multiprocessors, in cuda-bindings' own types."""

    def __init__(self, stand_in, api):
        self.stand_in, self.api, self.made = stand_in, api, []

    def resource(self, count):
        resource = self.api.CUdevResource()
        resource.sm.smCount, resource.sm.minSmPartitionSize = count, 8
        return resource

    def cuDeviceGet(self, ordinal):
        assert ordinal == GPU
        return (self.api.CUdevice(ordinal),)

    def cuDeviceGetDevResource(self, device, typename):
        assert (int(device), typename.name) == (GPU, "CU_DEV_RESOURCE_TYPE_SM")
        return (self.resource(132),)

    def cuDevSmResourceSplitByCount(self, nbGroups, input_, flags, minCount):
        assert (nbGroups, input_.sm.smCount, flags, minCount) == (16, 132, 0, 8)
        return [self.resource(8 if at < 15 else 0) for at in range(nbGroups)], 15, self.resource(12)

    def cuDevResourceGenerateDesc(self, resources, nbResources):
        assert len(resources) == nbResources
        return (self.api.CUdevResourceDesc(sum(resource.sm.smCount for resource in resources)),)

    def cuGreenCtxCreate(self, desc, dev, flags):
        assert (int(dev), flags) == (GPU, self.api.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
        self.made.append(int(desc))
        return (self.api.CUgreenCtx(len(self.made)),)

    def cuGreenCtxStreamCreate(self, greenCtx, flags, priority):
        assert 1 <= int(greenCtx) <= len(self.made) and flags == self.api.CUstream_flags.CU_STREAM_NON_BLOCKING
        return (self.api.CUstream(self.stand_in.streamCreateWithPriority(runtime.streamNonBlocking, priority)),)


@pytest.fixture
def green_stand_in(stand_in, monkeypatch):
    api = pytest.importorskip("cuda.bindings.driver")
    fake = GreenStandIn(stand_in, api)
    for name in [name for name in vars(GreenStandIn) if name.startswith("cu")]:
        # Names of parameters change between versions, so only their number is compared.
        declared = re.match(r"\w+\((.*)\)", getattr(api, name).__doc__)[1]
        assert len(re.sub(r"\[.*\]", "", declared).split(", ")) == getattr(fake, name).__code__.co_argcount - 1
        monkeypatch.setattr(api, name, lambda *given, name=name: (api.CUresult(0), *getattr(fake, name)(*given)))
    return fake


def test_shares_become_green_contexts_whose_answers_are_checked(green_stand_in):
    device = get_device("cuda:1")
    first, second = device.room(Lease("first", 2, 0.6)), device.room(Lease("second", 0, 0.3))
    assert (green_stand_in.made, device.transfers().launches) == ([72, 32], 3)
    assert (first.priority, second.priority) == (-5, 0)
    first.close()
    assert device.room(Lease("third", 0, 0.6)).groups == first.groups
    assert green_stand_in.made == [72, 32]


@pytest.mark.parametrize("fault", ["unsupported", "absent"])
def test_without_green_contexts_a_share_is_of_time_and_the_run_says_so(green_stand_in, monkeypatch, caplog, fault):
    def refuse(*arguments):
        if fault == "absent":
            raise RuntimeError('Function "cuGreenCtxCreate" not found')
        return green._api().CUresult.CUDA_ERROR_NOT_SUPPORTED, None

    monkeypatch.setattr(green._api(), "cuGreenCtxCreate", refuse)
    device = get_device("cuda:1")
    room = device.room(Lease("job", 1, 0.5))
    assert room.groups == ()
    assert re.search(r'"job" has its share of cuda:1 in time alone.*cuGreenCtxCreate', caplog.text)
    check_known_answers(device, room.lane())
