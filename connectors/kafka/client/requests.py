"""The requests that aiokafka lacks: those that give a topic's id, leader epochs, and the records that a broker refuses.

A partition's leader epoch rises with each election, and every record batch bears the epoch in which it was written. A
new leader that lacks the end of the log hands the lost offsets out again, in its own epoch. So a reader that had
reached offset 10 in epoch 3 has been cut off if the broker says that epoch 3 ended before offset 10 (KIP-320).
"""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.offset import OffsetRequest, OffsetResponse_v4
from aiokafka.protocol.produce import (
    ProduceRequest_v3,
    ProduceRequest_v4,
    ProduceRequest_v5,
    ProduceRequest_v6,
    ProduceRequest_v7,
)
from aiokafka.protocol.types import (
    Array,
    Boolean,
    CompactArray,
    CompactString,
    Int8,
    Int16,
    Int32,
    Int64,
    Schema,
    String,
    TaggedFields,
)

from streamgpu.connectors.kafka.client.fetch import CONSUMER, READ_COMMITTED
from streamgpu.connectors.kafka.settings import Address

_ANY_LEADER = _ALL_REPLICAS = -1
_TOPIC = "topic", String("utf-8")

_METADATA_VERSION = 10
_NO_ID = bytes(16)
_TEXT = CompactString("utf-8")
_NODES = CompactArray(Int32)
_TAGS = "tags", TaggedFields


class _ListOffsetsRequest(RequestStruct):  # type: ignore[misc]
    """Version 4 of the ListOffsets request, the first whose reply has leader epochs."""

    API_KEY = OffsetRequest.API_KEY
    API_VERSION = 4
    RESPONSE_TYPE = OffsetResponse_v4
    SCHEMA = Schema(
        ("replica", Int32),
        ("isolation", Int8),
        ("topics", Array(_TOPIC, ("partitions", Array(("number", Int32), ("leader", Int32), ("time", Int64))))),
    )


@dataclass(frozen=True)
class ListOffsets:
    """A ListOffsets request that gives leader epochs, or aiokafka's own for a broker that is too old for that."""

    topic: str
    partitions: Sequence[int]
    time_ms: int

    def prepare(self, versions: dict[int, tuple[int, int]]) -> Any:
        oldest, newest = versions.get(OffsetRequest.API_KEY, (0, 0))
        if oldest <= _ListOffsetsRequest.API_VERSION <= newest:
            wanted = [(number, _ANY_LEADER, self.time_ms) for number in self.partitions]
            return _ListOffsetsRequest(CONSUMER, READ_COMMITTED, [(self.topic, wanted)])
        topics = [(self.topic, [(number, self.time_ms) for number in self.partitions])]
        return OffsetRequest(CONSUMER, READ_COMMITTED, topics).prepare(versions)


class _EpochEndsReply(Response):  # type: ignore[misc]
    """Version 3 of the OffsetForLeaderEpoch reply."""

    API_KEY = 23
    API_VERSION = 3
    SCHEMA = Schema(
        ("throttle_time_ms", Int32),
        (
            "topics",
            Array(_TOPIC, ("partitions", Array(("error", Int16), ("number", Int32), ("epoch", Int32), ("end", Int64)))),
        ),
    )


class _EpochEndsRequest(RequestStruct):  # type: ignore[misc]
    """Version 3 of the OffsetForLeaderEpoch request."""

    API_KEY = _EpochEndsReply.API_KEY
    API_VERSION = _EpochEndsReply.API_VERSION
    RESPONSE_TYPE = _EpochEndsReply
    SCHEMA = Schema(
        ("replica", Int32),
        ("topics", Array(_TOPIC, ("partitions", Array(("number", Int32), ("leader", Int32), ("epoch", Int32))))),
    )


class OffsetForLeaderEpoch(Request[_EpochEndsRequest]):  # type: ignore[misc]
    """A request for the offset at which an epoch ended, in each of some partitions. It needs Kafka 2.3 or later."""

    API_KEY = _EpochEndsRequest.API_KEY

    def __init__(self, topic: str, partitions: Sequence[int], epoch: int) -> None:
        self._topics = [(topic, [(number, _ANY_LEADER, epoch) for number in partitions])]

    def build(self, version: type[_EpochEndsRequest]) -> _EpochEndsRequest:
        return version(CONSUMER, self._topics)


class _ProduceReply(Response):  # type: ignore[misc]
    """Version 8 of the Produce reply."""

    API_KEY = ProduceRequest_v7.API_KEY
    API_VERSION = 8
    _ANSWERS = Array(
        ("number", Int32),
        ("error", Int16),
        ("offset", Int64),
        ("time", Int64),
        ("log_start", Int64),
        ("invalid", Array(("index", Int32), ("reason", String("utf-8")))),
        ("reason", String("utf-8")),
    )
    SCHEMA = Schema(("topics", Array(_TOPIC, ("partitions", _ANSWERS))), ("throttle_time_ms", Int32))


class _ProduceRequest(RequestStruct):  # type: ignore[misc]
    """Version 8 of the Produce request, the first whose reply says which records are invalid. From Kafka 2.4."""

    API_KEY = _ProduceReply.API_KEY
    API_VERSION = _ProduceReply.API_VERSION
    RESPONSE_TYPE = _ProduceReply
    SCHEMA = ProduceRequest_v7.SCHEMA


class Produce(
    Request[  # type: ignore[misc]
        ProduceRequest_v3
        | ProduceRequest_v4
        | ProduceRequest_v5
        | ProduceRequest_v6
        | ProduceRequest_v7
        | _ProduceRequest
    ]
):
    """A Produce request with no topics yet, in a version that carries record batches, and waits for every replica."""

    API_KEY = _ProduceRequest.API_KEY

    def __init__(self, transactional_id: str | None, timeout_ms: int) -> None:
        self._fields = transactional_id, _ALL_REPLICAS, timeout_ms

    def build(self, version: Any) -> Any:
        return version(*self._fields, [])


class ProduceAnswer(NamedTuple):
    """One partition's part of a Produce reply."""

    error: int
    offset: int
    invalid: Sequence[tuple[int, str | None]] = ()
    """The index in the batch of each invalid record, and why it is invalid, if the broker says."""


def parse_produce(reply: Any) -> dict[int, ProduceAnswer]:
    named = isinstance(reply, _ProduceReply)
    return {
        number: ProduceAnswer(code, offset, rest[-2] if named else ())
        for _, partitions in reply.topics
        for number, code, offset, *rest in partitions
    }


@dataclass(frozen=True)
class TopicMetadata:
    """What a Metadata reply says about one topic."""

    error: int
    topic_id: str | None
    """As Kafka's tools print it. A topic that is deleted and made again gets another."""
    brokers: list[Address]
    leaders: dict[int, Address | None]
    in_sync: dict[int, dict[int, Address]]
    epochs: dict[int, int]
    """Each partition's leader epoch, from Kafka 2.8."""


class _TopicId:
    """The wire type of a topic's id, which is 16 bytes."""

    @staticmethod
    def encode(value: bytes) -> bytes:
        return value

    @staticmethod
    def decode(data: io.BytesIO) -> bytes:
        return data.read(len(_NO_ID))


_BROKERS = CompactArray(("node", Int32), ("host", _TEXT), ("port", Int32), ("rack", _TEXT), _TAGS)
_PARTITIONS = CompactArray(
    ("error", Int16),
    ("number", Int32),
    ("leader", Int32),
    ("leader_epoch", Int32),
    ("replicas", _NODES),
    ("in_sync", _NODES),
    ("offline", _NODES),
    _TAGS,
)
_TOPICS = CompactArray(
    ("error", Int16),
    ("name", _TEXT),
    ("id", _TopicId),
    ("internal", Boolean),
    ("partitions", _PARTITIONS),
    ("operations", Int32),
    _TAGS,
)


class _MetadataReply(Response):  # type: ignore[misc]
    """Version 10 of the Metadata reply."""

    API_KEY = MetadataRequest.API_KEY
    API_VERSION = _METADATA_VERSION
    SCHEMA = Schema(
        ("header_tags", TaggedFields),
        ("throttle_time_ms", Int32),
        ("brokers", _BROKERS),
        ("cluster", _TEXT),
        ("controller", Int32),
        ("topics", _TOPICS),
        ("operations", Int32),
        _TAGS,
    )


class _MetadataRequest(RequestStruct):  # type: ignore[misc]
    """Version 10 of the Metadata request. It is the first to give a topic's id, from Kafka 2.8."""

    API_KEY = MetadataRequest.API_KEY
    API_VERSION = _METADATA_VERSION
    FLEXIBLE_VERSION = True
    RESPONSE_TYPE = _MetadataReply
    SCHEMA = Schema(
        ("topics", CompactArray(("id", _TopicId), ("name", _TEXT), _TAGS)),
        ("create", Boolean),
        ("with_cluster_operations", Boolean),
        ("with_topic_operations", Boolean),
        _TAGS,
    )


@dataclass(frozen=True)
class DescribeTopic:
    """A Metadata request that gives the topic's id, or aiokafka's own for a broker that is too old for that."""

    topic: str
    create: bool

    def prepare(self, versions: dict[int, tuple[int, int]]) -> Any:
        oldest, newest = versions.get(MetadataRequest.API_KEY, (0, 0))
        if oldest <= _METADATA_VERSION <= newest:
            return _MetadataRequest([(_NO_ID, self.topic, {})], self.create, False, False, {})
        return MetadataRequest([self.topic], allow_auto_topic_creation=self.create).prepare(versions)


def parse_metadata(reply: Any) -> TopicMetadata:
    brokers = {node: Address(host, port) for node, host, port, *_ in reply.brokers}
    epochs = {}
    if isinstance(reply, _MetadataReply):
        [(error, _, id, _, partitions, _, _)] = reply.topics
        epochs = {number: epoch for _, number, _, epoch, *_ in partitions}
        partitions = [(code, number, leader, *nodes) for code, number, leader, _, *nodes in partitions]
    else:
        id, [(error, _, _, partitions)] = _NO_ID, reply.topics
    topic_id = None if id == _NO_ID else base64.urlsafe_b64encode(id).decode().rstrip("=")
    leaders = {number: brokers.get(leader) for _, number, leader, *_ in partitions}
    in_sync = {
        number: {node: brokers[node] for node in nodes if node in brokers} for _, number, _, _, nodes, *_ in partitions
    }
    return TopicMetadata(error, topic_id, list(brokers.values()), leaders, in_sync, epochs)
