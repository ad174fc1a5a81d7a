"""The driver's calls, through the real bindings, on the stand-in."""

import contextlib
import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from streamgpu.core.errors import DeviceError, EngineError
from streamgpu.devices.base import DeviceFaultError, Lease
from streamgpu.devices.cuda import code
from streamgpu.devices.cuda import device as cuda_device
from streamgpu.devices.cuda.api import CallError
from streamgpu.devices.cuda.device import CudaDevice
from streamgpu.devices.cuda.driver import DriverStream, Function
from streamgpu.devices.known_answer import check_known_answers, known_answers
from tests.devices.support import add_one, own_device, plus_one

pytestmark = pytest.mark.slow
pytest.importorskip("numba_cuda")
MIB = 1 << 20
INVALID_VALUE, OUT_OF_MEMORY, NO_BINARY_FOR_GPU, LAUNCH_OUT_OF_RESOURCES, NOT_SUPPORTED = 1, 2, 209, 701, 801


@pytest.fixture
def device():
    return own_device(sticky=1)


def adds_one(stream):
    values = np.arange(300)
    return np.array_equal(stream.download_array(plus_one(stream, stream.upload(values))), values + 1)


def test_a_stream_never_spins_copies_only_pinned_memory_and_leaves_nothing_behind(device):
    check_known_answers(device)
    gc.collect()
    counts = "spinning_waits", "context_waits", "pageable_bytes", "live_streams", "live_events"
    assert {name: device.gpu.count(name) for name in counts} == dict.fromkeys(counts, 0)
    assert (device.gpu.count("launches"), device.driver.memory_in_use()) == (1, 0)


def test_large_copies_go_through_a_little_pinned_memory(device, monkeypatch):
    monkeypatch.setattr(cuda_device, "_PIECE_BYTES", 4096)
    data, stream = np.random.default_rng(0).bytes(MIB + 5), device.stream()
    assert stream.download(stream.upload(data)).to_pybytes() == data
    assert device.gpu.count("pageable_bytes") == 0
    assert device.pinned.pinned_bytes < MIB // 4


def test_a_host_that_pins_nothing_makes_copies_slower_and_not_wrong(caplog):
    device = own_device(cuMemHostAlloc=OUT_OF_MEMORY)
    check_known_answers(device)
    assert device.gpu.count("pageable_bytes") > 0 and device.pinned.pinned_bytes == 0
    assert caplog.text.count("no more pinned memory") == 1


def test_a_control_read_does_not_wait_while_another_thread_pins_memory(device, monkeypatch):
    stream, pinning, read = device.stream(), threading.Event(), threading.Event()
    assert stream.read(stream.write([1])) == [1]
    allocate = device.driver.allocate_pinned

    def slowly(nbytes):
        pinning.set()
        assert read.wait(60)
        return allocate(nbytes)

    monkeypatch.setattr(device.driver, "allocate_pinned", slowly)
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(device.pinned.take, MIB)
        pinning.wait()
        assert stream.read(stream.write([2])) == [2]
        read.set()
        assert device.pinned.has(large.result().address + MIB - 1)


@pytest.mark.parametrize("thread", ["user", "streamgpu-task"])
@pytest.mark.parametrize("chosen", ["none", "another GPU's", "its own on this GPU"])
def test_a_thread_keeps_the_context_that_it_chose(device, thread, chosen):
    driver, call, cu = device.driver, device.driver.api.call, device.driver.cu
    driver.group_count()
    contexts = {"none": 0, "another GPU's": own_device().driver.context}
    context = contexts.get(chosen, driver.stream(groups=(0,))._context)

    def use():
        call(cu.cuCtxSetCurrent, context)
        assert adds_one(device.stream())
        return int(call(cu.cuCtxGetCurrent))

    with ThreadPoolExecutor(1, thread) as pool:
        left = pool.submit(use).result()
    assert left == int(driver.context if (thread, chosen) == ("streamgpu-task", "none") else context)


@pytest.mark.parametrize("status", [INVALID_VALUE, OUT_OF_MEMORY, LAUNCH_OUT_OF_RESOURCES])
def test_a_refused_call_is_no_fault_and_the_context_goes_on(device, status):
    device.gpu.set(cuLaunchKernel=status)
    with pytest.raises(DeviceError, match=r"CUDA_ERROR_\w+ from cuLaunchKernel") as raised:
        adds_one(device.stream())
    assert not isinstance(raised.value, DeviceFaultError)
    device.gpu.set(cuLaunchKernel=-1)
    assert adds_one(device.stream())


def test_a_kernels_fault_ends_every_stream_of_its_gpu_and_no_other_gpu(device):
    failed, other = device.stream(), device.stream()
    failed.launch(add_one, 1, 1, None, None)
    for use in (failed.wait, lambda: other.allocate(8), lambda: other.hold(None), device.driver.read_memory):
        with pytest.raises(DeviceFaultError, match=r"emulated has failed: illegal address.*in kernel add_one"):
            use()
    assert adds_one(own_device(sticky=1).stream())


@pytest.mark.parametrize("sm", [75, 86, 90, 120, 140])
def test_a_card_gets_a_cubin_or_else_the_ptx(sm, monkeypatch):
    loaded, load = [], Function.__init__
    monkeypatch.setattr(Function, "__init__", lambda *given: (loaded.append(given[2].data), load(*given))[1])
    assert adds_one(own_device(sm=sm).stream())
    assert [data.startswith(b"\x7fELF") for data in loaded] == [sm != 140]


def test_a_cubin_that_the_driver_refuses_gives_way_to_the_ptx(device, monkeypatch):
    [ptx], [stranger] = code.ptx([add_one]), code.cubins([add_one], 80)
    with pytest.raises(CallError, match="sm_80 does not run on sm_90") as raised:
        Function(device.driver, code.Image("add_one", ptx, stranger))
    assert raised.value.status == NO_BINARY_FOR_GPU
    monkeypatch.setattr(code, "assemble", lambda *_: stranger)
    assert adds_one(device.stream())


def test_ptx_that_the_emulator_does_not_know_is_named(device):
    ptx = code.ptx([add_one])[0].replace("ret;", "bar.sync 1; ret;")
    with pytest.raises(EngineError, match=r"add_one did not load.*does not know.*bar\.sync"):
        device.driver.load_ptx("add_one", ptx)


def test_an_old_kernel_is_unloaded_once_no_stream_can_still_run_it(device, monkeypatch):
    monkeypatch.setattr(cuda_device, "_KEPT_KERNELS", 1)
    stream = device.stream()
    queued = plus_one(stream, stream.write([1]))
    device.prepare([known_answers])
    assert device.gpu.count("live_modules") == 2
    assert stream.read(queued) == [2]
    del stream
    assert device.gpu.count("live_modules") == 1
    assert adds_one(device.stream())


def test_memory_that_another_process_takes_or_frees_is_noticed():
    device = own_device(memory=64 * MIB, taken=48 * MIB)
    room = device.quota(Lease("job"))
    stream = room.stream()
    kept = stream.allocate(8 * MIB)
    assert room.capacity_bytes == 16 * MIB
    device.gpu.set(taken=0)
    assert (stream.allocate(40 * MIB).size, room.capacity_bytes) == (40 * MIB, 64 * MIB)
    stream.wait()
    device.gpu.set(taken=54 * MIB)
    with pytest.raises(DeviceError, match="out of memory"):
        stream.allocate(kept.size)
    assert room.capacity_bytes == 10 * MIB


def test_a_tenant_that_did_not_ask_for_the_gpu_overflows_and_gives_the_same_answers(caplog):
    device = own_device(memory=16 * MIB)
    neighbour = device.quota(Lease("neighbour", limit_bytes=16 * MIB))
    stream = device.quota(Lease("job", automatic=True)).stream()
    out = plus_one(stream, plus_one(stream, stream.upload(np.arange(1000))))
    assert (device.gpu.count("overflow_bytes"), device.driver.memory_in_use()) == (8000, 0)
    assert np.array_equal(stream.download_array(out), np.arange(2, 1002))
    assert neighbour.stream().allocate(16 * MIB).size == 16 * MIB
    del out
    assert device.gpu.count("overflow_bytes") == 0
    assert caplog.text.count('"job" has run out of memory on emulated') == 1


def test_a_tenants_kernels_go_on_a_stream_of_its_priority(device):
    leases = [Lease("job", urgency) for urgency in range(3)] + [Lease("large", 2, 0.6)]
    streams, driver = [device.quota(lease).stream() for lease in leases], device.driver
    assert [driver.call(driver.cu.cuStreamGetPriority, stream.compute.handle) for stream in streams] == [0, -2, -4, -5]


def checked(device):
    return CudaDevice("emulated", device.driver, MIB, check_known_answers)


def test_shares_become_green_contexts_whose_answers_are_checked(device):
    shared = checked(device)
    first, _ = shared.quota(Lease("first", 2, 0.6)), shared.quota(Lease("second", 0, 0.3))
    assert (device.gpu.count("green_contexts"), device.gpu.count("launches")) == (2, 2)
    first.close()
    assert shared.quota(Lease("third", 0, 0.6)).groups == first.groups == (0, 1, 2, 3)
    assert device.gpu.count("green_contexts") == 2


def test_a_green_context_is_current_on_one_thread_at_a_time(device, monkeypatch):
    driver, call = device.driver, device.driver.api.call
    driver.group_count()
    streams, both, met = [driver.stream(groups=(0,)) for _ in range(2)], threading.Barrier(2), []

    def meeting(function, *arguments):
        if function is driver.cu.cuEventCreate:
            with contextlib.suppress(threading.BrokenBarrierError):
                met.append(both.wait(0.5))
        return call(function, *arguments)

    monkeypatch.setattr(driver.api, "call", meeting)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(DriverStream.synchronize, streams))
    assert both.broken and not met


@pytest.mark.parametrize(
    ("settings", "call"),
    [({"cuGreenCtxCreate": NOT_SUPPORTED}, "cuGreenCtxCreate"), ({"green_events": 0}, "cuEventRecord")],
)
def test_without_working_green_contexts_a_share_is_of_time_and_the_run_says_so(settings, call, caplog):
    room = checked(own_device(**settings)).quota(Lease("job", 1, 0.5))
    assert room.groups == ()
    assert re.search(rf'"job" has its share of emulated in time alone.*{call}', caplog.text)
    assert adds_one(room.stream())


def test_the_stand_in_holds_callers_to_the_rules_of_the_api(device):
    """Or the tests above would pass with a driver that breaks them."""
    driver, cu = device.driver, device.driver.cu
    with ThreadPoolExecutor(1) as pool, pytest.raises(CallError, match="INVALID_CONTEXT"):
        pool.submit(driver.api.call, cu.cuMemGetInfo).result()
    driver.group_count()
    green, event, destroyed = driver.stream(groups=(0,)), driver.stream().record(), driver.stream().handle
    for stream in (green.handle, destroyed):
        with pytest.raises(CallError, match="INVALID_HANDLE"):
            driver.call(cu.cuEventRecord, event.handle, stream)
    with pytest.raises(CallError, match="cannot do cuStreamSynchronize"):
        driver.call(cu.cuStreamSynchronize, green.handle)
