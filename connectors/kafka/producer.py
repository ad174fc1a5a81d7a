"""Sends a sink's messages: idempotently, in order, and with a bound on those that wait.

Each partition has one batch in flight. What is written meanwhile joins its next batch, so batches grow with the load
and nothing lingers. A batch is sent again unchanged until it is acknowledged, and the broker drops a repeat by its
sequence number.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing

import pyarrow as pa

from streamgpu.connectors.kafka import io_thread
from streamgpu.connectors.kafka.cluster import Cluster
from streamgpu.connectors.kafka.replies import DUPLICATE_SEQUENCE, MESSAGE_TOO_LARGE, Passing
from streamgpu.connectors.kafka.router import Broker, Route, Router
from streamgpu.connectors.kafka.settings import Settings
from streamgpu.connectors.kafka.wire import Link, failure
from streamgpu.core.errors import ConnectorError, StreamError
from streamgpu.devices.cpu import CPU
from streamgpu.formats.kafka.builder import Built, Run, append_records, build_batch, seal_batch
from streamgpu.formats.kafka.partitioner import deal, deal_messages

BUFFER_BYTES = 32 << 20
"""A write waits while this much is unacknowledged."""
SEQUENCES = 1 << 31
"""Sequence numbers go back to 0 here."""
_BATCH_BYTES = 1_000_000  # Under a broker's default limit.
_REQUEST_BYTES = 8 << 20
_RUN_BYTES = 256  # What a run costs to keep, beyond its messages.


class Outbox(Route):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.runs: deque[Run] = deque()
        self.in_flight: Built | None = None
        self.sequence = 0


class Producer(Router[Outbox]):
    """Making one connects. That, `send`, `check` and `flush` are for the sink's thread."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(Cluster(settings, create_topic=True))
        self._max_bytes, self._identity = io_thread.run(self._cluster.start(self._introduce))
        CPU.prepare([deal_messages, append_records, seal_batch])  # Here, since a compile would hold up the I/O thread.
        self._outboxes = [Outbox(number) for number in range(len(self._cluster.leaders))]
        self._changed = threading.Condition()
        self._waiting_bytes = 0
        # A write's memory is freed with the last of its runs. These are its size and their count, by its id.
        self._writes: dict[int, tuple[int, int]] = {}
        self._turn = time.time_ns() // 1000  # So that short jobs do not all fill the first partition.
        for outbox in self._outboxes:
            io_thread.post(self.add, outbox)

    def send(self, keys: pa.Array | None, values: pa.Array) -> None:
        self._wait(lambda: self._waiting_bytes < BUFFER_BYTES)
        self._turn += 1
        count = len(self._outboxes)
        dealt = deal(keys, values, time.time_ns() // 1_000_000, count, self._turn % count)
        if self._max_bytes is not None and dealt.largest > self._max_bytes:
            raise self._too_large(dealt.largest)
        nbytes = sum(run.nbytes + _RUN_BYTES for run in dealt.runs.values())
        with self._changed:
            self._waiting_bytes += nbytes
        io_thread.post(self._enqueue, dealt.runs, nbytes)

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    def flush(self) -> None:
        self._wait(lambda: self._waiting_bytes == 0)

    def fail(self, error: StreamError) -> None:
        with self._changed:
            super().fail(error)
            self._changed.notify_all()

    async def choose(self, broker: Broker[Outbox]) -> list[Outbox]:
        while not (ready := [outbox for outbox in broker.routes.values() if outbox.in_flight or outbox.runs]):
            await broker.rest()
        chosen, nbytes, max_bytes = [], 0, min(self._max_bytes or _BATCH_BYTES, _BATCH_BYTES)
        for outbox in ready:
            if outbox.in_flight is None:
                outbox.in_flight = build_batch(outbox.runs, max_bytes, *self._identity, outbox.sequence)
            chosen.append(outbox)
            broker.routes[outbox.number] = broker.routes.pop(outbox.number)  # To the back, for fairness.
            nbytes += outbox.in_flight.data.size
            if nbytes >= _REQUEST_BYTES:
                break
        return chosen

    async def exchange(self, broker: Broker[Outbox], routes: list[Outbox]) -> None:
        sent = {outbox: outbox.in_flight for outbox in routes if outbox.in_flight}
        codes = await broker.link.produce({outbox.number: batch.data for outbox, batch in sent.items()})
        for outbox, batch in sent.items():
            code = codes[outbox.number]
            if code == MESSAGE_TOO_LARGE:
                self._max_bytes = None  # If we knew it, it has changed.
                raise self._too_large(batch.data.size)
            if code in (0, DUPLICATE_SEQUENCE):
                outbox.sequence = (outbox.sequence + batch.records) % SEQUENCES
                outbox.in_flight = outbox.failing_since = None
                self._release(batch.emptied)
                continue
            error = failure(code, f'write to partition {outbox.number} of topic "{self._topic}"')
            if not isinstance(error, Passing):
                raise error
            self.retry(outbox, str(error))

    async def _introduce(self) -> tuple[int | None, tuple[int, int]]:
        """Return the topic's limit on a batch, and a producer id and epoch."""
        leader, *_ = self._cluster.by_leader(self._cluster.leaders)
        with closing(Link(leader, self._cluster.settings)) as link:
            return await link.max_batch_bytes(), await link.new_producer()

    def _enqueue(self, runs: dict[int, Run], nbytes: int) -> None:
        for number, run in runs.items():
            self._writes[id(run.messages)] = nbytes, len(runs)
            outbox = self._outboxes[number]
            outbox.runs.append(run)
            if outbox.broker is not None:
                outbox.broker.woken.set()

    def _release(self, runs: list[Run]) -> None:
        freed = 0
        for run in runs:
            nbytes, left = self._writes.pop(id(run.messages))
            if left > 1:
                self._writes[id(run.messages)] = nbytes, left - 1
            else:
                freed += nbytes
        if freed:
            with self._changed:
                self._waiting_bytes -= freed
                self._changed.notify_all()

    def _wait(self, ready: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.error is not None or ready())
        self.check()

    def _too_large(self, nbytes: int) -> ConnectorError:
        limit = "" if self._max_bytes is None else f" of {self._max_bytes:,}"
        return ConnectorError(
            f'A record batch of {nbytes:,} bytes is too large for Kafka topic "{self._topic}". '
            f"Raise its max.message.bytes{limit}, or write smaller rows."
        )
