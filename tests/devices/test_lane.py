"""The contract of a lane, on every device."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.devices.support import plus_one, put


def test_empty_buffers_have_an_address_and_make_the_round_trip(lane):
    for buffer in (lane.allocate(0), lane.filled(0), lane.upload(b""), lane.upload(lane.staging(0)), lane.write([])):
        assert buffer.address != 0
        assert lane.download(buffer).to_pybytes() == b""
        assert lane.read(buffer) == []


def test_memory_is_aligned_to_64_bytes(lane):
    assert [lane.allocate(size).address % 64 for size in (1, 63, 100, 5000)] == [0] * 4


def test_any_contiguous_host_memory_is_uploaded(lane):
    data = bytes(range(200))
    staged = put(lane.staging(200), data)
    sources = data[3:50], bytearray(data[3:50]), np.frombuffer(data, np.uint8)[3:50], staged.slice(3, 47)
    assert [lane.download(lane.upload(source)).to_pybytes() for source in sources] == [data[3:50]] * 4


def test_a_slice_outlives_its_buffer(lane):
    part = lane.write([1, -2, 3, 4]).slice(8, 24).slice(0, 16)
    gc.collect()
    assert lane.read(plus_one(lane, part)) == [-1, 4]
    with pytest.raises(IndexError):
        part.slice(8, 16)


def test_sources_and_inputs_may_be_dropped_once_their_use_is_queued(lane):
    outs = []
    for start in range(100):
        values = np.arange(start, start + 500)
        staged, words = put(lane.staging(values.nbytes), values.tobytes()), lane.write([start])
        outs.append([plus_one(lane, buffer) for buffer in (lane.upload(staged), lane.upload(values), words)])
    firsts = [[lane.download_array(out)[0] for out in three] for three in outs]
    assert firsts == [[start + 1] * 3 for start in range(100)]


def test_a_held_buffer_of_another_lane_outlives_that_lane(lane):
    maker = lane.device.lane()
    values = plus_one(maker, maker.write([1, 2]))
    maker.wait()
    out = plus_one(lane, values)
    lane.hold(values)
    del maker, values
    assert lane.read(out) == [3, 4]


def test_lanes_on_several_threads_keep_their_own_answers(lane):
    def count_up(start):
        own = lane.device.lane()
        values = own.upload(np.full(3000, start))
        for step in range(60):
            values = plus_one(own, values)
            if step % 7 == 0:
                own.wait()
        return set(own.download_array(values).tolist())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count_up, range(8))) == [{start + 60} for start in range(8)]
