import numpy as np
import pyarrow as pa
import pytest

from streamgpu.devices import recycler
from streamgpu.devices.recycler import Recycler
from tests.harness import wait_until

MEGABYTE = 1 << 20


@pytest.fixture
def pool():
    pool = Recycler()
    pool.allow("job", 4 * MEGABYTE)
    yield pool
    pool.allow("job", 0)


def test_a_block_is_lent_again_only_when_nothing_refers_to_it(pool):
    buffer = pool.allocate(MEGABYTE - 8)
    address = buffer.address
    assert (buffer.size, address % 64, buffer.is_mutable) == (MEGABYTE - 8, 0, True)
    np.frombuffer(buffer, np.int64)[:] = 7
    array = pa.Array.from_buffers(pa.int64(), 2, [None, buffer.slice(64, 16)])
    del buffer
    other = pool.allocate(MEGABYTE)
    np.frombuffer(other, np.int64)[:] = 8
    assert array.to_pylist() == [7, 7]
    del array
    assert pool.idle_bytes == MEGABYTE
    assert pool.allocate(MEGABYTE).address == address


def test_it_keeps_no_more_than_it_is_allowed_and_nothing_after_its_last_user(pool):
    before = pa.total_allocated_bytes()
    buffers = [pool.allocate(MEGABYTE) for _ in range(10)]
    del buffers[1:]
    assert pa.total_allocated_bytes() - before <= 5 * MEGABYTE
    pool.allow("job", 0)
    del buffers
    assert pa.total_allocated_bytes() <= before


def test_a_block_that_stays_idle_is_freed(monkeypatch):
    monkeypatch.setattr(recycler, "_TRIM_SECONDS", 0.01)
    pool = Recycler()
    pool.allow("job", MEGABYTE)
    pool.allocate(MEGABYTE)
    wait_until(lambda: not any(pool._idle.values()))
    assert pool.idle_bytes == 0
    pool.allow("job", 0)


def test_the_blocks_of_many_threads_are_not_arrows_and_outlive_the_job(pool):
    pool.allow("job", 1024 * MEGABYTE)
    before, buffer = pa.total_allocated_bytes(), pool.allocate(MEGABYTE)
    assert pa.total_allocated_bytes() <= before and buffer.is_mutable and buffer.address % 64 == 0
    address = buffer.address
    del buffer
    kept = np.frombuffer(pool.allocate(MEGABYTE), np.int64)
    kept[:] = 7
    pool.allow("job", 0)
    assert kept.ctypes.data == address and (kept == 7).all()
