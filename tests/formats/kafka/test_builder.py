"""Building record batches, checked by aiokafka's decoder and its murmur2."""

import random
import struct
from collections import deque

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamgpu.formats.kafka.builder import OutgoingMessages, build_batch, nullable_views
from streamgpu.formats.kafka.compression import CODEC_NUMBERS
from streamgpu.formats.kafka.headers import header_sections
from streamgpu.formats.kafka.layout import CODEC_BITS, PLAIN
from streamgpu.formats.kafka.partitioner import partition_messages
from tests.formats.kafka.batches import read_by_aiokafka

murmur2 = pytest.importorskip("aiokafka.partitioner").murmur2

times = st.integers(0, 1 << 62)
headers = st.lists(st.tuples(st.text(max_size=3), st.none() | st.binary(max_size=70)), max_size=3).map(tuple)
rows = st.lists(
    st.tuples(st.none() | st.binary(max_size=9), st.none() | st.binary(max_size=300), times, headers),
    min_size=1,
    max_size=30,
)


def binary(values):
    return pa.array(values, pa.large_binary())


def outgoing(rows, now, plain=False):
    keys, values, times, headers = zip(*rows, strict=True)
    messages = OutgoingMessages(len(rows), nullable_views(binary(keys)), nullable_views(binary(values)), now)
    if not plain:
        names, contents = (binary([pair[side] for each in headers for pair in each]) for side in (0, 1))
        messages.times = np.array(times)
        messages.headers = header_sections(np.cumsum([0, *map(len, headers)]), names, contents)
    return messages


@settings(max_examples=60)
@given(
    st.lists(st.tuples(rows, times, st.booleans()), min_size=1, max_size=4),
    st.integers(1, 7),
    st.integers(70, 900),
    st.integers(1, 40),
    st.sampled_from([PLAIN, *CODEC_NUMBERS.values()]),
)
def test_messages_reach_javas_partition_in_order_and_in_batches_that_fit(writes, partitions, max_bytes, most, codec):
    queues, expected = [deque() for _ in range(partitions)], [[] for _ in range(partitions)]
    for rows, now, plain in writes:
        for number, run in partition_messages(outgoing(rows, now, plain), partitions, now % partitions).items():
            queues[number].append(run)
        for key, value, time, headers in rows:
            number = now if key is None else murmur2(key) & 0x7FFFFFFF
            expected[number % partitions].append((key, value, now, ()) if plain else (key, value, time, headers))

    for queue, wanted in zip(queues, expected, strict=True):
        found = []
        while queue:
            built = build_batch(queue, max_bytes, most)
            built.seal(codec, 1 << 40, 3, 2**31 - 1, transactional=False)
            data = built.data.to_pybytes()
            messages = read_by_aiokafka(data)
            assert [message.offset for message in messages] == list(range(built.records))
            assert built.records <= most and (len(data) <= max_bytes or built.records == 1)
            assert struct.unpack_from(">qqhi", data, 35) == (max(m.time for m in messages), 1 << 40, 3, 2**31 - 1)
            found += [(message.key, message.value, message.time, message.headers) for message in messages]
            for run, count in built.parts:
                run.rows = run.rows[count:]
                if not len(run.rows):
                    queue.popleft()
        assert found == wanted


@pytest.mark.parametrize("codec", CODEC_NUMBERS.values())
def test_a_batch_is_compressed_only_if_that_makes_it_smaller(codec):
    noise = random.Random(1).randbytes(150_000)
    for value, used in (noise, PLAIN), (noise + bytes(150_000), codec):
        built = build_batch([*partition_messages(outgoing([(None, value, 1, ())], 1), 1, 0).values()], 100)
        built.seal(codec, 1, 0, 0, transactional=False)
        assert built.data[22] & CODEC_BITS == used
        assert [message.value for message in read_by_aiokafka(built.data.to_pybytes())] == [value]
