"""Sends a sink's messages: idempotently, in order, and with a bound on those that wait.

Each partition has one batch in flight. What is written meanwhile joins its next batch, so batches grow with the load
and nothing lingers. A batch is sent again unchanged until it is acknowledged, and the broker drops a repeat by its
sequence number.

A batch that is refused for its size or for a record in it was not written, and has used no sequence number. Its records
are sent again: without those that the broker has named, or else in smaller batches until the one at fault is alone.
"""

import asyncio
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamgpu.columns.sizes import word_row_bytes
from streamgpu.connectors.kafka.client import io_thread
from streamgpu.connectors.kafka.client.cluster import KafkaCluster
from streamgpu.connectors.kafka.client.errors import (
    DUPLICATE_SEQUENCE,
    INVALID_RECORDS,
    TOO_LARGE,
    RetriableError,
    failure,
)
from streamgpu.connectors.kafka.client.requests import ProduceAnswer
from streamgpu.connectors.kafka.client.router import BrokerRoutes, RequestRoute, RequestRouter
from streamgpu.connectors.kafka.outgoing import EncodedRows
from streamgpu.connectors.kafka.settings import ClientSettings
from streamgpu.core.errors import ConnectorError, StreamError, TransientError
from streamgpu.devices.cpu import CPU
from streamgpu.formats.base import Rows
from streamgpu.formats.kafka.builder import BuiltBatch, RecordRun, append_records, build_batch, seal_batch
from streamgpu.formats.kafka.layout import PLAIN
from streamgpu.formats.kafka.partitioner import partition_messages, sort_by_partition

BUFFER_BYTES = 32 << 20
"""A write waits while this much is unacknowledged."""
SEQUENCES = 1 << 31
"""Sequence numbers go back to 0 here."""
_BATCH_BYTES = 1_000_000  # Under a broker's default limit.
_REQUEST_BYTES = 8 << 20
_MOST_BYTES = 90 << 20  # With the rest of its request, under the size at which a broker by default hangs up.
_HEADROOM_SHARE, _HEADROOM_BYTES = 64, 128  # A topic's own compression makes a batch of random bytes a little larger.
_THREAD_BYTES = 64 << 10  # A larger batch is compressed on another thread, or it would hold up every connection.
_MOST_RECORDS = 1 << 30
_RUN_BYTES = 256  # What a run costs to keep, beyond its messages.


@dataclass
class ProducerIdentity:
    """The producer id, epoch and sequence numbers by which a broker recognises a batch."""

    producer_id: int
    epoch: int
    transactional_id: str = ""
    sequences: dict[int, int] = field(default_factory=dict)
    """The next sequence number of each partition."""


class SendQueue(RequestRoute):
    """The messages that wait to be sent to one partition, and the batch that is in flight."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.runs: deque[RecordRun] = deque()
        self.in_flight: BuiltBatch | None = None
        self.sends = 0
        """How often that batch has been sent."""
        self.max_records = _MOST_RECORDS
        """Small while an invalid record is being searched for."""


@dataclass(slots=True)
class _PendingWrite:
    """One call of `send`. Its memory is freed with the last of its runs."""

    encoded: EncodedRows
    nbytes: int
    runs_left: int
    refused: NDArray[np.bool_] | None = None


class Producer(RequestRouter[SendQueue]):
    """The router that sends a sink's messages. Making one connects to the cluster.

    The constructor, `partition`, `send`, `check`, `take_refused`, `drain` and `flush` are for the sink's thread.
    """

    identity: ProducerIdentity
    """With `transactional`, its owner sets this, while nothing is waiting to be sent."""

    def __init__(
        self,
        settings: ClientSettings,
        *,
        transactional: bool,
        buffer_bytes: int = sys.maxsize,
        codec: int = PLAIN,
        upserts: bool = False,
    ) -> None:
        """With `upserts`, messages with no key share a partition, and a refused message becomes a tombstone."""
        super().__init__(KafkaCluster(settings, create_topic=True))
        self._buffer_bytes, self._codec, self._upserts = buffer_bytes, codec, upserts
        # Here, since a compile would block the I/O thread.
        CPU.prepare([sort_by_partition, append_records, seal_batch])
        self._limit = io_thread.run(self.cluster.start(lambda: self._introduce(transactional)))
        limit = self._limit or _MOST_BYTES
        self._batch_bytes = max(1, min(limit - limit // _HEADROOM_SHARE - _HEADROOM_BYTES, _BATCH_BYTES))
        self._queues = [SendQueue(number) for number in range(len(self.cluster.leaders))]
        self._changed = threading.Condition()
        self._waiting_bytes = 0
        self._written: dict[int, tuple[int, int]] = {}
        self._writes: dict[int, _PendingWrite] = {}
        """By the id of their messages."""
        self._refused: deque[tuple[EncodedRows, Rows, pa.Array]] = deque()
        self._turn = time.time_ns() // 1000  # So that short jobs do not all fill the first partition.
        for queue in self._queues:
            io_thread.post(self.add, queue)

    def partition(self, encoded: EncodedRows) -> dict[int, RecordRun]:
        """Wait for room, and return what `send` takes: each partition's messages."""
        self._wait(lambda: self._waiting_bytes < min(BUFFER_BYTES, self._buffer_bytes))
        self._turn += 1
        count = len(self._queues)
        return partition_messages(encoded.messages, count, 0 if self._upserts else self._turn % count)

    def send(self, encoded: EncodedRows, runs: dict[int, RecordRun]) -> None:
        rows_bytes = word_row_bytes(encoded.rows.schema) * encoded.rows.num_rows or encoded.rows.nbytes
        nbytes = rows_bytes + sum(run.nbytes + _RUN_BYTES for run in runs.values())
        with self._changed:
            self._waiting_bytes += nbytes
        io_thread.post(self._enqueue, _PendingWrite(encoded, nbytes, len(runs)), runs)

    def take_refused(self) -> Iterator[tuple[pa.RecordBatch, pa.Array]]:
        """Yield the rows that the broker will never take, with their reasons. After a `drain` none is still to come."""
        while self._refused:
            encoded, messages, reasons = self._refused.popleft()
            yield encoded.rows_in(messages, reasons)

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def drain(self) -> None:
        """Wait until every message has been written or refused."""
        self._wait(lambda: self._waiting_bytes == 0)

    def flush(self) -> dict[int, tuple[int, int]]:
        """Drain, and return the first and last offset that each partition has got since the flush before."""
        self.drain()
        written, self._written = self._written, {}
        return written

    def fail(self, error: StreamError) -> None:
        with self._changed:
            super().fail(error)
            self._changed.notify_all()

    async def close(self) -> None:
        self.fail(ConnectorError(f'The sink for Kafka topic "{self._topic}" has been aborted or closed.'))
        await super().close()

    async def choose(self, broker: BrokerRoutes[SendQueue]) -> list[SendQueue]:
        chosen: list[SendQueue] = []
        while not chosen:
            if not (ready := [queue for queue in broker.routes.values() if queue.in_flight or queue.runs]):
                await broker.rest()
            nbytes = 0
            for queue in ready:
                if queue.in_flight is None:
                    queue.in_flight, queue.sends = await self._build(queue), 0
                if queue.in_flight is not None:
                    chosen.append(queue)
                    broker.routes[queue.number] = broker.routes.pop(queue.number)  # To the back, for fairness.
                    nbytes += queue.in_flight.plain_bytes
                if nbytes >= _REQUEST_BYTES:
                    break
        return chosen

    async def exchange(self, broker: BrokerRoutes[SendQueue], routes: list[SendQueue]) -> None:
        sent = {queue: queue.in_flight for queue in routes if queue.in_flight}
        for queue in sent:
            queue.sends += 1
        batches = {queue.number: batch.data for queue, batch in sent.items()}
        answers = await broker.connection.produce(batches, self.identity.transactional_id)
        for queue, batch in sent.items():
            answer = answers[queue.number]
            if answer.error in (0, DUPLICATE_SEQUENCE):
                self._acknowledge(queue, batch, answer.offset)
            elif answer.error in TOO_LARGE or answer.error in INVALID_RECORDS:
                self._take_back(queue, batch, answer)
            else:
                error = failure(answer.error, f'write to partition {queue.number} of topic "{self._topic}"')
                if not isinstance(error, RetriableError):
                    raise error
                self.retry(queue, str(error))

    async def _introduce(self, transactional: bool) -> int | None:
        """Return the topic's limit on a batch."""
        leader, *_ = self.cluster.by_leader(self.cluster.leaders)
        with self.cluster.connections.lend(leader) as connection:
            if not transactional:
                self.identity = ProducerIdentity(*await connection.new_producer())
            return await connection.max_batch_bytes()

    async def _build(self, queue: SendQueue) -> BuiltBatch | None:
        """Return None if the next message is refused without being sent."""
        who, batch = self.identity, build_batch(queue.runs, self._batch_bytes, queue.max_records)
        header = who.producer_id, who.epoch, who.sequences.setdefault(queue.number, 0), bool(who.transactional_id)
        if self._codec != PLAIN and batch.plain_bytes > _THREAD_BYTES:
            await asyncio.to_thread(batch.seal, self._codec, *header)
        else:
            batch.seal(self._codec, *header)
        if batch.data.size <= (limit := self._limit or _MOST_BYTES):
            return batch
        self._refuse(queue, batch, [(0, self._too_large(batch, f"its max.message.bytes of {limit:,}"))])
        return None

    def _acknowledge(self, queue: SendQueue, batch: BuiltBatch, offset: int) -> None:
        sequences, number = self.identity.sequences, queue.number
        sequences[number] = (sequences[number] + batch.records) % SEQUENCES
        first, _ = self._written.get(number, (offset, offset))
        self._written[number] = first, offset + batch.records - 1
        queue.in_flight = queue.backoff = None
        queue.max_records = min(2 * queue.max_records, _MOST_RECORDS)
        for run, count in batch.parts:
            self._shorten(queue, run, run.rows[count:])

    def _take_back(self, queue: SendQueue, batch: BuiltBatch, answer: ProduceAnswer) -> None:
        """Handle a batch that the broker has refused for what is in it."""
        what = INVALID_RECORDS.get(answer.error, "MESSAGE_TOO_LARGE")
        if queue.sends > 1:  # The broker looks at the records before it looks for a repeat, and its rules may change.
            raise TransientError(
                f'Kafka answered {what} to a batch for partition {queue.number} of topic "{self._topic}" that was '
                "being sent again, so it is not known whether the batch has been written."
            )
        queue.in_flight = queue.backoff = None
        invalid = f'Kafka topic "{self._topic}" refuses the message'
        if answer.invalid:
            self._refuse(queue, batch, sorted((at, f"{invalid}: {reason or what}") for at, reason in answer.invalid))
        elif batch.records == 1:
            reason = self._too_large(batch, "its limit") if answer.error in TOO_LARGE else f"{invalid}: {what}"
            self._refuse(queue, batch, [(0, reason)])
        elif answer.error in TOO_LARGE:
            self._batch_bytes = min(self._batch_bytes, batch.plain_bytes // 2)
        else:
            queue.max_records = batch.records // 2

    def _refuse(self, queue: SendQueue, batch: BuiltBatch, refusals: list[tuple[int, str]]) -> None:
        """Set aside some records of a batch, given by their ascending indexes in it, each with its reason."""
        indexes, reasons = np.array([at for at, _ in refusals]), pa.array([reason for _, reason in refusals])
        for run, count in batch.parts:
            if len(inside := np.flatnonzero((indexes >= 0) & (indexes < count))):
                write, places = self._writes[id(run.messages)], indexes[inside]
                if write.refused is None:
                    write.refused = np.zeros(run.messages.count, np.bool_)
                new = ~write.refused[run.rows[places]]
                rows = run.rows[places[new]]
                write.refused[rows] = True
                if len(rows):
                    self._refused.append((write.encoded, rows, reasons.take(inside[new])))
                if self._upserts:  # Or the topic would keep the row that this one was to replace.
                    run.messages.erase(rows)
                    places = places[~new]
                self._shorten(queue, run, np.delete(run.rows, places))
            indexes = indexes - count

    def _enqueue(self, write: _PendingWrite, runs: dict[int, RecordRun]) -> None:
        self._writes[id(write.encoded.messages)] = write
        for number, run in runs.items():
            queue = self._queues[number]
            queue.runs.append(run)
            if queue.broker is not None:
                queue.broker.woken.set()

    def _shorten(self, queue: SendQueue, run: RecordRun, rows_left: Rows) -> None:
        run.rows = rows_left
        if len(rows_left):
            return
        queue.runs.remove(run)
        write = self._writes[id(run.messages)]
        write.runs_left -= 1
        if write.runs_left == 0:
            del self._writes[id(run.messages)]
            with self._changed:
                self._waiting_bytes -= write.nbytes
                self._changed.notify_all()

    def _wait(self, ready: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.error is not None or ready())
        self.check()

    def _too_large(self, batch: BuiltBatch, limit: str) -> str:
        return f'a message of {batch.data.size:,} bytes is too large for Kafka topic "{self._topic}", over {limit}'
