"""Fills and reads a real broker's topics, with a client that is independent of ours."""

import functools
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.json
from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition

from benchmarks.suite.bench import Case, note
from tests.kafka_broker import KafkaBroker

PARTITIONS = 4
_SETTLE_SECONDS = 30


class Topics:
    def __init__(self, broker: KafkaBroker) -> None:
        self.servers = broker.servers
        self.create = functools.partial(broker.create_topic, partitions=PARTITIONS)
        self._broker = broker
        self._client = {"bootstrap.servers": broker.servers, "log_level": 3, "enable.metrics.push": False}
        self._filled: dict[tuple[str, str, int], str] = {}

    def producer(self, settings: dict[str, object]) -> AbstractContextManager[Producer]:
        """One that is left open goes on calling the broker's port after the broker has ended."""
        return closing(Producer(self._client | {"enable.idempotence": True} | settings))

    def serving(self, case: Case, compression: str = "none", partitions: int = PARTITIONS) -> Case:
        """The same case, read from a topic. Each bid's key is its auction, as Quix Streams needs."""
        key = case.task.source, compression, partitions
        if key not in self._filled:
            note(f"Filling a topic with {case.task.events:,} events")
            topic = self._filled[key] = self.create(partitions=partitions)
            settings = {"compression.type": compression, "linger.ms": 100}
            with self.producer(settings) as producer, Path(case.task.source).open("rb") as file:
                while lines := file.readlines(8 << 20):
                    for line in lines:
                        producer.produce(topic, line[:-1], line[len('{"auction":') : line.index(b",")])
                    producer.flush()
        return case.but(source=self._filled[key], servers=self.servers)

    def ends(self, topic: str, isolation: str = "read_committed") -> list[int]:
        with closing(self._consumer(isolation)) as consumer:
            return [consumer.get_watermark_offsets(TopicPartition(topic, number))[1] for number in range(PARTITIONS)]

    def settle(self, topic: str) -> None:
        """Wait for its transactions to end. The broker acknowledges a commit before it marks the partitions."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while self.ends(topic) != self.ends(topic, "read_uncommitted"):
            if time.monotonic() > deadline:
                raise RuntimeError(f"A transaction on {topic} was left open.")
            time.sleep(0.05)

    def read(self, topic: str, starts: Sequence[int] = (0,) * PARTITIONS, times: bool = False) -> pa.Table:
        """Its committed messages. `times` adds their timestamps, in milliseconds, as the column `appended`."""
        tables, unfinished = [], set(range(PARTITIONS))
        with closing(self._consumer()) as consumer:
            consumer.assign([TopicPartition(topic, number, start) for number, start in enumerate(starts)])
            while unfinished:
                messages = []
                for message in consumer.consume(50_000, 0.05):
                    if not (error := message.error()):
                        messages.append(message)
                    elif error.code() == KafkaError._PARTITION_EOF:
                        unfinished.discard(message.partition())
                    else:
                        raise KafkaException(error)
                if messages:
                    table = pyarrow.json.read_json(pa.BufferReader(b"\n".join([each.value() for each in messages])))
                    stamps = [[each.timestamp()[1] for each in messages]] if times else None
                    tables.append(table.append_column("appended", stamps) if stamps else table)
        return pa.concat_tables(tables, promote_options="default") if tables else pa.table({})

    def delete(self, topic: str) -> None:
        self._broker.admin.delete_topics([topic])[topic].result()

    def _consumer(self, isolation: str = "read_committed") -> Consumer:
        reading = {"enable.partition.eof": True, "enable.auto.commit": False, "fetch.queue.backoff.ms": 5}
        return Consumer(self._client | reading | {"group.id": "checker", "isolation.level": isolation})


@contextmanager
def broker() -> Iterator[Topics]:
    # The tests' broker looks for work five times a second, which would take a share of the machine.
    calm = {"log.cleaner.enable": "false", "transaction.abort.timed.out.transaction.cleanup.interval.ms": 10_000}
    with KafkaBroker(settings=calm) as running:
        yield Topics(running)
