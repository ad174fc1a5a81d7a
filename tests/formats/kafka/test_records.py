"""Reading record batches: what aiokafka's decoder reads, and a BatchError for all that is damaged."""

import contextlib
import random
import struct

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamgpu.formats.kafka import compression, records
from streamgpu.formats.kafka.layout import BatchError
from streamgpu.formats.kafka.table import BOUND
from tests.formats.kafka.batches import (
    APPEND_TIME,
    CODECS,
    CONTROL,
    PADDING,
    TRANSACTIONAL,
    Message,
    batch,
    encode_records,
    index,
    marker,
    messages_of,
    read,
    read_by_aiokafka,
    sized,
    util,
    varint,
)

nullable = st.none() | st.binary(max_size=200)
headers = st.lists(st.tuples(st.text(max_size=4), nullable), max_size=3).map(tuple)
contents = st.tuples(st.integers(1, 200), nullable, nullable, st.integers(0, 1 << 50), headers)
logs = st.lists(
    st.tuples(st.lists(contents, min_size=1, max_size=5), st.sampled_from(list(CODECS)), st.booleans()),
    min_size=1,
    max_size=6,
)


def offsets(messages):
    return [message.offset for message in messages]


@pytest.mark.slow
@settings(max_examples=60)
@given(logs, st.integers(0, 400), st.integers(1, 3_000), st.integers(1, 2_000))
def test_any_mix_of_codecs_gaps_and_nulls_reads_as_aiokafka_reads_it(log, first, span, max_bytes):
    offset, data = 0, b""
    for rows, codec, append_time in log:
        messages = [Message(offset := offset + gap, *rest) for gap, *rest in rows]
        data += batch(messages, codec, flags=APPEND_TIME * append_time)
    expected = read_by_aiokafka(data)
    assert read(data) == expected
    assert read(data, first, first + span) == [m for m in expected if first <= m.offset < first + span]

    rest, runs = index(data), []
    while rest:
        run, rest = rest.cut(max_bytes)
        runs.append(run)
    assert [message for run in runs for message in messages_of([run])] == messages_of(runs) == expected


def test_a_truncated_last_batch_is_left_for_the_next_fetch():
    first, second = batch([Message(0), Message(1)]), batch([Message(2)])
    for cut in range(len(second)):
        assert index(first + second[:cut]).next_offset == 2
        assert offsets(read(first + second[:cut])) == [0, 1]
        assert index(second[:cut]) is None


def test_compaction_leaves_the_next_offset_where_it_was():
    data = batch([Message(1), Message(5)], base=0, last=7) + batch([], "gzip", base=8, last=11, payload=b"")
    assert offsets(read(data)) == [1, 5]
    assert index(data).next_offset == 12
    assert read(data, 6) == []


def test_only_aborted_transactions_and_markers_are_hidden():
    def sent(offset, producer):
        return batch([Message(offset)], "lz4", flags=TRANSACTIONAL, producer=producer)

    emptied_marker = batch([], base=11, last=11, flags=TRANSACTIONAL | CONTROL, producer=9)
    log = [
        *(sent(0, 7), sent(1, 3), batch([Message(2)]), sent(3, 7), marker(4, 7, False), marker(5, 3, True)),
        *(sent(6, 7), sent(7, 3), marker(8, 7, True), sent(9, 7), marker(10, 3, False), emptied_marker),
        *(marker(12, 7, False), sent(13, 3), marker(14, 3, True)),
    ]
    assert offsets(read(b"".join(log), aborted=[(7, 9), (7, 0), (3, 7)])) == [1, 2, 6, 13]
    assert offsets(read(b"".join(log[3:]), 3, aborted=[(7, 0), (3, 7), (7, 9)])) == [6, 13]
    assert index(b"".join(log)).next_offset == 15


def test_no_time_is_null_and_a_header_name_need_not_be_utf8():
    [message] = read(batch([Message(0, time=-1, headers=(("a\udcff", b"1"), ("b", None)))]))
    assert (message.time, message.headers) == (None, (("a\ufffd", b"1"), ("b", None)))


def test_bytes_are_read_in_place_only_where_the_padding_is_free():
    whole = index(batch([Message(0)]) + batch([Message(1)]))
    head, tail = whole.cut(1)
    places = [records.read_records([run], 0, 9, (), records.HOST, PADDING).data.address for run in (whole, tail, head)]
    assert [0 <= place - whole.data.address < whole.data.size for place in places] == [True, True, False]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("kind", ["zeros", "noise"])
def test_large_batches_stay_within_their_bound(codec, kind):
    value = bytes(3 << 20) if kind == "zeros" else random.Random(1).randbytes(300_000)
    data = batch([Message(0, value)], codec) + batch([Message(1, value)], codec)
    assert [message.value for message in read(data)] == [value, value]
    assert codec == "none" or index(data).table[:, BOUND].min() >= len(value)


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_a_batch_that_expands_too_far_is_refused(codec):
    run = index(batch([Message(0, bytes(1 << 20))], codec))
    with pytest.raises(BatchError, match="when decompressed"):
        records.read_records([run], 0, 1, (), records.HOST, PADDING, most_bytes=1 << 20)


def test_batches_that_together_would_expand_too_far_are_cut_apart():
    size = compression.MAX_PLAIN_BYTES // 3
    payload = pa.compress(encode_records([Message(0, bytes(size))], 0, 1_000), "zstd", asbytes=True)
    head, rest = index(b"".join(batch([Message(n)], "zstd", payload=payload) for n in range(4))).cut(4 << 20)
    assert (head.next_offset, rest.next_offset) == (2, 4)


GOOD = batch([Message(0)])
START = b"\0\0\0"  # A record's attributes, time delta and offset delta.
DAMAGED = {
    "checksum": (GOOD[:-2] + b"x\0", "checksum"),
    "old format": (GOOD[:16] + b"\1" + GOOD[17:], "Kafka 0.10 or older"),
    "future format": (GOOD[:16] + b"\3" + GOOD[17:], "header"),
    "negative length": (GOOD[:8] + struct.pack(">i", -12) + GOOD[12:], "header"),
    "offsets go back": (GOOD + GOOD, "header"),
    "negative count": (batch([Message(0)], count=-1), "header"),
    "huge count": (batch([Message(0)], last=2**31 - 2, count=2**31 - 1), "fewer records"),
    "too few records": (batch([Message(0)], last=1, count=2), "damaged record"),
    "too many records": (batch([Message(0), Message(1)], count=1), "damaged record"),
    "too many compressed": (batch([Message(0), Message(1)], "zstd", count=1), "more records"),
    "repeated offset": (batch([Message(0), Message(0)], last=1), "damaged record"),
    "unknown codec": (batch([Message(0)], flags=7), "unknown codec"),
    "endless varint": (batch([Message(0)], payload=b"\xff" * 40), "damaged record"),
    "null record": (batch([Message(0)], payload=varint(-1) + bytes(9)), "damaged record"),
    "long value": (batch([Message(0)], payload=sized(START + sized(None) + varint(2**62) + b"\0")), "damaged record"),
    "length of -2": (batch([Message(0)], payload=sized(START + varint(-2) + sized(b"v") + b"\0")), "damaged record"),
    "many headers": (batch([Message(0)], payload=sized(START + sized(None) * 2 + varint(2**62))), "damaged headers"),
    **{codec: (batch([Message(0)], codec, payload=b"nonsense" * 4), "data is damaged") for codec in list(CODECS)[1:]},
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damage_is_named(name):
    data, reason = DAMAGED[name]
    with pytest.raises(BatchError, match=reason):
        read(data)


@pytest.mark.parametrize("codec", CODECS)
def test_random_damage_never_points_outside_the_data(codec):
    rng = random.Random(5)
    messages = [Message(n, rng.randbytes(n * 9), b"key", 5 - n, (("h", b"v"),)) for n in range(6)]
    payload, refused = batch(messages, codec)[61:], 600
    for _ in range(600):
        damaged = bytearray(payload[: rng.choice([len(payload), rng.randrange(1, len(payload))])])
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(len(damaged))] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.randrange(256)])
        with contextlib.suppress(BatchError):
            run = index(batch(messages, codec, payload=bytes(damaged)))
            found = records.read_records([run], 0, 9, ("key", "headers"), records.HOST, PADDING)
            assert len(found.starts) == 6
            assert found.starts.min() >= 0 and (found.starts + found.lengths).max() <= found.size
            refused -= 1
    assert refused > 300


@pytest.mark.parametrize("codec", CODECS)
def test_random_damage_to_a_header_is_refused_or_reads_the_same_records(codec):
    """The checksum is made right again, so that the damage reaches the parser."""
    rng, values = random.Random(6), [b"a", None, b"ccc" * 40]
    first, second = (batch([Message(base + n, value) for n, value in enumerate(values)], codec) for base in (0, 3))
    refused = 400
    for _ in range(400):
        damaged = bytearray(first)
        for _ in range(rng.randint(1, 3)):
            damaged[rng.randrange(61)] = rng.choice([0, 1, 2, 0x7F, 0x80, 0xFF, rng.randrange(256)])
        struct.pack_into(">I", damaged, 17, util.calc_crc32c(bytes(damaged[21:])))
        with contextlib.suppress(BatchError):
            found = read(bytes(damaged) + second, aborted=[(-1, 0)])
            assert [message.value for message in found] in ([], values, values * 2)
            assert [message.offset for message in found] == sorted({message.offset for message in found})
            refused -= 1
    assert 50 < refused < 350
