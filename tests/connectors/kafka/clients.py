"""confluent-kafka as the independent client, and the engine's loop in miniature."""

import json
import ssl
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field

import pyarrow as pa
import pytest

from streamgpu.connectors.kafka import KafkaSpout
from streamgpu.core.bolt import Context
from streamgpu.devices.cpu import HOST
from tests.kafka_broker import PASSWORD, USER

confluent = pytest.importorskip("confluent_kafka")
pytest.importorskip("aiokafka")

SCHEMA = pa.schema({"n": pa.int64()})
PATIENCE_SECONDS = 60


def value(n, **more):
    return json.dumps({"n": n, **more}).encode()


def producer(broker, **settings):
    options = {name.replace("_", "."): setting for name, setting in settings.items()}
    return confluent.Producer(
        {"bootstrap.servers": broker.servers, "enable.idempotence": True, "log_level": 0} | options
    )


def produce(broker, topic, messages, *, singly=False, **settings):
    """A message is its value, or the keywords of `Producer.produce`. `singly` gives each a batch of its own."""
    client, errors = producer(broker, **settings), []
    client.list_topics(topic)  # Or the client would wait for its own timer to find the leaders.
    for message in messages:
        keywords = message if isinstance(message, dict) else {"value": message}
        client.produce(topic, **keywords, on_delivery=lambda error, _: error and errors.append(error))
        if singly:
            client.flush(PATIENCE_SECONDS)
    assert client.flush(PATIENCE_SECONDS) == 0 and errors == []


def access(kafka, protocol, mechanism=None, user=USER, password=PASSWORD):
    settings = {"servers": kafka.listeners[protocol], "security_protocol": protocol}
    if "SSL" in protocol:
        settings["ssl_context"] = ssl.create_default_context(cafile=kafka.certificate)
    if mechanism:
        settings |= {"sasl_mechanism": mechanism, "sasl_plain_username": user, "sasl_plain_password": password}
    return settings


def end_of(broker, topic, isolation="read_committed"):
    """The sum of its partitions' ends."""
    from confluent_kafka.admin import OffsetSpec

    numbers = broker.admin.list_topics(topic).topics[topic].partitions
    asked = {confluent.TopicPartition(topic, number): OffsetSpec.latest() for number in numbers}
    for _ in patiently():
        ends = broker.admin.list_offsets(asked, isolation_level=confluent.IsolationLevel[isolation.upper()]).values()
        if not any(end.exception() for end in ends):  # A broker that has just started may not lead them yet.
            break
    return sum(end.result().offset for end in ends)


def has_open_transaction(broker, topic):
    return end_of(broker, topic) < end_of(broker, topic, "read_uncommitted")


def at(topic, offset):
    """A position."""
    return {"topic": topic, "topic_id": None, "offset": offset}


def consume(broker, topic, isolation="read_committed"):
    """Return all of a topic's messages, in order within each partition."""
    settings = {"group.id": "oracle", "enable.partition.eof": True, "enable.auto.commit": False, "check.crcs": True}
    settings |= {
        "bootstrap.servers": broker.servers,
        "isolation.level": isolation,
        "fetch.wait.max.ms": 10,
        "log_level": 0,
    }
    with closing(confluent.Consumer(settings)) as client:
        left, found = set(client.list_topics(topic).topics[topic].partitions), []
        client.assign([confluent.TopicPartition(topic, number, confluent.OFFSET_BEGINNING) for number in left])
        for _ in patiently():
            for message in client.consume(10_000, 0.02):
                if message.error() is None:
                    found.append(message)
                elif message.error().code() == confluent.KafkaError._PARTITION_EOF:
                    left.discard(message.partition())
            if not left:
                break
    return found


def patiently():
    """Drive a loop that waits for something."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        yield
        time.sleep(0.001)
    raise TimeoutError


def eventually(condition):
    for _ in patiently():
        if condition():
            break


def bounded(broker, topic, **arguments):
    return KafkaSpout(topic, **{"servers": broker.servers, "schema": SCHEMA, "stop": "latest"} | arguments)


@dataclass
class Read:
    rows: list = field(default_factory=list)
    rejected: list = field(default_factory=list)
    chunks: list = field(default_factory=list)
    records: int = 0
    decoder: object = None

    @property
    def numbers(self):
        return [row["n"] for row in self.rows]

    def poll(self, spout, partition, max_bytes=4 << 20):
        if (chunk := partition.poll(max_bytes)) is None:
            return
        self.decoder = self.decoder or spout.make_decoder(spout.schema)
        decoded = self.decoder.decode(chunk, HOST)
        batch = decoded.batch.to_arrow(HOST)
        assert batch.schema == spout.schema
        self.rows += batch.to_pylist()
        self.chunks.append(chunk.nbytes)
        self.records += decoded.records
        bad = decoded.bad_rows
        self.rejected += zip(decoded.payloads(bad).to_pylist(), decoded.origins(bad, 0).to_pylist(), strict=True)

    def until(self, spout, partitions, count=None, max_bytes=4 << 20):
        """Read `count` rows in all, or else to the end."""
        for _ in patiently():
            if all(each.finished() for each in partitions) if count is None else len(self.rows) >= count:
                break
            for partition in partitions:
                self.poll(spout, partition, max_bytes)
        return self


@contextmanager
def opened(spout, position=None):
    with ExitStack() as stack:
        yield [stack.enter_context(closing(spout.open(name, position))) for name in spout.partitions()]


def read_all(spout, max_bytes=4 << 20, position=None):
    with opened(spout, position) as partitions:
        return Read().until(spout, partitions, max_bytes=max_bytes)


@contextmanager
def writing(sink, schema, rejected=None):
    """`rejected` takes each row that the sink rejects, with its reason."""

    def reject(rows, reasons):
        each = [reasons] * rows.num_rows if isinstance(reasons, str) else reasons.to_pylist()
        rejected.extend(zip(rows.to_pylist(), each, strict=True))

    sink.check(schema)
    with closing(sink):
        sink.open(Context("out", schema, _reject=reject))
        yield sink
        sink.commit(sink.prepare(0))


def write(sink, *batches):
    """Return the rows that are rejected."""
    with writing(sink, batches[0].schema, rejected := []):
        for batch in batches:
            sink.write(batch)
    return rejected


def offer_versions(monkeypatch, **versions):
    """Have the broker seem to offer only these versions of some requests, or with None no version."""
    from aiokafka.conn import AIOKafkaConnection

    keys = {"produce": 0, "fetch": 1, "list_offsets": 2, "metadata": 3, "epochs": 23, "describe_configs": 32}
    look_up = AIOKafkaConnection._do_version_lookup

    async def narrowed(connection):
        await look_up(connection)
        offered = connection._versions | {keys[name]: span for name, span in versions.items()}
        connection._versions = {key: span for key, span in offered.items() if span}

    monkeypatch.setattr(AIOKafkaConnection, "_do_version_lookup", narrowed)


def numbered(numbers):
    return pa.record_batch({"n": pa.array(numbers, pa.int64())})


@contextmanager
def running(sink, job_id, restored=b"", name="out", task=0):
    """Start a sink as a run with checkpoints does."""
    with closing(sink):
        sink.open(Context(name, SCHEMA, task, task + 1, job_id))
        sink.commit(restored)
        sink.abort()
        yield sink


def numbers_in(broker, topic, isolation="read_committed"):
    return [json.loads(message.value())["n"] for message in consume(broker, topic, isolation)]
