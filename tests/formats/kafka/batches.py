"""Record batches built by hand, from the protocol's description, and read back by our reader or by aiokafka's."""

import struct
from typing import NamedTuple

import pyarrow as pa
import pytest

from streamgpu.devices.cpu import HOST
from streamgpu.formats.kafka.index import MAX_OFFSET, index_batches
from streamgpu.formats.kafka.layout import BatchError
from streamgpu.formats.kafka.records import read_records

codec = pytest.importorskip("aiokafka.codec")
record = pytest.importorskip("aiokafka.record")
util = pytest.importorskip("aiokafka.record.util")

PADDING = 16
APPEND_TIME, TRANSACTIONAL, CONTROL = 8, 16, 32
CODECS = {
    "none": (0, bytes),
    "gzip": (1, codec.gzip_encode),
    "xerial": (2, lambda data: codec.snappy_encode(data, xerial_blocksize=100)),
    "snappy": (2, lambda data: codec.snappy_encode(data, xerial_compatible=False)),
    "lz4": (3, codec.lz4_encode),
    "zstd": (4, codec.zstd_encode),
}


class Message(NamedTuple):
    offset: int
    value: bytes | None = b"value"
    key: bytes | None = None
    time: int | None = 1_000
    headers: tuple = ()


def varint(value):
    out = bytearray()
    util.encode_varint(value, out.append)
    return bytes(out)


def sized(data):
    return varint(-1) if data is None else varint(len(data)) + data


def encode_records(messages, base, base_time):
    def encode(message):
        numbers = varint(message.time - base_time) + varint(message.offset - base)
        names = (name.encode(errors="surrogateescape") for name, _ in message.headers)
        headers = b"".join(sized(name) + sized(value) for name, (_, value) in zip(names, message.headers, strict=True))
        return b"\0" + numbers + sized(message.key) + sized(message.value) + varint(len(message.headers)) + headers

    return b"".join(sized(encode(message)) for message in messages)


def batch(messages, compression="none", *, base=None, last=None, flags=0, producer=-1, count=None, payload=None):
    """Its checksum is always right, so that damage in `count` or `payload` reaches the parser."""
    base = messages[0].offset if base is None else base
    last = messages[-1].offset if last is None else last
    base_time = messages[0].time if messages else -1
    number, compress = CODECS[compression]
    if payload is None:
        payload = bytes(compress(encode_records(messages, base, base_time)))
    count = len(messages) if count is None else count
    body = struct.pack(">hiqqqhii", number | flags, last - base, base_time, 77_000, producer, 0, 0, count) + payload
    return struct.pack(">qiibI", base, len(body) + 9, 0, 2, util.calc_crc32c(body)) + body


def marker(offset, producer, commit):
    key = struct.pack(">hh", 0, commit)
    return batch([Message(offset, bytes(6), key)], flags=TRANSACTIONAL | CONTROL, producer=producer)


def index(data, first=0, stop=MAX_OFFSET, aborted=()):
    batches, problem = index_batches(pa.py_buffer(bytearray(data + bytes(PADDING))), len(data), first, stop, aborted)
    if problem:
        raise BatchError(problem)
    return batches


def messages_of(runs, first=0, stop=MAX_OFFSET):
    found = read_records(runs, first, stop, ("key", "timestamp", "headers"), HOST, PADDING)
    data = found.data.to_pybytes()
    values = [None if size < 0 else data[at : at + size] for at, size in zip(found.starts, found.lengths, strict=True)]
    for array in found.fields.values():
        array.validate(full=True)
    headers = [tuple((pair["key"], pair["value"]) for pair in row) for row in found.fields["headers"].to_pylist()]
    columns = found.fields["key"].to_pylist(), found.fields["timestamp"].cast(pa.int64()).to_pylist(), headers
    return list(map(Message, found.offsets.tolist(), values, *columns))


def read(data, first=0, stop=MAX_OFFSET, aborted=()):
    batches = index(data, first, stop, aborted)
    return messages_of([batches], first, stop) if batches else []


def read_by_aiokafka(data):
    records, found = record.MemoryRecords(data), []
    while records.has_next():
        each = records.next_batch()
        assert each.validate_crc()
        found += [Message(r.offset, r.value, r.key, r.timestamp, tuple(r.headers)) for r in each]
    return found
