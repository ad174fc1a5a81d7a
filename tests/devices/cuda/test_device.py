"""The CUDA device's own duties: counts, lifetimes and limits."""

import gc
import threading
import weakref

import numpy as np
import pytest

from streamgpu.core.errors import DeviceError, EngineError
from streamgpu.devices.cuda.device import Transfers
from streamgpu.devices.cuda.pinned import PinnedPool
from tests.devices.support import add_one, own_device, plus_one, put

pytestmark = pytest.mark.slow
MIB = 1 << 20


@pytest.fixture
def device():
    return own_device()


def test_transfers_are_counted_over_all_streams(device):
    device.stream().upload(b"earlier")
    before = device.transfers()
    first, second = device.stream(), device.stream()
    first.download(plus_one(first, first.upload(np.arange(10))).slice(0, 24))
    second.read(second.write([1, 2]).slice(0, 8))
    second.launch(add_one, 0, 0, None, None)

    assert device.transfers() - before == Transfers(
        uploads=1, upload_bytes=80, downloads=1, download_bytes=24,
        writes=1, write_bytes=16, reads=1, read_bytes=8, launches=1, waits=2, allocations=3,
    )  # fmt: skip


def test_staging_memory_is_uploaded_from_where_it_lies(device):
    stream = device.stream()
    staged = put(stream.staging(8), b"original")
    buffer = stream.upload(staged.slice(2, 4))
    put(staged, b"REPLACED")  # Against the contract, and seen only because no copy was made.
    assert stream.download(buffer).to_pybytes() == b"PLAC"


def test_staging_memory_is_reused_only_after_its_copy(device):
    stream = device.stream()
    staged = stream.staging(MIB)
    address = staged.address
    stream.upload(staged.slice(5, 10))
    del staged
    other = stream.staging(MIB)
    assert other.address != address
    stream.wait()
    assert stream.staging(MIB).address == address


def test_an_upload_does_not_wait_for_earlier_kernels(device):
    stream = device.stream()
    stream.launch(add_one, 1, 1, None, None)
    for _ in range(100):  # So many that the stream waits for the first copies, which would raise had the kernel run.
        stream.upload(b"bytes")
    with pytest.raises(DeviceError, match="illegal address"):
        stream.wait()


def test_a_stream_that_never_waits_pins_a_bounded_amount(device):
    stream = device.stream()
    for _ in range(500):
        stream.upload(stream.staging(100_000))
    assert device.pinned.pinned_bytes < 4 * MIB
    for step in range(5000):
        stream.write([step])
    assert device.pinned.pinned_bytes < 6 * MIB


def test_pinned_memory_stays_within_its_limit(caplog):
    pool = PinnedPool(own_device().driver, 4 * MIB)
    small = [pool.take(MIB) for _ in range(4)]
    extra = [put(pool.take(3), b"abc") for _ in range(2)]
    assert (pool.pinned_bytes, pool.overflows) == (4 * MIB, 2)
    assert [buffer.to_pybytes() for buffer in extra] == [b"abc"] * 2
    assert caplog.text.count("4 MiB of pinned memory") == 1

    del small[1:]
    assert pool.take(3 * MIB).size == 3 * MIB
    assert (pool.pinned_bytes, pool.overflows) == (4 * MIB, 2)


@pytest.mark.parametrize("in_cycle", [False, True])
def test_a_dropped_stream_takes_its_streams_and_memory_with_it(device, in_cycle):
    other, stream = device.stream(), device.stream()
    borrowed = other.write([1])
    other.wait()
    owner = [stream, plus_one(stream, stream.upload(np.arange(100))), plus_one(stream, borrowed), borrowed]
    if in_cycle:
        stream.hold(owner)
    else:
        stream.hold(borrowed)
    queues = [weakref.ref(stream._compute), weakref.ref(stream._copy)]
    assert device.driver.memory_in_use() > 1600

    del stream, owner, borrowed
    gc.collect()

    assert device.driver.memory_in_use() == 0
    assert [queue() for queue in queues] == [None, None]


def test_a_buffer_may_be_dropped_by_any_thread_and_after_its_stream(device):
    stream = device.stream()
    buffers = [stream.filled(1000) for _ in range(3)]
    del stream
    assert device.driver.memory_in_use() == 3000
    thread = threading.Thread(target=buffers.clear)
    thread.start()
    thread.join()
    assert device.driver.memory_in_use() == 0


def test_running_out_of_memory_is_an_error_that_the_stream_survives():
    stream = own_device(memory=MIB).stream()
    kept = stream.filled(MIB // 2, 7)
    with pytest.raises(DeviceError, match="out of memory: 1,048,576 bytes"):
        stream.allocate(MIB)
    for _ in range(5):
        stream.filled(MIB // 2)
    assert set(stream.download(kept).to_pybytes()) == {7}


def test_host_memory_is_refused_where_device_memory_belongs(device):
    stream = device.stream()
    with pytest.raises(EngineError, match=r"takes \(int, Longs, Longs\) on emulated, not \(int, Buffer, NoneType\)"):
        stream.launch(add_one, 1, 1, stream.staging(8), None)
    with pytest.raises(EngineError, match="not memory of emulated"):
        stream.download(stream.staging(8))
