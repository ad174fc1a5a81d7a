"""Damaged and deep Protobuf messages. The tests of Kafka have the versions and the framing."""

import random

import pyarrow as pa
import pytest

from tests.formats.values import outcomes

FIELD = pa.struct({"name": pa.string(), "number": pa.int32()})


def test_a_damaged_or_deep_message_costs_only_itself():
    descriptors = pytest.importorskip("google.protobuf.descriptor_pb2")
    from streamgpu.formats.protobuf.decoder import ProtobufDecoder
    from streamgpu.formats.protobuf.files import MessageType

    decoder = ProtobufDecoder(MessageType.of(descriptors.DescriptorProto), pa.schema({"field": pa.list_(FIELD)}))
    row = {"field": [{"name": f"field_{number}", "number": number} for number in range(5)]}
    message = innermost = descriptors.DescriptorProto(**row)
    good, rng = message.SerializeToString(), random.Random(0)
    for _ in range(100):
        innermost = innermost.nested_type.add()
    deepest = message.SerializeToString()
    innermost.nested_type.add()
    payloads = [message.SerializeToString(), deepest]
    for at in rng.choices(range(len(good)), k=300):
        payloads += [good[:at] + rng.randbytes(1) + good[at + rng.randrange(3) :], good]
    found = outcomes(decoder, payloads)
    assert found[1::2] == [row] * 301 and "malformed" in found[0]
    assert sum(isinstance(each, str) for each in found) > 100
