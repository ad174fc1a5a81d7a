"""The Fetch request and its reply, framed by hand so that records go from the socket to their buffers with no copy.

Version 13 (Kafka 3.1) names the topic by its id, so the broker itself refuses a topic that was deleted and made again.
Versions 4 to 11 name it by its name, and serve brokers that are older or give no ids.

`SocketReceiver` reads a connection straight into the caller's buffers. asyncio's streams would copy a reply several
times, into fresh pages each time, which costs more than decoding it.
"""

import asyncio
import base64
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from aiokafka.errors import CorrelationIdError, IncompatibleBrokerVersion
from aiokafka.protocol.api import RequestHeader_v1, RequestHeader_v2
from aiokafka.protocol.fetch import FetchRequest
from aiokafka.protocol.types import CompactString, String, UnsignedVarInt32

# The first version with each feature.
_TRANSACTIONS, _LOG_START, _SESSIONS, _LEADER_EPOCH, _RACKS, BY_ID = 4, 5, 7, 9, 11, 13
READ_COMMITTED = 1
CONSUMER = -1
_UNKNOWN = -1
_NO_SESSION = struct.pack(">ii", 0, -1)
_ID_BYTES = 16

_INT32 = struct.Struct(">i")
_REQUEST = struct.Struct(">iiiib")  # Replica, wait, least bytes, most bytes, isolation.
_WANTED_BY_ID = struct.Struct(">iiqiqix")  # Number, leader's epoch, offset, last epoch read, log start, most bytes.
_SESSION = struct.Struct(">hi")  # Error, session.
_PARTITION = struct.Struct(">ihqq")  # Number, error, high watermark, last stable offset.
_PARTITION_WITH_START = struct.Struct(">ihqq8x")
_ABORTED = struct.Struct(">qq")  # Producer, first offset.


_AHEAD_BYTES = 32 << 10


@dataclass(slots=True)
class FetchedPartition:
    """One partition's part of a fetch reply."""

    partition: int
    error: int
    end: int
    """The last stable offset."""
    high: int
    """Beyond `end` while a transaction is open."""
    aborted: list[tuple[int, int]]
    data: pa.Buffer | None
    """`size` bytes of record batches, then the padding. It is a buffer of its own, which pins no other's data."""
    size: int
    replica: int | None
    """The node id of a follower that the leader would rather have serve this client. There is then no data."""


@dataclass
class FetchCall:
    """One Fetch request, with the methods by which a `BrokerConnection` sends aiokafka's own requests."""

    topic: str
    topic_id: str | None
    wanted: Sequence[tuple[int, int, int]]
    """A partition, an offset and a size for each."""
    max_bytes: int
    wait_ms: int
    padding: int
    """The spare bytes that follow each partition's records."""
    rack: str = ""
    API_VERSION: int = _RACKS

    API_KEY = FetchRequest.API_KEY

    @property
    def by_id(self) -> bool:
        return self.API_VERSION == BY_ID

    def prepare(self, versions: dict[int, tuple[int, int]]) -> "FetchCall":
        oldest, newest = versions.get(self.API_KEY, (0, 0))
        self.API_VERSION = BY_ID if self.topic_id is not None and newest >= BY_ID else min(newest, _RACKS)
        if max(oldest, _TRANSACTIONS) > self.API_VERSION:
            raise IncompatibleBrokerVersion
        return self

    def build_request_header(self, correlation: int, client_id: str) -> Any:
        return (RequestHeader_v2 if self.by_id else RequestHeader_v1)(self, correlation, client_id)

    def encode(self) -> bytes:
        version, head = self.API_VERSION, _REQUEST.pack(CONSUMER, self.wait_ms, 1, self.max_bytes, READ_COMMITTED)
        if version >= _SESSIONS:
            head += _NO_SESSION
        if self.by_id:
            topic = b"\2" + base64.urlsafe_b64decode(f"{self.topic_id}==")
            topic += UnsignedVarInt32.encode(len(self.wanted) + 1)
            wanted = [_WANTED_BY_ID.pack(n, _UNKNOWN, at, _UNKNOWN, _UNKNOWN, size) for n, at, size in self.wanted]
            # No tags and no forgotten topics come before the rack, and no tags after it.
            return b"".join([head, topic, *wanted, b"\0\1", CompactString().encode(self.rack), b"\0"])
        topic = struct.pack(f">ih{len(self.topic)}si", 1, len(self.topic), self.topic.encode(), len(self.wanted))
        epoch, log_start = b"\xff" * 4 * (version >= _LEADER_EPOCH), b"\xff" * 8 * (version >= _LOG_START)  # Unknown.
        layout = struct.Struct(f">i{len(epoch)}sq{len(log_start)}si")
        wanted = [layout.pack(n, epoch, at, log_start, size) for n, at, size in self.wanted]
        forgotten = _INT32.pack(0) if version >= _SESSIONS else b""
        return b"".join([head, topic, *wanted, forgotten, String().encode(self.rack) if version >= _RACKS else b""])

    async def read_reply(self, receiver: "SocketReceiver", end: int) -> tuple[int, int, list[FetchedPartition]]:
        """Return the throttle in milliseconds, the error code and the partitions.

        `end` is the receiver's position after the reply.
        """
        fields = _ReplyFields(receiver, end, compact=self.by_id)
        await fields.skip_tags()
        [throttle_ms] = await receiver.unpack(_INT32)
        error, _ = await receiver.unpack(_SESSION) if self.API_VERSION >= _SESSIONS else (0, 0)
        partitions = []
        for _ in range(await fields.length()):
            await receiver.read(_ID_BYTES if self.by_id else 2 + len(self.topic))
            for _ in range(await fields.length()):
                partitions.append(await self._read_partition(receiver, fields))
            await fields.skip_tags()
        await fields.skip_tags()
        return throttle_ms, error, partitions

    async def _read_partition(self, receiver: "SocketReceiver", fields: "_ReplyFields") -> FetchedPartition:
        layout = _PARTITION_WITH_START if self.API_VERSION >= _LOG_START else _PARTITION
        number, error, high, stable = await receiver.unpack(layout)
        aborted = []
        for _ in range(await fields.length()):
            aborted.append(await receiver.unpack(_ABORTED))
            await fields.skip_tags()
        [replica] = await receiver.unpack(_INT32) if self.API_VERSION >= _RACKS else (_UNKNOWN,)
        data = None
        if size := await fields.length():
            data = pa.allocate_buffer(size + self.padding)
            await receiver.read_into(memoryview(data).cast("B")[:size])
        await fields.skip_tags()
        return FetchedPartition(number, error, stable, high, aborted, data, size, None if replica < 0 else replica)


class _ReplyFields:
    """A reader of the fields whose encoding depends on the version. In a compact version, lengths are varints."""

    def __init__(self, receiver: "SocketReceiver", end: int, *, compact: bool) -> None:
        self._receiver, self._end, self._compact = receiver, end, compact

    async def length(self) -> int:
        """Return the length of an array or of bytes. A null counts as empty."""
        if self._compact:
            return self._checked(await self._receiver.varint() - 1)
        return self._checked(*await self._receiver.unpack(_INT32))

    async def skip_tags(self) -> None:
        if self._compact:
            for _ in range(await self._receiver.varint()):
                await self._receiver.varint()
                await self._receiver.read(self._checked(await self._receiver.varint()))

    def _checked(self, length: int) -> int:
        if length > self._end - self._receiver.position:
            raise CorrelationIdError
        return max(length, 0)


class SocketReceiver(asyncio.BufferedProtocol):
    """A reader that takes over an idle transport, and fills the caller's buffers, one read at a time."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.closed = False
        self.position = 0
        """How many bytes have been read."""
        self._transport = transport
        self._previous = transport.get_protocol()
        # Small fields are read ahead, to save a system call for each.
        self._ahead = memoryview(bytearray(_AHEAD_BYTES))
        self._start = self._end = 0
        self._target = memoryview(b"")
        self._filled: asyncio.Future[None] | None = None
        # uvloop picks its way of reading as it starts to.
        transport.pause_reading()
        transport.set_protocol(self)
        transport.resume_reading()

    async def read_into(self, target: memoryview) -> None:
        self.position += len(target)
        count = min(len(target), self._end - self._start)
        target[:count] = self._ahead[self._start : self._start + count]
        self._start += count
        if count == len(target):
            return
        if not self.closed:
            paused = self._end == _AHEAD_BYTES
            self._start = self._end = 0
            self._target, self._filled = target[count:], asyncio.get_running_loop().create_future()
            if paused:
                self._transport.resume_reading()
            await self._filled
            if not self._target:
                return
        raise ConnectionResetError

    async def read(self, count: int) -> bytearray:
        data = bytearray(count)
        await self.read_into(memoryview(data))
        return data

    async def unpack(self, layout: struct.Struct) -> tuple[Any, ...]:
        if self._end - self._start < layout.size:
            return layout.unpack(await self.read(layout.size))
        self._start, self.position = self._start + layout.size, self.position + layout.size
        return layout.unpack_from(self._ahead, self._start - layout.size)

    async def varint(self) -> int:
        """Read an unsigned varint."""
        value = 0
        for shift in range(0, 32, 7):
            if self._start < self._end:
                byte = self._ahead[self._start]
                self._start += 1
                self.position += 1
            else:
                [byte] = await self.read(1)
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                break
        return value

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._target or self._ahead[self._end :]

    def buffer_updated(self, nbytes: int) -> None:
        if self._target:
            self._target = self._target[nbytes:] or memoryview(b"")
            if not self._target:
                self._wake()
        else:
            self._end += nbytes
            if self._end == _AHEAD_BYTES:
                self._transport.pause_reading()

    def connection_lost(self, error: Exception | None) -> None:
        self.closed = True
        self._wake()
        self._previous.connection_lost(None)

    def _wake(self) -> None:
        if self._filled is not None and not self._filled.done():
            self._filled.set_result(None)
