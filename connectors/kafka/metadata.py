"""Version 10 of the Metadata request, which aiokafka lacks. It is the first to give a topic's id, from Kafka 2.8."""

import base64
import io
from dataclasses import dataclass
from typing import Any

from aiokafka.protocol.api import RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Schema, TaggedFields

from streamgpu.connectors.kafka.settings import Address

_VERSION = 10
_NO_ID = bytes(16)
_TEXT = CompactString("utf-8")
_NODES = CompactArray(Int32)
_TAGS = "tags", TaggedFields


@dataclass(frozen=True)
class Described:
    error: int
    topic_id: str | None
    """As Kafka's tools print it. A topic that is deleted and made again gets another."""
    brokers: list[Address]
    leaders: dict[int, Address | None]


class _Id:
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
    ("id", _Id),
    ("internal", Boolean),
    ("partitions", _PARTITIONS),
    ("operations", Int32),
    _TAGS,
)


class _Reply(Response):  # type: ignore[misc]
    API_KEY = MetadataRequest.API_KEY
    API_VERSION = _VERSION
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


class _Request(RequestStruct):  # type: ignore[misc]
    API_KEY = MetadataRequest.API_KEY
    API_VERSION = _VERSION
    FLEXIBLE_VERSION = True
    RESPONSE_TYPE = _Reply
    SCHEMA = Schema(
        ("topics", CompactArray(("id", _Id), ("name", _TEXT), _TAGS)),
        ("create", Boolean),
        ("with_cluster_operations", Boolean),
        ("with_topic_operations", Boolean),
        _TAGS,
    )


@dataclass(frozen=True)
class DescribeTopic:
    """Stands in for aiokafka's MetadataRequest, and becomes that for an older broker."""

    topic: str
    create: bool

    def prepare(self, versions: dict[int, tuple[int, int]]) -> Any:
        oldest, newest = versions.get(MetadataRequest.API_KEY, (0, 0))
        if oldest <= _VERSION <= newest:
            return _Request([(_NO_ID, self.topic, {})], self.create, False, False, {})
        return MetadataRequest([self.topic], allow_auto_topic_creation=self.create).prepare(versions)


def described(reply: Any) -> Described:
    brokers = {node: Address(host, port) for node, host, port, *_ in reply.brokers}
    if isinstance(reply, _Reply):
        [(error, _, id, _, partitions, _, _)] = reply.topics
    else:
        id, [(error, _, _, partitions)] = _NO_ID, reply.topics
    topic_id = None if id == _NO_ID else base64.urlsafe_b64encode(id).decode().rstrip("=")
    leaders = {number: brokers.get(leader) for _, number, leader, *_ in partitions}
    return Described(error, topic_id, list(brokers.values()), leaders)
