"""The Avro and Protobuf schemas of the tests of formats, and confluent-kafka's serializers for them."""

import functools
import json
from datetime import UTC, datetime

import pytest

pytest.importorskip("confluent_kafka.schema_registry.avro")
pytest.importorskip("grpc_tools")

from confluent_kafka.schema_registry import Schema, SchemaReference
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from streamgpu.formats.protobuf.files import MessageType, compile_files

NOON = datetime(2024, 3, 1, 12, tzinfo=UTC)
PLACE = {"type": "record", "name": "Place", "namespace": "geo", "fields": [{"name": "city", "type": "string"}]}
OLD = {
    "type": "record",
    "name": "Bid",
    "fields": [
        {"name": "n", "type": "long"},
        {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
    ],
}
NEW = OLD | {"fields": [{"name": "place", "type": ["null", "geo.Place"], "default": None}, *OLD["fields"]]}

PLACE_PROTO = 'syntax = "proto3"; package geo; message Place { string city = 1; }'
BID_PROTO = """
syntax = "proto3";
package shop;
import "place.proto";
import "google/protobuf/timestamp.proto";
import "google/protobuf/wrappers.proto";
message Plain { int64 n = 1; }
message Auction {
  enum State { OPEN = 0; SOLD = 1; }
  message Bid {
    sint64 n = 1;
    optional string note = 2;
    google.protobuf.Timestamp at = 3;
    geo.Place place = 4;
    repeated fixed64 prices = 5;
    map<string, geo.Place> homes = 6;
    State state = 7;
    oneof payment { bytes card = 8; float cash = 9; }
    google.protobuf.BoolValue won = 10;
  }
}
"""


def context(topic):
    return SerializationContext(topic, MessageField.VALUE)


def avro_serializers(client):
    """Of the old schema, and of the new one, which refers to another."""
    client.register_schema("place", Schema(json.dumps(PLACE), "AVRO"))
    new = Schema(json.dumps(NEW), "AVRO", [SchemaReference("geo.Place", "place", 1)])
    return AvroSerializer(client, json.dumps(OLD)), AvroSerializer(client, new)


@functools.cache
def message_class(*path):
    return MessageType(compile_files((("place.proto", PLACE_PROTO), ("bid.proto", BID_PROTO))), path).load()


def protobuf_bids():
    """Messages, and the rows that they mean."""
    bid = message_class(1, 0)
    shared = {"n": -5, "note": "", "at": NOON, "place": {"city": "Łódź"}, "prices": [1 << 63, 0], "state": "SOLD"}
    full = bid(**shared | {"at": {"seconds": int(NOON.timestamp())}}, homes={"a": {}}, cash=0.5, won={"value": False})
    blank = dict.fromkeys(bid.DESCRIPTOR.fields_by_name) | {"n": 0, "prices": [], "homes": [], "state": "OPEN"}
    rows = [blank | shared | {"homes": [("a", {"city": ""})], "cash": 0.5, "won": False}, blank, blank | {"state": "7"}]
    return [full, bid(), bid(state=7)], rows
